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
from typing import Any, Self

from cutlass import Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Scheduler, Tile
from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.ptx import ceil_div


def tiles_down(traits: GemmTraits, rows: Uint32) -> Uint32:
    return ceil_div(rows, traits.tile_m * traits.cluster_m)


@dataclasses.dataclass(frozen=True)
class DenseTiles(Scheduler):
    width: int  # how many columns of the result one block's tile gives
    batch: Uint32
    m: Uint32
    n: Uint32
    k: Uint32
    a_batch: Uint32
    b_batch: Uint32
    raster_group: Uint32

    @classmethod
    def of(cls, traits: GemmTraits, product: GemmArguments, width: int, *others: Any) -> Self:
        """`others` are the further fields of a subclass."""
        a, b, out = product.a, product.b, product.out
        sizes = (
            out.batch,
            out.rows,
            out.columns,
            a.columns if traits.a_k_major else a.rows,
            a.batch,
            b.batch,
            product.raster_group,
        )
        return cls(traits, width, *map(Uint32, sizes), *others)

    def across(self) -> Uint32:
        return ceil_div(self.n, self.width * self.traits.cluster_n)

    def count(self) -> Uint32:
        return self.batch * tiles_down(self.traits, self.m) * self.across()

    def clusters(self, resident: Uint32) -> Uint32:
        # A cluster that splits K adds up its parts in the stages, so it cannot go on to another tile.
        return ptx.smaller(self.count(), resident) if self.traits.splits == 1 else self.count()

    def corner(self, down: Uint32, number: Uint32) -> tuple[Uint32, Uint32]:
        """The first row and column of this block's part of a tile, in a matrix that is `down` tiles high."""
        raster_group, across = ptx.smaller(self.raster_group, down), self.across()
        top = number // (raster_group * across) * raster_group
        height = ptx.smaller(raster_group, down - top)  # The last band may be lower than the others.
        number -= top * across
        return self._own_part(top + number % height, number // height)

    def _own_part(self, row: Uint32, column: Uint32) -> tuple[Uint32, Uint32]:
        traits, here = self.traits, pipeline.cluster_position(self.traits)
        return (row * traits.cluster_m + here.m) * traits.tile_m, (column * traits.cluster_n + here.n) * self.width

    def _find(self, number: Uint32) -> tuple[Uint32, Uint32, Uint32]:
        """The batch, row and column."""
        down = tiles_down(self.traits, self.m)
        return number // (down * self.across()), *self.corner(down, number % (down * self.across()))

    def tile(self, number: Uint32) -> Tile:
        traits, (batch, row, column) = self.traits, self._find(number)
        # TMA fills rows past the edge several times more slowly than it loads real ones. So the last tile is moved
        # up until it fits, and writes some rows a second time, with the same bits.
        row = ptx.smaller(row, ptx.larger(self.m, Uint32(traits.tile_m)) - traits.tile_m)
        steps, split = ceil_div(self.k, traits.tile_k), pipeline.cluster_position(traits).split
        first, last = steps * split // traits.split_k, steps * (split + 1) // traits.split_k
        a_batch, b_batch = (ptx.smaller(batch, count - 1) for count in (self.a_batch, self.b_batch))
        return Tile(batch, a_batch, b_batch, row, self.m, column, first * traits.tile_k, self.k, last - first)


class DisjointTiles(DenseTiles):
    """Leaves the last tile where it falls. No entry may be computed twice where the results replace an input."""

    def tile(self, number: Uint32) -> Tile:
        return super().tile(number)._replace(row=self._find(number)[1])


@dataclasses.dataclass(frozen=True)
class SlicedTiles(DenseTiles):
    """Each product's K is cut into slices, and each slice gives a member of the result's batch."""

    slices: Uint32

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        batch, part = tile.batch // self.slices, tile.batch % self.slices
        each, longer = tile.steps // self.slices, tile.steps % self.slices
        a_batch, b_batch = (ptx.smaller(batch, count - 1) for count in (self.a_batch, self.b_batch))
        first_k = (part * each + ptx.smaller(part, longer)) * self.traits.tile_k
        return tile._replace(a_batch=a_batch, b_batch=b_batch, first_k=first_k, steps=each + Uint32(part < longer))


@dataclasses.dataclass(frozen=True)
class FastDivisionTiles(DenseTiles):
    """The same tiles, with divisions that the host has prepared. The GPU's own delay a first load by 0.2 us."""

    per_matrix: Divisor  # These two count tiles.
    per_group: Divisor
    height: Divisor
    last_height: Divisor

    @classmethod
    def like(cls, dense: DenseTiles) -> Self:
        down, across = tiles_down(dense.traits, dense.m), dense.across()
        raster_group = ptx.smaller(dense.raster_group, down)
        return cls(
            *vars(dense).values(),
            *map(Divisor.of, (down * across, raster_group * across, raster_group, down % raster_group)),
        )

    def _find(self, number: Uint32) -> tuple[Uint32, Uint32, Uint32]:
        batch, number = self.per_matrix.divide(number)
        raster_group, number = self.per_group.divide(number)
        top = raster_group * self.height.value
        is_whole = top + self.height.value <= tiles_down(self.traits, self.m)
        pairs = zip(self.height.divide(number), self.last_height.divide(number), strict=True)
        column, row = (ptx.select(is_whole, *pair) for pair in pairs)
        return batch, *self._own_part(top + row, column)
