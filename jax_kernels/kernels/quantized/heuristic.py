"""The tilings that can serve a quantised product, and the default among them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jax_kernels.kernels.gemm.heuristic import Config
from jax_kernels.kernels.gemm.sm90.tiling import Tiling
from jax_kernels.kernels.moe.arguments import HEIGHTS
from jax_kernels.kernels.quantized.tiling import TILE_K, Quantizing
from jax_kernels.runtime.target import Target

_HEIGHTS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256)
# tile_n, consumers, blocks
_SWAPPED = ((64, 1, 1), (64, 1, 2), (64, 1, 3), (128, 1, 1), (128, 1, 2), (128, 2, 1), (128, 2, 2), (256, 2, 1))
# tile_m, tile_n
_UNSWAPPED = ((256, 128), (128, 192), (128, 128))


@dataclasses.dataclass(frozen=True)
class Problem:
    variant: Quantizing  # but for its tiling
    batch: int
    m: int
    n: int
    k: int
    groups: int  # of a ragged product
    is_routed: bool
    is_aligned: bool  # whether the result's rows are


def tiled(variant: Quantizing, config: Config) -> Quantizing:
    return dataclasses.replace(
        variant, **{field.name: getattr(config, field.name) for field in dataclasses.fields(Tiling)}
    )


def _fits(p: Problem, c: Config) -> bool:
    v = tiled(p.variant, c)
    if not v.fits_registers or v.stages < 3 or (v.gated and (c.strips % 2 if c.swapped else c.tile_n % 128)):
        return False
    if p.groups and (c.cluster > 1 or (p.is_routed and c.tile_m not in HEIGHTS)):
        return False
    if c.split_k > 1 and (4 * c.tile_m * c.tile_n > v.stages * v.stage_bytes or p.k < 2 * TILE_K * c.split_k):
        return False
    return (c.swapped or (p.is_aligned and not v.widens)) and c.tile_m % (8 * c.cluster_n) == 0


def _tiles(p: Problem, c: Config) -> tuple[int, int]:
    return math.ceil(p.m / c.tile_m), math.ceil(p.n * (1 + p.variant.gated) / c.tile_n)


def _is_of_use(p: Problem, c: Config, sms: int) -> bool:
    down, across = _tiles(p, c)
    lower = max((height for height in _HEIGHTS if height < c.tile_m), default=0)
    if (lower >= p.m and not (p.is_routed and lower not in HEIGHTS)) or (down > 2 and c.tile_m < 64 and not p.groups):
        return False
    if c.cluster_n > 1 and (c.tile_m < 64 or c.blocks > 1):
        return False
    return c.split_k == 1 or p.batch * down * across * c.split_k <= sms * c.blocks


def candidates(p: Problem, sms: int) -> Iterator[Config]:
    tiles = [
        Config(m, n, consumers, swapped=True, blocks=blocks) for m in _HEIGHTS for n, consumers, blocks in _SWAPPED
    ]
    for tile, (cluster_n, split_k) in itertools.product(
        [*tiles, *itertools.starmap(Config, _UNSWAPPED)], ((1, 1), (2, 1), (1, 2), (1, 4), (1, 8))
    ):
        c = dataclasses.replace(tile, cluster_n=cluster_n, split_k=split_k)
        if _fits(p, c) and _is_of_use(p, c, sms):
            yield c


@functools.lru_cache(maxsize=4096)
def default(p: Problem, target: Target) -> Config:
    return next(candidates(p, target.sms))
