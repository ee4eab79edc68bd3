"""gated_matmul's checks, and the three fusions of its derivative. It has matmul's operands and options.

FORWARD also gives the two pre-activations, in the result's dtype. They are all that the backward pass keeps beside the
operands. GATE_BACKWARD turns the result's gradient into theirs, within the epilogue of the product that gives it.
MATMUL_SUM multiplies both by the weights in one product.
"""

import dataclasses
from typing import NamedTuple

from jax_kernels.operations.activation import functions
from jax_kernels.operations.core import checks
from jax_kernels.operations.core.arrays import unbatched_size
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import FusedDerivative
from jax_kernels.operations.core.operation import Operation
from jax_kernels.operations.matmul.definition import MATMUL, Operands, Options
from jax_kernels.operations.quantized import fp8_activations
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


class GateBackwardOperands(NamedTuple):
    """`a @ b` is the gradient of the gating's result."""

    a: Tensor
    b: Tensor
    gate: Tensor
    up: Tensor


class SumOperands(NamedTuple):
    """The operands of `a @ b + second_a @ second_b`."""

    a: Tensor
    b: Tensor
    second_a: Tensor
    second_b: Tensor


def _check(
    xp: Backend, operands: Operands, activation: object, transpose_w: bool, compute_dtype: str | None
) -> Options:
    x, gate, up = operands[:3]
    if up is None:
        raise TypeError("w_up must be an array, got None")
    if len(gate.shape) != 2:
        raise ValueError(f"w_gate must be a matrix, got shape {tuple(gate.shape)}")
    if tuple(up.shape) != tuple(gate.shape):
        raise ValueError(f"w_up must have the shape of w_gate, {tuple(gate.shape)}, got {tuple(up.shape)}")
    if up.dtype != gate.dtype:
        raise TypeError(f"w_up must have the dtype of w_gate, {dtypes.of(gate)}, got {dtypes.of(up)}")
    transpose_w = checks.flag(transpose_w, "transpose_w")
    checks.product(x.shape, gate.shape, False, transpose_w, ("x", "w_gate"))
    compute_dtype = fp8_activations.checked(compute_dtype, x, {"w_gate": gate, "w_up": up})
    out_dtype = dtypes.product(dtypes.of(x), dtypes.of(gate))
    return Options(out_dtype, False, transpose_w, functions.checked(activation), compute_dtype=compute_dtype)


GATED_MATMUL = dataclasses.replace(MATMUL, name="gated_matmul", arguments=("x", "w_gate", "w_up"), check=_check)
FORWARD = Operation(
    name="gated_matmul_forward",
    part_of=GATED_MATMUL.name,
    operands=Operands,
    options=Options,
    results=("out", "gate_value", "up_value"),
    axes="a: m k, b: k n, up: k n -> m n, m n, m n",
    dtypes=lambda x, options: [options.out_dtype] * 3,
    transposes=MATMUL.transposes,
    separable=lambda x, options: "m n",
    work=MATMUL.work,
)
GATE_BACKWARD = Operation(
    name="gate_backward",
    part_of=GATED_MATMUL.name,
    operands=GateBackwardOperands,
    options=Options,
    results=("gate_gradient", "up_gradient"),
    axes="a: m k, b: k n, gate: m n, up: m n -> m n, m n",
    dtypes=lambda x, options: [options.out_dtype] * 2,
    transposes={"transpose_a": ("a",), "transpose_b": ("b",)},
    separable=lambda x, options: "m n",
    work=lambda x, sizes: unbatched_size(sizes),
)
MATMUL_SUM = Operation(
    name="matmul_sum",
    part_of=GATED_MATMUL.name,
    operands=SumOperands,
    options=Options,
    axes="a: m k, b: k n, second_a: m k, second_b: k n -> m n",
    dtypes=lambda x, options: [options.out_dtype],
    transposes={"transpose_b": ("b", "second_b")},
    separable=lambda x, options: "m n k",
    work=lambda x, sizes: 2 * unbatched_size(sizes),
)
DERIVATIVE = FusedDerivative(
    primal=GATED_MATMUL,
    forward=FORWARD,
    residuals=("gate_value", "up_value"),
    checkpoint_name="gated_matmul_pre_activations",
    differentiable=("a", "b", "up"),
)
