"""The `Tunable` of the quantised products, dense and ragged.

The inputs are those of the dense GEMM or of the ragged one, as the options' extras name them. `b` and `up` hold values
of 8 bits, or bytes with two of 4 bits. Any of `a`, `b` and `up` may have `<name>_scales` and the last two also
`<name>_zero_points`, each [batch, rows, columns] with the batch of its values. Scales in e4m3 come with a
`<name>_global_scale`. A block of `a` has one row. Without `transpose_b`, the rows of `b` are contracted, and its blocks
still lie as it is stored.

In a layer of experts, the routing's `tables` stand in place of the sizes. If its `entries` follow them, `a` has a row
for each token, and is gathered. A gated product's `bias` is laid out as the rows of `b` are, and `up` may have an
`up_bias`.
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jax_kernels.expressions.activations import kernel_text
from jax_kernels.kernels.gemm.planning import dense as gemm
from jax_kernels.kernels.gemm.planning import framework, ragged_heuristic
from jax_kernels.kernels.gemm.planning import ragged as ragged_gemm
from jax_kernels.kernels.gemm.planning.arguments import RaggedGemmArguments
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.quantized.planning import heuristic
from jax_kernels.kernels.quantized.planning.arguments import BlockScales, QuantizedGemmArguments, ScaleArrays
from jax_kernels.kernels.quantized.planning.cost_model import Problem
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.shapes import Extent
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# The numbers of rows, and of entries along K, that share a scale. None stands for the whole axis.
Block = tuple[int | None, int | None]

_WHOLE_AXIS = 1 << 30  # the size that a kernel is given for a block that spans a whole axis
_16_BIT_DTYPES = ("bfloat16", "float16")
# The tensor cores take 16 entries along K at a time.
_MIN_GROUP_SIZE = 16
# With mma.sync, a main loop that widens and scales is taken to reach this share of the usual one's rate.
_EFFICIENCY = 0.8


@dataclasses.dataclass(frozen=True)
class Options(gemm.Options):
    b_dtype: str = ""  # the dtype of the weights' values, which for 4 bits is not that of their buffer
    a_block: Block = (None, None)
    b_block: Block = (None, None)
    is_halved: bool = False  # whether `b` holds the gate's rows and then up's
    experts_per_token: int = 0  # in a layer of experts, how many entries a token has
    is_interleaved: bool = False  # whether the gate's rows and up's alternate in `b` instead, if `is_halved` is set


def inputs_by_name(call: Call) -> dict[str, Array]:
    return dict(zip(("a", "b", *call.options.extras), call.inputs, strict=True))


def _without_gather(call: Call) -> Call:
    """The call that gives the same result from a gathered copy of `a`. The two share their tuning results."""
    if "entries" not in call.options.extras:
        return Call(call.inputs, dataclasses.replace(call.options, experts_per_token=0))
    a, *others, entries = call.inputs
    options = dataclasses.replace(call.options, extras=call.options.extras[:-1], experts_per_token=0)
    return Call((Array((1, entries.shape[0], a.shape[2]), a.dtype), *others), options)


def _is_gated(call: Call) -> bool:
    return "up" in call.options.extras or call.options.is_halved


def _is_ragged(call: Call) -> bool:
    return not {"sizes", "tables", "experts"}.isdisjoint(call.options.extras)


def results(call: Call) -> list[Array]:
    batch, m, n = gemm.results(_without_gather(call))[0].shape
    if not call.options.transpose_b and dtypes.bits(call.options.b_dtype) == 4:
        n *= 2
    if call.options.is_halved:
        n //= 2
    return [Array((1 if _is_ragged(call) else batch, m, n), call.options.out_dtype)]


def group_size_of(scales: Array | None, block: Block) -> int:
    """The most entries along K within a stage over which no scale changes, or 0 if no scale varies along K."""
    return math.gcd(block[1], TILE_K) if scales and block[1] and scales.shape[-1] != 1 else 0


def _group_size(call: Call, name: str) -> int:
    return group_size_of(inputs_by_name(call).get(f"{name}_scales"), getattr(call.options, f"{name}_block"))


def widens(a_dtype: str, b_dtype: str) -> bool:
    """Whether a product of two arrays without scales is for this kernel, which widens `b` to the dtype of `a`."""
    return a_dtype in _16_BIT_DTYPES and b_dtype in gemm.EIGHT_BIT_DTYPES


def format_refusal(a_dtype: str, b_dtype: str, group_sizes: Iterable[int], has_zero_points: bool) -> str | None:
    if not (a_dtype in _16_BIT_DTYPES or (a_dtype in gemm.FP8 and b_dtype in gemm.FP8)):
        pairs = "bfloat16 or float16 by any quantised weights, and fp8 by fp8"
        return f"no kernel multiplies {a_dtype} by {b_dtype}; there are kernels for {pairs}"
    if a_dtype not in _16_BIT_DTYPES:
        unit = TILE_K
    else:  # The threads that fetch scales have no registers for as many zero points.
        unit = 2 * _MIN_GROUP_SIZE if has_zero_points else _MIN_GROUP_SIZE
    if any(size % unit for size in group_sizes):
        kind = "blocks with zero points" if has_zero_points else "blocks"
        return f"beside {a_dtype} activations, the kernels take {kind} whose length along k is a multiple of {unit}"
    if has_zero_points and a_dtype not in _16_BIT_DTYPES:
        return "no kernel takes zero points beside fp8 activations"
    return None


def transposes(a_dtype: str, b_dtype: str, b_columns: Extent, group_size: int, has_zero_points: bool) -> bool:
    """Whether the kernel contracts the rows of quantised weights, as the activations' gradient does.

    It multiplies the weights by their scales, for which float16 lacks the range.
    """
    is_aligned = isinstance(b_columns, int) and b_columns * dtypes.bits(b_dtype) % 128 == 0
    return a_dtype == "bfloat16" and is_aligned and not format_refusal(a_dtype, b_dtype, [group_size], has_zero_points)


def _refusal(call: Call, target: Target) -> str | None:
    (a, b, *_), options = call.inputs, call.options
    group_sizes, has_zero_points = [_group_size(call, name) for name in "ab"], "b_zero_points" in options.extras
    reason = format_refusal(a.dtype, options.b_dtype, group_sizes, has_zero_points)
    if not reason and a.dtype in gemm.FP8 and not options.transpose_b:
        return "beside fp8 activations, the kernels take weights whose last axis is k"
    return reason or gemm.refusal(Call((a, Array(b.shape, a.dtype)), options), target)


def _untiled_traits(call: Call) -> QuantizedTraits:
    """The kernel's traits for a call, with placeholders in the fields of the tiling."""
    inputs, options, (out,) = inputs_by_name(call), call.options, results(call)
    input_dtypes = {name: x.dtype for name, x in inputs.items()}
    block_rows, group_size = options.b_block[0] or _WHOLE_AXIS, _group_size(call, "b")
    strips_share_scales = block_rows % 64 == 0 and (
        options.is_interleaved or not (options.is_halved and out.shape[2] % 64)
    )
    return QuantizedTraits(
        0,
        0,
        a_dtype=call.inputs[0].dtype,
        b_dtype=options.b_dtype,
        a_k_major=True,
        b_k_major=options.transpose_b,
        ragged="rows" if _is_ragged(call) else None,
        gathers_a="entries" in inputs,
        out_dtype=out.dtype,
        gated=_is_gated(call),
        is_interleaved=options.is_interleaved,
        group_size=group_size if options.transpose_b and call.inputs[0].dtype in _16_BIT_DTYPES else 0,
        columns_per_scale=64 if options.transpose_b else math.gcd(group_size, 64),
        b_has_single_row_blocks=block_rows == 1 or "b_scales" not in inputs,
        b_rows_per_scale=64 if strips_share_scales and "b_scales" in inputs else 1,
        a_scales_dtype=input_dtypes.get("a_scales"),
        b_scales_dtype=input_dtypes.get("b_scales"),
        zero_points_dtype=input_dtypes.get("b_zero_points"),
    )


def problem(call: Call) -> Problem:
    inputs, (out,) = inputs_by_name(call), results(call)
    batch, m, n, k = map(gemm.size_or_default, (*out.shape, call.inputs[0].shape[2]))
    if "tables" in inputs:
        groups = routing.expert_count(inputs["tables"])
    elif "sizes" in inputs:
        groups = math.prod(map(gemm.size_or_default, inputs["sizes"].shape))
    else:
        groups = inputs["b"].shape[0] if "experts" in inputs else 0
    return Problem(
        _untiled_traits(call),
        batch,
        m,
        n,
        k,
        groups,
        is_routed="tables" in inputs,
        is_aligned=gemm.has_aligned_rows(out),
        is_symbolic=None in out.shape,
        least_groups=max(1, min(groups, call.options.experts_per_token)),
    )


def _slower(call: Call, target: Target) -> str | None:
    """Says why the plain version is expected to be faster, which writes and reads a wide copy of the weights."""
    p = problem(call)
    if p.is_symbolic:  # The rows may be few, and there the plain version loses far more than it gains on many.
        return None
    traits, matrices = p.untiled_traits, ragged_heuristic.used_groups(p.m, p.groups) if p.groups else p.batch
    weights = matrices * p.columns * p.k
    moved = weights * traits.b_row_bytes / TILE_K + 2 * p.batch * p.m * (p.k + p.n)
    work = framework.Work(2 * p.batch * p.m * p.columns * p.k, moved, saved_bytes=4 * weights)
    if not (traits.widens_weights or target.has_fp8):
        return framework.product_is_slower(work, target, framework.WIDENING_EFFICIENCY)
    if p.groups:
        return framework.layer_is_slower(work, target)
    return framework.product_is_slower(work, target, _EFFICIENCY)


def static(call: Call, config: Config) -> dict[str, Scalar]:
    inputs, options = inputs_by_name(call), call.options
    return {
        **dataclasses.asdict(problem(call).tiled(config)),
        **{f"{name}_dtype": inputs[name].dtype for name in gemm.VECTORS if name in inputs},
        "slices": config.compiled_slices,
        "aligned_out": gemm.has_aligned_rows(results(call)[0]),
        "function": kernel_text(options.activation, 2 if _is_gated(call) else 1),
        "is_routed": "tables" in inputs,
    }


def arguments(call: Call, config: Config, target: Target) -> QuantizedGemmArguments:
    options, out = call.options, len(call.inputs)
    buffers = {name: i for i, name in enumerate(inputs_by_name(call))}

    def scale_arrays(name: str) -> ScaleArrays:
        return ScaleArrays(*(Pointer(buffers.get(f"{name}_{part}"), align=1) for part in ScaleArrays._fields))

    def block_scales(name: str, block: Block) -> BlockScales:
        scales = buffers.get(f"{name}_scales")
        sizes = (1 if scales is None else Size.of(scales, axis) for axis in (1, 2))
        return BlockScales(scale_arrays(name), *sizes, *(min(x or _WHOLE_AXIS, _WHOLE_AXIS) for x in block))

    product, sizes = gemm.arguments(call, config, target), buffers.get("sizes")
    ragged = RaggedGemmArguments(
        product._replace(up=Pointer(1)) if options.is_halved else product,
        sizes=Pointer(sizes, align=4),
        starts=Pointer(buffers.get("start"), align=4),
        sets=1 if sizes is None else Size.of(sizes, 0),
        groups=problem(call).groups if sizes is None else Size.of(sizes, 1),
        table=Pointer(buffers.get("tables") if sizes is None else out + 1),
    )
    up_start: Size | int = 0
    up, up_bias = "up", "up_bias"
    if options.is_halved:  # Up's rows and its bias lie in the gate's arrays.
        up, up_bias = "b", "bias"
        up_start = 1 if options.is_interleaved else Size.of(out, 2)
    return QuantizedGemmArguments(
        ragged,
        block_scales("a", options.a_block),
        block_scales("b", options.b_block),
        scale_arrays(up),
        up_start,
        up_bias=Pointer(buffers.get(up_bias), align=1),
        partial_sums=Pointer(out + 1 if config.slices > 1 or config.stream_k else None),
        slices=config.slices,
        entries=Pointer(buffers.get("entries")),
        experts_per_token=options.experts_per_token,
    )


def _scratch(call: Call, config: Config) -> list[Array]:
    """The table of groups of a ragged product that has no routing, or a dense product's partial sums."""
    if sizes := inputs_by_name(call).get("sizes"):
        return [ragged_gemm.group_table_type(sizes)]
    if config.stream_k:
        return [Array((heuristic.MAX_STREAM_K_BLOCKS * 4 * config.consumers * config.stream_k_bytes,), "uint8")]
    return gemm.slice_sums_type(results(call)[0], config)


def examples(call: Call) -> dict[int, np.ndarray]:
    """Gives the tuner valid groups, and e8m0 scales of 1, since random bytes would be scales of any magnitude."""
    inputs, rows, found = inputs_by_name(call), results(call)[0].shape[1], {}
    for name, x in inputs.items():
        if name.endswith("_scales") and x.dtype == "uint8":
            found[name] = np.full(x.shape, 127, np.uint8)
        elif name == "sizes":
            found[name] = ragged_gemm.example_sizes(x, rows)
        elif name == "start":
            found[name] = np.zeros(x.shape, np.int32)
        elif name in ("tables", "entries", "slots"):
            experts = routing.expert_count(inputs["tables"])
            maps = routing.reference_maps(routing.example_experts(rows, experts), experts)
            found[name] = maps.tables if name == "tables" else maps.entries
        elif name == "experts":
            chosen = routing.example_experts(math.prod(x.shape), inputs["b"].shape[0])
            found[name] = chosen.reshape(x.shape).astype(x.dtype)
    return {i: found[name] for i, name in enumerate(inputs) if name in found}


QUANTIZED = Tunable(
    name="gemm_quantized",
    entry="jax_kernels.kernels.quantized.entries:QuantizedGemm",
    results=results,
    default=lambda call, target: heuristic.default(problem(call), target),
    candidates=lambda call, target: heuristic.candidates(problem(call), target),
    static=static,
    arguments=arguments,
    scratch=_scratch,
    refusal=_refusal,
    slower=_slower,
    tuned_as=_without_gather,
    examples=examples,
    row_counts=(8, 16, 32, 64, 128),
)
