"""Functions as activations and gatings, in JAX."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels.expressions.text import from_text, to_text
from tests.support import data, functions, oracle, processes, random_functions

NN = [
    *("relu", "relu6", "sigmoid", "softplus", "soft_sign", "silu", "log_sigmoid", "leaky_relu", "hard_sigmoid"),
    *("hard_silu", "hard_tanh", "elu", "celu", "selu", "gelu", "mish", "squareplus", "sparse_plus", "sparse_sigmoid"),
    *("tanh", "identity"),
]
FUNCTIONS = {name: getattr(jax.nn, name) for name in NN} | {
    "gelu exactly": functools.partial(jax.nn.gelu, approximate=False),
    "log1mexp": lambda x: jax.nn.log1mexp(abs(x) + 0.5),
    "softplus of a product": lambda x: jax.nn.softplus(3.3 * x),
}
# Numbers that bfloat16 holds exactly: zero, the kinks, and both signs of every magnitude from 1e-9 to 1e9.
_MAGNITUDES = np.concatenate([np.arange(192) / 16, 2.0 ** np.arange(-32, 32), 1.375 * 2.0 ** np.arange(-32, 32)])
ARGUMENTS = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).reshape(-1, 64)


def matmul_of(backend, function, x):
    """The function of an array, as the epilogue of its product with the identity."""
    options = {"preferred_element_type": "float32", "implementation": backend.implementation}
    return jk.matmul(x, jnp.eye(64, dtype=x.dtype), activation=function, **options)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jax_nn_is_as_close_to_float64_as_unfused_at_any_argument(backend, name):
    function, x = FUNCTIONS[name], jnp.asarray(ARGUMENTS, "bfloat16")
    assert isinstance(jk.elementwise(function).activation, str)
    wanted, _ = functions.value_and_gradients(function, [x], x)
    ours, unfused = jax.jit(lambda x: (matmul_of(backend, function, x), function(x.astype("float32"))))(x)
    # A step may be exact at a neighbouring argument, which an exponential's tail magnifies.
    allowed = 2 * np.abs(unfused - wanted) + 2**-21 * np.abs(wanted) * np.clip(np.abs(ARGUMENTS), 1, 90) + 1e-35
    cancels = 2**-22 * np.abs(ARGUMENTS) * (name in ("gelu", "squareplus", "hard_silu")) + 2**-23 * ("hard" in name)
    assert (np.abs(ours - wanted) <= allowed + cancels).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_derivative_is_jaxs_own_at_the_kinks_too(name):
    function, x = FUNCTIONS[name], jnp.asarray(ARGUMENTS, "float32")
    ours, theirs = jax.jit(
        lambda x: [jax.grad(lambda x, f=f: f(x).sum())(x) for f in (jk.elementwise(function), function)]
    )(x)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=5e-6)


def gated_layer(first, second, x, w_gate, w_up, w_down):
    return second(first(x, w_gate, w_up), w_down)


@pytest.mark.parametrize("seed", range(random_functions.COUNT))
def test_random_functions_and_their_gradients(backend, seed):
    """The pre-activations are exact in bfloat16, so no rounding moves one across a jump."""
    gating = random_functions.random_function(seed, random_functions.JAX)
    x, g = (data.normal((130, 128), "bfloat16", seed=seed + i) for i in range(2))
    identity = np.eye(128, dtype="bfloat16")
    first = functools.partial(jk.gated_matmul, gating=gating, implementation=backend.implementation)
    second = functools.partial(jk.matmul, implementation=backend.implementation)

    def both(x, g):
        out, pull_back = jax.vjp(
            lambda x: gated_layer(first, second, x, identity[:, :64], identity[:, 64:], identity[:64]), x
        )
        return out[:, :64], pull_back(g)[0]

    value, gradients = functions.value_and_gradients(gating, np.split(x, 2, 1), g[:, :64])
    for got, wanted in zip(jax.jit(both)(x, g), (value, np.concatenate(gradients, 1)), strict=True):
        np.testing.assert_allclose(oracle.wide(got), wanted, rtol=2**-8, atol=2e-5)
    text = jk.elementwise(gating).activation
    assert to_text(from_text(text)) == text


@jax.custom_vjp
def _reversed_gradient(x):
    return x


_reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-2 * g,))


@jax.custom_vjp
def _clipped_gradient(x):
    return x


_clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1, 1),))


def _straight_through(x):
    return x + jax.lax.stop_gradient(jnp.round(x) - x)


def slopes(activation, scale=1.0):
    x = jnp.array([[0.25, 1.75]])
    return jax.grad(lambda x: scale * jk.matmul(x, jnp.eye(2), activation=activation).sum())(x)[0].tolist()


def test_custom_derivatives_are_kept():
    assert slopes(_reversed_gradient) == [-2, -2]
    assert slopes(_straight_through) == [1, 1]
    assert slopes(jnp.round) == [0, 0]
    with pytest.warns(jk.FallbackWarning, match="a custom derivative that is not linear"):
        assert slopes(_clipped_gradient, 5.0) == [1, 1]


def test_a_second_derivative_keeps_the_custom_first_one():
    def loss(x):
        return (
            jk.gated_matmul(x, jnp.ones((1, 1)), jnp.ones((1, 1)), gating=lambda g, u: _straight_through(g)).sum() ** 2
        )

    assert jax.hessian(loss)(jnp.array([1.3])).tolist() == [[2]]


def kernels_of(**options):
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(256, 64), (64, 128)])
    explanation = jk.explain(lambda x, w: jk.gated_matmul(x, w, w, **options), x, w, target="h100")
    return [choice.launch.spec for choice in explanation.choices()]


def test_equal_functions_share_a_kernel_and_others_do_not():
    def clamped(limit):
        return lambda gate, up: jnp.minimum(gate, limit) * up

    (kernel,) = kernels_of(gating=clamped(7))
    assert kernels_of(gating=lambda g, u: (jnp.tanh(g), 1 * u * g.clip(max=np.float32(7)))[1]) == [kernel]
    assert kernels_of(activation=lambda x: jnp.minimum(7.0, x)) == [kernel]
    assert kernels_of(gating=jk.elementwise(clamped(7))) == [kernel]
    assert kernels_of(gating=clamped(7.000001)) != [kernel]
    assert jk.elementwise(clamped(7)) == jk.elementwise(clamped(7.0)) != jk.elementwise(clamped(6))


def test_a_bare_function_follows_a_changed_constant_and_an_elementwise_does_not(backend):
    limit, x = [2.0], jnp.full((8, 64), 5, "bfloat16")

    def capped(x):
        return jnp.minimum(x, limit[0])

    frozen = jk.elementwise(capped)
    assert matmul_of(backend, capped, x)[0, 0] == 2
    limit[0] = 3.0
    assert (matmul_of(backend, capped, x)[0, 0], matmul_of(backend, frozen, x)[0, 0], frozen(x)[0, 0]) == (3, 2, 2)


@pytest.mark.parametrize(
    ("alias", "name"),
    [("swish", "silu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("gelu_new", "gelu_tanh"), ("linear", None)],
)
def test_transformers_names(alias, name):
    assert kernels_of(activation=alias) == kernels_of(activation=name) != kernels_of(activation="relu")


def test_relu2(backend):
    x = data.normal((8, 64), "bfloat16")
    out, pull_back = jax.vjp(functools.partial(matmul_of, backend, "relu2"), x)
    np.testing.assert_allclose(out, oracle.wide(x).clip(0) ** 2, rtol=1e-6)
    np.testing.assert_array_equal(oracle.wide(pull_back(jnp.ones_like(out))[0]), 2 * oracle.wide(x).clip(0))


UNCOMPILED = {
    "its step sin": jnp.sin,
    "its step convert_element_type in bfloat16": lambda x: x.astype("bfloat16") * 3,
    "its step convert_element_type in int32": lambda x: x.astype("int32") // 2,
    "an array that it closes over": lambda x: jnp.array([3.0, 5.0])[(x > 0).astype("int32")],
    "steps with those of its derivative, where the limit is 256": lambda x: functools.reduce(
        lambda x, _: jnp.tanh(x) + 0.5, range(100), x
    ),
}


@pytest.mark.parametrize("words", UNCOMPILED)
def test_a_step_that_cannot_be_compiled_gives_the_right_result_and_a_warning(double, words):
    x = data.normal((8, 64), "bfloat16") * 4
    with pytest.warns(jk.FallbackWarning, match=words):
        out = matmul_of(double, UNCOMPILED[words], x.astype("bfloat16"))
    np.testing.assert_allclose(out, UNCOMPILED[words](jnp.asarray(x, "bfloat16").astype("float32")), rtol=1e-6)


def test_a_traced_value_that_a_function_closes_over_gets_its_gradient():
    def loss(slope):
        x = jnp.array([[-2.0, 3.0]])
        return jk.gated_matmul(x, jnp.eye(2), jnp.eye(2), activation=lambda x: jnp.where(x > 0, x, slope * x)).sum()

    with pytest.warns(jk.FallbackWarning, match="an array that it closes over"):
        assert jax.jit(jax.grad(loss))(0.1) == 4


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.softmax,
        jax.nn.standardize,
        lambda x: x[::-1],
        lambda x: jnp.sin(x).cumsum(-1),
        lambda x: x - x[0],
        lambda x: x.T.reshape(x.shape),
        lambda x: jnp.sort(x),
        lambda x: jnp.roll(x, 1),
        lambda x: x.sum(),
        lambda x: jnp.float32(1),
    ],
)
def test_a_function_that_mixes_entries_is_refused(function):
    with pytest.raises(ValueError, match="activation must work entry by entry"):
        jk.matmul(jnp.eye(3), jnp.eye(3), activation=function)


def test_wrong_functions():
    x = jnp.eye(5)
    with pytest.raises(TypeError, match="activation must return one array, got tuple"):
        jk.matmul(x, x, activation=lambda x: (x, x))
    with pytest.raises(TypeError, match="gating was called with two float32 arrays"):
        jk.gated_matmul(x, x, x, gating=jax.nn.silu)
    with pytest.raises((TypeError, ValueError), match="It must work entry by entry, on arrays of any shape"):
        jk.matmul(x, x, activation=lambda y: y * jnp.ones(5))
    with pytest.raises(TypeError, match="activation must be a function of one array, and this one takes 2"):
        jk.matmul(x, x, activation=jk.elementwise(lambda gate, up: gate * up))
    with pytest.raises(TypeError, match="function must be a function of one array or of two, got 'silu'"):
        jk.elementwise("silu")
    with pytest.raises(ValueError, match="one of relu, silu, gelu_tanh, gelu_exact, relu2, or a function, got 3"):
        jk.matmul(x, x, activation=3)


@pytest.mark.parametrize("text", ["v2;x;x", "v1;x;exec(x);t0", "v1;x;add(x);t0", "v1;x;t5", "v1;x;add(x,y);t0"])
def test_a_text_of_another_version_or_form_is_refused(text):
    with pytest.raises(ValueError, match="expression"):
        from_text(text)


def test_the_compilers_process_imports_none_of_the_users_code(compiler, cache_dir, tmp_path):
    module = f"open({str(tmp_path / 'imports')!r}, 'a').write('once')\ndef capped(x): return x.clip(max=1.25)\n"
    (tmp_path / "mine.py").write_text(module)
    program = """
import jax, jax_kernels as jk, mine
x = jax.ShapeDtypeStruct((64, 64), "bfloat16")
print(jk.precompile(lambda x: jk.matmul(x, x, activation=mine.capped), x, target="h100"))
"""
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert "1 compiled" in processes.python(program, PYTHONPATH=path)
    assert (tmp_path / "imports").read_text() == "once"
