"""jk.Index against float64, against knn and against FAISS."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.operations.index import scan
from tests.ops import test_exact_search
from tests.support import data, indexes, oracle, processes
from tests.support import double as the_double
from tests.support.meshes import collectives, mesh_of

every_metric = pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
both_copies = pytest.mark.parametrize("scan_dtype", ["float16", "int8"])
ALL_CASES = {**indexes.CASES, **{spoil.__name__: spoil for spoil in test_exact_search.CASES}}


def assert_same(got, wanted):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(a, b)


@every_metric
@both_copies
def test_no_score_is_above_its_bound(metric, scan_dtype):
    for spoil in ALL_CASES.values():
        queries, rows = indexes.make(spoil, n=12_001)
        indexes.assert_bounded(jk.Index(rows, metric, scan_dtype), metric, queries)


@every_metric
@both_copies
@pytest.mark.parametrize("case", ["offset", "far_rows", "nan_and_inf", "large", "small"])
def test_the_bound_leaves_few_rows(metric, scan_dtype, case):
    queries, rows = indexes.make(indexes.CASES[case], n=12_001)
    if (metric, case) == ("l2", "small"):  # The unit has a limit, and distances would soon underflow.
        queries, rows = queries * 1000, rows * 1000
    with np.errstate(all="ignore"):
        tenth = oracle.nearest(oracle.search_scores(queries[1:], rows, metric), 10)[0][:, -1:]
    survivors = (indexes.bounds(jk.Index(rows, metric, scan_dtype), metric, queries[1:]) >= tenth).sum(1)
    # The cosines of rows with a large offset differ by little more than float32's rounding.
    assert (metric, case) == ("cosine", "offset") or survivors.mean() < 25


@every_metric
@both_copies
def test_hard_data_gives_the_bits_of_knn(gpu, metric, scan_dtype):
    for spoil in ALL_CASES.values():
        queries, rows = indexes.make(spoil, m=8, n=12_001)
        got = jk.Index(rows, metric, scan_dtype).search(queries, 10, implementation=gpu.implementation)
        assert_same(got, jk.knn(queries, rows, 10, metric=metric, implementation=gpu.implementation))


@pytest.mark.parametrize(
    ("m", "n", "d", "k", "dtype", "metric", "scan_dtype"),
    [
        (1, 1, 1, 3, "float32", "l2", "float16"),
        (130, 3001, 3, 7, "float32", "l2", "int8"),
        (5, 5003, 50, 20, "float32", "cosine", "float16"),
        (3, 9000, 300, 600, "bfloat16", "dot", "int8"),
        (9, 2000, 101, 5, "uint8", "l2", "float16"),
        (700, 500, 24, 1, "float16", "l2", "int8"),
    ],
)
def test_shapes_and_types(backend, m, n, d, k, dtype, metric, scan_dtype):
    queries, rows = abs(data.normal((m, d), seed=1)) * 40, (abs(data.normal((n, d))) * 40).astype(dtype)
    index = jk.Index(rows, metric, scan_dtype)
    oracle.assert_nearest(index.search(queries, k, implementation=backend.implementation), queries, rows, metric)
    assert (len(index), index.rows.dtype, index.metric, index.scan_dtype) == (n, dtype, metric, scan_dtype)


@both_copies
@pytest.mark.parametrize("mask_shape", [(3001,), (2, 3, 3001), (2, 1, 3001)])
def test_masks_and_exclusions(backend, scan_dtype, mask_shape):
    queries, rows, mask = data.normal((2, 3, 24), seed=1), data.normal((3001, 24)), data.normal(mask_shape, seed=2) > 0
    exclude = oracle.nearest(oracle.search_scores(queries, rows, "l2"), 3)[1]
    got = jk.Index(rows, "l2", scan_dtype).search(queries, 10, mask, exclude, backend.implementation)
    oracle.assert_nearest(got, queries, rows, "l2", mask & ~oracle.excluded(exclude, 3001))


def test_the_first_pass_reads_the_copy_and_nothing_is_copied():
    index = jax.eval_shape(
        functools.partial(jk.Index, scan_dtype="int8"), jax.ShapeDtypeStruct((1 << 22, 50), "float32")
    )
    found = jk.explain(lambda index, x: index.search(x, 10), index, jnp.zeros((8, 50)), target="h100")
    inputs = {choice.tunable.name: choice.call.inputs for choice in found.choices()}
    assert list(inputs) == ["gemm_summaries", "search_index_queries", "top_k", "search_verify"]
    assert inputs["gemm_summaries"][1].dtype == "int8" and inputs["search_verify"][1].shape == (1, 1 << 22, 50)


@every_metric
@both_copies
def test_it_gives_faiss_neighbours_after_adds_a_save_and_a_load(backend, tmp_path, metric, scan_dtype):
    faiss = pytest.importorskip("faiss")
    queries, rows = data.normal((30, 48), seed=1) + 1, data.normal((4000, 48)) + 1

    def for_faiss(x):
        return x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x

    ours = jk.Index(rows[:0], metric, scan_dtype)
    theirs = (faiss.IndexFlatL2 if metric == "l2" else faiss.IndexFlatIP)(48)
    for part in np.split(rows, [1, 1, 1500]):
        ours = ours.add(part)
        theirs.add(for_faiss(part))
    ours.save(tmp_path / "index")
    got = jk.Index.load(tmp_path / "index").search(queries, 10, implementation=backend.implementation)
    scores, indices = theirs.search(for_faiss(queries), 10)
    np.testing.assert_array_equal(got.indices, indices)
    np.testing.assert_allclose(got.scores, scores, rtol=1e-4)


def test_rows_in_pieces_get_the_same_copy(monkeypatch):
    whole = jk.Index(rows := data.normal((301, 8)), "cosine", "int8")
    monkeypatch.setattr(scan, "_PIECE_ENTRIES", 8 * 64)
    for a, b in zip(jax.tree.leaves(jk.Index(rows, "cosine", "int8")), jax.tree.leaves(whole), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4)


def test_add_keeps_the_old_rows_copy_and_the_old_index():
    rows = data.normal((300, 8))
    first = jk.Index(rows[:200])
    both = first.add(rows[200:] + 100)
    rows[:] = 0  # The index has rows of its own.
    assert (len(first), len(both)) == (200, 300) and np.asarray(first.rows).all()
    assert_same(jax.tree.map(lambda new, old: new[: len(old)], both, first), first)
    indexes.assert_bounded(both, "l2", data.normal((5, 8), seed=1) + 100)


def test_jit_vmap_gradients_and_export(double):
    queries, rows = data.normal((4, 5, 16), seed=1), data.normal((2, 500, 16))

    def total(search):
        return jax.jit(jax.value_and_grad(lambda queries, rows: search(queries, rows).scores.sum(), (0, 1)))

    ours, plain = (lambda x, rows: jk.Index(rows[:99]).add(rows[99:]).search(x, 3)), functools.partial(jk.knn, k=3)
    assert_same(total(ours)(queries, rows[0]), total(plain)(queries, rows[0]))
    assert "search_index_queries" in {name for name, *_ in the_double.launches}
    for axes, inputs in (((0, None), (queries, rows[0])), ((None, 0), (queries, rows))):
        assert_same(jax.vmap(ours, axes)(*inputs), jax.vmap(plain, axes)(*inputs))
    index, search = jk.Index(rows[0]), jax.jit(lambda index, x: index.search(x, 3, implementation="xla"))
    exported = jax.export.deserialize(jax.export.export(search)(index, queries).serialize())
    assert_same(exported.call(index, queries), search(index, queries))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_rows_stay_where_they_are(double, tmp_path, kind):
    queries, rows, mesh = data.normal((4, 16), seed=1), data.normal((4096, 16)), mesh_of(kind)
    sharding, search = NamedSharding(mesh, P(("x", "y"))), jax.jit(lambda index: index.search(queries, 5))
    with jax.set_mesh(mesh):
        built = jk.Index(jax.device_put(rows[:2048], sharding))
        built.add(rows[2048:]).save(tmp_path / "index")
        for index in (built, built.add(rows[2048:]), jk.Index.load(tmp_path / "index", sharding)):
            assert {len(x.addressable_data(0)) for x in jax.tree.leaves(index)[:4]} == {len(index) // 8}
            oracle.assert_nearest(search(index), queries, rows[: len(index)], "l2")
            assert {size for _, size in collectives(search, index)} == {4 * 5 * 8}
    assert "search_index_queries" in {name for name, *_ in the_double.launches}


@pytest.mark.parametrize("dtype", ["bfloat16", "uint8"])
@pytest.mark.parametrize("n", [0, 70])
def test_a_file_holds_every_bit(tmp_path, dtype, n):
    index = jk.Index(abs(data.normal((n, 5)) * 30).astype(dtype), "cosine", jnp.int8)
    index.save(path := tmp_path / "an index, 100%.bin")
    assert_same(loaded := jk.Index.load(str(path)), index)
    assert repr(loaded) == f"Index({dtype}[{n},5], metric='cosine', scan_dtype='int8')"
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    jk.Index(data.normal((9, 4))).save(path := tmp_path / "index")

    def fail(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        jk.Index(data.normal((20, 4))).save(path)
    assert len(jk.Index.load(path)) == 9 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:-1], "is damaged, incomplete"),
        (lambda x: b"", "is damaged, incomplete"),
        (lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:], "is damaged: its contents"),
        (lambda x: x.replace(b'"dot"', b'"l2" '), "is damaged: its contents"),
        (lambda x: x.replace(b'index":"1"', b'index":"2"'), "is an index of format 2, .* Upgrade"),
        (lambda x: safetensors.numpy.save({"rows": np.zeros(3)}), "is a safetensors file, but Index.save did not"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, spoil, message):
    jk.Index(data.normal((9, 4)), "dot").save(path := tmp_path / "mine")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"mine {message}"):
        jk.Index.load(path)


@pytest.mark.parametrize(("name", "metric"), [("index-1-l2-int8", "l2"), ("index-1-cosine-float16", "cosine")])
def test_stored_indexes_open_and_their_bounds_hold(backend, name, metric):
    index, queries = jk.Index.load(processes.ROOT / "tests/stored" / f"{name}.safetensors"), data.normal((9, 12)) + 3
    assert (len(index), index.metric) == (300, metric)
    indexes.assert_bounded(index, metric, queries)
    got = index.search(queries, 5, implementation=backend.implementation)
    oracle.assert_nearest(got, queries, np.asarray(index.rows), metric)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rows: jk.Index(rows[0]), ValueError, r"database must be \[n, d\]"),
        (lambda rows: jk.Index(rows > 0), TypeError, "database must have one of the dtypes"),
        (lambda rows: jk.Index(jk.quantize(rows, "int8")), TypeError, "database must be a JAX or NumPy array"),
        (lambda rows: jk.Index(rows, "ip"), ValueError, "metric must be one of"),
        (lambda rows: jk.Index(rows, scan_dtype="int4"), ValueError, "scan_dtype must be float16 or int8"),
        (lambda rows: jk.Index(rows).add(rows[:, :3]), ValueError, r"rows must be \[n, 4\]"),
        (lambda rows: jk.Index(rows).add(rows.astype("float16")), TypeError, "the index's dtype, float32, got float16"),
        (lambda rows: jk.Index(rows).search(rows[:, :3], 1), ValueError, "queries"),
        (lambda rows: jk.Index.load("no such index"), FileNotFoundError, "no such index"),
        (lambda rows: jk.Index(rows).save("no such folder/index"), FileNotFoundError, "no folder"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(data.normal((9, 4)))
