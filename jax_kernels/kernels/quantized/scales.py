"""Brings the scales and zero points to the consumers, in a table for each stage.

They are too narrow and too loosely aligned for TMA, so a helper loads them, and makes float32 of the scales.
Neighbouring threads fetch a run of one row's, which serves several steps, and each writes its own when the stage of
that step is free. Past the end of K a scale is zero, so a tile that lies outside both operands gives zeros.

A zero point is held as two 16-bit numbers, which are subtracted one after the other. That is exact for integers.
"""

import dataclasses
from typing import NamedTuple, Self

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Cursor, Helper, Tile, Traced
from jax_kernels.kernels.gemm.schedulers.divisor import Divisor
from jax_kernels.kernels.gemm.sm90 import instructions, output, pipeline
from jax_kernels.kernels.gemm.sm90.main_loop import Waves
from jax_kernels.kernels.gemm.sm90.tiling import HELPERS
from jax_kernels.kernels.quantized import widening
from jax_kernels.kernels.quantized.arguments import Blocks
from jax_kernels.kernels.quantized.tiling import TILE_K, Quantizing
from jax_kernels.runtime import dtypes


def _b_entry(v: Quantizing, group: Uint32 | int, entry: Uint32 | int) -> Uint32:
    """Its offset in a table."""
    return Uint32(4 * v.a_entries + (group * v.b_entries + entry) * v.b_entry_bytes)


def _b_address(v: Quantizing, stage: Uint32, group: int, column: Uint32 | int) -> Uint32:
    return pipeline.table(v, stage) + _b_entry(v, group, column // v.b_span)


def of_weights(v: Quantizing, stage: Uint32, group: int, strip: int, word: int = 0) -> list[Uint32]:
    """The scales of this thread's two rows in a swapped strip or, as word 1, their zero points."""
    rows = pipeline.own_rows(v, strip)[: 1 if v.b_span > 1 else 2]
    found = [
        ptx.load("shared", _b_address(v, stage, group, row) + 4 * word, Uint32 if word else Float32) for row in rows
    ]
    return [found[0], found[-1]]


def _scale(dtype: str, bits: Uint32) -> Float32:
    if dtype != "uint8":
        return ptx.widened(dtype, [bits])[0]
    return ptx.reinterpreted(bits << 23 | ptx.select((bits == 0) | (bits == 255), Uint32(1 << 22), 0), Float32)


def _zero_point(v: Quantizing, bits: Uint32) -> Uint32:
    dtype, excess = str(v.zero_points_dtype), float(widening.excess(v.b_dtype, v.a_dtype))
    if dtypes.is_integer(dtype):
        value = Float32(Int32(bits << 24) >> 24 if dtype == "int8" else Int32(bits))
    else:
        value = ptx.widened(dtype, [bits])[0]
    first = ptx.unpacked(v.a_dtype, output.packed(v.a_dtype, [value + excess] * 2))[0]
    return output.packed(v.a_dtype, [first, value - (first - excess)])[0]


class _Fetched(NamedTuple):
    offset: Uint32
    exists: Boolean
    words: list[Uint32]


@dataclasses.dataclass(frozen=True)
class Source(Traced):
    """The scales of `a`, or of one of the equal pieces of a tile of `b`."""

    piece: int | None
    scales: Int64
    zero_points: Int64
    rows: Uint32
    columns: Uint32
    block_rows: Divisor
    block_k: Divisor
    start: Uint32  # the matrix's row for the result's first column

    @classmethod
    def of(cls, given: Blocks, piece: int | None, start: Int64 | int = 0) -> Self:
        block_rows, block_k = (Divisor.of(Uint32(size)) for size in (given.block_rows, given.block_k))
        sizes = Uint32(given.rows), Uint32(given.columns)
        return cls(piece, given.scales, given.zero_points, *sizes, block_rows, block_k, Uint32(start))

    def fetch(self, v: Quantizing, tile: Tile, k: Uint32) -> list[_Fetched]:
        is_a, thread, found = self.piece is None, pipeline.helper_thread(), []
        count, span = (v.a_entries, 1) if is_a else (v.b_entries // (1 + v.gated), v.b_span)
        batch, corner = (tile.a_batch, tile.row) if is_a else (tile.b_batch, tile.column + self.start)
        dtype, k = str(v.a_scales_dtype if is_a else v.b_scales_dtype), k + thread % v.run * (TILE_K // v.groups)
        arrays = [(self.scales, dtype), *([(self.zero_points, v.zero_points_dtype)] if v.zero_points_dtype else [])]
        first = Int64(batch) * Int64(self.rows) * Int64(self.columns) + Int64(self.block_k.divide(k)[0])
        loaded = []
        for entry in (thread // v.run + above for above in range(0, count, HELPERS // v.run)):
            row = ptx.smaller(self.block_rows.divide(corner + entry * span)[0], self.rows - 1)
            place, when = first + Int64(row) * Int64(self.columns), (entry < count) & (k < tile.k_end)
            sizes = [(address, dtypes.bits(kind)) for address, kind in arrays]
            bits = [ptx.load("global.nc.L2::128B", x + place * (n // 8), bits=n, when=when) for x, n in sizes]
            loaded.append((entry, bits))
        for entry, (scale, *zero_point) in loaded:
            offset = entry * 4 if self.piece is None else _b_entry(v, thread % v.groups, self.piece * count + entry)
            words = [ptx.reinterpreted(_scale(dtype, scale), Uint32), *(_zero_point(v, x) for x in zero_point)]
            found.append(_Fetched(offset, entry < count, words))
        return found


@dataclasses.dataclass(frozen=True)
class Supplier(Helper):
    v: Quantizing
    sources: list[Source]

    def _fetch(self, tile: Tile, step: Uint32) -> list[_Fetched]:
        return [x for source in self.sources for x in source.fetch(self.v, tile, tile.first_k + step * TILE_K)]

    def _write(self, fetched: list[_Fetched], cursor: Cursor, step: Uint32) -> None:
        v = self.v
        is_due = pipeline.helper_thread() % v.run // v.groups == step % (v.run // v.groups)
        instructions.barrier_wait(pipeline.empty(v, cursor.stage), cursor.parity ^ 1)
        for offset, exists, words in fetched:
            ptx.store_vector("shared", pipeline.table(v, cursor.stage) + offset, words, when=exists & is_due)
        instructions.barrier_arrive(pipeline.full(v, cursor.stage))

    @cute.jit
    def supply(self, tile: Tile, cursor: Cursor) -> Cursor:
        step = Uint32(0)
        while step < tile.steps:
            fetched, end = self._fetch(tile, step), ptx.smaller(step + self.v.run // self.v.groups, tile.steps)
            while step < end:
                self._write(fetched, cursor, step)
                cursor = pipeline.following(self.v, cursor)
                step += 1
        return cursor


@dataclasses.dataclass(frozen=True)
class ScaledWaves(Waves):
    """The main loop where both operands are fp8."""

    v: Quantizing

    def factors(self, stage: Uint32, strip: int) -> list[list[Float32]]:
        v, pair = self.v, 2 * (ptx.lane() % 4)
        of_a, firsts = pipeline.table(v, stage), range(0, 2 * v.accumulators, 8)
        by_row: list[Float32] = []
        if v.b_entries if v.swapped else v.a_entries:
            rows = pipeline.own_rows(v, strip)
            by_row = (
                of_weights(v, stage, 0, strip)
                if v.swapped
                else [ptx.load("shared", of_a + 4 * x, Float32) for x in rows]
            )
        if not (v.a_entries if v.swapped else v.b_entries):
            return [by_row[i // 2 % 2 :][:1] for i in range(v.accumulators)]
        if not v.swapped and v.b_span > 1:
            spans = [ptx.load("shared", _b_address(v, stage, 0, x), Float32) for x in range(0, v.tile_n, v.b_span)]
            both = [[x * by_row[half] if by_row else x for half in (0, 1)] for x in spans]
            return [[both[2 * i // v.b_span][i // 2 % 2]] for i in range(v.accumulators)]
        places = [of_a + 4 * (x + pair) if v.swapped else _b_address(v, stage, 0, x + pair) for x in firsts]
        pairs = [ptx.load_vector("shared", place, Float32, words=2) for place in places]
        return [[pairs[i // 4][i % 2], *by_row[i // 2 % 2 :][:1]] for i in range(v.accumulators)]
