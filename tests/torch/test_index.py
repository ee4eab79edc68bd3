"""jkt.Index: its own conversion, its files beside JAX's, replays and torch.compile."""

import jax
import numpy as np
import pytest
import torch

import jax_kernels as jk
import jax_kernels.torch as jkt
from jax_kernels.operations.index import scan
from tests.support import data, indexes, oracle
from tests.torch.tensors import array, tensor


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("scan_dtype", [torch.float16, "int8"])
def test_no_score_is_above_its_bound(device, monkeypatch, tmp_path, metric, scan_dtype):
    monkeypatch.setattr(scan, "_PIECE_ENTRIES", 50_000)
    for spoil in indexes.CASES.values():
        queries, rows = indexes.make(spoil, n=2000)
        jkt.Index(tensor(rows[:1500], device), metric, scan_dtype).add(rows[1500:]).save(tmp_path / "index")
        np.testing.assert_array_equal((loaded := jk.Index.load(tmp_path / "index")).rows, rows)
        indexes.assert_bounded(loaded, metric, queries)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_searches_a_file_from_jax_again_and_again(place, tmp_path, dtype):
    jk.Index(rows := data.normal((3001, 50), dtype), "l2", "int8").save(tmp_path / "index")
    index = jkt.Index.load(tmp_path / "index", place.device)
    for turn in range(3):
        queries, mask = data.normal((7, 50), seed=turn + 1), data.normal((3001,), seed=turn) > 0
        got = index.search(queries, 10, mask=mask, implementation=place.implementation)
        assert got.indices.dtype == torch.int64
        oracle.assert_nearest(map(array, got), queries, rows, "l2", mask)
    index.save(tmp_path / "again")
    assert jax.tree.all(jax.tree.map(np.array_equal, *(jk.Index.load(tmp_path / x) for x in ("index", "again"))))


def test_compiled_with_gradients(place):
    rows, queries = (tensor(data.normal((n, 16), seed=n), place.device) for n in (500, 6))
    index, original = jkt.Index(rows[:0], "cosine").add(rows), rows.clone()
    rows.zero_()  # The index has rows of its own.
    search = torch.compile(
        lambda index, x: index.search(x, 3, implementation=place.implementation), fullgraph=True, backend="aot_eager"
    )
    got, wanted = search(index, queries.requires_grad_()), jkt.knn(queries, original, 3, metric="cosine")
    assert torch.equal(got.indices, wanted.indices)
    torch.testing.assert_close(*(torch.autograd.grad(x.scores.sum(), queries) for x in (got, wanted)))


@pytest.mark.gpu
def test_a_graph_replays_with_other_queries(gpu):
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    index, queries = jkt.Index(rows := data.normal((9001, 24))).to("cuda"), torch.zeros(5, 24, device="cuda")
    index.search(queries, 4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = index.search(queries, 4)
    queries.copy_(torch.from_numpy(later := data.normal((5, 24), seed=1)))
    graph.replay()
    oracle.assert_nearest(map(array, got), later, rows, "l2")
