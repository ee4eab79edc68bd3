"""sample: a token from each row of logits, after temperature, top-k, top-p and min-p."""

from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.sample import derivative, launches
from jax_kernels.operations.sample.definition import SAMPLE

RULES = (Rules(operation=SAMPLE, plan=launches.plan, jvp=derivative.jvp),)
