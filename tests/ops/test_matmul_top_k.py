"""On small integers every sum is exact, so the results must be NumPy's to the bit, ties and all."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.kernels.gemm import search_plan
from tests.support import data, oracle


def integers(shape, dtype="bfloat16"):
    return np.round(data.normal(shape) * 2).astype(dtype)


def check(implementation, queries, database, k, bias=None):
    scores = oracle.matmul(queries, database.T, bias=0 if bias is None else bias).astype(np.float32) + np.float32(0)
    values, indices = jk.matmul_top_k(queries, database, k, bias=bias, implementation=implementation)
    oracle.assert_selects((np.asarray(values) + np.float32(0), indices), oracle.top_k(scores, k))


@pytest.mark.parametrize(("m", "n", "d", "k"), [(1, 1, 8, 1), (3, 7, 5, 7), (70, 30_011, 24, 10), (9, 5000, 520, 1024)])
def test_duplicates_sorted_rows_and_filters(backend, m, n, d, k):
    queries, database = integers((m, d)), integers((n, d))
    mostly_filtered = np.where(np.arange(n) % 1000 == 999, data.normal((n,)).round(), -np.inf).astype(np.float32)
    ascending = database[np.argsort(oracle.matmul(database, queries[0]), kind="stable")]
    for rows in (database, ascending, np.resize(database[:3], (n, d))):
        check(backend.implementation, queries, rows, k, np.zeros(n, np.float32))
    check(backend.implementation, queries, database, k, mostly_filtered)


def test_it_is_top_k_of_the_kernels_own_scores(gpu):
    queries, database = data.normal((130, 64), "float16"), data.normal((200_000, 64), "float16")
    scores = jk.matmul(queries, database, transpose_b=True, preferred_element_type="float32", implementation="cute")
    oracle.assert_selects(jk.matmul_top_k(queries, database, 20, implementation="cute"), oracle.top_k(scores, 20))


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
