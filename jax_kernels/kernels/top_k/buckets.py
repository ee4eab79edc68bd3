"""Top-k with any k, by a sample sort that all SMs share.

`Sample` takes one element from each stretch of a row. The plan selects the best of those, with a smaller top-k, and
every 32nd of them is a splitter. So the splitters cut the top of the row into buckets of about equal size, whatever
the data is, and the last one is a threshold that k elements almost surely reach. `Buckets` then has three kernels:

1. The first arranges the splitters as a search tree, and zeros the buckets' counts.
2. The second reads the row. Each warp queues its survivors (survivors.py), finds their buckets in the tree, and appends
   them there, in scratch. A full bucket goes on counting, so every count is exact.
3. The third has a block for each bucket, which sorts it (ranks.py) and writes it after all that the earlier ones count.

A block whose bucket overflowed, or is the last and leaves slots open, selects its slots' elements from the row itself.
That is slow and exact. By chance it happens less than once in a million buckets.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, Uint64, cute, range_constexpr

from jax_kernels.kernels import overlap, ptx
from jax_kernels.kernels.top_k import ranks, rows, sources, survivors, threshold
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.arguments import BucketedSelection, Buckets, SampledSelection, Selection
from jax_kernels.kernels.top_k.planning.shared_memory import QUEUE_LOADS, SPLIT_THREADS, TREE_LEVELS_ON_CHIP

# Ranks that a lane has in flight while it moves them.
_BATCH = shared_memory.QUEUE_BATCH // 32


@dataclasses.dataclass(frozen=True)
class Sample:
    bits: int

    @cute.kernel
    def draw(self, job: Selection, stride: Uint32, parts: Uint32) -> None:
        """It writes `job.k` keys for each row to `job.values`. Those past a row's length are the lowest."""
        overlap.follow(leads=True)
        number, position = ptx.block() // parts, ptx.block() % parts * SPLIT_THREADS + ptx.thread()
        row = rows.input_row(job, number, self.bits)
        index = position * stride + ((rows.scattered(position) >> 16) & (stride - 1))
        address, exists = row.base + Int64(row.head + index) * (self.bits // 8), index < row.length
        key = rows.keys_of([ptx.load("global.nc", address, bits=self.bits, when=exists)], row.order, self.bits)[0]
        place = Int64(number) * Int64(job.k) + Int64(position)
        ptx.store("global", job.values + place * 4, ptx.select(exists, key, 0), when=position < job.k)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given = ptx.named(SampledSelection, arguments)
        job = rows.make_job(given.selection)
        parts = (job.k + (SPLIT_THREADS - 1)) // SPLIT_THREADS
        ptx.name_kernel(self.draw, "top_k_sample")
        self.draw(job, Uint32(given.stride), parts).launch(
            grid=(job.rows * parts, 1, 1),
            block=(SPLIT_THREADS, 1, 1),
            use_pdl=overlap.allowed(given.selection.follows),
            stream=stream,
        )


def _splitter(b: Buckets, number: Uint32, ranking: sources.Ranking, bucket: Uint32) -> Uint64:
    """The lowest rank of a bucket. Where the sample runs out, the bucket takes all the rest."""
    position = (bucket + 1) * shared_memory.SAMPLES_PER_BUCKET - 1
    offset, exists = (Int64(number) * Int64(b.selected) + Int64(position)) * 4, position < b.selected
    key, stretch = (ptx.load("global", address + offset, when=exists) for address in (b.keys, b.positions))
    return ptx.select(exists, ranking.rank(key, stretch * b.stride), 0)


def _tree(b: Buckets, number: Uint32) -> Int64:
    """Node i has the children 2i and 2i + 1, so that a warp's searches spread over the banks."""
    return b.trees + (Int64(number) << Int64(b.levels)) * 8


def _counter(b: Buckets, number: Uint32, bucket: Uint32) -> Int64:
    return b.counters + (Int64(number) * Int64(b.count) + Int64(bucket)) * shared_memory.COUNTER_BYTES


def _bucket(b: Buckets, number: Uint32, bucket: Uint32) -> Int64:
    return b.ranks + (Int64(number) * Int64(b.count) + Int64(bucket)) * Int64(b.capacity) * 8


@cute.jit
def _buckets_of(b: Buckets, number: Uint32, queued: list[Uint64]) -> list[Uint32]:
    """For each rank, how many splitters are above it."""
    nodes = [Uint32(1) for _ in range(_BATCH)]
    level = Uint32(0)
    while level < ptx.smaller(b.levels, Uint32(TREE_LEVELS_ON_CHIP)):
        met = [ptx.load("shared", ptx.shared_base() + node * 8, Uint64) for node in nodes]
        nodes = [2 * nodes[i] + Uint32(met[i] > queued[i]) for i in range(_BATCH)]
        level += 1
    while level < b.levels:
        deep = [ptx.load("global", _tree(b, number) + Int64(node) * 8, Uint64) for node in nodes]
        nodes = [2 * nodes[i] + Uint32(deep[i] > queued[i]) for i in range(_BATCH)]
        level += 1
    return [node - (Uint32(1) << b.levels) for node in nodes]


@cute.jit
def _distribute(b: Buckets, number: Uint32, queue: Uint32, count: Uint32) -> None:
    """Lanes whose ranks fall in the same bucket share one atomic."""
    ptx.sync_warp()
    start = Uint32(0)
    while start < count:
        positions = [start + 32 * i + ptx.lane() for i in range(_BATCH)]
        queued = [ptx.load("shared", queue + position * 8, Uint64, when=position < count) for position in positions]
        found = _buckets_of(b, number, queued)
        buckets = [ptx.select(positions[i] < count, found[i], b.count) for i in range(_BATCH)]
        peers = [ptx.lanes_with(bucket) for bucket in buckets]
        leaders = [ptx.bit_length(lanes) - 1 for lanes in peers]
        firsts = [
            ptx.fetch_add(
                _counter(b, number, buckets[i]),
                ptx.count_bits(peers[i]),
                (ptx.lane() == leaders[i]) & (buckets[i] < b.count),
            )
            for i in range(_BATCH)
        ]
        for i in range_constexpr(_BATCH):
            place = ptx.shuffle_from(firsts[i], leaders[i]) + ptx.count_bits(peers[i] & ptx.earlier_lanes())
            address = _bucket(b, number, buckets[i]) + Int64(place) * 8
            ptx.store("global", address, queued[i], when=(buckets[i] < b.count) & (place < b.capacity))
        start += 32 * _BATCH
    ptx.sync_warp()


class _Range(NamedTuple):
    """The ranks of a list that is ready to be sorted."""

    count: Uint32
    low: Uint64
    high: Uint64


@cute.jit
def _counted_before(b: Buckets, number: Uint32, bucket: Uint32, threads: int) -> Uint32:
    mine, other = Uint32(0), ptx.thread()
    while other < bucket:
        mine += ptx.load("global", _counter(b, number, other))
        other += threads
    return threshold.warp_counts(ptx.shared_base() + shared_memory.WARP_TOTALS, ptx.warp_reduce("add", mine), threads)[
        1
    ]


@cute.jit
def _copy_bucket(source: Int64, address: Uint32, given: _Range, ranking: sources.Ranking, threads: int) -> _Range:
    """The range is narrowed to the keys that are there, since the first and the last bucket have an open end."""
    low_key, high_key, first = ~Uint32(0), Uint32(0), ptx.thread()
    while first < given.count:
        positions = [ptx.smaller(first + i * threads, given.count - 1) for i in range(_BATCH)]
        copied = [ptx.load("global", source + Int64(position) * 8, Uint64) for position in positions]
        for i in range_constexpr(_BATCH):
            ptx.store("shared", address + positions[i] * 8, copied[i], when=first + i * threads < given.count)
            key = ranking.key_of(copied[i])
            low_key, high_key = ptx.smaller(low_key, key), ptx.larger(high_key, key)
        first += _BATCH * threads
    low_key, high_key = threshold.block_range(low_key, high_key, threads)
    low, high = ptx.larger(given.low, ranking.lowest(low_key)), ptx.smaller(given.high, ranking.highest(high_key))
    return _Range(given.count, low, high)


@dataclasses.dataclass(frozen=True)
class SampleSort:
    bits: int
    threads: int

    @cute.kernel
    def prepare(self, job: Selection, b: Buckets, parts: Uint32) -> None:
        overlap.follow(leads=True)
        number, node = ptx.block() // parts, ptx.block() % parts * SPLIT_THREADS + ptx.thread()
        ptx.store("global", _counter(b, number, node), Uint32(0), when=node < b.count)
        if node < Uint32(1) << b.levels:
            # In order, node i comes at the odd multiple 2i + 1 of its subtree's width. Node 0 has the last splitter.
            bucket = ((2 * node + 1) << (b.levels - ptx.bit_length(node))) - (Uint32(1) << b.levels) - 1
            rank = _splitter(b, number, sources.ranking_for(job.n), ptx.select(node == 0, b.count - 1, bucket))
            ptx.store("global", _tree(b, number) + Int64(node) * 8, rank)

    @cute.kernel
    def partition(self, job: Selection, b: Buckets, parts: Uint32) -> None:
        overlap.follow(leads=True)
        number, base, warps = ptx.block() // parts, ptx.shared_base(), SPLIT_THREADS // 32
        row, ranking = rows.input_row(job, number, self.bits), sources.ranking_for(job.n)
        node = ptx.thread()
        while node < Uint32(1) << ptx.smaller(b.levels, Uint32(TREE_LEVELS_ON_CHIP)):
            ptx.store("shared", base + node * 8, ptx.load("global", _tree(b, number) + Int64(node) * 8, Uint64))
            node += SPLIT_THREADS
        ptx.sync_block()
        least = survivors.threshold_at(row, ranking, ptx.load("shared", base, Uint64), self.bits)
        queue = base + (8 << TREE_LEVELS_ON_CHIP) + ptx.warp() * shared_memory.queue_bytes(self.bits)
        start, count = (ptx.block() % parts * warps + ptx.warp()) * (32 * QUEUE_LOADS), Uint32(0)
        while start < row.vectors:
            found = survivors.find(row, least, start, self.bits, QUEUE_LOADS)
            if found.count > 0:
                survivors.append(found, ranking, queue + count * 8, self.bits)
            count += found.count
            start += parts * (SPLIT_THREADS * QUEUE_LOADS)
            if (count > shared_memory.QUEUE_BATCH - 32) | (start >= row.vectors):
                _distribute(b, number, queue, count)
                count = Uint32(0)

    def _select_in_row(self, row: rows.Row, keep: sources.Keep, high: Uint64, wanted: Uint32) -> _Range:
        """Lists at least the `wanted` best ranks up to `high`."""
        source, space = sources.Whole(row), threshold.workspace()
        low = threshold.raise_threshold(
            source, keep.ranking, keep.low, high, wanted, keep.capacity, space, self.threads, self.bits
        )
        sources.walk(source, sources.KeepUpTo(keep._replace(low=low), high), self.threads, self.bits)
        ptx.sync_block()
        return _Range(ptx.load("shared", keep.counter), low, high)

    @cute.kernel
    def sort(self, job: Selection, b: Buckets) -> None:
        overlap.follow(leads=job.leads != 0)
        number, bucket, base = ptx.block() // b.count, ptx.block() % b.count, ptx.shared_base()
        row, ranking = rows.input_row(job, number, self.bits), sources.ranking_for(job.n)
        address, is_last = base + shared_memory.lists_offset(self.threads), bucket == b.count - 1
        count, low = ptx.load("global", _counter(b, number, bucket)), _splitter(b, number, ranking, bucket)
        above = _splitter(b, number, ranking, ptx.larger(bucket, Uint32(1)) - 1)
        high = ptx.select(bucket == 0, ranking.highest(Uint32((1 << self.bits) - 1)), above - 1)
        slot, slots = _counted_before(b, number, bucket, self.threads), ptx.smaller(job.k, row.length)
        end = ptx.select(is_last, slots, ptx.smaller(slot + count, slots))
        is_short = slot + count < end
        while slot < end:
            ptx.sync_block()
            space = threshold.cleared_workspace()
            listed = _Range(count, low, high)
            if is_short | (count > b.capacity):
                ptx.sync_block()
                keep = sources.Keep(
                    ranking, ptx.select(is_short, 0, low), base + shared_memory.COUNTERS, address, b.capacity
                )
                listed = self._select_in_row(row, keep, high, ptx.smaller(end - slot, b.capacity >> 1))
            else:
                listed = _copy_bucket(_bucket(b, number, bucket), address, listed, ranking, self.threads)
            found = ranks.Candidates(address, address + b.capacity * 8, listed.count, ranking, listed.low, listed.high)
            part = rows.slots_of(job, number, slot, end, self.bits)
            ranks.write_best(part, Uint32(0), found, space, self.threads, self.bits)
            slot += listed.count
            high = listed.low - 1
        first = row.length + bucket * self.threads + ptx.thread()
        rows.fill_slots(job, number, first, b.count * self.threads, self.bits)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given = ptx.named(BucketedSelection, arguments)
        job, b = rows.make_job(given.selection), _narrowed(given.buckets)
        shared = {"preferred_smem_carveout": -1, "use_pdl": overlap.allowed(), "stream": stream}
        parts = ((Uint32(1) << b.levels) + (SPLIT_THREADS - 1)) // SPLIT_THREADS
        ptx.name_kernel(self.prepare, "top_k_buckets_prepare")
        self.prepare(job, b, parts).launch(grid=(job.rows * parts, 1, 1), block=(SPLIT_THREADS, 1, 1), **shared)
        parts = ptx.smaller(Uint32(given.most_parts), (Uint32(given.most_blocks) + job.rows - 1) // job.rows)
        ptx.name_kernel(self.partition, "top_k_buckets_partition")
        self.partition(job, b, parts).launch(
            grid=(job.rows * parts, 1, 1),
            block=(SPLIT_THREADS, 1, 1),
            smem=shared_memory.partition_bytes(self.bits),
            min_blocks_per_mp=self.bits // 16 + 2,
            **shared,
        )
        ptx.name_kernel(self.sort, "top_k_buckets_sort")
        self.sort(job, b).launch(
            grid=(job.rows * b.count, 1, 1),
            block=(self.threads, 1, 1),
            smem=Int32(given.shared_bytes),
            min_blocks_per_mp=1024 // self.threads,
            **shared,
        )


def _narrowed(given: Buckets) -> Buckets:
    numbers = ("selected", "stride", "count", "levels", "capacity")
    return given._replace(**{name: Uint32(getattr(given, name)) for name in numbers})
