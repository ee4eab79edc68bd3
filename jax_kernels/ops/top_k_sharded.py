"""top_k along an axis that is split over devices: select on each, then among the candidates."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.kernels.top_k.plan import Options
from jax_kernels.ops.top_k_xla import within

# select(x, *lengths, options=...) gives values and indices along the last axis.
Select = Callable[..., Any]


def candidates(select: Select, x: jax.Array, lengths: list[jax.Array], starts: Any, options: Options) -> Any:
    """The best of each part `x[..., part, :]` of a row, with indices in the whole row. Parts begin at `starts`."""
    own = [jnp.maximum(length, 0)[..., None] - starts for length in lengths]
    values, indices = select(x, *own, options=dataclasses.replace(options, k=min(options.k, x.shape[-1])))
    return values, indices + starts[..., None]


def merge(
    select: Select, values: jax.Array, indices: jax.Array, lengths: list[jax.Array], size: int, options: Options
) -> Any:
    """The best of all candidates `[..., part, :]`, from parts of `size` entries.

    Among equal values, position follows index, so ties fall as in the whole row. The parts before a row's
    length are full and those after it empty, so the real candidates come first, and a length counts them.
    """
    *rows, parts, each = values.shape
    values, indices = (x.reshape(*rows, parts * each) for x in (values, indices))
    real = [jnp.clip(length, 0, parts * size) for length in lengths]
    real = [length // size * each + jnp.minimum(length % size, each) for length in real]
    values, positions = select(values, *real, options=dataclasses.replace(options, fill_index=0))
    indices = take(indices, positions)
    for length in lengths:
        indices = jnp.where(within(length, options.k), indices, jnp.int32(options.fill_index))
    return values, indices


def take(x: jax.Array, positions: jax.Array) -> jax.Array:
    """`x` at each row's positions, which are in bounds."""
    rows = tuple(range(x.ndim - 1))
    numbers = lax.GatherDimensionNumbers((), (x.ndim - 1,), (x.ndim - 1,), rows, rows)
    return lax.gather(x, positions[..., None], numbers, (1,) * x.ndim, mode="promise_in_bounds")
