"""The epilogue of a search's first pass, which writes a summary of each chunk of scores.

A chunk's summary is its largest score and, if asked for, a word with the runner-up in its high bits and the
column of the largest in its low ones. Among equal scores that column may be any, since the runner-up shows the tie.

The GPU's arithmetic gives one NaN only, which is positive, so float maxima follow top_k's total order.
Columns past the last row of the database count as -inf, and lose to real ones by their index.
"""

import dataclasses
import functools
import math
from typing import Any

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.search.arguments import MAX_CHUNK

# Of some scores: the largest and, with runners-up, the next and the column of the largest.
Summary = list[Any]


def _bits(score: Float32) -> Uint32:
    return ptx.compute("mov.b32 $0, $1;", Uint32, score)


def _better(a: Float32, b: Float32) -> Float32:
    return ptx.compute("max.NaN.f32 $0, $1, $2;", Float32, a, b)


def _worse(a: Float32, b: Float32) -> Float32:
    return ptx.compute("min.f32 $0, $1, $2;", Float32, a, b)


def _merged(a: Summary, b: Summary) -> Summary:
    """A lone score has None for its runner-up."""
    best = _better(a[0], b[0])
    if len(a) == 1:
        return [best]
    second = functools.reduce(_better, [x for x in (a[1], b[1], _worse(a[0], b[0])) if x is not None])
    return [best, second, ptx.select(_bits(best) == _bits(a[0]), a[2], b[2])]


def _within_lane(scores: list[Float32], runners_up: bool) -> Summary:
    """Of this lane's quarter of a chunk: two columns of every eight."""
    level = [[x, None, Uint32(i // 2 * 8 + i % 2)] if runners_up else [x] for i, x in enumerate(scores)]
    while len(level) > 1:
        level = list(map(_merged, level[::2], level[1::2]))
    return [*level[0][:2], level[0][2] + 2 * (ptx.lane() % 4)] if runners_up else level[0]


def _exchanged(low: Summary, high: Summary, bit: int) -> Summary:
    is_upper = (ptx.lane() & bit) != 0
    kept = [ptx.select(is_upper, y, x) for x, y in zip(low, high, strict=True)]
    return _merged(kept, [ptx.shuffle_xor(ptx.select(is_upper, x, y), bit) for x, y in zip(low, high, strict=True)])


def _across_lanes(parts: list[Summary]) -> Summary:
    """Four lanes hold quarters of four chunks. Lane q of them gets the whole of chunk q."""
    return _exchanged(_exchanged(parts[0], parts[1], 1), _exchanged(parts[2], parts[3], 1), 2)


def _write_summaries(addresses: list[Int64], found: list[Summary], when: Boolean) -> None:
    ptx.store_vector("global", addresses[0], [summary[0] for summary in found], when=when)
    if len(found[0]) > 1:
        words = [_bits(second) & ~Uint32(MAX_CHUNK - 1) | column for _, second, column in found]
        ptx.store_vector("global", addresses[1], words, when=when)


def _masked(scores: Accumulators, first: Uint32, end: Uint32) -> Accumulators:
    last, column = Float32(-math.inf), first + 2 * (ptx.lane() % 4)
    return [[ptx.select(column + (i // 4 * 8 + i % 2) < end, x, last) for i, x in enumerate(strip)] for strip in scores]


@dataclasses.dataclass(frozen=True)
class Scores(Epilogue):
    """What the epilogues of both passes share."""

    elementwise: Elementwise

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        return self.elementwise.prefetch(tile, row)

    def scores(self, accumulators: Accumulators, terms: Terms) -> Accumulators:
        groups, apply = range(self.v.tile_n // 8), self.elementwise.apply
        return [[x for group in groups for x in apply(held, terms, i, group)] for i, held in enumerate(accumulators)]


@dataclasses.dataclass(frozen=True)
class WriteSummaries(Scores):
    chunk: int
    maxima: Int64  # the address of [batch, queries, chunks]
    runners_up: Int64 | None  # likewise
    queries: Uint32
    chunks: Uint32
    n: Uint32  # rows in the database

    @cute.jit
    def _within_database(self, tile: Tile, scores: Accumulators) -> Accumulators:
        if tile.column + self.v.tile_n > self.n:
            scores = _masked(scores, tile.column, self.n)
        return scores

    def _write_row(self, tile: Tile, row: Uint32, scores: list[Float32]) -> None:
        """Four lanes hold a query's scores in this tile, and write its summaries."""
        count, share, start = self.v.tile_n // self.chunk, self.chunk // 4, tile.column // self.chunk
        tables = [table for table in (self.maxima, self.runners_up) if table is not None]
        parts = [_within_lane(scores[i : i + share], len(tables) > 1) for i in range(0, len(scores), share)]
        entry = (Int64(tile.batch) * Int64(self.queries) + Int64(row)) * Int64(self.chunks) + Int64(start)
        first = 0
        while first < count:
            # A lane ends up with neighbouring chunks, so that its stores are wide.
            run = 4 if count - first >= 16 else 2 if count - first >= 8 else 1
            groups = ([parts[min(first + run * lane + i, count - 1)] for lane in range(4)] for i in range(run))
            mine = first + run * (ptx.lane() % 4)
            inside = (row < self.queries) & (mine < count) & (start + mine < self.chunks)
            addresses = [table + (entry + Int64(mine)) * 4 for table in tables]
            _write_summaries(addresses, list(map(_across_lanes, groups)), inside)
            first += 4 * run

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        for strip, scores in enumerate(self._within_database(tile, self.scores(accumulators, prefetched))):
            for half in (0, 1):
                own = [x for i, x in enumerate(scores) if i // 2 % 2 == half]
                self._write_row(tile, row + (64 * strip + 8 * half) + ptx.lane() // 4, own)
