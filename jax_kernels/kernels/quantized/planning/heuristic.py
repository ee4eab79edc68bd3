"""The tilings that can serve a quantised product, and the default among them, the fastest by the cost model."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jax_kernels.kernels.gemm.planning import ragged_heuristic
from jax_kernels.kernels.gemm.planning.tiling import LOWEST_SWAPPED_TILE, Config
from jax_kernels.kernels.moe.planning.arguments import HEIGHTS
from jax_kernels.kernels.quantized.planning.cost_model import Problem, microseconds
from jax_kernels.kernels.quantized.planning.traits import TILE_K
from jax_kernels.runtime.target import Target

_HEIGHTS = (8, *range(16, 193, 16))
# tile_n, consumers, split_steps, blocks. With few tokens a warp mostly waits for itself, so an SM needs many.
_SWAPPED = (
    *((64, 1, 1, 1), (64, 1, 1, 2), (64, 2, 2, 1), (64, 2, 2, 2), (64, 4, 4, 1)),
    *((128, 1, 1, 1), (128, 1, 1, 2), (128, 2, 1, 1), (128, 2, 1, 2), (128, 2, 2, 1), (128, 4, 2, 1)),
    (256, 2, 1, 1),
)
_SPLITS = (1, 2, 3, 6)
# For fp8 activations.
_UNSWAPPED = (Config(256, 128, cluster_n=2), Config(256, 128), Config(128, 192), Config(128, 128))
# The weights that an SM has in flight while it streams them. More take up to 2 us longer, and so do far fewer.
_STREAMING_BYTES = 64 * 1024


def _heights(p: Problem) -> list[int]:
    """For each number of rows of tiles, the lowest. Groups may have any size."""
    if p.groups:
        return [height for height in _HEIGHTS if height in (HEIGHTS if p.is_routed else (8, *HEIGHTS))]
    lowest = {
        math.ceil(p.m / height): height for height in reversed(_HEIGHTS) if height >= min(p.m / 2, LOWEST_SWAPPED_TILE)
    }
    return sorted(lowest.values())


def _swapped(p: Problem) -> Iterator[Config]:
    for height in _heights(p):
        for tile_n, consumers, split_steps, blocks in _SWAPPED:
            c = Config(height, tile_n, consumers, swapped=True, blocks=blocks, split_steps=split_steps)
            stages = max(3 * split_steps, _STREAMING_BYTES // (blocks * tile_n * p.variant.b_row_bytes))
            c = dataclasses.replace(c, max_stages=stages) if height <= 32 else c
            yield from (dataclasses.replace(c, split_k=split_k) for split_k in _SPLITS)


def _fits(p: Problem, c: Config) -> bool:
    traits = p.tiled(c)
    if not traits.fits_registers or traits.stages < 3 * c.split_steps or (traits.gated and not c.can_gate):
        return False
    if p.groups and (c.cluster * c.split_steps > 1 or (p.is_routed and c.tile_m not in HEIGHTS)):
        return False
    if c.splits > 1 and (traits.split_bytes > traits.stages * traits.stage_bytes or p.k < 2 * TILE_K * c.splits):
        return False
    return c.swapped if traits.widens else c.split_steps == 1 and (c.swapped or p.is_aligned)


def _is_of_use(p: Problem, c: Config, sms: int) -> bool:
    blocks = p.tiles(c) * c.split_k
    if (c.blocks > 1 and blocks <= sms and not p.groups) or (not c.swapped and p.m <= c.tile_m // 2):
        return False
    return (c.split_k == 1 or blocks <= sms * c.blocks) and (c.split_steps == 1 or blocks <= 4 * sms)


def candidates(p: Problem, sms: int) -> list[Config]:
    return [c for c in (*_swapped(p), *_UNSWAPPED) if _fits(p, c) and _is_of_use(p, c, sms)]


def spread_over(p: Problem, groups: int) -> Problem:
    return dataclasses.replace(p, batch=groups, m=math.ceil(p.m / groups))


@functools.lru_cache(maxsize=4096)
def default(p: Problem, target: Target) -> Config:
    among = candidates(p, target.sms)
    if not p.groups:
        return min(among, key=lambda c: microseconds(p, c, target))
    spreads = (spread_over(p, groups) for groups in (ragged_heuristic.used_groups(p.m, p.groups), 1))
    return ragged_heuristic.least_loss(*({c: microseconds(each, c, target) for c in among} for each in spreads))
