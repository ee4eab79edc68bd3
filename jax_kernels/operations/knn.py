"""knn: each query's k nearest rows, by squared L2 distance, cosine or dot product."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jax_kernels.kernels.gemm.planning.dense import known
from jax_kernels.operations import checks, search, search_derivatives, top_k
from jax_kernels.operations.matmul import wide
from jax_kernels.operations.operation import Gradients, Operation, Plan, Pullback, Results, present, total
from jax_kernels.operations.search_derivatives import Chosen
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shard, Tensor, is_empty

METRICS = ("l2", "cosine", "dot")
# While rows are ranked, -inf marks those that may not be returned, and this stands in for a score of -inf.
_LOWEST = float(np.finfo(np.float32).min)
_DIGIT_BITS = 24  # of an integer that float32 holds exactly
_PLACES = (2 * _DIGIT_BITS, _DIGIT_BITS, 0)


class Operands(NamedTuple):
    queries: Tensor
    database: Tensor
    mask: Tensor = None
    exclude: Tensor = None
    norms: Tensor = None


class Options(NamedTuple):
    k: int
    metric: str = "l2"
    like_torch: bool = False


def _check_k(xp: Backend, k: Extent, n: Extent) -> None:
    if not xp.holds(k >= 0):
        raise ValueError(f"k must be 0 or more, got {k}")
    checks.k_among(xp, 0, n)


def _check(xp: Backend, x: Operands, k: int, metric: str) -> Options:
    n, queries = search.check_operands(x.queries, x.database), x.queries.shape[:-1]
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(METRICS)}, got {metric!r}")
    if x.mask is not None:
        if dtypes.of(x.mask) != "bool":
            raise TypeError(
                f"mask must be boolean, and true for the rows that may be returned, got {dtypes.of(x.mask)}"
            )
        checks.for_queries(x.mask, "mask", queries, "n", n)
    if x.exclude is not None:
        checks.integers(x.exclude, "exclude")
        checks.for_queries(x.exclude, "exclude", queries, "e", x.exclude.shape[-1] if x.exclude.shape else 1)
    checks.real(x.norms, "norms")
    if x.norms is not None and tuple(x.norms.shape) != (n,):
        raise ValueError(f"norms must be the rows' squared norms, [n] = ({n},), got shape {tuple(x.norms.shape)}")
    _check_k(xp, k := k if xp.like_torch and xp.is_symbolic(k) else checks.integer(k, "k"), n)
    return Options(k, metric, xp.like_torch)


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    if x.exclude is not None and dtypes.of(x.exclude) not in ("int32", "int64"):
        x = x._replace(exclude=xp.cast(x.exclude, "int64"))
    if x.exclude is not None and is_empty(x.exclude.shape[-1:]):
        x = x._replace(exclude=None)
    return search.arrange(xp, operation, x, options)


def _plan(types: Operands, options: Options, devices: int) -> Plan | str:
    """The proof allows for no more than float32's rounding in the norms, and for cosines not even for underflow."""
    takes_norms = types.norms and types.norms.dtype in ("float32", "float64") and options.metric != "cosine"
    named = present(types if takes_norms else types._replace(norms=None))
    named = {"bias" if name == "mask" else name: x for name, x in named.items()}
    return search.plan(named, options, options.metric, "mask")


def _ranking(xp: Backend, scores: Tensor, is_allowed: Tensor, metric: str) -> Tensor:
    """Numbers whose top k are the best scores that are allowed, with -inf for all others."""
    scores = xp.where(scores == 0, 0, -scores if metric == "l2" else scores)
    return xp.where(is_allowed & (scores == scores), scores.clip(_LOWEST), -math.inf)


def _filled(xp: Backend, options: Options, best: Results) -> Results:
    """The results from the top of `_ranking`, which may be shorter than they are."""
    ranked, indices = best
    if (lacking := options.k - ranked.shape[-1]) != 0:
        ranked = xp.concatenate([ranked, xp.zeros((*ranked.shape[:-1], lacking), "float32") - math.inf], -1)
        indices = xp.concatenate([indices, xp.zeros((*indices.shape[:-1], lacking), dtypes.of(indices))], -1)
    scores = xp.where(ranked <= _LOWEST, -math.inf, ranked)
    return [abs(scores) if options.metric == "l2" else scores, xp.where(ranked == -math.inf, -1, indices)]


def _is_wide_integer(x: Tensor) -> bool:
    return dtypes.is_integer(dtypes.of(x)) and dtypes.bits(dtypes.of(x)) > _DIGIT_BITS


def _digits(xp: Backend, x: Tensor) -> dict[int, Tensor]:
    """Floats that add up to x exactly, by the place of their lowest bit. A float counts as one highest digit."""
    if not _is_wide_integer(x):
        return {_PLACES[0]: wide(xp, x)}
    bits = dtypes.bits(dtypes.of(x))
    signed = xp.bitcast(x, f"int{bits}")
    magnitude, sign = (signed, 1) if dtypes.of(x).startswith("u") else (abs(signed), xp.where(signed < 0, -1, 1))
    masks = {place: 2 ** min(_DIGIT_BITS, bits - place) - 1 for place in _PLACES if place < bits}
    return {place: xp.cast(sign * (magnitude >> place & mask), "float32") * 2.0**place for place, mask in masks.items()}


def _integer_distances(xp: Backend, queries: Tensor, rows: Tensor) -> Tensor:
    """float32 would round wide integers, and make near ones equal. So they are subtracted a digit at a time.

    The highest digits go first, so that what cancels does so exactly.
    """
    left, right = _digits(xp, queries[..., :, None, :]), _digits(xp, rows[..., None, :, :])
    return (total(left.get(place, 0) - right.get(place, 0) for place in _PLACES) ** 2).sum(-1)


def plain(
    xp: Backend, x: Operands, options: Options, product: search.Pairwise, distances: search.Pairwise, depth: int = 1
) -> Results:
    """`distances` holds `depth` entries for each one that it gives."""
    has_wide_integers = _is_wide_integer(x.queries) or _is_wide_integer(x.database)
    if has_wide_integers:  # torch stores each digit's differences.
        depth = 4 * max(1, known(x.queries.shape[-1]))

    def scores(part: Operands, start: Tensor) -> Tensor:
        pair, size = (wide(xp, each) for each in part[:2]), part.database.shape[-2]
        if options.metric == "cosine":
            found = product(*(search.unit(xp, each)[0] for each in pair)).clip(-1, 1)
        elif options.metric == "dot":
            found = product(*part[:2])
        else:
            found = _integer_distances(xp, *part[:2]) if has_wide_integers else distances(*pair)
        is_allowed = True if part.mask is None else part.mask
        if part.exclude is not None:
            places = part.exclude.clip(-1) - start
            hits = xp.cast((places >= 0) & (places < size), "float32")
            is_allowed = is_allowed & (xp.scatter(hits, xp.cast(places.clip(0, size - 1), "int64"), -1, size) == 0)
        return _ranking(xp, xp.cast(found, "float32"), is_allowed, options.metric)

    finish = functools.partial(_filled, xp, options)
    if x.database.shape[-2] == 0:
        return finish([xp.zeros((*each.shape[:-1], 0), each.dtype) for each in KNN.results(x, options)])
    return search.in_blocks(xp, KNN, x, options, scores, depth if options.metric == "l2" else 1, finish)


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Each device searches its own rows of the database, and only its k candidates travel."""
    if shard.count("n") == 1:
        return xp.call(KNN, part, options)
    first = shard.index("n") * part.database.shape[-2]
    own = part if part.exclude is None else part._replace(exclude=part.exclude.clip(-1) - first)
    scores, indices = xp.call(KNN, own, options)
    scores, indices = (shard.gather(each, "n") for each in (scores, xp.where(indices < 0, -1, indices + first)))
    ranking = top_k.Operands(_ranking(xp, scores, indices >= 0, options.metric))
    _, places = xp.call(top_k.TOP_K, ranking, top_k.Options(options.k))
    return [xp.take(each, places, -1) for each in (scores, indices)]


def _chosen(x: Operands, indices: Tensor, cotangent: Tensor = None) -> Chosen:
    return Chosen(x.queries, x.database, indices.clip(0), indices >= 0, cotangent)


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """The norms only speed up the search, so nothing depends on them."""
    scores, indices = xp.call(KNN, x, options)
    if is_empty(x.database.shape):
        return [scores, indices], [None, None]
    return [scores, indices], [search_derivatives.tangent(xp, _chosen(x, indices), options.metric, dots), None]


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    chosen, wanted = _chosen(x, pullback.results[1], pullback.cotangents[0]), pullback.wanted
    found = {} if is_empty(x.database.shape) else search_derivatives.gradients(xp, chosen, options.metric, wanted)
    return {name: found[name] if name in found else xp.zeros(getattr(x, name).shape, "float32") for name in wanted}


KNN = Operation(
    name="knn",
    operands=Operands,
    options=Options,
    check=_check,
    indices=("exclude",),
    recheck=lambda xp, x, options: _check_k(xp, options.k, x.database.shape[-2]),
    arrange=_arrange,
    axes="queries: m d, database: n d, mask: m n, exclude: m e, norms: 1 n -> m k, m k",
    dtypes=lambda operands, options: ("float32", top_k.index_dtype(options.like_torch)),
    plan=_plan,
    split="n ... m",
    merge=_merge,
    separable=lambda x, options: "m",
    work=lambda x, sizes: sizes["m"] * sizes["n"] * sizes["d"],
    tangent=_tangent,
    backward=_backward,
    saves=("queries", "database", 1),
)
