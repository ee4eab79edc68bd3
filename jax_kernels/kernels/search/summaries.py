"""The epilogue of a search's first pass, which writes a summary of each chunk of scores.

A chunk's summary is its largest score and, if asked for, a packed 32-bit word. The word's high bits are those of the
runner-up, which is the second largest score. Its low bits are the column of the largest within the chunk; among equal
scores that is the first column. Scores are made from the accumulators 16 columns at a time and reduced at once, so that
they need few registers of their own.

The GPU's arithmetic gives one NaN only, which is positive, so float maxima follow top_k's total order. Columns past the
last row of the database count as -inf, and lose to real ones by their index.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.search.bias import Bias
from jax_kernels.kernels.search.columns import ColumnTable, ColumnTerms
from jax_kernels.kernels.search.planning.arguments import MAX_CHUNK

# The summary of some scores is [maximum], or with runners-up [maximum, runner-up, column of the maximum].
Summary = list[Any]


def _bits(score: Float32) -> Uint32:
    return ptx.bitcast(score, Uint32)


def _merge(a: Summary, b: Summary, *, is_ordered: bool = True) -> Summary:
    """The summary of two sets of scores together.

    A single score has None for its runner-up. `is_ordered` says that all of a's columns come before b's.
    """
    best = ptx.nan_maximum(a[0], b[0])
    if len(a) == 1:
        return [best]
    worse = ptx.float_minimum(a[0], b[0])  # A NaN ranks highest.
    runner_up = functools.reduce(ptx.nan_maximum, [x for x in (a[1], b[1], worse) if x is not None])
    a_wins = _bits(best) == _bits(a[0])
    if not is_ordered:
        a_wins &= (_bits(best) != _bits(b[0])) | (a[2] < b[2])
    return [best, runner_up, ptx.select(a_wins, a[2], b[2])]


def _summarize(scores: list[Float32]) -> Summary:
    """Summarises one lane's scores in 8 or 16 columns of a row. Columns count from that lane's first."""
    level: list[Summary] = [[x, None, Uint32(i // 2 * 8 + i % 2)] for i, x in enumerate(scores)]
    while len(level) > 1:
        level = list(map(_merge, level[::2], level[1::2]))
    return level[0]


class _RunningSummary(NamedTuple):
    """What a lane knows of a row's scores in a chunk so far, which come in groups of 16 columns."""

    groups: Summary  # the summary of the groups' maxima, whose column is the first of the best group
    scores: list[Float32]  # this lane's scores in the best group


def _add_group(running: _RunningSummary | None, first: int, scores: list[Float32]) -> _RunningSummary:
    """Adds the group of scores that begins at column `first` to a running summary, or starts one with it.

    Only the best group is searched for the runner-up and the column, at the end, which saves the ALU half its work.
    """
    group = [functools.reduce(ptx.nan_maximum, scores), None, Uint32(first)]
    if not running:
        return _RunningSummary(group, scores)
    groups = _merge(running.groups, group)
    is_new_best = _bits(groups[0]) != _bits(running.groups[0])
    copy_if = "@$3 add.f32 $0, $2, 0f80000000;"  # Adding -0 changes nothing, and does not occupy the ALU.
    pairs = zip(running.scores, scores, strict=True)
    return _RunningSummary(
        groups, [ptx.asm(copy_if, [Float32], *pair, is_new_best, pure=True, tied=1)[0] for pair in pairs]
    )


def _final_summary(running: _RunningSummary) -> Summary:
    """Searches the best group, and gives the summary of all of this lane's scores in the chunk."""
    (best, second_group_maximum, first), (_, runner_up, column) = running.groups, _summarize(running.scores)
    return [
        best,
        runner_up if second_group_maximum is None else ptx.nan_maximum(second_group_maximum, runner_up),
        first + column + 2 * (ptx.lane() % 4),
    ]


def _exchange_and_merge(low: Summary, high: Summary, bit: int) -> Summary:
    """One step of a reduce-scatter between the two lanes whose numbers differ in `bit`.

    The lower lane gets the merger of both lanes' `low`, and the upper lane that of both lanes' `high`.
    """
    is_upper = (ptx.lane() & bit) != 0
    kept = [ptx.select(is_upper, y, x) for x, y in zip(low, high, strict=True)]
    received = [ptx.shuffle_xor(ptx.select(is_upper, x, y), bit) for x, y in zip(low, high, strict=True)]
    return _merge(kept, received, is_ordered=False)


def _merge_across_lanes(parts: list[Summary]) -> Summary:
    """Merges summaries among four lanes that each hold a quarter of four chunks. Lane q gets all of chunk q."""
    return _exchange_and_merge(
        _exchange_and_merge(parts[0], parts[1], 1), _exchange_and_merge(parts[2], parts[3], 1), 2
    )


def _mask_past_end(scores: Accumulators, first: Uint32, end: Uint32) -> Accumulators:
    """Sets the scores to -inf from column `end` on, in a tile that begins at column `first`."""
    lowest, column = Float32(-math.inf), first + 2 * (ptx.lane() % 4)
    return [
        [ptx.select(column + (i // 4 * 8 + i % 2) < end, x, lowest) for i, x in enumerate(strip)] for strip in scores
    ]


def _without_filtered(columns: Any, table: ColumnTable, accumulators: Accumulators) -> Accumulators:
    """Hides a method call, which the compiler would take for a change to `columns` if it stood in a branch."""
    return columns.without_filtered(table, accumulators)


class Prefetched(NamedTuple):
    columns: Any  # what `ColumnTerms.prefetch` gave, which `prepare` replaces with the filled `ColumnTable`
    biases: list[list[list[Uint32]]]  # for each of the thread's queries, a raw pair of biases in every 8 columns


@dataclasses.dataclass(frozen=True)
class WriteSummaries(Epilogue):
    chunk: int  # the number of database rows in a chunk
    has_runner_up_scores: bool  # If it is false, a word in `runners_up` holds only the maximum's column.
    maxima: Int64  # the address of the maxima, float32 [batch, queries, chunks]
    runners_up: Int64 | None  # the address of the packed words, int32 [batch, queries, chunks]
    queries: Uint32
    chunks: Uint32
    n: Uint32  # the number of rows in the database
    columns: ColumnTerms | None
    bias: Bias | None  # the bias, if it differs among a tile's queries; otherwise `columns` applies it
    bias_length_is_even: bool  # whether pairs of its entries can be loaded at once

    def _thread_rows(self, row: Uint32, strip: int) -> list[Uint32]:
        """The two rows whose accumulators this thread holds in a strip. `row` is the warp's first."""
        return [row + (64 * strip + 8 * half) + ptx.lane() // 4 for half in (0, 1)]

    def prefetch(self, tile: Tile, row: Uint32) -> Prefetched:
        biases, column = [], tile.column + 2 * (ptx.lane() % 4)
        for query in (query for strip in range(self.traits.strips) for query in self._thread_rows(row, strip)):
            if self.bias:
                bias_row = self.bias.row_address(tile.batch * self.queries + ptx.smaller(query, self.queries - 1))
                fetch = functools.partial(self.bias.fetch_pair, bias_row, column, is_aligned=self.bias_length_is_even)
                biases.append(list(map(fetch, range(0, self.traits.tile_n, 8))))
        return Prefetched(self.columns.prefetch(tile) if self.columns else [], biases)

    def prepare(self, tile: Tile, prefetched: Prefetched, observed: list[Any], tiles_done: Uint32) -> Prefetched:
        if not self.columns:
            return prefetched
        return prefetched._replace(columns=self.columns.fill_table(tile, prefetched.columns, observed, tiles_done))

    @property
    def _has_terms(self) -> bool:
        return bool(self.columns and self.columns.has_terms)

    @cute.jit
    def _mask_absent_rows(self, tile: Tile, accumulators: Accumulators, prefetched: Prefetched) -> Accumulators:
        """Sees to it that masked rows and rows past the database's end score -inf, in the few tiles that have any."""
        if const_expr(self._has_terms):
            if prefetched.columns.has_filtered:
                accumulators = _without_filtered(self.columns, prefetched.columns, accumulators)
        elif tile.column + self.traits.tile_n > self.n:
            accumulators = _mask_past_end(accumulators, tile.column, self.n)
        return accumulators

    def _scores(
        self, strips: range, accumulators: Accumulators, prefetched: Prefetched
    ) -> Iterator[list[list[Float32]]]:
        """Yields this lane's scores in each of its rows, 16 columns at a time, or 8 if a chunk has only 8."""
        for first in range(0, self.traits.tile_n, 16):
            values = [accumulators[strip][first // 2 :][:8] for strip in strips]
            if self.columns and self._has_terms:
                values = self.columns.scores(prefetched.columns, first, values)
            rows = [
                strip_values[2 * half :][:2] + strip_values[4 + 2 * half :][:2]
                for strip_values in values
                for half in (0, 1)
            ]
            if self.bias:
                pairs = (prefetched.biases[2 * strips[0] + i][first // 8 :][:2] for i in range(len(rows)))
                biases = (self.bias.pair_to_floats(left) + self.bias.pair_to_floats(right) for left, right in pairs)
                rows = [list(map(self.bias.add_to, *operands)) for operands in zip(rows, biases, strict=True)]
            if self.chunk > 8:
                yield rows
            else:
                yield [row[:2] for row in rows]
                yield [row[2:] for row in rows]

    def _summarize_in_lane(self, scores: Iterator[list[list[Float32]]]) -> list[Summary]:
        """Takes the next chunk from `scores`, and summarises this lane's quarter of it in each of the lane's rows."""
        summaries: list[Any] = []
        for number, rows in enumerate(itertools.islice(scores, max(1, self.chunk // 16))):
            pairs = list(itertools.zip_longest(summaries, rows))
            if self.runners_up is None:
                summaries = [[functools.reduce(ptx.nan_maximum, row + (so_far or []))] for so_far, row in pairs]
            else:
                summaries = [_add_group(so_far, 16 * number, row) for so_far, row in pairs]
        if self.runners_up is None:
            return summaries
        return [
            [x, y if self.has_runner_up_scores else Float32(0), column]
            for x, y, column in map(_final_summary, summaries)
        ]

    def _write(self, entry: Int64, summaries: list[Summary], when: Boolean) -> None:
        """Stores the summaries of consecutive chunks, from position `entry` of the results on."""
        ptx.store_vector("global", self.maxima + entry * 4, [summary[0] for summary in summaries], when=when)
        if self.runners_up is not None:
            words = [
                _bits(x) & ~Uint32(MAX_CHUNK - 1) | column if self.has_runner_up_scores else column
                for _, x, column in summaries
            ]
            ptx.store_vector("global", self.runners_up + entry * 4, words, when=when)

    def _write_rows(self, tile: Tile, rows: list[Uint32], scores: Iterator[list[list[Float32]]]) -> None:
        """Summarises and writes all of the tile's chunks for some queries, each of which four lanes hold."""
        tile_chunks, tile_start, first = self.traits.tile_n // self.chunk, tile.column // self.chunk, 0
        while first < tile_chunks:
            # A lane ends up with neighbouring chunks, so that its stores are wide.
            per_lane = 4 if tile_chunks - first >= 16 else 2 if tile_chunks - first >= 8 else 1
            parts = [self._summarize_in_lane(scores) for _ in range(min(4 * per_lane, tile_chunks - first))]
            lane_first = first + per_lane * (ptx.lane() % 4)
            for row_index, row in enumerate(rows):
                groups = (
                    [parts[min(per_lane * lane + i, len(parts) - 1)][row_index] for lane in range(4)]
                    for i in range(per_lane)
                )
                query = Int64(tile.batch) * Int64(self.queries) + Int64(row)
                is_inside = (row < self.queries) & (lane_first < tile_chunks) & (tile_start + lane_first < self.chunks)
                self._write(
                    query * Int64(self.chunks) + Int64(tile_start + lane_first),
                    list(map(_merge_across_lanes, groups)),
                    is_inside,
                )
            first += 4 * per_lane

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Prefetched) -> None:
        accumulators = self._mask_absent_rows(tile, accumulators, prefetched)
        # Strips that are processed together share their loads from the table of terms. But with short chunks, the
        # summaries of all strips would take too many registers.
        strips_at_a_time = self.traits.strips if self.chunk >= 32 else 1
        for first in range(0, self.traits.strips, strips_at_a_time):
            strips = range(first, first + strips_at_a_time)
            rows = [query for strip in strips for query in self._thread_rows(row, strip)]
            self._write_rows(tile, rows, self._scores(strips, accumulators, prefetched))
