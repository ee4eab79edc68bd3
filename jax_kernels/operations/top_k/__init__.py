"""top_k: the k best entries along the last axis, and their indices."""

from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.top_k import derivative, launches, sharding
from jax_kernels.operations.top_k.definition import TOP_K

RULES = (
    Rules(
        operation=TOP_K,
        plan=launches.plan,
        heeds_invariance=False,
        merge=sharding.merge,
        jvp=derivative.jvp,
        vjp=derivative.vjp,
        saves=("lengths", "indices"),
    ),
)
