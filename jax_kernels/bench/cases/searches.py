"""What the cases of matmul_top_k and knn have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.bench import case
from jax_kernels.bench.case import Key, Row, normals
from jax_kernels.bench.cases import quantized

SIZES = {
    "m": Key(128, "queries"),
    "n": Key(2048, "rows of the database"),
    "d": Key(256, "their width"),
    "k": Key(512, "entries to select"),
}
KEYS = {
    "dtype": Key("bfloat16", case.DTYPES),
    "repeats": Key(1, "each row of the database stands this many times in a run"),
    **quantized.KEYS,
}
# The peers store their scores. Where there are more than the first of these, they take the second at a time.
_MOST_SCORES, _BLOCK_SCORES = 1 << 30, 1 << 29
_FLASHLIB_MOST_K = 128  # With k = 1024, its first call stalls on the host for over a minute, and ignores Ctrl-C.


def operands(w: Row, key: jax.Array) -> list[jax.Array]:
    queries, distinct = normals(key, [(w["m"], w["d"]), (-(-w["n"] // w["repeats"]), w["d"])], w["dtype"])
    return [queries, jnp.repeat(distinct, w["repeats"], 0)[: w["n"]]]


def shape_for(w: Row, kind: str) -> tuple[int, ...]:
    """Of a bias or a mask."""
    return (w["n"],) if kind == "rows" else (w["m"], w["n"])


def _blocks(w: Row) -> list[slice]:
    size = w["m"] if w["m"] * w["n"] <= _MOST_SCORES else max(1, _BLOCK_SCORES // w["n"])
    return [slice(start, start + size) for start in range(0, w["m"], size)]


def in_blocks(w: Row, search: Callable[..., Any]) -> Callable[..., Any]:
    """`search` also takes the slice of the queries to serve. A barrier keeps XLA from holding all blocks' scores."""

    def whole(*inputs: Any, **options: Any) -> Any:
        parts: list[Any] = []
        for some in _blocks(w):
            inputs, parts = lax.optimization_barrier((inputs, parts)) if parts else (inputs, parts)
            parts.append(search(some, *inputs, **options))
        return [jnp.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    return whole


def xla_products(queries: jax.Array, database: jax.Array) -> jax.Array:
    return jnp.matmul(queries, database.T, precision="highest", preferred_element_type=jnp.float32)


def torch_products(torch: Any, queries: Any, database: Any) -> Any:
    if queries.is_cuda and queries.dtype != torch.float32:
        return torch.mm(queries, database.T, out_dtype=torch.float32)
    return queries.float() @ database.T.float()


def _agree(scores: Any, indices: Any, their_scores: Any, their_indices: Any) -> jax.Array:
    """Scores that differ by a rounding may swap places, so nearly all the indices must be the same.

    A slot that knn leaves empty has an infinite score, and the peers keep a filtered row's index there.
    """
    is_empty = jnp.isinf(their_scores) & (scores == their_scores)
    finite = (jnp.where(is_empty, 0, x) for x in (scores, their_scores))
    return case.is_near(*finite) & (jnp.mean((indices == their_indices) | (is_empty & (indices == -1))) >= 0.99)


def case_of(w: Row, torch: Callable[..., Any], is_l2: bool, **fields: Any) -> case.Case:
    """FlashLib finds only L2 neighbours, so it is a peer where that is the same work. float32 counts as TF32."""

    def with_torch(module: Any, *inputs: Any) -> Any:
        parts = [torch(module, some, *inputs) for some in _blocks(w)]
        return parts[0] if len(parts) == 1 else [module.cat(arrays) for arrays in zip(*parts, strict=True)]

    def with_flashlib(module: Any, *inputs: Any) -> Any:
        return module.flash_knn(*inputs[:2], w["k"])

    plain = case.Case(
        torch=with_torch,
        libraries={"flashlib": with_flashlib} if is_l2 and w["k"] <= _FLASHLIB_MOST_K else {},
        agrees=_agree,
        operations=2 * w["m"] * w["n"] * w["d"] * (2 if w["dtype"] == "float32" else 1),
        peak_bytes=24 * min(w["m"] * w["n"], _MOST_SCORES),
        **fields,
    )
    return quantized.case_of(w, plain, [1])
