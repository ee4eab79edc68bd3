"""A model of a quantised product's time, by which the default tiling is picked. benchmarks/cost_model.py fits it."""

import dataclasses
import functools
import math
import statistics

from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning.problem import L2_BYTES_PER_CYCLE, SHARED_BYTES_PER_CYCLE, soft_maximum
from jax_kernels.kernels.gemm.planning.tiling import Tiling
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits
from jax_kernels.runtime.target import Target


def _mean_tiles_per_group(mean_rows: int, height: int) -> float:
    """The mean number of tiles down one group, where rows fall into groups at random."""
    sizes = (mean_rows + deviations * math.sqrt(mean_rows) for deviations in (-1.3, -0.5, 0, 0.5, 1.3))
    return statistics.fmean(max(1, math.ceil(size / height)) for size in sizes)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A quantised product as the heuristics see it."""

    untiled_traits: QuantizedTraits  # the kernel's traits, in which the fields of the tiling are placeholders
    batch: int
    m: int
    n: int
    k: int
    groups: int  # the number of groups in a ragged product, or 0 in a dense one
    is_routed: bool  # whether the routing of a layer of experts makes the table of groups
    is_aligned: bool  # whether the result's rows are whole multiples of 16 bytes
    is_symbolic: bool = False  # whether any of the result's sizes is only a guess
    least_groups: int = 1  # the fewest groups that have rows; in a layer of experts, each token has several

    @property
    def columns(self) -> int:
        """The number of columns of accumulators, which in a gated product is twice that of results."""
        return 2 * self.n if self.untiled_traits.gated else self.n

    @functools.lru_cache(maxsize=16384)  # noqa: B019  (The cache keeps only small values alive.)
    def tiled(self, tiling: Tiling) -> QuantizedTraits:
        """The kernel's traits in a tiling."""
        return dataclasses.replace(
            self.untiled_traits, **{x.name: getattr(tiling, x.name) for x in dataclasses.fields(Tiling)}
        )

    def tiles(self, tiling: Tiling) -> float:
        """The number of tiles in all, which for a ragged product is an estimate."""
        if self.groups and self.batch > self.least_groups:
            tiles_down = _mean_tiles_per_group(self.m, tiling.tile_m)
        else:
            tiles_down = math.ceil(self.m / tiling.tile_m)
        return self.batch * tiles_down * math.ceil(self.columns / tiling.tile_n)


@dataclasses.dataclass(frozen=True)
class Costs:
    """The fitted constants. Times are in microseconds.

    A strip's times are for one step, and those that grow with a tile's tokens are for 100 tokens.
    """

    multiply: float = 0.126  # the time to multiply a strip of 16-bit numbers
    widen_int4: float = 0.105  # the time to widen a strip of int4 weights
    widen_fp4: float = 0.124  # the time to widen a strip of fp4 weights
    widen_8_bits: float = 0.157  # the time to widen a strip of int8 or fp8 weights
    scale: float = 0.0691  # the time to scale a strip's accumulators once
    scale_by_column: float = 0.158  # the time to scale them where each of their columns has its own scale
    wgmma_wait: float = 0.074  # the time to wait for a group's last wgmma
    shared_fill: float = 0.0103  # the time for a kilobyte to enter shared memory
    l2_read: float = 0.00727  # the time for a kilobyte to leave L2, while all SMs read
    epilogue: float = 0.339  # the time to store a strip
    tile_start: float = 0.341
    launch: float = 3.2
    split_start: float = 0.209  # the fixed time of splitting K over a cluster
    split_sum: float = 0.916  # the time to add up a strip whose K is split over a cluster
    split_steps_sum: float = 0.359  # the time to add up a tile whose steps are split among consumers
    # The rest are not times.
    exposed: float = 0.434  # the share of a consumer's multiplying that its own widening and scaling do not hide
    shared_pipes: float = 0.894  # the share of widening and scaling that holds up another consumer's multiplying
    crowding: float = 0.093  # the slowdown from clusters that are placed unevenly, where an SM holds several blocks
    uneven: float = 0.102  # The memory is slower by this share in a last wave that is nearly empty.


COSTS = Costs()

# The timings that `Costs` is fitted to cover none of these, so they come from single products on an H100.
_WIDEN_NF4 = 0.19  # the time to widen a strip of NF4 weights
_SCALE_WEIGHTS = 0.05  # the time for a consumer to scale its weights as they are widened
_SCALE_TRANSPOSED = 0.09  # the time to scale a strip in which each position along K has a scale of its own
_LOAD_TOKENS = 0.04  # the time for a consumer to load a step's tokens for mma.sync
_MMA_SYNC_SHARE = 0.8  # the share of the time for widening and scaling that is left without wgmma
_STREAM_K_SUM = 2.6  # the time to hand over a strip and to add it
_RAGGED_TILE_START = 0.7  # what a ragged product's tile adds to a dense one's start


def _copied_bytes(problem: Problem, traits: QuantizedTraits) -> float:
    """The bytes that a block copies in a step, which leave out the tile's rows past the last token."""
    return traits.stage_bytes - traits.a_bytes * (1 - min(1, problem.m / traits.tile_m))


def _step_time(problem: Problem, traits: QuantizedTraits, blocks: int, busy_share: float, costs: Costs) -> float:
    """The time for each of `blocks` blocks on an SM to take a step, while `busy_share` of the SMs are at work."""
    hundreds_of_tokens = 2 * traits.accumulators / 100
    multiply = costs.multiply * hundreds_of_tokens / (1 if traits.widens_weights else 2)
    if traits.widens_weights:
        widening_times = {"int4": costs.widen_int4, "float4_e2m1fn": costs.widen_fp4, "nf4": _WIDEN_NF4}
        widen_and_scale = widening_times.get(traits.b_dtype, costs.widen_8_bits)
        if traits.promotes or traits.rescales:
            widen_and_scale += costs.scale * hundreds_of_tokens * traits.runs_per_stage
        if traits.scales_weights:
            widen_and_scale += _SCALE_WEIGHTS / traits.strips
        if traits.is_transposed:
            widen_and_scale += _SCALE_TRANSPOSED
        if traits.uses_mma_sync:
            widen_and_scale = _MMA_SYNC_SHARE * widen_and_scale + _LOAD_TOKENS / traits.strips
    elif traits.swapped or traits.b_rows_per_scale == 1:
        widen_and_scale = costs.scale_by_column * hundreds_of_tokens
    else:
        widen_and_scale = costs.scale * hundreds_of_tokens
    strip_time = widen_and_scale + costs.exposed * multiply
    one_consumer = costs.wgmma_wait * (traits.runs_per_stage if traits.uses_wgmma else 1) + traits.strips * strip_time
    kilobytes = blocks * _copied_bytes(problem, traits) / 1024
    strips = blocks * traits.tile_consumers * traits.strips
    return soft_maximum(
        one_consumer / traits.split_steps,
        strips * (multiply + costs.shared_pipes * widen_and_scale),
        strips * widen_and_scale,
        costs.shared_fill * kilobytes,
        costs.l2_read * busy_share * kilobytes,
    )


@dataclasses.dataclass(frozen=True)
class SynchronousCosts:
    """The constants for mma.sync, which count a warp's instructions. Like the GEMM's, they serve for every card."""

    widen_int4: float = 100  # the instructions to load and widen a step of a warp's 16 rows of int4 weights
    widen_fp4: float = 160  # those for fp4 weights
    widen_nf4: float = 200  # those for NF4 weights
    widen_8_bits: float = 200  # those for int8 or fp8 weights
    scale_weights: float = 40  # those to scale them as they are widened
    step: float = 40  # those to wait for a stage, load its scales and release it
    issue: float = 0.66  # the instructions that a quarter of an SM issues in a cycle, from several warps
    lone_issue: float = 0.28  # those that one warp issues


SYNCHRONOUS_COSTS = SynchronousCosts()


def _synchronous_step_time(
    problem: Problem, traits: QuantizedTraits, target: Target, blocks: int, busy_share: float
) -> float:
    """The time for each of `blocks` blocks on an SM to take a step with mma.sync."""
    costs, columns = SYNCHRONOUS_COSTS, 2 * traits.accumulators
    strips = blocks * traits.tile_consumers * traits.strips
    multiply = strips * 2 * 64 * columns * TILE_K * target.sms * target.rates.cycles / target.rates.mma_sync
    if traits.widens_weights:
        of_nibbles = {"int4": costs.widen_int4, "float4_e2m1fn": costs.widen_fp4, "nf4": costs.widen_nf4}
        per_strip = of_nibbles.get(traits.b_dtype, costs.widen_8_bits)
        if traits.promotes or traits.rescales:
            per_strip += columns * traits.runs_per_stage / 2
        if traits.scales_weights or traits.is_transposed:
            per_strip += costs.scale_weights
        loaded = 4 * blocks * traits.tile_consumers * traits.a_bytes
    elif traits.features.has_fp8:
        multiply, per_strip, loaded = multiply / 2, columns, 4 * strips * columns * TILE_K
    else:
        per_strip, loaded = costs.widen_8_bits * (1 + columns / 16) + columns, 4 * strips * columns * TILE_K
    instructions = costs.step + columns / 2 + traits.strips * per_strip  # those of one warp, other than mma.sync
    copied = blocks * _copied_bytes(problem, traits)
    cycles = soft_maximum(
        multiply + instructions * blocks * traits.tile_consumers / costs.issue,  # The two overlap little.
        instructions / traits.split_steps / costs.lone_issue,
        (2 * copied + loaded) / SHARED_BYTES_PER_CYCLE,
        busy_share * copied / L2_BYTES_PER_CYCLE,
    )
    return cycles / target.rates.cycles


def microseconds(problem: Problem, tiling: Tiling, target: Target, costs: Costs = COSTS) -> float:
    """The time that a product is expected to take in a tiling."""
    traits, blocks = problem.tiled(tiling), problem.tiles(tiling) * tiling.split_k * tiling.slices
    tiles_per_sm = math.ceil(blocks / (arch.resident_clusters(tiling, target) * tiling.cluster))
    blocks_per_sm = min(tiles_per_sm, tiling.blocks)
    steps = math.ceil(problem.k / TILE_K / tiling.split_k / tiling.slices)
    area = tiling.strips * tiling.tile_consumers * 2 * tiling.accumulators / 100

    busy_share = min(1, blocks / target.sms)
    if traits.is_asynchronous:
        tile_time = steps * _step_time(problem, traits, blocks_per_sm, busy_share, costs)
    else:
        tile_time = steps * _synchronous_step_time(problem, traits, target, blocks_per_sm, busy_share)
    split_k_time = costs.split_start + costs.split_sum * area if tiling.split_k > 1 else 0
    split_steps_time = costs.split_steps_sum if tiling.split_steps > 1 else 0
    tile_time += costs.epilogue * area + split_k_time
    tile_time += costs.tile_start + split_steps_time + (_RAGGED_TILE_START if problem.is_routed else 0)
    if tiling.blocks > 1 and tiling.cluster > 1:
        tile_time *= 1 + costs.crowding

    bytes_per_k = problem.columns * traits.b_row_bytes / TILE_K + 2 * problem.m
    memory = problem.batch * problem.k * bytes_per_k / target.rates.bytes
    waves = blocks / (target.sms * blocks_per_sm)
    memory *= 1 + costs.uneven * (1 - waves / math.ceil(waves))
    slice_sum = arch.slice_sum(problem.batch * problem.m * problem.n, tiling, target)
    if tiling.stream_k:
        return costs.launch + _STREAM_K_SUM * area + soft_maximum(waves * tile_time, memory)
    return costs.launch + slice_sum + soft_maximum(tiles_per_sm / blocks_per_sm * tile_time, memory)
