"""A quantised array: how it is stored, and the numbers that it stands for. quantize.py and parts.py make one.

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
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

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


def scales_shape(shape: Shape, block: Block) -> tuple[Extent, ...]:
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
        if leaf is not None and tuple(leaf.shape) != scales_shape(shape, x.block):
            raise ValueError(
                f"{part} must have shape {scales_shape(shape, x.block)}, with an entry for each block of {x.block} in "
                f"{name}, which has shape {shape}, got shape {tuple(leaf.shape)}"
            )
    for part, leaf, last in (("global_scale", x.global_scale, 1), ("order", x.order, shape[-1])):
        if leaf is not None and tuple(leaf.shape) != (*shape[:-2], 1, last):
            raise ValueError(
                f"{part} must have shape {(*shape[:-2], 1, last)} in {name}, which has shape {shape}, got shape "
                f"{tuple(leaf.shape)}"
            )


def padded(xp: Backend, x: Tensor, rows: Extent, columns: Extent) -> Tensor:
    return x if rows == 0 and columns == 0 else xp.pad(x, rows, columns)


def cropped(x: Tensor, rows: Extent, columns: Extent) -> Tensor:
    x = x if x.shape[-2] == rows else x[..., :rows, :]
    return x if x.shape[-1] == columns else x[..., :columns]


def to_blocks(xp: Backend, x: Tensor, block: Block) -> Tensor:
    """Reshapes x to [..., blocks down, rows, blocks across, entries], and pads short blocks with zeros."""
    (*batch, down, across), (n, k) = scales_shape(x.shape, block), x.shape[-2:]
    rows, length = (
        size if size and not is_one(count) else axis
        for size, count, axis in ((block[0], down, n), (block[1], across, k))
    )
    rows, length = rows + (rows == 0), length + (length == 0)  # A block of an empty axis has one entry of padding.
    x = padded(xp, x, down * rows - n, across * length - k)
    # On an explicit mesh, JAX splits or merges only one axis at a time.
    return x.reshape(*batch, down, rows, across * length).reshape(*batch, down, rows, across, length)


def from_blocks(x: Tensor, like: Tensor) -> Tensor:
    """Joins the blocks that `to_blocks` gave into matrices, and crops those to the size of `like`."""
    *batch, down, rows, across, length = x.shape
    x = x.reshape(*batch, down, rows, across * length).reshape(*batch, down * rows, across * length)
    return cropped(x, *like.shape[-2:])


def pack_nibbles(xp: Backend, pairs: Tensor, k: Extent, format_: Format) -> tuple[Tensor, Format]:
    """Turns bytes of two neighbouring codes into the stored values, and gives the format with their padding."""
    if not isinstance(k, int) and not xp.conventions.has_symbolic_ints:
        raise ValueError(f"k must be known when the call is traced for 4-bit values, got {k}")
    padding = int(-k % NIBBLES_PER_PACK)
    values = codes.reorder_nibbles(xp, padded(xp, pairs, 0, (k + padding) // 2 - pairs.shape[-1]), packs=True)
    return values, format_._replace(padding=padding)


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
    return codes.numbers(xp, cropped(codes.unpacked(xp, x.values), *x.shape[-2:]), x.format.dtype)


def dequantize(xp: Backend, x: QuantizedBase) -> Tensor:
    x = without_global_scale(xp, leaves_of(x))
    numbers = _decode_values(xp, x)
    blocks = to_blocks(xp, numbers, x.block)
    if x.zero_points is not None:
        blocks = blocks - xp.cast(x.zero_points, "float32")[..., None, :, None]
    real = from_blocks(blocks * float32_scales(xp, x.scales)[..., None, :, None], numbers)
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
        return cropped(by_row, n, across)

    scales, zero_points = (leaf if leaf is None else repeated(leaf) for leaf in x.leaves[1:3])
    return dataclasses.replace(
        x, scales=scales, zero_points=zero_points, format=x.format._replace(block=(1, x.block[1]), reduced_shape=None)
    )
