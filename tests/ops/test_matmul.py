import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from tests.support import data, oracle


def check(backend, a, b, dtype=None, **options):
    """Against float64, and no further from it than 1.5 times as far as XLA is."""
    multiply = functools.partial(jk.matmul, a, b, preferred_element_type=dtype, **options)
    got, wanted = multiply(implementation=backend.implementation), oracle.matmul(a, b, **options)
    oracle.assert_rounded_once(got, wanted, 1e-3 if a.itemsize == b.itemsize == 1 else 1e-5)
    if got.size > 100:
        # In float32 both errors are a few roundings, and their ratio is chance.
        assert oracle.error(got, wanted) <= max(1.5 * oracle.error(multiply(implementation="xla"), wanted), 3e-7)
    return got


def matrix(rows, columns, transposed, dtype="bfloat16", batch=(), seed=0):
    return data.normal((*batch, *((columns, rows) if transposed else (rows, columns))), dtype, seed)


@pytest.mark.parametrize(("transpose_a", "transpose_b"), [*itertools.product([False, True], repeat=2)])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 50257, 100), (37, 72, 100), (0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_unaligned_and_empty(backend, m, n, k, transpose_a, transpose_b):
    a, b = matrix(m, k, transpose_a), matrix(k, n, transpose_b, seed=1)
    check(backend, a, b, transpose_a=transpose_a, transpose_b=transpose_b, bias=data.normal((n,)))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((24,), (24,)),
        ((24,), (3, 24, 16)),
        ((2, 5, 24), (24,)),
        ((2, 3, 5, 24), (24, 16)),
        ((2, 1, 5, 24), (3, 24, 16)),
        ((2, 3, 5, 24), (2, 1, 24, 16)),
        ((70_000, 2, 8), (70_000, 8, 8)),
    ],
    ids=str,
)
def test_batches_and_vectors(backend, a, b):
    check(backend, data.normal(a, "float16"), data.normal(b, "float16", 1))


@pytest.mark.parametrize("seed", range(16))
def test_any_shape_layout_and_epilogue(backend, seed):
    """Not by hypothesis, so that the host that precompiles draws the same shapes as the one with the GPU."""
    draw = random.Random(seed)
    m, n, k = (draw.randint(1, most) for most in (300, 300, 600))
    flags = {name: draw.random() < 0.5 for name in ("transpose_a", "transpose_b")}
    dtype, batch = draw.choice(["bfloat16", "float16"]), draw.choice([(), (2,)])
    shapes = {"bias": [(n,)], "a_scale": [(), (m, 1), (*batch, m, 1)], "b_scale": [(), (n,), (1, n)]}
    vectors = {name: data.normal(draw.choice(shapes[name])) for name in shapes if draw.random() < 0.5}
    a, b = matrix(m, k, flags["transpose_a"], dtype, batch), matrix(k, n, flags["transpose_b"], dtype, seed=1)
    activation, out_dtype = draw.choice(list(oracle.ACTIVATIONS)), draw.choice([None, "bfloat16", "float32"])
    check(backend, a, b, out_dtype, activation=activation, **flags, **vectors)


def test_long_sums_in_float32(backend):
    check(backend, matrix(24, 8192, False), matrix(8192, 512, False, seed=1), "float32")


@pytest.mark.parametrize(
    "dtypes", [("float8_e4m3fn",) * 2, ("float8_e5m2", "float8_e4m3fn"), ("bfloat16", "float8_e4m3fn")], ids=str
)
@pytest.mark.parametrize("transpose_b", [False, True])
def test_fp8_with_scales(backend, dtypes, transpose_b):
    a, b = matrix(96, 1000, False, dtypes[0]), matrix(1000, 80, transpose_b, dtypes[1], seed=1)
    got = check(backend, a, b, transpose_b=transpose_b, a_scale=data.normal((96, 1)), b_scale=0.3)
    assert got.dtype == jnp.bfloat16


def test_vectors_are_not_rounded_to_the_operands(backend):
    a, bias = np.ones((8, 256), "bfloat16"), np.full(8, -255.75, "float32")
    got = check(backend, a, a.T, bias=bias)
    assert (got.dtype, got[0, 0]) == (jnp.bfloat16, 0.25)


@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize(("shape", "n"), [((2, 70, 96), 200), ((100,), 33)])
def test_gated(backend, shape, n, transpose_w):
    x, gate, up = data.normal(shape, "bfloat16"), *(matrix(shape[-1], n, transpose_w, seed=seed) for seed in (1, 2))
    got = jk.gated_matmul(x, gate, up, transpose_w=transpose_w, implementation=backend.implementation)
    oracle.assert_rounded_once(got, oracle.matmul(x, gate, up=up, transpose_b=transpose_w, activation="silu"), 1e-5)


def test_more_than_2_to_the_31_results(gpu):
    multiply = functools.partial(jk.matmul, implementation="cute")
    gpu.needs(multiply, *(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(65544, 64), (64, 32768)])).or_skip()
    a, b = matrix(65544, 64, False), matrix(64, 32768, False)
    oracle.assert_rounded_once(np.asarray(multiply(a, b)[-16:]), oracle.matmul(a[-16:], b))


@pytest.mark.parametrize(
    ("a", "b", "out"),
    [("float32", "float32", "float32"), ("bfloat16", "float32", "float32"), ("bfloat16", "float16", "float32")],
)
def test_dtypes_without_a_kernel(a, b, out):
    a, b, bias = matrix(9, 40, False, a), matrix(40, 7, False, b), data.normal((7,))
    got = jk.matmul(a, b, bias=bias, activation="gelu_exact", precision="highest")
    assert got.dtype == out
    oracle.assert_rounded_once(got, oracle.matmul(a, b, bias=bias, activation="gelu_exact"))


def test_integers_and_float64_keep_their_precision():
    a = np.arange(12, dtype=np.int32).reshape(3, 4) * 1001
    np.testing.assert_array_equal(jk.matmul(a, a.T), a @ a.T, strict=True)
    with jax.enable_x64():
        x = data.normal((5, 30), "float64") / 3
        assert oracle.error(jk.matmul(x, x.T, a_scale=0.1), x @ x.T * 0.1) < 1e-14


def test_precision_follows_the_setting_at_the_call():
    def multiply(x):
        with jax.default_matmul_precision("highest"):
            return jk.matmul(x, x)

    assert "HIGHEST" in jax.jit(multiply).lower(jnp.ones((4, 4))).as_text()
    assert "HIGHEST" not in jax.jit(lambda x: jk.matmul(x, x)).lower(jnp.ones((4, 4))).as_text()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"b": np.zeros((5, 6))}, ValueError, "contracted dimension, got 4 and 5"),
        ({"a": np.zeros((2, 3, 4)), "b": np.zeros((3, 4, 6))}, ValueError, "batch dimensions"),
        ({"a": 2.0}, ValueError, "a must have at least one dimension"),
        ({"activation": "gelu"}, ValueError, "'gelu_tanh' .* 'gelu_exact'"),
        ({"activation": "tanh"}, ValueError, "activation .* 'tanh'"),
        ({"bias": np.zeros((1, 6))}, ValueError, r"bias must be \[n\] .* \(1, 6\)"),
        ({"a_scale": np.zeros(3)}, ValueError, r"a_scale .* \(3,\)"),
        ({"a_scale": np.zeros((2, 3, 1))}, ValueError, r"a_scale .* \(2, 3, 1\)"),
        ({"b_scale": np.zeros((6, 1))}, ValueError, r"b_scale .* \(6, 1\)"),
        ({"precision": "best"}, ValueError, "precision .* 'best'"),
        ({"preferred_element_type": "half-ish"}, TypeError, "preferred_element_type .* 'half-ish'"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jk.matmul(**{"a": np.zeros((3, 4)), "b": np.zeros((4, 6))} | arguments)


def test_gated_weights_must_match():
    with pytest.raises(ValueError, match=r"w_up .* \(4, 6\), got \(4, 5\)"):
        jk.gated_matmul(np.zeros(4), np.zeros((4, 6)), np.zeros((4, 5)))
