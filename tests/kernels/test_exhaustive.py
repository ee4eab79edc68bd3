"""The exhaustive search, the centre, and rows that are read in place. No route may change a bit of the results."""

import ml_dtypes
import numpy as np
import pytest

from jax_kernels.kernels.search.planning import verify
from jax_kernels.operations.search import pipeline
from tests.support import data, direct, double, oracle


def search(gpu, k, metric, queries, database, **others):
    return direct.search(gpu.target, k, metric, queries=queries, database=database, **others)


def on_both_routes(gpu, monkeypatch, k, metric, queries, database, **others):
    """Searches with a filter that gives every query up, and with one that gives none up, and compares them."""
    n, found = database.shape[-2], []
    for max_scored in (0, n):
        monkeypatch.setattr(verify, "_max_scored", lambda call, most=max_scored: most)
        found.append(search(gpu, k, metric, queries, database, **others))
    oracle.assert_selects(found[0][:2], found[1][:2])
    assert (found[0][2] == n).all()
    return found[0][:2]


def of_dtype(shape, dtype, seed=0):
    return (data.normal(shape, seed=seed) * 30).astype(dtype) if dtype == "int8" else data.normal(shape, dtype, seed)


@pytest.mark.parametrize(
    ("metric", "dtypes", "m", "n", "d", "k"),
    [
        ("l2", ("float32", "float32"), 21, 5003, 100, 1),
        ("l2", ("float32", "float32"), 3, 9001, 50, 300),
        ("l2", ("float32", "float16"), 9, 3001, 200, 7),
        ("l2", ("float16", "int8"), 9, 3001, 100, 7),
        ("l2", ("float32", "float32"), 2100, 301, 8, 1),
        ("cosine", ("float32", "float32"), 9, 3001, 36, 7),
        ("cosine", ("bfloat16", "int8"), 9, 3001, 80, 7),
        ("dot", ("bfloat16", "bfloat16"), 9, 3001, 72, 7),
        (None, ("float32", "float32"), 9, 3001, 4, 40),
    ],
    ids=str,
)
def test_a_query_that_is_given_up_gets_the_same_bits(gpu, monkeypatch, metric, dtypes, m, n, d, k):
    queries, rows = of_dtype((m, d), dtypes[0], seed=1), of_dtype((n, d), dtypes[1])
    rows[5::50], rows[6::50], rows[77] = rows[4], rows[4], 0
    queries[0], others, real = rows[4], {}, rows
    if dtypes[1] == "int8":
        others["scales"] = abs(data.normal((n, 1), seed=2)) / 30
        real = rows.astype(np.float32) * others["scales"]
    found = on_both_routes(gpu, monkeypatch, k, metric, queries, rows, **others)
    oracle.assert_nearest(found, queries, real, metric or "dot")


@pytest.mark.parametrize("metric", ["l2", "cosine", None])
def test_filters_nan_and_extreme_rows_in_a_batch_of_databases(gpu, monkeypatch, metric):
    queries, rows = data.normal((3, 10, 12), seed=1), data.normal((3, 2001, 12))
    rows[:, 3::40], rows[:, 700], rows[:, 900, 0], queries[0, 1] = np.nan, rows[:, 700] * 1e-30, np.inf, np.nan
    queries[1, 2] *= 1e-30
    is_allowed = data.normal((3, 10, 2001), seed=2) > 0
    is_allowed[2, 3, 4:] = False
    others = {"bias": is_allowed if metric else np.where(is_allowed, data.normal((2001,)), -np.inf).astype(np.float32)}
    if metric:
        others["exclude"] = search(gpu, 20, metric, queries, rows, **others)[1][..., ::2].copy()
    _, indices = on_both_routes(gpu, monkeypatch, 20, metric, queries, rows, **others)
    assert not metric or (indices[2, 3, 4:] == -1).all()


def test_only_the_queries_that_need_it_are_given_up(gpu):
    queries, rows = data.normal((20, 32), seed=1), data.normal((30_000, 32))
    rows[::3] = queries[7] * (1 + rows[::3] / 2**16)
    *found, scored = search(gpu, 5, "l2", queries, rows)
    oracle.assert_nearest(found, queries, rows, "l2")
    assert gpu.target == double.TARGET or np.flatnonzero(scored > 1000).tolist() == [7]


@pytest.mark.parametrize(
    ("dtype", "m", "n", "d", "k"),
    [
        ("float32", 2100, 2100, 3, 16),
        ("float32", 5, 40_001, 4, 3),
        ("float16", 130, 5003, 2, 600),
        ("float32", 9, 7, 1, 9),
    ],
)
def test_points_get_the_bits_of_wider_rows(gpu, dtype, m, n, d, k):
    """The points are sorted, so that a query's winners share their chunks, and some are equal."""
    rows = np.sort(data.normal((n, d), dtype), 0) + 50
    rows[1::9], rows[2] = rows[0:-1:9], np.nan
    others = {"bias": data.normal((1, n), seed=2) > -1, "exclude": np.arange(m, dtype=np.int32)[:, None]}
    queries = np.resize(rows, (m, d))
    *found, scored = search(gpu, k, "l2", queries, rows, **others)
    wider = (np.pad(x, ((0, 0), (0, 8 - d))) for x in (queries, rows))
    oracle.assert_selects(found, search(gpu, k, "l2", *wider, **others)[:2])
    assert (scored == n).all()


@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(1, 270_000, 64, 10), (70, 8000, 50, 10), (300, 4000, 200, 10), (4000, 1000, 16, 1)]
)
@pytest.mark.parametrize("offset", [30, 3000])
def test_rows_far_from_the_origin_are_filtered(gpu, m, n, d, k, offset):
    queries, rows = data.normal((m, d), seed=1) + offset, data.normal((n, d)) + offset
    rows[0], rows[-1] = np.nan, 0
    *found, scored = search(gpu, k, "l2", queries, rows)
    oracle.assert_nearest(found, queries, rows, "l2")
    assert gpu.target == double.TARGET or np.median(scored) <= 2 * k + 128


@pytest.mark.parametrize(
    ("metric", "dtype", "m", "d", "pitch"),
    [
        ("l2", "float32", 150, 50, 50),
        ("cosine", "float32", 5, 25, 25),
        ("l2", "float32", 150, 40, 72),
        ("dot", "float32", 5, 40, 73),
        ("l2", "bfloat16", 150, 100, 100),
        (None, "float16", 5, 64, 96),
        ("l2", "int8", 70, 100, 100),
        ("l2", "float16", 5, 25, 25),
        ("cosine", "float8_e4m3fn", 5, 21, 30),
    ],
)
def test_rows_of_any_width_and_pitch_are_read_in_place(gpu, monkeypatch, metric, dtype, m, d, pitch):
    """The columns beside a slice hold NaN, which must reach no result."""
    whole = of_dtype((3001, pitch), dtype)
    whole[:, d:], rows = np.nan if d < pitch else 0, whole[:, :d]
    queries = of_dtype((m, d), dtype, seed=1).astype(ml_dtypes.bfloat16 if rows.itemsize == 1 else dtype)
    monkeypatch.setattr(pipeline, "_MAX_COPY_BYTES", 0)
    *found, scored = search(gpu, 5, metric, queries, rows)
    oracle.assert_nearest(found, queries, rows, metric or "dot")
    assert gpu.target == double.TARGET or (np.median(scored) < 200) == (d * rows.itemsize % 4 == 0)
