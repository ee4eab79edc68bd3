"""What users stored with earlier releases goes on working, and so do calls of the functions that the manual shows."""

import dataclasses
import inspect
import json
import platform
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_kernels as jk
from jax_kernels import authoring
from jax_kernels.bench.record import load_record
from jax_kernels.runtime.target import device_target
from jax_kernels.runtime.tuning import results as tuning_results
from tests.support import data, oracle
from tests.support.families import RELEASED_PROGRAMS, SELECTIONS

RELEASED = Path(__file__).parent / "stored" / "released"


def winner(result):
    """A stored configuration, with today's names for its fields."""
    return {{"band": "raster_group"}.get(name, name): value for name, value in result["config"].items()}


@pytest.mark.parametrize(
    ("kernel", "function", "inputs"),
    [
        ("top_k", lambda x: jk.top_k(x, 16), [((3000, 200), "float32")]),
        ("gemm", jk.matmul, [((96, 8192), "bfloat16"), ((8192, 1024), "bfloat16")]),
    ],
)
def test_tuning_results_are_found_and_used(cache_dir, kernel, function, inputs):
    shutil.copytree(RELEASED / "tuning", cache_dir / "tuning")
    (file,) = (RELEASED / "tuning").glob(f"{kernel}-*.json")
    (choice,) = jk.explain(function, *(jax.ShapeDtypeStruct(*x) for x in inputs), target="h100").choices()
    stored = winner(json.loads(file.read_text()))
    assert choice.is_tuned
    assert {key: getattr(choice.config, key) for key in stored} == stored


@pytest.mark.parametrize(
    ("model", "capability", "sms"),
    [("NVIDIA GH200 480GB", (9, 0), 132), ("NVIDIA H800", (9, 0), 132), ("NVIDIA L4", (8, 9), 58)],
)
def test_a_result_under_a_drivers_name_is_found_for_the_target_that_doctor_prints(cache_dir, model, capability, sms):
    (file,) = (RELEASED / "tuning").glob("top_k-*.json")
    (cache_dir / "tuning").mkdir(parents=True)
    (cache_dir / "tuning" / "top_k-0.json").write_text(json.dumps(json.loads(file.read_text()) | {"gpu": model}))

    def is_tuned(target):
        (choice,) = jk.explain(jk.top_k, jax.ShapeDtypeStruct((3000, 200), "float32"), 16, target=target).choices()
        return bool(tuning_results.read(choice.tunable, choice.call, choice.target))

    assert is_tuned(device_target(model, capability, sms).spelling)
    assert not is_tuned("h100")


NEW_FIELDS = ("arch", "step_bytes", "epilogue_buffers", "may_promote", "scales_weights", "uses_mma_sync", "stream_k")
RESULTS = json.loads((RELEASED.parent / "0.2.0" / "tuning.json").read_text())


def test_the_results_of_0_2_0_are_chosen_for_every_kernel_family_and_on_an_l4(cache_dir):
    (cache_dir / "tuning").mkdir(parents=True)
    for name, result in RESULTS.items():
        (cache_dir / "tuning" / name).write_text(json.dumps(result))
    chosen = set()
    for target, programs in (
        ("h100", RELEASED_PROGRAMS),
        (device_target("NVIDIA L4", (8, 9), 58).spelling, SELECTIONS),
    ):
        for function, *arguments in programs.values():
            for choice in jk.explain(function, *arguments, target=target).choices():
                if len(list(choice.tunable.candidates(choice.call, choice.target))) > 1:
                    assert choice.is_tuned, (target, choice.tunable.name)
                    fields = {
                        name: x for name, x in dataclasses.asdict(choice.config).items() if name not in NEW_FIELDS
                    }
                    chosen.add((target == "h100", frozenset(fields.items())))
    assert chosen == {(result["gpu"] == "h100", frozenset(winner(result).items())) for result in RESULTS.values()}


def test_a_stored_winner_that_is_no_longer_a_candidate_gives_the_default(cache_dir):
    (file,) = (RELEASED / "tuning").glob("gemm-*.json")
    result = json.loads(file.read_text())
    (cache_dir / "tuning").mkdir(parents=True)
    (cache_dir / "tuning" / file.name).write_text(json.dumps(result | {"config": result["config"] | {"tile_n": 7}}))
    operands = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((96, 8192), (8192, 1024))]
    (choice,) = jk.explain(jk.matmul, *operands, target="h100").choices()
    assert not choice.is_tuned and choice.config == choice.tunable.default(choice.call, choice.target)


def test_a_benchmark_record_opens():
    (row,) = load_record(RELEASED / "record.json").rows
    assert (row.workload.shape, row.ours, round(row.speed_up, 2)) == ("rows=64 n=50257 k=40 float32", 10.33, 3.81)


def exported_head():
    """Float32 logits of [rows, 64] by [256, 64], and their top 4, for an H100 on an x86-64 host."""
    return jax.export.deserialize(bytearray((RELEASED / "head.export").read_bytes()))


def test_an_export_lowers_to_the_calls_that_we_register():
    inputs = jax.ShapeDtypeStruct((3, 64), "bfloat16"), jax.ShapeDtypeStruct((256, 64), "bfloat16")
    text = jax.jit(exported_head().call).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @jax_kernels_v1") == 2


def test_an_export_runs(gpu):
    gpu.or_skip()
    if platform.machine() != "x86_64":
        pytest.skip("it was exported for x86-64")
    for rows in (1, 300):
        hidden, table = data.normal((rows, 64), "bfloat16"), data.normal((256, 64), "bfloat16")
        logits, *selected = exported_head().call(hidden, table)
        oracle.assert_rounded_once(np.asarray(logits), oracle.matmul(hidden, table.T))
        oracle.assert_selects(selected, oracle.top_k(logits, 4))


INTERFACE = json.loads((RELEASED / "interface.json").read_text())


def parameters(function):
    """Each one's name, kind and default."""
    listed = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else "function" if callable(p.default) else p.default]
        for p in listed
    ]


@pytest.mark.parametrize("module", ["jax_kernels", "jax_kernels.authoring", "jax_kernels.torch"])
def test_every_released_call_still_binds(module):
    found = {"jax_kernels": jk, "jax_kernels.authoring": authoring}.get(module) or pytest.importorskip(module)
    assert set(INTERFACE[module]) <= set(found.__all__)
    for name, released in INTERFACE[module].items():
        now = json.loads(json.dumps(parameters(getattr(found, name)))) if released else []
        by_name = {parameter[0]: parameter for parameter in now}
        for position, (key, kind, default) in enumerate(released or ()):
            assert default in ("required", by_name[key][2]), (name, key)
            assert kind != "POSITIONAL_OR_KEYWORD" or now[position][:2] == [key, kind], (name, key)
        assert {key for key, kind, default in now if default == "required" and not kind.startswith("VAR")} <= {
            key for key, _, default in released or () if default == "required"
        }
