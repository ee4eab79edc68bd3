"""Searches whose first pass only filters, against float64. Data that defeats a filter must cost only time."""

import functools

import jax
import numpy as np
import pytest

import jax_kernels as jk
from tests.support import data, double, oracle

M, N, D, K = 20, 12_001, 64, 10
every_search = pytest.mark.parametrize("name", ["matmul_top_k", "l2", "cosine", "dot"])


def check(backend, name, queries, database, k=K):
    search = jk.matmul_top_k if name == "matmul_top_k" else functools.partial(jk.knn, metric=name)
    got = search(queries, database, k, implementation=backend.implementation)
    oracle.assert_nearest(got, queries, database, "dot" if name == "matmul_top_k" else name)
    return [np.asarray(x) for x in got]


def past_the_11th_bit(queries, database):
    return queries, (1 + abs(database) / 2**13) * np.sign(database[0])


def truncated_the_most(queries, database):
    """TF32 loses nearly 2**-10 of every entry of the queries and of the winners, and nothing of their rivals."""
    worst = np.float32(1 + 2**-10 - 2**-23)
    database = np.zeros_like(database)
    database[::128], database[::128, :60], database[70::1280] = 1, 1 + 2**-10, worst
    return np.full_like(queries, worst), database


def near_copies(queries, database):
    database[1000:11_000:2] = queries[0] * (1 + database[1000:11_000:2] / 2**16)
    return queries, database


def copies_side_by_side(queries, database):
    database[3000:8000] = queries[0] * 2
    return queries, database


def one_long_row(queries, database):
    database[777] *= 10_000
    return queries, database


def zeros(queries, database):
    queries[::2], database[::3] = 0, 0
    return queries, database


def ascending(queries, database):
    return queries, database[np.argsort(database @ queries[0])]


CASES = [past_the_11th_bit, truncated_the_most, near_copies, copies_side_by_side, one_long_row, zeros, ascending]


@every_search
@pytest.mark.parametrize("spoil", CASES)
def test_awkward_data(backend, name, spoil):
    check(backend, name, *spoil(data.normal((M, D), seed=1), data.normal((N, D))))


@every_search
def test_awkward_data_with_one_winner_for_many_queries(backend, name):
    for spoil in CASES:
        queries, database = spoil(data.normal((M, D), seed=1), data.normal((N, D)))
        check(backend, name, np.resize(queries, (600, D)), np.concatenate([database[700:1100], database[3000:3103]]), 1)


@pytest.mark.parametrize("name", ["matmul_top_k", "cosine"])
@pytest.mark.parametrize(("of_queries", "of_rows"), [(1, 1e-30), (1e-30, 1), (1, 1e20), (1e20, 1e-30), (1e10, 1e20)])
def test_extreme_magnitudes(backend, name, of_queries, of_rows):
    queries, database = data.normal((M, D), seed=1), data.normal((N, D))
    _, indices = check(backend, name, queries * np.float32(of_queries), database * np.float32(of_rows))
    np.testing.assert_array_equal(indices, check(backend, name, queries, database)[1])


def times_powers_of_two(x, exponents, seed):
    """Multiplies each row by a power of two, with an exponent drawn from those given."""
    return np.ldexp(x, np.random.default_rng(seed).choice(exponents, (len(x), 1))).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("m", "k"), [(M, K), (600, 1)])
def test_cosines_of_vectors_of_every_magnitude_side_by_side(gpu, dtype, m, k):
    """Squares underflow or overflow in float32, some entries are subnormal, and some vectors round to zero."""
    exponents = np.arange(-155, 126)
    queries = times_powers_of_two(data.normal((m, 200), seed=1), exponents, seed=1)
    database = times_powers_of_two(data.normal((503, 200)), exponents, seed=2)
    database[5, 3], database[6, 199], database[7, 0] = np.inf, -np.inf, np.nan
    queries[0], queries[1], database[8], database[9] = 2**-149, 3e38, 2**-149, 3e38
    database = database.astype(dtype)
    got = jk.knn(queries, database, k, metric="cosine", implementation=gpu.implementation)
    if gpu.target != double.TARGET:  # The double runs inside XLA, which flushes subnormals on the CPU.
        oracle.assert_nearest(got, queries, database, "cosine")


def test_a_cosine_does_not_depend_on_any_vectors_length(gpu):
    """Rows that are summed again share their warps with rows that are not. No bit of either's score may change."""
    database, exponents = data.normal((503, 200)), [-90, 0, 0, 90]
    scores, indices = check(gpu, "cosine", database[:M], database, 100)
    assert (scores[:, 0] == 1).all()
    scaled = times_powers_of_two(database[:M], exponents, seed=1), times_powers_of_two(database, exponents, seed=2)
    oracle.assert_selects(check(gpu, "cosine", *scaled, 100), (scores, indices))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_row_far_from_the_origin_finds_itself(backend, dtype):
    database = np.full((N, D), 1024, dtype)
    database[np.arange(N), np.arange(N) % D] += np.arange(N) // D + 1
    scores, indices = check(backend, "l2", database[:: N // M][:M], database)
    assert indices[:, 0].tolist() == list(range(0, N, N // M))[:M]
    assert scores[:, :2].tolist() == [[0, 1]] * M


@every_search
@pytest.mark.parametrize(
    ("m", "n", "d", "k", "dtypes"),
    [
        (1, 1, 1, 1, ("float32", "float32")),
        (130, 3001, 3, 7, ("float32", "float32")),
        (3, 40_000, 100, 1024, ("float32", "float32")),
        (300, 5003, 264, 20, ("float32", "bfloat16")),
        (5, 2000, 40, 300, ("float16", "bfloat16")),
        (150, 5003, 72, 20, ("float32", "float16")),
        (2, 140_000, 16, 4096, ("float32", "float32")),
    ],
)
def test_shapes_and_types(backend, name, m, n, d, k, dtypes):
    check(backend, name, data.normal((m, d), dtypes[0], seed=1), data.normal((n, d), dtypes[1]), k)


def test_nan_and_infinities_rank_as_in_top_k(backend):
    queries, database = abs(data.normal((M, D), seed=1)), data.normal((N, D))
    # TF32 would read this NaN as an infinity.
    database[5000, 3], database[70, 1], database[9000, 2] = np.int32(0x7F800001).view(np.float32), np.inf, -np.inf
    bias = np.zeros(N, np.float32)
    search = functools.partial(jk.matmul_top_k, queries, database, K, implementation=backend.implementation)
    assert (search(bias=bias)[1][:, :2] == np.array([5000, 70])).all()
    bias[[70, 5000]] = -np.inf
    oracle.assert_nearest(search(bias=bias), queries, database, "dot", bias == 0)
    for floor in (-np.inf, -1e30):
        few = np.where(np.arange(N) % 4000 == 3999, 0, floor).astype(np.float32)
        few[[70, 5000, 9000]] = -np.inf
        assert (search(bias=few)[1][:, 3:] == np.arange(K - 3)).all()


@every_search
@pytest.mark.parametrize("length", [1e-7, 1e-4, 1, 1e5])
def test_float32_queries_that_float16_cannot_hold(backend, name, length):
    """The winners and their rivals differ only by what the queries lose, or the queries overflow."""
    queries, database = past_the_11th_bit(data.normal((M, D), seed=1), data.normal((N, D)))
    rows = np.where(database > 0, 1, -1) * np.sign(data.normal((N, D), seed=2) + 2)
    check(backend, name, (database[:M] * length).astype(np.float32), rows.astype(np.float16))
    check(backend, name, (queries * length).astype(np.float32), data.normal((N, D), "float16"))


@pytest.mark.parametrize("metric", ["l2", "dot"])
@pytest.mark.parametrize("dtypes", [("uint8", "uint8"), ("int8", "int8"), ("int8", "uint8"), ("float32", "uint8")])
def test_bytes_are_searched_exactly(backend, metric, dtypes):
    random = np.random.default_rng(0)
    queries, database = (
        random.integers(0, 256, (rows, 128)).astype(dtype) for rows, dtype in zip((M, N), dtypes, strict=True)
    )
    got = jk.knn(queries, database, K, metric=metric, implementation=backend.implementation)
    scores, indices = oracle.nearest(oracle.search_scores(queries, database, metric), K, True)
    np.testing.assert_array_equal(got.indices, indices)
    np.testing.assert_array_equal(got.scores, -scores if metric == "l2" else scores)


@pytest.mark.parametrize(
    "dtypes", [("float32", "float32"), ("float32", "float16"), ("float16", "bfloat16"), ("uint8", "uint8")]
)
@pytest.mark.parametrize("d", [384, 100])
def test_the_database_is_read_in_place(dtypes, d):
    types = map(jax.ShapeDtypeStruct, [(8, d), (1 << 22, d)], dtypes)
    found = jk.explain(functools.partial(jk.matmul_top_k, k=10), *types, target="h100")
    assert [choice.tunable.name for choice in found.choices()] == ["gemm_summaries", "top_k", "search_verify"]
    assert "database (" not in str(found)


@pytest.mark.parametrize("name", ["cosine", "dot"])
@pytest.mark.parametrize("subnormal", ["rows", "queries"])
def test_float16_subnormals_beside_a_large_entry(backend, name, subnormal):
    """The tensor cores align all products as if the first were 2**10 times as large, and so drop the others."""
    small = np.random.default_rng(0).integers(0, 2, (N, 16)).astype(np.float64)
    if subnormal == "rows":
        queries, database = np.full((M, 16), 0.99), small * 2**-24
        queries[:, 0], database[:, 0] = 2**15, 2**-24
    else:
        queries, database = np.full((M, 16), 2**-24), small * 0.99
        database[:, 0] = 2**15
    queries, database = queries.astype("float16"), database.astype("float16")
    scores, _ = jk.knn(queries, database, K, metric=name, implementation=backend.implementation)
    wanted = np.sort(oracle.search_scores(queries, database, name))[:, : -K - 1 : -1]
    np.testing.assert_allclose(scores, wanted, rtol=2e-6)
