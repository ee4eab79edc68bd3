"""The declaration of the quantised products, dense and ragged.

The inputs are those of the dense GEMM or of the ragged one, as the options' extras name them. `b` and `up` hold values
of 8 bits, or bytes with two of 4 bits. Any of `a`, `b` and `up` may have `<name>_scales` and the last two also
`<name>_zero_points`, each [batch, rows, columns] with the batch of its values. A block of `a` has one row. In a layer
of experts, the routing's `tables` stand in place of the sizes.
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning import dense as gemm
from jax_kernels.kernels.gemm.planning import ragged as ragged_gemm
from jax_kernels.kernels.gemm.planning.arguments import RaggedGemmArguments
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.quantized.planning import heuristic
from jax_kernels.kernels.quantized.planning.arguments import Blocks, QuantizedGemmArguments
from jax_kernels.kernels.quantized.planning.cost_model import Problem
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

Block = tuple[int | None, int | None]  # rows, and entries along K; None is the whole axis

_WHOLE = 1 << 30
_WIDE = ("bfloat16", "float16")
# wgmma takes 16 entries along K at a time, and a word of 4-bit values serves two of those.
_SHORTEST_GROUP = 32


@dataclasses.dataclass(frozen=True)
class Options(gemm.Options):
    b_dtype: str = ""  # of the values
    a_block: Block = (None, None)
    b_block: Block = (None, None)
    is_halved: bool = False  # whether `b` holds the gate's rows and then up's


def _named(call: Call) -> dict[str, Array]:
    return dict(zip(("a", "b", *call.options.extras), call.inputs, strict=True))


def _is_gated(call: Call) -> bool:
    return "up" in call.options.extras or call.options.is_halved


def _is_ragged(call: Call) -> bool:
    return "sizes" in call.options.extras or "tables" in call.options.extras


def _results(call: Call) -> list[Array]:
    batch, m, n = gemm.results(call)[0].shape
    return [
        Array((1 if _is_ragged(call) else batch, m, n // 2 if call.options.is_halved else n), call.options.out_dtype)
    ]


def group_of(scales: Array | None, block: Block) -> int:
    """The longest stretch of a stage in which no scale changes, or 0 if none ever does."""
    return math.gcd(block[1], TILE_K) if scales and block[1] and scales.shape[-1] != 1 else 0


def _group(call: Call, name: str) -> int:
    return group_of(_named(call).get(f"{name}_scales"), getattr(call.options, f"{name}_block"))


def widens(a_dtype: str, b_dtype: str) -> bool:
    """Whether a product of plain arrays is for this kernel."""
    return a_dtype in _WIDE and b_dtype in gemm.NARROW


def format_refusal(a_dtype: str, b_dtype: str, groups: Iterable[int], has_zero_points: bool) -> str | None:
    if not (a_dtype in _WIDE or (a_dtype in gemm.FP8 and b_dtype in gemm.FP8)):
        pairs = "bfloat16 or float16 by any quantised weights, and fp8 by fp8"
        return f"no kernel multiplies {a_dtype} by {b_dtype}; there are kernels for {pairs}"
    unit = _SHORTEST_GROUP if a_dtype in _WIDE else TILE_K
    if any(group % unit for group in groups):
        return f"beside {a_dtype} activations, the kernels take blocks whose length along k is a multiple of {unit}"
    return "no kernel takes zero points beside fp8 activations" if has_zero_points and a_dtype not in _WIDE else None


def _refusal(call: Call, target: Target) -> str | None:
    (a, b, *_), options = call.inputs, call.options
    groups, has_zero_points = [_group(call, name) for name in "ab"], "b_zero_points" in options.extras
    reason = arch.refusal(target) or format_refusal(a.dtype, options.b_dtype, groups, has_zero_points)
    if not reason and a.dtype in gemm.FP8 and not options.transpose_b:
        return "beside fp8 activations, the kernels take weights whose last axis is k"
    return reason or gemm.refusal(Call((a, Array(b.shape, a.dtype)), options), target)


def _variant(call: Call) -> QuantizedTraits:
    """All but its tiling."""
    named, options, (out,) = _named(call), call.options, _results(call)
    kinds = {name: x.dtype for name, x in named.items()}
    rows = options.b_block[0] or _WHOLE
    is_spanned = rows % 64 == 0 and not (options.is_halved and out.shape[2] % 64)
    return QuantizedTraits(
        0,
        0,
        a_dtype=call.inputs[0].dtype,
        b_dtype=options.b_dtype,
        a_k_major=True,
        b_k_major=options.transpose_b,
        ragged="rows" if _is_ragged(call) else None,
        out_dtype=out.dtype,
        gated=_is_gated(call),
        group=_group(call, "b") if call.inputs[0].dtype in _WIDE else 0,
        b_by_rows=rows == 1 or "b_scales" not in named,
        b_span=64 if is_spanned and "b_scales" in named else 1,
        a_scales_dtype=kinds.get("a_scales"),
        b_scales_dtype=kinds.get("b_scales"),
        zero_points_dtype=kinds.get("b_zero_points"),
    )


def problem(call: Call) -> Problem:
    named, (out,) = _named(call), _results(call)
    batch, m, n, k = map(gemm.known, (*out.shape, call.inputs[0].shape[2]))
    groups = math.prod(map(gemm.known, named["sizes"].shape)) if "sizes" in named else 0
    groups = named["tables"].shape[1] - 3 if "tables" in named else groups
    return Problem(_variant(call), batch, m, n, k, groups, "tables" in named, gemm.has_aligned_rows(out))


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    named, options = _named(call), call.options
    return {
        **dataclasses.asdict(problem(call).tiled(config)),
        **{f"{name}_dtype": named[name].dtype for name in gemm.VECTORS if name in named},
        "aligned_out": gemm.has_aligned_rows(_results(call)[0]),
        "activation": options.activation,
        "is_routed": "tables" in named,
    }


def _arguments(call: Call, config: Config, target: Target) -> QuantizedGemmArguments:
    options, out = call.options, len(call.inputs)
    buffers = {name: i for i, name in enumerate(_named(call))}

    def blocks(name: str, block: Block) -> Blocks:
        scales, zero_points = (buffers.get(f"{name}_{part}") for part in ("scales", "zero_points"))
        sizes = (1 if scales is None else Size.of(scales, axis) for axis in (1, 2))
        return Blocks(
            Pointer(scales, align=1), Pointer(zero_points, align=1), *sizes, *(min(x or _WHOLE, _WHOLE) for x in block)
        )

    product, sizes = gemm.arguments(call, config, target), buffers.get("sizes")
    ragged = RaggedGemmArguments(
        product._replace(up=Pointer(1)) if options.is_halved else product,
        sizes=Pointer(sizes, align=4),
        starts=Pointer(buffers.get("start"), align=4),
        sets=1 if sizes is None else Size.of(sizes, 0),
        groups=problem(call).groups if sizes is None else Size.of(sizes, 1),
        table=Pointer(buffers.get("tables") if sizes is None else out + 1),
    )
    up, start = ("b", Size.of(out, 2)) if options.is_halved else ("up", 0)
    return QuantizedGemmArguments(
        ragged, blocks("a", options.a_block), blocks("b", options.b_block), blocks(up, options.b_block), start
    )


def _examples(call: Call) -> dict[int, np.ndarray]:
    """Random bytes would make scales of any size."""
    named, rows, found = _named(call), call.inputs[0].shape[1], {}
    for name, x in named.items():
        if name.endswith("_scales") and x.dtype == "uint8":
            found[name] = np.full(x.shape, 127, np.uint8)
        elif name == "sizes":
            found[name] = ragged_gemm.example_sizes(x, rows)
        elif name == "start":
            found[name] = np.zeros(x.shape, np.int32)
        elif name == "tables":
            found[name] = routing.maps_of(routing.example_experts(rows, x.shape[1] - 3), x.shape[1] - 3).tables
    return {i: found[name] for i, name in enumerate(named) if name in found}


QUANTIZED = Tunable(
    name="gemm_quantized",
    entry="jax_kernels.kernels.quantized.entries:Quantized",
    results=_results,
    default=lambda call, target: heuristic.default(problem(call), target),
    candidates=lambda call, target: heuristic.candidates(problem(call), target.sms),
    static=_static,
    arguments=_arguments,
    scratch=lambda call, config: [ragged_gemm.table_for(x) for name, x in _named(call).items() if name == "sizes"],
    refusal=_refusal,
    examples=_examples,
    row_counts=(8, 16, 32, 64, 128),
)
