"""The tilings that can serve a product, and the default among them, which is the fastest by the cost model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from jax_kernels.kernels.gemm.arch.sm90.planning.cost_model import Problem, grid, microseconds
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, Tiling
from jax_kernels.runtime.target import Target


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    raster_group: int = 8  # rows of clusters that are numbered before the next column
    keeps_a: bool = False  # as in Variant


# tile_m, tile_n, consumers, pingpong
_TILES = (
    *((128, n, 2, False) for n in (256, 192, 128, 64)),
    (256, 128, 2, False),
    *((192, n, 3, False) for n in (192, 128, 64)),
    *((m, n, 2, True) for m, n in ((128, 192), (128, 128), (64, 256), (64, 128))),
    *((m, n, 1, False) for m in (64, 32, 16) for n in (256, 192, 128, 64)),
)
# tile_n, consumers and pingpong of the swapped tilings, whose tile_m is fitted to M
_SWAPPED = ((256, 2, False), (192, 3, False), (128, 2, False), (128, 2, True), (128, 1, False), (64, 1, False))
# With more rows of tiles than this, the unswapped ones waste little.
_MOST_DOWN = 8
# M is not cut into tiles that are lower than this, unless there are only two.
LOWEST_SHARE = 48
# A slice of K with fewer steps than this would spend most of its time starting and ending.
_FEWEST_STEPS = 4
# cluster_m, cluster_n, split_k
_CLUSTERS = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))
_SWAPPED_CLUSTERS = tuple((1, 1, k) for k in (1, 2, 3, 4, 6, 8))  # Multicast gains them nothing.
# Bytes that one SM needs in flight to stream at its share of the bandwidth.
_STREAMING_BYTES = 72 * 1024


def _fits(p: Problem, c: Config) -> bool:
    # fp8, a split and a slice hold a second set of accumulators while they add them.
    adds = p.item == 1 or (c.split_k > 1 and not c.swapped) or p.prefetches_tile or c.slices > 1
    if not c.holds(1 + adds) or (c.pingpong and c.split_k > 1):
        return False
    if c.split_bytes > c.stages * c.stage_bytes:
        return False
    if p.gated and not c.can_gate:
        return False
    if (c.tile_m < 64 or c.swapped) and not p.a_k_major:
        return False
    if p.ragged and (c.pingpong or c.split_k > 1):
        return False  # Its tiles differ in their steps.
    # A search must sum in the same order in both passes.
    return not (p.chunk and (c.split_k > 1 or c.tile_n % p.chunk))


def _is_of_use(p: Problem, c: Config, sms: int) -> bool:
    rows, columns = grid(p, c)
    if c.tile_m * c.cluster_m >= 2 * max(p.m, 16 if p.a_k_major else 64) or (
        c.tile_m < 64 and p.m > 128 and not c.swapped
    ):
        return False
    if c.cluster_m > 1 and rows <= 4 and math.ceil(p.m / c.tile_m) % 2 and not p.ragged:
        return False  # Too many of its blocks would have no rows of their own.
    if p.chunk and p.m <= 64 and c.tile_n > 128:
        return False  # A search that only streams its database ends more evenly in narrow tiles.
    if c.cluster_n > 1 and c.tile_m <= c.tile_n and not p.ragged:
        return False  # Neighbouring SMs share tiles of b anyway, and this would part them.
    return c.split_k == 1 or (p.batch * rows * columns * c.split_k <= sms and p.k * p.item >= 2 * ROW_BYTES * c.split_k)


def _tiles(p: Problem) -> Iterator[Config]:
    yield from itertools.starmap(Config, _TILES)
    if p.is_plain:
        heights = sorted({8 * math.ceil(p.m / down / 8) for down in range(1, _MOST_DOWN + 1)})
        heights = [height for height in heights if min(p.m / 2, LOWEST_SHARE) <= height <= 256]
        yield from (Config(height, *tile, swapped=True) for height in heights for tile in _SWAPPED)


def _sliced(p: Problem, c: Config, sms: int) -> Iterator[Config]:
    """Where even the largest clusters leave SMs idle, there is a slice of K for each."""
    slices = min(sms // (p.batch * math.prod(grid(p, c))), p.k * p.item // ROW_BYTES // _FEWEST_STEPS)
    if p.is_plain and not (p.gated or c.pingpong or c.swapped) and slices > 8:
        yield dataclasses.replace(c, slices=slices)


def tilings(p: Problem, sms: int) -> Iterator[Config]:
    for tile in _tiles(p):
        clustered = (
            dataclasses.replace(tile, cluster_m=m, cluster_n=n, split_k=k)
            for m, n, k in (_SWAPPED_CLUSTERS if tile.swapped else _CLUSTERS)
        )
        for c in (*clustered, *_sliced(p, tile, sms)):
            if _fits(p, c) and _is_of_use(p, c, sms):
                yield c
                shallow = max(3, math.ceil(_STREAMING_BYTES / (c.tile_n * ROW_BYTES)))
                if grid(p, c)[0] == 1 and c.tile_m <= 64 and shallow < c.stages and c.slices == 1:
                    yield dataclasses.replace(c, max_stages=shallow)


def with_raster_groups(p: Problem, configs: Iterable[Config]) -> Iterator[Config]:
    for c in configs:
        yield from (
            dataclasses.replace(c, raster_group=raster_group)
            for raster_group in ((4, 8, 16) if grid(p, c)[0] > 4 else (8,))
        )


def candidates(p: Problem, sms: int) -> Iterator[Config]:
    return with_raster_groups(p, tilings(p, sms))


@functools.lru_cache(maxsize=4096)
def default(p: Problem, target: Target) -> Config:
    return min(tilings(p, target.sms), key=lambda c: microseconds(p, c, target))
