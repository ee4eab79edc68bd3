"""Prepares the queries for the first pass over an Index's narrow copy. This is the proof of that filter.

A warp serves one query q. It writes a float16 vector p for the first pass, and a slope A and an offset B, so that a row
whose approximate score is at most a has an exact score (exact.py) of at most `A a + B`. All later steps are knn's.

The index has a centre c, a unit t and a ratio eps, which affect only the time. A row x stands for the vector
y = (x - c) / t, where x is first normalised for cosines, and t is 1 but for L2. The copy holds a scale s and narrow
entries v, with s v near y. Let u = 2**-24, `rounding` = (4 d + 256) u, and |p|' = sqrt(|p|**2 + d 2**-20).

1. Rounding p to float16 moves it by at most 2**-11 |p| + 2**-25 sqrt(d), which is under `QUERY_ERROR` |p|'. By steps 2
   and 5 in exact.py, the tensor cores lose at most 2.5 d u |p|' (|v| + 1). The rest of `rounding` covers the roundings
   in y and p, and those of an exact product. So the first pass's product is within |p|' r of p.y, where r is the row's
   radius, |y - s v| + (`QUERY_ERROR` + `rounding`) s (|v| + 1). operations/index/scan.py measures it.
2. The approximate score a is that product plus the row's term, which has r in it. So each row pays for its own error.
3. Dot product: p is q scaled to a length |p|' of at most 1024, and the term is 1024 r. As q.x = q.c + q.y, A undoes the
   scaling, and B is q.c + `rounding` |q| |c|. A cosine has both over |q|, and one more `rounding` in B.
4. L2: p = (q - c) / t. As |p|' r <= (eps |p|'**2 + r**2 / eps) / 2, the term is (r**2 / eps - |y|**2) / 2, and the
   distance is at least t**2 (|p|**2 - eps |p|'**2 - 2 a). Both squared norms count as `rounding` less, which covers
   their own sums and that of the distance. The bound is tightest where r is near eps |p|.
5. Margins far above 2**-126 in r, in the term and in B cover underflow. Nothing overflows while the entries of y, c and
   q are at most 2**50, and those of p at most 2**15. A query that is past its limit, or tiny, has B = inf, so all rows
   are scored for it. A row that is past its limit has a term of inf, except in L2, where it is far from every query
   that has a bound.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.search.planning.arguments import IndexQueriesArguments
from jax_kernels.kernels.search.planning.index_queries import LARGEST_ENTRY, LARGEST_QUERY_ENTRY, QUERY_LENGTH

_WARPS = 4
# A lane loads this many pairs of entries before it uses any.
_PAIRS_IN_FLIGHT = 4
_ENTRIES_PER_STEP = 64 * _PAIRS_IN_FLIGHT
# The places of the unit and the ratio in an index's frame, counted from the end of its centre.
_UNIT, _RATIO = 0, 1


class _Sums(NamedTuple):
    """What a warp finds in a query's vector z, which is p for L2, and otherwise q."""

    peak: Float32  # the largest magnitude of an entry
    square: Float32
    with_centre: Float32  # z.c
    centre_square: Float32


class _Line(NamedTuple):
    """A query's slope A and offset B, which hold only if it `is_bounded`."""

    is_bounded: Boolean
    factor: Float32  # It turns z into p.
    slope: Float32
    offset: Float32


def _root(x: Float32) -> Float32:
    return ptx.compute("sqrt.rn.f32 $0, $1;", Float32, x)


def _columns(first: Uint32) -> list[Uint32]:
    """This lane's columns in the step that begins at `first`. They come in pairs of neighbours."""
    return [first + 2 * ptx.lane() + (64 * pair + i) for pair in range(_PAIRS_IN_FLIGHT) for i in (0, 1)]


def _frame_number(args: IndexQueriesArguments, place: int) -> Float32:
    """Loads the index's `_UNIT` or its `_RATIO`."""
    return ptx.load("global.nc", args.frame + (args.width + place) * 4, Float32)


@dataclasses.dataclass(frozen=True)
class IndexQueries:
    metric: str

    def _entries(self, args: IndexQueriesArguments, query: Uint32, first: Uint32) -> list[tuple[Float32, Float32]]:
        """This lane's entries of z and of the centre in one step. Those past the width are zeros."""

        def load(address: Int64) -> list[Float32]:
            width = Uint32(args.width)
            return [ptx.load("global.nc", address + Int64(x) * 4, Float32, when=x < width) for x in _columns(first)]

        pairs = list(zip(load(args.queries + Int64(query) * args.width * 4), load(args.frame), strict=True))
        if self.metric != "l2":
            return pairs
        inverse_unit = 1.0 / _frame_number(args, _UNIT)
        return [((q - c) * inverse_unit, c) for q, c in pairs]

    def _add_step(
        self, args: IndexQueriesArguments, query: Uint32, first: Uint32, sums: list[Float32]
    ) -> list[Float32]:
        for z, c in self._entries(args, query, first):
            peak = ptx.nan_maximum(sums[0], ptx.magnitude(z))
            sums = [peak, ptx.fma(z, z, sums[1]), ptx.fma(z, c, sums[2]), ptx.fma(c, c, sums[3])]
        return sums

    def _line(self, args: IndexQueriesArguments, of_lane: list[Float32]) -> _Line:
        """Reduces the lanes' `_Sums`, and computes the query's line as steps 3 to 5 of the proof describe."""
        peak = ptx.reduce_lanes(ptx.nan_maximum, of_lane[0])
        sums = _Sums(peak, *(ptx.reduce_lanes(Float32.__add__, x) for x in of_lane[1:]))
        if self.metric == "l2":
            unit, ratio = _frame_number(args, _UNIT), _frame_number(args, _RATIO)
            offset = (ratio + 2.0 * args.rounding - 1.0) * sums.square + ratio * Float32(args.width) * 2.0**-19
            return _Line(
                sums.peak <= LARGEST_QUERY_ENTRY, Float32(1), 2.0 * unit * unit, unit * unit * offset + 2.0**-120
            )
        is_zero, norm = sums.peak == 0.0, _root(sums.square)
        is_bounded = is_zero | ((sums.peak >= 1 / LARGEST_ENTRY) & (sums.peak <= LARGEST_ENTRY))
        slope = norm / (QUERY_LENGTH - 1)
        offset = sums.with_centre + args.rounding * norm * _root(sums.centre_square + 2.0**-100) + 2.0**-120
        factor = 1.0 / slope
        if self.metric == "cosine":
            slope, offset = slope / norm, offset / norm + args.rounding
        return _Line(is_bounded, *(ptx.select(is_zero, 0.0, x) for x in (factor, slope, offset)))

    def _store_step(self, args: IndexQueriesArguments, query: Uint32, first: Uint32, line: _Line) -> None:
        entries = [ptx.select(line.is_bounded, z * line.factor, 0.0) for z, _ in self._entries(args, query, first)]
        for column, word in zip(_columns(first)[::2], ptx.packed("float16", entries), strict=True):
            address = args.scaled + (Int64(query) * args.padded_width + Int64(column)) * 2
            ptx.store("global", address, word, when=column < Uint32(args.padded_width))

    def _store_line(self, args: IndexQueriesArguments, query: Uint32, line: _Line) -> None:
        words = [ptx.select(line.is_bounded, line.slope, 0.0), ptx.select(line.is_bounded, line.offset, math.inf)]
        ptx.store_vector("global", args.lines + Int64(query) * 8, words, when=ptx.lane() == 0)

    @cute.kernel
    def kernel(self, args: IndexQueriesArguments) -> None:
        query = ptx.block() * _WARPS + ptx.warp()
        if query < Uint32(args.count):
            first, sums = Uint32(0), [Float32(0)] * 4
            while first < Uint32(args.width):
                sums = self._add_step(args, query, first, sums)
                first += _ENTRIES_PER_STEP
            first, line = Uint32(0), self._line(args, sums)
            while first < Uint32(args.padded_width):
                self._store_step(args, query, first, line)
                first += _ENTRIES_PER_STEP
            self._store_line(args, query, line)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(IndexQueriesArguments, arguments)
        ptx.name_kernel(self.kernel, f"search_index_queries_{self.metric}")
        blocks = ptx.ceil_div(Uint32(args.count), _WARPS)
        self.kernel(args).launch(grid=(blocks, 1, 1), block=(32 * _WARPS, 1, 1), stream=stream)
