"""The last step of a search with k = 1 and many queries. Eight lanes serve a query, with no shared memory.

They find the chunk with the largest maximum, whose summary names its best row. For a product of 16-bit operands that is
the result. After a filtering pass they score that row, the seed, exactly. Then they score every row whose bound
(exact.py) beats the best score so far: a chunk's best row, or all its rows if the runner-up's bound does too. If
those are too many, they give the query up to the exhaustive search (exhaustive.py), whose kernels follow this one.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, Uint64, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.search import exact, exhaustive, query_list
from jax_kernels.kernels.search.exact import Query, QuerySummaries, Scorer, rank_of
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, MAX_CHUNK, VerifyArguments
from jax_kernels.kernels.search.planning.verify_memory import RESIDENT_THREADS


class _Chunks(NamedTuple):
    """The chunks of the database, with their summaries for one query."""

    tables: QuerySummaries
    size: Uint32  # the number of database rows in a chunk
    count: Uint32  # the number of chunks


class _BestRow(NamedTuple):
    """The best row so far."""

    rank: Uint64
    scored: Uint32  # how many rows have been scored exactly, or were due to be


@cute.jit
def _best_by_summaries(chunks: _Chunks) -> Uint64:
    """The rank of the row that scored highest in the first pass."""
    best, number = Uint64(0), ptx.lane() % LANES_PER_ROW
    while number < chunks.count:
        maximum = ptx.load("global.nc", chunks.tables.maxima + Int64(number) * 4, Float32)
        column = ptx.load("global.nc", chunks.tables.runners_up + Int64(number) * 4) % MAX_CHUNK
        best = ptx.larger(best, rank_of(ptx.key_of(maximum), number * chunks.size + column))
        number += LANES_PER_ROW
    return exact.reduce_lane_group(ptx.larger, best)


def _rows_to_score(
    scorer: Scorer, query: Query, chunks: _Chunks, number: Uint32, seed: Uint32, threshold: Uint64
) -> list[Uint32]:
    """The start and the end of the range of rows in chunk `number` that must be scored exactly.

    The range is the whole chunk if its runner-up may reach `threshold`. Otherwise it is the chunk's best row, if that
    may reach it and is not the seed, or else it is empty.
    """
    exists, start = number < chunks.count, number * chunks.size
    maximum, word, max_square = (
        ptx.load("global.nc", x + Int64(number) * 4, Float32, when=exists) for x in chunks.tables
    )
    word = ptx.bitcast(word, Uint32)
    bounds = [scorer.bound(query, x, max_square, threshold) for x in (maximum, exact.runner_up_at_most(word))]
    best_row = start + word % MAX_CHUNK
    best_may_win = exists & (rank_of(bounds[0], start) >= threshold)
    runner_up_may_win = best_may_win & (rank_of(bounds[1], start) >= threshold)
    end = ptx.select(
        runner_up_may_win,
        ptx.smaller(start + chunks.size, scorer.n),
        best_row + Uint32(best_may_win & (best_row != seed)),
    )
    return [ptx.select(runner_up_may_win, start, best_row), end]


def _score_row(scorer: Scorer, query: Query, best: Uint64, row: Uint32, when: Boolean) -> Uint64:
    """Scores a row exactly, and keeps it if it beats the best so far."""
    return ptx.larger(best, scorer.rank(query, row, when, best))


@cute.jit
def _best_by_exact_scores(scorer: Scorer, query: Query, chunks: _Chunks, seed: Uint32, max_scored: Uint32) -> _BestRow:
    """Finds the best row by exact scores, starting from the seed. The rank is zero if no row may be returned.

    Each lane of a group examines one chunk. The whole group then scores the rows that its lanes ask for, one by one.
    It scores no more once those pass `max_scored`.
    """
    best, scored = _score_row(scorer, query, Uint64(exact.LOWEST_RANK), seed, Boolean(True)), Uint32(1)
    lane_in_group, first = ptx.lane() % LANES_PER_ROW, Uint32(0)
    while first < chunks.count:
        row, end = _rows_to_score(scorer, query, chunks, first + lane_in_group, seed, best)
        scored += exact.reduce_lane_group(Uint32.__add__, ptx.larger(end, row) - row)
        end = ptx.select(scored > max_scored, 0, end)
        while ptx.warp_any(row < end):
            waiting_lanes = exact.ballot_lane_group(row < end)
            served_lane = ptx.bit_length(waiting_lanes) - 1
            best = _score_row(
                scorer, query, best, ptx.shuffle_from(row, ptx.lane() - lane_in_group + served_lane), waiting_lanes != 0
            )
            row += Uint32(lane_in_group == served_lane)
        first += LANES_PER_ROW
    return _BestRow(ptx.select(best == exact.LOWEST_RANK, 0, best), scored)


class Nearest(exhaustive.AfterFilter):
    """The entry point that ends a search for one winner, with eight lanes for each query."""

    @cute.kernel
    def select(self, scorer: Scorer, arguments: VerifyArguments, query_count: Uint32) -> None:
        lane_group = ptx.block() * (self.threads // LANES_PER_ROW) + ptx.thread() // LANES_PER_ROW
        number, summaries = ptx.smaller(lane_group, query_count - 1), arguments.summaries
        chunks = _Chunks(
            exact.summaries_of_query(summaries, number), Uint32(summaries.chunk), Uint32(summaries.maxima.columns)
        )
        best = _BestRow(_best_by_summaries(chunks), Uint32(0))
        writes = (lane_group < query_count) & (ptx.lane() % LANES_PER_ROW == 0)
        if const_expr(self.metric is not None):
            query, max_scored = scorer.query(number), Uint32(arguments.max_scored)
            best = _best_by_exact_scores(scorer, query, chunks, exact.index_of_rank(best.rank), max_scored)
            if const_expr(self.may_give_up):
                query_list.append(scorer, arguments.exhaustive, query, writes & (best.scored > max_scored))
        exact.write_winner(arguments.winners, self.metric, Int64(number), best.rank, writes)
        ptx.store("global", arguments.winners.scored + Int64(number) * 4, best.scored, when=writes)

    def launch(self, stream: Any, scorer: Scorer, arguments: VerifyArguments) -> None:
        query_count = Uint32(arguments.summaries.maxima.batch * arguments.summaries.maxima.rows)
        ptx.name_kernel(self.select, f"search_nearest_{self.metric or 'summaries'}")
        self.select(scorer, arguments, query_count).launch(
            grid=(ptx.ceil_div(query_count, self.threads // LANES_PER_ROW), 1, 1),
            block=(self.threads, 1, 1),
            min_blocks_per_mp=RESIDENT_THREADS // self.threads,
            preferred_smem_carveout=-1,
            stream=stream,
        )
