"""The tilings that can serve a product, and a model of their time that picks the default."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jax_kernels.kernels.gemm.sm90.tiling import ROW_BYTES, Tiling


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


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    band: int = 8  # rows of clusters that are numbered before the next column


# tile_m, tile_n, consumers, pingpong
_TILES = (
    *((128, n, 2, False) for n in (256, 192, 128, 64)),
    (256, 128, 2, False),
    *((192, n, 3, False) for n in (192, 128, 64)),
    *((m, n, 2, True) for m, n in ((128, 192), (128, 128), (64, 256), (64, 128))),
    *((m, n, 1, False) for m in (64, 32, 16) for n in (256, 192, 128, 64)),
)
# cluster_m, cluster_n, split_k
_CLUSTERS = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))
# Bytes that one SM needs in flight to stream at its share of the bandwidth.
_STREAMING_BYTES = 72 * 1024

# The model's constants, in microseconds, fitted to timings of the candidates on an H100; _DRIFT, _LONE_FP8 and
# _UNPAIRED are estimates. Areas are in tiles of 128 x 256, and a step's rows in the 384 that such a tile loads.
_MULTIPLY, _SHARED_FILL, _L2_READ = 0.632, 0.319, 0.616  # for a step
_LATENCY = 1.274  # of a load, spread over the stages
_EPILOGUE, _LAST_EPILOGUE = 1.469, 0.414
_LAUNCH, _CLUSTER_START, _SPLIT_START, _SPLIT_SUM = 2.259, 0.319, 1.553, 3.924
BYTES_PER_MICROSECOND = 3.1e6  # the best rate seen
_POWER = 0.004  # for each step's rows from L2: a long product is held back by the power that they draw
_DRIFT = 0.04  # for each megabyte in flight, while streaming
_LONE_FP8 = 1.2  # A lone warpgroup has no other to multiply while it adds up its chains.
_UNPAIRED = 1.05  # Large groups put neighbouring SMs out of step, unless a cluster holds them together.
_LARGE_CLUSTERS_REACH = 0.91  # of the SMs, because they must fit within the groups that SMs come in


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _fits(p: Problem, c: Config) -> bool:
    # fp8 and a split both hold a second set of sums while they add them.
    if not c.holds(1 + (p.item == 1 or c.split_k > 1)) or (c.pingpong and c.split_k > 1):
        return False
    if (p.gated and c.tile_n % 128) or (c.tile_m < 64 and not p.a_k_major):
        return False
    if p.ragged and (c.pingpong or c.split_k > 1 or (p.ragged == "rows" and c.strips > 1)):
        return False  # Its tiles differ in their steps, and its groups in their rows.
    # A search must sum in the same order in both passes.
    return not (p.chunk and (c.split_k > 1 or c.tile_n % p.chunk))


def _grid(p: Problem, c: Config) -> tuple[int, int]:
    """Clusters down and across one matrix."""
    return _ceil_div(p.m, c.tile_m * c.cluster_m), _ceil_div(p.n * (1 + p.gated), c.tile_n * c.cluster_n)


def _is_of_use(p: Problem, c: Config, sms: int) -> bool:
    rows, columns = _grid(p, c)
    if c.tile_m * c.cluster_m >= 2 * max(p.m, 16 if p.a_k_major else 64) or (c.tile_m < 64 and p.m > 128):
        return False
    if c.cluster_m > 1 and rows <= 4 and _ceil_div(p.m, c.tile_m) % 2 and not p.ragged:
        return False  # Too many of its blocks would have no rows of their own.
    if p.chunk and p.m <= 64 and c.tile_n > 128:
        return False  # A search that only streams its database ends more evenly in narrow tiles.
    if c.cluster_n > 1 and c.tile_m <= c.tile_n and not p.ragged:
        return False  # Neighbouring SMs share tiles of b anyway, and this would part them.
    return c.split_k == 1 or (p.batch * rows * columns * c.split_k <= sms and p.k * p.item >= 2 * ROW_BYTES * c.split_k)


def _tilings(p: Problem, sms: int) -> Iterator[Config]:
    for tile, cluster in itertools.product(_TILES, _CLUSTERS):
        c = Config(*tile, *cluster)
        if _fits(p, c) and _is_of_use(p, c, sms):
            yield c
            shallow = max(3, _ceil_div(_STREAMING_BYTES, c.tile_n * ROW_BYTES))
            if _grid(p, c)[0] == 1 and c.tile_m <= 64 and shallow < c.stages:
                yield dataclasses.replace(c, max_stages=shallow)


def candidates(p: Problem, sms: int) -> Iterator[Config]:
    for c in _tilings(p, sms):
        yield from (dataclasses.replace(c, band=band) for band in ((4, 8, 16) if _grid(p, c)[0] > 4 else (8,)))


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are close hold each other up."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _step(p: Problem, c: Config, busy: float) -> float:
    """`busy` is the share of the SMs that are at work."""
    rows, down = min(p.m, c.tile_m), _grid(p, c)[0]
    multiply = _MULTIPLY * max(64, c.tile_m) * c.tile_n / 32768
    multiply *= _LONE_FP8 if p.item == 1 and c.sharers == 1 else 1
    multiply *= _UNPAIRED if p.ragged == "rows" and down > 8 and c.cluster_m == 1 else 1
    # Two neighbouring SMs that ask for the same tile of b at once are served by one read.
    paired = 0 if down == 1 or c.cluster > 1 else 0.5 if down % 2 == 0 or down > 8 else 0.25
    from_l2 = rows / c.cluster_n + c.tile_n / c.cluster_m - paired * c.tile_n
    return _slowest(
        multiply, _SHARED_FILL * (rows + c.tile_n) / 384, _LATENCY / c.stages, _L2_READ * busy * from_l2 / 384
    )


def microseconds(p: Problem, c: Config, sms: int) -> float:
    down, across = _grid(p, c)
    # Groups vary in size, so on average half of each one's last tile is empty.
    tiles = p.batch * across * (max(1, p.m / c.tile_m / c.cluster_m + 0.5) if p.ragged == "rows" else down)
    slots = max(1, int(sms * (1 if c.cluster <= 2 else _LARGE_CLUSTERS_REACH)) // c.cluster)
    waves, blocks = math.ceil(tiles / slots), min(tiles, slots) * c.cluster
    steps, rows = _ceil_div(p.k * p.item, ROW_BYTES * c.split_k), min(p.m, c.tile_m)
    area = rows * c.tile_n / 32768
    work = area * p.epilogue * p.out_item / 2 / (1 + p.gated)
    main, epilogue = steps * _step(p, c, blocks / sms), _EPILOGUE * work
    busy = waves * max(main, (main + epilogue) / 2) if c.pingpong else waves * main + (waves - 1) * epilogue
    columns = p.n * (1 + p.gated)
    memory = p.batch * ((p.m + columns) * p.k * p.item + p.m * p.n * p.out_item * (not p.chunk)) / BYTES_PER_MICROSECOND
    memory += _DRIFT * blocks * c.stages * c.tile_n * ROW_BYTES / 1e6 if down == 1 else 0
    fixed = _LAUNCH + _LAST_EPILOGUE * work + _CLUSTER_START * (c.cluster_m * c.cluster_n > 1)
    fixed += _SPLIT_START + _SPLIT_SUM * area if c.split_k > 1 else 0
    # A last wave that is partly empty has less to read, but takes as long to multiply.
    full = (waves - 1) * slots / tiles
    streamed = _slowest(busy * (waves - 1) / waves, memory * full) + _slowest(busy / waves, memory * (1 - full))
    # wgmma rereads b for each strip, so a second strip draws power as more rows from L2 would.
    drawn = rows / c.cluster_n + c.tile_n / c.cluster_m + (c.strips - 1) * c.tile_n / 8 * (not c.pingpong)
    return fixed + streamed + _POWER * tiles * c.cluster * steps * drawn / 384 / sms * (busy > 100)


def fill(p: Problem, c: Config, sms: int) -> float:
    """The share of all waves' tiles that holds results."""
    down, across = _grid(p, c)
    waves = _ceil_div(p.batch * down * across, sms // c.cluster)
    return p.batch * p.m * p.n * c.split_k / (waves * sms * c.tile_m * c.tile_n)


@functools.lru_cache(maxsize=4096)
def default(p: Problem, sms: int) -> Config:
    return min(_tilings(p, sms), key=lambda c: microseconds(p, c, sms))
