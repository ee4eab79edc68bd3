"""The GEMM kernel's declaration.

The inputs are a, b, and then those of `up`, `a_scale`, `b_scale` and `bias` that the options name. The
matrices are [batch, rows, columns] and the vectors [batch, length]; a batch or a length of 1 is broadcast.
"""

import dataclasses
from collections.abc import Iterator

from jax_kernels.authoring import Argument, Array, Call, Pointer, Scalar, Size, Target, Tunable
from jax_kernels.kernels.gemm.variant import ITEM_BYTES, Tiling

VECTORS = ("a_scale", "b_scale", "bias")
FP8 = ("float8_e4m3fn", "float8_e5m2")


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    extras: tuple[str, ...] = ()  # the inputs after a and b


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    band: int = 8  # rows of clusters that are numbered before the next column


def _results(call: Call) -> list[Array]:
    a, b, options = call.inputs[0].shape, call.inputs[1].shape, call.options
    batch = next((x.shape[0] for x in call.inputs if x.shape[0] != 1), 1)
    return [Array((batch, a[1 + options.transpose_a], b[2 - options.transpose_b]), options.out_dtype)]


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    a, b, *extras = call.inputs
    options, n = call.options, _results(call)[0].shape[2]
    return {
        **{field.name: getattr(config, field.name) for field in dataclasses.fields(Tiling)},
        **{f"{name}_dtype": x.dtype for name, x in zip(options.extras, extras, strict=True) if name in VECTORS},
        "a_dtype": a.dtype,
        "b_dtype": b.dtype,
        "out_dtype": options.out_dtype,
        "a_k_major": not options.transpose_a,
        "b_k_major": options.transpose_b,
        "aligned_out": n is not None and n * ITEM_BYTES[options.out_dtype] % 16 == 0,
        "gated": "up" in options.extras,
        "activation": options.activation,
    }


def _arguments(call: Call, config: Config, target: Target) -> list[Argument]:
    # An input that the call lacks is stood in for by b, and never read.
    buffers = dict.fromkeys(("up", *VECTORS), 1) | {name: 2 + i for i, name in enumerate(call.options.extras)}
    out = len(call.inputs)
    arguments: list[Argument] = [Pointer(buffer) for buffer in (0, 1, buffers["up"], out)]
    arguments += [Size.of(buffer, axis) for buffer in (0, 1, out) for axis in range(3)]
    for name in VECTORS:
        arguments += (Pointer(buffers[name], align=1), Size.of(buffers[name], 0), Size.of(buffers[name], 1))
    return [*arguments, config.band, target.sms // config.cluster]


GEMM = Tunable(
    name="gemm",
    entry="jax_kernels.kernels.gemm.kernel:Gemm",
    results=_results,
    default=lambda c, t: Config(128, 256),
    candidates=lambda c, t: [],
    static=_static,
    arguments=_arguments,
)
