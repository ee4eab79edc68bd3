"""The epilogue of a swapped tiling, in which a thread holds two columns of the result, and a quarter of their rows.

Where the results have 16 bits and their rows are aligned, each warp transposes squares of 16 x 16, side
by side in its warpgroup's epilogue buffer, and eight lanes write the 128 bytes of each row. Other results are written
one by one, which for float32 still fills whole 32-byte sectors.
"""

import dataclasses
from typing import Self

from cutlass import Boolean, Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, pipeline
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Gated, Terms
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, ROW_BYTES, SQUARE_BYTES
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


@dataclasses.dataclass(frozen=True)
class StoreTransposed(Epilogue):
    elementwise: Elementwise
    out: DirectOutput
    is_aligned: bool  # whether the result's rows are whole multiples of 16 bytes
    bias_stride: int = 1  # It is 2 where the gate's bias and up's are interleaved.

    @property
    def _result_strips(self) -> int:
        """The number of a consumer's strips that give results. In a gated product, as many again hold up."""
        return self.traits.strips // (1 + isinstance(self.elementwise, Gated))

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        elementwise = self.elementwise
        rows = [row + 2 * ptx.lane() + first + i for first in range(0, self.traits.tile_m, 64) for i in (0, 1)]
        columns = [
            tile.column + column
            for strip in range(self._result_strips)
            for column in pipeline.thread_rows(self.traits, strip)
        ]
        in_bias = [self.bias_stride * column for column in columns]
        vectors = (elementwise.a_scale, rows), (elementwise.b_scale, columns), (elementwise.bias, in_bias)
        terms = Terms(*(elementwise.fetch(tile, vector, positions) for vector, positions in vectors))
        if not (isinstance(elementwise, Gated) and elementwise.up_bias):
            return terms
        of_up = elementwise.fetch(tile, elementwise.up_bias, [x + elementwise.up_start for x in in_bias])
        return terms._replace(bias=[*terms.bias, *of_up])

    def _values(self, accumulators: Accumulators, terms: Terms, strip: int, group: int) -> list[Float32]:
        """This thread's four results in a group of 8 rows."""
        gate_and_up = [x for registers in accumulators[strip :: self._result_strips] for x in registers]
        return self.elementwise.apply(gate_and_up, terms, strip, group)

    def _write_elements(self, tile: Tile, accumulators: Accumulators, terms: Terms, strip: int) -> None:
        row, columns = (
            tile.row + 2 * (ptx.lane() % 4),
            [tile.column + offset for offset in pipeline.thread_rows(self.traits, strip)],
        )
        addresses = [self.out.address_of(tile.batch, row, column) for column in columns]
        for group in range(self.traits.tile_m // 8):
            for i, value in enumerate(self._values(accumulators, terms, strip, group)):
                row_offset = 8 * group + i % 2
                exists = (row + row_offset < tile.row_end) & (columns[i // 2] < self.out.n)
                self.out.write(self.out.rows_below(addresses[i // 2], row_offset), value, exists)

    def _write_squares(self, tile: Tile, accumulators: Accumulators, terms: Terms, strip: int) -> None:
        traits, lane, warp, last_group = (
            self.traits,
            ptx.lane(),
            pipeline.consumer_warp() % 4,
            self.traits.tile_m // 8 - 1,
        )
        buffer = pipeline.epilogue_memory(traits) + pipeline.consumer_warp() // 4 * (4 * traits.squares * SQUARE_BYTES)
        stores = arch.hardware(traits).stores
        destination = stores.transposed_address(buffer, warp * 32)
        # Where K is split, a strip's warps finish in different blocks, so each writes only the columns that it staged.
        warps_share_rows = traits.split_k == 1
        buffer_row, offset = (
            (4 * warp + lane // 8, lane % 8 * 16) if warps_share_rows else (lane // 2, warp * 32 + lane % 2 * 16)
        )
        sync, source = (
            pipeline.sync_consumer if warps_share_rows else ptx.sync_warp,
            swizzled(buffer, buffer_row, offset),
        )
        row, column = tile.row + buffer_row, tile.column + pipeline.first_row(traits, strip) - 16 * warp + offset // 2
        address, end = self.out.address_of(tile.batch, row, column), ptx.smaller(tile.row_end, tile.row + traits.tile_m)
        for first in range(0, traits.tile_m, 16 * traits.squares):
            row_offsets = range(first, min(first + 16 * traits.squares, traits.tile_m), 16)
            groups = [min(row_offset // 8 + i, last_group) for row_offset in row_offsets for i in (0, 1)]
            words = ptx.packed(self.out.dtype, [x for g in groups for x in self._values(accumulators, terms, strip, g)])
            sync()
            for i in range(len(row_offsets)):
                stores.stage_transposed(destination + i * 16 * ROW_BYTES, words[4 * i : 4 * i + 4])
            sync()
            vectors = [ptx.load_vector("shared", source + i * 16 * ROW_BYTES) for i in range(len(row_offsets))]
            for row_offset, vector in zip(row_offsets, vectors, strict=True):
                exists = (row + row_offset < end) & (column < self.out.n)
                ptx.store_vector("global", self.out.rows_below(address, row_offset), vector, when=exists)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        writes_squares = self.is_aligned and self.out.dtype != "float32" and not self.traits.interleaves_columns
        terms = self.elementwise.terms_for_tile(tile, prefetched)
        for strip in range(self._result_strips):
            (self._write_squares if writes_squares else self._write_elements)(tile, accumulators, terms, strip)
