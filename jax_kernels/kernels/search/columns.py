"""What the first pass of a search knows of each row of the database, which is a column of its tile.

Each thread looks after one or two of the tile's columns. It fetches their bias and their squared norms, or it sums
those squares from the stages while wgmma reads them too. It turns them into the term that is added to the column's
products and, for cosines and for rows that have scales, the factor that multiplies them. It writes those to a table in
shared memory. After a barrier, each lane reads the terms of its own accumulators from there, four at a time.

A filtering pass (exact.py) also gives the largest squared norm in each chunk. Filtered rows do not count in it. A row
whose norm is too large or too small for the error bound counts as infinite, so its chunk is always scored exactly.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm import named_barriers, pipeline
from jax_kernels.kernels.gemm.loops.plain import Observer, PlainLoop
from jax_kernels.kernels.gemm.parts import Accumulators, Part, Tile
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled
from jax_kernels.kernels.search import exact
from jax_kernels.kernels.search.bias import Bias, is_filtered

# The parts of a table, each with a word for every column.
_TERMS, _FACTORS, _SQUARES, _PARTS = range(4)


class Table(NamedTuple):
    address: Uint32
    has_filtered: Boolean


def table_bytes(traits: GemmTraits) -> int:
    """Each group of warps that share tiles has two tables, so that it fills one while a slow warp reads the other."""
    return 2 * (traits.consumers // traits.tile_consumers) * _PARTS * traits.tile_n * 4


def _thread(traits: GemmTraits) -> Uint32:
    """Among those that share the tile."""
    return (ptx.thread() - 128) % (128 * traits.tile_consumers)


def _own(traits: GemmTraits) -> list[Uint32]:
    """The columns of a tile that this thread looks after. The last may lie past the tile."""
    return [_thread(traits) + first for first in range(0, traits.tile_n, 128 * traits.tile_consumers)]


@dataclasses.dataclass(frozen=True)
class Columns(Part):
    metric: str | None
    chunk: int
    bias: Bias | None  # one that all of a tile's queries share
    norms: Int64 | None
    norms_batch: Uint32
    scales: Int64 | None
    longest: Int64
    down: Divisor  # the number of tiles in a column
    queries: Uint32
    chunks: Uint32
    n: Uint32

    @property
    def has_terms(self) -> bool:
        return self.bias is not None or self.scales is not None or self.metric in exact.KNN_METRICS

    def reports(self, tile: Tile) -> Boolean:
        """Whether this tile writes its chunks' norms. The tiles of a column take turns, to spread the work."""
        row = self.down.divide(tile.column // self.traits.tile_n)[1] * self.traits.tile_m
        return row - tile.row < self.traits.tile_m

    def prefetch(self, tile: Tile) -> list[list[Uint32]]:
        """The raw bits of this thread's biases, and its norms and scales."""
        columns, biases, norms = [tile.column + own for own in _own(self.traits)], [], []
        if self.bias:
            row = self.bias.row_of(tile.batch * self.queries)
            biases = [self.bias.fetch(row, column) for column in columns]
        if self.norms is not None:
            row = self.norms + Int64(ptx.smaller(tile.batch, self.norms_batch - 1)) * Int64(self.n) * 4
            norms = [
                ptx.load("global.nc", row + Int64(column) * 4, Float32, when=column < self.n) for column in columns
            ]
        scales = []
        if self.scales is not None:
            row = self.scales + Int64(tile.b_batch) * Int64(self.n) * 4
            scales = [ptx.load("global.nc", row + Int64(x) * 4, Float32, when=x < self.n) for x in columns]
        return [biases, norms, scales]

    def _entries(self, term: Float32, square: Float32, set_bits: Uint32, scale: Float32 | None) -> dict[int, Float32]:
        # Rows of 8 bits are widened to normal numbers, whatever their scales.
        least = exact.smallest_square("float32" if self.traits.has_helper else self.traits.b_dtype)
        if scale is not None:
            square, set_bits = (
                square * scale * scale,
                ptx.select((ptx.reinterpreted(scale, Uint32) << 1) == 0, 0, set_bits),
            )
        is_bounded, size, entries = square <= exact.LARGEST_SQUARE, square, {}
        if self.metric == "cosine":
            is_bounded &= (square >= least) | (set_bits == 0)
            entries[_FACTORS] = ptx.select(is_bounded & (set_bits != 0), exact.inverse_root(square), 0.0)
            size = Float32(1)
        is_out = is_filtered(term)
        if self.metric in exact.KNN_METRICS:
            is_out |= exact.is_nan(square)
            term = ptx.select(is_bounded, term - 0.5 * square if self.metric == "l2" else term, -math.inf)
        if scale is not None:
            factor = scale * entries[_FACTORS] if _FACTORS in entries else scale
            entries[_FACTORS] = ptx.select(is_filtered(term), 0.0, factor)
        entries[_SQUARES] = ptx.select(is_out, 0.0, ptx.select(is_bounded, size, math.inf))
        return entries | {_TERMS: term}

    def _report(self, tile: Tile, table: Uint32) -> None:
        """The bits of squares are ordered as the squares are."""
        first = 4 * _thread(self.traits)
        address, exists = table + (_SQUARES * self.traits.tile_n + first) * 4, first < self.traits.tile_n
        largest = functools.reduce(ptx.larger, ptx.load_vector("shared", address, when=exists))
        for bit in range((self.chunk // 4).bit_length() - 1):
            largest = ptx.larger(largest, ptx.shuffle_xor(largest, 1 << bit))
        number = (tile.column + first) // self.chunk
        address = self.longest + (Int64(tile.batch) * Int64(self.chunks) + Int64(number)) * 4
        ptx.store("global", address, largest, when=exists & (first % self.chunk == 0) & (number < self.chunks))

    def fill_table(self, tile: Tile, prefetched: list[list[Any]], observed: list[Any], done: Uint32) -> Table:
        traits, (biases, norms, scales), owned = self.traits, prefetched, _own(self.traits)
        group, has_filtered = pipeline.consumer_warp() // (4 * traits.tile_consumers), Boolean(False)
        table = pipeline.epilogue_memory(traits) + (2 * group + done % 2) * (_PARTS * traits.tile_n * 4)
        for i, own in enumerate(owned):
            term = self.bias.value(biases[i]) if self.bias else Float32(0)
            entries = {_TERMS: ptx.select(tile.column + own < self.n, term, -math.inf)}
            if self.metric:
                square, set_bits = (norms[i], Uint32(0)) if norms else observed[2 * i :][:2]
                entries = self._entries(entries[_TERMS], square, set_bits, scales[i] if scales else None)
            has_filtered |= (own < traits.tile_n) & is_filtered(entries[_TERMS])
            # Of every 16 columns, the four that one lane holds come to lie side by side.
            by_lane = own // 16 * 16 + own % 8 // 2 * 4 + own % 16 // 8 * 2 + own % 2
            for part, entry in entries.items():
                place = part * traits.tile_n + (own if part == _SQUARES else by_lane)
                ptx.store("shared", table + place * 4, entry, when=own < traits.tile_n)
        has_filtered = ptx.sync_some_any(named_barriers.EPILOGUE + group, 128 * traits.tile_consumers, has_filtered)
        if self.metric:
            _when(self.reports(tile), functools.partial(self._report, tile, table))
        return Table(table, has_filtered)

    def _read(self, table: Table, part: int, first: int) -> list[Float32]:
        return ptx.load_vector(
            "shared", table.address + ptx.lane() % 4 * 16 + (part * self.traits.tile_n + first) * 4, Float32
        )

    def without_filtered(self, table: Table, accumulators: Accumulators) -> Accumulators:
        """Zeros in the columns whose term is -inf, so that their scores are -inf even where their products are NaN."""
        cleared: Accumulators = [[] for _ in accumulators]
        for first in range(0, self.traits.tile_n, 16):
            terms = self._read(table, _TERMS, first)
            for kept, strip in zip(cleared, accumulators, strict=True):
                held = enumerate(strip[first // 2 :][:8])
                kept += [ptx.select(is_filtered(terms[i // 4 * 2 + i % 2]), 0.0, x) for i, x in held]
        return cleared

    def scores(self, table: Table, first: int, strips: Accumulators) -> Accumulators:
        """From this lane's eight accumulators of each strip in the 16 columns from `first` on."""
        terms, places = self._read(table, _TERMS, first), [i // 4 * 2 + i % 2 for i in range(8)]
        if self.metric != "cosine" and self.scales is None:
            return [[x + terms[place] for x, place in zip(held, places, strict=True)] for held in strips]
        factors = self._read(table, _FACTORS, first)
        return [[ptx.fma(x, factors[i], terms[i]) for x, i in zip(held, places, strict=True)] for held in strips]


@cute.jit
def _when(condition: Boolean, action: Any) -> None:
    if condition:
        action()


def _with_row(traits: GemmTraits, stage: Uint32, row: Uint32, square: Float32, set_bits: Uint32) -> list[Any]:
    """Adds a row's squares in one stage, and its bits. The swizzle spreads a warp's rows over all banks."""
    for offset in range(0, ROW_BYTES, 16):
        words = ptx.load_vector("shared", swizzled(pipeline.b_tile(traits, stage), row, Uint32(offset)))
        for x in ptx.widened(traits.b_dtype, words):
            square = ptx.fma(x, x, square)
        set_bits |= functools.reduce(Uint32.__or__, words) & (0x7FFFFFFF if traits.b_dtype == "float32" else 0x7FFF7FFF)
    return [square, set_bits]


@cute.jit
def _with_row_if(traits: GemmTraits, is_wanted: Boolean, stage: Uint32, row: Uint32, sums: list[Any]) -> list[Any]:
    if is_wanted & (row < traits.tile_n):
        sums = _with_row(traits, stage, row, sums[0], sums[1])
    return sums


def _with_stage(traits: GemmTraits, is_wanted: Boolean, observed: list[Any], stage: Uint32) -> list[Any]:
    pairs = [_with_row_if(traits, is_wanted, stage, own, observed[2 * i :][:2]) for i, own in enumerate(_own(traits))]
    return [x for pair in pairs for x in pair]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowNormLoop(PlainLoop):
    """Also gives, for each of a thread's columns, the sum of its squares and a word that is zero if they all are."""

    columns: Columns

    def observer(self, tile: Tile) -> tuple[list[Any], Observer]:
        is_wanted = Boolean(True) if self.columns.metric in exact.KNN_METRICS else self.columns.reports(tile)
        return [Float32(0), Uint32(0)] * len(_own(self.traits)), functools.partial(_with_stage, self.traits, is_wanted)
