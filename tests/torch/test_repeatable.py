"""Gradients that add many terms into one row have the same bits on every run, in both front ends."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import jax_kernels as jk
import jax_kernels.torch as jkt
from tests.support import data
from tests.torch.tensors import array, tensor


def _experts(front_end, convert, x):
    experts, weights = np.random.default_rng(0).integers(0, 8, (len(x), 8), np.int32), data.normal((len(x), 8))
    w_in, w_out = (front_end.quantize(convert(data.normal((8, n, 64)) / 8), "int4", block=(1, 32)) for n in (128, 64))
    return front_end.moe(x, convert(experts), convert(weights), w_in, w_out, transpose_w=True)


def _biased(front_end, convert, bias):
    return front_end.matmul_top_k(convert(QUERIES), convert(data.normal((256, 64))), 4, bias=bias)[0]


QUERIES = data.normal((2048, 64), seed=1)
# Each is a function of the front end, of its way to take a NumPy array, and of the one operand that gets a gradient.
CASES = {
    "quantised moe": (_experts, QUERIES.astype("bfloat16")),
    "knn": (lambda front_end, convert, rows: front_end.knn(convert(QUERIES), rows, 4)[0], data.normal((256, 64))),
    "matmul_top_k": (
        lambda front_end, convert, rows: front_end.matmul_top_k(convert(QUERIES), rows, 4)[0],
        data.normal((256, 64)),
    ),
    "a search's bias": (_biased, data.normal((256,))),
}
every_case = pytest.mark.parametrize("name", CASES)


def jax_gradient(name):
    return jax.jit(jax.grad(lambda x: jnp.square(CASES[name][0](jk, jnp.asarray, x).astype("float32")).sum()))


def torch_gradient(name, x):
    out = CASES[name][0](jkt, functools.partial(tensor, device=x.device), x.requires_grad_())
    return torch.autograd.grad(out.float().square().sum(), x)[0]


@every_case
def test_jax_makes_no_scatter_add_of_floats(name):
    text = jax_gradient(name).lower(CASES[name][1]).as_text()
    bodies = re.findall(r'"stablehlo.scatter".*?stablehlo.return', text, re.S)
    assert not [body for body in bodies if re.search(r"stablehlo.add .*: tensor<b?f\d+>", body)]


@every_case
def test_torch_shows_its_compiler_no_scatter_add(name):
    graph = make_fx(functools.partial(torch_gradient, name))(tensor(CASES[name][1])).graph
    assert not [
        node
        for node in graph.nodes
        if any(word in str(node.target) for word in ("scatter_add", "index_put", "index_add"))
    ]


@every_case
def test_jax_gives_the_same_bits(gpu, name):
    gpu.needs(gradient := jax_gradient(name), x := CASES[name][1]).or_skip()
    assert len({np.asarray(gradient(x)).tobytes() for _ in range(10)}) == 1


@every_case
def test_torch_gives_the_same_bits(device, name):
    assert len({array(torch_gradient(name, tensor(CASES[name][1], device))).tobytes() for _ in range(5)}) == 1
