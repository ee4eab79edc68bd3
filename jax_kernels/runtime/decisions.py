"""How each call of a program is served, as `explain` shows it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_kernels.runtime.choice import Choice, compile_choices, refused
from jax_kernels.runtime.compile.pool import Compiled


class Contest(NamedTuple):
    """A call on which XLA is expected to beat the kernel, with what the tuner needs to time both."""

    choice: Choice
    operands: Sequence[Any]  # their types
    bind: Callable[..., Any]  # makes the call, from its operands and a `scope`


@dataclasses.dataclass(frozen=True)
class Decision:
    """How one call is served: by a kernel, or by XLA for a reason."""

    operation: str
    operands: str
    outcome: Choice | str
    is_error: bool = False  # XLA may not serve it either, because a kernel was demanded
    results: str = ""
    transposed: tuple[str, ...] = ()  # the operands that are read as their transposes
    copies: tuple[str, ...] = ()  # each operand that is copied before the kernel runs, and why
    contest: Contest | None = dataclasses.field(default=None, compare=False, repr=False)
    framework: str = dataclasses.field(default="XLA", repr=False)  # whose plain version serves where no kernel does
    awaits: str = dataclasses.field(default="", repr=False)  # the call, if it is decided only when XLA partitions it

    @property
    def served_by(self) -> str:
        if isinstance(self.outcome, str):
            return f"{'error' if self.is_error else 'undecided' if self.awaits else self.framework}: {self.outcome}"
        origin = "tuned" if self.outcome.is_tuned else "default"
        return f"kernel {self.outcome.tunable.name} for {self.outcome.target.name}, {origin} {self.outcome.config}"

    def __str__(self) -> str:
        notes = {"gives": self.results, "transposes": ", ".join(self.transposed), "copies": ", ".join(self.copies)}
        parts = [self.served_by, *(f"{verb} {what}" for verb, what in notes.items() if what)]
        return f"{self.operation}({self.operands}) -> {'; '.join(parts)}"


class Explanation(tuple[Decision, ...]):
    """A decision for each call. It prints as a line for each."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no call of jax-kernels needs a kernel"

    def choices(self, *, passed_over: bool = False) -> list[Choice]:
        """The calls that kernels serve, and perhaps those that XLA was expected to win. Raises on a refusal."""
        for decision in self:
            if decision.awaits:
                raise ValueError(f"the kernels of {decision.operation} cannot be named: {decision.outcome}")
            if decision.is_error:
                raise refused(decision.operation, str(decision.outcome))
        outcomes = [each.contest.choice if passed_over and each.contest else each.outcome for each in self]
        return [outcome for outcome in outcomes if isinstance(outcome, Choice)]

    def compiled(self, candidates: bool) -> Compiled:
        """Fills the cache with its kernels, and perhaps all that the tuner may try. Raises unless all are there."""
        choices = dict.fromkeys(self.choices(passed_over=candidates))
        return compile_choices(each for choice in choices for each in choice.with_rivals(candidates)).checked()


def listed(types: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in types)
