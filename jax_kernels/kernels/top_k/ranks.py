"""Sorts a block's candidates, and writes the best k.

A counting sort spreads the candidates over bins. Each then finds its slot by comparing itself with the few others in
its bin. If the data crowds too many into one bin, a bitonic sort, whose cost does not depend on the data, is used
instead.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows, sources, threshold
from jax_kernels.kernels.top_k.planning.arguments import TopKArguments
from jax_kernels.kernels.top_k.planning.shared_memory import BINS_PER_THREAD

# Up to this many candidates, comparing every pair takes less time than the barriers of a counting sort.
_MAX_ALL_PAIRS = 64
# Comparing all pairs in a bin of this size costs about as much as a bitonic sort of all the candidates.
_MAX_BIN_SIZE = 192

# A callback that stores a rank at its slot in the sorted order. It must ignore the slots from k on.
WriteRank = Callable[[Uint64, Uint32], None]


class Candidates(NamedTuple):
    """A list of `count` ranks in shared memory, all of which lie from `low` to `high`."""

    address: Uint32
    spare: Uint32  # the address of a second list, at least as long, which the sort uses as scratch
    count: Uint32
    ranking: sources.Ranking
    low: Uint64
    high: Uint64


class _SortHistograms(NamedTuple):
    """The bins of the counting sort. Ranks above `ties.high` are counted in `rest`, and all others in `ties`."""

    rest: sources.Histogram
    ties: sources.Histogram


def _sort_histograms(candidates: Candidates, address: Uint32, threads: int) -> _SortHistograms:
    """Divides the counting sort's bins among the candidates' ranks.

    If the threshold fell among equal keys, those are probably most of the list, and get half of the bins to themselves.
    Otherwise `ties` covers all the ranks with all the bins.
    """
    bin_count = BINS_PER_THREAD * threads
    low_key = candidates.ranking.key_of(candidates.low)
    highest_tie = candidates.ranking.highest(low_key)
    splits_ties = (candidates.low != candidates.ranking.lowest(low_key)) & (highest_tie < candidates.high)
    first_tie_bin = ptx.select(splits_ties, Uint32(bin_count // 2), 0)
    ties = threshold.histogram_for(
        candidates.ranking,
        candidates.low,
        ptx.select(splits_ties, highest_tie, candidates.high),
        address + first_tie_bin * 4,
        bin_count - first_tie_bin,
    )
    return _SortHistograms(
        threshold.histogram_for(candidates.ranking, highest_tie, candidates.high, address, Uint32(bin_count // 2)), ties
    )


def _bin_address(bins: _SortHistograms, rank: Uint64) -> Uint32:
    return ptx.select(rank > bins.ties.high, bins.rest.bin_address(rank), bins.ties.bin_address(rank))


def _rank_at(address: Uint32, position: Uint32) -> Uint64:
    return ptx.load("shared", address + position * 8, Uint64)


def write(
    selection: TopKArguments, row_index: Uint32, ranking: sources.Ranking, rank: Uint64, slot: Uint32, *, bits: int
) -> None:
    """Writes a rank's value and index to a slot of the results, unless the slot is past the first k."""
    rows.write_result(
        selection, row_index, slot, ranking.key_of(rank), ranking.index_of(rank), bits, slot < selection.k
    )


@cute.jit
def sorted_position(rank: Uint64, address: Uint32, begin: Uint32, end: Uint32) -> Uint32:
    """Gives a rank's sorted position: `begin` plus the number of larger ranks in the list from `begin` up to `end`."""
    place = begin
    position = begin
    while position < end:
        rivals = [ptx.load("shared", address + (position + i) * 8, Uint64, when=position + i < end) for i in range(4)]
        place += sum([Uint32(rival > rank) for rival in rivals], Uint32(0))
        position += 4
    return place


@cute.jit
def bitonic_sort(address: Uint32, count: Uint32, threads: int) -> None:
    """Sorts a list of ranks in place, in descending order.

    Every exchange puts the larger rank first, so `count` need not be a power of two: a missing partner acts as the
    smallest.
    """
    pairs = Uint32(1) << (ptx.bit_length(count - 1) - 1)
    run = Uint32(1)
    while run < count:
        gap = run
        while gap > 0:
            partner_mask = ptx.select(gap == run, 2 * gap - 1, gap)
            pair = ptx.thread()
            while pair < pairs:
                first = 2 * pair - (pair & (gap - 1))
                second = first ^ partner_mask
                if second < count:
                    a, b = _rank_at(address, first), _rank_at(address, second)
                    ptx.store("shared", address + first * 8, b, when=b > a)
                    ptx.store("shared", address + second * 8, a, when=b > a)
                pair += threads
            ptx.sync_block()
            gap >>= 1
        run <<= 1


def _scan_bins(smem: threshold.Workspace, k: Uint32) -> Boolean:
    """Replaces each bin's count with its start, and says whether a bin that holds a winner exceeds _MAX_BIN_SIZE."""
    edges = threshold.bin_edges(smem)
    ptx.store_vector("shared", threshold.thread_bins(smem), edges[:-1])
    is_crowded = Boolean(False)
    for begin, end in itertools.pairwise(edges):
        is_crowded |= (begin < k) & (end - begin > _MAX_BIN_SIZE)
    return ptx.sync_block_any(is_crowded)


@cute.jit
def _write_by_bins(
    candidates: Candidates, k: Uint32, write_rank: WriteRank, bins: _SortHistograms, threads: int
) -> None:
    """Groups the candidates by bin in the spare list, and then finds each one's slot within its bin."""
    position = ptx.thread()
    while position < candidates.count:
        unsorted_rank = _rank_at(candidates.address, position)
        ptx.store(
            "shared",
            candidates.spare + ptx.fetch_add(_bin_address(bins, unsorted_rank), 1, Boolean(True)) * 8,
            unsorted_rank,
        )
        position += threads
    ptx.sync_block()
    # The atomics have advanced each bin's word from the bin's start to its end, which is the next bin's start.
    position = ptx.thread()
    while position < candidates.count:
        rank = _rank_at(candidates.spare, position)
        bin_address = _bin_address(bins, rank)
        begin = ptx.load("shared", bin_address - 4, when=bin_address > bins.rest.bins)
        if begin < k:
            write_rank(rank, sorted_position(rank, candidates.spare, begin, ptx.load("shared", bin_address)))
        position += threads


@cute.jit
def sort(candidates: Candidates, k: Uint32, write_rank: WriteRank, smem: threshold.Workspace, threads: int) -> None:
    """Calls `write_rank` with each of the best k candidates and its slot, and perhaps with some of the others.

    The workspace's bins must be zero.
    """
    position = ptx.thread()
    if candidates.count <= _MAX_ALL_PAIRS:
        while position < candidates.count:
            rank = _rank_at(candidates.address, position)
            write_rank(rank, sorted_position(rank, candidates.address, Uint32(0), candidates.count))
            position += threads
    else:
        bins = _sort_histograms(candidates, smem.bins, threads)
        while position < candidates.count:
            ptx.increment(_bin_address(bins, _rank_at(candidates.address, position)), Boolean(True))
            position += threads
        if _scan_bins(smem, k):
            bitonic_sort(candidates.address, candidates.count, threads)
            position = ptx.thread()
            while position < candidates.count:
                write_rank(_rank_at(candidates.address, position), position)
                position += threads
        else:
            _write_by_bins(candidates, k, write_rank, bins, threads)


def write_best(
    selection: TopKArguments,
    row_index: Uint32,
    candidates: Candidates,
    smem: threshold.Workspace,
    threads: int,
    bits: int,
) -> None:
    """Sorts the candidates, and writes the best k to a row of the results."""
    sort(
        candidates,
        selection.k,
        functools.partial(write, selection, row_index, candidates.ranking, bits=bits),
        smem,
        threads,
    )
