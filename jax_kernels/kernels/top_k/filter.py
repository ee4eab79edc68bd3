"""Top-k with a large k, in one read: guess a threshold from a sample, and list what reaches it.

1. A block copies a sample of its row to shared memory: one short run from each of many equal stretches. It takes as
   its threshold a rank of the sample that somewhat more than k elements of the row are likely to reach.
2. It reads the row, and lists the survivors in the order of their indices (survivors.py). The blocks of a cluster draw
   the same sample, read a part of the row each, and join their lists in the first block.
3. If at least k survived and the list holds them all, then it holds every winner, whatever the sample was. If fewer
   survived, the block guesses lower. If more, it finds a threshold by radix selection in the row. Then it reads again.
4. It sorts the list (ranks.py). For an unsorted result it only finds the k-th rank, and keeps the list's order.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, Uint32, Uint64, const_expr, cute, range_constexpr

from jax_kernels.kernels import overlap, ptx
from jax_kernels.kernels.ptx import sm90
from jax_kernels.kernels.top_k import ranks, rows, sources, survivors, threshold
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.arguments import FilteredSelection, Selection
from jax_kernels.kernels.top_k.survivors import Threshold


class Sizes(NamedTuple):
    sample: Uint32  # elements, a power of two
    capacity: Uint32  # of the list
    prefetches: Uint32


class _Read(NamedTuple):
    """How many survived, and the range of all the keys that were read."""

    count: Uint32
    low_key: Uint32
    high_key: Uint32


def _sampled_vector(row: rows.Row, position: Uint32, vectors: Uint32) -> Uint32:
    """The row's vector at a position in a sample of `vectors`. A run is two vectors, which is one sector of memory."""
    run = position >> 1
    fraction = Uint64((run << 16) | (rows.scattered(run) >> 16))
    first = Uint32((fraction * Uint64((row.vectors + 1) >> 1)) >> Uint64(ptx.bit_length(vectors) + 14))
    return ptx.smaller(2 * first + (position & 1), row.vectors - 1)


def _first_guess(k: Uint32, sample: Uint32, length: Uint32) -> Uint32:
    """How many of the sample are to reach the threshold; see `heuristic.filter_capacity`."""
    expected = Float32(k) * Float32(sample) * ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, Float32(length))
    deviation = ptx.compute("sqrt.approx.ftz.f32 $0, $1;", Float32, expected)
    return Uint32(ptx.smaller(expected + deviation * shared_memory.DEVIATIONS + shared_memory.MARGIN, Float32(sample)))


@cute.jit
def _write_in_order(job: Selection, number: Uint32, found: ranks.Candidates, threads: int, bits: int) -> None:
    listed, low = sources.Ranks(found.address, found.count), found.low
    if found.count > job.k:
        space = threshold.workspace()
        low = threshold.raise_threshold(listed, found.ranking, low, found.high, job.k, job.k, space, threads, bits)
    each = (found.count + (threads - 1)) // threads * 32
    start, mine = ptx.warp() * each, Uint32(0)
    position = start + ptx.lane()
    while position < ptx.smaller(start + each, found.count):
        mine += Uint32(ptx.load("shared", found.address + position * 8, Uint64) >= low)
        position += 32
    slot = threshold.warp_counts(ptx.shared_base() + shared_memory.WARP_TOTALS, ptx.warp_reduce("add", mine), threads)[
        0
    ]
    position = start + ptx.lane()
    while position < start + each:
        rank = ptx.load("shared", found.address + position * 8, Uint64, when=position < found.count)
        wins = (position < found.count) & (rank >= low)
        winners = ptx.ballot(wins)
        own = slot + ptx.count_bits(winners & ptx.earlier_lanes())
        ranks.write(job, number, found.ranking, rank, ptx.select(wins, own, job.k), bits=bits)
        slot += ptx.count_bits(winners)
        position += 32


@dataclasses.dataclass(frozen=True)
class Filter:
    bits: int
    threads: int
    cluster: int
    loads: int
    sorted: bool

    def _list(self) -> Uint32:
        return ptx.shared_base() + shared_memory.lists_offset(self.threads)

    @cute.jit
    def _guess(self, row: rows.Row, sample: Uint32, reaching: Uint32) -> Threshold:
        """A threshold that about `reaching` elements of the sample reach."""
        size, table = rows.per_vector(self.bits), sources.Table(self._list(), sample)
        vectors = sample // size
        position = ptx.thread()
        while position < vectors:
            positions = [position, ptx.smaller(position + self.threads, vectors - 1)]
            loaded = rows.load_vectors(row, [_sampled_vector(row, x, vectors) for x in positions], self.bits)
            for i in range_constexpr(2):
                keys = rows.keys_of(loaded[i], row.order, self.bits)
                for j in range_constexpr(0, size, 4):
                    address, exists = (
                        table.address + (positions[i] * size + j) * 4,
                        position + i * self.threads < vectors,
                    )
                    ptx.store_vector("shared", address, keys[j : j + 4], when=exists)
            position += 2 * self.threads
        ptx.sync_block()
        ranking = sources.ranking_for(sample)
        low_key, high_key = threshold.bounds(table, reaching, self.threads)
        low, high, limit = ranking.lowest(low_key), ranking.highest(high_key), reaching + (reaching >> 5) + 2
        low = threshold.raise_threshold(
            table, ranking, low, high, reaching, limit, threshold.workspace(), self.threads, 32
        )
        position = ranking.index_of(low)
        among_equals = _sampled_vector(row, position // size, vectors)
        return Threshold(
            ranking.key_of(low), ptx.select(position == ranking.last, survivors.past_any_row(self.bits), among_equals)
        )

    def _prefetch(self, row: rows.Row, start: Uint32, stop: Uint32, sizes: Sizes) -> None:
        """Asks L2 for one step's vectors, which then arrive while the block waits at its barriers."""
        if ptx.is_hopper_or_later():
            size = ptx.smaller(Uint32(self.threads * self.loads), stop - start) * 16
            is_wanted = (ptx.thread() == 0) & (start < stop) & (sizes.prefetches != 0)
            ptx.guarded("cp.async.bulk.prefetch.L2.global [$0], $1;", is_wanted, row.base + Int64(start) * 16, size)

    def _part(self, row: rows.Row) -> tuple[Uint32, Uint32]:
        step = self.threads * self.loads
        each = (row.vectors + (step * self.cluster - 1)) // (step * self.cluster) * step
        start = ptx.block() % self.cluster * each
        return start, ptx.smaller(start + each, row.vectors)

    @cute.jit
    def _read(self, row: rows.Row, ranking: sources.Ranking, least: Threshold, sizes: Sizes) -> _Read:
        """Lists the survivors of this block's part of the row."""
        start, stop = self._part(row)
        address, step = self._list(), self.threads * self.loads
        count, low_key, high_key = Uint32(0), ~Uint32(0), Uint32(0)
        totals = Uint32(shared_memory.WARP_HIGHS)  # Steps take turns on two places, so that each needs one barrier.
        while start < stop:
            self._prefetch(row, start + step, stop, sizes)
            found = survivors.find(row, least, start + ptx.warp() * (32 * self.loads), self.bits, self.loads)
            low_key = functools.reduce(ptx.smaller, found.keys, low_key)
            high_key = functools.reduce(ptx.larger, found.keys, high_key)
            before, total = threshold.warp_counts(ptx.shared_base() + totals, found.count, self.threads)
            if (found.count > 0) & (count + total <= sizes.capacity):
                survivors.append(found, ranking, address + (count + before) * 8, self.bits)
            count += total
            totals = (shared_memory.WARP_HIGHS + shared_memory.WARP_LOWS) - totals
            start += step
        ptx.sync_block()
        low_key, high_key = threshold.block_range(low_key, high_key, self.threads)
        return _Read(count, low_key >> (32 - self.bits), high_key >> (32 - self.bits))

    @cute.jit
    def _join(self, own: _Read, capacity: Uint32) -> _Read:
        """Appends each block's list to the first block's."""
        address, member = self._list(), ptx.block() % self.cluster
        header = ptx.shared_base() + shared_memory.COUNTERS
        ptx.store_vector("shared", header, [*own, Uint32(0)], when=ptx.thread() == 0)
        sm90.cluster_arrive()
        sm90.cluster_wait()
        count, low_key, high_key, _ = ptx.load_vector(
            "shared::cluster", sm90.in_block(header, ptx.lane() % self.cluster)
        )
        before = ptx.warp_reduce("add", ptx.select(ptx.lane() < member, count, 0))
        total = ptx.warp_reduce("add", ptx.select(ptx.lane() < self.cluster, count, 0))
        joined = sm90.in_block(address, 0) + before * 8
        position = ptx.thread()
        while position < ptx.select((member > 0) & (total <= capacity), own.count, 0):
            ptx.store("shared::cluster", joined + position * 8, ptx.load("shared", address + position * 8, Uint64))
            position += self.threads
        whole = _Read(total, ptx.warp_reduce("min", low_key), ptx.warp_reduce("max", high_key))
        sm90.cluster_arrive()
        sm90.cluster_wait()
        return whole

    @cute.kernel
    def select(self, job: Selection, sizes: Sizes) -> None:
        overlap.follow(leads=job.leads != 0)
        number = ptx.block() // self.cluster
        row = rows.input_row(job, number, self.bits)
        self._prefetch(row, *self._part(row), sizes)
        space, ranking, address = threshold.cleared_workspace(), sources.ranking_for(row.length), self._list()
        reaching = ptx.select(row.length > sizes.capacity, _first_guess(job.k, sizes.sample, row.length), sizes.sample)
        count, low, high = Uint32(0), Uint64(0), Uint64(0)
        while (count < ptx.smaller(job.k, row.length)) | (count > sizes.capacity):
            ptx.sync_block()
            least = Threshold(Uint32(0), survivors.past_any_row(self.bits))
            if count > sizes.capacity:
                limit = sizes.capacity - rows.per_vector(self.bits)
                low = threshold.raise_threshold(
                    sources.Whole(row), ranking, low, high, job.k, limit, space, self.threads, self.bits
                )
                least = survivors.threshold_at(row, ranking, low, self.bits)
            elif reaching < sizes.sample:
                least = self._guess(row, sizes.sample, reaching)
                reaching += reaching >> 1
            read = self._read(row, ranking, least, sizes)
            if const_expr(self.cluster > 1):
                read = self._join(read, sizes.capacity)
            low = ptx.larger(survivors.rank_of(row, ranking, least, self.bits), ranking.lowest(read.low_key))
            count, high = read.count, ranking.highest(read.high_key)
        if ptx.block() % self.cluster == 0:
            found = ranks.Candidates(address, address + sizes.capacity * 8, count, ranking, low, high)
            if const_expr(self.sorted):
                ranks.write_best(job, number, found, space, self.threads, self.bits)
            else:
                _write_in_order(job, number, found, self.threads, self.bits)
            rows.fill_slots(job, number, row.length + ptx.thread(), self.threads, self.bits)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given = ptx.named(FilteredSelection, arguments)
        job = rows.make_job(given.selection)
        ptx.name_kernel(self.select, "top_k_filter")
        self.select(job, Sizes(Uint32(given.sample), Uint32(given.capacity), Uint32(given.prefetches))).launch(
            grid=(job.rows * self.cluster, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(self.cluster, 1, 1) if const_expr(self.cluster > 1) else None,
            smem=Int32(given.shared_bytes),
            min_blocks_per_mp=1024 // self.threads,
            preferred_smem_carveout=-1,  # as in chunks.py
            use_pdl=overlap.allowed(given.selection.follows),
            stream=stream,
        )
