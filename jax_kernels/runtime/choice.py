"""Whether a kernel serves a call, and in which configuration. Both front ends ask here."""

import dataclasses
from typing import Any

from jax_kernels.runtime import winners
from jax_kernels.runtime.launch import Launch
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Call, Tunable

IMPLEMENTATIONS = (None, "cute", "xla")


@dataclasses.dataclass(frozen=True)
class Choice:
    tunable: Tunable[Any]
    call: Call
    target: Target
    config: Any
    is_tuned: bool = False

    @property
    def launch(self) -> Launch:
        return self.tunable.launch(self.call, self.config, self.target)


def check_implementation(implementation: object) -> None:
    if not isinstance(implementation, str | None) or implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation must be None, 'cute' or 'xla', got {implementation!r}")


def choose(tunable: Tunable[Any], call: Call, target: Target, implementation: str | None) -> Choice | str:
    """The kernel to launch, or the reason for not launching one."""
    if implementation == "xla":
        return "implementation='xla' was asked for"
    if reason := tunable.why_not(call, target) or (not implementation and tunable.slower(call, target)):
        return reason
    if config := winners.tuned(tunable, call, target):
        return Choice(tunable, call, target, config, is_tuned=True)
    return Choice(tunable, call, target, tunable.default(call, target))


def refused(operation: str, reason: str) -> ValueError:
    return ValueError(f"{operation} has no kernel for this call, and implementation='cute' demands one: {reason}")
