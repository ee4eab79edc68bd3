"""Brings the scales and zero points to the consumers, in a table in shared memory for each stage.

They are too narrow and too loosely aligned to be copied, so threads load them, and convert the scales to float32. Those
are a helper's threads, or else the producer's own, where all of them are needed to copy a large tile.
Neighbouring threads fetch consecutive scales of one row, which serve several steps. Each thread writes its scale when
the stage of that scale's step is free. Past the end of K a scale is zero, so a tile that lies outside both operands
gives zeros.

A zero point is held as two 16-bit numbers, which are subtracted one after the other. That is exact for integers.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self

from cutlass import Boolean, Float32, Int32, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx, widening
from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Helper, Loader, Part, PipelineState, Tile
from jax_kernels.kernels.quantized.planning.arguments import BlockScales
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits
from jax_kernels.kernels.traced import Traced
from jax_kernels.runtime import dtypes


def fetching_thread(traits: QuantizedTraits) -> Uint32:
    """This thread's number among those that fetch the scales."""
    return pipeline.helper_thread() if traits.has_helper else ptx.thread()


def shared_entries(traits: QuantizedTraits, count: int, threads_per_entry: int) -> list[tuple[Uint32, Boolean]]:
    """This thread's share of `count` entries, each with whether it exists."""
    first = fetching_thread(traits) // threads_per_entry
    offsets = range(0, count, traits.scale_threads // threads_per_entry)
    return [(first + x, Boolean(True) if x + offsets.step <= count else first + x < count) for x in offsets]


def _b_scale_offset(traits: QuantizedTraits, group: Uint32 | int, entry: Uint32 | int) -> Uint32:
    """The offset in bytes, within a stage's table, of one of a group's scales of `b`."""
    return Uint32(4 * traits.a_scale_count + (group * traits.b_scale_count + entry) * traits.b_scale_bytes)


def b_scale_address(traits: QuantizedTraits, stage: Uint32, group: int, column: Uint32 | int) -> Uint32:
    """The address in shared memory of a group's scale for one of the tile's columns of `b`."""
    return pipeline.table(traits, stage) + _b_scale_offset(traits, group, column // traits.b_rows_per_scale)


def interleaved_row(traits: QuantizedTraits, strip: int, warp_row: Uint32) -> Uint32:
    """Which of a tile's interleaved weights is one of this warp's 16 rows in a strip. The later strips are up's."""
    is_up, gate_strip = divmod(strip, traits.strips // 2)
    return 2 * (pipeline.first_row(traits, gate_strip) + warp_row) + is_up


def load_weight_scales(traits: QuantizedTraits, stage: Uint32, group: int, strip: int, word: int = 0) -> list[Uint32]:
    """Loads the scales of this thread's two rows in a swapped strip or, with `word=1`, their zero points."""
    rows = pipeline.thread_rows(traits, strip)
    if traits.is_interleaved:
        rows = [interleaved_row(traits, strip, ptx.lane() // 4 + 8 * half) for half in (0, 1)]
    rows = rows[: 1 if traits.b_rows_per_scale > 1 else 2]
    loaded = [
        ptx.load("shared", b_scale_address(traits, stage, group, row) + 4 * word, Uint32 if word else Float32)
        for row in rows
    ]
    return [loaded[0], loaded[-1]]


def _decode_scale(dtype: str, bits: Uint32) -> Float32:
    """Converts a scale's bits to float32. The dtype uint8 stands for e8m0."""
    if dtypes.is_fp8(dtype):
        return widening.widen_to_floats(bits, dtype)[0]
    if dtype != "uint8":
        return ptx.widened(dtype, [bits])[0]
    power = ptx.bitcast(ptx.larger(bits << 23, Uint32(1 << 22)), Float32)
    return ptx.fma(power, Float32(0), power)  # The code 255 stands for NaN, and this turns its infinity into that.


def encode_zero_point(traits: QuantizedTraits, bits: Uint32) -> Uint32:
    """Packs a zero point plus `widening.excess` as two 16-bit numbers: that sum rounded, and the remainder."""
    dtype, excess = str(traits.zero_points_dtype), float(widening.excess(traits.b_dtype, traits.a_dtype))
    if dtypes.is_integer(dtype):
        value = Float32(Int32(bits << 24) >> 24 if dtype == "int8" else Int32(bits))
    else:
        value = ptx.widened(dtype, [bits])[0]
    first = ptx.unpacked(traits.a_dtype, ptx.packed(traits.a_dtype, [value + excess] * 2))[0]
    return ptx.packed(traits.a_dtype, [first, value - (first - excess)])[0]


class TableEntry(NamedTuple):
    """A float32 scale, and perhaps its zero point, with the offset in a table at which they belong."""

    offset: Uint32
    exists: Boolean
    words: list[Uint32]


@dataclasses.dataclass(frozen=True)
class ScaleSource(Traced):
    """The scales and zero points in global memory of `a`, or of one of the equal pieces of a tile of `b`."""

    piece: int | None  # which piece of `b` it is, 0 for the gate or the only one and 1 for up; None for `a`
    scales: Int64
    zero_points: Int64
    global_scale: Int64
    rows: Uint32
    columns: Uint32
    block_rows: Divisor
    block_k: Divisor
    start: Uint32  # the row of the weights that gives the result's first column

    @classmethod
    def of(cls, block_scales: BlockScales, piece: int | None, start: Int64 | int = 0) -> Self:
        block_rows, block_k = (Divisor.of(Uint32(size)) for size in (block_scales.block_rows, block_scales.block_k))
        sizes = Uint32(block_scales.rows), Uint32(block_scales.columns)
        return cls(piece, *block_scales.arrays, *sizes, block_rows, block_k, Uint32(start))

    def _thread_entries(self, traits: QuantizedTraits) -> list[tuple[Uint32, Boolean]]:
        """The numbers of the table's entries that this thread fetches, each with whether it exists."""
        count = traits.a_scale_count if self.piece is None else self._entries_per_piece(traits)
        return shared_entries(traits, count, traits.scales_per_fetch)

    def _entries_per_piece(self, traits: QuantizedTraits) -> int:
        return traits.b_scale_count // traits.b_pieces

    def _dtype(self, traits: QuantizedTraits) -> str:
        return str(traits.a_scales_dtype if self.piece is None else traits.b_scales_dtype)

    def fetch(self, traits: QuantizedTraits, tile: Tile, k: Uint32) -> list[list[Uint32]]:
        """Loads the bits of any global scale, and then for each of this thread's entries, its scale and zero point."""
        is_a, fetched = self.piece is None, []
        k += fetching_thread(traits) % traits.scales_per_fetch * (TILE_K // traits.groups_per_stage)
        first_weight = 2 * tile.column if traits.is_interleaved else tile.column + self.start
        batch, corner = (tile.a_batch, tile.row) if is_a else (tile.b_batch, first_weight)
        first = Int64(batch) * Int64(self.rows) * Int64(self.columns) + Int64(self.block_k.divide(k)[0])
        arrays = [(self.scales, self._dtype(traits)), (self.zero_points, traits.zero_points_dtype)]
        starts = [
            (address + first * (dtypes.bits(dtype) // 8), dtypes.bits(dtype)) for address, dtype in arrays if dtype
        ]
        for entry, exists in self._thread_entries(traits):
            if is_a or traits.b_has_single_row_blocks:
                row = corner + entry
            else:
                row = self.block_rows.divide(corner + entry * traits.b_rows_per_scale)[0]
            row, when = ptx.smaller(row, self.rows - 1), exists & (k < tile.k_end)
            addresses = [(start + Int64(row) * Int64(self.columns * (bits // 8)), bits) for start, bits in starts]
            fetched.append([ptx.load("global.nc.L2::128B", x, bits=bits, when=when) for x, bits in addresses])
        return [self.fetch_global_scale(traits, tile), *fetched]

    def fetch_global_scale(self, traits: QuantizedTraits, tile: Tile) -> list[Uint32]:
        return [ptx.load("global.nc", self.global_scale + Int64(tile.b_batch) * 4)] if traits.has_global_scale else []

    def decoded(self, traits: QuantizedTraits, bits: Uint32, global_scale: list[Uint32]) -> Float32:
        return math.prod(ptx.widened("float32", global_scale), start=_decode_scale(self._dtype(traits), bits))

    def table_entries(self, traits: QuantizedTraits, fetched: list[list[Uint32]]) -> list[TableEntry]:
        group, entries = fetching_thread(traits) % traits.groups_per_stage, []
        for (entry, exists), (scale, *zero_point) in zip(self._thread_entries(traits), fetched[1:], strict=True):
            if self.piece is None:
                offset = entry * 4
            else:
                offset = _b_scale_offset(traits, group, self.piece * self._entries_per_piece(traits) + entry)
            words = [
                ptx.bitcast(self.decoded(traits, scale, fetched[0]), Uint32),
                *(encode_zero_point(traits, x) for x in zero_point),
            ]
            entries.append(TableEntry(offset, exists, words))
        return entries


# The raw bits that one thread has fetched: for each source, what its `fetch` gave.
_Fetched = list[list[list[Uint32]]]


@dataclasses.dataclass(frozen=True)
class ScaleTables(Part):
    """Fills the stages' tables. One fetch serves several steps."""

    traits: QuantizedTraits
    sources: list[ScaleSource]

    @property
    def steps_per_fetch(self) -> int:
        return self.traits.scales_per_fetch // self.traits.groups_per_stage

    def fetch(self, tile: Tile, step: Uint32) -> _Fetched:
        return [source.fetch(self.traits, tile, tile.first_k + step * TILE_K) for source in self.sources]

    def entries(self, fetched: _Fetched) -> list[TableEntry]:
        pairs = zip(self.sources, fetched, strict=True)
        return [entry for source, bits in pairs for entry in source.table_entries(self.traits, bits)]

    def is_due(self, step: Uint32) -> Boolean:
        """Whether the entries that this thread has fetched belong to a step."""
        traits = self.traits
        return (
            fetching_thread(traits) % traits.scales_per_fetch // traits.groups_per_stage == step % self.steps_per_fetch
        )

    def write(self, entries: list[TableEntry], stage: Uint32, is_due: Boolean) -> None:
        """Writes this thread's entries of a free stage's table, and arrives at the stage's `full` barrier."""
        for offset, exists, words in entries:
            ptx.store_vector("shared", pipeline.table(self.traits, stage) + offset, words, when=exists & is_due)
        pipeline.arrive_at_full(self.traits, stage)


@dataclasses.dataclass(frozen=True)
class ScaleHelper(Helper):
    """The helper that fills each stage's table."""

    traits: QuantizedTraits
    tables: ScaleTables

    def _write(self, entries: list[TableEntry], state: PipelineState, step: Uint32) -> None:
        is_due = self.tables.is_due(step)
        pipeline.wait_until_empty(self.traits, state._replace(phase=state.phase ^ 1))
        self.tables.write(entries, state.stage, is_due)

    @cute.jit
    def supply(self, tile: Tile, state: PipelineState) -> PipelineState:
        """Fills the tables of a tile's stages.

        With 16-bit activations, the next fetch starts before the last one's steps are written. With fp8 activations
        there are no registers for that, and one fetch lasts long enough without it.
        """
        step, fetched = Uint32(0), self.tables.fetch(tile, Uint32(0))
        while step < tile.steps:
            entries, end = self.tables.entries(fetched), step + self.tables.steps_per_fetch
            if const_expr(self.traits.widens_weights):
                fetched = self.tables.fetch(tile, end)
            while step < ptx.smaller(end, tile.steps):
                self._write(entries, state, step)
                state = pipeline.advance(self.traits, state)
                step += 1
            if const_expr(not self.traits.widens_weights):
                fetched = self.tables.fetch(tile, end)
        return state


def _fetch(tables: ScaleTables, tile: Tile, step: Uint32) -> _Fetched:
    """Hides a method call, which the compiler would take for a change to `tables` if it stood in a branch."""
    return tables.fetch(tile, step)


@cute.jit
def _for_step(tables: ScaleTables, tile: Tile, step: Uint32, current: _Fetched, upcoming: _Fetched) -> list[_Fetched]:
    """Gives the fetch that serves a step and the one after it, from those of the step before."""
    if step % tables.steps_per_fetch == 0:
        current, upcoming = upcoming, _fetch(tables, tile, step + tables.steps_per_fetch)
    return [current, upcoming]


@dataclasses.dataclass(frozen=True)
class LoaderWithScales(Loader):
    """Wraps a cooperative loader, whose threads then also fill each stage's table, and arrive a second time."""

    is_cooperative: ClassVar[bool] = True
    arrivals: ClassVar[int] = 2

    inner: Loader
    tables: ScaleTables

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Any]:
        """Gives the inner loader's values, the fetch that serves the first step, and the next fetch."""
        steps = 0, self.tables.steps_per_fetch
        return [self.inner.locate(tile, history), *(self.tables.fetch(tile, Uint32(step)) for step in steps)]

    def advance(self, tile: Tile, located: list[Any], k: Uint32) -> list[Any]:
        fetches = _for_step(self.tables, tile, (k - tile.first_k) // TILE_K, located[1], located[2])
        return [self.inner.advance(tile, located[0], k), *fetches]

    def counted_bytes(self, located: list[Any]) -> Uint32 | int:
        return self.inner.counted_bytes(located[0])

    def load(self, tile: Tile, located: list[Any], k: Uint32, stage: Uint32) -> None:
        """The table comes first, because its arrival may wait for the copies that are in flight."""
        self.tables.write(self.tables.entries(located[1]), stage, self.tables.is_due((k - tile.first_k) // TILE_K))
        self.inner.load(tile, located[0], k, stage)

    def finish(self) -> None:
        self.inner.finish()


def add_scaled(total: Float32, term: Float32, factors: list[Float32]) -> Float32:
    """Gives `total` plus `term` times all the factors, of which there may be none."""
    return ptx.fma(math.prod(factors[1:], start=term), factors[0], total) if factors else total + term
