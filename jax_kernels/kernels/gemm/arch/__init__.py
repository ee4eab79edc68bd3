"""The GEMM's access to each architecture. Other modules call these functions, and import nothing from this folder.

An architecture is a folder with two halves. Its `planning` has the tilings and their costs. The rest needs the
compiler, and implements the interfaces in gemm/hardware.py.
"""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jax_kernels.kernels.gemm.arch.sm80.planning import cost_model as sm80_costs
from jax_kernels.kernels.gemm.arch.sm80.planning import tilings as sm80_tilings
from jax_kernels.kernels.gemm.arch.sm90.planning import cost_model as sm90_costs
from jax_kernels.kernels.gemm.arch.sm90.planning import tilings as sm90_tilings
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, Config, Tiling
from jax_kernels.runtime.target import Target

if TYPE_CHECKING:
    from jax_kernels.kernels.gemm.hardware import BulkStores, Clusters, Hardware


def _batch_invariant(problem: Problem, configs: Iterator[Config]) -> Iterator[Config]:
    """Keeps the tilings whose sums have the same bits. An MMA's result does not depend on its shape or on a swap.

    fp8 sums are promoted every few stages, so stages must be equal. Only some tilings could promote 16-bit operands'
    sums, so none does.
    """
    for config in configs:
        if not config.sums_in_order or problem.epilogue.invariant_width not in (0, config.tile_n):
            continue
        if problem.item_bytes > 1:
            yield dataclasses.replace(config, may_promote=False) if problem.out_item_bytes == 4 else config
        elif config.step_bytes == ROW_BYTES:
            yield config


def tilings(problem: Problem, target: Target) -> Iterator[Config]:
    """The tilings that are valid for a product and may be the fastest."""
    found = sm90_tilings.tilings(problem, target.sms) if target.has_wgmma else sm80_tilings.tilings(problem, target)
    return _batch_invariant(problem, found) if target.is_batch_invariant else found


def cost(problem: Problem, tiling: Tiling, target: Target) -> float:
    """The microseconds that a product is expected to take in a tiling."""
    return (sm90_costs.microseconds if target.has_wgmma else sm80_costs.microseconds)(problem, tiling, target)


def slice_sum(results: int, tiling: Tiling, target: Target) -> float:
    """The microseconds that slices of K add to a product on mma.sync, which has some number of results."""
    return sm80_costs.slice_sum(results, tiling, target)


def resident_clusters(tiling: Tiling, target: Target) -> int:
    """How many of a tiling's clusters run at once, with one block on each SM."""
    return sm90_costs.resident_clusters(tiling, target.sms)


def cublas_is_faster(problem: Problem, tiling: Tiling, target: Target) -> bool:
    """Whether cuBLAS is expected to beat Hopper's best tiling of a 16-bit product with no fused epilogue."""
    return sm90_costs.cublas_is_faster(problem, tiling, target.sms)


def hardware(tiling: Tiling) -> "Hardware":
    """The instructions of the architecture that a tiling is for. Only a kernel that is being compiled may ask."""
    from jax_kernels.kernels.gemm.arch.sm80.hardware import AMPERE
    from jax_kernels.kernels.gemm.arch.sm90.hardware import HOPPER

    instructions = {"wgmma": HOPPER, "mma.sync": AMPERE}[tiling.features.mma]
    return instructions._replace(mma=AMPERE.mma) if tiling.uses_mma_sync else instructions


def clusters(tiling: Tiling) -> "Clusters":
    """The instructions for a tiling that has clusters."""
    instructions = hardware(tiling).clusters
    assert instructions, f"the GEMM has no clusters on {tiling.arch}"
    return instructions


def bulk_stores(tiling: Tiling) -> "BulkStores":
    """The instructions for a result that has a descriptor."""
    instructions = hardware(tiling).bulk_stores
    assert instructions, f"the GEMM has no bulk stores on {tiling.arch}"
    return instructions
