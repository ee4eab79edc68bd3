"""linear_logprobs in torch, and the loss's options beside torch's own cross-entropy."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import jax_kernels.torch as jkt
from tests.support import data, logprobs, oracle
from tests.support.logprobs import policy
from tests.torch.tensors import array, tensor


def trained(given, device):
    return [tensor(x, device).requires_grad_(name in ("x", "table", "bias")) for name, x in given._asdict().items()]


@pytest.mark.parametrize("temperature", ["each", 0.7, 1, 0])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_results_and_their_gradients_on_every_call(place, dtype, temperature):
    given, cotangents = policy(dtype=dtype), data.normal((3, 40), seed=7)
    x, table, labels, bias, each = trained(given, place.device)
    if temperature != "each":
        given = given._replace(temperature=np.full(40, temperature, np.float32))
    wanted, wanted_gradients = logprobs.exact(given, cotangents)
    options = {"temperature": each if temperature == "each" else temperature, "implementation": place.implementation}
    for _ in range(3):
        found = jkt.linear_logprobs(x, table, labels.long(), bias=bias, entropy=True, argmax=True, **options)
        assert found.argmax.dtype == torch.int64
        logprobs.assert_results(list(map(array, found)), wanted)
        gradients = torch.autograd.grad(found[:3], [x, table, bias], list(tensor(cotangents, place.device)))
        logprobs.assert_gradients(list(map(array, gradients)), wanted_gradients, dtype)
        with torch.no_grad():
            assert torch.equal(
                jkt.linear_logprobs(x, table, labels, bias=bias, argmax=True, **options).argmax, found.argmax
            )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_label_smoothing_is_that_of_torch(place, reduction):
    x, table, labels, bias, _ = trained(policy(), place.device)
    options = {"reduction": reduction, "label_smoothing": 0.3}
    ours = jkt.linear_cross_entropy(
        x, table, labels, bias=bias, temperature=0.5, implementation=place.implementation, **options
    )
    theirs = functional.cross_entropy((x.double() @ table.double().T + bias) / 0.5, labels.long(), **options)
    torch.testing.assert_close(ours.double(), theirs, rtol=2e-5, atol=0)
    for got, wanted in zip(
        *(torch.autograd.grad(loss.sum(), [x, table, bias]) for loss in (ours, theirs)), strict=True
    ):
        assert oracle.error(array(got), oracle.wide(array(wanted))) < 6e-3


def test_a_learned_temperature_gets_its_gradient():
    x, table, labels, _, _ = trained(policy(dtype="float32"), "cpu")
    temperature = torch.tensor(0.7, requires_grad=True)
    ours = jkt.linear_cross_entropy(x, table, labels, temperature=temperature)
    theirs = functional.cross_entropy(x @ table.T / temperature, labels.long())
    torch.testing.assert_close(*(torch.autograd.grad(loss, temperature) for loss in (ours, theirs)))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_quantised_table(place, is_compiled):
    given, cotangents = policy(d=128), data.normal((3, 40), seed=7)
    x, table, labels, bias, temperature = trained(given, place.device)
    table = jkt.quantize(table.detach(), "int4", block=(1, 32))
    wanted, wanted_gradients = logprobs.exact(given._replace(table=array(table.dequantize())), cotangents)

    def both(x, bias):
        options = {"bias": bias, "temperature": temperature, "implementation": place.implementation}
        loss = jkt.linear_cross_entropy(x, table, labels, reduction="sum", **options)
        return loss, jkt.linear_logprobs(x, table, labels, entropy=True, argmax=True, **options)

    loss, found = (torch.compile(both, backend="aot_eager", fullgraph=True) if is_compiled else both)(x, bias)
    logprobs.assert_results(list(map(array, found)), wanted)
    weights = tensor(cotangents, place.device)
    objective = loss + ((weights[0] + 1) * found[0] + weights[1] * found[1] + weights[2] * found[2]).sum()
    gradients = torch.autograd.grad(objective, [x, bias])
    logprobs.assert_gradients(list(map(array, gradients)), wanted_gradients[::2], "bfloat16", roundings=3)
