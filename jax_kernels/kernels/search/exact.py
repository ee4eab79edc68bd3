"""Exact scores, and the bound with which a pass on the tensor cores rules rows out. This is the proof of the search.

For float32 operands and for knn, the first pass only filters. Every score that is returned comes from `score` below,
on the CUDA cores. A row is left unscored only if `bound` shows that k rows which have been scored beat it. So the
result is exactly the top k of `score` over all rows, with the lower index first among equals, whatever the data.

The bound. Let q be a query and x a row, both of width d, and let u = 2**-24.

1. The tensor cores read a float32 as TF32, which changes it by less than 2**-10 of itself, whether they round or
   truncate. So a product of two changes by at most 2**-9 + 2**-20 of itself. (Where float32 queries meet bfloat16 rows
   they are rounded to bfloat16, which changes a product by at most 2**-8. Where they meet float16 rows, rounding moves
   them by at most 2**-11 |q| + 2**-25 sqrt(d). That is under 2**-10 |q| once d 2**-28 is added to their squared norm,
   and a query whose norm float16 cannot hold gives no bound.) Products of what they have read are exact.
   Rows of 8 bits are widened exactly, and never meet an fp8 MMA, whose sums may keep only 14 bits. A row's scale
   multiplies its product there and its entries in `score`, which differ by two roundings.
2. wgmma and mma.sync add g products at a time to the accumulator. They align these g + 1 terms to the largest exponent,
   truncate each to f bits after the point, add them exactly, and truncate the sum to float32. Let S be the sum of all
   the products' magnitudes, which no term or sum exceeds. By Cauchy-Schwarz, S <= |q| |x|. The term that sets the
   exponent loses nothing, each other loses under 2**-f S, and the sum under 2 u S. So a whole row loses at most
   (2**(24 - f) + 2 / g) d u S. Xie et al. measured g and f (MMA-Sim, arXiv:2511.10909):

                                          g for TF32   g for 16 bits    f   a row loses at most
       Ampere and Ada (sm_80, 86, 89)          4             8         24       1.5 d u S
       Hopper (sm_90)                          8            16         25       0.75 d u S
       Blackwell (sm_100, 120)                 8            16         25       0.75 d u S

   The proof allows 2.5 d u S, which holds for any g >= 4 and f >= 23. That leaves room for sm_103 and sm_121, which
   MMA-Sim does not list apart from the other Blackwell cards.
3. Each sum in `score`, and the query's squared norm, errs by at most (d / 8 + 12) u of its terms' magnitudes. The
   first pass's float32 sum of a row's squares errs by at most d u of itself, in any order. The plan's `rounding`,
   (4 d + 256) u, covers 2 and 3 together, with room for the few roundings in `bound` and in a cosine's quotient.
   Its `error` adds the share from 1. So the first pass's product is within `error |q| |x|` of the one in `score`.
4. Underflow, even if it flushes to zero, costs at most 2**-126 for each entry and each product. Adding 2**-100 to
   the squared norms covers that. Nothing overflows while they are at most 2**120. A larger one, or NaN, gives no bound,
   and the row is scored.
5. Every generation keeps subnormal operands, but aligns them as if they were the smallest normal number. That is 2**-14
   in float16, so in 2 the largest product may count as up to 2**10 times its size. It counts as no more than |q| |x|
   once 2**-28 is added to the squared norm of a float16 operand. The rows get that for each entry, which also covers
   norms that were summed before the rows were rounded to float16. In TF32 and bfloat16 the margin in 4 does the same.

The first pass gives a chunk's largest and second largest approximate score, and the largest norm N of its rows. For
a row whose approximate score is at most a:

- product: a is the product plus the bias, rounded, so the score is at most `a + error |q| N + 4 u |a|`. If |q| N is
  under u |a| / 8, as with a bias of -1e30, the product is lost in that rounding, and the score is at most a.
- L2: a is `q.x - |x|**2 / 2`, so the distance is at least `|q|**2 - 2 (a + error |q| N) - rounding (|q|**2 + N**2)`.
  A row longer than |q| plus the root of the k-th distance has lost already, so N need not count it.
- cosine: a is `q.x / |x|`, so the cosine is at most `a / |q| + error`. Here norms whose squares are under 2**-70, or
  what 1 and 5 add in float16, give no bound either, unless they are zero.

All sums are in float32, because most cards are slow in float64. Cosines are still right for any magnitudes. Where a
vector's squared norm comes out under 2**-70 or over 2**120, it is summed again with its entries times 2**90 or 2**-80,
which changes no cosine. Every finite vector but zero then has a squared norm from 2**-118 to 2**120. So nothing
overflows, and as the CUDA cores keep subnormals, underflow costs under d u / 256 of the product of the norms. A
vector's factor depends on that vector alone.

For L2 in float32, the first pass may subtract a centre c from both operands (centre.py). q and x above are then what
remains. Its rounding changes a distance by at most 4 u (|q|**2 + |x|**2), for which `rounding` has room too.

index_queries.py has the bound for a first pass over the narrow copy of an Index.

A key is an unsigned integer that is ordered as the scores are, with NaN highest; an L2 score is minus the distance.
A rank is a key and a complemented index in 64 bits, so no two are equal, and the larger is the better.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import ptx, widening
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.search.bias import Bias, is_filtered
from jax_kernels.kernels.search.planning.arguments import (
    CENTRE_OFFSET,
    LANES_PER_ROW,
    MAX_CHUNK,
    ScoreArguments,
    SummaryTables,
    Winners,
)
from jax_kernels.kernels.top_k.rows import store_index
from jax_kernels.kernels.traced import Traced
from jax_kernels.runtime.dtypes import bits

# The one other metric, "product", is matmul_top_k's. In it, rows that score NaN or are masked out may be returned.
KNN_METRICS = ("l2", "cosine", "dot")
# These are the limits on squared norms, and the margins added to them, that the proof above explains.
LARGEST_SQUARE, _SMALLEST_SQUARE, _UNDERFLOW, _FLOAT16_SUBNORMAL = 2.0**120, 2.0**-70, 2.0**-100, 2.0**-28
_LARGEST_FLOAT16_SQUARE = 65000.0**2
# These bring a vector into the range in which its squares can be summed. The proof explains them too.
_SCALE_UP, _SCALE_DOWN = 2.0**90, 2.0**-80
# Every row that may be returned reaches this rank. The others have a key of zero.
LOWEST_RANK = 1 << 32
# A lane issues this many vector loads from a row before it uses any of them.
_LOADS_IN_FLIGHT = 4


def smallest_square(dtype: str) -> float:
    """The smallest squared norm that gives a bound on a cosine."""
    return _FLOAT16_SUBNORMAL if dtype == "float16" else _SMALLEST_SQUARE


def is_nan(x: Float32) -> Boolean:
    return ptx.compute("testp.notanumber.f32 $0, $1;", Boolean, x)


def inverse_root(x: Float32) -> Float32:
    return ptx.compute("rsqrt.approx.ftz.f32 $0, $1;", Float32, x)


def _root(x: Float32) -> Float32:
    return ptx.compute("sqrt.approx.ftz.f32 $0, $1;", Float32, x)


def _multiply(a: Float32, b: Float32) -> Float32:
    """A rounded product, which the compiler cannot fuse with an addition."""
    return ptx.compute("mul.rn.f32 $0, $1, $2;", Float32, a, b)


def range_factor(square: Float32) -> Float32:
    """The power of two that brings a vector with this squared norm into range. It is 1 if none is needed."""
    return ptx.select(
        square < _SMALLEST_SQUARE, _SCALE_UP, ptx.select(square > LARGEST_SQUARE, _SCALE_DOWN, Float32(1))
    )


def cosine_of(product: Float32, row_square: Float32, query_square: Float32) -> Float32:
    """Divides a product by two norms, given their squares. It gives 0 if either is zero, and stays within [-1, 1].

    One Newton step removes the error of both approximate roots, so that a row's cosine with itself is exactly 1.
    """
    cosine, residuals = product, []
    for square in (row_square, query_square):
        inverse = ptx.select(square == 0.0, 0.0, inverse_root(square))
        cosine = _multiply(cosine, inverse)
        residuals.append(1.0 - _multiply(_multiply(square, inverse), inverse))
    cosine = ptx.fma(cosine, 0.5 * (residuals[0] + residuals[1]), cosine)
    return ptx.select(cosine > 1.0, 1.0, ptx.select(cosine < -1.0, -1.0, cosine))


def rank_of(key: Uint32, index: Uint32) -> Uint64:
    """Packs a key and an index into a rank. Of two equal keys, the one with the lower index ranks higher."""
    return ptx.compute("mov.b64 $0, {$1, $2};", Uint64, ~index, key)


def key_of_rank(rank: Uint64) -> Uint32:
    return Uint32(rank >> 32)


def index_of_rank(rank: Uint64) -> Uint32:
    return ~Uint32(rank)


def score_of_rank(rank: Uint64) -> Float32:
    return ptx.value_of(key_of_rank(rank))


def runner_up_at_most(word: Uint32) -> Float32:
    """The largest score that a chunk's runner-up can have had, given its packed word (summaries.py).

    The column of the chunk's maximum has replaced the score's low bits, so those count as whatever is highest.
    """
    return ptx.bitcast(ptx.select(Int32(word) < 0, word & ~Uint32(MAX_CHUNK - 1), word | MAX_CHUNK - 1), Float32)


def reduce_lane_group(combine: Callable[[Any, Any], Any], value: Any) -> Any:
    """Reduces over a lane group, the `LANES_PER_ROW` lanes that score one row. Each of them gets the result."""
    return ptx.reduce_lanes(combine, value, LANES_PER_ROW)


class Query(NamedTuple):
    """What scoring needs to know of one query."""

    number: Uint32  # its index among all queries of the batch
    address: Int64
    database: Int64  # the address of the database that it searches
    scales: Int64  # the address of that database's scales
    bias: Int64  # the address of its row of the bias
    factor: Float32  # the power of two that its entries are multiplied by, which is 1 except for cosines
    square: Float32  # its squared norm after that, or its squared distance from the centre
    norm: Float32  # its norm with the proof's margin; zero only if the query is zero, and infinite if it gives no bound
    line: list[Float32]  # its slope and its offset if the first pass read an Index's copy, and otherwise empty


class Vector(NamedTuple):
    """A query or a row of the database."""

    address: Int64
    factors: tuple[Float32, ...] = ()  # Each entry is multiplied by these in turn, and rounded each time.
    is_reused: bool = False  # whether every query reads it in place of a row, so that it is worth keeping in L1

    def times(self, factor: Float32) -> "Vector":
        return self._replace(factors=(*self.factors, factor))


@dataclasses.dataclass(frozen=True)
class ScorerTraits:
    """The static arguments of a kernel that scores rows exactly."""

    metric: str | None  # It is None where the first pass's scores are final, and nothing is scored.
    query_dtype: str
    database_dtype: str
    bias_dtype: str | None
    has_lines: bool  # whether the first pass read an Index's copy
    is_aligned: bool  # whether the rows' length and their pitch are whole multiples of 16 bytes
    has_centre: bool  # whether the first pass subtracted a centre from both operands


@dataclasses.dataclass(frozen=True)
class Scorer(Traced):
    """Scores rows of the database exactly, and bounds their scores from the first pass's approximations.

    Whole warps call its methods. Each lane group, of `LANES_PER_ROW` neighbouring lanes, passes the same arguments.
    """

    metric: str
    query_dtype: str
    database_dtype: str
    is_aligned: bool
    queries: Int64
    database: Int64
    scales: Int64  # the address of the scales of 8-bit rows, or null
    queries_per_database: Uint32  # This many consecutive queries search each database of the batch.
    n: Uint32  # the number of rows in a database
    d: Uint32  # the width of a row
    query_pitch: Uint32  # the bytes from one query to the next
    row_pitch: Uint32  # the bytes from one row of the database to the next
    centre: Int64 | None  # the address of the centre that the first pass subtracted (centre.py)
    bias: Bias | None
    exclude: Int64  # the address of the indices of the rows that each query must not return
    excluded: Uint32  # how many such indices each query has
    exclude_bytes: Uint32  # the size of one such index
    error: Float32  # The proof above defines this and `rounding`.
    rounding: Float32
    lines: Int64 | None  # the address of each query's slope and offset (index_queries.py)

    @classmethod
    def of(cls, arguments: ScoreArguments, traits: ScorerTraits) -> Self:
        query_count = arguments.queries.batch * arguments.queries.rows
        return cls(
            metric=traits.metric or "",
            query_dtype=traits.query_dtype,
            database_dtype=traits.database_dtype,
            is_aligned=traits.is_aligned,
            queries=arguments.queries.address,
            database=arguments.database.address,
            scales=arguments.scales,
            queries_per_database=Uint32(query_count // arguments.database.batch),
            n=Uint32(arguments.database.rows),
            d=Uint32(arguments.database.columns),
            query_pitch=Uint32(arguments.queries.columns) * ITEM_BYTES[traits.query_dtype],
            row_pitch=Uint32(arguments.pitch) * (bits(traits.database_dtype) // 8),
            centre=arguments.centre + CENTRE_OFFSET * 4 if traits.has_centre else None,
            bias=Bias.of(arguments.bias, traits.bias_dtype, query_count),
            exclude=arguments.exclude,
            excluded=Uint32(arguments.excluded),
            exclude_bytes=Uint32(arguments.exclude_bytes),
            error=arguments.error,
            rounding=arguments.rounding,
            lines=arguments.lines if traits.has_lines else None,
        )

    @property
    def item_bytes(self) -> int:
        """The size of an entry of the database."""
        return bits(self.database_dtype) // 8

    @property
    def entries_per_load(self) -> int:
        """How many entries of a row of the database a lane takes in one vector load."""
        return min(8, 16 // self.item_bytes)

    def load_entries(
        self, space: str, dtype: str, x: Vector, column: Uint32, count: int, when: Boolean | None = None
    ) -> list[Float32]:
        """Loads 4 or 8 entries as float32, from a vector's `column`, whose address `x` has. Those past its end are 0.

        Without `when`, the column must be inside the vector.
        """
        item_bytes = bits(dtype) // 8
        if self.is_aligned:
            size, is_inside = count * item_bytes, None if when is None else when & (column < self.d)
            load = functools.partial(ptx.load_vector, space, words=min(size, 16) // 4, when=is_inside)
            words = [word for i in range(0, size, 16) for word in load(x.address + i)]
        else:  # Each entry gets a word of its own.
            are_inside = [(column + i < self.d) & (True if when is None else when) for i in range(count)]
            words = [
                ptx.load(space, x.address + i * item_bytes, bits=8 * item_bytes, when=is_inside)
                for i, is_inside in enumerate(are_inside)
            ]
        if item_bytes == 1:
            entries = [entry for word in words for entry in widening.widen_to_floats(word, dtype)]
        else:
            entries = ptx.widened(dtype, words)
        entries = entries if self.is_aligned else entries[:: 4 // item_bytes]
        return [functools.reduce(_multiply, x.factors, entry) for entry in entries]

    def _next_entries(self, space: str, dtype: str, x: Vector, first: Uint32, when: Boolean) -> list[Float32]:
        """Loads this lane's next entries of a vector, from `first` on."""
        item_bytes, per_load = bits(dtype) // 8, self.entries_per_load
        start, entries = x.address + Int64(first) * item_bytes, []
        for offset in range(0, _LOADS_IN_FLIGHT * LANES_PER_ROW * per_load, LANES_PER_ROW * per_load):
            part = x._replace(address=start + offset * item_bytes)
            entries += self.load_entries(space, dtype, part, first + offset, per_load, when)
        return entries

    def add_term(self, q: Float32, x: Float32, total: Float32) -> Float32:
        """Adds one entry's term to a partial sum of a distance or of a product."""
        return ptx.fma(q - x, q - x, total) if self.metric == "l2" else ptx.fma(q, x, total)

    def accumulate(
        self, query: Vector, row: Vector | None, first: Uint32, when: Boolean, sums: list[Float32]
    ) -> list[Float32]:
        """Adds the terms of this lane's next entries to its partial sum of each total (`_totals`)."""
        row_space = "global.nc" if row and row.is_reused else "global.nc.L1::no_allocate"
        rows = self._next_entries(row_space, self.database_dtype, row, first, when) if row else []
        queries, sums = self._next_entries("global.nc", self.query_dtype, query, first, when), list(sums)
        for q, x in zip(queries, rows or queries, strict=True):
            sums[0] = self.add_term(q, x, sums[0]) if row else ptx.fma(q, q, sums[0])
            if row and self.metric == "cosine":
                sums[1] = ptx.fma(x, x, sums[1])
        return sums

    def query(self, number: Uint32) -> Query:
        """Finds a query's addresses, and computes its norm."""
        address = self.queries + Int64(number) * Int64(self.query_pitch)
        first_row = Int64(number // self.queries_per_database) * Int64(self.n)
        offset, scales = first_row * Int64(self.row_pitch), self.scales + first_row * 4
        centre = None if self.centre is None else Vector(self.centre, is_reused=True)
        (square,) = _totals(self, Vector(address), centre, Boolean(True))
        factor = range_factor(square)
        if centre:  # Only L2 has a centre. A query that lies on it counts as tiny, and not as zero.
            scaled_square = Float32(1)
        else:
            sum_scaled = functools.partial(_totals, self, Vector(address).times(factor), None, Boolean(True))
            (scaled_square,) = replace_if_any(factor != 1.0, [square], sum_scaled)
        min_square, max_square = smallest_square(self.query_dtype), LARGEST_SQUARE
        margin = _FLOAT16_SUBNORMAL if self.query_dtype == "float16" else _UNDERFLOW
        if (self.query_dtype, self.database_dtype) == ("float32", "float16"):
            min_square = margin = Float32(self.d) * _FLOAT16_SUBNORMAL
            max_square = _LARGEST_FLOAT16_SQUARE
        is_bounded = (square <= max_square) & (square >= (min_square if self.metric == "cosine" else 0.0))
        norm = ptx.select(scaled_square == 0.0, 0.0, ptx.select(is_bounded, _root(square + margin), math.inf))
        bias = self.bias.row_address(number) if self.bias else Int64(0)
        # Only cosines ignore the query's length. Other metrics need the second sum just to tell a tiny query from zero.
        if self.metric == "cosine":
            square = scaled_square
        else:
            factor = Float32(1)
        line = []
        if self.lines is not None:
            line = ptx.load_vector("global.nc", self.lines + Int64(number) * 8, Float32, words=2)
        return Query(number, address, self.database + offset, scales, bias, factor, square, norm, line)

    def row_factors(self, scales: Int64, row: Uint32, when: Boolean) -> tuple[Float32, ...]:
        """The scale of an 8-bit row. Entries are rounded as in `dequantize`, so that a row is at 0 from itself."""
        if self.item_bytes > 1:
            return ()
        return (ptx.load("global.nc", scales + Int64(row) * 4, Float32, when=when & (self.scales != 0), otherwise=1),)

    def score(self, query: Query, row: Uint32, when: Boolean) -> Float32:
        """The exact score of a row of the database, without the bias. The row is read only if `when` is true."""
        q = Vector(query.address)
        x = Vector(query.database + Int64(row) * Int64(self.row_pitch), self.row_factors(query.scales, row, when))
        totals = _totals(self, q, x, when)
        if self.metric != "cosine":
            return 0.0 - totals[0] if self.metric == "l2" else totals[0]
        # The whole warp sums again if one of its lane groups must. The others' factors are 1, which changes no bit.
        row_factor = range_factor(totals[1])
        sum_scaled = functools.partial(_totals, self, q.times(query.factor), x.times(row_factor), when)
        product, row_square = replace_if_any(when & ((query.factor != 1.0) | (row_factor != 1.0)), totals, sum_scaled)
        return cosine_of(product, row_square, query.square)

    def key(self, score: Float32, bias_bits: Uint32 | None) -> Uint32:
        """The key of a score with its bias, or 0 if knn may not return the row, because of its mask or of NaN."""
        is_masked = Boolean(False)
        if self.bias:
            value = self.bias.to_float(bias_bits)
            score = self.bias.add_to(score, value)
            is_masked = is_filtered(value)
        key = ptx.key_of(_without_negative_zero(score))
        return ptx.select(is_masked | is_nan(score), 0, key) if self.metric in KNN_METRICS else key

    def rank(self, query: Query, row: Uint32, when: Boolean, threshold: Uint64) -> Uint64:
        """Scores a row with its bias. Gives its rank if that reaches `threshold` and it may be returned, or else 0."""
        when &= row < self.n
        bias_bits = self.bias.fetch(query.bias, row) if self.bias else None
        rank = rank_of(self.key(self.score(query, row, when), bias_bits), row)
        when &= rank >= threshold
        if self.metric in KNN_METRICS:
            when &= ballot_lane_group(is_excluded(self, query.number, row, when, LANES_PER_ROW)) == 0
        return ptx.select(when, rank, 0)

    def _bound_by_line(self, query: Query, approximate: Float32) -> Uint32:
        """The bound in index_queries.py. It allows for the rounding of the approximate score, and rounds upward."""
        unrounded = ptx.fma(ptx.magnitude(approximate), Float32(2.0**-22), approximate)
        max_score = ptx.compute("fma.rp.f32 $0, $1, $2, $3;", Float32, unrounded, *query.line)
        if self.metric == "l2":
            max_score = ptx.select(max_score > 0.0, 0.0, max_score)
        key = ptx.key_of(_without_negative_zero(max_score))
        return ptx.select(is_filtered(approximate) | is_nan(query.square), 0, key)

    def bound(self, query: Query, approximate: Float32, max_square: Float32, threshold: Uint64) -> Uint32:
        """An upper bound on the exact keys of a chunk's rows whose approximate score is at most `approximate`.

        `max_square` is the largest squared norm in the chunk. The bound need not cover rows that cannot reach
        `threshold`.
        """
        if query.line:
            return self._bound_by_line(query, approximate)
        norm = _root(max_square + _UNDERFLOW)
        if self.metric == "l2":  # A row whose norm is above `max_norm` cannot reach the threshold.
            max_norm = query.norm + _root(0.0 - score_of_rank(threshold))
            max_norm = max_norm * (self.rounding + 1.001) + math.sqrt(_UNDERFLOW)
            norm = ptx.select((max_norm < math.sqrt(LARGEST_SQUARE) / 2) & ~(norm <= max_norm), max_norm, norm)
        if self.database_dtype == "float16":
            norm = _root(norm * norm + Float32(self.d) * _FLOAT16_SUBNORMAL)
        norm_product, square = query.norm * norm, query.square
        if self.metric == "l2":
            min_distance = (
                square - 2.0 * (approximate + self.error * norm_product) - self.rounding * (square + norm * norm)
            )
            max_score = ptx.select(min_distance < 0.0, 0.0, 0.0 - min_distance)
        elif self.metric == "cosine":
            max_score = ptx.select(query.norm == 0.0, 0.0, approximate * inverse_root(square) + self.error)
        else:
            magnitude = ptx.magnitude(approximate)
            is_rounded_away = (norm_product < magnitude * 2.0**-27) | (norm_product == 0.0)
            max_score = ptx.select(
                is_rounded_away, approximate, approximate + (self.error * norm_product + magnitude * 2.0**-22)
            )
        key = ptx.key_of(_without_negative_zero(max_score))
        if self.metric not in KNN_METRICS:
            return ptx.select(norm_product < math.inf, key, ~Uint32(0))
        key = ptx.select(norm_product < math.inf, ptx.select(is_filtered(approximate), 0, key), ~Uint32(0))
        return ptx.select(is_nan(square), 0, key)


def _without_negative_zero(x: Float32) -> Float32:
    """Turns -0 into +0, and every NaN into the positive one, so that equal scores have equal keys."""
    return ptx.compute("add.rn.f32 $0, $1, 0f00000000;", Float32, x)


def _accumulate(scorer: Scorer, *arguments: Any) -> list[Any]:
    """Hides a method call, which the compiler would take for a change to `scorer` if it stood in a loop."""
    return scorer.accumulate(*arguments)


@cute.jit
def _partial_sums(
    scorer: Scorer, query: Vector, row: Vector | None, when: Boolean, sums: list[Float32]
) -> list[Float32]:
    """Adds this lane's terms of a whole row to its partial sums. The order of summing depends on the width alone."""
    per_load, start, end = scorer.entries_per_load, Uint32(0), ptx.select(ptx.warp_any(when), scorer.d, 0)
    while start < end:
        sums = _accumulate(scorer, query, row, start + ptx.lane() % LANES_PER_ROW * per_load, when, sums)
        start += _LOADS_IN_FLIGHT * LANES_PER_ROW * per_load
    return sums


def _totals(scorer: Scorer, query: Vector, row: Vector | None, when: Boolean) -> list[Float32]:
    """Sums over all entries, and gives each lane of the group the same results.

    Without a row, the one result is the query's squared norm. With one, it is their squared distance for L2 and
    otherwise their product, which for a cosine is followed by the row's squared norm.
    """
    count = 2 if row and scorer.metric == "cosine" else 1
    sums = _partial_sums(scorer, query, row, when, [Float32(0)] * count)
    return [reduce_lane_group(Float32.__add__, total) for total in sums]


@cute.jit
def replace_if_any(condition: Boolean, values: list[Float32], compute: Callable[[], list[Float32]]) -> list[Float32]:
    """Gives `values`, or the result of `compute`, which the whole warp runs, if the condition holds in any lane."""
    if ptx.warp_any(condition):
        values = compute()
    return values


@cute.jit
def is_excluded(scorer: Scorer, query: Uint32, row: Uint32, when: Boolean, lanes: int) -> Boolean:
    """Whether a row is in this lane's share of a query's excluded indices, which so many lanes divide among them."""
    index_bytes = Int64(scorer.exclude_bytes)
    first, is_found = scorer.exclude + Int64(query) * Int64(scorer.excluded) * index_bytes, Boolean(False)
    entry, end = ptx.lane() % lanes, ptx.select(when, scorer.excluded, 0)
    while entry < end:
        address = first + Int64(entry) * index_bytes
        high_word = ptx.load("global.nc", address + 4, when=index_bytes == 8)
        is_found |= (ptx.load("global.nc", address) == row) & (high_word == 0)
        entry += lanes
    return is_found


def ballot_lane_group(condition: Boolean) -> Uint32:
    """A mask with a bit for each lane of this lane's group, which is set where the condition holds."""
    return ptx.ballot(condition) >> ptx.lane() // LANES_PER_ROW * LANES_PER_ROW & (1 << LANES_PER_ROW) - 1


class QuerySummaries(NamedTuple):
    """The addresses of one query's results from the first pass. Each array has an entry for every chunk."""

    maxima: Int64
    runners_up: Int64
    max_squares: Int64  # the largest squared norm of the chunk's rows


def summaries_of_query(summaries: SummaryTables, query: Uint32) -> QuerySummaries:
    maxima, row_bytes = summaries.maxima, summaries.maxima.columns * 4
    offset, batch = Int64(query) * row_bytes, Int64(query // Uint32(maxima.rows))
    return QuerySummaries(maxima.address + offset, summaries.runners_up + offset, summaries.longest + batch * row_bytes)


def write_winner(winners: Winners, metric: str | None, place: Int64, rank: Uint64, when: Boolean) -> None:
    """Stores a rank's score and index as entry `place` of the results. A rank of zero marks an empty slot."""
    score, index = ptx.select(rank == 0, -math.inf, score_of_rank(rank)), index_of_rank(rank)
    ptx.store("global", winners.scores + place * 4, 0.0 - score if metric == "l2" else score, when=when)
    store_index(winners.indices + place * winners.index_bytes, index, winners.index_bytes == 8, when)
