"""Arrays and shapes of either framework, whose sizes may be symbolic."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

Tensor: TypeAlias = Any  # a JAX array or a torch tensor, or None for an operand that a call lacks
Extent: TypeAlias = Any  # an int, or a symbolic size
Shape = Sequence[Extent]


def is_one(size: Extent) -> bool:
    """Whether a size is known to be 1, so that its axis broadcasts. A symbolic size is not."""
    return isinstance(size, int) and size == 1


def is_empty(*shapes: Shape) -> bool:
    """Whether an array of any of these shapes has no entries."""
    return any(size == 0 for shape in shapes for size in shape)


def broadcast(shapes: Sequence[Shape]) -> tuple[Extent, ...] | None:
    """Broadcasts shapes as NumPy does, or gives None if they do not broadcast."""
    sizes = []
    for axis_sizes in itertools.zip_longest(*map(reversed, shapes)):
        size, *others = (size for size in axis_sizes if size is not None)
        for other in others:  # torch can compare a size that depends on the data with itself, and with nothing else.
            if other != size and other != 1:
                if size != 1:
                    return None
                size = other
        sizes.append(size)
    return tuple(reversed(sizes))
