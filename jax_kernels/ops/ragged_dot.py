"""jk.ragged_dot: its checks, its primitive and its rules.

The primitive's operands lead with the same number of batch axes, which vmap adds. With ragged "rows" they
are lhs [..., m, k], rhs [..., groups, k, n] and sizes [..., groups]. With ragged "k", which is the gradient of
rhs, the second is [..., m, n] and the result [..., groups, k, n].
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.kernels.gemm import checks
from jax_kernels.kernels.gemm.ragged_plan import ALIGNMENT, RAGGED, Options
from jax_kernels.kernels.top_k.checks import flag
from jax_kernels.ops import arrays, meshes
from jax_kernels.ops import scope as scopes
from jax_kernels.ops.custom_call import like
from jax_kernels.ops.matmul import resolve_precision, result_dtype
from jax_kernels.ops.primitive import Site, define
from jax_kernels.ops.product_xla import common_dtype, sum_dtype
from jax_kernels.ops.scope import Scope


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    *,
    transpose_rhs: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Multiplies each run of `group_sizes[g]` rows of `lhs` by `rhs[g]`, as `lax.ragged_dot` does.

    Rows past the last group are zero, groups past the last row are cut, and a negative size counts as zero.

    Args:
      lhs: [m, k].
      rhs: [groups, k, n], or [groups, n, k] with `transpose_rhs`.
      group_sizes: [groups] integers. They are read on the device.

    >>> rhs = jnp.array([[[2.0]], [[3.0]]])
    >>> jk.ragged_dot(jnp.ones((4, 1)), rhs, jnp.array([1, 2]))[:, 0].tolist()
    [2.0, 3.0, 3.0, 0.0]
    """
    lhs, rhs, sizes = (
        arrays.as_array(lhs, "lhs"),
        arrays.as_array(rhs, "rhs"),
        arrays.as_counts(group_sizes, "group_sizes"),
    )
    is_integer = jnp.issubdtype(sizes.dtype, jnp.integer)
    checks.check_ragged(lhs.shape, rhs.shape, sizes, is_integer, flag(transpose_rhs, "transpose_rhs"))
    options = Options(result_dtype(lhs, rhs, preferred_element_type), "rows", bool(transpose_rhs))
    return _run(lhs, rhs, sizes, options, resolve_precision(precision, lhs, rhs), scopes.current(implementation))


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _run(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, options: Options, precision: Any, scope: Scope) -> jax.Array:
    dtype = common_dtype(lhs.dtype, rhs.dtype)
    operands = lhs.astype(dtype), rhs.astype(dtype), arrays.narrow_counts(sizes)
    return _multiply(*operands, options=options, precision=precision, scope=scope)


def _multiply(*operands: jax.Array, **parameters: Any) -> jax.Array:
    if meshes.explicit_mesh(operands):
        return _on_explicit_mesh(*operands, **parameters)
    return _ragged_p.bind(*meshes.vary_alike(operands), **parameters)


def _ends(sizes: jax.Array, m: Any) -> jax.Array:
    """Where each group ends. Every partial sum is capped, so that none wraps."""
    cap = jnp.asarray(m, jnp.uint32)
    capped = jnp.minimum(jnp.maximum(sizes, 0).astype(jnp.uint32), cap)
    return lax.associative_scan(lambda a, b: jnp.minimum(a + b, cap), capped, axis=sizes.ndim - 1).astype(jnp.int32)


def _sizes_within(ends: jax.Array, start: Any, rows: Any) -> jax.Array:
    """The groups' sizes among the `rows` rows from `start` on."""
    return jnp.diff(jnp.clip(ends - start, 0, rows), prepend=jnp.int32(0))


def _on_explicit_mesh(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, options: Options, **parameters: Any
) -> jax.Array:
    """Batches, m, k and n stay split; the groups are gathered."""
    (m, k), b_axes = meshes.axes_of(lhs)[-2:], meshes.axes_of(rhs)
    is_rows = options.ragged == "rows"
    b_k, n = b_axes[:-3:-1] if options.transpose_rhs else b_axes[-2:]
    leading = [meshes.axes_of(x)[: sizes.ndim - 1] for x in (lhs, rhs, sizes)]
    wanted: list[meshes.Axes] = [*meshes.first_split(leading), m, n, k if k == b_k or not is_rows else ()]
    *batch, m, n, k = meshes.disjoint(wanted)
    weights = [(), n, k] if options.transpose_rhs else [(), k, n]
    tails: list[list[meshes.Axes]] = [[m, k], weights if is_rows else [m, n], [()]]
    inputs = [meshes.where_sized([*batch, *tail], x.shape) for x, tail in zip((lhs, rhs, sizes), tails, strict=True)]
    summed = k if is_rows else m

    def local(a: jax.Array, b: jax.Array, own: jax.Array) -> jax.Array:
        own = _sizes_within(_ends(own, lhs.shape[-2]), lax.axis_index(m) * a.shape[-2], a.shape[-2]) if m else own
        if not summed:
            return _multiply(a, b, own, options=options, **parameters)
        wide = dataclasses.replace(options, out_dtype=sum_dtype(a.dtype, b.dtype, options.out_dtype).name)
        return lax.psum(_multiply(a, b, own, options=wide, **parameters), summed).astype(options.out_dtype)

    return meshes.on_shards(local, [lhs, rhs, sizes], inputs, [*batch, *([m, n] if is_rows else weights)])


def _abstract(lhs: Any, rhs: Any, sizes: Any, *, options: Options, **_: Any) -> Any:
    batch: Any = checks.broadcast([x.shape[: sizes.ndim - 1] for x in (lhs, rhs, sizes)])
    n = rhs.shape[-1 - options.transpose_rhs]
    rows = (lhs.shape[-2],) if options.ragged == "rows" else (sizes.shape[-1], lhs.shape[-1])
    return like(lhs, (*batch, *rows, n), options.out_dtype)


def _with_xla(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, options: Options, precision: Any, on_cpu: bool
) -> jax.Array:
    """The operands are [sets, ...]. The sets are laid end to end, each with a group for its last rows."""
    (sets, m, _), dtype = lhs.shape, sum_dtype(lhs.dtype, rhs.dtype, options.out_dtype)
    lhs, rhs = (x.astype(dtype if on_cpu else x.dtype) for x in (lhs, rhs))
    ends = _ends(sizes, m)
    sizes = _sizes_within(ends, 0, m)
    sizes = (jnp.concatenate([sizes, m - ends[:, -1:]], 1) if sets != 1 else sizes).reshape(-1)
    if options.ragged == "k":
        numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())
        out = lax.ragged_dot_general(lax.collapse(lhs, 0, 2), lax.collapse(rhs, 0, 2), sizes, numbers, precision, dtype)
        return out.reshape(sets, -1, *out.shape[1:])[:, : ends.shape[1]]
    rhs = jnp.broadcast_to(rhs, (sets, *rhs.shape[1:]))
    rhs = rhs.mT if options.transpose_rhs else rhs
    rhs = jnp.pad(rhs, ((0, 0), (0, int(sets != 1)), (0, 0), (0, 0)))
    out = lax.ragged_dot(lax.collapse(lhs, 0, 2), lax.collapse(rhs, 0, 2), sizes, precision, dtype)
    return jnp.where(
        (jnp.arange(m, dtype=jnp.int32)[None] < ends[:, -1:])[..., None], out.reshape(sets, m, out.shape[-1]), 0
    )


def _aligned(x: jax.Array, axes: int) -> jax.Array:
    padding = [(0, 0 if jax.export.is_symbolic_dim(size) else -size % ALIGNMENT) for size in x.shape[-axes:]]
    return jnp.pad(x, [(0, 0)] * (x.ndim - axes) + padding) if any(after for _, after in padding) else x


def _serve(site: Site, *operands: jax.Array, options: Options, precision: Any) -> jax.Array:
    out, rank, is_rows = (
        _abstract(*map(jax.typeof, operands), options=options),
        operands[2].ndim - 1,
        options.ragged == "rows",
    )
    if arrays.is_empty(*(x.shape for x in operands)):
        return jnp.zeros(out.shape, out.dtype)

    def as_sets(x: jax.Array, may_share: bool = False) -> jax.Array:
        batch = x.shape[:rank] if may_share and math.prod(x.shape[:rank]) == 1 else out.shape[:rank]
        return jnp.broadcast_to(x, (*batch, *x.shape[rank:])).reshape(math.prod(batch), *x.shape[rank:])

    lhs, rhs, sizes = as_sets(operands[0]), as_sets(operands[1], is_rows), as_sets(operands[2])

    def kernel_inputs(lhs: jax.Array, rhs: jax.Array) -> list[jax.Array]:
        rhs = lax.collapse(_aligned(rhs, 1 + is_rows), 0, 2)
        return [lax.collapse(_aligned(lhs, 1), 0, 2)[None], rhs if is_rows else rhs[None]]

    types = jax.eval_shape(kernel_inputs, lhs, rhs)
    copies = [
        f"{name} (padded)" for name, x, y in zip(("lhs", "rhs"), (lhs, rhs), types, strict=True) if x.size != y.size
    ]
    transposed = ["rhs"] * options.transpose_rhs if is_rows else ["lhs"]
    if choice := site.choose(
        RAGGED, [*types, sizes], options, site.partitioning_veto, transposed=transposed, copies=copies
    ):
        (padded,) = site.launch(choice, [*kernel_inputs(lhs, rhs), sizes])
        return (padded if is_rows else padded[:, : out.shape[-2]])[..., : out.shape[-1]].reshape(out.shape)
    return _with_xla(lhs, rhs, sizes, options, precision, "cpu" in site.platforms).astype(out.dtype).reshape(out.shape)


_ragged_p = define("ragged_dot", _abstract, _serve, multiple_results=False)


def _jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    (lhs, rhs, sizes), out = primals, _multiply(*primals, **parameters)
    pairs = [pair for pair in ((tangents[0], rhs), (lhs, tangents[1])) if not any(isinstance(x, ad.Zero) for x in pair)]
    if not pairs or not jnp.issubdtype(out.dtype, jnp.inexact):
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, functools.reduce(jnp.add, [_multiply(*pair, sizes, **parameters) for pair in pairs])


def _transpose(cotangent: Any, lhs: Any, rhs: Any, sizes: Any, *, options: Options, **parameters: Any) -> Any:
    if isinstance(cotangent, ad.Zero):
        return [None, None, None]
    wants_lhs = ad.is_undefined_primal(lhs)
    aval = (lhs if wants_lhs else rhs).aval
    cotangent = cotangent.astype(aval.dtype)
    if options.ragged == "k":
        pair, form = (rhs if wants_lhs else lhs, cotangent), ("rows", wants_lhs)
    elif wants_lhs:
        pair, form = (cotangent, rhs), ("rows", not options.transpose_rhs)
    else:
        pair, form = (cotangent, lhs) if options.transpose_rhs else (lhs, cotangent), ("k", False)
    shared = [axis for axis in range(sizes.ndim - 1) if aval.shape[axis] != cotangent.shape[axis]]
    dtype = sum_dtype(aval.dtype, aval.dtype, aval.dtype) if shared else aval.dtype
    gradient = _multiply(*pair, sizes, options=Options(dtype.name, *form), **parameters)
    gradient = gradient.sum(shared, keepdims=True).astype(aval.dtype)
    return [gradient, None, None] if wants_lhs else [None, gradient, None]


ad.primitive_jvps[_ragged_p] = _jvp
ad.primitive_transposes[_ragged_p] = _transpose
batching.primitive_batchers[_ragged_p] = lambda operands, axes, **parameters: (
    _multiply(*arrays.batch_first(operands, axes), **parameters),
    0,
)
