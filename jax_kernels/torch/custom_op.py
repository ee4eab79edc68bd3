"""An operation as a torch custom op: its fake rule, and how its results are computed."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jax_kernels.operations.core.decision import Conditions, KernelCall, Request, inside_plain
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import OperandType, Plan, Rules
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.choice import INVARIANT
from jax_kernels.runtime.launch import MAX_ALIGNMENT
from jax_kernels.runtime.shapes import is_empty
from jax_kernels.runtime.tunable import Array, Tunable, call_of
from jax_kernels.torch import launcher, private, replay
from jax_kernels.torch.backend import ArrayBackend
from jax_kernels.torch.launcher import DryRun
from jax_kernels.torch.schema import Schema, with_transposed_views


@dataclasses.dataclass
class TorchBackend(ArrayBackend):
    """The backend that calls other operations, and passes the caller's `implementation` on to them."""

    implementation: str | None

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        return call_functions[operation.name](self, operands, options)

    def launch(self, tunable: Tunable[Any], inputs: Sequence[Tensor], options: Any) -> Results:
        return launcher.run(tunable, inputs, options, self.implementation == INVARIANT)

    def implementation_here(self) -> str | None:
        return self.implementation or (None if self.is_on_accelerator() or launcher.dry_run() else "xla")

    def has_kernels(self, operation: Operation, types: Operands, options: Options) -> bool:
        target = dry_run.target if (dry_run := launcher.dry_run()) else launcher.target_of(self.device)
        conditions = Conditions(target, self.implementation, _list_launches)
        return Request(_bound_rules[operation.name], types, options, conditions).decide().plan is not None


_bound_rules: dict[str, Rules] = {}  # the rules of each operation that has an op, by name
Step = Callable[[TorchBackend, Operands, Options], Results]
call_functions: dict[str, Step] = {}  # the function that calls each operation, by name; `binding.bind` fills it


@dataclasses.dataclass
class _ListingBackend(ArrayBackend):
    """The backend that lists a plan's launches on meta tensors, and makes none."""

    launches: list[KernelCall]

    def empty(self, x: Array) -> Tensor:
        pitch = x.pitch if isinstance(x, OperandType) else 0
        shape = (*x.shape[:-1], pitch) if pitch else x.shape
        whole = torch.empty(shape, dtype=getattr(torch, x.dtype), device=self.device)
        return whole[..., : x.shape[-1]] if pitch else whole

    def launch(self, tunable: Tunable[Any], inputs: Sequence[Tensor], options: Any) -> Results:
        self.launches.append(KernelCall(tunable, call := call_of(inputs, options)))
        return list(map(self.empty, tunable.results(call)))

    def loop(self, first: int, stop: int, step: Callable[[int, Any], Any], state: Any) -> Any:
        """Runs only the first iteration, since all iterations make the same launches."""
        return step(first, state) if first < stop else state


def _type_of(x: Tensor) -> OperandType:
    if launcher.is_dense(x, MAX_ALIGNMENT):
        return OperandType(tuple(x.shape), dtypes.of(x))
    is_matrix = x.ndim >= 2 and math.prod(x.shape[:-2]) == 1 and x.shape[-2] > 1
    is_slice = is_matrix and x.stride(-1) == 1 and x.stride(-2) > x.shape[-1] and not x.data_ptr() % MAX_ALIGNMENT
    return OperandType(tuple(x.shape), dtypes.of(x), False, x.stride(-2) if is_slice else 0)


def _list_launches(plan: Plan, types: Operands) -> list[KernelCall]:
    xp = _ListingBackend(torch.device("meta"), [])
    plan.run(xp, types._make(None if x is None else xp.empty(x) for x in types))
    return xp.launches


@launcher.cached_until_tuning_changes
def _cached_plan(
    rules: Rules, types: Operands, options: Options, device: torch.device, implementation: str | None
) -> Plan | None:
    """Gives the plan if kernels serve the call. Otherwise it raises, or gives None and perhaps warns."""
    request = Request(rules, types, options, Conditions(launcher.target_of(device), implementation, _list_launches))
    request.enforce(verdict := request.decide(), set())
    return verdict.plan


def _dry_run_plan(
    dry_run: DryRun, op: "CustomOp", types: Operands, options: Options, implementation: str | None
) -> Plan | None:
    """Gives the plan if kernels would serve the call, or else None, and adds the decision to the dry run."""
    request = Request(op.rules, types, options, Conditions(dry_run.target, implementation, _list_launches))
    if decision := request.describe(verdict := request.decide()):
        call = functools.partial(op.call_with, list(present(types)), options)
        comparison = request.comparison(verdict, present(types).values(), call)
        dry_run.decisions.append(dataclasses.replace(decision, framework="torch", comparison=comparison))
    return verdict.plan


def _run_noting_copies(dry_run: DryRun, plan: Plan, xp: TorchBackend, operands: Operands) -> Results:
    """Runs the plan of the dry run's last decision, and notes in it the views that no kernel could read in place."""
    index, decision = len(dry_run.decisions) - 1, dry_run.decisions[-1]
    dry_run.read_in_place.clear()
    results = plan.run(xp, operands)
    already_noted = [copy.partition(" ")[0] for copy in decision.copies]
    views = [
        f"{name} ({'misaligned' if x.is_contiguous() else 'strided'})"
        for name, x in present(operands).items()
        if name not in already_noted
        and not launcher.is_dense(x, MAX_ALIGNMENT)
        and x.untyped_storage() not in dry_run.read_in_place
    ]
    dry_run.decisions[index] = dataclasses.replace(decision, copies=(*decision.copies, *views))
    return results


def as_op_output(results: Results) -> Tensor | tuple[Tensor, ...]:
    """Gives results in the form that an op returns: a single tensor, or a tuple of several."""
    return results[0] if len(results) == 1 else tuple(results)


def as_results(output: Tensor | Results) -> Results:
    """Gives an op's output as a sequence, even if it is a single tensor."""
    return [output] if isinstance(output, Tensor) else output


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    is_on = private.may_autocast() and torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


class CustomOp:
    """Registers an operation as a custom op. The methods take the op's arguments, in the order that schema.py gives."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.operation, self.schema = rules, rules.operation, Schema(rules.operation)
        _bound_rules[self.operation.name] = rules
        name = f"jax_kernels::{self.operation.name}"
        self.definition = torch.library.custom_op(
            name, self.replay_or_compute, mutates_args=(), schema=self.schema.text
        )
        self.definition.register_fake(self._fake)
        self.operator = getattr(torch.ops.jax_kernels, self.operation.name).default

    def parse(self, arguments: Sequence[Any]) -> tuple[TorchBackend, Operands, Options]:
        operands, options = self.schema.split(arguments)
        return TorchBackend(arguments[0].device, self.rules.implementation_for(arguments[-1])), operands, options

    def call_with(self, names: Sequence[str], options: Options, implementation: str, *tensors: Tensor) -> Any:
        """Calls the op on some operands, given their names."""
        operands = self.operation.operands(**dict(zip(names, tensors, strict=True)))
        return self.operator(*self.schema.join(operands, options, implementation))

    def replay_or_compute(self, *arguments: Any) -> Any:
        """Gives the results, by replaying the call's recorded launches if there are any (replay.py)."""
        return replay.replay_or_call(self.compute, arguments)

    def _fake(self, *arguments: Any) -> Any:
        """The fake rule. In a dry run it plans the call too, so that the decision is listed."""
        return (self.compute if launcher.dry_run() else self._empty_results)(*arguments)

    def _empty_results(self, *arguments: Any) -> Any:
        operands, options = self.schema.split(arguments)
        types = self.operation.result_types(operands, options)
        return as_op_output([operands[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in types])

    def _undo_transposes(self, xp: TorchBackend, operands: Operands, options: Options) -> tuple[Operands, Options]:
        """Replaces each transposed view by the tensor as it is stored, and sets the option that transposes it."""
        transposes = self.operation.transposes.items()
        options = options._replace(
            **{flag: xp.is_transposed(getattr(operands, names[0])) for flag, names in transposes}
        )
        return with_transposed_views(self.operation, operands, options), options

    def compute(self, *arguments: Any) -> Any:
        """Gives the results, from the kernels or from the plain version."""
        xp, operands, options = self.parse(arguments)
        rules, operation = self.rules, self.operation
        operands = operation.aligned(xp, operands, options)
        operation.recheck(xp, operands, options)
        stored, stored_options = self._undo_transposes(xp, operands, options)
        types = stored._make(None if x is None else _type_of(x) for x in stored)
        if dry_run := launcher.dry_run():
            plan = _dry_run_plan(dry_run, self, types, stored_options, xp.implementation)
        else:
            plan = _cached_plan(rules, types, stored_options, launcher.device_of(stored[0]), xp.implementation)
        if plan:
            results = _run_noting_copies(dry_run, plan, xp, stored) if dry_run else plan.run(xp, stored)
        elif launcher.recording.get() and not dry_run:  # A call without kernels cannot be replayed.
            return self._empty_results(*arguments)
        elif all(is_empty(x.shape) for x in operation.result_types(operands, options)):
            return self._empty_results(*arguments)
        else:
            with _without_autocast(xp.device), inside_plain(rules, types, xp.implementation) as implementation:
                results = rules.run_plain(TorchBackend(xp.device, implementation), operands, options)
        # Autograd forbids writing in place to a view that an op returns, and a detached tensor does not count as one.
        return as_op_output([x.contiguous().detach() for x in results])
