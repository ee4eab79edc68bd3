"""What is torch's own in the searches: its plain distances, int64 exclusions, views and replays."""

import numpy as np
import pytest
import torch

import jax_kernels.torch as jkt
from jax_kernels.operations.search import blocks
from tests.support import data, oracle
from tests.torch.tensors import array, tensor


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_filters_in_blocks_and_replayed(place, monkeypatch, metric):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 200_000)
    queries, database = data.normal((70, 24), seed=1), data.normal((9001, 24))
    database[::7, 3] = np.nan
    _, best = oracle.nearest(oracle.search_scores(queries, database, metric), 4)
    for turn in range(3):
        mask = data.normal((70, 9001), seed=turn) > -1
        exclude = np.stack([best[:, turn], best[:, 3] + np.int64(2**32), np.full(70, -1)], 1)
        filters = {"mask": tensor(mask, place.device), "exclude": tensor(exclude, place.device)}
        operands = tensor(queries, place.device), tensor(database, place.device)
        got = jkt.knn(*operands, 10, metric=metric, implementation=place.implementation, **filters)
        assert got.indices.dtype == torch.int64
        oracle.assert_nearest(map(array, got), queries, database, metric, mask & ~oracle.excluded(exclude, 9001))


def test_rows_far_from_the_origin_under_autocast(place):
    database = tensor(1024 + np.eye(64, dtype=np.float32), place.device)
    with torch.autocast(place.device, torch.bfloat16):
        scores, indices = jkt.knn(database[5], database, 66, implementation=place.implementation)
    assert scores.tolist() == [0, *[2] * 63, np.inf, np.inf]
    assert indices.tolist() == [5, *range(5), *range(6, 64), -1, -1]


def test_a_bias_for_each_query_and_its_gradient(place):
    queries, database = (np.round(data.normal(shape)).astype("bfloat16") for shape in [(2, 3, 16), (3001, 16)])
    bias = tensor(data.normal((2, 1, 3001)), place.device).requires_grad_()
    operands = tensor(queries, place.device), tensor(database, place.device)
    values, indices = jkt.matmul_top_k(*operands, 5, bias=bias, implementation=place.implementation)
    wanted = (operands[0].float() @ operands[1].float().T + bias).topk(5)
    assert torch.equal(values, wanted.values) and torch.equal(indices, wanted.indices)
    assert torch.equal(*(torch.autograd.grad(x.sum(), bias)[0] for x in (values, wanted.values)))


def test_a_large_expanded_bias_is_not_copied():
    queries, database = torch.empty(4096, 8, device="meta"), torch.empty(1 << 20, 8, device="meta")
    bias = torch.empty(1 << 20, device="meta").expand(4096, -1)
    refusal = jkt.explain(jkt.matmul_top_k, queries, database, 10, bias=bias, target="h100")[0]
    assert "the bias is too large to copy" in refusal.outcome


@pytest.mark.parametrize("columns", [slice(0, 24), slice(8, 58), slice(3, 40)], ids=str)
def test_a_slice_of_the_columns(place, columns):
    """The first two are read in place. The third is not aligned, and is copied."""
    queries, whole = data.normal((9, 64), seed=1)[:, columns], np.full((5001, 64), np.nan, np.float32)
    for turn in range(3):
        whole[:, columns] = data.normal((5001, 64), seed=turn + 2)[:, columns]
        operands = tensor(queries.copy(), place.device), tensor(whole, place.device)[:, columns]
        got = jkt.knn(*operands, 10, implementation=place.implementation)
        oracle.assert_nearest(map(array, got), queries, whole[:, columns], "l2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("search", [jkt.knn, jkt.matmul_top_k])
def test_a_large_slice_is_not_copied(search, dtype):
    queries, whole = (torch.empty(shape, dtype=dtype, device="meta") for shape in [(8, 256), (1 << 22, 768)])
    found = jkt.explain(search, queries, whole[:, :256], 10, target="h100")
    assert found.choices()[0].call.inputs[1].shape == (1, 1, whole.numel() - 512) and not found[0].copies
