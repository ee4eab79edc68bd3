"""A SwiGLU layer's training step: its products, its residuals, and what `jax.checkpoint` recomputes."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_kernels as jk
from tests.support import data
from tests.support.operations import assert_same, dot, loss

EVERY_INPUT = (0, 1, 2, 3)


def layer(x, gate, up, down, implementation="cute", **options):
    hidden = jk.gated_matmul(x, gate, up, implementation=implementation, **options)
    return jk.matmul(hidden, down, implementation=implementation)


def plain(x, gate, up, down, activation=jax.nn.silu):
    return dot((activation(dot(x, gate)) * dot(x, up)).astype(x.dtype), down).astype(x.dtype)


def inputs(rows=(300,), d=64, n=136, dtype="bfloat16"):
    shapes = [(*rows, d), (d, n), (d, n), (n, d)]
    return [(data.normal(shape, seed=i) / (8 if i else 1)).astype(dtype) for i, shape in enumerate(shapes)]


def kernels(function, *arrays):
    return sorted(choice.tunable.name for choice in jk.explain(function, *arrays, target="h100").choices())


def products(function, *arrays):
    return sum(1 if name in ("gemm", "gemm_gate_backward") else 2 for name in kernels(function, *arrays))


@pytest.mark.parametrize(
    ("rows", "n", "dtype"), [((300,), 136, "bfloat16"), ((2, 9), 136, "float16"), ((5,), 37, "bfloat16")], ids=str
)
def test_gradients(backend, rows, n, dtype):
    arrays, ours = inputs(rows, n=n, dtype=dtype), functools.partial(layer, implementation=backend.implementation)
    assert_same(*(jax.jit(jax.value_and_grad(loss(f), EVERY_INPUT))(*arrays) for f in (ours, plain)))


def test_weights_that_are_stored_transposed(backend):
    def ours(x, gate, up, down):
        return layer(x, gate.T, up.T, down, backend.implementation, transpose_w=True, activation="gelu_tanh")

    wanted = functools.partial(plain, activation=jax.nn.gelu)
    assert_same(*(jax.jit(jax.grad(loss(f), EVERY_INPUT))(*inputs()) for f in (ours, wanted)))


def test_the_saved_pre_activations_serve_twice(backend):
    """The backward kernel may overwrite them."""

    def twice(function, *arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return pull_back(out), pull_back(out + 1)

    ours = functools.partial(layer, implementation=backend.implementation)
    assert_same(*(jax.jit(functools.partial(twice, f))(*inputs()) for f in (ours, plain)))


def test_a_fused_backward_pass_can_be_mapped_and_differentiated(double):
    x, *weights = inputs((3, 8))

    def results(function):
        step = jax.jit(jax.grad(loss(function), EVERY_INPUT))
        return jax.vmap(step, (0, None, None, None))(x, *weights), jax.grad(loss(step), EVERY_INPUT)(x[0], *weights)

    assert_same(results(layer), results(plain))


def in_a_scan(x, *weights):
    return lax.scan(lambda x, own: (layer(x, *own), None), x, [jnp.stack([w, w]) for w in weights])[0]


@pytest.mark.parametrize("function", [layer, jax.jit(layer), in_a_scan], ids=["inline", "jit", "scan"])
def test_a_step_is_nine_products_with_nothing_between_them(function):
    wanted = ["gemm"] * 4 + ["gemm_gate_backward", "gemm_gated_forward", "gemm_sum"]
    assert kernels(jax.grad(loss(function), EVERY_INPUT), *inputs((2, 128))) == wanted


def test_the_residuals_are_three_arrays_of_16_bits():
    shapes = [(8192, 4096), (4096, 14336), (4096, 14336), (14336, 4096)]
    types = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    residuals = jax.tree.leaves(jax.eval_shape(lambda *arrays: jax.vjp(layer, *arrays)[1], *types))
    assert sorted(x.shape for x in residuals) == sorted(shapes + [(8192, 14336)] * 3)
    assert {x.dtype.name for x in residuals} == {"bfloat16"}


@pytest.mark.parametrize("name", jk.checkpoint_policies.__all__)
def test_our_policies_recompute_no_product(name):
    def step(policies, function=layer):
        return jax.grad(loss(jax.checkpoint(function, policy=getattr(policies, name))), EVERY_INPUT)

    assert products(step(jax.checkpoint_policies), *inputs((2, 128))) == 11
    assert products(step(jk.checkpoint_policies), *inputs((2, 128))) == 9
    assert str(jax.make_jaxpr(step(jk.checkpoint_policies, plain))(*inputs())).count("dot_general") == 9


def test_only_one_policy_saves_a_batched_product():
    def step(policy):
        return jax.grad(loss(jax.checkpoint(lambda a, b: jnp.sin(jk.matmul(a, b)), policy=policy)), (0, 1))

    pair = [jnp.ones((2, 64, 64), "bfloat16")] * 2
    assert products(step(jk.checkpoint_policies.dots_saveable), *pair) == 3
    assert products(step(jk.checkpoint_policies.dots_with_no_batch_dims_saveable), *pair) == 4
