"""The benchmark of `knn`: its inputs, and how we and the peers compute it.

The peers expand the L2 distance into a matrix product and norms, as users do.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, with_unstable_top_k
from jax_kernels.bench.cases import searches
from jax_kernels.operations.search.definition import METRICS


def _squared_norms(x: Any) -> Any:
    wide = x.astype(jnp.float32) if hasattr(x, "astype") else x.float()
    return (wide * wide).sum(-1)


def _case(workload: WorkloadView) -> Case:
    k, metric = workload["k"], workload["metric"]
    optional_names = []  # the keywords of the inputs that follow the queries and the database
    if not workload["without_norms"]:
        optional_names.append("norms")
    if workload["mask"]:
        optional_names.append("mask")

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        # Without the barrier, XLA may take the norms of the rows from before they are rounded.
        queries, database = lax.optimization_barrier(searches.operands(workload, key))
        mask_shape = searches.bias_or_mask_shape(workload, workload["mask"] or "rows")
        mask = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.5, mask_shape)
        return [queries, database, *(mask if name == "mask" else _squared_norms(database) for name in optional_names)]

    def peer(
        xp: Any, products: Any, select: Any, query_block: slice, queries: Any, database: Any, *optional_inputs: Any
    ) -> Any:
        optional = dict(zip(optional_names, optional_inputs, strict=True))
        scores = products(queries[query_block], database)
        norms = optional["norms"] if "norms" in optional else _squared_norms(database)
        if metric != "dot":
            scores = scores - 0.5 * norms if metric == "l2" else scores * norms**-0.5
        if (mask := optional.get("mask")) is not None:
            scores = xp.where(mask if mask.ndim == 1 else mask[query_block], scores, -math.inf)
        best, indices = select(scores)
        query_norms = _squared_norms(queries[query_block])[:, None]
        if metric == "l2":
            return query_norms - 2 * best, indices
        if metric == "cosine":
            return best * query_norms**-0.5, indices
        return best, indices

    def xla(*inputs: Any, **options: Any) -> Any:
        return peer(jnp, searches.xla_products, lambda x: lax.top_k(x, k, **options), *inputs)

    def with_torch(torch: Any, *inputs: Any) -> Any:
        return peer(torch, lambda *pair: searches.torch_products(torch, *pair), lambda x: x.topk(k), *inputs)

    def ours(frontend: Any, queries: Any, database: Any, *optional_inputs: Any, **options: Any) -> Any:
        optional = dict(zip(optional_names, optional_inputs, strict=True))
        return tuple(frontend.knn(queries, database, k, metric=metric, **optional, **options))

    peers = with_unstable_top_k(searches.in_blocks(workload, xla))
    suits_flashlib = metric == "l2" and not workload["mask"]
    return searches.make_case(workload, with_torch, suits_flashlib, make_inputs=make_inputs, ours=ours, xla_peers=peers)


BENCHMARK = Benchmark(
    sizes=searches.SIZES,
    options={
        **searches.OPTIONS,
        "metric": Setting("l2", ", ".join(METRICS), METRICS),
        "mask": Setting(
            "", "filter out half, with one mask (rows) or one for each query (queries)", ("rows", "queries")
        ),
        "without_norms": Setting(False, "do not pass the rows' squared norms"),
    },
    k_at_most="n",
    case=_case,
)
