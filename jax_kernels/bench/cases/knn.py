"""knn's inputs, and how we and the peers compute it. The peers expand L2 into a product, as users do."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.bench.case import Benchmark, Case, Key, Row, with_unstable
from jax_kernels.bench.cases import searches
from jax_kernels.operations.search.definition import METRICS


def _squares(x: Any) -> Any:
    wide = x.astype(jnp.float32) if hasattr(x, "astype") else x.float()
    return (wide * wide).sum(-1)


def _case(w: Row) -> Case:
    metric, names = w["metric"], ["norms"] * (not w["without_norms"]) + ["mask"] * bool(w["mask"])

    def make(key: jax.Array) -> list[jax.Array]:
        # Without the barrier, XLA may take the norms of the rows from before they are rounded.
        queries, database = lax.optimization_barrier(searches.operands(w, key))
        mask = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.5, searches.shape_for(w, w["mask"] or "rows"))
        return [queries, database, *({"norms": _squares(database), "mask": mask}[name] for name in names)]

    def peer(xp: Any, products: Any, select: Any, some: slice, queries: Any, database: Any, *others: Any) -> Any:
        given = dict(zip(names, others, strict=True))
        scores, norms = products(queries[some], database), given["norms"] if "norms" in given else _squares(database)
        if metric != "dot":
            scores = scores - 0.5 * norms if metric == "l2" else scores * norms**-0.5
        if (mask := given.get("mask")) is not None:
            scores = xp.where(mask if mask.ndim == 1 else mask[some], scores, -math.inf)
        (best, indices), own = select(scores), _squares(queries[some])[:, None]
        return (own - 2 * best if metric == "l2" else best * own**-0.5 if metric == "cosine" else best), indices

    def xla(*inputs: Any, **options: Any) -> Any:
        return peer(jnp, searches.xla_products, lambda x: lax.top_k(x, w["k"], **options), *inputs)

    def with_torch(torch: Any, *inputs: Any) -> Any:
        return peer(torch, lambda *pair: searches.torch_products(torch, *pair), lambda x: x.topk(w["k"]), *inputs)

    def ours(api: Any, queries: Any, database: Any, *others: Any, **options: Any) -> Any:
        return tuple(
            api.knn(queries, database, w["k"], metric=metric, **dict(zip(names, others, strict=True)), **options)
        )

    peers = with_unstable(searches.in_blocks(w, xla))
    return searches.case_of(w, with_torch, metric == "l2" and not w["mask"], make=make, ours=ours, xla=peers)


BENCHMARK = Benchmark(
    sizes=searches.SIZES,
    keys={
        **searches.KEYS,
        "metric": Key("l2", ", ".join(METRICS), METRICS),
        "mask": Key("", "filter out half, with one mask (rows) or one for each query (queries)", ("rows", "queries")),
        "without_norms": Key(False, "do not pass the rows' squared norms"),
    },
    k_among="n",
    case=_case,
)
