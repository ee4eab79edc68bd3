"""Loads an operand's tiles with TMA.

A tile in shared memory is made of boxes, each of which is one TMA copy of some rows of 128 bytes. Where K is the
operand's contiguous axis, a row of a box is one row of `a` or one column of `b`, and a box can span the tile. Otherwise
a row of a box is 64 entries along M or N at one position of K, and the tile takes a box for each 64 of its extent.

The blocks of a cluster that need the same tile each copy an equal share of it, and multicast that share to all.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

from cutlass import Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.arch.sm90 import tensor_maps
from jax_kernels.kernels.gemm.parts import Loader, Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, GemmTraits
from jax_kernels.kernels.gemm.schedulers.dense import place
from jax_kernels.kernels.gemm.sm90 import instructions


class Piece(NamedTuple):
    """One of the equal pieces that fill a tile side by side."""

    tensor_map: Int64
    start: Uint32  # its first row of `a`, or its first column of `b`


def _box_rows(extent: int, k_major: bool, tile_consumers: int) -> int:
    """The rows of a box, chosen so that each of the blocks that share a tile copies as many boxes of it."""
    if k_major:
        return extent // tile_consumers
    return 64 if extent // 64 % tile_consumers == 0 else 64 // tile_consumers


@dataclasses.dataclass(frozen=True)
class Tiles(Loader):
    is_a: bool
    extent: Uint32 | int  # how many rows of `a`, or columns of `b`, are loaded for a tile
    maps: list[tensor_maps.TensorMap]  # On the device, these are their addresses.

    @classmethod
    def of_a(cls, traits: GemmTraits, a: Matrix) -> Self:
        """A matrix of fewer rows than a tile is loaded in boxes of just its own rows, where the layout allows it."""
        extent = (
            ptx.smaller(Uint32(a.rows), Uint32(traits.tile_m))
            if traits.a_k_major and traits.cluster_n == 1
            else traits.tile_m
        )
        return cls(
            traits,
            True,
            extent,
            [cls.describe(traits, a, traits.a_dtype, _box_rows(extent, traits.a_k_major, traits.cluster_n))],
        )

    @classmethod
    def of_b(cls, traits: GemmTraits, matrices: Sequence[Matrix], width: int, *others: object) -> Self:
        """Each piece of a tile has `width` columns of one matrix. `others` are the further fields of a subclass."""
        rows = _box_rows(width, traits.b_k_major, traits.cluster_m)
        return cls(
            traits, False, traits.tile_n, [cls.describe(traits, b, traits.b_dtype, rows) for b in matrices], *others
        )

    @staticmethod
    def describe(traits: GemmTraits, matrix: Matrix, dtype: str, box_rows: int) -> tensor_maps.TensorMap:
        return tensor_maps.describe(matrix, dtype, box_rows)

    def on_device(self) -> Self:
        return dataclasses.replace(self, maps=[tensor_map.address() for tensor_map in self.maps])

    def size(self) -> Uint32 | int:
        return self.extent * ROW_BYTES

    def locate(self, tile: Tile) -> list[Piece]:
        return [Piece(tensor_map, tile.row if self.is_a else tile.column) for tensor_map in self.maps]

    def coordinates(self, tile: Tile, k: Uint32) -> tuple[Uint32, Uint32]:
        """A step's batch and its position along K, as the tensor map counts them."""
        return tile.a_batch if self.is_a else tile.b_batch, k

    def _sharing(self) -> tuple[Uint32, int, Uint32]:
        """Of the blocks that need this tile: which one this is, how many there are, and a mask of their ranks."""
        traits, here = self.traits, place(self.traits)
        first = here.split * (traits.cluster_m * traits.cluster_n)
        if self.is_a:
            same_rows = sum(1 << (n * traits.cluster_m) for n in range(traits.cluster_n))
            return here.n, traits.cluster_n, Uint32(same_rows) << (first + here.m)
        return here.m, traits.cluster_m, Uint32((1 << traits.cluster_m) - 1) << (first + here.n * traits.cluster_m)

    def load(self, tile: Tile, located: list[Piece], k: Uint32, to: Uint32, barrier: Uint32) -> None:
        extent, k_major = (
            (self.traits.tile_m, self.traits.a_k_major) if self.is_a else (self.traits.tile_n, self.traits.b_k_major)
        )
        width, (batch, k), (index, tile_consumers, mask) = (
            extent // len(located),
            self.coordinates(tile, k),
            self._sharing(),
        )
        rows = _box_rows(width, k_major, tile_consumers)
        for number, (tensor_map, start) in enumerate(located):
            # Each box is its first row in shared memory, and its coordinates in the tensor map.
            if k_major:
                boxes = [(index * rows, [batch, start + index * rows, k])]
            elif rows == 64:  # The sharers take whole boxes in turn.
                boxes = [
                    (index * 64 + i, [batch, k, start + index * 64 + i]) for i in range(0, width, 64 * tile_consumers)
                ]
            else:  # Each sharer takes a stretch of K in every box.
                boxes = [(index * rows + i, [batch, k + index * rows, start + i]) for i in range(0, width, 64)]
            for row, coordinates in boxes:
                address = to + number * width * ROW_BYTES + row * ROW_BYTES
                instructions.load_box(address, tensor_map, coordinates, barrier, mask if tile_consumers > 1 else None)


@dataclasses.dataclass(frozen=True)
class Halves(Tiles):
    """The gate's and up's columns, which may lie in one matrix."""

    up_start: Uint32

    def locate(self, tile: Tile) -> list[Piece]:
        gate, *up = super().locate(tile)
        return [gate, *(each._replace(start=each.start + self.up_start) for each in up)]
