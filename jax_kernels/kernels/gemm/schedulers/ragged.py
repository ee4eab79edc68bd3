"""The tiles of ragged products, whose rows come in groups of sizes that only the device knows (groups.py).

Every tile has at least one step. A tile whose result is zero gets a step that lies outside both operands.
"""

import dataclasses
from typing import ClassVar, Self

from cutlass import Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Tile
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles
from jax_kernels.kernels.gemm.schedulers.groups import GroupTable
from jax_kernels.kernels.ptx import ceil_div


@dataclasses.dataclass(frozen=True)
class _RaggedTiles(DenseTiles):
    announces_tiles: ClassVar[bool] = True

    table: GroupTable

    def on_device(self) -> Self:
        self.table.prefetch()
        return self

    def corner(self, down: Uint32, number: Uint32) -> tuple[Uint32, Uint32]:
        """The first row and column of this block's part of a tile, where the raster groups are evened out.

        They get about equal heights, since a last group of a row or two would read all of `b` again for little work.
        TMA is slow past an edge, so the last tile is moved left by whole boxes of 64 columns, and writes some columns a
        second time.
        """
        raster_groups = ptx.larger((down + self.raster_group // 2) // self.raster_group, Uint32(1))
        row, column = DenseTiles.corner(
            dataclasses.replace(self, raster_group=(down + raster_groups - 1) // raster_groups), down, number
        )
        return row, ptx.smaller(column, ceil_div(ptx.larger(self.n, Uint32(self.width)) - self.width, 64) * 64)


class RaggedRowTiles(_RaggedTiles):
    """Schedules a product whose groups divide the rows of `a` and of the result, and each have their own `b`.

    Each segment of rows is tiled like a matrix of its own, so no tile holds rows of two groups. Segments that are not
    groups give zeros, and an epilogue can tell their tiles by a `first_k` above zero.
    """

    def clusters(self, resident: Uint32) -> Uint32:
        return resident

    def count(self) -> Uint32:
        return self.table.segment(self.table.segments).tiles_before * self.tiles_across()

    def tile(self, number: Uint32) -> Tile:
        table, zero, steps = self.table, Uint32(0), ceil_div(self.k, self.traits.tile_k)
        index = table.find(number // self.tiles_across())
        segment, next_segment = table.segment(index), table.segment(index + 1)
        row, column = self.corner(
            next_segment.tiles_before - segment.tiles_before, number - segment.tiles_before * self.tiles_across()
        )
        row, end = segment.first_row + row, next_segment.first_row
        set_index = index // (table.groups + 2)
        group = index - set_index * (table.groups + 2) - 1
        is_group = group < table.groups
        matrix = ptx.select(is_group, group + ptx.select(self.b_batch > table.groups, set_index * table.groups, 0), 0)
        first_k = ptx.select(is_group, 0, steps * self.traits.tile_k)
        return Tile(zero, zero, matrix, row, end, column, first_k, self.k, ptx.select(is_group, steps, 1))


class RaggedKTiles(_RaggedTiles):
    """Schedules a product whose groups divide K, and each give one matrix of the result.

    Such a product is the gradient of a ragged product's weights.
    """

    def group(self, position: Uint32) -> Uint32:
        """The group, counted over all sets, that is computed at a position in the order. A subclass may reorder."""
        return position

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        group = self.group(tile.batch)
        index = group + group // self.table.groups * 2 + 1
        start, end = (self.table.segment(index + i).first_row for i in (0, 1))
        steps = ptx.larger(ceil_div(end - start, self.traits.tile_k), Uint32(1))
        return tile._replace(batch=group, first_k=start, k_end=end, steps=steps)
