"""The last step of a search for one row, for many queries: eight lanes serve a query, with no shared memory.

They find the chunk with the largest maximum, whose summary names its best row. For a product of 16-bit operands that
is the result. After a filtering pass they score that row exactly, and then every row whose bound (exact.py) beats the
best score so far: a chunk's best row, or all its rows if the runner-up's bound does too.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, Uint64, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.search import exact
from jax_kernels.kernels.search.exact import Query, Scorer, Tables, rank_of
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, MAX_CHUNK, VerifyArguments
from jax_kernels.kernels.search.planning.verify_memory import RESIDENT_THREADS


class _Job(NamedTuple):
    tables: Tables
    chunk: Uint32
    chunks: Uint32


class _Best(NamedTuple):
    rank: Uint64
    scored: Uint32


@cute.jit
def _best_by_summaries(job: _Job) -> Uint64:
    """The rank of the largest maximum, with its row."""
    best, first = Uint64(0), ptx.lane() % LANES_PER_ROW
    while first < job.chunks:
        maximum = ptx.load("global.nc", job.tables.maxima + Int64(first) * 4, Float32)
        column = ptx.load("global.nc", job.tables.runners_up + Int64(first) * 4) % MAX_CHUNK
        best = ptx.larger(best, rank_of(ptx.key_of(maximum), first * job.chunk + column))
        first += LANES_PER_ROW
    return exact.across_row(ptx.larger, best)


def _rows_to_score(scorer: Scorer, query: Query, job: _Job, number: Uint32, seed: Uint32, low: Uint64) -> list[Uint32]:
    """The first of a chunk's rows that may reach `low`, and their end."""
    exists, start = number < job.chunks, number * job.chunk
    maximum, word, longest = (ptx.load("global.nc", x + Int64(number) * 4, Float32, when=exists) for x in job.tables)
    word = ptx.reinterpreted(word, Uint32)
    bounds = [scorer.bound(query, x, longest, low) for x in (maximum, exact.runner_up_in(word))]
    best = start + word % MAX_CHUNK
    is_wanted = exists & (rank_of(bounds[0], start) >= low)
    is_whole = is_wanted & (rank_of(bounds[1], start) >= low)
    end = ptx.select(is_whole, ptx.smaller(start + job.chunk, scorer.n), best + Uint32(is_wanted & (best != seed)))
    return [ptx.select(is_whole, start, best), end]


def _with_row(scorer: Scorer, query: Query, best: _Best, row: Uint32, when: Boolean) -> _Best:
    return _Best(ptx.larger(best.rank, scorer.rank(query, row, when, best.rank)), best.scored + Uint32(when))


@cute.jit
def _verified(scorer: Scorer, query: Query, job: _Job, seed: Uint32) -> _Best:
    best = _with_row(scorer, query, _Best(Uint64(exact.LOWEST_RANK), Uint32(0)), seed, Boolean(True))
    own, first = ptx.lane() % LANES_PER_ROW, Uint32(0)
    while first < job.chunks:
        row, end = _rows_to_score(scorer, query, job, first + own, seed, best.rank)
        while ptx.warp_any(row < end):
            waiting = exact.own_lanes(row < end)
            turn = ptx.bit_length(waiting) - 1
            best = _with_row(scorer, query, best, ptx.shuffle_from(row, ptx.lane() - own + turn), waiting != 0)
            row += Uint32(own == turn)
        first += LANES_PER_ROW
    return _Best(ptx.select(best.rank == exact.LOWEST_RANK, 0, best.rank), best.scored)


@dataclasses.dataclass(frozen=True)
class Nearest:
    metric: str | None
    query_dtype: str
    database_dtype: str
    bias_dtype: str | None
    threads: int

    @cute.kernel
    def select(self, scorer: Scorer, given: VerifyArguments, count: Uint32) -> None:
        own = ptx.block() * (self.threads // LANES_PER_ROW) + ptx.thread() // LANES_PER_ROW
        number, summaries = ptx.smaller(own, count - 1), given.summaries
        job = _Job(exact.tables_of(summaries, number), Uint32(summaries.chunk), Uint32(summaries.maxima.columns))
        best = _Best(_best_by_summaries(job), Uint32(0))
        if const_expr(self.metric is not None):
            best = _verified(scorer, scorer.query(number), job, exact.index_in(best.rank))
        writes = (own < count) & (ptx.lane() % LANES_PER_ROW == 0)
        exact.write_winner(given.winners, self.metric, Int64(number), best.rank, writes)
        ptx.store("global", given.winners.scored + Int64(number) * 4, best.scored, when=writes)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given, each = ptx.named(VerifyArguments, arguments), self.threads // LANES_PER_ROW
        scorer = Scorer.of(given.scoring, self.metric or "", (self.query_dtype, self.database_dtype), self.bias_dtype)
        count = Uint32(given.summaries.maxima.batch * given.summaries.maxima.rows)
        ptx.name_kernel(self.select, f"search_nearest_{self.metric or 'summaries'}")
        self.select(scorer, given, count).launch(
            grid=((count + (each - 1)) // each, 1, 1),
            block=(self.threads, 1, 1),
            min_blocks_per_mp=RESIDENT_THREADS // self.threads,
            preferred_smem_carveout=-1,
            stream=stream,
        )
