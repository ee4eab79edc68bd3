"""A repeated call skips its checks and planning, and still means what a first call would."""

import importlib
import itertools
import re
import weakref
from pathlib import Path

import pytest
import torch

import jax_kernels.torch as jkt
from jax_kernels.operations.search import pipeline
from jax_kernels.torch import private, replay
from tests.support import data, oracle
from tests.support.operations import OPERATIONS, assert_same
from tests.torch.tensors import CALLS, array, tensor
from tests.torch.test_operations import arrays


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_later_calls_read_their_own_inputs(place, name, gradients, planned):
    op, results = OPERATIONS[name], []
    for seed in range(3):
        inputs = [tensor(x, place.device) for x in op.make(seed)]
        inputs[0].requires_grad_(gradients)
        planned.clear()
        results.append(CALLS[name](*inputs, implementation=place.implementation))
        # These do more than launch: they broadcast the weights, cut the sizes, or weigh the tokens.
        has_steps = name in (
            "batched matmul",
            "ragged_dot with an offset and a bias",
            "linear_cross_entropy",
            "linear_logprobs",
        )
        assert bool(planned) == ((seed == 0 or has_steps) and place.implementation == "cute")
    for seed, result in enumerate(results):
        assert type(result) is type(results[0])
        assert_same(arrays(result), op.plain(*op.make(seed)))
        (result[0] if isinstance(result, tuple) else result).mul_(2)


def test_calls_that_differ_in_little(place):
    def matrix(seed):
        return tensor(data.normal((32, 32), "bfloat16", seed), place.device)

    def shifted(x):
        return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)

    for seed in range(2):
        a, b = matrix(seed), matrix(seed + 2)
        for left, right in ((a, a), (a, b), (b, a), (a.T, b), (a, b.T), (shifted(a), b), (a[0], b), (a, b[0])):
            got = jkt.matmul(left, right, implementation=place.implementation)
            oracle.assert_rounded_once(array(got), oracle.matmul(array(left), array(right)))
        with torch.autocast(place.device, torch.float16):
            assert jkt.matmul(a, b, implementation=place.implementation).dtype == torch.float16
        for scale in (2, 3.0):
            got = jkt.matmul(a, b, a_scale=scale, implementation=place.implementation)
            oracle.assert_rounded_once(array(got), oracle.matmul(array(a), array(b), a_scale=scale))


@pytest.mark.parametrize("gradients", [False, True])
def test_a_wrong_argument_that_equals_a_right_one(place, gradients):
    x = torch.ones(4, 64, device=place.device, requires_grad=gradients)
    jkt.top_k(x, 1, implementation=place.implementation)
    for k in (1.0, True, [1]):
        with pytest.raises(TypeError, match="k must be"):
            jkt.top_k(x, k, implementation=place.implementation)
    for k in (65, 65, 2**64 + 1):
        with pytest.raises(ValueError, match="k must be"):
            jkt.top_k(x, k, implementation=place.implementation)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_view_that_is_negated_lazily(place, gradients):
    x = torch.arange(64.0, device=place.device, requires_grad=gradients)
    for view, best in ((x, 63), (x._neg_view(), 0)) * 2:
        assert jkt.top_k(view, 1, implementation=place.implementation).indices.item() == best


def test_signatures_tell_all_that_a_plan_depends_on():
    x = torch.zeros(8, 8)
    tensors = [x, x.T, x[:4], x[0], x[0, 0], x[0, 1], x[None], x.int(), x.half(), x.bfloat16(), x[:1].expand(8, 8)]
    others = [None, False, True, 0, 1, -1, 2**40, "", "a", "ab", torch.float16, torch.bfloat16]
    calls = [(), *((a,) for a in tensors + others), *itertools.product(tensors + others, repeat=2)]
    assert len({replay.sign(call)[0] for call in calls}) == len(calls)
    y = torch.nn.Parameter(torch.ones(9, 8)[1:])
    assert replay.sign((y, "a" * 2, x)) == (replay.sign((x, "aa", x))[0], [y.data_ptr(), x.data_ptr()], True)


def test_what_has_no_signature():
    x = torch.zeros(8, 8)
    subclassed = x.as_subclass(type("Subclass", (torch.Tensor,), {}))
    for argument in (x.to("meta"), x.to_sparse(), x._neg_view(), subclassed, x.numpy(), 2**63, "\ud800", [x], (x,)):
        assert replay.sign((x, argument)) is None


def test_floats_and_tuples_are_told_apart_by_value():
    arguments = (1, 1.0, 2.0, 0.0, -0.0, (), (1,), (1, 2), ((1,), 2), ((1, 2),), ("a", None), ("a", "b"))
    assert len({replay.sign((x,))[0] for x in arguments}) == len(arguments)
    assert replay.sign(((1.5, "a"),))[0] == replay.sign(((float("1.5"), "A".lower()),))[0]


def test_a_search_in_blocks_is_right_each_time_and_keeps_nothing(place, monkeypatch):
    monkeypatch.setattr(pipeline, "BLOCK_BYTES", 20_000)
    for seed in range(2):
        queries, database = ((data.normal((rows, 16), seed=seed) * 2).round() for rows in (23, 3001))
        inputs = [tensor(x.astype("bfloat16"), place.device) for x in (queries, database)]
        indices = jkt.matmul_top_k(*inputs, 5, implementation=place.implementation).indices
        assert (array(indices) == oracle.top_k(queries @ database.T + 0, 5)[1]).all()
        references = [weakref.ref(x) for x in (*inputs, indices)]
        del inputs, indices
        assert [reference() for reference in references] == [None] * 3


def test_python_numbers_are_arguments_of_one_replay(place, planned):
    a, x = data.normal((9, 64), "bfloat16"), data.normal((5, 3000))
    for scale, length in ((0.5, 100), (-3, 2), (1e-3, 2**40), (7.25, -1)):
        left, right, rows = (tensor(each, place.device) for each in (a, a, x))
        got = jkt.matmul(left, right.T, a_scale=scale, b_scale=scale + 1, implementation=place.implementation)
        oracle.assert_rounded_once(array(got), oracle.matmul(a, a.T, a_scale=scale, b_scale=scale + 1))
        for width in (3000, 64):
            got = jkt.top_k(rows[:, :width].contiguous(), 4, lengths=length, implementation=place.implementation)
            oracle.assert_selects(arrays(got), oracle.top_k(x[:, :width], 4, lengths=length))
    assert len(planned) == 3 * (place.implementation == "cute")


def test_without_torchs_private_names_calls_still_work(place, monkeypatch):
    with monkeypatch.context() as hidden:
        hidden.setattr(torch, "_C", object())
        importlib.reload(private)
    try:
        assert private.is_traced() and private.may_autocast()
        for name, op in ((name, OPERATIONS[name]) for name in CALLS):
            inputs = [tensor(x, place.device) for x in op.make()]
            assert_same(arrays(CALLS[name](*inputs, implementation=place.implementation)), op.plain(*op.make()))
    finally:
        importlib.reload(private)


def test_only_one_file_has_private_names():
    files = Path(jkt.__file__).parents[1].rglob("*.py")
    users = [
        file for file in files if re.search(r"\btorch(\.\w+)*\._(?!_)", file.read_text()) and "bench" not in file.parts
    ]
    assert [file.name for file in users if file.name != "private.py"] == []
