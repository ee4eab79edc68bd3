"""linear_logprobs and linear_cross_entropy: a model's last product and its softmax, with no matrix of logits."""

import functools

from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.loss import derivative, kept, launches, plain, quantized, sharding, total
from jax_kernels.operations.loss.definition import DERIVATIVE, LOSS, TOTAL, TOTAL_WITH_GRADIENTS, Operands
from jax_kernels.operations.loss.flat import on_flat_call
from jax_kernels.operations.quantized.operation import quantized_rules

_plain_total_with_gradients = on_flat_call(TOTAL_WITH_GRADIENTS, derivative.gradients)

_RULES = (
    DERIVATIVE.differentiated(
        Rules(
            operation=LOSS,
            plain=on_flat_call(LOSS, plain.forward),
            plan=launches.planner(LOSS, launches.forward),
            merge=sharding.merge_terms,
            training_options=kept.training_options,
        )
    ),
    DERIVATIVE.jvp_rules(on_flat_call(DERIVATIVE.jvp, derivative.jvp)),
    DERIVATIVE.vjp_rules(
        on_flat_call(DERIVATIVE.vjp, derivative.gradients),
        plan=launches.planner(DERIVATIVE.vjp, launches.gradients),
        merge=sharding.merge_gradients,
    ),
    Rules(
        operation=TOTAL,
        plain=total.plain,
        is_composite=True,
        heeds_invariance=False,
        merge=sharding.merge_total,
        jvp=total.jvp,
        for_training=total.for_training,
    ),
    Rules(
        operation=TOTAL_WITH_GRADIENTS,
        plain=_plain_total_with_gradients,
        is_composite=True,
        plan=launches.planner(TOTAL_WITH_GRADIENTS, launches.gradients),
        heeds_invariance=False,
        merge=sharding.merge_total_with_gradients,
        vjp=functools.partial(total.vjp, _plain_total_with_gradients),
        saves=(*Operands._fields, *TOTAL_WITH_GRADIENTS.results[1:]),
    ),
)
# With a quantised table they take their plain versions, which call the quantised matmul.
RULES = (
    *_RULES,
    *(
        quantized_rules(
            rules, ("table",), plan=None, check=quantized.check, with_order=quantized.with_order, is_composite=True
        )
        for rules in _RULES
    ),
)
