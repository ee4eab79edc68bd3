"""The searches on a device's own rows of the database. Only each device's k candidates travel."""

import functools

from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results
from jax_kernels.operations.core.rules import sum_over_devices
from jax_kernels.operations.search import plain
from jax_kernels.operations.search.definition import (
    DERIVATIVE,
    MATMUL_TOP_K,
    KnnOperands,
    KnnOptions,
    MatmulTopKOperands,
    MatmulTopKOptions,
)
from jax_kernels.operations.top_k import definition as top_k
from jax_kernels.operations.top_k.sharding import best_of_candidates


def merge_matmul_top_k(xp: Backend, shard: Shard, part: MatmulTopKOperands, options: MatmulTopKOptions) -> Results:
    if shard.count("n") == 1:
        return xp.call(MATMUL_TOP_K, part, options)
    size, select = part.database.shape[-2], functools.partial(xp.call, top_k.TOP_K)
    values, indices = xp.call(MATMUL_TOP_K, part, options._replace(k=min(options.k, size)))
    candidates = [shard.gather(each, "n") for each in (values, indices + shard.index("n") * size)]
    return best_of_candidates(xp, select, candidates, None, size, top_k.Options(options.k, options.index_dtype))


def merge_knn(operation: Operation, xp: Backend, shard: Shard, part: KnnOperands, options: KnnOptions) -> Results:
    if shard.count("n") == 1:
        return xp.call(operation, part, options)
    first = shard.index("n") * part.database.shape[-2]
    local = part if part.exclude is None else part._replace(exclude=part.exclude.clip(-1) - first)
    scores, indices = xp.call(operation, local, options)
    scores, indices = (shard.gather(each, "n") for each in (scores, xp.where(indices < 0, -1, indices + first)))
    _, places = top_k.select(xp, plain.ranking_keys(xp, scores, indices >= 0, options.metric), options.k)
    return [xp.take(each, places, -1) for each in (scores, indices)]


def merge_gradients(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Gives the gradients from each device's part. A winner counts only on the device that has its row."""
    if shard.count("n") > 1:
        size = part.database.shape[-2]
        local = part.indices - shard.index("n") * size
        is_local = (local >= 0) & (local < size)
        is_counted = is_local if part.is_counted is None else is_local & part.is_counted
        part = part._replace(indices=local.clip(0, size - 1), is_counted=is_counted)
    return sum_over_devices(DERIVATIVE.vjp, shard, part, options, xp.call(DERIVATIVE.vjp, part, options))
