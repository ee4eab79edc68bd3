"""The one decision of how a call is served: by kernels, by its plain version, by that with a warning, or not at all.

Both front ends ask here, and only carry the answer out.
"""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from jax_kernels.operations.core.operation import Operands, Options, present
from jax_kernels.operations.core.rules import Plan, Rules
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.choice import INVARIANT, Choice, choose, no_kernel_error
from jax_kernels.runtime.decisions import Decision, FrameworkComparison, format_types
from jax_kernels.runtime.errors import FallbackWarning
from jax_kernels.runtime.shapes import is_empty
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Call, Tunable, call_of

_is_inside_plain = contextvars.ContextVar("is_inside_plain", default=False)


class KernelCall(NamedTuple):
    """One of a plan's launches."""

    tunable: Tunable[Any]
    call: Call


@dataclasses.dataclass(frozen=True)
class Conditions:
    """What a front end knows of the place where a call is made.

    Attributes:
      target: the GPU, or the reason why there is none.
      implementation: None, "cute" or "xla", as the caller gave it, or INVARIANT.
      list_launches: runs a plan on arrays of some types that hold no data, and gives all its launches.
      devices: the number of devices that XLA partitions the call over, in ways that cannot be seen.
      may_split_rows: whether XLA could partition a launch by its rows there.
    """

    target: Target | str
    implementation: str | None
    list_launches: Callable[[Plan, Operands], Iterable[KernelCall]]
    devices: int = 1
    may_split_rows: bool = True

    @property
    def demands_invariance(self) -> bool:
        """Whether the call must be batch invariant. That cannot be promised off NVIDIA's GPUs, so there it need not."""
        return self.implementation == INVARIANT and isinstance(self.target, Target)


class Verdict(NamedTuple):
    """Whether kernels serve a call.

    Attributes:
      plan: their plan if they do, and otherwise None.
      reason: why they do not. It is empty if they do, and if the call has too few entries to need them.
      first: the choice for the plan's first launch that does more than prepare an operand, if kernels serve or were
        passed over only for being slower.
    """

    plan: Plan | None
    reason: str = ""
    first: Choice | None = None


def choose_kernels(planner: Callable[[Operands], Plan | str], types: Operands, conditions: Conditions) -> Verdict:
    """Decides whether the plan that `planner` gives for operands of some types is put to the kernels."""
    target, devices = conditions.target, conditions.devices
    if conditions.implementation == "xla":
        return Verdict(None, "implementation='xla' was asked for")
    if isinstance(target, str):
        return Verdict(None, target)
    if isinstance(plan := planner(types), str):
        return Verdict(None, plan)
    if conditions.demands_invariance:
        if plan.varies_with_batch:
            return Verdict(None, plan.varies_with_batch)
        target = target.batch_invariant()
    if devices > 1 and not (plan.splits_rows and conditions.may_split_rows):  # XLA would gather the operands.
        return Verdict(
            None, f"XLA partitions this over {devices} devices automatically; use shard_map or an explicit mesh"
        )
    (tunable, call), *others = sorted(conditions.list_launches(plan, types), key=lambda x: x.tunable.prepares)
    if isinstance(first := choose(tunable, call, target), str):
        return Verdict(None, first)
    for launch in others:
        if reason := launch.tunable.why_not(launch.call, target):
            return Verdict(None, reason)
    # Only the first kernel's speed counts. A later one is part of a fusion, in which the framework cannot stand in.
    if conditions.implementation is None and (reason := first.expected_to_lose()):
        return Verdict(None, reason, first)
    return Verdict(plan, first=first)


@dataclasses.dataclass(frozen=True)
class Request:
    """A call of an operation, with the types of its operands in place of their values."""

    rules: Rules
    types: Operands
    options: Options
    conditions: Conditions

    @property
    def gives_nothing(self) -> bool:
        """Whether all results are empty. Only some may be, as a gradient that is not wanted is."""
        return all(is_empty(x.shape) for x in self.rules.operation.result_types(self.types, self.options))

    def _plan(self, types: Operands) -> Plan | str:
        plan = self.rules.plan
        return plan(types, self.options, self.conditions.devices) if plan else "it has no kernel"

    def decide(self) -> Verdict:
        if self.gives_nothing or is_empty(*(x.shape for x in present(self.types).values())):
            return Verdict(None)
        return choose_kernels(self._plan, self.types, self.conditions)

    def describe(self, verdict: Verdict) -> Decision | None:
        """The line that `explain` shows. A composite operation without kernels has none, since those it calls do."""
        is_demanded = self.conditions.demands_invariance
        if not verdict.plan and ((self.rules.is_composite and not is_demanded) or not verdict.reason):
            return None
        operation, named = self.rules.operation, present(self.types)
        return Decision(
            operation.name,
            format_types(list(named.values())),
            verdict.reason or verdict.first or "",
            is_error=not verdict.plan and (is_demanded or self.conditions.implementation == "cute"),
            results=format_types(operation.result_types(self.types, self.options)),
            transposed=tuple(name for name in operation.transposed(self.options) if name in named),
            copies=tuple(verdict.plan.copies) if verdict.plan else (),
        )

    def comparison(
        self, verdict: Verdict, operands: Iterable[Any], call: Callable[..., Any]
    ) -> FrameworkComparison | None:
        """What the tuner needs to overrule the expectation that the framework is faster, or None if there is none.

        `operands` has the types of the arrays that `call` takes after an `implementation`.
        """
        first = verdict.first
        if not (first and first.tunable.slower(first.call, first.target)):
            return None
        if not all(isinstance(size, int) for x in present(self.types).values() for size in x.shape):
            return None  # A call with a symbolic size cannot be timed.
        typical = self.rules.operation.typical_integers(self.types)
        ranges = [typical.get(name, range(1)) for name in present(self.types)]
        return FrameworkComparison(first, call_of(operands, None).inputs, ranges, call)

    def enforce(self, verdict: Verdict, warned: set[str]) -> None:
        """For a call that is to run: raises if it demands kernels that it lacks, and warns if it is slow without them.

        Args:
          warned: the public functions that have warned already, to which this one is added.
        """
        if verdict.plan or not verdict.reason:
            return
        operation, conditions = self.rules.operation, self.conditions
        if conditions.implementation == "cute" and not self.rules.is_composite:
            raise no_kernel_error(operation.name, verdict.reason)
        name = operation.public_name
        if conditions.demands_invariance:
            remedy = f"{self._cast_that_helps()}To accept results that depend on the batch, pass implementation='xla'."
            raise ValueError(f"{name} cannot be batch invariant in this call: {verdict.reason}. {remedy}")
        is_refusal = conditions.implementation is None and isinstance(conditions.target, Target) and not verdict.first
        if is_refusal and self.rules.needs_kernels(self.types) and name not in warned and not _is_inside_plain.get():
            warned.add(name)
            # The text has no shapes, so that Python shows it once.
            remedy = f"{self._cast_that_helps()}To accept the plain version, pass implementation='xla'."
            message = f"{name} runs without its kernels, and can take several times as long: {verdict.reason}. {remedy}"
            warnings.warn(message, FallbackWarning, stacklevel=1)

    def _cast_that_helps(self) -> str:
        """A sentence that names a dtype in which kernels would serve the call, or "" if there is none."""
        floats = {name: x for name, x in present(self.types).items() if dtypes.is_float(x.dtype)}
        for dtype in ("float32", "bfloat16", "float16"):
            wider = {name: x for name, x in floats.items() if dtypes.bits(x.dtype) >= dtypes.bits(dtype)}
            cast = self.types._replace(**{name: dataclasses.replace(x, dtype=dtype) for name, x in wider.items()})
            if choose_kernels(self._plan, cast, self.conditions).first:
                return f"Cast its operands to {dtype}, and the kernels will serve it. "
        return ""


@contextlib.contextmanager
def inside_plain(rules: Rules, types: Operands, implementation: str | None) -> Iterator[str | None]:
    """Surrounds a plain version, and gives the `implementation` of the operations that it calls.

    A demand for a kernel passes on to them only from a composite operation. They give no FallbackWarning inside an
    operation that would give its own.
    """
    token = _is_inside_plain.set(_is_inside_plain.get() or rules.needs_kernels(types))
    try:
        yield None if implementation == "cute" and not rules.is_composite else implementation
    finally:
        _is_inside_plain.reset(token)
