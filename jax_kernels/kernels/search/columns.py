"""The additive term and the factor that a search's first pass applies to each column of its tile.

A column of the tile is a row of the database, and each thread looks after one or two of them. It loads their bias and
their squared norms, or it sums those squares from the stages that the main loop multiplies. From these it computes the
term that is added to the column's products and, for cosines and for rows that have scales, the factor that multiplies
them. It writes those to a table in shared memory. After a barrier, each lane reads the terms of its own accumulators
from there, four at a time.

A filtering pass (exact.py) also gives the largest squared norm in each chunk. Rows that the bias masks out do not count
in it. A row whose norm is too large or too small for the error bound counts as infinite, so its chunk is always scored
exactly.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm import named_barriers, pipeline
from jax_kernels.kernels.gemm.loops.plain import Observer, PlainLoop
from jax_kernels.kernels.gemm.parts import Accumulators, Part, Tile
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled_rows
from jax_kernels.kernels.search import exact
from jax_kernels.kernels.search.bias import Bias, is_filtered
from jax_kernels.kernels.search.planning.arguments import INDEX_METRIC

# The sections of a table, and then their number. Each section has 32 bits for every column.
_TERMS, _FACTORS, _SQUARES, _SECTIONS = range(4)


class ColumnTable(NamedTuple):
    """A tile's table in shared memory, once it has been filled."""

    address: Uint32
    has_filtered: Boolean  # whether any column's term is -inf


def table_bytes(traits: GemmTraits) -> int:
    """The shared memory that all of a block's tables take.

    Each group of warps that share tiles has two tables, so that it fills one while a slow warp still reads the other.
    """
    return 2 * (traits.consumers // traits.tile_consumers) * _SECTIONS * traits.tile_n * 4


def thread_in_tile(traits: GemmTraits) -> Uint32:
    """This thread's number among the consumer threads that share its tile."""
    return (ptx.thread() - 128) % (128 * traits.tile_consumers)


def _thread_columns(traits: GemmTraits) -> list[Uint32]:
    """The columns of a tile that this thread looks after. The last may lie past the tile."""
    return [thread_in_tile(traits) + first for first in range(0, traits.tile_n, 128 * traits.tile_consumers)]


@dataclasses.dataclass(frozen=True)
class ColumnTerms(Part):
    """Fills a tile's table of terms and factors, and turns accumulators into scores with it."""

    metric: str | None  # It is None unless the pass only filters.
    chunk: int  # the number of database rows in a chunk
    bias: Bias | None  # the bias, if all of a tile's queries share one row of it
    norms: Int64 | None  # the address of the rows' squared norms, [norms_batch, n], if the caller gave them
    norms_batch: Uint32
    scales: Int64 | None  # the address of the rows' scales
    max_squares: Int64  # the address of the result that has each chunk's largest squared norm, [batch, chunks]
    tiles_down: Divisor  # the number of tiles along the queries
    queries: Uint32  # the number of queries in each member of the batch
    chunks: Uint32  # the number of chunks in the database
    n: Uint32  # the number of rows in the database

    @property
    def has_terms(self) -> bool:
        """Whether scores differ from products. If they do not, the table only serves to find the largest norms."""
        return self.bias is not None or self.scales is not None or self.metric in exact.KNN_METRICS

    def writes_norms(self, tile: Tile) -> Boolean:
        """Whether this tile writes its chunks' norms. One tile in each column of tiles does, in rotating rows.

        The rotation spreads that work over the blocks.
        """
        writer_row = self.tiles_down.divide(tile.column // self.traits.tile_n)[1] * self.traits.tile_m
        return writer_row - tile.row < self.traits.tile_m

    def prefetch(self, tile: Tile) -> list[list[Uint32]]:
        """Loads three lists for this thread's columns: raw biases, squared norms and scales. Any may be empty."""
        columns, biases, norms = [tile.column + in_tile for in_tile in _thread_columns(self.traits)], [], []
        if self.bias:
            row = self.bias.row_address(tile.batch * self.queries)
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

    def _table_entries(
        self, term: Float32, square: Float32, magnitude_bits: Uint32, scale: Float32 | None
    ) -> dict[int, Float32]:
        """Computes one column's entry for each section of the table.

        `term` is its bias, and `square` is its row's squared norm before scaling. Where the kernel has summed that norm
        itself, `magnitude_bits` is zero only if the whole row is zero.
        """
        if self.metric == INDEX_METRIC:  # `square` is then the row's own term, and the bound needs no norms.
            return {_TERMS: ptx.select(is_filtered(term), term, square), _FACTORS: scale, _SQUARES: Float32(0)}
        # Rows of 8 bits are widened to normal numbers, whatever their scales.
        min_square = exact.smallest_square("float32" if self.traits.has_helper else self.traits.b_dtype)
        if scale is not None:
            square = square * scale * scale
            magnitude_bits = ptx.select((ptx.bitcast(scale, Uint32) << 1) == 0, 0, magnitude_bits)
        is_bounded, reported_square, entries = square <= exact.LARGEST_SQUARE, square, {}
        if self.metric == "cosine":
            is_bounded &= (square >= min_square) | (magnitude_bits == 0)
            entries[_FACTORS] = ptx.select(is_bounded & (magnitude_bits != 0), exact.inverse_root(square), 0.0)
            reported_square = Float32(1)
        is_ignored = is_filtered(term)
        if self.metric in exact.KNN_METRICS:
            is_ignored |= exact.is_nan(square)
            term = ptx.select(is_bounded, term - 0.5 * square if self.metric == "l2" else term, -math.inf)
        if scale is not None:
            factor = scale * entries[_FACTORS] if _FACTORS in entries else scale
            entries[_FACTORS] = ptx.select(is_filtered(term), 0.0, factor)
        entries[_SQUARES] = ptx.select(is_ignored, 0.0, ptx.select(is_bounded, reported_square, math.inf))
        return entries | {_TERMS: term}

    def _write_max_squares(self, tile: Tile, table: Uint32) -> None:
        """Writes each chunk's largest squared norm. Squares are not negative, so their bits compare as integers."""
        first = 4 * thread_in_tile(self.traits)
        address, exists = table + (_SQUARES * self.traits.tile_n + first) * 4, first < self.traits.tile_n
        largest = functools.reduce(ptx.larger, ptx.load_vector("shared", address, when=exists))
        for bit in range((self.chunk // 4).bit_length() - 1):
            largest = ptx.larger(largest, ptx.shuffle_xor(largest, 1 << bit))
        chunk_number = (tile.column + first) // self.chunk
        address = self.max_squares + (Int64(tile.batch) * Int64(self.chunks) + Int64(chunk_number)) * 4
        ptx.store("global", address, largest, when=exists & (first % self.chunk == 0) & (chunk_number < self.chunks))

    def fill_table(
        self, tile: Tile, prefetched: list[list[Any]], observed: list[Any], tiles_done: Uint32
    ) -> ColumnTable:
        """Writes this thread's columns to the table, and waits until all threads that share the tile have done so.

        `observed` is what `RowNormLoop` summed. `tiles_done` counts this warpgroup's earlier tiles, and picks one of
        its two tables.
        """
        traits, (biases, norms, scales), columns = self.traits, prefetched, _thread_columns(self.traits)
        group, has_filtered = pipeline.consumer_warp() // (4 * traits.tile_consumers), Boolean(False)
        table = pipeline.epilogue_memory(traits) + (2 * group + tiles_done % 2) * (_SECTIONS * traits.tile_n * 4)
        for i, column in enumerate(columns):
            term = self.bias.to_float(biases[i]) if self.bias else Float32(0)
            entries = {_TERMS: ptx.select(tile.column + column < self.n, term, -math.inf)}
            if self.metric:
                square, magnitude_bits = (norms[i], Uint32(0)) if norms else observed[2 * i :][:2]
                entries = self._table_entries(entries[_TERMS], square, magnitude_bits, scales[i] if scales else None)
            has_filtered |= (column < traits.tile_n) & is_filtered(entries[_TERMS])
            # Of every 16 columns, the four that one lane holds come to lie side by side.
            permuted = column // 16 * 16 + column % 8 // 2 * 4 + column % 16 // 8 * 2 + column % 2
            for section, entry in entries.items():
                place = section * traits.tile_n + (column if section == _SQUARES else permuted)
                ptx.store("shared", table + place * 4, entry, when=column < traits.tile_n)
        has_filtered = ptx.named_barrier_any(named_barriers.EPILOGUE + group, 128 * traits.tile_consumers, has_filtered)
        if self.metric:
            _run_if(self.writes_norms(tile), functools.partial(self._write_max_squares, tile, table))
        return ColumnTable(table, has_filtered)

    def _read(self, table: ColumnTable, section: int, first: int) -> list[Float32]:
        """Reads a section's entries for this lane's four columns among the 16 from `first` on."""
        return ptx.load_vector(
            "shared", table.address + ptx.lane() % 4 * 16 + (section * self.traits.tile_n + first) * 4, Float32
        )

    def without_filtered(self, table: ColumnTable, accumulators: Accumulators) -> Accumulators:
        """Zeroes the columns whose term is -inf, so that their scores are -inf even where their products are NaN."""
        cleared: Accumulators = [[] for _ in accumulators]
        for first in range(0, self.traits.tile_n, 16):
            terms = self._read(table, _TERMS, first)
            for cleared_strip, strip in zip(cleared, accumulators, strict=True):
                products = enumerate(strip[first // 2 :][:8])
                cleared_strip += [ptx.select(is_filtered(terms[i // 4 * 2 + i % 2]), 0.0, x) for i, x in products]
        return cleared

    def scores(self, table: ColumnTable, first: int, strips: Accumulators) -> Accumulators:
        """Applies the factors and terms to the 16 columns from `first` on, of which a lane has 8 values per strip."""
        terms, places = self._read(table, _TERMS, first), [i // 4 * 2 + i % 2 for i in range(8)]
        if self.metric != "cosine" and self.scales is None:
            return [[x + terms[place] for x, place in zip(products, places, strict=True)] for products in strips]
        factors = self._read(table, _FACTORS, first)
        return [
            [ptx.fma(x, factors[i], terms[i]) for x, i in zip(products, places, strict=True)] for products in strips
        ]


@cute.jit
def _run_if(condition: Boolean, action: Callable[[], None]) -> None:
    if condition:
        action()


def _accumulate_row(
    traits: GemmTraits, stage: Uint32, row: Uint32, square: Float32, magnitude_bits: Uint32
) -> list[Any]:
    """Adds one stage's part of a database row to its sum of squares, and ORs in its bits but for the signs.

    The swizzle spreads a warp's rows over all banks.
    """
    without_signs = 0x7FFFFFFF if traits.b_dtype == "float32" else 0x7FFF7FFF
    for offset in range(0, traits.step_bytes, 16):
        address = swizzled_rows(pipeline.b_tile(traits, stage), traits.step_bytes, row, Uint32(offset))
        words = ptx.load_vector("shared", address)
        for x in ptx.widened(traits.b_dtype, words):
            square = ptx.fma(x, x, square)
        magnitude_bits |= functools.reduce(Uint32.__or__, words) & without_signs
    return [square, magnitude_bits]


@cute.jit
def _accumulate_row_if(
    traits: GemmTraits, is_wanted: Boolean, stage: Uint32, row: Uint32, sums: list[Any]
) -> list[Any]:
    if is_wanted & (row < traits.tile_n):
        sums = _accumulate_row(traits, stage, row, sums[0], sums[1])
    return sums


def _accumulate_stage(traits: GemmTraits, is_wanted: Boolean, observed: list[Any], stage: Uint32) -> list[Any]:
    """Adds one stage to the sums of all of this thread's columns. `observed` has two values for each column."""
    pairs = [
        _accumulate_row_if(traits, is_wanted, stage, column, observed[2 * i :][:2])
        for i, column in enumerate(_thread_columns(traits))
    ]
    return [x for pair in pairs for x in pair]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowNormLoop(PlainLoop):
    """A main loop that also computes the squared norms of the database's rows from the stages.

    For each of a thread's columns it gives the sum of squares, and a word that is zero only if all the entries are.
    """

    columns: ColumnTerms

    def observer(self, tile: Tile) -> tuple[list[Any], Observer]:
        is_wanted = Boolean(True) if self.columns.metric in exact.KNN_METRICS else self.columns.writes_norms(tile)
        zeros = [Float32(0), Uint32(0)] * len(_thread_columns(self.traits))
        return zeros, functools.partial(_accumulate_stage, self.traits, is_wanted)
