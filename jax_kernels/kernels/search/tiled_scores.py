"""The exhaustive search's kernel for rows of any width. It gives every score the bits that `Scorer.score` does.

A warp takes eight listed queries and four chunks, and each of its lane groups one of those chunks. A group works on a
tile of the eight queries and eight rows. As in exact.py, each lane sums its own entries of a row, but here it holds a
partial sum for all 64 pairs, so that each load serves eight. A reduce-scatter then adds the lanes' sums in exact.py's
order, and leaves each lane with the scores of one query.

Neighbouring warps take the same chunks for different queries, so most rows come from L1. It has no shared memory.
"""

import dataclasses
import functools
from typing import NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.search import exact, exact_summaries, query_list
from jax_kernels.kernels.search.exact import Scorer, Vector
from jax_kernels.kernels.search.exact_summaries import Summary
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, ExhaustiveArguments
from jax_kernels.kernels.search.query_list import Entry, QueryList
from jax_kernels.runtime.dtypes import bits

_ROWS, _QUERIES, _CHUNKS = 8, LANES_PER_ROW, 32 // LANES_PER_ROW
# A lane takes this many entries of each vector in a step.
_STEP = 4


class _Side(NamedTuple):
    """A tile's queries or its rows."""

    matrix: Int64
    pitch: Uint32
    numbers: list[Uint32]
    factors: list[tuple[Float32, ...]]  # the `Vector.factors` of each of them


def _load_step(scorer: Scorer, dtype: str, side: _Side, number: int, column: Uint32) -> list[Float32]:
    address = ptx.row_address(side.matrix + Int64(column) * (bits(dtype) // 8), side.numbers[number], side.pitch)
    return scorer.load_entries("global.nc.L2::256B", dtype, Vector(address, side.factors[number]), column, _STEP)


def _add_step(scorer: Scorer, queries: _Side, rows: _Side, column: Uint32, sums: list[Float32]) -> list[Float32]:
    """Adds a step's terms to the sums of the pairs, query by query, and to the rows' squares if those follow."""
    sums, of_rows = list(sums), [_load_step(scorer, scorer.database_dtype, rows, j, column) for j in range(_ROWS)]
    for i in range(_QUERIES):
        for entry, q in enumerate(_load_step(scorer, scorer.query_dtype, queries, i, column)):
            for j, row in enumerate(of_rows):
                sums[i * _ROWS + j] = scorer.add_term(q, row[entry], sums[i * _ROWS + j])
    for place, row in zip(range(_QUERIES * _ROWS, len(sums)), of_rows, strict=False):
        for x in row:
            sums[place] = ptx.fma(x, x, sums[place])
    return sums


def _next_column(per_load: int, column: Uint32) -> Uint32:
    """The first column of this lane's next step. Where `Scorer` takes eight entries in a load, they make two steps."""
    stride = LANES_PER_ROW * per_load
    if per_load == _STEP:
        return column + stride
    return column + ptx.select(column % per_load == 0, Uint32(_STEP), stride - _STEP)


@cute.jit
def _partial_sums(scorer: Scorer, queries: _Side, rows: _Side, sums: list[Float32]) -> list[Float32]:
    per_load = scorer.entries_per_load
    column = ptx.lane() % LANES_PER_ROW * per_load
    while column < scorer.d:
        sums = _add_step(scorer, queries, rows, column, sums)
        column = _next_column(per_load, column)
    return sums


def _totals(scorer: Scorer, queries: _Side, rows: _Side) -> list[Float32]:
    """The totals of this lane's query with each row. For cosines, the rows' squared norms follow."""
    count = _QUERIES * _ROWS
    squares = _ROWS if scorer.metric == "cosine" else 0
    sums = _partial_sums(scorer, queries, rows, [Float32(0)] * (count + squares))
    by_query, bit = [sums[first : first + _ROWS] for first in range(0, count, _ROWS)], 1
    while len(by_query) > 1:
        is_upper = (ptx.lane() & bit) != 0
        by_query = [
            [
                ptx.select(is_upper, y, x) + ptx.shuffle_xor(ptx.select(is_upper, x, y), bit)
                for x, y in zip(*pair, strict=True)
            ]
            for pair in zip(by_query[::2], by_query[1::2], strict=True)
        ]
        bit *= 2
    return by_query[0] + [exact.reduce_lane_group(Float32.__add__, square) for square in sums[count:]]


def _of_each_query(own: Uint32 | Float32) -> list[Uint32 | Float32]:
    """Collects a value of each of the tile's queries, from the lane that owns that query."""
    return [ptx.shuffle_from(own, i) for i in range(_QUERIES)]


def _scores(scorer: Scorer, own: Entry, queries: _Side, rows: _Side) -> list[Float32]:
    """The scores of this lane's query with each row, by the steps of `Scorer.score`."""
    totals = _totals(scorer, queries, rows)
    if scorer.metric != "cosine":
        return [0.0 - total for total in totals] if scorer.metric == "l2" else totals
    row_factors = list(map(exact.range_factor, totals[_ROWS:]))

    def sum_scaled() -> list[Float32]:
        factors = [(*earlier, factor) for earlier, factor in zip(rows.factors, row_factors, strict=True)]
        scaled = queries._replace(factors=[(factor,) for factor in _of_each_query(own.factor)])
        return _totals(scorer, scaled, rows._replace(factors=factors))

    is_scaled = functools.reduce(Boolean.__or__, [factor != 1.0 for factor in (own.factor, *row_factors)])
    totals = exact.replace_if_any(is_scaled, totals, sum_scaled)
    return [exact.cosine_of(*pair, own.square) for pair in zip(totals[:_ROWS], totals[_ROWS:], strict=True)]


def _add_tile(
    scorer: Scorer, listed: QueryList, own: Entry, queries: _Side, start: Uint32, column: Uint32, summary: Summary
) -> Summary:
    """Scores the eight rows from a chunk's `column` on. In place of rows past the database's end it reads the last."""
    numbers = [ptx.smaller(start + column + j, scorer.n - 1) for j in range(_ROWS)]
    factors = [scorer.row_factors(scorer.scales + listed.first_row * 4, row, Boolean(True)) for row in numbers]
    rows = _Side(scorer.database + listed.first_row * Int64(scorer.row_pitch), scorer.row_pitch, numbers, factors)
    scores = _scores(scorer, own, queries, rows)
    bias_row = scorer.bias.row_address(own.number) if scorer.bias else None
    for j, (row, score) in enumerate(zip(numbers, scores, strict=True)):
        key = scorer.key(score, scorer.bias.fetch(bias_row, row) if scorer.bias else None)
        summary = exact_summaries.with_key(summary, ptx.select(start + column + j < scorer.n, key, 0), column + j)
    return summary


@cute.jit
def _summarize(scorer: Scorer, arguments: ExhaustiveArguments, listed: QueryList, place: Uint32, chunk: Uint32) -> None:
    """Summarises a chunk for the query at a place in the list. The lanes of a group pass consecutive places."""
    own, size = query_list.entry(listed, place), Uint32(arguments.chunk)
    queries = _Side(scorer.queries, scorer.query_pitch, _of_each_query(own.number), [()] * _QUERIES)
    summary, column = exact_summaries.empty(), Uint32(0)
    while column < size:
        summary = _add_tile(scorer, listed, own, queries, chunk * size, column, summary)
        column += _ROWS
    exact_summaries.write(arguments, own.number, chunk, summary, place < listed.count)


@dataclasses.dataclass(frozen=True)
class TiledScores:
    has_factors: bool  # whether vectors may be multiplied by factors, which take more registers

    blocks_per_sm = 1
    shared_bytes = 0

    @property
    def threads(self) -> int:
        return 256 if self.has_factors else 384

    @cute.kernel
    def kernel(self, scorer: Scorer, arguments: ExhaustiveArguments, blocks: Uint32) -> None:
        dependent_launch.wait_for_previous(leads=True)
        listed, warps = query_list.of_block(scorer, arguments, blocks), self.threads // 32
        groups, item = ptx.ceil_div(listed.count, _QUERIES), listed.block * warps + ptx.warp()
        while item < groups * (Uint32(arguments.chunks) // _CHUNKS):
            place = item % groups * _QUERIES + ptx.lane() % LANES_PER_ROW
            _summarize(scorer, arguments, listed, place, item // groups * _CHUNKS + ptx.lane() // LANES_PER_ROW)
            item += blocks * warps
