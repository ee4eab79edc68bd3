"""The kernels of a mixture-of-experts layer, in each kind of configuration."""

import functools

import jax
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.jax import binding
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.moe.planning.arguments import TILE_HEIGHTS
from jax_kernels.kernels.moe.planning.bias_gradient import BIAS_GRADIENT
from jax_kernels.operations.moe import launches
from jax_kernels.operations.moe.definition import DERIVATIVE, MATRICES, MOE, Operands, Options
from jax_kernels.runtime.tunable import call_of
from tests.support import direct, functions, layers
from tests.support.functions import KINDS


@pytest.mark.parametrize(
    ("count", "groups", "dtype"),
    [
        (1, 1, "int32"),
        (2048, 128, "int32"),
        (2049, 3, "int64"),
        (70_001, 1000, "int32"),
        (600_000, 128, "int32"),
        (300, 8192, "int32"),
        (40_000, 4097, "int32"),
    ],
)
def test_routing_is_a_stable_sort(gpu, count, groups, dtype):
    if groups > 4096 and not gpu.target.has_wgmma:  # Smaller cards have counters for fewer experts.
        groups //= 2
    experts = (layers.routing(count, 1, groups + 2)[:, 0] - 1).astype(dtype)
    experts[count // 2 :: 3], experts[5::50] = groups - 1, 2**32 + 1 if dtype == "int64" else -(2**31)
    options = routing.RouteOptions(groups, ranks_experts=True)
    maps = routing.RoutingMaps(*direct.launch(gpu.target, routing.ROUTE, None, [experts], options))
    wanted = sorted((entry for entry, e in enumerate(experts) if 0 <= e < groups), key=experts.__getitem__)
    assert maps.entries[: len(wanted)].tolist() == wanted
    assert maps.rows[wanted].tolist() == list(range(len(wanted)))
    assert (np.delete(maps.rows, wanted) == -1).all()
    sizes = np.bincount(experts[wanted], minlength=groups)
    for height, table in zip(TILE_HEIGHTS, maps.tables, strict=True):
        assert not table[:2].any()
        np.testing.assert_array_equal(np.diff(table[1:-1].T), [sizes, np.ceil(sizes / height)])
    assert sorted(maps.order) == list(range(groups))
    assert groups > 1024 or (np.diff(sizes[maps.order]) <= 0).all()


class Configured(direct.NumPy):
    """Each product takes the first of some configurations that it can."""

    def __init__(self, target, configs):
        self.target, self.configs = target, configs

    def launch(self, tunable, inputs, options):
        candidates = set(tunable.candidates(call_of(inputs, options), self.target))
        if tunable in (routing.ROUTE, routing.COMBINE, BIAS_GRADIENT):
            config = None
        elif self.target.has_wgmma:
            config = next(config for config in self.configs if config in candidates)
        else:  # The last of the tiles that mma.sync has too, in any of its variants.
            tiles = {(x.tile_m, x.tile_n): x for x in sorted(candidates, key=str)}
            config = next(filter(None, (tiles.get((x.tile_m, x.tile_n)) for x in self.configs[::-1])), None)
        return direct.launch(self.target, tunable, config, inputs, options)


CONFIGS = {
    "wide": [Config(128, 256)],
    "clusters": [Config(128, 256, cluster_m=2), Config(256, 128, cluster_n=2)],
    "narrow": [Config(128, 192), Config(128, 128)],
    "one consumer": [Config(64, 128, 1)],
}


@pytest.mark.parametrize(("name", "is_pair"), [*zip(CONFIGS, (False, True, False, True), strict=True)])
def test_the_layer_and_its_gradients(gpu, name, is_pair):
    sizes = [0, 700, 1, 64, 65, 0, 128, 129, 256 + 17, 256 + 128, 256 + 129, 0]
    experts = np.random.default_rng(0).permutation(np.repeat(range(-1, len(sizes)), [31, *sizes])).reshape(-1, 2)
    given, flips = layers.layer(experts, len(sizes), d=520, n=456), name in ("wide", "clusters")
    w_out, w_in, *up = (
        np.ascontiguousarray(w.mT if flips else w) for w in (given.w_out, *np.split(given.w_in, 1 + is_pair, 2))
    )
    layer, options = (
        Operands(given.x, w_in, w_out, given.experts, given.weights, *up),
        Options("bfloat16", "silu", flips, flips),
    )
    xp, g = Configured(gpu.target, CONFIGS[name]), layers.cotangent(given)
    out, gate_value, up_value = launches.forward_with_residuals(xp, layer, options)
    wanted, vjp = DERIVATIVE.differentiable[: 4 + is_pair], DERIVATIVE.vjp
    of_x, of_in, of_out, of_weights, of_up, *_ = launches.backward(
        xp,
        vjp.operands(**layer._asdict(), gate_value=gate_value, up_value=up_value, out_cotangent=g),
        vjp.options(*options, wanted=wanted, transposed_gradients=MATRICES if flips else ()),
    )
    of_out, *of_halves = (x.mT if flips else x for x in (of_out, of_in, of_up) if x is not None)
    layers.assert_near(
        (out, of_x, of_weights, np.concatenate(of_halves, 2), of_out), layers.exact(given, g), "bfloat16"
    )
    np.testing.assert_array_equal(launches.forward(xp, layer, options)[0], out)


def _as_options(kind):
    function = jk.elementwise(functools.partial(kind.function, jax.nn))
    return Options("bfloat16", function.activation, kind.transpose_w, kind.transpose_w, layout=kind.layout)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *(("wide", family) for family in ("gpt_oss", "openai_privacy_filter", "ungated with biases")),
        ("clusters", "gpt_oss"),
        ("clusters", "gpt_oss as its checkpoint has it"),
        ("narrow", "gpt_oss as its checkpoint has it"),
        ("narrow", "ungated with biases"),
        ("one consumer", "gpt_oss"),
    ],
)
def test_each_layout_with_biases(gpu, name, family):
    sizes, kind = [0, 700, 1, 64, 65, 0, 128, 129, 256 + 17, 256 + 128, 256 + 129, 0], KINDS[family]
    experts = np.random.default_rng(0).permutation(np.repeat(range(-1, len(sizes)), [31, *sizes])).reshape(-1, 2)
    arrays, options, vjp = functions.layer(kind, experts, len(sizes), d=520, n=456), _as_options(kind), DERIVATIVE.vjp
    xp, wanted = Configured(gpu.target, CONFIGS[name]), tuple(name for name in arrays if name != "experts")
    out, gate_value, up_value = launches.forward_with_residuals(xp, Operands(**arrays), options)
    gradients = launches.backward(
        xp,
        vjp.operands(**arrays, gate_value=gate_value, up_value=up_value, out_cotangent=arrays["x"]),
        vjp.options(*options, wanted=wanted, transposed_gradients=MATRICES if kind.transpose_w else ()),
    )
    got = {name: x for name, x in zip(DERIVATIVE.differentiable, gradients, strict=True) if name in wanted}
    functions.assert_near({"out": out, **got}, functions.exact(kind, arrays, arrays["x"]))
    np.testing.assert_array_equal(launches.forward(xp, Operands(**arrays), options)[0], out)


def test_a_few_tokens_get_the_bits_that_they_do_among_many(gpu):
    """There are more tiles than SMs, so a block goes on from one expert to another."""
    kind, xp = KINDS["gpt_oss"], direct.NumPy(gpu.target)
    arrays = functions.layer(kind, layers.routing(40, 8, 42) - 1, 40, d=1160, n=648)
    few = {name: x[:4] if name in ("x", "experts", "weights") else x for name, x in arrays.items()}
    (alone,), (among_many,) = (launches.forward(xp, Operands(**each), _as_options(kind)) for each in (few, arrays))
    np.testing.assert_array_equal(alone, among_many[:4])


@pytest.mark.parametrize("family", ["gpt_oss", "ungated with biases"])
def test_a_layer_in_passes(gpu, family):
    """The first pass saves its pre-activations by slot, and the second computes its own again."""
    kind = KINDS[family]
    arrays = functions.layer(kind, layers.routing(300, 4, 12) - 1, 4, d=136, n=72)
    floats, options = {name: x for name, x in arrays.items() if name != "experts"}, _as_options(kind)

    def layer(floats):
        operands = Operands(experts=jax.numpy.asarray(arrays["experts"]), **floats)
        return binding.run(MOE, operands, options._replace(capacity=300), "cute")

    @jax.jit
    def step(floats):
        out, pull_back = jax.vjp(layer, floats)
        return {"out": out, **pull_back(floats["x"])[0]}

    functions.assert_near(step(floats), functions.exact(kind, arrays, arrays["x"]))
