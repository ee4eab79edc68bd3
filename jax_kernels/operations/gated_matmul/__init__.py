"""gated_matmul: `gating(x @ w_gate, x @ w_up)`. It is matmul with an `up` operand, and a fused derivative."""

import dataclasses
import functools

from jax_kernels.operations import matmul
from jax_kernels.operations.core.operation import Operation, Step
from jax_kernels.operations.core.rules import Planner, Rules
from jax_kernels.operations.gated_matmul import derivative, launches, plain
from jax_kernels.operations.gated_matmul.definition import DERIVATIVE, FORWARD, GATE_BACKWARD, GATED_MATMUL, MATMUL_SUM
from jax_kernels.operations.matmul import quantized, sharding
from jax_kernels.operations.quantized import products
from jax_kernels.operations.quantized.operation import quantized_rules


def _fusion(operation: Operation, unfused: Step, plan: Planner) -> Rules:
    return Rules(operation=operation, plain=unfused, is_composite=True, plan=plan, outruns_plain=lambda x: False)


_LIKE_MATMUL = dataclasses.replace(
    matmul.DENSE, operation=GATED_MATMUL, merge=functools.partial(sharding.merge, GATED_MATMUL)
)
RULES = (
    DERIVATIVE.differentiated(_LIKE_MATMUL, derivative.backward),
    DERIVATIVE.differentiated(_fusion(FORWARD, plain.forward, launches.plan_forward), derivative.backward),
    DERIVATIVE.jvp_rules(derivative.jvp, derivative.backward),
    _fusion(GATE_BACKWARD, plain.gate_backward, launches.plan_gate_backward),
    _fusion(MATMUL_SUM, plain.matmul_sum, launches.plan_matmul_sum),
    # The fused kernels take no quantised operands, so this one has matmul's derivative.
    quantized_rules(
        _LIKE_MATMUL,
        quantized.OPERANDS,
        check=functools.partial(quantized.check, "transpose_w"),
        simplify=products.with_row_scales,
        with_order=quantized.with_order,
        plain=quantized.plain,
        plan=quantized.plan,
    ),
)
