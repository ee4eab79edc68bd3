"""The tiles of ragged products, whose rows come in groups of sizes that only the device knows (groups.py)."""

import dataclasses

from cutlass import Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Tile
from jax_kernels.kernels.gemm.schedulers.dense import Dense, ceil_div
from jax_kernels.kernels.gemm.schedulers.groups import Table


@dataclasses.dataclass(frozen=True)
class RaggedRows(Dense):
    """Groups divide the rows of `a` and of the result, and each has its own `b`.

    Each run of rows is tiled like a matrix of its own, so no tile holds rows of two groups. The run that follows a
    set's last group has tiles of no steps, which write zeros.
    """

    table: Table

    def clusters(self, resident: Uint32) -> Uint32:
        return resident

    def count(self) -> Uint32:
        return self.table.run(self.table.runs).tiles_before * self.across()

    def tile(self, number: Uint32) -> Tile:
        table, zero = self.table, Uint32(0)
        index = table.find(number // self.across())
        run, following = table.run(index), table.run(index + 1)
        row, column = self.corner(following.tiles_before - run.tiles_before, number - run.tiles_before * self.across())
        group = (index - index // (table.groups + 1)) % self.b_batch  # Each earlier set has one run that is no group.
        steps = ptx.select(index % (table.groups + 1) == table.groups, 0, ceil_div(self.k, self.v.tile_k))
        return Tile(zero, zero, group, run.first_row + row, following.first_row, column, zero, self.k, steps)


@dataclasses.dataclass(frozen=True)
class RaggedDepth(Dense):
    """Groups divide K, and each gives one matrix of the result. This is the gradient of a ragged product's weights."""

    table: Table

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        index = tile.batch + tile.batch // self.table.groups
        start, end = (self.table.run(index + i).first_row for i in (0, 1))
        return tile._replace(first_k=start, k_end=end, steps=ceil_div(end - start, self.v.tile_k))
