"""matmul_top_k's inputs, and how we and the peers compute it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, normals, with_unstable


def _searches_agree(scores: Any, indices: Any, their_scores: Any, their_indices: Any) -> jax.Array:
    """Scores that differ by a rounding may swap places, so nearly all the indices must be the same."""
    return case.is_near(scores, their_scores) & (jnp.mean(indices == their_indices) >= 0.99)


def _case(w: Row) -> Case:
    m, n, d, k = w["m"], w["n"], w["d"], w["k"]

    def make(key: jax.Array) -> list[jax.Array]:
        queries, distinct = normals(key, [(m, d), (-(-n // w["repeats"]), d)], w["dtype"])
        return [queries, jnp.repeat(distinct, w["repeats"], 0)[:n]]

    def xla(queries: jax.Array, database: jax.Array, **options: Any) -> Any:
        scores = jnp.matmul(queries, database.T, precision="highest", preferred_element_type=jnp.float32)
        return lax.top_k(scores, k, **options)

    def with_torch(torch: Any, queries: Any, database: Any) -> Any:
        if queries.is_cuda and queries.dtype != torch.float32:
            return torch.mm(queries, database.T, out_dtype=torch.float32).topk(k)
        return (queries.float() @ database.T.float()).topk(k)

    return Case(
        make=make,
        ours=lambda api, *inputs, **options: api.matmul_top_k(*inputs, k, **options),
        xla=with_unstable(xla),
        torch=with_torch,
        agrees=_searches_agree,
        operations=2 * m * n * d,
        peak_bytes=24 * m * n,
    )


BENCHMARK = Benchmark(
    sizes={
        "m": Key(128, "queries"),
        "n": Key(2048, "rows of the database"),
        "d": Key(256, "their width"),
        "k": Key(512, "entries to select"),
    },
    keys={
        "dtype": Key("bfloat16", case.DTYPES),
        "repeats": Key(1, "each row of the database stands this many times in a run"),
    },
    selects=True,
    case=_case,
)
