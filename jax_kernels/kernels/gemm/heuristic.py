"""The tilings that can serve a product, and a model of their time that picks the default."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jax_kernels.kernels.gemm.variant import ROW_BYTES, Tiling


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
# Sums that a thread can hold beside everything else, by the number of consumers.
_MAX_SUMS = {1: 192, 2: 192, 3: 96}
# Bytes that one SM needs in flight to stream at its share of the bandwidth.
_STREAMING_BYTES = 72 * 1024


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _fits(p: Problem, c: Config) -> bool:
    sums = (c.strips + (p.item == 1)) * c.tile_n // 2
    if sums > _MAX_SUMS[c.consumers] or (p.gated and c.tile_n % 128) or (c.tile_m < 64 and not p.a_k_major):
        return False
    # A split holds a second set of sums while it adds them.
    return c.split_k == 1 or (not c.pingpong and c.strips * c.tile_n <= _MAX_SUMS[c.consumers])


def _grid(p: Problem, c: Config) -> tuple[int, int]:
    """Clusters down and across one matrix."""
    return _ceil_div(p.m, c.tile_m * c.cluster_m), _ceil_div(p.n * (1 + p.gated), c.tile_n * c.cluster_n)


def _tilings(p: Problem, sms: int) -> Iterator[Config]:
    for tile, (down, across, split) in itertools.product(
        _TILES, ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))
    ):
        c = Config(*tile, down, across, split)
        rows, columns = _grid(p, c)
        wasteful = c.tile_m * down >= 2 * max(p.m, 16 if p.a_k_major else 64) or (
            c.tile_m < 64 and (p.m > 128 or across > 1)
        )
        idle = split > 1 and (p.batch * rows * columns * split > sms or p.k * p.item < 2 * ROW_BYTES * split)
        if _fits(p, c) and not wasteful and not idle:
            yield c
            shallow = max(3, _ceil_div(_STREAMING_BYTES, c.tile_n * ROW_BYTES))
            if rows == 1 and c.tile_m <= 64 and shallow < c.stages:
                yield dataclasses.replace(c, max_stages=shallow)


def candidates(p: Problem, sms: int) -> Iterator[Config]:
    for c in _tilings(p, sms):
        yield from (dataclasses.replace(c, band=band) for band in ((4, 8, 16) if _grid(p, c)[0] > 4 else (8,)))


def microseconds(p: Problem, c: Config, sms: int) -> float:
    rows, columns = _grid(p, c)
    waves = _ceil_div(p.batch * rows * columns, sms // c.cluster)
    steps = _ceil_div(p.k * p.item, ROW_BYTES * c.split_k)
    step = max(max(64, c.tile_m) * c.tile_n * 0.6 / 32768, c.stage_bytes / 120e3)
    return 3 + max(waves * (steps * step + 0.5), (p.m + p.n) * p.k * p.item / 3e6)


@functools.lru_cache(maxsize=4096)
def default(p: Problem, sms: int) -> Config:
    return min(_tilings(p, sms), key=lambda c: microseconds(p, c, sms))
