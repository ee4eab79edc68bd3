"""Searches. matmul_top_k gives the top k of `queries @ database.T + bias`, and knn each query's nearest rows."""

import functools

from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.quantized.operation import quantized_rules
from jax_kernels.operations.search import derivative, launches, sharding
from jax_kernels.operations.search.definition import DERIVATIVE, KNN, MATMUL_TOP_K


def _with_quantized(*dense: Rules) -> tuple[Rules, ...]:
    return *dense, *(quantized_rules(rules, ("database",), plan=rules.plan) for rules in dense)


_DERIVATIVE_RULES = _with_quantized(
    DERIVATIVE.jvp_rules(derivative.scores_jvp),
    DERIVATIVE.vjp_rules(derivative.scores_vjp, merge=sharding.merge_gradients),
)
MATMUL_TOP_K_RULES = (
    *_with_quantized(
        Rules(
            operation=MATMUL_TOP_K,
            plan=launches.plan_matmul_top_k,
            merge=sharding.merge_matmul_top_k,
            jvp=derivative.matmul_top_k_jvp,
            vjp=derivative.matmul_top_k_vjp,
            saves=("queries", "database", "bias", "indices"),
        )
    ),
    *_DERIVATIVE_RULES,
)
# knn has the same operations in its derivative, so they must be bound with matmul_top_k before it is called.
KNN_RULES = _with_quantized(
    Rules(
        operation=KNN,
        plan=launches.plan_knn,
        merge=functools.partial(sharding.merge_knn, KNN),
        jvp=functools.partial(derivative.knn_jvp, KNN),
        vjp=derivative.knn_vjp,
        saves=("queries", "database", "indices"),
    )
)
