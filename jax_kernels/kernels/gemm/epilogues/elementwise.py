"""What is done to each accumulator by itself: scales, bias and activation, all in float32."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from cutlass import Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.activations import activate
from jax_kernels.kernels.gemm.parts import Part, Tile
from jax_kernels.kernels.gemm.planning import arguments
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.traced import Traced


@dataclasses.dataclass(frozen=True)
class Vector(Traced):
    dtype: str
    address: Int64
    batch: Uint32
    length: Uint32
    value: Uint32 | None  # what it holds if its address is null, where it may be passed by value

    @classmethod
    def of(cls, given: arguments.Vector, dtype: str | None, *, is_scale: bool = False) -> Self | None:
        value = Uint32(given.value) if is_scale and dtype == "float32" else None
        return cls(dtype, given.address, Uint32(given.batch), Uint32(given.length), value) if dtype else None

    def fetch(self, batch: Uint32, positions: Iterable[Uint32]) -> list[Uint32]:
        """The raw bits at some positions. One past the end reads the last entry, which also serves to broadcast."""
        first, item = Int64(batch) * Int64(self.length), ITEM_BYTES[self.dtype]
        places = [first + Int64(ptx.smaller(position, self.length - 1)) for position in positions]
        when = None if self.value is None else self.address != 0
        return [
            ptx.load("global.nc", self.address + place * item, bits=8 * item, when=when, otherwise=self.value)
            for place in places
        ]

    def to_float(self, bits: Uint32) -> Float32:
        if self.dtype == "float16":
            return ptx.compute("{ .reg .b16 h; cvt.u16.u32 h, $1; cvt.f32.f16 $0, h; }", Float32, bits)
        return ptx.compute("mov.b32 $0, $1;", Float32, bits << 16 if self.dtype == "bfloat16" else bits)

    def column_pair(self, held: list[Uint32], group: int) -> list[Float32]:
        """This thread's two entries in a group of 8 columns, from the lane that holds them."""
        holder = 4 * (group % 8) + ptx.lane() % 4
        return [ptx.shuffle_from(self.to_float(held[group // 8 * 2 + i]), holder) for i in (0, 1)]


class Terms(NamedTuple):
    """A tile's part of the vectors, as raw bits. Lane l holds columns 2l and 2l + 1 of every 64."""

    a_scale: list[Uint32]
    b_scale: list[Uint32]
    bias: list[Uint32]


@dataclasses.dataclass(frozen=True)
class Elementwise(Part):
    width: int  # how many columns of the result a tile gives
    a_scale: Vector | None = None
    b_scale: Vector | None = None
    bias: Vector | None = None
    activation: str | None = None
    bias_masks: bool = False  # whether a bias of -inf gives -inf even where the product is NaN or +inf

    def batch_of(self, tile: Tile, vector: Vector) -> Uint32:
        return ptx.smaller(tile.batch, vector.batch - 1)

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        def fetch(vector: Vector | None, positions: Iterable[Uint32]) -> list[Uint32]:
            return vector.fetch(self.batch_of(tile, vector), positions) if vector else []

        rows = [row + ptx.lane() // 4 + 64 * strip + 8 * half for strip in range(self.traits.strips) for half in (0, 1)]
        columns = [tile.column + 2 * ptx.lane() + first + i for first in range(0, self.width, 64) for i in (0, 1)]
        return Terms(fetch(self.a_scale, rows), fetch(self.b_scale, columns), fetch(self.bias, columns))

    def of_tile(self, tile: Tile, terms: Terms) -> Terms:
        """The terms to apply, once they have arrived."""
        return terms

    def _biased(self, x: Float32, bias: Float32) -> Float32:
        return ptx.select(bias == -math.inf, bias, x + bias) if self.bias_masks else x + bias

    def finished(self, values: list[Float32], entries: Callable[[str, Vector], Iterable[Float32]]) -> list[Float32]:
        """From a vector's name and the vector, `entries` gives its entry for each of the values."""
        for name, combine in (("a_scale", operator.mul), ("b_scale", operator.mul), ("bias", self._biased)):
            if vector := getattr(self, name):
                values = list(map(combine, values, entries(name, vector)))
        return [activate(self.activation, x) for x in values]

    def apply(self, accumulators: list[Float32], terms: Terms, strip: int, group: int) -> list[Float32]:
        """This thread's four results in a group of 8 of wgmma's columns, from its accumulators for one strip."""

        def entries(name: str, vector: Vector) -> Iterable[Float32]:
            held = getattr(terms, name)
            if (name == "a_scale") == self.traits.swapped:
                return vector.column_pair(held, group) * 2
            return (vector.to_float(held[2 * strip + i // 2]) for i in range(4))

        return self.finished(accumulators[4 * group :][:4], entries)


class Gated(Elementwise):
    """The left half of the accumulators is the gate. Its activation multiplies the right half."""

    def apply(self, accumulators: list[Float32], terms: Terms, strip: int, group: int) -> list[Float32]:
        gates = super().apply(accumulators, terms, strip, group)
        return [gate * accumulators[len(accumulators) // 2 + 4 * group + i] for i, gate in enumerate(gates)]


class GroupBias(Elementwise):
    """For RaggedRows: each matrix of `b` has its own bias, and rows in no group get none."""

    def batch_of(self, tile: Tile, vector: Vector) -> Uint32:
        return tile.b_batch

    def of_tile(self, tile: Tile, terms: Terms) -> Terms:
        return terms._replace(bias=[ptx.select(tile.first_k == 0, bits, 0) for bits in terms.bias])
