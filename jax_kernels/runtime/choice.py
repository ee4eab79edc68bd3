"""Whether one kernel can serve a call, and in which configuration."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jax_kernels.runtime.compile.pool import Compiled, SpecAndTarget, fill
from jax_kernels.runtime.launch import Launch
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Call, Tunable
from jax_kernels.runtime.tuning import results as tuning_results

IMPLEMENTATIONS = (None, "cute", "xla")
# The `implementation` of a call under `batch_invariant`. On an NVIDIA GPU it demands kernels, as "cute" does.
INVARIANT = "invariant"


@dataclasses.dataclass(frozen=True)
class Choice:
    """A kernel family with the configuration in which it serves one call on one target."""

    tunable: Tunable[Any]
    call: Call
    target: Target
    config: Any
    is_tuned: bool = False

    @property
    def launch(self) -> Launch:
        return self.tunable.launch(self.call, self.config, self.target)

    @property
    def kernel(self) -> SpecAndTarget:
        return self.launch.spec, self.target

    def expected_to_lose(self) -> str | None:
        """Why the framework's own version is known to be faster, or None if it is not or tuning found otherwise."""
        reason = self.tunable.slower(self.call, self.target)
        return None if reason and tuning_results.overrules(self.tunable, self.call, self.target) else reason

    def with_alternatives(self, candidates: bool) -> list["Choice"]:
        """This choice in each configuration that is worth precompiling.

        Those are its own, the default (for a host that lacks the tuning result), and with `candidates` all that the
        tuner may try.
        """
        configs = [self.config, self.tunable.default(self.call, self.target)]
        if candidates:
            configs += self.tunable.candidates(self.call, self.target)
        return [dataclasses.replace(self, config=config) for config in configs]


def check_implementation(implementation: object) -> None:
    if not isinstance(implementation, str | None) or implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation must be None, 'cute' or 'xla', got {implementation!r}")


def without_invariance(implementation: str | None) -> str | None:
    """The `implementation` for steps that `batch_invariant` does not cover, such as those of a backward pass."""
    return None if implementation == INVARIANT else implementation


def choose(tunable: Tunable[Any], call: Call, target: Target) -> Choice | str:
    """Gives the kernel in its tuned or default configuration, or the reason why it cannot serve the call."""
    if reason := tunable.why_not(call, target):
        return reason
    if config := tuning_results.tuned(tunable, call, target):
        return Choice(tunable, call, target, config, is_tuned=True)
    return Choice(tunable, call, target, tunable.default(call, target))


def no_kernel_error(operation: str, reason: str) -> ValueError:
    """The error to raise when a kernel was demanded and none can serve the call."""
    return ValueError(f"{operation} has no kernel for this call, and implementation='cute' demands one: {reason}")


def compile_choices(choices: Iterable[Choice], **pool_options: Any) -> Compiled:
    """Fills the cache with the choices' kernels. `pool_options` are the keyword arguments of `pool.fill`."""
    return fill((choice.kernel for choice in choices), **pool_options)


def precompile_choices(choices: Iterable[Choice], candidates: bool, **pool_options: Any) -> Compiled:
    """Fills the cache with each choice's kernel and its alternatives. Raises KernelError if any of them fails."""
    alternatives = [other for choice in choices for other in choice.with_alternatives(candidates)]
    return compile_choices(alternatives, **pool_options).checked()
