"""Top-k of long rows: it finds the chunks that can hold a winner, and rereads only those.

1. One pass over the row takes the maximum of each contiguous chunk (maxima.py).
2. A block narrows the maxima to the best k or a few more, with earlier chunks first among equals (threshold.py). Each
   of those chunks holds an element that beats every element of the chunks left out, so every winner is in them.
3. The block rereads those chunks, and lists the elements that reach the threshold of step 2. If the list overflows, it
   raises the threshold among those elements and lists them again, so no winner is dropped.
4. It sorts the list (ranks.py).

The methods differ in what does step 1: the block itself ("block"), a cluster that writes to its first block's shared
memory ("cluster"), or an earlier kernel that writes to global scratch ("split"). With "deep", scratch has more maxima
than shared memory can hold, so they are treated as a row themselves: steps 1 to 3 on them give the list of step 2.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.ptx import sm90
from jax_kernels.kernels.top_k import maxima, ranks, rows, sources, threshold
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.arguments import ChunksArguments, Order, TopKArguments


class ChunkParams(NamedTuple):
    """The device-side copies of those fields of ChunksArguments that have the same names."""

    scratch: Int64
    max_chunks: Uint32
    table_capacity: Uint32
    capacity: Uint32


def _scratch_maxima(params: ChunkParams, row_index: Uint32) -> Int64:
    """The address of a row's chunk maxima in global scratch."""
    return params.scratch + Int64(row_index) * Int64(params.max_chunks) * 4


@cute.jit
def _copy_table(source: Int64, table: sources.KeyTable, threads: int) -> None:
    """Copies chunk maxima from global memory to the table in shared memory."""
    first = ptx.thread()
    while first < table.length:
        positions = [first + i * threads for i in range(8)]
        keys = [
            ptx.load("global.nc", source + Int64(position) * 4, when=position < table.length) for position in positions
        ]
        for i in range_constexpr(8):
            ptx.store("shared", table.address + positions[i] * 4, keys[i], when=positions[i] < table.length)
        first += 8 * threads


@dataclasses.dataclass(frozen=True)
class ChunksTopK:
    bits: int
    method: str  # "block", "cluster", "split" or "deep"
    threads: int
    cluster: int
    loads: int

    @cute.kernel
    def write_maxima(self, selection: TopKArguments, params: ChunkParams, blocks_per_row: Uint32) -> None:
        """Does step 1 for the methods "split" and "deep", with `blocks_per_row` blocks for each row."""
        dependent_launch.wait_for_previous(leads=True)
        row_index = ptx.block() // blocks_per_row
        row = rows.input_row(selection, row_index, self.bits)
        warps = shared_memory.SCAN_THREADS // 32
        warp = ptx.block() % blocks_per_row * warps + ptx.warp()
        shift = maxima.chunk_shift(row, params.max_chunks)
        maxima.write_maxima(
            row,
            shift,
            warp,
            blocks_per_row * warps,
            _scratch_maxima(params, row_index),
            "global",
            self.bits,
            self.loads,
        )

    def _fill_table(self, row: rows.Row, shift: Uint32, address: Uint32, bits: int) -> None:
        """Does step 1 with this block or its cluster. The maxima go to `address` in the cluster's first block."""
        warps = self.threads // 32
        if self.cluster == 1:
            maxima.write_maxima(row, shift, ptx.warp(), warps, address, "shared", bits, self.loads)
            ptx.sync_block()
            return
        sm90.cluster_arrive("relaxed")  # The first block must have started before another writes to it.
        sm90.cluster_wait()
        warp, first_block_table = ptx.block() % self.cluster * warps + ptx.warp(), sm90.map_to_block(address, 0)
        maxima.write_maxima(
            row, shift, warp, warps * self.cluster, first_block_table, "shared::cluster", bits, self.loads
        )
        sm90.cluster_arrive()
        sm90.cluster_wait()

    @cute.jit
    def _select(
        self,
        selection: TopKArguments,
        params: ChunkParams,
        row_index: Uint32,
        levels: list[tuple[rows.Row, Uint32]],
        table: sources.KeyTable,
    ) -> None:
        """Does steps 2 to 4, from the table of chunk maxima.

        `levels` has each row to reread, with its chunks' shift: for "deep" the maxima in scratch, and last the input's
        row.
        """
        base = ptx.shared_base()
        smem = threshold.workspace()
        lists = [base + shared_memory.lists_offset(self.threads), table.address]
        low_key, high_key = threshold.key_bounds(table, selection.k, self.threads)
        ranking = sources.ranking_for(table.length)
        listed = threshold.list_maxima(table, selection.k, low_key, high_key, lists[0], params.capacity, self.threads)
        for depth in range_constexpr(len(levels)):
            row, shift = levels[depth]
            chunks = sources.ListedChunks(sources.WholeRow(row), shift, lists[depth % 2], listed.count, ranking)
            low_key = ranking.key_of(listed.low)
            ranking = sources.ranking_for(row.length)
            counter = base + (shared_memory.COUNTERS + 4 + 8 * depth)
            keep = sources.ListAppender(
                ranking, ranking.lowest(low_key), counter, lists[1 - depth % 2], params.capacity
            )
            bits = self.bits if const_expr(depth == len(levels) - 1) else 32
            listed = threshold.list_best(chunks, keep, ranking.highest(high_key), selection.k, smem, self.threads, bits)
        candidates = ranks.Candidates(
            keep.address, chunks.address, listed.count, ranking, listed.low, ranking.highest(high_key)
        )
        ranks.write_best(selection, row_index, candidates, smem, self.threads, self.bits)
        rows.fill_slots(selection, row_index, row.length + ptx.thread(), self.threads, self.bits)

    @cute.kernel
    def select(self, selection: TopKArguments, params: ChunkParams) -> None:
        dependent_launch.wait_for_previous(leads=selection.leads != 0)
        row_index = ptx.block() // self.cluster
        row = rows.input_row(selection, row_index, self.bits)
        base = ptx.shared_base()
        threshold.cleared_workspace()
        table_address = base + shared_memory.lists_offset(self.threads) + params.capacity * 8
        shift = maxima.chunk_shift(row, params.max_chunks)
        table_length = maxima.chunk_count(row, shift)
        levels = [(row, shift)]
        if const_expr(self.method == "split"):
            _copy_table(_scratch_maxima(params, row_index), sources.KeyTable(table_address, table_length), self.threads)
            ptx.sync_block()
        elif const_expr(self.method == "deep"):
            maxima_row = rows.row_at(
                _scratch_maxima(params, row_index), table_length, Order(Uint32(0), Uint32(1), Uint32(0)), 32
            )
            shift = maxima.chunk_shift(maxima_row, params.table_capacity)
            table_length = maxima.chunk_count(maxima_row, shift)
            levels = [(maxima_row, shift), *levels]
            self._fill_table(maxima_row, shift, table_address, 32)
        else:
            self._fill_table(row, shift, table_address, self.bits)
        if ptx.block() % self.cluster == 0:
            self._select(selection, params, row_index, levels, sources.KeyTable(table_address, table_length))

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        launch_args = ptx.named_arguments(ChunksArguments, arguments)
        selection = rows.narrow_arguments(launch_args.selection)
        params = ChunkParams(
            launch_args.scratch,
            Uint32(launch_args.max_chunks),
            Uint32(launch_args.table_capacity),
            Uint32(launch_args.capacity),
        )
        follows = dependent_launch.use_pdl(selection.follows)
        if const_expr(self.method in ("split", "deep")):
            blocks_per_row = ptx.smaller(
                Uint32(launch_args.max_blocks_per_row),
                (Uint32(launch_args.max_blocks) + selection.rows - 1) // selection.rows,
            )
            ptx.name_kernel(self.write_maxima, "top_k_maxima")
            self.write_maxima(selection, params, blocks_per_row).launch(
                grid=(selection.rows * blocks_per_row, 1, 1),
                block=(shared_memory.SCAN_THREADS, 1, 1),
                use_pdl=follows,
                stream=stream,
            )
            follows = dependent_launch.use_pdl()
        ptx.name_kernel(self.select, f"top_k_{self.method}")
        self.select(selection, params).launch(
            grid=(selection.rows * self.cluster, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(self.cluster, 1, 1) if const_expr(self.cluster > 1) else None,
            smem=Int32(launch_args.shared_bytes),
            min_blocks_per_mp=min(1024 // self.threads, 16),
            preferred_smem_carveout=-1,  # The driver chooses. If this is unset, the compiler queries the host's GPU.
            use_pdl=follows,
            stream=stream,
        )
