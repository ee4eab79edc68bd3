"""The GEMM's access to each architecture. Other modules call these functions, and import nothing from this folder.

An architecture is a folder with two halves. Its `planning` has the tilings and their costs. The rest needs the
compiler, and implements the interfaces in gemm/hardware.py.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from jax_kernels.kernels.gemm.arch.sm90.planning import cost_model as sm90_costs
from jax_kernels.kernels.gemm.arch.sm90.planning import tilings as sm90_tilings
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import Config, Tiling
from jax_kernels.runtime.target import Target

if TYPE_CHECKING:
    from jax_kernels.kernels.gemm.hardware import Hardware


def refusal(target: Target) -> str | None:
    """Says why no GEMM kernel runs on a target, or gives None if they do."""
    if target.features and target.features.mma == "wgmma":
        return None
    return f"the GEMM kernel is for Hopper (sm_90a), and {target.name} is {target.arch}"


def tilings(problem: Problem, target: Target) -> Iterator[Config]:
    """The tilings that are valid for a product and may be the fastest."""
    return sm90_tilings.tilings(problem, target.sms)


def cost(problem: Problem, tiling: Tiling, target: Target) -> float:
    """The microseconds that a product is expected to take in a tiling."""
    return sm90_costs.microseconds(problem, tiling, target)


def resident_clusters(tiling: Tiling, target: Target) -> int:
    """How many of a tiling's clusters run at once, with one block on each SM."""
    return sm90_costs.resident_clusters(tiling, target.sms)


def cublas_is_faster(problem: Problem, tiling: Tiling, target: Target) -> bool:
    """Whether cuBLAS is expected to beat the best tiling of a 16-bit product with no fused epilogue."""
    return sm90_costs.cublas_is_faster(problem, tiling, target.sms)


def hardware(tiling: Tiling) -> "Hardware":
    """The instructions of the architecture that a tiling is for. Only a kernel that is being compiled may ask."""
    from jax_kernels.kernels.gemm.arch.sm90.hardware import HOPPER

    return {"wgmma": HOPPER}[tiling.features.mma]
