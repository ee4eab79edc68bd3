"""Which tiles a block computes.

Clusters take tiles in turn. Tiles are numbered down bands of a few rows of them, so that the clusters
that run together read few distinct rows of `a` and columns of `b`, and find those in the L2 cache.
"""

from typing import NamedTuple

from cutlass import Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.variant import Variant


class Place(NamedTuple):
    """Of a block in its cluster."""

    m: Uint32
    n: Uint32
    split: Uint32


class Tile(NamedTuple):
    batch: Uint32
    row: Uint32
    column: Uint32  # of the result
    first_k: Uint32
    steps: Uint32  # along K


def place(v: Variant) -> Place:
    rank = ptx.block() % v.cluster
    return Place(rank % v.cluster_m, rank // v.cluster_m % v.cluster_n, rank // (v.cluster_m * v.cluster_n))


def ceil_div(a: Uint32, b: int) -> Uint32:
    return (a + (b - 1)) // b


class Dense(NamedTuple):
    batch: Uint32
    m: Uint32
    n: Uint32
    k: Uint32
    band: Uint32


def _grid(v: Variant, work: Dense) -> tuple[Uint32, Uint32]:
    return ceil_div(work.m, v.tile_m * v.cluster_m), ceil_div(work.n, v.out_n * v.cluster_n)


def count(v: Variant, work: Dense) -> Uint32:
    down, across = _grid(v, work)
    return work.batch * down * across


def tile(v: Variant, work: Dense, number: Uint32) -> Tile:
    down, across = _grid(v, work)
    batch, within = number // (down * across), number % (down * across)
    band = ptx.smaller(work.band, down)
    top = within // (band * across) * band
    height = ptx.smaller(band, down - top)
    within -= top * across
    here = place(v)
    row = ((top + within % height) * v.cluster_m + here.m) * v.tile_m
    column = (within // height * v.cluster_n + here.n) * v.out_n
    steps = ceil_div(work.k, v.tile_k)
    first, last = steps * here.split // v.split_k, steps * (here.split + 1) // v.split_k
    return Tile(batch, row, column, first * v.tile_k, last - first)
