"""gated_matmul: `activation(x @ w_gate) * (x @ w_up)`. It is matmul with an `up` operand.

Its derivative is made of the fused operations in gating.py.
"""

import dataclasses

from jax_kernels.operations import checks, gating
from jax_kernels.operations.matmul import MATMUL, Operands, Options, merge
from jax_kernels.operations.operation import Operation
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend


def _check(xp: Backend, operands: Operands, activation: object, transpose_w: bool) -> Options:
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
    return Options(dtypes.product(dtypes.of(x), dtypes.of(gate)), False, transpose_w, checks.activation(activation))


GATED_MATMUL: Operation = dataclasses.replace(
    MATMUL,
    name="gated_matmul",
    arguments=("x", "w_gate", "w_up"),
    check=_check,
    merge=lambda *given: merge(GATED_MATMUL, *given),
    tangent=gating.tangent,
)
