"""The candidates for a product, and the default among them, which is the fastest by its architecture's cost model."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.runtime.target import Target

# The heights of raster group that the tuner tries. A result that the lowest one covers is numbered alike by all.
_RASTER_GROUPS = (4, 8, 16)


def with_raster_groups(problem: Problem, configs: Iterable[Config]) -> Iterator[Config]:
    """Gives each tiling with each height of raster group that is worth timing."""
    for config in configs:
        heights = _RASTER_GROUPS if problem.grid(config)[0] > min(_RASTER_GROUPS) else (Config.raster_group,)
        yield from (dataclasses.replace(config, raster_group=height) for height in heights)


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    return with_raster_groups(problem, arch.tilings(problem, target))


@functools.lru_cache(maxsize=4096)
def default(problem: Problem, target: Target) -> Config:
    return min(arch.tilings(problem, target), key=lambda config: arch.cost(problem, config, target))
