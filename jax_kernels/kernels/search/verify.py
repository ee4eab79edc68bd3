"""The last step of a filtered search: scores exactly every row that the first pass cannot rule out (exact.py).

A block serves one query. It starts with the seeds, which are the best row of each of the query's best chunks. The k-th
best of their exact scores is a threshold that is seldom far from the final one. It then scans the summaries of all
chunks. It lists each chunk's best row if its bound reaches the threshold, and the whole chunk if the runner-up's bound
does.

Shared memory holds those two lists, and a third of the exact ranks that reach the threshold. None can overflow. When
one of the first two passes its limit, the scan pauses and their rows are scored. When the third does, it is sorted and
cut back to k, which raises the threshold. So data that defeats the filter costs only time, at worst that of scoring
every row.
"""

import functools
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.search import exact
from jax_kernels.kernels.search.exact import (
    Query,
    QuerySummaries,
    Scorer,
    ScorerTraits,
    index_of_rank,
    key_of_rank,
    rank_of,
)
from jax_kernels.kernels.search.planning import verify_memory
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, MAX_CHUNK, VerifyArguments
from jax_kernels.kernels.top_k import ranks

# Up to this many ranks, comparing every pair takes less time than a bitonic sort.
_MAX_PAIRWISE_SORT = 256


class _RankList(NamedTuple):
    """A list of 64-bit ranks in shared memory."""

    counter: Uint32  # the address of its length
    address: Uint32
    limit: Uint32  # The list has room for this many entries, and for all that the block can append in one more step.


class _BlockState(NamedTuple):
    """What a block works with: its query, that query's summaries, and the three lists."""

    query: Query
    tables: QuerySummaries
    chunk: Uint32  # the number of database rows in a chunk
    chunks: Uint32
    k: Uint32
    row_list: _RankList  # Single rows to score. An entry has the key of a row's bound, and the row's index.
    chunk_list: _RankList  # Chunks to score. An entry has the key of the runner-up's bound, and the best row's index.
    exact_list: _RankList  # The exact ranks that reached the threshold.
    scored: Uint32  # the address of the count of the rows that have been scored


def _append(target: _RankList, rank: Uint64, when: Boolean) -> Boolean:
    """Appends a rank to a list, and says whether that took the list over its limit."""
    place = ptx.fetch_add(target.counter, 1, when)
    ptx.store("shared", target.address + place * 8, rank, when=when)
    return place >= target.limit


def _list_seeds(block: _BlockState, seed_chunks: Int64, first: Uint32, seeds: Uint32, threads: int) -> Boolean:
    """Lists this thread's seeds among those from `first` on. Says whether that took the list over its limit.

    A seed's bound is the highest key, so it is always scored.
    """
    slots, is_over_limit = (
        [first + ptx.thread() + i * threads for i in range(verify_memory.CHUNKS_PER_THREAD)],
        Boolean(False),
    )
    numbers = [ptx.load("global.nc", seed_chunks + Int64(slot) * 4, when=slot < seeds) for slot in slots]
    words = [ptx.load("global.nc", block.tables.runners_up + Int64(number) * 4) for number in numbers]
    for slot, number, word in zip(slots, numbers, words, strict=True):
        is_over_limit |= _append(
            block.row_list, rank_of(~Uint32(0), number * block.chunk + word % MAX_CHUNK), slot < seeds
        )
    return is_over_limit


class _ChunkBound(NamedTuple):
    """What a chunk's maximum says about it."""

    start: Uint32  # the chunk's first row
    max_square: Float32  # the largest squared norm of its rows
    bound: Uint32  # an upper bound on its rows' keys
    may_win: Boolean  # whether that bound reaches the threshold
    is_seed: Boolean  # whether its best row has already been scored as a seed


def _bound_chunks(
    scorer: Scorer, block: _BlockState, first: Uint32, threshold: Uint64, last_seed: Uint64
) -> list[_ChunkBound]:
    """Bounds the four chunks from `first` on. `last_seed` is the rank of the lowest maximum that gave a seed."""
    exists, offset, chunks = first < block.chunks, Int64(first) * 4, []
    maxima, max_squares = (ptx.load_vector("global.nc", x + offset, Float32, when=exists) for x in block.tables[::2])
    for i, (maximum, max_square) in enumerate(zip(maxima, max_squares, strict=True)):
        start, bound = (first + i) * block.chunk, scorer.bound(block.query, maximum, max_square, threshold)
        is_seed = rank_of(ptx.key_of(maximum), first + i) >= last_seed
        chunks.append(_ChunkBound(start, max_square, bound, exists & (rank_of(bound, start) >= threshold), is_seed))
    return chunks


def _list_survivors(
    scorer: Scorer, block: _BlockState, first: Uint32, threshold: Uint64, chunks: list[_ChunkBound]
) -> Boolean:
    """Lists the rows and the whole chunks that may reach the threshold. Says whether a list passed its limit."""
    is_over_limit = Boolean(False)
    for chunk, word in zip(
        chunks, ptx.load_vector("global.nc", block.tables.runners_up + Int64(first) * 4), strict=True
    ):
        best_row = chunk.start + word % MAX_CHUNK
        runner_up_bound = ptx.smaller(
            chunk.bound, scorer.bound(block.query, exact.runner_up_at_most(word), chunk.max_square, threshold)
        )
        is_over_limit |= _append(block.row_list, rank_of(chunk.bound, best_row), chunk.may_win & ~chunk.is_seed)
        is_over_limit |= _append(
            block.chunk_list,
            rank_of(runner_up_bound, best_row),
            chunk.may_win & (rank_of(runner_up_bound, chunk.start) >= threshold),
        )
    return is_over_limit


def _may_any_win(chunks: list[_ChunkBound]) -> Boolean:
    return functools.reduce(Boolean.__or__, [chunk.may_win for chunk in chunks])


@cute.jit
def _scan_chunks(scorer: Scorer, block: _BlockState, first: Uint32, threshold: Uint64, last_seed: Uint64) -> Boolean:
    """One step of the scan, in which each thread takes four chunks. Says whether a list passed its limit."""
    first += ptx.thread() * verify_memory.CHUNKS_PER_THREAD
    chunks, is_over_limit = _bound_chunks(scorer, block, first, threshold, last_seed), Boolean(False)
    if _may_any_win(chunks):
        is_over_limit = _list_survivors(scorer, block, first, threshold, chunks)
    return is_over_limit


@cute.jit
def _keep_best(block: _BlockState, threshold: Uint64, threads: int) -> Uint64:
    """Sorts the exact ranks, keeps the best k, and gives the new threshold."""
    address, count = block.exact_list.address, ptx.load("shared", block.exact_list.counter)
    if count <= min(threads, _MAX_PAIRWISE_SORT):
        has_rank = ptx.thread() < count
        rank = ptx.load("shared", address + ptx.thread() * 8, Uint64, when=has_rank)
        place = ranks.sorted_position(rank, address, Uint32(0), ptx.select(has_rank, count, 0))
        ptx.sync_block()
        ptx.store("shared", address + place * 8, rank, when=has_rank)
    else:
        ranks.bitonic_sort(address, count, threads)
    ptx.store("shared", block.exact_list.counter, ptx.smaller(count, block.k), when=ptx.thread() == 0)
    ptx.sync_block()
    return ptx.load("shared", address + (block.k - 1) * 8, Uint64, when=count >= block.k, otherwise=threshold)


def _score_item(
    scorer: Scorer, block: _BlockState, item: Uint32, listed_rows: Uint32, total: Uint32, threshold: Uint64
) -> Boolean:
    """Scores one item with this lane's group. Says whether the list of exact ranks passed its limit.

    The first `listed_rows` items are the rows in `row_list`. The rest, up to `total`, are all rows of the chunks in
    `chunk_list`. A chunk's best row is skipped there, since it is listed by itself.
    """
    is_single_row, is_first_lane = item < listed_rows, ptx.lane() % LANES_PER_ROW == 0
    address = ptx.select(
        is_single_row,
        block.row_list.address + item * 8,
        block.chunk_list.address + (item - listed_rows) // block.chunk * 8,
    )
    entry = ptx.load("shared", address, Uint64, when=item < total)
    listed_row = index_of_rank(entry)
    row = ptx.select(
        is_single_row, listed_row, (listed_row & (0 - block.chunk)) + (item - listed_rows & block.chunk - 1)
    )
    must_score = (
        (is_single_row | (row != listed_row)) & (rank_of(key_of_rank(entry), row) >= threshold) & (row < scorer.n)
    )
    ptx.increment(block.scored, must_score & is_first_lane)
    rank = scorer.rank(block.query, row, must_score, threshold)
    return _append(block.exact_list, rank, (rank != 0) & is_first_lane)


@cute.jit
def _score_listed(scorer: Scorer, block: _BlockState, threshold: Uint64, threads: int) -> Uint64:
    """Scores all listed rows and chunks, empties those two lists, and gives the new threshold."""
    listed_rows = ptx.load("shared", block.row_list.counter)
    total = listed_rows + ptx.load("shared", block.chunk_list.counter) * block.chunk
    ptx.sync_block()
    ptx.store("shared", block.row_list.counter, Uint32(0), when=ptx.thread() == 0)
    ptx.store("shared", block.chunk_list.counter, Uint32(0), when=ptx.thread() == 0)
    first = Uint32(0)
    while first < total:
        is_over_limit = _score_item(scorer, block, first + ptx.thread() // LANES_PER_ROW, listed_rows, total, threshold)
        first += threads // LANES_PER_ROW
        if ptx.sync_block_any(is_over_limit) | (first >= total):
            threshold = _keep_best(block, threshold, threads)
    ptx.sync_block()
    return threshold


def _initialize(scorer: Scorer, arguments: VerifyArguments, threads: int) -> _BlockState:
    """Clears the counters in shared memory, and gathers what the block needs for its query."""
    base, limit = ptx.shared_base(), Uint32(verify_memory.list_limit(threads))
    ptx.store_vector("shared", base, [Uint32(0)] * 4, when=ptx.thread() == 0)
    row_list, chunk_list, exact_list = (base + verify_memory.list_offset(i, threads) for i in range(3))
    return _BlockState(
        query=scorer.query(ptx.block()),
        tables=exact.summaries_of_query(arguments.summaries, ptx.block()),
        chunk=Uint32(arguments.summaries.chunk),
        chunks=Uint32(arguments.summaries.maxima.columns),
        k=Uint32(arguments.winners.k),
        row_list=_RankList(base, row_list, limit),
        chunk_list=_RankList(base + 4, chunk_list, limit),
        exact_list=_RankList(base + 8, exact_list, Uint32(arguments.exact_list_limit)),
        scored=base + 12,
    )


class Verify(ScorerTraits):
    @cute.kernel
    def verify(self, scorer: Scorer, arguments: VerifyArguments) -> None:
        dependent_launch.wait_for_previous(leads=False)
        threads, seeds, metric = self.threads, Uint32(arguments.seeds), self.metric
        offset, step = Int64(ptx.block()) * arguments.seeds * 4, verify_memory.CHUNKS_PER_THREAD * threads
        last_offset = offset + arguments.seeds * 4 - 4
        last_maximum, last_chunk = (
            ptx.load("global.nc", arguments.seed_maxima + last_offset, Float32),
            ptx.load("global.nc", arguments.seed_chunks + last_offset),
        )
        block = _initialize(scorer, arguments, threads)
        last_seed = rank_of(ptx.key_of(last_maximum), last_chunk)
        ptx.sync_block()
        # The seeds and then the chunks are numbered in one sequence, so that one copy of the scoring serves both.
        threshold, first, seeds_end = Uint64(exact.LOWEST_RANK), Uint32(0), (seeds + (step - 1)) // step * step
        while first < seeds_end + block.chunks:
            is_over_limit = Boolean(False)
            if first < seeds_end:
                is_over_limit = _list_seeds(block, arguments.seed_chunks + offset, first, seeds, threads)
            else:
                is_over_limit = _scan_chunks(scorer, block, first - seeds_end, threshold, last_seed)
            first += step
            if ptx.sync_block_any(is_over_limit) | (first == seeds_end) | (first >= seeds_end + block.chunks):
                threshold = _score_listed(scorer, block, threshold, threads)
        slot, count = ptx.thread(), ptx.load("shared", block.exact_list.counter)
        while slot < block.k:
            rank = ptx.load("shared", block.exact_list.address + slot * 8, Uint64, when=slot < count)
            exact.write_winner(
                arguments.winners, metric, Int64(ptx.block()) * Int64(block.k) + Int64(slot), rank, Boolean(True)
            )
            slot += threads
        scored = ptx.load("shared", block.scored)
        ptx.store("global", arguments.winners.scored + Int64(ptx.block()) * 4, scored, when=ptx.thread() == 0)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        named = ptx.named_arguments(VerifyArguments, arguments)
        scorer = Scorer.of(named.scoring, self)
        ptx.name_kernel(self.verify, f"search_verify_{self.metric}")
        self.verify(scorer, named).launch(
            grid=(Uint32(named.summaries.maxima.batch * named.summaries.maxima.rows), 1, 1),
            block=(self.threads, 1, 1),
            smem=Int32(named.shared_bytes),
            min_blocks_per_mp=min(verify_memory.RESIDENT_THREADS // self.threads, 16),
            preferred_smem_carveout=-1,  # The driver chooses. If this is unset, the compiler asks this host's GPU.
            use_pdl=dependent_launch.use_pdl(),
            stream=stream,
        )
