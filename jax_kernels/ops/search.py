"""How matmul_top_k is lowered: by the search kernels on blocks of queries, or by XLA on blocks of the database."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.kernels.gemm import plan
from jax_kernels.kernels.gemm.checks import broadcast
from jax_kernels.kernels.gemm.layout import lay_out
from jax_kernels.kernels.search import plan as search_plan
from jax_kernels.kernels.top_k.plan import Options
from jax_kernels.ops import arrays, product_xla, top_k_sharded
from jax_kernels.ops.primitive import Site
from jax_kernels.ops.product import prepare
from jax_kernels.ops.scope import Scope
from jax_kernels.ops.top_k import serve as serve_top_k
from jax_kernels.runtime.tunable import Array, Tunable

# What a symbolic number of queries is worked through at a time: a tile's worth.
_SYMBOLIC_BLOCK = 128
_LAST = np.uint32(0xFFFFFFFF).view(np.float32)


def lenient(scope: Scope) -> Scope:
    """For the selections within a search. Demanding a kernel is about the product."""
    return dataclasses.replace(scope, implementation=None) if scope.implementation == "cute" else scope


def _select(site: Site, x: jax.Array, k: int) -> Any:
    inner = dataclasses.replace(site, operation="top_k", operands=[x], results=(), scope=lenient(site.scope))
    return serve_top_k(inner, x, options=Options(k))


def _launch(site: Site, tunable: Tunable[Any], inputs: list[Any], options: Any) -> list[Any]:
    """For the steps after a search's first product, which have no other version."""
    inner = dataclasses.replace(
        site, operands=inputs, results=(), scope=dataclasses.replace(site.scope, implementation="cute")
    )
    choice: Any = inner.choose(tunable, inputs, options)
    return site.launch(choice, inputs)


def _with_kernels(site: Site, operands: Sequence[jax.Array], options: plan.Options, k: int) -> Any:
    """The results, or None if the kernels do not serve."""
    given = [Array(x.shape, x.dtype.name) for x in operands]
    layout = lay_out(given, options)
    types = [jax.ShapeDtypeStruct(steps.shape, steps.dtype) for steps in layout.steps]
    (_, m, d), n = types[0].shape, types[1].shape[1]
    batch = next((x.shape[0] for x in types if x.shape[0] != 1), 1)
    veto: str | None
    if any(map(jax.export.is_symbolic_dim, (batch, n, d))):
        veto, batch, n, d = "the database's shape is symbolic", 1, 1, 1
    else:
        veto = search_plan.refusal(k, given[1], layout.steps[1]) or site.partitioning_veto
    method = search_plan.method_for(batch, n, d, k, len(operands) > 2)
    is_symbolic = jax.export.is_symbolic_dim(m)
    block = min(method.queries, _SYMBOLIC_BLOCK) if is_symbolic else search_plan.block_size(m, method.queries)
    first = [types[0].update(shape=(batch, block, d)), *types[1:]]
    choice = site.choose(
        method.product, first, method.options, veto, copies=layout.copies(("queries", "database", "bias"), given)
    )
    if not choice:
        return None
    queries, *others = (prepare(x, steps) for x, steps in zip(operands, layout.steps, strict=True))
    queries = jnp.broadcast_to(queries, (batch, m, d))
    queries = jnp.pad(queries, ((0, 0), (0, block), (0, 0))) if is_symbolic else queries

    def launch(tunable: Tunable[Any], inputs: list[Any], options: Any) -> list[Any]:
        return site.launch(choice, inputs) if tunable is choice.tunable else _launch(site, tunable, inputs, options)

    def search(some: jax.Array) -> Any:
        return search_plan.search(launch, method, [some, *others], k)

    def step(number: jax.Array, results: Any) -> Any:
        """The last block is moved back to fit, and does some queries again."""
        found = search(lax.dynamic_slice_in_dim(queries, number * block, block, 1))
        return [
            lax.dynamic_update_slice_in_dim(x, new, number * block, 1) for x, new in zip(results, found, strict=True)
        ]

    if block == m:
        return search(queries)
    empty = [jnp.zeros_like(queries, dtype, (*queries.shape[:2], k)) for dtype in (jnp.float32, jnp.int32)]
    return [x[:, :m] for x in lax.fori_loop(0, (m + block - 1) // block, step, empty)]


def _rows(database: jax.Array, start: Any, size: int) -> jax.Array:
    """Sliced as integers, and inside the loop: the CPU would first widen all of a 16-bit database to float32."""
    if database.dtype.itemsize > 2 or database.dtype == jnp.bool_:
        return lax.dynamic_slice_in_dim(database, start, size, -2)
    database, start = lax.optimization_barrier((database, start))
    bits = lax.bitcast_convert_type(database, f"uint{8 * database.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.dynamic_slice_in_dim(bits, start, size, -2), database.dtype)


def _with_xla(site: Site, operands: Sequence[jax.Array], product: product_xla.Product, k: int, rows: Any) -> Any:
    (queries, database, *bias), n = operands, operands[1].shape[-2]
    size: Any = n if jax.export.is_symbolic_dim(n) else search_plan.database_block(rows, n, queries.shape[-1], k)

    def scores_from(start: Any) -> jax.Array:
        part = _rows(database, start, size)
        vectors = {"bias": lax.dynamic_slice_in_dim(bias[0], start, size, -1)} if bias else {}
        sums = product_xla.multiply(queries, part, product, "cpu" in site.platforms)
        return product_xla.finish([sums], vectors, product.options)

    def step(number: jax.Array, best: Any) -> Any:
        """The last block is moved back to fit. Its rows that were seen before rank last, behind k real ones."""
        start = jnp.minimum(number * size, n - size).astype(jnp.int32)
        is_new = start + jnp.arange(size, dtype=jnp.int32) >= number * size
        values, indices = _select(site, jnp.where(is_new, scores_from(start), _LAST), k)
        values, places = _select(site, jnp.concatenate([best[0], values], -1), k)
        return values, top_k_sharded.take(jnp.concatenate([best[1], indices + start], -1), places)

    first = tuple(_select(site, scores_from(0), k))
    return first if size == n else lax.fori_loop(1, -(-n // size), step, first)


def serve(site: Site, *operands: jax.Array, k: int, precision: Any) -> Any:
    batch: Any = broadcast([x.shape[:-2] for x in operands])
    shape = (*batch, operands[0].shape[-2], k)
    if arrays.is_empty(shape):
        return [jnp.zeros(shape, dtype) for dtype in (jnp.float32, jnp.int32)]
    options = plan.Options("float32", transpose_b=True, extras=("bias",) * (len(operands) - 2))
    found = None if arrays.is_empty(operands[0].shape) else _with_kernels(site, operands, options, k)
    if found is None:
        rows = math.prod(plan.UNKNOWN_SIZE if jax.export.is_symbolic_dim(size) else size for size in shape[:-1])
        found = _with_xla(site, operands, product_xla.Product(options, precision), k, rows)
    return [x.reshape(shape) for x in found]
