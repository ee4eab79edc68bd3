"""Loads rows that a list names. TMA cannot gather, so the producer's 128 threads copy them with cp.async.

Eight neighbouring threads copy 128 bytes of one row, in the order that TMA's swizzle would give them. The
stage's barrier counts a thread once its copies have landed, and as in other Hopper kernels wgmma then reads them with
no proxy fence. Such a fence would wait for all the consumer's own loads and stores.
"""

import dataclasses

from cutlass import Int32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import output
from jax_kernels.kernels.gemm.parts import Loader, Tile
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, ROW_BYTES
from jax_kernels.kernels.gemm.schedulers.divisor import Divisor
from jax_kernels.kernels.gemm.sm90 import instructions

_ROWS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class _Gathered(Loader):
    """Row i of the operand is row `entries[i] // each` of a matrix, which has under 64 GB."""

    address: Int64
    row_bytes: Uint32  # a multiple of 16
    entries: Int64
    each: Divisor

    def size(self) -> int:
        """The barrier counts the threads, and not their bytes."""
        return 0

    def _start(self, entry: Uint32) -> Uint32:
        """In vectors of 16 bytes, so that it takes one register."""
        return self.each.divide(entry)[0] * (self.row_bytes // 16)


class GatheredRows(_Gathered):
    """The rows of `a`. Those past a tile's end are left as they were, and reach only results that are never written."""

    def locate(self, tile: Tile) -> list[Uint32]:
        """How far the tile ends below this thread's first row, and where each of its rows starts."""
        first = tile.row + ptx.thread() // 8
        left, address = ptx.larger(tile.row_end, first) - first, self.entries + Int64(first) * 4
        below = range(0, self.traits.tile_m, _ROWS_AT_ONCE)
        return [left, *(self._start(ptx.load("global.nc", address + 4 * i, when=left > i)) for i in below)]

    def load(self, tile: Tile, located: list[Uint32], k: Uint32, to: Uint32, barrier: Uint32) -> None:
        within = ptx.thread() % 8 * 16
        offset, first = k * ITEM_BYTES[self.traits.a_dtype] + within, output.swizzled(to, ptx.thread() // 8, within)
        size, vector = (
            ptx.select(offset < self.row_bytes, Uint32(16), 0),
            ptx.smaller(offset, self.row_bytes - 16) // 16,
        )
        left, *starts = located
        for below, start in zip(range(0, self.traits.tile_m, _ROWS_AT_ONCE), starts, strict=True):
            source = self.address + Int64(start + vector) * 16
            instructions.copy_vector(first + below * ROW_BYTES, source, size, left > below)
        instructions.barrier_arrive_after_copies(barrier)


class GatheredDepth(_Gathered):
    """Either operand, where its rows run along K. A short step has its zeros first, as in windows.py."""

    def locate(self, tile: Tile) -> list[Int32]:
        return self.advance(tile, [], tile.first_k)

    def advance(self, tile: Tile, located: list[Int32], k: Uint32) -> list[Int32]:
        """The entry of each of this thread's rows, or -1."""
        first = ptx.smaller(Int32(k), Int32(tile.k_end) - self.traits.tile_k) + Int32(ptx.thread() // 8)
        rows = [first + below for below in range(0, self.traits.tile_k, _ROWS_AT_ONCE)]
        return [
            ptx.load("global.nc", self.entries + Int64(row) * 4, Int32, when=row >= Int32(k), otherwise=-1)
            for row in rows
        ]

    def load(self, tile: Tile, located: list[Int32], k: Uint32, to: Uint32, barrier: Uint32) -> None:
        traits, within = self.traits, ptx.thread() % 8 * 16
        corner, extent = (tile.row, traits.tile_m) if traits.gathers_a else (tile.column, traits.tile_n)
        offset, first = corner * ITEM_BYTES[traits.a_dtype] + within, output.swizzled(to, ptx.thread() // 8, within)
        for i, entry in enumerate(located):
            start = self.address + Int64(self._start(Uint32(ptx.larger(entry, Int32(0)))) + offset // 16) * 16
            size = ptx.select(entry >= 0, Uint32(16), 0)
            for box in range(extent // 64):
                place = first + box * instructions.BOX_BYTES + i * _ROWS_AT_ONCE * ROW_BYTES
                exists = offset + box * ROW_BYTES < self.row_bytes
                instructions.copy_vector(place, start + box * ROW_BYTES, size, exists)
        instructions.barrier_arrive_after_copies(barrier)
