"""matmul where an operand is a Quantized. Its functions take views (quantized/operation.py)."""

import dataclasses
from collections.abc import Mapping

from jax_kernels.kernels.quantized.planning.tunables import QUANTIZED
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results, present
from jax_kernels.operations.core.rules import Plan
from jax_kernels.operations.matmul import launches
from jax_kernels.operations.matmul.definition import MATMUL, Operands, Options, unfused, weights
from jax_kernels.operations.matmul.plain import accumulator_dtype, epilogue
from jax_kernels.operations.quantized import array, fp8_activations, products
from jax_kernels.operations.quantized.operation import QuantizedView, reorder_first_operand
from jax_kernels.runtime.shapes import Tensor, is_one

OPERANDS = ("a", "b", "up")  # those that may be quantised


def check(flag: str, x: Operands, options: Options, names: Mapping[str, str]) -> None:
    """Checks a product's quantised operands. `flag` is the public function's keyword that transposes the weights."""
    products.check_alike(x.b, x.up, names["b"], names["up"])
    products.check_weights(x, names, flag, options.transpose_b)
    if isinstance(x.a, QuantizedView) and options.transpose_a:
        raise ValueError("a Quantized a has k as its last axis, so it cannot have transpose_a=True")


def _as_vector(xp: Backend, x: Tensor, vector: Tensor, is_b: bool) -> tuple[Tensor, Tensor]:
    """8-bit values with a scale for each row are a plain array and a vector, which matmul takes as they are."""
    if not isinstance(x, QuantizedView) or not x.is_scaled_by_rows:
        return x, vector
    by_row = x if is_one(x.scales.shape[-2]) else array.with_single_row_blocks(xp, x)
    scales = array.float32_scales(xp, by_row.scales)
    scales = scales.mT if is_b else scales
    return x.values, scales if vector is None else scales * xp.cast(vector, "float32")


def with_order(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    if x.up is not None:  # Each weight has an order of its own.
        return unfused(xp, x, options)
    x = x._replace(a=x.a.mT) if options.transpose_a else x
    return reorder_first_operand(xp, operation, x, options._replace(transpose_a=False))


def simplify(xp: Backend, x: Operands, options: Options) -> Operands:
    if options.compute_dtype:  # Only the variant for quantised operands has that option.
        return x
    (a, a_scale), (b, b_scale) = _as_vector(xp, x.a, x.a_scale, False), _as_vector(xp, x.b, x.b_scale, True)
    return products.with_row_scales(xp, x._replace(a=a, a_scale=a_scale, b=b, b_scale=b_scale), options)


def _contracts_last_axes(x: Operands, options: Options) -> bool:
    """Whether K is the last axis of every quantised operand, as it is in all but a gradient's product."""
    if isinstance(x.a, QuantizedView) and options.transpose_a:
        return False
    return (options.transpose_b or not isinstance(x.b, QuantizedView)) and not options.summed


def plan(x: Operands, options: Options, devices: int) -> Plan | str:
    if options.compute_dtype:
        return fp8_activations.plan_rounded(plan, x, options, devices)
    is_transposed = not (options.transpose_b or options.summed) and products.reads_transposed(x.a, x.b)
    if not (is_transposed or _contracts_last_axes(x, options)):
        return products.plan_dequantized(launches.plan, x, options, devices)
    views = present(x)
    values = {name: products.values_type(each) for name, each in views.items()}
    prepared = products.with_scales(launches.prepare(values, options, products.kernel_formats(x.a, x.b)), views)
    if is_transposed:  # A byte may hold two columns.
        prepared = dataclasses.replace(prepared, result_shape=(*prepared.result_shape[:-1], x.b.shape[-1]))
    return prepared.plan(QUANTIZED, products.leaves(views), lambda xp, x: products.leaves(present(x)).values())


def plain(xp: Backend, x: Operands, options: Options) -> Results:
    dtype = products.dequantized_dtype(x, options, is_gradient=not _contracts_last_axes(x, options))
    if options.compute_dtype:
        return fp8_activations.call_rounded(xp, MATMUL, x, options, dtype)
    is_bare = len(present(x)) == 2 and not options.activation
    bare = options if is_bare else options._replace(out_dtype=accumulator_dtype(x, options), activation=None)
    sums = [products.call_dequantized(xp, MATMUL, Operands(x.a, w), bare, dtype) for w in weights(x)]
    return [epilogue(xp, sums, x, options)]
