"""The operands, options, checks and axes of the two searches. The first two operands of both are the same."""

import dataclasses
from typing import Any, NamedTuple

from jax_kernels.operations.core import checks
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import FusedDerivative
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor, is_empty

METRICS = ("l2", "cosine", "dot")


class MatmulTopKOperands(NamedTuple):
    queries: Tensor
    database: Tensor
    bias: Tensor = None


class MatmulTopKOptions(NamedTuple):
    k: Extent
    index_dtype: str
    precision: Any = None  # the `precision` of a JAX product, or None in torch


class KnnOperands(NamedTuple):
    queries: Tensor
    database: Tensor
    mask: Tensor = None
    exclude: Tensor = None
    norms: Tensor = None


class KnnOptions(NamedTuple):
    k: Extent
    index_dtype: str
    metric: str


class Winners(NamedTuple):
    """The rows that a search has chosen. Its scores are differentiated as a function of these."""

    queries: Tensor
    database: Tensor
    indices: Tensor  # Each is a row of the database.
    is_counted: Tensor = None  # whether each slot's score depends on anything; None if all do


class ScoreOptions(NamedTuple):
    metric: str


def _check_operands(queries: Tensor, database: Tensor) -> Extent:
    """Checks the two operands that both searches have, and gives the number of rows."""
    checks.real(queries, "queries")
    checks.real(database, "database")
    if len(database.shape) != 2:
        raise ValueError(f"database must be [n, d], got shape {tuple(database.shape)}")
    return checks.product(queries.shape, database.shape, False, True, ("queries", "database"))[-1]


def _checked_k(xp: Backend, k: object) -> Extent:
    return k if xp.conventions.has_symbolic_ints and xp.is_symbolic(k) else checks.integer(k, "k")


def _check_matmul_top_k(xp: Backend, x: MatmulTopKOperands, k: int) -> MatmulTopKOptions:
    n = _check_operands(x.queries, x.database)
    checks.bias(x.bias, n, x.queries.shape[:-1])
    return MatmulTopKOptions(checks.k_among(xp, _checked_k(xp, k), n), xp.conventions.index_dtype)


def _check_knn_sizes(xp: Backend, k: Extent, n: Extent) -> None:
    if not xp.holds(k >= 0):
        raise ValueError(f"k must be 0 or more, got {k}")
    checks.k_among(xp, 0, n)


def check_metric(metric: object) -> None:
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(METRICS)}, got {metric!r}")


def _check_knn(xp: Backend, x: KnnOperands, k: int, metric: str) -> KnnOptions:
    n, queries = _check_operands(x.queries, x.database), x.queries.shape[:-1]
    check_metric(metric)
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
    _check_knn_sizes(xp, k := _checked_k(xp, k), n)
    return KnnOptions(k, xp.conventions.index_dtype, metric)


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """A vector is searched for as a matrix of one query."""
    if len(x.queries.shape) > 1:
        return xp.call(operation, x, options)
    return [each.squeeze(0) for each in xp.call(operation, x._replace(queries=x.queries[None]), options)]


def _arrange_knn(xp: Backend, operation: Operation, x: KnnOperands, options: KnnOptions) -> Results:
    if x.exclude is not None and dtypes.of(x.exclude) not in ("int32", "int64"):
        x = x._replace(exclude=xp.cast(x.exclude, "int64"))
    if x.exclude is not None and is_empty(x.exclude.shape[-1:]):
        x = x._replace(exclude=None)
    return _arrange(xp, operation, x, options)


MATMUL_TOP_K = Operation(
    name="matmul_top_k",
    operands=MatmulTopKOperands,
    options=MatmulTopKOptions,
    results=("scores", "indices"),
    axes="queries: m d, database: n d, bias: m n -> m k, m k",
    dtypes=lambda operands, options: ("float32", options.index_dtype),
    check=_check_matmul_top_k,
    recheck=lambda xp, x, options: checks.k_among(xp, options.k, x.database.shape[-2]),
    arrange=_arrange,
    split="n ... m",
    separable=lambda x, options: "m",
    work=lambda x, sizes: sizes["m"] * sizes["n"] * sizes["d"],
)
KNN = dataclasses.replace(
    MATMUL_TOP_K,
    name="knn",
    operands=KnnOperands,
    options=KnnOptions,
    axes="queries: m d, database: n d, mask: m n, exclude: m e, norms: 1 n -> m k, m k",
    check=_check_knn,
    recheck=lambda xp, x, options: _check_knn_sizes(xp, options.k, x.database.shape[-2]),
    arrange=_arrange_knn,
    indices=("exclude",),
)
# This is never called, since a search has the scores already. Its derivative has no kernels, and is made of operations
# so that, on a mesh, each device reads and writes only its own rows of the database.
_WINNERS_SCORES = Operation(
    name="search",
    operands=Winners,
    options=ScoreOptions,
    results=("scores",),
    axes="queries: m d, database: n d, indices: m k, is_counted: m k -> m k",
    dtypes=lambda x, options: ["float32"],
    split="n ... m",
)
DERIVATIVE = FusedDerivative(
    primal=_WINNERS_SCORES,
    forward=_WINNERS_SCORES,
    # Under automatic sharding the first gradient decides between two splits, and the database's is the one to keep.
    differentiable=("database", "queries"),
    weights=("database",),
    gradient_dtype="float32",
)
