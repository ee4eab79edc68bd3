"""The last step after rescoring: selects the best k scores in a query's k best chunks, and finds their database rows.

A block serves one query. The chunks come best first, with their maxima, so the last maximum is a threshold that at
least k scores reach. A chunk that was rescored gives all its scores. Any other gives only its maximum, and the column
of that. The rest is as in top_k/chunks.py: the block lists the scores that reach the threshold, raises the threshold if
that list overflows, and sorts the list.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.search.planning.arguments import FinalistsArguments
from jax_kernels.kernels.top_k import ranks, rows, sources, threshold
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.arguments import TopKArguments


class ChunkTables(NamedTuple):
    """The addresses of three [queries, k] arrays, which describe each query's best chunks."""

    maxima: Int64
    chunks: Int64  # the chunks' numbers
    columns: Int64  # each maximum's column in its chunk, or -1 if the chunk was rescored; null if all chunks were


class ChunkScores(NamedTuple):
    """The scores in a query's best chunks, as a `sources.VectorSource`. An item is a vector of four scores."""

    selection: TopKArguments  # Its `x` has room for all scores of each of these chunks.
    tables: ChunkTables
    shift: Uint32  # A chunk has 2**shift vectors.

    @property
    def items(self) -> Uint32:
        return self.selection.k << self.shift

    @property
    def length(self) -> Uint32:
        return self.selection.n

    def entry(self, table: Int64, slot: Uint32, when: Boolean | None = None) -> Uint32:
        """Loads one of the tables' entries for this block's query."""
        return ptx.load(
            "global.nc", table + (Int64(ptx.block()) * Int64(self.selection.k) + Int64(slot)) * 4, when=when
        )

    def fetch(self, items: list[Uint32], bits: int) -> list[tuple[list[Uint32], Uint32]]:
        """For each item, gives the bits of its four scores and the database row of the first."""
        has_columns, vectors = self.tables.columns != 0, []
        for item in items:
            slot, exists = item >> self.shift, item < self.items
            offset = (item - (slot << self.shift)) * 4
            column = self.entry(self.tables.columns, slot, exists & has_columns)
            is_rescored = ~has_columns | (Int32(column) < 0)
            address = self.selection.x + (Int64(ptx.block()) * Int64(self.items) + Int64(item)) * 16
            words = ptx.load_vector("global.nc", address, when=exists & is_rescored)
            maximum = self.entry(self.tables.maxima, slot, exists & has_columns)
            # All ones is the NaN that ranks last, below any threshold.
            maximum_only = [ptx.select(offset + i == column, maximum, ~Uint32(0)) for i in range(4)]
            words = [ptx.select(is_rescored, *pair) for pair in zip(words, maximum_only, strict=True)]
            first_row = (self.entry(self.tables.chunks, slot, exists) << (self.shift + 2)) + offset
            vectors.append((words, ptx.select(exists, first_row, self.length)))
        return vectors

    def keys(self, words: list[Uint32], bits: int) -> list[Uint32]:
        return rows.keys_of(words, self.selection.order, bits)


@dataclasses.dataclass(frozen=True)
class Finalists:
    threads: int

    @cute.kernel
    def select(self, selection: TopKArguments, tables: ChunkTables, shift: Uint32, capacity: Uint32) -> None:
        dependent_launch.wait_for_previous(leads=False)
        source = ChunkScores(selection, tables, shift)
        high_key, low_key = source.keys(
            [source.entry(tables.maxima, slot) for slot in (Uint32(0), selection.k - 1)], 32
        )
        workspace, base, ranking = threshold.cleared_workspace(), ptx.shared_base(), sources.ranking_for(selection.n)
        ptx.sync_block()
        address, high = base + shared_memory.lists_offset(self.threads), ranking.highest(high_key)
        keep = sources.ListAppender(ranking, ranking.lowest(low_key), base + shared_memory.COUNTERS, address, capacity)
        listed = threshold.list_best(source, keep, high, selection.k, workspace, self.threads, 32)
        candidates = ranks.Candidates(address, address + capacity * 8, listed.count, ranking, listed.low, high)
        ranks.write_best(selection, ptx.block(), candidates, workspace, self.threads, 32)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        named = ptx.named_arguments(FinalistsArguments, arguments)
        selection = rows.narrow_arguments(named.selection)
        tables = ChunkTables(named.maxima, named.chosen, named.columns)
        ptx.name_kernel(self.select, "top_k_finalists")
        self.select(selection, tables, Uint32(named.shift), Uint32(named.capacity)).launch(
            grid=(selection.rows, 1, 1),
            block=(self.threads, 1, 1),
            smem=Int32(named.shared_bytes),
            use_pdl=dependent_launch.use_pdl(selection.follows),
            stream=stream,
        )
