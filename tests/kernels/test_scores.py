"""The two passes of a search agree to the bit, in every configuration, which is what makes it exact."""

import dataclasses

import numpy as np
import pytest

from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.search.planning import finalists as finalists_tunable
from jax_kernels.kernels.search.planning.rescore import RESCORE
from jax_kernels.kernels.search.planning.summaries import SUMMARIES, Options
from tests.support import data, direct, oracle


def bits(x):
    return x.view(np.int32)


@pytest.mark.parametrize(
    ("chunk", "first", "width"),
    [
        (8, Config(128, 256, cluster_m=2), 128),
        (8, Config(128, 192, 2, True), 8),
        (16, Config(64, 128, 1), 64),
        (32, Config(192, 192, 3), 32),
        (64, Config(128, 192, 2, True), 256),
        (128, Config(256, 128), 128),
    ],
)
def test_summaries_and_scores_computed_again(gpu, chunk, first, width):
    m, n, d, k = 150, 2003, 200, 11
    queries, database = data.normal((2, m, d), "bfloat16"), data.normal((1, n, d), "bfloat16")
    bias = data.normal((2, n)) - np.float32([[0], [100]])
    bias[:, -300:-1] = -np.inf
    plain, full = Options(chunk, True, False), Options(chunk, True, True)
    singly = [queries.reshape(-1, 1, d), database, bias]

    count = -(-n // chunk)
    every = np.tile(np.arange(count, dtype=np.int32)[::-1], (2 * m, 1))
    (scores,) = direct.launch(gpu.target, RESCORE, Config(8, width, 1, max_stages=4), [*singly, every], plain)
    scores = scores.reshape(2 * m, count, chunk)[:, ::-1].reshape(2 * m, -1)[:, :n]
    oracle.assert_rounded_once(scores.reshape(2, m, n), oracle.matmul(queries, database.mT, bias=bias[:, None]))
    scores = np.pad(scores, ((0, 0), (0, -n % (4 * chunk))), constant_values=-np.inf).reshape(2 * m, -1, chunk)
    second, best = np.moveaxis(np.sort(scores)[..., -2:], -1, 0)

    (alone,) = direct.launch(gpu.target, SUMMARIES, first, [queries, database, bias], plain)
    maxima, words = direct.launch(gpu.target, SUMMARIES, first, [queries, database, bias], full)
    words = words.reshape(best.shape)
    for found in (alone, maxima, np.take_along_axis(scores, words[..., None] & 127, 2)):
        np.testing.assert_array_equal(bits(found).reshape(best.shape), bits(best))
    np.testing.assert_array_equal(words >> 7, bits(second) >> 7)

    values, chosen = oracle.top_k(best, k)
    again, columns = direct.launch(gpu.target, RESCORE, None, [*singly, chosen, values, words], full)
    contested, margin = columns < 0, np.take_along_axis(second, chosen, 1) - values[:, -1:]
    assert 0 < contested.sum() < contested.size
    assert contested[margin >= 0].all()
    assert not contested[margin < -0.01].any()
    np.testing.assert_array_equal(columns[~contested], np.take_along_axis(words & 127, chosen, 1)[~contested])
    is_real = contested[..., None] & (chosen[..., None] * chunk + np.arange(chunk) < n)
    wanted = np.take_along_axis(scores, chosen[..., None], 1)
    np.testing.assert_array_equal(bits(again).reshape(wanted.shape)[is_real], bits(wanted)[is_real])


@pytest.mark.parametrize(
    ("chunk", "rows", "runners_up", "bias_dtype"),
    [(8, 64, True, None), (32, 128, True, "float32"), (128, 64, False, "bfloat16")],
)
def test_shared_chunks_give_the_same_bits(gpu, chunk, rows, runners_up, bias_dtype):
    """Chunk 0 is wanted by all queries, some by none, and the last one is short."""
    m, n, d, k, rng = 300, 40 * chunk - 3, 200, 5, np.random.default_rng(0)
    chosen = np.stack([[0, *rng.permutation(np.r_[9:40])[: k - 1]] for _ in range(m)]).astype(np.int32)
    inputs = [data.normal((m, 1, d), "bfloat16"), data.normal((1, n, d), "bfloat16")]
    inputs += [data.normal((m, n), bias_dtype), chosen] if bias_dtype else [chosen]
    inputs += [np.zeros((m, k), np.float32), data.normal((m, 40)).view(np.int32)] if runners_up else []
    options = Options(chunk, bool(bias_dtype), runners_up, per_query=bool(bias_dtype))
    configs = Config(8, chunk, 1, max_stages=4), Config(rows, chunk, 1, max_stages=4)
    (alone, *columns), (shared, *again) = (direct.launch(gpu.target, RESCORE, c, inputs, options) for c in configs)
    np.testing.assert_array_equal(columns, again)
    is_real = (chosen[..., None] * chunk + np.arange(chunk) < n) & (columns[0][..., None] < 0 if runners_up else True)
    assert not np.isnan(alone.reshape(m, k, chunk)[is_real]).any()
    np.testing.assert_array_equal(*(bits(x).reshape(m, k, chunk)[is_real] for x in (alone, shared)))


@pytest.mark.parametrize("first", [Config(128, 192, 2, True, 2, max_stages=4), Config(128, 256, max_stages=4)])
@pytest.mark.parametrize("m", [300, 20_000])
def test_stages_that_keep_their_queries_give_the_same_bits(gpu, first, m):
    inputs = [data.normal((1, m, 128), "bfloat16"), data.normal((1, 30_000_000 // m, 128), "bfloat16")]
    configs = first, dataclasses.replace(first, keeps_a=True)
    np.testing.assert_array_equal(
        *(direct.launch(gpu.target, SUMMARIES, c, inputs, Options(64, False, False)) for c in configs)
    )


def test_more_contested_chunks_than_the_resident_blocks_can_list(gpu):
    m, k, options = 1200, 1000, Options(8, False, True)
    queries, database = data.normal((m, 1, 8), "bfloat16"), data.normal((1, 8 * k, 8), "bfloat16")
    tables = np.tile(np.arange(k, dtype=np.int32), (m, 1)), np.zeros((m, k), np.float32), np.zeros((m, k), np.int32)
    scores, columns = direct.launch(gpu.target, RESCORE, Config(8, 8, 1), [queries, database, *tables], options)
    assert (columns == -1).all()
    oracle.assert_rounded_once(scores, oracle.matmul(queries, database.mT))


@pytest.mark.parametrize(("k", "chunk", "threads"), [(1, 8, 32), (50, 16, 64), (100, 128, 1024), (1024, 8, 256)])
@pytest.mark.parametrize("has_columns", [False, True])
def test_finalists(gpu, k, chunk, threads, has_columns):
    n = 3 * k * chunk + 5
    x = data.awkward_rows(n, "float32")
    x = np.where(np.isnan(x), np.int32(0x7FFFFFFF).view(np.float32), x)
    padded = np.pad(x, ((0, 0), (0, -n % chunk)), constant_values=-np.inf).reshape(len(x), -1, chunk)
    ranked, places = oracle.top_k(padded, 2)
    maxima, chosen = oracle.top_k(ranked[..., 0], k)
    # What lies past the database, or in a chunk that gives its maximum alone, must not be read as a score.
    is_whole = ~(np.take_along_axis(ranked[..., 1], chosen, 1) < maxima[:, -1:]) | (not has_columns)
    counts = is_whole[..., None] & (chosen[..., None] * chunk + np.arange(chunk) < n)
    scores = np.where(counts, np.take_along_axis(padded, chosen[..., None], 1), np.inf).reshape(len(x), 1, -1)
    columns = np.where(is_whole, -1, np.take_along_axis(places[..., 0], chosen, 1))
    inputs, options = [scores, maxima, chosen, columns][: 3 + has_columns], finalists_tunable.Options(n, "int32")
    got = direct.launch(gpu.target, finalists_tunable.FINALISTS, finalists_tunable.Config(threads), inputs, options)
    oracle.assert_selects(got, oracle.top_k(x, k))
