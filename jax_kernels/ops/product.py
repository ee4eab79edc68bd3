"""The primitive behind jk.matmul and jk.gated_matmul, and its rules.

Its operands are a, b and the extras that the options name, all of one rank: `up` like b, a_scale
[..., m or 1, 1], and b_scale and bias [..., 1, n or 1].
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from jax_kernels.kernels.gemm.checks import broadcast
from jax_kernels.kernels.gemm.layout import Steps, lay_out
from jax_kernels.kernels.gemm.plan import GEMM
from jax_kernels.ops import arrays, meshes, product_xla
from jax_kernels.ops.custom_call import like
from jax_kernels.ops.primitive import Site, define
from jax_kernels.ops.product_xla import Product, finish, split, sum_dtype
from jax_kernels.ops.scope import Scope
from jax_kernels.runtime.tunable import Array


def multiply(*operands: jax.Array, product: Product, scope: Scope) -> jax.Array:
    if meshes.explicit_mesh(operands):
        return _on_explicit_mesh(operands, product, scope)
    return _product_p.bind(*meshes.vary_alike(operands), product=product, scope=scope)


def _sums(a: jax.Array, b: jax.Array, product: Product, scope: Scope) -> jax.Array:
    return multiply(a, b, product=product.plain(sum_dtype(a.dtype, b.dtype, product.options.out_dtype)), scope=scope)


def _on_explicit_mesh(operands: Sequence[jax.Array], product: Product, scope: Scope) -> jax.Array:
    options = product.options
    (*_, m, a_k), (*_, b_k, n) = (
        [*axes[:-2], *axes[:-3:-1]] if transposed else axes
        for axes, transposed in zip(
            map(meshes.axes_of, operands), (options.transpose_a, options.transpose_b), strict=False
        )
    )
    k = a_k
    if a_k != b_k:  # Either gather the operand that is split along K, or split both and sum the results.
        gathered = sum(x.size for x, axes in zip(operands, (a_k, b_k), strict=False) if axes)
        sizes = [gathered, _abstract(*map(jax.typeof, operands), product=product).size]
        k = (a_k or b_k) if not any(map(jax.export.is_symbolic_dim, sizes)) and sizes[1] < sizes[0] else ()
    *batch, m, n, k = meshes.disjoint([*meshes.first_split([meshes.axes_of(x)[:-2] for x in operands]), m, n, k])
    a_axes, b_axes = [k, m] if options.transpose_a else [m, k], [n, k] if options.transpose_b else [k, n]
    tails = [a_axes, b_axes, *(b_axes if name == "up" else [m, n] for name in options.extras)]
    inputs = [meshes.where_sized([*batch, *tail], x.shape) for x, tail in zip(operands, tails, strict=True)]

    def local(*parts: jax.Array) -> jax.Array:
        if not k:
            return multiply(*parts, product=product, scope=scope)
        a, weights, vectors = split(parts, options)
        return finish([lax.psum(_sums(a, w, product, scope), k) for w in weights], vectors, options)

    return meshes.on_shards(local, operands, inputs, [*batch, m, n])


def _abstract(*operands: Any, product: Product, scope: Scope | None = None) -> Any:
    a, b, options = *operands[:2], product.options
    batch: Any = broadcast([x.shape[:-2] for x in operands])
    shape = (*(1 if i in product.summed else size for i, size in enumerate(batch)), a.shape[-2 + options.transpose_a])
    return like(a, (*shape, b.shape[-1 - options.transpose_b]), options.out_dtype)


def _fold_summed(x: jax.Array, summed: tuple[int, ...], k_axis: int) -> jax.Array:
    """Makes the summed batch axes part of K."""
    k_axis += x.ndim
    moved = jnp.moveaxis(x, summed, range(k_axis - len(summed), k_axis))
    shape = [1 if axis in summed else size for axis, size in enumerate(x.shape)]
    shape[k_axis] *= math.prod(x.shape[axis] for axis in summed)
    return moved.reshape(shape)


def prepare(x: jax.Array, steps: Steps) -> jax.Array:
    x = x.astype(steps.dtype)
    x = jnp.swapaxes(x, -1, -2) if steps.swap else x
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, steps.pad)]) if steps.pad else x
    return jnp.broadcast_to(x, steps.expanded).reshape(steps.shape)


def serve(site: Site, *operands: jax.Array, product: Product) -> jax.Array:
    options = product.options
    if "up" in options.extras:
        site = site.named("gated_matmul")
    if not arrays.is_empty(*(x.shape for x in operands)):
        folded = list(operands)
        if product.summed:
            k_axes = (-1 - options.transpose_a, -2 + options.transpose_b)
            folded = [_fold_summed(x, product.summed, axis) for x, axis in zip(operands, k_axes, strict=True)]
        types = [Array(x.shape, x.dtype.name) for x in folded]
        layout = lay_out(types, options)
        inputs = [jax.ShapeDtypeStruct(steps.shape, steps.dtype) for steps in layout.steps]
        transposed = ["a"] * options.transpose_a + ["b"] * options.transpose_b
        copies = layout.copies(("a", "b", *options.extras), types)
        veto = site.partitioning_veto
        if choice := site.choose(GEMM, inputs, layout.options, veto, transposed=transposed, copies=copies):
            (out,) = site.launch(choice, [prepare(x, steps) for x, steps in zip(folded, layout.steps, strict=True)])
            return out.reshape(layout.result)
    a, weights, vectors = split(operands, options)
    return finish([product_xla.multiply(a, w, product, "cpu" in site.platforms) for w in weights], vectors, options)


_product_p = define("matmul", _abstract, serve, multiple_results=False)


def _jvp(primals: Any, tangents: Any, *, product: Product, scope: Scope) -> Any:
    options = product.options
    a, weights, vectors = split(primals, options)
    a_dot, weight_dots, vector_dots = split(tangents, options)
    if not jnp.issubdtype(options.out_dtype, jnp.inexact):
        out = multiply(*primals, product=product, scope=scope)
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())

    # The epilogue is differentiated by JAX, in just those of its inputs that move.
    inputs = {**{str(i): _sums(a, w, product, scope) for i, w in enumerate(weights)}, **vectors}
    dots = {name: dot for name, dot in vector_dots.items() if not isinstance(dot, ad.Zero)}
    for i, (w, w_dot) in enumerate(zip(weights, weight_dots, strict=True)):
        pairs = [pair for pair in ((a_dot, w), (a, w_dot)) if not any(isinstance(x, ad.Zero) for x in pair)]
        if pairs:
            dots[str(i)] = functools.reduce(jnp.add, [_sums(*pair, product, scope) for pair in pairs])

    def epilogue(moving: dict[str, jax.Array]) -> jax.Array:
        now = inputs | moving
        return finish([now[str(i)] for i in range(len(weights))], {name: now[name] for name in vectors}, options)

    out, out_dot = jax.jvp(epilogue, ({name: inputs[name] for name in dots},), (dots,))
    if not options.activation and len(weights) == 1 and not {"a_scale", "b_scale"} & dots.keys():
        # The tangent does not depend on the sums, so they need never be stored.
        out = multiply(*primals, product=product, scope=scope)
    return out, out_dot


def _transpose(cotangent: Any, a: Any, b: Any, *, product: Product, scope: Scope) -> Any:
    """Only plain products are ever linear in an operand."""
    wants_a = ad.is_undefined_primal(a)
    aval, known = (a.aval, b) if wants_a else (b.aval, a)
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    cotangent = cotangent.astype(product_xla.common_dtype(aval.dtype, known.dtype))
    transpose_a, transpose_b = product.options.transpose_a, product.options.transpose_b
    if wants_a:
        pair, flags = (
            ((known, cotangent), (transpose_b, True)) if transpose_a else ((cotangent, known), (False, not transpose_b))
        )
    else:
        pair, flags = (
            ((cotangent, known), (True, transpose_a)) if transpose_b else ((known, cotangent), (not transpose_a, False))
        )
    summed = tuple(axis for axis in range(aval.ndim - 2) if aval.shape[axis] == 1 and known.shape[axis] != 1)
    out_dtype = "float32" if product_xla.is_fp8(aval.dtype) else aval.dtype.name
    options = dataclasses.replace(product.options, out_dtype=out_dtype, transpose_a=flags[0], transpose_b=flags[1])
    gradient = multiply(*pair, product=Product(options, product.precision, summed), scope=scope).astype(aval.dtype)
    return [gradient, None] if wants_a else [None, gradient]


def _batch(operands: Any, axes: Any, *, product: Product, scope: Scope) -> Any:
    product = dataclasses.replace(product, summed=tuple(axis + 1 for axis in product.summed))
    return multiply(*arrays.batch_first(operands, axes), product=product, scope=scope), 0


ad.primitive_jvps[_product_p] = _jvp
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch
