"""The epilogue of a swapped tiling, in which a thread holds two columns of the result, and a quarter of their rows.

Where the results have 16 bits and their rows are aligned, each warp transposes squares of 16 x 16, side by side in its
warpgroup's epilogue buffer, and eight lanes write the 128 bytes of each row. Other results are written one by one,
which for float32 still fills whole 32-byte sectors.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Self

from cutlass import Boolean, Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, pipeline
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Gated, PreActivations, Terms, lane_columns
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, ROW_BYTES, SQUARE_BYTES, GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled
from jax_kernels.kernels.traced import Traced


@dataclasses.dataclass(frozen=True)
class DirectOutput(Traced):
    """A [batch, m, n] result that threads write with ordinary stores, and not with bulk stores."""

    dtype: str
    address: Int64
    m: Uint32
    n: Uint32

    @classmethod
    def of(cls, out: Matrix, dtype: str) -> Self:
        return cls(dtype, out.address, Uint32(out.rows), Uint32(out.columns))

    def address_of(self, batch: Uint32, row: Uint32, column: Uint32) -> Int64:
        element = (Int64(batch) * Int64(self.m) + Int64(row)) * Int64(self.n) + Int64(column)
        return self.address + element * ITEM_BYTES[self.dtype]

    def rows_below(self, address: Int64, rows: int) -> Int64:
        """The address of the entry that lies `rows` rows below the one at an address."""
        return address + Int64(self.n) * (rows * ITEM_BYTES[self.dtype])

    def write(self, address: Int64, value: Float32, when: Boolean) -> None:
        word = value if self.dtype == "float32" else ptx.packed(self.dtype, [value, value])[0]
        ptx.store("global", address, word, bits=8 * ITEM_BYTES[self.dtype], when=when)


class RowVectors:
    """Turns a strip's 16-bit results into vectors of 8 columns. A thread gets one in every 16th row, from `row` on.

    Where K is split, a strip's warps finish in different blocks, so each gets only the columns that it staged.
    """

    def __init__(self, traits: GemmTraits, tile: Tile, strip: int, n: Uint32) -> None:
        lane, warp = ptx.lane(), pipeline.consumer_warp() % 4
        self._traits, self._n, self._end = traits, n, ptx.smaller(tile.row_end, tile.row + traits.tile_m)
        if traits.split_k == 1:
            self._buffer_row, self._offset, self._sync = 4 * warp + lane // 8, lane % 8 * 16, pipeline.sync_consumer
        else:
            self._buffer_row, self._offset, self._sync = lane // 2, warp * 32 + lane % 2 * 16, ptx.sync_warp
        self.row = tile.row + self._buffer_row
        self.column = tile.column + pipeline.first_row(traits, strip) - 16 * warp + self._offset // 2
        self.offsets = range(0, traits.tile_m, 16)  # those of this thread's rows from its first

    def has_row(self, offset: int) -> Boolean:
        return self.row + offset < self._end

    def exists(self, offset: int) -> Boolean:
        return self.has_row(offset) & (self.column < self._n)

    def _load(self, square: Uint32) -> list[Uint32]:
        """Loads this thread's vector. Where columns are interleaved, a warp has staged its even ones first."""
        if not self._traits.interleaves_columns:
            return ptx.load_vector("shared", swizzled(square, self._buffer_row, self._offset))
        offset = self._offset // 32 * 32 + self._offset % 32 // 2
        even, odd = (
            ptx.load_vector("shared", swizzled(square, self._buffer_row, offset + x), words=2) for x in (0, 16)
        )
        return [ptx.permute_bytes(*pair, Uint32(x)) for pair in zip(even, odd, strict=True) for x in (0x5410, 0x7632)]

    def of(self, dtype: str, values: Callable[[int], list[Float32]]) -> Iterator[tuple[int, list[Uint32]]]:
        """Yields each vector with its row's offset. `values` gives this thread's four values in a group of 8 rows."""
        traits, stores = self._traits, arch.hardware(self._traits).stores
        buffer = pipeline.epilogue_memory(traits) + pipeline.consumer_warp() // 4 * (4 * traits.squares * SQUARE_BYTES)
        destination = stores.transposed_address(buffer, pipeline.consumer_warp() % 4 * 32)
        for first in range(0, len(self.offsets), traits.squares):
            offsets = self.offsets[first : first + traits.squares]
            groups = [min(offset // 8 + i, traits.tile_m // 8 - 1) for offset in offsets for i in (0, 1)]
            words = ptx.packed(dtype, [x for group in groups for x in values(group)])
            self._sync()
            for i in range(len(offsets)):
                stores.stage_transposed(destination + i * 16 * ROW_BYTES, words[4 * i : 4 * i + 4])
            self._sync()
            yield from zip(offsets, [self._load(buffer + i * 16 * ROW_BYTES) for i in range(len(offsets))], strict=True)


@dataclasses.dataclass(frozen=True)
class StoreTransposed(Epilogue):
    elementwise: Elementwise
    out: DirectOutput
    is_aligned: bool  # whether the result's rows are whole multiples of 16 bytes
    bias_stride: int = 1  # It is 2 where the gate's bias and up's are interleaved.

    @property
    def result_strips(self) -> int:
        """The number of a consumer's strips that give results. In a gated product, as many again hold up."""
        return self.traits.strips // 2 if isinstance(self.elementwise, Gated) else self.traits.strips

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        elementwise = self.elementwise
        rows = lane_columns(row, self.traits.tile_m)  # The result's rows are the accumulators' columns.
        columns = [
            tile.column + column
            for strip in range(self.result_strips)
            for column in pipeline.thread_rows(self.traits, strip)
        ]
        in_bias = [self.bias_stride * column for column in columns]
        vectors = (elementwise.a_scale, rows), (elementwise.b_scale, columns), (elementwise.bias, in_bias)
        terms = Terms(*(elementwise.fetch(tile, vector, positions) for vector, positions in vectors))
        if not (isinstance(elementwise, Gated) and elementwise.up_bias):
            return terms
        of_up = elementwise.fetch(tile, elementwise.up_bias, [x + elementwise.up_start for x in in_bias])
        return terms._replace(bias=[*terms.bias, *of_up])

    def pre_activations(self, accumulators: Accumulators, terms: Terms, strip: int, group: int) -> PreActivations:
        """The function's inputs for this thread's four results in a group of 8 rows."""
        gate_and_up = [x for registers in accumulators[strip :: self.result_strips] for x in registers]
        return self.elementwise.pre_activations(gate_and_up, terms, strip, group)

    def _values(self, accumulators: Accumulators, terms: Terms, strip: int, group: int) -> list[Float32]:
        return self.elementwise.activated(self.pre_activations(accumulators, terms, strip, group))

    def _write_elements(self, tile: Tile, accumulators: Accumulators, terms: Terms, strip: int) -> None:
        row = tile.row + 2 * (ptx.lane() % 4)
        columns = [tile.column + offset for offset in pipeline.thread_rows(self.traits, strip)]
        addresses = [self.out.address_of(tile.batch, row, column) for column in columns]
        for group in range(self.traits.tile_m // 8):
            for i, value in enumerate(self._values(accumulators, terms, strip, group)):
                row_offset = 8 * group + i % 2
                exists = (row + row_offset < tile.row_end) & (columns[i // 2] < self.out.n)
                self.out.write(self.out.rows_below(addresses[i // 2], row_offset), value, exists)

    def write_strip(self, tile: Tile, accumulators: Accumulators, terms: Terms, strip: int) -> None:
        if not self.is_aligned or self.out.dtype == "float32":
            self._write_elements(tile, accumulators, terms, strip)
            return
        vectors = RowVectors(self.traits, tile, strip, self.out.n)
        address = self.out.address_of(tile.batch, vectors.row, vectors.column)
        for offset, vector in vectors.of(self.out.dtype, functools.partial(self._values, accumulators, terms, strip)):
            ptx.store_vector("global", self.out.rows_below(address, offset), vector, when=vectors.exists(offset))

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        terms = self.elementwise.terms_for_tile(tile, prefetched)
        for strip in range(self.result_strips):
            self.write_strip(tile, accumulators, terms, strip)
