"""The cards that multiply with mma.sync: their plans fit, their kernels compile, and they take those that must win."""

import dataclasses
import functools
import importlib

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_kernels as jk
from jax_kernels.bench import run
from jax_kernels.bench.workload import make_workload
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.runtime.architectures import ARCHITECTURES
from jax_kernels.runtime.cards import CARDS
from jax_kernels.runtime.target import parse_target
from tests.kernels.test_plans import sizes
from tests.support import double
from tests.support.machine_code import instructions, registers, stack_bytes

ARCHS = [name for name, arch in ARCHITECTURES.items() if arch.mma == "mma.sync"]
INT4, FP8_BLOCKS = {"weights": "int4", "block": [1, 128]}, {"weights": "fp8", "block": [128, 128]}
LAYER = {"d": 2048, "n": 768, "experts": 128, "k": 8, "routed": True}
ROWS = {"n": 1 << 20, "d": 384, "k": 10}
WORKLOADS = [
    ("matmul", {"m": 4096, "n": 4096, "k": 4096}),
    ("matmul", {"m": 16, "n": 1024, "k": 14336}),
    ("matmul", {"m": 4096, "n": 4096, "k": 4096, "dtype": "float8_e4m3fn", "transpose_b": True}),
    ("matmul", {"m": 16, "n": 4096, "k": 14336, "weights": "fp8"}),
    ("matmul", {"m": 4096, "n": 4096, "k": 4096, **INT4}),
    ("matmul", {"m": 4096, "n": 4096, "k": 4096, **FP8_BLOCKS, "quantize_a": True}),
    ("matmul", {"m": 64, "n": 4096, "k": 4096, **FP8_BLOCKS, "fp8": True}),
    ("gated_matmul", {"m": 8192, "n": 14336, "k": 4096, "backward": True}),
    ("ragged_dot", {"m": 32768, "n": 768, "k": 2048, "groups": 128}),
    ("moe", {"tokens": 8192, **LAYER, "backward": True}),
    ("moe", {"tokens": 16, **LAYER}),
    ("moe", {"tokens": 8192, **LAYER, "kind": "gpt_oss", "backward": True}),
    ("moe", {"tokens": 2, **LAYER, "kind": "nemotron_h"}),
    ("moe", {"tokens": 16, **LAYER, "weights": "mxfp4"}),
    ("moe", {"tokens": 2, **LAYER, **INT4}),
    ("moe", {"tokens": 8192, **LAYER, **INT4, "frozen": True}),
    ("moe", {"tokens": 8192, **LAYER, **FP8_BLOCKS, "fp8": True}),
    ("linear_cross_entropy", {"m": 16384, "d": 1024, "n": 151936, "backward": True}),
    ("matmul_top_k", {"m": 256, **ROWS}),
    ("matmul_top_k", {"m": 1, **ROWS, "weights": "int8"}),
    ("knn", {"m": 1024, **ROWS, "dtype": "float32"}),
    ("knn", {"m": 256, **ROWS, "dtype": "float32", "index": "float16"}),
    ("knn", {"m": 1 << 20, "n": 1000, "d": 128, "k": 1}),
    ("knn", {"m": 100_000, "n": 100_000, "d": 3, "k": 16, "dtype": "float32"}),
]
# tests/kernels/test_plans.py compiles the selections for every architecture, and test_activation.py that kernel.
FAMILIES = [
    name
    for name in double.KERNELS
    if name not in ("top_k", "top_k_buckets", "top_k_sample", "sample", "scale", "activation")
]


def assert_fits(choice):
    """The kernel's own traits give its stages and shared memory, since its parts may add to the tiling's."""
    if isinstance(choice.config, Config):
        module, name = choice.launch.spec.entry.split(":")
        traits = getattr(importlib.import_module(module), name)(**dict(choice.launch.spec.static))
        assert (traits.features, traits.cluster) == (choice.target.features, 1)
        assert traits.stages >= 3
        assert (traits.shared_bytes + 1024) * traits.blocks <= choice.target.shared_bytes + 1024
        assert dataclasses.replace(choice.config, raster_group=8) in choice.tunable.candidates(
            choice.call, choice.target
        )


@functools.cache
def default_choices(arch):
    return run.choices([make_workload(*row) for row in WORKLOADS], parse_target(arch), "cute")


@pytest.mark.parametrize("family", [*FAMILIES, "gemm_quantized again"])
@pytest.mark.parametrize("arch", ARCHS)
def test_every_family_compiles_for_every_architecture_and_fits(compiler, arch, family, tmp_path):
    """Where a family has several default kernels, the architectures take turns to compile them."""
    name, *again = family.split()
    choices = [choice for choice in default_choices(arch) if choice.tunable.name == name]
    for choice in choices:
        assert_fits(choice)
    choice = choices[(ARCHS.index(arch) + len(again) * len(choices) // 2) % len(choices)]
    if isinstance(config := choice.config, Config):
        assert registers(choice, tmp_path) * 128 * (1 + config.consumers) * config.blocks <= 1 << 16
    assert stack_bytes(choice, tmp_path) <= 128
    for lines in instructions(choice, tmp_path):  # Whatever is spilled stays out of the main loop's products.
        products = [i for i, line in enumerate(lines) if "MMA" in line] or [0]
        assert sum("LDL" in line or "STL" in line for line in lines[products[0] : products[-1]]) <= 4


_FORMATS = [{}, INT4, FP8_BLOCKS, {"weights": "mxfp4"}, {"weights": "int8"}, {**FP8_BLOCKS, "quantize_a": True}]
_SEARCHES = [{}, {"dtype": "float32"}, {"weights": "int8"}, {"bias": "queries"}, {"bias": "rows", "weights": "fp8"}]


@settings(max_examples=30)
@given(st.sampled_from(["a100", "rtx3090", "l4"]), sizes(10**5), sizes(10**5), sizes(100), st.data())
def test_any_shape_has_plans_that_fit(compiler, card, m, n, steps, data):
    k, weights, search = 128 * steps, data.draw(st.sampled_from(_FORMATS)), data.draw(st.sampled_from(_SEARCHES))
    rows = [
        ("matmul", {"m": m, "n": n, "k": k, **weights}),
        ("gated_matmul", {"m": m, "n": n, "k": k, **weights}),
        ("ragged_dot", {"m": m, "n": 8 * steps, "k": k, "groups": 9, **weights}),
        ("moe", {"tokens": m, **LAYER, "d": k, **(weights or {"backward": True})}),
        ("linear_cross_entropy", {"m": m, "d": k, "n": n, "backward": True}),
        ("matmul_top_k", {"m": m, "n": 64 * n, "d": k // 8, "k": min(steps, n), **search}),
    ]
    op, row = data.draw(st.sampled_from(rows))
    if op != "matmul":
        row.pop("quantize_a", None)
    choices = run.choices([make_workload(op, row)], parse_target(card), "cute")
    assert choices
    for choice in choices:
        assert_fits(choice)


def takes_kernels(card, op, **row):
    return bool(run.explain(make_workload(op, row), parse_target(card), None).choices())


@pytest.mark.parametrize("card", [name for name, card in CARDS.items() if card.arch != "sm_90a"] + ["b200@h100"])
def test_a_card_takes_the_kernels_that_must_win(card):
    assert not takes_kernels(card, "matmul", m=4096, n=4096, k=4096)
    assert not takes_kernels(card, "matmul", m=16, n=4096, k=4096)
    assert takes_kernels(card, "matmul", m=16, n=4096, k=4096, **INT4)
    assert takes_kernels(card, "gated_matmul", m=16, n=14336, k=4096)
    assert takes_kernels(card, "moe", tokens=16, **LAYER)
    assert takes_kernels(card, "knn", m=1, **ROWS)
    has_full_rate = "b200" not in card and "b300" not in card
    assert takes_kernels(card, "moe", tokens=8192, **LAYER) == has_full_rate
    assert takes_kernels(card, "linear_cross_entropy", m=8192, d=4096, n=128256) == has_full_rate


def test_a_small_card_states_its_limit_on_experts():
    shapes = [
        ((800, 16), "bfloat16"),
        ((800, 2), "int32"),
        ((800, 2), "float32"),
        *[((5000, 16, n), "bfloat16") for n in (32, 16)],
    ]
    arguments = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    assert "serve up to 4096 experts, and here are 5000" in str(jk.explain(jk.moe, *arguments, target="l4"))
    assert "kernels moe_route" in str(jk.explain(jk.moe, *arguments, target="b200"))


def test_a_call_with_symbolic_rows_that_the_framework_wins_is_explained():
    (m,) = jax.export.symbolic_shape("m")
    shapes = [((m, 4096), "bfloat16"), ((2, 4096, 4096), "bfloat16"), ((2,), "int32")]
    arguments = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    assert "tensor cores bound" in str(jk.explain(jk.ragged_dot, *arguments, target="b200"))


@pytest.mark.parametrize("card", ["a100", "b200"])
@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
def test_a_quantised_product_with_symbolic_rows_takes_the_kernel(card, dtype):
    """The batch may be one token, for which the plain version widens all the weights."""
    weights = jax.eval_shape(lambda w: jk.quantize(w, dtype), jax.ShapeDtypeStruct((4096, 4096), "bfloat16"))

    def kernels(m):
        x = jax.ShapeDtypeStruct((m, 4096), "bfloat16")
        explained = jk.explain(lambda x, w: jk.matmul(x, w, transpose_b=True), x, weights, target=card)
        return {choice.tunable.name for choice in explained.choices()}

    assert kernels(*jax.export.symbolic_shape("m")) == {"gemm_quantized"}
    assert not kernels(8192)
