"""The tilings that can serve a product with mma.sync."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jax_kernels.kernels.gemm.planning.problem import Problem, streaming_stages
from jax_kernels.kernels.gemm.planning.tiling import MIN_STAGES, ROW_BYTES, Config
from jax_kernels.runtime.target import Target

# The unswapped tiles, as (tile_m, tile_n, consumers).
_TILES = (
    *((256, 128, 2), (128, 256, 2), (128, 128, 2), (256, 64, 2), (128, 128, 1), (128, 64, 1)),
    *((m, n, 1) for m in (64, 32, 16) for n in (256, 128, 64)),
)
# The swapped tiles, as (tile_n, consumers). Their tile_m is fitted to M.
_SWAPPED_TILES = ((256, 2), (128, 2), (128, 1), (64, 1))
# With more rows of tiles than this, the unswapped tilings waste little.
_MAX_SWAPPED_TILES_DOWN = 4
# With two consumers, each has registers for two strips of a swapped tile of up to this many rows.
_MAX_SWAPPED_TILE_M = 128
# A slice of K with fewer bytes than this in each row would spend most of its time starting and ending.
_MIN_SLICE_BYTES = 4 * ROW_BYTES


def _tile_shapes(problem: Problem, arch: str) -> Iterator[Config]:
    """The tilings before their steps, blocks and slices are chosen."""
    config = functools.partial(Config, arch=arch, epilogue_buffers=problem.epilogue.buffers)
    yield from (config(*tile) for tile in _TILES)
    if problem.epilogue.is_elementwise and problem.a_k_major:
        for height in problem.swapped_heights(_MAX_SWAPPED_TILES_DOWN, _MAX_SWAPPED_TILE_M):
            yield from (config(height, *tile, swapped=True) for tile in _SWAPPED_TILES)


def _is_valid(problem: Problem, config: Config) -> bool:
    if config.blocks > 1 and config.consumers > 1:
        return False
    # Promoting fp8 sums takes a second set of accumulators.
    if not config.has_registers_for(2 if problem.item_bytes == 1 or problem.epilogue.prefetches_tile else 1):
        return False
    if config.tile_m < 64 and not problem.a_k_major:
        return False
    if problem.widens_b and (config.step_bytes < ROW_BYTES or config.blocks > 1):
        return False
    return problem.stages(config) >= MIN_STAGES and problem.epilogue.allow(config)


def _may_be_fastest(problem: Problem, config: Config) -> bool:
    """Whether a valid tiling is worth considering. It rules out those that are known to lose."""
    if config.tile_m >= 2 * max(problem.m, 16 if problem.a_k_major else 64):
        return False
    if config.tile_m < 64 and problem.m > 128 and not (config.swapped or problem.widens_b):
        return False
    with_whole_rows = dataclasses.replace(config, step_bytes=ROW_BYTES)
    return config == with_whole_rows or with_whole_rows.stages <= MIN_STAGES


def _slice_counts(problem: Problem, config: Config, sms: int) -> list[int]:
    """The numbers of slices of K that are worth trying: one, and those that give every SM work."""
    if not problem.epilogue.is_elementwise or problem.epilogue.is_gated:
        return [1]
    filling = sms * config.blocks // (problem.batch * math.prod(problem.grid(config)))
    return sorted({1, max(1, min(filling, problem.k * problem.item_bytes // _MIN_SLICE_BYTES))})


def tilings(problem: Problem, target: Target) -> Iterator[Config]:
    """The tilings that are valid for a product and may be the fastest."""
    assert target.features
    for tile in _tile_shapes(problem, target.features.name):
        for step_bytes, blocks in ((ROW_BYTES, 1), (ROW_BYTES, 2), (ROW_BYTES // 2, 1), (ROW_BYTES // 2, 2)):
            config = dataclasses.replace(tile, step_bytes=step_bytes, blocks=blocks)
            if not (_is_valid(problem, config) and _may_be_fastest(problem, config)):
                continue
            if problem.streams_b(config):
                config = dataclasses.replace(config, max_stages=max(MIN_STAGES + 1, streaming_stages(config)))
            yield from (dataclasses.replace(config, slices=x) for x in _slice_counts(problem, config, target.sms))
