"""How each call of a program is served, as `explain` shows it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jax_kernels.runtime.choice import Choice, no_kernel_error, precompile_choices
from jax_kernels.runtime.compile.pool import Compiled
from jax_kernels.runtime.tunable import Array

_NO_CALLS = "no call of jax-kernels needs a kernel"

Rounds = Sequence[list[float]]  # the microseconds of each round, first for the kernel and then for the framework


class FrameworkComparison(NamedTuple):
    """A call on which the framework is expected to beat the kernel, with what the tuner needs to time both."""

    choice: Choice
    operands: Sequence[Array]  # the types of the operands that are present
    ranges: Sequence[range]  # for each of them, where its values lie if they are indices or sizes
    call: Callable[..., Any]  # makes the call again, given an `implementation` and then those operands

    def examples(self) -> dict[int, np.ndarray]:
        """Values for the operands that hold indices or sizes, by position. The others may be filled at random.

        The first operand is never among them: it holds data, even if those are integers.
        """
        random = np.random.default_rng(0)
        return {
            i: random.integers(values.start, values.stop, x.shape, x.dtype)
            for i, (x, values) in enumerate(zip(self.operands, self.ranges, strict=True))
            if i > 0 and x.dtype in ("int32", "int64")
        }


@dataclasses.dataclass(frozen=True)
class Decision:
    """How one call is served: by a kernel, or by the framework for a stated reason.

    Attributes:
      operation: the name of the operation, or of a user's own kernel.
      operands: the operands' dtypes and shapes, as text.
      outcome: the kernel that serves the call, or the reason why none does.
      is_error: whether the call fails, because no kernel serves it and one was demanded.
      results: the results' dtypes and shapes, as text.
      transposed: the operands that are read as their transposes.
      copies: each operand that is copied before the kernel runs, and why.
      comparison: what the tuner needs to time the kernel against a framework that is expected to win.
      framework: whose version of the operation runs where no kernel does.
      pending_call: text that identifies the call, if it can be decided only once XLA has partitioned it; or empty.
      is_further_launch: whether it is another kernel of the call that the decision before it belongs to.
    """

    operation: str
    operands: str
    outcome: Choice | str
    is_error: bool = False
    results: str = ""
    transposed: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    comparison: FrameworkComparison | None = dataclasses.field(default=None, compare=False, repr=False)
    framework: str = dataclasses.field(default="XLA", repr=False)
    pending_call: str = dataclasses.field(default="", repr=False)
    is_further_launch: bool = dataclasses.field(default=False, repr=False)

    @property
    def served_by(self) -> str:
        if isinstance(self.outcome, str):
            if self.is_error:
                return f"error: {self.outcome}"
            if self.pending_call:
                return f"undecided: {self.outcome}"
            return f"{self.framework}: {self.outcome}"
        origin = "tuned" if self.outcome.is_tuned else "default"
        return f"kernel {self.outcome.tunable.name} for {self.outcome.target.name}, {origin} {self.outcome.config}"

    def __str__(self) -> str:
        notes = {"gives": self.results, "transposes": ", ".join(self.transposed), "copies": ", ".join(self.copies)}
        parts = [self.served_by, *(f"{verb} {what}" for verb, what in notes.items() if what)]
        return f"{self.operation}({self.operands}) -> {'; '.join(parts)}"


def _kernel_text(choice: Choice) -> str:
    """A kernel's name, with its tile's size if it has tiles."""
    tile = "x".join(str(getattr(choice.config, name)) for name in ("tile_m", "tile_n") if hasattr(choice.config, name))
    notes = ", ".join(filter(None, (tile, "tuned" if choice.is_tuned else "")))
    return f"{choice.tunable.name} ({notes})" if notes else choice.tunable.name


def _short_line(launches: Sequence[Decision]) -> str:
    """The line of a call, given the decision for each of its launches."""
    first = launches[0]
    kernels = dict.fromkeys(_kernel_text(x.outcome) for x in launches if isinstance(x.outcome, Choice))
    served_by = f"kernel{'s' if len(kernels) > 1 else ''} {', '.join(kernels)}" if kernels else first.served_by
    copies = f"; copies {', '.join(first.copies)}" if first.copies else ""
    return f"{first.operation}({first.operands}) -> {served_by}{copies}"


class Collective(NamedTuple):
    """One exchange between devices that a call makes.

    Attributes:
      operation: the public function that makes it, in its forward or its backward pass.
      kind: "all-to-all", "all-gather", "all-reduce" or "reduce-scatter".
      array: the dtype and the shape on one device, as text.
      devices: how many devices take part.
      received: the bytes that each of them receives.
      is_further_round: whether it runs only for tokens that did not fit in the first round of `moe`.
    """

    operation: str
    kind: str
    array: str
    devices: int
    received: int
    is_further_round: bool = False

    def __str__(self) -> str:
        when = " in each further round" if self.is_further_round else ""
        size = f"{self.received:,}" if isinstance(self.received, int) else self.received
        return (
            f"{self.operation}: {self.kind} of {self.array} on {self.devices} devices; each receives {size} bytes{when}"
        )


class Explanation(tuple[Decision, ...]):
    """The decisions for all calls of a program. It prints as a short line for each call and each collective."""

    collectives: tuple[Collective, ...]

    def __new__(cls, decisions: Iterable[Decision] = (), collectives: Iterable[Collective] = ()) -> Self:
        made = super().__new__(cls, decisions)
        made.collectives = tuple(collectives)
        return made

    def __repr__(self) -> str:
        calls: list[list[Decision]] = []
        for decision in self:
            if decision.is_further_launch and calls:
                calls[-1].append(decision)
            else:
                calls.append([decision])
        return "\n".join([*map(_short_line, calls), *map(str, self.collectives)]) or _NO_CALLS

    def details(self) -> str:
        """A line for each launch, with its target, its whole configuration, its results and what it transposes."""
        return "\n".join(map(str, (*self, *self.collectives))) or _NO_CALLS

    def choices(self, *, include_slower: bool = False) -> list[Choice]:
        """The choice of each call that a kernel serves. Raises ValueError if a call fails or is still undecided.

        With `include_slower`, it also has the kernels that were not taken because XLA is expected to be faster.
        """
        for decision in self:
            if decision.pending_call:
                raise ValueError(f"the kernels of {decision.operation} cannot be named: {decision.outcome}")
            if decision.is_error:
                raise no_kernel_error(decision.operation, str(decision.outcome))
        outcomes = [
            decision.comparison.choice if include_slower and decision.comparison else decision.outcome
            for decision in self
        ]
        return [outcome for outcome in outcomes if isinstance(outcome, Choice)]

    def comparisons(self, time: Callable[[FrameworkComparison], Rounds]) -> dict[Choice, Callable[[], Rounds]]:
        """For each kernel that the framework is expected to beat, a function that times both."""
        return {x.comparison.choice: functools.partial(time, x.comparison) for x in self if x.comparison}

    def compiled(self, candidates: bool) -> Compiled:
        """Fills the cache with the program's kernels, and with `candidates` also all that the tuner may try.

        Raises KernelError unless all of them are in the cache at the end.
        """
        return precompile_choices(dict.fromkeys(self.choices(include_slower=candidates)), candidates)


def format_types(types: Sequence[Any]) -> str:
    """The dtypes and shapes of some arrays as text, such as "float32[2,64], int32[2]"."""
    return ", ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in types)
