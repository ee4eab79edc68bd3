"""Flax models under jk.accelerate. The first is that of benchmarks/moe_model.py, at small sizes."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from tests.support import data, processes
from tests.support import double as the_double
from tests.support.meshes import mesh_of
from tests.support.operations import assert_same

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # flax may lag behind the newest jax.


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("way", "kernels"),
    [
        ("accelerated", {"top_k", "gemm_ragged", "gemm_summaries"}),
        ("written", {"top_k", "moe_route", "loss_exp_logits", "sample"}),
    ],
)
def test_it_trains_and_generates_as_the_plain_model_does(double, monkeypatch, way, kernels, is_sharded):
    monkeypatch.syspath_prepend(processes.ROOT / "benchmarks")
    program = importlib.import_module("moe_model")
    model = program.Model(program.Sizes(4096, 64, 4, 2, 16, experts=8, chosen=2, expert_width=32), nnx.Rngs(0))
    tokens, plain, way = np.random.default_rng(0).integers(0, 4096, (8, 8)), program.WAYS["plain"], program.WAYS[way]
    plain_step, step = (jax.jit(functools.partial(program.train, each)) for each in (plain, way))
    wanted = program.losses(plain_step, model, tokens), program.generate(plain, model, tokens)
    assert not the_double.launches
    if is_sharded:
        mesh = mesh_of(AxisType.Auto)
        specs = jax.tree.map(lambda x: NamedSharding(mesh, P("y") if len(x) in (8, 4096) else P()), model)
        model, tokens = jax.device_put((model, tokens), (specs, NamedSharding(mesh, P("x"))))
    losses, drawn = (
        program.losses(step, model, tokens),
        jax.jit(functools.partial(program.generate, way))(model, tokens),
    )
    jax.block_until_ready(drawn)
    np.testing.assert_allclose(losses, wanted[0], rtol=2e-3)
    assert losses[-1] < 0.99 * losses[0]
    assert way.draw is not plain.draw or np.mean(drawn == wanted[1]) > 0.7  # Near ties may fall differently.
    assert kernels <= {name for name, *_ in the_double.launches}


def test_it_trains_with_its_tokens_sent_to_their_experts(double, monkeypatch):
    monkeypatch.syspath_prepend(processes.ROOT / "benchmarks")
    importlib.import_module("moe_model").train_in_parallel(8)  # It exits unless the losses are those of one device.
    assert {"moe_up", "moe_weight_gradient"} <= {name for name, *_ in the_double.launches}


@pytest.mark.parametrize("order", ["eager", "outside", "inside"])
def test_a_flax_model_may_be_updated_in_place(order):
    def step(model, x):
        gradients = nnx.grad(lambda model: lax.top_k(model(x), 2)[0].sum())(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), gradients))

    ours = {
        "eager": jk.accelerate(step),
        "outside": nnx.jit(jk.accelerate(step)),
        "inside": jk.accelerate(nnx.jit(step)),
    }
    models, x = [nnx.Linear(8, 5, rngs=nnx.Rngs(0)) for _ in range(2)], data.normal((3, 8))
    for _ in range(2):
        ours[order](models[0], x)
        step(models[1], x)
    assert_same(*map(nnx.state, models))
    assert models[0].bias[...].any()


class Router(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.asarray(data.normal((8, 5))))
        self.last = jnp.zeros((3, 2))
        self.attention = nnx.MultiHeadAttention(1, 8, decode=True, rngs=nnx.Rngs(0))

    def __call__(self, x):
        self.last = lax.top_k(x @ self.w[...], 2)[0]
        self.sow(nnx.Intermediate, "balance", jnp.square(self.last).sum())
        self.attention.init_cache((3, 4, 8))
        return self.last.sum()


@pytest.mark.parametrize("is_argument", [True, False], ids=["an argument", "the function"])
def test_a_flax_model_may_sow_assign_and_make_a_cache(is_argument):
    def ours(model, x):
        return jk.accelerate(Router.__call__)(model, x) if is_argument else jk.accelerate(model)(x)

    def balance(model, call):
        call(model, x)
        return model.balance.get_value()[0]

    x, calls = data.normal((3, 8)), (ours, nnx.jit(Router.__call__))
    models = [Router() for _ in calls]
    assert_same(*(call(model, x) for call, model in zip(calls, models, strict=True)))
    assert jax.tree.structure(nnx.state(models[0])) == jax.tree.structure(nnx.state(models[1]))
    assert_same(*map(nnx.state, models))
    gradients = [nnx.grad(functools.partial(balance, call=call))(Router()) for call in calls]
    assert_same(*gradients)
    assert gradients[0]["w"][...].any()


def test_a_flax_model_from_outside_a_jit_may_be_read():
    model, x = nnx.Linear(8, 5, rngs=nnx.Rngs(0)), data.normal((3, 8))
    best = jax.jit(lambda x: jk.accelerate(lambda model, x: lax.top_k(model(x), 2))(model, x))(x)
    assert_same(best, lax.top_k(model(x), 2))
    assert not isinstance(model.kernel.get_value(), jax.core.Tracer)
