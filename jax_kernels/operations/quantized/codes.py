"""How single numbers become the values of a quantised array, and back. array.py gives the nibbles' stored order."""

import itertools

from jax_kernels.kernels.quantized.planning.nf4 import NF4_VALUES
from jax_kernels.operations.core.backend import Backend
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor

# The midpoints between neighbouring magnitudes of e2m1. A tie goes to the even code.
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def reorder_nibbles(xp: Backend, x: Tensor, *, packs: bool) -> Tensor:
    """Reorders nibbles from a checkpoint's order to the stored one if `packs`, and otherwise back.

    In the terms of array.py's docstring, the low bit of j changes places with h.
    """
    *leading, width = x.shape
    groups = x.reshape(*leading, width // 16, *((2, 2, 4) if packs else (4, 2, 2)))
    groups = groups if packs else xp.moveaxis(groups, [-3, -1], [-1, -3])
    first, second = groups[..., :1, :], groups[..., 1:, :]
    groups = xp.concatenate([(first & 15) | (second << 4), (first >> 4) | (second & 240)], -2)
    return (xp.moveaxis(groups, [-3, -1], [-1, -3]) if packs else groups).reshape(*leading, width)


def paired(xp: Backend, codes: Tensor) -> Tensor:
    """Puts two neighbouring 4-bit codes into each byte, with the first in its low half."""
    *leading, k = codes.shape
    pairs = (xp.pad(codes & 15, 0, 1) if k % 2 else codes & 15).reshape(*leading, (k + 1) // 2, 2)
    return pairs[..., 0] | (pairs[..., 1] << 4)


def unpacked(xp: Backend, values: Tensor) -> Tensor:
    """The codes of stored 4-bit values in their true order, with any padding, as uint8."""
    # In the terms of array.py's docstring, each t and h have two bytes, of which nibble j is the entry. Shifts put
    # those in order with no transposition, which XLA would not fuse.
    *leading, width = values.shape
    pairs = xp.cast(values, "int16").reshape(*leading, width // 16, 1, 8, 2)
    shifts = xp.cast(4 * xp.arange(4), "int16").reshape(*[1] * (len(leading) + 1), 4, 1)
    return xp.cast(((pairs[..., 0] | (pairs[..., 1] << 8)) >> shifts) & 15, "uint8").reshape(*leading, 2 * width)


def nearest(xp: Backend, x: Tensor, dtype: str) -> Tensor:
    """The codes of the numbers of a 4-bit type that are nearest to float32 x, as uint8."""
    if dtypes.is_integer(dtype):
        return xp.cast(xp.cast(x.round(), "int32") & 15, "uint8")
    if dtype == "nf4":
        first, *others = (xp.cast(x > (low + high) / 2, "uint8") for low, high in itertools.pairwise(NF4_VALUES))
        return sum(others, first)
    passed = (abs(x) >= midpoint if i % 2 else abs(x) > midpoint for i, midpoint in enumerate(_E2M1_MIDPOINTS))
    return sum((xp.cast(is_past, "uint8") for is_past in passed), xp.cast(x < 0, "uint8") << 3)


def _nf4_by_selects(xp: Backend, codes: Tensor) -> Tensor:
    choices: list[Tensor] = list(NF4_VALUES)
    for bit in (1, 2, 4, 8):
        is_set = (codes & bit) != 0
        choices = [xp.where(is_set, high, low) for low, high in zip(choices[::2], choices[1::2], strict=True)]
    return xp.cast(choices[0], "float32")


def numbers(xp: Backend, codes: Tensor, dtype: str) -> Tensor:
    """The numbers that 4-bit codes stand for, in float32."""
    if dtype == "int4":
        return xp.cast(codes ^ 8, "float32") - 8
    if dtype == "nf4" and xp.conventions.fuses_steps:
        return _nf4_by_selects(xp, codes)
    if dtype == "nf4":  # The table is made on the device, since a CUDA graph could not capture its copy from the host.
        return _nf4_by_selects(xp, xp.arange(16))[xp.cast(codes, "int32")]
    magnitude = xp.cast(codes & 7, "float32")
    magnitude = xp.where(magnitude < 4, magnitude / 2, xp.where(magnitude < 6, magnitude - 2, 2 * magnitude - 8))
    return xp.where(codes > 7, -magnitude, magnitude)
