"""The derivative of matmul, which is made of further products."""

import functools
from collections.abc import Sequence

from jax_kernels.operations.activation import calls
from jax_kernels.operations.activation import plain as activation
from jax_kernels.operations.core.arrays import product_rule, scaled_to_float16, summed_to, total, widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Names, Results
from jax_kernels.operations.core.rules import Gradients, Pullback
from jax_kernels.operations.matmul import plain
from jax_kernels.operations.matmul.definition import MATMUL, Operands, Options, weights
from jax_kernels.operations.matmul.plain import bare_product, scaled
from jax_kernels.operations.quantized import fp8_activations
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.choice import INVARIANT
from jax_kernels.runtime.shapes import Tensor, is_one


def jvp(xp: Backend, x: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
    bare = plain.with_float16_range(x, options)
    multiply = functools.partial(bare_product, xp, options=fp8_activations.unrounded(bare))
    # Where the tangent does not depend on the bare products, they are never stored.
    is_fused = not options.activation and x.up is None and tangents.a_scale is None and tangents.b_scale is None
    sums = [None] if is_fused else [bare_product(xp, x.a, weight, bare) for weight in weights(x)]
    # The framework's activation differs from the kernel's in its last bits, which batch_invariant does not allow.
    is_called = is_fused or xp.implementation_here() == INVARIANT
    out = xp.call(MATMUL, x, options)[0] if is_called else plain.epilogue(xp, sums, x, options)
    dtype = dtypes.common(plain.accumulator_dtype(x, options), "float32")
    terms = [(product_rule(multiply, x, tangents), x.a_scale, x.b_scale), (tangents.bias,)]
    terms += [(tangents.a_scale, sums[0], x.b_scale), (tangents.b_scale, sums[0], x.a_scale)]
    tangent = total(scaled(xp, xp.cast(term, dtype), *factors) for term, *factors in terms if term is not None)
    if not is_fused:
        of_inputs = [tangent]
        if x.up is not None:
            of_inputs.append(product_rule(multiply, (x.a, x.up), (tangents.a, tangents.up)))
        tangent = activation.tangent(xp, options.activation, plain.pre_activations(xp, sums, x), of_inputs)
    return [out], [xp.broadcast(xp.cast(tangent, options.out_dtype), out.shape)]


def _shared_axes(x: Tensor, other: Tensor) -> list[int]:
    """The batch axes along which x is broadcast to meet another array."""
    return [axis for axis, size in enumerate(x.shape[:-2]) if is_one(size) and not is_one(other.shape[axis])]


def _gradient_product(
    xp: Backend, pair: Sequence[Tensor], transposes: tuple[bool, bool], like: Tensor, dtype: str, options: Options
) -> Tensor:
    """A product that is the gradient of `like`, and so is summed along the batch axes in which that is broadcast."""
    rank, shared = len(like.shape) - 2, _shared_axes(like, pair[0])
    a, b = (xp.moveaxis(x, shared, range(rank - len(shared), rank)) for x in pair) if shared else pair
    dtype = "float32" if dtypes.is_fp8(dtype) else dtype
    product = Options(dtype, *transposes, precision=options.precision, summed=len(shared), is_gradient=True)
    (out,) = xp.call(MATMUL, Operands(a, b), product)
    return out.reshape(like.shape) if shared else out


def gradient_of(xp: Backend, name: str, g: Tensor, a: Tensor, b: Tensor, dtype: str, options: Options) -> Tensor:
    """Gives the gradient of "a" or of "b", whose own values are not read, from the gradient g of their bare product.

    They are `g @ b.T` and `a.T @ g`. An operand that is stored transposed gets the transpose of that, which is the
    product of the same two matrices in the other order. g is first rounded to the operands' dtype, so that the product
    runs on the kernels too. Where g may be out of float16's range, a power of two is taken out until after the product.
    """
    transpose_a, transpose_b = options.transpose_a, options.transpose_b
    narrow = dtypes.common(dtypes.of(a), dtypes.of(b))
    like, is_transposed = (a, transpose_a) if name == "a" else (b, transpose_b)
    # A vector may have batch axes that neither matrix has.
    sizes = zip(g.shape, a.shape[:-2], b.shape[:-2], strict=False)
    batch = [1 if is_one(of_a) and is_one(of_b) else size for size, of_a, of_b in sizes]
    g, factor = summed_to(g, (*batch, *g.shape[-2:])), None
    if narrow == "float16" and not options.ends_as_float16 and dtypes.of(g) != "float16":
        g, factor = scaled_to_float16(xp, widened(xp, g), [*_shared_axes(like, g), -1 if name == "a" else -2])
    g, dtype = xp.cast(g, narrow), dtype if factor is None else "float32"
    if name == "a" and transpose_a:
        pair, transposes = (b, g), (transpose_b, True)
    elif name == "a":
        pair, transposes = (g, b), (False, not transpose_b)
    elif transpose_b:
        pair, transposes = (g, a), (True, transpose_a)
    else:
        pair, transposes = (a, g), (not transpose_a, False)
    found = _gradient_product(xp, pair, transposes, like, dtype, options)
    return found if factor is None else found * (factor.mT if is_transposed else factor)


def _through_epilogue(xp: Backend, x: Operands, options: Options, g: Tensor, wanted: Names) -> Gradients:
    """Gives the vectors' gradients, and under the names "b" and "up" those of the bare products with these weights."""
    found, is_linear = {}, not options.activation and x.up is None
    # The bare products were never stored, so they are computed again where the derivative depends on them.
    sums = None if is_linear and not {"a_scale", "b_scale"} & set(wanted) else bare_product(xp, x.a, x.b, options)
    if not is_linear:
        products = [sums] if x.up is None else [sums, bare_product(xp, x.a, x.up, options)]
        g, *of_up = calls.gradients(xp, options.activation, plain.pre_activations(xp, products, x), widened(xp, g))
        if of_up:
            found["up"] = of_up[0]
    factors = {"a_scale": (sums, x.b_scale), "b_scale": (sums, x.a_scale), "bias": ()}
    found |= {name: scaled(xp, g, *factors[name]) for name in factors if name in wanted}
    return found | {"b": scaled(xp, g, x.a_scale, x.b_scale)}


def vjp(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    (g,), wanted, bare = pullback.cotangents, pullback.wanted, plain.with_float16_range(x, options)
    g = g.reshape(*g.shape[:-2], *[1] * options.summed, *g.shape[-2:]) if options.summed else g
    found, of_a = dict(_through_epilogue(xp, x, options, g, wanted)), []
    for name, w in zip(("b", "up"), weights(x), strict=False):
        if "a" in wanted:
            dtype = dtypes.of(x.a) if x.up is None else plain.accumulator_dtype(x, options)
            of_a.append(gradient_of(xp, "a", found[name], x.a, w, dtype, bare))
        if name in wanted:
            found[name] = gradient_of(xp, "b", found[name], x.a, w, dtypes.of(w), bare)
    return found | {"a": total(of_a)}
