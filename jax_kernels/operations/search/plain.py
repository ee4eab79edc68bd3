"""The plain versions of the two searches, which are also their specification. Each front end brings its own product."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jax_kernels.kernels.gemm.planning.dense import size_or_default
from jax_kernels.operations.core.arrays import total, widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.search import l2_filter
from jax_kernels.operations.search.blocks import search_in_blocks
from jax_kernels.operations.search.definition import (
    KNN,
    MATMUL_TOP_K,
    KnnOperands,
    KnnOptions,
    MatmulTopKOperands,
    MatmulTopKOptions,
)
from jax_kernels.operations.top_k.definition import select
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor

# From queries [..., m, d] and rows [..., n, d], it gives a number for each pair.
Pairwise = Callable[[Tensor, Tensor], Tensor]

# While rows are ranked, -inf marks those that may not be returned, and this stands in for a score of -inf.
_LOWEST = float(np.finfo(np.float32).min)
# A wide integer is cut into digits of this many bits, which float32 holds exactly, at these places from the highest.
_DIGIT_BITS = 24
_PLACES = (2 * _DIGIT_BITS, _DIGIT_BITS, 0)


def with_bias(xp: Backend, scores: Tensor, bias: Tensor) -> Tensor:
    """Adds a bias to float32 scores. A bias of -inf gives -inf, even where the score is NaN or inf."""
    bias = xp.cast(bias, "float32")
    return xp.where(bias == -math.inf, bias, scores + bias)


def matmul_top_k(xp: Backend, x: MatmulTopKOperands, options: MatmulTopKOptions, product: Pairwise) -> Results:
    def scores(part: MatmulTopKOperands, start: Tensor) -> Tensor:
        found = xp.cast(product(part.queries, part.database), "float32")
        return found if part.bias is None else with_bias(xp, found, part.bias)

    return search_in_blocks(xp, MATMUL_TOP_K, x, options, scores)


def normalized(xp: Backend, x: Tensor) -> tuple[Tensor, Tensor]:
    """Gives vectors over their norms, and the norms' inverses. Both are zero for a zero vector. No square overflows."""
    factor = xp.magnitude(x, [-1])
    square = ((x / factor) ** 2).sum(-1)[..., None]
    inverse = xp.where(square > 0, xp.where(square > 0, square, 1) ** -0.5, 0)
    return x / factor * inverse, inverse / factor


def ranking_keys(xp: Backend, scores: Tensor, is_allowed: Tensor, metric: str) -> Tensor:
    """Gives numbers whose top k are the best scores that are allowed, with -inf for all others."""
    scores = xp.where(scores == 0, 0, -scores if metric == "l2" else scores)
    return xp.where(is_allowed & (scores == scores), scores.clip(_LOWEST), -math.inf)


def _neighbours(xp: Backend, options: KnnOptions, best: Results) -> Results:
    """Makes knn's results from the top of `ranking_keys`, which may be shorter than they are."""
    keys, indices = best
    if (lacking := options.k - keys.shape[-1]) != 0:
        keys = xp.concatenate([keys, xp.zeros((*keys.shape[:-1], lacking), "float32") - math.inf], -1)
        indices = xp.concatenate([indices, xp.zeros((*indices.shape[:-1], lacking), dtypes.of(indices))], -1)
    scores = xp.where(keys <= _LOWEST, -math.inf, keys)
    return [abs(scores) if options.metric == "l2" else scores, xp.where(keys == -math.inf, -1, indices)]


def _is_wide_integer(x: Tensor) -> bool:
    return dtypes.is_integer(dtypes.of(x)) and dtypes.bits(dtypes.of(x)) > _DIGIT_BITS


def _digits(xp: Backend, x: Tensor) -> dict[int, Tensor]:
    """Gives floats that add up to x exactly, by the place of their lowest bit. A float counts as one highest digit."""
    if not _is_wide_integer(x):
        return {_PLACES[0]: widened(xp, x)}
    bits = dtypes.bits(dtypes.of(x))
    signed = xp.bitcast(x, f"int{bits}")
    if dtypes.of(x).startswith("u"):
        magnitude, sign = signed, 1
    else:
        magnitude, sign = abs(signed), xp.where(signed < 0, -1, 1)
    masks = {place: 2 ** min(_DIGIT_BITS, bits - place) - 1 for place in _PLACES if place < bits}
    return {place: xp.cast(sign * (magnitude >> place & mask), "float32") * 2.0**place for place, mask in masks.items()}


def _integer_distances(xp: Backend, queries: Tensor, rows: Tensor) -> Tensor:
    """Gives the squared distances of wide integers, which float32 would round until near ones were equal.

    They are subtracted a digit at a time. The highest digits go first, so that what cancels does so exactly.
    """
    left, right = _digits(xp, queries[..., :, None, :]), _digits(xp, rows[..., None, :, :])
    return xp.sum_of_squares(total(left.get(place, 0) - right.get(place, 0) for place in _PLACES))


def _allowed(xp: Backend, part: KnnOperands, start: Tensor) -> Tensor:
    """Whether each query may be given each of a block's rows, which begin at `start`."""
    is_allowed, size = True if part.mask is None else part.mask, part.database.shape[-2]
    if part.exclude is None:
        return is_allowed
    places = part.exclude.clip(-1) - start
    hits = xp.cast((places >= 0) & (places < size), "float32")
    return is_allowed & (xp.scatter(hits, xp.cast(places.clip(0, size - 1), "int64"), -1, size) == 0)


def _by_scoring_all(xp: Backend, x: KnnOperands, options: KnnOptions, score: Pairwise, depth: int = 1) -> Results:
    """Searches by the exact score of every row. Computing one takes `depth` entries of an intermediate array."""

    def keys(part: KnnOperands, start: Tensor) -> Tensor:
        scores = xp.cast(score(part.queries, part.database), "float32")
        return ranking_keys(xp, scores, _allowed(xp, part, start), options.metric)

    def finish(part: KnnOperands, best: Results) -> Results:
        return _neighbours(xp, options, best)

    return search_in_blocks(xp, KNN, x, options, keys, depth, finish, has_empty_slots=True)


def _by_filtering(xp: Backend, x: KnnOperands, options: KnnOptions, product: Pairwise) -> Results:
    """Searches by L2 among each query's candidates. Where that may miss a row, the query's indices are UNPROVEN."""

    def keys(part: KnnOperands, start: Tensor) -> Tensor:
        return l2_filter.ranking_keys(xp, part.queries, part.database, _allowed(xp, part, start), product)

    def finish(part: KnnOperands, candidates: Results) -> Results:
        (bounds, rows), n = candidates, part.database.shape[-2]
        # In the order of their rows, so that the lower index wins a tie. Empty slots come last.
        rows = -select(xp, -xp.cast(xp.where(bounds > -math.inf, rows, n), "int32"), rows.shape[-1])[0]
        rows = xp.cast(rows, options.index_dtype)
        distances = l2_filter.distances(xp, part.queries, part.database, rows.clip(0, n - 1))
        best, places = select(xp, ranking_keys(xp, distances, rows < n, "l2"), options.k)
        scores, indices = _neighbours(xp, options, [best, xp.take(rows, places, -1)])
        is_proven = (bounds[..., -1:] < best[..., -1:]) | (bounds[..., -1:] == -math.inf)
        return [scores, xp.where(is_proven, indices, l2_filter.UNPROVEN)]

    winners = l2_filter.candidate_count(options.k)
    return search_in_blocks(xp, KNN, x, options, keys, finish=finish, winners=winners, has_empty_slots=True)


def knn(
    xp: Backend, x: KnnOperands, options: KnnOptions, product: Pairwise, distances: Pairwise, depth: int = 1
) -> Results:
    """The plain version of knn.

    `distances` gives squared distances from differences, and holds `depth` entries for each one while it does.
    """

    def cosines(*pair: Tensor) -> Tensor:
        return product(*(normalized(xp, widened(xp, each))[0] for each in pair)).clip(-1, 1)

    def dots(*pair: Tensor) -> Tensor:
        if any(dtypes.of(each) == "float16" for each in pair):  # Beside a subnormal, tensor cores drop other products.
            return product(*(widened(xp, each) for each in pair))
        return product(*pair)

    def by_differences(x: KnnOperands) -> Results:
        return _by_scoring_all(xp, x, options, lambda *pair: distances(*(widened(xp, each) for each in pair)), depth)

    if x.database.shape[-2] == 0:
        nothing = [xp.zeros((*each.shape[:-1], 0), each.dtype) for each in KNN.result_types(x, options)]
        return _neighbours(xp, options, nothing)
    if options.metric != "l2":
        return _by_scoring_all(xp, x, options, cosines if options.metric == "cosine" else dots)
    if _is_wide_integer(x.queries) or _is_wide_integer(x.database):
        digit_depth = 4 * max(1, size_or_default(x.queries.shape[-1]))  # torch stores each digit's differences.
        return _by_scoring_all(xp, x, options, functools.partial(_integer_distances, xp), digit_depth)
    if not l2_filter.is_worthwhile(xp, x, options.k):
        return by_differences(x)
    return l2_filter.with_unproven_redone(xp, x, _by_filtering(xp, x, options, product), by_differences)
