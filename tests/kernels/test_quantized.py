"""Each kind of quantised kernel, forced in turn, against float64."""

import dataclasses

import numpy as np
import pytest

from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.quantized.planning.layer import ROUNDING_UP
from jax_kernels.kernels.quantized.planning.quantize import QUANTIZE
from jax_kernels.kernels.quantized.planning.tunables import QUANTIZED, Options
from tests.support import data, direct, layers, oracle
from tests.support.quantized import FORMATS, FP4, FP8, NIBBLES, Parts, activations, parts


def swapped(*tile, **others):
    return Config(*tile, swapped=True, **others)


CONFIGS = {
    "few tokens": swapped(8, 64, 1, blocks=2),
    "split": swapped(32, 128, 2, split_k=4),
    "split steps": swapped(16, 128, 4, split_steps=2),
    "both splits": swapped(16, 64, 2, split_k=2, split_steps=2),
    "two strips": swapped(48, 256, 2),
    "turns": swapped(128, 128, 2),
    "mma.sync": swapped(16, 128, 4, split_steps=2, uses_mma_sync=True),
}
SCALING_CONFIGS = {
    "few tokens": swapped(16, 128, 2, split_k=2, split_steps=2, scales_weights=True),
    "mma.sync": swapped(8, 128, 1, blocks=2, scales_weights=True, uses_mma_sync=True),
    "largest": swapped(128, 256, 2, scales_weights=True),
}
FP8_CONFIGS = {
    "two strips": Config(256, 128, cluster_n=2),
    "one strip": Config(128, 192),
    "halves": Config(128, 256),
    "swapped": swapped(64, 128, 2, split_k=2),
}


def launch(gpu, config, a, b, out_dtype=None, extras=None, **options):
    named = {"a": a, "b": b, **(extras or {})}
    formats = {f"{name}_block": x.block for name, x in (("a", a), ("b", b)) if isinstance(x, Parts)}
    inputs = {name: x.stored if isinstance(x, Parts) else x for name, x in named.items()}
    for name, x in named.items():
        if isinstance(x, Parts):
            inputs |= {f"{name}_scales": x.scales} | (
                {} if x.zero_points is None else {f"{name}_zero_points": x.zero_points}
            )
    own = {"transpose_b": True, "extras": tuple(inputs)[2:], "b_dtype": str(b.dtype), **formats, **options}
    return direct.launch(
        gpu.target, QUANTIZED, config, list(inputs.values()), Options(out_dtype or str(a.dtype), **own)
    )[0]


def real(x):
    return x.real if isinstance(x, Parts) else x


def check(gpu, config, a, b, out_dtype=None):
    got = launch(gpu, config, a, b, out_dtype)
    oracle.assert_rounded_once(got, oracle.matmul(real(a), real(b), transpose_b=True))
    return got


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("name", CONFIGS)
def test_every_format_at_edges_and_in_many_tiles(gpu, name, format_):
    if format_ == "blocks of 16" and CONFIGS[name].tile_n > 128:
        pytest.skip("a thread has no registers for so many scales")
    for m, n, k in [(1, 8, 512), (17, 576, 2880), (300, 9000, 528), (5, 136, 14352)]:
        check(gpu, CONFIGS[name], activations((1, m, k)), parts((1, n, k), *FORMATS[format_]))


@pytest.mark.parametrize("format_", [name for name, (_, *block) in FORMATS.items() if block and block[0][1]])
@pytest.mark.parametrize("name", SCALING_CONFIGS)
def test_scaling_the_weights_rounds_none_of_them(gpu, name, format_):
    if format_ == "blocks of 16" and SCALING_CONFIGS[name].tile_n > 128:
        pytest.skip("a thread has no registers for so many scales")
    for m, n, k in [(1, 8, 512), (17, 576, 2880), (300, 1000, 528)]:
        check(gpu, SCALING_CONFIGS[name], activations((1, m, k)), parts((1, n, k), *FORMATS[format_]))


@pytest.mark.parametrize("name", SCALING_CONFIGS)
def test_neighbouring_scales_may_be_far_apart_or_zero_or_nan(gpu, name):
    """Each token reads one group, so no larger group hides an error in it."""
    b, rng = parts((1, 200, 1024), "int4", (1, 128)), np.random.default_rng(0)
    b.scales[:] *= rng.choice([0, 1, -1, 2.0**-90, 2.0**90], b.scales.shape)
    b.scales[0, 5, 3] = np.nan
    a = activations((1, 8, 1024)) * np.eye(8, dtype="bfloat16").repeat(128, 1)
    sizes = 2 ** np.round(np.log2(np.where(abs(b.scales) > 0, abs(b.scales), 1))).mT
    got = (launch(gpu, SCALING_CONFIGS[name], a, b) / sizes).astype("bfloat16")
    oracle.assert_rounded_once(got, oracle.matmul(a, b.real.mT) / sizes)
    assert not np.nan_to_num(oracle.wide(got))[b.scales.mT == 0].any()


@pytest.mark.parametrize("format_", [*FORMATS.values(), ("nf4", (1, 64)), ("int4", (3, 96), "bfloat16")], ids=str)
@pytest.mark.parametrize("config", [swapped(16, 128, 2, split_k=2), swapped(128, 256, 2)], ids=["few", "many"])
def test_contracting_the_rows_rounds_each_weight_once(gpu, config, format_):
    if config.tile_n > 128 and (format_[1:2] == ((1, 16),) or (format_[0] == "int4" and len(format_) > 3)):
        config = swapped(128, 128, 2)
    b = parts((2, 264, 608), *format_)
    got = launch(gpu, config, np.eye(264, dtype="bfloat16")[None], b, transpose_b=False)
    roundings = 2.01 if format_[0] == "nf4" else 1.01
    np.testing.assert_allclose(oracle.wide(got), b.real, rtol=roundings * 2**-8)
    a = activations((2, 150, 264))
    wanted = oracle.matmul(a, got)
    oracle.assert_rounded_once(launch(gpu, config, a, b, "float32", transpose_b=False).astype("bfloat16"), wanted)


@pytest.mark.parametrize("wide", ["bfloat16", "float16"])
@pytest.mark.parametrize("dtype", [FP8, "float8_e5m2", "int8", "int4", FP4, "nf4"])
def test_every_code_is_widened_exactly(gpu, dtype, wide):
    """Row i of the weights holds byte i in one place, and each token picks one entry. NF4 is rounded once."""
    width = 64 if dtype in NIBBLES else 128
    values = (np.arange(256)[:, None] * (np.arange(256)[:, None] % width == np.arange(width))).astype(np.uint8)[None]
    b = Parts(values if width == 64 else values.view(dtype), np.ones((1, 256, 1), np.float32), None, dtype, (1, None))
    a = np.eye(128, dtype=wide)[None]
    got = launch(gpu, CONFIGS["few tokens"], a, b, "float32")
    np.testing.assert_array_equal(got, oracle.matmul(a, b.real.astype(wide), transpose_b=True))


@pytest.mark.parametrize(
    "format_",
    [
        ("int8", (1, 48)),
        ("int8", (1, 96), "float32", "uint8"),
        ("int4", (3, 256), "float32", "bfloat16"),
        (FP4, (None, 32), "bfloat16"),
    ],
    ids=str,
)
def test_batches_odd_n_and_unusual_blocks(gpu, format_):
    for batches, n in [((3, 3), 129), ((1, 2), 7), ((2, 1), 1)]:
        a, b = activations((batches[0], 21, 608), "float16"), parts((batches[1], n, 608), *format_)
        check(gpu, swapped(16, 128, 2), a, b, "float32")


def test_zero_points_with_fractions_cost_one_rounding_of_a_weight(gpu):
    a, b = activations((1, 9, 512)), parts((1, 200, 512), "int4", (1, 64), "float32", "float32")
    b = b._replace(zero_points=4 * data.normal(b.scales.shape))
    assert oracle.error(launch(gpu, CONFIGS["few tokens"], a, b, "float32"), oracle.matmul(a, b.real.mT)) < 2**-9


@pytest.mark.parametrize("transpose_b", [True, False])
@pytest.mark.parametrize(("name", "dtype"), [("split", FP8), ("two strips", "int8")])
def test_plain_arrays_with_a_whole_epilogue(gpu, name, dtype, transpose_b):
    a, b = activations((2, 70, 1040)), parts((1, 336, 1040), dtype).values
    extras = {
        "a_scale": data.normal((2, 70)),
        "b_scale": data.normal((1, 336), seed=1) / 2000,
        "bias": data.normal((2, 336)),
    }
    got = launch(
        gpu, CONFIGS[name], a, b if transpose_b else b.mT, None, extras, transpose_b=transpose_b, activation="silu"
    )
    terms = {name: x[:, :, None] if name == "a_scale" else x[:, None] for name, x in extras.items()}
    oracle.assert_rounded_once(got, oracle.matmul(a, b.mT, activation="silu", **terms), 1e-5)


@pytest.mark.parametrize("config", [swapped(16, 128, 1, blocks=2), swapped(48, 256, 2, split_k=2)], ids=["one", "two"])
@pytest.mark.parametrize("format_", ["fp8 blocks", "int4 groups with zero points", "mxfp4"])
def test_gated(gpu, format_, config):
    a, (gate, up) = activations((1, 50, 704)), (parts((1, 328, 704), *FORMATS[format_], seed=i) for i in (0, 1))
    got = launch(gpu, config, a, gate, extras={"up": up}, activation="silu")
    oracle.assert_rounded_once(got, oracle.matmul(a, gate.real.mT, up=up.real.mT, activation="silu"), 1e-5)


@pytest.mark.parametrize("config", [Config(256, 128), swapped(32, 128, 1, blocks=2)], ids=["unswapped", "swapped"])
def test_gated_fp8(gpu, config):
    a, (gate, up) = parts((1, 300, 400), FP8, (1, 128)), (parts((1, 328, 400), FP8, (128, 128), seed=i) for i in (1, 2))
    got = launch(gpu, config, a, gate, "bfloat16", {"up": up})
    assert oracle.error(got, oracle.matmul(a.real, gate.real.mT, up=up.real.mT)) < 2**-8


@pytest.mark.parametrize("b_block", [(128, 128), (1, 256)], ids=str)
@pytest.mark.parametrize("name", FP8_CONFIGS)
def test_block_scaled_fp8(gpu, name, b_block):
    config = FP8_CONFIGS["swapped"] if b_block[0] == 1 and name in ("two strips", "halves") else FP8_CONFIGS[name]
    for m, n, k in [(1, 8, 256), (300, 576, 2880), (2100, 2312, 400)]:
        a, b = parts((1, m, k), FP8, (1, 128), seed=1), parts((1, n, k), FP8, b_block)
        # The tensor cores' error follows the size of an entry's own terms, which the scales spread widely.
        sizes = 2 ** np.round(np.log2(np.square(a.real) @ np.square(b.real).mT) / 2)
        got = (launch(gpu, config, a, b, "bfloat16") / sizes).astype("bfloat16")
        oracle.assert_rounded_once(got, a.real @ b.real.mT / sizes, 3e-4)
    ones = [Parts(np.ones((1, 72, 32768), FP8), np.ones((1, 72, 256), np.float32), None, FP8, (1, 128))] * 2
    assert (launch(gpu, FP8_CONFIGS["swapped"], *ones, "float32") == 32768).all()


@pytest.mark.parametrize(
    ("config", "format_", "is_a_quantized"),
    [
        (swapped(8, 128, 2, blocks=2), "mxfp4", False),
        (swapped(64, 128, 2), "int8 rows with zero points", False),
        (swapped(16, 64, 1), "fp8 blocks", True),
        (Config(256, 128), "fp8 blocks", True),
    ],
)
def test_ragged(gpu, config, format_, is_a_quantized):
    """A NaN among an idle group's scales, or in another group's rows, must reach nothing."""
    sizes, start = np.array([[0, 1, 300, 0, 17, 9, 0]], np.int32), np.array([3], np.int32)
    a = parts((1, 400, 416), FP8, (1, 128), seed=1) if is_a_quantized else activations((1, 400, 416))
    b, bias = parts((7, 200, 416), *FORMATS[format_]), data.normal((7, 200))
    b.scales[0] = 255 if format_ == "mxfp4" else np.nan
    (a.scales if is_a_quantized else a)[0, [2, 330]] = np.nan
    got = launch(gpu, config, a, b, "bfloat16", {"sizes": sizes, "start": start, "bias": bias})
    wanted = oracle.ragged_dot(real(a)[0], b.real.mT, sizes[0], start, bias)
    oracle.assert_rounded_once(got[0], wanted, 3e-4 if is_a_quantized else 3e-6)
    assert not oracle.wide(got[0, 330:]).any()


def layer_options(extras, **others):
    """The options of a layer's first product, in which each token has 3 entries and one array has the gate and up."""
    layer = {"activation": "silu", "is_halved": True, "experts_per_token": 3}
    return Options("bfloat16", transpose_b=True, extras=extras, **layer, **others)


def launch_gathered(gpu, config, x, w, maps, bias=None, **options):
    named = {"tables": maps.tables, "bias": bias, "b_scales": w.scales, "b_zero_points": w.zero_points}
    named = {name: each for name, each in named.items() if each is not None} | {"entries": maps.entries}
    options = layer_options(tuple(named), b_dtype=str(w.dtype), b_block=w.block, **options)
    return direct.launch(gpu.target, QUANTIZED, config, [x, w.stored, *named.values()], options)[0]


@pytest.mark.parametrize(
    ("config", "format_"),
    [
        (swapped(16, 128, 1, blocks=2), "int4 groups with zero points"),
        (swapped(64, 256, 2), "int4 groups"),
        (swapped(64, 128, 1), "mxfp4"),
        (swapped(32, 256, 2), "fp8 blocks"),
    ],
)
def test_a_layers_tokens_are_gathered(gpu, config, format_):
    """K is long enough for several fetches of scales, and some entries have no expert."""
    experts, n = layers.routing(700, 3, 6).reshape(-1) - 1, 200
    maps = routing.reference_maps(experts, 4)
    x, w = activations((1, 700, 4400)), parts((4, 2 * n, 4400), *FORMATS[format_])
    got = launch_gathered(gpu, config, x, w, maps)
    sizes = np.bincount(experts + 1)[1:5]
    gate, up = np.split(oracle.ragged_dot(x[0, maps.entries // 3], w.real.mT, sizes)[: sizes.sum()], 2, 1)
    oracle.assert_rounded_once(got[0, : sizes.sum()], oracle.ACTIVATIONS["silu"](gate) * up, 1e-5)


@pytest.mark.parametrize(
    "config",
    [swapped(48, 64, 1), swapped(128, 256, 2, scales_weights=True), Config(128, 128)],
    ids=["one", "two", "fp8"],
)
@pytest.mark.parametrize(("tiles", "k"), [(3, 512), (133, 128), (150, 656), (301, 384)])
def test_stream_k_is_right_and_repeats(gpu, config, tiles, k):
    """The tiles are fewer than the blocks, have one step, or make two waves or three. Their second row is short."""
    config, m, n = dataclasses.replace(config, stream_k=True), config.tile_m + 5, (tiles + 1) // 2 * config.tile_n - 8
    a = activations((1, m, k)) if config.swapped else parts((1, m, k), FP8, (1, 128), seed=1)
    b = parts((1, n, k), *FORMATS["int4 groups" if config.swapped else "fp8 blocks"])
    if config.scales_weights and k == 128:
        pytest.skip("one group has no scales along k")
    first, second = (launch(gpu, config, a, b, "bfloat16", {"bias": data.normal((1, n))}) for _ in range(2))
    wanted = oracle.matmul(real(a), b.real.mT, bias=data.normal((1, n)))
    oracle.assert_rounded_once(first, wanted, 3e-6 if config.swapped else 1e-3)
    assert first.tobytes() == second.tobytes()


def test_the_first_product_rounds_alike_in_its_epilogue_and_in_a_kernel_of_its_own(gpu):
    if not gpu.target.has_wgmma:
        pytest.skip("only Hopper has the tile whose epilogue rounds")
    experts = layers.routing(200, 3, 6).reshape(-1) - 1
    maps = routing.reference_maps(experts, 4)
    x, w = parts((1, 200, 400), FP8, (1, 128), seed=1), parts((4, 768, 400), FP8, (128, 128))
    named = {
        "tables": maps.tables,
        "a_scales": x.scales[:, maps.entries // 3],
        "b_scales": w.scales,
        "entries": maps.entries,
    }
    options = layer_options(tuple(named), b_dtype=FP8, a_block=x.block, b_block=w.block)
    inputs, rows = [x.values, w.values, *named.values()], (experts >= 0).sum() - (experts == 4).sum()
    fused, apart = (direct.launch(gpu.target, ROUNDING_UP, Config(128, n), inputs, options) for n in (256, 128))
    for got, wanted in zip(fused, apart, strict=True):
        assert got[0, :rows].tobytes() == wanted[0, :rows].tobytes()
    gate, up = np.split(oracle.ragged_dot(x.real[0, maps.entries // 3], w.real.mT, np.bincount(experts + 1)[1:5]), 2, 1)
    real = Parts(fused[0][0, :rows], fused[1][0, :rows], None, FP8, (1, 128)).real
    assert oracle.error(real, (oracle.ACTIVATIONS["silu"](gate) * up)[:rows]) < 2**-5


def test_split_sums_repeat(gpu):
    a, b = activations((1, 16, 8192)), parts((1, 512, 8192), *FORMATS["int4 groups"])
    assert len({check(gpu, CONFIGS["split"], a, b).tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("config", [swapped(16, 128, 1, blocks=2), swapped(64, 256, 2)], ids=["one", "two"])
@pytest.mark.parametrize("format_", ["mxfp4", "fp8 blocks", "int4 groups with zero points"])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_a_layers_biases_and_layouts(gpu, config, format_, is_interleaved):
    experts, n = layers.routing(200, 3, 6).reshape(-1) - 1, 200
    maps, bias = routing.reference_maps(experts, 4), data.normal((4, 2 * n), "bfloat16")
    x, w = activations((1, 200, 416)), parts((4, 2 * n, 416), *FORMATS[format_])
    got = launch_gathered(gpu, config, x, w, maps, bias, is_interleaved=is_interleaved)
    sizes = np.bincount(experts + 1)[1:5]
    both = oracle.ragged_dot(x[0, maps.entries // 3], w.real.mT, sizes, 0, bias)[: sizes.sum()]
    gate, up = (both[:, ::2], both[:, 1::2]) if is_interleaved else np.split(both, 2, 1)
    oracle.assert_rounded_once(got[0, : sizes.sum()], oracle.ACTIVATIONS["silu"](gate) * up, 1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("shape", [(3, 8), (70, 2880), (2, 3, 512)])
def test_activations_are_rounded_to_the_nearest_fp8(gpu, dtype, shape):
    magnitudes = np.exp2(np.random.default_rng(0).integers(-14, 4, shape))
    x = (data.normal(shape) * magnitudes).astype(dtype)
    x[0, ..., :128], x[1, ..., 1] = 0, np.nan
    values, scales = direct.launch(gpu.target, QUANTIZE, None, [x], None)
    blocks = np.split(oracle.wide(x), range(128, shape[-1], 128), -1)
    np.testing.assert_allclose(scales, np.stack([abs(each).max(-1) / 448 for each in blocks], -1), rtol=2e-7)
    exact = oracle.wide(x) / np.where(scales > 0, scales, 1).repeat(128, -1)[..., : shape[-1]]
    # A quotient that lies within float32's rounding of a tie may go either way.
    low, high = (oracle.wide((exact * factor).clip(-448, 448).astype(FP8)) for factor in (1 - 3e-7, 1 + 3e-7))
    got = oracle.wide(values)
    assert ((got == low) | (got == high) | (np.isnan(got) & np.isnan(exact))).all()
