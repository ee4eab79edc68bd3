"""The epilogue of a search: scores with their bias, and the largest of each chunk of them.

Maxima are written as int32 keys in the total order of float32. Columns past the last row of `b` hold the
bits that rank last in that order, so that they lose to every real score, -inf included.
"""

import functools

from cutlass import Float32, Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import epilogue, schedule
from jax_kernels.kernels.gemm.mainloop import Sums
from jax_kernels.kernels.gemm.schedule import Chunks, Tile, Work
from jax_kernels.kernels.gemm.variant import Variant


def _column_end(v: Variant, work: Work, chunks: Chunks, tile: Tile) -> Uint32:
    """Gathered chunks ascend, so only the last can be cut short."""
    if not v.gathers:
        return chunks.rows
    last = work.n - v.chunk
    return last + ptx.smaller(chunks.rows - schedule.b_row(v, work, tile, last), Uint32(v.chunk))


def _masked(sums: Sums, first: Uint32, end: Uint32) -> Sums:
    last, column = ptx.compute("mov.b32 $0, 0xffffffff;", Float32), first + 2 * (ptx.lane() % 4)
    return [[ptx.select(column + (i // 4 * 8 + i % 2) < end, x, last) for i, x in enumerate(strip)] for strip in sums]


def _biased(v: Variant, sums: Sums, terms: epilogue.Terms) -> Sums:
    groups = range(v.tile_n // 8)
    return [[x for group in groups for x in epilogue.finish(v, strip, terms, i, group)] for i, strip in enumerate(sums)]


@cute.jit
def finish(v: Variant, work: Work, chunks: Chunks, tile: Tile, sums: Sums, terms: epilogue.Terms) -> Sums:
    sums = _biased(v, sums, terms)
    end = _column_end(v, work, chunks, tile)
    if tile.column + v.tile_n > end:
        sums = _masked(sums, tile.column, end)
    return sums


def _largest_key(scores: list[Float32]) -> Int32:
    """The best is the largest as a signed integer, unless all are negative: then it is the least as unsigned."""
    bits = [ptx.compute("mov.b32 $0, $1;", Uint32, score) for score in scores]
    signed, unsigned = functools.reduce(ptx.larger, map(Int32, bits)), functools.reduce(ptx.smaller, bits)
    return ptx.select(signed >= 0, signed, Int32(unsigned) ^ 0x7FFFFFFF)


def _across_lanes(keys: list[Int32]) -> Int32:
    """Four lanes hold parts of four chunks. Lane q of them gets the maximum of chunk q."""
    for bit in (1, 2):
        is_upper = (ptx.lane() & bit) != 0
        keys = [
            ptx.larger(ptx.select(is_upper, high, low), ptx.shuffle_xor(ptx.select(is_upper, low, high), bit))
            for low, high in zip(keys[::2], keys[1::2], strict=True)
        ]
    return keys[0]


def write_maxima(v: Variant, work: Work, chunks: Chunks, tile: Tile, sums: Sums, first_row: Uint32) -> None:
    count, member = v.tile_n // v.chunk, ptx.lane() % 4
    for strip, scores in enumerate(sums):
        for half in (0, 1):
            own = [x for i, x in enumerate(scores) if i // 2 % 2 == half]
            keys = [_largest_key(own[i : i + v.chunk // 4]) for i in range(0, len(own), v.chunk // 4)]
            row, start = first_row + (64 * strip + 8 * half) + ptx.lane() // 4, tile.column // v.chunk + member
            entry = (Int64(tile.batch) * Int64(work.m) + Int64(row)) * Int64(chunks.each) + Int64(start)
            for first in range(0, count, 4):
                best = _across_lanes([keys[min(first + i, count - 1)] for i in range(4)])
                inside = (row < work.m) & (member + first < count) & (start + first < chunks.each)
                ptx.store("global", chunks.table + entry * 4 + first * 4, best, when=inside)
