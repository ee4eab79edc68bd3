"""Rounds activations to e4m3 in one pass, with a float32 scale for every 128 entries of a row.

Sixteen lanes share such a block, and each has eight neighbouring entries. They find its largest magnitude by shuffles,
and divide by the scale that maps it to 448. The lanes have the loads of several blocks in flight at once.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.quantized.planning.arguments import QuantizeArguments
from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH, ENTRIES_PER_LANE
from jax_kernels.runtime.dtypes import bits

_THREADS, _BLOCKS_IN_FLIGHT = 256, 4
_LARGEST = 448.0  # the largest finite e4m3
_LANES = BLOCK_LENGTH // ENTRIES_PER_LANE
_BLOCKS_PER_STEP = _THREADS // _LANES


class _Share(NamedTuple):
    """One lane's share of a block."""

    block: Uint32
    first: Int64  # the position of its first entry in the whole array
    exists: Boolean
    words: list[Uint32]


def _e4m3_by_bits(x: Float32) -> Uint32:
    """Rounds to the nearest e4m3, with ties to even, on a GPU that has no instruction for it.

    Under 2**-6 the numbers are multiples of 2**-9, as those of float32 are from 2**14 on.
    """
    magnitude = ptx.float_minimum(ptx.magnitude(x), Float32(_LARGEST))
    word = ptx.bitcast(magnitude, Uint32)
    normal = (word + 0x7FFFF + (word >> 20 & 1) >> 20) - (120 << 3)
    code = ptx.select(magnitude < 2.0**-6, ptx.bitcast(magnitude + 2.0**14, Uint32) & 15, normal)
    # The compiler takes a magnitude to be at least zero even if it is NaN, so this test is on the bits.
    is_nan = ptx.bitcast(x, Uint32) & 0x7FFFFFFF > 0x7F800000
    return ptx.select(is_nan, 0x7F, code | ptx.bitcast(x, Uint32) >> 24 & 0x80)


def _e4m3_word(values: list[Float32]) -> Uint32:
    """Rounds four numbers, and packs them with the first in the lowest byte. NaN stays NaN."""
    if not ptx.has_fp8():
        return functools.reduce(Uint32.__or__, (_e4m3_by_bits(x) << 8 * i for i, x in enumerate(values)))
    convert = "cvt.rn.satfinite.e4m3x2.f32"
    text = f"{{ .reg .b16 l, h; {convert} l, $2, $1; {convert} h, $4, $3; mov.b32 $0, {{l, h}}; }}"
    return ptx.compute(text, Uint32, *values)


def rounded_block(entries: list[Float32], lanes: int) -> tuple[list[Uint32], Float32]:
    """Gives this lane's entries in e4m3, and the scale of the block that it shares with its neighbours."""
    peak = ptx.reduce_lanes(ptx.nan_maximum, functools.reduce(ptx.nan_maximum, map(ptx.magnitude, entries)), lanes)
    scale = peak * (1 / _LARGEST)
    divisor = ptx.select(scale > 0.0, scale, 1.0)
    scaled = [ptx.compute("div.full.f32 $0, $1, $2;", Float32, x, divisor) for x in entries]
    return [_e4m3_word(scaled[first:][:4]) for first in range(0, len(entries), 4)], scale


@dataclasses.dataclass(frozen=True)
class Quantize:
    dtype: str

    def _load(self, args: QuantizeArguments, block: Uint32) -> _Share:
        per_row, item_bytes = ptx.ceil_div(Uint32(args.k), BLOCK_LENGTH), bits(self.dtype) // 8
        column = block % per_row * BLOCK_LENGTH + ptx.lane() % _LANES * ENTRIES_PER_LANE
        first = Int64(block // per_row) * args.k + Int64(column)
        exists = (block < Uint32(args.blocks)) & (column < Uint32(args.k))
        addresses = (args.x + first * item_bytes + offset for offset in range(0, ENTRIES_PER_LANE * item_bytes, 16))
        return _Share(block, first, exists, [x for at in addresses for x in ptx.load_vector("global", at, when=exists)])

    def _store(self, args: QuantizeArguments, share: _Share) -> None:
        entries = ptx.widened(self.dtype, share.words)
        words, scale = rounded_block(entries, _LANES)
        ptx.store_vector("global", args.values + share.first, words, when=share.exists)
        is_first_lane = ptx.lane() % _LANES == 0
        ptx.store("global", args.scales + Int64(share.block) * 4, scale, when=share.exists & is_first_lane)

    def _round_blocks(self, args: QuantizeArguments) -> None:
        first = ptx.block() * (_BLOCKS_IN_FLIGHT * _BLOCKS_PER_STEP) + ptx.thread() // _LANES
        for share in [self._load(args, first + i * _BLOCKS_PER_STEP) for i in range(_BLOCKS_IN_FLIGHT)]:
            self._store(args, share)

    @cute.kernel
    def kernel(self, args: QuantizeArguments) -> None:
        self._round_blocks(args)

    def launch(self, stream: Any, args: QuantizeArguments) -> None:
        grid = ptx.ceil_div(Uint32(args.blocks), _BLOCKS_IN_FLIGHT * _BLOCKS_PER_STEP)
        ptx.name_kernel(self.kernel, f"quantize_{self.dtype}")
        self.kernel(args).launch(grid=(grid, 1, 1), block=(_THREADS, 1, 1), stream=stream)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self.launch(stream, ptx.named_arguments(QuantizeArguments, arguments))
