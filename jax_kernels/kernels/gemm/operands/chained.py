"""Loads an operand that is two matrices of one shape, which follow each other along K."""

import dataclasses
from typing import Self

from cutlass import Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.operands.tiles import Piece, Tiles
from jax_kernels.kernels.gemm.parts import Tile


@dataclasses.dataclass(frozen=True)
class Chained(Tiles):
    depth: Uint32  # where the second begins, which is at a whole step

    @classmethod
    def of(cls, first: Tiles, second: Tiles, depth: Uint32) -> Self:
        return cls(first.traits, first.is_a, first.extent, first.maps + second.maps, depth)

    def load(self, tile: Tile, located: list[Piece], k: Uint32, to: Uint32, barrier: Uint32) -> None:
        (first, second), is_first = located, k < self.depth
        piece = first._replace(tensor_map=ptx.select(is_first, first.tensor_map, second.tensor_map))
        super().load(tile, [piece], ptx.select(is_first, k, k - self.depth), to, barrier)
