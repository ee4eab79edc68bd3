"""Widens pairs of 8-bit or 4-bit numbers to bfloat16 or float16. Both hold every such number exactly.

A word of eight 4-bit numbers has its i-th pair in nibbles i and i + 4, so that one mask picks out a pair.
"""

import numpy as np
from cutlass import Float32, Uint32

from jax_kernels.kernels import ptx

# The power of two from which a type's last bit counts ones.
_UNIT = {"bfloat16": 128, "float16": 1024}
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10}


def _twice(bits: int) -> Uint32:
    return Uint32(bits * 0x10001)


def _bits(dtype: str, value: float) -> int:
    return int(np.array(value, dtype).view(np.uint16))


def constant(dtype: str, value: float) -> Uint32:
    return _twice(_bits(dtype, value))


def minus(dtype: str, a: Uint32, b: Uint32) -> Uint32:
    return ptx.compute(f"sub.rn.{ptx.TYPES[dtype]}x2 $0, $1, $2;", Uint32, a, b)


def permuted(word: Uint32, selector: int) -> Uint32:
    return ptx.compute(f"prmt.b32 $0, $1, 0, {selector:#x};", Uint32, word)


def _masked_and_flipped(word: Uint32, mask: int, flips: int) -> Uint32:
    return ptx.compute("lop3.b32 $0, $1, $2, $3, 0x6a;", Uint32, word, _twice(mask), _twice(flips))


def excess(narrow: str, wide: str) -> int:
    """What the results of `from_nibbles` and `from_bytes` are too large by. A zero point is subtracted with it."""
    return _UNIT[wide] + 8 if narrow == "int4" else _UNIT[wide] + 128 if (narrow, wide) == ("int8", "float16") else 0


def _e2m1(word: Uint32, nibble: int, wide: str) -> Uint32:
    """The three low bits go where the exponent meets the mantissa, and the sign to the top.

    In bfloat16 a second copy of the nibble brings the sign. In float16 the copies would overlap, so a carry does.
    """
    shift, largest = _MANTISSA_BITS[wide] - 1, 126 if wide == "bfloat16" else 14
    factor, carry = ((1 << shift) + (1 << 12), 0) if wide == "bfloat16" else (1 << shift, 0x8000 - (8 << shift))
    operands = word & _twice(0xF << 4 * nibble), Uint32(factor >> 4 * nibble), _twice(carry)
    tiny = ptx.compute("mad.lo.u32 $0, $1, $2, $3;", Uint32, *operands) & _twice(0x8000 | 7 << shift)
    return ptx.compute(f"mul.rn.{ptx.TYPES[wide]}x2 $0, $1, $2;", Uint32, tiny, constant(wide, 2.0**largest))


def from_nibbles(word: Uint32, narrow: str, wide: str) -> list[Uint32]:
    if narrow == "int4":
        return [_masked_and_flipped(word >> 4 * i, 0xF, _bits(wide, excess(narrow, wide))) for i in range(4)]
    return [_e2m1(word >> 8 * (i // 2), i % 2, wide) for i in range(4)]


def _halves(word: Uint32, narrow: str, places: tuple[int, int]) -> Uint32:
    """Two fp8 as float16."""
    pair = word if places in ((0, 1), (2, 3)) else permuted(word, places[0] | places[1] << 4)
    convert = f"cvt.rn.f16x2.{ptx.TYPES[narrow]}x2 $0, {'h' if places == (2, 3) else 'l'};"
    return ptx.compute("{ .reg .b16 l, h; mov.b32 {l, h}, $1; " + convert + " }", Uint32, pair)


def from_bytes(word: Uint32, narrow: str, wide: str, places: tuple[int, int] = (0, 1)) -> Uint32:
    """From two of a word's bytes. The way through float16 keeps fp8's NaN, which moving its bits would not."""
    if narrow != "int8":
        halves = _halves(word, narrow, places)
        return halves if wide == "float16" else ptx.packed(wide, ptx.unpacked("float16", [halves]))[0]
    spread, unit = permuted(word, places[0] | places[1] << 8), _bits(wide, _UNIT[wide])
    if wide == "float16":
        return _masked_and_flipped(spread, 0xFF, unit | 0x80)
    # bfloat16 has room for only seven bits. The eighth doubles the 128 that is taken away again.
    return minus(wide, _masked_and_flipped(spread, 0x7F, unit), _masked_and_flipped(spread, 0x80, unit))


def without_excess(pair: Uint32, narrow: str, wide: str) -> Uint32:
    return minus(wide, pair, constant(wide, amount)) if (amount := excess(narrow, wide)) else pair


def pairs_of(word: Uint32, narrow: str, wide: str) -> list[Uint32]:
    """The four 8-bit numbers of a word."""
    return [without_excess(from_bytes(word, narrow, wide, places), narrow, wide) for places in ((0, 1), (2, 3))]


def floats_of(word: Uint32, narrow: str) -> list[Float32]:
    return ptx.unpacked("float16", pairs_of(word, narrow, "float16"))
