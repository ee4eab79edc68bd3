"""Quantised arrays with a global scale or an order, NF4, and stacks of arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_kernels as jk
from tests.support import data, layers, oracle
from tests.support.meshes import mesh_of
from tests.support.quantized import FORMAT_2, FP4, FP8, NIBBLES, activations, nvfp4, parts, reordered
from tests.support.quantized_products import assert_near, linear, placed

every_kind = pytest.mark.parametrize("make", FORMAT_2.values(), ids=FORMAT_2)
kinds_with_kernels = pytest.mark.parametrize("make", list(FORMAT_2.values())[1:], ids=list(FORMAT_2)[1:])


@every_kind
def test_it_stands_for_the_numbers_of_its_parts_in_as_many_bytes(make):
    given = make(2, 10, 192)
    w = given.made(jk)
    np.testing.assert_allclose(w.dequantize(), given.real, rtol=2e-7)
    assert sum(x.nbytes for x in jax.tree.leaves(w)) == sum(x.nbytes for x in given if isinstance(x, np.ndarray))
    again = given._replace(
        **dict(zip(given._fields, w.parts(), strict=False)), global_scale=w.global_scale, order=w.order
    )
    np.testing.assert_array_equal(again.made(jk).dequantize(), w.dequantize())


def test_an_array_that_needs_neither_leaf_stays_in_format_1():
    assert len(jax.tree.leaves(parts((4, 64), "nf4", (1, 16)).made(jk), lambda x: x is None)) == 3


def test_leaves_that_have_lost_their_global_scale_are_refused():
    w = nvfp4(8, 64).made(jk)
    with pytest.raises(ValueError, match="scales in float8_e4m3fn, which go with a global_scale"):
        jk.Quantized.from_leaves([w.values, w.scales], dtype=w.dtype, block=w.block, shape=w.shape)


def test_matrices_may_share_a_global_scale_and_an_order():
    given = reordered(3, 4, 64)
    given = given._replace(order=given.order[0], global_scale=np.array(0.25, np.float32))
    np.testing.assert_array_equal(given._replace(global_scale=0.25).made(jk).dequantize(), given.real)


@kinds_with_kernels
def test_products_and_their_gradients(backend, make):
    x, gate, up, stack = activations((9, 256)), make(72, 256), make(72, 256, seed=1), make(3, 72, 256)
    options, sizes = {"implementation": backend.implementation}, np.array([2, 0, 6])
    assert_near(linear(backend)(x, gate.made(jk)), oracle.matmul(x, gate.real.T))
    assert_near(linear(backend, transpose_a=True)(x.T, stack.made(jk)), oracle.matmul(x, stack.real.mT))
    got = jk.gated_matmul(x, gate.made(jk), up.made(jk), transpose_w=True, **options)
    assert_near(got, oracle.matmul(x, gate.real.T, up=up.real.T, activation="silu"), 1.5)
    got = jk.gated_matmul(x, gate.made(jk), up.made(jk), activation=None, transpose_w=True, **options)
    assert_near(got, oracle.matmul(x, gate.real.T) * oracle.matmul(x, up.real.T), 1.5)
    ragged = functools.partial(jk.ragged_dot, rhs=stack.made(jk), group_sizes=sizes, transpose_rhs=True, **options)
    assert_near(ragged(x), oracle.ragged_dot(x, stack.real.mT, sizes))
    g = activations((9, 72), seed=1)
    assert_near(jax.vjp(lambda x: linear(backend)(x, gate.made(jk)), x)[1](g)[0], oracle.matmul(g, gate.real), 1.5)
    assert_near(jax.vjp(ragged, x)[1](g)[0], oracle.ragged_dot(g, stack.real, sizes), 1.5)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (nvfp4(72, 256, block=8), "blocks whose length along k is a multiple of 16"),
        (
            parts((72, 256), "int4", (1, 16), "float32", "int8"),
            "with zero points whose length along k is a multiple of 32",
        ),
    ],
)
def test_formats_that_take_the_plain_version(given, reason):
    x, product = activations((9, 256)), functools.partial(jk.matmul, transpose_b=True)
    assert_near(product(x, given.made(jk)), oracle.matmul(x, given.real.T), 1.5)
    assert reason in str(jk.explain(product, x, given.made(jk), target="h100"))


def test_moe_takes_a_global_scale_for_each_expert(backend):
    w_in, w_out = nvfp4(4, 128, 96, block=32), nvfp4(4, 96, 64, block=32, seed=1)
    given = layers.layer(layers.routing(8, 2, 4), 4, 96, 64)._replace(w_in=w_in.real.mT, w_out=w_out.real.mT)
    got = jk.moe(*given[:3], w_in.made(jk), w_out.made(jk), transpose_w=True, implementation=backend.implementation)
    layers.assert_near([got], layers.exact(given, given.x)[:1], "bfloat16")


@every_kind
def test_a_search(make):
    queries, database = data.normal((3, 64)), make(300, 64).made(jk)
    oracle.assert_nearest(jk.knn(queries, database, 5), queries, np.asarray(database.dequantize()), "l2")


@every_kind
def test_scan_export_and_sharded_rows(make):
    x, given, product = activations((4, 128)), make(2, 64, 128), functools.partial(jk.matmul, transpose_b=True)
    w, wanted = given.made(jk), oracle.matmul(x, given.real.mT)
    assert_near(jax.lax.scan(lambda _, layer: (None, product(x, layer)), None, w)[1], wanted, 1.5)
    exported = jax.export.export(jax.jit(functools.partial(product, implementation="xla")))(x, w)
    assert_near(jax.export.deserialize(exported.serialize()).call(x, w), wanted, 1.5)
    mesh = mesh_of(AxisType.Explicit)
    rows = jax.tree.map(lambda leaf: placed(mesh, leaf, (None, "y" if leaf.shape[1] > 1 else None, None)), w)
    assert_near(jax.jit(product)(x, rows), wanted, 1.5)


def test_what_an_order_does_not_allow():
    x, given = activations((4, 256)), reordered(2, 256, 256)
    w, product, mesh = given.made(jk), functools.partial(jk.matmul, transpose_b=True), mesh_of(AxisType.Explicit)
    half = jax.tree.map(lambda leaf: leaf[..., : leaf.shape[-1] // 2], w)
    calls = {
        "moe takes no Quantized that has an order": lambda: jk.moe(
            x, np.zeros((4, 1), "int32"), np.ones((4, 1), "float32"), (w, w), w, transpose_w=True
        ),
        "cannot be sharded along k": lambda: product(x, placed(mesh, w, (None, None, "y"))),
        "cannot be cut or joined along k": lambda: product(x[:, :128], half),
        "not g_idx itself": lambda: given._replace(order=given.order // 64).made(jk),
        r"order must have shape \(256,\)": lambda: given._replace(order=np.arange(128)).made(jk),
        r"global_scale must have shape \(\), or \(2,\)": lambda: given._replace(global_scale=np.ones(3)).made(jk),
    }
    for words, call in calls.items():
        with pytest.raises(ValueError, match=words):
            call()


def test_an_order_stays_right_when_an_automatic_mesh_shards_k():
    x, given, mesh = activations((4, 512)), reordered(64, 512), mesh_of(AxisType.Auto)
    got = jax.jit(functools.partial(jk.matmul, transpose_b=True))(*placed(mesh, (x, given.made(jk)), (None, "y")))
    assert_near(got, oracle.matmul(x, given.real.T), 1.5)


def test_nf4_rounds_to_the_nearest_of_its_table():
    x = data.normal((5, 128))
    q = jk.quantize(x, "nf4", block=(1, 64))
    peaks = abs(x).reshape(5, 2, 64).max(-1).repeat(64, 1)
    nearest = NIBBLES["nf4"][abs((x / peaks)[..., None] - NIBBLES["nf4"]).argmin(-1)]
    assert q.dtype == "nf4"
    np.testing.assert_allclose(q.dequantize(), nearest * peaks, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int4", "uint4", FP4])
@pytest.mark.parametrize("k", [64, 7])
def test_values_may_be_an_array_of_4_bits(dtype, k):
    numbers = np.random.default_rng(0).choice(NIBBLES.get(dtype, np.arange(16.0)), (3, k))
    w = jk.Quantized.from_parts(jnp.asarray(numbers, dtype), np.full(3, 0.5), dtype=dtype, block=(1, None))
    np.testing.assert_array_equal(w.dequantize(), numbers / 2)


@pytest.mark.parametrize("make", [*FORMAT_2.values(), lambda *shape: parts(shape, FP8, (4, 32))])
def test_leading_axes_are_indexed_and_stacked_as_an_arrays(make):
    w = make(3, 2, 10, 64).made(jk)
    real = np.asarray(w.dequantize())
    for index in (1, (-1, 0), np.s_[1:, ::-1], None, np.array([2, 2, 0]), np.array([True, False, True]), (0, ...)):
        np.testing.assert_array_equal(w[index].dequantize(), real[index])
    np.testing.assert_array_equal(jax.jit(lambda w, i: w[i])(w, 2).dequantize(), real[2])
    np.testing.assert_array_equal(jk.Quantized.stack(w).dequantize(), real)
    for index in ((0, 0, 0), (..., 0), 3):
        with pytest.raises(IndexError, match=r"only the leading axes|out of bounds"):
            w[index]


def test_only_arrays_that_are_alike_are_stacked():
    w = jk.quantize(np.ones((4, 64)), "int4")
    for other in (jk.quantize(np.ones((4, 64)), FP4), jk.quantize(np.ones((4, 63)), "int4")):
        with pytest.raises(ValueError, match="stack takes arrays that are alike"):
            jk.Quantized.stack([w, other])
    for arrays in ([], [w, np.ones((4, 64))]):
        with pytest.raises(TypeError, match="stack takes one Quantized or more"):
            jk.Quantized.stack(arrays)


@every_kind
def test_orbax_and_flax_restore_it(make, tmp_path):
    checkpoint, serialization = pytest.importorskip("orbax.checkpoint"), pytest.importorskip("flax.serialization")
    w, target = make(6, 64).made(jk), make(6, 64, seed=1).made(jk)
    with checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "w", {"w": w})
        saver.wait_until_finished()
        leaves, restored = saver.restore(tmp_path / "w")["w"], saver.restore(tmp_path / "w", {"w": target})["w"]
    from_leaves = jk.Quantized.from_leaves(leaves, dtype=w.dtype, block=w.block, shape=w.shape)
    for each in (restored, from_leaves, serialization.from_bytes(target, serialization.to_bytes(w))):
        np.testing.assert_array_equal(each.dequantize(), w.dequantize())
