"""Quantises real arrays by array steps. Rounding activations to fp8 is also an operation, since it has a kernel."""

import dataclasses
import math
from typing import NamedTuple

from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH, QUANTIZE
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.core.rules import Plan, Rules
from jax_kernels.operations.quantized import array, codes
from jax_kernels.operations.quantized.array import (
    ACTIVATION_FORMAT,
    LARGEST_VALUE,
    LEAVES,
    Block,
    Format,
    QuantizedLeaves,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor

# A framework that stores every step's result quantises a weight in about this many pieces, to save memory.
_PIECES = 16
_MIN_PIECE_ENTRIES = 1 << 20  # Smaller pieces would not be worth their launches.


class Operands(NamedTuple):
    x: Tensor


class Options(NamedTuple):
    blocks: int  # the number of blocks in a row


QUANTIZATION = Operation(
    name="quantize",
    operands=Operands,
    options=Options,
    results=("values", "scales"),
    axes="x: m k -> m k, m blocks",
    dtypes=lambda x, options: [ACTIVATION_FORMAT.dtype, "float32"],
    split="... m",
    separable=lambda x, options: "m",
)


def _peaks(xp: Backend, x: Tensor, block: Block) -> Tensor:
    """The largest magnitude in each block, in float32."""
    return xp.largest(abs(array.to_blocks(xp, xp.cast(x, "float32"), block)), [-3, -1])[..., 0, :, 0]


def _quantize_piece(xp: Backend, x: Tensor, format_: Format, peaks: Tensor = None) -> QuantizedLeaves:
    """Quantises whole rows. If their blocks go on in other pieces, `peaks` has those blocks' largest magnitudes."""
    wide, largest = xp.cast(x, "float32"), LARGEST_VALUE[format_.dtype]
    scales = (_peaks(xp, wide, format_.block) if peaks is None else peaks) / largest
    divisors = xp.where(scales > 0, scales, 1)[..., None, :, None]
    scaled = array.from_blocks(array.to_blocks(xp, wide, format_.block) / divisors, x).clip(-largest, largest)
    if format_.has_nibbles:
        pairs = codes.paired(xp, codes.nearest(xp, scaled, format_.dtype))
        values, format_ = array.pack_nibbles(xp, pairs, x.shape[-1], format_)
    elif format_.dtype == "int8":
        values = xp.cast(scaled.round(), "int8")
    else:  # On a GPU, XLA would otherwise drop this cast together with one that widens the values again.
        values = xp.stored(xp.cast(scaled, format_.dtype))
    return QuantizedLeaves(values, scales, None, format_)


def _quantize_in_pieces(xp: Backend, x: Tensor, format_: Format, entries: int) -> QuantizedLeaves:
    """Quantises pieces of about so many entries in turn. They are cut along the first axis that allows it."""
    total, rows = math.prod(x.shape), format_.block[0]
    axis = next((i for i, size in enumerate(x.shape[:-2]) if size > 1), len(x.shape) - 2)
    cuts_rows = axis == len(x.shape) - 2
    unit = (rows or 1) if cuts_rows else 1
    size = unit * max(1, x.shape[axis] * entries // max(1, total) // unit)
    if size >= x.shape[axis]:
        return _quantize_piece(xp, x, format_)
    pieces = [x[(*[slice(None)] * axis, slice(start, start + size))] for start in range(0, x.shape[axis], size)]
    if cuts_rows and rows is None:  # All pieces share their scales.
        peaks = xp.largest(xp.concatenate([_peaks(xp, piece, format_.block) for piece in pieces], -2), [-2])
        done = [_quantize_piece(xp, piece, format_, peaks) for piece in pieces]
        return dataclasses.replace(done[0], values=xp.concatenate([each.values for each in done], axis))
    done = [_quantize_in_pieces(xp, piece, format_, entries) for piece in pieces]
    values, scales = (xp.concatenate([getattr(each, name) for each in done], axis) for name in LEAVES[:2])
    return QuantizedLeaves(values, scales, None, done[0].format)


def _check(x: Tensor) -> None:
    if not dtypes.is_float(dtypes.of(x)):
        raise TypeError(f"x must hold real floating-point numbers, got {dtypes.of(x)}")
    if len(x.shape) < 2:
        raise ValueError(f"x must be [..., n, k], got shape {tuple(x.shape)}")


def by_array_steps(xp: Backend, x: Tensor, format_: Format) -> QuantizedLeaves:
    """Quantises an array of floats without the kernel."""
    # Activations are quantised on every call, where the launches of many pieces would cost more than the memory does.
    if xp.conventions.fuses_steps or format_ == ACTIVATION_FORMAT or any(map(xp.is_symbolic, x.shape)):
        return array.new_array(_quantize_piece(xp, x, format_))
    return array.new_array(_quantize_in_pieces(xp, x, format_, max(_MIN_PIECE_ENTRIES, math.prod(x.shape) // _PIECES)))


def _plain(xp: Backend, x: Operands, options: Options) -> Results:
    return by_array_steps(xp, x.x, ACTIVATION_FORMAT).leaves[:2]


def launch(xp: Backend, x: Tensor) -> Results:
    """Launches the kernel from within a plan, and gives the values and the scales."""
    return xp.launch(QUANTIZE, [xp.dense(x)], None)


def quantize(xp: Backend, x: Tensor, format_: Format, *, may_launch: bool = True) -> QuantizedLeaves:
    """Checks and quantises an array. The activations' format goes through the operation, and so may take its kernel."""
    _check(x)
    if not may_launch or format_ != ACTIVATION_FORMAT or not isinstance(k := x.shape[-1], int) or k == 0:
        return by_array_steps(xp, x, format_)
    values, scales = xp.call(QUANTIZATION, Operands(x), Options(-(-k // BLOCK_LENGTH)))
    return array.new_array(QuantizedLeaves(values, scales, None, format_))


RULES = (
    Rules(
        operation=QUANTIZATION,
        plain=_plain,
        is_composite=True,
        plan=lambda types, options, devices: Plan(lambda xp, x: launch(xp, x.x)),
        outruns_plain=lambda x: False,
        heeds_invariance=False,
    ),
)
