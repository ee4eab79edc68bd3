"""A model of the GEMM kernel's time, by which the default tiling is picked. benchmarks/cost_model.py fits it."""

import dataclasses
import math

from jax_kernels.kernels.gemm.planning.problem import Problem, soft_maximum
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, Tiling
from jax_kernels.runtime.target import Target

# A cluster must fit within one of the groups that SMs come in. Cards differ, but all but one have at least this many.
_GROUP = 16
# Neighbouring SMs that ask for the same tile of b at once are served by one read, which saves this share of it.
_PAIRED = 0.65
# From the sweep on an H100. With fewer rows, a shorter K or fewer products than these, our lower fixed costs
# win, or a tile is fitted to M. Beyond them, cuBLAS wins unless the fastest kinds of tile fill this share of the waves.
_FITTED_ROWS, _DEEP, _LONG, _GOOD_FILL = 2048, 2048, 4e9, 0.96


@dataclasses.dataclass(frozen=True)
class Costs:
    """Times are in microseconds, areas in tiles of 128 x 256, and a step's rows in the 384 that such a tile loads."""

    multiply: float = 0.585  # for a step
    shared_fill: float = 0.371  # for a step's rows to enter shared memory
    l2_read: float = 0.474  # for a step's rows to leave L2, while all SMs read
    latency: float = 1.09  # of a load, which is spread over the stages
    least_step: float = 0.113
    edge: float = 0.0139  # for a step, and each 64 columns of a tile that lie past the edge
    epilogue: float = 0.882
    last_epilogue: float = 1.08
    launch: float = 1.7
    first_load: float = 0.687  # for a step's rows
    consumer_start: float = 0.0745
    cluster_start: float = 0.65
    split_start: float = 0.481
    split_sum: float = 5.63
    slices: float = 2.96
    power: float = 0.0572  # for each step's rows from L2: a long product is held back by the power that they draw
    drift: float = 0.0459  # for each megabyte in flight, while streaming
    # The rest are factors.
    lone_fp8: float = 1.32  # A lone warpgroup has no other to multiply while it adds up its chains.
    narrowest: float = 22.0  # wgmma takes as long as if it had at least this many columns, and half of its own.
    idle: float = 0.0974  # The memory is this much slower if nearly all SMs are idle in each wave.
    shared_stream: float = 0.0124  # It is slower too where several blocks read each tile of b.
    split_l2: float = 1.65  # No two blocks of a cluster that splits K share any tile.


COSTS = Costs()


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def resident_clusters(tiling: Tiling, sms: int) -> int:
    """How many clusters run at once, with one block on each SM."""
    return max(1, sms // tiling.cluster if tiling.cluster <= 2 else (sms // _GROUP - 1) * (_GROUP // tiling.cluster))


def _step(problem: Problem, tiling: Tiling, busy: float, costs: Costs) -> float:
    """`busy` is the share of the SMs that are at work."""
    rows, down = min(problem.m, tiling.tile_m), problem.grid(tiling)[0]
    height = max(tiling.tile_m, costs.narrowest + tiling.tile_m / 2) if tiling.swapped else max(64, tiling.tile_m)
    multiply = costs.multiply * height * tiling.tile_n / 32768
    multiply *= costs.lone_fp8 if problem.item_bytes == 1 and tiling.tile_consumers == 1 else 1
    paired = _PAIRED * (0 if down == 1 or tiling.cluster > 1 else 1 if down % 2 == 0 or down > 8 else 0.5)
    from_l2 = (
        rows / tiling.cluster_n + tiling.tile_n / tiling.cluster_m - paired * tiling.tile_n
    ) * costs.split_l2 ** (tiling.split_k > 1)
    return soft_maximum(
        multiply,
        costs.shared_fill * (rows + tiling.tile_n) / 384,
        costs.latency / tiling.stages,
        costs.least_step,
        costs.l2_read * busy * from_l2 / 384,
    )


def microseconds(problem: Problem, tiling: Tiling, target: Target, costs: Costs = COSTS) -> float:
    (down, across), sms = problem.grid(tiling), target.sms
    # Groups vary in size, so on average half of each one's last tile is empty.
    tiles = (
        problem.batch
        * across
        * (max(1, problem.m / tiling.tile_m / tiling.cluster_m + 0.5) if problem.ragged == "rows" else down)
        * tiling.slices
    )
    slots = resident_clusters(tiling, sms)
    waves, blocks = math.ceil(tiles / slots), min(tiles, slots) * tiling.cluster
    steps, rows = (
        _ceil_div(problem.k * problem.item_bytes, ROW_BYTES * tiling.split_k * tiling.slices),
        min(problem.m, tiling.tile_m),
    )
    area = rows * tiling.tile_n / 32768
    work = area * problem.epilogue.cost * problem.out_item_bytes / 2 / (2 if problem.epilogue.is_gated else 1)
    main, epilogue = steps * _step(problem, tiling, blocks / sms, costs), costs.epilogue * work
    busy = waves * max(main, (main + epilogue) / 2) if tiling.pingpong else waves * main + (waves - 1) * epilogue
    columns = problem.columns
    # TMA is slow past an edge. In one wave all blocks wait for those tiles, which a ragged product moves left.
    outside = 0 if problem.ragged else -columns % tiling.tile_n // 64
    busy += steps * costs.edge * outside * max(1 / waves, waves / across)
    memory = (
        problem.batch
        * (
            (problem.m + columns) * problem.k * problem.item_bytes
            + problem.m * problem.n * problem.out_item_bytes * (not problem.epilogue.reduced_columns)
        )
        / target.rates.bytes
    )
    memory *= 1 + costs.idle * (1 - tiles * tiling.cluster / waves / sms)
    memory *= 1 + costs.shared_stream * (down > 1)
    memory += costs.drift * blocks * tiling.stages * tiling.tile_n * ROW_BYTES / 1e6 / down
    fixed = costs.launch + costs.last_epilogue * work + costs.cluster_start * (tiling.cluster_m * tiling.cluster_n > 1)
    fixed += (
        costs.first_load * (rows + tiling.tile_n) / 384
        + costs.consumer_start * tiling.consumers
        + costs.slices * (tiling.slices > 1)
    )
    fixed += costs.split_start + costs.split_sum * area if tiling.split_k > 1 else 0
    # A last wave that is partly empty has less to read, but takes as long to multiply.
    full = (waves - 1) * slots / tiles
    streamed = soft_maximum(busy * (waves - 1) / waves, memory * full) + soft_maximum(busy / waves, memory * (1 - full))
    # wgmma rereads b for each strip, so a second strip draws power as more rows from L2 would.
    drawn = (
        rows / tiling.cluster_n
        + tiling.tile_n / tiling.cluster_m
        + (tiling.strips - 1) * tiling.tile_n / 8 * (not tiling.pingpong)
    )
    return fixed + streamed + costs.power * tiles * tiling.cluster * steps * drawn / 384 / sms * min(1, busy / 100)


def _fill(problem: Problem, tiling: Tiling, sms: int) -> float:
    """The share of all waves' tiles that holds results."""
    down, across = problem.grid(tiling)
    waves = _ceil_div(problem.batch * down * across * tiling.slices, sms // tiling.cluster)
    return (
        problem.batch
        * problem.m
        * problem.n
        * tiling.split_k
        * tiling.slices
        / (waves * sms * tiling.tile_m * tiling.tile_n)
    )


def rival_is_faster(problem: Problem, tiling: Tiling, sms: int) -> bool:
    """cuBLAS has more shapes of tile, and so wastes less where ours fit badly."""
    if problem.m <= _FITTED_ROWS or problem.k < _DEEP or problem.batch * problem.m * problem.n * problem.k < _LONG:
        return False
    return _fill(problem, tiling, sms) < _GOOD_FILL or tiling.consumers == 3
