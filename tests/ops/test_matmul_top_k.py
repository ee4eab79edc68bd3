"""On small integers every sum is exact, so the results must be NumPy's to the bit, ties and all."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.jax import tune
from jax_kernels.kernels.gemm import plan
from jax_kernels.kernels.gemm.heuristic import Config
from jax_kernels.kernels.search import plan as search_plan
from jax_kernels.kernels.search import scores_plan
from tests.support import data, direct, oracle
from tests.support import double as the_double


def integers(shape, dtype="bfloat16"):
    return np.round(data.normal(shape) * 2).astype(dtype)


def check(implementation, queries, database, k, bias=None):
    scores = oracle.matmul(queries, database.T, bias=0 if bias is None else bias).astype(np.float32) + np.float32(0)
    values, indices = jk.matmul_top_k(queries, database, k, bias=bias, implementation=implementation)
    oracle.assert_selects((np.asarray(values) + np.float32(0), indices), oracle.top_k(scores, k))


SHAPES = [
    (1, 1, 8, 1),
    (3, 7, 5, 7),
    (70, 30_011, 24, 10),
    (9, 5000, 520, 1024),
    (33, 20_003, 1032, 50),
    (5, 150_001, 8, 1024),
    (5, 150_001, 136, 1024),
]


@pytest.mark.parametrize(("m", "n", "d", "k"), SHAPES)
def test_duplicates_sorted_rows_and_filters(backend, m, n, d, k):
    queries, database = integers((m, d)), integers((n, d))
    mostly_filtered = np.where(np.arange(n) % 1000 == 999, data.normal((n,)).round(), -np.inf).astype(np.float32)
    ascending = database[np.argsort(oracle.matmul(database, queries[0]), kind="stable")]
    for rows in (database, ascending, np.resize(database[:3], (n, d))):
        check(backend.implementation, queries, rows, k, np.zeros(n, np.float32))
    check(backend.implementation, queries, database, k, mostly_filtered)


@pytest.mark.parametrize(("m", "n", "d", "k"), SHAPES[1:5])
def test_a_filtered_row_ranks_last_whatever_it_holds(backend, m, n, d, k):
    queries, database, is_kept = integers((m, d)), integers((n, d)), np.arange(n) % 3 == 0
    bias = np.where(is_kept, 0, -np.inf).astype(np.float32)
    spoilt = np.where(is_kept[:, None], database, np.resize(np.array([np.nan, np.inf, -np.inf], "bfloat16"), (n, 1)))
    search = functools.partial(jk.matmul_top_k, k=k, bias=bias, implementation=backend.implementation)
    oracle.assert_selects(search(queries, spoilt), [np.asarray(x) for x in search(queries, database)])
    assert jnp.isfinite(jax.grad(lambda x: jnp.exp(search(x, spoilt)[0] / 1000).sum())(queries)).all()


def test_those_shapes_take_every_method():
    methods = [search_plan.method_for(1, n, d, k, True) for _, n, d, k in SHAPES]
    assert {getattr(method.options, "runners_up", "stored") for method in methods} == {False, True, "stored"}


@pytest.mark.parametrize(
    ("m", "n", "d", "k"),
    [(64, 151_936, 4096, 50), (8192, 65_536, 2304, 64), (100, 50_257, 768, 40), (512, 8192, 64, 8)],
)
def test_no_block_of_scores_is_stored(double, m, n, d, k):
    types = jax.ShapeDtypeStruct((m, d), "bfloat16"), jax.ShapeDtypeStruct((n, d), "bfloat16")
    search = jax.jit(functools.partial(jk.matmul_top_k, k=k, implementation="cute"))
    held = sum(np.prod(x.shape) for c in jk.explain(search, *types).choices() for x in c.tunable.results(c.call))
    assert held < m * n / 3


@pytest.mark.parametrize("runners_up", [False, True])
@pytest.mark.parametrize("chunk", [8, 32, 128])
def test_it_is_top_k_of_the_kernels_own_scores(gpu, monkeypatch, chunk, runners_up):
    """Among the scores are NaN from either sign and from inf - inf, infinities, denormals and near ties."""
    method = search_plan.Method(scores_plan.SUMMARIES, scores_plan.Options(chunk, True, runners_up), 1000)
    monkeypatch.setattr(search_plan, "method_for", lambda *_: method)
    jax.clear_caches()
    queries, database = data.normal((130, 200), "bfloat16"), data.normal((20_003, 200), "bfloat16")
    queries[:8] *= np.float32([0, -0.0, 1e-38, -1e-38, 1e-7, 1e-6, 1e37, 1])[:, None].astype("bfloat16")
    queries[7, 0], database[5000:5400] = -np.nan, database[5000:5400] / 64 + database[0]
    strange = database.copy()
    strange[::4001, 3], strange[7::5003, 4], strange[9::6007, 4:6] = np.nan, -np.nan, [np.inf, -np.inf]
    for rows, bias in ((database, -0.0), (database / 1e7, -0.0), (database, 1), (strange, -1000)):
        rows, bias = rows.astype("bfloat16"), np.full(len(rows), bias, np.float32)
        bias[77] = np.int32(-12345).view(np.float32)
        # All of K is one chain in a product whose tile has no room for a second set of sums.
        inputs, options = [queries[None], rows[None], bias[None]], plan.Options("float32", False, True, None, ("bias",))
        ((scores,),) = direct.launch(gpu.target, plan.GEMM, Config(128, 256), inputs, options)
        got = jk.matmul_top_k(queries, rows, 20, bias=bias, implementation="cute")
        if gpu.target != the_double.TARGET:
            oracle.assert_selects(got, oracle.top_k(scores, 20))
    jax.clear_caches()


@pytest.mark.parametrize("d", [16, 1024])
def test_the_tuners_own_inputs_give_one_result_in_every_configuration(backend, d):
    search = functools.partial(jk.matmul_top_k, k=10, implementation="cute")
    types = jax.ShapeDtypeStruct((5, d), "float16"), jax.ShapeDtypeStruct((20_000, d), "float16")
    *_, rescore, finalists = jk.explain(search, *types, target=None if backend.target else "h100").choices()
    assert rescore.call.options.runners_up == (d == 1024)
    for default in (rescore, finalists):
        assert default.config in default.tunable.candidates(default.call, default.target)
        if backend.target:
            assert all(map(tune.DeviceBench(default).agrees, default.with_rivals(True)))


def test_in_blocks(backend, monkeypatch):
    monkeypatch.setattr(search_plan, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(search_plan, "_PLAIN_BLOCK_ELEMENTS", 20_000)
    check(backend.implementation, integers((2, 23, 16)), integers((3001, 16)), 5)
    check(None, integers((23, 16), "float32"), integers((3001, 16), "float32"), 1500)


@pytest.mark.parametrize(
    ("queries", "n", "k"), [((0, 8), 4, 2), ((3, 8), 4, 0), ((3, 0), 4, 2), ((8,), 4, 2), ((3, 8), 0, 0)]
)
def test_empty_and_a_single_query(backend, queries, n, k):
    check(backend.implementation, integers(queries), integers((n, queries[-1])), k)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_extra_memory_stays_under_a_gigabyte(backend, dtype):
    search = functools.partial(jk.matmul_top_k, k=10, implementation="xla" if backend.target is None else None)
    types = jax.ShapeDtypeStruct((4096, 128), dtype), jax.ShapeDtypeStruct((50_000_000, 128), dtype)
    assert jax.jit(search).lower(*types).compile().memory_analysis().temp_size_in_bytes < 1e9


def test_4096_queries_against_50_million_rows(gpu):
    search = functools.partial(jk.matmul_top_k, k=10, implementation="cute")
    gpu.needs(search, *(jax.ShapeDtypeStruct((rows, 128), "bfloat16") for rows in (4096, 50_000_000))).or_skip()
    queries = jnp.asarray(np.sign(data.normal((4096, 128))), "bfloat16")
    places = np.arange(4096) * 12_207 + 12_000

    @jax.jit
    def database_of(queries):
        """Zeros, but for a copy of each query."""
        rows = jnp.pad(queries[:, None], ((0, 0), (12_000, 206), (0, 0))).reshape(-1, 128)
        return jnp.pad(rows, ((0, 50_000_000 - len(rows)), (0, 0)))

    values, order = oracle.top_k(oracle.matmul(queries, queries.T).astype(np.float32), 10)
    oracle.assert_selects(search(queries, database_of(queries)), (values, places[order].astype(np.int32)))


def test_float32_defaults_to_the_highest_precision():
    x = jnp.ones((4, 4))
    assert "HIGHEST" in jax.jit(lambda x: jk.matmul_top_k(x, x, 1)).lower(x).as_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"k": 6}, "k must be from 0 .* got 6"),
        ({"database": np.zeros(4)}, r"database must be \[n, d\]"),
        ({"bias": np.zeros(4)}, "bias"),
    ],
)
def test_wrong_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        jk.matmul_top_k(**{"queries": np.zeros((3, 4)), "database": np.zeros((5, 4)), "k": 2} | arguments)
