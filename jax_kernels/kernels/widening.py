"""Widens pairs of 8-bit or 4-bit numbers to bfloat16 or float16. That is exact for every format except NF4.

A word of eight 4-bit numbers has its i-th pair in nibbles i and i + 4, so that one mask picks out a pair.
"""

import numpy as np
from cutlass import Float32, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.quantized.planning.nf4 import NF4_VALUES

# The power of two at which a type's last bit is worth 1. Putting a small integer in its mantissa adds it to that.
_INTEGER_BASE = {"bfloat16": 128, "float16": 1024}
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10}
_EXPONENT_BIAS = {"bfloat16": 127, "float16": 15}


def _in_both_halves(bits: int) -> Uint32:
    return Uint32(bits * 0x10001)


def _bits(dtype: str, value: float) -> int:
    return int(np.array(value, dtype).view(np.uint16))


def constant(dtype: str, value: float) -> Uint32:
    """A word with the same 16-bit number in both halves."""
    return _in_both_halves(_bits(dtype, value))


def fma(dtype: str, a: Uint32, b: Uint32, c: Uint32) -> Uint32:
    """Gives `a * b + c` for pairs of 16-bit numbers. Before Hopper, bfloat16 has no other arithmetic."""
    return ptx.compute(f"fma.rn.{ptx.TYPES[dtype]}x2 $0, $1, $2, $3;", Uint32, a, b, c)


def multiply(dtype: str, a: Uint32, b: Uint32) -> Uint32:
    """Multiplies two pairs of 16-bit numbers."""
    if not ptx.is_hopper_or_later():
        return fma(dtype, a, b, constant(dtype, -0.0))
    return ptx.compute(f"mul.rn.{ptx.TYPES[dtype]}x2 $0, $1, $2;", Uint32, a, b)


def _times(dtype: str, pair: Uint32, factor: float) -> Uint32:
    return multiply(dtype, pair, constant(dtype, factor))


def minus(dtype: str, a: Uint32, b: Uint32) -> Uint32:
    """Subtracts two pairs of 16-bit numbers."""
    if not ptx.is_hopper_or_later():
        return fma(dtype, b, constant(dtype, -1.0), a)
    return ptx.compute(f"sub.rn.{ptx.TYPES[dtype]}x2 $0, $1, $2;", Uint32, a, b)


def permuted(word: Uint32, selector: int) -> Uint32:
    """Picks four bytes by a constant selector, as `ptx.permute_bytes` does, from a word and a word of zeros."""
    return ptx.compute(f"prmt.b32 $0, $1, 0, {selector:#x};", Uint32, word)


def high_half_twice(word: Uint32) -> Uint32:
    """A word's high half in both halves. Arithmetic on pairs can read an operand so, at no cost."""
    return ptx.compute("{ .reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {h, h}; }", Uint32, word)


def _masked_and_flipped(word: Uint32, mask: int, flips: int) -> Uint32:
    """Gives `(half & mask) ^ flips` for both halves of a word, in one instruction."""
    return ptx.compute("lop3.b32 $0, $1, $2, $3, 0x6a;", Uint32, word, _in_both_halves(mask), _in_both_halves(flips))


def excess(narrow: str, wide: str) -> int:
    """The amount by which the results of `from_nibbles` and `from_bytes` are too large.

    The caller subtracts it, either with `without_excess` or together with a zero point.
    """
    if narrow == "uint8":
        return excess("int8", wide) - 128
    if narrow == "int4":
        return _INTEGER_BASE[wide] + 8
    if (narrow, wide) == ("int8", "float16"):
        return _INTEGER_BASE[wide] + 128
    return 0


def _e2m1(word: Uint32, nibble: int, wide: str) -> Uint32:
    """Widens the pair of e2m1 numbers in nibble 0 or 1 of both halves of a word.

    The three low bits go where the exponent meets the mantissa, and the sign to the top. A multiplication then corrects
    the exponent's bias. In bfloat16 a second copy of the nibble brings the sign. In float16 the copies would overlap,
    so a carry does.
    """
    shift = _MANTISSA_BITS[wide] - 1
    if wide == "bfloat16":
        factor, carry = (1 << shift) + (1 << 12), 0
    else:
        factor, carry = 1 << shift, 0x8000 - (8 << shift)
    operands = word & _in_both_halves(0xF << 4 * nibble), Uint32(factor >> 4 * nibble), _in_both_halves(carry)
    unscaled = ptx.compute("mad.lo.u32 $0, $1, $2, $3;", Uint32, *operands) & _in_both_halves(0x8000 | 7 << shift)
    return _times(wide, unscaled, 2.0 ** (_EXPONENT_BIAS[wide] - 1))


def _nf4_bytes(wide: str, byte: int, entries: Uint32, halves: Uint32) -> Uint32:
    """Looks up the low or the high byte of the numbers of four NF4 codes.

    A permutation picks among eight bytes. So each half of the table takes one, by the codes' low three bits in
    `entries`, and a third picks between their results by `halves`.
    """
    table = np.array([_bits(wide, x) >> 8 * byte & 0xFF for x in NF4_VALUES], np.uint8).view("<u4").reshape(2, 2)
    below, above = (ptx.permute_bytes(Uint32(int(a)), Uint32(int(b)), entries) for a, b in table)
    return ptx.permute_bytes(below, above, halves)


def _nf4(word: Uint32, wide: str) -> list[Uint32]:
    codes, pairs = permuted(word, 0x3120), []  # Each half then has the codes of two pairs.
    selectors = codes & 0x77777777, _masked_and_flipped(codes >> 1, 0x4444, 0x3210)
    for entries, halves in (selectors, (x >> 16 for x in selectors)):
        low, high = (_nf4_bytes(wide, byte, entries, halves) for byte in (0, 1))
        pairs += [ptx.permute_bytes(low, high, Uint32(x)) for x in (0x6240, 0x7351)]
    return pairs


def from_nibbles(word: Uint32, narrow: str, wide: str) -> list[Uint32]:
    """Widens a word of eight 4-bit numbers to four pairs, which are too large by `excess`."""
    if narrow == "int4":
        return [_masked_and_flipped(word >> 4 * i, 0xF, _bits(wide, excess(narrow, wide))) for i in range(4)]
    if narrow == "nf4":
        return _nf4(word, wide)
    return [_e2m1(word >> 8 * (i // 2), i % 2, wide) for i in range(4)]


def _from_float16(pair: Uint32, wide: str) -> Uint32:
    """Converts a pair of float16 to the wide type."""
    return pair if wide == "float16" else ptx.packed(wide, ptx.unpacked("float16", [pair]))[0]


def _fp8_pair_to_float16(word: Uint32, narrow: str, positions: tuple[int, int]) -> Uint32:
    """Converts the fp8 numbers in two of a word's bytes to a pair of float16."""
    pair = word if positions in ((0, 1), (2, 3)) else permuted(word, positions[0] | positions[1] << 4)
    convert = f"cvt.rn.f16x2.{ptx.TYPES[narrow]}x2 $0, {'h' if positions == (2, 3) else 'l'};"
    return ptx.compute("{ .reg .b16 l, h; mov.b32 {l, h}, $1; " + convert + " }", Uint32, pair)


def _fp8_pair_by_bits(word: Uint32, narrow: str, wide: str, positions: tuple[int, int]) -> Uint32:
    """Widens the fp8 numbers in two of a word's bytes, on a GPU that has no instruction for it.

    e5m2 is the high byte of a float16. The bits of e4m3 go where the exponent meets the mantissa, and a multiplication
    corrects the exponent's bias. That turns its NaN into 480, above the largest number, which is 448. So a product that
    overflows for 480 alone gives NaN when it is multiplied by zero.
    """
    low, high = positions
    if narrow == "float8_e5m2":
        return _from_float16(permuted(word, 0x0404 | low << 4 | high << 12), wide)
    shift, bias = _MANTISSA_BITS[wide] - 3, _EXPONENT_BIAS[wide]
    with_signs = permuted(word, 0x8080 | low * 0x0011 | high * 0x1100)  # Each byte is extended with its sign.
    value = _times(wide, (with_signs << shift) & _in_both_halves(0x8000 | 0x7F << shift), 2.0 ** (bias - 7))
    overflowed = _times(wide, value, 1.125 * 2.0 ** (bias - 8))
    return fma(wide, overflowed, constant(wide, 0.0), value)


def from_bytes(word: Uint32, narrow: str, wide: str, positions: tuple[int, int] = (0, 1)) -> Uint32:
    """Widens two of a word's bytes to a pair, which is too large by `excess`.

    fp8 is converted through float16, which keeps its NaN, as moving its bits would not.
    """
    if narrow == "uint8":  # With its top bit flipped, it is the int8 that is 128 less.
        return from_bytes(word ^ Uint32(0x80808080), "int8", wide, positions)
    if narrow != "int8" and not ptx.has_fp8():
        return _fp8_pair_by_bits(word, narrow, wide, positions)
    if narrow != "int8":
        return _from_float16(_fp8_pair_to_float16(word, narrow, positions), wide)
    spread, base = permuted(word, positions[0] | positions[1] << 8), _bits(wide, _INTEGER_BASE[wide])
    if wide == "float16":
        return _masked_and_flipped(spread, 0xFF, base | 0x80)
    # bfloat16's mantissa holds only seven bits, as 128 + those. The sign bit turns the 128 to subtract into 256.
    return minus(wide, _masked_and_flipped(spread, 0x7F, base), _masked_and_flipped(spread, 0x80, base))


def without_excess(pair: Uint32, narrow: str, wide: str) -> Uint32:
    """Subtracts `excess` from a pair that `from_nibbles` or `from_bytes` gave."""
    return minus(wide, pair, constant(wide, amount)) if (amount := excess(narrow, wide)) else pair


def scaled_without_excess(pair: Uint32, powers: Uint32, narrow: str, wide: str) -> Uint32:
    """Takes the excess from a pair and multiplies it by powers of two, in one exact instruction."""
    if amount := excess(narrow, wide):
        return fma(wide, pair, powers, _times(wide, powers, -amount))
    return multiply(wide, pair, powers)


def widen_to_pairs(word: Uint32, narrow: str, wide: str) -> list[Uint32]:
    """Widens the four 8-bit numbers of a word exactly, to two pairs."""
    return [without_excess(from_bytes(word, narrow, wide, positions), narrow, wide) for positions in ((0, 1), (2, 3))]


def widen_to_floats(word: Uint32, narrow: str) -> list[Float32]:
    """Widens the four 8-bit numbers of a word exactly, to float32."""
    return ptx.unpacked("float16", widen_to_pairs(word, narrow, "float16"))
