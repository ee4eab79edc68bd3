"""A layer whose scratch has room for only some entries, as on a device that holds a share of the experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.jax import binding
from jax_kernels.operations.moe.definition import MOE, Operands, Options
from tests.support import data, layers, oracle

GROUPS, CAPACITY = 4, 100
ROUTINGS = {
    "one pass": layers.routing(200, 3, 32),
    "several passes": layers.routing(200, 3, 6) - 1,
    "every entry": layers.routing(200, 3, GROUPS),
    "no entry": np.full((200, 3), GROUPS),
    "only the last tokens": np.where(np.arange(200)[:, None] < 150, -1, layers.routing(200, 3, GROUPS)),
}


def in_passes(capacity, implementation=None):
    def layer(experts, x, weights, w_in, w_out, b_in=None, b_out=None):
        operands = jax.tree.map(jnp.asarray, Operands(x, w_in, w_out, experts, weights, b_in=b_in, b_out=b_out))
        return binding.run(MOE, operands, Options(x.dtype.name, capacity=capacity), implementation)

    return layer


def with_gradients(layer):
    def step(experts, g, *floats):
        out, pull_back = jax.vjp(lambda *floats: layer(experts, *floats), *floats)
        return out, *pull_back(g)

    return jax.jit(step)


def assert_alike(got, wanted, tolerance=0.01):
    for a, b in zip(got, wanted, strict=True):
        assert np.linalg.norm(oracle.wide(a) - oracle.wide(b)) <= tolerance * np.linalg.norm(oracle.wide(b))


@pytest.mark.parametrize("implementation", ["cute", "xla"])
def test_any_number_of_passes_gives_the_same_layer(double, implementation):
    step, whole = (with_gradients(in_passes(capacity, implementation)) for capacity in (CAPACITY, None))
    for experts in ROUTINGS.values():
        given = layers.layer(experts, GROUPS, d=44, n=20)
        inputs = given.experts, layers.cotangent(given), given.x, *given[2:]
        got = step(*inputs)
        np.testing.assert_array_equal(got[0], whole(*inputs)[0])
        assert_alike(got, layers.exact(given, inputs[1]))


def test_biases_and_members_of_a_batch_that_need_different_numbers_of_passes(double):
    given, experts = layers.layer(ROUTINGS["one pass"], GROUPS), np.stack(list(ROUTINGS.values())).astype(np.int32)
    floats = given.x, *given[2:], data.normal((GROUPS, 48)), data.normal((GROUPS, 40))
    got, wanted = (
        jax.vmap(with_gradients(in_passes(capacity, "cute")), (0, *[None] * 7))(experts, given.x, *floats)
        for capacity in (CAPACITY, None)
    )
    assert_alike(got, wanted)


def test_forward_mode_and_second_derivatives(on_cpu):
    given = layers.layer(ROUTINGS["several passes"], GROUPS, dtype="float32")

    def derivatives(capacity, x, w_in):
        def loss(x, w_in):
            return jnp.sin(in_passes(capacity)(given.experts, x, given.weights, w_in, given.w_out)).sum()

        second = jax.grad(lambda x, w_in: jnp.square(jax.grad(loss)(x, w_in)).sum(), (0, 1))(x, w_in)
        return jax.jvp(loss, (x, w_in), (x, w_in))[1], *second

    got, wanted = (jax.jit(derivatives, static_argnums=0)(each, given.x, given.w_in) for each in (CAPACITY, None))
    assert_alike(got, wanted, 1e-4)


def test_no_launch_has_more_rows_than_the_capacity():
    given = layers.layer(ROUTINGS["one pass"], GROUPS)
    step = with_gradients(in_passes(CAPACITY, "cute"))
    found = jk.explain(step, given.experts, given.x, given.x, *given[2:], target="h100")
    results = [x for choice in found.choices() for x in choice.tunable.results(choice.call)]
    assert {x.shape[1] for x in results if x.shape[0] == 1} == {CAPACITY}
