"""A quantised array: how it is stored, and how it is made from a real array or from a checkpoint's parts.

Version 1 of the stored format has three leaves, of the array's own rank.

- `values` of 8 bits are in their own dtype and order. Those of 4 bits are uint8, with each row padded to a multiple of
  32 entries. Of each 32, entry `8 * j + 2 * t + h` is in nibble `j + 4 * h` of the t-th little-endian word, which is
  the order in which a thread gives them to the MMA.
- `scales` has an entry for each block. uint8 stands for e8m0.
- `zero_points` has one too, or is None.

Version 2 is for an array that has either of two more leaves, which have its own rank too.

- `global_scale` is float32 [..., 1, 1], and multiplies all scales of a matrix. Those may then be e4m3.
- `order` is int32 [..., 1, k]. Column j of the other leaves is column `order[j]` of the array.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from jax_kernels.kernels.quantized.planning import tunables
from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH
from jax_kernels.operations.core import checks
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.quantized import codes
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Shape, Tensor, broadcast, is_one
from jax_kernels.runtime.tunable import dtype_name

Block = tunables.Block

VERSIONS = (1, 2)
# For each dtype of values, the magnitude to which `quantize` scales the largest entry of a block.
LARGEST_VALUE = {"float8_e4m3fn": 448, "int8": 127, "int4": 7, "float4_e2m1fn": 6, "nf4": 1}
NIBBLES_PER_PACK = 32  # the number of 4-bit entries that are stored together, in 16 bytes
LEAVES = ("values", "scales", "zero_points", "global_scale", "order")  # Version 1 has the first three.
E8M0 = "float8_e8m0fnu"
# Scales and zero points of other types are stored as float32.
_STORED_SCALE_DTYPES = ("float32", "bfloat16", "float16", "int8", "uint8")
# A framework that stores every step's result quantises a weight in about this many pieces, to save memory.
_PIECES = 16
_MIN_PIECE_ENTRIES = 1 << 20  # Smaller pieces would not be worth their launches.


class Format(NamedTuple):
    dtype: str
    block: Block
    padding: int = 0  # the number of unused entries at the end of each stored row
    version: int = 1
    # What `_reduced_size` gave for the last two axes when the array was made, or None if that is not known. It shows
    # whether the leaves have since been cut or joined inside a block, which their shapes alone do not. With an order,
    # which allows no cut along k, the second is k itself.
    reduced_shape: tuple[int, int] | None = None

    @property
    def has_nibbles(self) -> bool:
        return dtypes.bits(self.dtype) == 4

    def row_length(self, width: Extent) -> Extent:
        """The number of entries in a row whose values are stored in `width` bytes."""
        return 2 * width - self.padding if self.has_nibbles else width

    @property
    def leaf_names(self) -> tuple[str, ...]:
        return LEAVES[:3] if self.version == 1 else LEAVES

    @property
    def text(self) -> str:
        """The form in which torch's ops and Flax's state hold it."""
        return f"{self.version},{self.dtype},{self.block[0] or 0},{self.block[1] or 0},{self.padding}"

    @property
    def pytree_text(self) -> str:
        """The form in which pytrees and JAX's exports hold it."""
        return f"{self.text};{self.reduced_shape[0]},{self.reduced_shape[1]}" if self.reduced_shape else self.text

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a format from its `text` or its `pytree_text`."""
        if (version := text.split(",")[0]) not in [str(known) for known in VERSIONS]:
            raise ValueError(f"this Quantized has format {version}, and this release reads formats 1 and 2")
        _, dtype, rows, length, padding, *reduced = text.replace(";", ",").split(",")
        block, shape = (int(rows) or None, int(length) or None), (int(reduced[0]), int(reduced[1])) if reduced else None
        return cls(dtype, block, int(padding), int(version), shape)


# What `compute_dtype` rounds activations to.
ACTIVATION_FORMAT = Format("float8_e4m3fn", (1, BLOCK_LENGTH))


class QuantizedBase:
    """What every form of a quantised array shares. A subclass decides how it holds these attributes."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor
    format: Format
    global_scale: Tensor
    order: Tensor

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        """The leaves that its version has, with None for any that it lacks."""
        first = self.values, self.scales, self.zero_points
        return first if self.format.version == 1 else (*first, self.global_scale, self.order)

    @property
    def named_leaves(self) -> dict[str, Tensor]:
        """The leaves that are not None, by name."""
        return {name: x for name, x in zip(LEAVES, self.leaves, strict=False) if x is not None}

    @property
    def shape(self) -> tuple[Extent, ...]:
        """The shape of the array that this one stands for."""
        batch = broadcast([x.shape[:-2] for x in self.leaves if x is not None]) or self.values.shape[:-2]
        n, width = self.values.shape[-2:]
        return (*batch, n, self.format.row_length(width))

    @property
    def ndim(self) -> int:
        return len(self.values.shape)

    @property
    def block(self) -> Block:
        return self.format.block

    @property
    def is_scaled_by_rows(self) -> bool:
        """Whether it is 8-bit values times one scale in each row."""
        is_bare = self.zero_points is None and self.format.version == 1
        return not self.format.has_nibbles and is_bare and is_one(self.scales.shape[-1])


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedLeaves(QuantizedBase):
    values: Tensor
    scales: Tensor
    zero_points: Tensor
    format: Format
    global_scale: Tensor = dataclasses.field(default=None, kw_only=True)
    order: Tensor = dataclasses.field(default=None, kw_only=True)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        return dataclasses.replace(self, **{name: function(x) for name, x in self.named_leaves.items()})


Leaves = TypeVar("Leaves", bound=QuantizedLeaves)


def leaves_of(x: QuantizedBase) -> QuantizedLeaves:
    return QuantizedLeaves(x.values, x.scales, x.zero_points, x.format, global_scale=x.global_scale, order=x.order)


def description(x: QuantizedBase) -> str:
    """How an array is quantised, in words. Two arrays of one shape have the same only if their leaves are alike."""
    zeros = "no" if x.zero_points is None else dtypes.of(x.zero_points)
    scales = f"{dtypes.of(x.scales)} scales"
    if x.global_scale is not None:
        scales += ", a global scale"
    if x.order is not None:
        scales += ", an order"
    return f"{x.format.dtype} in blocks of {x.block}, with {scales} and {zeros} zero points"


def format_of(dtype: object, block: object, *, takes_unsigned: bool = False) -> Format:
    """The format that a caller names. Only `from_parts` sees "uint4", which it stores as int4."""
    known = [*LARGEST_VALUE, "uint4"] if takes_unsigned else list(LARGEST_VALUE)
    if (name := dtype_name(dtype).removesuffix("_x2")) not in known:
        raise ValueError(f"dtype must be one of {', '.join(known)}, got {name}")
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise TypeError(f"block must be a pair (rows, entries along k), with None for a whole axis, got {block!r}")
    rows, length = (None if size is None else checks.integer(size, "each size of block") for size in block)
    if any(size is not None and size < 1 for size in (rows, length)):
        raise ValueError(f"the sizes of block must be 1 or more, or None, got {block!r}")
    return Format(name, (rows, length))


def _reduced_size(size: Extent, block: int | None) -> int:
    """The size of an axis with all whole blocks but one removed, or 0 where no cut can fall inside a block."""
    if not block or block == 1 or not isinstance(size, int):
        return 0
    return size if size <= block else block + size % block


def new_array(x: QuantizedLeaves) -> QuantizedLeaves:
    """A new array, whose format has the lowest version that holds it, and records where its blocks end."""
    (n, k), version = x.shape[-2:], 1 if x.global_scale is None and x.order is None else 2
    reduced = _reduced_size(n, x.block[0]), _reduced_size(k, x.block[1] if x.order is None else k)
    return dataclasses.replace(x, format=x.format._replace(version=version, reduced_shape=reduced))


def check_uncut(x: QuantizedBase, name: str) -> None:
    """Refuses leaves that were cut or joined inside a block.

    An axis that had at most one block, and now has at most one, is still right whatever its length.
    """
    reduced, shape = x.format.reduced_shape, x.values.shape
    if not reduced or reduced == (0, 0) or len(shape) < 2:
        return
    k = x.format.row_length(shape[-1])
    if x.order is not None and reduced[1] not in (0, k):
        raise ValueError(
            f"{name} has an order, so it cannot be cut or joined along k, which was {reduced[1]} and is {k}"
        )
    blocks = x.block if x.order is None else (x.block[0], None)
    for axis, size, block, original in zip(("rows", "entries along k"), (shape[-2], k), blocks, reduced, strict=True):
        current = _reduced_size(size, block) if original else 0
        if block and current and current != original and max(current, original) > block:
            raise ValueError(
                f"{name} has blocks of {x.block}, and was cut or joined inside one, so its scales no longer belong to "
                f"its {size} {axis}. Cut and join it only at multiples of {block}, or quantise each part by itself"
            )


def _scales_shape(shape: Shape, block: Block) -> tuple[Extent, ...]:
    """The shape of the scales of an array, which have an entry for each block."""
    counts = ((axis + size - 1) // size if size else 1 for axis, size in zip(shape[-2:], block, strict=True))
    return (*shape[:-2], *counts)


def check_fit(x: QuantizedBase, name: str) -> None:
    """Checks that the leaves still fit each other and the format, since a pytree's can be sliced or sharded apart."""
    Format.parse(x.format.text)
    stored = "uint8" if x.format.has_nibbles else x.format.dtype
    if (
        x.ndim < 2
        or dtypes.of(x.values) != stored
        or (x.format.has_nibbles and x.values.shape[-1] % (NIBBLES_PER_PACK // 2))
    ):
        whole = f", in rows that are whole multiples of {NIBBLES_PER_PACK // 2} bytes" if x.format.has_nibbles else ""
        actual = f"{dtypes.of(x.values)} of shape {tuple(x.values.shape)}"
        raise ValueError(f"the values of {name} must be a matrix or a stack of them in {stored}{whole}, got {actual}")
    if dtypes.of(x.scales) == "float8_e4m3fn" and x.global_scale is None:
        raise ValueError(f"{name} has scales in float8_e4m3fn, which go with a global_scale, and it has none")
    check_uncut(x, name)
    shape = (*x.values.shape[:-2], *x.shape[-2:])
    for part, leaf in (("scales", x.scales), ("zero_points", x.zero_points)):
        if leaf is not None and tuple(leaf.shape) != _scales_shape(shape, x.block):
            raise ValueError(
                f"{part} must have shape {_scales_shape(shape, x.block)}, with an entry for each block of {x.block} in "
                f"{name}, which has shape {shape}, got shape {tuple(leaf.shape)}"
            )
    for part, leaf, last in (("global_scale", x.global_scale, 1), ("order", x.order, shape[-1])):
        if leaf is not None and tuple(leaf.shape) != (*shape[:-2], 1, last):
            raise ValueError(
                f"{part} must have shape {(*shape[:-2], 1, last)} in {name}, which has shape {shape}, got shape "
                f"{tuple(leaf.shape)}"
            )


def _padded(xp: Backend, x: Tensor, rows: Extent, columns: Extent) -> Tensor:
    return x if rows == 0 and columns == 0 else xp.pad(x, rows, columns)


def _cropped(x: Tensor, rows: Extent, columns: Extent) -> Tensor:
    x = x if x.shape[-2] == rows else x[..., :rows, :]
    return x if x.shape[-1] == columns else x[..., :columns]


def _to_blocks(xp: Backend, x: Tensor, block: Block) -> Tensor:
    """Reshapes x to [..., blocks down, rows, blocks across, entries], and pads short blocks with zeros."""
    (*batch, down, across), (n, k) = _scales_shape(x.shape, block), x.shape[-2:]
    rows, length = (
        size if size and not is_one(count) else axis
        for size, count, axis in ((block[0], down, n), (block[1], across, k))
    )
    rows, length = rows + (rows == 0), length + (length == 0)  # A block of an empty axis has one entry of padding.
    x = _padded(xp, x, down * rows - n, across * length - k)
    # On an explicit mesh, JAX splits or merges only one axis at a time.
    return x.reshape(*batch, down, rows, across * length).reshape(*batch, down, rows, across, length)


def _from_blocks(x: Tensor, like: Tensor) -> Tensor:
    """Joins the blocks that `_to_blocks` gave into matrices, and crops those to the size of `like`."""
    *batch, down, rows, across, length = x.shape
    x = x.reshape(*batch, down, rows, across * length).reshape(*batch, down * rows, across * length)
    return _cropped(x, *like.shape[-2:])


def _pack_nibbles(xp: Backend, pairs: Tensor, k: Extent, format_: Format) -> tuple[Tensor, Format]:
    """Turns bytes of two neighbouring codes into the stored values, and gives the format with their padding."""
    if not isinstance(k, int) and not xp.conventions.has_symbolic_ints:
        raise ValueError(f"k must be known when the call is traced for 4-bit values, got {k}")
    padding = int(-k % NIBBLES_PER_PACK)
    values = codes.reorder_nibbles(xp, _padded(xp, pairs, 0, (k + padding) // 2 - pairs.shape[-1]), packs=True)
    return values, format_._replace(padding=padding)


def _peaks(xp: Backend, x: Tensor, block: Block) -> Tensor:
    """The largest magnitude in each block, in float32."""
    return xp.largest(abs(_to_blocks(xp, xp.cast(x, "float32"), block)), [-3, -1])[..., 0, :, 0]


def _quantize_piece(xp: Backend, x: Tensor, format_: Format, peaks: Tensor = None) -> QuantizedLeaves:
    """Quantises whole rows. If their blocks go on in other pieces, `peaks` has those blocks' largest magnitudes."""
    wide, largest = xp.cast(x, "float32"), LARGEST_VALUE[format_.dtype]
    scales = (_peaks(xp, wide, format_.block) if peaks is None else peaks) / largest
    divisors = xp.where(scales > 0, scales, 1)[..., None, :, None]
    scaled = _from_blocks(_to_blocks(xp, wide, format_.block) / divisors, x).clip(-largest, largest)
    if format_.has_nibbles:
        pairs = codes.paired(xp, codes.nearest(xp, scaled, format_.dtype))
        values, format_ = _pack_nibbles(xp, pairs, x.shape[-1], format_)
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


def check_quantizable(x: Tensor) -> None:
    if not dtypes.is_float(dtypes.of(x)):
        raise TypeError(f"x must hold real floating-point numbers, got {dtypes.of(x)}")
    if len(x.shape) < 2:
        raise ValueError(f"x must be [..., n, k], got shape {tuple(x.shape)}")


def quantize(xp: Backend, x: Tensor, format_: Format) -> QuantizedLeaves:
    """Quantises an array that `check_quantizable` accepts, by array steps alone."""
    # Activations are quantised on every call, where the launches of many pieces would cost more than the memory does.
    if xp.conventions.fuses_steps or format_ == ACTIVATION_FORMAT or any(map(xp.is_symbolic, x.shape)):
        return new_array(_quantize_piece(xp, x, format_))
    return new_array(_quantize_in_pieces(xp, x, format_, max(_MIN_PIECE_ENTRIES, math.prod(x.shape) // _PIECES)))


def _as_stored_scales(xp: Backend, x: Tensor, shape: Shape, block: Block, kept: Sequence[str]) -> Tensor:
    """Brings scales or zero points to the dtype and shape in which they are stored. Dtypes that are `kept` stay.

    Checkpoints often leave out the axes along which there is one block, and this restores them.
    """
    expected, dtype = _scales_shape(shape, block), dtypes.of(x)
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
        values, format_ = _pack_nibbles(xp, values, shape[-1], format_)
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
    check_fit(made := QuantizedLeaves(values, scales, zero_points, format_, **further), "the array")
    return new_array(made)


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
    array = QuantizedLeaves(
        leaves["values"],
        leaves["scales"],
        leaves.get("zero_points"),
        format_,
        global_scale=leaves.get("global_scale"),
        order=leaves.get("order"),
    )
    expected = (*shape[:-1], (shape[-1] + format_.padding) // 2) if format_.has_nibbles else shape
    if tuple(array.values.shape) != expected:
        actual = tuple(array.values.shape)
        raise ValueError(
            f"the values of {format_.dtype} of shape {shape} must have shape {expected}, got shape {actual}"
        )
    check_fit(array, "the array")
    return new_array(array)


def parts(xp: Backend, x: QuantizedBase) -> tuple[Tensor, Tensor, Tensor]:
    """The values, scales and zero points in a checkpoint's layout, which `from_parts` takes."""
    check_fit(x, "this Quantized")
    values, scales, zero_points = x.leaves[:3]
    if x.format.dtype == "int4" and zero_points is not None and dtypes.of(zero_points) == "uint8":
        zero_points = xp.cast(zero_points, "bfloat16")  # A stored array may have these, and `from_parts` refuses them.
    if x.format.has_nibbles:
        values = _cropped(codes.reorder_nibbles(xp, values, packs=False), x.shape[-2], (x.shape[-1] + 1) // 2)
    return values, xp.bitcast(scales, E8M0) if dtypes.of(scales) == "uint8" else scales, zero_points


def float32_scales(xp: Backend, scales: Tensor) -> Tensor:
    """The scales in float32. Those in uint8 are decoded as e8m0."""
    if dtypes.of(scales) != "uint8":
        return xp.cast(scales, "float32")
    bits = xp.cast(scales, "int32")
    return xp.bitcast((bits << 23) | (xp.cast((bits == 0) | (bits == 255), "int32") << 22), "float32")


def _decode_values(xp: Backend, x: QuantizedBase) -> Tensor:
    """The values in float32, before zero points and scales are applied."""
    if not x.format.has_nibbles:
        return xp.cast(x.values, "float32")
    return codes.numbers(xp, _cropped(codes.unpacked(xp, x.values), *x.shape[-2:]), x.format.dtype)


def dequantize(xp: Backend, x: QuantizedBase) -> Tensor:
    x = without_global_scale(xp, leaves_of(x))
    numbers = _decode_values(xp, x)
    blocks = _to_blocks(xp, numbers, x.block)
    if x.zero_points is not None:
        blocks = blocks - xp.cast(x.zero_points, "float32")[..., None, :, None]
    real = _from_blocks(blocks * float32_scales(xp, x.scales)[..., None, :, None], numbers)
    return real if x.order is None else xp.put(xp.zeros(real.shape, "float32"), xp.cast(x.order, "int64"), real, -1)


def without_global_scale(xp: Backend, x: Leaves) -> Leaves:
    """The same array, with any global scale multiplied into float32 scales."""
    if x.global_scale is None:
        return x
    format_ = x.format._replace(version=1 if x.order is None else 2)
    return dataclasses.replace(
        x, scales=float32_scales(xp, x.scales) * x.global_scale, global_scale=None, format=format_
    )


def without_order(x: Leaves) -> Leaves:
    """The array whose columns are those that are stored. It has no global scale."""
    return dataclasses.replace(x, order=None, format=x.format._replace(version=1, reduced_shape=None))


def with_single_row_blocks(xp: Backend, x: QuantizedLeaves) -> QuantizedLeaves:
    """The same array in blocks of one row, so that its rows can be taken apart."""
    if x.block[0] == 1:
        return x
    n = x.shape[-2]

    def repeated(leaf: Tensor) -> Tensor:
        *batch, down, across = leaf.shape
        rows = n if is_one(down) else x.block[0]
        by_row = xp.broadcast(leaf[..., None, :], (*batch, down, rows, across)).reshape(*batch, down * rows, across)
        return _cropped(by_row, n, across)

    scales, zero_points = (leaf if leaf is None else repeated(leaf) for leaf in x.leaves[1:3])
    return dataclasses.replace(
        x, scales=scales, zero_points=zero_points, format=x.format._replace(block=(1, x.block[1]), reduced_shape=None)
    )
