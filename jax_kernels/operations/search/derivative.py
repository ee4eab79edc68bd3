"""The derivative of a search's scores, by the queries and by the rows that won."""

import math
from collections.abc import Collection

from jax_kernels.operations.core import rows
from jax_kernels.operations.core.arrays import total
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Gradients, Pullback
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.operations.search import plain
from jax_kernels.operations.search.definition import (
    DERIVATIVE,
    MATMUL_TOP_K,
    KnnOperands,
    KnnOptions,
    MatmulTopKOperands,
    MatmulTopKOptions,
    ScoreOptions,
    Winners,
)
from jax_kernels.runtime.shapes import Tensor, is_empty

_OTHER = {"database": "queries", "queries": "database"}


def _winning_rows(xp: Backend, database: Tensor, indices: Tensor) -> Tensor:
    """Each query's k rows, as [..., m, k, d]."""
    if not isinstance(database, QuantizedLeaves):
        return rows.take_rows(xp, database[..., None, :, :], indices)
    flat = indices.reshape(*indices.shape[:-2], indices.shape[-2] * indices.shape[-1], 1)
    return xp.take(database, flat, -2).reshape(*indices.shape, database.shape[-1])


def _counted(xp: Backend, x: Winners, terms: Tensor) -> Tensor:
    """Gives terms [..., m, k, any] in float32, with zeros for the slots that do not count, even in place of NaN."""
    terms = xp.cast(terms, "float32")
    return terms if x.is_counted is None else xp.where(x.is_counted[..., None], terms, 0)


def _slopes(xp: Backend, x: Winners, metric: str, names: Collection[str]) -> dict[str, Tensor]:
    """Gives each score's derivative by its query, by its row, or by both. They broadcast to [..., m, k, d]."""

    def side(name: str) -> Tensor:
        found = x.queries[..., None, :] if name == "queries" else _winning_rows(xp, x.database, x.indices)
        return _counted(xp, x, found)

    if metric == "dot":
        return {name: side(_OTHER[name]) for name in names}
    sides, inverses = {name: side(name) for name in _OTHER}, {}
    if metric == "l2":
        return {name: 2 * (sides[name] - sides[_OTHER[name]]) for name in names}
    for name in _OTHER:
        sides[name], inverses[name] = plain.normalized(xp, sides[name])
    cosine = (sides["queries"] * sides["database"]).sum(-1)[..., None]
    return {name: (sides[_OTHER[name]] - cosine * sides[name]) * inverses[name] for name in names}


def scores_jvp(xp: Backend, x: Operands, options: ScoreOptions) -> Results:
    tangents = {}
    if x.queries_tangent is not None:
        tangents["queries"] = x.queries_tangent[..., None, :]
    if x.database_tangent is not None:
        tangents["database"] = _winning_rows(xp, x.database_tangent, x.indices)
    slopes = _slopes(xp, x, options.metric, tangents)
    return [total((slope * _counted(xp, x, tangents[name])).sum(-1) for name, slope in slopes.items())]


def scores_vjp(xp: Backend, x: Operands, options: Options) -> Results:
    types, axes = DERIVATIVE.vjp.result_types(x, options), DERIVATIVE.vjp.labels(x, options)
    leading, rank = [axes.sizes[label] for label in axes.operands["indices"][:-1]], len(axes.batch)

    def flat(name: str, each: Tensor) -> Tensor:
        last = axes.sizes[axes.operands[name][-1]]  # torch.compile fails on a cotangent's size if the data decides it.
        return xp.broadcast(each, (*leading, last)).reshape(*leading[:rank], math.prod(leading[rank:]), last)

    x = x._replace(**{name: flat(name, each) for name, each in present(x).items() if name != "database"})
    g, slopes = _counted(xp, x, x.scores_cotangent[..., None]), _slopes(xp, x, options.metric, options.wanted)

    def gradient(name: str) -> Tensor:
        terms = g * slopes[name]
        if name == "queries":
            return terms.sum(-2)
        return xp.call(rows.SUM_ROWS, rows.SumOperands(terms, x.indices), rows.SumOptions(axes.sizes["n"], 1))[0]

    return [
        gradient(name).reshape(like.shape) if name in slopes else xp.zeros(like.shape, like.dtype)
        for name, like in zip(DERIVATIVE.differentiable, types, strict=True)
    ]


def _tangent(xp: Backend, winners: Winners, metric: str, tangents: Operands) -> Tensor:
    """Gives the scores' tangent from those of a search's operands, or None for zero."""
    if tangents.queries is None and tangents.database is None:
        return None
    return DERIVATIVE.tangents(xp, winners, ScoreOptions(metric), (), tangents)[0]


def _gradients(xp: Backend, winners: Winners, metric: str, pullback: Pullback) -> dict[str, Tensor]:
    """Gives the gradients of those of the queries and the database that are wanted."""
    if not (wanted := tuple(name for name in DERIVATIVE.differentiable if name in pullback.wanted)):
        return {}
    return dict(
        DERIVATIVE.gradients(xp, winners, ScoreOptions(metric), (), Pullback(wanted, pullback.cotangents[:1], ()))
    )


def _matmul_top_k_winners(xp: Backend, x: MatmulTopKOperands, indices: Tensor) -> Winners:
    """Gives the chosen rows. One whose bias is -inf does not count, since its score depends only on that bias."""
    is_counted = None if x.bias is None else xp.cast(xp.take(x.bias, indices, -1), "float32") != -math.inf
    return Winners(x.queries, x.database, indices, is_counted)


def matmul_top_k_jvp(
    xp: Backend, x: MatmulTopKOperands, options: MatmulTopKOptions, tangents: MatmulTopKOperands
) -> tuple[Results, Results]:
    """Gives the results and their tangents. The bias is gathered in float32, so that the transpose adds in it."""
    (scores, indices), of_bias = xp.call(MATMUL_TOP_K, x, options), None
    if tangents.bias is not None:
        of_bias = rows.take_rows(xp, xp.cast(tangents.bias, "float32")[..., None], indices)[..., 0]
    of_product = _tangent(xp, _matmul_top_k_winners(xp, x, indices), "dot", tangents)
    return [scores, indices], [total([of_product, of_bias]), None]


def matmul_top_k_vjp(xp: Backend, x: MatmulTopKOperands, options: MatmulTopKOptions, pullback: Pullback) -> Gradients:
    g, indices = pullback.cotangents[0], pullback.results[1]
    found = _gradients(xp, _matmul_top_k_winners(xp, x, indices), "dot", pullback)
    if "bias" in pullback.wanted:
        found["bias"] = rows.sum_rows(xp, g[..., None], indices, x.bias[..., None])[..., 0]
    return found


def _knn_winners(x: KnnOperands, indices: Tensor) -> Winners:
    return Winners(x.queries, x.database, indices.clip(0), indices >= 0)


def knn_jvp(
    operation: Operation, xp: Backend, x: KnnOperands, options: KnnOptions, tangents: KnnOperands
) -> tuple[Results, Results]:
    """Gives the results of knn or of an index's search, and their tangents. Nothing depends on the norms."""
    scores, indices = xp.call(operation, x, options)
    if is_empty(x.database.shape):
        return [scores, indices], [None, None]
    return [scores, indices], [_tangent(xp, _knn_winners(x, indices), options.metric, tangents), None]


def knn_vjp(xp: Backend, x: KnnOperands, options: KnnOptions, pullback: Pullback) -> Gradients:
    found = {}
    if not is_empty(x.database.shape):
        found = _gradients(xp, _knn_winners(x, pullback.results[1]), options.metric, pullback)
    zeros = {name: xp.zeros(getattr(x, name).shape, "float32") for name in pullback.wanted if name not in found}
    return found | zeros
