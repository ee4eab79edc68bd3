"""The constants that turn a dtype's bits into order keys (rows.py), and what fills an empty slot."""

from typing import Literal

# "by sign" ranks a positive NaN above +inf and a negative one below -inf, as XLA does. "largest" ranks both above +inf.
NanOrder = Literal["by sign", "largest"]

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int32": 32, "uint32": 32}
_MANTISSA_BITS = {"float32": 23, "bfloat16": 7, "float16": 10}
_WORD = 0xFFFFFFFF


def order_constants(dtype: str, largest: bool, nan_order: NanOrder) -> tuple[int, int, int]:
    """Magnitude, scale and offset."""
    bits, mantissa = BITS[dtype], _MANTISSA_BITS.get(dtype, 0)
    magnitude = 0 if not mantissa else 0x7FFFFFFF if bits == 32 else 0x7FFF7FFF
    offset = 0 if dtype == "uint32" else 1 << 31
    if nan_order == "largest":
        # The negative NaNs have the lowest keys. Taking their number off wraps them round to the top.
        offset -= ((1 << mantissa) - 1) << (32 - bits)
    return (magnitude, 1, offset) if largest else (magnitude, _WORD, ~offset & _WORD)


def fill_bits(dtype: str, largest: bool) -> int:
    """The infinity, or the integer, that ranks last."""
    sign = 1 << (BITS[dtype] - 1)
    if dtype in _MANTISSA_BITS:
        infinity = sign - (1 << _MANTISSA_BITS[dtype])
        return sign | infinity if largest else infinity
    lowest = sign if dtype == "int32" else 0
    return lowest if largest else lowest ^ _WORD
