"""The epilogue of a search's first pass, which writes a summary of each chunk of scores.

A chunk's summary is its largest score and, if asked for, a word with the runner-up in its high bits and the column of
the largest in its low ones. Among equal scores that is the first column. Scores are made from the accumulators 16
columns at a time and summed up at once, so that they need few registers of their own.

The GPU's arithmetic gives one NaN only, which is positive, so float maxima follow top_k's total order.
Columns past the last row of the database count as -inf, and lose to real ones by their index.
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
from jax_kernels.kernels.search.columns import Columns, Table
from jax_kernels.kernels.search.planning.arguments import MAX_CHUNK

# Of some scores: the largest and, with runners-up, the next and the column of the largest.
Summary = list[Any]


def _bits(score: Float32) -> Uint32:
    return ptx.reinterpreted(score, Uint32)


def _better(a: Float32, b: Float32) -> Float32:
    return ptx.compute("max.NaN.f32 $0, $1, $2;", Float32, a, b)


def _worse(a: Float32, b: Float32) -> Float32:
    return ptx.compute("min.f32 $0, $1, $2;", Float32, a, b)


def _merged(a: Summary, b: Summary, *, is_ordered: bool = True) -> Summary:
    """A lone score has None for its runner-up. `is_ordered` says that all of a's columns come before b's."""
    best = _better(a[0], b[0])
    if len(a) == 1:
        return [best]
    second = functools.reduce(_better, [x for x in (a[1], b[1], _worse(a[0], b[0])) if x is not None])
    is_first = _bits(best) == _bits(a[0])
    if not is_ordered:
        is_first &= (_bits(best) != _bits(b[0])) | (a[2] < b[2])
    return [best, second, ptx.select(is_first, a[2], b[2])]


def _of_scores(scores: list[Float32]) -> Summary:
    """Of a lane's scores in 8 or 16 columns."""
    level: list[Summary] = [[x, None, Uint32(i // 2 * 8 + i % 2)] for i, x in enumerate(scores)]
    while len(level) > 1:
        level = list(map(_merged, level[::2], level[1::2]))
    return level[0]


class _Leader(NamedTuple):
    """What a lane knows of a row's scores in a chunk so far, which come in groups of 16 columns."""

    groups: Summary  # of the groups' maxima, with the first column of the best group
    scores: list[Float32]  # those of the best group


def _with_group(leader: _Leader | None, first: int, scores: list[Float32]) -> _Leader:
    """Only the best group is searched for the runner-up and the column, which saves the ALU half its work."""
    group = [functools.reduce(_better, scores), None, Uint32(first)]
    if not leader:
        return _Leader(group, scores)
    groups = _merged(leader.groups, group)
    is_new = _bits(groups[0]) != _bits(leader.groups[0])
    copy = "@$3 add.f32 $0, $2, 0f80000000;"  # Adding -0 changes nothing, and runs beside the ALU.
    pairs = zip(leader.scores, scores, strict=True)
    return _Leader(groups, [ptx.asm(copy, [Float32], *pair, is_new, pure=True, tied=1)[0] for pair in pairs])


def _finished(leader: _Leader) -> Summary:
    (best, other, first), (_, second, column) = leader.groups, _of_scores(leader.scores)
    return [best, second if other is None else _better(other, second), first + column + 2 * (ptx.lane() % 4)]


def _exchanged(low: Summary, high: Summary, bit: int) -> Summary:
    is_upper = (ptx.lane() & bit) != 0
    kept = [ptx.select(is_upper, y, x) for x, y in zip(low, high, strict=True)]
    other = [ptx.shuffle_xor(ptx.select(is_upper, x, y), bit) for x, y in zip(low, high, strict=True)]
    return _merged(kept, other, is_ordered=False)


def _across_lanes(parts: list[Summary]) -> Summary:
    """Four lanes hold quarters of four chunks. Lane q of them gets the whole of chunk q."""
    return _exchanged(_exchanged(parts[0], parts[1], 1), _exchanged(parts[2], parts[3], 1), 2)


def _masked(scores: Accumulators, first: Uint32, end: Uint32) -> Accumulators:
    last, column = Float32(-math.inf), first + 2 * (ptx.lane() % 4)
    return [[ptx.select(column + (i // 4 * 8 + i % 2) < end, x, last) for i, x in enumerate(strip)] for strip in scores]


def _without_filtered(columns: Any, table: Table, accumulators: Accumulators) -> Accumulators:
    return columns.without_filtered(table, accumulators)


class Fetched(NamedTuple):
    columns: Any  # what `Columns.prefetch` gave, and after `prepare` its table
    biases: list[list[list[Uint32]]]  # for each of the thread's queries, its raw pair in every 8 columns


@dataclasses.dataclass(frozen=True)
class WriteSummaries(Epilogue):
    chunk: int
    has_seconds: bool  # Without them, the word of a runner-up holds only the column.
    maxima: Int64  # the address of [batch, queries, chunks]
    runners_up: Int64 | None  # likewise
    queries: Uint32
    chunks: Uint32
    n: Uint32  # rows in the database
    columns: Columns | None
    bias: Bias | None  # one that differs among a tile's queries
    has_even_rows: bool  # whether that has an even length

    def _rows(self, row: Uint32, strip: int) -> list[Uint32]:
        return [row + (64 * strip + 8 * half) + ptx.lane() // 4 for half in (0, 1)]

    def prefetch(self, tile: Tile, row: Uint32) -> Fetched:
        biases, column = [], tile.column + 2 * (ptx.lane() % 4)
        for own in (own for strip in range(self.traits.strips) for own in self._rows(row, strip)):
            if self.bias:
                start = self.bias.row_of(tile.batch * self.queries + ptx.smaller(own, self.queries - 1))
                fetch = functools.partial(self.bias.fetch_pair, start, column, is_aligned=self.has_even_rows)
                biases.append(list(map(fetch, range(0, self.traits.tile_n, 8))))
        return Fetched(self.columns.prefetch(tile) if self.columns else [], biases)

    def prepare(self, tile: Tile, prefetched: Fetched, observed: list[Any], done: Uint32) -> Fetched:
        if not self.columns:
            return prefetched
        return prefetched._replace(columns=self.columns.fill_table(tile, prefetched.columns, observed, done))

    @property
    def _has_terms(self) -> bool:
        return bool(self.columns and self.columns.has_terms)

    @cute.jit
    def _without_absent(self, tile: Tile, accumulators: Accumulators, fetched: Fetched) -> Accumulators:
        """Deals with filtered rows, and with those past the database, in the few tiles that have any."""
        if const_expr(self._has_terms):
            if fetched.columns.has_filtered:
                accumulators = _without_filtered(self.columns, fetched.columns, accumulators)
        elif tile.column + self.traits.tile_n > self.n:
            accumulators = _masked(accumulators, tile.column, self.n)
        return accumulators

    def _scores(self, strips: range, accumulators: Accumulators, fetched: Fetched) -> Iterator[list[list[Float32]]]:
        """For each 16 columns, or each chunk if that is shorter, this lane's scores in each of its rows."""
        for first in range(0, self.traits.tile_n, 16):
            held = [accumulators[strip][first // 2 :][:8] for strip in strips]
            held = self.columns.scores(fetched.columns, first, held) if self.columns and self._has_terms else held
            rows = [own[2 * half :][:2] + own[4 + 2 * half :][:2] for own in held for half in (0, 1)]
            if self.bias:
                pairs = (fetched.biases[2 * strips[0] + i][first // 8 :][:2] for i in range(len(rows)))
                biases = (self.bias.pair(left) + self.bias.pair(right) for left, right in pairs)
                rows = [list(map(self.bias.added, *both)) for both in zip(rows, biases, strict=True)]
            yield from [rows] if self.chunk > 8 else ([row[i : i + 2] for row in rows] for i in (0, 2))

    def _within_lane(self, scores: Iterator[list[list[Float32]]]) -> list[Summary]:
        """For each of its rows, the summary of this lane's quarter of the next chunk."""
        found: list[Any] = []
        for number, rows in enumerate(itertools.islice(scores, max(1, self.chunk // 16))):
            pairs = list(itertools.zip_longest(found, rows))
            if self.runners_up is None:
                found = [[functools.reduce(_better, row + (old or []))] for old, row in pairs]
            else:
                found = [_with_group(old, 16 * number, row) for old, row in pairs]
        if self.runners_up is None:
            return found
        return [[x, y if self.has_seconds else Float32(0), column] for x, y, column in map(_finished, found)]

    def _write(self, entry: Int64, found: list[Summary], when: Boolean) -> None:
        ptx.store_vector("global", self.maxima + entry * 4, [summary[0] for summary in found], when=when)
        if self.runners_up is not None:
            words = [
                _bits(x) & ~Uint32(MAX_CHUNK - 1) | column if self.has_seconds else column for _, x, column in found
            ]
            ptx.store_vector("global", self.runners_up + entry * 4, words, when=when)

    def _write_rows(self, tile: Tile, rows: list[Uint32], scores: Iterator[list[list[Float32]]]) -> None:
        """Four lanes hold the scores of some queries in this tile, and write their summaries."""
        count, start, first = self.traits.tile_n // self.chunk, tile.column // self.chunk, 0
        while first < count:
            # A lane ends up with neighbouring chunks, so that its stores are wide.
            run = 4 if count - first >= 16 else 2 if count - first >= 8 else 1
            parts = [self._within_lane(scores) for _ in range(min(4 * run, count - first))]
            mine = first + run * (ptx.lane() % 4)
            for own, row in enumerate(rows):
                groups = ([parts[min(run * lane + i, len(parts) - 1)][own] for lane in range(4)] for i in range(run))
                query = Int64(tile.batch) * Int64(self.queries) + Int64(row)
                inside = (row < self.queries) & (mine < count) & (start + mine < self.chunks)
                self._write(query * Int64(self.chunks) + Int64(start + mine), list(map(_across_lanes, groups)), inside)
            first += 4 * run

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Fetched) -> None:
        accumulators = self._without_absent(tile, accumulators, prefetched)
        # Strips that go together share their loads of terms. Short chunks have too many summaries to hold for all.
        together = self.traits.strips if self.chunk >= 32 else 1
        for strips in (range(first, first + together) for first in range(0, self.traits.strips, together)):
            rows = [own for strip in strips for own in self._rows(row, strip)]
            self._write_rows(tile, rows, self._scores(strips, accumulators, prefetched))
