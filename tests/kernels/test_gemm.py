"""Each kind of GEMM configuration, forced in turn, against float64."""

import itertools

import numpy as np
import pytest

from jax_kernels.kernels.gemm.planning.dense import GEMM, Options
from jax_kernels.kernels.gemm.planning.tiling import Config
from tests.support import data, direct, oracle

CONFIGS = {
    "shared rows": Config(128, 256, cluster_m=2, raster_group=2),
    "two strips": Config(256, 128, cluster_n=2),
    "three consumers": Config(192, 128, 3),
    "ping-pong": Config(128, 192, 2, True, cluster_m=2),
    "two sets": Config(128, 192, cluster_m=2),
    "few rows": Config(16, 64, 1, max_stages=3),
    "split": Config(64, 128, 1, split_k=4),
    "split in eight": Config(128, 64, split_k=8),
    "swapped": Config(152, 256, swapped=True),
    "swapped in three": Config(88, 192, 3, swapped=True),
    "swapped ping-pong": Config(104, 128, 2, True, swapped=True),
    "swapped and split": Config(40, 128, 1, split_k=3, swapped=True),
    "sliced": Config(64, 64, 1, slices=21),
}
# The tensor cores truncate as they add: by about this much of a typical entry, for 16-bit and for fp8 operands.
TRUNCATION_BY_ITEM_BYTES = {2: 3e-6, 1: 3e-4}


def operands(m, n, k, dtype="bfloat16", batches=(1, 1), transpose_a=False, transpose_b=False):
    a = data.normal((batches[0], *((k, m) if transpose_a else (m, k))), dtype)
    return [a, data.normal((batches[1], *((n, k) if transpose_b else (k, n))), dtype, seed=1)]


def broadcastable(name, x):
    """Gives a kernel's [batch, length] vector the axes of the product. `up` is a matrix, and stays as it is."""
    if name == "up":
        return x
    return x[:, :, None] if name == "a_scale" else x[:, None]


def check(gpu, config, a, b, out_dtype="bfloat16", extras=None, **options):
    extras = extras or {}
    (got,) = direct.launch(
        gpu.target, GEMM, config, [a, b, *extras.values()], Options(out_dtype, **options, extras=tuple(extras))
    )
    terms = {name: broadcastable(name, x) for name, x in extras.items()}
    tolerance = TRUNCATION_BY_ITEM_BYTES[a.itemsize] * (4 if extras else 1)
    oracle.assert_rounded_once(got, oracle.matmul(a, b, **options, **terms), tolerance)
    return got


@pytest.mark.parametrize("name", CONFIGS)
def test_edges_and_many_tiles(gpu, name):
    for m, n, k in [(1, 8, 8), (17, 72, 136), (300, 520, 200), (2100, 4200, 72), (70, 264, 2056)]:
        check(gpu, CONFIGS[name], *operands(m, n, k))


@pytest.mark.parametrize("name", ["shared rows", "two strips", "split"])
@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(False, True), (True, False), (True, True)])
def test_transposes_and_batches(gpu, name, transpose_a, transpose_b):
    for batches in [(3, 3), (1, 2), (2, 1)]:
        a, b = operands(264, 136, 200, "float16", batches, transpose_a, transpose_b)
        check(gpu, CONFIGS[name], a, b, "float32", transpose_a=transpose_a, transpose_b=transpose_b)


@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["ping-pong", "few rows", "split", "swapped and split", "sliced"])
def test_odd_n_is_stored_directly(gpu, name, out_dtype):
    for n in (1, 7, 63, 65, 129, 193, 1001):
        check(gpu, CONFIGS[name], *operands(77, n, 64, batches=(2, 2), transpose_b=True), out_dtype, transpose_b=True)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize(
    ("name", "dtype"), [("ping-pong", "float32"), ("split", "bfloat16"), ("swapped", "bfloat16"), ("sliced", "float32")]
)
def test_epilogues(gpu, name, dtype, activation):
    a, b = operands(150, 328, 128, batches=(2, 1))
    for a_shape, b_shape in [((2, 150), (1, 328)), ((1, 1), (1, 1))]:
        shapes = {"a_scale": a_shape, "b_scale": b_shape, "bias": (2, 328)}
        extras = {name: data.normal(shape, dtype, seed=i) for i, (name, shape) in enumerate(shapes.items())}
        check(gpu, CONFIGS[name], a, b, dtype, extras, activation=activation)
    extras["bias"] = np.resize(np.array([-1e4, 1e4], dtype), (1, 328))
    assert np.isfinite(oracle.wide(check(gpu, CONFIGS[name], a, b, dtype, extras, activation=activation))).all()


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("name", ["shared rows", "two strips", "split", "swapped", "swapped and split"])
def test_gated(gpu, name, transpose_b):
    a, b = operands(200, 328, 264, transpose_b=transpose_b)
    check(
        gpu,
        CONFIGS[name],
        a,
        b,
        extras={"up": data.normal(b.shape, b.dtype, 2)},
        activation="silu",
        transpose_b=transpose_b,
    )


@pytest.mark.parametrize("dtypes", [*itertools.product(["float8_e4m3fn", "float8_e5m2"], repeat=2)][:3], ids=str)
@pytest.mark.parametrize("name", ["two sets", "few rows", "split", "swapped in three"])
def test_fp8(gpu, name, dtypes):
    a, b = data.normal((1, 300, 400), dtypes[0]), data.normal((1, 200, 400), dtypes[1])
    check(gpu, CONFIGS[name], a, b, "float32", transpose_b=True)
    ones = [np.ones((1, 72, 32768), dtype) for dtype in dtypes]
    assert (check(gpu, CONFIGS[name], *ones, "float32", transpose_b=True) == 32768).all()
    assert (check(gpu, CONFIGS[name], *ones, "bfloat16", transpose_b=True) == 32768).all()


def test_promoting_loop_in_ping_pong(gpu):
    check(gpu, Config(64, 128, 2, True), *operands(2100, 2200, 584), "float32")


@pytest.mark.parametrize("name", CONFIGS)
def test_nan_stays_in_its_row(gpu, name):
    a, b = operands(140, 136, 72)
    a[0, [0, 16, 64, 128, 139], [0, 71, 64, 0, 71]] = [np.nan, np.inf, np.nan, -np.inf, np.nan]
    got = check(gpu, CONFIGS[name], a, b)
    assert np.isfinite(oracle.wide(got)).all(-1).sum() == 135


@pytest.mark.parametrize("name", ["split", "split in eight", "swapped and split", "sliced"])
def test_split_sums_repeat(gpu, name):
    a, b = operands(64, 512, 8192)
    first, *others = (check(gpu, CONFIGS[name], a, b).tobytes() for _ in range(3))
    assert others == [first, first]
