"""matmul_top_k: the top k of `queries @ database.T + bias`, with float32 scores."""

import functools
import math
from typing import Any, NamedTuple

from jax_kernels.operations import checks, rows, search, search_derivatives, top_k
from jax_kernels.operations.operation import Gradients, Operation, Pullback, Results, present, total
from jax_kernels.operations.search_derivatives import Chosen
from jax_kernels.runtime.backend import Backend, Shard, Tensor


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
    checks.bias(x.bias, n, x.queries.shape[:-1])
    return Options(checks.k_among(xp, k if xp.like_torch else checks.integer(k, "k"), n), xp.like_torch)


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


def _chosen(xp: Backend, x: Operands, indices: Tensor, cotangent: Tensor = None) -> Chosen:
    """The score of a row whose bias is -inf depends on nothing but that bias."""
    counts = None if x.bias is None else xp.cast(xp.take(x.bias, indices, -1), "float32") != -math.inf
    return Chosen(x.queries, x.database, indices, counts, cotangent)


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """The bias is cast before it is gathered, so that the transpose adds in float32."""
    values, indices = xp.call(MATMUL_TOP_K, x, options)
    of_bias = (
        None if dots.bias is None else rows.take_rows(xp, xp.cast(dots.bias, "float32")[..., None], indices)[..., 0]
    )
    of_product = search_derivatives.tangent(xp, _chosen(xp, x, indices), "dot", dots)
    return [values, indices], [total([of_product, of_bias]), None]


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    g, indices = pullback.cotangents[0], pullback.results[1]
    found = search_derivatives.gradients(xp, _chosen(xp, x, indices, g), "dot", pullback.wanted)
    if "bias" in pullback.wanted:
        found["bias"] = rows.sum_rows(xp, g[..., None], indices, x.bias[..., None])[..., 0]
    return found


MATMUL_TOP_K = Operation(
    name="matmul_top_k",
    operands=Operands,
    options=Options,
    check=_check,
    recheck=lambda xp, x, options: checks.k_among(xp, options.k, x.database.shape[-2]),
    arrange=search.arrange,
    axes="queries: m d, database: n d, bias: m n -> m k, m k",
    dtypes=lambda operands, options: ("float32", top_k.index_dtype(options.like_torch)),
    plan=lambda types, options, devices: search.plan(present(types), options, None),
    split="n ... m",
    merge=_merge,
    separable=lambda x, options: "m",
    work=lambda x, sizes: sizes["m"] * sizes["n"] * sizes["d"],
    tangent=_tangent,
    backward=_backward,
    saves=(*Operands._fields, 1),
)
