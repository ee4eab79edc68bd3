"""Writes a warp's results from registers to global memory, through its own epilogue buffers of 16 rows x 128 bytes.

Warps never wait for each other here. Where the result's rows are 16-byte aligned, a bulk store empties a buffer, if the
architecture has one. Otherwise the warp stores vectors. It shifts unaligned rows, so that those are aligned too.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Self

import cutlass
from cutlass import Boolean, Float32, Int64, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, pipeline
from jax_kernels.kernels.gemm.hardware import Descriptor
from jax_kernels.kernels.gemm.parts import Part, Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import (
    BUFFERS_PER_WARP,
    EPILOGUE_BUFFER_BYTES,
    ITEM_BYTES,
    ROW_BYTES,
    GemmTraits,
)
from jax_kernels.kernels.gemm.swizzle import swizzled

# A function that takes the numbers of a strip and of a group of 8 columns, and gives this thread's four results there.
Values = Callable[[int, int], list[Float32]]


@dataclasses.dataclass(frozen=True)
class Output(Part):
    """One result of a kernel. An epilogue may have several, and writes them one after another."""

    dtype: str
    width: int  # how many of its columns a tile gives
    rows_may_end_early: bool  # whether a tile's rows may end before the matrix does, which a bulk store ignores
    is_aligned: bool  # whether its rows are whole multiples of 16 bytes
    descriptor: Descriptor | None  # for bulk stores, or None if there are none; on the device, its address
    address: Int64
    m: Uint32
    n: Uint32
    adds: bool = False  # whether results are added to what is there
    # Whether a thread's two 16-bit results in 8 columns of a row are those `lane % 4` and 4 more, and not neighbours.
    is_interleaved: bool = False

    @classmethod
    def of(
        cls, traits: GemmTraits, out: Matrix, dtype: str, width: int, *, is_aligned: bool, adds: bool = False
    ) -> Self:
        """On the host: describes a result. `adds` needs float32 results in aligned rows."""
        bulk_stores = arch.hardware(traits).bulk_stores
        descriptor = bulk_stores.describe(out, dtype, adds=adds) if bulk_stores and is_aligned else None
        sizes = Uint32(out.rows), Uint32(out.columns)
        return cls(traits, dtype, width, traits.ragged == "rows", is_aligned, descriptor, out.address, *sizes, adds)

    def on_device(self) -> Self:
        return dataclasses.replace(self, descriptor=self.descriptor and self.descriptor.address())

    @property
    def _buffer_columns(self) -> int:
        return ROW_BYTES // ITEM_BYTES[self.dtype]

    def sections(self) -> list[tuple[int, int]]:
        """The strip and the first column of each section of a tile, which is as much as fills one buffer."""
        return list(itertools.product(range(self.traits.strips), range(0, self.width, self._buffer_columns)))

    def _in_column_order(self, words: list[Uint32]) -> list[Uint32]:
        if not self.is_interleaved:
            return words
        return [word for i in range(0, len(words), 2) for word in _with_neighbours(*words[i : i + 2])]

    def stage_columns(self, buffer: Uint32, words: list[Uint32], first: int) -> None:
        """Fills a buffer with the 64 columns from `first` on of a strip of this output's packed words."""
        stage_columns(self.traits, buffer, self._in_column_order(words[first // 4 :][:16]), 0)

    def _stage(self, buffer: Uint32, values: Values, strip: int, first: int) -> None:
        """Fills a buffer with a strip's results from column `first` on."""
        lane = ptx.lane()
        for square in range(self._buffer_columns // 16):
            results = [x for i in (0, 1) for x in values(strip, first // 8 + 2 * square + i)]
            if self.dtype != "float32":
                words = self._in_column_order(ptx.packed(self.dtype, results))
                arch.hardware(self.traits).stores.stage(buffer, 32 * square, words)
                continue
            for i in range(4):
                address = swizzled(buffer, lane // 4 + 8 * (i % 2), 64 * square + 32 * (i // 2) + 8 * (lane % 4))
                ptx.store_vector("shared", address, results[2 * i : 2 * i + 2])

    def write(self, tile: Tile, row: Uint32, values: Values, earlier: int = 0) -> None:
        """Writes a warp's rows, from `row` on.

        `earlier` is the number of outputs of the same shape and dtype that the warp has just written for this tile.
        """
        traits, sections = self.traits, self.sections()
        buffers = warp_buffers(traits)
        for sent, (strip, first) in enumerate(sections, earlier * len(sections)):
            buffer_number = sent if self.is_aligned else first // self._buffer_columns
            buffer = buffers + buffer_number % traits.buffers * EPILOGUE_BUFFER_BYTES
            if self.is_aligned and (sent == 0 or sent >= traits.buffers):
                # The last tile's stores have had a whole main loop to finish in.
                wait_for_buffers(traits, traits.buffers - 1 if sent else 0)
            self._stage(buffer, values, strip, first)
            _send(self, buffers, buffer, tile, row + 64 * strip, first)

    def write_section(self, tile: Tile, row: Uint32, number: int, words: list[list[Uint32]]) -> None:
        """Writes one of `sections` by itself, from each strip's packed words. The result's rows must be aligned."""
        strip, first = self.sections()[number]
        buffer = warp_buffers(self.traits) + number % BUFFERS_PER_WARP * EPILOGUE_BUFFER_BYTES
        wait_for_buffers(self.traits, BUFFERS_PER_WARP - 1 if number else 0)
        self.stage_columns(buffer, words[strip], first)
        _send(self, warp_buffers(self.traits), buffer, tile, row + 64 * strip, first)


def _with_neighbours(upper: Uint32, lower: Uint32) -> list[Uint32]:
    """Exchanges 16-bit results among four lanes, so that lane q has columns 2q and 2q + 1 in place of q and q + 4.

    It takes a word of each of the thread's two rows. A shuffle carries one column of both rows. In the first, the even
    lanes send their left column and the odd ones their right, so that every lane gets one that it needs.
    """
    lane, low_halves, high_halves = ptx.lane(), 0x5410, 0x7632
    source, swaps_halves = (lane & 28) + lane % 2 * 2 + lane // 2 % 2, ptx.select(lane % 4 < 2, Uint32(0), 0x4444)
    sent_first = ptx.select(lane % 2 == 0, Uint32(low_halves), high_halves)
    first = ptx.shuffle_from(ptx.permute_bytes(upper, lower, sent_first), source)
    second = ptx.shuffle_from(ptx.permute_bytes(upper, lower, sent_first ^ (low_halves ^ high_halves)), source ^ 1)
    return [ptx.permute_bytes(first, second, swaps_halves ^ halves) for halves in (low_halves, high_halves)]


def warp_buffers(traits: GemmTraits) -> Uint32:
    """The address of this warp's first epilogue buffer."""
    return pipeline.epilogue_memory(traits) + pipeline.consumer_warp() * (traits.buffers * EPILOGUE_BUFFER_BYTES)


def wait_for_buffers(traits: GemmTraits, pending: int) -> None:
    """Waits until all but the last `pending` buffers that this warp has sent may be written again."""
    arch.hardware(traits).stores.wait(pending)


def stage_columns(traits: GemmTraits, buffer: Uint32, words: list[Uint32], first: int) -> None:
    """Fills a buffer with the 64 columns from `first` on of a strip of packed 16-bit results."""
    for square in range(4):
        start = first // 4 + 4 * square
        arch.hardware(traits).stores.stage(buffer, 32 * square, words[start : start + 4])


def vector_rows(row: Uint32) -> list[Uint32]:
    """This lane's four rows from `row` on, where a warp moves a buffer in 16-byte vectors and 8 lanes share a row."""
    return [row + ptx.lane() // 8 + below for below in range(0, 16, 4)]


def _staged_address(buffers: Uint32, row: Uint32, offset: Uint32) -> Uint32:
    """The address of the byte at `offset` in a row of the tile, while its buffer is one of the last two."""
    return swizzled(buffers + offset // ROW_BYTES % BUFFERS_PER_WARP * EPILOGUE_BUFFER_BYTES, row, offset % ROW_BYTES)


def _unaligned_vector(buffers: Uint32, row: Uint32, offset: Uint32, item: int) -> list[Uint32]:
    """Reads the 16 bytes that start at any entry of a staged row."""
    words = [w for i in (0, 16) for w in ptx.load_vector("shared", _staged_address(buffers, row, (offset & -16) + i))]
    for distance in (2, 1):
        far = (offset & (4 * distance)) != 0
        words = [ptx.select(far, words[i + distance], words[i]) for i in range(4 + distance)]
    if item == 4:
        return words[:4]
    return [ptx.compute("shf.r.wrap.b32 $0, $1, $2, $3;", Uint32, *words[i : i + 2], offset * 8) for i in range(4)]


def _copy_element(buffers: Uint32, row: Uint32, address: Int64, offset: Uint32, item: int, when: Boolean) -> None:
    value = ptx.load("shared", _staged_address(buffers, row, offset), bits=8 * item)
    ptx.store("global", address + Int64(offset), value, bits=8 * item, when=when)


@cute.jit
def _copy_lines(out: Output, buffers: Uint32, tile: Tile, first_row: Uint32, buffer_number: int) -> None:
    """Writes the 128-byte line of each row that the strip's `buffer_number`-th buffer completes.

    Lines are aligned in global memory, so one straddles two buffers. Eight lanes write it, 16 bytes each;
    they also write the tile's first and last 8 elements singly, which covers any partial vector.
    """
    batch, column, item_bytes = tile.batch, tile.column, ITEM_BYTES[out.dtype]
    width = ptx.smaller(ptx.larger(out.n, column) - column, Uint32(out.width)) * item_bytes
    start, lane_in_row = buffer_number * ROW_BYTES, ptx.lane() % 8
    is_last = start + ROW_BYTES == out.width * item_bytes
    ptx.sync_warp()
    for group in cutlass.range(4, unroll=2):
        row = Uint32(group) * 4 + ptx.lane() // 8
        exists = first_row + row < tile.row_end
        element = (Int64(batch) * Int64(out.m) + Int64(first_row + row)) * Int64(out.n) + Int64(column)
        address = out.address + element * item_bytes
        for line in range_constexpr(2 if is_last else 1):
            offset = (start + line * ROW_BYTES) + lane_in_row * 16 - Uint32(address) % ROW_BYTES
            is_whole = exists & (offset < width) & (offset + 16 <= width)
            words = _unaligned_vector(buffers, row, offset, item_bytes)
            ptx.store_vector("global", address + Int64(offset), words, when=is_whole)
        if const_expr(buffer_number == 0):
            _copy_element(
                buffers, row, address, lane_in_row * item_bytes, item_bytes, exists & (lane_in_row * item_bytes < width)
            )
        if (width - 1) // ROW_BYTES == buffer_number:
            from_end = (lane_in_row + 1) * item_bytes
            _copy_element(buffers, row, address, width - from_end, item_bytes, exists & (from_end <= width))
    ptx.sync_warp()


def copy_vectors(out: Output, buffer: Uint32, tile: Tile, row: Uint32, first: int, destinations: list[Uint32]) -> None:
    """Writes each of a buffer's `vector_rows` to a given row of an unbatched result, whose rows must be aligned."""
    item = ITEM_BYTES[out.dtype]
    column = tile.column + first + ptx.lane() % 8 * (16 // item)
    ptx.sync_warp()
    lines = vector_rows(Uint32(0))
    vectors = [ptx.load_vector("shared", swizzled(buffer, line, ptx.lane() % 8 * 16)) for line in lines]

    def place(source: Uint32, destination: Uint32) -> tuple[Int64, Boolean]:
        address = out.address + (Int64(destination) * Int64(out.n) + Int64(column)) * item
        return address, (source < tile.row_end) & (column < out.n)

    if out.adds:  # All loads come first, so that they are in flight together.
        olds = [ptx.load_vector("global", x, Float32, when=y) for x, y in map(place, vector_rows(row), destinations)]
        vectors = [list(map(operator.add, x, ptx.widened("float32", y))) for x, y in zip(olds, vectors, strict=True)]
    for (address, exists), words in zip(map(place, vector_rows(row), destinations), vectors, strict=True):
        ptx.store_vector("global", address, words, when=exists)


def _member_of_batch(out: Output, batch: Uint32) -> Output:
    """One matrix of a batched result."""
    offset = Int64(batch) * Int64(out.m) * Int64(out.n) * ITEM_BYTES[out.dtype]
    return dataclasses.replace(out, address=out.address + offset)


def _send_in_bulk(out: Output, buffer: Uint32, tile: Tile, row: Uint32, first: int) -> None:
    coordinates = [tile.batch, row, tile.column + first]
    arch.bulk_stores(out.traits).send(buffer, out.descriptor, coordinates, adds=out.adds)


@cute.jit
def _send(out: Output, buffers: Uint32, buffer: Uint32, tile: Tile, row: Uint32, first: int) -> None:
    """Writes a full buffer to global memory. Its columns begin at `first` in the tile."""
    if const_expr(not out.is_aligned):
        _copy_lines(out, buffers, tile, row, first * ITEM_BYTES[out.dtype] // ROW_BYTES)
    elif const_expr(out.descriptor is None):
        copy_vectors(_member_of_batch(out, tile.batch), buffer, tile, row, first, vector_rows(row))
    elif const_expr(not out.rows_may_end_early):
        _send_in_bulk(out, buffer, tile, row, first)
    else:
        if row + 16 <= tile.row_end:
            _send_in_bulk(out, buffer, tile, row, first)
        else:
            copy_vectors(out, buffer, tile, row, first, vector_rows(row))
            arch.bulk_stores(out.traits).skip()
