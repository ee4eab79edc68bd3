"""The default tiling of a ragged product. The groups' sizes are not known, so it must suit any spread of the rows."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.runtime.target import Target

# Routing is usually balanced, so being a tenth slower then is as bad as being half as slow again on hot groups.
_EVEN_COUNTS = 5
# Up to this K, the rows of a band of 16 tiles stay in the L2 cache, so a large group reads its matrix half as often.
_TALL_GROUPS_UP_TO = 4096


class Spreads(NamedTuple):
    even: Problem  # rows fall into groups at random
    hot: Problem  # as few groups as can be have them all


def used_groups(rows: int, groups: int) -> int:
    """How many get any rows, if those fall at random."""
    return max(1, round(groups * (1 - (1 - 1 / groups) ** rows)))


def spreads(dense: Problem, ragged: str, rows: int, groups: int, fewest: int) -> Spreads:
    if ragged == "k":
        even = dataclasses.replace(dense, batch=groups, k=-(-rows // groups), ragged="k")
        return Spreads(even, even)
    used = used_groups(rows, groups)
    counts = used, min(fewest, used)
    return Spreads(*(dataclasses.replace(dense, batch=n, m=-(-rows // n), ragged="rows") for n in counts))


@functools.lru_cache(maxsize=4096)
def tilings(both: Spreads, target: Target) -> tuple[Config, ...]:
    return tuple(dict.fromkeys(config for p in both for config in arch.tilings(p, target)))


def least_loss(even: Mapping[Config, float], hot: Mapping[Config, float]) -> Config:
    """From their times on each spread, the configuration that loses least beside the fastest for each."""
    fastest = min(even.values()), min(hot.values())
    return min(even, key=lambda config: _EVEN_COUNTS * even[config] / fastest[0] + hot[config] / fastest[1])


@functools.lru_cache(maxsize=4096)
def best(both: Spreads, among: tuple[Config, ...], target: Target) -> Config:
    """Clusters gain nothing, and pad each group more."""
    among = tuple(config for config in among if config.cluster == 1)
    found = least_loss(*({config: arch.cost(p, config, target) for config in among} for p in both))
    is_tall = both.even.ragged == "rows" and both.even.m > found.raster_group * found.tile_m
    return dataclasses.replace(found, raster_group=16) if is_tall and both.even.k <= _TALL_GROUPS_UP_TO else found
