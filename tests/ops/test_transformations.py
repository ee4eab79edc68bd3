"""Every operation under each of JAX's transformations, against ordinary JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_kernels as jk
from tests.support.operations import OPERATIONS, SECOND_DERIVATIVE_TOLERANCE, assert_same, loss

pytestmark = pytest.mark.parametrize("op", OPERATIONS.values(), ids=OPERATIONS.keys())


def compare(backend, op, transform, inputs=None, tolerance=1e-2):
    inputs = inputs or op.make()
    assert_same(jax.jit(transform(op.on(backend)))(*inputs), jax.jit(transform(op.plain))(*inputs), tolerance)


def of_floats(op, function, inputs):
    """`function` as one of its floating inputs alone, and those."""

    def partial(*floats):
        given = dict(zip(op.floats, floats, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(inputs)))

    return partial, tuple(inputs[i] for i in op.floats)


def tangent_of(op, function):
    def tangent(*inputs):
        partial, floats = of_floats(op, function, inputs)
        return jax.jvp(partial, floats, tuple(jnp.cos(3 * x) for x in floats))

    return tangent


def test_jvp(backend, op):
    compare(backend, op, functools.partial(tangent_of, op))


def test_grad(backend, op):
    compare(backend, op, lambda f: jax.value_and_grad(loss(f), op.floats))
    compare(backend, op, lambda f: jax.grad(loss(f), op.floats[-1]))


def test_second_derivatives(backend, op):
    compare(backend, op, lambda f: tangent_of(op, jax.grad(loss(f), op.floats)))
    compare(
        backend,
        op,
        lambda f: jax.grad(loss(jax.grad(loss(f), op.floats[-1])), op.floats),
        tolerance=SECOND_DERIVATIVE_TOLERANCE,
    )


def test_checkpoint(backend, op):
    compare(backend, op, lambda f: jax.grad(loss(jax.checkpoint(f)), op.floats))


def test_backward_runs_on_kernels(op):
    ours = functools.partial(op.ours, implementation="cute")
    gradient = jax.jit(jax.grad(loss(ours), op.floats))
    with jk.target("h100"):
        assert jk.explain(gradient, *op.make()).choices()
        explained = jk.explain(gradient, *op.make())
    assert len(explained.choices()) == len(explained) == op.launches_for_gradients
    assert " dot_general[" not in str(jax.make_jaxpr(gradient)(*op.make()))


def stacked(op, axes, size=3):
    sets = [op.make(seed) for seed in range(size)]
    return [sets[0][i] if axis is None else jnp.stack([x[i] for x in sets], axis) for i, axis in enumerate(axes)]


def test_vmap_over_each_argument_is_one_launch(backend, op):
    count = len(op.inputs)
    for axes in [(0,) * count, *(tuple(-1 if j == i else None for j in range(count)) for i in range(count))]:
        inputs = stacked(op, axes)
        compare(backend, op, functools.partial(jax.vmap, in_axes=axes), inputs)
        mapped = jax.vmap(op.on(backend), axes)
        assert len(jk.explain(mapped, *inputs)) == len(jk.explain(op.on(backend), *op.make()))
        assert "stablehlo.while" not in jax.jit(mapped).lower(*inputs).as_text()


def test_nested_vmap_and_its_gradient(backend, op):
    inner, outer = ((0, *[None] * (len(op.inputs) - 1))[::step] for step in (1, -1))
    inputs = [
        x if axis is None else jnp.stack([x, x[..., ::-1] if x.ndim else -x])
        for x, axis in zip(stacked(op, inner), outer, strict=True)
    ]
    compare(backend, op, lambda f: jax.vmap(jax.vmap(f, inner), outer), inputs)
    compare(backend, op, lambda f: jax.grad(loss(jax.vmap(jax.vmap(f, inner), outer)), op.floats), inputs)
    compare(backend, op, lambda f: jax.vmap(jax.vmap(jax.grad(loss(f), op.floats), inner), outer), inputs)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_eager_calls_compile_once(backend, op, caplog):
    inputs, wanted = op.make(), op.plain(*op.make())
    assert_same(op.on(backend)(*inputs), wanted)
    with jax.log_compiles():
        op.on(backend)(*inputs)
    assert not caplog.records
    assert_same(op.on(backend)(*map(np.asarray, inputs)), wanted)
    with jax.disable_jit():
        assert_same(op.on(backend)(*inputs), wanted)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(op.on(backend)(*inputs), wanted)
    assert_same(jax.jit(op.on(backend), donate_argnums=0)(*op.make()), wanted)


def test_control_flow(backend, op):
    def in_loops(f):
        def run(*batches):
            scanned = lax.scan(lambda _, inputs: (None, f(*inputs)), None, batches)[1]
            step = lambda state: (state[0] + 1, f(*(x[state[0]] for x in batches)))  # noqa: E731
            zeros = jax.tree.map(lambda x: jnp.zeros_like(x[0]), scanned)
            looped = lax.while_loop(lambda state: state[0] < 2, step, (0, zeros))
            return scanned, looped[1], lax.cond(looped[0] == 2, lambda: step((2, zeros))[1], lambda: zeros)

        return run

    compare(backend, op, in_loops, stacked(op, (0,) * len(op.inputs)))


def symbolic(op):
    (rows,) = jax.export.symbolic_shape("rows")
    return [
        jax.ShapeDtypeStruct((rows, *x.shape[1:]) if i in op.by_rows else x.shape, x.dtype)
        for i, x in enumerate(op.make())
    ]


def test_export_with_a_symbolic_batch(backend, op):
    exported = jax.export.export(jax.jit(op.on(backend)), disabled_checks=jk.EXPORT_CHECKS)(*symbolic(op))
    for rows in (1, 16):
        inputs = [x[:rows] if i in op.by_rows else x for i, x in enumerate(op.make())]
        assert_same(exported.call(*inputs), op.plain(*inputs))


def test_export_for_several_platforms(compiler, op):
    with jk.target("h100"):
        export = jax.export.export(jax.jit(op.ours), platforms=("cpu", "cuda"), disabled_checks=jk.EXPORT_CHECKS)
        exported = export(*op.make())
        kernels = [choice.launch.spec for choice in jk.explain(op.ours, *op.make()).choices()]
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in op.make()]
    for_cuda = jax.jit(exported.call).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert for_cuda.count("custom_call @jax_kernels_v1") == len(kernels) > 0
    assert all(f'name = "{spec}"' in for_cuda for spec in kernels)
    assert_same(exported.call(*op.make()), op.plain(*op.make()))
