"""The derivative of dot_general, which is made of further such products."""

from jax_kernels.operations.core.arrays import product_rule, scaled_to_float16, widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.core.rules import Gradients, Pullback
from jax_kernels.operations.dot_general.definition import DOT_GENERAL, Operands, Options, spelled_out
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def jvp(xp: Backend, x: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
    def multiply(lhs: Tensor, rhs: Tensor) -> Tensor:
        return xp.call(DOT_GENERAL, Operands(lhs, rhs), options)[0]

    return [multiply(*x)], [product_rule(multiply, x, tangents)]


def vjp(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    """As in matmul, the cotangent of 16-bit operands is rounded to their dtype, so that the kernels serve it too."""
    (shapes, spelled), narrow = spelled_out(x, options), dtypes.common(dtypes.of(x.lhs), dtypes.of(x.rhs))
    g, factor, found = pullback.cotangents[0].reshape(shapes[2]), None, {}
    if narrow == "float16" and dtypes.of(g) != narrow:
        g, factor = scaled_to_float16(xp, widened(xp, g), range(len(g.shape)))
    for name in pullback.wanted:
        i, dtype = Operands._fields.index(name), dtypes.of(getattr(x, name))
        dtype = "float32" if factor is not None or dtypes.is_fp8(dtype) else dtype
        dtype = narrow if dtypes.is_complex(narrow) else dtype
        pair = Operands(xp.cast(g, narrow) if narrow == "bfloat16" else g, x[1 - i].reshape(shapes[1 - i]))
        product = spelled._replace(lhs=spelled.out, rhs=spelled.ids[1 - i], out=spelled.ids[i], out_dtype=dtype)
        (gradient,) = xp.call(DOT_GENERAL, pair, product)
        found[name] = (gradient if factor is None else gradient * factor.reshape(())).reshape(x[i].shape)
    return found
