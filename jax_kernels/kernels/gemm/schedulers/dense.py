"""The tiles of a batch of whole matrices.

Tiles are numbered down a band of a few rows of tiles, column after column, and then down the next band. So the
clusters that run at the same time read few distinct rows of `a` and columns of `b`, and find them in the L2 cache.
With a band of 2, a matrix of 3 x 3 tiles is numbered like this:

    0 2 4
    1 3 5
    6 7 8

Here a tile is what a whole cluster computes. Each block takes the part of it that its place in the cluster gives.
"""

import dataclasses
from typing import Any, NamedTuple, Self

from cutlass import Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Scheduler, Tile
from jax_kernels.kernels.gemm.planning.arguments import Product
from jax_kernels.kernels.gemm.planning.tiling import Variant
from jax_kernels.kernels.gemm.schedulers.divisor import Divisor


class Place(NamedTuple):
    """A block's coordinates in its cluster."""

    m: Uint32
    n: Uint32
    split: Uint32


def place(v: Variant) -> Place:
    rank = ptx.block() % v.cluster
    return Place(rank % v.cluster_m, rank // v.cluster_m % v.cluster_n, rank // (v.cluster_m * v.cluster_n))


def ceil_div(a: Uint32, b: int) -> Uint32:
    return (a + (b - 1)) // b


def tiles_down(v: Variant, rows: Uint32) -> Uint32:
    return ceil_div(rows, v.tile_m * v.cluster_m)


@dataclasses.dataclass(frozen=True)
class Dense(Scheduler):
    width: int  # how many columns of the result one block's tile gives
    batch: Uint32
    m: Uint32
    n: Uint32
    k: Uint32
    a_batch: Uint32
    b_batch: Uint32
    band: Uint32

    @classmethod
    def of(cls, v: Variant, product: Product, width: int, *others: Any) -> Self:
        """`others` are the further fields of a subclass."""
        a, b, out = product.a, product.b, product.out
        sizes = out.batch, out.rows, out.columns, a.columns if v.a_k_major else a.rows, a.batch, b.batch, product.band
        return cls(v, width, *map(Uint32, sizes), *others)

    def across(self) -> Uint32:
        return ceil_div(self.n, self.width * self.v.cluster_n)

    def count(self) -> Uint32:
        return self.batch * tiles_down(self.v, self.m) * self.across()

    def clusters(self, resident: Uint32) -> Uint32:
        # A cluster that splits K adds up its parts in the stages, so it cannot go on to another tile.
        return ptx.smaller(self.count(), resident) if self.v.splits == 1 else self.count()

    def corner(self, down: Uint32, number: Uint32) -> tuple[Uint32, Uint32]:
        """The first row and column of this block's part of a tile, in a matrix that is `down` tiles high."""
        band, across = ptx.smaller(self.band, down), self.across()
        top = number // (band * across) * band
        height = ptx.smaller(band, down - top)  # The last band may be lower than the others.
        number -= top * across
        return self._own_part(top + number % height, number // height)

    def _own_part(self, row: Uint32, column: Uint32) -> tuple[Uint32, Uint32]:
        v, here = self.v, place(self.v)
        return (row * v.cluster_m + here.m) * v.tile_m, (column * v.cluster_n + here.n) * self.width

    def _find(self, number: Uint32) -> tuple[Uint32, Uint32, Uint32]:
        """The batch, row and column."""
        down = tiles_down(self.v, self.m)
        return number // (down * self.across()), *self.corner(down, number % (down * self.across()))

    def tile(self, number: Uint32) -> Tile:
        v, (batch, row, column) = self.v, self._find(number)
        # TMA fills rows past the edge several times more slowly than it loads real ones. So the last tile is moved
        # up until it fits, and writes some rows a second time, with the same bits.
        row = ptx.smaller(row, ptx.larger(self.m, Uint32(v.tile_m)) - v.tile_m)
        steps, split = ceil_div(self.k, v.tile_k), place(v).split
        first, last = steps * split // v.split_k, steps * (split + 1) // v.split_k
        a_batch, b_batch = (ptx.smaller(batch, count - 1) for count in (self.a_batch, self.b_batch))
        return Tile(batch, a_batch, b_batch, row, self.m, column, first * v.tile_k, self.k, last - first)


class Disjoint(Dense):
    """Leaves the last tile where it falls. No entry may be computed twice where the results replace an input."""

    def tile(self, number: Uint32) -> Tile:
        return super().tile(number)._replace(row=self._find(number)[1])


@dataclasses.dataclass(frozen=True)
class Sliced(Dense):
    """Each product's K is cut into slices, and each slice gives a member of the result's batch."""

    slices: Uint32

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        batch, part = tile.batch // self.slices, tile.batch % self.slices
        each, longer = tile.steps // self.slices, tile.steps % self.slices
        a_batch, b_batch = (ptx.smaller(batch, count - 1) for count in (self.a_batch, self.b_batch))
        first_k = (part * each + ptx.smaller(part, longer)) * self.v.tile_k
        return tile._replace(a_batch=a_batch, b_batch=b_batch, first_k=first_k, steps=each + Uint32(part < longer))


@dataclasses.dataclass(frozen=True)
class Predivided(Dense):
    """The same tiles, with divisions that the host has prepared. The GPU's own delay a first load by 0.2 us."""

    per_matrix: Divisor  # These two count tiles.
    per_band: Divisor
    height: Divisor
    last_height: Divisor

    @classmethod
    def like(cls, dense: Dense) -> Self:
        down, across = tiles_down(dense.v, dense.m), dense.across()
        band = ptx.smaller(dense.band, down)
        return cls(*vars(dense).values(), *map(Divisor.of, (down * across, band * across, band, down % band)))

    def _find(self, number: Uint32) -> tuple[Uint32, Uint32, Uint32]:
        batch, number = self.per_matrix.divide(number)
        band, number = self.per_band.divide(number)
        top = band * self.height.value
        is_whole = top + self.height.value <= tiles_down(self.v, self.m)
        pairs = zip(self.height.divide(number), self.last_height.divide(number), strict=True)
        column, row = (ptx.select(is_whole, *pair) for pair in pairs)
        return batch, *self._own_part(top + row, column)
