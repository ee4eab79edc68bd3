"""A row for each operation that has derivatives. The suites for transformations, sharding and export run over them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_kernels as jk
from tests.support import data, oracle


@dataclasses.dataclass(frozen=True)
class Operation:
    ours: Callable  # of the inputs and `implementation`
    plain: Callable  # the same in ordinary JAX
    inputs: tuple  # a shape and a dtype for each, or a function of a seed
    by_rows: tuple = (0,)  # the inputs whose first axis is the results' first
    is_separable: bool = True  # whether a row's result is the same without the rows before it
    launches_for_gradients: int = 1  # with those of the forward pass

    def make(self, seed=0):
        return [
            jnp.asarray(x(seed) if callable(x) else data.normal(*x, seed=10 * seed + i))
            for i, x in enumerate(self.inputs)
        ]

    def on(self, backend):
        return functools.partial(self.ours, implementation=backend.implementation)

    @property
    def floats(self):
        return tuple(i for i, x in enumerate(self.inputs) if not callable(x))


def dot(a, b):
    return jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")


def _limited_top_k(x, lengths):
    values, indices = lax.top_k(jnp.where(jnp.arange(x.shape[1]) < lengths[:, None], x, -jnp.inf), 4)
    filled = jnp.arange(4) < lengths[:, None]
    return jnp.where(filled, values, -jnp.inf), jnp.where(filled, indices, -1)


def _ragged_dot(lhs, rhs, sizes):
    groups = jax.nn.one_hot((jnp.arange(len(lhs))[:, None] >= jnp.cumsum(sizes)).sum(1), len(rhs))
    return jnp.einsum("gmn,mg->mn", dot(lhs, rhs), groups, precision="highest").astype(lhs.dtype)


def _offset_ragged_dot(lhs, rhs, sizes, offset, bias):
    groups = jax.nn.one_hot((jnp.arange(len(lhs))[:, None] >= jnp.cumsum(sizes)).sum(1) - offset, len(rhs))
    return jnp.einsum("gmn,mg->mn", dot(lhs, rhs) + bias[:, None], groups, precision="highest").astype(lhs.dtype)


def _moe(x, experts, weights, w_in, w_out):
    gate, up = jnp.split(dot(x, w_in), 2, -1)
    shares = (jax.nn.one_hot(experts, len(w_in)) * weights[..., None]).sum(1)
    return jnp.einsum("emd,me->md", dot(jax.nn.silu(gate) * up, w_out), shares, precision="highest").astype(x.dtype)


def _soft_capped(gate, up):
    return 8 * jnp.tanh(gate / 8) * (up + 1)


def _interleaved_moe(x, experts, weights, w_in, w_out, b_in, b_out):
    first, shares = dot(x, w_in) + b_in[:, None], (jax.nn.one_hot(experts, len(w_in)) * weights[..., None]).sum(1)
    terms = dot(_soft_capped(first[..., ::2], first[..., 1::2]), w_out) + b_out[:, None]
    return jnp.einsum("emd,me->md", terms, shares, precision="highest").astype(x.dtype)


def _cross_entropy(x, table, labels, weights):
    logits = 20 * jnp.tanh(dot(x, table.T) / 20)
    lse, picked = jax.nn.logsumexp(logits, 1), (logits * jax.nn.one_hot(labels, len(table))).sum(1)
    return jnp.where(labels < 0, 0, weights * (lse - picked + 0.01 * lse**2))


def _objective(logprobs, logsumexp, entropy, argmax):
    return logprobs + 0.1 * logsumexp + entropy, argmax


def _logprobs(x, table, labels, bias, temperature):
    logits = (dot(x, table.T) + bias) / temperature[:, None]
    logprobs = jax.nn.log_softmax(logits)
    at_label, entropy = (logprobs * jax.nn.one_hot(labels, len(table))).sum(1), -(jnp.exp(logprobs) * logprobs).sum(1)
    found = at_label, jax.nn.logsumexp(logits, 1), entropy, logits.argmax(1)
    return _objective(*(jnp.where(labels < 0, 0, each) for each in found))


def _knn(queries, database, mask):
    scores, indices = lax.top_k(jnp.where(mask, -jnp.square(queries[:, None] - database).sum(-1), -jnp.inf), 2)
    return -scores, indices


HALF, _GATING = "bfloat16", jk.elementwise(_soft_capped)
_LAYER = (
    ((16, 64), HALF),
    lambda seed: np.random.default_rng(seed).integers(-1, 5, (16, 3)),
    ((16, 3), "float32"),
    ((4, 64, 48), HALF),
    ((4, 24, 64), HALF),
)
OPERATIONS = {
    "top_k": Operation(functools.partial(jk.top_k, k=4), functools.partial(lax.top_k, k=4), (((16, 256), "float32"),)),
    "top_k with lengths": Operation(
        lambda x, lengths, **options: jk.top_k(x, 4, lengths=lengths, **options),
        _limited_top_k,
        (
            ((16, 256), "float32"),
            lambda seed: np.roll([0, 1, 3, 4, 31, 32, 33, 34, 100, 255, 256, 300, -1, 64, 66, 2], seed),
        ),
        by_rows=(0, 1),
    ),
    "matmul": Operation(
        jk.matmul, lambda a, b: dot(a, b).astype(HALF), (((16, 64), HALF), ((64, 128), HALF)), launches_for_gradients=3
    ),
    "batched matmul": Operation(
        functools.partial(jk.matmul, transpose_a=True, transpose_b=True),
        lambda a, b: dot(a.mT, b.mT).astype(HALF),
        (((16, 2, 64, 8), HALF), ((2, 24, 64), HALF)),
        launches_for_gradients=3,
    ),
    "fused matmul": Operation(
        lambda a, b, bias, a_scale, b_scale, **options: jk.matmul(
            a, b, bias=bias, a_scale=a_scale, b_scale=b_scale, activation="gelu_tanh", **options
        ),
        lambda a, b, bias, a_scale, b_scale: jax.nn.gelu(dot(a, b) * a_scale * b_scale + bias).astype(HALF),
        (((16, 64), HALF), ((64, 128), HALF), ((128,), "float32"), ((16, 1), "float32"), ((), "float32")),
        by_rows=(0, 3),
        launches_for_gradients=3,
    ),
    "dot_general": Operation(
        functools.partial(jk.einsum, "mhk,nhk->mn"),
        lambda a, b: dot(a.reshape(len(a), -1), b.reshape(len(b), -1).T).astype(HALF),
        (((16, 8, 8), HALF), ((128, 8, 8), HALF)),
        launches_for_gradients=3,
    ),
    "gated_matmul": Operation(
        jk.gated_matmul,
        lambda x, gate, up: (jax.nn.silu(dot(x, gate)) * dot(x, up)).astype(HALF),
        (((16, 64), HALF), ((64, 128), HALF), ((64, 128), HALF)),
        launches_for_gradients=4,
    ),
    "ragged_dot": Operation(
        jk.ragged_dot,
        _ragged_dot,
        (((16, 64), HALF), ((4, 64, 128), HALF), lambda seed: np.roll([5, 0, 1, 8], seed)),
        is_separable=False,
        launches_for_gradients=3,
    ),
    "ragged_dot with an offset and a bias": Operation(
        lambda lhs, rhs, sizes, offset, bias, **options: jk.ragged_dot(
            lhs, rhs, sizes, group_offset=offset, bias=bias, **options
        ),
        _offset_ragged_dot,
        (
            ((16, 64), HALF),
            ((4, 64, 128), HALF),
            lambda seed: np.roll([2, 3, 0, 1, 5, 1, 2, 1], seed),
            lambda seed: np.array(1 + seed),
            ((4, 128), "float32"),
        ),
        is_separable=False,
        launches_for_gradients=4,
    ),
    "moe": Operation(
        jk.moe,
        _moe,
        _LAYER,
        by_rows=(0, 1, 2),
        launches_for_gradients=10,
    ),
    "moe with a gating and biases": Operation(
        lambda *arrays, **options: jk.moe(
            *arrays[:5], gating=_GATING, layout="interleaved", b_in=arrays[5], b_out=arrays[6], **options
        ),
        _interleaved_moe,
        (*_LAYER, ((4, 48), "float32"), ((4, 64), HALF)),
        by_rows=(0, 1, 2),
        launches_for_gradients=12,
    ),
    "matmul_top_k": Operation(
        lambda queries, database, bias, **options: jk.matmul_top_k(queries, database, 2, bias=bias, **options),
        lambda queries, database, bias: lax.top_k(dot(queries, database.T) + bias, 2),
        (((16, 16), HALF), ((1000, 16), HALF), ((1000,), "float32")),
        launches_for_gradients=4,
    ),
    "knn": Operation(
        lambda queries, database, mask, **options: tuple(jk.knn(queries, database, 2, mask=mask, **options)),
        _knn,
        (((16, 16), "float32"), ((1000, 16), "float32"), lambda seed: data.normal((16, 1000), seed=seed) > 0),
        by_rows=(0, 2),
        launches_for_gradients=3,
    ),
    "linear_cross_entropy": Operation(
        lambda x, table, labels, weights, **options: jk.linear_cross_entropy(
            x, table, labels, weights=weights, reduction="none", soft_cap=20, z_loss=0.01, **options
        ),
        _cross_entropy,
        (
            ((16, 16), HALF),
            ((200, 16), HALF),
            lambda seed: np.random.default_rng(seed).integers(-30, 200, 16),
            ((16,), "float32"),
        ),
        by_rows=(0, 2, 3),
        launches_for_gradients=5,
    ),
    "linear_logprobs": Operation(
        lambda x, table, labels, bias, temperature, **options: _objective(
            *jk.linear_logprobs(
                x, table, labels, bias=bias, temperature=temperature, entropy=True, argmax=True, **options
            )
        ),
        _logprobs,
        (
            ((16, 16), HALF),
            ((200, 16), HALF),
            lambda seed: np.random.default_rng(seed).integers(-30, 200, 16),
            ((200,), "float32"),
            lambda seed: np.random.default_rng(seed).integers(1, 4, 16),
        ),
        by_rows=(0, 2, 4),
        launches_for_gradients=7,
    ),
}


# A second derivative rounds its cotangents to 16 bits in both backward passes, and its terms may cancel.
SECOND_DERIVATIVE_TOLERANCE = 2e-2


def assert_same(got, wanted, tolerance=1e-2):
    """Integers and infinities exactly; all else to the precision of bfloat16."""
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype == jax.dtypes.float0:
            continue
        mine, wide = oracle.wide(mine), oracle.wide(theirs)
        exact = ~np.isfinite(wide) | (theirs.dtype.kind == "i")
        np.testing.assert_array_equal(mine[exact], wide[exact])
        assert oracle.error(mine[~exact], wide[~exact]) < tolerance


def loss(function):
    def total(*inputs):
        out = jax.tree.leaves(function(*inputs))[0].astype(jnp.float32)
        return jnp.sum(jnp.square(jnp.where(jnp.isfinite(out), out, 0) + 1))

    return total
