"""Radix selection by a block: a rank that at least k keys reach, and not many more, and the list of those."""

from typing import Any, NamedTuple

from cutlass import Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import layout, sources
from jax_kernels.kernels.top_k.layout import BINS_PER_THREAD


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
    return Workspace(*(ptx.shared_base() + offset for offset in (layout.BINS, layout.WARP_TOTALS, layout.CROSSING)))


def cleared_workspace() -> Workspace:
    """Zeros the bins and the lists' counters. The block must pass a barrier before it uses them."""
    clear_bins(workspace())
    ptx.store("shared", ptx.shared_base() + layout.COUNTERS + ptx.thread() * 4, Uint32(0), when=ptx.thread() < 8)
    return workspace()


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
