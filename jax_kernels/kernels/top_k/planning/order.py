"""The constants that map a dtype's bits to keys (top_k/rows.py), and the value that pads a short row's result."""

from typing import Literal

# "by sign" ranks a positive NaN above +inf and a negative one below -inf, as XLA does. "largest" ranks both above +inf.
NanOrder = Literal["by sign", "largest"]

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int32": 32, "uint32": 32}
_MANTISSA_BITS = {"float32": 23, "bfloat16": 7, "float16": 10}
_ALL_ONES = 0xFFFFFFFF


def order_constants(dtype: str, largest: bool, nan_order: NanOrder) -> tuple[int, int, int]:
    """Gives the magnitude, scale and offset of an `arguments.Order`."""
    bits, mantissa_bits = BITS[dtype], _MANTISSA_BITS.get(dtype, 0)
    if dtype not in _MANTISSA_BITS:
        magnitude = 0
    elif bits == 32:
        magnitude = 0x7FFFFFFF
    else:
        magnitude = 0x7FFF7FFF  # for both halves of a word
    offset = 0 if dtype == "uint32" else 1 << 31
    if nan_order == "largest":
        # The negative NaNs have the lowest keys. Subtracting their count wraps them round to the top.
        offset -= ((1 << mantissa_bits) - 1) << (32 - bits)
    if largest:
        return magnitude, 1, offset
    # A scale of -1 with the complemented offset complements the key, which reverses the order.
    return magnitude, _ALL_ONES, ~offset & _ALL_ONES


def fill_bits(dtype: str, largest: bool) -> int:
    """Gives the bits of the infinity, or of the integer, that ranks last."""
    sign = 1 << (BITS[dtype] - 1)
    if dtype in _MANTISSA_BITS:
        infinity = sign - (1 << _MANTISSA_BITS[dtype])
        return sign | infinity if largest else infinity
    lowest = sign if dtype == "int32" else 0
    return lowest if largest else lowest ^ _ALL_ONES
