"""A model of the GEMM kernel's time, by which the default tiling is picked. benchmarks/cost_model.py fits it."""

import dataclasses
import math

from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, Tiling
from jax_kernels.runtime.target import Target

# A cluster must fit within one of the groups that SMs come in. Cards differ, but all but one have at least this many.
_GROUP = 16
# Neighbouring SMs that ask for the same tile of b at once are served by one read, which saves this share of it.
_PAIRED = 0.65


@dataclasses.dataclass(frozen=True)
class Problem:
    batch: int  # this and m are only hints
    m: int
    n: int
    k: int
    item: int  # bytes of an operand's element
    out_item: int
    a_k_major: bool
    gated: bool
    epilogue: float  # its cost, as a multiple of a plain store's
    ragged: str | None = None  # Then the batch is the groups, and m or k their mean size.
    chunk: int = 0  # of a search
    prefetches_tile: bool = False  # whether the epilogue holds a register for each accumulator during the main loop
    is_plain: bool = False  # whether it has the usual epilogue, and so may be swapped or sliced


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


def grid(p: Problem, c: Tiling) -> tuple[int, int]:
    """Clusters down and across one matrix."""
    return _ceil_div(p.m, c.tile_m * c.cluster_m), _ceil_div(p.n * (1 + p.gated), c.tile_n * c.cluster_n)


def slowest(*times: float) -> float:
    """A soft maximum: limits that are close hold each other up."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def resident(c: Tiling, sms: int) -> int:
    """How many clusters run at once, with one block on each SM."""
    return max(1, sms // c.cluster if c.cluster <= 2 else (sms // _GROUP - 1) * (_GROUP // c.cluster))


def _step(p: Problem, c: Tiling, busy: float, costs: Costs) -> float:
    """`busy` is the share of the SMs that are at work."""
    rows, down = min(p.m, c.tile_m), grid(p, c)[0]
    height = max(c.tile_m, costs.narrowest + c.tile_m / 2) if c.swapped else max(64, c.tile_m)
    multiply = costs.multiply * height * c.tile_n / 32768
    multiply *= costs.lone_fp8 if p.item == 1 and c.tile_consumers == 1 else 1
    paired = _PAIRED * (0 if down == 1 or c.cluster > 1 else 1 if down % 2 == 0 or down > 8 else 0.5)
    from_l2 = (rows / c.cluster_n + c.tile_n / c.cluster_m - paired * c.tile_n) * costs.split_l2 ** (c.split_k > 1)
    return slowest(
        multiply,
        costs.shared_fill * (rows + c.tile_n) / 384,
        costs.latency / c.stages,
        costs.least_step,
        costs.l2_read * busy * from_l2 / 384,
    )


def microseconds(p: Problem, c: Tiling, target: Target, costs: Costs = COSTS) -> float:
    (down, across), sms = grid(p, c), target.sms
    # Groups vary in size, so on average half of each one's last tile is empty.
    tiles = p.batch * across * (max(1, p.m / c.tile_m / c.cluster_m + 0.5) if p.ragged == "rows" else down) * c.slices
    slots = resident(c, sms)
    waves, blocks = math.ceil(tiles / slots), min(tiles, slots) * c.cluster
    steps, rows = _ceil_div(p.k * p.item, ROW_BYTES * c.split_k * c.slices), min(p.m, c.tile_m)
    area = rows * c.tile_n / 32768
    work = area * p.epilogue * p.out_item / 2 / (1 + p.gated)
    main, epilogue = steps * _step(p, c, blocks / sms, costs), costs.epilogue * work
    busy = waves * max(main, (main + epilogue) / 2) if c.pingpong else waves * main + (waves - 1) * epilogue
    columns = p.n * (1 + p.gated)
    # TMA is slow past an edge. In one wave all blocks wait for those tiles, which a ragged product moves left.
    outside = 0 if p.ragged else -columns % c.tile_n // 64
    busy += steps * costs.edge * outside * max(1 / waves, waves / across)
    memory = p.batch * ((p.m + columns) * p.k * p.item + p.m * p.n * p.out_item * (not p.chunk)) / target.rates.bytes
    memory *= 1 + costs.idle * (1 - tiles * c.cluster / waves / sms)
    memory *= 1 + costs.shared_stream * (down > 1)
    memory += costs.drift * blocks * c.stages * c.tile_n * ROW_BYTES / 1e6 / down
    fixed = costs.launch + costs.last_epilogue * work + costs.cluster_start * (c.cluster_m * c.cluster_n > 1)
    fixed += (
        costs.first_load * (rows + c.tile_n) / 384 + costs.consumer_start * c.consumers + costs.slices * (c.slices > 1)
    )
    fixed += costs.split_start + costs.split_sum * area if c.split_k > 1 else 0
    # A last wave that is partly empty has less to read, but takes as long to multiply.
    full = (waves - 1) * slots / tiles
    streamed = slowest(busy * (waves - 1) / waves, memory * full) + slowest(busy / waves, memory * (1 - full))
    # wgmma rereads b for each strip, so a second strip draws power as more rows from L2 would.
    drawn = rows / c.cluster_n + c.tile_n / c.cluster_m + (c.strips - 1) * c.tile_n / 8 * (not c.pingpong)
    return fixed + streamed + costs.power * tiles * c.cluster * steps * drawn / 384 / sms * min(1, busy / 100)


def fill(p: Problem, c: Tiling, sms: int) -> float:
    """The share of all waves' tiles that holds results."""
    down, across = grid(p, c)
    waves = _ceil_div(p.batch * down * across * c.slices, sms // c.cluster)
    return p.batch * p.m * p.n * c.split_k * c.slices / (waves * sms * c.tile_m * c.tile_n)
