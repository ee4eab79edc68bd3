"""Brings the scales and zero points to the consumers, in a table for each stage.

They are too narrow and too loosely aligned for TMA, so a helper loads them, and makes float32 of the scales.
Neighbouring threads fetch a run of one row's, which serves several steps, and each writes its own when the stage of
that step is free. Past the end of K a scale is zero, so a tile that lies outside both operands gives zeros.

A zero point is held as two 16-bit numbers, which are subtracted one after the other. That is exact for integers.
"""

import dataclasses
import math
from typing import NamedTuple, Self

from cutlass import Boolean, Float32, Int32, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Helper, PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import HELPER_THREADS
from jax_kernels.kernels.quantized import widening
from jax_kernels.kernels.quantized.planning.arguments import Blocks
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits
from jax_kernels.kernels.traced import Traced
from jax_kernels.runtime import dtypes


def _b_entry(traits: QuantizedTraits, group: Uint32 | int, entry: Uint32 | int) -> Uint32:
    """Its offset in a table."""
    return Uint32(4 * traits.a_entries + (group * traits.b_entries + entry) * traits.b_entry_bytes)


def b_address(traits: QuantizedTraits, stage: Uint32, group: int, column: Uint32 | int) -> Uint32:
    return pipeline.table(traits, stage) + _b_entry(traits, group, column // traits.b_span)


def of_weights(traits: QuantizedTraits, stage: Uint32, group: int, strip: int, word: int = 0) -> list[Uint32]:
    """The scales of this thread's two rows in a swapped strip or, as word 1, their zero points."""
    rows = pipeline.thread_rows(traits, strip)[: 1 if traits.b_span > 1 else 2]
    found = [
        ptx.load("shared", b_address(traits, stage, group, row) + 4 * word, Uint32 if word else Float32) for row in rows
    ]
    return [found[0], found[-1]]


def _scale(dtype: str, bits: Uint32) -> Float32:
    if dtype != "uint8":
        return ptx.widened(dtype, [bits])[0]
    power = ptx.reinterpreted(ptx.larger(bits << 23, Uint32(1 << 22)), Float32)
    return ptx.fma(power, Float32(0), power)  # 255 stands for NaN, which this makes of the infinity.


def _zero_point(traits: QuantizedTraits, bits: Uint32) -> Uint32:
    dtype, excess = str(traits.zero_points_dtype), float(widening.excess(traits.b_dtype, traits.a_dtype))
    if dtypes.is_integer(dtype):
        value = Float32(Int32(bits << 24) >> 24 if dtype == "int8" else Int32(bits))
    else:
        value = ptx.widened(dtype, [bits])[0]
    first = ptx.unpacked(traits.a_dtype, ptx.packed(traits.a_dtype, [value + excess] * 2))[0]
    return ptx.packed(traits.a_dtype, [first, value - (first - excess)])[0]


class _Entry(NamedTuple):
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

    def _entries(self, traits: QuantizedTraits) -> list[tuple[Uint32, Boolean]]:
        """This thread's, with whether each exists."""
        count, first = (
            traits.a_entries if self.piece is None else self._count(traits),
            pipeline.helper_thread() // traits.run,
        )
        aboves = range(0, count, HELPER_THREADS // traits.run)
        return [(first + x, Boolean(True) if x + aboves.step <= count else first + x < count) for x in aboves]

    def _count(self, traits: QuantizedTraits) -> int:
        return traits.b_entries // (1 + traits.gated)

    def _dtype(self, traits: QuantizedTraits) -> str:
        return str(traits.a_scales_dtype if self.piece is None else traits.b_scales_dtype)

    def fetch(self, traits: QuantizedTraits, tile: Tile, k: Uint32) -> list[list[Uint32]]:
        """For each of this thread's entries, the bits of its scale, and of its zero point if there is one."""
        is_a, k, found = self.piece is None, k + pipeline.helper_thread() % traits.run * (TILE_K // traits.groups), []
        batch, corner = (tile.a_batch, tile.row) if is_a else (tile.b_batch, tile.column + self.start)
        first = Int64(batch) * Int64(self.rows) * Int64(self.columns) + Int64(self.block_k.divide(k)[0])
        arrays = [(self.scales, self._dtype(traits)), (self.zero_points, traits.zero_points_dtype)]
        starts = [(address + first * (dtypes.bits(kind) // 8), dtypes.bits(kind)) for address, kind in arrays if kind]
        for entry, exists in self._entries(traits):
            row = (
                corner + entry
                if is_a or traits.b_by_rows
                else self.block_rows.divide(corner + entry * traits.b_span)[0]
            )
            row, when = ptx.smaller(row, self.rows - 1), exists & (k < tile.k_end)
            places = [(start + Int64(row) * Int64(self.columns * (bits // 8)), bits) for start, bits in starts]
            found.append([ptx.load("global.nc.L2::128B", place, bits=bits, when=when) for place, bits in places])
        return found

    def converted(self, traits: QuantizedTraits, fetched: list[list[Uint32]]) -> list[_Entry]:
        group, found = pipeline.helper_thread() % traits.groups, []
        for (entry, exists), (scale, *zero_point) in zip(self._entries(traits), fetched, strict=True):
            offset = (
                entry * 4 if self.piece is None else _b_entry(traits, group, self.piece * self._count(traits) + entry)
            )
            words = [
                ptx.reinterpreted(_scale(self._dtype(traits), scale), Uint32),
                *(_zero_point(traits, x) for x in zero_point),
            ]
            found.append(_Entry(offset, exists, words))
        return found


@dataclasses.dataclass(frozen=True)
class ScaleLoader(Helper):
    traits: QuantizedTraits
    sources: list[Source]

    def _fetch(self, tile: Tile, step: Uint32) -> list[list[list[Uint32]]]:
        return [source.fetch(self.traits, tile, tile.first_k + step * TILE_K) for source in self.sources]

    def _converted(self, fetched: list[list[list[Uint32]]]) -> list[_Entry]:
        return [
            x for source, own in zip(self.sources, fetched, strict=True) for x in source.converted(self.traits, own)
        ]

    def _write(self, entries: list[_Entry], state: PipelineState, step: Uint32) -> None:
        traits = self.traits
        is_due = pipeline.helper_thread() % traits.run // traits.groups == step % (traits.run // traits.groups)
        pipeline.wait_until_empty(traits, state._replace(phase=state.phase ^ 1))
        for offset, exists, words in entries:
            ptx.store_vector("shared", pipeline.table(traits, state.stage) + offset, words, when=exists & is_due)
        pipeline.arrive_at_full(traits, state.stage)

    @cute.jit
    def supply(self, tile: Tile, state: PipelineState) -> PipelineState:
        """Beside fp8 activations there are no registers for the next run, and a run lasts long enough without it."""
        step, fetched = Uint32(0), self._fetch(tile, Uint32(0))
        while step < tile.steps:
            entries, end = self._converted(fetched), step + self.traits.run // self.traits.groups
            if const_expr(self.traits.widens):
                fetched = self._fetch(tile, end)
            while step < ptx.smaller(end, tile.steps):
                self._write(entries, state, step)
                state = pipeline.advance(self.traits, state)
                step += 1
            if const_expr(not self.traits.widens):
                fetched = self._fetch(tile, end)
        return state


def plus_term(total: Float32, term: Float32, factors: list[Float32]) -> Float32:
    return ptx.fma(math.prod(factors[1:], start=term), factors[0], total) if factors else total + term
