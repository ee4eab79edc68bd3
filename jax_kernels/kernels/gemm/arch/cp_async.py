"""Copies an operand whose rows are gathered (gemm/operands.py), with cp.async in all 128 threads of the producer.

Eight neighbouring threads copy 128 bytes of one row into a swizzled tile. The stage's barrier counts a thread once its
copies have landed. As in other Hopper kernels, wgmma then reads them with no proxy fence, which would wait for all the
consumer's own loads and stores.
"""

import dataclasses
from typing import ClassVar

from cutlass import Int32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.operands import GroupK, Operand, Role, RowMap
from jax_kernels.kernels.gemm.parts import Loader, Tile
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, ROW_BYTES, STRIP_BYTES, GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled
from jax_kernels.kernels.ptx import sm80

# The producer's 128 threads, at eight to a row, copy this many rows with one instruction each.
_ROWS_PER_PASS = 16


@dataclasses.dataclass(frozen=True)
class _GatheringLoader(Loader):
    is_cooperative: ClassVar[bool] = True

    role: Role
    address: Int64
    row_bytes: Uint32  # the length of the matrix's rows, which is a multiple of 16
    row_map: RowMap

    def counted_bytes(self, located: list[Uint32]) -> int:
        """Gives 0, because the barrier counts this loader's threads, and not their bytes."""
        return 0

    def finish(self) -> None:
        sm80.cp_async_wait()

    def _row_start(self, entry: Uint32) -> Uint32:
        """The offset of an entry's row in the matrix. It counts vectors of 16 bytes, so that it takes one register."""
        return self.row_map.per_row.divide(entry)[0] * (self.row_bytes // 16)


class _RowsAlongM(_GatheringLoader):
    """Gathers the rows of `a`. Those past a tile's end are left as they were, and reach no result that is written."""

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Uint32]:
        """Gives how far the tile ends below this thread's first row, and then where each of its rows starts."""
        first = tile.row + ptx.thread() // 8
        rows_left, address = ptx.larger(tile.row_end, first) - first, self.row_map.entries + Int64(first) * 4
        row_offsets = range(0, self.traits.tile_m, _ROWS_PER_PASS)
        return [
            rows_left,
            *(self._row_start(ptx.load("global.nc", address + 4 * i, when=rows_left > i)) for i in row_offsets),
        ]

    def load(self, tile: Tile, located: list[Uint32], k: Uint32, stage: Uint32) -> None:
        traits, (rows_left, *starts) = self.traits, located
        destination, barrier, in_row = (
            pipeline.a_tile(traits, stage),
            pipeline.full(traits, stage),
            ptx.thread() % 8 * 16,
        )
        offset, first = (k * ITEM_BYTES[traits.a_dtype] + in_row, swizzled(destination, ptx.thread() // 8, in_row))
        size = ptx.select(offset < self.row_bytes, Uint32(16), 0)
        vector = ptx.smaller(offset, self.row_bytes - 16) // 16
        for row_offset, start in zip(range(0, traits.tile_m, _ROWS_PER_PASS), starts, strict=True):
            sm80.cp_async(
                first + row_offset * ROW_BYTES, self.address + Int64(start + vector) * 16, size, rows_left > row_offset
            )
        sm80.cp_async_arrive(barrier)


class _RowsAlongK(_GatheringLoader):
    """Gathers either operand, where its rows run along K and its window ends with the tile's group."""

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Int32]:
        return self.advance(tile, [], tile.first_k)

    def advance(self, tile: Tile, located: list[Int32], k: Uint32) -> list[Int32]:
        """Gives the row map's entry for each of this thread's rows in a step, or -1 for a row of zeros."""
        first = ptx.smaller(Int32(k), Int32(tile.k_end) - self.traits.tile_k) + Int32(ptx.thread() // 8)
        rows = [first + row_offset for row_offset in range(0, self.traits.tile_k, _ROWS_PER_PASS)]
        return [
            ptx.load("global.nc", self.row_map.entries + Int64(row) * 4, Int32, when=row >= Int32(k), otherwise=-1)
            for row in rows
        ]

    def load(self, tile: Tile, located: list[Int32], k: Uint32, stage: Uint32) -> None:
        traits, corner = self.traits, tile.row if self.role == "a" else tile.column
        destination, barrier = pipeline.tile_of(traits, self.role, stage), pipeline.full(traits, stage)
        in_row = ptx.thread() % 8 * 16
        offset, first = (corner * ITEM_BYTES[traits.a_dtype] + in_row, swizzled(destination, ptx.thread() // 8, in_row))
        for i, entry in enumerate(located):
            start = self.address + Int64(self._row_start(Uint32(ptx.larger(entry, Int32(0)))) + offset // 16) * 16
            size = ptx.select(entry >= 0, Uint32(16), 0)
            for strip in range(traits.extent(self.role) // 64):
                address = first + strip * STRIP_BYTES + i * _ROWS_PER_PASS * ROW_BYTES
                exists = offset + strip * ROW_BYTES < self.row_bytes
                sm80.cp_async(address, start + strip * ROW_BYTES, size, exists)
        sm80.cp_async_arrive(barrier)


def loader(traits: GemmTraits, operand: Operand) -> Loader:
    """On the host: the loader of an operand that has a row map."""
    (matrix,), loader_class = operand.matrices, _RowsAlongK if isinstance(operand.window, GroupK) else _RowsAlongM
    assert operand.row_map
    row_bytes = Uint32(matrix.columns) * ITEM_BYTES[operand.dtype]
    return loader_class(traits, operand.role, matrix.address, row_bytes, operand.row_map)
