"""jk.quantize and jk.Quantized: the formats, and what is refused."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_kernels as jk
from tests.support import data, oracle
from tests.support.quantized import FORMATS, FP4, FP8, NIBBLES, Parts, activations, parts

GRIDS = {FP8: np.unique(oracle.wide(np.arange(127, dtype=np.uint8).view(FP8))), "int8": np.arange(128.0)}
GRIDS |= {name: np.unique(abs(x[:8])) for name, x in NIBBLES.items()}
block_sizes = st.sampled_from([None, 1, 3, 32, 128])


def as_numpy(q):
    values, scales, zero_points = (None if x is None else np.asarray(x) for x in q.parts())
    return Parts(values, scales, zero_points, q.dtype.name, q.block)


@given(st.sampled_from(list(GRIDS)), st.integers(1, 140), st.integers(1, 140), block_sizes, block_sizes)
def test_quantize_rounds_to_the_nearest_with_a_scale_for_each_block(dtype, n, k, rows, length):
    x, grid = data.normal((2, n, k)), GRIDS[dtype]
    q = jk.quantize(x, dtype, block=(rows, length))
    found, (down, across) = as_numpy(q), (range(0, n, rows or n), range(0, k, length or k))
    peaks = np.maximum.reduceat(np.maximum.reduceat(abs(x), down, 1), across, 2)
    assert (q.shape, q.dtype, found.scales.dtype) == (x.shape, jnp.dtype(dtype), np.float32)
    np.testing.assert_allclose(found.scales, peaks / grid[-1], rtol=2e-7)
    np.testing.assert_array_equal(q.dequantize(), found.real[..., :k].astype(np.float32))
    scales = found.scales.repeat(down.step, 1).repeat(across.step, 2)[:, :n, :k]
    least = abs(abs(x / scales)[..., None] - grid).min(-1)
    assert (abs(found.real[..., :k] - x) / scales <= least + 1e-4).all()


def test_ties_go_to_the_even_code():
    halves = jk.quantize(np.array([[7, 0.5, 1.5, 2.5, -0.5, -6.5]]), jnp.int4).dequantize()
    midpoints = np.array([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5]], np.float32)
    assert halves.tolist() == [[7, 0, 2, 2, 0, -6]]
    np.testing.assert_array_equal(jk.quantize(midpoints, FP4).dequantize(), midpoints.astype(FP4).astype(np.float32))


@pytest.mark.parametrize("dtype", GRIDS)
def test_zeros_stay_zeros_and_nan_stays_in_its_block(dtype):
    x = data.normal((3, 64))
    x[0, :32], x[1, 40], x[2, 3] = 0, np.nan, np.inf
    back = np.asarray(jk.quantize(x, dtype, block=(1, 32)).dequantize()).reshape(3, 2, 32)
    assert (back[0, 0] == 0).all()
    assert np.isfinite(back).all(-1).tolist() == [[True, True], [True, False], [False, True]]


@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (0, 3, 64)])
@pytest.mark.parametrize("dtype", [FP8, "int4"])
def test_empty_arrays(dtype, shape):
    q = jk.quantize(np.zeros(shape), dtype)
    assert q.dequantize().shape == shape
    assert not jk.matmul(activations((2, shape[-1])), q, transpose_b=True).any()


@pytest.mark.parametrize("format_", FORMATS)
def test_parts_go_in_and_come_out_unchanged(format_):
    given = parts((2, 576, 2880 - 6), *FORMATS[format_])
    q = given.made(jk)
    assert q.shape == (2, 576, 2874)
    np.testing.assert_array_equal(q.dequantize(), given.real.astype(np.float32))
    np.testing.assert_array_equal(q.values, given.stored)
    for got, wanted in zip(q.parts(), given[:3], strict=True):
        assert wanted is got is None or np.asarray(got).tobytes() == wanted.tobytes()
    assert jax.tree.structure(as_numpy(q).made(jk)) == jax.tree.structure(q)


def test_the_forms_that_checkpoints_have():
    mx, rows = parts((3, 8, 96), *FORMATS["mxfp4"]), parts((8, 32), FP8)
    forms = [
        (mx, mx._replace(values=mx.values.reshape(3, 8, 3, 16))),
        (mx, mx._replace(scales=mx.scales.view(ml_dtypes.float8_e8m0fnu))),
        (rows, rows._replace(values=rows.values.view(np.uint8), scales=rows.scales[:, 0].astype(np.float64))),
        (rows._replace(scales=np.full((8, 1), 3.0)), rows._replace(scales=np.float32(3), block=(None, None))),
    ]
    for plain, other in forms:
        np.testing.assert_array_equal(other.made(jk).dequantize(), plain.real.astype(np.float32))


INT4 = parts((8, 256), "int4", (1, 128))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"scales": INT4.scales.T}, ValueError, r"scales must have shape \(8, 2\).* \(8, 256\), got shape \(2, 8\)"),
        ({"block": (1, 32)}, ValueError, r"scales must have shape \(8, 8\)"),
        ({"zero_points": np.zeros((8, 1))}, ValueError, r"zero_points must have shape \(8, 2\)"),
        ({"values": INT4.values.astype(np.int32)}, TypeError, "uint8 that holds two int4 in each byte, got int32"),
        ({"dtype": "int8"}, TypeError, "values must be int8, got uint8"),
        ({"values": INT4.values[0]}, ValueError, "axis of rows"),
        ({"scales": INT4.scales.astype(np.int32)}, TypeError, "scales must hold"),
        ({"dtype": "int2"}, ValueError, "dtype must be one of"),
        ({"block": 128}, TypeError, "block must be a pair"),
        ({"block": (0, 128)}, ValueError, "1 or more"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, error, words):
    with pytest.raises(error, match=words):
        INT4._replace(**change).made(jk)


def test_calls_that_cannot_be_meant_are_refused():
    x, w, fp8 = activations((4, 256)), INT4.made(jk), jk.quantize(activations((4, 256)), FP8)
    square, stack = jk.quantize(np.eye(256), "int8"), jk.quantize(np.ones((2, 256, 256)), "int8")
    torn = jax.tree.map(lambda leaf: leaf[:, :64] if leaf.dtype == np.uint8 else leaf, w)
    calls = {
        "needs transpose_b=True": lambda: jk.matmul(x, square),
        "needs transpose_w=True": lambda: jk.gated_matmul(x, square, square),
        "needs transpose_rhs=True": lambda: jk.ragged_dot(x, stack, jnp.array([2, 2])),
        "contracted dimension, got 255 and 256": lambda: jk.matmul(x[:, 1:], w, transpose_b=True),
        "b must then be fp8 too": lambda: jk.matmul(fp8, w, transpose_b=True),
        "a must hold real floating-point": lambda: jk.matmul(x.astype(int), w, transpose_b=True),
        "w_up must be quantised as w_gate is": lambda: jk.gated_matmul(
            x, square, jk.quantize(np.eye(256), FP8), transpose_w=True
        ),
        "queries must be a JAX or NumPy array, got Quantized": lambda: jk.knn(fp8, fp8, 1),
        r"scales must have shape \(8, 1\)": lambda: jk.matmul(x[:, :128], torn, transpose_b=True),
        "x must be .*n, k": lambda: jk.quantize(x[0], FP8),
        "x must hold real floating-point": lambda: jk.quantize(x.astype(int), FP8),
    }
    for words, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()


def test_version_1_of_the_stored_leaves_opens():
    stored = json.loads((Path(__file__).parents[1] / "stored" / "quantized-1.json").read_text())
    for each in stored:
        leaves = [None if x is None else jnp.array(x["entries"], x["dtype"]) for x in each["leaves"]]
        q = jk.Quantized.tree_unflatten(each["format"], leaves)
        assert q.dequantize().tolist() == pickle.loads(pickle.dumps(q)).dequantize().tolist() == each["array"]
    with pytest.raises(ValueError, match="has format 2, and this release reads format 1"):
        jk.Quantized.tree_unflatten("2" + each["format"][1:], leaves)
