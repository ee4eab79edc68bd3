"""Radix selection by a block: a rank that at least k keys reach, and not many more, and the list of those."""

import functools
from typing import Any, NamedTuple

from cutlass import Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import sources
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.shared_memory import BINS_PER_THREAD


class Workspace(NamedTuple):
    """Shared memory. The bins are zero between uses."""

    bins: Uint32
    warp_totals: Uint32
    crossing: Uint32


class Listed(NamedTuple):
    """The length of a list, and the rank that all in it reach."""

    count: Uint32
    low: Uint64


def workspace() -> Workspace:
    return Workspace(
        *(
            ptx.shared_base() + offset
            for offset in (shared_memory.BINS, shared_memory.WARP_TOTALS, shared_memory.CROSSING)
        )
    )


def cleared_workspace() -> Workspace:
    """Zeros the bins and the lists' counters. The block must pass a barrier before it uses them."""
    clear_bins(workspace())
    ptx.store("shared", ptx.shared_base() + shared_memory.COUNTERS + ptx.thread() * 4, Uint32(0), when=ptx.thread() < 8)
    return workspace()


def warp_counts(address: Uint32, own: Uint32, threads: int) -> tuple[Uint32, Uint32]:
    """The sum of the earlier warps' counts, and of all."""
    ptx.store("shared", address + ptx.warp() * 4, own, when=ptx.lane() == 0)
    ptx.sync_block()
    each = ptx.load("shared", address + ptx.lane() * 4, when=ptx.lane() < threads // 32)
    return ptx.warp_reduce("add", ptx.select(ptx.lane() < ptx.warp(), each, 0)), ptx.warp_reduce("add", each)


def block_range(lowest: Uint32, highest: Uint32, threads: int) -> tuple[Uint32, Uint32]:
    """The least and the largest over the block."""
    base = ptx.shared_base()
    ptx.store(
        "shared",
        base + shared_memory.WARP_HIGHS + ptx.warp() * 4,
        ptx.warp_reduce("max", highest),
        when=ptx.lane() == 0,
    )
    ptx.store(
        "shared", base + shared_memory.WARP_LOWS + ptx.warp() * 4, ptx.warp_reduce("min", lowest), when=ptx.lane() == 0
    )
    ptx.sync_block()
    word = base + ptx.lane() % (threads // 32) * 4
    low = ptx.warp_reduce("min", ptx.load("shared", word + shared_memory.WARP_LOWS))
    return low, ptx.warp_reduce("max", ptx.load("shared", word + shared_memory.WARP_HIGHS))


@cute.jit
def bounds(table: sources.Table, k: Uint32, threads: int) -> tuple[Uint32, Uint32]:
    """A key that at least k of the table's reach, and its largest key.

    The least of the maxima of k or more groups is such a key, and larger groups give a higher one.
    """
    quads = (table.length + 3) >> 2
    highest = Uint32(0)
    lowest = ~Uint32(0)
    first = ptx.thread() * 4
    while first < table.length:
        keys = ptx.load_vector("shared", table.address + first * 4)
        keys = [keys[0]] + [ptx.select(first + i < table.length, keys[i], keys[0]) for i in range(1, 4)]
        top = functools.reduce(ptx.larger, keys)
        highest = ptx.larger(highest, top)
        lowest = ptx.smaller(lowest, ptx.select(quads >= k, top, functools.reduce(ptx.smaller, keys)))
        first += threads * 4
    lowest = ptx.select((quads >= threads) & (k <= threads), highest, lowest)
    return block_range(lowest, highest, threads)


def counter_for(ranking: sources.Ranking, low: Uint64, high: Uint64, bins: Uint32, count: Uint32) -> sources.Count:
    """Spreads the ranks from `low` to `high` over `count` bins, a power of two."""
    bin_bits = ptx.bit_length(count - 1)
    shift = ptx.larger(ptx.bit_length(high - low), bin_bits) - bin_bits
    return sources.Count(ranking, high, high - low, shift, bins)


def own_bins(space: Workspace) -> Uint32:
    return space.bins + ptx.thread() * (4 * BINS_PER_THREAD)


def clear_bins(space: Workspace) -> None:
    ptx.store_vector("shared", own_bins(space), [Uint32(0)] * BINS_PER_THREAD)


def bin_edges(space: Workspace) -> list[Uint32]:
    """How many keys were counted before each of this thread's bins, and through its last."""
    ptx.sync_block()
    counts = ptx.load_vector("shared", own_bins(space))
    mine = sum(counts, Uint32(0))
    through = ptx.warp_prefix_sum(mine)
    ptx.store("shared", space.warp_totals + ptx.warp() * 4, through, when=ptx.lane() == 31)
    ptx.sync_block()
    earlier = ptx.load("shared", space.warp_totals + ptx.lane() * 4, when=ptx.lane() < ptx.warp())
    edges = [ptx.warp_reduce("add", earlier) + through - mine]
    for count in counts:
        edges.append(edges[-1] + count)
    return edges


def _crossing(space: Workspace, k: Uint32) -> list[Uint32]:
    """The bin of the k-th counted key, and how many keys were counted before and through that bin."""
    edges = bin_edges(space)
    clear_bins(space)
    for i in range(BINS_PER_THREAD):
        found = [ptx.thread() * BINS_PER_THREAD + i, edges[i], edges[i + 1], Uint32(0)]
        ptx.store_vector("shared", space.crossing, found, when=(edges[i] < k) & (edges[i + 1] >= k))
    ptx.sync_block()
    return ptx.load_vector("shared", space.crossing)[:3]


@cute.jit
def raise_threshold(
    source: Any,
    ranking: sources.Ranking,
    low: Uint64,
    high: Uint64,
    k: Uint32,
    limit: Uint32,
    space: Workspace,
    threads: int,
    bits: int,
) -> Uint64:
    """A rank that between `k` and `limit` keys reach. At least `k` must reach `low`, and none pass `high`.

    Each pass narrows the range to the bin that holds the k-th rank. Ranks are distinct, so this ends at
    the latest when a bin is one rank wide. Most data needs one pass.
    """
    above = Uint32(0)
    reached = limit + 1
    while reached > limit:
        count = counter_for(ranking, low, high, space.bins, Uint32(BINS_PER_THREAD * threads))
        sources.walk(source, count, threads, bits)
        found, before, through = _crossing(space, k - above)
        reached = above + through
        above += before
        high -= Uint64(found) << Uint64(count.shift)
        low = high - ptx.smaller(high - low, (Uint64(1) << Uint64(count.shift)) - 1)
    return low


def list_ranks(source: Any, keep: sources.Keep, threads: int, bits: int) -> Uint32:
    sources.walk(source, keep, threads, bits)
    ptx.sync_block()
    return ptx.load("shared", keep.counter)


@cute.jit
def list_best(
    source: Any, keep: sources.Keep, high: Uint64, k: Uint32, space: Workspace, threads: int, bits: int
) -> Listed:
    """Lists what reaches `keep.low`, or else a best part of that which fits. Uses two counters."""
    low = keep.low
    counter = keep.counter
    count = keep.capacity + 1
    while count > keep.capacity:
        if counter != keep.counter:
            low = raise_threshold(source, keep.ranking, low, high, k, keep.capacity, space, threads, bits)
        count = list_ranks(source, sources.Keep(keep.ranking, low, counter, keep.address, keep.capacity), threads, bits)
        counter += 4
    return Listed(count, low)


@cute.jit
def list_maxima(
    table: sources.Table, k: Uint32, low_key: Uint32, high_key: Uint32, address: Uint32, capacity: Uint32, threads: int
) -> Listed:
    """Lists the table's best k keys, or a few more. The two keys are its `bounds`. Uses the first counter."""
    ranking, low = sources.ranking_for(table.length), Uint64(0)
    if table.length >= k:
        limit = ptx.smaller(k + (k >> 3) + 4, capacity)
        low, high = ranking.lowest(low_key), ranking.highest(high_key)
        low = raise_threshold(table, ranking, low, high, k, limit, workspace(), threads, 32)
    keep = sources.Keep(ranking, low, ptx.shared_base() + shared_memory.COUNTERS, address, capacity)
    return Listed(list_ranks(table, keep, threads, 32), low)
