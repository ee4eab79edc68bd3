"""The last step of a filtered search: scores exactly every row that the first pass cannot rule out (exact.py).

A block serves one query. It starts with the seeds, which are the best row of each of the query's best chunks. The k-th
best of their exact scores is a threshold that is seldom far from the final one. It then scans the summaries of all
chunks. It lists each chunk's best row if its bound reaches the threshold, and the whole chunk if the runner-up's bound
does.

rank_lists.py has those lists. If they would take more rows than one block should score, the block gives its query up to
the exhaustive search (exhaustive.py), whose kernels follow this one.
"""

import functools
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64, const_expr, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.search import exact, exhaustive, query_list, rank_lists
from jax_kernels.kernels.search.exact import QuerySummaries, Scorer, rank_of
from jax_kernels.kernels.search.planning import verify_memory
from jax_kernels.kernels.search.planning.arguments import MAX_CHUNK, VerifyArguments
from jax_kernels.kernels.search.rank_lists import BlockState


def _list_seeds(
    block: BlockState, tables: QuerySummaries, seed_chunks: Int64, first: Uint32, seeds: Uint32, threads: int
) -> Boolean:
    """Lists this thread's seeds among those from `first` on. Says whether that took the list over its limit.

    A seed's bound is the highest key, so it is always scored.
    """
    slots = [first + ptx.thread() + i * threads for i in range(verify_memory.CHUNKS_PER_THREAD)]
    is_over_limit = Boolean(False)
    numbers = [ptx.load("global.nc", seed_chunks + Int64(slot) * 4, when=slot < seeds) for slot in slots]
    words = [ptx.load("global.nc", tables.runners_up + Int64(number) * 4) for number in numbers]
    for slot, number, word in zip(slots, numbers, words, strict=True):
        is_over_limit |= rank_lists.append(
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
    scorer: Scorer, block: BlockState, tables: QuerySummaries, first: Uint32, threshold: Uint64, last_seed: Uint64
) -> list[_ChunkBound]:
    """Bounds the four chunks from `first` on. `last_seed` is the rank of the lowest maximum that gave a seed."""
    exists, offset, chunks = first < block.chunks, Int64(first) * 4, []
    maxima = ptx.load_vector("global.nc", tables.maxima + offset, Float32, when=exists)
    max_squares = ptx.load_vector("global.nc", tables.max_squares + offset, Float32, when=exists)
    for i, (maximum, max_square) in enumerate(zip(maxima, max_squares, strict=True)):
        start, bound = (first + i) * block.chunk, scorer.bound(block.query, maximum, max_square, threshold)
        is_seed = rank_of(ptx.key_of(maximum), first + i) >= last_seed
        chunks.append(_ChunkBound(start, max_square, bound, exists & (rank_of(bound, start) >= threshold), is_seed))
    return chunks


def _list_survivors(
    scorer: Scorer,
    block: BlockState,
    tables: QuerySummaries,
    first: Uint32,
    threshold: Uint64,
    chunks: list[_ChunkBound],
) -> Boolean:
    """Lists the rows and the whole chunks that may reach the threshold. Says whether a list passed its limit."""
    is_over_limit = Boolean(False)
    for chunk, word in zip(chunks, ptx.load_vector("global.nc", tables.runners_up + Int64(first) * 4), strict=True):
        best_row = chunk.start + word % MAX_CHUNK
        runner_up_bound = ptx.smaller(
            chunk.bound, scorer.bound(block.query, exact.runner_up_at_most(word), chunk.max_square, threshold)
        )
        is_over_limit |= rank_lists.append(
            block.row_list, rank_of(chunk.bound, best_row), chunk.may_win & ~chunk.is_seed
        )
        is_over_limit |= rank_lists.append(
            block.chunk_list,
            rank_of(runner_up_bound, best_row),
            chunk.may_win & (rank_of(runner_up_bound, chunk.start) >= threshold),
        )
    return is_over_limit


def _may_any_win(chunks: list[_ChunkBound]) -> Boolean:
    return functools.reduce(Boolean.__or__, [chunk.may_win for chunk in chunks])


@cute.jit
def _scan_chunks(
    scorer: Scorer, block: BlockState, tables: QuerySummaries, first: Uint32, threshold: Uint64, last_seed: Uint64
) -> Boolean:
    """One step of the scan, in which each thread takes four chunks. Says whether a list passed its limit."""
    first += ptx.thread() * verify_memory.CHUNKS_PER_THREAD
    chunks, is_over_limit = _bound_chunks(scorer, block, tables, first, threshold, last_seed), Boolean(False)
    if _may_any_win(chunks):
        is_over_limit = _list_survivors(scorer, block, tables, first, threshold, chunks)
    return is_over_limit


class Verify(exhaustive.AfterFilter):
    """The entry point that ends a filtered search, with a block for each query."""

    @cute.kernel
    def verify(self, scorer: Scorer, arguments: VerifyArguments) -> None:
        dependent_launch.wait_for_previous(leads=self.may_give_up)
        threads, seeds, summaries = self.threads, Uint32(arguments.seeds), arguments.summaries
        offset, step = Int64(ptx.block()) * arguments.seeds * 4, verify_memory.CHUNKS_PER_THREAD * threads
        last_offset = offset + arguments.seeds * 4 - 4
        last_maximum = ptx.load("global.nc", arguments.seed_maxima + last_offset, Float32)
        last_chunk = ptx.load("global.nc", arguments.seed_chunks + last_offset)
        query, tables = scorer.query(ptx.block()), exact.summaries_of_query(summaries, ptx.block())
        block = rank_lists.initialize(query, arguments.winners, summaries.chunk, summaries.maxima.columns, threads)
        last_seed = rank_of(ptx.key_of(last_maximum), last_chunk)
        ptx.sync_block()
        # The seeds and then the chunks are numbered in one sequence, so that one copy of the scoring serves both.
        threshold, first, seeds_end = Uint64(exact.LOWEST_RANK), Uint32(0), (seeds + (step - 1)) // step * step
        gives_up = Boolean(False)
        while (first < seeds_end + block.chunks) & ~gives_up:
            is_over_limit = Boolean(False)
            if first < seeds_end:
                is_over_limit = _list_seeds(block, tables, arguments.seed_chunks + offset, first, seeds, threads)
            else:
                is_over_limit = _scan_chunks(scorer, block, tables, first - seeds_end, threshold, last_seed)
            first += step
            if ptx.sync_block_any(is_over_limit) | (first == seeds_end) | (first >= seeds_end + block.chunks):
                if const_expr(self.may_give_up):
                    gives_up = rank_lists.scored_and_listed(block) > Uint32(arguments.max_scored)
                if ~gives_up:
                    threshold = rank_lists.score_listed(scorer, block, threshold, threads)
        if const_expr(self.may_give_up):
            query_list.append(scorer, arguments.exhaustive, query, gives_up & (ptx.thread() == 0))
        rank_lists.write_winners(block, arguments.winners, self.metric, ptx.load("shared", block.scored), threads)

    def launch(self, stream: Any, scorer: Scorer, arguments: VerifyArguments) -> None:
        ptx.name_kernel(self.verify, f"search_verify_{self.metric}")
        self.verify(scorer, arguments).launch(
            grid=(Uint32(arguments.summaries.maxima.batch * arguments.summaries.maxima.rows), 1, 1),
            block=(self.threads, 1, 1),
            smem=Int32(arguments.shared_bytes),
            min_blocks_per_mp=min(verify_memory.RESIDENT_THREADS // self.threads, 16),
            preferred_smem_carveout=-1,  # The driver chooses. If this is unset, the compiler asks this host's GPU.
            use_pdl=dependent_launch.use_pdl(),
            stream=stream,
        )
