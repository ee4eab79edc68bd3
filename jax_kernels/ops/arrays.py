"""Arguments as arrays, and the small reshapes that the operations' rules share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_array(value: Any, name: str) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
        if not hasattr(value, "__jax_array__"):
            raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__} {value!r:.60}")
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def is_empty(*shapes: Sequence[Any]) -> bool:
    return any(size == 0 for shape in shapes for size in shape)


def batch_first(arrays: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Under vmap: each array with the mapped axis in front, or an axis of size 1 there if it has none."""
    return [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
