"""Reads a row of logits in 16-byte vectors, as float32. NaN, and all that lies past the row's end, is read as -inf.

Vectors are counted from the row's start, wherever that is in memory. So a lane meets the same entries, and adds them in
the same order, whatever the row's place in the batch is. A row that is not aligned is read entry by entry.
"""

import functools
from typing import NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows
from jax_kernels.runtime import dtypes

_MINUS_INFINITY = {"float32": 0xFF800000, "bfloat16": 0xFF80, "float16": 0xFC00}


class Row(NamedTuple):
    """A row of logits in global memory. It is also a `VectorSource` (top_k/sources.py)."""

    address: Int64
    length: Uint32
    dtype: str

    @property
    def elements_per_vector(self) -> int:
        return rows.elements_per_vector(dtypes.bits(self.dtype))

    @property
    def items(self) -> Uint32:
        """The number of vectors in the row."""
        return (self.length + (self.elements_per_vector - 1)) // self.elements_per_vector

    def fetch(self, items: list[Uint32], bits: int) -> list[tuple[list[Uint32], Uint32]]:
        return list(zip(load(self, items), [item * self.elements_per_vector for item in items], strict=True))

    def keys(self, words: list[Uint32], bits: int) -> list[Uint32]:
        return list(map(ptx.key_of, widened(self, words)))


def widened(row: Row, words: list[Uint32]) -> list[Float32]:
    """Converts loaded words to float32 logits, with -inf in place of NaN."""
    return [ptx.float_maximum(x, Float32(float("-inf"))) for x in ptx.widened(row.dtype, words)]


def _load_entries(row: Row, first: Uint32, count: int) -> list[Uint32]:
    """Loads the bits of `count` consecutive entries, one at a time. An entry past the row's end gives those of -inf."""
    bits, minus_infinity = dtypes.bits(row.dtype), _MINUS_INFINITY[row.dtype]
    address = row.address + Int64(first) * (bits // 8)
    return [
        ptx.load("global.nc", address + i * bits // 8, bits=bits, when=first + i < row.length, otherwise=minus_infinity)
        for i in range(count)
    ]


def load_entry(row: Row, index: Uint32) -> Float32:
    return widened(row, _load_entries(row, index, 1))[0]


def _load_by_entries(row: Row, vector: Uint32) -> list[Uint32]:
    entries = _load_entries(row, vector * row.elements_per_vector, row.elements_per_vector)
    return entries if row.elements_per_vector == 4 else [entries[i] | (entries[i + 1] << 16) for i in range(0, 8, 2)]


@cute.jit
def _load(address: Int64, length: Uint32, vectors: list[Uint32], dtype: str) -> list[list[Uint32]]:
    loaded, size = [[Uint32(0)] * 4 for _ in vectors], rows.elements_per_vector(dtypes.bits(dtype))
    passes_end = functools.reduce(Boolean.__or__, [(vector + 1) * size > length for vector in vectors])
    if ((Uint32(address) & 15) == 0) & ~passes_end:
        loaded = [ptx.load_vector(rows.STREAMING_GLOBAL, address + Int64(vector) * 16) for vector in vectors]
    else:
        loaded = [_load_by_entries(Row(address, length, dtype), vector) for vector in vectors]
    return loaded


def load(row: Row, vectors: list[Uint32]) -> list[list[Uint32]]:
    """Loads the four words of each of these vectors, with all loads in flight together."""
    return _load(row.address, row.length, vectors, row.dtype)
