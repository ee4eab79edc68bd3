"""jk.matmul_top_k: its checks, its primitive and its rules.

The primitive's operands have one rank, and batch axes that broadcast: queries [..., m, d], database
[..., n, d] and, optionally, bias [..., 1, n].
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from jax_kernels.kernels.gemm import checks
from jax_kernels.kernels.top_k import checks as top_k_checks
from jax_kernels.kernels.top_k.plan import Options
from jax_kernels.ops import arrays, meshes, search, top_k_sharded
from jax_kernels.ops import scope as scopes
from jax_kernels.ops.custom_call import like
from jax_kernels.ops.matmul import as_real, resolve_precision
from jax_kernels.ops.primitive import define
from jax_kernels.ops.scope import Scope
from jax_kernels.ops.top_k import select


def matmul_top_k(
    queries: ArrayLike,
    database: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`top_k(queries @ database.T + bias, k)` with float32 scores, in under 1 GB of extra memory.

    Args:
      queries: [..., d].
      database: [n, d].
      bias: [n]. A float32 `-0.5 * |row|^2` gives L2 search. Rows with -inf rank last, and keep their indices.
      precision: for float32 operands. None means HIGHEST, because TF32 changes which neighbours are found.

    Returns:
      float32 scores and int32 indices, both [..., k].

    >>> database = jnp.array([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]])
    >>> jk.matmul_top_k(jnp.array([1.0, 1.0]), database, 2)[1].tolist()
    [1, 2]
    """
    queries, database = as_real(queries, "queries"), as_real(database, "database")
    extras = [] if bias is None else [as_real(bias, "bias")]
    checks.check_search(queries.shape, database.shape, next(iter(extras), None))
    k = top_k_checks.integer(k, "k")
    top_k_checks.check_k(k, database.shape[0])
    precision = resolve_precision(lax.Precision.HIGHEST if precision is None else precision, queries, database)
    return _run(k, precision, scopes.current(implementation), queries, database, *extras)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(k: int, precision: Any, scope: Scope, queries: jax.Array, *others: jax.Array) -> Any:
    operands = [lax.expand_dims(x, range(max(queries.ndim, 2) - x.ndim)) for x in (queries, *others)]
    results = _search(*operands, k=k, precision=precision, scope=scope)
    return tuple(x if queries.ndim > 1 else x[0] for x in results)


def _search(*operands: jax.Array, **parameters: Any) -> Any:
    if meshes.explicit_mesh(operands):
        return _on_explicit_mesh(operands, **parameters)
    return _search_p.bind(*meshes.vary_alike(operands), **parameters)


def _on_explicit_mesh(operands: Sequence[jax.Array], k: int, precision: Any, scope: Scope) -> Any:
    """Each device searches its own rows of the database, and only its k candidates travel."""
    axes = [meshes.axes_of(x) for x in operands]
    n, *rows = meshes.disjoint([axes[1][-2] if k else (), *meshes.first_split([x[:-2] for x in axes]), axes[0][-2]])
    tails = [[rows[-1], ()], [n, ()], [(), n]]
    inputs = [meshes.where_sized([*rows[:-1], *tail], x.shape) for x, tail in zip(operands, tails, strict=False)]
    local = functools.partial(_search, precision=precision, scope=scope)
    if not n:
        return meshes.on_shards(functools.partial(local, k=k), operands, inputs, [*rows, ()])
    size = operands[1].shape[-2] // math.prod(meshes.explicit_mesh(operands).shape[name] for name in n)

    def on_each(*parts: jax.Array) -> Any:
        values, indices = local(*parts, k=min(k, size))
        return values[..., None, :], indices[..., None, :] + lax.axis_index(n) * size

    def on_all(values: jax.Array, indices: jax.Array) -> Any:
        among = functools.partial(select, scope=search.lenient(scope))
        return top_k_sharded.merge(among, values, indices, [], size, Options(k))

    found = meshes.on_shards(on_each, operands, inputs, [*rows, n, ()])
    return meshes.on_shards(on_all, found, [[*rows, (), ()]] * 2, [*rows, ()])


def _abstract(*operands: Any, k: int, **_: Any) -> list[Any]:
    batch: Any = checks.broadcast([x.shape[:-2] for x in operands])
    return [like(operands[0], (*batch, operands[0].shape[-2], k), dtype) for dtype in (jnp.float32, jnp.int32)]


_search_p = define("matmul_top_k", _abstract, search.serve, multiple_results=True)


def _jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    values, indices = _search_p.bind(*primals, **parameters)

    def chosen(x: jax.Array) -> jax.Array:
        """Of x [..., n, d], each query's k rows."""
        flat = indices.reshape(*indices.shape[:-2], math.prod(indices.shape[-2:]), 1)
        rows = jnp.take_along_axis(x.astype(jnp.float32), flat, -2, mode="promise_in_bounds")
        return rows.reshape(*indices.shape, x.shape[-1])

    def dot(queries: jax.Array, database: jax.Array) -> jax.Array:
        return (queries.astype(jnp.float32)[..., None, :] * chosen(database)).sum(-1)

    terms = [lambda x: dot(x, primals[1]), lambda x: dot(primals[0], x), lambda x: chosen(x.mT)[..., 0]]
    moving = [term(x) for term, x in zip(terms, tangents, strict=False) if not isinstance(x, ad.Zero)]
    return [values, indices], [functools.reduce(jnp.add, moving), ad.Zero(jax.typeof(indices).to_tangent_aval())]


ad.primitive_jvps[_search_p] = _jvp
batching.primitive_batchers[_search_p] = lambda operands, axes, **parameters: (
    _search(*arrays.batch_first(operands, axes), **parameters),
    (0, 0),
)
