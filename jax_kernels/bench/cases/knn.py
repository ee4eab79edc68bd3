"""The benchmark of `knn`: its inputs, and how we and the peers compute it.

The peers expand the L2 distance into a matrix product and norms, as users do.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_kernels
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, with_unstable_top_k
from jax_kernels.bench.cases import searches
from jax_kernels.operations.index.base import Leaves
from jax_kernels.operations.index.scan import SCAN_DTYPES
from jax_kernels.operations.search.definition import METRICS


def _squared_norms(x: Any) -> Any:
    wide = x.astype(jnp.float32) if hasattr(x, "astype") else x.float()
    return (wide * wide).sum(-1)


def _operands(workload: WorkloadView, key: jax.Array) -> list[jax.Array]:
    """The queries and the database. Integers are uniform over their type, and floats are standard normal."""
    (m, n, d), dtype = (workload[name] for name in "mnd"), jnp.dtype(workload["dtype"])
    queries, database = searches.operands(workload, key)
    if dtype.kind in "iu":
        both = jax.random.bits(key, (m + n, d), f"uint{8 * dtype.itemsize}").view(dtype)
        queries, database = both[:m], both[m:]
    if workload["graph"]:
        database = jax.random.uniform(key, (n, d), dtype)
        queries = jnp.resize(database, (m, d))
    if offset := workload["offset"]:
        queries, database = (
            x + jnp.where(workload["halves"] * jnp.arange(len(x)) % 2, -offset, offset).astype(dtype)[:, None]
            for x in (queries, database)
        )
    if workload["copies"]:
        is_copy = jax.random.bernoulli(jax.random.fold_in(key, 2), workload["copies"], (n, 1))
        database = jnp.where(is_copy, queries[:1], database)
    return [queries, database.astype(workload["rows"] or dtype)]


def _with_index(workload: WorkloadView, without: Case) -> Case:
    """Ours searches an Index that was built beforehand. Its other leaves follow the inputs, and the peers drop them."""
    metric, count = workload["metric"], len(without.inputs())

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        inputs = without.make_inputs(key)
        return [*inputs, *jax.tree.leaves(jax_kernels.Index(inputs[1], metric, workload["index"]))[1:]]

    def ours(frontend: Any, *inputs: Any, **options: Any) -> Any:
        index = frontend.Index._of(metric, Leaves(inputs[1], *inputs[count:]))
        return tuple(index.search(inputs[0], workload["k"], inputs[count - 1] if workload["mask"] else None, **options))

    def dropping_leaves(function: Callable[..., Any], leading_arguments: int = 0) -> Callable[..., Any]:
        return lambda *arguments: function(*arguments[: leading_arguments + count])

    rows = without.inputs()[1]
    return dataclasses.replace(
        without,
        make_inputs=make_inputs,
        ours=ours,
        xla_peers={name: dropping_leaves(peer) for name, peer in without.xla_peers.items()},
        torch_peer=without.torch_peer and dropping_leaves(without.torch_peer, 1),
        reference=without.reference and dropping_leaves(without.reference),
        flops=2 * workload["m"] * rows.size,
        unread_bytes=rows.size * rows.dtype.itemsize,
    )


def _case(workload: WorkloadView) -> Case:
    k, metric = workload["k"], workload["metric"]
    optional_names = []  # the keywords of the inputs that follow the queries and the database
    if not workload["without_norms"]:
        optional_names.append("norms")
    if workload["mask"]:
        optional_names.append("mask")

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        # Without the barrier, XLA may take the norms of the rows from before they are rounded.
        queries, database = lax.optimization_barrier(_operands(workload, key))
        mask_shape = searches.bias_or_mask_shape(workload, workload["mask"] or "rows")
        mask = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.5, mask_shape)
        return [queries, database, *(mask if name == "mask" else _squared_norms(database) for name in optional_names)]

    def peer(
        xp: Any, products: Any, select: Any, query_block: slice, queries: Any, database: Any, *optional_inputs: Any
    ) -> Any:
        optional = dict(zip(optional_names, optional_inputs, strict=True))
        scores = products(queries[query_block], database)
        norms = optional["norms"] if "norms" in optional else _squared_norms(database)
        if metric == "l2":
            scores = scores - 0.5 * norms
        elif metric == "cosine":
            scores = scores * norms**-0.5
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
    # The peers' expanded distances lose the neighbours of such rows to rounding.
    cancels = workload["offset"] or workload["graph"] or workload["copies"]
    reference = functools.partial(ours, jax_kernels, implementation="xla") if cancels else None
    case = searches.make_case(
        workload, with_torch, suits_flashlib, make_inputs=make_inputs, ours=ours, xla_peers=peers, reference=reference
    )
    return _with_index(workload, case) if workload["index"] else case


BENCHMARK = Benchmark(
    sizes=searches.SIZES,
    options={
        **searches.OPTIONS,
        "metric": Setting("l2", ", ".join(METRICS), METRICS),
        "mask": Setting(
            "", "filter out half, with one mask (rows) or one for each query (queries)", ("rows", "queries")
        ),
        "without_norms": Setting(False, "do not pass the rows' squared norms"),
        "rows": Setting("", "the database's dtype, if it is not the queries'", ("float32", "float16", "bfloat16")),
        "offset": Setting(0.0, "add this to every entry"),
        "halves": Setting(False, "subtract the offset in every other row instead"),
        "copies": Setting(0.0, "this share of the rows equals the first query"),
        "graph": Setting(False, "the queries are the rows, which are uniform in a cube"),
        "index": Setting("", "search an Index with this scan_dtype, which was built beforehand", tuple(SCAN_DTYPES)),
    },
    k_at_most="n",
    takes_integers=True,
    case=_case,
)
