"""Under batch_invariant, a row's results have the same bits in any batch, and in every configuration."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_kernels as jk
from jax_kernels.jax import explain
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.target import parse_target
from jax_kernels.runtime.tuning import results as tuning_results
from tests.support import data, direct, processes
from tests.support import double as the_double

D, BATCHES = 1024, (1, 2, 8, 17, 64, 200, 1024, 8192)


def weight(*shape, dtype="bfloat16", seed=1):
    return jnp.asarray(data.normal(shape, seed=seed) * shape[-1] ** -0.5, dtype)


def _fp8(x, w):
    return jk.matmul(x.astype(w.dtype), w, transpose_b=True, preferred_element_type="float32")


def _sorted_ragged_dot(x, w):
    order = jnp.argsort(groups := (x[:, 0] > 0).astype(jnp.int32))
    sizes = jnp.bincount(groups, length=2)
    return jk.ragged_dot(x[order], w, sizes, preferred_element_type=jnp.float32)[jnp.argsort(order)]


def _moe(x, w_in, w_out):
    weights, experts = jk.top_k(x[:, :8], 2)
    return jk.moe(x, experts, weights, w_in, w_out, transpose_w=True, preferred_element_type="float32")


def _sample(x, table):
    keys = jax.vmap(jax.random.key)(x[:, 0].view(jnp.uint16).astype(jnp.uint32))
    return jk.sample(keys, jk.matmul(x, table, transpose_b=True, preferred_element_type="float32"), top_p=0.9)


def _logprobs(x, table):
    return jk.linear_logprobs(x, table, x[:, :64].argmax(1), temperature=0.7, entropy=True, argmax=True)


def _int4(*shape):
    return jk.quantize(weight(*shape), "int4", block=(1, 128))


_wide = functools.partial(jk.matmul, transpose_b=True, preferred_element_type="float32")
# Each is a function of the rows and of some weights, and a function that makes those weights.
CALLS = {
    "router": (_wide, lambda: [weight(128, D)]),
    "fused": (lambda x, w, b: jk.matmul(x, w, bias=b, activation="silu"), lambda: [weight(D, 520), weight(520)]),
    "fp8": (_fp8, lambda: [weight(256, D, dtype="float8_e4m3fn")]),
    "einsum": (functools.partial(jk.einsum, "md,hdk->mhk"), lambda: [weight(2, D, 64)]),
    "gated": (jk.gated_matmul, lambda: [weight(D, 256), weight(D, 256, seed=2)]),
    "int4": (_wide, lambda: [_int4(256, D)]),
    "long int4": (lambda x, w: _wide(jnp.tile(x, 7), w), lambda: [_int4(256, 7 * D)]),
    "int8": (_wide, lambda: [jk.quantize(weight(256, D), "int8")]),
    "fp8 blocks": (
        functools.partial(_wide, compute_dtype="float8_e4m3fn"),
        lambda: [jk.quantize(weight(256, D), "float8_e4m3fn", block=(128, 128))],
    ),
    "ragged_dot": (_sorted_ragged_dot, lambda: [weight(2, D, 128)]),
    "moe": (_moe, lambda: [weight(8, 256, D), weight(8, D, 128)]),
    "int4 moe": (_moe, lambda: [_int4(8, 256, D), _int4(8, D, 128)]),
    "sample": (_sample, lambda: [weight(1000, D)]),
    "logprobs": (_logprobs, lambda: [weight(1000, D)]),
    "matmul_top_k": (functools.partial(jk.matmul_top_k, k=1), lambda: [weight(1000, D)]),
    "stored scores": (functools.partial(jk.matmul_top_k, k=100), lambda: [weight(300, D)]),
    "knn": (functools.partial(jk.knn, k=1), lambda: [weight(1000, D)]),
}


@pytest.fixture(autouse=True)
def invariant():
    with jk.batch_invariant():
        yield


def rows_of(results, rows):
    return [np.asarray(x)[rows].tobytes() for x in jax.tree.leaves(results)]


@pytest.mark.parametrize("name", CALLS)
def test_a_row_has_the_same_bits_in_any_batch(gpu, name):
    (function, make), x = CALLS[name], data.normal((max(BATCHES), D), "bfloat16")
    whole = jax.jit(function)(x, *(weights := make()))
    for m in BATCHES[:-1]:
        rows = np.random.default_rng(m).permutation(len(x))[:m]
        assert rows_of(jax.jit(function)(x[rows], *weights), slice(None)) == rows_of(whole, rows), m


@pytest.mark.parametrize("name", ["router", "fused", "gated", "int4", "ragged_dot", "moe", "int4 moe", "logprobs"])
@pytest.mark.parametrize("m", [2, 200, 600])
def test_a_row_has_the_same_bits_where_gradients_are_taken(gpu, name, m):
    (function, make), x = CALLS[name], data.normal((m, D), "bfloat16")

    def objective(x, *weights):
        results = function(x, *weights)
        return jax.tree.leaves(results)[0].astype(jnp.float32).sum(), results

    _, results = jax.jit(jax.grad(objective, has_aux=True))(x, *(weights := make()))
    assert rows_of(results, slice(None)) == rows_of(jax.jit(function)(x, *weights), slice(None))


@pytest.mark.parametrize("name", ["router", "fp8", "int4", "long int4", "logprobs"])
@pytest.mark.parametrize("m", [8, 200])
def test_all_candidates_give_the_same_bits(gpu, name, m):
    function, make = CALLS[name]
    choice = explain.list_decisions(function, [data.normal((m, D), "bfloat16"), *make()], gpu.target).choices()[0]
    examples, found = choice.tunable.examples(choice.call), set()
    inputs = [
        examples.get(i, abs(data.normal(x.shape, seed=i)).astype(x.dtype)) for i, x in enumerate(choice.call.inputs)
    ]
    for config in choice.tunable.candidates(choice.call, choice.target):
        if config.raster_group == 8:
            results = direct.launch(gpu.target, choice.tunable, config, inputs, choice.call.options)
            found.add(tuple(x.tobytes() for x in results))
    assert len(found) == 1


def order_of_summing(config):
    return config.split_k, config.split_steps, config.slices


@pytest.mark.parametrize("target", ["h100", "a100", "rtx4090", "b200"])
@settings(max_examples=12)
@given(m=st.integers(1, 20_000), name=st.sampled_from(list(CALLS)))
def test_kernels_serve_every_batch_and_split_k_alike(target, m, name):
    function, make = CALLS[name]
    decisions = jk.explain(function, jax.ShapeDtypeStruct((m, D), "bfloat16"), *jax.eval_shape(make), target=target)
    products = [choice for choice in decisions.choices() if isinstance(choice.config, Config)]
    assert products and not any(decision.is_error for decision in decisions)
    split_k = 3 if (name, target) == ("long int4", "h100") else 1
    for choice in products:
        configs = list(choice.tunable.candidates(choice.call, choice.target))
        assert {order_of_summing(config) for config in (choice.config, *configs)} == {(split_k, 1, 1)}
        assert name != "logprobs" or {config.tile_n for config in configs} == {128}


def router_choice(m=16, function=_wide):
    types = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(m, 8192), (128, 8192)]]
    return jk.explain(function, *types, target="h100").choices()


def test_the_setting_nests_and_belongs_to_its_thread():
    found = []
    thread = threading.Thread(target=lambda: found.extend(router_choice()))
    thread.start(), thread.join()
    with jk.batch_invariant(False):
        found += router_choice()
    found += router_choice()
    assert [choice.config.sums_in_order for choice in found] == [False, False, True]


def test_it_is_a_part_of_the_key_of_jit(double):
    x, w, function = data.normal((16, 8192), "bfloat16"), weight(128, 8192), jax.jit(_wide)
    the_double.specs.clear()
    with jk.batch_invariant(False):
        function(x, w).block_until_ready()
    function(x, w).block_until_ready()
    assert {dict(spec.static)["may_promote"] for spec in the_double.specs} == {True, False}


def test_gradients_keep_their_usual_kernels():
    forward, *backward = router_choice(8192, jax.value_and_grad(lambda *x: _wide(*x).sum(), (0, 1)))
    assert forward.target.is_batch_invariant and backward and not any(x.target.is_batch_invariant for x in backward)


def test_tuning_results_are_kept_apart(cache_dir):
    (choice,), usual = router_choice(), parse_target("h100")
    splitting = next(x for x in choice.tunable.candidates(choice.call, usual) if x.split_k > 1)
    tuning_results.write(tuning_results.result_key(choice.tunable, choice.call, usual), splitting, {})
    assert router_choice() == [choice]
    other = next(x for x in choice.tunable.candidates(choice.call, choice.target) if x != choice.config)
    tuning_results.write(tuning_results.result_key(choice.tunable, choice.call, choice.target), other, {})
    assert router_choice() == [Choice(choice.tunable, choice.call, choice.target, other, is_tuned=True)]
    assert tuning_results.tuned(choice.tunable, choice.call, usual) == splitting


def _smoothed(x, table, **options):
    return jk.linear_cross_entropy(x, table, jnp.zeros(8, int), reduction="none", label_smoothing=0.1, **options)


def _quantized_head(x, table, **options):
    return jk.linear_logprobs(x, jk.quantize(table, "int8"), jnp.zeros(8, int), **options)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (_wide, "float32", "Cast its operands to bfloat16"),
        (_smoothed, "bfloat16", "label_smoothing"),
        (_quantized_head, "bfloat16", "no kernel"),
    ],
)
def test_a_call_that_no_kernel_serves_is_refused_with_the_remedy(double, function, dtype, message):
    x, w = weight(8, 64, dtype=dtype), weight(128, 64, dtype=dtype)
    with pytest.raises(ValueError, match=f"cannot be batch invariant.*{message}.*pass implementation='xla'"):
        function(x, w)
    assert jax.tree.leaves(function(x, w, implementation="xla"))[0].shape[0] == 8
    assert any(decision.is_error for decision in jk.explain(function, x, w, target="h100"))


def test_the_cpu_serves_every_call_as_usual(xla):
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(jk.matmul(jnp.ones((2, 3)), jnp.ones((3, 1))), [[3], [3]])


def test_the_environment_turns_it_on():
    program = "import jax_kernels as jk, jax\nx = jax.ShapeDtypeStruct((8, 8), 'float32')\n"
    program += "print(jk.explain(jk.matmul, x, x, target='h100')[0].is_error)"
    assert processes.python(program, JAX_KERNELS_BATCH_INVARIANT="1") == "True"
