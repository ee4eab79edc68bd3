"""knn's filters, empty slots, derivatives and errors. test_exact_search.py has the data that is hard to search."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.jax import tune
from jax_kernels.operations.search import blocks, pipeline
from tests.support import data, oracle

every_metric = pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])


def check(backend, queries, database, k, metric="l2", **keywords):
    got = jk.knn(queries, database, k, metric=metric, implementation=backend.implementation, **keywords)
    is_allowed = keywords.get("mask", True)
    if "exclude" in keywords:
        is_allowed = is_allowed & ~oracle.excluded(keywords["exclude"], len(database))
    oracle.assert_nearest(got, queries, database, metric, is_allowed)
    return got


@every_metric
@pytest.mark.parametrize(("m", "n", "k", "dtype"), [(70, 9001, 10, "float32"), (1500, 300, 1, "bfloat16")])
def test_masks_and_exclusions(backend, metric, m, n, k, dtype):
    queries, database = data.normal((m, 24), dtype, seed=1), data.normal((n, 24), dtype)
    database[::7, 3], database[1::500, 5], queries[2, 0] = np.nan, np.inf, np.nan
    is_finite, each = ~np.isinf(database).any(1), data.normal((m, n), seed=2) > 0
    each[0], each[1, 5:] = False, False
    best = np.asarray(check(backend, queries, database, k, metric, mask=is_finite).indices)
    exclude = np.concatenate([best, best[:, :1], np.full((m, 1), -1), np.full((m, 1), n)], 1, dtype=np.int32)
    check(backend, queries, database, k, metric, mask=is_finite, exclude=exclude)
    assert (check(backend, queries, database, k, metric, mask=each & is_finite).indices[:3:2] == -1).all()


@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_equal_scores_come_in_the_order_of_their_rows(backend, metric):
    queries, database = (np.round(data.normal(shape)) for shape in [(70, 24), (9001, 24)])
    scores, indices = oracle.nearest(oracle.search_scores(queries, database, metric).astype(np.float32), 10)
    for norms in (None, np.square(database).sum(1), np.square(database).sum(1).astype("bfloat16")):
        got = jk.knn(queries, database, 10, metric=metric, norms=norms, implementation=backend.implementation)
        oracle.assert_selects(got, ((-scores if metric == "l2" else scores) + np.float32(0), indices))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_norms_from_before_the_rows_were_rounded(backend, dtype):
    queries, database = data.normal((70, 24), dtype, seed=1), data.normal((9001, 24)) + 4
    check(backend, queries, database.astype(dtype), 10, norms=np.square(database).sum(1))


def test_a_graph_without_self_matches(backend):
    points = np.repeat(data.normal((350, 24)), 2, 0)
    scores, indices = check(backend, points, points, 5, exclude=np.arange(700, dtype=np.uint16)[:, None])
    assert (indices[:, 0] == np.arange(700) ^ 1).all() and (scores[:, 0] == 0).all()


def test_more_exclusions_than_seeds(backend):
    queries, database = data.normal((3, 24), seed=1), data.normal((9001, 24))
    exclude = np.argsort(-oracle.search_scores(queries, database, "l2"))[:, :5000].astype(np.int32)
    check(backend, queries, database, 10, exclude=exclude)


@every_metric
@pytest.mark.parametrize(("m", "n", "k"), [(3, 5, 8), (3, 0, 2), (0, 5, 2), (3, 5, 0)])
def test_few_rows_or_none(backend, metric, m, n, k):
    queries, database = data.normal((m, 24), seed=1), data.normal((n, 24))
    search = functools.partial(jk.knn, k=k, metric=metric, implementation=backend.implementation)
    scores, indices = search(queries, database, exclude=np.zeros((m, 0), np.int32))
    assert (scores.shape, scores.dtype, indices.dtype) == ((m, k), "float32", "int32")
    assert (indices[:, n:] == -1).all() and (scores[:, n:] == (np.inf if metric == "l2" else -np.inf)).all()
    assert (np.sort(indices[:, :n]) == np.arange(min(n, k))).all() or k < n
    gradients = jax.grad(lambda *x: jnp.nan_to_num(search(*x).scores, 0, 0, 0).sum(), (0, 1))(queries, database)
    assert all(np.isfinite(x).all() for x in gradients)


def test_a_row_at_an_infinite_distance_comes_before_the_empty_slots(backend):
    database = np.float32([[np.inf, 0], [np.nan, 0], [1, 1]])
    scores, indices = jk.knn(np.zeros(2, np.float32), database, 3, implementation=backend.implementation)
    assert (scores.tolist(), indices.tolist()) == ([2, np.inf, np.inf], [2, 0, -1])


@every_metric
def test_in_blocks(backend, monkeypatch, metric):
    monkeypatch.setattr(pipeline, "BLOCK_BYTES", 40_000)
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 20_000)
    queries, database = data.normal((3, 23, 24), seed=1), data.normal((3002, 24))
    exclude = np.argsort(-oracle.search_scores(queries, database, metric))[..., :2].astype(np.int32)
    check(backend, queries, database, 5, metric, mask=data.normal((23, 3002), seed=2) > 0, exclude=exclude)


@every_metric
def test_derivatives(backend, metric):
    queries, database = data.normal((70, 24), seed=1), data.normal((9001, 24))
    indices = jk.knn(queries, database, 10, metric=metric, implementation=backend.implementation).indices

    def ours(queries, database):
        return jk.knn(queries, database, 10, metric=metric, implementation=backend.implementation).scores

    def plain(queries, database):
        pair = queries[:, None], database[indices]
        pair = [x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in pair] if metric == "cosine" else pair
        return (jnp.square(pair[0] - pair[1]) if metric == "l2" else pair[0] * pair[1]).sum(-1)

    def derivatives(f, *x):
        return *jax.vjp(f, *x)[1](data.normal((70, 10))), jax.jvp(f, x, (x[0][::-1], x[1][::-1]))[1]

    got, wanted = (jax.jit(functools.partial(derivatives, f))(queries, database) for f in (ours, plain))
    assert max(map(oracle.error, got, wanted)) < 1e-5


def test_a_database_that_is_sharded_by_rows(double):
    queries, database = data.normal((6, 24), seed=1), data.normal((64, 24))
    mask, exclude = data.normal((6, 64), seed=2) > 0.8, np.arange(-6, 60, dtype=np.int32).reshape(11, 6).T
    with jax.set_mesh(jax.make_mesh((8,), ("rows",), (AxisType.Explicit,))):
        search = functools.partial(jk.knn, k=12, mask=mask, exclude=exclude, implementation="cute")
        got = jax.jit(search)(queries, jax.device_put(database, P("rows")))
    oracle.assert_nearest(got, queries, database, "l2", mask & ~oracle.excluded(exclude, 64))


def test_an_export_keeps_its_named_results():
    x = data.normal((4, 8))
    exported = jax.export.export(jax.jit(functools.partial(jk.knn, k=1, implementation="xla")))(x, x)
    assert jax.export.deserialize(exported.serialize()).call(x, x).indices[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("m", "n", "k"), [(70, 9001, 10), (1500, 300, 1)])
def test_the_tuners_own_inputs_give_one_result_in_every_configuration(gpu, m, n, k):
    search = functools.partial(jk.knn, k=k, mask=np.ones(n, bool), exclude=np.zeros(1, np.int32))
    last = jk.explain(search, *(jax.ShapeDtypeStruct((rows, 24), "float32") for rows in (m, n))).choices()[-1]
    assert last.config in last.tunable.candidates(last.call, last.target)
    assert all(map(tune.DeviceBench(last).agrees, last.with_alternatives(True)))


@every_metric
def test_it_gives_faiss_neighbours(backend, metric):
    faiss = pytest.importorskip("faiss")
    queries, database, mask = data.normal((70, 24), seed=1), data.normal((9001, 24)), data.normal((9001,)) > 0
    theirs = [x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x for x in (queries, database)]
    index = (faiss.IndexFlatL2 if metric == "l2" else faiss.IndexFlatIP)(24)
    index.add(theirs[1])
    selector = faiss.IDSelectorBatch(np.flatnonzero(mask))
    scores, indices = index.search(theirs[0], 10, params=faiss.SearchParameters(sel=selector))
    got = jk.knn(queries, database, 10, metric=metric, mask=mask, implementation=backend.implementation)
    np.testing.assert_array_equal(got.indices, indices)
    np.testing.assert_allclose(got.scores, scores, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"k": -1}, ValueError, "k must be 0 or more"),
        ({"k": 1.5}, TypeError, "k must be an integer"),
        ({"metric": "euclidean"}, ValueError, "metric must be one of l2, cosine, dot"),
        ({"mask": np.ones(5)}, TypeError, "mask must be boolean"),
        ({"mask": np.ones(4, bool)}, ValueError, r"mask must be \[n\] = \(5,\)"),
        ({"exclude": np.ones((3, 1))}, TypeError, "exclude must hold integers"),
        ({"exclude": np.ones((2, 1), int)}, ValueError, r"exclude must be .* broadcasts to \(3, 1\)"),
        ({"exclude": 3}, ValueError, "exclude must be"),
        ({"norms": np.ones((5, 1))}, ValueError, "norms must be the rows' squared norms"),
        ({"database": np.zeros((5, 3))}, ValueError, "must agree in the contracted dimension"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jk.knn(**{"queries": np.zeros((3, 4)), "database": np.zeros((5, 4)), "k": 2} | arguments)
