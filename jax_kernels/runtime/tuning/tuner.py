"""The tuner, which finds a call's fastest configuration. The front end checks and times each one for it."""

import dataclasses
import functools
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.cache.key import source_digest
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.compile.pool import MAX_WORKERS, warm
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.progress import track
from jax_kernels.runtime.tuning import results as tuning_results

SEARCHES = ("descent", "all")
DEFAULT_BUDGET = 60.0  # seconds for each call
# Two runs of one kernel differ by about this much, even where each one's rounds agree.
LEAST_NOISE = 0.015


def tolerance(epsilon: float) -> float:
    """Another order of summing moves a result by a few roundings at most. A wrong tile moves it by its own size."""
    return max(4 * epsilon, 1e-3)


class Bench(Protocol):
    def agrees(self, choice: Choice) -> bool:
        """Whether this configuration gives the default one's results."""

    def time(self, choice: Choice) -> list[float]:
        """Microseconds a call, in each of several rounds."""


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The outcome for one call. `choice` has the default configuration unless another beat it."""

    choice: Choice
    default_microseconds: float
    microseconds: float
    timed: int
    rejected: dict[Any, str]
    beats_framework: bool | None = None  # It is timed only where the framework's own version was expected to win.

    @property
    def gain(self) -> float:
        return self.default_microseconds / self.microseconds

    def __str__(self) -> str:
        types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.choice.call.inputs)
        verdict = f"{self.gain:.2f}x the default with {self.choice.config}" if self.choice.is_tuned else "the default"
        counts = f"{self.timed} timed, {len(self.rejected)} rejected"
        contest = {None: "", True: "; it beats XLA, and now serves", False: "; XLA still serves"}[self.beats_framework]
        return f"{self.choice.tunable.name}({types}): {self.microseconds:.1f} us, {verdict} ({counts}){contest}"


class Tuning(tuple[Tuned, ...]):
    """An outcome for each call. It prints as a line for each."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no call is served by a kernel"


def _label(config: Any) -> str:
    return json.dumps(dataclasses.asdict(config), sort_keys=True)


def _neighbours(config: Any, field: str, candidates: list[Any]) -> list[Any]:
    """For each other value of one field, the candidate that has it and is otherwise most like `config`."""
    here = dataclasses.asdict(config)
    nearest: dict[Any, Any] = {}
    for other in sorted(candidates, key=lambda c: sum(here[key] != getattr(c, key) for key in here)):
        nearest.setdefault(getattr(other, field), other)
    return [other for value, other in nearest.items() if value != here[field]]


class _Search:
    def __init__(self, default: Choice, bench: Bench, memo: dict[str, list[float]], deadline: float) -> None:
        self.default, self.bench, self.memo, self.deadline = default, bench, memo, deadline
        self.rounds: dict[Any, list[float]] = {}
        self.rejected: dict[Any, str] = {}

    def choice(self, config: Any) -> Choice:
        return dataclasses.replace(self.default, config=config, is_tuned=config != self.default.config)

    def median(self, config: Any) -> float:
        return statistics.median(self.rounds[config]) if config in self.rounds else math.inf

    def best(self) -> Any:
        return min(self.rounds, key=self.median)

    def measure(self, config: Any) -> None:
        # Even with a memoised time the kernel is resolved, so that a winner is always one that can launch.
        kernel_cache.get(self.choice(config).launch.spec, self.default.target)
        if _label(config) not in self.memo:
            if not self.bench.agrees(self.choice(config)):
                raise KernelError("its results differ from the default configuration's")
            self.memo[_label(config)] = self.bench.time(self.choice(config))
        self.rounds[config] = self.memo[_label(config)]

    def attempt(self, configs: list[Any]) -> None:
        fresh = [config for config in configs if config not in self.rounds and config not in self.rejected]
        for start in range(0, len(fresh), MAX_WORKERS):
            if time.monotonic() >= self.deadline:
                return
            specs = {config: self.choice(config).launch.spec for config in fresh[start : start + MAX_WORKERS]}
            failed = warm((spec, self.default.target) for spec in specs.values())
            for config, spec in specs.items():
                try:
                    if spec in failed:
                        raise KernelError(failed[spec])
                    if time.monotonic() < self.deadline or not start:
                        self.measure(config)
                except RuntimeError as error:
                    self.rejected[config] = str(error)

    def winner(self) -> Any:
        best, default = self.best(), self.default.config
        return best if _is_faster(self.rounds[best], self.rounds[default]) else default


def _is_faster(rounds: list[float], rival: list[float]) -> bool:
    """By more than the noise."""
    noise = max(LEAST_NOISE * statistics.median(rival), *(max(each) - min(each) for each in (rounds, rival)))
    return statistics.median(rival) - statistics.median(rounds) > noise


def check_settings(search: str, budget: float) -> None:
    if search not in SEARCHES:
        raise ValueError(f"search must be 'descent' or 'all', got {search!r}")
    if not isinstance(budget, int | float) or not budget >= 0:
        raise ValueError(f"budget must be a number of seconds, zero or more, got {budget!r}")


def tune_call(
    chosen: Choice,
    make_bench: Callable[[Choice], Bench],
    search: str,
    budget: float,
    contest: Callable[[], Sequence[list[float]]] | None = None,
) -> Tuned:
    """Finds and stores the winner.

    Args:
      make_bench: it is given the default choice.
      contest: for a call that the framework is expected to win. It times the whole operation with the stored winner,
        and then with the framework's own version.
    """
    tunable, call, target = chosen.tunable, chosen.call, chosen.target
    default = Choice(tunable, call, target, tunable.default(call, target))
    about = tuning_results.subject(tunable, call, target)
    # Timings hold only for these very shapes, and for the kernel as it is now.
    version = kernel_cache.get(default.launch.spec, target).compiler
    basis = json.dumps([dataclasses.asdict(call), source_digest(tunable.entry.partition(":")[0]), version])
    earlier = tuning_results.read(tunable, call, target) or {"timings": {}, "overrules": False}
    memo = earlier["timings"].get(basis, {})

    state = _Search(default, make_bench(default), memo, time.monotonic() + budget)
    state.measure(default.config)
    candidates = list(tunable.candidates(call, target))
    state.attempt([chosen.config])
    if search == "all":
        state.attempt(candidates)
    start = None
    while search == "descent" and start != state.best():
        start = state.best()
        for field in dataclasses.fields(start):
            state.attempt(_neighbours(state.best(), field.name, candidates))

    won = state.choice(state.winner())
    kernel_cache.put_back(*won.kernel)
    store = functools.partial(tuning_results.write, about, won.config if won.is_tuned else None, {basis: memo})
    store(earlier["overrules"])
    tuned = Tuned(won, state.median(default.config), state.median(won.config), len(state.rounds), state.rejected)
    if not contest:
        return tuned
    ours, theirs = contest()
    store(overrules := _is_faster(ours, theirs))
    return dataclasses.replace(tuned, beats_framework=overrules)


def tune_calls(
    choices: Iterable[Choice],
    make_bench: Callable[[Choice], Bench],
    search: str,
    budget: float,
    contests: Mapping[Choice, Callable[[], Sequence[list[float]]]],
) -> Tuning:
    """Equal calls are tuned once."""
    distinct = list({(choice.tunable, choice.call): choice for choice in choices}.values())
    progress = track(distinct, len(distinct), "tuning")
    return Tuning(tune_call(choice, make_bench, search, budget, contests.get(choice)) for choice in progress)
