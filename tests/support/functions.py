"""Kinds of expert for tests. A function takes `jax.nn` or `torch.nn.functional`, and then the pre-activations."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import data, oracle

LIMIT = 7.0


def _tanh(nn, x):
    return jnp.tanh(x) if nn is jax.nn else x.tanh()


def _gelu(nn, x):
    return nn.gelu(x, approximate=True if nn is jax.nn else "tanh")


def _gpt_oss(nn, gate, up):
    gate, up = gate.clip(max=LIMIT), up.clip(-LIMIT, LIMIT)
    return gate * nn.sigmoid(1.702 * gate) * (up + 1)


def _soft_capped(nn, gate, up):
    return nn.silu(LIMIT * _tanh(nn, gate / LIMIT)) * (LIMIT * _tanh(nn, up / LIMIT))


class Kind(NamedTuple):
    """What the experts of a family of models compute."""

    function: object
    layout: str = "halves"
    has_biases: bool = False
    transpose_w: bool = True

    def keywords(self, nn=jax.nn):
        name = "activation" if self.layout == "ungated" else "gating"
        return {name: functools.partial(self.function, nn), "layout": self.layout, "transpose_w": self.transpose_w}


KINDS = {
    "qwen3_moe": Kind(lambda nn, gate, up: nn.silu(gate) * up),
    "gemma4": Kind(lambda nn, gate, up: _gelu(nn, gate) * up, transpose_w=False),
    "deepseek_v4": Kind(lambda nn, gate, up: nn.silu(gate.clip(max=LIMIT)) * up.clip(-LIMIT, LIMIT)),
    "step3p7": Kind(lambda nn, gate, up: nn.silu(gate).clip(max=LIMIT) * up.clip(-LIMIT, LIMIT)),
    "minimax_m3_vl": Kind(_gpt_oss),
    "openai_privacy_filter": Kind(_gpt_oss, has_biases=True, transpose_w=False),
    "gpt_oss": Kind(_gpt_oss, "interleaved", has_biases=True, transpose_w=False),
    "gpt_oss as its checkpoint has it": Kind(_gpt_oss, "interleaved", has_biases=True),
    "inkling2": Kind(_soft_capped),
    "nemotron_h": Kind(lambda nn, x: nn.relu(x) ** 2, "ungated"),
    "ungated with biases": Kind(lambda nn, x: _gelu(nn, x), "ungated", has_biases=True, transpose_w=False),
}


def layer(kind, experts, groups, d=72, n=136, dtype="bfloat16", scale=5):
    """The arrays of jk.moe by name, with pre-activations of a scale at which many reach the clamps."""
    columns = n if kind.layout == "ungated" else 2 * n

    def normal(seed, shape, factor=1):
        return (data.normal(shape, seed=seed) * factor).astype(dtype)

    w_in, w_out = normal(2, (groups, d, columns), scale * d**-0.5), normal(3, (groups, n, d), n**-0.5 / scale**2)
    matrices = [np.ascontiguousarray(w.mT if kind.transpose_w else w) for w in (w_in, w_out)]
    arrays = {"x": normal(1, (len(experts), d)), "experts": experts.astype(np.int32)}
    arrays |= {"weights": np.abs(data.normal(experts.shape)), "w_in": matrices[0], "w_out": matrices[1]}
    return arrays | (
        {"b_in": normal(4, (groups, columns), 2), "b_out": normal(5, (groups, d))} if kind.has_biases else {}
    )


def value_and_gradients(function, inputs, cotangent):
    """Those of a JAX function in float64, by JAX's own derivative."""
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        both = jax.jit(lambda inputs, g: (lambda out, pull_back: (out, pull_back(g)))(*jax.vjp(function, *inputs)))
        return jax.tree.map(np.asarray, both(list(map(oracle.wide, inputs)), oracle.wide(cotangent)))


def exact(kind, arrays, g, passes_at_limit=False):
    """The layer's result in float64, and the gradient of each of its floating-point arrays, by name.

    A clamp's slope jumps, so the derivative is taken where a program has to: at the rounded pre-activations. At its
    very limit a clamp passes half the gradient in JAX, and all of it in torch, for which `passes_at_limit` stands.
    """
    wide, g = {name: oracle.wide(x) for name, x in arrays.items() if name != "experts"}, oracle.wide(g)
    found = {name: np.zeros_like(x) for name, x in wide.items()} | {"out": np.zeros_like(g)}
    w_in, w_out, of_in, of_out = (
        x[w].mT if kind.transpose_w else x[w] for x in (wide, found) for w in ("w_in", "w_out")
    )
    tokens, slots = np.nonzero((arrays["experts"] >= 0) & (arrays["experts"] < len(w_in)))
    experts, weights, x = arrays["experts"][tokens, slots], wide["weights"][tokens, slots, None], wide["x"][tokens]

    def by_expert(rows, matrices):
        out = np.zeros((len(rows), matrices.shape[2]))
        for e in np.unique(experts):
            out[experts == e] = rows[experts == e] @ matrices[e]
        return out

    def function(first):
        parts = {"halves": lambda: jnp.split(first, 2, 1), "interleaved": lambda: [first[:, ::2], first[:, 1::2]]}
        return kind.function(jax.nn, *parts.get(kind.layout, lambda: [first])())

    first = by_expert(x, w_in) + (wide["b_in"][experts] if "b_in" in wide else 0)
    of_hidden = by_expert(g[tokens] * weights, w_out.mT)
    hidden, _ = value_and_gradients(function, [first], of_hidden)
    rounded = oracle.wide(first.astype(arrays["x"].dtype)) * (1 - 1e-12 if passes_at_limit else 1)
    _, (of_first,) = value_and_gradients(function, [rounded], of_hidden)
    terms = by_expert(hidden, w_out) + (wide["b_out"][experts] if "b_out" in wide else 0)
    np.add.at(found["out"], tokens, terms * weights)
    np.add.at(found["x"], tokens, by_expert(of_first, w_in.mT))
    found["weights"][tokens, slots] = (terms * g[tokens]).sum(1)
    for e in np.unique(experts):
        own = experts == e
        of_in[e], of_out[e] = x[own].T @ of_first[own], hidden[own].T @ (g[tokens] * weights)[own]
    for name, rows in (("b_in", of_first), ("b_out", g[tokens] * weights)):
        if name in wide:
            np.add.at(found[name], experts, rows)
    return found


def assert_near(got, wanted, dtype="bfloat16"):
    """Each array is within a few roundings as a whole, and is zero where the exact one is in all of a row."""
    assert got.keys() <= wanted.keys()
    for name, mine in got.items():
        assert mine.shape == wanted[name].shape, name
        assert oracle.error(mine, wanted[name]) < {"bfloat16": 2**-7, "float16": 2**-9, "float32": 2**-18}[dtype], name
        assert not oracle.wide(mine)[~wanted[name].reshape(len(mine), -1).any(1)].any(), name
