"""Makes a quantised array from a checkpoint's parts or from saved leaves, and takes one apart again."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jax_kernels.operations.core import checks
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.quantized import array, codes
from jax_kernels.operations.quantized.array import (
    E8M0,
    LEAVES,
    NIBBLES_PER_PACK,
    Block,
    Format,
    QuantizedBase,
    QuantizedLeaves,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Shape, Tensor

# Scales and zero points of other types are stored as float32.
_STORED_SCALE_DTYPES = ("float32", "bfloat16", "float16", "int8", "uint8")


def _as_stored_scales(xp: Backend, x: Tensor, shape: Shape, block: Block, kept: Sequence[str]) -> Tensor:
    """Brings scales or zero points to the dtype and shape in which they are stored. Dtypes that are `kept` stay.

    Checkpoints often leave out the axes along which there is one block, and this restores them.
    """
    expected, dtype = array.scales_shape(shape, block), dtypes.of(x)
    squeezed = (*expected[:-2], *(count for count, size in zip(expected[-2:], block, strict=True) if size))
    if dtype == E8M0:
        x = xp.bitcast(x, "uint8")
    elif dtype not in kept:
        x = xp.cast(x, "float32")
    is_squeezed = tuple(x.shape) == squeezed or (block == (None, None) and tuple(x.shape) == (*squeezed, 1))
    return x.reshape(expected) if is_squeezed else x


def _signed_zero_points(xp: Backend, zero_points: Tensor, scales: Tensor) -> Tensor:
    """The zero points that go with unsigned codes once 8 is subtracted from those, to make them int4.

    bfloat16 holds any integer of 8 bits exactly.
    """
    if zero_points is None:
        return xp.zeros(scales.shape, "int8") - 8
    is_small = dtypes.is_integer(dtypes.of(zero_points)) and dtypes.bits(dtypes.of(zero_points)) <= 8
    return xp.cast(zero_points, "bfloat16" if is_small else "float32") - 8


def _as_bytes(xp: Backend, values: Tensor, format_: Format) -> Tensor:
    """Brings a checkpoint's values to their stored dtype, with two in each byte if they have 4 bits."""
    actual, stored = dtypes.of(values), "uint8" if format_.has_nibbles else format_.dtype
    if (actual, format_.dtype) in (("uint8", "float8_e4m3fn"), ("float4_e2m1fn_x2", "float4_e2m1fn")):
        return xp.bitcast(values, stored)
    if actual == stored:
        return values
    if actual == format_.dtype:
        return codes.paired(xp, codes.nearest(xp, xp.cast(values, "float32"), actual))
    pairs = f" that holds two {format_.dtype} in each byte" if format_.has_nibbles else ""
    raise TypeError(f"values must be {stored}{pairs}, got {actual}")


def _for_each_matrix(xp: Backend, x: Tensor, name: str, batch: Shape, last: Shape, dtype: str) -> Tensor:
    """Brings a leaf that all matrices may share, and that has the axes `last` for each, to its stored shape."""
    shape, stored = tuple(x.shape), (*batch, *[1] * (2 - len(last)), *last)
    if shape in (tuple(last), (*batch, *last), stored) or (not last and shape in ((1,), (*batch, 1))):
        is_shared = math.prod(shape) == math.prod(last)
        return xp.broadcast(xp.cast(x, dtype).reshape(stored[-2:] if is_shared else stored), stored)
    raise ValueError(
        f"{name} must have shape {tuple(last)}, or {(*batch, *last)} with one for each matrix, got {shape}"
    )


def check_order(order: np.ndarray) -> None:
    """Checks the numbers of an order, which a front end does wherever it can read them."""
    if order.ndim and order.dtype.kind in "iu" and (np.sort(order) != np.arange(order.shape[-1])).any():
        raise ValueError(
            "order must hold each number below k once. For GPTQ it is the stable argsort of g_idx, and not g_idx itself"
        )


def _check_scale_dtypes(given: QuantizedLeaves) -> None:
    """Checks the dtypes of a checkpoint's scales and zero points."""
    scales = dtypes.of(given.scales)
    if not (dtypes.is_float(scales) or scales == "uint8"):
        raise TypeError(f"scales must hold real floating-point numbers, or e8m0 as uint8, got {scales}")
    if given.zero_points is None:
        return
    zero_points = dtypes.of(given.zero_points)
    if zero_points in ("bool", E8M0) or dtypes.is_complex(zero_points):
        raise TypeError(f"zero_points must hold real numbers, got {zero_points}")
    if given.format.dtype == "int4" and zero_points.startswith("uint"):
        raise TypeError(
            f"int4 codes are signed, and these zero_points are {zero_points}. For codes from 0 to 15, as GPTQ and AWQ "
            "have, pass dtype='uint4'. If the codes are in two's complement, cast the zero points to int8"
        )


def from_parts(xp: Backend, given: QuantizedLeaves) -> QuantizedLeaves:
    """Makes an array of a checkpoint's parts, which stand in the places of its leaves."""
    format_, scales, zero_points = given.format, given.scales, given.zero_points
    if len(given.values.shape) < 2:
        raise ValueError(f"values must have an axis of rows and one along k, got shape {tuple(given.values.shape)}")
    values, length = _as_bytes(xp, given.values, format_), format_.block[1]
    is_unpacked = dtypes.bits(dtypes.of(given.values)) == 4 and not dtypes.of(given.values).endswith("_x2")
    has_odd_entry = is_unpacked and given.values.shape[-1] % 2 == 1
    _check_scale_dtypes(given)
    if format_.dtype == "uint4":
        values, zero_points = values ^ 0x88, _signed_zero_points(xp, zero_points, scales)
        format_ = format_._replace(dtype="int4")
    shape = tuple(values.shape)
    if format_.has_nibbles:
        if len(shape) == len(scales.shape) + 1 > 2 and 2 * shape[-1] == length:  # Each block has an axis of its own.
            values = values.reshape(*shape[:-2], shape[-2] * shape[-1])
        shape = (*values.shape[:-1], 2 * values.shape[-1] - has_odd_entry)
        values, format_ = array.pack_nibbles(xp, values, shape[-1], format_)
    kept = _STORED_SCALE_DTYPES if given.global_scale is None else (*_STORED_SCALE_DTYPES, "float8_e4m3fn")
    scales = _as_stored_scales(xp, scales, shape, format_.block, kept)
    if zero_points is not None:
        zero_points = _as_stored_scales(xp, zero_points, shape, format_.block, _STORED_SCALE_DTYPES)
    further = {}
    if given.global_scale is not None:
        checks.floats(given.global_scale, "global_scale")
        further["global_scale"] = _for_each_matrix(xp, given.global_scale, "global_scale", shape[:-2], (), "float32")
    if given.order is not None:
        checks.integers(given.order, "order")
        further["order"] = _for_each_matrix(xp, given.order, "order", shape[:-2], shape[-1:], "int32")
    array.check_fit(made := QuantizedLeaves(values, scales, zero_points, format_, **further), "the array")
    return array.new_array(made)


def named_leaves(leaves: object) -> dict[str, object]:
    """The leaves that a checkpoint restored as a mapping or a sequence, by their names, without any that is None."""
    named = leaves
    if isinstance(leaves, tuple | list) and len(leaves) in (2, 3, 5):
        named = dict(zip(LEAVES, leaves, strict=False))
    if not isinstance(named, Mapping) or any(named.get(name) is None for name in LEAVES[:2]):
        actual = f"the keys {list(named)}" if isinstance(named, Mapping) else type(leaves).__name__
        raise TypeError(f"leaves must hold values, scales and perhaps zero_points, by name or in order, got {actual}")
    return {name: named[name] for name in LEAVES if named.get(name) is not None}


def from_leaves(leaves: Mapping[str, Tensor], format_: Format, shape: object) -> QuantizedLeaves:
    if not isinstance(shape, tuple | list) or len(shape) < 2:
        raise TypeError(f"shape must be that of the array, (..., n, k), got {shape!r}")
    shape = tuple(checks.integer(size, "each size of shape") for size in shape)
    if format_.has_nibbles:
        format_ = format_._replace(dtype=format_.dtype.removeprefix("u"), padding=-shape[-1] % NIBBLES_PER_PACK)
    made = QuantizedLeaves(
        leaves["values"],
        leaves["scales"],
        leaves.get("zero_points"),
        format_,
        global_scale=leaves.get("global_scale"),
        order=leaves.get("order"),
    )
    expected = (*shape[:-1], (shape[-1] + format_.padding) // 2) if format_.has_nibbles else shape
    if tuple(made.values.shape) != expected:
        actual = tuple(made.values.shape)
        raise ValueError(
            f"the values of {format_.dtype} of shape {shape} must have shape {expected}, got shape {actual}"
        )
    array.check_fit(made, "the array")
    return array.new_array(made)


def parts(xp: Backend, x: QuantizedBase) -> tuple[Tensor, Tensor, Tensor]:
    """The values, scales and zero points in a checkpoint's layout, which `from_parts` takes."""
    array.check_fit(x, "this Quantized")
    values, scales, zero_points = x.leaves[:3]
    if x.format.dtype == "int4" and zero_points is not None and dtypes.of(zero_points) == "uint8":
        zero_points = xp.cast(zero_points, "bfloat16")  # A stored array may have these, and `from_parts` refuses them.
    if x.format.has_nibbles:
        values = array.cropped(codes.reorder_nibbles(xp, values, packs=False), x.shape[-2], (x.shape[-1] + 1) // 2)
    return values, xp.bitcast(scales, E8M0) if dtypes.of(scales) == "uint8" else scales, zero_points
