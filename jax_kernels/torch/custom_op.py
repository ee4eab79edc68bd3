"""A definition as a torch custom op: its arguments, its fake rule, and how its results are computed."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from jax_kernels.operations import fallback
from jax_kernels.operations.operation import Operands, Operation, Options, Plan, Results, Type, present
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import is_empty
from jax_kernels.runtime.choice import Choice, refused
from jax_kernels.runtime.decisions import Decision, listed
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import dtype_name
from jax_kernels.torch import launcher, private, shortcut
from jax_kernels.torch.backend import ArraySteps
from jax_kernels.torch.launcher import Survey


@dataclasses.dataclass
class Torch(ArraySteps):
    implementation: str | None

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        return calls[operation.name](self, operands, options)


Step = Callable[[Torch, Operands, Options], Any]
calls: dict[str, Step] = {}


def _refusal(operation: Operation, options: Options, target: Target, types: Operands) -> str | None:
    plan = operation.plan(types, options, 1)
    return plan if isinstance(plan, str) else plan.tunable.why_not(plan.call, target)


def _needs_no_kernel(operation: Operation, types: Operands, options: Options) -> bool:
    """Whether an operand is empty, or all results are. A gradient that is not wanted is an empty result too."""
    has_empty_operand = is_empty(*(x.shape for x in present(types).values()))
    return has_empty_operand or all(is_empty(x.shape) for x in operation.results(types, options))


def _decided(
    operation: Operation, types: Operands, options: Options, target: Target | str, how: str | None
) -> tuple[Plan | None, Choice | str]:
    """The plan and its kernel, or None and why plain torch serves. `how` is the implementation asked for."""
    plan = "implementation='xla' was asked for" if how == "xla" else operation.plan(types, options, 1)
    if isinstance(plan, str):
        return None, plan
    outcome = launcher.choice_for(plan.tunable, plan.call, target, how)
    return None if isinstance(outcome, str) else plan, outcome


@launcher.remembered
def _plan(operation: Operation, types: Operands, options: Options, device: Device, how: str | None) -> Plan | None:
    """The plan if kernels serve the call. If none does, it raises or warns as `how` asks."""
    if _needs_no_kernel(operation, types, options):
        return None
    served, outcome = _decided(operation, types, options, target := launcher.target_of(device), how)
    if isinstance(outcome, str) and how == "cute" and not operation.unfused:
        raise refused(operation.name, outcome)
    if not served and how is None and not isinstance(target, str):
        fallback.warn(operation, types, functools.partial(_refusal, operation, options, target), set())
    return served


def _surveyed(survey: Survey, operation: Operation, types: Operands, options: Options, how: str | None) -> Plan | None:
    """The plan, with the decision noted. An operation that only fuses others is noted if a kernel serves it."""
    named, results = present(types), operation.results(types, options)
    if _needs_no_kernel(operation, types, options):
        return None
    served, outcome = _decided(operation, types, options, survey.target, how)
    if served or not operation.unfused:
        transposed = tuple(name for name in operation.transposed(options) if name in named)
        notes = listed(results), transposed, tuple(served.copies if served else ())
        is_error = how == "cute" and not served
        survey.decisions.append(
            Decision(operation.name, listed(list(named.values())), outcome, is_error, *notes, framework="torch")
        )
    return served


def _run_noting_copies(survey: Survey, plan: Plan, xp: Torch, operands: Operands) -> Results:
    """Runs the plan of the survey's last decision, and adds to that the views that no kernel could read in place."""
    place, decision = len(survey.decisions) - 1, survey.decisions[-1]
    survey.read_in_place.clear()
    results, noted = plan.run(xp, operands), [copy.partition(" ")[0] for copy in decision.copies]
    views = [
        f"{name} ({'misaligned' if x.is_contiguous() else 'strided'})"
        for name, x in present(operands).items()
        if not (launcher.is_dense(x, 16) or x.untyped_storage() in survey.read_in_place or name in noted)
    ]
    survey.decisions[place] = dataclasses.replace(decision, copies=(*decision.copies, *views))
    return results


def _swapped(operation: Operation, operands: Operands, options: Options) -> Operands:
    if not (names := operation.transposed(options)):
        return operands
    return operation.operands(**{name: x.mT if name in names else x for name, x in present(operands).items()})


def packed(results: Results) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def unpacked(output: Any) -> Results:
    return [output] if isinstance(output, Tensor) else output


class CustomOp:
    """The schema's parameters are named as the operands and options are, and the last is `implementation`.

    It has no option that transposes, because strides say that. `plain` gives the results where no kernel serves.
    """

    def __init__(self, operation: Operation, schema: str, plain: Step) -> None:
        self.operation, self.plain = operation, plain
        self.parameters = tuple(re.findall(r"(\w+)[,)]", schema.partition("->")[0]))
        fields = (*operation.operands._fields, *operation.options._fields)
        self.defaults = [name == "like_torch" or operation.options._field_defaults.get(name) for name in fields]
        self.places = [(fields.index(name), name.endswith("dtype")) for name in self.parameters[:-1]]
        name = f"jax_kernels::{operation.name}"
        self.definition = torch.library.custom_op(name, self.repeat, mutates_args=(), schema=schema)
        self.definition.register_fake(self._fake)
        self.operator = getattr(torch.ops.jax_kernels, operation.name).default

    def arguments(self, xp: Torch, operands: Operands, options: Options) -> list[Any]:
        given = (*_swapped(self.operation, operands, options), *options)
        return [*(getattr(torch, given[i]) if is_dtype else given[i] for i, is_dtype in self.places), xp.implementation]

    def split(self, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        values, count = self.defaults.copy(), len(self.operation.operands._fields)
        for (i, is_dtype), x in zip(self.places, arguments, strict=False):
            values[i] = dtype_name(x) if is_dtype else x
        return self.operation.operands(*values[:count]), self.operation.options(*values[count:])

    def parse(self, arguments: Sequence[Any]) -> tuple[Torch, Operands, Options]:
        operands, options = self.split(arguments)
        return Torch(arguments[0].device, arguments[-1]), operands, options

    def repeat(self, *arguments: Any) -> Any:
        return shortcut.repeat(self.compute, arguments)

    def _fake(self, *arguments: Any) -> Any:
        return (self.compute if launcher.survey() else self._empty)(*arguments)

    def _empty(self, *arguments: Any) -> Any:
        operands, options = self.split(arguments)
        types = self.operation.results(operands, options)
        return packed([operands[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in types])

    def compute(self, *arguments: Any) -> Any:
        (xp, operands, options), operation = self.parse(arguments), self.operation
        operands = operation.aligned(xp, operands, options)
        operation.recheck(xp, operands, options)
        first = {option: getattr(operands, names[0]) for option, names in operation.transposes.items()}
        flags = {option: xp.is_transposed(x) for option, x in first.items()}
        stored = _swapped(operation, operands, as_stored := options._replace(**flags))
        types = {
            key: Type(tuple(x.shape), dtypes.of(x), launcher.is_dense(x, 16)) for key, x in present(stored).items()
        }
        call, survey, how = (operation, operation.operands(**types), as_stored), launcher.survey(), xp.implementation
        if plan := _surveyed(survey, *call, how) if survey else _plan(*call, launcher.device_of(stored[0]), how):
            results = _run_noting_copies(survey, plan, xp, stored) if survey else plan.run(xp, stored)
        elif (launcher.recording.get() and not survey) or all(
            is_empty(x.shape) for x in operation.results(operands, options)
        ):
            return self._empty(*arguments)
        else:
            # Demanding a kernel is about this operation, and not about others that its plain version calls.
            xp = Torch(xp.device, None) if xp.implementation == "cute" and not operation.unfused else xp
            is_autocast = private.may_autocast() and torch.amp.is_autocast_available(xp.device.type)
            exact = torch.autocast(xp.device.type, enabled=False) if is_autocast else contextlib.nullcontext()
            with exact, fallback.only_once(operation, operands):
                results = self.plain(xp, operands, options)
        return packed([x.contiguous().detach() for x in results])  # Autograd lets nobody write to a view.
