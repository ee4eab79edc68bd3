"""dot_general: a product over any axes, which are named as in an einsum. Only JAX has it."""

from jax_kernels.operations.core.rules import Rules, merge_by_sum
from jax_kernels.operations.dot_general import derivative, launches
from jax_kernels.operations.dot_general.definition import DOT_GENERAL

RULES = (
    Rules(
        operation=DOT_GENERAL,
        plan=launches.plan,
        outruns_plain=lambda x: False,
        merge=merge_by_sum(DOT_GENERAL),
        jvp=derivative.jvp,
        vjp=derivative.vjp,
    ),
)
