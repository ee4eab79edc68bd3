"""The epilogue that turns a tile of logits into their shifted exponentials, and sums those for each token.

A logit z has the exponential 2**(z * log2(e) - shift). The label's logit is written out as it is, and its exponential
is taken as zero. So the sum is that over the other logits, and keeps its precision however well the label is predicted.
Columns past the end of the table count as zero too.

A token has a shift in each tile. It is a whole number, and at least the tile's largest exponent less the headroom, so
no exponential overflows, and a change of shift is exact. Where the exponentials are stored, the shift is also at least
the token's reference, a logit that the caller gives for all of its tiles. So most tokens have one shift throughout, and
merge.py rescales few tiles. A reference must be no greater than the log-sum-exp of all the token's logits. Then an
exponential underflows only where a float32 probability would.

Under a soft cap, the stored exponentials are also multiplied by the cap's derivative.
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
_REFERENCE_MARGIN = 2.0**-18


class _Token(NamedTuple):
    """One of the two tokens whose rows a thread holds in each strip."""

    index: Int64  # its position among the tokens of the whole batch
    exists: Boolean
    label: Uint32
    reference: Float32


def _multiply_unfused(a: Float32, b: Float32) -> Float32:
    """Gives `a * b`, which is never fused with the shift's subtraction: that could land far above the headroom."""
    return ptx.compute("mul.rn.f32 $0, $1, $2;", Float32, a, b)


def _token_accumulators(strip: list[Float32], half: int) -> list[Float32]:
    """The accumulators of one of a thread's two tokens."""
    return [x for i, x in enumerate(strip) if i // 2 % 2 == half]


def _column_offset(i: int) -> int:
    """The column of an accumulator, counted from the thread's first."""
    return i // 4 * 8 + i % 2


@dataclasses.dataclass(frozen=True)
class ExpLogitsEpilogue(Epilogue):
    """Writes each token's shift and sum for a tile, its label's logit, and perhaps the exponentials themselves.

    `ExpLogitsArguments` describes the arrays. `output` takes the exponentials, or is None if they are not stored.
    """

    labels: Int64
    references: Int64 | None
    label_logits: Int64
    tile_sums: Int64
    m: Uint32
    n: Uint32
    soft_cap: Float32 | None
    output: Output | None

    def on_device(self) -> Self:
        return dataclasses.replace(self, output=self.output and self.output.on_device())

    def _token(self, tile: Tile, row: Uint32) -> _Token:
        index = Int64(tile.batch) * Int64(self.m) + Int64(ptx.smaller(row, self.m - 1))
        reference = Float32(LOWEST)
        if self.references is not None:
            reference = ptx.load("global.nc", self.references + index * 4, Float32)
        return _Token(index, row < self.m, ptx.load("global.nc", self.labels + index * 4), reference)

    def prefetch(self, tile: Tile, row: Uint32) -> list[list[_Token]]:
        first = row + ptx.lane() // 4
        return [[self._token(tile, first + (64 * i + 8 * half)) for half in (0, 1)] for i in range(self.traits.strips)]

    def _label(self, token: _Token) -> Uint32:
        return ptx.select(token.label < self.n, token.label, Uint32(_NO_LABEL))

    def _mask_label_and_edge(self, tile: Tile, strip: list[Float32], tokens: list[_Token]) -> list[Float32]:
        """Sets the labels' logits and those past the table to -inf, and writes out any label's logit held here."""
        first = tile.column + 2 * (ptx.lane() % 4)
        label_offsets, end = [self._label(token) - first for token in tokens], ptx.larger(self.n, first) - first
        label_logits, masked = [Float32(0)] * 2, []
        for i, x in enumerate(strip):
            half = i // 2 % 2
            is_label = label_offsets[half] == _column_offset(i)
            label_logits[half] = ptx.select(is_label, x, label_logits[half])
            masked.append(ptx.select(is_label | (end <= _column_offset(i)), Float32(-math.inf), x))
        for token, label_offset, x in zip(tokens, label_offsets, label_logits, strict=True):
            holds_label = token.exists & (label_offset < self.traits.tile_n) & (label_offset % 8 < 2)
            logit = x if self.soft_cap is None else x * self.soft_cap
            ptx.store("global", self.label_logits + token.index * 4, logit, when=holds_label)
        return masked

    def _needs_masks(self, tile: Tile, tokens: list[_Token]) -> Boolean:
        first, second = (self._label(token) - tile.column < self.traits.tile_n for token in tokens)
        return ptx.warp_any(first | second | (tile.column + self.traits.tile_n > self.n))

    @cute.jit
    def _without_labels(self, tile: Tile, strip: list[Float32], tokens: list[_Token]) -> list[Float32]:
        if self._needs_masks(tile, tokens):
            strip = self._mask_label_and_edge(tile, strip, tokens)
        return strip

    def _shift(self, values: list[Float32], to_exponent: Float32, token: _Token) -> Float32:
        """A token's shift in this tile. A logit that is NaN is ignored here, and makes the token's sum NaN."""
        largest = functools.reduce(ptx.float_maximum, values)
        for distance in (1, 2):
            largest = ptx.float_maximum(largest, ptx.shuffle_xor(largest, distance))
        ceiling = ptx.compute("cvt.rpi.f32.f32 $0, $1;", Float32, _multiply_unfused(largest, to_exponent))
        headroom = Float32(HEADROOM[self.output.dtype] if self.output else 0)
        shift = ptx.compute("sub.rp.f32 $0, $1, $2;", Float32, ceiling, headroom)
        if self.references is not None:
            factor = (
                ptx.select(token.reference > 0.0, Float32(1 - _REFERENCE_MARGIN), Float32(1 + _REFERENCE_MARGIN))
                * _LOG2_E
            )
            shift = ptx.float_maximum(shift, ptx.compute("cvt.rmi.f32.f32 $0, $1;", Float32, token.reference * factor))
        return ptx.float_maximum(shift, Float32(LOWEST))

    def _write_tile_sum(self, tile: Tile, token: _Token, shift: Float32, exp_sum: Float32) -> None:
        for distance in (1, 2):
            exp_sum += ptx.shuffle_xor(exp_sum, distance)
        position = token.index * Int64(ceil_div(self.n, self.traits.tile_n)) + Int64(tile.column // self.traits.tile_n)
        exists = token.exists & (tile.column < self.n) & (ptx.lane() % 4 == 0)
        ptx.store_vector("global", self.tile_sums + position * 8, [shift, exp_sum], when=exists)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[list[_Token]]) -> None:
        # A value times `to_exponent` is its logit times log2(e). Under a cap, the values are tanh(product / cap).
        to_exponent = Float32(_LOG2_E)
        if self.soft_cap is not None:
            to_exponent, inverse = (
                self.soft_cap * _LOG2_E,
                ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, self.soft_cap),
            )
            accumulators = [[Float32(cute.math.tanh(x * inverse)) for x in strip] for strip in accumulators]
        values = [
            self._without_labels(tile, *strip_and_tokens)
            for strip_and_tokens in zip(accumulators, prefetched, strict=True)
        ]
        shifts = [
            [self._shift(_token_accumulators(strip, half), to_exponent, token) for half, token in enumerate(tokens)]
            for strip, tokens in zip(values, prefetched, strict=True)
        ]
        exp_sums = [[Float32(0)] * 2 for _ in values]

        def exp_logits(strip: int, group: int) -> list[Float32]:
            results = []
            for i, x in enumerate(values[strip][4 * group :][:4]):
                exponential = ptx.exp2(_multiply_unfused(x, to_exponent) - shifts[strip][i // 2])
                exp_sums[strip][i // 2] += exponential
                results.append(
                    exponential if self.soft_cap is None else exponential * ptx.float_maximum(1.0 - x * x, Float32(0))
                )
            return results

        if self.output:
            self.output.write(tile, row, exp_logits)
        else:
            for strip in range(self.traits.strips):
                for group in range(self.traits.tile_n // 8):
                    exp_logits(strip, group)
        for strip_terms in zip(prefetched, shifts, exp_sums, strict=True):
            for token, shift, exp_sum in zip(*strip_terms, strict=True):
                self._write_tile_sum(tile, token, shift, exp_sum)
