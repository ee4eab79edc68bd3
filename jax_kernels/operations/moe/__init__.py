"""moe: for each token, the weighted sum of its experts' layers."""

import functools

from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.moe import derivative, flat, launches, plain, quantized, sharding
from jax_kernels.operations.moe.definition import DERIVATIVE, FORWARD, MATRICES, MOE
from jax_kernels.operations.quantized.operation import quantized_rules

_INFERENCE = DERIVATIVE.differentiated(
    Rules(
        operation=MOE,
        plain=flat.on_flat_layer(MOE, plain.forward),
        plan=launches.planner(MOE, launches.forward),
        merge=functools.partial(sharding.merge_forward, MOE),
    )
)
_TRAINING = (
    DERIVATIVE.differentiated(
        Rules(
            operation=FORWARD,
            plain=flat.on_flat_layer(FORWARD, plain.forward_with_residuals),
            is_composite=True,
            plan=launches.planner(FORWARD, launches.forward_with_residuals),
            merge=functools.partial(sharding.merge_forward, FORWARD),
        )
    ),
    DERIVATIVE.jvp_rules(flat.on_flat_layer(DERIVATIVE.jvp, derivative.jvp, plain.forward_with_residuals)),
    DERIVATIVE.vjp_rules(
        flat.on_flat_layer(DERIVATIVE.vjp, derivative.vjp, plain.forward_with_residuals),
        plan=launches.plan_backward,
        merge=sharding.merge_backward,
    ),
)
RULES = (
    _INFERENCE,
    *_TRAINING,
    # Its plain version calls the quantised ragged_dot, which has kernels for more cases.
    quantized_rules(_INFERENCE, MATRICES, check=quantized.check, plan=_INFERENCE.plan, is_composite=True),
    *(quantized_rules(rules, MATRICES, plan=rules.plan) for rules in _TRAINING),
)
