"""The tuner, which finds a call's fastest configuration. The front end checks and times the candidates."""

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
MIN_RELATIVE_NOISE = 0.015


def tolerance(epsilon: float) -> float:
    """The relative error allowed between two configurations' results, in a dtype with this machine epsilon.

    Another order of summing moves a result by a few roundings at most. A wrong tile moves it by its own size.
    """
    return max(4 * epsilon, 1e-3)


class Bench(Protocol):
    """What a front end gives the tuner, to run the configurations of one call on the device."""

    def agrees(self, choice: Choice) -> bool:
        """Whether this configuration gives the default one's results."""

    def time(self, choice: Choice) -> list[float]:
        """The microseconds that one call takes, as measured in each of several rounds."""


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The outcome of tuning one call.

    Attributes:
      choice: the winner. It has the default configuration unless another beat it.
      default_microseconds: the median time of the default configuration.
      microseconds: the median time of the winner.
      timed: how many configurations were timed.
      rejected: the error of each configuration that failed to compile or run, or that gave other results.
      beats_framework: whether the winner beat the framework's own version. That is timed only where it was
        expected to win, and elsewhere this is None.
    """

    choice: Choice
    default_microseconds: float
    microseconds: float
    timed: int
    rejected: dict[Any, str]
    beats_framework: bool | None = None

    @property
    def gain(self) -> float:
        return self.default_microseconds / self.microseconds

    def __str__(self) -> str:
        types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.choice.call.inputs)
        verdict = f"{self.gain:.2f}x the default with {self.choice.config}" if self.choice.is_tuned else "the default"
        counts = f"{self.timed} timed, {len(self.rejected)} rejected"
        line = f"{self.choice.tunable.name}({types}): {self.microseconds:.1f} us, {verdict} ({counts})"
        if self.beats_framework is None:
            return line
        return f"{line}; it beats XLA, and now serves" if self.beats_framework else f"{line}; XLA still serves"


class Tuning(tuple[Tuned, ...]):
    """The outcomes of tuning all calls of a program. It prints as one line for each call."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no call is served by a kernel"


def _config_key(config: Any) -> str:
    return json.dumps(dataclasses.asdict(config), sort_keys=True)


def _neighbours(config: Any, field: str, candidates: list[Any]) -> list[Any]:
    """For each other value of one field, the candidate that has it and is otherwise most like `config`."""
    current = dataclasses.asdict(config)
    nearest: dict[Any, Any] = {}
    for other in sorted(candidates, key=lambda c: sum(current[key] != getattr(c, key) for key in current)):
        nearest.setdefault(getattr(other, field), other)
    return [other for value, other in nearest.items() if value != current[field]]


class _Search:
    """The state of the search for one call.

    `rounds` has the times of each configuration that this search has tried. `stored_rounds` has the times that are kept
    in the tuning result, by `_config_key`, so that a later search need not measure them again.
    """

    def __init__(self, default: Choice, bench: Bench, stored_rounds: dict[str, list[float]], deadline: float) -> None:
        self.default, self.bench, self.stored_rounds, self.deadline = default, bench, stored_rounds, deadline
        self.rounds: dict[Any, list[float]] = {}
        self.rejected: dict[Any, str] = {}

    def choice(self, config: Any) -> Choice:
        return dataclasses.replace(self.default, config=config, is_tuned=config != self.default.config)

    def median(self, config: Any) -> float:
        return statistics.median(self.rounds[config]) if config in self.rounds else math.inf

    def best(self) -> Any:
        return min(self.rounds, key=self.median)

    def measure(self, config: Any) -> None:
        # The kernel is fetched even if its time is already stored, so that a winner is always one that can launch.
        kernel_cache.get(self.choice(config).launch.spec, self.default.target)
        if _config_key(config) not in self.stored_rounds:
            if not self.bench.agrees(self.choice(config)):
                raise KernelError("its results differ from the default configuration's")
            self.stored_rounds[_config_key(config)] = self.bench.time(self.choice(config))
        self.rounds[config] = self.stored_rounds[_config_key(config)]

    def try_configs(self, configs: list[Any]) -> None:
        """Compiles and measures the untried configurations, in batches, until the deadline passes.

        A first batch that was started in time is measured whole, even if compiling it used up the budget.
        """
        untried = [config for config in configs if config not in self.rounds and config not in self.rejected]
        for start in range(0, len(untried), MAX_WORKERS):
            if time.monotonic() >= self.deadline:
                return
            specs = {config: self.choice(config).launch.spec for config in untried[start : start + MAX_WORKERS]}
            failed = warm((spec, self.default.target) for spec in specs.values())
            for config, spec in specs.items():
                if spec in failed:
                    self.rejected[config] = failed[spec]
                elif start == 0 or time.monotonic() < self.deadline:
                    try:
                        self.measure(config)
                    except RuntimeError as error:
                        self.rejected[config] = str(error)

    def descend(self, candidates: list[Any]) -> None:
        """Coordinate descent: varies each field of the best configuration in turn, until a whole pass gains nothing."""
        start = None
        while start != self.best():
            start = self.best()
            for field in dataclasses.fields(start):
                self.try_configs(_neighbours(self.best(), field.name, candidates))

    def winner(self) -> Any:
        """The fastest configuration, or the default if that is within the noise of it."""
        best, default = self.best(), self.default.config
        return best if _is_faster(self.rounds[best], self.rounds[default]) else default


def _is_faster(rounds: list[float], rival_rounds: list[float]) -> bool:
    """Whether the median of `rounds` is below that of `rival_rounds` by more than the noise in the timings."""
    noise = max(
        MIN_RELATIVE_NOISE * statistics.median(rival_rounds),
        *(max(times) - min(times) for times in (rounds, rival_rounds)),
    )
    return statistics.median(rival_rounds) - statistics.median(rounds) > noise


def check_settings(search: str, budget: float) -> None:
    if search not in SEARCHES:
        raise ValueError(f"search must be 'descent' or 'all', got {search!r}")
    if not isinstance(budget, int | float) or not budget >= 0:
        raise ValueError(f"budget must be a number of seconds, zero or more, got {budget!r}")


def tune_call(
    current: Choice,
    make_bench: Callable[[Choice], Bench],
    search: str,
    budget: float,
    time_against_framework: Callable[[], Sequence[list[float]]] | None = None,
) -> Tuned:
    """Finds the fastest configuration for one call, and stores it as the call's tuning result.

    Args:
      current: the call, in the configuration that serves it now.
      make_bench: builds the `Bench` for this call, given the choice with the default configuration.
      time_against_framework: only for a call on which the framework is expected to be faster. It returns the times of
        the whole operation with the stored winner, and then with the framework's own version.
    """
    tunable, call, target = current.tunable, current.call, current.target
    default = Choice(tunable, call, target, tunable.default(call, target))
    result_key = tuning_results.result_key(tunable, call, target)
    # Timings hold only for these very shapes, and for the kernel as it is now.
    spec = default.launch.spec
    compiler = kernel_cache.get(spec, target).compiler
    timings_key = json.dumps([dataclasses.asdict(call), source_digest(spec.module), compiler])
    earlier = tuning_results.read(tunable, call, target) or {"timings": {}, "overrules": False}
    stored_rounds = earlier["timings"].get(timings_key, {})

    state = _Search(default, make_bench(default), stored_rounds, time.monotonic() + budget)
    state.measure(default.config)
    candidates = list(tunable.candidates(call, target))
    state.try_configs([current.config])
    if search == "all":
        state.try_configs(candidates)
    else:
        state.descend(candidates)

    winner = state.choice(state.winner())
    kernel_cache.restore_to_disk(*winner.kernel)
    store = functools.partial(
        tuning_results.write, result_key, winner.config if winner.is_tuned else None, {timings_key: stored_rounds}
    )
    store(earlier["overrules"])  # The comparison below runs the whole operation, which must find the winner stored.
    tuned = Tuned(winner, state.median(default.config), state.median(winner.config), len(state.rounds), state.rejected)
    if not time_against_framework:
        return tuned
    our_rounds, framework_rounds = time_against_framework()
    overrules = _is_faster(our_rounds, framework_rounds)
    store(overrules)
    return dataclasses.replace(tuned, beats_framework=overrules)


def tune_calls(
    choices: Iterable[Choice],
    make_bench: Callable[[Choice], Bench],
    search: str,
    budget: float,
    comparisons: Mapping[Choice, Callable[[], Sequence[list[float]]]],
) -> Tuning:
    """Tunes each distinct call once. `comparisons` has the `time_against_framework` of the choices that need one."""
    distinct = list({(choice.tunable, choice.call): choice for choice in choices}.values())
    progress = track(distinct, len(distinct), "tuning")
    return Tuning(tune_call(choice, make_bench, search, budget, comparisons.get(choice)) for choice in progress)
