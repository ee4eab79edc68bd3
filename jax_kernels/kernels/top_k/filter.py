"""Top-k with a large k, in one read: it estimates a threshold from a sample, and lists the elements that reach it.

1. A block copies a sample of its row to shared memory: one short run from each of many equal segments. As its threshold
   it takes a rank of the sample that somewhat more than k elements of the row are likely to reach.
2. It reads the row, and lists the survivors in the order of their indices (survivors.py). The blocks of a cluster draw
   the same sample, read a part of the row each, and join their lists in the first block.
3. If at least k survived and the list holds them all, then it holds every winner, whatever the sample was. If fewer
   survived, the block takes a lower threshold from the sample. If the list overflowed, it finds a threshold by radix
   selection in the row itself. In both cases it then repeats step 2.
4. It sorts the list (ranks.py). For an unsorted result it only finds the k-th rank, and keeps the list's order.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, Uint32, Uint64, const_expr, cute, range_constexpr

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.ptx import sm90
from jax_kernels.kernels.top_k import ranks, rows, sources, survivors, threshold
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.arguments import FilterArguments, TopKArguments
from jax_kernels.kernels.top_k.survivors import Threshold


class FilterParams(NamedTuple):
    sample_size: Uint32  # in elements, a power of two
    capacity: Uint32  # the most ranks that the list of survivors holds
    prefetches: Uint32  # whether a block prefetches its next vectors into L2


class _PassSummary(NamedTuple):
    """The number of survivors of a pass over the row, and the range of all the keys that the pass read."""

    count: Uint32
    low_key: Uint32
    high_key: Uint32


def _sampled_vector(row: rows.Row, position: Uint32, sample_vectors: Uint32) -> Uint32:
    """Maps a position in a sample of `sample_vectors` vectors to the vector of the row that is sampled there.

    The sample is drawn in runs of two vectors, which is the size of one memory sector.
    """
    run = position >> 1
    fraction = Uint64((run << 16) | (rows.position_hash(run) >> 16))
    sector = Uint32((fraction * Uint64((row.vectors + 1) >> 1)) >> Uint64(ptx.bit_length(sample_vectors) + 14))
    return ptx.smaller(2 * sector + (position & 1), row.vectors - 1)


def _initial_sample_k(k: Uint32, sample_size: Uint32, length: Uint32) -> Uint32:
    """The number of the sample's elements that should reach the first threshold: its expected winners, and a margin.

    `filter_capacity` in planning/heuristic.py sizes the list for the same margin.
    """
    expected = Float32(k) * Float32(sample_size) * ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, Float32(length))
    deviation = ptx.compute("sqrt.approx.ftz.f32 $0, $1;", Float32, expected)
    return Uint32(
        ptx.smaller(expected + deviation * shared_memory.DEVIATIONS + shared_memory.MARGIN, Float32(sample_size))
    )


@cute.jit
def _write_in_index_order(
    selection: TopKArguments, row_index: Uint32, candidates: ranks.Candidates, threads: int, bits: int
) -> None:
    """Writes the best k candidates in the order of the list, which is that of their indices."""
    listed, low = sources.RankList(candidates.address, candidates.count), candidates.low
    if candidates.count > selection.k:
        smem = threshold.workspace()
        low = threshold.raise_threshold(
            listed, candidates.ranking, low, candidates.high, selection.k, selection.k, smem, threads, bits
        )
    ranks_per_warp = (candidates.count + (threads - 1)) // threads * 32
    start, lane_winners = ptx.warp() * ranks_per_warp, Uint32(0)
    position = start + ptx.lane()
    while position < ptx.smaller(start + ranks_per_warp, candidates.count):
        lane_winners += Uint32(ptx.load("shared", candidates.address + position * 8, Uint64) >= low)
        position += 32
    slot = threshold.sum_across_warps(
        ptx.shared_base() + shared_memory.WARP_TOTALS, ptx.warp_reduce("add", lane_winners), threads
    )[0]
    position = start + ptx.lane()
    while position < start + ranks_per_warp:
        rank = ptx.load("shared", candidates.address + position * 8, Uint64, when=position < candidates.count)
        wins = (position < candidates.count) & (rank >= low)
        winners = ptx.ballot(wins)
        lane_slot = slot + ptx.count_bits(winners & ptx.earlier_lanes())
        ranks.write(selection, row_index, candidates.ranking, rank, ptx.select(wins, lane_slot, selection.k), bits=bits)
        slot += ptx.count_bits(winners)
        position += 32


@dataclasses.dataclass(frozen=True)
class FilterTopK:
    bits: int
    threads: int
    cluster: int
    loads: int
    sorted: bool

    def _list_address(self) -> Uint32:
        return ptx.shared_base() + shared_memory.lists_offset(self.threads)

    @cute.jit
    def _estimate_threshold(self, row: rows.Row, sample_size: Uint32, sample_k: Uint32) -> Threshold:
        """Draws the row's sample, and gives a threshold that about `sample_k` of the sample's elements reach."""
        size, table = rows.elements_per_vector(self.bits), sources.KeyTable(self._list_address(), sample_size)
        sample_vectors = sample_size // size
        position = ptx.thread()
        while position < sample_vectors:
            positions = [position, ptx.smaller(position + self.threads, sample_vectors - 1)]
            loaded = rows.load_vectors(row, [_sampled_vector(row, x, sample_vectors) for x in positions], self.bits)
            for i in range_constexpr(2):
                keys = rows.keys_of(loaded[i], row.order, self.bits)
                for j in range_constexpr(0, size, 4):
                    address = table.address + (positions[i] * size + j) * 4
                    exists = position + i * self.threads < sample_vectors
                    ptx.store_vector("shared", address, keys[j : j + 4], when=exists)
            position += 2 * self.threads
        ptx.sync_block()
        ranking = sources.ranking_for(sample_size)
        low_key, high_key = threshold.key_bounds(table, sample_k, self.threads)
        low, high, limit = ranking.lowest(low_key), ranking.highest(high_key), sample_k + (sample_k >> 5) + 2
        low = threshold.raise_threshold(
            table, ranking, low, high, sample_k, limit, threshold.workspace(), self.threads, 32
        )
        position = ranking.index_of(low)
        last_tied_vector = _sampled_vector(row, position // size, sample_vectors)
        return Threshold(
            ranking.key_of(low),
            ptx.select(position == ranking.max_index, survivors.vector_past_any_row(self.bits), last_tied_vector),
        )

    def _prefetch(self, row: rows.Row, start: Uint32, stop: Uint32, params: FilterParams) -> None:
        """Prefetches one step's vectors into L2, so that they arrive while the block waits at its barriers."""
        if ptx.is_hopper_or_later():
            size = ptx.smaller(Uint32(self.threads * self.loads), stop - start) * 16
            is_wanted = (ptx.thread() == 0) & (start < stop) & (params.prefetches != 0)
            ptx.predicated("cp.async.bulk.prefetch.L2.global [$0], $1;", is_wanted, row.base + Int64(start) * 16, size)

    def _block_vectors(self, row: rows.Row) -> tuple[Uint32, Uint32]:
        """Gives the start and the end, in vectors, of the part of the row that this block reads for its cluster."""
        step = self.threads * self.loads
        vectors_per_block = (row.vectors + (step * self.cluster - 1)) // (step * self.cluster) * step
        start = ptx.block() % self.cluster * vectors_per_block
        return start, ptx.smaller(start + vectors_per_block, row.vectors)

    @cute.jit
    def _list_survivors(
        self, row: rows.Row, ranking: sources.Ranking, cutoff: Threshold, params: FilterParams
    ) -> _PassSummary:
        """Lists the survivors of this block's part of the row."""
        start, stop = self._block_vectors(row)
        address, step = self._list_address(), self.threads * self.loads
        count, low_key, high_key = Uint32(0), ~Uint32(0), Uint32(0)
        # The warps' counts alternate between two arrays of the header, so that each step needs only one barrier.
        counts_offset = Uint32(shared_memory.WARP_MAXIMA)
        while start < stop:
            self._prefetch(row, start + step, stop, params)
            warp_survivors = survivors.find(row, cutoff, start + ptx.warp() * (32 * self.loads), self.bits, self.loads)
            low_key = functools.reduce(ptx.smaller, warp_survivors.keys, low_key)
            high_key = functools.reduce(ptx.larger, warp_survivors.keys, high_key)
            before, total = threshold.sum_across_warps(
                ptx.shared_base() + counts_offset, warp_survivors.count, self.threads
            )
            if (warp_survivors.count > 0) & (count + total <= params.capacity):
                survivors.append(warp_survivors, ranking, address + (count + before) * 8, self.bits)
            count += total
            counts_offset = (shared_memory.WARP_MAXIMA + shared_memory.WARP_MINIMA) - counts_offset
            start += step
        ptx.sync_block()
        low_key, high_key = threshold.block_range(low_key, high_key, self.threads)
        return _PassSummary(count, low_key >> (32 - self.bits), high_key >> (32 - self.bits))

    @cute.jit
    def _join_lists(self, block_summary: _PassSummary, capacity: Uint32) -> _PassSummary:
        """Appends each block's list to that of the cluster's first block, and gives the summary of the whole row.

        If the lists together exceed the capacity, nothing is copied.
        """
        address, cluster_rank = self._list_address(), ptx.block() % self.cluster
        header = ptx.shared_base() + shared_memory.COUNTERS
        ptx.store_vector("shared", header, [*block_summary, Uint32(0)], when=ptx.thread() == 0)
        sm90.cluster_arrive()
        sm90.cluster_wait()
        count, low_key, high_key, _ = ptx.load_vector(
            "shared::cluster", sm90.map_to_block(header, ptx.lane() % self.cluster)
        )
        before = ptx.warp_reduce("add", ptx.select(ptx.lane() < cluster_rank, count, 0))
        total = ptx.warp_reduce("add", ptx.select(ptx.lane() < self.cluster, count, 0))
        destination = sm90.map_to_block(address, 0) + before * 8
        position = ptx.thread()
        while position < ptx.select((cluster_rank > 0) & (total <= capacity), block_summary.count, 0):
            ptx.store("shared::cluster", destination + position * 8, ptx.load("shared", address + position * 8, Uint64))
            position += self.threads
        cluster_summary = _PassSummary(total, ptx.warp_reduce("min", low_key), ptx.warp_reduce("max", high_key))
        sm90.cluster_arrive()
        sm90.cluster_wait()
        return cluster_summary

    @cute.kernel
    def select(self, selection: TopKArguments, params: FilterParams) -> None:
        dependent_launch.wait_for_previous(leads=selection.leads != 0)
        row_index = ptx.block() // self.cluster
        row = rows.input_row(selection, row_index, self.bits)
        self._prefetch(row, *self._block_vectors(row), params)
        smem, ranking, address = threshold.cleared_workspace(), sources.ranking_for(row.length), self._list_address()
        sample_k = ptx.select(
            row.length > params.capacity,
            _initial_sample_k(selection.k, params.sample_size, row.length),
            params.sample_size,
        )
        count, low, high = Uint32(0), Uint64(0), Uint64(0)
        while (count < ptx.smaller(selection.k, row.length)) | (count > params.capacity):
            ptx.sync_block()
            cutoff = Threshold(Uint32(0), survivors.vector_past_any_row(self.bits))
            if count > params.capacity:
                limit = params.capacity - rows.elements_per_vector(self.bits)
                low = threshold.raise_threshold(
                    sources.WholeRow(row), ranking, low, high, selection.k, limit, smem, self.threads, self.bits
                )
                cutoff = survivors.threshold_at(row, ranking, low, self.bits)
            elif sample_k < params.sample_size:
                cutoff = self._estimate_threshold(row, params.sample_size, sample_k)
                sample_k += sample_k >> 1
            summary = self._list_survivors(row, ranking, cutoff, params)
            if const_expr(self.cluster > 1):
                summary = self._join_lists(summary, params.capacity)
            low = ptx.larger(survivors.rank_of(row, ranking, cutoff, self.bits), ranking.lowest(summary.low_key))
            count, high = summary.count, ranking.highest(summary.high_key)
        if ptx.block() % self.cluster == 0:
            candidates = ranks.Candidates(address, address + params.capacity * 8, count, ranking, low, high)
            if const_expr(self.sorted):
                ranks.write_best(selection, row_index, candidates, smem, self.threads, self.bits)
            else:
                _write_in_index_order(selection, row_index, candidates, self.threads, self.bits)
            rows.fill_slots(selection, row_index, row.length + ptx.thread(), self.threads, self.bits)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        launch_args = ptx.named_arguments(FilterArguments, arguments)
        selection = rows.narrow_arguments(launch_args.selection)
        ptx.name_kernel(self.select, "top_k_filter")
        self.select(
            selection,
            FilterParams(Uint32(launch_args.sample_size), Uint32(launch_args.capacity), Uint32(launch_args.prefetches)),
        ).launch(
            grid=(selection.rows * self.cluster, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(self.cluster, 1, 1) if const_expr(self.cluster > 1) else None,
            smem=Int32(launch_args.shared_bytes),
            min_blocks_per_mp=1024 // self.threads,
            preferred_smem_carveout=-1,  # The driver chooses. If this is unset, the compiler queries the host's GPU.
            use_pdl=dependent_launch.use_pdl(launch_args.selection.follows),
            stream=stream,
        )
