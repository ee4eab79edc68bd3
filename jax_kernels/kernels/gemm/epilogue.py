"""From sums to results: scales, bias, activation and gate, all in float32."""

from collections.abc import Iterable
from typing import NamedTuple

from cutlass import Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import schedule
from jax_kernels.kernels.gemm.activations import ACTIVATIONS
from jax_kernels.kernels.gemm.schedule import Tile, Work
from jax_kernels.kernels.gemm.variant import ITEM_BYTES, Variant


class Vector(NamedTuple):
    """A [batch, length] array. Either may be 1, and is then broadcast."""

    address: Int64
    batch: Uint32
    length: Uint32


class Vectors(NamedTuple):
    a_scale: Vector
    b_scale: Vector
    bias: Vector


class Terms(NamedTuple):
    """A tile's part of the vectors, as raw bits. Lane l holds columns 2l and 2l + 1 of every 64."""

    a_scale: list[Uint32]
    b_scale: list[Uint32]
    bias: list[Uint32]


def prefetch(v: Variant, work: Work, vectors: Vectors, tile: Tile, row: Uint32) -> Terms:
    """Starts the loads ahead of the main loop, which hides them. `row` is the warp's first."""

    def fetch(vector: Vector, dtype: str | None, positions: Iterable[Uint32]) -> list[Uint32]:
        if not dtype:
            return []
        first, item = (
            Int64(schedule.shared(v, work, tile.batch, vector.batch)) * Int64(vector.length),
            ITEM_BYTES[dtype],
        )
        places = [first + Int64(ptx.smaller(position, vector.length - 1)) for position in positions]
        return [ptx.load("global.nc", vector.address + place * item, bits=8 * item) for place in places]

    rows = [row + ptx.lane() // 4 + offset for strip in range(v.strips) for offset in (64 * strip, 64 * strip + 8)]
    columns = [tile.column + 2 * ptx.lane() + first + i for first in range(0, v.out_n, 64) for i in (0, 1)]
    return Terms(
        fetch(vectors.a_scale, v.a_scale_dtype, rows),
        fetch(vectors.b_scale, v.b_scale_dtype, columns),
        fetch(vectors.bias, v.bias_dtype, (schedule.b_row(v, work, tile, column) for column in columns)),
    )


def _to_float(bits: Uint32, dtype: str) -> Float32:
    if dtype == "float16":
        return ptx.compute("{ .reg .b16 h; cvt.u16.u32 h, $1; cvt.f32.f16 $0, h; }", Float32, bits)
    return ptx.compute("mov.b32 $0, $1;", Float32, bits << 16 if dtype == "bfloat16" else bits)


def _column_pair(held: list[Uint32], dtype: str, group: int) -> list[Float32]:
    holder = 4 * (group % 8) + ptx.lane() % 4
    return [ptx.shuffle_from(_to_float(held[group // 8 * 2 + i], dtype), holder) for i in (0, 1)]


def finish(v: Variant, sums: list[Float32], terms: Terms, strip: int, group: int) -> list[Float32]:
    """This thread's four results in a group of 8 columns."""
    values = sums[4 * group : 4 * group + 4]
    if v.a_scale_dtype:
        values = [x * _to_float(terms.a_scale[2 * strip + i // 2], v.a_scale_dtype) for i, x in enumerate(values)]
    if v.b_scale_dtype:
        scales = _column_pair(terms.b_scale, v.b_scale_dtype, group)
        values = [x * scales[i % 2] for i, x in enumerate(values)]
    if v.bias_dtype:
        biases = _column_pair(terms.bias, v.bias_dtype, group)
        values = [x + biases[i % 2] for i, x in enumerate(values)]
    values = [ACTIVATIONS[v.activation](x) for x in values]
    if v.gated:
        values = [x * sums[len(sums) // 2 + 4 * group + i] for i, x in enumerate(values)]
    return values
