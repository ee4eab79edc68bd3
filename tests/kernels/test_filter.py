"""The premises of the search's proof (kernels/search/exact.py), on the card, and how few rows it leaves to score."""

import numpy as np
import pytest

from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.search.planning import verify as verify_tunables
from jax_kernels.kernels.search.planning.summaries import SUMMARIES, Options
from tests.support import data, direct, double, oracle


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("d", [64, 4096])
def test_the_tensor_cores_err_within_the_bound(gpu, dtype, d):
    """Truncation loses most where all terms have one sign, and where many small ones follow a large one."""
    rows = np.concatenate([abs(data.normal((8, d))), np.full((24, d), 2.0) ** -np.arange(24)[:, None] * (2 - 2**-23)])
    rows[16:, 0] = 1
    rows = np.concatenate([rows, np.full((1, d), 1 + 2**-10 - 2**-23)]).astype(dtype)
    inputs, options = [rows[None], np.repeat(rows, 8, 0)[None]], Options(8, False, True, metric="product")
    (maxima,), _, (longest,) = direct.launch(gpu.target, SUMMARIES, Config(64, 128, 1), inputs, options)
    exact, (error, rounding) = oracle.matmul(rows, rows.T), verify_tunables.error_bounds(dtype, dtype, d)
    assert (abs(maxima[:, : len(rows)] - exact) <= (error - rounding * 3 / 8) * exact).all()
    if gpu.target != double.TARGET:
        np.testing.assert_allclose(longest[: len(rows)], exact.diagonal(), rtol=rounding / 4)


@pytest.mark.parametrize(
    "config",
    [
        Config(16, 64, 1),
        Config(128, 192, 2, True, 2),
        Config(128, 256, cluster_m=2),
        Config(192, 128, 3),
        Config(256, 128, cluster_n=2),
    ],
)
@pytest.mark.parametrize("metric", ["product", "cosine"])
def test_every_tiling_gives_the_same_summaries(gpu, config, metric):
    inputs = [data.normal((2, 700, 40), seed=1), data.normal((2, 1003, 40)), data.normal((2, 1003), seed=2) > -1]
    options = Options(32, True, True, metric=metric)
    got, wanted = (direct.launch(gpu.target, SUMMARIES, c, inputs, options) for c in (config, Config(64, 128, 1)))
    for mine, theirs in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(mine, theirs)


@pytest.mark.parametrize("metric", [None, "l2", "cosine"])
@pytest.mark.parametrize(("m", "n", "k"), [(64, 200_000, 100), (4000, 1000, 1)])
def test_few_rows_are_scored(gpu, metric, m, n, k):
    """Neither one long row, nor queries of zeros or NaN, nor masked rows of NaN may defeat the filter."""
    queries, database, mask = data.normal((m, 64), seed=1), data.normal((n, 64)), np.arange(n) % 5 > 0
    queries[0], queries[1], database[777], database[~mask] = 0, np.nan, database[777] * 10_000, np.nan
    bias = mask if metric else np.where(mask, 0, -np.inf).astype(np.float32)
    scored = direct.search(gpu.target, k, metric, queries=queries, database=database, bias=bias[None])[2]
    if gpu.target != double.TARGET:
        assert np.median(scored) <= 2 * k + 128
        assert scored.max() <= 40 * k + 256
