import functools

import numpy as np
import pytest
import torch
from torch.nn import functional

import jax_kernels.torch as jkt
from jax_kernels.operations.loss import launches as loss_launches
from jax_kernels.operations.loss import plain as loss_plain
from tests.support import double as the_double
from tests.support import losses, oracle
from tests.support.losses import head
from tests.support.operations import assert_same
from tests.torch.tensors import array, tensor


def trained(given, device):
    return [tensor(x, device).requires_grad_(x is not given.labels) for x in given]


def on(place, **options):
    def loss(x, table, labels, weights):
        how = place.implementation
        return jkt.linear_cross_entropy(x, table, labels.long(), weights=weights, implementation=how, **options)

    return loss


def with_gradients(loss, inputs):
    out = loss(*inputs)
    return [array(x) for x in (out, *torch.autograd.grad(out.sum() * 3, [x for x in inputs if x.requires_grad]))]


def plain(x, table, labels, weights):
    each = functional.cross_entropy(x.float() @ table.float().T, labels.long(), reduction="none")
    return (each * weights).sum() / (weights * (labels >= 0)).sum()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("dtype", "is_view"), [("bfloat16", False), ("float16", True)])
def test_in_blocks_and_on_later_calls(place, monkeypatch, reduction, dtype, is_view):
    monkeypatch.setattr(loss_launches, "SCRATCH_BYTES", 25_000)
    monkeypatch.setattr(loss_plain, "BLOCK_OF_LOGITS", 5000)
    monkeypatch.setattr(loss_plain, "BLOCK_OF_TABLE", 4000)
    options = {"reduction": reduction, "soft_cap": 5.0, "z_loss": 0.1}
    for seed in range(3):
        given = head(53, 304, dtype=dtype, seed=seed)
        inputs = trained(given._replace(table=given.table.T.copy()) if is_view else given, place.device)
        got = with_gradients(on(place, transpose_table=is_view, **options), inputs)
        got[2] = got[2].T if is_view else got[2]
        losses.assert_near(got, losses.exact(given, cotangent=3, **options), dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_is_as_near_to_float64_as_torch_on_narrow_logits(place, dtype):
    given = head(200, 5000, 64, dtype)._replace(weights=np.ones(200, np.float32))
    inputs, wanted = trained(given, place.device), losses.exact(given, cotangent=3)
    inputs[3].requires_grad_(False)
    theirs = with_gradients(lambda x, table, labels, _: functional.cross_entropy(x @ table.T, labels.long()), inputs)
    for mine, other, exact in zip(with_gradients(on(place), inputs), theirs, wanted, strict=False):
        assert oracle.error(mine, exact) <= oracle.error(other, exact)


def test_it_equals_the_loss_of_transformers(device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2)).to(device).eval()
    tokens = torch.randint(50257, (2, 9), device=device)
    labels = tokens.masked_fill(tokens % 4 == 0, -100)
    ours = jkt.linear_cross_entropy(model.transformer(tokens)[0][:, :-1], model.lm_head.weight, labels[:, 1:])
    both = [
        (loss, *torch.autograd.grad(loss, model.parameters())) for loss in (ours, model(tokens, labels=labels).loss)
    ]
    torch.testing.assert_close(*both, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("frozen", "products"), [((), 3), ((1,), 2), ((0, 1), 1)])
def test_only_the_gradients_that_are_required_are_computed(place, frozen, products):
    inputs, wanted = trained(given := head(), place.device), losses.exact(given, cotangent=3)
    for i in frozen:
        inputs[i].requires_grad_(False)
    the_double.launches.clear()
    for got, exact in zip(with_gradients(on(place), inputs), np.delete(range(4), [i + 1 for i in frozen]), strict=True):
        assert oracle.error(got, wanted[exact]) < 4e-3
    if the_double.launches:
        assert sum(name in ("loss_exp_logits", "gemm") for name, *_ in the_double.launches) == products


def test_a_second_backward_pass_and_second_derivatives(place):
    def penalised(loss):
        inputs = trained(head(), place.device)
        floats, out = [x for x in inputs if x.requires_grad], loss(*inputs)
        first = torch.autograd.grad(out, floats, create_graph=True)
        return list(map(array, torch.autograd.grad(out + sum(g.float().square().sum() for g in first), floats)))

    assert_same(penalised(on(place)), penalised(plain))


def test_the_mean_under_torch_func(place):
    inputs = [tensor(np.stack(pair), place.device) for pair in zip(head(), head(seed=3), strict=True)]
    inputs[1] = inputs[1][0]

    def per_example(loss):
        return list(map(array, torch.func.vmap(torch.func.grad(loss, (0, 1, 3)), (0, None, 0, 0))(*inputs)))

    assert_same(per_example(on(place)), per_example(plain))


def test_the_mean_compiles_whole(place):
    compiled = torch.compile(on(place), fullgraph=True, backend="aot_eager")
    for m in (40, 33, 21):
        got = with_gradients(compiled, trained(given := head(m), place.device))
        losses.assert_near(got, losses.exact(given, cotangent=3), "bfloat16")


def test_autocast_narrows_x_and_the_table(place):
    x, table, labels, weights = trained(head(), place.device)
    loss, master = functools.partial(on(place), labels=labels, weights=weights), table.detach().float().requires_grad_()
    with torch.autocast(place.device, torch.bfloat16):
        got = loss(x.float(), master)
    torch.testing.assert_close(got, loss(x, table), rtol=0, atol=0)
    assert torch.autograd.grad(got, master)[0].dtype == torch.float32


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_ignored_tokens_are_skipped_and_exponentials_kept(place, monkeypatch, reduction, is_compiled):
    monkeypatch.setattr(loss_launches, "SCRATCH_BYTES", 250_000)
    loss = on(place, reduction=reduction)
    loss = torch.compile(loss, fullgraph=True, backend="aot_eager") if is_compiled else loss
    for share, m in ((0, 800), (0.75, 800), (1, 800), (0.2, 640), (0.2, 900)):
        got = with_gradients(loss, trained(given := losses.mostly_ignored(share, m), place.device))
        losses.assert_near(got, losses.exact(given, cotangent=3, reduction=reduction), "bfloat16")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_graph_replays_with_other_tokens_ignored(gpu, reduction):
    gpu.or_skip()
    inputs, graph = trained(losses.mostly_ignored(0.9), "cuda"), torch.cuda.CUDAGraph()

    def step():
        out = jkt.linear_cross_entropy(*inputs[:3], weights=inputs[3], reduction=reduction)
        return out.detach(), *torch.autograd.grad(out.sum(), [x for x in inputs if x.requires_grad])

    step()
    with torch.cuda.graph(graph):
        results = step()
    for share in (0, 0.5):
        for old, new in zip(inputs, given := losses.mostly_ignored(share), strict=True):
            old.data.copy_(tensor(new, "cuda"))
        graph.replay()
        losses.assert_near(list(map(array, results)), losses.exact(given, reduction=reduction), "bfloat16")
