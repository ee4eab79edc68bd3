"""A scatter-add without atomic additions: it sorts the terms by their rows, and sums them with a segmented scan."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.runtime.shapes import Extent

# Sorted positions, and for each the sum of the terms so far that have that position.
SegmentedSums = tuple[jax.Array, jax.Array]


def _combine(earlier: SegmentedSums, later: SegmentedSums) -> SegmentedSums:
    """The operator of the segmented scan: an earlier sum is added to a later one only if they share a position."""
    return later[0], jnp.where((earlier[0] == later[0])[:, None], earlier[1] + later[1], later[1])


def _segmented_cumsum(positions: jax.Array, terms: jax.Array) -> jax.Array:
    if not jax.export.is_symbolic_dim(count := positions.shape[0]):
        return lax.associative_scan(_combine, (positions, terms))[1]

    # An associative scan cannot have a symbolic length, so this loop adds sums from 1, 2, 4, ... places earlier.
    def scan_step(step: jax.Array, sums: jax.Array) -> jax.Array:
        earlier = jnp.arange(count) - (1 << step)
        earlier_positions = jnp.where(earlier < 0, -1, positions[earlier.clip(0)])
        return _combine((earlier_positions, sums[earlier.clip(0)]), (positions, sums))[1]

    return lax.fori_loop(0, 32 - lax.clz(jnp.asarray(count - 1, jnp.int32)), scan_step, terms)


def _add_rows(n: Extent, terms: jax.Array, positions: jax.Array) -> jax.Array:
    term_indices = lax.iota(jnp.int32, positions.shape[0])
    positions, order = lax.sort_key_val(positions, term_indices)
    last_term_of_row = jnp.full_like(order, -1, shape=(n,)).at[positions].max(term_indices, indices_are_sorted=True)
    sums = _segmented_cumsum(positions, terms[order])
    return sums.at[last_term_of_row].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def add_rows(terms: jax.Array, positions: jax.Array, n: Extent) -> jax.Array:
    """Adds terms [..., m, d] into zeros [..., n, d], at positions [..., m], in the same order on every run."""
    add: Callable[[jax.Array, jax.Array], jax.Array] = functools.partial(_add_rows, n)
    for _ in positions.shape[:-1]:
        add = jax.vmap(add)
    return add(terms, positions)
