"""NumPy's 64-bit integers, which JAX would wrap as it narrows them."""

import numpy as np
import pytest

import jax_kernels as jk
from tests.support import data

WRAPS_TO_4 = [2**32 + 4, -(2**32) + 4, np.uint64(2**63 + 4)]
every_number = pytest.mark.parametrize("number", WRAPS_TO_4, ids=str)


@every_number
def test_a_label_is_out_of_range(number):
    loss = jk.linear_cross_entropy(data.normal((1, 8)), data.normal((10, 8)), np.array([number]))
    assert np.isnan(loss) if number > 0 else loss == 0


@every_number
def test_an_expert_is_out_of_range(number):
    matrices = data.normal((6, 8, 16)), data.normal((6, 8, 8))
    assert not jk.moe(data.normal((1, 8)), np.array([[number]]), np.ones((1, 1)), *matrices).any()


@every_number
def test_an_excluded_row_is_out_of_range(number):
    rows = data.normal((10, 8))
    assert jk.knn(rows[4], rows, 1, exclude=np.array([number])).indices.tolist() == [4]


def test_other_operands_are_refused():
    with pytest.raises(ValueError, match=r"x holds integers that do not fit in int32.*jax_enable_x64"):
        jk.top_k(np.array([2**32 + 4, 5]), 1)
    assert jk.top_k(np.array([2**31 - 1, 5]), 1)[0].tolist() == [2**31 - 1]
