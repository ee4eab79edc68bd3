"""The steps of matmul's plain version that both front ends share. Each brings its own bare product.

A bare product is one before its epilogue, and before it is rounded.
"""

import math
from collections.abc import Sequence

from jax_kernels.operations.activation import calls
from jax_kernels.operations.core.arrays import widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.matmul.definition import MATMUL, Operands, Options
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Shape, Tensor


def accumulator_dtype(x: Operands, options: Options) -> str:
    return dtypes.accumulator(dtypes.of(x.a), dtypes.of(x.b), options.out_dtype)


def bare_product(xp: Backend, a: Tensor, b: Tensor, options: Options) -> Tensor:
    operands = Operands(a, b)
    unrounded = options._replace(out_dtype=accumulator_dtype(operands, options), activation=None)
    return xp.call(MATMUL, operands, unrounded)[0]


def with_float16_range(x: Operands, options: Options) -> Options:
    """The options for a call's bare products, which say whether those end as float16 with no scale on the way."""
    is_float16 = options.ends_as_float16 or options.out_dtype == "float16"
    return options._replace(ends_as_float16=is_float16 and x.a_scale is None and x.b_scale is None)


def scaled(xp: Backend, x: Tensor, *factors: Tensor | None) -> Tensor:
    """Multiplies by those of the factors that are not None, in float32 at least."""
    for factor in factors:
        if factor is not None:
            x = widened(xp, x) * xp.cast(factor, dtypes.common(dtypes.of(x), "float32"))
    return x


def pre_activations(xp: Backend, sums: Sequence[Tensor], x: Operands) -> list[Tensor]:
    """The bare products with b and with any `up`, in float32 at least. The first gets the scales and the bias."""
    first, *others = (widened(xp, each) for each in sums)
    first = scaled(xp, first, x.a_scale, x.b_scale)
    return [first if x.bias is None else first + xp.cast(x.bias, dtypes.of(first)), *others]


def has_epilogue(x: Operands, options: Options) -> bool:
    return bool(options.activation) or any(operand is not None for operand in x[2:])


def epilogue(xp: Backend, sums: Sequence[Tensor], x: Operands, options: Options) -> Tensor:
    """The result, from the bare products with b and, if there is one, with `up`."""
    if not has_epilogue(x, options):
        return xp.cast(sums[0], options.out_dtype)
    return calls.activate(xp, options.activation, pre_activations(xp, sums, x), options.out_dtype)


def folded_shape(shape: Shape, summed: int, k_is_last: bool) -> tuple[Extent, ...]:
    """The shape of an operand whose last `summed` batch axes have been made part of K."""
    batch, count, (rows, columns) = shape[: -2 - summed], math.prod(shape[-2 - summed : -2]), shape[-2:]
    return (*batch, rows, count * columns) if k_is_last else (*batch, count * rows, columns)


def folded(xp: Backend, x: Operands, options: Options) -> Operands:
    """The operands with their summed batch axes made part of K."""

    def fold(matrix: Tensor, k_is_last: bool) -> Tensor:
        moved = xp.moveaxis(matrix, [-2], [-2 - options.summed]) if k_is_last else matrix
        return moved.reshape(folded_shape(matrix.shape, options.summed, k_is_last))

    return Operands(fold(x.a, not options.transpose_a), fold(x.b, options.transpose_b)) if options.summed else x
