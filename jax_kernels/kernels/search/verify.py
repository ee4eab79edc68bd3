"""The last step of a filtered search: scores exactly every row that the first pass cannot rule out (exact.py).

A block serves one query. It starts with the best row of each of the query's best chunks, the seeds. The k-th best of
their exact scores is a threshold that is seldom far from the final one. It then walks through the summaries of all
chunks, and lists each best row whose bound reaches the threshold, and each chunk whose runner-up's bound does.

Shared memory holds those two lists, and a third of the exact ranks that reach the threshold. None can overflow: when
one of the first two grows long the walk pauses, and their rows are scored; when the third does, it is sorted and cut
back to k, which raises the threshold. So data that defeats the filter costs only time, at worst that of scoring every
row.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import overlap, ptx
from jax_kernels.kernels.search import exact
from jax_kernels.kernels.search.exact import Query, Scorer, Tables, index_in, key_in, rank_of
from jax_kernels.kernels.search.planning import verify_memory
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, MAX_CHUNK, VerifyArguments
from jax_kernels.kernels.top_k import ranks

# Up to here, comparing every pair takes less time than a bitonic sort.
_FEW = 256


class _List(NamedTuple):
    counter: Uint32
    address: Uint32
    limit: Uint32  # It has room beyond this for one more step.


class _Block(NamedTuple):
    query: Query
    tables: Tables
    chunk: Uint32
    chunks: Uint32
    k: Uint32
    rows: _List  # Each entry is the rank of a row's bound.
    wholes: _List  # Each entry has the key of a runner-up's bound, and the index of its chunk's best row.
    found: _List
    scored: Uint32  # the address of a counter


def _append(to: _List, rank: Uint64, when: Boolean) -> Boolean:
    """Says whether the list is now long."""
    place = ptx.fetch_add(to.counter, 1, when)
    ptx.store("shared", to.address + place * 8, rank, when=when)
    return place >= to.limit


def _list_seeds(block: _Block, chosen: Int64, first: Uint32, count: Uint32, threads: int) -> Boolean:
    slots, is_long = [first + ptx.thread() + i * threads for i in range(verify_memory.PER_THREAD)], Boolean(False)
    numbers = [ptx.load("global.nc", chosen + Int64(slot) * 4, when=slot < count) for slot in slots]
    words = [ptx.load("global.nc", block.tables.runners_up + Int64(number) * 4) for number in numbers]
    for slot, number, word in zip(slots, numbers, words, strict=True):
        is_long |= _append(block.rows, rank_of(~Uint32(0), number * block.chunk + word % MAX_CHUNK), slot < count)
    return is_long


class _Chunk(NamedTuple):
    start: Uint32  # its first row
    longest: Float32
    bound: Uint32
    is_wanted: Boolean
    is_seed: Boolean


def _examine(scorer: Scorer, block: _Block, first: Uint32, low: Uint64, last_seed: Uint64) -> list[_Chunk]:
    exists, offset, found = first < block.chunks, Int64(first) * 4, []
    maxima, longest = (ptx.load_vector("global.nc", x + offset, Float32, when=exists) for x in block.tables[::2])
    for i, (maximum, square) in enumerate(zip(maxima, longest, strict=True)):
        start, bound = (first + i) * block.chunk, scorer.bound(block.query, maximum, square, low)
        is_seed = rank_of(ptx.key_of(maximum), first + i) >= last_seed
        found.append(_Chunk(start, square, bound, exists & (rank_of(bound, start) >= low), is_seed))
    return found


def _list_wanted(scorer: Scorer, block: _Block, first: Uint32, low: Uint64, chunks: list[_Chunk]) -> Boolean:
    is_long = Boolean(False)
    for each, word in zip(
        chunks, ptx.load_vector("global.nc", block.tables.runners_up + Int64(first) * 4), strict=True
    ):
        best = each.start + word % MAX_CHUNK
        second = ptx.smaller(each.bound, scorer.bound(block.query, exact.runner_up_in(word), each.longest, low))
        is_long |= _append(block.rows, rank_of(each.bound, best), each.is_wanted & ~each.is_seed)
        is_long |= _append(block.wholes, rank_of(second, best), each.is_wanted & (rank_of(second, each.start) >= low))
    return is_long


def _is_any_wanted(chunks: list[_Chunk]) -> Boolean:
    return functools.reduce(Boolean.__or__, [each.is_wanted for each in chunks])


@cute.jit
def _list_chunks(scorer: Scorer, block: _Block, first: Uint32, low: Uint64, last_seed: Uint64) -> Boolean:
    first += ptx.thread() * verify_memory.PER_THREAD
    chunks, is_long = _examine(scorer, block, first, low, last_seed), Boolean(False)
    if _is_any_wanted(chunks):
        is_long = _list_wanted(scorer, block, first, low, chunks)
    return is_long


@cute.jit
def _keep_best(block: _Block, low: Uint64, threads: int) -> Uint64:
    """Sorts the exact ranks, keeps the best k, and gives the new threshold."""
    address, count = block.found.address, ptx.load("shared", block.found.counter)
    if count <= min(threads, _FEW):
        is_held = ptx.thread() < count
        own = ptx.load("shared", address + ptx.thread() * 8, Uint64, when=is_held)
        place = ranks.place_among(own, address, Uint32(0), ptx.select(is_held, count, 0))
        ptx.sync_block()
        ptx.store("shared", address + place * 8, own, when=is_held)
    else:
        ranks.bitonic_sort(address, count, threads)
    ptx.store("shared", block.found.counter, ptx.smaller(count, block.k), when=ptx.thread() == 0)
    ptx.sync_block()
    return ptx.load("shared", address + (block.k - 1) * 8, Uint64, when=count >= block.k, otherwise=low)


def _score_item(scorer: Scorer, block: _Block, item: Uint32, rows: Uint32, total: Uint32, low: Uint64) -> Boolean:
    """The items are the listed rows, and then each row of the listed chunks."""
    is_lone, is_leader = item < rows, ptx.lane() % LANES_PER_ROW == 0
    address = ptx.select(
        is_lone, block.rows.address + item * 8, block.wholes.address + (item - rows) // block.chunk * 8
    )
    entry = ptx.load("shared", address, Uint64, when=item < total)
    best = index_in(entry)
    row = ptx.select(is_lone, best, (best & (0 - block.chunk)) + (item - rows & block.chunk - 1))
    is_wanted = (is_lone | (row != best)) & (rank_of(key_in(entry), row) >= low) & (row < scorer.n)
    ptx.increment(block.scored, is_wanted & is_leader)
    rank = scorer.rank(block.query, row, is_wanted, low)
    return _append(block.found, rank, (rank != 0) & is_leader)


@cute.jit
def _score_listed(scorer: Scorer, block: _Block, low: Uint64, threads: int) -> Uint64:
    rows = ptx.load("shared", block.rows.counter)
    total = rows + ptx.load("shared", block.wholes.counter) * block.chunk
    ptx.sync_block()
    ptx.store("shared", block.rows.counter, Uint32(0), when=ptx.thread() == 0)
    ptx.store("shared", block.wholes.counter, Uint32(0), when=ptx.thread() == 0)
    first = Uint32(0)
    while first < total:
        is_long = _score_item(scorer, block, first + ptx.thread() // LANES_PER_ROW, rows, total, low)
        first += threads // LANES_PER_ROW
        if ptx.sync_block_any(is_long) | (first >= total):
            low = _keep_best(block, low, threads)
    ptx.sync_block()
    return low


def _start(scorer: Scorer, given: VerifyArguments, threads: int) -> _Block:
    base, slack = ptx.shared_base(), Uint32(verify_memory.slack(threads))
    ptx.store_vector("shared", base, [Uint32(0)] * 4, when=ptx.thread() == 0)
    rows, wholes, found = (base + verify_memory.list_offset(i, threads) for i in range(3))
    return _Block(
        query=scorer.query(ptx.block()),
        tables=exact.tables_of(given.summaries, ptx.block()),
        chunk=Uint32(given.summaries.chunk),
        chunks=Uint32(given.summaries.maxima.columns),
        k=Uint32(given.winners.k),
        rows=_List(base, rows, slack),
        wholes=_List(base + 4, wholes, slack),
        found=_List(base + 8, found, Uint32(given.limit)),
        scored=base + 12,
    )


@dataclasses.dataclass(frozen=True)
class Verify:
    metric: str
    query_dtype: str
    database_dtype: str
    bias_dtype: str | None
    threads: int

    @cute.kernel
    def verify(self, scorer: Scorer, given: VerifyArguments) -> None:
        overlap.follow(leads=False)
        threads, seeds, metric = self.threads, Uint32(given.seeds), self.metric
        offset, step = Int64(ptx.block()) * given.seeds * 4, verify_memory.PER_THREAD * threads
        last = offset + given.seeds * 4 - 4
        best, number = ptx.load("global.nc", given.best + last, Float32), ptx.load("global.nc", given.chosen + last)
        block = _start(scorer, given, threads)
        last_seed = rank_of(ptx.key_of(best), number)
        ptx.sync_block()
        # The seeds and then the chunks are numbered in one sequence, so that one copy of the scoring serves both.
        low, first, walk = Uint64(exact.LOWEST_RANK), Uint32(0), (seeds + (step - 1)) // step * step
        while first < walk + block.chunks:
            is_long = Boolean(False)
            if first < walk:
                is_long = _list_seeds(block, given.chosen + offset, first, seeds, threads)
            else:
                is_long = _list_chunks(scorer, block, first - walk, low, last_seed)
            first += step
            if ptx.sync_block_any(is_long) | (first == walk) | (first >= walk + block.chunks):
                low = _score_listed(scorer, block, low, threads)
        slot, count = ptx.thread(), ptx.load("shared", block.found.counter)
        while slot < block.k:
            rank = ptx.load("shared", block.found.address + slot * 8, Uint64, when=slot < count)
            exact.write_winner(
                given.winners, metric, Int64(ptx.block()) * Int64(block.k) + Int64(slot), rank, Boolean(True)
            )
            slot += threads
        scored = ptx.load("shared", block.scored)
        ptx.store("global", given.winners.scored + Int64(ptx.block()) * 4, scored, when=ptx.thread() == 0)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given = ptx.named(VerifyArguments, arguments)
        scorer = Scorer.of(given.scoring, self.metric, (self.query_dtype, self.database_dtype), self.bias_dtype)
        ptx.name_kernel(self.verify, f"search_verify_{self.metric}")
        self.verify(scorer, given).launch(
            grid=(Uint32(given.summaries.maxima.batch * given.summaries.maxima.rows), 1, 1),
            block=(self.threads, 1, 1),
            smem=Int32(given.shared_bytes),
            min_blocks_per_mp=min(verify_memory.RESIDENT_THREADS // self.threads, 16),
            preferred_smem_carveout=-1,  # the driver's choice; unset, the compiler consults this host's GPU
            use_pdl=overlap.allowed(),
            stream=stream,
        )
