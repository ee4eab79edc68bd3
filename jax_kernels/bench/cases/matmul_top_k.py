"""The benchmark of `matmul_top_k`: its inputs, and how we and the peers compute it."""

from typing import Any

import jax
from jax import lax

from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, with_unstable_top_k
from jax_kernels.bench.cases import searches


def _case(workload: WorkloadView) -> Case:
    def make_inputs(key: jax.Array) -> list[jax.Array]:
        if not workload["bias"]:
            return searches.operands(workload, key)
        bias = jax.random.normal(jax.random.fold_in(key, 1), searches.bias_or_mask_shape(workload, workload["bias"]))
        return [*searches.operands(workload, key), bias]

    def biased(scores: Any, query_block: slice, bias: Any) -> Any:
        return scores if bias is None else scores + (bias if bias.ndim == 1 else bias[query_block])

    def xla(query_block: slice, queries: jax.Array, database: jax.Array, bias: Any = None, **options: Any) -> Any:
        scores = searches.xla_products(queries[query_block], database)
        return lax.top_k(biased(scores, query_block, bias), workload["k"], **options)

    def with_torch(torch: Any, query_block: slice, queries: Any, database: Any, bias: Any = None) -> Any:
        scores = searches.torch_products(torch, queries[query_block], database)
        return biased(scores, query_block, bias).topk(workload["k"])

    def ours(frontend: Any, queries: Any, database: Any, bias: Any = None, **options: Any) -> Any:
        return frontend.matmul_top_k(queries, database, workload["k"], bias=bias, **options)

    peers = with_unstable_top_k(searches.in_blocks(workload, xla))
    suits_flashlib = workload["bias"] != "queries"
    return searches.make_case(workload, with_torch, suits_flashlib, make_inputs=make_inputs, ours=ours, xla_peers=peers)


BENCHMARK = Benchmark(
    sizes=searches.SIZES,
    options={
        **searches.OPTIONS,
        "bias": Setting("", "add a bias for the rows; a suite may say queries", ("rows", "queries")),
    },
    k_at_most="n",
    case=_case,
)
