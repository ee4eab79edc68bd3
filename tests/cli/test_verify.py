"""`jax-kernels doctor --verify`, on the double."""

import json
import operator
import os
import sys
import time
from functools import partial

import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels import cli, timing
from jax_kernels.bench import isolation, run, verify
from jax_kernels.bench.cases import BENCHMARKS
from jax_kernels.bench.deviations import worst_deviation
from jax_kernels.bench.workload import load_suite, make_workload
from jax_kernels.cli import verify as report
from jax_kernels.jax import scope
from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.kernels.quantized.planning.arguments import QuantizeArguments
from jax_kernels.kernels.search.planning.arguments import VerifyArguments
from jax_kernels.operations.quantized.array import LARGEST_VALUE
from jax_kernels.runtime.launch import unflatten
from jax_kernels.runtime.target import parse_target
from tests.support import double as the_double
from tests.support import models
from tests.support.families import PROGRAMS

SUITE = {f"{workload.op}: {workload.name}": workload for workload in load_suite(verify.SUITE)}
SMALL_SIZES = {"rows": 24, "m": 24, "tokens": 24, "n": 256, "d": 128, "k": 256, "groups": 4, "experts": 4}


def small(name):
    workload = SUITE[name]
    return workload.with_settings(
        **{key: min(workload[key], SMALL_SIZES[key]) for key in BENCHMARKS[workload.op].sizes}
    )


def in_this_process(generate, arguments, seconds):
    return generate(*arguments)


@pytest.fixture
def command(double, capsys, monkeypatch, cache_dir):
    """Runs some of the checks on small shapes, in this process, where kernels take 2 us and plain versions 5."""
    monkeypatch.setattr(scope, "local_target", lambda: double.target)
    monkeypatch.setattr(isolation, "in_own_process", in_this_process)
    monkeypatch.setattr(timing, "copies_beyond_l2", lambda inputs: [inputs])
    monkeypatch.setattr(timing, "device_rounds", lambda contenders: [[2.0], [5.0]])

    def invoke(names, *flags):
        monkeypatch.setattr(report, "load_suite", lambda path: [small(name) for name in names])
        monkeypatch.setattr(sys, "argv", ["jax-kernels", "doctor", "--verify", *flags])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return invoke


def results(out):
    return [check["result"] for check in json.loads(out)["checks"]]


def test_the_checks_launch_every_family_method_and_format():
    choices = run.choices(list(SUITE.values()), parse_target("h100"), "cute")
    launched = {choice.tunable.name for choice in choices}
    programs = (jk.explain(function, *arguments, target="h100") for function, *arguments in PROGRAMS.values())
    assert launched >= {choice.tunable.name for program in programs for choice in program.choices()}
    assert launched == the_double.KERNELS.keys() - {"scale", "activation"}  # The tests' own kernel, and torch's.
    methods = {choice.config.method for choice in choices if choice.tunable.name == "top_k"}
    assert methods == {"lanes", "block", "cluster", "split", "deep", "filter"}
    statics = [dict(choice.launch.spec.static) for choice in choices if choice.tunable.name == "gemm_quantized"]
    for is_ragged in (False, True):
        checked = {static["b_dtype"] for static in statics if bool(static["ragged"]) == is_ragged}
        assert checked == set(LARGEST_VALUE)


def test_right_kernels_pass(command):
    names = ["top_k: large k", "sample: few rows", "matmul: int4, few rows", "gated_matmul: gradients"]
    names += ["ragged_dot: forward", "moe: gradients", "linear_cross_entropy: gradients", "matmul_top_k: large k"]
    names += ["knn: int8, cosine", "linear_logprobs: gradients", "quantize: activations", "moe: all in fp8"]
    assert {SUITE[name].op for name in names} == BENCHMARKS.keys()
    status, out, _ = command(names)
    assert (status, out.splitlines()[-1]) == (0, f"{len(names)} checks: {len(names)} ok")
    assert all(words in out for words in ("double-sm_90a", f"jax-kernels {jk.__version__}", "driver:"))
    assert out.count(" 2.50") == len(names)
    assert len({name for name, *_ in the_double.launches}) > len(names)


def test_quantize_is_not_checked_against_itself(command, monkeypatch):
    def with_wrong_scales(static, slots, quantize=the_double.KERNELS["quantize"]):
        quantize(static, slots)
        models.view(unflatten(QuantizeArguments, slots).scales, (1,), np.float32)[0] *= 2

    monkeypatch.setitem(the_double.KERNELS, "quantize", with_wrong_scales)
    assert results(command(["quantize: activations"], "--json")[1]) == ["mismatch"]


@pytest.mark.parametrize("name", ["quantize: activations", "moe: all in fp8"])
def test_rounding_to_fp8_stays_within_its_limit(gpu, name):
    case = SUITE[name].case()
    gpu.needs(run.ours_in_jax(case, "cute"), *case.inputs()).or_skip()
    _, outcome = verify.work([SUITE[name]], compiles_ahead=False)
    assert outcome.result == "ok", outcome.remark


def spoil_a_tile(static, slots):
    models.gemm(static, slots)
    models.matrix(unflatten(GemmArguments, slots).out, static["out_dtype"])[0, :8, 64:128] *= 1.04


def spoil_a_neighbour(static, slots, search=the_double.KERNELS["search_verify"]):
    search(static, slots)
    winners = unflatten(VerifyArguments, slots).winners
    indices = models.view(winners.indices, (winners.k,), np.int32)
    indices[-1] = min(set(range(winners.k + 1)) - set(indices))


def test_faults_are_reported_and_hide_no_other_check(command, monkeypatch):
    monkeypatch.setitem(the_double.KERNELS, "gemm", spoil_a_tile)
    monkeypatch.setitem(the_double.KERNELS, "search_verify", spoil_a_neighbour)
    monkeypatch.setitem(the_double.KERNELS, "gemm_ragged", lambda static, slots: 700)
    status, out, _ = command(["matmul: few rows", "ragged_dot: forward", "knn: float32", "top_k: short rows"], "--json")
    assert (status, results(out)) == (1, ["mismatch", "failed", "mismatch", "ok"])
    product, ragged, search, selection = json.loads(out)["checks"]
    assert product["error"] == pytest.approx(0.04, abs=0.005)
    assert ("gemm_ragged" in ragged["remark"], "a neighbour's score" in search["remark"]) == (True, True)
    assert (selection["default"], selection["speed_up"]) == ("kernels", 2.5)


def test_a_new_worker_goes_on_after_a_crash_and_after_a_lost_device(command, monkeypatch):
    def crashes_once(generate, arguments, seconds):
        workers.append(arguments)
        messages = generate(*arguments)
        yield next(messages)
        if len(workers) == 1:
            raise isolation.ProcessLost("it crashed in /home/someone/jax_kernels/_ffi.so")
        yield from messages

    workers = []
    monkeypatch.setattr(isolation, "in_own_process", crashes_once)
    monkeypatch.setitem(the_double.KERNELS, "gemm", lambda static, slots: 700)
    monkeypatch.setattr(verify, "_device_still_works", lambda: False)
    status, out, _ = command(["top_k: short rows", "matmul: few rows", "top_k: short rows"])
    assert (status, out.splitlines()[-1], len(workers)) == (1, "3 checks: 2 failed, 1 ok", 3)
    assert ("it crashed in PATH" in out, "someone" in out) == (True, False)


@pytest.mark.parametrize(
    ("last_step", "seconds", "message"),
    [(partial(os._exit, 7), 60, "exit status 7"), (partial(time.sleep, 60), 0.2, "did not end in 0.2 s")],
)
def test_a_worker_that_crashes_or_hangs_is_lost(last_step, seconds, message):
    items = isolation.in_own_process(map, (operator.call, [partial(int, 1), last_step]), seconds)
    assert next(items) == 1
    with pytest.raises(isolation.ProcessLost, match=message):
        next(items)


def test_a_missing_profiler_fails_no_check(command, monkeypatch):
    def no_profiler(contenders):
        raise jk.KernelError(timing.NO_DEVICE_WORK_MESSAGE)

    monkeypatch.setattr(timing, "device_rounds", no_profiler)
    status, out, _ = command(["top_k: short rows"])
    assert (status, "it was not timed" in out) == (0, True)


def test_it_needs_a_gpu_that_can_run_the_target(command, monkeypatch):
    monkeypatch.setenv("JAX_KERNELS_TARGET", "h100-114sm")
    assert (run.running_target().sms, " as h100-114sm" in run.device_name()) == (114, True)
    monkeypatch.setenv("JAX_KERNELS_TARGET", "a100")
    status, _, err = command(["top_k: short rows"])
    assert (status, "JAX_KERNELS_TARGET is a100" in err, "cannot run" in err) == (2, True, True)
    monkeypatch.setattr(scope, "local_target", lambda: None)
    status, _, err = command(["top_k: short rows"])
    assert (status, "JAX finds none" in err) == (1, True)


def test_a_sampler_must_have_the_right_distribution_filters_and_logprobs():
    rng, workload = np.random.default_rng(0), make_workload("sample", {"rows": 768, "n": 16})
    logprobs = np.log(rng.dirichlet(np.ones(16), 768)).astype(np.float32)
    least_kept = np.median(logprobs, 1)
    noisy = logprobs + rng.gumbel(size=logprobs.shape)

    def fault(tokens, factor=1):
        drawn = factor * logprobs[np.arange(768), tokens]
        worst = worst_deviation(
            workload, [logprobs, None, np.ones(768)], [tokens, drawn], [np.full(768, 15), least_kept]
        )
        return None if worst.is_within_limit else worst.what

    right = np.where(logprobs >= least_kept[:, None], noisy, -np.inf).argmax(1)
    assert fault(right) is None
    assert "logprob" in fault(right, 1.04)
    assert "filter" in fault(noisy.argmax(1))
    assert "bias" in fault(logprobs.argmax(1))


def test_neighbours_that_tie_may_swap_and_nan_never_passes():
    workload = make_workload("matmul_top_k", {"m": 1, "n": 3, "d": 1, "k": 2})
    inputs, scores = [np.ones((1, 1)), np.array([[2.0], [2.0], [1.0]])], np.array([[2.0, 2.0]])

    def passes(our_scores, indices):
        return worst_deviation(workload, inputs, [our_scores, [indices]], [scores, [[0, 1]]]).is_within_limit

    assert [passes(scores, indices) for indices in ([1, 0], [0, 2], [0, 0], [0, 3])] == [True, False, False, False]
    assert not passes(scores * [1, np.nan], [0, 1])
    ones = np.ones(128, "bfloat16")
    assert not worst_deviation(
        SUITE["matmul: few rows"], [], [ones, np.full_like(ones, np.nan)], [ones, ones]
    ).is_within_limit
