"""matmul_top_k: the top k of `queries @ database.T + bias`, with float32 scores."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from jax_kernels.operations import checks, search, top_k
from jax_kernels.operations.operation import Gradients, Operation, Plan, Pullback, Results, present, product_rule, total
from jax_kernels.runtime.backend import Backend, Shard, Tensor, is_one


class Operands(NamedTuple):
    queries: Tensor
    database: Tensor
    bias: Tensor = None


class Options(NamedTuple):
    k: int
    like_torch: bool = False
    precision: Any = None  # JAX's


def _check(xp: Backend, x: Operands, k: int) -> Options:
    n = search.check_operands(x.queries, x.database)
    checks.bias(xp, x.bias, n, x.queries.shape[:-1])
    return Options(checks.k_among(xp, k if xp.like_torch else checks.integer(k, "k"), n), xp.like_torch)


def _plan(types: Operands, options: Options, devices: int) -> Plan | str:
    if types.bias is None or types.bias.dtype != "bool":
        return search.plan(present(types), options, None)
    # To the kernels a boolean bias is a mask, and here it is a number.
    bias = dataclasses.replace(types.bias, dtype="uint8")
    return search.plan(present(types._replace(bias=bias)), options, None)


def plain(xp: Backend, x: Operands, options: Options, product: search.Pairwise) -> Results:
    def scores(part: Operands, start: Tensor) -> Tensor:
        found = xp.cast(product(part.queries, part.database), "float32")
        if part.bias is None:
            return found
        bias = xp.cast(part.bias, "float32")
        return xp.where(bias == -math.inf, bias, found + bias)

    return search.in_blocks(xp, MATMUL_TOP_K, x, options, scores)


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Each device searches its own rows of the database, and only its k candidates travel."""
    if shard.count("n") == 1:
        return xp.call(MATMUL_TOP_K, part, options)
    size, select = part.database.shape[-2], functools.partial(xp.call, top_k.TOP_K)
    values, indices = xp.call(MATMUL_TOP_K, part, options._replace(k=min(options.k, size)))
    found = [shard.gather(each, "n") for each in (values, indices + shard.index("n") * size)]
    return top_k.best_of_parts(xp, select, found, None, size, top_k.Options(options.k))


def _unless_filtered(xp: Backend, x: Operands, indices: Tensor, terms: Tensor) -> Tensor:
    """Terms [..., m, k, any], with zeros for rows whose bias is -inf: their scores depend on nothing."""
    if x.bias is None:
        return terms
    is_filtered = xp.cast(xp.take(x.bias, indices, -1), "float32")[..., None] == -math.inf
    return xp.where(is_filtered, xp.zeros((), "float32"), terms)


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """Rows are cast before they are gathered, so that the transpose adds in float32."""
    (values, indices), wide = xp.call(MATMUL_TOP_K, x, options), functools.partial(xp.cast, dtype="float32")

    def scores(queries: Tensor, database: Tensor) -> Tensor:
        rows = _unless_filtered(xp, x, indices, search.chosen_rows(xp, wide(database), indices))
        return (wide(queries)[..., None, :] * rows).sum(-1)

    of_bias = None if dots.bias is None else xp.take(wide(dots.bias), indices, -1)
    return [values, indices], [total([product_rule(scores, x, dots), of_bias]), None]


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    g, indices, n = pullback.cotangents[0][..., None], pullback.results[1], x.database.shape[-2]
    kept = functools.partial(_unless_filtered, xp, x, indices)

    def of_bias() -> Tensor:
        is_shared = is_one(x.bias.shape[-2])
        return (
            search.added_to_rows(xp, g, indices, x.bias.mT).mT if is_shared else xp.scatter(g[..., 0], indices, -1, n)
        )

    gradients = {
        "queries": lambda: kept(g * xp.cast(search.chosen_rows(xp, x.database, indices), "float32")).sum(-2),
        "database": lambda: search.added_to_rows(
            xp, kept(g) * xp.cast(x.queries, "float32")[..., None, :], indices, x.database
        ),
        "bias": of_bias,
    }
    return {name: gradients[name]() for name in pullback.wanted}


MATMUL_TOP_K = Operation(
    name="matmul_top_k",
    operands=Operands,
    options=Options,
    check=_check,
    recheck=lambda xp, x, options: checks.k_among(xp, options.k, x.database.shape[-2]),
    arrange=search.arrange,
    axes="queries: m d, database: n d, bias: m n -> m k, m k",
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
