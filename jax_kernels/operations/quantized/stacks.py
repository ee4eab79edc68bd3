"""Indexes and joins quantised arrays along their leading axes, which all their leaves share."""

import dataclasses
from collections.abc import Sequence

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.quantized import array
from jax_kernels.operations.quantized.array import QuantizedBase, QuantizedLeaves
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def _axes_taken(index: object) -> int:
    """How many axes one item of an index applies to."""
    if index is None or index is Ellipsis:
        return 0
    return len(index.shape) if hasattr(index, "shape") and dtypes.of(index) == "bool" else 1


def indexed(x: QuantizedBase, index: object) -> QuantizedLeaves:
    """Indexes the leading axes as an array's. The last two are stored in blocks, and so stay whole."""
    array.check_fit(x, "this Quantized")
    items, rank = index if isinstance(index, tuple) else (index,), x.ndim - 2
    if any(item is Ellipsis for item in items[:-1]) or sum(map(_axes_taken, items)) > rank:
        raise IndexError(
            f"only the leading axes of a Quantized can be indexed, of which one of shape {x.shape} has {rank}, "
            f"got {index!r:.60}"
        )
    axis = 0
    for item in items:  # JAX would clamp such an index, and give another matrix.
        if type(item) is int and not -x.shape[axis] <= item < x.shape[axis]:
            raise IndexError(f"index {item} is out of bounds for axis {axis} of a Quantized of shape {x.shape}")
        axis += _axes_taken(item)
    return array.leaves_of(x).mapped(lambda leaf: leaf[index])


def stacked(xp: Backend, arrays: Sequence[object], kind: type[QuantizedBase]) -> QuantizedLeaves:
    """Joins arrays of a kind, which have one shape and format, along a new first axis."""
    members = [x for x in arrays if isinstance(x, kind)]
    if not members or len(members) < len(arrays):
        raise TypeError(f"stack takes one Quantized or more, got {[type(x).__name__ for x in arrays]!r:.80}")
    for number, x in enumerate(members):
        array.check_fit(x, f"array {number}")
        if (x.shape, array.description(x)) != (members[0].shape, array.description(members[0])):
            first, other = (f"{array.description(each)}, of shape {each.shape}" for each in (members[0], x))
            raise ValueError(
                f"stack takes arrays that are alike, but array 0 is {first}, and array {number} is {other}"
            )

    def joined(name: str) -> Tensor:
        return xp.concatenate([getattr(x, name)[None] for x in members], 0)

    return dataclasses.replace(array.leaves_of(members[0]), **{name: joined(name) for name in members[0].named_leaves})
