"""What the benchmarks of `matmul_top_k` and `knn` have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.bench import case
from jax_kernels.bench.case import Setting, WorkloadView, normals
from jax_kernels.bench.cases import quantized

SIZES = {
    "m": Setting(128, "queries"),
    "n": Setting(2048, "rows of the database"),
    "d": Setting(256, "their width"),
    "k": Setting(512, "entries to select"),
}
OPTIONS = {
    "dtype": Setting("bfloat16", case.DTYPE_HELP),
    "repeats": Setting(1, "each row of the database stands this many times in a run"),
    **quantized.OPTIONS,
}
# The peers store all their scores. Above _MAX_SCORES they take the queries in blocks, of _SCORES_PER_BLOCK scores each.
_MAX_SCORES, _SCORES_PER_BLOCK = 1 << 30, 1 << 29
_FLASHLIB_MAX_K = 128  # With k = 1024, its first call stalls on the host for over a minute, and ignores Ctrl-C.


def operands(workload: WorkloadView, key: jax.Array) -> list[jax.Array]:
    m, n, d, repeats = (workload[name] for name in ("m", "n", "d", "repeats"))
    queries, distinct_rows = normals(key, [(m, d), (-(-n // repeats), d)], workload["dtype"])
    return [queries, jnp.repeat(distinct_rows, repeats, 0)[:n]]


def bias_or_mask_shape(workload: WorkloadView, kind: str) -> tuple[int, ...]:
    """The shape of a bias or a mask: [n] for the kind "rows", which all queries share, and [m, n] for "queries"."""
    return (workload["n"],) if kind == "rows" else (workload["m"], workload["n"])


def _query_blocks(workload: WorkloadView) -> list[slice]:
    size = workload["m"] if workload["m"] * workload["n"] <= _MAX_SCORES else max(1, _SCORES_PER_BLOCK // workload["n"])
    return [slice(start, start + size) for start in range(0, workload["m"], size)]


def in_blocks(workload: WorkloadView, search: Callable[..., Any]) -> Callable[..., Any]:
    """An XLA peer that calls `search(query_block, *inputs)` for each slice of the queries, and joins the results.

    An optimization barrier keeps XLA from holding the scores of all blocks at once.
    """

    def search_all_blocks(*inputs: Any, **options: Any) -> Any:
        parts: list[Any] = []
        for query_block in _query_blocks(workload):
            if parts:
                inputs, parts = lax.optimization_barrier((inputs, parts))
            parts.append(search(query_block, *inputs, **options))
        return [jnp.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    return search_all_blocks


def xla_products(queries: jax.Array, database: jax.Array) -> jax.Array:
    if not jnp.issubdtype(queries.dtype, jnp.floating):
        queries, database = queries.astype(jnp.float32), database.astype(jnp.float32)
    return jnp.matmul(queries, database.T, precision="highest", preferred_element_type=jnp.float32)


def torch_products(torch: Any, queries: Any, database: Any) -> Any:
    if queries.is_cuda and queries.dtype == database.dtype and queries.dtype in (torch.bfloat16, torch.float16):
        return torch.mm(queries, database.T, out_dtype=torch.float32)
    return queries.float() @ database.T.float()


def _agree(scores: Any, indices: Any, their_scores: Any, their_indices: Any) -> jax.Array:
    """Whether the scores are close and 99% of the indices equal. Scores that differ by a rounding may swap places.

    A slot that knn leaves empty has an infinite score, and the peers keep a filtered row's index there.
    """
    is_empty = jnp.isinf(their_scores) & (scores == their_scores)
    finite = (jnp.where(is_empty, 0, x) for x in (scores, their_scores))
    return case.is_near(*finite) & (jnp.mean((indices == their_indices) | (is_empty & (indices == -1))) >= 0.99)


def make_case(
    workload: WorkloadView, torch_search: Callable[..., Any], suits_flashlib: bool, **fields: Any
) -> case.Case:
    """Builds the case of a search.

    Args:
      torch_search: the torch peer for one block. It takes the torch module, a slice of the queries, and the inputs.
      suits_flashlib: whether the search is the same work as finding L2 neighbours, which is all that FlashLib does.
      fields: the remaining fields of the `Case`.
    """

    def with_torch(module: Any, *inputs: Any) -> Any:
        parts = [torch_search(module, query_block, *inputs) for query_block in _query_blocks(workload)]
        return parts[0] if len(parts) == 1 else [module.cat(arrays) for arrays in zip(*parts, strict=True)]

    def with_flashlib(module: Any, *inputs: Any) -> Any:
        return module.flash_knn(*inputs[:2], workload["k"])

    m, n, d = workload["m"], workload["n"], workload["d"]
    unquantized = case.Case(
        torch_peer=with_torch,
        libraries={"flashlib": with_flashlib} if suits_flashlib and workload["k"] <= _FLASHLIB_MAX_K else {},
        agrees=_agree,
        flops=2 * m * n * d * (2 if workload["dtype"] == "float32" else 1),  # TF32 has half the rate.
        peak_bytes=24 * min(m * n, _MAX_SCORES),
        **fields,
    )
    return quantized.quantize_case(workload, unquantized, weights=[1])
