"""Loads an operand whose K is divided into groups, so that a step must not read past the end of its own group.

TMA fills with zeros only past the edges of a tensor map. So the map describes overlapping windows: batch i is the
`tile_k` rows from row i on. A whole step reads one whole window. A group's last step reads a box that begins before its
window does, so that it gets zeros first and then the rows that remain. Both operands are shifted alike.
"""

from cutlass import Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.arch.sm90 import tensor_maps
from jax_kernels.kernels.gemm.operands.tiles import Tiles
from jax_kernels.kernels.gemm.parts import Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits


class Windows(Tiles):
    @staticmethod
    def describe(traits: GemmTraits, matrix: Matrix, dtype: str, box_rows: int) -> tensor_maps.TensorMap:
        windows = matrix._replace(batch=matrix.rows, rows=traits.tile_k)
        return tensor_maps.describe(windows, dtype, box_rows, rows_between_batches=1)

    def coordinates(self, tile: Tile, k: Uint32) -> tuple[Uint32, Uint32]:
        return k, ptx.smaller(tile.k_end - k, Uint32(self.traits.tile_k)) - self.traits.tile_k
