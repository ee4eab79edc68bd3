"""The tilings that can serve a product on Hopper."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jax_kernels.kernels.gemm.planning.problem import Problem, streaming_stages
from jax_kernels.kernels.gemm.planning.tiling import MIN_STAGES, ROW_BYTES, Config

# The unswapped tiles, as (tile_m, tile_n, consumers, pingpong).
_TILES = (
    *((128, n, 2, False) for n in (256, 192, 128, 64)),
    (256, 128, 2, False),
    *((192, n, 3, False) for n in (192, 128, 64)),
    *((m, n, 2, True) for m, n in ((128, 192), (128, 128), (64, 256), (64, 128))),
    *((m, n, 1, False) for m in (64, 32, 16) for n in (256, 192, 128, 64)),
)
# The swapped tiles, as (tile_n, consumers, pingpong). Their tile_m is fitted to M.
_SWAPPED_TILES = ((256, 2, False), (192, 3, False), (128, 2, False), (128, 2, True), (128, 1, False), (64, 1, False))
# With more rows of tiles than this, the unswapped tilings waste little.
_MAX_SWAPPED_TILES_DOWN = 8
# A swapped tile's rows are the columns of one wgmma, which has at most this many.
_MAX_SWAPPED_TILE_M = 256
# A slice of K with fewer steps than this would spend most of its time starting and ending.
_MIN_STEPS_PER_SLICE = 4
# The clusters, as (cluster_m, cluster_n, split_k). Multicast gains the swapped tilings nothing.
_CLUSTERS = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))
_SWAPPED_CLUSTERS = tuple((1, 1, k) for k in (1, 2, 3, 4, 6, 8))
# A portable cluster has at most this many blocks.
_MAX_CLUSTER = 8


def _is_valid(problem: Problem, config: Config) -> bool:
    # Promoting fp8 sums, adding up splits of K and summing a float32 slice each take a second set of accumulators.
    has_second_accumulators = (
        problem.item_bytes == 1 or (config.split_k > 1 and not config.swapped) or config.slices > 1
    )
    if not config.has_registers_for(2 if has_second_accumulators or problem.epilogue.prefetches_tile else 1):
        return False
    if config.split_bytes > config.stages * config.stage_bytes or (config.pingpong and config.split_k > 1):
        return False
    if (config.tile_m < 64 or config.swapped) and not problem.a_k_major:
        return False
    if problem.ragged and (config.pingpong or config.split_k > 1):
        return False  # A ragged product's tiles differ in their numbers of steps.
    if problem.gathered and config.blocks_sharing(problem.gathered) > 1:
        return False  # Threads copy a gathered operand, and only TMA can multicast.
    return problem.epilogue.allow(config)


def _may_be_fastest(problem: Problem, config: Config, sms: int) -> bool:
    """Whether a valid tiling is worth considering. It rules out those that are known to lose."""
    (tiles_down, tiles_across), m = problem.grid(config), problem.m
    if config.tile_m * config.cluster_m >= 2 * max(m, 16 if problem.a_k_major else 64):
        return False
    if config.tile_m < 64 and m > 128 and not config.swapped:
        return False
    if config.cluster_m > 1 and tiles_down <= 4 and math.ceil(m / config.tile_m) % 2 and not problem.ragged:
        return False  # Too many of its blocks would have no rows of their own.
    if problem.epilogue.reduced_columns and m <= 64 and config.tile_n > 128:
        return False  # A search that only streams its database ends more evenly in narrow tiles.
    if config.cluster_n > 1 and config.tile_m <= config.tile_n and not problem.ragged:
        return False  # Neighbouring SMs share tiles of b anyway, and this cluster would give them different ones.
    if config.split_k == 1:
        return True
    is_one_wave = problem.batch * tiles_down * tiles_across * config.split_k <= sms
    return is_one_wave and problem.k * problem.item_bytes >= 2 * ROW_BYTES * config.split_k


def _tile_shapes(problem: Problem) -> Iterator[Config]:
    """The tilings before clusters, splits and slices are chosen."""
    yield from itertools.starmap(Config, _TILES)
    if problem.epilogue.is_elementwise:
        for height in problem.swapped_heights(_MAX_SWAPPED_TILES_DOWN, _MAX_SWAPPED_TILE_M):
            yield from (Config(height, *tile, swapped=True) for tile in _SWAPPED_TILES)


def _sliced_tilings(problem: Problem, config: Config, sms: int) -> Iterator[Config]:
    """Gives the tiling with a slice of K for each SM, if even the largest clusters would leave SMs idle."""
    steps = problem.k * problem.item_bytes // ROW_BYTES
    slices = min(sms // (problem.batch * math.prod(problem.grid(config))), steps // _MIN_STEPS_PER_SLICE)
    if slices > _MAX_CLUSTER and not (problem.epilogue.is_gated or config.pingpong or config.swapped):
        yield dataclasses.replace(config, slices=slices)


def tilings(problem: Problem, sms: int) -> Iterator[Config]:
    """The tilings that are valid for a product and may be the fastest.

    One that streams `b` past a few rows of `a` also comes with only as many stages as streaming needs.
    """
    for tile in _tile_shapes(problem):
        clustered = (
            dataclasses.replace(tile, cluster_m=m, cluster_n=n, split_k=k)
            for m, n, k in (_SWAPPED_CLUSTERS if tile.swapped else _CLUSTERS)
        )
        for config in (*clustered, *_sliced_tilings(problem, tile, sms)):
            if _is_valid(problem, config) and _may_be_fastest(problem, config, sms):
                yield config
                stages = max(MIN_STAGES, streaming_stages(config))
                if problem.streams_b(config) and config.slices == 1 and stages < config.stages:
                    yield dataclasses.replace(config, max_stages=stages)
