"""What the products with a quantised operand share: their checks, their kernel's inputs, and dequantising.

The plain version of a product dequantises its operands. So does the product that gives the activations' gradient,
because it contracts the weights' rows, and the kernels scale along K alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax_kernels.kernels.gemm.planning.dense import FP8
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import (
    Operands,
    Operation,
    Options,
    Results,
    present,
)
from jax_kernels.operations.core.preparation import Preparation, PreparedProduct
from jax_kernels.operations.core.rules import OperandType, Plan, Planner
from jax_kernels.operations.quantized import array
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor
from jax_kernels.runtime.tunable import Array

# The largest weight is brought near this, which leaves float16's range to those that are much smaller.
_FLOAT16_PEAK = 2.0**14
# A smaller factor could underflow, or make a bias overflow. Weights that need one give results of zero in float16.
_SMALLEST_FACTOR = 2.0**-90


def values_dtype(x: Tensor) -> str:
    """The dtype of a view's values, or of a plain array."""
    return x.format.dtype if isinstance(x, QuantizedView) else dtypes.of(x)


def check_weights(x: Operands, names: Mapping[str, str], flag: str, is_transposed: bool) -> None:
    """The first operand is the activations. `flag` is the public function's keyword that transposes the others."""
    (first, *weights), given = present(x), values_dtype(x[0])
    if not isinstance(x[0], QuantizedView):
        if not dtypes.is_float(given):
            raise TypeError(f"{names[first]} must hold real floating-point numbers beside a Quantized, got {given}")
    elif not (given in FP8 and values_dtype(x[1]) in FP8 and x[0].zero_points is None):
        raise TypeError(
            f"a Quantized {names[first]} must be fp8 with no zero points, and {names[weights[0]]} must then be "
            f"fp8 too, got {given} and {values_dtype(x[1])}"
        )
    for name in weights:
        if isinstance(getattr(x, name), QuantizedView) and not is_transposed:
            raise ValueError(f"a Quantized {names[name]} has k as its last axis, so it needs {flag}=True")


def _described(x: Tensor) -> str:
    if not isinstance(x, QuantizedView):
        return "an array"
    zeros = "no" if x.zero_points is None else dtypes.of(x.zero_points)
    return f"{x.format.dtype} in blocks of {x.block}, with {dtypes.of(x.scales)} scales and {zeros} zero points"


def check_alike(gate: Tensor, up: Tensor, gate_name: str, up_name: str) -> None:
    """Up's matrices, if there are any, must be quantised as the gate's are."""
    if up is not None and _described(up) != _described(gate):
        raise TypeError(
            f"{up_name} must be quantised as {gate_name} is, which is {_described(gate)}, got {_described(up)}"
        )


def with_rows_apart(xp: Backend, x: Operands) -> Operands:
    """Gives each row of quantised activations its own scales, since rows are folded, sharded and grouped singly."""
    return x._replace(**{x._fields[0]: array.by_rows(xp, x[0])}) if isinstance(x[0], QuantizedView) else x


def leaves(views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The kernel's inputs by name: the operands, with values for a view, and then all scales and zero points."""
    found = {name: x.values if isinstance(x, QuantizedView) else x for name, x in views.items()}
    for name, x in views.items():
        if isinstance(x, QuantizedView):
            found |= {f"{name}_scales": x.scales, f"{name}_zero_points": x.zero_points}
    return {name: x for name, x in found.items() if x is not None}


def values_type(x: Tensor) -> Array:
    """The type of a view's values, with the batch of all its leaves; or that of a plain array."""
    return OperandType((*x.shape[:-2], *x.values.shape[-2:]), x.values.dtype) if isinstance(x, QuantizedView) else x


def kernel_formats(a: Tensor, b: Tensor) -> dict[str, Any]:
    """The options that tell the quantised kernel how two operands are stored."""
    blocks = {f"{name}_block": x.block for name, x in (("a", a), ("b", b)) if isinstance(x, QuantizedView)}
    return {"b_dtype": values_dtype(b), **blocks}


def with_scales(product: PreparedProduct, views: Mapping[str, Tensor]) -> PreparedProduct:
    """Adds the scales and zero points, which are broadcast and folded as their values are."""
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
    """The type to dequantise to. A wide result would show the weights' rounding, unless it is a gradient."""
    dtype = dtypes.common(dtypes.of(x[0]), dtypes.of(x[1]))
    return dtype if is_gradient or dtypes.bits(options.out_dtype) <= 16 else dtypes.common(dtype, options.out_dtype)


def _dequantized_options(x: Operands, options: Options, dtype: str) -> Options:
    is_widened = dtypes.bits(dtype) > dtypes.bits(dtypes.of(x[0]))
    options = options._replace(precision="highest") if is_widened else options
    return options._replace(out_dtype="float32") if dtype == "float16" else options


def _multiply_dequantized(
    xp: Backend, x: Operands, options: Options, dtype: str, multiply: Callable[[Operands], Results]
) -> Tensor:
    """A product, with at most a bias, of operands that are dequantised to a dtype."""
    changed, factor = {}, None
    for name, each in zip(x._fields[:2], x, strict=False):
        wide = array.dequantize(xp, each) if isinstance(each, QuantizedView) else each
        if isinstance(each, QuantizedView) and dtype == "float16":
            factor = (xp.magnitude(wide, range(len(wide.shape))).reshape(()) / _FLOAT16_PEAK).clip(_SMALLEST_FACTOR)
            wide = wide / factor
        changed[name] = xp.cast(wide, dtype)
    if factor is not None and x.bias is not None:
        changed["bias"] = xp.cast(x.bias, "float32") / factor
    (out,) = multiply(x._replace(**changed))
    return xp.cast(out if factor is None else out * factor, options.out_dtype)


def call_dequantized(xp: Backend, operation: Operation, x: Operands, options: Options, dtype: str) -> Tensor:
    """Calls a product on operands that are dequantised to a dtype."""
    wide_options = _dequantized_options(x, options, dtype)
    return _multiply_dequantized(xp, x, options, dtype, lambda wide: xp.call(operation, wide, wide_options))


def plan_dequantized(planner: Planner, x: Operands, options: Options, devices: int) -> Plan | str:
    """The plan of a gradient's product, which dequantises its operands and then follows the unquantised plan."""
    dtype = dequantized_dtype(x, options, is_gradient=True)
    types = {name: OperandType(each.shape, dtype) for name, each in zip(x._fields[:2], x, strict=False)}
    if isinstance(plan := planner(x._replace(**types), _dequantized_options(x, options, dtype), devices), str):
        return plan
    return Plan(
        lambda xp, views: [_multiply_dequantized(xp, views, options, dtype, functools.partial(plan.run, xp))],
        [*plan.copies, *(f"{name} (dequantised)" for name in types if isinstance(getattr(x, name), QuantizedView))],
    )
