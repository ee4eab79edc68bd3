"""The epilogue that turns a tile of logits into their shifted exponentials, and sums those for each token.

A logit z is `cap(product + bias) / temperature`. It has the exponent z * log2(e) - shift, and 2 to that power is its
exponential. The label's logit is written out, and its exponential is taken as zero. So the sum is that over the other
logits, and keeps its precision however well the label is predicted. Columns past the table's end count as zero too.

A token has a shift in each tile. It is a whole number, and at least the tile's largest exponent less the headroom, so
no exponential overflows, and a change of shift is exact. Where the exponentials are stored, the shift is also at least
the token's reference, a logit that the caller gives for all of its tiles. So most tokens have one shift throughout, and
merge.py rescales few tiles. A reference must be no greater than the log-sum-exp of all the token's logits. Then an
exponential underflows only where a float32 probability would.

Under a soft cap, the stored exponentials are also multiplied by the cap's derivative. For the gradient of an entropy
they are multiplied by a linear function of their logit, whose intercept and slope the caller gives for each token.

For the entropy itself, each exponential is also summed with its exponent as a weight. No exponent is then above zero,
and the largest is above -1, so nothing cancels however large the logits are.
"""

import dataclasses
import functools
import math
import operator
from typing import NamedTuple, Self

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.loss.planning.arguments import HEADROOM, LOWEST, LOWEST_EXPONENT
from jax_kernels.kernels.ptx import ceil_div

_LOG2_E = math.log2(math.e)
_NO_COLUMN = 2**32 - 1
_LANES_PER_TOKEN = 4  # Neighbouring lanes share a row of accumulators.
# A reference is lowered by this share of itself, which covers its own rounding errors where logits are huge.
_REFERENCE_MARGIN = 2.0**-18


class _Token(NamedTuple):
    """One of the two tokens whose rows a thread holds in each strip."""

    index: Int64  # its position among the tokens of the whole batch
    exists: Boolean
    label: Uint32
    reference: Float32
    inverse_temperature: Float32
    intercept: Float32
    slope: Float32


class _Fetched(NamedTuple):
    tokens: list[list[_Token]]  # for each strip
    bias: list[Uint32]  # this lane's share of the tile's, as `Elementwise` fetches it


class _Shift(NamedTuple):
    """How a token's values in one tile become exponents."""

    to_exponent: Float32  # A value times this is its logit times log2(e).
    largest: Float32  # the largest of the token's values
    shift: Float32


def _multiply_unfused(a: Float32, b: Float32) -> Float32:
    """Gives `a * b`, which is never fused with the shift's subtraction: that could land far above the headroom."""
    return ptx.compute("mul.rn.f32 $0, $1, $2;", Float32, a, b)


def _token_accumulators(strip: list[Float32], half: int) -> list[Float32]:
    """The accumulators of one of a thread's two tokens."""
    return [x for i, x in enumerate(strip) if i // 2 % 2 == half]


def _column_offset(i: int) -> int:
    """The column of an accumulator, counted from the thread's first."""
    return i // 4 * 8 + i % 2


def _first_column_of(largest: Float32, values: list[Float32], tile: Tile) -> Uint32:
    """The first column at which a token has its largest value in a tile. `values` are this thread's share."""
    first, column = tile.column + 2 * (ptx.lane() % 4), Uint32(_NO_COLUMN)
    for i in reversed(range(len(values))):
        column = ptx.select(values[i] == largest, Uint32(i // 2 * 8 + i % 2), column)
    column = ptx.select(column == _NO_COLUMN, column, first + column)
    return ptx.reduce_lanes(ptx.smaller, column, _LANES_PER_TOKEN)


@dataclasses.dataclass(frozen=True)
class ExpLogitsEpilogue(Epilogue):
    """Writes each token's shift and sum for a tile, its label's logit, and perhaps the exponentials themselves.

    `ExpLogitsArguments` describes the arrays. `output` takes the exponentials, or is None if they are not stored.
    """

    elementwise: Elementwise | None  # adds the bias, if there is one
    labels: Int64
    references: Int64 | None
    inverse_temperatures: Int64 | None
    intercepts: Int64 | None
    slopes: Int64 | None
    label_logits: Int64
    tile_sums: Int64
    tile_records: Int64 | None
    gives_entropy: bool
    gives_best: bool
    m: Uint32
    n: Uint32
    soft_cap: Float32 | None
    output: Output | None

    def on_device(self) -> Self:
        return dataclasses.replace(self, output=self.output and self.output.on_device())

    def _token(self, tile: Tile, row: Uint32) -> _Token:
        index = Int64(tile.batch) * Int64(self.m) + Int64(ptx.smaller(row, self.m - 1))

        def entry(array: Int64 | None, otherwise: float) -> Float32:
            return Float32(otherwise) if array is None else ptx.load("global.nc", array + index * 4, Float32)

        reference, inverse_temperature = entry(self.references, LOWEST), entry(self.inverse_temperatures, 1)
        intercept, slope = entry(self.intercepts, 1), entry(self.slopes, 0)
        label = ptx.load("global.nc", self.labels + index * 4)
        return _Token(index, row < self.m, label, reference, inverse_temperature, intercept, slope)

    def _fetch(self, tile: Tile, row: Uint32) -> _Fetched:
        first, strips = row + ptx.lane() // 4, range(self.traits.strips)
        tokens = [[self._token(tile, first + (64 * i + 8 * half)) for half in (0, 1)] for i in strips]
        bias = self.elementwise.fetch_bias(tile, tile.column, self.traits.tile_n) if self.elementwise else []
        return _Fetched(tokens, bias)

    def prefetch(self, tile: Tile, row: Uint32) -> _Fetched | None:
        """A main loop of mma.sync has registers to spare for the labels and the references, and for no more."""
        has_more = any(each is not None for each in (self.elementwise, self.inverse_temperatures, self.slopes))
        return None if has_more and not self.traits.is_asynchronous else self._fetch(tile, row)

    def _values(self, accumulators: Accumulators, bias: list[Uint32]) -> Accumulators:
        """The logits before their temperature. Under a cap, they are in units of it."""
        if add := self.elementwise:
            terms, groups = Terms([], [], bias), range(self.traits.tile_n // 8)
            accumulators = [
                [x for group in groups for x in add.pre_activations(strip, terms, i, group)[0]]
                for i, strip in enumerate(accumulators)
            ]
        if self.soft_cap is None:
            return accumulators
        inverse = ptx.compute("rcp.approx.ftz.f32 $0, $1;", Float32, self.soft_cap)
        return [[Float32(cute.math.tanh(x * inverse)) for x in strip] for strip in accumulators]

    def _in_logits(self, value: Float32) -> Float32:
        """The logit that a value stands for, before its temperature."""
        return value if self.soft_cap is None else value * self.soft_cap

    def _label(self, token: _Token) -> Uint32:
        return ptx.select(token.label < self.n, token.label, Uint32(_NO_COLUMN))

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
            ptx.store("global", self.label_logits + token.index * 4, self._in_logits(x), when=holds_label)
        return masked

    def _needs_masks(self, tile: Tile, tokens: list[_Token]) -> Boolean:
        first, second = (self._label(token) - tile.column < self.traits.tile_n for token in tokens)
        return ptx.warp_any(first | second | (tile.column + self.traits.tile_n > self.n))

    @cute.jit
    def _without_labels(self, tile: Tile, strip: list[Float32], tokens: list[_Token]) -> list[Float32]:
        if self._needs_masks(tile, tokens):
            strip = self._mask_label_and_edge(tile, strip, tokens)
        return strip

    def _shift(self, values: list[Float32], token: _Token) -> _Shift:
        """A token's shift in this tile. A logit that is NaN is ignored here, and makes the token's sum NaN."""
        to_exponent = self._in_logits(Float32(_LOG2_E))
        if self.inverse_temperatures is not None:
            to_exponent *= token.inverse_temperature
        largest = ptx.reduce_lanes(ptx.float_maximum, functools.reduce(ptx.float_maximum, values), _LANES_PER_TOKEN)
        ceiling = ptx.compute("cvt.rpi.f32.f32 $0, $1;", Float32, _multiply_unfused(largest, to_exponent))
        headroom = Float32(HEADROOM[self.output.dtype] if self.output else 0)
        shift = ptx.compute("sub.rp.f32 $0, $1, $2;", Float32, ceiling, headroom)
        if self.references is not None:
            margin = ptx.select(token.reference > 0.0, Float32(1 - _REFERENCE_MARGIN), Float32(1 + _REFERENCE_MARGIN))
            factor = margin * _LOG2_E
            shift = ptx.float_maximum(shift, ptx.compute("cvt.rmi.f32.f32 $0, $1;", Float32, token.reference * factor))
        return _Shift(to_exponent, largest, ptx.float_maximum(shift, Float32(LOWEST)))

    def _stored(self, exponential: Float32, exponent: Float32, value: Float32, shift: _Shift, token: _Token) -> Float32:
        """An exponential with the factors that it is stored with."""
        if self.slopes is not None:
            slope = token.slope * math.log(2)
            intercept = ptx.fma(slope, shift.shift, token.intercept)
            exponential *= ptx.fma(slope, ptx.float_maximum(exponent, Float32(LOWEST_EXPONENT)), intercept)
        if self.soft_cap is not None:
            exponential *= ptx.float_maximum(1.0 - value * value, Float32(0))
        return exponential

    def _write_tile(self, tile: Tile, token: _Token, sums: list[Float32], record: list[Float32 | Uint32]) -> None:
        """Writes a token's entry of `tile_sums`, and that of `tile_records` if there are any."""
        position = token.index * Int64(ceil_div(self.n, self.traits.tile_n)) + Int64(tile.column // self.traits.tile_n)
        exists = token.exists & (tile.column < self.n) & (ptx.lane() % 4 == 0)
        ptx.store_vector("global", self.tile_sums + position * 8, sums, when=exists)
        if self.tile_records is not None:
            ptx.store_vector("global", self.tile_records + position * 16, [*record, Uint32(0)], when=exists)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: _Fetched | None) -> None:
        (tokens, bias), strips = prefetched or self._fetch(tile, row), range(self.traits.strips)
        values = self._values(accumulators, bias)
        values = [self._without_labels(tile, values[strip], tokens[strip]) for strip in strips]
        by_token = {(strip, half): _token_accumulators(values[strip], half) for strip in strips for half in (0, 1)}
        shifts = {(strip, half): self._shift(own, tokens[strip][half]) for (strip, half), own in by_token.items()}
        best_columns = {
            key: _first_column_of(shifts[key].largest, own, tile) if self.gives_best else Uint32(0)
            for key, own in by_token.items()
        }
        exp_sums, exponent_sums = dict.fromkeys(by_token, Float32(0)), dict.fromkeys(by_token, Float32(0))

        def exp_logits(strip: int, group: int) -> list[Float32]:
            results = []
            for i, x in enumerate(values[strip][4 * group :][:4]):
                key = strip, i // 2
                shift = shifts[key]
                exponent = _multiply_unfused(x, shift.to_exponent) - shift.shift
                exponential = ptx.exp2(exponent)
                exp_sums[key] += exponential
                if self.gives_entropy:
                    weight = ptx.float_maximum(exponent, Float32(LOWEST_EXPONENT))
                    exponent_sums[key] = ptx.fma(exponential, weight, exponent_sums[key])
                results.append(self._stored(exponential, exponent, x, shift, tokens[strip][i // 2]))
            return results

        if self.output:
            self.output.write(tile, row, exp_logits)
        else:
            for strip in strips:
                for group in range(self.traits.tile_n // 8):
                    exp_logits(strip, group)
        for (strip, half), shift in shifts.items():
            exp_sum = ptx.reduce_lanes(operator.add, exp_sums[strip, half], _LANES_PER_TOKEN)
            exponent_sum = exponent_sums[strip, half]
            if self.gives_entropy:
                exponent_sum = ptx.reduce_lanes(operator.add, exponent_sum, _LANES_PER_TOKEN)
            record = [exponent_sum, self._in_logits(shift.largest), best_columns[strip, half]]
            self._write_tile(tile, tokens[strip][half], [shift.shift, exp_sum], record)
