"""jk.top_k: its checks, its primitive and its rules."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from jax_kernels.kernels.top_k import checks
from jax_kernels.kernels.top_k.plan import TOP_K, Options
from jax_kernels.ops import arrays, meshes, top_k_sharded, top_k_xla
from jax_kernels.ops import scope as scopes
from jax_kernels.ops.custom_call import like
from jax_kernels.ops.primitive import Site, define
from jax_kernels.ops.scope import Scope

# Under automatic partitioning, a row is selected in parts only if that leaves at most this share of it.
_WORTH_SPLITTING = 1 / 4


def top_k(
    x: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    lengths: ArrayLike | None = None,
    fill_index: int = -1,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The k best entries along an axis, bit for bit those of a stable sort.

    The order is +NaN > +inf > ... > +0 > -0 > ... > -inf > -NaN, with the lower index first among equals.

    Args:
      x: any real dtype and any rank.
      k: from 0 to `x.shape[axis]`.
      largest: False takes the smallest, ascending.
      sorted: False allows any order, the same on every run.
      lengths: integers, shaped like `x` without `axis` or broadcastable to that at the same rank. Only a row's
        first entries count; slots left over come last, and hold `fill_index` and the value that ranks last.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      Values and int32 indices, shaped like `x` with `k` along `axis`.

    >>> values, indices = jk.top_k(jnp.array([3.0, 7.0, 7.0, 1.0]), 2)
    >>> values.tolist(), indices.tolist()
    ([7.0, 7.0], [1, 2])
    """
    x = arrays.as_array(x, "x")
    if not jnp.isdtype(x.dtype, ("bool", "integral", "real floating")) or jax.dtypes.itemsize_bits(x.dtype) < 8:
        raise TypeError(f"x must hold real numbers of 8 bits or more, got {x.dtype}")
    axis = checks.check_axis(axis, x.shape)
    if not jax.export.is_symbolic_dim(k):
        k = checks.integer(k, "k")
    checks.check_k(k, x.shape[axis])
    checks.flag(sorted, "sorted")
    options = Options(k, checks.flag(largest, "largest"), checks.check_fill_index(fill_index))
    if lengths is not None:
        lengths, rows = arrays.as_counts(lengths, "lengths"), x.shape[:axis] + x.shape[axis + 1 :]
        checks.check_lengths(lengths.shape, lengths.dtype, jnp.issubdtype(lengths.dtype, jnp.integer), rows)
    return _top_k(x, lengths, axis, options, scopes.current(implementation))


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _top_k(x: jax.Array, lengths: jax.Array | None, axis: int, options: Options, scope: Scope) -> Any:
    x = jnp.moveaxis(x, axis, -1)
    given = [] if lengths is None else [arrays.narrow_counts(lengths)]
    return tuple(jnp.moveaxis(result, -1, axis) for result in select(x, *given, options=options, scope=scope))


def select(x: jax.Array, *lengths: jax.Array, options: Options, scope: Scope) -> Any:
    """top_k along the last axis. `lengths` is empty, or one int32 array that broadcasts to the rows."""
    if meshes.explicit_mesh([x, *lengths]):
        return _on_explicit_mesh(x, list(lengths), options, scope)
    operands = meshes.vary_alike([x, *(jnp.broadcast_to(length, x.shape[:-1]) for length in lengths)])
    return _top_k_p.bind(*operands, options=options, scope=scope)


def _on_explicit_mesh(x: jax.Array, lengths: list[jax.Array], options: Options, scope: Scope) -> Any:
    local = functools.partial(select, scope=scope)
    *rows, along = meshes.axes_of(x)
    split = [meshes.where_sized(rows[: length.ndim], length.shape) for length in lengths]
    if not along or options.k == 0:
        return meshes.on_shards(
            functools.partial(local, options=options), [x, *lengths], [[*rows, ()], *split], [*rows, ()]
        )
    size = x.shape[-1] // math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in along)

    def on_each(x: jax.Array, *lengths: jax.Array) -> Any:
        starts = lax.axis_index(along)[None] * size
        return top_k_sharded.candidates(local, x[..., None, :], list(lengths), starts, options)

    def on_all(values: jax.Array, indices: jax.Array, *lengths: jax.Array) -> Any:
        return top_k_sharded.merge(local, values, indices, list(lengths), size, options)

    found = meshes.on_shards(on_each, [x, *lengths], [[*rows, along], *split], [*rows, along, ()])
    return meshes.on_shards(on_all, [*found, *lengths], [[*rows, (), ()]] * 2 + split, [*rows, ()])


def _abstract(x: Any, *lengths: Any, options: Options, scope: Scope) -> list[Any]:
    return [like(x, (*x.shape[:-1], options.k), dtype) for dtype in (x.dtype, jnp.int32)]


def _serve_rows(site: Site, x: jax.Array, *lengths: jax.Array, options: Options) -> Any:
    inputs = [x, *lengths]
    is_symbolic = [jax.export.is_symbolic_dim(size) for size in (options.k, *x.shape)]
    veto = "k is symbolic" if is_symbolic[0] else site.partitioning_veto if any(is_symbolic) else None
    if choice := site.choose(TOP_K, inputs, options, veto):
        return site.launch(choice, inputs, row_axes=x.ndim - 1)
    on_cpu = site.platforms == ("cpu",)
    return top_k_xla.top_k(x, next(iter(lengths), None), options.k, options.largest, options.fill_index, on_cpu)


def serve(site: Site, x: jax.Array, *lengths: jax.Array, options: Options) -> Any:
    *rows, n = x.shape
    if arrays.is_empty(rows, [options.k]):
        return [jnp.zeros((*rows, options.k), dtype) for dtype in (x.dtype, jnp.int32)]
    local, parts = functools.partial(_serve_rows, site), site.devices
    is_static = not any(map(jax.export.is_symbolic_dim, (*x.shape, options.k)))
    if parts == 1 or not is_static or n % parts or parts * options.k > n * _WORTH_SPLITTING:
        return local(x, *lengths, options=options)
    # How x is sharded cannot be seen here. Cut into as many parts as there are devices, it splits either way.
    size = n // parts
    starts = jnp.arange(parts, dtype=jnp.int32) * size
    values, indices = top_k_sharded.candidates(local, x.reshape(*rows, parts, size), list(lengths), starts, options)
    return top_k_sharded.merge(local, values, indices, list(lengths), size, options)


_top_k_p = define("top_k", _abstract, serve, multiple_results=True)


def _jvp(primals: Any, tangents: Any, *, options: Options, scope: Scope) -> Any:
    _, *lengths = primals
    values, indices = _top_k_p.bind(*primals, options=options, scope=scope)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in (values, indices)]
    if isinstance(tangents[0], ad.Zero) or arrays.is_empty(values.shape):
        return [values, indices], zeros
    if not lengths:
        return [values, indices], [top_k_sharded.take(tangents[0], indices), zeros[1]]
    filled = top_k_xla.within(lengths[0], options.k)
    moved = top_k_sharded.take(tangents[0], jnp.where(filled, indices, 0))
    return [values, indices], [jnp.where(filled, moved, jnp.zeros((), moved.dtype)), zeros[1]]


def _batch(operands: Any, axes: Any, *, options: Options, scope: Scope) -> Any:
    x, *lengths = arrays.batch_first(operands, axes)
    if axes[0] is None:
        x = jnp.broadcast_to(x, (lengths[0].shape[0], *x.shape[1:]))
    return select(x, *lengths, options=options, scope=scope), (0, 0)


ad.primitive_jvps[_top_k_p] = _jvp
batching.primitive_batchers[_top_k_p] = _batch
