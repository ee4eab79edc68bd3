"""The GEMM kernel's declaration.

The inputs are a, b, and then those of `up`, `a_scale`, `b_scale` and `bias` that the options name. The
matrices are [batch, rows, columns] and the vectors [batch, length]; a batch or a length of 1 is broadcast.
"""

import dataclasses

from jax_kernels.authoring import Argument, Array, Call, Pointer, Scalar, Size, Target, Tunable
from jax_kernels.kernels.gemm import heuristic
from jax_kernels.kernels.gemm.heuristic import Config, Problem
from jax_kernels.kernels.gemm.variant import ITEM_BYTES, Tiling

VECTORS = ("a_scale", "b_scale", "bias")
FP8 = ("float8_e4m3fn", "float8_e5m2")
# What a symbolic size is taken to be: large enough for full tiles, which lose little on small inputs.
UNKNOWN_SIZE = 1024
# As multiples of the time that a plain epilogue takes.
_EPILOGUE_COSTS = {None: 1.0, "relu": 1.0, "silu": 2.0, "gelu_tanh": 2.0, "gelu_exact": 4.0}
_UNALIGNED_COST = 1.0
# From the sweep on an H100. With fewer rows, a shorter K or fewer products than these, our lower fixed costs
# win; beyond them, cuBLAS wins unless the fastest kinds of tile fill this share of the waves.
_STREAMED_ROWS, _DEEP, _LONG, _GOOD_FILL = 128, 2048, 4e9, 0.96


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    extras: tuple[str, ...] = ()  # the inputs after a and b


def results(call: Call) -> list[Array]:
    a, b, options = call.inputs[0].shape, call.inputs[1].shape, call.options
    batch = next((x.shape[0] for x in call.inputs if x.shape[0] != 1), 1)
    return [Array((batch, a[1 + options.transpose_a], b[2 - options.transpose_b]), options.out_dtype)]


def known(size: int | None) -> int:
    return UNKNOWN_SIZE if size is None else size


def _has_aligned_rows(x: Array) -> bool:
    return x.shape[-1] is not None and x.shape[-1] * ITEM_BYTES[x.dtype] % 16 == 0


def problem(call: Call) -> Problem:
    a, options, (out,) = call.inputs[0], call.options, results(call)
    batch, m, n, k = map(known, (*out.shape, a.shape[2 - options.transpose_a]))
    epilogue = _EPILOGUE_COSTS[options.activation] + _UNALIGNED_COST * (not _has_aligned_rows(out))
    sizes = ITEM_BYTES[a.dtype], ITEM_BYTES[out.dtype]
    return Problem(batch, m, n, k, *sizes, not options.transpose_a, "up" in options.extras, epilogue)


def refusal(call: Call, target: Target) -> str | None:
    (a, b, *_), out = call.inputs, call.options.out_dtype
    if target.arch != "sm_90a":
        return f"the GEMM kernel is for Hopper (sm_90a), and {target.name} is {target.arch}"
    if not (a.dtype == b.dtype in ("bfloat16", "float16") or (a.dtype in FP8 and b.dtype in FP8)):
        return f"no kernel multiplies {a.dtype} by {b.dtype}; there are kernels for bfloat16, float16 and fp8"
    if ITEM_BYTES.get(out, 0) < 2:
        return f"no kernel writes {out}; there are kernels for bfloat16, float16 and float32 results"
    if not (_has_aligned_rows(a) and _has_aligned_rows(b)):
        return "the contracted size is symbolic, so the operands' rows may not be aligned"
    if any(size and size >= 2**31 for x in (a, b) for size in x.shape):
        return "a dimension is 2**31 or more, past the copy engine's coordinates"
    return None


def _slower(call: Call, target: Target) -> str | None:
    """cuBLAS has more shapes of tile, and so wastes less where ours fit badly. It cannot fuse as we do."""
    p, options = problem(call), call.options
    is_plain = not options.extras and not options.activation and p.item == 2 and _has_aligned_rows(results(call)[0])
    if not is_plain or p.m <= _STREAMED_ROWS or p.k < _DEEP or p.batch * p.m * p.n * p.k < _LONG:
        return None
    config = heuristic.default(p, target.sms)
    if heuristic.fill(p, config, target.sms) < _GOOD_FILL or config.consumers == 3:
        return "our tiles fit this plain product badly, and XLA's product is faster"
    return None


def static(call: Call, config: Config) -> dict[str, Scalar]:
    a, b, *extras = call.inputs
    options = call.options
    return {
        **{field.name: getattr(config, field.name) for field in dataclasses.fields(Tiling)},
        **{f"{name}_dtype": x.dtype for name, x in zip(options.extras, extras, strict=True) if name in VECTORS},
        "a_dtype": a.dtype,
        "b_dtype": b.dtype,
        "out_dtype": options.out_dtype,
        "a_k_major": not options.transpose_a,
        "b_k_major": options.transpose_b,
        "aligned_out": _has_aligned_rows(results(call)[0]),
        "gated": "up" in options.extras,
        "activation": options.activation,
    }


def arguments(call: Call, config: Config, target: Target, out: int = 0) -> list[Argument]:
    """`out` is the result's buffer, where other buffers lie between it and these inputs."""
    # An input that the call lacks is stood in for by b, and never read.
    buffers = dict.fromkeys(("up", *VECTORS), 1) | {name: 2 + i for i, name in enumerate(call.options.extras)}
    out = out or len(call.inputs)
    listed: list[Argument] = [Pointer(buffer) for buffer in (0, 1, buffers["up"], out)]
    listed += [Size.of(buffer, axis) for buffer in (0, 1, out) for axis in range(3)]
    for name in VECTORS:
        listed += (Pointer(buffers[name], align=1), Size.of(buffers[name], 0), Size.of(buffers[name], 1))
    return [*listed, config.band, target.sms // config.cluster]


GEMM = Tunable(
    name="gemm",
    entry="jax_kernels.kernels.gemm.entries:Gemm",
    results=results,
    default=lambda call, target: heuristic.default(problem(call), target.sms),
    candidates=lambda call, target: heuristic.candidates(problem(call), target.sms),
    static=static,
    arguments=arguments,
    refusal=refusal,
    slower=_slower,
)
