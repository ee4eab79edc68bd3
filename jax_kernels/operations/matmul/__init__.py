"""matmul: `activation((a @ b) * a_scale * b_scale + bias)`, or with `up` a gating of two products."""

import functools

from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.matmul import derivative, launches, quantized, sharding
from jax_kernels.operations.matmul.definition import MATMUL, Operands
from jax_kernels.operations.quantized.operation import quantized_rules

DENSE = Rules(
    operation=MATMUL,
    plan=launches.plan,
    outruns_plain=launches.widens,
    merge=functools.partial(sharding.merge, MATMUL),
    jvp=derivative.jvp,
    vjp=derivative.vjp,
    saves=Operands._fields,
)
RULES = (
    DENSE,
    quantized_rules(
        DENSE,
        quantized.OPERANDS,
        check=functools.partial(quantized.check, "transpose_b"),
        simplify=quantized.simplify,
        with_order=quantized.with_order,
        plain=quantized.plain,
        plan=quantized.plan,
    ),
)
