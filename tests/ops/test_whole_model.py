"""The model of benchmarks/moe_model.py, small, on one device and under automatic sharding."""

import functools
import importlib

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import double as the_double
from tests.support import processes
from tests.support.meshes import mesh_of


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("way", "kernels"),
    [
        ("accelerated", {"top_k", "gemm_ragged", "gemm_summaries"}),
        ("written", {"top_k", "moe_route", "loss_masses", "sample"}),
    ],
)
def test_it_trains_and_generates_as_the_plain_model_does(double, monkeypatch, way, kernels, is_sharded):
    monkeypatch.syspath_prepend(processes.ROOT / "benchmarks")
    program = importlib.import_module("moe_model")
    model = program.Model(program.Sizes(4096, 64, 4, 2, 16, experts=8, chosen=2, expert_width=32), nnx.Rngs(0))
    tokens, plain, way = np.random.default_rng(0).integers(0, 4096, (8, 8)), program.WAYS["plain"], program.WAYS[way]
    wanted = program.losses(plain, model, tokens), program.generate(plain, model, tokens)
    assert not the_double.launches
    if is_sharded:
        mesh = mesh_of(AxisType.Auto)
        specs = jax.tree.map(lambda x: NamedSharding(mesh, P("y") if len(x) in (8, 4096) else P()), model)
        model, tokens = jax.device_put((model, tokens), (specs, NamedSharding(mesh, P("x"))))
    losses, drawn = program.losses(way, model, tokens), jax.jit(functools.partial(program.generate, way))(model, tokens)
    jax.block_until_ready(drawn)
    np.testing.assert_allclose(losses, wanted[0], rtol=2e-3)
    assert losses[-1] < 0.99 * losses[0]
    assert way.draw is not plain.draw or np.mean(drawn == wanted[1]) > 0.7  # Near ties may fall differently.
    assert kernels <= {name for name, *_ in the_double.launches}
