"""Exact scores, and the bound with which a pass on the tensor cores rules rows out. This is the proof of the search.

For float32 operands and for knn, the first pass only filters. Every score that is returned comes from `score` below,
on the CUDA cores. A row is left unscored only if `bound` shows that k rows which have been scored beat it. So the
result is exactly the top k of `score` over all rows, with the lower index first among equals, whatever the data.

The bound. Let q be a query and x a row, both of width d, and let u = 2**-24.

1. wgmma reads a float32 as TF32, which changes it by less than 2**-10 of itself, whether it rounds or truncates. So a
   product of two changes by at most 2**-9 + 2**-20 of itself. (Where float32 queries meet bfloat16 rows they are
   rounded to bfloat16, which changes a product by at most 2**-8.) Products of what wgmma has read are exact.
   Rows of 8 bits are widened exactly. A row's scale multiplies its product there and its entries in `score`, which
   differ by two roundings.
2. Each wgmma adds 8 or 16 products to the accumulator. It aligns them all to the largest, and truncates each and then
   their sum to no fewer than 24 bits. Over a whole row that loses at most 2.5 d u S, where S is the sum of the
   products' magnitudes. By Cauchy-Schwarz, S <= |q| |x|.
3. `score` itself errs by at most (d / 32 + 10) u S, and a float32 sum of d squares in any order by d u of itself.
   The plan's `rounding`, (4 d + 256) u, covers 2 and 3 together, with room for the few roundings in `bound`.
   Its `error` adds the share from 1. So the first pass's product is within `error |q| |x|` of the one in `score`.
4. Underflow, even if it flushes to zero, costs at most 2**-126 for each entry and each product. Adding 2**-100 to
   the squared norms covers that. Nothing overflows while they are at most 2**120. A larger one, or NaN, gives no bound,
   and the row is scored.
5. A subnormal float16 is aligned as if it were 2**-14, so in 2 the largest product may count as up to 2**10 times its
   size. It counts as no more than |q| |x| once 2**-28 is added to the squared norm of a float16 operand. The rows get
   that for each entry, which also covers norms that were summed before the rows were rounded to float16.

The first pass gives a chunk's largest and second largest approximate score, and the largest norm N of its rows. For
a row whose approximate score is at most a:

- product: a is the product plus the bias, rounded, so the score is at most `a + error |q| N + 4 u |a|`. If |q| N is
  under u |a| / 8, as with a bias of -1e30, the product is lost in that rounding, and the score is at most a.
- L2: a is `q.x - |x|**2 / 2`, so the distance is at least `|q|**2 - 2 (a + error |q| N) - rounding (|q|**2 + N**2)`.
  A row longer than |q| plus the root of the k-th distance has lost already, so N need not count it.
- cosine: a is `q.x / |x|`, so the cosine is at most `a / |q| + error`. Here norms whose squares are under 2**-70, or
  2**-28 in float16, give no bound either, unless they are zero. `score` sums in float64, so that it is right for any
  magnitudes.

A key is an unsigned integer that is ordered as the scores are, with NaN highest; an L2 score is minus the distance.
A rank is a key and a complemented index in 64 bits, so no two are equal, and the larger is the better.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.quantized import widening
from jax_kernels.kernels.search.bias import Bias, is_filtered
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, MAX_CHUNK, ScoreArguments, Summaries, Winners
from jax_kernels.kernels.top_k.rows import store_index
from jax_kernels.kernels.traced import Traced
from jax_kernels.runtime.dtypes import bits

# The other metric, "product", is matmul_top_k's, in which NaN and filtered rows rank as any others do.
KNN_METRICS = ("l2", "cosine", "dot")
LARGEST_SQUARE, _SMALLEST_SQUARE, _UNDERFLOW, _FLOAT16_SUBNORMAL = 2.0**120, 2.0**-70, 2.0**-100, 2.0**-28
# Every row that may be returned reaches this rank. The others have a key of zero.
LOWEST_RANK = 1 << 32
# Vectors of a row that a lane has in flight.
_LOADS = 4


def smallest_square(dtype: str) -> float:
    """The smallest squared norm that gives a bound on a cosine."""
    return _FLOAT16_SUBNORMAL if dtype == "float16" else _SMALLEST_SQUARE


def is_nan(x: Float32) -> Boolean:
    return ptx.compute("testp.notanumber.f32 $0, $1;", Boolean, x)


def inverse_root(x: Float32) -> Float32:
    return ptx.compute("rsqrt.approx.ftz.f32 $0, $1;", Float32, x)


def _root(x: Float32) -> Float32:
    return ptx.compute("sqrt.approx.ftz.f32 $0, $1;", Float32, x)


def rank_of(key: Uint32, index: Uint32) -> Uint64:
    return ptx.compute("mov.b64 $0, {$1, $2};", Uint64, ~index, key)


def key_in(rank: Uint64) -> Uint32:
    return Uint32(rank >> 32)


def index_in(rank: Uint64) -> Uint32:
    return ~Uint32(rank)


def score_in(rank: Uint64) -> Float32:
    return ptx.reinterpreted(key_in(rank) ^ (Uint32(Int32(~key_in(rank)) >> 31) | Uint32(1 << 31)), Float32)


def runner_up_in(word: Uint32) -> Float32:
    """The column took the runner-up's low bits, so they count as the highest that they could have been."""
    return ptx.reinterpreted(ptx.select(Int32(word) < 0, word & ~Uint32(MAX_CHUNK - 1), word | MAX_CHUNK - 1), Float32)


def across_row(combine: Any, value: Any) -> Any:
    """Combines the values of the lanes that share a row, and gives all of them the result."""
    for bit in range(LANES_PER_ROW.bit_length() - 1):
        value = combine(value, ptx.shuffle_xor(value, 1 << bit))
    return value


class Query(NamedTuple):
    number: Uint32
    address: Int64
    database: Int64  # the address of the one that it searches
    scales: Int64  # the address of that database's
    bias: Int64  # the address of its row
    square: Float64
    norm: Float32  # at least its norm; zero only if it is zero, and infinite where it gives no bound


class _Row(NamedTuple):
    address: Int64
    scale: Float32


@dataclasses.dataclass(frozen=True)
class Scorer(Traced):
    """Whole warps call its methods. Each group of `LANES_PER_ROW` lanes passes the same arguments."""

    metric: str
    query_dtype: str
    database_dtype: str
    queries: Int64
    database: Int64
    scales: Int64  # or null
    each: Uint32  # how many queries in a run search one database
    n: Uint32
    d: Uint32
    bias: Bias | None
    exclude: Int64
    excluded: Uint32
    exclude_bytes: Uint32
    error: Float32
    rounding: Float32

    @classmethod
    def of(cls, given: ScoreArguments, metric: str, dtypes: tuple[str, str], bias_dtype: str | None) -> Self:
        count = given.queries.batch * given.queries.rows
        return cls(
            metric,
            *dtypes,
            queries=given.queries.address,
            database=given.database.address,
            scales=given.scales,
            each=Uint32(count // given.database.batch),
            n=Uint32(given.database.rows),
            d=Uint32(given.database.columns),
            bias=Bias.of(given.bias, bias_dtype, count),
            exclude=given.exclude,
            excluded=Uint32(given.excluded),
            exclude_bytes=Uint32(given.exclude_bytes),
            error=given.error,
            rounding=given.rounding,
        )

    @property
    def item(self) -> int:
        return bits(self.database_dtype) // 8

    @property
    def count(self) -> int:
        """Of a row's entries in one load."""
        return min(8, 16 // self.item)

    def _entries(self, space: str, dtype: str, row: Int64, first: Uint32, when: Boolean) -> list[list[Float32]]:
        """`count` entries for each load. They are zeros past the end of the row."""
        item, count = bits(dtype) // 8, self.count
        start, found = row + Int64(first) * item, []
        for offset in range(0, _LOADS * LANES_PER_ROW * count, LANES_PER_ROW * count):
            is_inside = when & (first + offset < self.d)
            load = functools.partial(ptx.load_vector, space, words=2 if item == 1 else 4, when=is_inside)
            found.append([word for i in range(0, count * item, 16) for word in load(start + (offset * item + i))])
        if item == 1:
            return [[x for word in words for x in widening.floats_of(word, dtype)] for words in found]
        return [ptx.widened(dtype, words) for words in found]

    def step(self, kind: str, query: Int64, row: _Row, first: Uint32, when: Boolean, sums: list[Any]) -> list[Any]:
        """Adds this lane's next entries to its four sums. For cosines, the last two are of the row's squares."""
        space = "global.nc.L1::no_allocate"
        rows = self._entries(space, self.database_dtype, row.address, first, when) if kind != "norm" else []
        if self.item == 1:  # It is rounded as `dequantize` rounds it, so that a row finds itself at 0.
            rows = [[ptx.compute("mul.rn.f32 $0, $1, $2;", Float32, x, row.scale) for x in each] for each in rows]
        queries, sums = self._entries("global.nc", self.query_dtype, query, first, when), list(sums)
        for vectors in zip(queries, rows or queries, strict=True):
            for i, (q, x) in enumerate(zip(*vectors, strict=True)):
                if kind in ("norm", "cosine"):
                    sums[i % 2] = ptx.fma(Float64(q), Float64(x), sums[i % 2])
                    sums[2 + i % 2] = ptx.fma(Float64(x), Float64(x), sums[2 + i % 2])
                else:
                    sums[i % 4] = ptx.fma(*((q - x, q - x) if kind == "l2" else (q, x)), sums[i % 4])
        return sums

    def query(self, number: Uint32) -> Query:
        address = self.queries + Int64(number) * Int64(self.d) * ITEM_BYTES[self.query_dtype]
        first = Int64(number // self.each) * Int64(self.n)
        offset, scales = first * Int64(self.d) * self.item, self.scales + first * 4
        sums = _sums(self, "norm", Float64(0), address, _Row(address, Float32(1)), Boolean(True))
        square = across_row(Float64.__add__, sums[0] + sums[1])
        narrow = Float32(square)
        least = smallest_square(self.query_dtype) if self.metric == "cosine" else 0.0
        is_bounded = (narrow <= LARGEST_SQUARE) & (narrow >= least)
        margin = _FLOAT16_SUBNORMAL if self.query_dtype == "float16" else _UNDERFLOW
        norm = ptx.select(square == 0.0, 0.0, ptx.select(is_bounded, _root(narrow + margin), math.inf))
        bias = self.bias.row_of(number) if self.bias else Int64(0)
        return Query(number, address, self.database + offset, scales, bias, square, norm)

    def score(self, query: Query, row: Uint32, when: Boolean) -> Float32:
        address = query.database + Int64(row) * Int64(self.d) * self.item
        scale = Float32(1)
        if self.item == 1:
            scale = ptx.load(
                "global.nc", query.scales + Int64(row) * 4, Float32, when=when & (self.scales != 0), otherwise=1
            )
        zero = Float64(0) if self.metric == "cosine" else Float32(0)
        a, b, c, d = _sums(self, self.metric, zero, query.address, _Row(address, scale), when)
        if self.metric != "cosine":
            total = across_row(Float32.__add__, (a + b) + (c + d))
            return 0.0 - total if self.metric == "l2" else total
        product, squares = across_row(Float64.__add__, a + b), across_row(Float64.__add__, c + d) * query.square
        inverse = ptx.compute("rsqrt.approx.f64 $0, $1;", Float64, squares)
        return ptx.select(squares == 0.0, 0.0, Float32(product * inverse))

    def rank(self, query: Query, row: Uint32, when: Boolean, low: Uint64) -> Uint64:
        """A row's rank if it reaches `low` and may be returned, and otherwise zero."""
        when &= row < self.n
        fetched = self.bias.fetch(query.bias, row) if self.bias else None
        score = self.score(query, row, when)
        if self.bias:
            score = self.bias.added(score, value := self.bias.value(fetched))
            when &= ~is_filtered(value) | (self.metric not in KNN_METRICS)
        rank = rank_of(ptx.key_of(_without_negative_zero(score)), row)
        when &= rank >= low
        if self.metric in KNN_METRICS:
            when &= ~is_nan(score) & ~_is_excluded(self, query.number, row, when)
        return ptx.select(when, rank, 0)

    def bound(self, query: Query, approximate: Float32, longest: Float32, low: Uint64) -> Uint32:
        """A key that no row of a chunk passes if its approximate score is at most this, unless it is under `low`."""
        norm = _root(longest + _UNDERFLOW)
        if self.metric == "l2":
            reach = (query.norm + _root(0.0 - score_in(low))) * (self.rounding + 1.001) + math.sqrt(_UNDERFLOW)
            norm = ptx.select((reach < math.sqrt(LARGEST_SQUARE) / 2) & ~(norm <= reach), reach, norm)
        if self.database_dtype == "float16":
            norm = _root(norm * norm + Float32(self.d) * _FLOAT16_SUBNORMAL)
        both, square = query.norm * norm, Float32(query.square)
        if self.metric == "l2":
            least = square - 2.0 * (approximate + self.error * both) - self.rounding * (square + norm * norm)
            most = ptx.select(least < 0.0, 0.0, 0.0 - least)
        elif self.metric == "cosine":
            most = ptx.select(query.norm == 0.0, 0.0, approximate * inverse_root(square) + self.error)
        else:
            size = ptx.compute("abs.f32 $0, $1;", Float32, approximate)
            is_lost = (both < size * 2.0**-27) | (both == 0.0)
            most = ptx.select(is_lost, approximate, approximate + (self.error * both + size * 2.0**-22))
        key = ptx.key_of(_without_negative_zero(most))
        if self.metric not in KNN_METRICS:
            return ptx.select(both < math.inf, key, ~Uint32(0))
        key = ptx.select(both < math.inf, ptx.select(is_filtered(approximate), 0, key), ~Uint32(0))
        return ptx.select(is_nan(square), 0, key)


def _without_negative_zero(x: Float32) -> Float32:
    """It also makes every NaN the positive one."""
    return ptx.compute("add.rn.f32 $0, $1, 0f00000000;", Float32, x)


def _step(scorer: Scorer, *arguments: Any) -> list[Any]:
    return scorer.step(*arguments)


@cute.jit
def _sums(scorer: Scorer, kind: str, zero: Any, query: Int64, row: _Row, when: Boolean) -> list[Any]:
    """The order of summing depends on the width alone."""
    sums, count = [zero] * 4, scorer.count
    start, end = Uint32(0), ptx.select(ptx.warp_any(when), scorer.d, 0)
    while start < end:
        sums = _step(scorer, kind, query, row, start + ptx.lane() % LANES_PER_ROW * count, when, sums)
        start += _LOADS * LANES_PER_ROW * count
    return sums


@cute.jit
def _is_excluded(scorer: Scorer, query: Uint32, row: Uint32, when: Boolean) -> Boolean:
    size = Int64(scorer.exclude_bytes)
    first, is_found = scorer.exclude + Int64(query) * Int64(scorer.excluded) * size, Boolean(False)
    entry, end = ptx.lane() % LANES_PER_ROW, ptx.select(when, scorer.excluded, 0)
    while entry < end:
        address = first + Int64(entry) * size
        high = ptx.load("global.nc", address + 4, when=size == 8)
        is_found |= (ptx.load("global.nc", address) == row) & (high == 0)
        entry += LANES_PER_ROW
    return own_lanes(is_found) != 0


def own_lanes(condition: Boolean) -> Uint32:
    """A bit for each of the lanes that share this one's row."""
    return ptx.ballot(condition) >> ptx.lane() // LANES_PER_ROW * LANES_PER_ROW & (1 << LANES_PER_ROW) - 1


class Tables(NamedTuple):
    """The addresses of one query's summaries."""

    maxima: Int64
    runners_up: Int64
    longest: Int64


def tables_of(summaries: Summaries, query: Uint32) -> Tables:
    maxima, row_bytes = summaries.maxima, summaries.maxima.columns * 4
    offset, batch = Int64(query) * row_bytes, Int64(query // Uint32(maxima.rows))
    return Tables(maxima.address + offset, summaries.runners_up + offset, summaries.longest + batch * row_bytes)


def write_winner(winners: Winners, metric: str | None, place: Int64, rank: Uint64, when: Boolean) -> None:
    """A rank of zero leaves the slot empty."""
    score, index = ptx.select(rank == 0, -math.inf, score_in(rank)), index_in(rank)
    ptx.store("global", winners.scores + place * 4, 0.0 - score if metric == "l2" else score, when=when)
    store_index(winners.indices + place * winners.index_bytes, index, winners.index_bytes == 8, when)
