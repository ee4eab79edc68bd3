"""The epilogues of a search. The first pass sums up each chunk of scores; the second writes the chunks it is given.

A chunk's summary is its largest score and, if asked for, a word with the runner-up in its high bits and the
column of the largest in its low ones. Among equal scores that column may be any, since the runner-up shows the tie.

The GPU's arithmetic gives one NaN only, which is positive, so float maxima follow top_k's total order.
Columns past the last row of `b` count as -inf, and lose to real ones by their index.
"""

import functools
import math
from typing import Any

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import epilogue
from jax_kernels.kernels.gemm.mainloop import Sums
from jax_kernels.kernels.gemm.schedule import Chunks, Tile, Work
from jax_kernels.kernels.gemm.variant import MAX_CHUNK, Variant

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


def _within_lane(v: Variant, scores: list[Float32]) -> Summary:
    """Of this lane's quarter of a chunk: two columns of every eight."""
    level = [[x, None, Uint32(i // 2 * 8 + i % 2)] if v.runners_up else [x] for i, x in enumerate(scores)]
    while len(level) > 1:
        level = list(map(_merged, level[::2], level[1::2]))
    return [*level[0][:2], level[0][2] + 2 * (ptx.lane() % 4)] if v.runners_up else level[0]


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


def _summarize(v: Variant, work: Work, chunks: Chunks, tile: Tile, sums: Sums, out: Int64, first_row: Uint32) -> None:
    count, share, start = v.tile_n // v.chunk, v.chunk // 4, tile.column // v.chunk
    for strip, scores in enumerate(sums):
        for half in (0, 1):
            own = [x for i, x in enumerate(scores) if i // 2 % 2 == half]
            parts = [_within_lane(v, own[i : i + share]) for i in range(0, len(own), share)]
            row = first_row + (64 * strip + 8 * half) + ptx.lane() // 4
            entry = (Int64(tile.batch) * Int64(work.m) + Int64(row)) * Int64(chunks.each) + Int64(start)
            first = 0
            while first < count:
                # A lane ends up with neighbouring chunks, so that its stores are wide.
                run = 4 if count - first >= 16 else 2 if count - first >= 8 else 1
                groups = ([parts[min(first + run * lane + i, count - 1)] for lane in range(4)] for i in range(run))
                mine = first + run * (ptx.lane() % 4)
                inside = (row < work.m) & (mine < count) & (start + mine < chunks.each)
                addresses = [table + (entry + Int64(mine)) * 4 for table in (out, chunks.runners_up)]
                _write_summaries(addresses, list(map(_across_lanes, groups)), inside)
                first += 4 * run


def _masked(sums: Sums, first: Uint32, end: Uint32) -> Sums:
    last, column = Float32(-math.inf), first + 2 * (ptx.lane() % 4)
    return [[ptx.select(column + (i // 4 * 8 + i % 2) < end, x, last) for i, x in enumerate(strip)] for strip in sums]


@cute.jit
def _within_rows(v: Variant, chunks: Chunks, tile: Tile, sums: Sums) -> Sums:
    if tile.column + v.tile_n > chunks.rows:
        sums = _masked(sums, tile.column, chunks.rows)
    return sums


def _write_scores(work: Work, tile: Tile, scores: list[Float32], out: Int64) -> None:
    """A query is the first row of its tile, which the first four lanes hold."""
    column = tile.column + 2 * ptx.lane()
    address = out + (Int64(tile.batch) * Int64(work.n) + Int64(column)) * 4
    for i in range(0, len(scores), 4):
        ptx.store_vector(
            "global", address + 8 * i, scores[i : i + 2], when=(ptx.lane() < 4) & (column + 2 * i < work.n)
        )


def finish(
    v: Variant, work: Work, chunks: Chunks, tile: Tile, sums: Sums, terms: epilogue.Terms, out: Int64, row: Uint32
) -> None:
    """`row` is the warp's first."""
    groups = range(v.tile_n // 8)
    sums = [[x for group in groups for x in epilogue.finish(v, strip, terms, i, group)] for i, strip in enumerate(sums)]
    if v.gathers:
        _write_scores(work, tile, sums[0], out)
    else:
        _summarize(v, work, chunks, tile, _within_rows(v, chunks, tile, sums), out, row)
