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


def as_counts(value: Any, name: str) -> jax.Array:
    """Integers from the host are clamped first, because JAX would wrap them as it narrows them."""
    if isinstance(value, int | np.integer | np.ndarray) and np.asarray(value).dtype.kind in "iu":
        value = np.clip(value, 0, 2**31 - 1).astype(np.int32)
    return as_array(value, name)


def narrow_counts(counts: jax.Array) -> jax.Array:
    return (jnp.clip(counts, 0, 2**31 - 1) if jnp.iinfo(counts.dtype).max >= 2**31 else counts).astype(jnp.int32)


def is_empty(*shapes: Sequence[Any]) -> bool:
    return any(size == 0 for shape in shapes for size in shape)


def batch_first(arrays: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Under vmap: each array with the mapped axis in front, or an axis of size 1 there if it has none."""
    return [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
