"""The gather of rows, and the scatter-add in a fixed order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_kernels.jax.rows import add_rows
from tests.support import data


def added(terms, positions, n):
    sums = np.zeros((n, terms.shape[1]))
    np.add.at(sums, positions, terms)
    return sums


@settings(max_examples=8)
@given(st.integers(1, 70), st.integers(1, 9))
def test_terms_are_added_to_their_rows_and_nan_stays_in_its_own(m, n):
    terms, positions = data.normal((2, m, 3)), np.random.default_rng(m).integers(0, n, (2, m), np.int32)
    terms[0, m // 2, 1] = np.nan
    wanted = [added(*member, n) for member in zip(terms, positions, strict=True)]
    np.testing.assert_allclose(jax.jit(add_rows, static_argnums=2)(terms, positions, n), wanted, atol=1e-5)


@pytest.mark.parametrize("m", [1, 2, 33])
def test_a_symbolic_number_of_terms(m):
    (count,) = jax.export.symbolic_shape("m")
    types = jax.ShapeDtypeStruct((count, 3), jnp.float32), jax.ShapeDtypeStruct((count,), jnp.int32)
    exported = jax.export.export(jax.jit(lambda *x: add_rows(*x, 4)))(*types)
    terms, positions = data.normal((m, 3)), np.minimum(np.arange(m, dtype=np.int32)[::-1], 2)
    np.testing.assert_allclose(exported.call(terms, positions), added(terms, positions, 4), atol=1e-5)
