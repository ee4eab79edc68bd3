"""An operation as a torch custom op: its fake rule, and how its results are computed."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jax_kernels.operations.core.decision import Conditions, KernelCall, Request, inside_plain
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import OperandType, Plan, Rules
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import is_empty
from jax_kernels.runtime.tunable import Array, Tunable, call_of
from jax_kernels.torch import launcher, private, replay
from jax_kernels.torch.backend import ArraySteps
from jax_kernels.torch.launcher import DryRun
from jax_kernels.torch.schema import Schema, swapped


@dataclasses.dataclass
class TorchBackend(ArraySteps):
    implementation: str | None

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        return calls[operation.name](self, operands, options)


Step = Callable[[TorchBackend, Operands, Options], Results]
calls: dict[str, Step] = {}  # how each operation is called, by its name


@dataclasses.dataclass
class _ListingBackend(ArraySteps):
    """The backend that lists a plan's launches on meta tensors, and makes none."""

    launches: list[KernelCall]

    def empty(self, x: Array) -> Tensor:
        return torch.empty(x.shape, dtype=getattr(torch, x.dtype), device=self.device)

    def launch(self, tunable: Tunable[Any], inputs: Sequence[Tensor], options: Any) -> Results:
        self.launches.append(KernelCall(tunable, call := call_of(inputs, options)))
        return list(map(self.empty, tunable.results(call)))

    def loop(self, first: int, stop: int, step: Callable[[int, Any], Any], state: Any) -> Any:
        """All steps of a loop make the same launches, so one is enough."""
        return step(first, state) if first < stop else state


def _list_launches(plan: Plan, types: Operands) -> list[KernelCall]:
    xp = _ListingBackend(torch.device("meta"), [])
    plan.run(xp, types._make(x and xp.empty(x) for x in types))
    return xp.launches


@launcher.remembered
def _plan(rules: Rules, types: Operands, options: Options, device: torch.device, how: str | None) -> Plan | None:
    """The plan if kernels serve the call. If none does, it raises or warns as `how`, the implementation, asks."""
    request = Request(rules, types, options, Conditions(launcher.target_of(device), how, _list_launches))
    request.enforce(verdict := request.decide(), set())
    return verdict.plan


def _explained_plan(dry_run: DryRun, rules: Rules, types: Operands, options: Options, how: str | None) -> Plan | None:
    """The plan if kernels would serve the call. The decision is added to the dry run's."""
    request = Request(rules, types, options, Conditions(dry_run.target, how, _list_launches))
    if decision := request.describe(verdict := request.decide()):
        dry_run.decisions.append(dataclasses.replace(decision, framework="torch"))
    return verdict.plan


def _run_noting_copies(dry_run: DryRun, plan: Plan, xp: TorchBackend, operands: Operands) -> Results:
    """Runs the plan of the dry run's last decision, and adds to that the views that no kernel could read in place."""
    place, decision = len(dry_run.decisions) - 1, dry_run.decisions[-1]
    dry_run.read_in_place.clear()
    results, noted = plan.run(xp, operands), [copy.partition(" ")[0] for copy in decision.copies]
    views = [
        f"{name} ({'misaligned' if x.is_contiguous() else 'strided'})"
        for name, x in present(operands).items()
        if not (launcher.is_dense(x, 16) or x.untyped_storage() in dry_run.read_in_place or name in noted)
    ]
    dry_run.decisions[place] = dataclasses.replace(decision, copies=(*decision.copies, *views))
    return results


def packed(results: Results) -> Tensor | tuple[Tensor, ...]:
    """Results as an op returns them."""
    return results[0] if len(results) == 1 else tuple(results)


def unpacked(output: Tensor | Results) -> Results:
    return [output] if isinstance(output, Tensor) else output


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    is_on = private.may_autocast() and torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


class CustomOp:
    """Registers an operation's op. The methods take the op's arguments (schema.py)."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.operation, self.schema = rules, rules.operation, Schema(rules.operation)
        name = f"jax_kernels::{self.operation.name}"
        self.definition = torch.library.custom_op(name, self.repeat, mutates_args=(), schema=self.schema.text)
        self.definition.register_fake(self._fake)
        self.operator = getattr(torch.ops.jax_kernels, self.operation.name).default

    def parse(self, arguments: Sequence[Any]) -> tuple[TorchBackend, Operands, Options]:
        operands, options = self.schema.split(arguments)
        return TorchBackend(arguments[0].device, arguments[-1]), operands, options

    def repeat(self, *arguments: Any) -> Any:
        """Gives the results, by a replay if there is one."""
        return replay.repeat(self.compute, arguments)

    def _fake(self, *arguments: Any) -> Any:
        return (self.compute if launcher.dry_run() else self._empty)(*arguments)

    def _empty(self, *arguments: Any) -> Any:
        operands, options = self.schema.split(arguments)
        types = self.operation.result_types(operands, options)
        return packed([operands[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in types])

    def _as_stored(self, xp: TorchBackend, operands: Operands, options: Options) -> tuple[Operands, Options]:
        """The same call with each transposed view undone, and with the option set that says so."""
        transposes = self.operation.transposes.items()
        options = options._replace(
            **{flag: xp.is_transposed(getattr(operands, names[0])) for flag, names in transposes}
        )
        return swapped(self.operation, operands, options), options

    def compute(self, *arguments: Any) -> Any:
        """Gives the results, from the kernels or from the plain version."""
        (xp, operands, options), rules, operation = self.parse(arguments), self.rules, self.operation
        operands = operation.aligned(xp, operands, options)
        operation.recheck(xp, operands, options)
        stored, stored_options = self._as_stored(xp, operands, options)
        types = stored._make(
            None if x is None else OperandType(tuple(x.shape), dtypes.of(x), launcher.is_dense(x, 16)) for x in stored
        )
        if dry_run := launcher.dry_run():
            plan = _explained_plan(dry_run, rules, types, stored_options, xp.implementation)
        else:
            plan = _plan(rules, types, stored_options, launcher.device_of(stored[0]), xp.implementation)
        if plan:
            results = _run_noting_copies(dry_run, plan, xp, stored) if dry_run else plan.run(xp, stored)
        elif launcher.recording.get() and not dry_run:  # A call without kernels has no replay.
            return self._empty(*arguments)
        elif all(is_empty(x.shape) for x in operation.result_types(operands, options)):
            return self._empty(*arguments)
        else:
            with _without_autocast(xp.device), inside_plain(rules, types, xp.implementation) as implementation:
                results = rules.run_plain(TorchBackend(xp.device, implementation), operands, options)
        return packed([x.contiguous().detach() for x in results])  # Autograd lets nobody write to a view.
