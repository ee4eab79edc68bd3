"""An operation that is only defined, and given a plain version in each front end, gets everything else."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.bench.cases import BENCHMARKS
from jax_kernels.jax import binding
from jax_kernels.operations import OPERATIONS
from jax_kernels.operations.core.operation import Operation
from jax_kernels.operations.core.rules import Rules, merge_by_sum
from tests.support import data


class Operands(NamedTuple):
    x: object
    weights: object


class Options(NamedTuple):
    power: int


def jvp(xp, operands, options, tangents):
    (x, weights), power = operands, options.power
    slopes = weights * power * x ** (power - 1), x**power
    terms = [slope * tangent for slope, tangent in zip(slopes, tangents, strict=True) if tangent is not None]
    return xp.call(MOMENT, operands, options), [sum(terms).sum(-1)]


def vjp(xp, operands, options, pullback):
    (x, weights), g, power = operands, pullback.cotangents[0][..., None], options.power
    return {"x": g * weights * power * x ** (power - 1), "weights": g * x**power}


MOMENT = Operation(
    name="test_moment",
    operands=Operands,
    options=Options,
    check=lambda xp, operands, power: Options(power),
    axes="x: n, weights: n -> ",
    dtypes=lambda operands, options: ["float32"],
    split="... n",
)
RULES = [Rules(operation=MOMENT, merge=merge_by_sum(MOMENT), jvp=jvp, vjp=vjp, saves=Operands._fields)]


def plain(xp, operands, options):
    return [(operands.x**options.power * operands.weights).sum(-1)]


binding.bind(RULES, plain)
X, WEIGHTS = data.normal((4, 16)), data.normal((16,))
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def moment(x, weights, implementation=None):
    return binding.run(MOMENT, *binding.check_arguments(MOMENT, (x, weights), 3), implementation)


def wanted(x, weights):
    return (x**3 * weights).sum(-1)


def gradients(function):
    return jax.grad(lambda *inputs: jnp.sin(function(*inputs)).sum(), (0, 1))


def test_vmap_and_gradients():
    for transform in (jax.jit, gradients, lambda f: jax.vmap(gradients(f), (0, None))):
        jax.tree.map(assert_close, transform(moment)(X, WEIGHTS), transform(wanted)(X, WEIGHTS))


def test_an_explicit_mesh():
    expected = wanted(X, WEIGHTS), gradients(wanted)(X, WEIGHTS)
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))):
        inputs = jax.device_put(X, P("x", "y")), jax.device_put(WEIGHTS, P("y"))
        assert "all-gather" not in jax.jit(moment).lower(*inputs).compile().as_text()
        got = moment(*inputs), gradients(moment)(*inputs)
    jax.tree.map(assert_close, got, expected)


def test_export_and_explain():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 16"), "float32")
    assert_close(jax.export.export(jax.jit(moment))(rows, WEIGHTS).call(X, WEIGHTS), wanted(X, WEIGHTS))
    assert "test_moment(float32[4,16], float32[1,16]) -> XLA: it has no kernel" in str(
        jk.explain(moment, X, WEIGHTS, target="h100")
    )


def test_autograd_and_compile_in_torch():
    torch = pytest.importorskip("torch")
    from jax_kernels.torch import binding, replay

    binding.bind(RULES, plain)
    body = binding.public_body(MOMENT)

    def function(x, weights):
        return replay.call(body, x, weights, 3, None)

    for call in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        inputs = [torch.tensor(x, requires_grad=True) for x in (X, WEIGHTS)]
        got = torch.autograd.grad(call(*inputs).sin().sum(), inputs)
        jax.tree.map(assert_close, tuple(x.numpy() for x in got), gradients(wanted)(X, WEIGHTS))


def test_every_operation_in_the_table_is_exported_and_has_benchmarks():
    assert set(OPERATIONS) == set(BENCHMARKS) <= set(jk.__all__)
