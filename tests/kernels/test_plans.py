"""Plans hold for any shape, and every kind of kernel compiles. None of this needs a GPU."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_kernels as jk
from jax_kernels.bench import run
from jax_kernels.bench.workload import load_suite, make_workload
from jax_kernels.jax.explain import list_decisions
from jax_kernels.kernels.gating.planning import tunables as gating
from jax_kernels.kernels.gemm.planning import dense as gemm
from jax_kernels.kernels.quantized.planning import tunables as quantized
from jax_kernels.kernels.sampling.planning import tunables as sampling
from jax_kernels.kernels.top_k.planning import heuristic
from jax_kernels.kernels.top_k.planning import tunables as top_k
from jax_kernels.kernels.top_k.planning.arguments import (
    ChunksArguments,
    FilterArguments,
    RowSamplerArguments,
    SampleSortArguments,
    TopKArguments,
)
from jax_kernels.runtime.architectures import ARCHITECTURES
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.launch import Pointer, Size, unflatten
from jax_kernels.runtime.target import parse_target
from jax_kernels.runtime.tunable import Array, Call
from tests.kernels.test_gemm import CONFIGS
from tests.support import scale
from tests.support.machine_code import instructions, stack_bytes
from tests.support.processes import ROOT
from tests.support.quantized import FORMATS, FP8, NIBBLES

H100 = parse_target("h100")
CARDS = st.sampled_from(["h100", "h100", "a100", "l4"]).map(parse_target)


def sizes(most):
    return st.floats(0, math.log2(most)).map(lambda exponent: int(2**exponent))


@settings(max_examples=400)
@given(
    sizes(10**6),
    sizes(2**31 - 1),
    sizes(4096),
    st.sampled_from(["float32", "bfloat16"]),
    st.sampled_from(list(ARCHITECTURES)),
)
def test_top_k_plans_fit(rows, n, k, dtype, arch):
    target, call = parse_target(arch), Call((Array((rows, max(n, k)), dtype),), top_k.Options(k))
    default, candidates = top_k.TOP_K.default(call, target), list(top_k.TOP_K.candidates(call, target))
    problem = heuristic.Problem(rows, max(n, k), k, 32 if dtype == "float32" else 16, target.shared_bytes)
    assert problem.capacity >= k + k // 8 + 4
    assert default in candidates
    assert all(heuristic.shared_bytes(problem, config) <= target.shared_bytes for config in candidates)
    assert target.has_clusters or all(config.cluster == 1 for config in candidates)
    scratch = sum(4 * math.prod(x.shape) for x in top_k.TOP_K.scratch(call, default))
    assert scratch <= max(16e6, rows * problem.vectors * 16 / 4)


@settings(max_examples=300)
@given(sizes(1000), sizes(10**5), sizes(10**4), sizes(10**4), st.booleans(), st.booleans(), st.booleans(), CARDS)
def test_gemm_plans_fit(batch, m, n, k, transpose_a, is_fp8, gated, target):
    transpose_a, dtype = transpose_a and not is_fp8, "float8_e4m3fn" if is_fp8 else "bfloat16"
    a, b = Array((batch, 16 * k, 8 * m) if transpose_a else (batch, m, 16 * k), dtype), Array((batch, n, 16 * k), dtype)
    call = Call((a, b, b)[: 2 + gated], gemm.Options("bfloat16", transpose_a, True, extras=("up",) * gated))
    candidates = list(gemm.GEMM.candidates(call, target))
    assert gemm.GEMM.default(call, target) in candidates
    assert all(config.stages >= 3 and config.shared_bytes <= target.shared_bytes for config in candidates)
    assert all(config.split_bytes <= config.stages * config.stage_bytes for config in candidates)


@settings(max_examples=250)
@given(
    sizes(10**5),
    sizes(10**5),
    sizes(10**5),
    st.sampled_from(list(FORMATS.values())),
    st.sampled_from([0, 0, 1, 300]),
    st.booleans(),
    st.booleans(),
    CARDS,
)
def test_quantized_plans_fit(m, n, k, format_, groups, gated, is_fp8, target):
    dtype, block, scales, zero_points = (*format_, *(None, (1, None), "float32", None)[len(format_) :])
    a = Array((1, m, 32 * k), dtype if is_fp8 and dtype == FP8 else "float16")
    b = Array((groups or 1, n, 16 * k), "uint8") if dtype in NIBBLES else Array((groups or 1, n, 32 * k), dtype)
    shape = (groups or 1, -(-n // block[0]), -(-32 * k // (block[1] or 32 * k)))
    own = {"": b, "_scales": Array(shape, scales), "_zero_points": Array(shape, zero_points)}
    named = {name + part: x for name in ("b", "up")[: 1 + gated] for part, x in own.items() if x.dtype}
    named |= {"a_scales": Array((1, m, -(-k // 4)), "float32")} if a.dtype == FP8 else {}
    named |= {"sizes": Array((1, groups), "int32")} if groups else {}
    options = quantized.Options("bfloat16", False, True, None, tuple(named)[1:], False, dtype, (1, 128), block)
    call = Call((a, *named.values()), options)
    candidates = quantized.QUANTIZED.candidates(call, target)
    assert quantized.QUANTIZED.refusal(call, target) is None
    assert quantized.QUANTIZED.default(call, target) in candidates
    for v in map(quantized.problem(call).tiled, candidates):
        assert v.stages >= 3 and (v.shared_bytes + 1024) * v.blocks <= target.shared_bytes + 1024
        assert v.split_bytes <= v.stages * v.stage_bytes and v.splits * v.slices <= -(-k // 4)


def selection_choices(shape, dtype, k, target, **options):
    select = functools.partial(jk.top_k, k=k, implementation="cute", **options)
    return list_decisions(select, [jax.ShapeDtypeStruct(shape, dtype)], target).choices()


@settings(max_examples=150)
@given(sizes(10**4), sizes(2**31 - 1), sizes(2**31 - 1), st.booleans(), st.sampled_from(list(ARCHITECTURES)))
def test_any_k_fits_any_card(rows, n, k, is_sorted, arch):
    for choice in selection_choices((rows, max(n, k)), "float32", k, parse_target(arch), sorted=is_sorted):
        arguments = choice.tunable.arguments(choice.call, choice.config, choice.target)
        if isinstance(arguments, ChunksArguments | FilterArguments):
            assert arguments.shared_bytes <= choice.target.shared_bytes
            assert arguments.capacity >= choice.call.options.k + 8
        elif isinstance(arguments, SampleSortArguments):
            assert arguments.shared_bytes <= choice.target.shared_bytes
            assert arguments.buckets.count * arguments.buckets.capacity >= choice.call.options.k
        else:  # These have neither lists nor dynamic shared memory.
            assert isinstance(arguments, TopKArguments | RowSamplerArguments)
        assert choice.config in choice.tunable.candidates(choice.call, choice.target)


def _suites(*names):
    return [workload for name in names for workload in load_suite(ROOT / f"benchmarks/suites/{name}.toml")]


def _searches():
    """Each option of a search, on long chunks and short ones, and for few queries and many."""
    shapes = [
        {"m": 1024, "n": 1 << 20, "d": 128, "k": 10},
        {"m": 4096, "n": 50_257, "d": 2048, "k": 100},
        {"m": 8, "n": 1 << 20, "d": 768, "k": 100},
        {"m": 1 << 20, "n": 1000, "d": 128, "k": 1},
    ]
    options = [
        *(("matmul_top_k", {"bias": bias}) for bias in ("rows", "queries")),
        ("matmul_top_k", {"dtype": "float32"}),
        ("knn", {"dtype": "float32", "metric": "cosine", "mask": "rows"}),
        ("knn", {"dtype": "float32", "metric": "dot", "mask": "queries"}),
        ("knn", {"metric": "cosine", "weights": "fp8"}),
        ("knn", {"dtype": "float16", "metric": "l2", "without_norms": True}),
    ]
    return [make_workload(op, shape | option) for shape in shapes for op, option in options]


@pytest.mark.parametrize(
    "workload",
    load_suite()
    + _suites("experts", "functions", "selection", "sampling", "products", "quantized", "loss")
    + _searches(),
    ids=lambda workload: workload.shape,
)
def test_default_kernels_do_not_spill(compiler, workload, tmp_path):
    """A long function may spill some words in the epilogue. Only an expert's may reload one between the products."""
    allowed = 96 if workload.settings.get("gating") else 32 if workload.settings.get("kind") else 0
    for number, choice in enumerate(run.choices([workload], H100, "cute")):
        (tmp_path / str(number)).mkdir()
        spilled = stack_bytes(choice, tmp_path / str(number))
        assert spilled <= allowed
        for lines in instructions(choice, tmp_path / str(number)) if spilled > 16 else ():
            products = [i for i, line in enumerate(lines) if "MMA" in line]
            between = lines[products[0] : products[-1]]
            assert not any("STL" in line for line in between)
            assert sum("LDL" in line for line in between) <= (1 if workload.settings.get("kind") else 0)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_kind_of_gemm_compiles_with_a_whole_epilogue(compiler, name, tmp_path):
    inputs = (Array((1, 512, 512), "float16"), Array((1, 501, 512), "float16"), *[Array((1, 1), "float32")] * 3)
    call = Call(inputs, gemm.Options("float32", False, True, "gelu_exact", gemm.VECTORS))
    assert stack_bytes(Choice(gemm.GEMM, call, H100, CONFIGS[name]), tmp_path) <= 64


@pytest.mark.parametrize("name", ["GATED_FORWARD", "GATE_BACKWARD", "SUM"])
def test_a_gated_layers_kernels_do_not_spill(compiler, name, tmp_path):
    x, w, hidden = (Array((1, *shape), "bfloat16") for shape in [(8192, 4096), (14336, 4096), (8192, 14336)])
    inputs = {"GATED_FORWARD": (x, w, w), "GATE_BACKWARD": (x, w, hidden, hidden), "SUM": (x, w, x, w)}[name]
    options = gemm.Options(
        "bfloat16", False, True, None if name == "SUM" else "silu", ("up",) * (name == "GATED_FORWARD")
    )
    tunable, call = getattr(gating, name), Call(inputs, options)
    assert stack_bytes(Choice(tunable, call, H100, tunable.default(call, H100)), tmp_path) == 0


@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if arch != "sm_90a"])
@pytest.mark.parametrize(
    ("shape", "dtype", "k"),
    [
        ((9000, 128), "float32", 8),
        ((1, 1 << 24), "bfloat16", 100),
        ((8, 100_000), "float32", 4096),
        ((1, 99_999), "int32", 9000),
    ],
)
def test_top_k_compiles_for_every_architecture(compiler, arch, shape, dtype, k, tmp_path):
    for choice in selection_choices(shape, dtype, k, parse_target(arch)):
        assert stack_bytes(choice, tmp_path) <= 64


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_sampler_compiles_for_every_architecture_and_fits(compiler, arch, tmp_path):
    target = parse_target(arch)
    call = Call((Array((2, 2**31 - 1), "float16"), Array((2, 2), "uint32")), sampling.Options(()))
    assert stack_bytes(Choice(sampling.SAMPLE, call, target, sampling.SAMPLE.default(call, target)), tmp_path) <= 64
    for config in sampling.SAMPLE.candidates(call, target):
        assert sampling.SAMPLE.arguments(call, config, target).shared_bytes <= target.shared_bytes


class Sizes(NamedTuple):
    rows: object
    columns: object


class Arguments(NamedTuple):
    x: object
    sizes: Sizes


def declared(arguments):
    tunable = dataclasses.replace(scale.declare(), arguments=lambda call, config, target: arguments)
    return tunable.launch(Call((Array((3, 4), "float32"),)), scale.Config(), H100)


def test_arguments_by_name_are_launched_as_by_position():
    listed = [Pointer(1), Size.of(0, -2), Size.of(0, 1)]
    assert declared(Arguments(sizes=Sizes(columns=listed[2], rows=listed[1]), x=listed[0])) == declared(listed)
    assert unflatten(Arguments, "abc") == Arguments("a", Sizes("b", "c"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([Pointer(0), Pointer(9)], "argument 1 of scale .* there are 2 buffers"),
        ([Pointer(-1)], "there are 2 buffers"),
        ([Size(2)], "there are 2 buffers"),
        ([Size.of(0, 7)], r"that buffer has the shape \(3, 4\)"),
        (Arguments(Pointer(0), Sizes(1, Size.of(1, -3))), "argument sizes.columns of scale"),
        ([1] * 65, "the limit is 64"),
    ],
)
def test_a_declaration_is_checked_against_its_buffers(arguments, words):
    with pytest.raises(ValueError, match=words):
        declared(arguments)
