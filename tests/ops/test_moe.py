import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from tests.support import layers, oracle
from tests.support.layers import HARD_CASES, routing


def with_gradients(moe, given, g=None):
    def both(x, experts, weights, w_in, w_out, g):
        out, pull_back = jax.vjp(lambda x, *others: moe(x, experts, *others), x, weights, w_in, w_out)
        return out, *pull_back(g)

    return jax.jit(both)(*given, layers.cotangent(given) if g is None else g)


def on(backend, **options):
    return functools.partial(jk.moe, implementation=backend.implementation, **options)


def check(moe, given, activation="silu"):
    got = with_gradients(moe, given)
    assert [x.dtype for x in got] == [x.dtype for x in (given.x, given.x, *given[2:])]
    layers.assert_near(got, layers.exact(given, layers.cotangent(given), activation), given.x.dtype)
    np.testing.assert_array_equal(jax.jit(moe)(*given), got[0])


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases(backend, case):
    check(on(backend), layers.layer(*HARD_CASES[case]))


@pytest.mark.parametrize(("d", "n"), [(72, 136), (37, 13), (24, 1)])
@pytest.mark.parametrize(("is_pair", "transposed"), [(False, False), (False, True), (True, False), (True, True)])
def test_layouts_and_sizes(backend, d, n, is_pair, transposed):
    def moe(x, experts, weights, w_in, w_out):
        matrices = tuple(jnp.split(w_in, 2, 2)) if is_pair else w_in, w_out
        matrices = jax.tree.map(lambda w: w.mT if transposed else w, matrices)
        return on(backend, transpose_w=transposed)(x, experts, weights, *matrices)

    check(moe, layers.layer(routing(20, 3, 4), 4, d, n))


def test_aligned_matrices_are_read_in_place():
    given = layers.layer(routing(20, 3, 4), 4)
    gradient = jax.grad(lambda *inputs: jk.moe(*inputs).astype(jnp.float32).sum(), (0, 2, 3, 4))
    assert not any(decision.copies for decision in jk.explain(gradient, *given, target="h100"))
    assert "w_out (padded)" in str(jk.explain(jk.moe, *layers.layer(given.experts, 4, n=20), target="h100"))


@pytest.mark.parametrize(("activation", "k"), [(None, 1), ("relu", 11), ("gelu_tanh", 2), ("gelu_exact", 5)])
def test_float16_with_each_activation(backend, activation, k):
    given = layers.layer(routing(60 // k, k, 4), 4, dtype="float16")
    check(on(backend, activation=activation), given._replace(weights=given.weights.astype("float16")), activation)


def test_float32_takes_the_plain_version():
    given = layers.layer(*HARD_CASES["experts of -1 and E"], dtype="float32")
    check(functools.partial(jk.moe, precision="highest"), given)
    with jk.target("h100"):
        assert "all in bfloat16 or all in float16" in str(jk.explain(jk.moe, *given))
    mixed = given._replace(x=given.x.astype("bfloat16"))
    check(jk.moe, mixed)


@pytest.mark.parametrize("name", ["w_in", "w_out"])
def test_a_matrix_in_float64(name):
    given = layers.layer(routing(20, 2, 4), 4, dtype="float32")
    with jax.enable_x64():
        check(jk.moe, given._replace(**{name: getattr(given, name).astype("float64")}))


def test_as_close_to_float64_as_the_unfused_layer(backend):
    def unfused(x, experts, weights, w_in, w_out):
        """As users write it, with every array in x's dtype."""
        order, sizes = jnp.argsort(experts.reshape(-1)), jnp.bincount(experts.reshape(-1), length=len(w_in))
        multiply = functools.partial(jk.ragged_dot, group_sizes=sizes, implementation="xla")
        gate, up = jnp.split(multiply(x[order // experts.shape[1]], w_in).astype(jnp.float32), 2, 1)
        results = multiply((jax.nn.silu(gate) * up).astype(x.dtype), w_out)[jnp.argsort(order)]
        return (results.reshape(*experts.shape, -1) * weights[..., None]).sum(1).astype(x.dtype)

    given = layers.layer(routing(512, 4, 8), 8, d=256, n=192)
    wanted = layers.exact(given, layers.cotangent(given))
    ours, theirs = (list(map(oracle.error, with_gradients(f, given), wanted)) for f in (on(backend), unfused))
    assert all(mine <= 1.05 * other for mine, other in zip(ours, theirs, strict=True)), (ours, theirs)


@pytest.mark.parametrize(
    ("tokens", "k", "groups", "d", "n"), [(0, 2, 3, 8, 8), (4, 0, 3, 8, 8), (4, 2, 0, 8, 8), (4, 2, 3, 8, 0)]
)
def test_empty(backend, tokens, k, groups, d, n):
    shapes = (tokens, d), (tokens, k), (groups, d, 2 * n), (groups, n, d)
    x, *others = (np.ones(shape, "bfloat16") for shape in shapes)
    got = with_gradients(on(backend), layers.Layer(x, np.zeros((tokens, k), np.int32), *others))
    assert [each.shape for each in got] == [shapes[0], *shapes]
    assert not any(np.asarray(each).any() for each in got)


def test_nan_reaches_no_other_token_or_expert(backend):
    clean = layers.layer(np.array([[0, 2], [2, 3], [4, -1], [3, 0]] * 5 + [[5, 5]]), 6)
    given, g = layers.Layer(*map(np.copy, clean)), layers.cotangent(clean)
    wanted = layers.exact(clean, g)
    given.w_in[1] = given.w_out[1] = given.weights[2, 1] = given.x[-1] = g[-1] = np.nan
    got = with_gradients(on(backend), given, g)
    assert np.isnan(oracle.wide(got[0][-1])).all()
    layers.assert_near([x[:-1] for x in got], [x[:-1] for x in wanted], "bfloat16")


def test_nan_reaches_no_other_member_of_a_vmap(backend):
    given = layers.layer(routing(20, 3, 6) - 1, 4)
    both = [np.stack([x, x if x is given.experts else x * np.nan]).astype(x.dtype) for x in given]
    g = np.stack([layers.cotangent(given)] * 2)
    got = with_gradients(jax.vmap(on(backend)), layers.Layer(*both), g)
    layers.assert_near([x[0] for x in got], layers.exact(given, g[0]), "bfloat16")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32"])
def test_leading_axes_and_any_integers(backend, dtype):
    given = layers.layer(routing(24, 2, 250), 300)
    wanted = layers.exact(given, layers.cotangent(given))

    def moe(x, experts, weights, *matrices):
        tokens = (each.reshape(2, 3, 4, -1) for each in (x, experts.astype(dtype), weights))
        return on(backend)(*tokens, *matrices).reshape(x.shape)

    layers.assert_near(with_gradients(moe, given), wanted, "bfloat16")
    layers.assert_near([on(backend)(*(x[0] for x in given[:3]), *given[3:])], [wanted[0][0]], "bfloat16")


def types(tokens, k, groups, d, n, dtype):
    shapes = (tokens, d), (tokens, k), (tokens, k), (groups, d, 2 * n), (groups, n, d)
    return list(map(jax.ShapeDtypeStruct, shapes, (dtype, "int32", "float32", dtype, dtype)))


def test_the_backward_pass_keeps_only_the_pre_activations_beside_the_operands():
    inputs = types(8192, 8, 128, 2048, 768, "bfloat16")
    saved = jax.tree.leaves(jax.eval_shape(lambda *inputs: jax.vjp(jk.moe, *inputs)[1], *inputs))
    kept = sorted((x.shape, x.dtype.name) for x in saved)
    assert kept == sorted([((8192, 8, 768), "bfloat16")] * 2 + [(x.shape, x.dtype.name) for x in inputs])


def test_the_plain_versions_memory_does_not_follow_the_experts(on_cpu):
    def scratch(groups):
        gradient = jax.grad(lambda *inputs: jk.moe(*inputs, implementation="xla").sum(), (0, 2, 3, 4))
        compiled = jax.jit(gradient).lower(*types(16384, 2, groups, 128, 64, "float32")).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(512) < 2 * scratch(8) < 30 * 16384 * 2 * 128 * 4


def test_past_the_most_experts_the_plain_version_serves():
    assert "up to 8192 experts" in str(jk.explain(jk.moe, *types(64, 2, 8193, 8, 8, "bfloat16"), target="h100"))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"x": np.zeros((3, 8), int)}, TypeError, "x must hold real floating-point numbers"),
        ({"x": 1.0}, ValueError, r"x must be \[..., d\]"),
        ({"experts": np.zeros((3, 2))}, TypeError, "experts must hold integers"),
        ({"experts": np.zeros((4, 2), int)}, ValueError, r"leading shape \(3,\), got shape \(4, 2\)"),
        ({"weights": np.zeros(3)}, ValueError, r"weights must have the shape of experts, \(3, 2\)"),
        ({"w_in": np.zeros((4, 8, 6))}, ValueError, r"w_in must be \[E, d, 2n\] = \(4, 8, 12\)"),
        ({"w_in": [np.zeros((4, 8, 6))] * 3}, ValueError, "a pair of arrays .* 3 items"),
        ({"w_in": (np.zeros((4, 8, 6)), np.zeros((4, 8, 5)))}, ValueError, r"w_in\[1\] must be \[E, d, n\]"),
        ({"w_in": (np.zeros((4, 8, 6)), np.zeros((4, 8, 6), "float16"))}, TypeError, "the dtype of w_in"),
        ({"transpose_w": True}, ValueError, r"w_out must be \[E, d, n\] with transpose_w"),
        ({"activation": "gelu"}, ValueError, "ambiguous"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jk.moe(**layers.layer(routing(3, 2, 4), 4, 8, 6)._asdict() | arguments)
