"""How a database's rows lie in memory, where they are not dense rows of whole multiples of 16 bytes."""

import math
from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.runtime.dtypes import bits
from jax_kernels.runtime.launch import Pointer
from jax_kernels.runtime.tunable import Array


class RowLayout(NamedTuple):
    """The length of a database's rows, and the distance from one row to the next, both in entries.

    If they differ, the kernel's input is [1, 1, the span from the first entry to the last].
    """

    width: int
    pitch: int


class Database(NamedTuple):
    """The rows that a kernel searches, whatever the shape of the input that holds them."""

    batch: int
    rows: int
    width: int
    pitch: int
    dtype: str

    @classmethod
    def of(cls, x: Array, layout: RowLayout | None) -> "Database":
        """Describes a kernel's input."""
        batch, rows, width = x.shape
        if layout is None or layout.width == layout.pitch:
            return cls(batch, rows, width, width, x.dtype)
        return cls(1, (width - layout.width) // layout.pitch + 1, *layout, x.dtype)

    @property
    def alignment(self) -> int:
        """The most bytes, up to 16, of which the rows' length and their pitch are both multiples."""
        return math.gcd(16, *(entries * bits(self.dtype) // 8 for entries in (self.width, self.pitch)))

    def matrix(self, buffer: int) -> Matrix:
        return Matrix(Pointer(buffer), self.batch, self.rows, self.width)
