"""matmul_top_k's inputs, and how we and the peers compute it."""

from typing import Any

import jax
from jax import lax

from jax_kernels.bench.case import Benchmark, Case, Key, Row, with_unstable
from jax_kernels.bench.cases import searches


def _case(w: Row) -> Case:
    def make(key: jax.Array) -> list[jax.Array]:
        bias = [jax.random.normal(jax.random.fold_in(key, 1), searches.shape_for(w, w["bias"]))] if w["bias"] else []
        return [*searches.operands(w, key), *bias]

    def biased(scores: Any, some: slice, bias: Any) -> Any:
        return scores if bias is None else scores + (bias if bias.ndim == 1 else bias[some])

    def xla(some: slice, queries: jax.Array, database: jax.Array, bias: Any = None, **options: Any) -> Any:
        return lax.top_k(biased(searches.xla_products(queries[some], database), some, bias), w["k"], **options)

    def with_torch(torch: Any, some: slice, queries: Any, database: Any, bias: Any = None) -> Any:
        return biased(searches.torch_products(torch, queries[some], database), some, bias).topk(w["k"])

    def ours(api: Any, queries: Any, database: Any, bias: Any = None, **options: Any) -> Any:
        return api.matmul_top_k(queries, database, w["k"], bias=bias, **options)

    peers = with_unstable(searches.in_blocks(w, xla))
    return searches.case_of(w, with_torch, w["bias"] != "queries", make=make, ours=ours, xla=peers)


BENCHMARK = Benchmark(
    sizes=searches.SIZES,
    keys={**searches.KEYS, "bias": Key("", "add a bias for the rows; a suite may say queries", ("rows", "queries"))},
    k_among="n",
    case=_case,
)
