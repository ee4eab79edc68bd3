import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kernels as jk
from tests.kernels.test_ragged import SIZES, M
from tests.support import data, oracle


@pytest.mark.parametrize("case", SIZES)
def test_hard_cases_forward_and_backward(backend, case):
    sizes, transpose = np.array(SIZES[case]), case == "below m"
    lhs, rhs, cotangent = (data.normal(shape, "bfloat16") for shape in [(M, 37), (len(sizes), 37, 50), (M, 50)])
    multiply = functools.partial(jk.ragged_dot, transpose_rhs=transpose, implementation=backend.implementation)
    out, pull_back = jax.vjp(lambda lhs, rhs: multiply(lhs, rhs.mT if transpose else rhs, sizes), lhs, rhs)
    wanted = oracle.ragged_dot(cotangent, rhs.mT, sizes), oracle.ragged_outer(lhs, cotangent, sizes)
    for got, exact in zip((out, *pull_back(cotangent)), (oracle.ragged_dot(lhs, rhs, sizes), *wanted), strict=True):
        oracle.assert_rounded_once(got, exact, 2e-5)


@pytest.mark.parametrize(("offset", "start", "own"), [([2], 30, [0, 45, 9]), (-1, 0, [20, 10, 0]), (5, 84, [7, 0, 0])])
def test_an_offset_and_a_bias(backend, offset, start, own):
    sizes, shapes = np.array([20, 10, 0, 45, 9, 7]), [(100, 37), (3, 37, 50), (3, 50), (100, 50)]
    lhs, rhs, bias, g = (data.normal(shape, "bfloat16") for shape in shapes)

    def multiply(lhs, rhs, bias):
        return jk.ragged_dot(
            lhs, rhs, sizes, None, None, jnp.array(offset), bias=bias, implementation=backend.implementation
        )

    out, pull_back = jax.vjp(multiply, lhs, rhs, bias)
    wanted = oracle.ragged_dot(lhs, rhs, own, start, bias), oracle.ragged_dot(g, rhs.mT, own, start)
    wanted += oracle.ragged_outer(lhs, g, own, start), oracle.ragged_outer(np.ones((100, 1)), g, own, start)[:, 0]
    for got, exact in zip((out, *pull_back(g)), wanted, strict=True):
        oracle.assert_rounded_once(got, exact, 2e-5)


def test_the_tiling_suits_a_hot_group_and_few_rows():
    def rows_of_a_tile(m):
        types = map(jax.ShapeDtypeStruct, [(m, 7168), (256, 7168, 2048), (256,)], ["bfloat16", "bfloat16", "int32"])
        return jk.explain(jk.ragged_dot, *types, target="h100").choices()[0].config.tile_m

    assert rows_of_a_tile(4096) >= 128 > 32 >= rows_of_a_tile(16)


@pytest.mark.parametrize(("m", "k", "groups"), [(0, 8, 2), (4, 0, 2), (4, 8, 0)])
def test_empty(backend, m, k, groups):
    operands = np.ones((m, k), "bfloat16"), np.ones((groups, k, 8), "bfloat16"), np.ones(groups, int)
    np.testing.assert_array_equal(jk.ragged_dot(*operands, implementation=backend.implementation), np.zeros((m, 8)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_nan_stays_in_its_group_and_its_member(backend, dtype):
    how = backend.implementation if dtype == "bfloat16" else None
    lhs, rhs, sizes = np.ones((2, 9, 8), dtype), np.ones((2, 3, 8, 8), dtype), np.array([4, 0, 3])
    rhs[:, 1] = rhs[1] = lhs[:, 8] = np.nan
    out, pull_back = jax.vjp(jax.vmap(lambda *pair: jk.ragged_dot(*pair, sizes, implementation=how)), lhs, rhs)
    of_lhs, of_rhs = pull_back(jnp.ones_like(out).at[:, 7].set(np.nan))
    assert out[0, :, 0].tolist() == of_lhs[0, :, 0].tolist() == [8] * 7 + [0] * 2
    assert of_rhs[:, :, 0, 0].tolist() == [[4, 0, 3]] * 2


@pytest.mark.parametrize("gathered", [1, 3000])
def test_the_plain_version_in_several_steps(monkeypatch, gathered):
    monkeypatch.setattr("jax_kernels.jax.ragged_tiles._ENTRIES_PER_STEP", gathered)
    lhs, rhs, sizes = data.normal((101 + gathered % 7, 9)), data.normal((5, 9, 7)), np.array([3, 0, 70, 1, 22])
    got = jk.ragged_dot(lhs, rhs, sizes, precision="highest")
    oracle.assert_rounded_once(got, oracle.ragged_dot(lhs, rhs, sizes))


def test_the_plain_versions_memory_follows_the_rows(on_cpu):
    def scratch(function, *batch):
        shapes = (*batch, 4096 // math.prod(batch), 2048), (64, 2048, 1024), (*batch, 64)
        types = map(jax.ShapeDtypeStruct, shapes, ("float32", "float32", "int32"))
        return jax.jit(function).lower(*types).compile().memory_analysis().temp_size_in_bytes

    mapped = jax.vmap(jk.ragged_dot, (0, None, 0))
    assert max(scratch(jk.ragged_dot), scratch(mapped, 16)) < 200e6
    assert scratch(jax.grad(lambda *inputs: mapped(*inputs).sum(), 1), 16) < 200e6


def test_float32_is_as_in_lax():
    lhs, rhs, sizes = data.normal((20, 9)), data.normal((3, 9, 5)), np.array([4, 0, 11], np.int32)
    got, wanted = (f(lhs, rhs, sizes, "highest", jnp.float32) for f in (jk.ragged_dot, jax.lax.ragged_dot))
    np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"lhs": np.zeros(4)}, ValueError, r"lhs must be \[m, k\], got shape \(4,\)"),
        ({"rhs": np.zeros((2, 5, 6))}, ValueError, "contracted dimension, got 4 and 5"),
        ({"group_sizes": np.ones(3, int)}, ValueError, r"group_sizes .* \(2,\), got shape \(3,\)"),
        ({"group_sizes": np.ones(2)}, TypeError, "group_sizes must hold integers"),
        ({"group_offset": np.ones(2, int)}, ValueError, r"group_offset must have shape \(\) or \(1,\)"),
        ({"group_offset": 0.5}, TypeError, "group_offset must hold integers"),
        ({"group_offset": 0, "group_sizes": np.ones(1, int)}, ValueError, "must cover all groups"),
        ({"bias": np.ones(6)}, ValueError, r"bias must be \[groups, n\] = \(2, 6\)"),
    ],
)
def test_wrong_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        jk.ragged_dot(
            **{"lhs": np.zeros((3, 4)), "rhs": np.zeros((2, 4, 6)), "group_sizes": np.ones(2, int)} | arguments
        )


def test_an_export_with_a_symbolic_number_of_groups():
    m, groups = jax.export.symbolic_shape("m, g")
    types = [((m, 8), "float32"), ((groups, 8, 16), "float32"), ((groups,), "int32")]

    def with_gradients(lhs, rhs, sizes):
        out, pull_back = jax.vjp(lambda lhs, rhs: jk.ragged_dot(lhs, rhs, sizes), lhs, rhs)
        return out, pull_back(out)[1]

    exported = jax.export.export(jax.jit(with_gradients))(*(jax.ShapeDtypeStruct(*x) for x in types))
    lhs, rhs, sizes = data.normal((100, 8)), data.normal((3, 8, 16)), np.array([70, 0, 25], np.int32)
    out, gradient = exported.call(lhs, rhs, sizes)
    assert oracle.error(out, oracle.ragged_dot(lhs, rhs, sizes)) < 1e-2
    assert oracle.error(gradient, oracle.ragged_outer(lhs, np.asarray(out), sizes)) < 1e-2
