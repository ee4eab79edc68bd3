"""Writes a warp's results from registers to global memory, through its own slabs of 16 rows x 128 bytes.

Warps never wait for each other here. Where the result's rows are 16-byte aligned, TMA empties a slab. Elsewhere the
warp does it, and shifts each row so that its stores are aligned all the same.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Self

import cutlass
from cutlass import Boolean, Float32, Int64, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.arch.sm90 import tensor_maps
from jax_kernels.kernels.gemm.parts import Part, Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import (
    BUFFERS_PER_WARP,
    EPILOGUE_BUFFER_BYTES,
    ITEM_BYTES,
    ROW_BYTES,
    GemmTraits,
)
from jax_kernels.kernels.gemm.sm90 import instructions

# From a strip and a group of 8 columns, this thread's four results there.
Values = Callable[[int, int], list[Float32]]


@dataclasses.dataclass(frozen=True)
class Output(Part):
    """One result of a kernel. An epilogue may have several, and writes them one after another."""

    dtype: str
    width: int  # how many of its columns a tile gives
    ends_inside: bool  # whether a tile's rows may end before the one matrix does, where TMA would not stop
    tensor_map: tensor_maps.TensorMap | None  # On the device, this is its address.
    address: Int64
    m: Uint32
    n: Uint32
    adds: bool = False  # whether TMA adds to what is there

    @classmethod
    def of(
        cls, traits: GemmTraits, out: Matrix, dtype: str, width: int, is_aligned: bool, ends_inside: bool = False
    ) -> Self:
        tensor_map = tensor_maps.describe(out, dtype, 16) if is_aligned else None
        return cls(traits, dtype, width, ends_inside, tensor_map, out.address, Uint32(out.rows), Uint32(out.columns))

    @classmethod
    def adding_to(cls, traits: GemmTraits, out: Matrix, width: int) -> Self:
        """For float32 in aligned rows."""
        tensor_map = tensor_maps.describe(out, "float32", 16, adds=True)
        return cls(
            traits, "float32", width, False, tensor_map, out.address, Uint32(out.rows), Uint32(out.columns), True
        )

    def on_device(self) -> Self:
        return dataclasses.replace(self, tensor_map=self.tensor_map and self.tensor_map.address())

    def buffers(self) -> list[tuple[int, int]]:
        """The strip and the first column of each."""
        return list(
            itertools.product(range(self.traits.strips), range(0, self.width, ROW_BYTES // ITEM_BYTES[self.dtype]))
        )

    def _fill(self, buffer: Uint32, values: Values, strip: int, first: int) -> None:
        for pair in range(ROW_BYTES // ITEM_BYTES[self.dtype] // 16):
            _stage(self.dtype, buffer, pair, [x for i in (0, 1) for x in values(strip, first // 8 + 2 * pair + i)])

    def write(self, tile: Tile, row: Uint32, values: Values, earlier: int = 0) -> None:
        """`row` is the warp's first. It has just written `earlier` results like this one for the same tile."""
        columns, has_map = ROW_BYTES // ITEM_BYTES[self.dtype], self.tensor_map is not None
        buffers, places = warp_buffers(self.traits), self.buffers()
        for sent, (strip, first) in enumerate(places, earlier * len(places)):
            buffer = buffers + (sent if has_map else first // columns) % self.traits.buffers * EPILOGUE_BUFFER_BYTES
            if has_map and (sent == 0 or sent >= self.traits.buffers):
                # The last tile's stores have had a whole main loop to finish in.
                instructions.wait_for_stores(self.traits.buffers - 1 if sent else 0)
            self._fill(buffer, values, strip, first)
            _send(self, buffers, buffer, tile, row + 64 * strip, first)

    def write_buffer(self, tile: Tile, row: Uint32, number: int, words: list[list[Uint32]]) -> None:
        """Writes one of `slabs` by itself, from each strip's packed words. The result has a tensor map."""
        (strip, first), buffer = (
            self.buffers()[number],
            warp_buffers(self.traits) + number % BUFFERS_PER_WARP * EPILOGUE_BUFFER_BYTES,
        )
        instructions.wait_for_stores(BUFFERS_PER_WARP - 1 if number else 0)
        stage_columns(buffer, words[strip], first)
        _send(self, warp_buffers(self.traits), buffer, tile, row + 64 * strip, first)


def vector_rows(row: Uint32) -> list[Uint32]:
    """Where a warp moves a slab in vectors of 16 bytes, eight lanes share a row. These are this lane's four rows."""
    return [row + ptx.lane() // 8 + below for below in range(0, 16, 4)]


def warp_buffers(traits: GemmTraits) -> Uint32:
    return pipeline.staging(traits) + pipeline.consumer_warp() * (traits.buffers * EPILOGUE_BUFFER_BYTES)


def packed(dtype: str, values: list[Float32]) -> list[Uint32]:
    """Rounds values to 16 bits, two to a word."""
    convert = f"cvt.rn.{instructions.PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
    return [ptx.compute(convert, Uint32, *values[i : i + 2]) for i in range(0, len(values), 2)]


def swizzled(buffer: Uint32, row: Uint32 | int, offset: Uint32) -> Uint32:
    return buffer + row * ROW_BYTES + (offset ^ ((row & 7) << 4))


def swizzled_half(tile: Uint32, row: Uint32, offset: Uint32) -> Uint32:
    """The same in rows of 64 bytes."""
    return tile + row * (ROW_BYTES // 2) + (offset ^ ((row & 6) << 3))


def _stage(dtype: str, buffer: Uint32, pair: int, values: list[Float32]) -> None:
    """Writes the `pair`-th 16 columns of a slab."""
    lane = ptx.lane()
    if dtype == "float32":
        for i in range(4):
            address = swizzled(buffer, lane // 4 + 8 * (i % 2), 64 * pair + 32 * (i // 2) + 8 * (lane % 4))
            ptx.store_vector("shared", address, values[2 * i : 2 * i + 2])
        return
    _stage_packed(buffer, pair, packed(dtype, values))


def _stage_packed(buffer: Uint32, pair: int, words: list[Uint32]) -> None:
    address = swizzled(buffer, ptx.lane() % 16, 32 * pair + 16 * (ptx.lane() // 16))
    ptx.asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {ptx.registers(1, 4)};", [], address, *words)


def stage_columns(buffer: Uint32, words: list[Uint32], first: int) -> None:
    """Fills a slab with 64 columns of a packed strip."""
    for pair in range(4):
        _stage_packed(buffer, pair, words[first // 4 + 4 * pair :][:4])


def _staged(buffers: Uint32, row: Uint32, offset: Uint32) -> Uint32:
    """Where the byte at `offset` in a row of the tile is, while its slab is one of the last two."""
    return swizzled(buffers + offset // ROW_BYTES % BUFFERS_PER_WARP * EPILOGUE_BUFFER_BYTES, row, offset % ROW_BYTES)


def _unaligned_vector(buffers: Uint32, row: Uint32, offset: Uint32, item: int) -> list[Uint32]:
    words = [w for i in (0, 16) for w in ptx.load_vector("shared", _staged(buffers, row, (offset & -16) + i))]
    for distance in (2, 1):
        far = (offset & (4 * distance)) != 0
        words = [ptx.select(far, words[i + distance], words[i]) for i in range(4 + distance)]
    if item == 4:
        return words[:4]
    return [ptx.compute("shf.r.wrap.b32 $0, $1, $2, $3;", Uint32, *words[i : i + 2], offset * 8) for i in range(4)]


def _copy_element(buffers: Uint32, row: Uint32, address: Int64, offset: Uint32, item: int, when: Boolean) -> None:
    value = ptx.load("shared", _staged(buffers, row, offset), bits=8 * item)
    ptx.store("global", address + Int64(offset), value, bits=8 * item, when=when)


@cute.jit
def _copy_lines(out: Output, buffers: Uint32, tile: Tile, first_row: Uint32, staged: int) -> None:
    """Writes the 128-byte line of each row that slab number `staged` of the strip completes.

    Lines are aligned in global memory, so one straddles two slabs. Eight lanes write it, 16 bytes each;
    they also write the tile's first and last 8 elements singly, which covers any partial vector.
    """
    batch, column, item = tile.batch, tile.column, ITEM_BYTES[out.dtype]
    width = ptx.smaller(ptx.larger(out.n, column) - column, Uint32(out.width)) * item
    start, member = staged * ROW_BYTES, ptx.lane() % 8
    is_last = start + ROW_BYTES == out.width * item
    ptx.sync_warp()
    for group in cutlass.range(4, unroll=2):
        row = Uint32(group) * 4 + ptx.lane() // 8
        exists = first_row + row < tile.row_end
        element = (Int64(batch) * Int64(out.m) + Int64(first_row + row)) * Int64(out.n) + Int64(column)
        address = out.address + element * item
        for line in range_constexpr(1 + is_last):
            offset = (start + line * ROW_BYTES) + member * 16 - Uint32(address) % ROW_BYTES
            whole = exists & (offset < width) & (offset + 16 <= width)
            words = _unaligned_vector(buffers, row, offset, item)
            ptx.store_vector("global", address + Int64(offset), words, when=whole)
        if const_expr(staged == 0):
            _copy_element(buffers, row, address, member * item, item, exists & (member * item < width))
        if (width - 1) // ROW_BYTES == staged:
            from_end = (member + 1) * item
            _copy_element(buffers, row, address, width - from_end, item, exists & (from_end <= width))
    ptx.sync_warp()


def copy_vectors(out: Output, buffer: Uint32, tile: Tile, row: Uint32, first: int, destinations: list[Uint32]) -> None:
    """Writes each of a slab's `vector_rows` to a row of the one matrix, whose rows must be aligned."""
    item = ITEM_BYTES[out.dtype]
    column = tile.column + first + ptx.lane() % 8 * (16 // item)
    ptx.sync_warp()
    vectors = [
        ptx.load_vector("shared", swizzled(buffer, line, ptx.lane() % 8 * 16)) for line in vector_rows(Uint32(0))
    ]
    for own, destination, words in zip(vector_rows(row), destinations, vectors, strict=True):
        address = out.address + (Int64(destination) * Int64(out.n) + Int64(column)) * item
        ptx.store_vector("global", address, words, when=(own < tile.row_end) & (column < out.n))


@cute.jit
def _send(out: Output, buffers: Uint32, buffer: Uint32, tile: Tile, row: Uint32, first: int) -> None:
    """Empties the slab whose columns begin at `first` in the tile."""
    staged = first * ITEM_BYTES[out.dtype] // ROW_BYTES
    if const_expr(out.tensor_map is None):
        _copy_lines(out, buffers, tile, row, staged)
    elif const_expr(not out.ends_inside):
        instructions.store_box(buffer, out.tensor_map, [tile.batch, row, tile.column + first], out.adds)
    else:
        if row + 16 <= tile.row_end:
            instructions.store_box(buffer, out.tensor_map, [tile.batch, row, tile.column + first])
        else:
            copy_vectors(out, buffer, tile, row, first, vector_rows(row))
            instructions.count_store()
