"""jk.top_k against NumPy. tests/kernels/test_top_k.py forces each of the algorithms in turn."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from tests.support import data, oracle


def check(backend, x, k, **options):
    oracle.assert_selects(
        jk.top_k(x, k, implementation=backend.implementation, **options), oracle.top_k(x, k, **options)
    )


@pytest.mark.parametrize("dtype", data.TOP_K_DTYPES)
@pytest.mark.parametrize(
    ("n", "k", "largest"), [(1, 1, True), (5000, 1, False), (33, 3, False), (33, 33, True), (50257, 50, True)]
)
def test_hard_cases(backend, dtype, n, k, largest):
    x = data.awkward_rows(n, dtype)
    check(backend, x, k, largest=largest)
    stale, lengths = data.with_lengths(x, k)
    check(backend, stale, k, largest=largest, lengths=lengths, fill_index=n)


def test_is_stable_is_taken_as_in_lax():
    assert [jk.top_k(jnp.ones(3), 2, is_stable=flag)[1].tolist() for flag in (True, False)] == [[0, 1]] * 2


def test_too_many_rows_for_the_kernels():
    x = jax.ShapeDtypeStruct((2**32 + 5, 2), "bfloat16")
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31 rows, and there are 4294967301"):
        jk.precompile(lambda x: jk.top_k(x, 1, implementation="cute"), x)


def test_a_crowded_bin_with_large_k(backend):
    check(backend, data.awkward_rows(131072, "float32"), 2048)


@pytest.mark.parametrize("seed", range(20))
def test_any_rank_axis_and_lengths(backend, seed):
    """Not by hypothesis, so that the host that precompiles draws the same shapes as the one with the GPU."""
    draw = random.Random(seed)
    shape = tuple(draw.randint(0, 9) for _ in range(draw.randint(1, 4)))
    axis, dtype = draw.randrange(-len(shape), len(shape)), draw.choice(["float32", "float16"])
    rows = [draw.choice([1, size]) for size in np.delete(shape, axis)]
    lengths = draw.choice([None, np.random.default_rng(seed).integers(-1, 11, rows)])
    x = data.awkward("specials", shape, dtype) if all(shape) else np.zeros(shape, dtype)
    check(backend, x, draw.randint(0, shape[axis]), axis=axis, lengths=lengths, largest=draw.random() < 0.5)


@pytest.mark.parametrize(("rows", "n", "k"), [(3, 500, 40), (300, 20_000, 2000), (2, 20_000, 15_000)])
def test_unsorted_is_the_same_set_and_repeats(backend, rows, n, k):
    x, lengths = data.with_lengths(data.awkward("ties at the cut", (rows, n), "bfloat16"), k)
    select = functools.partial(jk.top_k, x, k, sorted=False, lengths=lengths, implementation=backend.implementation)
    oracle.assert_selects_in_any_order(got := select(), oracle.top_k(x, k, lengths=lengths))
    oracle.assert_selects(select(), list(map(np.asarray, got)))


def test_lengths_beyond_int32_do_not_wrap(backend):
    x = data.normal((2, 9))
    check(backend, x, 3, lengths=np.array([2**32 + 1, -(2**32) + 2]))
    check(backend, x, 3, lengths=jnp.array([2**32 - 1, 2], jnp.uint32))
    check(backend, x, 3, lengths=2)


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint64", "int8", "uint8", "uint16", "bool", "float8_e5m2"])
@pytest.mark.parametrize("largest", [True, False])
def test_dtypes_without_a_kernel(dtype, largest):
    x, lengths = data.normal((3, 40)) > 0 if dtype == "bool" else data.normal((3, 40), dtype), np.array([2, 40, 9])
    with jax.enable_x64():
        oracle.assert_selects(
            jk.top_k(x, 5, largest=largest, lengths=lengths), oracle.top_k(x, 5, -1, largest, lengths)
        )


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz", "float8_e8m0fnu"])
@pytest.mark.parametrize("largest", [True, False])
def test_fp8_with_one_nan(dtype, largest):
    """That NaN has the bits of -0, or in e8m0, which has no sign, the highest bits."""
    x = np.arange(256, dtype=np.uint8).view(dtype)
    wide = np.nan_to_num(oracle.wide(x), nan=np.inf if dtype == "float8_e8m0fnu" else -np.inf)
    order = np.argsort(-wide if largest else wide).astype(np.int32)
    oracle.assert_selects(jk.top_k(x, 256, largest=largest), (x[order], order))
    filler = oracle.wide(jk.top_k(x, 1, largest=largest, lengths=0)[0])
    assert filler == (np.nanmin if largest else np.nanmax)(oracle.wide(x))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("n", "k"), [(6000, 5999), (50257, 8000), (300_001, 300_001)])
def test_any_k(backend, dtype, n, k):
    x = data.awkward_rows(n, dtype)
    check(backend, x, k)
    stale, lengths = data.with_lengths(x, k)
    check(backend, stale, k, lengths=lengths, largest=False)


@pytest.mark.parametrize("shape", [(33_000, 66_000), (2, 2**31 - 1), (17_000_000, 128)], ids=str)
def test_more_than_2_to_the_31_elements(gpu, shape):
    select = functools.partial(jk.top_k, k=3, implementation="cute")
    gpu.needs(select, jax.ShapeDtypeStruct(shape, "bfloat16")).or_skip()
    places = np.array([shape[1] - 1, 5, shape[1] // 2], np.int32)
    x = np.zeros(shape, "bfloat16")
    x[-1, places] = [3, 2, 1]
    values, indices = map(np.asarray, select(x))
    assert (values[-1].tolist(), indices[-1].tolist()) == ([3, 2, 1], places.tolist())
    assert indices[-2].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"k": 10}, ValueError, "k must be from 0 .* 9, got 10"),
        ({"k": -1}, ValueError, "got -1"),
        ({"k": 2.0}, TypeError, "k must be an integer .* 2.0"),
        ({"axis": 2}, ValueError, "axis must be from -2 to 1 .* got 2"),
        ({"x": 1.0}, ValueError, "x must have at least one dimension"),
        ({"x": [1.0, 2.0]}, TypeError, "x must be a JAX or NumPy array, got list"),
        ({"x": np.zeros(4, "complex64")}, TypeError, "complex64"),
        ({"largest": "no"}, TypeError, "largest .* 'no'"),
        ({"lengths": np.zeros(4)}, TypeError, "lengths must hold integers, got float32"),
        ({"lengths": np.zeros((4, 1), int)}, ValueError, r"lengths .* \(4,\).* got \(4, 1\)"),
        ({"fill_index": 2**31}, ValueError, "fill_index .* 2147483648"),
        ({"implementation": "cuda"}, ValueError, "implementation .* 'cuda'"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jk.top_k(**{"x": np.zeros((4, 9), "float32"), "k": 2} | arguments)
