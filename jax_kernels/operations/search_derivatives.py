"""The derivative of a search's scores by the queries and by the rows that were chosen, as two operations.

Neither has a kernel. They are operations so that, on a mesh, each device reads and writes only its own rows of the
database. JAX reaches GRADIENTS by transposing TANGENT.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from jax_kernels.operations import rows, search
from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Pullback,
    Results,
    present,
    row_labels,
    total,
    varying,
    with_ones,
    without_ones,
)
from jax_kernels.runtime.backend import Backend, Shard, Tensor

# Under automatic sharding the first result decides between two splits, and the database's is the one to keep.
DIFFERENTIABLE = ("database", "queries")
_OTHER = {"database": "queries", "queries": "database"}


class Chosen(NamedTuple):
    """A search's winners, and then either the cotangent of their scores or the tangents that are not zero."""

    queries: Tensor
    database: Tensor
    indices: Tensor  # Each is a row of the database.
    counts: Tensor = None  # whether each slot's score depends on anything; None if all do
    cotangent: Tensor = None
    queries_dot: Tensor = None
    database_dot: Tensor = None


class Options(NamedTuple):
    metric: str
    wanted: str = ""  # the operands to give gradients for, with a space between
    summed: int = 0  # how many further axes of queries there are


def _axes(options: Options, results: str) -> str:
    m = row_labels(options.summed)
    pairs = f"queries: {m} d, database: n d, queries_dot: {m} d, database_dot: n d"
    return f"{pairs}, indices: {m} k, counts: {m} k, cotangent: {m} k -> {results}"


def _counted(xp: Backend, x: Chosen, terms: Tensor) -> Tensor:
    """Terms [..., m, k, any] in float32, with zeros for the slots that do not count, even in place of NaN."""
    terms = xp.cast(terms, "float32")
    return terms if x.counts is None else xp.where(x.counts[..., None], terms, 0)


def _slopes(xp: Backend, x: Chosen, metric: str, names: Collection[str]) -> dict[str, Tensor]:
    """Each score's derivative by its query, by its row, or by both. They broadcast to [..., m, k, d]."""

    def side(name: str) -> Tensor:
        found = x.queries[..., None, :] if name == "queries" else search.chosen_rows(xp, x.database, x.indices)
        return _counted(xp, x, found)

    if metric == "dot":
        return {name: side(_OTHER[name]) for name in names}
    sides, inverses = {name: side(name) for name in DIFFERENTIABLE}, {}
    if metric == "l2":
        return {name: 2 * (sides[name] - sides[_OTHER[name]]) for name in names}
    for name in DIFFERENTIABLE:
        sides[name], inverses[name] = search.unit(xp, sides[name])
    cosine = (sides["queries"] * sides["database"]).sum(-1)[..., None]
    return {name: (sides[_OTHER[name]] - cosine * sides[name]) * inverses[name] for name in names}


def _moved(xp: Backend, x: Chosen, options: Options) -> Results:
    dots = {
        "queries": None if x.queries_dot is None else x.queries_dot[..., None, :],
        "database": None if x.database_dot is None else search.chosen_rows(xp, x.database_dot, x.indices),
    }
    slopes = _slopes(xp, x, options.metric, [name for name, dot in dots.items() if dot is not None])
    return [total((slope * _counted(xp, x, dots[name])).sum(-1) for name, slope in slopes.items())]


def _pulled(xp: Backend, x: Chosen, options: Options) -> Results:
    results, rank = GRADIENTS.results(x, options), len(x.database.shape) - 2
    axes = GRADIENTS.labels(x, options)
    leading = [axes.sizes[label] for label in axes.operands["indices"][:-1]]

    def flat(name: str, each: Tensor) -> Tensor:
        last = axes.sizes[axes.operands[name][-1]]  # torch.compile fails on a cotangent's size if the data decides it.
        return xp.broadcast(each, (*leading, last)).reshape(*leading[:rank], math.prod(leading[rank:]), last)

    x = x._replace(**{name: flat(name, each) for name, each in present(x).items() if name != "database"})
    g, slopes = _counted(xp, x, x.cotangent[..., None]), _slopes(xp, x, options.metric, options.wanted.split())

    def gradient(name: str) -> Tensor:
        terms = g * slopes[name]
        if name == "queries":
            return terms.sum(-2)
        return xp.call(rows.SUM_ROWS, rows.SumOperands(terms, x.indices), rows.SumOptions(axes.sizes["n"], 1))[0]

    return [
        gradient(name).reshape(like.shape) if name in slopes else xp.zeros(like.shape, like.dtype)
        for name, like in zip(DIFFERENTIABLE, results, strict=True)
    ]


def _merge(xp: Backend, shard: Shard, part: Chosen, options: Options) -> Results:
    if shard.count("n") > 1:
        size = part.database.shape[-2]
        own = part.indices - shard.index("n") * size
        is_own = (own >= 0) & (own < size)
        part = part._replace(indices=own.clip(0, size - 1), counts=is_own & (part.counts is None or part.counts))
    return GRADIENTS.added_up(shard, part, options, xp.call(GRADIENTS, part, options))


def tangent(xp: Backend, x: Chosen, metric: str, dots: Any) -> Tensor:
    """Of the scores, or None for zero. `dots` are the tangents of the search's operands."""
    if dots.queries is None and dots.database is None:
        return None
    return xp.call(TANGENT, x._replace(queries_dot=dots.queries, database_dot=dots.database), Options(metric))[0]


def gradients(xp: Backend, x: Chosen, metric: str, wanted: Collection[str]) -> dict[str, Tensor]:
    """Those of the queries and the database that are wanted. Batch axes that share the database count as queries."""
    if not (names := [name for name in DIFFERENTIABLE if name in wanted]):
        return {}
    rank = len(x.database.shape) - 2
    kept = varying([x.database], rank)
    shared = x._replace(database=without_ones(x.database, kept, rank))
    of_database, of_queries = xp.call(GRADIENTS, shared, Options(metric, " ".join(names), rank - kept))
    found = {"queries": of_queries, "database": with_ones(of_database, kept, rank)}
    return {name: found[name] for name in names}


def _tangent_backward(xp: Backend, x: Chosen, options: Options, pullback: Pullback) -> Gradients:
    pulled = Chosen(*x[:4], cotangent=pullback.cotangents[0])
    found = gradients(xp, pulled, options.metric, [name.removesuffix("_dot") for name in pullback.wanted])
    return {f"{name}_dot": gradient for name, gradient in found.items()}


def _gradients_axes(x: Chosen, options: Options) -> str:
    """A gradient that is not wanted is empty."""
    own = {"database": "n d", "queries": f"{row_labels(options.summed)} d"}
    return _axes(options, ", ".join(own[name] if name in options.wanted.split() else "0" for name in DIFFERENTIABLE))


def _defined(name: str, results: int, steps: Callable[[Backend, Chosen, Options], Results], **fields: Any) -> Operation:
    operation: Operation = Operation(
        name=name,
        operands=Chosen,
        options=Options,
        check=lambda xp, x, options: options,
        dtypes=lambda x, options: ["float32"] * results,
        plan=lambda types, options, devices: "no kernel differentiates a search",
        outruns_plain=lambda x: False,
        unfused=lambda xp, x, options: steps(xp, operation.aligned(xp, x, options), options),
        saves=(),
        **fields,
    )
    return operation


TANGENT = _defined("search_tangent", 1, _moved, axes=_axes(Options(""), "m k"), backward=_tangent_backward)
GRADIENTS: Operation = _defined(
    "search_gradients",
    2,
    _pulled,
    axes=_gradients_axes,
    split=lambda options: f"n ... {row_labels(options.summed)}",
    merge=_merge,
    needs_parts=True,
    backward=None,
)
