"""The tilings that can serve a product on Hopper."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import LOWEST_SWAPPED_TILE, ROW_BYTES, Config

# Each is tile_m, tile_n, consumers and pingpong.
_TILES = (
    *((128, n, 2, False) for n in (256, 192, 128, 64)),
    (256, 128, 2, False),
    *((192, n, 3, False) for n in (192, 128, 64)),
    *((m, n, 2, True) for m, n in ((128, 192), (128, 128), (64, 256), (64, 128))),
    *((m, n, 1, False) for m in (64, 32, 16) for n in (256, 192, 128, 64)),
)
# Each is tile_n, consumers and pingpong of a swapped tiling, whose tile_m is fitted to M.
_SWAPPED = ((256, 2, False), (192, 3, False), (128, 2, False), (128, 2, True), (128, 1, False), (64, 1, False))
# With more rows of tiles than this, the unswapped tilings waste little.
_MOST_SWAPPED_ROWS = 8
# A slice of K with fewer steps than this would spend most of its time starting and ending.
_FEWEST_STEPS = 4
# Each is cluster_m, cluster_n and split_k. Multicast gains the swapped tilings nothing.
_CLUSTERS = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))
_SWAPPED_CLUSTERS = tuple((1, 1, k) for k in (1, 2, 3, 4, 6, 8))
# One SM needs this many bytes in flight to stream at its share of the bandwidth.
_STREAMING_BYTES = 72 * 1024


def _is_valid(problem: Problem, config: Config) -> bool:
    # fp8, a split and a slice hold a second set of accumulators while they add them.
    adds_sums = problem.item_bytes == 1 or (config.split_k > 1 and not config.swapped) or config.slices > 1
    if not config.has_registers_for(2 if adds_sums or problem.epilogue.prefetches_tile else 1):
        return False
    if config.split_bytes > config.stages * config.stage_bytes or (config.pingpong and config.split_k > 1):
        return False
    if (config.tile_m < 64 or config.swapped) and not problem.a_k_major:
        return False
    if problem.ragged and (config.pingpong or config.split_k > 1):
        return False  # Its tiles differ in their steps.
    if problem.gathered and config.blocks_sharing(problem.gathered) > 1:
        return False  # Only TMA can multicast.
    return problem.epilogue.allow(config)


def _may_be_fastest(problem: Problem, config: Config, sms: int) -> bool:
    (rows, columns), m = problem.grid(config), problem.m
    if config.tile_m * config.cluster_m >= 2 * max(m, 16 if problem.a_k_major else 64):
        return False
    if config.tile_m < 64 and m > 128 and not config.swapped:
        return False
    if config.cluster_m > 1 and rows <= 4 and math.ceil(m / config.tile_m) % 2 and not problem.ragged:
        return False  # Too many of its blocks would have no rows of their own.
    if problem.epilogue.reduced_columns and m <= 64 and config.tile_n > 128:
        return False  # A search that only streams its database ends more evenly in narrow tiles.
    if config.cluster_n > 1 and config.tile_m <= config.tile_n and not problem.ragged:
        return False  # Neighbouring SMs share tiles of b anyway, and this would part them.
    if config.split_k == 1:
        return True
    is_one_wave = problem.batch * rows * columns * config.split_k <= sms
    return is_one_wave and problem.k * problem.item_bytes >= 2 * ROW_BYTES * config.split_k


def _tiles(problem: Problem) -> Iterator[Config]:
    yield from itertools.starmap(Config, _TILES)
    if problem.epilogue.is_elementwise:
        heights = sorted({8 * math.ceil(problem.m / rows / 8) for rows in range(1, _MOST_SWAPPED_ROWS + 1)})
        heights = [height for height in heights if min(problem.m / 2, LOWEST_SWAPPED_TILE) <= height <= 256]
        yield from (Config(height, *tile, swapped=True) for height in heights for tile in _SWAPPED)


def _sliced(problem: Problem, config: Config, sms: int) -> Iterator[Config]:
    """Where even the largest clusters leave SMs idle, there is a slice of K for each SM."""
    steps = problem.k * problem.item_bytes // ROW_BYTES
    slices = min(sms // (problem.batch * math.prod(problem.grid(config))), steps // _FEWEST_STEPS)
    if slices > 8 and not (problem.epilogue.is_gated or config.pingpong or config.swapped):
        yield dataclasses.replace(config, slices=slices)


def tilings(problem: Problem, sms: int) -> Iterator[Config]:
    for tile in _tiles(problem):
        clustered = (
            dataclasses.replace(tile, cluster_m=m, cluster_n=n, split_k=k)
            for m, n, k in (_SWAPPED_CLUSTERS if tile.swapped else _CLUSTERS)
        )
        for config in (*clustered, *_sliced(problem, tile, sms)):
            if _is_valid(problem, config) and _may_be_fastest(problem, config, sms):
                yield config
                shallow = max(3, math.ceil(_STREAMING_BYTES / (config.tile_n * ROW_BYTES)))
                streams_b = problem.grid(config)[0] == 1 and config.tile_m <= 64 and config.slices == 1
                if streams_b and shallow < config.stages:
                    yield dataclasses.replace(config, max_stages=shallow)
