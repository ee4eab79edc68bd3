"""Steps on arrays that several operations share: sums in which None is zero, batch axes, and widening."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from jax_kernels.operations.core.backend import Backend
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Shape, Tensor, is_one


def total(terms: Iterable[Tensor]) -> Tensor:
    """The sum of the terms, in which None stands for zero."""
    nonzero = [x for x in terms if x is not None]
    return functools.reduce(operator.add, nonzero) if nonzero else None


def product_rule(
    multiply: Callable[[Tensor, Tensor], Tensor], factors: Sequence[Tensor], tangents: Sequence[Tensor]
) -> Tensor:
    """The tangent of the product of the first two factors. None stands for zero."""
    pairs = (tangents[0], factors[1]), (factors[0], tangents[1])
    return total(multiply(a, b) for a, b in pairs if a is not None and b is not None)


def widened(xp: Backend, x: Tensor) -> Tensor:
    """The same values in float32, unless they have a wider type already."""
    return xp.cast(x, dtypes.common(dtypes.of(x), "float32"))


def scaled_to_float16(xp: Backend, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """An array as float16, and the power of two that was taken out along some axes to bring it into that range."""
    factor = xp.magnitude(x, axes)
    return xp.cast(x / factor, "float16"), factor


def broadcast_axes(shape: Shape, result: Shape) -> tuple[int, ...]:
    """The axes of a result along which an array of this shape is repeated to give it."""
    padded = (1,) * (len(result) - len(shape)) + tuple(shape)
    return tuple(i for i, size in enumerate(padded) if is_one(size) and not is_one(result[i]))


def summed_to(x: Tensor, shape: Shape) -> Tensor:
    """Sums an array down to a shape that broadcasts to its own."""
    if axes := broadcast_axes(shape, x.shape):
        x = x.sum(axes, keepdims=True)
    return x if len(x.shape) == len(shape) else x.reshape(shape)


def varying_rank(arrays: Iterable[Tensor], rank: int) -> int:
    """How many of the first `rank` axes there are, up to the last along which any of the arrays varies."""
    return max((axis + 1 for x in arrays for axis in range(rank) if not is_one(x.shape[axis])), default=0)


def drop_batch_axes(x: Tensor, kept: int, rank: int) -> Tensor:
    """Drops the batch axes from `kept` up to `rank`, which must have size 1."""
    return x.reshape(*x.shape[:kept], *x.shape[rank:])


def insert_batch_axes(x: Tensor, kept: int, rank: int) -> Tensor:
    """Inserts batch axes of size 1, from `kept` up to `rank`."""
    return x[(*[slice(None)] * kept, *[None] * (rank - kept))]


def summed_labels(count: int) -> list[str]:
    """Labels for the batch axes that a gradient is summed over."""
    return [f"s{i}" for i in range(count)]


def unbatched_size(sizes: Mapping[str, Extent]) -> Extent:
    """The product of the sizes of all labels but the batch's."""
    return math.prod(size for label, size in sizes.items() if not label.startswith("..."))
