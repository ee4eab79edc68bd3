"""Copies an operand's tiles (gemm/operands.py) with TMA.

A tile in shared memory is made of boxes, each of which is one TMA copy. Where K is the operand's contiguous axis, a row
of a box is up to 128 bytes of one row of `a` or one column of `b`, and a box can span the tile. Otherwise a row of a
box is 64 entries along M or N at one position of K, and the tile takes a box for each 64 of its extent. Of 4-bit
entries it is 128.

The blocks of a cluster that need the same tile each copy an equal share of it, and multicast that share to all.

TMA fills with zeros only past the edges of a tensor map. So for a window that ends with its group, the map describes
overlapping batches: batch i is the `tile_k` rows from row i on. A whole step reads one whole batch. A group's last step
reads a box that begins before its batch does, so that it gets zeros first and then the rows that remain.
"""

import dataclasses
from typing import NamedTuple, Self

from cutlass import Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.arch.sm90 import tensor_maps
from jax_kernels.kernels.gemm.operands import ConcatenatedK, GroupK, Operand, Origins, Role
from jax_kernels.kernels.gemm.parts import Loader, Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, GemmTraits, entries_across
from jax_kernels.kernels.ptx import sm90
from jax_kernels.runtime import dtypes


class _Piece(NamedTuple):
    """One of the equal pieces that fill a tile side by side."""

    tensor_map: Int64
    start: Uint32  # its first row of `a`, or its first column of `b`


class _Box(NamedTuple):
    row: Uint32  # where it starts within its piece, counted in rows of `a` or columns of `b`
    coordinates: list[Uint32]  # in the tensor map


def _box_rows(traits: GemmTraits, extent: Uint32 | int, k_major: bool, sharers: int) -> Uint32 | int:
    """The rows of a box, chosen so that all blocks that share a piece copy the same number of its boxes."""
    if k_major:
        return extent // sharers
    return traits.tile_k if extent // 64 % sharers == 0 else traits.tile_k // sharers


def _describe(traits: GemmTraits, operand: Operand, matrix: Matrix, extent: Uint32 | int) -> tensor_maps.TensorMap:
    k_major, bits = traits.is_k_major(operand.role), dtypes.bits(operand.dtype)
    rows = _box_rows(traits, extent, k_major, traits.blocks_sharing(operand.role))
    row_bytes = min(ROW_BYTES, (traits.tile_k if k_major else entries_across(bits)) * bits // 8)
    dtype = "uint8" if bits < 8 else operand.dtype
    if isinstance(operand.window, GroupK):
        overlapping = matrix._replace(batch=matrix.rows, rows=traits.tile_k)
        return tensor_maps.describe(overlapping, dtype, rows, rows_between_batches=1, row_bytes=row_bytes)
    return tensor_maps.describe(matrix, dtype, rows, row_bytes=row_bytes, pitch=operand.pitch)


@dataclasses.dataclass(frozen=True)
class TmaLoader(Loader):
    role: Role
    bits: int  # the width of one entry
    pieces: int  # how many equal pieces fill a tile side by side
    ends_with_group: bool  # whether the window along K is a `GroupK`
    goes_to_helper: bool
    extent: Uint32 | int  # how many rows of `a`, or columns of `b`, are loaded for a tile
    maps: list[tensor_maps.TensorMap]  # On the device, this holds their addresses.
    origins: Origins
    second_start: Uint32 | None  # where K runs on into the matrix of the second map, if it does

    @classmethod
    def of(cls, traits: GemmTraits, operand: Operand) -> Self:
        """On the host: the loader of an operand.

        An `a` with fewer rows than a tile is loaded in boxes of just its own rows, where the layout allows it.
        """
        tile_extent, window, matrices = traits.extent(operand.role), operand.window, list(operand.matrices)
        extent, piece_extent = tile_extent, operand.piece_extent
        if operand.role == "a" and traits.a_k_major and traits.cluster_n == 1:
            extent = piece_extent = ptx.smaller(Uint32(matrices[0].rows), Uint32(tile_extent))
        if isinstance(window, ConcatenatedK):
            matrices.append(window.second)
        return cls(
            traits,
            role=operand.role,
            bits=dtypes.bits(operand.dtype),
            pieces=tile_extent // operand.piece_extent,
            ends_with_group=isinstance(window, GroupK),
            goes_to_helper=operand.goes_to_helper,
            extent=extent,
            maps=[_describe(traits, operand, matrix, piece_extent) for matrix in matrices],
            origins=operand.origins,
            second_start=window.start if isinstance(window, ConcatenatedK) else None,
        )

    def on_device(self) -> Self:
        return dataclasses.replace(self, maps=[tensor_map.address() for tensor_map in self.maps])

    @property
    def _step_bytes(self) -> int:
        """The size of one step along K of one row of `a` or one column of `b`."""
        return self.traits.tile_k * self.bits // 8

    def feeds_helper(self) -> bool:
        return self.goes_to_helper

    def counted_bytes(self, located: list[Uint32]) -> Uint32 | int:
        return 0 if self.goes_to_helper else self.extent * self._step_bytes

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Uint32]:
        return self.origins.starts(tile, tile.row if self.role == "a" else tile.column, self.pieces)

    def _pieces(self, starts: list[Uint32], k: Uint32) -> tuple[list[_Piece], Uint32]:
        """A step's pieces, and its position along K within their matrices."""
        if self.second_start is None:
            maps = self.maps if len(self.maps) > 1 else self.maps * self.pieces
            return list(map(_Piece, maps, starts)), k
        is_first = k < self.second_start
        return [_Piece(ptx.select(is_first, *self.maps), starts[0])], ptx.select(is_first, k, k - self.second_start)

    def _batch_and_k(self, tile: Tile, k: Uint32) -> tuple[Uint32, Uint32]:
        """A step's batch and its position along K, as the tensor map counts them."""
        if self.ends_with_group:
            return k, ptx.smaller(tile.k_end - k, Uint32(self.traits.tile_k)) - self.traits.tile_k
        return tile.a_batch if self.role == "a" else tile.b_batch, k

    def _sharing(self) -> tuple[Uint32, Uint32]:
        """This block's number among the blocks that need this tile, and the multicast mask of their ranks."""
        traits, position = self.traits, pipeline.cluster_position(self.traits)
        first = position.split * traits.multicast_blocks
        if self.role == "a":
            same_rows = sum(1 << (n * traits.cluster_m) for n in range(traits.cluster_n))
            return position.n, Uint32(same_rows) << (first + position.m)
        return position.m, Uint32((1 << traits.cluster_m) - 1) << (first + position.n * traits.cluster_m)

    def _boxes(self, batch: Uint32, start: Uint32, k: Uint32, share: Uint32) -> list[_Box]:
        """The boxes of one piece that this block copies. `share` is its number among the blocks that share them."""
        traits, width = self.traits, self.traits.extent(self.role) // self.pieces
        k_major, sharers = traits.is_k_major(self.role), traits.blocks_sharing(self.role)
        rows = _box_rows(traits, width, k_major, sharers)
        if k_major:
            return [_Box(share * rows, [batch, start + share * rows, k // 2 if self.bits == 4 else k])]
        if self.bits == 4:  # The map counts bytes, and no cluster shares such a tile.
            return [_Box(i, [batch, k, (start + i) // 2]) for i in range(0, width, entries_across(4))]
        if rows == traits.tile_k:  # The blocks take whole boxes in turn.
            return [_Box(share * 64 + i, [batch, k, start + share * 64 + i]) for i in range(0, width, 64 * sharers)]
        # Each block takes a stretch of K in every box.
        return [_Box(share * rows + i, [batch, k + share * rows, start + i]) for i in range(0, width, 64)]

    def _destination(self, stage: Uint32) -> tuple[Uint32, Uint32]:
        """The tile's address in shared memory, and the mbarrier that counts its bytes."""
        traits, tile = self.traits, pipeline.tile_of(self.traits, self.role, stage)
        if not self.goes_to_helper:
            return tile, pipeline.full(traits, stage)
        barrier = pipeline.extra_barrier(traits, stage)
        sm90.mbarrier_arrive_expect_tx(barrier, self.extent * self._step_bytes)
        return tile + traits.extent(self.role) * ROW_BYTES, barrier

    def load(self, tile: Tile, located: list[Uint32], k: Uint32, stage: Uint32) -> None:
        """Starts a step's copies. More than 128 bytes along K are stored as several tiles, one after the other."""
        tile_extent, row_bytes = self.traits.extent(self.role), min(ROW_BYTES, self._step_bytes)
        destination, barrier = self._destination(stage)
        pieces, k = self._pieces(located, k)
        share, mask = self._sharing()
        multicast_mask = mask if self.traits.blocks_sharing(self.role) > 1 else None
        for part in range(self._step_bytes // row_bytes):
            batch, first_k = self._batch_and_k(tile, k + part * 8 * ROW_BYTES // self.bits)
            for number, (tensor_map, start) in enumerate(pieces):
                piece = destination + part * tile_extent * ROW_BYTES + number * (tile_extent // self.pieces) * row_bytes
                for row, coordinates in self._boxes(batch, start, first_k, share):
                    sm90.tma_load(piece + row * row_bytes, tensor_map, coordinates, barrier, multicast_mask)
