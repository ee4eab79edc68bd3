"""Sorts a block's candidates, and writes the best k.

A counting sort spreads them over bins, and each then finds its place by comparing itself with the few
others in its bin. Where the data crowds one bin, a bitonic sort, whose cost is fixed, takes over.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows, sources, threshold
from jax_kernels.kernels.top_k.planning.arguments import Selection
from jax_kernels.kernels.top_k.planning.shared_memory import BINS_PER_THREAD

# Up to here, comparing every pair takes less time than the barriers of a counting sort.
_FEW = 64
# A bin of this size costs about as many comparisons as a bitonic sort does.
_CROWDED = 192

# It takes a rank and its slot, which may be past the last that is wanted.
Put = Callable[[Uint64, Uint32], None]


class Candidates(NamedTuple):
    """`count` ranks in shared memory, between `low` and `high`, and room for as many again."""

    address: Uint32
    spare: Uint32
    count: Uint32
    ranking: sources.Ranking
    low: Uint64
    high: Uint64


class _Bins(NamedTuple):
    """Ranks above `ties.high` go by `rest`, and the others by `ties`."""

    rest: sources.Count
    ties: sources.Count


def _spread(found: Candidates, address: Uint32, threads: int) -> _Bins:
    """Where the threshold fell among equal keys, those are likely most of the list, and get half of the bins."""
    count = BINS_PER_THREAD * threads
    key = found.ranking.key_of(found.low)
    top = found.ranking.highest(key)
    tied = (found.low != found.ranking.lowest(key)) & (top < found.high)
    first = ptx.select(tied, Uint32(count // 2), 0)
    ties = threshold.counter_for(
        found.ranking, found.low, ptx.select(tied, top, found.high), address + first * 4, count - first
    )
    return _Bins(threshold.counter_for(found.ranking, top, found.high, address, Uint32(count // 2)), ties)


def _bin(bins: _Bins, rank: Uint64) -> Uint32:
    return ptx.select(rank > bins.ties.high, bins.rest.bin_address(rank), bins.ties.bin_address(rank))


def _rank_at(address: Uint32, position: Uint32) -> Uint64:
    return ptx.load("shared", address + position * 8, Uint64)


def write(job: Selection, row: Uint32, ranking: sources.Ranking, rank: Uint64, slot: Uint32, *, bits: int) -> None:
    rows.write_result(job, row, slot, ranking.key_of(rank), ranking.index_of(rank), bits, slot < job.k)


@cute.jit
def place_among(rank: Uint64, address: Uint32, begin: Uint32, end: Uint32) -> Uint32:
    place = begin
    other = begin
    while other < end:
        pair = [ptx.load("shared", address + (other + i) * 8, Uint64, when=other + i < end) for i in range(4)]
        place += sum([Uint32(rival > rank) for rival in pair], Uint32(0))
        other += 4
    return place


@cute.jit
def bitonic_sort(address: Uint32, count: Uint32, threads: int) -> None:
    """Every exchange puts the larger first, so any count works: absent partners are the smallest."""
    pairs = Uint32(1) << (ptx.bit_length(count - 1) - 1)
    run = Uint32(1)
    while run < count:
        gap = run
        while gap > 0:
            flip = ptx.select(gap == run, 2 * gap - 1, gap)
            pair = ptx.thread()
            while pair < pairs:
                first = 2 * pair - (pair & (gap - 1))
                second = first ^ flip
                if second < count:
                    a, b = _rank_at(address, first), _rank_at(address, second)
                    ptx.store("shared", address + first * 8, b, when=b > a)
                    ptx.store("shared", address + second * 8, a, when=b > a)
                pair += threads
            ptx.sync_block()
            gap >>= 1
        run <<= 1


def _start_bins(space: threshold.Workspace, k: Uint32) -> Boolean:
    """Turns the bins' counts into their starts, and says whether one that holds a winner is crowded."""
    edges = threshold.bin_edges(space)
    ptx.store_vector("shared", threshold.own_bins(space), edges[:-1])
    crowded = Boolean(False)
    for begin, end in itertools.pairwise(edges):
        crowded |= (begin < k) & (end - begin > _CROWDED)
    return ptx.sync_block_any(crowded)


@cute.jit
def _put_by_bins(found: Candidates, k: Uint32, put: Put, bins: _Bins, threads: int) -> None:
    position = ptx.thread()
    while position < found.count:
        moved = _rank_at(found.address, position)
        ptx.store("shared", found.spare + ptx.fetch_add(_bin(bins, moved), 1, Boolean(True)) * 8, moved)
        position += threads
    ptx.sync_block()
    # Each bin's word has now been counted up to its end, which is the next one's start.
    position = ptx.thread()
    while position < found.count:
        rank = _rank_at(found.spare, position)
        word = _bin(bins, rank)
        begin = ptx.load("shared", word - 4, when=word > bins.rest.bins)
        if begin < k:
            put(rank, place_among(rank, found.spare, begin, ptx.load("shared", word)))
        position += threads


@cute.jit
def sort(found: Candidates, k: Uint32, put: Put, space: threshold.Workspace, threads: int) -> None:
    position = ptx.thread()
    if found.count <= _FEW:
        while position < found.count:
            rank = _rank_at(found.address, position)
            put(rank, place_among(rank, found.address, Uint32(0), found.count))
            position += threads
    else:
        bins = _spread(found, space.bins, threads)
        while position < found.count:
            ptx.increment(_bin(bins, _rank_at(found.address, position)), Boolean(True))
            position += threads
        if _start_bins(space, k):
            bitonic_sort(found.address, found.count, threads)
            position = ptx.thread()
            while position < found.count:
                put(_rank_at(found.address, position), position)
                position += threads
        else:
            _put_by_bins(found, k, put, bins, threads)


def write_best(
    job: Selection, row: Uint32, found: Candidates, space: threshold.Workspace, threads: int, bits: int
) -> None:
    sort(found, job.k, functools.partial(write, job, row, found.ranking, bits=bits), space, threads)
