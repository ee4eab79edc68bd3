"""jk.moe with functions, biases and each layout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from tests.support import data, functions, oracle
from tests.support.functions import KINDS, Kind
from tests.support.layers import HARD_CASES, routing

GPT_OSS = KINDS["gpt_oss"]


def with_gradients(moe, arrays, g):
    def both(arrays, g):
        floats = {name: x for name, x in arrays.items() if name != "experts"}
        out, pull_back = jax.vjp(lambda floats: moe(**arrays | floats), floats)
        return {"out": out, **pull_back(g)[0]}

    return jax.jit(both)(arrays, g)


def on(backend, kind, **options):
    return functools.partial(jk.moe, implementation=backend.implementation, **kind.keywords() | options)


def check(moe, kind, arrays):
    g = data.normal(arrays["x"].shape, arrays["x"].dtype, seed=99)
    got = with_gradients(moe, arrays, g)
    assert all(x.dtype == arrays[name].dtype for name, x in got.items() if name != "out")
    functions.assert_near(got, functions.exact(kind, arrays, g), g.dtype.name)
    np.testing.assert_array_equal(jax.jit(moe)(**arrays), got["out"])


@pytest.mark.parametrize("name", KINDS)
def test_each_family(backend, name):
    kind, experts = KINDS[name], routing(150, 3, 6) - 1
    check(on(backend, kind), kind, functions.layer(kind, experts, 5))


def test_the_inputs_reach_the_clamps():
    arrays, unclamped = functions.layer(KINDS["deepseek_v4"], routing(150, 3, 6), 5), KINDS["qwen3_moe"]
    wanted, other = (functions.exact(kind, arrays, arrays["x"]) for kind in (KINDS["deepseek_v4"], unclamped))
    assert all(oracle.error(other[name], wanted[name]) > 0.1 for name in wanted)


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases_with_biases(backend, case):
    check(on(backend, GPT_OSS), GPT_OSS, functions.layer(GPT_OSS, *HARD_CASES[case], d=40, n=24))


@pytest.mark.parametrize("layout", ["halves", "interleaved", "ungated"])
@pytest.mark.parametrize("transpose_w", [False, True])
def test_padding_and_absent_experts_hide_a_function_that_is_nan_at_zero(backend, layout, transpose_w):
    def function(nn, x, up=1):
        return x * x / abs(x) * up

    kind = Kind(function, layout, has_biases=True, transpose_w=transpose_w)
    check(on(backend, kind), kind, functions.layer(kind, routing(20, 3, 6) - 1, 4, d=37, n=13, dtype="float16"))


@pytest.mark.parametrize(("splits_bias", "n"), [(True, 136), (True, 13), (False, 136)])
def test_a_pair_with_float32_biases(backend, splits_bias, n):
    kind = KINDS["openai_privacy_filter"]

    def moe(w_in, b_in, **others):
        b_in = jnp.split(b_in, 2, 1) if splits_bias else b_in
        return on(backend, kind)(w_in=jnp.split(w_in, 2, 2), b_in=b_in, **others)

    arrays = functions.layer(kind, routing(20, 3, 4), 4, n=n)
    check(moe, kind, arrays | {name: arrays[name].astype("float32") for name in ("b_in", "b_out")})


@pytest.mark.parametrize("absent", ["b_in", "b_out"])
def test_one_bias_alone(backend, absent):
    arrays = functions.layer(GPT_OSS, routing(150, 3, 6) - 1, 5)
    del arrays[absent]
    check(on(backend, GPT_OSS), GPT_OSS, arrays)


@pytest.mark.parametrize("name", ["b_in", "b_out", "weights"])
def test_the_gradient_of_one_array_alone(backend, name):
    arrays = functions.layer(GPT_OSS, routing(150, 3, 6) - 1, 5)
    pull_back = jax.jit(lambda x, g: jax.vjp(lambda x: on(backend, GPT_OSS)(**arrays | {name: x}), x)[1](g)[0])
    functions.assert_near({name: pull_back(arrays[name], arrays["x"])}, functions.exact(GPT_OSS, arrays, arrays["x"]))


FEW_TOKENS = {
    "one": np.array([[5, 0, 3]]),
    "32 entries": routing(4, 8, 8) - 1,
    "16 tokens on one expert": np.full((16, 2), 4),
    "none exists": np.array([[-1, 6], [2**31 - 1, -(2**31)]]),
    "just too many": routing(11, 3, 6),
}


@pytest.mark.parametrize("case", FEW_TOKENS)
@pytest.mark.parametrize("name", ["gpt_oss", "openai_privacy_filter", "nemotron_h"])
def test_a_few_tokens(backend, name, case):
    kind, arrays = KINDS[name], functions.layer(KINDS[name], FEW_TOKENS[case], 6, d=264, n=328)
    functions.assert_near({"out": jax.jit(on(backend, kind))(**arrays)}, functions.exact(kind, arrays, arrays["x"]))


def test_among_a_few_tokens_nan_reaches_no_other(backend):
    clean = functions.layer(GPT_OSS, np.array([[0, 1], [1, 2], [2, 7], [3, 0]]), 5)
    arrays = jax.tree.map(np.copy, clean)
    arrays["x"][0] = arrays["w_in"][3] = arrays["b_out"][3:] = arrays["weights"][2, 1] = np.nan
    got, wanted = jax.jit(on(backend, GPT_OSS))(**arrays), functions.exact(GPT_OSS, clean, clean["x"])["out"]
    assert np.isnan(oracle.wide(got)[[0, 3]]).all()
    functions.assert_near({"out": got[1:3]}, {"out": wanted[1:3]})


def kernels(function, *arguments):
    return [choice.tunable.name for choice in jk.explain(function, *arguments, target="h100").choices()]


def test_a_few_tokens_are_not_sorted():
    def launches(tokens):
        return kernels(
            lambda arrays: jk.moe(**arrays, **GPT_OSS.keywords()), functions.layer(GPT_OSS, routing(tokens, 8, 9), 9)
        )

    assert launches(4) == ["moe_up", "moe_down", "moe_combine"]
    assert launches(5) == ["moe_route", *launches(4)]


def test_nan_in_one_token_reaches_only_its_own_experts_biases(backend):
    clean = functions.layer(GPT_OSS, np.array([[0, 2], [2, 3], [4, -1], [3, 0]] * 5 + [[5, 5]]), 6)
    arrays, g = jax.tree.map(np.copy, clean), clean["x"].copy()
    wanted = functions.exact(GPT_OSS, clean, g)
    arrays["b_in"][1] = arrays["b_out"][1] = arrays["weights"][2, 1] = arrays["x"][-1] = g[-1] = np.nan
    got = with_gradients(on(backend, GPT_OSS), arrays, g)
    functions.assert_near(*({name: x[:-1] for name, x in each.items()} for each in (got, wanted)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_results_dtype(backend, dtype):
    arrays = functions.layer(GPT_OSS, routing(150, 3, 6) - 1, 5)
    got = with_gradients(on(backend, GPT_OSS, preferred_element_type=dtype), arrays, arrays["x"].astype(dtype))
    assert got["out"].dtype == dtype
    assert (got["out"] != got["out"].astype("bfloat16").astype(dtype)).mean() > 0.5
    functions.assert_near(got, functions.exact(GPT_OSS, arrays, arrays["x"]))


@pytest.mark.parametrize("name", ["gpt_oss", "ungated with biases"])
def test_everything_is_read_in_place_and_only_the_pre_activations_are_kept(name):
    kind, arrays = KINDS[name], functions.layer(KINDS[name], routing(64, 2, 4), 4)
    moe = functools.partial(jk.moe, **kind.keywords())
    decisions = jk.explain(functools.partial(with_gradients, moe), arrays, arrays["x"], target="h100")
    assert len(decisions.choices()) == len(decisions) == 12
    assert not any(decision.copies for decision in decisions)
    kept = jax.tree.leaves(jax.eval_shape(lambda arrays: jax.vjp(lambda arrays: moe(**arrays), arrays)[1], arrays))
    saved = [((64, 2, 136), "bfloat16")] * (1 if kind.layout == "ungated" else 2)
    assert sorted((x.shape, x.dtype.name) for x in kept) == sorted(
        saved + [(x.shape, x.dtype.name) for x in arrays.values()]
    )


def test_a_policy_can_save_the_pre_activations_by_name():
    arrays = functions.layer(GPT_OSS, routing(64, 2, 4), 4)

    def launches(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        moe = jax.checkpoint(lambda **arrays: jk.moe(**arrays, **GPT_OSS.keywords()), policy=policy)
        return kernels(functools.partial(with_gradients, moe), arrays, arrays["x"]).count("moe_up")

    assert (launches("moe_pre_activations"), launches("another")) == (1, 2)


@pytest.mark.parametrize("name", ["gpt_oss", "ungated with biases"])
def test_a_function_that_cannot_be_compiled_runs_between_two_kernels(backend, name):
    kind = KINDS[name]._replace(function=lambda nn, x, up=1: jnp.sin(x / 4) * up * 5)
    arrays = functions.layer(kind, routing(150, 3, 6) - 1, 5)
    if backend.implementation == "xla":
        got = with_gradients(on(backend, kind), arrays, arrays["x"])
    else:
        with pytest.warns(jk.FallbackWarning, match="its step sin"):
            got = with_gradients(on(backend, kind), arrays, arrays["x"])
    functions.assert_near(got, functions.exact(kind, arrays, arrays["x"]))


@pytest.mark.parametrize("name", ["deepseek_v4", "gpt_oss as its checkpoint has it", "nemotron_h"])
def test_quantised_matrices(backend, name):
    kind, arrays = KINDS[name], functions.layer(KINDS[name], routing(40, 3, 6) - 1, 5, d=128, n=128)
    quantized = {name: jk.quantize(arrays.pop(name), "int4", block=(1, 32)) for name in ("w_in", "w_out")}
    got = with_gradients(functools.partial(on(backend, kind), **quantized), arrays, arrays["x"])
    wanted = functions.exact(kind, arrays | {name: w.dequantize() for name, w in quantized.items()}, arrays["x"])
    assert all(oracle.error(x, wanted[name]) < 0.04 for name, x in got.items())
    assert oracle.error(got["out"], wanted["out"]) < 2**-7


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"layout": "packed"}, ValueError, "layout must be one of halves, interleaved, ungated, got 'packed'"),
        ({"layout": "ungated", "gating": None}, ValueError, r"w_in must be \[E, d, n\] = \(4, 8, 6\)"),
        ({"layout": "ungated"}, ValueError, "gating needs a gate and up"),
        ({"activation": "relu"}, ValueError, "activation must be left at its default, got 'relu'"),
        ({"activation": None}, ValueError, "activation must be left at its default, got None"),
        ({"gating": "silu"}, TypeError, "gating must be a function of the gate and up"),
        ({"w_in": [np.zeros((4, 8, 6))] * 2}, ValueError, "layout is always 'halves', got 'interleaved'"),
        ({"b_in": np.zeros((4, 6))}, ValueError, r"b_in must have shape \(4, 12\)"),
        ({"b_in": [np.zeros((4, 6))] * 2}, ValueError, "b_in may be a pair only if w_in is one"),
        ({"b_in": np.zeros((4, 12), int)}, TypeError, "b_in must hold real floating-point numbers"),
        ({"b_out": np.zeros(8)}, ValueError, r"b_out must have shape \(4, 8\), which is \[E, d\], got \(8,\)"),
        ({"preferred_element_type": "int32"}, TypeError, "must be a real floating-point type, got int32"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jk.moe(**functions.layer(GPT_OSS, routing(3, 2, 4), 4, 8, 6) | GPT_OSS.keywords() | arguments)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(("split", "is_compiled"), [("experts", True), ("width", True), ("experts", False)])
@pytest.mark.filterwarnings("ignore::jax_kernels.FallbackWarning")
def test_each_bias_counts_once_on_a_mesh(axis_type, split, is_compiled):
    kind = KINDS["ungated with biases"]
    mesh = jax.make_mesh((2, 4), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    kind = kind if is_compiled else kind._replace(function=lambda nn, x: x * jnp.cos(x / 8))
    arrays = functions.layer(kind, routing(16, 3, 10) - 1, 8, d=16, n=32, dtype="float32")
    specs = dict.fromkeys(("x", "experts", "weights"), P("data"))
    if split == "experts":
        specs |= dict.fromkeys(("w_in", "w_out", "b_in", "b_out"), P("model"))
    else:
        specs |= {"w_in": P(None, None, "model"), "w_out": P(None, "model"), "b_in": P(None, "model"), "b_out": P()}
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, specs)
        got = with_gradients(functools.partial(jk.moe, **kind.keywords()), placed, placed["x"])
    functions.assert_near(got, functions.exact(kind, arrays, arrays["x"]), "float32")


@pytest.mark.parametrize(
    ("family", "dtype", "block", "is_pair"),
    [
        ("gpt_oss", "float4_e2m1fn", (1, 32), False),
        ("openai_privacy_filter", "nf4", (1, 64), True),
        ("openai_privacy_filter", "float4_e2m1fn", (1, 16), False),
        ("ungated with biases", "float8_e4m3fn", (128, 128), False),
    ],
)
@pytest.mark.parametrize("tokens", [5, 90, 900])
def test_quantised_experts_of_each_kind_are_fused(backend, tokens, family, dtype, block, is_pair):
    kind = KINDS[family]._replace(transpose_w=True)
    arrays = functions.layer(kind, routing(tokens, 3, 6) - 1, 4, d=96, n=160)
    matrices = {name: jk.quantize(arrays[name], dtype, block=block) for name in ("w_in", "w_out")}
    wanted = functions.exact(kind, arrays | {name: w.dequantize() for name, w in matrices.items()}, arrays["x"])
    if is_pair:
        matrices["w_in"] = [jk.quantize(w, dtype, block=block) for w in np.split(arrays["w_in"], 2, 1)]
    moe, arrays = functools.partial(on(backend, kind), **matrices), {k: arrays[k] for k in arrays.keys() - matrices}
    functions.assert_near({"out": moe(**arrays)}, wanted)
    got = with_gradients(moe, arrays, arrays["x"])
    # A pre-activation that is rounded across a clamp gets another gradient.
    assert all(oracle.error(x, wanted[name]) < 0.04 for name, x in got.items())
    functions.assert_near({name: got[name] for name in ("out", "weights")}, wanted)
    fused = functools.partial(moe, implementation=None)
    products = ["moe_quantized_few_tokens"] * 2 if tokens == 5 else ["moe_route", *["gemm_quantized"] * 2]
    assert kernels(lambda arrays: fused(**arrays), arrays) == [*products, "moe_combine"]
    training = kernels(functools.partial(with_gradients, fused), arrays, arrays["x"])
    assert {"moe_quantized_saving_up", "moe_quantized_gate_backward"} < set(training)
