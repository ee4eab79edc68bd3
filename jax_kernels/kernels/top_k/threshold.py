"""Radix selection by a block: it finds a rank that at least k keys reach, and not many more, and lists those keys.

All the block's threads must call these functions together.
"""

import functools
from typing import Any, NamedTuple

from cutlass import Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import sources
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.shared_memory import BINS_PER_THREAD


class Workspace(NamedTuple):
    """The addresses of radix selection's scratch in shared memory. The bins must be zero before each histogram."""

    bins: Uint32
    warp_totals: Uint32
    kth_bin: Uint32


class ListSummary(NamedTuple):
    """The number of ranks in a list, and a threshold that all of them reach."""

    count: Uint32
    low: Uint64


def workspace() -> Workspace:
    offsets = shared_memory.BINS, shared_memory.WARP_TOTALS, shared_memory.KTH_BIN
    return Workspace(*(ptx.shared_base() + offset for offset in offsets))


def cleared_workspace() -> Workspace:
    """Zeros the bins and the lists' counters, and gives the Workspace. The block must synchronise before using it."""
    clear_bins(workspace())
    ptx.store("shared", ptx.shared_base() + shared_memory.COUNTERS + ptx.thread() * 4, Uint32(0), when=ptx.thread() < 8)
    return workspace()


def sum_across_warps(address: Uint32, warp_count: Uint32, threads: int) -> tuple[Uint32, Uint32]:
    """Gives the sum of `warp_count` over the earlier warps, and its sum over the block.

    `address` is scratch in shared memory, with a word for each warp.
    """
    ptx.store("shared", address + ptx.warp() * 4, warp_count, when=ptx.lane() == 0)
    ptx.sync_block()
    warp_counts = ptx.load("shared", address + ptx.lane() * 4, when=ptx.lane() < threads // 32)
    before = ptx.warp_reduce("add", ptx.select(ptx.lane() < ptx.warp(), warp_counts, 0))
    return before, ptx.warp_reduce("add", warp_counts)


def block_range(lowest: Uint32, highest: Uint32, threads: int) -> tuple[Uint32, Uint32]:
    """Gives the minimum of `lowest` and the maximum of `highest` over the block's threads."""
    base = ptx.shared_base()
    ptx.store(
        "shared",
        base + shared_memory.WARP_MAXIMA + ptx.warp() * 4,
        ptx.warp_reduce("max", highest),
        when=ptx.lane() == 0,
    )
    ptx.store(
        "shared",
        base + shared_memory.WARP_MINIMA + ptx.warp() * 4,
        ptx.warp_reduce("min", lowest),
        when=ptx.lane() == 0,
    )
    ptx.sync_block()
    word = base + ptx.lane() % (threads // 32) * 4
    low = ptx.warp_reduce("min", ptx.load("shared", word + shared_memory.WARP_MINIMA))
    return low, ptx.warp_reduce("max", ptx.load("shared", word + shared_memory.WARP_MAXIMA))


@cute.jit
def key_bounds(table: sources.KeyTable, k: Uint32, threads: int) -> tuple[Uint32, Uint32]:
    """Gives a lower bound on the table's k-th largest key, and its largest key.

    If the table is cut into k or more groups, the least of their maxima is such a bound, and larger groups give a
    higher one. So a group is all of a thread's keys if that leaves k groups, or else four keys, or else one.
    """
    quads = (table.length + 3) >> 2
    highest = Uint32(0)
    lowest = ~Uint32(0)
    first = ptx.thread() * 4
    while first < table.length:
        keys = ptx.load_vector("shared", table.address + first * 4)
        keys = [keys[0]] + [ptx.select(first + i < table.length, keys[i], keys[0]) for i in range(1, 4)]
        quad_maximum = functools.reduce(ptx.larger, keys)
        highest = ptx.larger(highest, quad_maximum)
        lowest = ptx.smaller(lowest, ptx.select(quads >= k, quad_maximum, functools.reduce(ptx.smaller, keys)))
        first += threads * 4
    lowest = ptx.select((quads >= threads) & (k <= threads), highest, lowest)
    return block_range(lowest, highest, threads)


def histogram_for(
    ranking: sources.Ranking, low: Uint64, high: Uint64, bins: Uint32, bin_count: Uint32
) -> sources.Histogram:
    """Gives a Histogram that spreads the ranks from `low` to `high` over `bin_count` bins, which is a power of two."""
    bin_bits = ptx.bit_length(bin_count - 1)
    shift = ptx.larger(ptx.bit_length(high - low), bin_bits) - bin_bits
    return sources.Histogram(ranking, high, high - low, shift, bins)


def thread_bins(smem: Workspace) -> Uint32:
    """The address of the BINS_PER_THREAD consecutive bins that this thread scans and clears."""
    return smem.bins + ptx.thread() * (4 * BINS_PER_THREAD)


def clear_bins(smem: Workspace) -> None:
    ptx.store_vector("shared", thread_bins(smem), [Uint32(0)] * BINS_PER_THREAD)


def bin_edges(smem: Workspace) -> list[Uint32]:
    """Scans the histogram. Gives the number of ranks before each of this thread's bins, and then through its last."""
    ptx.sync_block()
    counts = ptx.load_vector("shared", thread_bins(smem))
    thread_total = sum(counts, Uint32(0))
    inclusive_sum = ptx.warp_prefix_sum(thread_total)
    ptx.store("shared", smem.warp_totals + ptx.warp() * 4, inclusive_sum, when=ptx.lane() == 31)
    ptx.sync_block()
    earlier_warp_total = ptx.load("shared", smem.warp_totals + ptx.lane() * 4, when=ptx.lane() < ptx.warp())
    edges = [ptx.warp_reduce("add", earlier_warp_total) + inclusive_sum - thread_total]
    for count in counts:
        edges.append(edges[-1] + count)
    return edges


def _find_kth_bin(smem: Workspace, k: Uint32) -> list[Uint32]:
    """Gives the bin of the k-th best counted rank, and the counts before and through that bin. It clears the bins."""
    edges = bin_edges(smem)
    clear_bins(smem)
    for i in range(BINS_PER_THREAD):
        bin_and_edges = [ptx.thread() * BINS_PER_THREAD + i, edges[i], edges[i + 1], Uint32(0)]
        ptx.store_vector("shared", smem.kth_bin, bin_and_edges, when=(edges[i] < k) & (edges[i + 1] >= k))
    ptx.sync_block()
    return ptx.load_vector("shared", smem.kth_bin)[:3]


@cute.jit
def raise_threshold(
    source: Any,
    ranking: sources.Ranking,
    low: Uint64,
    high: Uint64,
    k: Uint32,
    limit: Uint32,
    smem: Workspace,
    threads: int,
    bits: int,
) -> Uint64:
    """Finds a threshold that between `k` and `limit` of the source's ranks reach.

    Only the ranks from `low` to `high` are counted, and there must be at least `k` of them. Each pass narrows that
    range to the bin that holds the k-th rank. Ranks are distinct, so this ends at the latest when a bin is one rank
    wide. Most data needs one pass.
    """
    count_above = Uint32(0)
    survivor_count = limit + 1
    while survivor_count > limit:
        histogram = histogram_for(ranking, low, high, smem.bins, Uint32(BINS_PER_THREAD * threads))
        sources.walk(source, histogram, threads, bits)
        kth_bin, before, through = _find_kth_bin(smem, k - count_above)
        survivor_count = count_above + through
        count_above += before
        high -= Uint64(kth_bin) << Uint64(histogram.shift)
        low = high - ptx.smaller(high - low, (Uint64(1) << Uint64(histogram.shift)) - 1)
    return low


def list_ranks(source: Any, keep: sources.ListAppender, threads: int, bits: int) -> Uint32:
    """Lists the source's ranks that reach `keep.low`, and gives their number, which may exceed the list's capacity."""
    sources.walk(source, keep, threads, bits)
    ptx.sync_block()
    return ptx.load("shared", keep.counter)


@cute.jit
def list_best(
    source: Any, keep: sources.ListAppender, high: Uint64, k: Uint32, smem: Workspace, threads: int, bits: int
) -> ListSummary:
    """Lists the source's ranks that reach `keep.low`. If they overflow, it raises the threshold and lists them again.

    The raised threshold keeps at least the best k. No rank may be above `high`. The second attempt counts in the word
    after `keep.counter`, which must also be zero.
    """
    low = keep.low
    counter = keep.counter
    count = keep.capacity + 1
    while count > keep.capacity:
        if counter != keep.counter:
            low = raise_threshold(source, keep.ranking, low, high, k, keep.capacity, smem, threads, bits)
        count = list_ranks(
            source, sources.ListAppender(keep.ranking, low, counter, keep.address, keep.capacity), threads, bits
        )
        counter += 4
    return ListSummary(count, low)


@cute.jit
def list_maxima(
    table: sources.KeyTable,
    k: Uint32,
    low_key: Uint32,
    high_key: Uint32,
    address: Uint32,
    capacity: Uint32,
    threads: int,
) -> ListSummary:
    """Lists the ranks of the table's best k keys, or of a few more, at `address`.

    `low_key` and `high_key` are the table's `key_bounds`. It uses the first of the lists' counters.
    """
    ranking, low = sources.ranking_for(table.length), Uint64(0)
    if table.length >= k:
        limit = ptx.smaller(k + (k >> 3) + 4, capacity)
        low, high = ranking.lowest(low_key), ranking.highest(high_key)
        low = raise_threshold(table, ranking, low, high, k, limit, workspace(), threads, 32)
    keep = sources.ListAppender(ranking, low, ptx.shared_base() + shared_memory.COUNTERS, address, capacity)
    return ListSummary(list_ranks(table, keep, threads, 32), low)
