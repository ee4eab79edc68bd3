"""Copies with cp.async, in the threads of the producer, and the loaders of an operand whose rows are gathered.

Neighbouring threads copy one row of a swizzled tile, 16 bytes each. The stage's barrier counts a thread once its copies
have landed. As in other Hopper kernels, wgmma then reads them with no proxy fence, which would wait for all the
consumer's own loads and stores.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from cutlass import Int32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.operands import GroupK, Operand, Role, RowMap
from jax_kernels.kernels.gemm.parts import Loader, Tile
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, ROW_BYTES, GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled_rows
from jax_kernels.kernels.ptx import sm80


class Passes(NamedTuple):
    """How threads cover a tile's rows. In a pass, each of them starts one copy."""

    threads: int
    row_bytes: int
    copy_bytes: int = 16

    @property
    def rows(self) -> int:
        """The number of rows that one pass covers."""
        return self.copy_bytes * self.threads // self.row_bytes

    def thread_row(self) -> Uint32:
        """This thread's row within a pass."""
        return ptx.thread() // (self.row_bytes // self.copy_bytes)

    def thread_offset(self) -> Uint32:
        """The offset in bytes of this thread's copy within its row."""
        return ptx.thread() % (self.row_bytes // self.copy_bytes) * self.copy_bytes

    def destination(self, tile: Uint32, first_row: int) -> Uint32:
        """This thread's address in the pass that begins at one of a tile's rows. The swizzle repeats every 8 rows."""
        address = swizzled_rows(tile, self.row_bytes, self.thread_row() + first_row % 8, self.thread_offset())
        return address + first_row // 8 * 8 * self.row_bytes

    def row_in_group(self, tile: Tile, k: Uint32, tile_k: int) -> Int32:
        """This thread's first row in a step of a `GroupK` window. A short last step starts before `k`, or before 0."""
        return ptx.smaller(Int32(k), Int32(tile.k_end) - tile_k) + Int32(self.thread_row())


class ThreadLoader(Loader):
    """A loader whose threads copy for themselves."""

    is_cooperative: ClassVar[bool] = True

    def counted_bytes(self, located: list[Any]) -> int:
        """Gives 0, because the barrier counts this loader's threads, and not their bytes."""
        return 0

    def finish(self) -> None:
        sm80.cp_async_wait()


@dataclasses.dataclass(frozen=True)
class _GatheringLoader(ThreadLoader):
    role: Role
    address: Int64
    row_bytes: Uint32  # the length of the matrix's rows, which is a multiple of 16
    row_map: RowMap

    def _row_start(self, entry: Uint32) -> Uint32:
        """The offset of an entry's row in the matrix. It counts vectors of 16 bytes, so that it takes one register."""
        return self.row_map.per_row.divide(entry)[0] * (self.row_bytes // 16)


class _RowsAlongM(_GatheringLoader):
    """Gathers the rows of `a`. Those past a tile's end are left as they were, and reach no result that is written."""

    @property
    def _step_bytes(self) -> int:
        return self.traits.tile_k * ITEM_BYTES[self.traits.a_dtype]

    @property
    def _passes(self) -> Passes:
        return Passes(self.traits.loader_threads, min(ROW_BYTES, self._step_bytes))

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Uint32]:
        """Gives how far the tile ends below this thread's first row, and then where each of its rows starts."""
        passes, tile_m = self._passes, self.traits.tile_m
        first = tile.row + passes.thread_row()
        end = ptx.smaller(tile.row_end, tile.row + tile_m) if tile_m % passes.rows else tile.row_end
        rows_left, address = ptx.larger(end, first) - first, self.row_map.entries + Int64(first) * 4
        row_offsets = range(0, tile_m, passes.rows)
        return [
            rows_left,
            *(self._row_start(ptx.load("global.nc", address + 4 * i, when=rows_left > i)) for i in row_offsets),
        ]

    def load(self, tile: Tile, located: list[Uint32], k: Uint32, stage: Uint32) -> None:
        """Starts a step's copies. More than 128 bytes along K are stored as several tiles, one after the other."""
        traits, passes, (rows_left, *starts) = self.traits, self._passes, located
        for part in range(self._step_bytes // passes.row_bytes):
            destination = pipeline.a_tile(traits, stage) + part * traits.tile_m * ROW_BYTES
            offset = k * ITEM_BYTES[traits.a_dtype] + passes.thread_offset() + part * ROW_BYTES
            size = ptx.select(offset < self.row_bytes, Uint32(16), 0)
            vector = ptx.smaller(offset, self.row_bytes - 16) // 16
            for row_offset, start in zip(range(0, traits.tile_m, passes.rows), starts, strict=True):
                source = self.address + Int64(start + vector) * 16
                sm80.cp_async(passes.destination(destination, row_offset), source, size, rows_left > row_offset)
        sm80.cp_async_arrive(pipeline.full(traits, stage))


class _RowsAlongK(_GatheringLoader):
    """Gathers either operand, where its rows run along K and its window ends with the tile's group."""

    @property
    def _passes(self) -> Passes:
        return Passes(self.traits.loader_threads, ROW_BYTES)

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Int32]:
        return self.advance(tile, [], tile.first_k)

    def advance(self, tile: Tile, located: list[Int32], k: Uint32) -> list[Int32]:
        """Gives the row map's entry for each of this thread's rows in a step, or -1 for a row of zeros."""
        first = self._passes.row_in_group(tile, k, self.traits.tile_k)
        rows = [first + row_offset for row_offset in range(0, self.traits.tile_k, self._passes.rows)]
        return [
            ptx.load("global.nc", self.row_map.entries + Int64(row) * 4, Int32, when=row >= Int32(k), otherwise=-1)
            for row in rows
        ]

    def load(self, tile: Tile, located: list[Int32], k: Uint32, stage: Uint32) -> None:
        traits, passes, corner = self.traits, self._passes, tile.row if self.role == "a" else tile.column
        destination = pipeline.tile_of(traits, self.role, stage)
        offset = corner * ITEM_BYTES[traits.a_dtype] + passes.thread_offset()
        for i, entry in enumerate(located):
            start = self.address + Int64(self._row_start(Uint32(ptx.larger(entry, Int32(0)))) + offset // 16) * 16
            size = ptx.select(entry >= 0, Uint32(16), 0)
            for strip in range(traits.extent(self.role) // 64):
                address = passes.destination(destination, i * passes.rows) + strip * 64 * traits.step_bytes
                exists = offset + strip * ROW_BYTES < self.row_bytes
                sm80.cp_async(address, start + strip * ROW_BYTES, size, exists)
        sm80.cp_async_arrive(pipeline.full(traits, stage))


def loader(traits: GemmTraits, operand: Operand) -> Loader:
    """On the host: the loader of an operand that has a row map."""
    assert operand.row_map
    (matrix,) = operand.matrices
    loader_class = _RowsAlongK if isinstance(operand.window, GroupK) else _RowsAlongM
    row_bytes = Uint32(matrix.columns) * ITEM_BYTES[operand.dtype]
    return loader_class(traits, operand.role, matrix.address, row_bytes, operand.row_map)
