"""linear_logprobs, and the options that linear_cross_entropy shares with it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from jax_kernels.operations.loss import launches as loss_launches
from jax_kernels.operations.loss import plain as loss_plain
from tests.support import data, logprobs, oracle
from tests.support import double as the_double
from tests.support.logprobs import policy
from tests.support.meshes import mesh_of, place


def on(backend, transpose_table=False, **options):
    def results(x, table, labels, bias, temperature):
        table = table.mT if transpose_table else table
        how = {"transpose_table": transpose_table, "implementation": backend.implementation, "precision": "highest"}
        return jk.linear_logprobs(
            x, table, labels, bias=bias, temperature=temperature, entropy=True, argmax=True, **how, **options
        )

    return results


def with_gradients(function, given, cotangents, wanted=(0, 1, 3)):
    def weighted(*inputs):
        results = function(*inputs)
        return sum((g * each).sum() for g, each in zip(cotangents, results, strict=False)), results

    gradients, results = jax.jit(jax.grad(weighted, wanted, has_aux=True))(*given)
    return results, gradients


def check(backend, given, cotangents=None, largest_logit=20, roundings=1, transpose_table=False, **options):
    cotangents = data.normal((3, len(given.x)), seed=7) if cotangents is None else cotangents
    results, gradients = with_gradients(on(backend, transpose_table, **options), given, cotangents)
    wanted, wanted_gradients = logprobs.exact(given, cotangents, **options)
    assert [x.dtype for x in results] == ["float32"] * 3 + ["int32"]
    logprobs.assert_results(results, wanted, largest_logit)
    logprobs.assert_gradients(gradients, wanted_gradients, given.x.dtype, roundings)
    return results


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("options", [{}, {"soft_cap": 3.0}], ids=["uncapped", "capped"])
def test_the_results_and_their_gradients(backend, dtype, options):
    check(backend, policy(dtype=dtype), **options)


@pytest.mark.parametrize(
    ("m", "n", "d", "transposed"), [(9, 50257, 16, False), (130, 264, 72, True), (7, 13, 37, True)]
)
def test_layouts_and_sizes(backend, m, n, d, transposed):
    check(backend, policy(m, n, d), transpose_table=transposed)


def test_in_blocks(backend, monkeypatch):
    monkeypatch.setattr(loss_launches, "SCRATCH_BYTES", 25_000)
    monkeypatch.setattr(loss_plain, "BLOCK_OF_LOGITS", 10_000)
    monkeypatch.setattr(loss_plain, "BLOCK_OF_TABLE", 4000)
    check(backend, policy(51, 304))
    check_loss(backend, policy(51, 304), "mean", label_smoothing=0.2)


def test_only_what_is_asked_for_is_given(backend):
    x, table, labels, _, _ = given = policy()._replace(bias=np.zeros(300), temperature=np.ones(40))
    found = jk.linear_logprobs(
        x.reshape(2, 20, -1), table, labels.reshape(2, 20), implementation=backend.implementation
    )
    assert found.entropy is found.argmax is None and found.logprobs.shape == (2, 20)
    np.testing.assert_allclose(found.logsumexp.ravel(), logprobs.exact(given, np.ones((3, 40)))[0][1], atol=2e-5)
    np.testing.assert_array_equal(
        found.logprobs.ravel(),
        -jk.linear_cross_entropy(*given[:3], reduction="none", implementation=backend.implementation),
    )


def test_an_export_keeps_the_results_names(on_cpu):
    x, table, labels, _, _ = policy()
    exported = jax.export.export(jax.jit(jk.linear_logprobs), platforms=["cpu"])(x, table, labels)
    assert jax.export.deserialize(exported.serialize()).call(x, table, labels).logsumexp.shape == (40,)


def test_the_results_take_one_pass(double):
    jax.block_until_ready(jax.jit(on(double))(*policy()))
    assert [name for name, *_ in the_double.launches] == ["loss_exp_logits"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cold_temperature_and_large_logits(backend, dtype):
    given = policy(dtype=dtype, scale=30)._replace(temperature=np.full(40, 0.05, np.float32))
    assert (check(backend, given, largest_logit=2500, roundings=2).entropy >= 0).all()


@pytest.mark.parametrize("finite", [1, 2])
def test_a_row_with_few_finite_logits(backend, finite):
    given = policy()
    given.bias[finite:], given.labels[given.labels >= 0] = -np.inf, 0
    results = check(backend, given)
    assert finite > 1 or not (results.entropy.any() or results.logprobs.any())


def test_a_label_that_the_bias_rules_out(backend):
    given = policy()
    given.bias[-1], cotangents = -np.inf, np.ones((3, 40), np.float32)
    assert np.isneginf(check(backend, given, cotangents).logprobs[given.labels == 299]).all()


def test_the_entropy_of_a_token_that_is_nearly_certain_is_precise(backend):
    given = policy()
    given.bias[5], given.labels[:20], given.temperature[:] = 26, 5, 1
    wanted = logprobs.exact(given, np.ones((3, 40)))[0][2][:20]
    assert wanted.max() < 1e-4
    np.testing.assert_allclose(on(backend)(*given).entropy[:20], wanted, rtol=1e-4)


def test_the_first_of_equal_logits_is_the_best_whichever_is_the_label(backend):
    given = policy()
    given.table[:], given.bias[:], given.bias[[7, 100, 299]] = 0, 0, 1
    given.labels[:4] = 7, 100, 299, 3
    np.testing.assert_array_equal(on(backend)(*given).argmax, np.where(given.labels < 0, 0, 7))


def test_an_ignored_token_may_hold_anything(backend):
    given = policy()
    given.x[given.labels < 0] = given.temperature[given.labels < 0] = np.nan
    results, gradients = with_gradients(on(backend), given, cotangents := np.ones((3, 40), np.float32))
    assert not any(np.any(x[given.labels < 0]) for x in (*results, gradients[0]))
    logprobs.assert_gradients(gradients, logprobs.exact(given, cotangents)[1], "bfloat16")


def test_a_label_past_the_table_gives_nan(backend):
    (given := policy()).labels[3] = 300
    for each in on(backend)(*given)[:3]:
        np.testing.assert_array_equal(np.isnan(each), np.arange(40) == 3)


def test_the_temperature_has_a_gradient_and_a_tangent(xla):
    given, cotangents = policy(dtype="float32"), data.normal((3, 40), seed=7)
    wanted = logprobs.exact(given, cotangents)[1]
    logprobs.assert_gradients(with_gradients(on(xla), given, cotangents, (0, 1, 3, 4))[1], wanted, "float32")
    tangent = data.normal((40,), seed=8)
    _, tangents = jax.jvp(lambda t: on(xla)(*given[:4], t)[:3], [given.temperature], [tangent])
    assert oracle.error((cotangents * np.stack(tangents)).sum(0), wanted[3] * tangent) < 2e-5


def test_the_gradient_of_the_temperature_takes_the_plain_version(double):
    gradient = jax.grad(lambda *given: jk.linear_cross_entropy(*given[:3], temperature=given[3]), 3)
    with pytest.warns(jk.FallbackWarning, match="no gradient for the temperature"):
        gradient(*policy()[:3], 0.7)


def test_the_logprob_is_that_of_sample(backend):
    x, table, _, _, temperature = policy()
    logits = jk.matmul(x, table, transpose_b=True, preferred_element_type="float32")
    tokens, drawn = jk.sample(jax.random.key(0), logits, temperature=temperature)
    scored = jk.linear_logprobs(x, table, tokens, temperature=temperature, implementation=backend.implementation)
    np.testing.assert_allclose(scored.logprobs, drawn, atol=1e-5)


def check_loss(backend, given, reduction, label_smoothing, soft_cap=None, wanted=(0, 1, 3)):
    def loss(x, table, labels, bias, temperature):
        options = {"reduction": reduction, "label_smoothing": label_smoothing, "soft_cap": soft_cap}
        how = {"implementation": backend.implementation, "precision": "highest"}
        return jk.linear_cross_entropy(x, table, labels, bias=bias, temperature=temperature, **options, **how).sum()

    counts = given.labels >= 0
    weights = counts / (counts.sum() if reduction == "mean" else 1)
    cotangents = np.outer([label_smoothing - 1, label_smoothing, 0], weights)
    results, gradients = logprobs.exact(given, cotangents, soft_cap, of_mean=-label_smoothing * weights)
    logits = oracle.matmul(given.x, given.table.T) + given.bias
    logits = soft_cap * np.tanh(logits / soft_cap) if soft_cap else logits
    mean = logits.mean(1) / np.where(given.temperature > 0, given.temperature, 1)
    value = (cotangents * results[:3]).sum() - label_smoothing * weights @ mean
    got, got_gradients = jax.jit(jax.value_and_grad(loss, wanted))(*given)
    np.testing.assert_allclose([got, jax.jit(loss)(*given)], value, rtol=2e-5)
    logprobs.assert_gradients(got_gradients, gradients, given.x.dtype)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("dtype", "label_smoothing"), [("bfloat16", 0.0), ("bfloat16", 0.3), ("float16", 1.0)])
def test_the_loss_with_a_bias_a_temperature_and_smoothing(backend, reduction, dtype, label_smoothing):
    given = policy(n=301, dtype=dtype)
    check_loss(backend, given._replace(table=given.table + given.table[0]), reduction, label_smoothing)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_smoothing_under_a_cap_takes_the_plain_version(xla, reduction):
    check_loss(xla, policy(dtype="float32"), reduction, 0.3, soft_cap=3.0, wanted=(0, 1, 3, 4))
    loss = functools.partial(jk.linear_cross_entropy, label_smoothing=0.1, soft_cap=3.0)
    assert "label_smoothing or soft_cap" in str(jk.explain(loss, *policy()[:3], target="h100"))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_vocabulary(double, axis_type):
    given, mesh, cotangents = policy(n=304), mesh_of(axis_type), data.normal((3, 40), seed=7)
    given.table[152:], given.bias[152:] = given.table[:152], given.bias[:152]  # Every maximum is tied between devices.
    given.bias[76:152] = given.bias[228:] = -np.inf
    given.labels[given.labels >= 0] %= 76
    wanted, wanted_gradients = logprobs.exact(given, cotangents)
    with jax.set_mesh(mesh):
        inputs = place(mesh, given, [P("x"), P("y"), P("x"), P("y"), P("x")])
        results, gradients = jax.device_get(with_gradients(on(double), inputs, cotangents))
    logprobs.assert_results(results, wanted)
    logprobs.assert_gradients(gradients, wanted_gradients, "bfloat16", roundings=2)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_smoothing_over_a_sharded_vocabulary(double, reduction):
    def loss(x, table, labels, bias, _):
        return jk.linear_cross_entropy(x, table, labels, bias=bias, label_smoothing=0.9, reduction=reduction).sum()

    given, mesh, both = policy(n=304), mesh_of(AxisType.Explicit), jax.jit(jax.value_and_grad(loss, (0, 1, 3)))
    value, gradients = both(*given)
    with jax.set_mesh(mesh):
        got, got_gradients = jax.device_get(both(*place(mesh, given, [P("x"), P("y"), P("x"), P("y"), P("x")])))
    np.testing.assert_allclose(got, value, rtol=1e-5)
    logprobs.assert_gradients(got_gradients, list(map(oracle.wide, gradients)), "bfloat16", roundings=2)


@pytest.mark.parametrize(("dtype", "block", "has_order"), [("int8", (1, None), False), ("int4", (1, 32), True)])
def test_a_quantised_table(backend, dtype, block, has_order):
    given, cotangents = policy(d=128), data.normal((3, 40), seed=7)
    table = jk.quantize(given.table, dtype, block=block)
    if has_order:
        order = np.random.default_rng(0).permutation(128)
        table = jk.Quantized.from_parts(*table.parts()[:2], dtype=dtype, block=block, order=order)
    wanted, gradients = logprobs.exact(given._replace(table=np.asarray(table.dequantize())), cotangents)
    results, got = with_gradients(on(backend), given._replace(table=table), cotangents, (0, 3))
    logprobs.assert_results(results, wanted)
    logprobs.assert_gradients(got, gradients[::2], "bfloat16", roundings=1.5)
    loss = functools.partial(jk.linear_cross_entropy, bias=given.bias, temperature=given.temperature, reduction="sum")
    value, of_x = jax.value_and_grad(loss)(given.x, table, given.labels, implementation=backend.implementation)
    np.testing.assert_allclose(value, -wanted[0].sum(), rtol=1e-5)
    wanted_of_x = logprobs.exact(
        given._replace(table=np.asarray(table.dequantize())), np.outer([-1, 0, 0], np.ones(40))
    )[1]
    logprobs.assert_gradients([of_x], wanted_of_x, "bfloat16", roundings=1.5)


def test_the_logits_of_a_quantised_table_come_from_its_kernel():
    x, table, labels, _, _ = policy(d=128)
    decisions = jk.explain(jk.linear_logprobs, x, jk.quantize(table, "int4", block=(1, 32)), labels, target="h100")
    assert [choice.tunable.name for choice in decisions.choices()] == ["gemm_quantized"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bias": np.zeros(299, "float32")}, ValueError, r"bias must be \[n\] = \(300,\), got shape \(299,\)"),
        ({"bias": np.zeros(300, "bool")}, TypeError, "bias must hold real floating-point numbers"),
        ({"temperature": np.ones(39, "float32")}, ValueError, "temperature must have the shape of labels"),
        ({"temperature": "1"}, TypeError, "temperature must be a JAX or NumPy array"),
        ({"entropy": 1}, TypeError, "entropy must be True or False"),
        ({"argmax": None}, TypeError, "argmax must be True or False"),
        (
            {"table": jk.quantize(jnp.ones((32, 300)), "int8"), "transpose_table": True},
            ValueError,
            "Quantized table has d",
        ),
    ],
)
def test_bad_input_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        jk.linear_logprobs(**policy()._asdict() | changes)
