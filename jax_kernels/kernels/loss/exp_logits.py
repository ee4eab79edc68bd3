"""The epilogue that turns a tile of logits into masses, and sums them for each token.

A logit z has the mass 2**(z * log2(e) - shift). The label's logit is written out as it is, and gets no mass. So the
total is that of the other logits, and keeps its precision however well the label is predicted. Columns past the table
get no mass either.

A token has a shift in each tile. It is a whole number, and at least the tile's largest exponent less the headroom, so
no mass overflows, and a change of shift is exact. Where the masses are stored, it is also at least the token's
reference, which is the same in all tiles. So most tokens have one shift throughout, and merge.py rescales few tiles.
A reference must be no greater than the logarithm of the sum over all logits. Then a mass underflows only where a
float32 probability would.

Under a soft cap, the stored masses are also multiplied by the cap's derivative.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.loss.planning.arguments import HEADROOM, LOWEST
from jax_kernels.kernels.ptx import ceil_div

_LOG2_E = math.log2(math.e)
_NO_LABEL = 2**32 - 1
# A reference is lowered by this share of itself, which covers its own rounding errors where logits are huge.
_MARGIN = 2.0**-18


class _Token(NamedTuple):
    """A thread has two in each strip."""

    number: Int64  # among all in the batch
    exists: Boolean
    label: Uint32
    reference: Float32


def _times(a: Float32, b: Float32) -> Float32:
    """It is never fused with a subtraction, whose result could then be far above the headroom."""
    return ptx.compute("mul.rn.f32 $0, $1, $2;", Float32, a, b)


def _own(strip: list[Float32], half: int) -> list[Float32]:
    """The accumulators of one of a thread's two tokens."""
    return [x for i, x in enumerate(strip) if i // 2 % 2 == half]


def _offset(i: int) -> int:
    """The column of an accumulator, counted from the thread's first."""
    return i // 4 * 8 + i % 2


@dataclasses.dataclass(frozen=True)
class ExpLogitsEpilogue(Epilogue):
    labels: Int64
    references: Int64 | None
    picked: Int64
    pairs: Int64
    m: Uint32
    n: Uint32
    soft_cap: Float32 | None
    output: Output | None

    def on_device(self) -> Self:
        return dataclasses.replace(self, output=self.output and self.output.on_device())

    def _token(self, tile: Tile, row: Uint32) -> _Token:
        number = Int64(tile.batch) * Int64(self.m) + Int64(ptx.smaller(row, self.m - 1))
        reference = Float32(LOWEST)
        if self.references is not None:
            reference = ptx.load("global.nc", self.references + number * 4, Float32)
        return _Token(number, row < self.m, ptx.load("global.nc", self.labels + number * 4), reference)

    def prefetch(self, tile: Tile, row: Uint32) -> list[list[_Token]]:
        first = row + ptx.lane() // 4
        return [[self._token(tile, first + (64 * i + 8 * half)) for half in (0, 1)] for i in range(self.traits.strips)]

    def _label(self, token: _Token) -> Uint32:
        return ptx.select(token.label < self.n, token.label, Uint32(_NO_LABEL))

    def _masked(self, tile: Tile, strip: list[Float32], tokens: list[_Token]) -> list[Float32]:
        """It also writes out any label's logit that this thread holds."""
        first = tile.column + 2 * (ptx.lane() % 4)
        places, end = [self._label(token) - first for token in tokens], ptx.larger(self.n, first) - first
        picked, kept = [Float32(0)] * 2, []
        for i, x in enumerate(strip):
            half = i // 2 % 2
            is_label = places[half] == _offset(i)
            picked[half] = ptx.select(is_label, x, picked[half])
            kept.append(ptx.select(is_label | (end <= _offset(i)), Float32(-math.inf), x))
        for token, place, x in zip(tokens, places, picked, strict=True):
            is_here = token.exists & (place < self.traits.tile_n) & (place % 8 < 2)
            logit = x if self.soft_cap is None else x * self.soft_cap
            ptx.store("global", self.picked + token.number * 4, logit, when=is_here)
        return kept

    def _needs_masks(self, tile: Tile, tokens: list[_Token]) -> Boolean:
        first, second = (self._label(token) - tile.column < self.traits.tile_n for token in tokens)
        return ptx.warp_any(first | second | (tile.column + self.traits.tile_n > self.n))

    @cute.jit
    def _without_labels(self, tile: Tile, strip: list[Float32], tokens: list[_Token]) -> list[Float32]:
        if self._needs_masks(tile, tokens):
            strip = self._masked(tile, strip, tokens)
        return strip

    def _shift(self, values: list[Float32], gain: Float32, token: _Token) -> Float32:
        """NaN is passed over here, and reaches the total."""
        largest = functools.reduce(ptx.float_maximum, values)
        for distance in (1, 2):
            largest = ptx.float_maximum(largest, ptx.shuffle_xor(largest, distance))
        ceiling = ptx.compute("cvt.rpi.f32.f32 $0, $1;", Float32, _times(largest, gain))
        headroom = Float32(HEADROOM[self.output.dtype] if self.output else 0)
        least = ptx.compute("sub.rp.f32 $0, $1, $2;", Float32, ceiling, headroom)
        if self.references is not None:
            factor = ptx.select(token.reference > 0.0, Float32(1 - _MARGIN), Float32(1 + _MARGIN)) * _LOG2_E
            least = ptx.float_maximum(least, ptx.compute("cvt.rmi.f32.f32 $0, $1;", Float32, token.reference * factor))
        return ptx.float_maximum(least, Float32(LOWEST))

    def _write_pair(self, tile: Tile, token: _Token, shift: Float32, total: Float32) -> None:
        for distance in (1, 2):
            total += ptx.shuffle_xor(total, distance)
        place = token.number * Int64(ceil_div(self.n, self.traits.tile_n)) + Int64(tile.column // self.traits.tile_n)
        exists = token.exists & (tile.column < self.n) & (ptx.lane() % 4 == 0)
        ptx.store_vector("global", self.pairs + place * 8, [shift, total], when=exists)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[list[_Token]]) -> None:
        # From here on, a value times the gain is an exponent of 2. Under a cap, the values are the tanh.
        gain = Float32(_LOG2_E)
        if self.soft_cap is not None:
            gain, inverse = self.soft_cap * _LOG2_E, ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, self.soft_cap)
            accumulators = [[Float32(cute.math.tanh(x * inverse)) for x in strip] for strip in accumulators]
        values = [self._without_labels(tile, *each) for each in zip(accumulators, prefetched, strict=True)]
        shifts = [
            [self._shift(_own(strip, half), gain, token) for half, token in enumerate(tokens)]
            for strip, tokens in zip(values, prefetched, strict=True)
        ]
        totals = [[Float32(0)] * 2 for _ in values]

        def masses(strip: int, group: int) -> list[Float32]:
            found = []
            for i, x in enumerate(values[strip][4 * group :][:4]):
                mass = ptx.exp2(_times(x, gain) - shifts[strip][i // 2])
                totals[strip][i // 2] += mass
                found.append(mass if self.soft_cap is None else mass * ptx.float_maximum(1.0 - x * x, Float32(0)))
            return found

        if self.output:
            self.output.write(tile, row, masses)
        else:
            for strip in range(self.traits.strips):
                for group in range(self.traits.tile_n // 8):
                    masses(strip, group)
        for own in zip(prefetched, shifts, totals, strict=True):
            for token, shift, total in zip(*own, strict=True):
                self._write_pair(tile, token, shift, total)
