"""Decides from a card's rates whether a kernel that multiplies with mma.sync is sure to beat the framework's version.

The framework multiplies with cuBLAS, at the card's full rate. A kernel wins by the memory traffic that it saves, where
it fuses steps or reads narrow weights. Hopper's kernels are timed against cuBLAS, so nothing here applies to them.
"""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.runtime.target import Target

# The share of the rate of mma.sync that a kernel is taken to reach, where cuBLAS reaches all of the card's.
_EFFICIENCY = 0.85
# A main loop that widens both operands from fp8 reaches about this share of the usual one's rate.
WIDENING_EFFICIENCY = 0.2


class Work(NamedTuple):
    """What a kernel does, and what it saves."""

    operations: float  # its floating-point operations, counted as if they were on 16-bit numbers
    moved_bytes: float
    saved_bytes: float  # the further bytes that the framework's version must move, at the least

    @classmethod
    def of(cls, problem: Problem, saved_per_result: float) -> "Work":
        """The work of a product that saves some bytes for each entry of its result."""
        operations = problem.batch * problem.m * problem.columns * problem.k * problem.item_bytes
        results = problem.batch * problem.m * problem.n
        return cls(operations, problem.moved_bytes, saved_per_result * results)


def _is_slower(work: Work, target: Target, efficiency: float) -> bool:
    if target.has_wgmma:
        return False
    rates = (target.emulates or target).rates
    memory = work.moved_bytes / rates.bytes
    ours = max(memory, work.operations / (efficiency * rates.mma_sync))
    return ours > max(memory, work.operations / rates.operations) + work.saved_bytes / rates.bytes


def product_is_slower(work: Work, target: Target, efficiency: float = 1) -> str | None:
    """Says why one product is left to the framework, if it is. `efficiency` is below 1 for a slower main loop."""
    name = (target.emulates or target).name
    if not work.saved_bytes and not target.has_wgmma:
        return f"a plain product has nothing to fuse, and on {name} the framework's own is expected to be faster"
    if _is_slower(work, target, efficiency * _EFFICIENCY):
        return f"on {name} the tensor cores bound this product, and the framework's own is expected to be faster"
    return None


def reduction_is_slower(problem: Problem, target: Target) -> str | None:
    """Says why a product that is reduced as it is made is left to its plain version, if it is.

    That version writes each entry of the product in float32, and reads it at least once.
    """
    return layer_is_slower(Work.of(problem, saved_per_result=8), target)


def layer_is_slower(work: Work, target: Target) -> str | None:
    """Says why a whole layer is left to its plain version, if it is.

    That version takes many launches, and moves far more than `saved_bytes`. So it can win only on a card whose full
    rate mma.sync does not reach.
    """
    if _is_slower(work, target, 1):
        name = (target.emulates or target).name
        return f"the tensor cores bound this, and on {name} the framework's products run at several times our rate"
    return None
