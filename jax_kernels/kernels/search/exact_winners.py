"""The exhaustive search's last kernel, which finds each listed query's winners from its exact summaries.

A block serves one query at a time, with the lists of rank_lists.py, and scans its summaries three times. First each
thread offers the best row that it saw, which gives a threshold. Then the chunks' best rows that reach the threshold are
listed, and the best k of them kept. Only a chunk whose best row is among those, or is excluded, can hold another
winner. It is scored whole if its runner-up may reach the threshold.
"""

import dataclasses
import functools
from collections.abc import Callable

from cutlass import Boolean, Uint32, Uint64, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.search import exact, exact_summaries, query_list, rank_lists
from jax_kernels.kernels.search.exact import Scorer, index_of_rank, rank_of
from jax_kernels.kernels.search.planning.arguments import ExhaustiveArguments, Winners
from jax_kernels.kernels.search.planning.verify_memory import CHUNKS_PER_THREAD
from jax_kernels.kernels.search.query_list import QueryList
from jax_kernels.kernels.search.rank_lists import BlockState


def _read_step(arguments: ExhaustiveArguments, block: BlockState, first: Uint32) -> list[tuple[Uint64, Uint32]]:
    """Reads the summaries of this thread's chunks, in the step of a scan that begins at chunk `first`."""
    return exact_summaries.read_four(arguments, block.query.number, first + ptx.thread() * CHUNKS_PER_THREAD)


def _offer(scorer: Scorer, block: BlockState, ranks: list[Uint64], threshold: Uint64) -> Boolean:
    """Lists the exact ranks that reach the threshold and are not excluded. Says whether the list passed its limit."""
    is_over_limit = Boolean(False)
    for rank in ranks:
        is_excluded = exact.is_excluded(scorer, block.query.number, index_of_rank(rank), rank >= threshold, 1)
        is_over_limit |= rank_lists.append(block.exact_list, rank, (rank >= threshold) & ~is_excluded)
    return is_over_limit


def _best_ranks(arguments: ExhaustiveArguments, block: BlockState, first: Uint32) -> list[Uint64]:
    return [rank for rank, _ in _read_step(arguments, block, first)]


@cute.jit
def _first_threshold(scorer: Scorer, arguments: ExhaustiveArguments, block: BlockState, threads: int) -> Uint64:
    """Gives the k-th best rank among the threads' best rows, and leaves the list of exact ranks empty."""
    best, first = Uint64(0), Uint32(0)
    while first < block.chunks:
        best = functools.reduce(ptx.larger, _best_ranks(arguments, block, first), best)
        first += CHUNKS_PER_THREAD * threads
    _offer(scorer, block, [best], Uint64(exact.LOWEST_RANK))
    ptx.sync_block()
    threshold = rank_lists.keep_best(block, Uint64(exact.LOWEST_RANK), threads)
    ptx.store("shared", block.exact_list.counter, Uint32(0), when=ptx.thread() == 0)
    ptx.sync_block()
    return threshold


@cute.jit
def _scan(
    chunks: Uint32,
    list_step: Callable[[Uint32, Uint64], Boolean],
    flush: Callable[[Uint64], Uint64],
    threshold: Uint64,
    threads: int,
) -> Uint64:
    """Scans all summaries with the whole block, and gives the last threshold.

    `list_step(first, threshold)` lists what it finds in one step, and says whether a list passed its limit. If one did,
    and at the end, `flush(threshold)` makes room in the lists and gives a new threshold.
    """
    first = Uint32(0)
    while first < chunks:
        is_over_limit = list_step(first, threshold)
        first += CHUNKS_PER_THREAD * threads
        if ptx.sync_block_any(is_over_limit) | (first >= chunks):
            threshold = flush(threshold)
    return threshold


def _keep_best_rows(
    scorer: Scorer, arguments: ExhaustiveArguments, block: BlockState, threshold: Uint64, threads: int
) -> Uint64:
    """Keeps the best k of the chunks' best rows in the list of exact ranks, and gives the new threshold."""

    def list_rows(first: Uint32, threshold: Uint64) -> Boolean:
        return _offer(scorer, block, _best_ranks(arguments, block, first), threshold)

    def keep_best(threshold: Uint64) -> Uint64:
        threshold = rank_lists.keep_best(block, threshold, threads)
        ptx.sync_block()
        return threshold

    return _scan(block.chunks, list_rows, keep_best, threshold, threads)


def _score_contested_chunks(
    scorer: Scorer, arguments: ExhaustiveArguments, block: BlockState, threshold: Uint64, threads: int
) -> None:
    """Scores all rows of each chunk whose best row reaches the threshold, and whose runner-up may."""

    def list_chunks(first: Uint32, threshold: Uint64) -> Boolean:
        is_over_limit = Boolean(False)
        for best, bound in _read_step(arguments, block, first):
            row = index_of_rank(best)
            may_win = (best >= threshold) & (rank_of(bound, row & (0 - block.chunk)) >= threshold)
            is_over_limit |= rank_lists.append(block.chunk_list, rank_of(bound, row), may_win)
        return is_over_limit

    score_listed = functools.partial(rank_lists.score_listed, scorer, block, threads=threads)
    _scan(block.chunks, list_chunks, score_listed, threshold, threads)


def _serve(
    scorer: Scorer, arguments: ExhaustiveArguments, winners: Winners, listed: QueryList, place: Uint32, threads: int
) -> None:
    """Finds and writes the winners of the query at a place in the list."""
    query = scorer.query(query_list.entry(listed, place).number)
    block = rank_lists.initialize(query, winners, arguments.chunk, arguments.chunks, threads)
    ptx.sync_block()
    threshold = _first_threshold(scorer, arguments, block, threads)
    threshold = _keep_best_rows(scorer, arguments, block, threshold, threads)
    _score_contested_chunks(scorer, arguments, block, threshold, threads)
    rank_lists.write_winners(block, winners, scorer.metric, scorer.n, threads)
    ptx.sync_block()


@dataclasses.dataclass(frozen=True)
class ExactWinners:
    """The kernel, of which each database has `blocks` blocks that take its listed queries in turn."""

    threads: int

    @cute.kernel
    def kernel(self, scorer: Scorer, arguments: ExhaustiveArguments, winners: Winners, blocks: Uint32) -> None:
        dependent_launch.wait_for_previous(leads=False)
        listed, threads = query_list.of_block(scorer, arguments, blocks), self.threads
        place = listed.block
        while place < listed.count:
            _serve(scorer, arguments, winners, listed, place, threads)
            place += blocks
