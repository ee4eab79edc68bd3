import functools

import numpy as np
import pytest
import torch

import jax_kernels.torch as jkt
from tests.support import data, layers, oracle
from tests.torch.tensors import array, tensor


def block_of(model):
    transformers = pytest.importorskip("transformers")
    if model == "Mixtral":
        config = transformers.MixtralConfig(hidden_size=64, intermediate_size=48)
        block = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config)
    else:
        sizes = {"hidden_size": 64, "moe_intermediate_size": 48, "num_experts": 16, "num_experts_per_tok": 4}
        config = transformers.Qwen3MoeConfig(**sizes, norm_topk_prob=True)
        block = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)
    config._experts_implementation = "eager"
    for seed, parameter in enumerate(block.parameters()):
        parameter.data = tensor(data.normal(parameter.shape, seed=seed) / 8)
    return block


@pytest.mark.parametrize("model", ["Qwen3-MoE", "Mixtral"])
def test_it_stands_in_for_transformers_experts(place, model):
    dtype, tolerance = (torch.float32, 1e-5) if place.implementation == "xla" else (torch.bfloat16, 2e-2)
    block = block_of(model).to(place.device, dtype)
    x, head = (tensor(data.normal(shape), place.device).to(dtype) for shape in [(2, 9, 64), (64, 100)])

    def logits_and_gradients():
        logits = block(x.requires_grad_()) @ head
        return logits, *torch.autograd.grad(logits.float().logsumexp(-1).sum(), [x, *block.parameters()])

    wanted, own = logits_and_gradients(), block.experts
    moe = functools.partial(jkt.moe, transpose_w=True, implementation=place.implementation)
    own.forward = lambda *routed: moe(*routed, own.gate_up_proj, own.down_proj)
    for got, theirs in zip(logits_and_gradients(), wanted, strict=True):
        assert oracle.error(array(got), oracle.wide(array(theirs))) < tolerance
        assert got.is_contiguous()  # Otherwise it would be copied into `.grad`.


def test_a_pair_of_which_only_some_is_trained(place):
    given = layers.layer(layers.routing(20, 3, 6) - 1, 4)
    g, (x, experts, weights, w_in, w_out) = layers.cotangent(given), (tensor(each, place.device) for each in given)
    gate, up = (half.contiguous() for half in w_in.chunk(2, -1))
    wanted = layers.exact(given, g)
    for _ in range(3):  # The later calls are replays.
        out = jkt.moe(
            x, experts.long(), weights, (gate, up.requires_grad_()), w_out, implementation=place.implementation
        )
        got = out, *torch.autograd.grad(out, up, tensor(g, place.device))
        layers.assert_near(list(map(array, got)), [wanted[0], np.split(wanted[3], 2, 2)[1]], "bfloat16")


def test_autocast_narrows_all_but_the_weights(place):
    given = layers.layer(layers.routing(20, 3, 4), 4)
    inputs = [tensor(each, place.device) for each in given]
    moe = functools.partial(jkt.moe, implementation=place.implementation)
    with torch.autocast(place.device, torch.bfloat16):
        got = moe(*(each.float() if each.is_floating_point() else each for each in inputs))
    torch.testing.assert_close(got, moe(*inputs), rtol=0, atol=0)


def test_ragged_dot_takes_offsets_and_a_python_group_offset(place):
    lhs, rhs, g = (data.normal(shape, "bfloat16") for shape in [(16, 64), (4, 128, 64), (16, 128)])
    multiply = functools.partial(jkt.ragged_dot, transpose_rhs=True, implementation=place.implementation)
    a, b = tensor(lhs, place.device), tensor(rhs, place.device).requires_grad_()
    ends = torch.tensor([2, 5, 5, 6, 11, 14], dtype=torch.int32, device=place.device)
    oracle.assert_rounded_once(array(multiply(a, b, offsets=ends[:4])), oracle.ragged_dot(lhs, rhs.mT, [2, 3, 0, 1]))
    out = multiply(a, b, offsets=ends, group_offset=1)
    oracle.assert_rounded_once(array(out), oracle.ragged_dot(lhs, rhs.mT, [3, 0, 1, 5], 2))
    (gradient,) = torch.autograd.grad(out, b, tensor(g, place.device))
    oracle.assert_rounded_once(array(gradient), oracle.ragged_outer(g, lhs, [3, 0, 1, 5], 2))
    assert gradient.is_contiguous()
    for wrong, words in [
        ({}, "neither"),
        ({"offsets": ends, "group_sizes": ends}, "both"),
        ({"offsets": a}, "integers"),
    ]:
        with pytest.raises(TypeError, match=words):
            multiply(a, b, **wrong)
