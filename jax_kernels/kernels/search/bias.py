"""A search's bias, as every kernel reads it. A boolean one is a mask: true stands for 0, and false for -inf."""

import dataclasses
import math
from typing import Self

from cutlass import Boolean, Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.search.planning.arguments import BiasTable
from jax_kernels.kernels.traced import Traced

# A warp's load takes 32 bytes from each of 8 rows, and its next loads take what follows them, so L2 prefetches that.
_GLOBAL_WITH_PREFETCH = "global.nc.L2::128B"


@dataclasses.dataclass(frozen=True)
class Bias(Traced):
    """A matrix in global memory with a column for each row of the database. Each query takes one of its rows."""

    dtype: str
    address: Int64
    length: Uint32  # the number of entries in a row
    row_numbers: Int64  # the address of an int32 for each query, which says what row it takes; or null
    queries_per_row: Divisor  # If `row_numbers` is null, this many consecutive queries take each row.

    @classmethod
    def of(cls, table: BiasTable, dtype: str | None, queries: Int64) -> Self | None:
        """On the host: gives the bias of a launch with so many queries, or None if it has no bias."""
        if not dtype:
            return None
        queries_per_row = Divisor.of(Uint32(queries // table.count))
        return cls(dtype, table.address, Uint32(table.length), table.rows, queries_per_row)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES.get(self.dtype, 1)

    def row_address(self, query: Uint32) -> Int64:
        """The address of the row of the bias that a query takes."""
        row = ptx.load(
            "global.nc",
            self.row_numbers + Int64(query) * 4,
            when=self.row_numbers != 0,
            otherwise=self.queries_per_row.divide(query)[0],
        )
        return self.address + Int64(row) * Int64(self.length) * self.item_bytes

    def fetch(self, row: Int64, column: Uint32, offset: int = 0) -> Uint32:
        """Loads the raw bits of entry `column + offset` of the row at an address, or zero past the row's end."""
        address = row + Int64(column) * self.item_bytes + offset * self.item_bytes
        return ptx.load(_GLOBAL_WITH_PREFETCH, address, bits=8 * self.item_bytes, when=column + offset < self.length)

    def fetch_pair(self, row: Int64, column: Uint32, offset: int, *, is_aligned: bool = False) -> list[Uint32]:
        """Loads the raw bits of two neighbouring entries, of which the first is in the even column `column + offset`.

        `is_aligned` promises that the rows have an even length, and the pair then takes one load.
        """
        if not is_aligned:
            return [self.fetch(row, column, offset + i) for i in (0, 1)]
        address = row + Int64(column) * self.item_bytes + offset * self.item_bytes
        exists = column + offset < self.length
        if self.item_bytes == 4:
            return ptx.load_vector(_GLOBAL_WITH_PREFETCH, address, words=2, when=exists)
        return [ptx.load(_GLOBAL_WITH_PREFETCH, address, bits=16 * self.item_bytes, when=exists)]

    def to_float(self, bits: Uint32) -> Float32:
        """Converts the bits that `fetch` gave to the value that is added to a score."""
        if self.dtype == "bool":
            return ptx.select(bits & 0xFF != 0, Float32(0), -math.inf)
        return ptx.bitcast(bits, Float32) if self.item_bytes == 4 else ptx.unpacked(self.dtype, [bits])[0]

    def pair_to_floats(self, words: list[Uint32]) -> list[Float32]:
        """Converts the words that `fetch_pair` gave, which may be one word that holds both entries, to two values."""
        if len(words) == 1:
            words = [words[0], words[0] >> 8 * self.item_bytes]
        return [self.to_float(word) for word in words]

    def add_to(self, score: Float32, value: Float32) -> Float32:
        """Adds a value of the bias to a score. A value of -inf gives -inf, even if the score is NaN or inf."""
        return ptx.select(is_filtered(value), value, score if self.dtype == "bool" else score + value)


def is_filtered(value: Float32) -> Boolean:
    """Whether a value of the bias masks its row of the database out."""
    return value == -math.inf
