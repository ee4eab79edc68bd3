"""jk.sample. tests/kernels/test_sample.py has more on the kernel's own paths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_kernels as jk
from tests.support import data, oracle, sampling
from tests.support.sampling import EXTREMES, LEVEL, REQUESTS

KEY = jax.random.key(0)
ROW = 3 * data.normal((2500,))
MIXED = sampling.parameters(REQUESTS.values())
LOGITS = 3 * data.normal((len(REQUESTS), 2500))


def on(backend):
    return functools.partial(jk.sample, implementation=backend.implementation)


def draw_often(backend, row, count, **request):
    return np.asarray(on(backend)(KEY, np.broadcast_to(row, (count, len(row))), **request).tokens)


@pytest.mark.parametrize("kind", REQUESTS)
def test_the_distribution_with_one_key_for_all_rows(backend, kind):
    assert (
        oracle.fit(draw_often(backend, ROW, 2000, **REQUESTS[kind]), oracle.sampled(ROW, **REQUESTS[kind])[0]) > LEVEL
    )


@pytest.mark.parametrize(
    "mistake",
    [{"temperature": 1.7}, {"top_k": 11}, {"top_k": 13}, {"top_p": 0.8}, {"top_p": 1.0}, {"min_p": 0.5}],
    ids=str,
)
def test_the_chi_square_test_fails_a_wrong_sampler(backend, mistake):
    row, request = -0.2 * np.arange(40, dtype="float32"), {"temperature": 2.0, "top_k": 12, "top_p": 0.87, "min_p": 0.1}
    chances = oracle.sampled(row, **request)[0]
    assert oracle.fit(draw_often(backend, row, 30_000, **request), chances) > LEVEL
    assert oracle.fit(draw_often(backend, row, 30_000, **request | mistake), chances) < LEVEL


def test_the_nucleus_has_no_cap(backend):
    tokens = draw_often(backend, np.zeros(20_000, "bfloat16"), 400, top_p=0.99)
    assert 19_000 < tokens.max() < 19_800


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kind", sampling.KINDS)
def test_awkward_rows_and_extreme_parameters(backend, kind, dtype):
    logits = np.broadcast_to(sampling.awkward_row(kind, 3000, dtype), (len(EXTREMES), 3000))
    got = on(backend)(KEY, logits, **sampling.parameters(EXTREMES))
    assert (got.tokens.dtype, got.logprobs.dtype) == ("int32", "float32")
    sampling.assert_kept(logits, EXTREMES, *map(np.asarray, got))
    for i in (0, 1):  # Without filters, the plain version does not sort.
        sampling.assert_kept(logits[:1], [EXTREMES[i]], *map(np.asarray, on(backend)(KEY, logits[:1], **EXTREMES[i])))


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg", "raw"])
def test_with_a_key_for_each_row_the_batch_does_not_matter(backend, implementation):
    key = jax.random.PRNGKey(1) if implementation == "raw" else jax.random.key(1, impl=implementation)
    keys, rows = jax.random.split(key, 200), np.arange(200) % len(REQUESTS)
    together = on(backend)(keys, LOGITS[rows], **{name: x[rows] for name, x in MIXED.items()}).tokens
    for i in range(30, 40):
        assert on(backend)(keys[i], LOGITS[rows[i]], **list(REQUESTS.values())[rows[i]]).tokens == together[i]
    assert len(np.unique(together[1 :: len(REQUESTS)])) > 5


def test_vmap_and_scan(backend):
    keys, draw = jax.random.split(KEY, 6), functools.partial(on(backend), **MIXED)
    each = np.stack([draw(key, LOGITS).tokens for key in keys])
    np.testing.assert_array_equal(jax.vmap(draw, (0, None))(keys, LOGITS).tokens, each)
    np.testing.assert_array_equal(lax.scan(lambda _, key: (None, draw(key, LOGITS).tokens), None, keys)[1], each)
    by_rows = jax.vmap(lambda key, row, top_p: on(backend)(key, row, top_p=top_p), (0, 1, 0))
    got = by_rows(keys, LOGITS[:6].T, MIXED["top_p"][:6])
    wanted = on(backend)(keys, LOGITS[:6], top_p=MIXED["top_p"][:6])
    np.testing.assert_array_equal(got.tokens, wanted.tokens)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5), (1,), (3, 4, 1), (3, 4, 9)], ids=str)
def test_any_rank(backend, shape):
    logits = data.normal(shape)
    temperature = np.zeros([min(size, 1) if i else size for i, size in enumerate(shape[:-1])])
    np.testing.assert_array_equal(on(backend)(KEY, logits, temperature=temperature).tokens, logits.argmax(-1))


def test_new_values_compile_nothing(backend):
    events = []
    jax.monitoring.register_event_duration_secs_listener(listener := lambda event, *_, **__: events.append(event))
    for value in (1, 2, 3):
        events.clear()
        on(backend)(KEY, LOGITS, temperature=value / 2, top_k=value, top_p=value / 4, min_p=value / 9)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not events


def test_it_passes_no_gradient():
    gradients = jax.grad(lambda x, t: jk.sample(KEY, x, temperature=t).logprobs.sum() + t, (0, 1))(LOGITS, 2.0)
    assert (gradients[0].any(), gradients[1]) == (False, 1)


@pytest.mark.parametrize("dtype", ["float64", "float8_e4m3fn"])
def test_dtypes_without_a_kernel(dtype):
    with jax.enable_x64():
        logits = LOGITS.astype(dtype)
        sampling.assert_kept(logits, REQUESTS.values(), *map(np.asarray, jk.sample(KEY, logits, **MIXED)))


@pytest.mark.parametrize("name", ["xla", "double"])
@pytest.mark.parametrize("has_keys", [False, True])
def test_an_export_for_any_batch(name, has_keys, request):
    draw = jax.jit(functools.partial(on(request.getfixturevalue(name)), top_p=0.9))
    (rows,) = jax.export.symbolic_shape("rows")
    types = (
        jax.ShapeDtypeStruct((rows, 2) if has_keys else (2,), "uint32"),
        jax.ShapeDtypeStruct((rows, 2500), "float32"),
    )
    exported = jax.export.deserialize(jax.export.export(draw, disabled_checks=jk.EXPORT_CHECKS)(*types).serialize())
    for count in (1, 7):
        inputs = jax.random.split(jax.random.PRNGKey(0), count) if has_keys else jax.random.PRNGKey(0), LOGITS[:count]
        np.testing.assert_array_equal(exported.call(*inputs).tokens, draw(*inputs).tokens)


@pytest.mark.parametrize("has_keys", [False, True])
@pytest.mark.parametrize("spec", [P("x"), P("x", "y")], ids=["rows", "vocabulary"])
@pytest.mark.parametrize(
    ("name", "kind"), [("xla", AxisType.Explicit), ("double", AxisType.Explicit), ("double", AxisType.Auto)]
)
def test_sharding_changes_no_token(name, kind, spec, has_keys, request):
    draw = on(request.getfixturevalue(name))
    mesh = jax.make_mesh((2, 4), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))
    key = jax.random.split(KEY, len(LOGITS)) if has_keys else KEY
    function = jax.jit(lambda key, logits, top_p: draw(key, logits, top_p=top_p, top_k=900).tokens)
    wanted = function(key, LOGITS, MIXED["top_p"])
    with jax.set_mesh(mesh):
        specs = [NamedSharding(mesh, own) for own in (P("x") if has_keys else P(), spec, P("x"))]
        inputs = jax.device_put([key, LOGITS, MIXED["top_p"]], specs)
        np.testing.assert_array_equal(function(*inputs), wanted)
        text = function.lower(*inputs).compile().as_text()
    assert any(word in text for word in ("all-gather", "all-reduce", "all-to-all", "permute")) == (spec != P("x"))


@pytest.mark.parametrize("name", ["xla", "double"])
@pytest.mark.parametrize("kind", [kind for kind in REQUESTS if kind != "greedy"])
def test_the_kept_set_is_that_of_transformers(name, kind, request):
    """The logits are close enough for every kept token to be drawn."""
    torch, warpers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    row, given = data.normal((48,)), sampling.UNFILTERED | REQUESTS[kind]
    given |= {"top_k": given["top_k"] and 20 + given["top_k"] % 23, "min_p": 10 * given["min_p"]}
    steps = [
        warpers.TemperatureLogitsWarper(given["temperature"]),
        warpers.TopKLogitsWarper(given["top_k"] or len(row)),
        warpers.TopPLogitsWarper(given["top_p"]),
        warpers.MinPLogitsWarper(given["min_p"]),
    ]
    kept = warpers.LogitsProcessorList(steps)(None, torch.tensor(row[None]))[0].isfinite()
    tokens = draw_often(request.getfixturevalue(name), row, 10_000, **given)
    assert np.unique(tokens).tolist() == kept.nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"key": 0}, TypeError, "key must come from jax.random.key or PRNGKey, got int32"),
        ({"key": LOGITS, "logits": KEY}, TypeError, "key must come from"),
        ({"key": jax.random.split(KEY, 3)}, ValueError, r"key must be a scalar, or .* \(4,\).* got \(3,\)"),
        ({"logits": np.zeros((4, 9), int)}, TypeError, "logits must hold floating-point numbers, got int32"),
        ({"logits": np.zeros((4, 0))}, ValueError, r"n at least 1, got shape \(4, 0\)"),
        ({"logits": 1.0}, ValueError, r"logits must be \[..., n\]"),
        ({"temperature": float("nan")}, ValueError, "temperature must not be NaN"),
        ({"temperature": None}, TypeError, "temperature must be a JAX or NumPy array, got NoneType"),
        ({"temperature": np.ones((4, 1))}, ValueError, r"temperature must be a scalar, .* got \(4, 1\)"),
        ({"top_k": 5.0}, TypeError, "top_k must be an integer, got 5.0"),
        ({"top_k": np.ones(4)}, TypeError, "top_k must hold integers, got float32"),
        ({"top_p": True}, TypeError, "top_p must be a real number, got True"),
        ({"top_p": "0.9"}, TypeError, "top_p must be a JAX or NumPy array, got str"),
        ({"min_p": np.float32("nan")}, ValueError, "min_p must not be NaN"),
        ({"min_p": jnp.ones(4, "complex64")}, TypeError, "min_p must hold real numbers, got complex64"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jk.sample(**{"key": KEY, "logits": np.zeros((4, 9), "float32")} | arguments)


def test_a_requests_tokens_do_not_depend_on_its_place(backend):
    logits, keys = jnp.zeros((3, 8, 1000)), jax.random.split(jax.random.key(0), (3, 1))
    together, alone = (
        jk.sample(keys[rows], logits[rows], implementation=backend.implementation).tokens
        for rows in (slice(None), slice(2, None))
    )
    np.testing.assert_array_equal(together[2], alone[0])
    assert len(np.unique(together)) > 20
