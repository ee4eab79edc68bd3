"""matmul_top_k: the top k of `queries @ database.T + bias`, with float32 scores."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_kernels.kernels.gemm import plan as gemm
from jax_kernels.kernels.search import plan as kernels
from jax_kernels.operations import checks, top_k
from jax_kernels.operations.operation import Gradients, Operation, Plan, Pullback, Results, present, product_rule, total
from jax_kernels.runtime.backend import Backend, Extent, Shard, Tensor, is_one


class Operands(NamedTuple):
    queries: Tensor
    database: Tensor
    bias: Tensor = None


class Options(NamedTuple):
    k: int
    like_torch: bool = False
    precision: Any = None  # JAX's


def _check(xp: Backend, x: Operands, k: int) -> Options:
    checks.real(x.queries, "queries")
    checks.real(x.database, "database")
    if len(x.database.shape) != 2:
        raise ValueError(f"database must be [n, d], got shape {tuple(x.database.shape)}")
    *_, n = checks.product(x.queries.shape, x.database.shape, False, True, ("queries", "database"))
    checks.bias(xp, x.bias, n)
    return Options(checks.k_among(xp, k if xp.like_torch else checks.integer(k, "k"), n), xp.like_torch)


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    if len(x.queries.shape) > 1:
        return xp.call(operation, x, options)
    return [each.squeeze(0) for each in xp.call(operation, Operands(x.queries[None], *x[1:]), options)]


def _plan(types: Operands, options: Options, devices: int) -> Plan | str:
    named = present(types)
    search = kernels.search_for(list(named.values()), types.database.is_dense, options.k, options.like_torch)
    if isinstance(search, str):
        return search
    return Plan(search.method.product, search.call, search.run, search.layout.copies(named))


def in_blocks(xp: Backend, x: Operands, options: Options, product: Callable[[Tensor, Extent], Tensor]) -> Results:
    """The plain version. `product(start, size)` multiplies the queries by a block of the database."""
    (n, d), k, (values, _) = x.database.shape[-2:], options.k, MATMUL_TOP_K.results(x, options)
    queries = math.prod(size if isinstance(size, int) else gemm.UNKNOWN_SIZE for size in values.shape[:-1])
    size = kernels.database_block(queries, n, d, k) if isinstance(n, int) else n

    def select(scores: Tensor, k: int) -> Results:
        return xp.call(top_k.TOP_K, top_k.Operands(scores), top_k.Options(k, like_torch=options.like_torch))

    def with_block(best: Results, start: Tensor, size: Extent) -> Results:
        scores = xp.cast(product(start, size), "float32")
        if x.bias is not None:
            bias = xp.cast(xp.block(x.bias, start, size, -1), "float32")
            scores = xp.where(bias == -math.inf, bias, scores + bias)
        values, indices = select(scores, min(k, size))
        if not best:
            return [values, indices]
        values, places = select(xp.concatenate([best[0], values], -1), k)
        return [values, xp.take(xp.concatenate([best[1], indices + start], -1), places, -1)]

    best = with_block([], 0, size)
    if size != n:
        best = xp.loop(1, n // size, lambda number, best: with_block(best, number * size, size), best)
    return with_block(best, n - n % size, n % size) if size != n and n % size else best


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Each device searches its own rows of the database, and only its k candidates travel."""
    if shard.count("n") == 1:
        return xp.call(MATMUL_TOP_K, part, options)
    size, select = part.database.shape[-2], functools.partial(xp.call, top_k.TOP_K)
    values, indices = xp.call(MATMUL_TOP_K, part, options._replace(k=min(options.k, size)))
    found = [shard.gather(each, "n") for each in (values, indices + shard.index("n") * size)]
    return top_k.best_of_parts(xp, select, found, None, size, top_k.Options(options.k))


def _chosen(xp: Backend, rows: Tensor, indices: Tensor) -> Tensor:
    """Each query's k rows, as [..., m, k, d]."""
    flat = indices.reshape(*indices.shape[:-2], indices.shape[-2] * indices.shape[-1], 1)
    return xp.take(rows, flat, -2).reshape(*indices.shape, rows.shape[-1])


def _unless_filtered(xp: Backend, x: Operands, indices: Tensor, terms: Tensor) -> Tensor:
    """Terms [..., m, k, any], with zeros for rows whose bias is -inf: their scores depend on nothing."""
    if x.bias is None:
        return terms
    is_filtered = _chosen(xp, xp.cast(x.bias.mT, "float32"), indices) == -math.inf
    return xp.where(is_filtered, xp.zeros((), "float32"), terms)


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """Rows are cast before they are gathered, so that the transpose adds in float32."""
    (values, indices), wide = xp.call(MATMUL_TOP_K, x, options), functools.partial(xp.cast, dtype="float32")

    def scores(queries: Tensor, database: Tensor) -> Tensor:
        rows = _unless_filtered(xp, x, indices, _chosen(xp, wide(database), indices))
        return (wide(queries)[..., None, :] * rows).sum(-1)

    of_bias = None if dots.bias is None else _chosen(xp, wide(dots.bias.mT), indices)[..., 0]
    return [values, indices], [total([product_rule(scores, x, dots), of_bias]), None]


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    g, indices, n = pullback.cotangents[0][..., None], pullback.results[1], x.database.shape[-2]
    kept = functools.partial(_unless_filtered, xp, x, indices)

    def scattered(terms: Tensor, like: Tensor) -> Tensor:
        """Where the batch shares its rows, all its terms are added into one array."""
        batch = like.shape[:-2] if all(map(is_one, like.shape[:-2])) else indices.shape[:-2]
        count = math.prod(indices.shape) // max(1, math.prod(batch))
        return xp.scatter(terms.reshape(*batch, count, terms.shape[-1]), indices.reshape(*batch, count, 1), -2, n)

    gradients = {
        "queries": lambda: kept(g * xp.cast(_chosen(xp, x.database, indices), "float32")).sum(-2),
        "database": lambda: scattered(kept(g) * xp.cast(x.queries, "float32")[..., None, :], x.database),
        "bias": lambda: scattered(g, x.bias).mT,
    }
    return {name: gradients[name]() for name in pullback.wanted}


MATMUL_TOP_K = Operation(
    name="matmul_top_k",
    operands=Operands,
    options=Options,
    check=_check,
    recheck=lambda xp, x, options: checks.k_among(xp, options.k, x.database.shape[-2]),
    arrange=_arrange,
    axes="queries: m d, database: n d, bias: 1 n -> m k, m k",
    dtypes=lambda operands, options: ("float32", top_k.index_dtype(options.like_torch)),
    plan=_plan,
    split="n ... m",
    merge=_merge,
    separable=lambda x, options: "m",
    work=lambda x, sizes: sizes["m"] * sizes["n"] * sizes["d"],
    tangent=_tangent,
    backward=_backward,
    saves=(*Operands._fields, 1),
)
