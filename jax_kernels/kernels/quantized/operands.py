"""The loaders of a product whose weights are widened. A step is 128 entries along K, whatever their sizes are."""

import dataclasses

from cutlass import Uint32

from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.arch.sm90 import tensor_maps
from jax_kernels.kernels.gemm.operands.tiles import Halves, Piece, Tiles
from jax_kernels.kernels.gemm.parts import Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES
from jax_kernels.kernels.gemm.sm90 import instructions
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits


class Activations(Tiles):
    """Two of the usual tiles, one after the other."""

    def size(self) -> Uint32 | int:
        return 2 * super().size()

    def load(self, tile: Tile, located: list[Piece], k: Uint32, to: Uint32, barrier: Uint32) -> None:
        for half in (0, 1):
            super().load(tile, located, k + half * TILE_K // 2, to + half * self.traits.tile_m * ROW_BYTES, barrier)


@dataclasses.dataclass(frozen=True)
class Weights(Halves):
    """They are loaded as bytes, and no two blocks share them."""

    traits: QuantizedTraits

    @staticmethod
    def describe(traits: QuantizedTraits, matrix: Matrix, dtype: str, box_rows: int) -> tensor_maps.TensorMap:  # type: ignore[override]
        rows, size = (traits.tile_n // (1 + traits.gated), traits.b_row_bytes) if traits.b_k_major else (TILE_K, 64)
        return tensor_maps.describe(matrix, "uint8", rows, row_bytes=size)

    def size(self) -> int:
        return self.traits.tile_n * self.traits.b_row_bytes

    def load(self, tile: Tile, located: list[Piece], k: Uint32, to: Uint32, barrier: Uint32) -> None:
        traits, width = self.traits, self.traits.tile_n // len(located)
        for number, (tensor_map, start) in enumerate(located):
            for first in range(0, width, width if traits.b_k_major else 64):
                place = [start, k // (TILE_K // traits.b_row_bytes)] if traits.b_k_major else [k, start + first]
                address = to + (number * width + first) * traits.b_row_bytes
                instructions.load_box(address, tensor_map, [tile.b_batch, *place], barrier, None)


def strip_of(traits: QuantizedTraits, stage: Uint32, own: int) -> Uint32:
    return pipeline.b_tile(traits, stage) + pipeline.strip(traits, pipeline.consumer_warp() // 4, own) * (
        64 * traits.b_row_bytes
    )
