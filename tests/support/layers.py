"""Mixture-of-experts layers for tests, and their results and gradients in float64."""

from typing import NamedTuple

import numpy as np

from tests.support import data, oracle


class Layer(NamedTuple):
    """The arguments of jk.moe."""

    x: np.ndarray
    experts: np.ndarray
    weights: np.ndarray
    w_in: np.ndarray
    w_out: np.ndarray


def routing(tokens, k, groups, seed=0):
    return np.random.default_rng(seed).integers(0, groups, (tokens, k), np.int32)


# Each is the routing and the number of experts.
HARD_CASES = {
    "all on one expert": (np.full((300, 2), 3), 5),
    "idle experts": (routing(200, 3, 2) * 3 + 1, 6),
    "one token": (np.array([[2, 0, 3]]), 4),
    "4096 experts": (routing(700, 2, 4096), 4096),
    "an expert twice": (routing(150, 1, 4).repeat(3, 1), 4),
    "experts of -1 and E": (routing(200, 3, 6) - 1, 4),
    "no expert exists": (np.array([[-(2**31), 2**31 - 1, 4]] * 9), 4),
}


def layer(experts, groups, d=40, n=24, dtype="bfloat16", seed=0):
    def normal(number, shape, scale=1):
        return (data.normal(shape, seed=10 * seed + number) * scale).astype(dtype)

    weights = np.abs(data.normal(experts.shape, seed=seed))
    w_in, w_out = normal(2, (groups, d, 2 * n), d**-0.5), normal(3, (groups, n, d), n**-0.5)
    return Layer(normal(1, (len(experts), d)), experts.astype(np.int32), weights, w_in, w_out)


def cotangent(given):
    return data.normal(given.x.shape, given.x.dtype, seed=99)


def exact(given, g, activation="silu"):
    """The result, and the gradients of x, the weights, w_in and w_out."""
    x, weights, w_in, w_out, g = map(oracle.wide, (given.x, *given[2:], g))
    out, of_x, of_weights, of_in, of_out = map(np.zeros_like, (x, x, weights, w_in, w_out))
    for expert in np.intersect1d(given.experts, range(len(w_in))):
        tokens, slots = np.nonzero(given.experts == expert)
        (gate, up), weight = np.split(x[tokens] @ w_in[expert], 2, 1), weights[tokens, slots, None]
        activated = oracle.ACTIVATIONS[activation](gate) * up
        of_pre = np.concatenate(oracle.gate_gradients(g[tokens] * weight @ w_out[expert].T, gate, up, activation), 1)
        np.add.at(out, tokens, activated @ w_out[expert] * weight)
        np.add.at(of_x, tokens, of_pre @ w_in[expert].T)
        of_weights[tokens, slots] = (activated @ w_out[expert] * g[tokens]).sum(1)
        of_in[expert], of_out[expert] = x[tokens].T @ of_pre, activated.T @ (g[tokens] * weight)
    return out, of_x, of_weights, of_in, of_out


def assert_near(got, wanted, dtype):
    """Within a few roundings as a whole, and with no stray entry. An idle expert has exact zeros."""
    eps = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-20}[np.dtype(dtype).name]
    for mine, theirs in zip(got, wanted, strict=True):
        assert mine.shape == theirs.shape
        assert oracle.error(mine, theirs) < eps
        scale = np.abs(theirs).max(tuple(range(1, theirs.ndim)) if theirs.ndim > 2 else None, keepdims=True, initial=0)
        assert (np.abs(oracle.wide(mine) - theirs) <= 4 * eps * scale).all()
