"""Fits the cost models of the GEMM and of the quantised products to timings, and reports how well they then choose.

    python benchmarks/cost_model.py           fits to gemm-timings.json, and prints the constants
    python benchmarks/cost_model.py time      on an H100, with torch: makes that file anew
    python benchmarks/cost_model.py compile   fills the cache for `time`, on a host without a GPU

The fit sees the shapes of the benchmarks, and two thirds of some that are drawn at random. The other third is left out.
Regret is how much slower the model's choice is than the fastest tiling that was timed.
"""

import dataclasses
import functools
import json
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from jax_kernels import timing
from jax_kernels.bench import run, sweeps
from jax_kernels.bench.workload import Workload, load_suite, make_workload
from jax_kernels.jax import scope
from jax_kernels.kernels.gemm.arch.sm90.planning import cost_model
from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import ragged as ragged_gemm
from jax_kernels.kernels.gemm.planning import ragged_heuristic
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.quantized.planning import cost_model as quantized_model
from jax_kernels.kernels.quantized.planning import heuristic as quantized_heuristic
from jax_kernels.kernels.quantized.planning import tunables as quantized_plan
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.runtime import dtypes, loader
from jax_kernels.runtime.choice import Choice, compile_choices
from jax_kernels.runtime.target import parse_target
from jax_kernels.runtime.tunable import Array, Call

FORMAT = 2
HERE = Path(__file__).parent
TIMINGS = HERE / "gemm-timings.json"
H100 = parse_target("h100")
# Tilings that a model expects to be slower than its choice by more than this are not worth the GPU's time.
_WORTH_TIMING = 1.33
# How strongly the fit is drawn back to the package's constants, where the timings say little about one.
_PULL = 0.05


_TOKENS = (1, 4, 16, 30, 64, 128, 250, 1000)
_FORMATS: list[dict[str, Any]] = [
    {"weights": "fp8"},
    {"weights": "int4", "block": [1, 128]},
    {"weights": "mxfp4"},
    {"weights": "fp8", "block": [128, 128]},
    {"weights": "fp8", "block": [128, 128], "quantize_a": True},
]


def _quantized_problem(call: Call) -> Any:
    p = quantized_plan.problem(call)
    return quantized_heuristic.spread_over(p, ragged_heuristic.used_groups(p.m, p.groups)) if p.groups else p


# For each kernel, its model's module, and what that model is told of a call.
_KERNELS: dict[str, tuple[ModuleType, Callable[[Call], Any]]] = {
    "gemm": (cost_model, dense_gemm.gemm_problem),
    "gemm_summaries": (cost_model, summaries_tunable.problem),
    "gemm_ragged": (cost_model, lambda call: ragged_gemm.row_distributions(call).even),
    "gemm_quantized": (quantized_model, _quantized_problem),
}


class Timed(NamedTuple):
    group: str  # "fitted", "left out" or "suite"
    model: ModuleType
    problem: Any
    times: dict[Config, float]


def _drawn() -> Iterator[Workload]:
    """Layers from small to large, at every number of tokens from decoding to training."""
    draw = random.Random(0)

    def size(low: int, high: int, unit: int = 1) -> int:
        return max(1, round(low * (high / low) ** draw.random() / unit)) * unit

    for number in range(90):
        row = {
            "m": size(1, 128) if number % 5 == 0 else size(64, 8192),
            "n": size(512, 16384, 128),
            "k": size(512, 12288, 128),
        }
        if number < 66:
            yield make_workload("matmul", row)
        elif number < 78:
            yield make_workload("matmul", row | {"dtype": "fp8", "transpose_b": True})
        else:
            sizes = {
                "m": size(1024, 32768),
                "n": size(512, 4096, 128),
                "k": size(512, 4096, 128),
                "groups": size(4, 128),
            }
            yield make_workload("ragged_dot", sizes)
    for number in range(75):
        format_ = _FORMATS[number % len(_FORMATS)]
        row = {
            "m": draw.choice(_TOKENS),
            "n": size(1024, 28672, 128),
            "k": size(1024, 16384, 128),
        }
        op = "matmul" if number < 54 or "quantize_a" in format_ else "gated_matmul" if number < 66 else "ragged_dot"
        grouped = {"m": 8 * row["m"], "n": size(1024, 4096, 128), "k": size(1024, 4096, 128), "groups": size(8, 128)}
        yield make_workload(op, (grouped if op == "ragged_dot" else row) | format_)


def _workloads() -> list[tuple[str, Workload]]:
    suites = [*load_suite(), *sweeps.sweep("matmul")]
    suites += [x for name in ("products", "quantized", "tuning") for x in load_suite(HERE / "suites" / f"{name}.toml")]
    drawn = [("left out" if number % 3 == 2 else "fitted", workload) for number, workload in enumerate(_drawn())]
    return [*drawn, *(("suite", x) for x in suites if "matmul" in x.op or x.op == "ragged_dot")]


def _first_choice(workload: Workload) -> Choice:
    return run.choices([workload], H100, "cute")[0]


def _worth_timing(workload: Workload) -> list[Choice]:
    choice = _first_choice(workload)
    model, problem = _KERNELS[choice.tunable.name]
    configs = (
        c
        for c in choice.tunable.candidates(choice.call, H100)
        if c.raster_group == Config.raster_group and not c.keeps_a
    )
    expected = {config: model.microseconds(problem(choice.call), config, H100) for config in configs}
    least = min(expected.values())
    most = least * (_WORTH_TIMING if least < 200 else _WORTH_TIMING**0.4)  # Long products are easier to foresee.
    return [dataclasses.replace(choice, config=c) for c, time in expected.items() if time <= most]


def _time(choices: Sequence[Choice]) -> list[float]:
    import torch

    def random(x: Array) -> Any:
        if dtypes.is_integer(x.dtype):
            return torch.randint(128, x.shape, dtype=getattr(torch, x.dtype.replace("uint32", "int32")), device="cuda")
        return torch.randn(x.shape, dtype=torch.bfloat16, device="cuda").to(getattr(torch, x.dtype))

    def contender(choice: Choice) -> timing.Contender:
        scratch = tunable.scratch(call, choice.config)
        outputs = [*results, *map(kept, scratch)]
        step = loader.prepare_launch(choice.launch, H100, 0, [x.shape for x in (*inputs, *outputs)])
        addresses = [[[x.data_ptr() for x in (*each, *outputs)]] for each in copies]
        launch = functools.partial(loader.extension.Launches([step]).run, 0)
        return timing.Contender(launch, addresses, lambda _: torch.cuda.synchronize())

    tunable, call, kept = choices[0].tunable, choices[0].call, functools.cache(random)
    given = {i: torch.tensor(x, device="cuda") for i, x in tunable.examples(call).items()}
    inputs, results = (
        [given.get(i, random(x)) for i, x in enumerate(call.inputs)],
        list(map(random, tunable.results(call))),
    )
    copies = [inputs, *([x.clone() for x in inputs] for _ in range(timing.copy_count_beyond_l2(inputs) - 1))]
    return timing.medians(timing.device_rounds(list(map(contender, choices))))


def measure() -> None:
    rows, fields = [], [field.name for field in dataclasses.fields(Config) if not field.kw_only]
    for group, workload in _workloads():
        choices = _worth_timing(workload)
        times = [
            [*(int(getattr(c.config, name)) for name in fields), round(t, 2)]
            for c, t in zip(choices, _time(choices), strict=True)
        ]
        row = {"group": group, "op": workload.op, "settings": workload.settings, "times": times}
        rows.append(json.dumps(row, separators=(",", ":")))
    head = json.dumps({"format": FORMAT, "device": scope.local_gpu().device_kind, "columns": [*fields, "microseconds"]})
    TIMINGS.write_text(f'{head[:-1]}, "rows": [\n' + ",\n".join(rows) + "\n]}\n")


def load() -> Iterator[Timed]:
    for row in json.loads(TIMINGS.read_text())["rows"]:
        choice = _first_choice(make_workload(row["op"], row["settings"]))
        model, problem = _KERNELS[choice.tunable.name]
        possible = set(choice.tunable.candidates(choice.call, H100))
        if choice.tunable.name == "gemm_ragged":  # Its default is never a cluster.
            possible = {c for c in possible if c.cluster == 1}
        times = {config: t for *c, t in row["times"] if (config := Config(*c)) in possible}
        yield Timed(row["group"], model, problem(choice.call), times)


def regrets(rows: Sequence[Timed], costs: Any) -> np.ndarray:
    chosen = [min(row.times, key=lambda c: row.model.microseconds(row.problem, c, H100, costs)) for row in rows]
    return np.array([row.times[c] / min(row.times.values()) - 1 for row, c in zip(rows, chosen, strict=True)])


def fit(rows: Sequence[Timed], prior: Any) -> Any:
    """Least squares on the logarithms of the times. What counts most is the choice among each shape's fastest."""

    def costs_at(steps: np.ndarray) -> Any:
        return type(prior)(*(np.array(dataclasses.astuple(prior)) * np.exp(steps)).tolist())

    def residuals(steps: np.ndarray) -> np.ndarray:
        found, costs = [_PULL * steps], costs_at(steps)
        for _, model, problem, times in rows:
            measured = np.array(list(times.values()))
            expected = np.array([model.microseconds(problem, config, H100, costs) for config in times])
            errors, weights = np.log(expected / measured), scipy.special.softmax(-8 * np.log(measured))
            regret = scipy.special.softmax(-100 * np.log(expected)) @ np.log(measured / measured.min())
            found += [np.sqrt(weights) * (errors - 0.8 * (weights @ errors)), [2 * regret]]
        return np.concatenate(found)

    start = np.zeros(len(dataclasses.fields(prior)))
    fitted = costs_at(scipy.optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.02, max_nfev=20).x)
    return type(prior)(*(float(f"{value:.3g}") for value in dataclasses.astuple(fitted)))


def report() -> None:
    timed = list(load())
    for model in (cost_model, quantized_model):
        rows = [row for row in timed if row.model is model]
        print(model.__name__, fitted := fit([row for row in rows if row.group != "left out"], model.COSTS))
        for name, costs in {"the fit": fitted, "in the package": model.COSTS}.items():
            for group in ("fitted", "left out", "suite"):
                found = regrets([row for row in rows if row.group == group], costs)
                figures = f"mean {found.mean():.1%}, median {np.median(found):.1%}, worst {found.max():.1%}"
                print(f"{name}: regret on {len(found)} shapes ({group}): {figures}")


def precompile() -> None:
    print(compile_choices(choice for _, workload in _workloads() for choice in _worth_timing(workload)).checked())


if __name__ == "__main__":
    {"fit": report, "time": measure, "compile": precompile}[sys.argv[1] if sys.argv[1:] else "fit"]()
