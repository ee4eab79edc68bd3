"""jk.quantize and jk.Quantized: the formats, and what is refused."""

import json
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_kernels as jk
from tests.support import data, oracle, processes
from tests.support.quantized import FORMATS, FP4, FP8, NIBBLES, Parts, activations, parts

GRIDS = {FP8: np.unique(oracle.wide(np.arange(127, dtype=np.uint8).view(FP8))), "int8": np.arange(128.0)}
GRIDS |= {name: np.unique(abs(x[:8])) for name, x in NIBBLES.items() if name != "nf4"}
block_sizes = st.sampled_from([None, 1, 3, 32, 128])


def as_numpy(q):
    values, scales, zero_points = (None if x is None else np.asarray(x) for x in q.parts())
    return Parts(values, scales, zero_points, q.dtype.name, q.block)


def assert_rounds_to_the_nearest(x, dtype, rows, length):
    (n, k), grid = x.shape[1:], GRIDS[dtype]
    q, x = jk.quantize(x, dtype, block=(rows, length)), x.astype(np.float32)
    found, (down, across) = as_numpy(q), (range(0, n, rows or n), range(0, k, length or k))
    peaks = np.maximum.reduceat(np.maximum.reduceat(abs(x), down, 1), across, 2)
    assert (q.shape, q.dtype, found.scales.dtype) == (x.shape, jnp.dtype(dtype), np.float32)
    np.testing.assert_allclose(found.scales, peaks / grid[-1], rtol=2e-7)
    np.testing.assert_array_equal(q.dequantize(), found.real[..., :k].astype(np.float32))
    scales = found.scales.repeat(down.step, 1).repeat(across.step, 2)[:, :n, :k]
    least = abs(abs(x / scales)[..., None] - grid).min(-1)
    assert (abs(found.real[..., :k] - x) / scales <= least + 1e-4).all()


@given(st.sampled_from(list(GRIDS)), st.integers(1, 140), st.integers(1, 140), block_sizes, block_sizes)
def test_quantize_rounds_to_the_nearest_with_a_scale_for_each_block(dtype, n, k, rows, length):
    assert_rounds_to_the_nearest(data.normal((2, n, k)), dtype, rows, length)


@pytest.mark.parametrize(("k", "rows", "length"), [(128, 1, None), (1024, 1, None), (512, 1, 32), (512, 128, 128)])
@pytest.mark.parametrize("wide", ["bfloat16", "float32"])
@pytest.mark.parametrize("dtype", GRIDS)
def test_quantize_rounds_in_the_same_way_on_a_gpu(gpu, dtype, wide, k, rows, length):
    """XLA's GPU compiler generates other code for a row's largest entry and its uses, which depends on the shape."""
    assert_rounds_to_the_nearest(data.normal((1, 300, k), wide), dtype, rows, length)


def test_fp8_is_rounded_in_a_program_that_widens_it_again():
    x, program = data.normal((8, 256)), jax.jit(lambda x: jk.quantize(x, FP8).dequantize())
    np.testing.assert_allclose(program(x), jk.quantize(x, FP8).dequantize(), rtol=1e-6)
    # Only XLA's GPU compiler drops the two casts, so a barrier between them is all that the CPU can check.
    assert re.search(r"optimization_barrier .*f8E4M3FN", program.lower(x).as_text())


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


@pytest.mark.parametrize("version", [1, 2])
def test_stored_leaves_open(version):
    stored = json.loads((Path(__file__).parents[1] / "stored" / f"quantized-{version}.json").read_text())
    for each in stored:
        leaves = [None if x is None else jnp.array(x["entries"], x["dtype"]) for x in each["leaves"]]
        q = jk.Quantized.tree_unflatten(each["format"], leaves)
        assert q.dequantize().tolist() == pickle.loads(pickle.dumps(q)).dequantize().tolist() == each["array"]
    with pytest.raises(ValueError, match="has format 3, and this release reads formats 1 and 2"):
        jk.Quantized.tree_unflatten("3" + each["format"][1:], leaves)


@pytest.mark.parametrize("zero_points", ["uint8", "int32", "float16", None])
def test_unsigned_codes_with_their_zero_points(zero_points):
    codes, zeros = np.arange(64).reshape(2, 32) % 16, np.array([[0, 16], [8, 200]])
    values, scales = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8), np.array([[1, 2], [4, 8]], np.float32)
    given = {"block": (1, 16), "zero_points": zero_points and zeros.astype(zero_points)}
    q = jk.Quantized.from_parts(values, scales, dtype="uint4", **given)
    wanted = (codes - zeros.repeat(16, 1) * bool(zero_points)) * scales.repeat(16, 1)
    np.testing.assert_array_equal(q.dequantize(), wanted)
    np.testing.assert_array_equal(as_numpy(q).made(jk).dequantize(), wanted)
    if zero_points == "uint8":
        with pytest.raises(TypeError, match="pass dtype='uint4'"):
            jk.Quantized.from_parts(values, scales, dtype="int4", **given)


@pytest.mark.parametrize("axis", [0, 1])
def test_leaves_that_are_cut_or_joined_inside_a_block_are_refused(axis):
    def made(size):
        return jk.quantize(np.ones((size, 256) if axis == 0 else (256, size)), FP8, block=(128, 128))

    def product(w):
        return jk.matmul(jnp.ones((2, w.shape[1]), "bfloat16"), w, transpose_b=True)

    def joined(*arrays):
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *arrays)

    mesh, spec = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",)), jax.P(*[None] * axis, "x")
    in_halves = jax.shard_map(product, mesh=mesh, in_specs=spec, out_specs=jax.P("x"))
    jitted = jax.jit(product)
    assert (in_halves(made(512)) == 256).all()
    assert (jitted(joined(made(128), made(384))) == (256, 512)[axis]).all()
    jitted(made(448))  # Its program must not serve the next call, whose leaves have the same shapes.
    for call in (
        lambda: jitted(joined(made(224), made(224))),
        lambda: joined(made(100), made(100)).dequantize(),
        lambda: in_halves(made(448)),
    ):
        with pytest.raises(ValueError, match=r"blocks of \(128, 128\), and was cut or joined inside one"):
            call()
    with pytest.raises(ValueError, match="128,128"):
        joined(made(448), made(256))


def test_an_export_refuses_leaves_that_were_joined_inside_a_block():
    whole, half = (jk.quantize(np.ones((n, 128)), FP8, block=(128, 128)) for n in (448, 224))
    exported = jax.export.deserialize(jax.export.export(jax.jit(jk.Quantized.dequantize))(whole).serialize())
    np.testing.assert_array_equal(exported.call(whole), whole.dequantize())
    with pytest.raises(ValueError, match="128,128"):
        exported.call(jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), half))


def test_a_gradient_through_quantised_activations_is_refused():
    x, w, sizes = jnp.ones((4, 128)), jnp.ones((8, 128)), jnp.array([4])

    def loss(x, w, product=jk.matmul, keep=lambda x: x):
        a, b = jk.quantize(keep(x), FP8, block=(1, 128)), jk.quantize(w, FP8)
        return (product(a, b, transpose_b=True) + x[:, :8]).sum()

    def ragged(a, b, transpose_b):
        return jk.ragged_dot(a, jax.tree.map(lambda leaf: leaf[None], b), sizes, transpose_rhs=True)

    for call in (
        lambda: jax.grad(loss)(x, w),
        lambda: jax.grad(jax.jit(loss))(x, w),
        lambda: jax.grad(jax.checkpoint(loss))(x, w),
        lambda: jax.jvp(lambda x: loss(x, w), (x,), (x,)),
        lambda: jax.grad(loss)(x, w, jax.jit(jk.matmul, static_argnames="transpose_b")),
        lambda: jax.grad(loss)(x, w, ragged),
    ):
        with pytest.raises(TypeError, match=r"no gradient passes through it.*stop_gradient"):
            call()
    assert jax.grad(loss)(x, w, keep=jax.lax.stop_gradient).sum() == 32
    assert not jax.grad(loss, 1)(x, w).any()
    assert not jax.grad(lambda x: jk.quantize(x, "int4").dequantize().sum())(x).any()


@pytest.mark.parametrize("scale", [0, 3, 30])
def test_float16_beside_scales_that_are_nearly_zero(backend, scale):
    values, scales = np.full((2, 64, 32), 0x22, np.uint8), np.full((2, 64, 2), scale, np.uint8)
    w, x = jk.Quantized.from_parts(values, scales, dtype=FP4, block=(1, 32)), jnp.ones((4, 64), "float16")
    how = {"implementation": backend.implementation}
    out, pull_back = jax.vjp(lambda x: jk.matmul(x, w, transpose_b=True, **how), x)
    assert not out.any()
    assert not pull_back(jnp.ones_like(out))[0].any()
    assert (jk.ragged_dot(x, w, np.array([1, 3]), transpose_rhs=True, bias=np.full((2, 64), 999.0), **how) == 999).all()


@pytest.mark.parametrize("format_", FORMATS)
def test_from_leaves(format_):
    q = parts((2, 130, 200), *FORMATS[format_]).made(jk)
    described = {"dtype": q.dtype, "block": q.block, "shape": q.shape}
    for leaves in (jax.tree.leaves(q), {"values": q.values, "scales": q.scales, "zero_points": q.zero_points}):
        again = jk.Quantized.from_leaves(jax.tree.map(np.asarray, leaves), **described)
        assert jax.tree.structure(again) == jax.tree.structure(q)
        np.testing.assert_array_equal(again.dequantize(), q.dequantize())
    with pytest.raises(ValueError, match="must have shape"):
        jk.Quantized.from_leaves(leaves, **described | {"shape": (2, 130, 300)})
    with pytest.raises(TypeError, match=r"got the keys \['values'\]"):
        jk.Quantized.from_leaves({"values": q.values}, **described)


@pytest.mark.parametrize("imports", ["flax, jax_kernels as jk", "jax_kernels as jk"])
def test_flax_serialises_it_whichever_is_imported_first(imports):
    pytest.importorskip("flax", exc_type=ImportError)
    program = f"""
        import {imports}, numpy as np, pytest
        def made(x, block=(1, 16)):
            return [jk.quantize(x, dtype, block=block) for dtype in ("int4", "float8_e4m3fn")]
        saved = made(x := np.arange(80.0).reshape(2, 40))
        from flax import serialization
        content = serialization.to_bytes(saved)
        for got, wanted in zip(serialization.from_bytes(made(0 * x), content), saved, strict=True):
            assert (got.dequantize() == wanted.dequantize()).all()
        with pytest.raises(ValueError, match="has the format 1,int4,1,16,24, and its target has 1,int4,1,15,24"):
            serialization.from_bytes(made(x, (1, 15)), content)
    """
    processes.python(program, JAX_PLATFORMS="cpu")
