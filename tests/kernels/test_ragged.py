"""The ragged kernels, in each kind of configuration, against float64."""

import numpy as np
import pytest

from jax_kernels.kernels.gemm.planning.ragged import RAGGED, Options
from jax_kernels.kernels.gemm.planning.tiling import Config
from tests.support import data, direct, oracle

M = 700
SIZES = {
    "first and last empty": [0, 300, 0, 0, 400, 0],
    "all empty": [0, 0, 0],
    "one row each": [1] * 70,
    "below m": [129, 15, 17, 64],
    "above m": [500, 128, 500, 9],
    "huge and negative": [-5, 3, 2**31 - 1, 2**31 - 1, 2**31 - 1],
}
CONFIGS = {
    "wide": Config(128, 256),
    "shared": Config(192, 64, 3, cluster_n=2),
    "few rows": Config(16, 64, 1),
    "two strips": Config(256, 128),
}


def poisoned(x, sizes):
    """Fills the rows that belong to no group with NaN, and gives the array."""
    x[:, int(np.sum(np.maximum(sizes, 0), dtype=np.int64)) :] = np.nan
    return x


@pytest.mark.parametrize("case", SIZES)
@pytest.mark.parametrize("name", CONFIGS)
def test_rows(gpu, name, case):
    sizes, transpose = np.array(SIZES[case], np.int32), name == "shared"
    lhs, rhs = poisoned(data.normal((1, M, 136), "bfloat16"), sizes), data.normal((len(sizes), 136, 328), "bfloat16")
    options = Options("float32" if transpose else "bfloat16", "rows", transpose)
    (got,) = direct.launch(gpu.target, RAGGED, CONFIGS[name], [lhs, rhs.mT if transpose else rhs, sizes[None]], options)
    oracle.assert_rounded_once(got[0], oracle.ragged_dot(lhs[0], rhs, sizes))


@pytest.mark.parametrize("case", SIZES)
@pytest.mark.parametrize(
    "config",
    [Config(128, 256, cluster_m=2), Config(64, 64, 1, cluster_m=2), Config(256, 128)],
    ids=["wide", "small", "two strips"],
)
def test_the_weights_gradient(gpu, config, case):
    sizes = np.array(SIZES[case], np.int32)
    lhs, rhs = (poisoned(data.normal((1, M, width), "bfloat16"), sizes) for width in (264, 328))
    (got,) = direct.launch(gpu.target, RAGGED, config, [lhs, rhs, sizes[None]], Options("bfloat16", "k"))
    oracle.assert_rounded_once(got, oracle.ragged_outer(lhs[0], rhs[0], sizes), 2e-5)
