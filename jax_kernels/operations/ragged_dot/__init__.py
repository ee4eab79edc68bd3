"""ragged_dot: each group of rows of `lhs` times its own matrix of `rhs`, plus its own row of `bias`.

Where `rhs` has rows in place of matrices, the result is each group's `lhs.T @ rhs`. That outer form is the gradient of
the matrices.
"""

from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.quantized import products
from jax_kernels.operations.quantized.operation import quantized_rules
from jax_kernels.operations.ragged_dot import derivative, launches, quantized, sharding
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT

_DENSE = Rules(
    operation=RAGGED_DOT,
    plan=launches.plan,
    merge=sharding.merge,
    jvp=derivative.jvp,
    vjp=derivative.vjp,
    saves=("lhs", "rhs", "sizes", "start"),
)
RULES = (
    _DENSE,
    quantized_rules(
        _DENSE,
        ("lhs", "rhs"),
        check=quantized.check,
        simplify=products.with_row_scales,
        with_order=quantized.with_order,
        plan=quantized.plan,
    ),
)
