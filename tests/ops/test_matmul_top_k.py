"""jk.matmul_top_k. On small integers every sum is exact, so the results must be NumPy's to the bit, ties and all."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.jax import tune
from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.search.planning import methods
from jax_kernels.operations.search import blocks, pipeline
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
    (2, 600_001, 8, 4096),
    (2, 9000, 16, 3000),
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


@pytest.mark.parametrize(("m", "n", "d", "k"), [SHAPES[1], SHAPES[2], (33, 20_004, 1032, 50)])
@pytest.mark.parametrize(
    ("dtype", "bias_dtype"), [("bfloat16", "float32"), ("bfloat16", "bfloat16"), ("float32", "float32")]
)
def test_a_bias_for_each_query(backend, m, n, d, k, dtype, bias_dtype):
    bias = np.where(data.normal((m, n), seed=1) > 0, integers((m, n)), -np.inf).astype(bias_dtype)
    bias[0] = -np.inf
    check(backend.implementation, integers((m, d), dtype), integers((n, d), dtype), k, bias)


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 2, 1), (1, 1, 5), (3, 1, 5), (3, 2, 5), (5,)], ids=str)
@pytest.mark.parametrize(("n", "room"), [(3001, 1 << 20), (3001, 20_000), (20, 1 << 20)])
def test_a_bias_that_broadcasts_over_the_queries(backend, monkeypatch, shape, n, room):
    monkeypatch.setattr(pipeline, "BLOCK_BYTES", room)
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", room // 8)
    jax.clear_caches()
    check(backend.implementation, integers((3, 2, 5, 16)), integers((n, 16)), 5, integers((*shape, n), "float32"))
    jax.clear_caches()


@pytest.mark.parametrize("rows", [(), (4,)])
def test_a_mapped_bias_reads_the_database_once(backend, rows):
    queries, database, bias = integers((50, *rows, 16)), integers((3001, 16)), integers((50, 3001), "float32")
    search = jax.vmap(lambda x, b: jk.matmul_top_k(x, database, 5, bias=b, implementation=backend.implementation))
    scores = oracle.matmul(queries, database.T, bias=bias[:, None] if rows else bias).astype(np.float32)
    oracle.assert_selects(search(queries, bias), oracle.top_k(scores + np.float32(0), 5))
    by_kernels = jax.vmap(lambda x, b: jk.matmul_top_k(x, database, 5, bias=b))
    first = jk.explain(by_kernels, queries, bias, target="h100").choices()[0]
    assert first.call.inputs[0].shape == (1, queries.size // 16, 16)


def test_the_gradient_of_a_bias_for_each_query(backend):
    queries, database, bias = integers((3, 16)), integers((3001, 16)), data.normal((3, 3001))
    search = functools.partial(jk.matmul_top_k, queries, database, 5, implementation=backend.implementation)
    found = jax.grad(lambda bias: search(bias=bias)[0].sum())(bias)
    np.testing.assert_array_equal(found, oracle.excluded(np.asarray(search(bias=bias)[1]), 3001))


@pytest.mark.parametrize(("n", "dtype"), [(5, "float16"), (1000, "bfloat16"), (1000, "float32")])
def test_one_winner_for_each_of_many_queries(backend, n, dtype):
    queries, database = integers((5000, 8), dtype), integers((n, 8), dtype)
    check(backend.implementation, queries, database, 1)
    check(backend.implementation, queries, database, 1, np.where(np.arange(n) % 3, 1, -np.inf).astype(np.float32))
    choices = jk.explain(functools.partial(jk.matmul_top_k, k=1), queries, database, target="h100").choices()
    assert [choice.tunable.name for choice in choices] == ["gemm_summaries", "search_nearest"]


def test_many_queries_share_the_chunks_of_duplicate_rows(gpu):
    queries, database = integers((2048, 1024)), np.repeat(integers((1024, 1024)), 16, 0)
    search = functools.partial(jk.matmul_top_k, k=64, implementation="cute")
    assert jk.explain(search, queries, database, target="h100").choices()[2].config.tile_m >= 64
    gpu.needs(search, queries, database).or_skip()
    scores = np.repeat(queries.astype(np.float32) @ database[::16].astype(np.float32).T, 16, 1) + np.float32(0)
    oracle.assert_selects([x[::8] for x in search(queries, database)], oracle.top_k(scores[::8], 64))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_symbolic_number_of_queries_is_one_block(double, monkeypatch, dtype):
    search = jax.jit(functools.partial(jk.matmul_top_k, k=3, implementation="cute"))
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 16"), dtype), jax.ShapeDtypeStruct((3001, 16), dtype)
    exported = jax.export.export(search, disabled_checks=jk.EXPORT_CHECKS)(*types)
    for m in (1, 1000):
        the_double.launches.clear()
        queries, database = integers((m, 16), dtype), integers((3001, 16), dtype)
        scores = oracle.matmul(queries, database.T).astype(np.float32) + np.float32(0)
        oracle.assert_selects(exported.call(queries, database), oracle.top_k(scores, 3))
        assert len(the_double.launches) <= 4


def test_those_shapes_take_every_method():
    found = [methods.method_for(methods.Problem(*shape, 2, None)) for shape in SHAPES]
    assert {"stored" if x.ending is methods.FinalKernels.STORED else x.runners_up for x in found} == {
        False,
        True,
        "stored",
    }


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
    monkeypatch.setattr(
        methods, "method_for", lambda _: methods.Method(methods.FinalKernels.RESCORED, chunk, runners_up)
    )
    jax.clear_caches()
    queries, database = data.normal((130, 200), "bfloat16"), data.normal((20_003, 200), "bfloat16")
    queries[:8] *= np.float32([0, -0.0, 1e-38, -1e-38, 1e-7, 1e-6, 1e37, 1])[:, None].astype("bfloat16")
    queries[7, 0], database[5000:5400] = -np.nan, database[5000:5400] / 64 + database[0]
    strange = database.copy()
    strange[::4001, 3], strange[7::5003, 4], strange[9::6007, 4:6] = np.nan, -np.nan, [np.inf, -np.inf]
    for rows, bias in ((database, -0.0), (database / 1e7, -0.0), (database, 1), (strange, -1000)):
        rows, bias = rows.astype("bfloat16"), np.full(len(rows), bias, np.float32)
        bias[77] = np.int32(-12345).view(np.float32)
        # The tensor cores sum all of K, as in a search, where a tile has no room for a second set of accumulators.
        inputs = [queries[None], rows[None], bias[None]]
        options = dense_gemm.Options("float32", False, True, None, ("bias",))
        ((scores,),) = direct.launch(gpu.target, dense_gemm.GEMM, Config(128, 256), inputs, options)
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
            assert all(map(tune.DeviceBench(default).agrees, default.with_alternatives(True)))


def test_in_blocks(backend, monkeypatch):
    monkeypatch.setattr(pipeline, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 20_000)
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


@pytest.mark.parametrize("name", ["matmul_top_k", "l2", "cosine"])
@pytest.mark.parametrize(
    ("queries", "database", "k", "axes"),
    [
        ((1_000_000, 128), (1024, 128), 1, None),
        ((100_000, 64), (100_000, 64), 1000, None),
        ((100_000, 64), (100_000, 64), 10, (0, None)),
        ((64, 100, 64), (64, 100_000, 64), 10, (0, 0)),
    ],
)
def test_the_plain_version_stays_under_a_gigabyte(name, queries, database, k, axes):
    search = jk.matmul_top_k if name == "matmul_top_k" else functools.partial(jk.knn, metric=name)
    search = functools.partial(search, k=k, implementation="xla")
    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in (queries, database))
    lowered = jax.jit(jax.vmap(search, axes) if axes else search).lower(*types)
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e9
    assert "x16xf32>" not in lowered.as_text()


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


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn"])
@pytest.mark.parametrize("search", [jk.matmul_top_k, jk.knn])
def test_a_database_of_4_bits(search, dtype):
    queries, database = np.round(data.normal((3, 16))), np.round(data.normal((50, 16), seed=1)).astype(dtype)
    oracle.assert_selects(search(queries, database, 5), jax.device_get(search(queries, database.astype("float32"), 5)))


def test_float32_defaults_to_the_highest_precision():
    x = jnp.ones((4, 4))
    assert "HIGHEST" in jax.jit(lambda x: jk.matmul_top_k(x, x, 1, implementation="xla")).lower(x).as_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"k": 6}, "k must be from 0 .* got 6"),
        ({"database": np.zeros(4)}, r"database must be \[n, d\]"),
        ({"bias": np.zeros(4)}, "bias"),
        ({"bias": np.zeros((2, 5))}, r"broadcasts to \(3, 5\)"),
    ],
)
def test_wrong_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        jk.matmul_top_k(**{"queries": np.zeros((3, 4)), "database": np.zeros((5, 4)), "k": 2} | arguments)
