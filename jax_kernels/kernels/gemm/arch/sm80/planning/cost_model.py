"""A model of the GEMM kernel's time with mma.sync, by which the default tiling is picked.

The clock, the tensor cores' rate and the memory's are the card's own. What an SM does in a cycle differs little
among these architectures, so the other constants, which are from an H100, serve for all.
"""

import dataclasses
import math

from jax_kernels.kernels.gemm.planning.problem import L2_BYTES_PER_CYCLE, SHARED_BYTES_PER_CYCLE, Problem, soft_maximum
from jax_kernels.kernels.gemm.planning.tiling import Tiling
from jax_kernels.runtime.target import Target

# Costs are given for a reference tile of 256 x 128.
_REFERENCE_AREA = 256 * 128


@dataclasses.dataclass(frozen=True)
class Costs:
    """The constants. Times are in microseconds, and those that grow with the tile are for the reference tile."""

    load_latency: float = 1.0  # Each step bears only its share of this, since the other stages are in flight.
    step_start: float = 0.06  # the time for a warp to wait for a stage, and to load its first fragments
    epilogue: float = 1.5  # the time to store a tile
    launch: float = 3.0
    slice_sum: float = 2.0  # the fixed time of the kernel that adds up slices of K
    widening: float = 0.013  # the time for a warp to widen a word of fp8 in each lane, on a card that has no fp8
    # The rest are not times.
    ragged_padding: float = 0.35  # the tiles that a group's short last tile wastes, where its idle warps skip
    idle: float = 0.3  # The memory is slower by this share if nearly all SMs are idle in each wave.


COSTS = Costs()


def _step_time(problem: Problem, tiling: Tiling, target: Target, blocks: int, busy_share: float, costs: Costs) -> float:
    """The time for each of `blocks` blocks on an SM to take a step, while `busy_share` of the SMs are at work."""
    rows, warps = min(problem.m, tiling.tile_m), 4 * tiling.consumers
    if tiling.swapped:
        multiplied_rows = tiling.tile_m
    else:  # Each of a consumer's warps has tensor cores of its own, which stay idle if it has no rows.
        multiplied_rows, warps = max(64, tiling.tile_m), min(warps, math.ceil(rows / 16))
    multiply = multiplied_rows * tiling.tile_n * tiling.step_bytes * target.sms / target.rates.mma_sync
    copied = (rows + tiling.tile_n) * tiling.step_bytes
    loaded = warps * (16 * tiling.strips + 2 * tiling.accumulators) * tiling.step_bytes
    if problem.item_bytes == 1 and not tiling.features.has_fp8:
        multiply = 2 * multiply + costs.widening * loaded / 128 / min(4, warps)
    shared = (copied + loaded) / (SHARED_BYTES_PER_CYCLE * target.rates.cycles)
    return soft_maximum(
        blocks * multiply,
        blocks * shared,
        max(multiply, shared) / tiling.consumers
        + costs.step_start * (1 + tiling.step_bytes * tiling.accumulators / 8192),
        blocks * busy_share * copied / (L2_BYTES_PER_CYCLE * target.rates.cycles),
        costs.load_latency / (problem.stages(tiling) - 1),
    )


def slice_sum(results: int, tiling: Tiling, target: Target) -> float:
    """The time to write each slice's sums of some results, and to add them up. It is zero for a single slice."""
    return COSTS.slice_sum + 8 * results * tiling.slices / target.rates.bytes if tiling.slices > 1 else 0


def microseconds(problem: Problem, tiling: Tiling, target: Target, costs: Costs = COSTS) -> float:
    """The time that a product is expected to take in a tiling."""
    tiles_down, tiles_across = problem.grid(tiling)
    mean_tiles_down: float = tiles_down
    if problem.ragged == "rows":
        mean_tiles_down = max(1, problem.m / tiling.tile_m + costs.ragged_padding)
    tiles = problem.batch * tiles_across * mean_tiles_down * tiling.slices
    tiles_per_sm = math.ceil(tiles / target.sms)
    blocks = min(tiles_per_sm, tiling.blocks)
    steps = math.ceil(problem.k * problem.item_bytes / (tiling.step_bytes * tiling.slices))

    area = min(problem.m, tiling.tile_m) * tiling.tile_n / _REFERENCE_AREA
    epilogue = costs.epilogue * area * problem.cost_per_accumulator
    step = _step_time(problem, tiling, target, blocks, min(1, tiles / target.sms), costs)
    compute = tiles_per_sm / blocks * (steps * step + epilogue)

    memory = problem.moved_bytes / target.rates.bytes
    waves = tiles / (target.sms * blocks)
    memory *= 1 + costs.idle * (1 - waves / math.ceil(waves))
    return (
        costs.launch + soft_maximum(compute, memory) + slice_sum(problem.batch * problem.m * problem.n, tiling, target)
    )
