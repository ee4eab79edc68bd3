"""The tilings that can serve a quantised product, and the default among them, the fastest by the cost model."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jax_kernels.kernels.gemm.planning import ragged_heuristic
from jax_kernels.kernels.gemm.planning.tiling import MIN_STAGES, MIN_SWAPPED_TILE_M, Config, entries_across
from jax_kernels.kernels.moe.planning.arguments import TILE_HEIGHTS
from jax_kernels.kernels.quantized.planning.cost_model import Problem, microseconds
from jax_kernels.kernels.quantized.planning.traits import TILE_K
from jax_kernels.runtime.architectures import Arch
from jax_kernels.runtime.target import Target

# The values of tile_m in swapped tilings.
_HEIGHTS = (8, *range(16, 193, 16), 256)
# The swapped tiles, as (tile_n, consumers, split_steps, blocks). With few tokens, a warp mostly waits for its own
# instructions' results, so an SM needs many warps.
_SWAPPED_TILES = (
    *((64, 1, 1, 1), (64, 1, 1, 2), (64, 2, 2, 1), (64, 2, 2, 2), (64, 4, 4, 1)),
    *((128, 1, 1, 1), (128, 1, 1, 2), (128, 2, 1, 1), (128, 2, 1, 2), (128, 2, 2, 1), (128, 4, 2, 1)),
    (256, 2, 1, 1),
)
# The numbers of parts that K may be cut into: over a cluster on Hopper, and elsewhere in slices.
_SPLITS_OF_K, _SLICES_OF_K = (1, 2, 3, 6), (1, 2, 3, 4, 6, 8)
# The tilings that only products with fp8 activations can use, for each instruction that multiplies.
_UNSWAPPED_TILINGS = {
    "wgmma": (Config(256, 128, cluster_n=2), Config(256, 128), Config(128, 256), Config(128, 192), Config(128, 128)),
    "mma.sync": (Config(128, 128, epilogue_buffers=1), Config(128, 64, epilogue_buffers=1)),
}
# The bytes of weights that an SM keeps in flight while it streams them. More, or far fewer, take up to 2 us longer.
_STREAMING_BYTES = 64 * 1024
# Tiles of at most this many tokens are bound by the memory, and so count as streaming.
_MAX_STREAMING_TILE_M = 32
# Stream-K has scratch for this many blocks, which is one for each SM of the largest Hopper.
MAX_STREAM_K_BLOCKS = 144
# In lower tiles, scaling the accumulators costs less than scaling the weights does.
_MIN_TILE_M_TO_SCALE_WEIGHTS = 64
# Under batch_invariant, a part of K is at least this long, since many rows pay for the split and gain nothing.
_MIN_INVARIANT_PART = 2048
# The limits within which `_for_hopper` adds its tilings.
_MAX_TILE_M_FOR_MMA_SYNC, _MIN_TILE_M_FOR_STREAM_K, _MAX_STREAM_K_WAVES = 16, 96, 4


def _heights(problem: Problem) -> list[int]:
    """The values of tile_m that are worth trying.

    For a dense product, they are the smallest that cover M in each number of tiles. A ragged product's groups may have
    any size, so it gets the powers of two.
    """
    if problem.groups:
        return [height for height in _HEIGHTS if height in (TILE_HEIGHTS if problem.is_routed else (8, *TILE_HEIGHTS))]
    smallest = {
        math.ceil(problem.m / height): height
        for height in reversed(_HEIGHTS)
        if height >= min(problem.m / 2, MIN_SWAPPED_TILE_M)
    }
    return sorted(smallest.values())


def _swapped_tilings(problem: Problem, features: Arch) -> Iterator[Config]:
    for height in _heights(problem):
        for tile_n, consumers, split_steps, blocks in _SWAPPED_TILES:
            config = Config(
                height, tile_n, consumers, swapped=True, blocks=blocks, split_steps=split_steps, arch=features.name
            )
            if height <= _MAX_STREAMING_TILE_M:
                stages = _STREAMING_BYTES // (blocks * tile_n * problem.untiled_traits.b_row_bytes)
                config = dataclasses.replace(config, max_stages=max(MIN_STAGES * split_steps, stages))
            if config.is_asynchronous:
                yield from (dataclasses.replace(config, split_k=split_k) for split_k in _SPLITS_OF_K)
            else:
                yield from (dataclasses.replace(config, slices=slices) for slices in _SLICES_OF_K)


def _is_valid(problem: Problem, config: Config) -> bool:
    traits = problem.tiled(config)
    if not traits.fits_in_registers or traits.stages < MIN_STAGES * config.split_steps:
        return False
    if traits.gated and not config.can_gate:
        return False
    if traits.has_nibbles and not traits.b_k_major and config.tile_n % entries_across(4):
        return False
    if problem.groups and config.cluster * config.split_steps > 1:
        return False
    if problem.groups and problem.is_routed and config.tile_m not in TILE_HEIGHTS:
        return False
    if config.slices > 1 and (problem.groups or traits.gated or problem.is_symbolic):
        return False
    if (parts := config.splits * config.slices) > 1:
        if traits.split_bytes > traits.stages * traits.stage_bytes or problem.k < 2 * TILE_K * parts:
            return False
    if traits.widens_weights:
        return config.swapped
    return config.split_steps == 1 and (config.swapped or problem.is_aligned)


def _may_be_fastest(problem: Problem, config: Config, sms: int) -> bool:
    parts = config.split_k * config.slices
    blocks = problem.tiles(config) * parts
    if config.blocks > 1 and blocks <= sms and not problem.groups:
        return False
    if problem.is_routed and config.is_asynchronous and config.blocks == config.consumers == 2:
        return False  # One consumer with both strips is 3 to 10% faster.
    if not config.swapped and problem.m <= config.tile_m // 2:
        return False
    return (parts == 1 or blocks <= sms * config.blocks) and (config.split_steps == 1 or blocks <= 4 * sms)


def _scaling_weights(problem: Problem, configs: list[Config]) -> list[Config]:
    """The same tilings with `scales_weights`, where that costs no accuracy.

    float16 lacks the range for it. And a float32 result would show the tensor cores' rounding of a long sum.
    """
    traits = problem.untiled_traits
    if not traits.group_size or traits.a_dtype != "bfloat16" or traits.out_dtype == "float32":
        return []
    # For groups of whole steps, it is only worth it where a second set of accumulators does not fit.
    return [
        dataclasses.replace(config, scales_weights=True)
        for config in configs
        if config.swapped and config.tile_m >= _MIN_TILE_M_TO_SCALE_WEIGHTS
        if traits.groups_per_stage > 1 or (config.tile_n == 256 and not problem.tiled(config).fits_in_registers)
    ]


def _for_hopper(problem: Problem, configs: list[Config], sms: int) -> list[Config]:
    """The same tilings with mma.sync, or with stream-K, where that has been seen to gain.

    mma.sync gains up to 9% for a few tokens and 4-bit weights, but loses 5% for int4 in small groups. Stream-K gains
    only where the last of a few waves is far from full.
    """
    traits, found = problem.untiled_traits, []
    suits_mma_sync = traits.has_nibbles and (traits.b_dtype != "int4" or traits.groups_per_stage == 1)
    for config in (x for x in configs if x.is_asynchronous and traits.widens_weights):
        if suits_mma_sync and config.tile_m <= _MAX_TILE_M_FOR_MMA_SYNC:
            found.append(dataclasses.replace(config, uses_mma_sync=True))
        is_large = config.tile_m >= _MIN_TILE_M_FOR_STREAM_K and config.splits == config.blocks == 1
        has_few_waves = (
            not (problem.groups or problem.is_symbolic) and sms < problem.tiles(config) < _MAX_STREAM_K_WAVES * sms
        )
        if is_large and has_few_waves and sms <= MAX_STREAM_K_BLOCKS:
            found.append(dataclasses.replace(config, stream_k=True))
    return found


def _invariant_split(problem: Problem, target: Target) -> int:
    """Into how many parts K is cut under `batch_invariant`. It follows from the weights' shape alone.

    Widening bounds a product of a few tokens, so it needs all SMs. A gated product has the split of either of its two.
    """
    if problem.groups or not (target.has_wgmma and problem.untiled_traits.widens_weights):
        return 1
    strips = math.ceil(problem.n / 64)
    return max(
        x for x in (1, 2, 3) if x == 1 or (x * strips <= 2 * target.sms and problem.k >= x * _MIN_INVARIANT_PART)
    )


def _batch_invariant(configs: list[Config], split_k: int) -> list[Config]:
    """Keeps the tilings whose sums have the same bits. An unswapped one applies its two scales in another order."""
    alike = (x for x in configs if x.swapped and (x.split_k, x.split_steps, x.slices) == (split_k, 1, 1))
    return [dataclasses.replace(config, may_promote=False) for config in alike]


def candidates(problem: Problem, target: Target) -> list[Config]:
    features = target.features
    assert features
    unswapped = [dataclasses.replace(config, arch=features.name) for config in _UNSWAPPED_TILINGS[features.mma]]
    configs = [*_swapped_tilings(problem, features), *unswapped]
    if target.is_batch_invariant:
        split_k = _invariant_split(problem, target)
        configs = _batch_invariant(configs, split_k)
        if split_k > 1:
            return [config for config in configs if _is_valid(problem, config)]
    else:
        configs += _scaling_weights(problem, configs)
        configs += _for_hopper(problem, configs, target.sms)
    return [config for config in configs if _is_valid(problem, config) and _may_be_fastest(problem, config, target.sms)]


def spread_over(problem: Problem, groups: int) -> Problem:
    """A ragged problem as it is if its rows are spread evenly over a number of groups."""
    return dataclasses.replace(problem, batch=groups, m=math.ceil(problem.m / groups))


@functools.lru_cache(maxsize=4096)
def default(problem: Problem, target: Target) -> Config:
    configs = candidates(problem, target)
    if not problem.groups:
        return min(configs, key=lambda config: microseconds(problem, config, target))
    even_and_skewed = (
        spread_over(problem, groups)
        for groups in (ragged_heuristic.used_groups(problem.m, problem.groups), problem.least_groups)
    )
    return ragged_heuristic.least_regret(
        *({config: microseconds(grouped, config, target) for config in configs} for grouped in even_and_skewed)
    )
