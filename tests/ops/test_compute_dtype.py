"""`compute_dtype`, against float64 on activations that `jk.quantize` has rounded."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_kernels as jk
from tests.support import layers, oracle
from tests.support.meshes import mesh_of
from tests.support.quantized import FP8, activations, parts
from tests.support.quantized_products import assert_near, layer_with, linear, placed, weights

fp8_formats = pytest.mark.parametrize("format_", ["fp8 rows", "fp8 blocks"])


def rounded(x):
    return oracle.wide(jk.quantize(x, FP8, block=(1, 128)).dequantize())


@fp8_formats
def test_matmul_and_gated_matmul(backend, format_):
    x, ((w, real), (up, real_up)) = activations((2, 9, 400)), (weights(format_, 72, 400, seed=i) for i in (0, 1))
    wanted = oracle.matmul(rounded(x), real.T)
    assert oracle.error(oracle.matmul(x, real.T), wanted) > 2**-6
    assert_near(got := linear(backend, compute_dtype=FP8)(x, w), wanted, 1.5)
    assert got.dtype == x.dtype
    assert_near(linear(backend, compute_dtype=FP8, transpose_a=True)(x.mT, w), wanted, 1.5)
    got = jk.gated_matmul(x, w, up, transpose_w=True, compute_dtype=FP8, implementation=backend.implementation)
    assert_near(got, oracle.matmul(rounded(x), real.T, up=real_up.T, activation="silu"), 2)


@fp8_formats
def test_ragged_dot_and_the_gradient_passes_straight_through(backend, format_):
    x, (w, real), sizes, g = activations((9, 256)), weights(format_, 3, 72, 256), [2, 0, 6], activations((9, 72))
    options = {"compute_dtype": FP8, "implementation": backend.implementation}
    out, pull_back = jax.vjp(lambda x: jk.ragged_dot(x, w, np.array(sizes), transpose_rhs=True, **options), x)
    assert_near(out, oracle.ragged_dot(rounded(x), real.mT, sizes), 1.5)
    assert_near(pull_back(g)[0], oracle.ragged_dot(g, real, sizes), 1.5)
    out, pull_back = jax.vjp(lambda x: jk.matmul(x, w[0], transpose_b=True, **options), x)
    assert_near(out, oracle.matmul(rounded(x), real[0].T), 1.5)
    assert_near(pull_back(g)[0], oracle.matmul(g, real[0]), 1.5)


@pytest.mark.parametrize("tokens", [8, 300])
def test_moe_rounds_before_each_product(backend, tokens):
    given, w_in, w_out = layer_with("fp8 blocks", layers.routing(tokens, 2, 4), 4, 128, 256)
    options = {"transpose_w": True, "compute_dtype": FP8, "implementation": backend.implementation}
    out, pull_back = jax.vjp(lambda x, shares: jk.moe(x, given.experts, shares, w_in, w_out, **options), *given[:3:2])
    gate, up = np.split(np.einsum("md,mkdn->mkn", rounded(given.x), given.w_in[given.experts]), 2, -1)
    gated = rounded(oracle.ACTIVATIONS["silu"](gate) * up)
    wanted = np.einsum("mk,mkn,mknd->md", oracle.wide(given.weights), gated, given.w_out[given.experts])
    unrounded = layers.exact(given, g := layers.cotangent(given))
    # A gated value that is near a midpoint of fp8 may go either way.
    layer = functools.partial(jk.moe, *given[:3], w_in, w_out, **options)
    fused = jk.explain(functools.partial(layer, implementation=None), target="h100")
    assert "moe_combine" in [choice.tunable.name for choice in fused.choices()]
    for got in (out, layer()):
        assert oracle.error(got, wanted) < 0.02 < oracle.error(unrounded[0], wanted) / 1.5
    assert all(oracle.error(*pair) < 0.06 for pair in zip(pull_back(g), unrounded[1:3], strict=True))


@pytest.mark.parametrize("k", [512, 384])
def test_a_sharded_k_rounds_the_same_blocks(double, k):
    x, (w, real), mesh = activations((4, k)), weights("fp8 rows", 64, k), mesh_of(AxisType.Explicit)
    w = jax.tree.map(lambda leaf: placed(mesh, leaf, (None, "y" if leaf.shape[1] > 1 else None)), w)
    got = jax.jit(linear(double, compute_dtype=FP8))(placed(mesh, x, (None, "y")), w)
    assert_near(got, oracle.matmul(rounded(x), real.T), 1.5)


def test_the_activations_own_dtype_means_none():
    x, (w, _), product = activations((4, 256)), weights("mxfp4", 8, 256), functools.partial(jk.matmul, transpose_b=True)
    np.testing.assert_array_equal(product(x, w, compute_dtype=x.dtype), product(x, w))


def test_other_weights_and_dtypes_are_refused():
    x, product = activations((4, 256)), functools.partial(jk.matmul, transpose_b=True)
    for w in (x, parts((8, 256), "int8").made(jk), parts((8, 256), FP8, (1, 64)).made(jk)):
        with pytest.raises(ValueError, match="needs b to be a Quantized of that dtype"):
            product(x, w, compute_dtype=FP8)
    with pytest.raises(ValueError, match="or the activations' own bfloat16, got int8"):
        product(x, x, compute_dtype="int8")
