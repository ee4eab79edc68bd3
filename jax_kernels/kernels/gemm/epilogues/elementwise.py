"""The elementwise steps of an epilogue: scales, bias and activation, all in float32."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from cutlass import Float32, Int64, Uint32

from jax_kernels.expressions.activations import IDENTITY_TEXT
from jax_kernels.kernels import ptx
from jax_kernels.kernels.activation import arithmetic
from jax_kernels.kernels.gemm.parts import Part, Tile
from jax_kernels.kernels.gemm.planning import arguments
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.traced import Traced


@dataclasses.dataclass(frozen=True)
class Vector(Traced):
    """A [batch, length] array of scales or biases in global memory."""

    dtype: str
    address: Int64
    batch: Uint32
    length: Uint32
    value: Uint32 | None  # the bits of a scale that is passed by value, which count only if the address is null

    @classmethod
    def of(cls, vector: arguments.Vector, dtype: str | None, *, is_scale: bool = False) -> Self | None:
        """On the host: the vector that launch arguments describe, or None if it has no dtype, and so is absent."""
        value = Uint32(vector.value) if is_scale and dtype == "float32" else None
        return cls(dtype, vector.address, Uint32(vector.batch), Uint32(vector.length), value) if dtype else None

    def fetch(self, batch: Uint32, positions: Iterable[Uint32]) -> list[Uint32]:
        """Loads the raw bits at some positions. Any position past the end reads the last entry, which broadcasts."""
        first, item_bytes = Int64(batch) * Int64(self.length), ITEM_BYTES[self.dtype]
        indices = [first + Int64(ptx.smaller(position, self.length - 1)) for position in positions]
        when = None if self.value is None else self.address != 0
        return [
            ptx.load(
                "global.nc", self.address + index * item_bytes, bits=8 * item_bytes, when=when, otherwise=self.value
            )
            for index in indices
        ]

    def to_float(self, bits: Uint32) -> Float32:
        if self.dtype == "float16":
            return ptx.compute("{ .reg .b16 h; cvt.u16.u32 h, $1; cvt.f32.f16 $0, h; }", Float32, bits)
        return ptx.compute("mov.b32 $0, $1;", Float32, bits << 16 if self.dtype == "bfloat16" else bits)

    def column_pair(self, fetched: list[Uint32], group: int) -> list[Float32]:
        """This thread's two entries in a group of 8 columns, shuffled from the lane that fetched them."""
        source_lane = 4 * (group % 8) + ptx.lane() % 4
        return [ptx.shuffle_from(self.to_float(fetched[group // 8 * 2 + i]), source_lane) for i in (0, 1)]


class Terms(NamedTuple):
    """The entries of the scales and the bias that a thread has fetched for a tile, as raw bits.

    Of a vector that runs along the accumulators' columns, lane l holds columns 2l and 2l + 1 of every 64. Of one that
    runs along their rows, a thread holds its own two rows of each strip.
    """

    a_scale: list[Uint32]
    b_scale: list[Uint32]
    bias: list[Uint32]


# For each input of the function, its values for a thread's four results in a group of 8 columns.
PreActivations = list[list[Float32]]


def lane_columns(first: Uint32, width: int) -> list[Uint32]:
    """The columns whose entries of a vector this lane fetches, of `width` from `first` on."""
    return [first + 2 * ptx.lane() + offset + i for offset in range(0, width, 64) for i in (0, 1)]


@dataclasses.dataclass(frozen=True)
class Elementwise(Part):
    """Computes `function(accumulator * a_scale * b_scale + bias)`, without the terms that are None.

    Where groups divide the rows, a vector has a member of its batch for each group, and rows in no group get no bias.
    """

    width: int  # how many columns of the result a tile gives
    a_scale: Vector | None = None
    b_scale: Vector | None = None
    bias: Vector | None = None
    function: str = IDENTITY_TEXT  # the text of its expression
    bias_masks: bool = False  # whether a bias of -inf gives -inf even where the product is NaN or +inf

    def fetch(self, tile: Tile, vector: Vector | None, positions: Iterable[Uint32]) -> list[Uint32]:
        """Starts to load some entries of the member of a vector's batch that a tile uses."""
        if not vector:
            return []
        batch = tile.b_batch if self.traits.ragged == "rows" else ptx.smaller(tile.batch, vector.batch - 1)
        return vector.fetch(batch, positions)

    def fetch_bias(self, tile: Tile, first: Uint32, width: int) -> list[Uint32]:
        """Starts to load this lane's share of the bias, for some columns of the result."""
        return self.fetch(tile, self.bias, lane_columns(first, width))

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        rows = [row + ptx.lane() // 4 + 64 * strip + 8 * half for strip in range(self.traits.strips) for half in (0, 1)]
        return Terms(
            self.fetch(tile, self.a_scale, rows),
            self.fetch(tile, self.b_scale, lane_columns(tile.column, self.width)),
            self.fetch_bias(tile, tile.column, self.width),
        )

    def terms_for_tile(self, tile: Tile, terms: Terms) -> Terms:
        """Gives the terms to apply to a tile. It is called after the main loop, when their loads have arrived."""
        if self.traits.ragged != "rows":
            return terms
        return terms._replace(bias=[ptx.select(tile.first_k == 0, bits, 0) for bits in terms.bias])

    def _add_bias(self, x: Float32, bias: Float32) -> Float32:
        return ptx.select(bias == -math.inf, bias, x + bias) if self.bias_masks else x + bias

    def with_terms(
        self, values: list[Float32], vector_entries: Callable[[str, Vector], Iterable[Float32]]
    ) -> list[Float32]:
        """Applies the scales and the bias to some accumulators.

        `vector_entries(name, vector)` gives that vector's entry for each of the values.
        """
        for name, combine in (("a_scale", operator.mul), ("b_scale", operator.mul), ("bias", self._add_bias)):
            if vector := getattr(self, name):
                values = list(map(combine, values, vector_entries(name, vector)))
        return values

    def _group(self, accumulators: list[Float32], terms: Terms, strip: int, group: int) -> list[Float32]:
        """This thread's four accumulators in a group of 8 of their columns, with the scales and the bias applied."""

        def vector_entries(name: str, vector: Vector) -> Iterable[Float32]:
            fetched = getattr(terms, name)
            if (name == "a_scale") == self.traits.swapped:
                return vector.column_pair(fetched, group) * 2
            return (vector.to_float(fetched[2 * strip + i // 2]) for i in range(4))

        return self.with_terms(accumulators[4 * group :][:4], vector_entries)

    def pre_activations(self, accumulators: list[Float32], terms: Terms, strip: int, group: int) -> PreActivations:
        """The function's inputs for this thread's four results in a group of 8 columns."""
        return [self._group(accumulators, terms, strip, group)]

    def activated(self, pre_activations: PreActivations) -> list[Float32]:
        return [arithmetic.value(self.function, inputs) for inputs in zip(*pre_activations, strict=True)]

    def apply(self, accumulators: list[Float32], terms: Terms, strip: int, group: int) -> list[Float32]:
        """This thread's four results in a group of 8 columns, from its accumulators for one strip."""
        return self.activated(self.pre_activations(accumulators, terms, strip, group))


@dataclasses.dataclass(frozen=True)
class Gated(Elementwise):
    """Computes `function(gate, up)`, where the gate is the left half of the accumulators, and up the right."""

    up_bias: Vector | None = None  # It has the dtype of the gate's, and may be the same vector.
    up_start: Uint32 | None = None  # the position in that vector of the entry for up's first column

    def fetch_bias(self, tile: Tile, first: Uint32, width: int) -> list[Uint32]:
        of_up = self.fetch(tile, self.up_bias, lane_columns(first + self.up_start, width)) if self.up_bias else []
        return [*super().fetch_bias(tile, first, width), *of_up]

    def pre_activations(self, accumulators: list[Float32], terms: Terms, strip: int, group: int) -> PreActivations:
        of_up = terms
        # In a swapped tiling the group does not say which entries of the bias apply, so up's are put first.
        if self.traits.swapped and self.up_bias:
            of_up = terms._replace(bias=terms.bias[len(terms.bias) // 2 :])
        up_group = len(accumulators) // 8 + group
        return [self._group(accumulators, terms, strip, group), self._group(accumulators, of_up, strip, up_group)]


class Interleaved(Elementwise):
    """Computes `function(gate, up)`, where the gate is in the even columns of the accumulators, and up in the odd.

    A thread holds neighbouring columns, so it has both inputs of a result. But of a group of 8 results it then has the
    columns `lane % 4` and 4 more, so its output must be one that `is_interleaved`.
    """

    def fetch_bias(self, tile: Tile, first: Uint32, width: int) -> list[Uint32]:
        return super().fetch_bias(tile, 2 * first, 2 * width)

    def pre_activations(self, accumulators: list[Float32], terms: Terms, strip: int, group: int) -> PreActivations:
        left, right = (self._group(accumulators, terms, strip, 2 * group + i) for i in (0, 1))
        return [[left[half], right[half], left[2 + half], right[2 + half]] for half in (0, 1)]
