"""Fits the GEMM's cost model (kernels/gemm/sm90/cost_model.py) to timings, and reports how well it then chooses.

    python benchmarks/cost_model.py           fits to results/gemm-timings.json, and prints the constants
    python benchmarks/cost_model.py time      on an H100, with torch: makes that file anew
    python benchmarks/cost_model.py compile   fills the cache for `time`, on a host without a GPU

The fit sees two thirds of the drawn shapes. The other third, and the shapes of the benchmark suite, are left out.
Regret is how much slower the model's choice is than the fastest tiling that was timed.
"""

import dataclasses
import functools
import json
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from jax_kernels import timing
from jax_kernels.bench import run
from jax_kernels.bench.workload import Workload, load_suite, make_workload
from jax_kernels.jax import scope
from jax_kernels.kernels.gemm import heuristic, plan, ragged_plan
from jax_kernels.kernels.gemm.sm90.cost_model import COSTS, Costs, Problem, microseconds
from jax_kernels.kernels.search import summaries_plan
from jax_kernels.runtime import dtypes, loader
from jax_kernels.runtime.choice import Choice, compile_choices
from jax_kernels.runtime.target import parse_target
from jax_kernels.runtime.tunable import Array

FORMAT = 1
TIMINGS = Path(__file__).with_name("results") / "gemm-timings.json"
H100 = parse_target("h100")
_PROBLEMS = {"gemm": plan.problem, "gemm_summaries": summaries_plan.problem}
_PROBLEMS["gemm_ragged"] = lambda call: ragged_plan.spreads(call).even
# Tilings that the model expects to be slower than its choice by more than this are not worth the GPU's time.
_WORTH_TIMING = 1.5
# Where the fit starts, and what it is drawn back to where the timings say little about a constant.
_PRIOR = Costs(0.63, 0.32, 0.62, 1.3, 1.5, 0.41, 2.3, 0.32, 1.6, 3.9, 0.004, 0.04, 1.2, 0.91)
_PULL = 0.05


class Timed(NamedTuple):
    group: str  # "fitted", "left out" or "suite"
    problem: Problem
    times: dict[heuristic.Config, float]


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


def _calls() -> Iterator[tuple[str, Problem, list[Choice]]]:
    drawn = [("left out" if number % 3 == 2 else "fitted", workload) for number, workload in enumerate(_drawn())]
    for group, workload in [*drawn, *(("suite", workload) for workload in load_suite() if workload.op != "top_k")]:
        choice = run.choices([workload], H100, "cute")[0]
        problem = _PROBLEMS[choice.tunable.name](choice.call)
        expected = {config: microseconds(problem, config, H100) for config in heuristic.tilings(problem, H100.sms)}
        most = min(expected.values()) * (1.15 if group == "suite" else _WORTH_TIMING)
        yield group, problem, [dataclasses.replace(choice, config=c) for c, time in expected.items() if time <= most]


def _time(choices: Sequence[Choice]) -> list[float]:
    import torch

    def random(x: Array) -> Any:
        if dtypes.is_integer(x.dtype):
            return torch.randint(128, x.shape, dtype=getattr(torch, x.dtype.replace("uint32", "int32")), device="cuda")
        return torch.randn(x.shape, dtype=torch.bfloat16, device="cuda").to(getattr(torch, x.dtype))

    def contender(choice: Choice) -> timing.Contender:
        scratch = tunable.scratch(call, choice.config)
        outputs = [*results, *map(kept, scratch)]
        step = loader.step_of(choice.launch, H100, 0, [x.shape for x in (*inputs, *outputs)])
        addresses = [[[x.data_ptr() for x in (*each, *outputs)]] for each in copies]
        launch = functools.partial(loader.extension.Launches([step]).run, 0)
        return timing.Contender(launch, addresses, lambda _: torch.cuda.synchronize())

    tunable, call, kept = choices[0].tunable, choices[0].call, functools.cache(random)
    given = {i: torch.tensor(x, device="cuda") for i, x in tunable.examples(call).items()}
    inputs, results = (
        [given.get(i, random(x)) for i, x in enumerate(call.inputs)],
        list(map(random, tunable.results(call))),
    )
    copies = [inputs, *([x.clone() for x in inputs] for _ in range(timing.copies_to_spill(inputs) - 1))]
    return timing.medians(timing.device_rounds(list(map(contender, choices))))


def measure() -> None:
    rows = []
    for group, problem, choices in _calls():
        times = [[*dataclasses.astuple(c.config), round(t, 2)] for c, t in zip(choices, _time(choices), strict=True)]
        rows.append(json.dumps({"group": group, "problem": dataclasses.asdict(problem), "times": times}))
        fields = [*(field.name for field in dataclasses.fields(heuristic.Config)), "microseconds"]
        head = json.dumps({"format": FORMAT, "device": scope.local_gpu().device_kind, "columns": fields})
        TIMINGS.write_text(f'{head[:-1]}, "rows": [\n' + ",\n".join(rows) + "\n]}\n")


def load() -> list[Timed]:
    rows = json.loads(TIMINGS.read_text())["rows"]
    return [Timed(x["group"], Problem(**x["problem"]), {heuristic.Config(*c): t for *c, t in x["times"]}) for x in rows]


def regrets(rows: Sequence[Timed], costs: Costs) -> np.ndarray:
    chosen = [min(row.times, key=lambda c: microseconds(row.problem, c, H100, costs)) for row in rows]
    return np.array([row.times[c] / min(row.times.values()) - 1 for row, c in zip(rows, chosen, strict=True)])


def fit(rows: Sequence[Timed]) -> Costs:
    """Least squares on the logarithms of the times. What counts most is the order of each shape's fastest tilings."""

    def costs_at(steps: np.ndarray) -> Costs:
        return Costs(*(np.array(dataclasses.astuple(_PRIOR)) * np.exp(steps)).tolist())

    def residuals(steps: np.ndarray) -> np.ndarray:
        found, costs = [_PULL * steps], costs_at(steps)
        for _, problem, times in rows:
            measured = np.array(list(times.values()))
            errors = np.log([microseconds(problem, config, H100, costs) for config in times] / measured)
            weights = (measured.min() / measured) ** 8
            weights /= weights.sum()
            found += [np.sqrt(weights) * (errors - 0.8 * (weights @ errors))]
        return np.concatenate(found)

    start = np.zeros(len(dataclasses.fields(Costs)))
    fitted = costs_at(scipy.optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.02).x)
    return Costs(*(float(f"{value:.3g}") for value in dataclasses.astuple(fitted)))


def report() -> None:
    rows = load()
    fitted = fit([row for row in rows if row.group == "fitted"])
    print(fitted)
    for name, costs in {"the fit": fitted, "in the package": COSTS}.items():
        for group in ("fitted", "left out", "suite"):
            found = regrets([row for row in rows if row.group == group], costs)
            figures = f"mean {found.mean():.1%}, median {np.median(found):.1%}, worst {found.max():.1%}"
            print(f"{name}: regret on {len(found)} shapes ({group}): {figures}")


def precompile() -> None:
    print(compile_choices(choice for _, _, choices in _calls() for choice in choices).checked())


if __name__ == "__main__":
    {"fit": report, "time": measure, "compile": precompile}[sys.argv[1] if sys.argv[1:] else "fit"]()
