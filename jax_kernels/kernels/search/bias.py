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

# A warp's load takes 32 bytes from each of 8 rows, and its next loads take what follows them.
_SPACE = "global.nc.L2::128B"


@dataclasses.dataclass(frozen=True)
class Bias(Traced):
    dtype: str
    address: Int64
    length: Uint32
    rows: Int64
    each: Divisor  # how many queries in a run take one row, if `rows` is null

    @classmethod
    def of(cls, given: BiasTable, dtype: str | None, queries: Int64) -> Self | None:
        if not dtype:
            return None
        each = Divisor.of(Uint32(queries // given.count))
        return cls(dtype, given.address, Uint32(given.length), given.rows, each)

    @property
    def item(self) -> int:
        return ITEM_BYTES.get(self.dtype, 1)

    def row_of(self, query: Uint32) -> Int64:
        """The address of a query's row."""
        row = ptx.load(
            "global.nc", self.rows + Int64(query) * 4, when=self.rows != 0, otherwise=self.each.divide(query)[0]
        )
        return self.address + Int64(row) * Int64(self.length) * self.item

    def fetch(self, row: Int64, column: Uint32, offset: int = 0) -> Uint32:
        """The raw bits of one entry, or zero past the end of the row."""
        address = row + Int64(column) * self.item + offset * self.item
        return ptx.load(_SPACE, address, bits=8 * self.item, when=column + offset < self.length)

    def fetch_pair(self, row: Int64, column: Uint32, offset: int, *, is_aligned: bool = False) -> list[Uint32]:
        """The same for an even column and the next. They take one load if the length is even."""
        if not is_aligned:
            return [self.fetch(row, column, offset + i) for i in (0, 1)]
        address, exists = row + Int64(column) * self.item + offset * self.item, column + offset < self.length
        if self.item == 4:
            return ptx.load_vector(_SPACE, address, words=2, when=exists)
        return [ptx.load(_SPACE, address, bits=16 * self.item, when=exists)]

    def value(self, bits: Uint32) -> Float32:
        if self.dtype == "bool":
            return ptx.select(bits & 0xFF != 0, Float32(0), -math.inf)
        return ptx.reinterpreted(bits, Float32) if self.item == 4 else ptx.unpacked(self.dtype, [bits])[0]

    def pair(self, words: list[Uint32]) -> list[Float32]:
        return list(map(self.value, words if len(words) == 2 else [words[0], words[0] >> 8 * self.item]))

    def added(self, score: Float32, value: Float32) -> Float32:
        return ptx.select(is_filtered(value), value, score if self.dtype == "bool" else score + value)


def is_filtered(value: Float32) -> Boolean:
    return value == -math.inf
