"""The two passes of a search agree to the bit, in every configuration, which is what makes it exact."""

import numpy as np
import pytest

from jax_kernels.kernels.gemm.heuristic import Config
from jax_kernels.kernels.gemm.search_plan import SCORES, Options
from tests.support import data, direct, oracle


@pytest.mark.parametrize(
    ("chunk", "first", "second"),
    [
        (8, Config(128, 256, cluster_m=2), Config(16, 128, 1)),
        (16, Config(64, 128, 1), Config(16, 64, 1)),
        (64, Config(128, 192, 2, True), Config(16, 256, 1)),
        (128, Config(256, 128), Config(16, 128, 1)),
    ],
)
def test_maxima_and_scores_computed_again(gpu, chunk, first, second):
    m, n, d = 150, 2003, 200
    queries, database = data.normal((2, m, d), "bfloat16"), data.normal((1, n, d), "bfloat16")
    bias = data.normal((2, n)) - np.float32([[0], [100]])
    bias[:, -300:] = -np.inf
    inputs = [queries, database, bias]
    maxima, scores = direct.launch(gpu.target, SCORES, first, inputs, Options(chunk, True, stores=True))
    oracle.assert_rounded_once(scores[..., :n], oracle.matmul(queries, database.mT, bias=bias[:, None]))
    bits = scores.view(np.int32).reshape(2 * m, -1, chunk)
    assert (scores.view(np.int32)[..., n:] == -1).all()
    np.testing.assert_array_equal(maxima.reshape(2 * m, -1), np.where(bits < 0, bits ^ 0x7FFFFFFF, bits).max(-1))
    np.testing.assert_array_equal(direct.launch(gpu.target, SCORES, first, inputs, Options(chunk, True))[0], maxima)

    chosen = np.sort(np.argsort(data.normal(bits.shape[:2]))[:, :11]).astype(np.int32)
    chosen[::2, -1] = bits.shape[1] - 1
    inputs = [queries.reshape(-1, 1, d), database, bias, chosen]
    (again,) = direct.launch(gpu.target, SCORES, second, inputs, Options(chunk, True, stores=True, gathers=True))
    np.testing.assert_array_equal(
        again.view(np.int32).reshape(-1, 11, chunk), np.take_along_axis(bits, chosen[..., None], 1)
    )
