"""A model of the GEMM kernel's time, by which the default tiling is picked. benchmarks/cost_model.py fits it."""

import dataclasses
import math

from jax_kernels.kernels.gemm.planning.problem import Problem, soft_maximum
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, Tiling
from jax_kernels.runtime.target import Target

# A cluster must fit within one GPC, a group of SMs. Cards differ, but all their GPCs but one have at least this many.
_SMS_PER_GPC = 16
# Neighbouring SMs that ask for the same tile of b at once are served by one read, which saves this share of it.
_PAIRED_READ_SAVING = 0.65
# These are measured on an H100. With no more rows, a shorter K or fewer multiply-adds than the first three, this kernel
# beats cuBLAS by its lower fixed costs, or by a tile that is fitted to M. Beyond them, cuBLAS wins unless a tiling
# with at most two consumers reaches the given wave efficiency.
_CUBLAS_MIN_M, _CUBLAS_MIN_K, _CUBLAS_MIN_MULTIPLY_ADDS = 2048, 2048, 4e9
_GOOD_WAVE_EFFICIENCY = 0.96
# The power limit slows a product in full if it multiplies for this many microseconds, and a shorter one in proportion.
_FULLY_THROTTLED_TIME = 100
# Costs are given for a reference tile of 128 x 256, which has this area, and loads this many rows in each step.
_REFERENCE_AREA, _REFERENCE_ROWS = 128 * 256, 128 + 256


@dataclasses.dataclass(frozen=True)
class Costs:
    """The fitted constants. Times are in microseconds, and those that grow with the tile are for the reference tile."""

    multiply: float = 0.585  # the time for the tensor cores to multiply one step
    shared_fill: float = 0.371  # the time for a step's rows to enter shared memory
    l2_read: float = 0.474  # the time for a step's rows to leave L2, while all SMs read
    load_latency: float = 1.09  # Each step bears only its share of this, since all stages are in flight.
    min_step: float = 0.113  # the time that even the smallest step takes
    past_edge: float = 0.0139  # the extra time of a step, for each 64 columns of a tile that lie past the edge
    epilogue: float = 0.882  # the time to store a tile that another follows
    last_epilogue: float = 1.08  # the time to store a block's last tile
    launch: float = 1.7
    first_load: float = 0.687  # the time for the first step's rows to arrive
    consumer_start: float = 0.0745  # the time to start one consumer
    cluster_start: float = 0.65  # the time to start a cluster that multicasts
    split_start: float = 0.481  # the fixed time of splitting K over a cluster
    split_sum: float = 5.63  # the time to add up a tile whose K is split over a cluster
    slice_sum: float = 2.96  # the time of the kernel that adds up slices of K
    power: float = 0.0572  # the time that a long product loses to the power limit, for each step's rows from L2
    drift: float = 0.0459  # the time lost as streaming blocks drift apart, for each megabyte that is in flight
    # The rest are not times.
    lone_fp8: float = 1.32  # the slowdown of a single fp8 consumer, whose tensor cores idle while it promotes its sums
    min_wgmma_columns: float = 22.0  # wgmma takes as long as if it had at least this many columns plus half of its own.
    idle: float = 0.0974  # The memory is slower by this share if nearly all SMs are idle in each wave.
    shared_stream: float = 0.0124  # The memory is slower by this share where several blocks read each tile of b.
    split_l2: float = 1.65  # the factor on L2 reads where K is split, since no two blocks of a cluster share a tile


COSTS = Costs()


def resident_clusters(tiling: Tiling, sms: int) -> int:
    """How many clusters run at once, with one block on each SM."""
    if tiling.cluster <= 2:
        return max(1, sms // tiling.cluster)
    return max(1, (sms // _SMS_PER_GPC - 1) * (_SMS_PER_GPC // tiling.cluster))


def _step_time(problem: Problem, tiling: Tiling, busy_share: float, costs: Costs) -> float:
    """The time of one step along K, while `busy_share` of the SMs are at work."""
    rows, tiles_down = min(problem.m, tiling.tile_m), problem.grid(tiling)[0]
    if tiling.swapped:
        multiplied_rows = max(tiling.tile_m, costs.min_wgmma_columns + tiling.tile_m / 2)
    else:
        multiplied_rows = max(64, tiling.tile_m)
    multiply = costs.multiply * multiplied_rows * tiling.tile_n / _REFERENCE_AREA
    if problem.item_bytes == 1 and tiling.tile_consumers == 1:
        multiply *= costs.lone_fp8

    if tiles_down == 1 or tiling.cluster > 1:
        saved_share = 0.0
    elif tiles_down % 2 == 0 or tiles_down > 8:
        saved_share = _PAIRED_READ_SAVING
    else:
        saved_share = _PAIRED_READ_SAVING / 2
    rows_from_l2 = rows / tiling.cluster_n + tiling.tile_n / tiling.cluster_m - saved_share * tiling.tile_n
    if tiling.split_k > 1:
        rows_from_l2 *= costs.split_l2
    return soft_maximum(
        multiply,
        costs.shared_fill * (rows + tiling.tile_n) / _REFERENCE_ROWS,
        costs.load_latency / tiling.stages,
        costs.min_step,
        costs.l2_read * busy_share * rows_from_l2 / _REFERENCE_ROWS,
    )


def microseconds(problem: Problem, tiling: Tiling, target: Target, costs: Costs = COSTS) -> float:
    """The time that a product is expected to take in a tiling."""
    (tiles_down, tiles_across), sms = problem.grid(tiling), target.sms
    mean_tiles_down: float = tiles_down
    if problem.ragged == "rows":  # Groups vary in size, so on average half of each one's last tile is empty.
        mean_tiles_down = max(1, problem.m / tiling.tile_m / tiling.cluster_m + 0.5)
    tiles = problem.batch * tiles_across * mean_tiles_down * tiling.slices
    resident = resident_clusters(tiling, sms)
    waves, blocks = math.ceil(tiles / resident), min(tiles, resident) * tiling.cluster
    steps = math.ceil(problem.k * problem.item_bytes / (ROW_BYTES * tiling.split_k * tiling.slices))
    rows = min(problem.m, tiling.tile_m)
    area = rows * tiling.tile_n / _REFERENCE_AREA

    # The time that the SMs need for all waves.
    epilogue_work = area * problem.cost_per_accumulator
    main_loop, epilogue = steps * _step_time(problem, tiling, blocks / sms, costs), costs.epilogue * epilogue_work
    if tiling.pingpong:
        compute = waves * max(main_loop, (main_loop + epilogue) / 2)
    else:
        compute = waves * main_loop + (waves - 1) * epilogue
    # TMA is slow past an edge. In one wave all blocks wait for those tiles, which a ragged product moves left.
    boxes_past_edge = 0 if problem.ragged else -problem.columns % tiling.tile_n // 64
    compute += steps * costs.past_edge * boxes_past_edge * max(1 / waves, waves / tiles_across)

    # The time that global memory needs to deliver the operands and to take the result.
    memory = problem.moved_bytes / target.rates.bytes
    memory *= 1 + costs.idle * (1 - tiles * tiling.cluster / waves / sms)
    if tiles_down > 1:
        memory *= 1 + costs.shared_stream
    memory += costs.drift * blocks * tiling.stages * tiling.tile_n * ROW_BYTES / 1e6 / tiles_down

    # The time at the kernel's start and end, which nothing overlaps.
    fixed = costs.launch + costs.last_epilogue * epilogue_work
    if tiling.multicast_blocks > 1:
        fixed += costs.cluster_start
    fixed += costs.first_load * (rows + tiling.tile_n) / _REFERENCE_ROWS + costs.consumer_start * tiling.consumers
    if tiling.slices > 1:
        fixed += costs.slice_sum
    if tiling.split_k > 1:
        fixed += costs.split_start + costs.split_sum * area

    # A last wave that is partly empty has less to read, but takes as long to multiply.
    share_before_last_wave = (waves - 1) * resident / tiles
    earlier_waves = soft_maximum(compute * (waves - 1) / waves, memory * share_before_last_wave)
    last_wave = soft_maximum(compute / waves, memory * (1 - share_before_last_wave))

    # wgmma rereads b for each strip, so a second strip draws power as more rows from L2 would.
    rows_drawing_power = rows / tiling.cluster_n + tiling.tile_n / tiling.cluster_m
    if not tiling.pingpong:
        rows_drawing_power += (tiling.strips - 1) * tiling.tile_n / 8
    throttling = costs.power * tiles * tiling.cluster * steps * rows_drawing_power / _REFERENCE_ROWS / sms
    return fixed + (earlier_waves + last_wave) + throttling * min(1, compute / _FULLY_THROTTLED_TIME)


def _wave_efficiency(problem: Problem, tiling: Tiling, sms: int) -> float:
    """The share of the tiles' area, over all SMs and all waves, that holds results."""
    tiles_down, tiles_across = problem.grid(tiling)
    waves = math.ceil(problem.batch * tiles_down * tiles_across * tiling.slices / (sms // tiling.cluster))
    useful_area = problem.batch * problem.m * problem.n * tiling.split_k * tiling.slices
    return useful_area / (waves * sms * tiling.tile_m * tiling.tile_n)


def cublas_is_faster(problem: Problem, tiling: Tiling, sms: int) -> bool:
    """Whether cuBLAS is expected to beat a tiling. It has more shapes of tile, so wastes less where these fit badly."""
    multiply_adds = problem.batch * problem.m * problem.n * problem.k
    if problem.m <= _CUBLAS_MIN_M or problem.k < _CUBLAS_MIN_K or multiply_adds < _CUBLAS_MIN_MULTIPLY_ADDS:
        return False
    return _wave_efficiency(problem, tiling, sms) < _GOOD_WAVE_EFFICIENCY or tiling.consumers == 3
