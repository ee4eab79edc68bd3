"""An activation or a gating apart from any product. It has no public function: the products' plain versions call it.

A function is an operation of its own so that it keeps the derivative that it was traced with, however it is
transformed. In torch it also has kernels, without which each of its steps would be a pass over memory.
"""

from jax_kernels.operations.activation import derivative, launches, plain
from jax_kernels.operations.activation.definition import ACTIVATION, ACTIVATION_VJP, Operands
from jax_kernels.operations.core.rules import Rules

RULES = (
    Rules(
        operation=ACTIVATION,
        plain=plain.forward,
        is_composite=True,
        plan=launches.planner(ACTIVATION),
        outruns_plain=lambda x: False,
        heeds_invariance=False,
        jvp=derivative.jvp,
        vjp=derivative.vjp,
        saves=Operands._fields,
    ),
    Rules(
        operation=ACTIVATION_VJP,
        plain=plain.backward,
        is_composite=True,
        plan=launches.planner(ACTIVATION_VJP),
        outruns_plain=lambda x: False,
        heeds_invariance=False,
    ),
)
