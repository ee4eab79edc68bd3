"""The tiles of a batch of whole matrices.

The rows of tiles are divided into raster groups. Tiles are numbered down a raster group, column after column, and then
down the next group. So the clusters that run at the same time read few distinct rows of `a` and columns of `b`, and
find them in the L2 cache. With raster groups of 2 rows, a matrix of 3 x 3 tiles is numbered like this:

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
    """The number of rows of clusters' tiles that cover `rows` rows of the result."""
    return ceil_div(rows, traits.tile_m * traits.cluster_m)


@dataclasses.dataclass(frozen=True)
class DenseTiles(Scheduler):
    """Schedules the tiles of an m x n result for each member of a batch, in the order of raster groups."""

    width: int  # how many columns of the result one block's tile gives
    batch: Uint32  # the number of matrices in the result
    m: Uint32
    n: Uint32
    k: Uint32
    a_batch: Uint32  # the number of matrices in `a`; a single one is broadcast
    b_batch: Uint32  # the number of matrices in `b`; a single one is broadcast
    raster_group: Uint32  # the number of rows of tiles in a raster group

    @classmethod
    def of(cls, traits: GemmTraits, product: GemmArguments, width: int, *subclass_fields: Any) -> Self:
        """On the host: the scheduler of a product. A subclass's further fields come last, in their order."""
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
        return cls(traits, width, *map(Uint32, sizes), *subclass_fields)

    def tiles_across(self) -> Uint32:
        return ceil_div(self.n, self.width * self.traits.cluster_n)

    def count(self) -> Uint32:
        return self.batch * tiles_down(self.traits, self.m) * self.tiles_across()

    def clusters(self, resident: Uint32) -> Uint32:
        # A cluster that splits K adds up its partial sums in the stages, so it cannot go on to another tile.
        return ptx.smaller(self.count(), resident) if self.traits.splits == 1 else self.count()

    def corner(self, down: Uint32, number: Uint32) -> tuple[Uint32, Uint32]:
        """The first row and column of this block's part of a tile, in a matrix that is `down` tiles high."""
        raster_group, across = ptx.smaller(self.raster_group, down), self.tiles_across()
        top = number // (raster_group * across) * raster_group
        height = ptx.smaller(raster_group, down - top)  # The last raster group may have fewer rows.
        number -= top * across
        return self._block_corner(top + number % height, number // height)

    def _block_corner(self, row: Uint32, column: Uint32) -> tuple[Uint32, Uint32]:
        """The first row and column of this block's part of the tile at a row and a column of the grid of tiles."""
        traits, here = self.traits, pipeline.cluster_position(self.traits)
        return (row * traits.cluster_m + here.m) * traits.tile_m, (column * traits.cluster_n + here.n) * self.width

    def _batch_and_corner(self, number: Uint32) -> tuple[Uint32, Uint32, Uint32]:
        """The batch index of a tile, and the first row and column of this block's part of it."""
        down = tiles_down(self.traits, self.m)
        return number // (down * self.tiles_across()), *self.corner(down, number % (down * self.tiles_across()))

    def tile(self, number: Uint32) -> Tile:
        traits, (batch, row, column) = self.traits, self._batch_and_corner(number)
        # TMA fills rows past the edge several times more slowly than it loads real ones. So the last tile is moved
        # up until it fits, and writes some rows a second time, with the same bits.
        row = ptx.smaller(row, ptx.larger(self.m, Uint32(traits.tile_m)) - traits.tile_m)
        steps, split = ceil_div(self.k, traits.tile_k), pipeline.cluster_position(traits).split
        first, last = steps * split // traits.split_k, steps * (split + 1) // traits.split_k
        a_batch, b_batch = (ptx.smaller(batch, count - 1) for count in (self.a_batch, self.b_batch))
        return Tile(batch, a_batch, b_batch, row, self.m, column, first * traits.tile_k, self.k, last - first)


class DisjointTiles(DenseTiles):
    """Schedules tiles that never overlap, because the last row of tiles is not moved up to fit.

    No entry may be computed twice where the results replace an input, or are added to one.
    """

    def tile(self, number: Uint32) -> Tile:
        return super().tile(number)._replace(row=self._batch_and_corner(number)[1])


@dataclasses.dataclass(frozen=True)
class SlicedTiles(DenseTiles):
    """Cuts each product's K into slices, each of which gives its own member of the result's batch."""

    slices: Uint32

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        batch, slice_index = tile.batch // self.slices, tile.batch % self.slices
        steps_per_slice, longer_slices = tile.steps // self.slices, tile.steps % self.slices
        a_batch, b_batch = (ptx.smaller(batch, count - 1) for count in (self.a_batch, self.b_batch))
        first_k = (slice_index * steps_per_slice + ptx.smaller(slice_index, longer_slices)) * self.traits.tile_k
        return tile._replace(
            a_batch=a_batch,
            b_batch=b_batch,
            first_k=first_k,
            steps=steps_per_slice + Uint32(slice_index < longer_slices),
        )


@dataclasses.dataclass(frozen=True)
class FastDivisionTiles(DenseTiles):
    """Schedules the tiles as `DenseTiles` does, but divides by multiplying with constants that the host prepares.

    Ordinary integer divisions on the GPU delay a block's first load by 0.2 us.
    """

    tiles_per_matrix: Divisor
    tiles_per_group: Divisor  # the number of tiles in a whole raster group
    group_height: Divisor  # the rows of tiles in a whole raster group
    last_group_height: Divisor  # the rows of tiles that are left after all whole raster groups

    @classmethod
    def like(cls, dense: DenseTiles) -> Self:
        down, across = tiles_down(dense.traits, dense.m), dense.tiles_across()
        raster_group = ptx.smaller(dense.raster_group, down)
        return cls(
            *vars(dense).values(),
            *map(Divisor.of, (down * across, raster_group * across, raster_group, down % raster_group)),
        )

    def _batch_and_corner(self, number: Uint32) -> tuple[Uint32, Uint32, Uint32]:
        batch, number = self.tiles_per_matrix.divide(number)
        group, number = self.tiles_per_group.divide(number)
        top = group * self.group_height.value
        is_whole_group = top + self.group_height.value <= tiles_down(self.traits, self.m)
        pairs = zip(self.group_height.divide(number), self.last_group_height.divide(number), strict=True)
        column, row = (ptx.select(is_whole_group, *pair) for pair in pairs)
        return batch, *self._block_corner(top + row, column)
