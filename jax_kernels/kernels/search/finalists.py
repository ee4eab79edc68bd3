"""The last step of a search: the best k scores of a query's k best chunks, with their rows in the database.

A block serves one query. The chunks come best first, with their maxima, so the last maximum is a threshold that at
least k scores reach. A chunk gives either all its scores, or its maximum alone and the column of that. From
there it goes as in top_k/chunks.py: list what reaches the threshold, raise it if the list overflows, and sort.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint32, cute

from jax_kernels.kernels import overlap, ptx
from jax_kernels.kernels.search.planning.arguments import FinalistsArguments
from jax_kernels.kernels.top_k import ranks, rows, sources, threshold
from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.kernels.top_k.planning.arguments import Selection


class Tables(NamedTuple):
    """Each has k entries for a query."""

    maxima: Int64
    chunks: Int64
    columns: Int64  # -1 for a chunk that gives all its scores; the address is zero if all do


class Scores(NamedTuple):
    """A source for `sources.walk`. `job.x` has 2**shift vectors for each entry of the tables."""

    job: Selection
    tables: Tables
    shift: Uint32

    @property
    def items(self) -> Uint32:
        return self.job.k << self.shift

    @property
    def length(self) -> Uint32:
        return self.job.n

    def entry(self, table: Int64, slot: Uint32, when: Any = None) -> Uint32:
        return ptx.load("global.nc", table + (Int64(ptx.block()) * Int64(self.job.k) + Int64(slot)) * 4, when=when)

    def fetch(self, items: list[Uint32], bits: int) -> list[tuple[list[Uint32], Uint32]]:
        has_columns, found = self.tables.columns != 0, []
        for item in items:
            slot, exists = item >> self.shift, item < self.items
            offset = (item - (slot << self.shift)) * 4
            column = self.entry(self.tables.columns, slot, exists & has_columns)
            is_whole = ~has_columns | (Int32(column) < 0)
            address = self.job.x + (Int64(ptx.block()) * Int64(self.items) + Int64(item)) * 16
            words = ptx.load_vector("global.nc", address, when=exists & is_whole)
            best = self.entry(self.tables.maxima, slot, exists & has_columns)
            # All ones is the NaN that ranks last, below any threshold.
            lone = [ptx.select(offset + i == column, best, ~Uint32(0)) for i in range(4)]
            words = [ptx.select(is_whole, *pair) for pair in zip(words, lone, strict=True)]
            first = (self.entry(self.tables.chunks, slot, exists) << (self.shift + 2)) + offset
            found.append((words, ptx.select(exists, first, self.length)))
        return found

    def keys(self, words: list[Uint32], bits: int) -> list[Uint32]:
        return rows.keys_of(words, self.job.order, bits)


@dataclasses.dataclass(frozen=True)
class Finalists:
    threads: int

    @cute.kernel
    def select(self, job: Selection, tables: Tables, shift: Uint32, capacity: Uint32) -> None:
        overlap.follow(leads=False)
        source = Scores(job, tables, shift)
        high_key, low_key = source.keys([source.entry(tables.maxima, slot) for slot in (Uint32(0), job.k - 1)], 32)
        space, base, ranking = threshold.cleared_workspace(), ptx.shared_base(), sources.ranking_for(job.n)
        ptx.sync_block()
        address, high = base + shared_memory.lists_offset(self.threads), ranking.highest(high_key)
        keep = sources.Keep(ranking, ranking.lowest(low_key), base + shared_memory.COUNTERS, address, capacity)
        listed = threshold.list_best(source, keep, high, job.k, space, self.threads, 32)
        found = ranks.Candidates(address, address + capacity * 8, listed.count, ranking, listed.low, high)
        ranks.write_best(job, ptx.block(), found, space, self.threads, 32)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given = ptx.named(FinalistsArguments, arguments)
        job, tables = rows.make_job(given.selection), Tables(given.maxima, given.chosen, given.columns)
        ptx.name_kernel(self.select, "top_k_finalists")
        self.select(job, tables, Uint32(given.shift), Uint32(given.capacity)).launch(
            grid=(job.rows, 1, 1),
            block=(self.threads, 1, 1),
            smem=Int32(given.shared_bytes),
            use_pdl=overlap.allowed(job.follows),
            stream=stream,
        )
