"""Top-k with any k, by a sample sort that all SMs share.

`RowSampler` takes one element from each segment of a row. A smaller top-k, which is launched separately, selects the
best of those, and every 32nd of them is a splitter. So the splitters cut the top of the row into buckets of about equal
size, whatever the data is, and the last splitter is a threshold that k elements almost surely reach. `SampleSort` then
has three kernels:

1. `prepare` arranges the splitters as a binary search tree, and zeros the buckets' counts.
2. `partition` reads the row. Each warp queues its survivors (survivors.py), finds their buckets in the tree, and
   appends them to those buckets, in global scratch. A full bucket goes on counting, so every count is exact.
3. `sort` has a block for each bucket, which sorts it (ranks.py). The earlier buckets' counts give its first slot.

If a bucket has overflowed, or is the last and leaves some of the k slots unfilled, its block selects the elements for
its slots from the row itself. That is slow, but exact. By chance it happens less than once in a million buckets.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, Uint64, cute, range_constexpr

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.top_k import ranks, rows, sources, survivors, threshold
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.arguments import (
    Buckets,
    RowSamplerArguments,
    SampleSortArguments,
    TopKArguments,
)
from jax_kernels.kernels.top_k.planning.shared_memory import QUEUE_LOADS, SCAN_THREADS, SHARED_TREE_LEVELS

# The ranks that a lane has in flight while it moves them into or out of a bucket.
_RANKS_PER_LANE = shared_memory.QUEUE_BATCH // 32


@dataclasses.dataclass(frozen=True)
class RowSampler:
    bits: int

    @cute.kernel
    def draw(self, selection: TopKArguments, stride: Uint32, blocks_per_row: Uint32) -> None:
        """Writes `selection.k` sampled keys for each row to `selection.values`. A sample past the row's end is 0."""
        dependent_launch.wait_for_previous(leads=True)
        row_index, position = ptx.block() // blocks_per_row, ptx.block() % blocks_per_row * SCAN_THREADS + ptx.thread()
        row = rows.input_row(selection, row_index, self.bits)
        index = position * stride + ((rows.position_hash(position) >> 16) & (stride - 1))
        address, exists = row.base + Int64(row.head + index) * (self.bits // 8), index < row.length
        key = rows.keys_of([ptx.load("global.nc", address, bits=self.bits, when=exists)], row.order, self.bits)[0]
        offset = Int64(row_index) * Int64(selection.k) + Int64(position)
        ptx.store("global", selection.values + offset * 4, ptx.select(exists, key, 0), when=position < selection.k)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        launch_args = ptx.named_arguments(RowSamplerArguments, arguments)
        selection = rows.narrow_arguments(launch_args.selection)
        blocks_per_row = (selection.k + (SCAN_THREADS - 1)) // SCAN_THREADS
        ptx.name_kernel(self.draw, "top_k_sample")
        self.draw(selection, Uint32(launch_args.stride), blocks_per_row).launch(
            grid=(selection.rows * blocks_per_row, 1, 1),
            block=(SCAN_THREADS, 1, 1),
            use_pdl=dependent_launch.use_pdl(launch_args.selection.follows),
            stream=stream,
        )


def _splitter(buckets: Buckets, row_index: Uint32, ranking: sources.Ranking, bucket: Uint32) -> Uint64:
    """Gives a bucket's lowest rank. Where the sample runs out that is 0, so the bucket takes all the rest."""
    position = (bucket + 1) * shared_memory.SAMPLES_PER_BUCKET - 1
    offset = (Int64(row_index) * Int64(buckets.selected_samples) + Int64(position)) * 4
    exists = position < buckets.selected_samples
    key, segment = (
        ptx.load("global", address + offset, when=exists) for address in (buckets.sample_keys, buckets.sample_positions)
    )
    return ptx.select(exists, ranking.rank(key, segment * buckets.stride), 0)


def _tree_address(buckets: Buckets, row_index: Uint32) -> Int64:
    """The address of a row's search tree of splitters.

    Node i has the children 2i and 2i + 1. So each level is contiguous, and a warp's searches spread over the banks.
    """
    return buckets.trees + (Int64(row_index) << Int64(buckets.tree_levels)) * 8


def _counter_address(buckets: Buckets, row_index: Uint32, bucket: Uint32) -> Int64:
    return buckets.counters + (Int64(row_index) * Int64(buckets.count) + Int64(bucket)) * shared_memory.COUNTER_BYTES


def _bucket_address(buckets: Buckets, row_index: Uint32, bucket: Uint32) -> Int64:
    return buckets.ranks + (Int64(row_index) * Int64(buckets.count) + Int64(bucket)) * Int64(buckets.capacity) * 8


@cute.jit
def _buckets_of(buckets: Buckets, row_index: Uint32, queued: list[Uint64]) -> list[Uint32]:
    """Gives each rank's bucket, which is the number of splitters above it. The tree's top is in shared memory."""
    nodes = [Uint32(1) for _ in range(_RANKS_PER_LANE)]
    level = Uint32(0)
    while level < ptx.smaller(buckets.tree_levels, Uint32(SHARED_TREE_LEVELS)):
        shared_splitters = [ptx.load("shared", ptx.shared_base() + node * 8, Uint64) for node in nodes]
        nodes = [2 * nodes[i] + Uint32(shared_splitters[i] > queued[i]) for i in range(_RANKS_PER_LANE)]
        level += 1
    while level < buckets.tree_levels:
        global_splitters = [
            ptx.load("global", _tree_address(buckets, row_index) + Int64(node) * 8, Uint64) for node in nodes
        ]
        nodes = [2 * nodes[i] + Uint32(global_splitters[i] > queued[i]) for i in range(_RANKS_PER_LANE)]
        level += 1
    return [node - (Uint32(1) << buckets.tree_levels) for node in nodes]


@cute.jit
def _distribute(buckets: Buckets, row_index: Uint32, queue: Uint32, count: Uint32) -> None:
    """Moves the `count` ranks in this warp's queue to their buckets. Lanes with the same bucket share one atomic."""
    ptx.sync_warp()
    start = Uint32(0)
    while start < count:
        positions = [start + 32 * i + ptx.lane() for i in range(_RANKS_PER_LANE)]
        queued = [ptx.load("shared", queue + position * 8, Uint64, when=position < count) for position in positions]
        searched = _buckets_of(buckets, row_index, queued)
        bucket_ids = [ptx.select(positions[i] < count, searched[i], buckets.count) for i in range(_RANKS_PER_LANE)]
        peer_masks = [ptx.match_any(bucket) for bucket in bucket_ids]
        leaders = [ptx.bit_length(lanes) - 1 for lanes in peer_masks]
        first_positions = [
            ptx.fetch_add(
                _counter_address(buckets, row_index, bucket_ids[i]),
                ptx.count_bits(peer_masks[i]),
                (ptx.lane() == leaders[i]) & (bucket_ids[i] < buckets.count),
            )
            for i in range(_RANKS_PER_LANE)
        ]
        for i in range_constexpr(_RANKS_PER_LANE):
            position_in_bucket = ptx.shuffle_from(first_positions[i], leaders[i]) + ptx.count_bits(
                peer_masks[i] & ptx.earlier_lanes()
            )
            address = _bucket_address(buckets, row_index, bucket_ids[i]) + Int64(position_in_bucket) * 8
            ptx.store(
                "global",
                address,
                queued[i],
                when=(bucket_ids[i] < buckets.count) & (position_in_bucket < buckets.capacity),
            )
        start += 32 * _RANKS_PER_LANE
    ptx.sync_warp()


class _RankRange(NamedTuple):
    """The number of ranks in a list that is ready to be sorted, and a lower and an upper bound on them."""

    count: Uint32
    low: Uint64
    high: Uint64


@cute.jit
def _count_in_earlier_buckets(buckets: Buckets, row_index: Uint32, bucket: Uint32, threads: int) -> Uint32:
    thread_total, earlier_bucket = Uint32(0), ptx.thread()
    while earlier_bucket < bucket:
        thread_total += ptx.load("global", _counter_address(buckets, row_index, earlier_bucket))
        earlier_bucket += threads
    return threshold.sum_across_warps(
        ptx.shared_base() + shared_memory.WARP_TOTALS, ptx.warp_reduce("add", thread_total), threads
    )[1]


@cute.jit
def _copy_bucket(
    source: Int64, address: Uint32, bounds: _RankRange, ranking: sources.Ranking, threads: int
) -> _RankRange:
    """Copies a bucket's ranks to shared memory, and gives `bounds` narrowed to the keys that are among them.

    The splitters alone would give too wide a range, since the first and the last bucket have an open end.
    """
    low_key, high_key, first = ~Uint32(0), Uint32(0), ptx.thread()
    while first < bounds.count:
        positions = [ptx.smaller(first + i * threads, bounds.count - 1) for i in range(_RANKS_PER_LANE)]
        copied = [ptx.load("global", source + Int64(position) * 8, Uint64) for position in positions]
        for i in range_constexpr(_RANKS_PER_LANE):
            ptx.store("shared", address + positions[i] * 8, copied[i], when=first + i * threads < bounds.count)
            key = ranking.key_of(copied[i])
            low_key, high_key = ptx.smaller(low_key, key), ptx.larger(high_key, key)
        first += _RANKS_PER_LANE * threads
    low_key, high_key = threshold.block_range(low_key, high_key, threads)
    low, high = ptx.larger(bounds.low, ranking.lowest(low_key)), ptx.smaller(bounds.high, ranking.highest(high_key))
    return _RankRange(bounds.count, low, high)


@dataclasses.dataclass(frozen=True)
class SampleSort:
    bits: int
    threads: int

    @cute.kernel
    def prepare(self, selection: TopKArguments, buckets: Buckets, blocks_per_row: Uint32) -> None:
        dependent_launch.wait_for_previous(leads=True)
        row_index, node = ptx.block() // blocks_per_row, ptx.block() % blocks_per_row * SCAN_THREADS + ptx.thread()
        ptx.store("global", _counter_address(buckets, row_index, node), Uint32(0), when=node < buckets.count)
        if node < Uint32(1) << buckets.tree_levels:
            # A node holds the splitter at its position in an in-order traversal of the tree. Node 0 is outside the
            # tree, and holds the last splitter, which is the threshold.
            bucket = (
                ((2 * node + 1) << (buckets.tree_levels - ptx.bit_length(node)))
                - (Uint32(1) << buckets.tree_levels)
                - 1
            )
            rank = _splitter(
                buckets, row_index, sources.ranking_for(selection.n), ptx.select(node == 0, buckets.count - 1, bucket)
            )
            ptx.store("global", _tree_address(buckets, row_index) + Int64(node) * 8, rank)

    @cute.kernel
    def partition(self, selection: TopKArguments, buckets: Buckets, blocks_per_row: Uint32) -> None:
        dependent_launch.wait_for_previous(leads=True)
        row_index, base, warps = ptx.block() // blocks_per_row, ptx.shared_base(), SCAN_THREADS // 32
        row, ranking = rows.input_row(selection, row_index, self.bits), sources.ranking_for(selection.n)
        node = ptx.thread()
        while node < Uint32(1) << ptx.smaller(buckets.tree_levels, Uint32(SHARED_TREE_LEVELS)):
            ptx.store(
                "shared",
                base + node * 8,
                ptx.load("global", _tree_address(buckets, row_index) + Int64(node) * 8, Uint64),
            )
            node += SCAN_THREADS
        ptx.sync_block()
        cutoff = survivors.threshold_at(row, ranking, ptx.load("shared", base, Uint64), self.bits)
        queue = base + (8 << SHARED_TREE_LEVELS) + ptx.warp() * shared_memory.queue_bytes(self.bits)
        start, count = (ptx.block() % blocks_per_row * warps + ptx.warp()) * (32 * QUEUE_LOADS), Uint32(0)
        while start < row.vectors:
            warp_survivors = survivors.find(row, cutoff, start, self.bits, QUEUE_LOADS)
            if warp_survivors.count > 0:
                survivors.append(warp_survivors, ranking, queue + count * 8, self.bits)
            count += warp_survivors.count
            start += blocks_per_row * (SCAN_THREADS * QUEUE_LOADS)
            if (count > shared_memory.QUEUE_BATCH - 32) | (start >= row.vectors):
                _distribute(buckets, row_index, queue, count)
                count = Uint32(0)

    def _select_in_row(self, row: rows.Row, keep: sources.ListAppender, high: Uint64, wanted: Uint32) -> _RankRange:
        """Lists at least the `wanted` best of the row's ranks from `keep.low` to `high`, by radix selection."""
        source, smem = sources.WholeRow(row), threshold.workspace()
        low = threshold.raise_threshold(
            source, keep.ranking, keep.low, high, wanted, keep.capacity, smem, self.threads, self.bits
        )
        sources.walk(source, sources.BoundedListAppender(keep._replace(low=low), high), self.threads, self.bits)
        ptx.sync_block()
        return _RankRange(ptx.load("shared", keep.counter), low, high)

    @cute.kernel
    def sort(self, selection: TopKArguments, buckets: Buckets) -> None:
        dependent_launch.wait_for_previous(leads=selection.leads != 0)
        row_index, bucket, base = ptx.block() // buckets.count, ptx.block() % buckets.count, ptx.shared_base()
        row, ranking = rows.input_row(selection, row_index, self.bits), sources.ranking_for(selection.n)
        address, is_last = base + shared_memory.lists_offset(self.threads), bucket == buckets.count - 1
        count = ptx.load("global", _counter_address(buckets, row_index, bucket))
        low = _splitter(buckets, row_index, ranking, bucket)
        previous_splitter = _splitter(buckets, row_index, ranking, ptx.larger(bucket, Uint32(1)) - 1)
        high = ptx.select(bucket == 0, ranking.highest(Uint32((1 << self.bits) - 1)), previous_splitter - 1)
        slot = _count_in_earlier_buckets(buckets, row_index, bucket, self.threads)
        filled_slots = ptx.smaller(selection.k, row.length)
        end = ptx.select(is_last, filled_slots, ptx.smaller(slot + count, filled_slots))
        lacks_winners = slot + count < end
        while slot < end:
            ptx.sync_block()
            smem = threshold.cleared_workspace()
            listed = _RankRange(count, low, high)
            if lacks_winners | (count > buckets.capacity):
                ptx.sync_block()
                keep = sources.ListAppender(
                    ranking, ptx.select(lacks_winners, 0, low), base + shared_memory.COUNTERS, address, buckets.capacity
                )
                listed = self._select_in_row(row, keep, high, ptx.smaller(end - slot, buckets.capacity >> 1))
            else:
                listed = _copy_bucket(
                    _bucket_address(buckets, row_index, bucket), address, listed, ranking, self.threads
                )
            candidates = ranks.Candidates(
                address, address + buckets.capacity * 8, listed.count, ranking, listed.low, listed.high
            )
            bucket_results = rows.slice_of_results(selection, row_index, slot, end, self.bits)
            ranks.write_best(bucket_results, Uint32(0), candidates, smem, self.threads, self.bits)
            slot += listed.count
            high = listed.low - 1
        first = row.length + bucket * self.threads + ptx.thread()
        rows.fill_slots(selection, row_index, first, buckets.count * self.threads, self.bits)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        launch_args = ptx.named_arguments(SampleSortArguments, arguments)
        selection, buckets = rows.narrow_arguments(launch_args.selection), _narrowed(launch_args.buckets)
        launch_options = {"preferred_smem_carveout": -1, "use_pdl": dependent_launch.use_pdl(), "stream": stream}
        blocks_per_row = ((Uint32(1) << buckets.tree_levels) + (SCAN_THREADS - 1)) // SCAN_THREADS
        ptx.name_kernel(self.prepare, "top_k_buckets_prepare")
        self.prepare(selection, buckets, blocks_per_row).launch(
            grid=(selection.rows * blocks_per_row, 1, 1), block=(SCAN_THREADS, 1, 1), **launch_options
        )
        blocks_per_row = ptx.smaller(
            Uint32(launch_args.max_blocks_per_row),
            (Uint32(launch_args.max_blocks) + selection.rows - 1) // selection.rows,
        )
        ptx.name_kernel(self.partition, "top_k_buckets_partition")
        self.partition(selection, buckets, blocks_per_row).launch(
            grid=(selection.rows * blocks_per_row, 1, 1),
            block=(SCAN_THREADS, 1, 1),
            smem=shared_memory.partition_bytes(self.bits),
            min_blocks_per_mp=self.bits // 16 + 2,
            **launch_options,
        )
        ptx.name_kernel(self.sort, "top_k_buckets_sort")
        self.sort(selection, buckets).launch(
            grid=(selection.rows * buckets.count, 1, 1),
            block=(self.threads, 1, 1),
            smem=Int32(launch_args.shared_bytes),
            min_blocks_per_mp=1024 // self.threads,
            **launch_options,
        )


def _narrowed(buckets: Buckets) -> Buckets:
    """Narrows the sizes to the 32 bits that the kernels use. It runs on the host."""
    narrow_fields = ("selected_samples", "stride", "count", "tree_levels", "capacity")
    return buckets._replace(**{name: Uint32(getattr(buckets, name)) for name in narrow_fields})
