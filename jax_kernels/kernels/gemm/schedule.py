"""Which tiles a block computes.

Clusters take tiles in turn. Tiles are numbered down bands of a few rows of them, so that the clusters
that run together read few distinct rows of `a` and columns of `b`, and find those in the L2 cache.
"""

from typing import NamedTuple

from cutlass import Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.variant import Variant


class Place(NamedTuple):
    """Of a block in its cluster."""

    m: Uint32
    n: Uint32
    split: Uint32


class Tile(NamedTuple):
    batch: Uint32  # of `a` and the result
    b_batch: Uint32
    row: Uint32
    row_end: Uint32
    column: Uint32  # of the result
    first_k: Uint32
    k_end: Uint32
    steps: Uint32  # along K


class Groups(NamedTuple):
    """Runs of rows. Each set of `each` groups is followed by one more run, of the rows past its last group.

    For each of the `runs` and one past them, the table has its first row and the rows of tiles before it.
    """

    table: Int64
    each: Uint32
    runs: Uint32


class Chunks(NamedTuple):
    """The tables of a search (scores_plan.py). Those that a kernel does not use may hold any address."""

    rows: Uint32  # of `b`
    each: Uint32  # entries for a query among the summaries
    runners_up: Int64
    count: Uint32  # entries for a query in the tables below
    chosen: Int64
    maxima: Int64
    columns: Int64


class Work(NamedTuple):
    batch: Uint32
    m: Uint32
    n: Uint32
    k: Uint32
    b_batch: Uint32
    band: Uint32
    groups: Groups | None = None
    chunks: Chunks | None = None
    listed: Uint32 | None = None  # in shared memory: how many tiles this block takes, and then their numbers


def place(v: Variant) -> Place:
    rank = ptx.block() % v.cluster
    return Place(rank % v.cluster_m, rank // v.cluster_m % v.cluster_n, rank // (v.cluster_m * v.cluster_n))


def ceil_div(a: Uint32, b: int) -> Uint32:
    return (a + (b - 1)) // b


def tiles_down(v: Variant, rows: Uint32) -> Uint32:
    return ceil_div(rows, v.tile_m * v.cluster_m)


def _across(v: Variant, work: Work) -> Uint32:
    return ceil_div(work.n, v.out_n * v.cluster_n)


def _run(groups: Groups, number: Uint32) -> list[Uint32]:
    return [ptx.load("global.nc", groups.table + Int64(number) * 8 + offset) for offset in (0, 4)]


def count(v: Variant, work: Work) -> Uint32:
    if work.listed is not None:
        return ptx.load("shared", work.listed) * ptx.blocks()
    if work.groups and v.ragged == "rows":
        return _run(work.groups, work.groups.runs)[1] * _across(v, work)
    return work.batch * tiles_down(v, work.m) * _across(v, work)


def _corner(v: Variant, work: Work, down: Uint32, number: Uint32) -> tuple[Uint32, Uint32]:
    """The first row and column of this block's part of a tile, in a matrix that is `down` tiles high."""
    band, across, here = ptx.smaller(work.band, down), _across(v, work), place(v)
    top = number // (band * across) * band
    height = ptx.smaller(band, down - top)
    number -= top * across
    row = ((top + number % height) * v.cluster_m + here.m) * v.tile_m
    return row, (number // height * v.cluster_n + here.n) * v.out_n


@cute.jit
def _run_with(groups: Groups, tile_row: Uint32) -> Uint32:
    """The last run with no more than this many rows of tiles before it. That one is not empty."""
    low = Uint32(0)
    high = groups.runs
    while high - low > 1:
        middle = (low + high) >> 1
        is_before = _run(groups, middle)[1] <= tile_row
        low = ptx.select(is_before, middle, low)
        high = ptx.select(is_before, high, middle)
    return low


def _tile_of_rows(v: Variant, work: Work, groups: Groups, number: Uint32) -> Tile:
    run = _run_with(groups, number // _across(v, work))
    (start, before), (end, through) = _run(groups, run), _run(groups, run + 1)
    row, column = _corner(v, work, through - before, number - before * _across(v, work))
    weights = (run - run // (groups.each + 1)) % work.b_batch
    steps = ptx.select(run % (groups.each + 1) == groups.each, 0, ceil_div(work.k, v.tile_k))
    return Tile(Uint32(0), weights, start + row, end, column, Uint32(0), work.k, steps)


def tile(v: Variant, work: Work, number: Uint32) -> Tile:
    if work.groups and v.ragged == "rows":
        return _tile_of_rows(v, work, work.groups, number)
    if work.listed is not None:
        number = ptx.load("shared", work.listed + 4 + number // ptx.blocks() * 4)
    down = tiles_down(v, work.m)
    batch, within = number // (down * _across(v, work)), number % (down * _across(v, work))
    row, column = _corner(v, work, down, within)
    # The copy engine fills rows past the edge several times slower than it loads real ones. So the last
    # tile is moved up to fit, and writes some rows again, with the same bits.
    row = ptx.smaller(row, ptx.larger(work.m, Uint32(v.tile_m)) - v.tile_m)
    if work.groups:
        start, end = (_run(work.groups, batch + batch // work.groups.each + i)[0] for i in (0, 1))
        return Tile(batch, batch, row, work.m, column, start, end, ceil_div(end - start, v.tile_k))
    steps, split = ceil_div(work.k, v.tile_k), place(v).split
    first, last = steps * split // v.split_k, steps * (split + 1) // v.split_k
    return Tile(
        batch, shared(v, work, batch, work.b_batch), row, work.m, column, first * v.tile_k, work.k, last - first
    )


def shared(v: Variant, work: Work, batch: Uint32, count: Uint32) -> Uint32:
    """Which of an operand's `count` matrices a batch uses. When chunks are gathered, each query is a batch."""
    return batch // (work.batch // count) if v.gathers else ptx.smaller(batch, count - 1)


def b_row(v: Variant, work: Work, tile: Tile, column: Uint32) -> Uint32:
    """The row of `b` that a column of the result comes from."""
    if not (work.chunks and v.gathers):
        return column
    entry = Int64(tile.batch) * Int64(work.chunks.count) + Int64(ptx.smaller(column // v.chunk, work.chunks.count - 1))
    return ptx.load("global.nc", work.chunks.chosen + entry * 4) * v.chunk + column % v.chunk
