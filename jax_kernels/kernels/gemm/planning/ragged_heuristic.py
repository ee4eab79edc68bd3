"""The default tiling of a ragged product. The groups' sizes are not known, so it must suit even and skewed ones."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.runtime.target import Target

# Routing is usually balanced, so losing 10% on even groups counts as much as losing 50% on skewed ones.
_EVEN_WEIGHT = 5
# Up to this K, the rows of `a` in a raster group of 16 tiles stay in the L2 cache. A large group then reads its matrix
# half as often as with the usual 8.
_MAX_K_FOR_TALL_RASTER_GROUPS = 4096


class RowDistributions(NamedTuple):
    """One ragged product, as it would be under two distributions of its rows among the groups."""

    even: Problem  # The rows fall into groups at random.
    skewed: Problem  # All rows are in as few groups as possible.


def used_groups(rows: int, groups: int) -> int:
    """The expected number of groups that get any rows, if the rows fall into them at random."""
    return max(1, round(groups * (1 - (1 - 1 / groups) ** rows)))


def row_distributions(dense: Problem, ragged: str, rows: int, groups: int, min_groups: int) -> RowDistributions:
    """Divides a dense problem among groups, evenly and as unevenly as possible.

    `ragged` is the dimension that the groups divide, and `min_groups` the fewest groups that can hold all rows.
    """
    if ragged == "k":
        even = dataclasses.replace(dense, batch=groups, k=-(-rows // groups), ragged="k")
        return RowDistributions(even, even)
    used = used_groups(rows, groups)
    group_counts = used, min(min_groups, used)
    return RowDistributions(
        *(dataclasses.replace(dense, batch=count, m=-(-rows // count), ragged="rows") for count in group_counts)
    )


@functools.lru_cache(maxsize=4096)
def tilings(distributions: RowDistributions, target: Target) -> tuple[Config, ...]:
    """The tilings that may be the fastest under either distribution."""
    return tuple(dict.fromkeys(config for problem in distributions for config in arch.tilings(problem, target)))


def least_regret(even: Mapping[Config, float], skewed: Mapping[Config, float]) -> Config:
    """Given the times under each distribution, picks the configuration that loses least to the fastest ones."""
    fastest = min(even.values()), min(skewed.values())
    return min(even, key=lambda config: _EVEN_WEIGHT * even[config] / fastest[0] + skewed[config] / fastest[1])


@functools.lru_cache(maxsize=4096)
def best(distributions: RowDistributions, configs: tuple[Config, ...], target: Target) -> Config:
    """Picks the default among some tilings. It is never a cluster, which gains nothing and pads each group more."""
    configs = tuple(config for config in configs if config.cluster == 1)
    winner = least_regret(
        *({config: arch.cost(problem, config, target) for config in configs} for problem in distributions)
    )
    even = distributions.even
    has_large_groups = even.ragged == "rows" and even.m > winner.raster_group * winner.tile_m
    if has_large_groups and even.k <= _MAX_K_FOR_TALL_RASTER_GROUPS:
        return dataclasses.replace(winner, raster_group=16)
    return winner
