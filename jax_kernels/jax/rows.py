"""A scatter-add without atomic additions: the terms are sorted by their rows, and each row's run of them is summed."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.runtime.shapes import Extent

Run = tuple[jax.Array, jax.Array]  # sorted positions, and for each the sum of the terms so far that have that position


def _joined(earlier: Run, later: Run) -> Run:
    return later[0], jnp.where((earlier[0] == later[0])[:, None], earlier[1] + later[1], later[1])


def _running_sums(positions: jax.Array, terms: jax.Array) -> jax.Array:
    if not jax.export.is_symbolic_dim(count := positions.shape[0]):
        return lax.associative_scan(_joined, (positions, terms))[1]

    # An associative scan cannot have a symbolic length, so this one doubles its reach in a loop.
    def double(step: jax.Array, sums: jax.Array) -> jax.Array:
        earlier = jnp.arange(count) - (1 << step)
        return _joined(
            (jnp.where(earlier < 0, -1, positions[earlier.clip(0)]), sums[earlier.clip(0)]), (positions, sums)
        )[1]

    return lax.fori_loop(0, 32 - lax.clz(jnp.asarray(count - 1, jnp.int32)), double, terms)


def _add_rows(n: Extent, terms: jax.Array, positions: jax.Array) -> jax.Array:
    places = lax.iota(jnp.int32, positions.shape[0])
    positions, order = lax.sort_key_val(positions, places)
    last_of_run = jnp.full_like(order, -1, shape=(n,)).at[positions].max(places, indices_are_sorted=True)
    return (
        _running_sums(positions, terms[order])
        .at[last_of_run]
        .get(mode="fill", fill_value=0, wrap_negative_indices=False)
    )


def add_rows(terms: jax.Array, positions: jax.Array, n: Extent) -> jax.Array:
    """As `Backend.add_rows`."""
    add: Callable[[jax.Array, jax.Array], jax.Array] = functools.partial(_add_rows, n)
    for _ in positions.shape[:-1]:
        add = jax.vmap(add)
    return add(terms, positions)
