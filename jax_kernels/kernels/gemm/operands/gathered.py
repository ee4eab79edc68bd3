"""Loads rows of `a` that a list names. TMA cannot gather, so the producer's 128 threads copy them with cp.async.

Eight neighbouring threads copy one row's 128 bytes of a stage, in the order that TMA's swizzle would give them. Rows
past the end of the tile are left as they were: what they hold reaches only results that are never written.
"""

import dataclasses

from cutlass import Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Loader, Tile
from jax_kernels.kernels.gemm.sm90 import instructions, output
from jax_kernels.kernels.gemm.sm90.tiling import ITEM_BYTES, ROW_BYTES

_ROWS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class GatheredRows(Loader):
    """Row i of the product is row `entries[i] // each` of a matrix whose contiguous axis is K."""

    address: Int64
    row_bytes: Uint32  # a multiple of 16
    entries: Int64
    each: Uint32

    def size(self) -> int:
        """The barrier counts the threads, and not their bytes."""
        return 0

    def locate(self, tile: Tile) -> list[Int64]:
        """The address of each of this thread's rows, or zero."""
        rows = [tile.row + ptx.thread() // 8 + first for first in range(0, self.v.tile_m, _ROWS_AT_ONCE)]
        entries = [ptx.load("global.nc", self.entries + Int64(row) * 4, when=row < tile.row_end) for row in rows]
        starts = [self.address + Int64(entry // self.each) * Int64(self.row_bytes) for entry in entries]
        return [ptx.select(row < tile.row_end, start, 0) for row, start in zip(rows, starts, strict=True)]

    def load(self, tile: Tile, located: list[Int64], k: Uint32, to: Uint32, barrier: Uint32) -> None:
        within = ptx.thread() % 8 * 16
        offset, first = k * ITEM_BYTES[self.v.a_dtype] + within, output.swizzled(to, ptx.thread() // 8, within)
        size = ptx.select(offset < self.row_bytes, Uint32(16), 0)
        offset = Int64(ptx.smaller(offset, self.row_bytes - 16))
        for i, start in enumerate(located):
            instructions.copy_vector(first + i * _ROWS_AT_ONCE * ROW_BYTES, start + offset, size, start != 0)
        instructions.barrier_arrive_after_copies(barrier)
