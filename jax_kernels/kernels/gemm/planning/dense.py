"""The `Tunable` of the dense GEMM, and the planning functions that its variants share.

The inputs are a, b, and then those of `up`, `a_scale`, `b_scale` and `bias` that the options name. The
matrices are [batch, rows, columns] and the vectors [batch, length]; a batch or a length of 1 is broadcast.
"""

import dataclasses

from jax_kernels.expressions.activations import epilogue_cost, kernel_text
from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning import framework, heuristic
from jax_kernels.kernels.gemm.planning.arguments import GemmArguments, Matrix, SlicedGemmArguments, Vector
from jax_kernels.kernels.gemm.planning.problem import EpilogueNeeds, Problem
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, Config, Tiling
from jax_kernels.runtime.launch import Pointer, Scalar, Size, Value
from jax_kernels.runtime.shapes import Extent
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

VECTORS = ("a_scale", "b_scale", "bias")
FP8 = ("float8_e4m3fn", "float8_e5m2")
EIGHT_BIT_DTYPES = (*FP8, "int8")  # the 8-bit dtypes that kernels widen, to multiply them by 16-bit activations
# What a symbolic size is taken to be: large enough for full tiles, which lose little on small inputs.
UNKNOWN_SIZE = 1024
# What unaligned rows add to an epilogue's time, in multiples of a plain store's time.
_UNALIGNED_COST = 1.0
# Fusing an epilogue saves writing the product and reading it back. Fusing a gating saves that for two products.
_SAVED_ARRAYS_PER_PRODUCT = 2


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    extras: tuple[str, ...] = ()  # the names of the inputs after a and b
    bias_masks: bool = False  # whether a bias of -inf gives -inf whatever the product is, as in a search


def results(call: Call) -> list[Array]:
    a, b, options = call.inputs[0].shape, call.inputs[1].shape, call.options
    batch = next((x.shape[0] for x in call.inputs if x.shape[0] != 1), 1)
    m = a[2] if options.transpose_a else a[1]
    n = b[1] if options.transpose_b else b[2]
    return [Array((batch, m, n), options.out_dtype)]


def contracted_size(call: Call) -> Extent:
    a = call.inputs[0].shape
    return a[1] if call.options.transpose_a else a[2]


def size_or_default(size: Extent) -> int:
    """The size itself, or `UNKNOWN_SIZE` if it is symbolic."""
    return size if isinstance(size, int) else UNKNOWN_SIZE


def has_aligned_rows(x: Array) -> bool:
    """Whether an array's rows are known to be whole multiples of 16 bytes, as the copies need."""
    return x.shape[-1] is not None and x.shape[-1] * ITEM_BYTES[x.dtype] % 16 == 0


def problem(call: Call) -> Problem:
    """A call as the heuristics see it. It rules out swapped and sliced tilings, which need the usual epilogue."""
    a, options, (out,) = call.inputs[0], call.options, results(call)
    batch, m, n, k = map(size_or_default, (*out.shape, contracted_size(call)))
    epilogue = EpilogueNeeds(epilogue_cost(options.activation), is_gated="up" in options.extras)
    if not has_aligned_rows(out):  # A line of such a result straddles two buffers.
        epilogue = dataclasses.replace(epilogue, cost=epilogue.cost + _UNALIGNED_COST, buffers=2)
    return Problem(batch, m, n, k, ITEM_BYTES[a.dtype], ITEM_BYTES[out.dtype], not options.transpose_a, epilogue)


def refusal(call: Call, target: Target, *, takes_tf32: bool = False) -> str | None:
    (a, b, *_), out = call.inputs, call.options.out_dtype
    dtypes = ("bfloat16", "float16", "float32") if takes_tf32 else ("bfloat16", "float16")
    if not (a.dtype == b.dtype in dtypes or (a.dtype in FP8 and b.dtype in FP8)):
        return f"no kernel multiplies {a.dtype} by {b.dtype}; there are kernels for bfloat16, float16 and fp8"
    if ITEM_BYTES.get(out, 0) < 2:
        return f"no kernel writes {out}; there are kernels for bfloat16, float16 and float32 results"
    if not (has_aligned_rows(a) and has_aligned_rows(b)):
        return "the contracted size is symbolic, so the operands' rows may not be aligned"
    if any(size and size >= 2**31 for x in (a, b) for size in x.shape):
        return "a dimension is 2**31 or more, past the kernels' coordinates"
    return None


def slower_than_unfused(product: Problem, target: Target, saved_arrays: int) -> str | None:
    """Says why the framework is expected to be faster than mma.sync, if it is.

    `saved_arrays` counts the reads and writes of an array of the result's size that the kernel's fusion saves.
    """
    work = framework.Work.of(product, saved_arrays * product.out_item_bytes)
    if product.item_bytes == 1 and not target.has_fp8:
        # The framework writes and reads a wide copy of each operand, and the kernel widens them in every warp.
        widened = 4 * product.batch * (product.m + product.columns) * product.k
        work = work._replace(operations=2 * work.operations, saved_bytes=work.saved_bytes + widened)
        return framework.product_is_slower(work, target, framework.WIDENING_EFFICIENCY)
    return framework.product_is_slower(work, target)


def _slower(call: Call, target: Target) -> str | None:
    """Says why XLA's product is faster, if it is. On Hopper, cuBLAS competes only on plain 16-bit products."""
    product, options = gemm_problem(call), call.options
    is_plain = not (options.extras or options.activation) and has_aligned_rows(results(call)[0])
    if not target.has_wgmma:
        products = 2 if product.epilogue.is_gated else 1
        return slower_than_unfused(product, target, 0 if is_plain else products * _SAVED_ARRAYS_PER_PRODUCT)
    cublas_competes = is_plain and product.item_bytes == 2
    if cublas_competes and arch.cublas_is_faster(product, heuristic.default(product, target), target):
        return "our tiles fit this plain product badly, and XLA's product is faster"
    return None


def static_traits(call: Call, config: Config) -> dict[str, Scalar]:
    """The static arguments that every kind of product has."""
    return {
        **{field.name: getattr(config, field.name) for field in dataclasses.fields(Tiling)},
        "slices": config.compiled_slices,
        **{
            f"{name}_dtype": call.inputs[buffer].dtype
            for name, buffer in _extra_buffers(call).items()
            if name in VECTORS
        },
        "a_dtype": call.inputs[0].dtype,
        "b_dtype": call.inputs[1].dtype,
        "a_k_major": not call.options.transpose_a,
        "b_k_major": call.options.transpose_b,
    }


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    return static_traits(call, config) | {
        "out_dtype": call.options.out_dtype,
        "aligned_out": has_aligned_rows(results(call)[0]),
        "gated": "up" in call.options.extras,
        "function": kernel_text(call.options.activation, 2 if "up" in call.options.extras else 1),
        "bias_masks": call.options.bias_masks,
    }


def _extra_buffers(call: Call) -> dict[str, int]:
    """The buffer index of each input after a and b, by its name."""
    return {name: buffer for buffer, name in enumerate(call.options.extras, 2)}


def _matrix(buffer: int) -> Matrix:
    return Matrix(Pointer(buffer), batch=Size.of(buffer, 0), rows=Size.of(buffer, 1), columns=Size.of(buffer, 2))


def vector(buffer: int | None, *, by_value: bool = False) -> Vector:
    """The launch arguments of the vector in a buffer, or of an absent one. `by_value` also passes its value."""
    if buffer is None:
        return Vector(Pointer(None, align=1), batch=0, length=0, value=0)
    value = Value(buffer) if by_value else 0
    return Vector(Pointer(buffer, align=1), batch=Size.of(buffer, 0), length=Size.of(buffer, 1), value=value)


def _vector(call: Call, name: str) -> Vector:
    buffer = _extra_buffers(call).get(name)
    is_float32_scale = buffer is not None and name != "bias" and call.inputs[buffer].dtype == "float32"
    return vector(buffer, by_value=is_float32_scale)


def arguments(call: Call, config: Config, target: Target, out: int | None = None) -> GemmArguments:
    """A product's launch arguments. `out` is the result's buffer, if that does not follow this call's inputs."""
    return GemmArguments(
        a=_matrix(0),
        b=_matrix(1),
        out=_matrix(out or len(call.inputs)),
        up=Pointer(_extra_buffers(call).get("up")),
        a_scale=_vector(call, "a_scale"),
        b_scale=_vector(call, "b_scale"),
        bias=_vector(call, "bias"),
        raster_group=config.raster_group,
        resident_clusters=target.sms * config.blocks // config.cluster,
    )


def gemm_problem(call: Call) -> Problem:
    """The problem of `GEMM` itself, whose elementwise epilogue also allows swapped and sliced tilings.

    Those are fitted to the result's sizes, so they are left out where one is symbolic. An export's tilings for few rows
    may still be swapped or sliced.
    """
    return problem(call).with_needs(is_elementwise=None not in results(call)[0].shape)


def _gemm_arguments(call: Call, config: Config, target: Target) -> GemmArguments | SlicedGemmArguments:
    product = arguments(call, config, target)
    return product if config.slices == 1 else SlicedGemmArguments(product, Pointer(len(call.inputs) + 1), config.slices)


def slice_sums_type(out: Array, config: Config) -> list[Array]:
    """The type of the scratch for each slice's sums, if a tiling has several slices."""
    batch, m, n = out.shape
    return [Array((batch, config.slices, m, n), "float32")] if config.slices > 1 else []


GEMM = Tunable(
    name="gemm",
    entry="jax_kernels.kernels.gemm.entries:Gemm",
    results=results,
    default=lambda call, target: heuristic.default(gemm_problem(call), target),
    candidates=lambda call, target: heuristic.candidates(gemm_problem(call), target),
    static=_static,
    arguments=_gemm_arguments,
    scratch=lambda call, config: slice_sums_type(results(call)[0], config),
    refusal=refusal,
    slower=_slower,
    untimed=("bias_masks",),
    row_counts=(8, 16, 64, 128, 256),
)
