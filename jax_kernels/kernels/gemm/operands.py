"""The description of a GEMM's operand: its matrices, where a tile starts in them, and how K and its rows are mapped.

It says what to copy and not how. `arch.hardware(traits).loader` gives the part that carries it out.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from cutlass import Int64, Uint32

from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm.parts import Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.traced import Traced

Role = Literal["a", "b"]


@dataclasses.dataclass(frozen=True)
class Origins(Traced):
    """Says where a tile's pieces start. A tile is one or more pieces of equal extent, which lie side by side."""

    def starts(self, tile: Tile, corner: Uint32, pieces: int) -> list[Uint32]:
        """Gives each piece's first row of `a` or first column of `b`. `corner` is the tile's first row or column."""
        return [corner] * pieces


@dataclasses.dataclass(frozen=True)
class GateAndUp(Origins):
    """The origins of a gated product's two pieces, the gate's columns and up's, which may lie in one matrix."""

    up_offset: Uint32  # how many columns after the gate's those of up begin, or 0 if up has its own matrix

    def starts(self, tile: Tile, corner: Uint32, pieces: int) -> list[Uint32]:
        return [corner, corner + self.up_offset] if pieces == 2 else [corner]


class InterleavedColumns(Origins):
    """The origin of a gated product's one piece, in which the gate's columns and up's alternate."""

    def starts(self, tile: Tile, corner: Uint32, pieces: int) -> list[Uint32]:
        return [2 * corner]


class FirstRow(Origins):
    """The origin of an `a` whose few rows all tiles share, wherever their results go."""

    def starts(self, tile: Tile, corner: Uint32, pieces: int) -> list[Uint32]:
        return [Uint32(0)]


class WholeK(NamedTuple):
    """The window along K of an ordinary product. Past the end of the matrix, the operand is zero."""


class GroupK(NamedTuple):
    """A window that ends with the tile's group, at `Tile.k_end`.

    A group's last step may be short. Its zeros then come first, and the rows that remain last, in both operands.
    """


class ConcatenatedK(NamedTuple):
    """A window that runs on from the operand's one matrix into a second of the same shape."""

    second: Matrix
    start: Uint32  # the position along K at which the second begins, which is a whole number of steps


Window = WholeK | GroupK | ConcatenatedK


@dataclasses.dataclass(frozen=True)
class RowMap(Traced):
    """Row i of the operand is row `entries[i] // per_row` of its matrix, which has under 64 GB."""

    entries: Int64  # the address of an int32 for each row
    per_row: Divisor


@dataclasses.dataclass(frozen=True)
class Operand:
    """One operand of a product, on the host.

    Attributes:
      role: which of the two it is. That settles its tile's extent, and whether K is its contiguous axis.
      dtype: the type that it is stored in.
      matrices: the matrix of each piece of a tile, or one for all pieces.
      piece_extent: how many rows of `a`, or columns of `b`, one piece has.
      origins: where the pieces start.
      window: which positions along K hold its entries.
      row_map: where each of its rows is stored, if they are gathered.
      pitch: the number of entries from one row of its matrices to the next, if that is more than a row has.
      goes_to_helper: whether it is copied behind the stage's tiles, for a helper to convert into the operand's tile.
    """

    role: Role
    dtype: str
    matrices: Sequence[Matrix]
    piece_extent: int
    origins: Origins = dataclasses.field(default_factory=Origins)
    window: Window = dataclasses.field(default_factory=WholeK)
    row_map: RowMap | None = None
    pitch: Int64 | None = None
    goes_to_helper: bool = False

    @classmethod
    def a(cls, traits: GemmTraits, matrix: Matrix) -> Self:
        return cls("a", traits.a_dtype, [matrix], traits.tile_m, window=_default_window(traits))

    @classmethod
    def b(cls, traits: GemmTraits, *matrices: Matrix) -> Self:
        """The operand `b`, whose tile has an equal number of columns from each of the matrices."""
        return cls("b", traits.b_dtype, matrices, traits.tile_n // len(matrices), window=_default_window(traits))

    def starting_at(self, origins: Origins) -> Self:
        return dataclasses.replace(self, origins=origins)

    def gathered(self, entries: Int64, per_row: Uint32) -> Self:
        return dataclasses.replace(self, row_map=RowMap(entries, Divisor.of(per_row)))

    def continued_in(self, address: Int64, start: Uint32) -> Self:
        """This operand, followed along K from `start` on by the matrix of the same shape that is at an address."""
        return dataclasses.replace(self, window=ConcatenatedK(self.matrices[0]._replace(address=address), start))


def _default_window(traits: GemmTraits) -> Window:
    return GroupK() if traits.ragged == "k" else WholeK()
