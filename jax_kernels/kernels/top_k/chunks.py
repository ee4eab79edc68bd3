"""Top-k of long rows: find the chunks that can hold a winner, and reread only those.

1. One pass over the row takes the maximum of each contiguous chunk (maxima.py).
2. A block narrows the maxima to the best k or a few more, earlier chunks first among equals (threshold.py).
   Each of those holds an element that beats all of any other chunk, so every winner is in them.
3. It rereads them, and lists the elements that reach the lowest of their maxima. If the list overflows,
   it raises the threshold among those elements and lists again, so nothing is dropped.
4. It sorts the list (ranks.py).

Step 1 is done by that block ("block"), by a cluster that writes to its shared memory ("cluster"), or by
an earlier kernel that writes to scratch ("split"). Where scratch has more maxima than shared memory can
hold ("deep"), they are treated as a row themselves: steps 1 to 3 on them give step 2's list.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import overlap, ptx
from jax_kernels.kernels.ptx import sm90
from jax_kernels.kernels.top_k import maxima, ranks, rows, sources, threshold
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.arguments import ChunkedSelection, Order, Selection


class Sizes(NamedTuple):
    scratch: Int64
    stored: Uint32  # maxima of a row in scratch, at most
    table: Uint32  # maxima in shared memory, at most
    capacity: Uint32  # of a list


def _stored_maxima(sizes: Sizes, number: Uint32) -> Int64:
    return sizes.scratch + Int64(number) * Int64(sizes.stored) * 4


@cute.jit
def _copy_table(source: Int64, table: sources.Table, threads: int) -> None:
    first = ptx.thread()
    while first < table.length:
        places = [first + i * threads for i in range(8)]
        keys = [ptx.load("global.nc", source + Int64(place) * 4, when=place < table.length) for place in places]
        for i in range_constexpr(8):
            ptx.store("shared", table.address + places[i] * 4, keys[i], when=places[i] < table.length)
        first += 8 * threads


@dataclasses.dataclass(frozen=True)
class Chunks:
    bits: int
    method: str  # "block", "cluster", "split" or "deep"
    threads: int
    cluster: int
    loads: int

    @cute.kernel
    def reduce(self, job: Selection, sizes: Sizes, parts: Uint32) -> None:
        overlap.follow(leads=True)
        number = ptx.block() // parts
        row = rows.input_row(job, number, self.bits)
        warps = shared_memory.SPLIT_THREADS // 32
        warp = ptx.block() % parts * warps + ptx.warp()
        shift = maxima.chunk_shift(row, sizes.stored)
        maxima.write_maxima(
            row, shift, warp, parts * warps, _stored_maxima(sizes, number), "global", self.bits, self.loads
        )

    def _fill_table(self, row: rows.Row, shift: Uint32, address: Uint32, bits: int) -> None:
        warps = self.threads // 32
        if self.cluster == 1:
            maxima.write_maxima(row, shift, ptx.warp(), warps, address, "shared", bits, self.loads)
            ptx.sync_block()
            return
        sm90.cluster_arrive("relaxed")  # The first block must have started before another writes to it.
        sm90.cluster_wait()
        warp, first = ptx.block() % self.cluster * warps + ptx.warp(), sm90.in_block(address, 0)
        maxima.write_maxima(row, shift, warp, warps * self.cluster, first, "shared::cluster", bits, self.loads)
        sm90.cluster_arrive()
        sm90.cluster_wait()

    @cute.jit
    def _select(self, job: Selection, sizes: Sizes, number: Uint32, levels: list[Any], table: sources.Table) -> None:
        """Steps 2 to 4. `levels` has each row to reread, with its chunks' shift; the input is last."""
        base = ptx.shared_base()
        space = threshold.workspace()
        lists = [base + shared_memory.lists_offset(self.threads), table.address]
        low_key, high_key = threshold.bounds(table, job.k, self.threads)
        ranking = sources.ranking_for(table.length)
        listed = threshold.list_maxima(table, job.k, low_key, high_key, lists[0], sizes.capacity, self.threads)
        for depth in range_constexpr(len(levels)):
            row, shift = levels[depth]
            chunks = sources.Chunks(sources.Whole(row), shift, lists[depth % 2], listed.count, ranking)
            low_key = ranking.key_of(listed.low)
            ranking = sources.ranking_for(row.length)
            counter = base + (shared_memory.COUNTERS + 4 + 8 * depth)
            keep = sources.Keep(ranking, ranking.lowest(low_key), counter, lists[1 - depth % 2], sizes.capacity)
            bits = self.bits if const_expr(depth == len(levels) - 1) else 32
            listed = threshold.list_best(chunks, keep, ranking.highest(high_key), job.k, space, self.threads, bits)
        found = ranks.Candidates(
            keep.address, chunks.address, listed.count, ranking, listed.low, ranking.highest(high_key)
        )
        ranks.write_best(job, number, found, space, self.threads, self.bits)
        rows.fill_slots(job, number, row.length + ptx.thread(), self.threads, self.bits)

    @cute.kernel
    def select(self, job: Selection, sizes: Sizes) -> None:
        overlap.follow(leads=job.leads != 0)
        number = ptx.block() // self.cluster
        row = rows.input_row(job, number, self.bits)
        base = ptx.shared_base()
        threshold.cleared_workspace()
        address = base + shared_memory.lists_offset(self.threads) + sizes.capacity * 8
        shift = maxima.chunk_shift(row, sizes.stored)
        length = maxima.chunk_count(row, shift)
        levels = [(row, shift)]
        if const_expr(self.method == "split"):
            _copy_table(_stored_maxima(sizes, number), sources.Table(address, length), self.threads)
            ptx.sync_block()
        elif const_expr(self.method == "deep"):
            stored = rows.row_at(_stored_maxima(sizes, number), length, Order(Uint32(0), Uint32(1), Uint32(0)), 32)
            shift = maxima.chunk_shift(stored, sizes.table)
            length = maxima.chunk_count(stored, shift)
            levels = [(stored, shift), *levels]
            self._fill_table(stored, shift, address, 32)
        else:
            self._fill_table(row, shift, address, self.bits)
        if ptx.block() % self.cluster == 0:
            self._select(job, sizes, number, levels, sources.Table(address, length))

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given = ptx.named(ChunkedSelection, arguments)
        job = rows.make_job(given.selection)
        sizes = Sizes(given.scratch, Uint32(given.stored), Uint32(given.table), Uint32(given.capacity))
        follows = overlap.allowed(job.follows)
        if const_expr(self.method in ("split", "deep")):
            parts = ptx.smaller(Uint32(given.most_parts), (Uint32(given.most_blocks) + job.rows - 1) // job.rows)
            ptx.name_kernel(self.reduce, "top_k_maxima")
            self.reduce(job, sizes, parts).launch(
                grid=(job.rows * parts, 1, 1), block=(shared_memory.SPLIT_THREADS, 1, 1), use_pdl=follows, stream=stream
            )
            follows = overlap.allowed()
        ptx.name_kernel(self.select, f"top_k_{self.method}")
        self.select(job, sizes).launch(
            grid=(job.rows * self.cluster, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(self.cluster, 1, 1) if const_expr(self.cluster > 1) else None,
            smem=Int32(given.shared_bytes),
            min_blocks_per_mp=min(1024 // self.threads, 16),
            preferred_smem_carveout=-1,  # the driver's choice; unset, the compiler consults this host's GPU
            use_pdl=follows,
            stream=stream,
        )
