"""The premises of the search's proof (kernels/search/exact.py), on the card, and how few rows it leaves to score."""

import jax
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.search.planning import index_queries, scoring
from jax_kernels.kernels.search.planning.summaries import SUMMARIES, Options
from jax_kernels.operations.core.rules import OperandType
from jax_kernels.operations.index import launches
from jax_kernels.operations.index.definition import INDEX_SEARCH
from jax_kernels.operations.search.definition import KnnOptions
from tests.support import data, direct, double, oracle, search_models


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("d", [64, 4096])
def test_the_tensor_cores_err_within_the_bound(gpu, dtype, d):
    """Truncation loses most where all terms have one sign, and where many small ones follow a large one."""
    rows = np.concatenate([abs(data.normal((8, d))), np.full((24, d), 2.0) ** -np.arange(24)[:, None] * (2 - 2**-23)])
    rows[16:, 0] = 1
    rows = np.concatenate([rows, np.full((1, d), 1 + 2**-10 - 2**-23)]).astype(dtype)
    inputs, options = [rows[None], np.repeat(rows, 8, 0)[None]], Options(8, False, True, metric="product")
    (maxima,), _, (longest,) = direct.launch(gpu.target, SUMMARIES, Config(64, 128, 1), inputs, options)
    exact, (error, rounding) = oracle.matmul(rows, rows.T), scoring.error_bounds(dtype, dtype, d)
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


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_an_index_prepares_its_queries_as_the_proof_says(gpu, metric):
    queries = (data.normal((40, 777), seed=1) + 2) * np.exp2(np.linspace(-70, 70, 40, dtype=np.float32))[:, None]
    queries[0], frame = 0, np.r_[data.normal((777,)) / 100, 0.25 if metric == "l2" else 1, 0.01].astype(np.float32)
    options = index_queries.Options(metric, 784)
    (scaled,), (lines,) = direct.launch(gpu.target, index_queries.INDEX_QUERIES, None, [queries[None], frame], options)
    with np.errstate(all="ignore"):
        wanted_scaled, wanted_lines = search_models.index_lines(queries, frame, metric)
    np.testing.assert_allclose(scaled, np.pad(wanted_scaled, ((0, 0), (0, 7))), rtol=2**-10)
    np.testing.assert_allclose(lines, wanted_lines, rtol=1e-4)


@pytest.mark.parametrize("scan_dtype", ["float16", "int8"])
@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_an_index_scores_few_rows(gpu, metric, scan_dtype):
    """Neither an offset, nor rows that are far from the rest or hold NaN, may defeat its filter."""
    queries, rows = data.normal((16, 64), seed=1) + 30, data.normal((50_000, 64)) + 30
    rows[3::100], rows[7::100] = rows[3::100] * -1000, np.nan
    rows, scan, *vectors = map(np.asarray, jax.tree.leaves(jk.Index(rows, metric, scan_dtype)))
    operands = INDEX_SEARCH.operands(queries, rows, None, None, None, scan, *(x[None] for x in vectors))
    types = jax.tree.map(lambda x: OperandType(x.shape, x.dtype.name), operands)
    search = launches.search_for(types, KnnOptions(10, "int32", metric))
    *found, scored = search.run(direct.NumPy(gpu.target), launches.pipeline_operands(operands))
    oracle.assert_nearest(found, queries, rows, metric)
    assert gpu.target == double.TARGET or np.median(scored) <= 200  # That allows for one whole chunk.
