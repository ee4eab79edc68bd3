"""`moe` with its tokens and its experts on the same mesh axes, on 8 CPU devices and through the GPU's lowering."""

import functools
import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from tests.support import data, layers, oracle, processes
from tests.support import double as the_double
from tests.support.meshes import collectives, elements, mesh_of, place

BOTH, GROUPS, TOKENS = ("x", "y"), 16, 8 * 160
ROUTINGS = {
    "even": layers.routing(TOKENS, 2, GROUPS),
    "every token on one device": layers.routing(TOKENS, 2, 2) + 6,
    "a device with none, and experts that do not exist": np.r_[-1, 0:6, 8:17][layers.routing(TOKENS, 2, GROUPS)],
}


def given_for(routing, **sizes):
    return layers.layer(ROUTINGS[routing], GROUPS, **{"n": 64} | sizes)


def with_gradients(layer):
    def step(x, experts, weights, w_in, w_out, g):
        out, pull_back = jax.vjp(lambda x, *floats: layer(x, experts, *floats), x, weights, w_in, w_out)
        return out, *pull_back(g)

    return jax.jit(step)


def kinds_of(function, *inputs):
    return {kind for kind, _ in collectives(function, *inputs)}


@pytest.mark.parametrize("way", ["explicit", "axis_name", "automatic"])
def test_any_routing_gives_one_devices_results_and_gradients(double, way):
    mesh = mesh_of(AxisType.Auto if way == "automatic" else AxisType.Explicit)
    layer = functools.partial(jk.moe, implementation="cute")
    if way == "axis_name":
        layer = jax.shard_map(functools.partial(layer, axis_name=BOTH), mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH))
    step, launches = with_gradients(layer), []
    for routing in ROUTINGS:
        given = given_for(routing)
        inputs = place(mesh, [*given, g := layers.cotangent(given)], [P(BOTH)] * 6)
        the_double.launches.clear()
        with jax.set_mesh(mesh):
            got = jax.block_until_ready(step(*inputs))
            launches.append(len(the_double.launches))
            assert all(np.array_equal(a, b) for a, b in zip(got, step(*inputs), strict=True))
        layers.assert_near(got, layers.exact(given, g), "bfloat16")
        assert got[0].sharding.spec[0] == got[3].sharding.spec[0] == BOTH
    assert launches[0] == launches[2] < launches[1] / 3
    with jax.set_mesh(mesh):
        # The only sums across devices are of the number of rounds, which XLA may take once for each pass.
        others = {each for each in collectives(step, *inputs) if each[0] != "all-to-all"}
        assert others in ({("all-reduce", 1)}, {("all-reduce", 2)})


@pytest.mark.parametrize(
    ("tokens", "w_in", "w_out"),
    [
        (BOTH, P("y"), P("y")),
        (BOTH, P("y", reduced={"x"}), P("y", reduced={"x"})),
        (BOTH, P("y", "x"), P("y", None, "x")),
        ("y", P("y", None, "x"), P("y", "x")),
    ],
    ids=["data parallel", "reduced", "FSDP", "a split width"],
)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_other_axes(double, tokens, w_in, w_out, kind):
    if kind == AxisType.Auto and w_in.reduced:
        pytest.skip("only an explicit mesh has reduced specs")
    given, mesh = given_for("every token on one device", n=192), mesh_of(kind)
    # Only one half of the data needs further rounds.
    given = given._replace(
        experts=np.where(np.arange(TOKENS)[:, None] < TOKENS // 2, given.experts, given_for("even").experts)
    )

    def layer(x, experts, weights, w_in, w_out):
        return jk.moe(x, experts, weights, tuple(w_in), w_out, implementation="cute")

    g, pair = (
        layers.cotangent(given),
        [jax.device_put(w, NamedSharding(mesh, w_in)) for w in np.split(given.w_in, 2, 2)],
    )
    *routed, w_out, cotangent = place(mesh, [*given[:3], given.w_out, g], [*[P(tokens)] * 3, w_out, P(tokens)])
    with jax.set_mesh(mesh):
        *got, of_pair, of_out = with_gradients(layer)(*routed, pair, w_out, cotangent)
        if w_in.reduced:
            of_pair, of_out = jax.reshard((of_pair, of_out), P())
        assert "all-to-all" in kinds_of(layer, *routed, pair, w_out)
    layers.assert_near([*got, np.concatenate(of_pair, 2), of_out], layers.exact(given, g), "bfloat16")


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_options_quantised_weights_checkpoint_scan_and_forward_mode(double, kind):
    given, mesh = given_for("every token on one device", d=64, n=128), mesh_of(kind)
    biases = data.normal((GROUPS, 256)), data.normal((GROUPS, 64))
    inputs = (
        *(x.reshape(8, -1, x.shape[-1]) for x in given[:3]),
        jk.quantize(given.w_in.mT, "int8"),
        given.w_out.mT,
        *biases,
    )

    def two_layers(x, experts, weights, w_in, w_out, b_in, b_out):
        options = {"b_in": b_in, "b_out": b_out, "layout": "interleaved", "gating": lambda g, u: jnp.tanh(g) * u}

        def layer(x, _):
            out = jk.moe(
                x, experts, weights, w_in, w_out, transpose_w=True, preferred_element_type="float32", **options
            )
            return out.astype(x.dtype) / 2, None

        def model(x):
            return jax.lax.scan(jax.checkpoint(layer), x, length=2)[0]

        out, tangent = jax.jvp(model, (x,), (x,))
        return out, tangent, jax.vjp(model, x)[1](x)[0]

    wanted, placed = jax.jit(two_layers)(*inputs), jax.device_put(inputs, NamedSharding(mesh, P(BOTH)))
    with jax.set_mesh(mesh):
        got = jax.jit(two_layers)(*placed)
    assert max(oracle.error(a, oracle.wide(b)) for a, b in zip(got, wanted, strict=True)) < 0.02


@pytest.mark.parametrize(("tokens", "n", "kind"), [(8, 24, "all-to-all"), (TOKENS, 8, "all-gather")])
def test_whichever_is_fewer_bytes_is_sent(double, tokens, n, kind):
    given, mesh = layers.layer(layers.routing(tokens, 2, GROUPS), GROUPS, n=n), mesh_of(AxisType.Explicit)
    by_hand = jax.shard_map(functools.partial(jk.moe, axis_name=BOTH), mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH))
    for layer, axis_type in ((jk.moe, AxisType.Explicit), (by_hand, AxisType.Explicit), (jk.moe, AxisType.Auto)):
        inputs = place(mesh_of(axis_type), given, [P(BOTH)] * 5)
        assert kinds_of(layer, *inputs) == {kind}
        layers.assert_near([jax.jit(layer)(*inputs)], layers.exact(given, given.x)[:1], "bfloat16")


@pytest.mark.parametrize(
    ("d", "n", "groups", "devices", "most"),
    [(7168, 2048, 256, 8, 0.9), (4096, 1536, 128, 8, 0.5), (7168, 2048, 256, 64, 1.25), (4096, 1536, 128, 64, 0.7)],
)
def test_the_gigabytes_that_a_device_receives_for_large_models(d, n, groups, devices, most):
    mesh, tokens = AbstractMesh((devices,), ("x",), (AxisType.Explicit,)), 4096 * devices
    shapes = [(tokens, d), (tokens, 8), (tokens, 8), (groups, d, 2 * n), (groups, n, d)]
    dtypes = ["bfloat16", "int32", "float32", "bfloat16", "bfloat16"]
    inputs = [jax.ShapeDtypeStruct(*x, sharding=NamedSharding(mesh, P("x"))) for x in zip(shapes, dtypes, strict=True)]
    sent = [each for each in jk.explain(jk.moe, *inputs, target="h100").collectives if not each.is_further_round]
    assert "all-gather" not in {each.kind for each in sent}
    assert most / 2 < sum(each.received for each in sent) / 1e9 < most


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(
    ("tokens", "n", "specs"),
    [
        (64, 24, [P(BOTH)] * 5),
        (TOKENS, 8, [P(BOTH)] * 5),
        (64, 24, [P(), P(), P(), P("y"), P("y")]),
        (64, 24, [P("x"), P("x"), P("x"), P(None, "x"), P(None, None, "x")]),
    ],
    ids=["tokens", "experts", "a sum", "FSDP"],
)
def test_explain_lists_the_collectives_that_xla_compiles(double, kind, tokens, n, specs):
    inputs = place(mesh_of(kind), layers.layer(layers.routing(tokens, 2, GROUPS), GROUPS, n=n), specs)
    found = jk.explain(jk.moe, *inputs)
    listed = [(each.kind, elements(re.search(r"\[(.*)\]", each.array)[1])) for each in found.collectives]
    assert listed and sorted(listed) == sorted(collectives(jk.moe, *inputs))
    assert f"moe: {listed[-1][0]} of " in repr(found).splitlines()[-1]


def test_explain_lists_a_backward_pass_and_not_the_users_own_collectives():
    def step(x, *others):
        return jax.lax.psum(jax.grad(lambda x: jk.moe(x, *others, axis_name=BOTH).sum())(x), BOTH)

    mesh = mesh_of(AxisType.Explicit)
    inputs = place(mesh, layers.layer(layers.routing(64, 2, GROUPS), GROUPS), [P(BOTH)] * 5)
    found = jk.explain(jax.shard_map(step, mesh=mesh, in_specs=P(BOTH), out_specs=P()), *inputs)
    rows = [each for each in found.collectives if each.array == "bfloat16[64,40]"]
    assert {each.kind for each in found.collectives} == {"all-to-all"}
    # The tokens and the cotangent go out, and x's gradient comes back. Nothing needs the layer's result.
    assert [each.received for each in rows] == [7 * 8 * 40 * 2] * 3


def test_the_benchmark_of_one_share_computes_every_entry(monkeypatch):
    monkeypatch.syspath_prepend(processes.ROOT / "benchmarks")
    program, given = importlib.import_module("expert_parallel"), layers.layer(layers.routing(300, 2, 16), 2)
    operands = program.Operands(*map(jnp.asarray, (given.x, given.w_in, given.w_out, given.experts, given.weights)))
    got = jax.jit(functools.partial(program.share, program.Alone((), 8, 2, [])))(operands)
    layers.assert_near([got], layers.exact(given._replace(experts=given.experts % 2), given.x)[:1], "bfloat16")
