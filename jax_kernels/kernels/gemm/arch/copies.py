"""Copies an operand's tiles (gemm/operands.py) with cp.async, in all the threads of the producer that load.

A tile gets the layout that TMA would give it. Where K is the operand's contiguous axis, a row of the tile is up to 128
bytes of one row of `a` or one column of `b`. Otherwise a row is 64 entries along M or N at one position of K, and the
tile has a strip of such rows for each 64 of its extent, or of 4-bit entries 128. A copy that lies past an edge reads
nothing, and writes zeros.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.arch.cp_async import Passes, ThreadLoader
from jax_kernels.kernels.gemm.operands import ConcatenatedK, GroupK, Operand, Origins, Role
from jax_kernels.kernels.gemm.parts import Loader, Tile
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, GemmTraits, entries_across
from jax_kernels.kernels.ptx import sm80
from jax_kernels.runtime import dtypes


class _SecondMatrix(NamedTuple):
    """The matrix into which K runs on."""

    distance: Int64  # its address, less that of the first
    start: Uint32  # the position along K at which it begins


@dataclasses.dataclass(frozen=True)
class _MatrixLoader(ThreadLoader):
    role: Role
    bits: int  # the width of one entry
    piece_extent: int  # how many rows of `a`, or columns of `b`, each of the tile's pieces has
    ends_with_group: bool  # whether the window along K is a `GroupK`
    goes_to_helper: bool
    addresses: list[Int64]  # those of each piece's matrix, or one for all pieces
    rows: Uint32  # the number of rows in a matrix, as it is stored
    row_bytes: Uint32  # the length of those rows, which is a multiple of their alignment
    wider_pitch: Uint32 | None  # the bytes from one row to the next, if that is more than `row_bytes`
    origins: Origins
    second: _SecondMatrix | None

    @property
    def _pitch(self) -> Uint32:
        return self.row_bytes if self.wider_pitch is None else self.wider_pitch

    def feeds_helper(self) -> bool:
        return self.goes_to_helper

    def _pieces(self, tile: Tile) -> list[tuple[Int64, Uint32]]:
        """For each piece of a tile, the address of its matrix, and its first row of `a` or column of `b`."""
        count = self.traits.extent(self.role) // self.piece_extent
        batch, corner = (tile.a_batch, tile.row) if self.role == "a" else (tile.b_batch, tile.column)
        matrices = [address + Int64(batch) * Int64(self.rows) * Int64(self._pitch) for address in self.addresses]
        return list(zip(matrices * (count // len(matrices)), self.origins.starts(tile, corner, count), strict=True))

    def _window(self, k: Uint32) -> tuple[Int64, Uint32]:
        """How far a step's matrix lies from the first, and the step's position along K within it."""
        if self.second is None:
            return Int64(0), k
        is_first = k < self.second.start
        return ptx.select(is_first, 0, self.second.distance), ptx.select(is_first, k, k - self.second.start)

    def _destination(self, stage: Uint32) -> Uint32:
        tile = pipeline.tile_of(self.traits, self.role, stage)
        return tile + self.traits.extent(self.role) * ROW_BYTES if self.goes_to_helper else tile

    def _arrive(self, stage: Uint32) -> None:
        sm80.cp_async_arrive((pipeline.extra_barrier if self.goes_to_helper else pipeline.full)(self.traits, stage))


class _KMajorLoader(_MatrixLoader):
    """Copies an operand whose contiguous axis is K. A run is a range of the tile's rows: a piece, or else one pass."""

    @property
    def _passes(self) -> Passes:
        row_bytes = min(ROW_BYTES, self.traits.tile_k * self.bits // 8)
        return Passes(self.traits.loader_threads, row_bytes, self.traits.alignment(self.role))

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Any]:
        """Gives, for each run, the address of this thread's first row, and how many rows the matrix has from it on."""
        passes, pieces, located = self._passes, self._pieces(tile), []
        pieces_per_run = max(1, passes.rows // self.piece_extent) if len(pieces) > 1 else 1
        for first in range(0, len(pieces), pieces_per_run):
            (matrix, start), *others = pieces[first : first + pieces_per_run]
            for number, (_, other_start) in enumerate(others, 1):
                first_row = number * self.piece_extent
                start = ptx.select(passes.thread_row() >= first_row, other_start - first_row, start)
            row = start + passes.thread_row()
            located.append([ptx.row_address(matrix, row, self._pitch), ptx.larger(self.rows, row) - row])
        return located

    def load(self, tile: Tile, located: list[Any], k: Uint32, stage: Uint32) -> None:
        """Starts a step's copies. More than 128 bytes along K are stored as several tiles, one after the other."""
        passes, extent, (distance, k) = self._passes, self.traits.extent(self.role), self._window(k)
        run_extent = extent // len(located)
        for part in range(self.traits.tile_k * self.bits // 8 // passes.row_bytes):
            destination = self._destination(stage) + part * extent * ROW_BYTES
            offset = (k // 2 if self.bits == 4 else k * (self.bits // 8)) + part * ROW_BYTES + passes.thread_offset()
            for run, (first, rows_left) in enumerate(located):
                first, rows_left = first + distance + Int64(offset), ptx.select(offset < self.row_bytes, rows_left, 0)
                for below in range(0, run_extent, passes.rows):
                    sm80.cp_async_or_zeros(
                        passes.destination(destination, run * run_extent + below),
                        ptx.row_address(first, below, self._pitch) if below else first,
                        is_outside=rows_left <= below,
                        size=passes.copy_bytes,
                        when=passes.thread_row() < run_extent - below if below + passes.rows > run_extent else None,
                    )
        self._arrive(stage)


class _MnMajorLoader(_MatrixLoader):
    """Copies an operand whose contiguous axis is M or N."""

    @property
    def _passes(self) -> Passes:
        return Passes(self.traits.loader_threads, entries_across(self.bits) * self.bits // 8)

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Any]:
        """Gives, for each piece, this thread's address in row 0, and how many bytes a row has from there on."""
        located = []
        for matrix, start in self._pieces(tile):
            offset = (start // 2 if self.bits == 4 else start * (self.bits // 8)) + self._passes.thread_offset()
            located.append([matrix + Int64(offset), ptx.larger(self.row_bytes, offset) - offset])
        return located

    def _first_row(self, tile: Tile, k: Uint32) -> tuple[Int32, list[Boolean]]:
        """This thread's first row in a step, which may be negative, and whether its row in each pass is outside."""
        passes = self._passes
        offsets = range(0, self.traits.tile_k, passes.rows)
        if self.ends_with_group:
            first = passes.row_in_group(tile, k, self.traits.tile_k)
            return first, [Int32(k) - first > below for below in offsets]
        first = Int32(k + passes.thread_row())
        return first, [Int32(self.rows) - first <= below for below in offsets]

    def load(self, tile: Tile, located: list[Any], k: Uint32, stage: Uint32) -> None:
        passes, (distance, k) = self._passes, self._window(k)
        first_row, are_outside = self._first_row(tile, k)
        strips, strip_bytes = self.piece_extent // entries_across(self.bits), self.traits.tile_k * passes.row_bytes
        for piece, (column, bytes_left) in enumerate(located):
            first = column + distance + Int64(first_row) * Int64(self._pitch)
            for number, is_outside in enumerate(are_outside):
                source = ptx.row_address(first, number * passes.rows, self._pitch) if number else first
                destination = passes.destination(self._destination(stage), number * passes.rows)
                for strip in range(strips):
                    sm80.cp_async_or_zeros(
                        destination + (piece * strips + strip) * strip_bytes,
                        source + strip * passes.row_bytes,
                        is_outside=is_outside | (bytes_left <= strip * passes.row_bytes),
                    )
        self._arrive(stage)


def loader(traits: GemmTraits, operand: Operand) -> Loader:
    """On the host: the loader of an operand that has no row map."""
    matrix, window, bits = operand.matrices[0], operand.window, dtypes.bits(operand.dtype)
    second = None
    if isinstance(window, ConcatenatedK):
        second = _SecondMatrix(window.second.address - matrix.address, window.start)
    return (_KMajorLoader if traits.is_k_major(operand.role) else _MnMajorLoader)(
        traits,
        role=operand.role,
        bits=bits,
        piece_extent=operand.piece_extent,
        ends_with_group=isinstance(window, GroupK),
        goes_to_helper=operand.goes_to_helper,
        addresses=[each.address for each in operand.matrices],
        rows=Uint32(matrix.rows),
        row_bytes=Uint32(matrix.columns) * max(1, bits // 8),  # Values of 4 bits are stored as bytes.
        wider_pitch=None if operand.pitch is None else Uint32(operand.pitch) * (bits // 8),
        origins=operand.origins,
        second=second,
    )
