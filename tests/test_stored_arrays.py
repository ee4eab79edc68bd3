"""The quantised arrays that users saved with release 0.2.0, and a program that they exported, go on working."""

import platform
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_kernels as jk
from tests.support import data, oracle

STORED = Path(__file__).parent / "stored" / "0.2.0"
WANTED = dict(np.load(STORED / "dequantized.npz"))


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_torch_file_opens(weights_only):
    torch, jkt = pytest.importorskip("torch"), pytest.importorskip("jax_kernels.torch")
    loaded = torch.load(STORED / "quantized.pt", weights_only=weights_only)
    assert loaded.keys() == WANTED.keys()
    for name, w in loaded.items():
        np.testing.assert_array_equal(w.dequantize(), WANTED[name])
        np.testing.assert_allclose(jkt.linear(torch.eye(40), w).T, WANTED[name], rtol=1e-6)


def test_an_orbax_checkpoint_opens_with_a_target():
    checkpoint = pytest.importorskip("orbax.checkpoint")
    int4 = jk.quantize(np.zeros((6, 40)), "int4", block=(1, 16))
    leaves, structure = jax.tree.flatten(int4, is_leaf=lambda x: x is None)
    target = {
        "int4": structure.unflatten([*leaves[:2], np.zeros((6, 3), "int8")]),
        "int4_unsigned_zero_points": structure.unflatten([*leaves[:2], np.zeros((6, 3), "uint8")]),
        "fp8": jk.quantize(np.zeros((6, 40)), "float8_e4m3fn", block=(4, 32)),
    }
    for name, w in checkpoint.StandardCheckpointer().restore(STORED / "orbax", target).items():
        np.testing.assert_array_equal(w.dequantize(), WANTED[name])


def check_exported_model(device):
    """It is `moe` on int4 and fp8 experts, then a greedy `sample`, `knn` in int8 rows and the loss of its result."""
    x, table = data.normal((8, 128), "bfloat16"), data.normal((512, 128), "bfloat16", seed=1)
    experts, weights = np.arange(16, dtype="int32").reshape(8, 2) % 4, data.normal((8, 2), seed=2)
    w_in = jk.quantize(data.normal((4, 256, 128), seed=3) / 8, "int4", block=(1, 128))
    w_out = jk.quantize(data.normal((4, 128, 128), seed=4) / 8, "float8_e4m3fn", block=(128, 128))
    database, labels = jk.quantize(data.normal((1000, 128), seed=5), "int8"), np.arange(8, dtype="int32")
    inputs = jax.device_put((jax.random.PRNGKey(0), x, experts, weights, w_in, w_out, table, database, labels), device)

    exported = jax.export.deserialize(bytearray((STORED / "model.export").read_bytes()))
    with jax.default_device(device):
        hidden, drawn, neighbours, loss = exported.call(*inputs)

    gate, up = np.split(np.einsum("md,mknd->mkn", oracle.wide(x), oracle.wide(w_in.dequantize())[experts]), 2, -1)
    gated = oracle.ACTIVATIONS["silu"](gate) * up
    assert (
        oracle.error(hidden, np.einsum("mk,mkn,mkdn->md", weights, gated, oracle.wide(w_out.dequantize())[experts]))
        < 1e-2
    )
    logits = oracle.wide(hidden) @ oracle.wide(table).T
    assert drawn.tokens.tolist() == logits.argmax(1).tolist()
    oracle.assert_nearest(neighbours, np.asarray(hidden), np.asarray(database.dequantize()), "l2")
    assert loss == pytest.approx((np.log(np.exp(logits).sum(1)) - logits[range(8), labels]).mean(), rel=1e-2)


def test_an_export_that_takes_quantised_arrays_runs_on_the_cpu():
    check_exported_model(jax.devices("cpu")[0])


def test_an_export_that_takes_quantised_arrays_runs_its_kernels(gpu):
    gpu.or_skip()
    if platform.machine() != "x86_64":
        pytest.skip("it was exported for x86-64")
    check_exported_model(jax.devices()[0])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="without a target, orbax needs the device that saved it")
def test_an_orbax_checkpoint_opens_without_a_target():
    checkpoint = pytest.importorskip("orbax.checkpoint")
    for name, leaves in checkpoint.StandardCheckpointer().restore(STORED / "orbax").items():
        dtype, block = ("float8_e4m3fn", (4, 32)) if name == "fp8" else ("int4", (1, 16))
        w = jk.Quantized.from_leaves(leaves, dtype=dtype, block=block, shape=(6, 40))
        np.testing.assert_array_equal(w.dequantize(), WANTED[name])
        values, scales, zero_points = w.parts()
        again = jk.Quantized.from_parts(values, scales, dtype=dtype, block=block, zero_points=zero_points)
        np.testing.assert_array_equal(again.dequantize(), WANTED[name])
