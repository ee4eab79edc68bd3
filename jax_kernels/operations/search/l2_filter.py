"""The steps by which the plain L2 search ranks rows by a product, and still gives distances from differences.

`|q|^2 + |r|^2 - 2 q.r` loses what cancels, but its error has a bound. Less that bound it is a lower bound on the
distance. The rows with the least lower bounds are a query's candidates, and only their distances are computed. If the
k-th least of those is below the last candidate's lower bound, it is below every other row's too, and the result is
proven. Any other query is searched again, by differences from all rows.

The bound: with u = 2**-24, float32 sums d terms in any order to within d u of the sum of their magnitudes, or 2 d u if
it truncates, as tensor cores do. So the two norms are off by at most d u (|q|^2 + |r|^2) in all, and twice the product
by at most 4 d u |q| |r|, which is no more than 2 d u (|q|^2 + |r|^2).

So that rows far from the origin keep a tight bound, both sides are first moved by a point that lies among the rows, and
q and r are what remains. That rounds each entry, which changes the distance by at most 4 u (|q|^2 + |r|^2).
"""

import math
from collections.abc import Callable

from jax_kernels.kernels.gemm.planning.dense import size_or_default
from jax_kernels.operations.core.arrays import widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.operations.search import blocks
from jax_kernels.operations.search.definition import KnnOperands
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor, is_one

UNPROVEN = -2  # in place of all of a query's indices

# The error for each term of a sum, relative to the two squared norms. It is 4 u, where the bound needs 3 u.
_ERROR_PER_TERM = 2.0**-22
# The steps before and after the sums count as this many more terms.
_FURTHER_TERMS = 10
# A squared norm counts as at least this, which covers what underflows. Tensor cores align a product of a subnormal
# float16 as if that were 2**-14, and so lose more.
_LEAST_NORM, _LEAST_FLOAT16_NORM = 2.0**-100, 2.0**-26
# While both squared norms are below this, nothing overflows. A longer vector rules nothing out.
_GREATEST_NORM = 2.0**124
# A query has half as many candidates again as k, and this many more. That leaves a gap far wider than the error,
# unless the rows are near copies, or lie in tight clusters that are far apart.
_SPARE_CANDIDATES = 16
# Gathering a row costs several times as much as reading it in a block, so the candidates must be a small share.
_MIN_ROWS_PER_CANDIDATE = 16
# Fused differences of rows up to this wide cost less than storing their products.
_MAX_FUSED_WIDTH = 8
# Fewer differences than this take less time than the filter's further steps, and its wait for the device.
_MIN_DIFFERENCES = 1 << 21
# Queries are searched again in groups of at least this many, which share a read of the database.
_MIN_REDONE_QUERIES = 32


def candidate_count(k: int) -> int:
    return k + k // 2 + _SPARE_CANDIDATES


def is_worthwhile(xp: Backend, x: KnnOperands, k: Extent) -> bool:
    """Whether ranking the rows by a product first takes less time than computing all differences."""
    n, d = x.database.shape[-2:]
    if not all(isinstance(size, int) for size in (n, d, k)):
        return False
    is_wide = d > (_MAX_FUSED_WIDTH if xp.conventions.fuses_steps else 0)
    differences = math.prod(map(size_or_default, x.queries.shape)) * n
    return bool(is_wide and differences >= _MIN_DIFFERENCES and n >= _MIN_ROWS_PER_CANDIDATE * candidate_count(k))


def centre(xp: Backend, rows: Tensor) -> Tensor:
    """The median of three rows in each entry, so that one stray row does not move it. It is always finite."""
    chosen = (rows[..., i * rows.shape[-2] // 4 :, :][..., :1, :] for i in (1, 2, 3))
    a, b, c = (xp.where(row == row, row, math.inf) for row in chosen)
    low, high = xp.where(a < b, a, b), xp.where(a < b, b, a)
    median = xp.where(c < low, low, xp.where(c < high, c, high))
    return xp.where(abs(median) < math.inf, median, 0)


def ranking_keys(
    xp: Backend, queries: Tensor, rows: Tensor, is_allowed: Tensor, product: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """For each query and row, minus a lower bound on their squared distance, or -inf if the row may not be returned."""
    dtype = dtypes.of(queries)
    if not (xp.is_on_accelerator() and dtype == dtypes.of(rows) and dtype in ("bfloat16", "float16")):
        rows = widened(xp, rows)
        origin = centre(xp, rows)
        queries, rows = widened(xp, queries) - origin, rows - origin
    error = (queries.shape[-1] + _FURTHER_TERMS) * _ERROR_PER_TERM
    least_norm = _LEAST_FLOAT16_NORM if dtypes.of(queries) == "float16" else _LEAST_NORM

    def share_of_key(x: Tensor) -> tuple[Tensor, Tensor]:
        """Gives what each vector adds to its keys, and whether it is free of NaN."""
        norm = xp.cast((widened(xp, x) ** 2).sum(-1), "float32")
        return xp.where(norm < _GREATEST_NORM, error * (norm + least_norm) - norm, math.inf), norm == norm

    (of_query, is_query_valid), (of_row, is_row_valid) = share_of_key(queries), share_of_key(rows)
    keys = 2 * xp.cast(product(queries, rows), "float32") + of_query[..., :, None] + of_row[..., None, :]
    is_allowed = is_query_valid[..., :, None] & is_row_valid[..., None, :] & is_allowed
    return xp.where(is_allowed, xp.where(keys == keys, keys, math.inf), -math.inf)


def _take_rows(xp: Backend, database: Tensor, positions: Tensor) -> Tensor:
    """Rows of the database, in float32 at least. XLA's CPU backend would widen all of it to gather narrow floats."""
    dtype, positions = dtypes.of(database), xp.cast(positions, "int64")[..., None]
    is_narrow = not isinstance(database, QuantizedLeaves) and dtypes.is_float(dtype) and dtypes.bits(dtype) in (8, 16)
    if is_narrow and not xp.is_on_accelerator():
        return widened(xp, xp.bitcast(xp.take(xp.bitcast(database, f"int{dtypes.bits(dtype)}"), positions, -2), dtype))
    return widened(xp, xp.take(database, positions, -2))


def distances(xp: Backend, queries: Tensor, database: Tensor, candidates: Tensor) -> Tensor:
    """The squared distances from queries [..., m, d] to their candidates [..., m, c], a block of those at a time."""
    (*batch, m, count), d = candidates.shape, queries.shape[-1]
    query_count = math.prod(size_or_default(size) for size in (*batch, m))
    steps = -(-count // max(1, blocks.BLOCK_ELEMENTS // (query_count * d)))
    size, wide_queries = -(-count // steps), widened(xp, queries)[..., None, :]

    def of_some(positions: Tensor) -> Tensor:
        rows = _take_rows(xp, database, positions.reshape(*batch, m * size)).reshape(*batch, m, size, d)
        return xp.cast(xp.sum_of_squares(wide_queries - rows), "float32")

    def step(number: Tensor, found: Tensor) -> Tensor:
        axis = len(batch) + 1
        return xp.with_block(found, of_some(xp.block(candidates, number * size, size, axis)), number * size, axis)

    return of_some(candidates) if steps == 1 else xp.loop(0, steps, step, xp.zeros(candidates.shape, "float32"))


def with_unproven_redone(
    xp: Backend, x: KnnOperands, results: Results, search: Callable[[KnnOperands], Results]
) -> Results:
    """Replaces the results of the unproven queries by those of `search`. Its time follows their number."""
    *batch, m, _ = results[1].shape
    is_unproven = (results[1][..., 0] == UNPROVEN).reshape(math.prod(batch), m).sum(0) > 0
    order = xp.cast(xp.argsort(xp.cast(~is_unproven, "int32")), "int64")
    most = max(_MIN_REDONE_QUERIES, blocks.BLOCK_ELEMENTS // max(*x.database.shape[-2:]))
    size = xp.smaller(m, most)

    def step(number: Tensor, results: Results) -> Results:
        positions = xp.block(order, number * most, size, 0).reshape(*[1] * len(batch), size, 1)
        by_query = {"queries": x.queries, "mask": x.mask, "exclude": x.exclude}
        varying = {name: each for name, each in by_query.items() if each is not None and not is_one(each.shape[-2])}
        found = search(x._replace(**{name: xp.take(each, positions, -2) for name, each in varying.items()}))
        earlier = [xp.take(each, positions, -2) for each in results]
        is_replaced = earlier[1] == UNPROVEN
        return [
            xp.put(whole, positions, xp.where(is_replaced, new, old), -2)
            for whole, new, old in zip(results, found, earlier, strict=True)
        ]

    return xp.repeat((is_unproven.sum() + most - 1) // most, (m + most - 1) // most, step, list(results))
