"""The tiles of ragged products, whose rows come in groups of sizes that only the device knows (groups.py).

Every tile has a step. One that is to give zeros has a step that lies outside both operands.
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
class _Ragged(DenseTiles):
    announces_tiles: ClassVar[bool] = True

    table: GroupTable

    def on_device(self) -> Self:
        self.table.prefetch()
        return self

    def corner(self, down: Uint32, number: Uint32) -> tuple[Uint32, Uint32]:
        """The bands have equal heights, since one of a row or two would read all of `b` again for little.

        TMA is slow past an edge, so the last tile is moved left by whole boxes, and writes some columns a second time.
        """
        groups = ptx.larger((down + self.raster_group // 2) // self.raster_group, Uint32(1))
        row, column = DenseTiles.corner(
            dataclasses.replace(self, raster_group=(down + groups - 1) // groups), down, number
        )
        return row, ptx.smaller(column, ceil_div(ptx.larger(self.n, Uint32(self.width)) - self.width, 64) * 64)


class RaggedRowTiles(_Ragged):
    """Groups divide the rows of `a` and of the result, and each has its own `b`.

    Each run of rows is tiled like a matrix of its own, so no tile holds rows of two groups. Runs that are no group
    give zeros, and their tiles are known by a `first_k` above zero.
    """

    def clusters(self, resident: Uint32) -> Uint32:
        return resident

    def count(self) -> Uint32:
        return self.table.run(self.table.runs).tiles_before * self.across()

    def tile(self, number: Uint32) -> Tile:
        table, zero, steps = self.table, Uint32(0), ceil_div(self.k, self.traits.tile_k)
        index = table.find(number // self.across())
        run, following = table.run(index), table.run(index + 1)
        row, column = self.corner(following.tiles_before - run.tiles_before, number - run.tiles_before * self.across())
        row, end = run.first_row + row, following.first_row
        member = index // (table.groups + 2)
        group = index - member * (table.groups + 2) - 1
        is_group = group < table.groups
        matrix = ptx.select(is_group, group + ptx.select(self.b_batch > table.groups, member * table.groups, 0), 0)
        first_k = ptx.select(is_group, 0, steps * self.traits.tile_k)
        return Tile(zero, zero, matrix, row, end, column, first_k, self.k, ptx.select(is_group, steps, 1))


class RaggedKTiles(_Ragged):
    """Groups divide K, and each gives one matrix of the result. This is the gradient of a ragged product's weights."""

    def group(self, position: Uint32) -> Uint32:
        """The group, among those of all sets, whose tiles come at a position."""
        return position

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        group = self.group(tile.batch)
        index = group + group // self.table.groups * 2 + 1
        start, end = (self.table.run(index + i).first_row for i in (0, 1))
        steps = ptx.larger(ceil_div(end - start, self.traits.tile_k), Uint32(1))
        return tile._replace(batch=group, first_k=start, k_end=end, steps=steps)
