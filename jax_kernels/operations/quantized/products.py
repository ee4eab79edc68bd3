"""What the products with a quantised operand share: their checks, their kernel's inputs, and dequantising.

A view is a `QuantizedView`, the form in which an operation sees a quantised operand. Where no kernel serves, a product
dequantises its operands. So does the product that gives the activations' gradient, unless it `reads_transposed`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_kernels.kernels.gemm.planning.dense import FP8
from jax_kernels.kernels.quantized.planning import tunables
from jax_kernels.kernels.quantized.planning.arguments import ScaleArrays
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.preparation import Preparation, PreparedProduct
from jax_kernels.operations.core.rules import OperandType, Plan, Planner
from jax_kernels.operations.quantized import array
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor
from jax_kernels.runtime.tunable import Array

# Weights that are dequantised to float16 are divided by a factor that brings the largest near this. That leaves
# float16's range to those that are much smaller.
_FLOAT16_PEAK = 2.0**14
# A smaller factor could underflow, or make a bias overflow. Weights that need one give results of zero in float16.
_SMALLEST_FACTOR = 2.0**-90


def values_dtype(x: Tensor) -> str:
    """The dtype of a view's values, or of a plain array."""
    return x.format.dtype if isinstance(x, QuantizedView) else dtypes.of(x)


def check_weights(x: Operands, names: Mapping[str, str], flag: str, is_transposed: bool) -> None:
    """Checks that the weights can be multiplied by the activations, which are the first operand.

    `names` has the operands' public names, and `flag` is the public function's keyword that transposes the weights.
    """
    (first, *weights), first_dtype = present(x), values_dtype(x[0])
    if not isinstance(x[0], QuantizedView):
        if not dtypes.is_float(first_dtype):
            raise TypeError(
                f"{names[first]} must hold real floating-point numbers beside a Quantized, got {first_dtype}"
            )
    elif not (first_dtype in FP8 and values_dtype(x[1]) in FP8 and x[0].zero_points is None):
        raise TypeError(
            f"a Quantized {names[first]} must be fp8 with no zero points, and {names[weights[0]]} must then be "
            f"fp8 too, got {first_dtype} and {values_dtype(x[1])}"
        )
    elif x[0].order is not None or getattr(x[1], "order", None) is not None:
        raise ValueError(
            f"a Quantized {names[first]} cannot be reordered, so neither it nor the weights may have an order"
        )
    for name in weights:
        if isinstance(getattr(x, name), QuantizedView) and not is_transposed:
            raise ValueError(f"a Quantized {names[name]} has k as its last axis, so it needs {flag}=True")


def _describe(x: Tensor) -> str:
    return array.description(x) if isinstance(x, QuantizedView) else "an array"


def check_alike(gate: Tensor, up: Tensor, gate_name: str, up_name: str) -> None:
    """Checks that up's matrices, if there are any, are quantised as the gate's are."""
    if up is not None and _describe(up) != _describe(gate):
        raise TypeError(
            f"{up_name} must be quantised as {gate_name} is, which is {_describe(gate)}, got {_describe(up)}"
        )


def with_row_scales(xp: Backend, x: Operands, options: Options) -> Operands:
    """Gives each row of quantised activations its own scales, since rows are folded, sharded and grouped singly."""
    if not isinstance(x[0], QuantizedView):
        return x
    return x._replace(**{x._fields[0]: array.with_single_row_blocks(xp, x[0])})


def leaves(views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The kernel's inputs by name: the operands, with values for a view, and then all scales and zero points."""
    inputs = {name: x.values if isinstance(x, QuantizedView) else x for name, x in views.items()}
    for name, x in views.items():
        if isinstance(x, QuantizedView):
            inputs |= {f"{name}_{part}": getattr(x, part) for part in ScaleArrays._fields}
    return {name: x for name, x in inputs.items() if x is not None}


def values_type(x: Tensor) -> Array:
    """The type of a view's values, with the batch of all its leaves; or that of a plain array."""
    return OperandType((*x.shape[:-2], *x.values.shape[-2:]), x.values.dtype) if isinstance(x, QuantizedView) else x


def reads_transposed(a: Tensor, b: Tensor) -> bool:
    """Whether the kernel multiplies plain activations by the rows of a view, in place."""
    if isinstance(a, QuantizedView) or not isinstance(b, QuantizedView):
        return False
    group_size = tunables.group_size_of(b.scales, b.block)
    return tunables.transposes(dtypes.of(a), b.format.dtype, b.shape[-1], group_size, b.zero_points is not None)


def kernel_formats(a: Tensor, b: Tensor) -> dict[str, Any]:
    """The options that tell the quantised kernel how two operands are stored."""
    blocks = {f"{name}_block": x.block for name, x in (("a", a), ("b", b)) if isinstance(x, QuantizedView)}
    return {"b_dtype": values_dtype(b), **blocks}


def with_scales(product: PreparedProduct, views: Mapping[str, Tensor]) -> PreparedProduct:
    """Adds the scales and zero points to a product's inputs. They are broadcast and folded as their values are."""
    inputs, named = dict(zip(views, product.inputs, strict=True)), leaves(views)
    for name, leaf in named.items():
        if name not in views:
            values = inputs[name.partition("_")[0]]
            rows = values.shape[1] if name == "a_scales" else leaf.shape[-2]
            expanded, shape = (*values.expanded[:-2], *leaf.shape[-2:]), (values.shape[0], rows, leaf.shape[-1])
            inputs[name] = Preparation(leaf.dtype, False, 0, expanded, shape)
    options = dataclasses.replace(product.options, extras=tuple(named)[2:])
    return PreparedProduct(tuple(inputs.values()), options, product.result_shape)


def dequantized_dtype(x: Operands, options: Options, *, is_gradient: bool) -> str:
    """The dtype to dequantise to.

    It is the operands' common dtype. For a result of more than 16 bits, which would show the weights' rounding, it is
    widened to the result's dtype, unless the result is a gradient.
    """
    dtype = dtypes.common(dtypes.of(x[0]), dtypes.of(x[1]))
    return dtype if is_gradient or dtypes.bits(options.out_dtype) <= 16 else dtypes.common(dtype, options.out_dtype)


def dequantized_options(x: Operands, options: Options, dtype: str) -> Options:
    """The options of the product of operands that are dequantised to a dtype."""
    is_widened = dtypes.bits(dtype) > dtypes.bits(dtypes.of(x[0]))
    options = options._replace(precision="highest") if is_widened else options
    return options._replace(out_dtype="float32") if dtype == "float16" else options


def dequantized(xp: Backend, x: Tensor, dtype: str, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A view or a plain array in a dtype, and any factor that was taken out along some axes, which stay with size 1."""
    if not isinstance(x, QuantizedView):
        return xp.cast(x, dtype), None
    real = array.dequantize(xp, x)
    if dtype != "float16":
        return xp.cast(real, dtype), None
    factor = (xp.magnitude(real, axes) / _FLOAT16_PEAK).clip(_SMALLEST_FACTOR)
    return xp.cast(real / factor, dtype), factor


def _multiply_dequantized(
    xp: Backend, x: Operands, options: Options, dtype: str, multiply: Callable[[Operands], Results]
) -> Tensor:
    """Dequantises the operands to a dtype, and computes their product, which may have a bias but no activation."""
    real, factor = {}, None
    for name, operand in zip(x._fields[:2], x, strict=False):
        real[name], own_factor = dequantized(xp, operand, dtype, range(len(operand.shape)))
        factor = factor if own_factor is None else own_factor.reshape(())
    if factor is not None and x.bias is not None:
        real["bias"] = xp.cast(x.bias, "float32") / factor
    (out,) = multiply(x._replace(**real))
    return xp.cast(out if factor is None else out * factor, options.out_dtype)


def dequantized_types(x: Operands, dtype: str) -> Operands:
    """The types of the operands, once the first two are dequantised to a dtype."""
    types = {name: OperandType(tuple(each.shape), dtypes.of(each)) for name, each in present(x).items()}
    return x._replace(**types | {name: OperandType(types[name].shape, dtype) for name in x._fields[:2]})


def call_dequantized(xp: Backend, operation: Operation, x: Operands, options: Options, dtype: str) -> Tensor:
    """Calls a product on operands that are dequantised to a dtype."""
    wide_options = dequantized_options(x, options, dtype)
    return _multiply_dequantized(xp, x, options, dtype, lambda real: xp.call(operation, real, wide_options))


def plan_dequantized(planner: Planner, x: Operands, options: Options, devices: int) -> Plan | str:
    """The plan of a gradient's product, which dequantises its operands and then follows the unquantised plan."""
    dtype = dequantized_dtype(x, options, is_gradient=True)
    types = {name: OperandType(operand.shape, dtype) for name, operand in zip(x._fields[:2], x, strict=False)}
    if isinstance(plan := planner(x._replace(**types), dequantized_options(x, options, dtype), devices), str):
        return plan
    return Plan(
        lambda xp, views: [_multiply_dequantized(xp, views, options, dtype, functools.partial(plan.run, xp))],
        [*plan.copies, *(f"{name} (dequantised)" for name in types if isinstance(getattr(x, name), QuantizedView))],
    )
