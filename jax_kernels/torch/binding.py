"""Makes any definition a torch custom op, with its fake and autograd rules, and a public function that calls it.

A call goes through the custom op where something traces it, and past the dispatcher elsewhere.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from jax_kernels.operations.operation import (
    Operands,
    Operation,
    Options,
    Plan,
    Pullback,
    Results,
    Type,
    present,
    summed_to,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import is_empty
from jax_kernels.runtime.choice import check_implementation, refused
from jax_kernels.runtime.tunable import dtype_name
from jax_kernels.torch import launcher, private, shortcut
from jax_kernels.torch.backend import ArraySteps

bindings: dict[str, "Binding"] = {}


@dataclasses.dataclass
class Torch(ArraySteps):
    implementation: str | None

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        return bindings[operation.name].call(self, operands, options)


Step = Callable[[Torch, Operands, Options], Any]


@launcher.remembered
def _plan(operation: Operation, types: Operands, options: Options, device: Device, how: str | None) -> Plan | None:
    """The plan if kernels serve the call, or None if plain torch does. `how` is the implementation asked for."""
    if how == "xla" or is_empty(*(x.shape for x in (*present(types).values(), *operation.results(types, options)))):
        return None
    plan = operation.plan(types, options, 1)
    outcome = plan if isinstance(plan, str) else launcher.choice_for(plan.tunable, plan.call, device, how)
    if isinstance(outcome, str) and how == "cute":
        raise refused(operation.name, outcome)
    return None if isinstance(plan, str) or isinstance(outcome, str) else plan


def _swapped(operation: Operation, operands: Operands, options: Options) -> Operands:
    if not (names := operation.transposed(options)):
        return operands
    return operation.operands(**{name: x.mT if name in names else x for name, x in present(operands).items()})


class Binding:
    """An operation's custom op, whose results `plain` gives where no kernel serves.

    The schema's parameters are named as the operands and options are, and the last is `implementation`. It has no
    option that transposes, because strides say that. `prepare` applies to the operands any other option that it lacks.
    """

    def __init__(self, operation: Operation, schema: str, plain: Step, prepare: Step | None = None) -> None:
        self.operation, self.plain, self.prepare = operation, plain, prepare
        self.parameters = tuple(re.findall(r"(\w+)[,)]", schema.partition("->")[0]))
        fields = (*operation.operands._fields, *operation.options._fields)
        self.defaults = [name == "like_torch" or operation.options._field_defaults.get(name) for name in fields]
        self.places = [(fields.index(name), name.endswith("dtype")) for name in self.parameters[:-1]]
        name = f"jax_kernels::{operation.name}"
        self.operator = torch.library.custom_op(name, self._repeat, mutates_args=(), schema=schema)
        self.operator.register_fake(self._fake)
        self.operator.register_autograd(self._backward, setup_context=self._save)
        rules = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self.recorded: Any = type(f"jax_kernels_{operation.name}", (torch.autograd.Function,), rules)
        bindings[operation.name] = self

    def call(self, xp: Torch, operands: Operands, options: Options) -> Results:
        operands = self.prepare(xp, operands, options) if self.prepare else operands
        given = (*_swapped(self.operation, operands, options), *options)
        arguments = [getattr(torch, given[i]) if is_dtype else given[i] for i, is_dtype in self.places]
        found = self._dispatch(*arguments, xp.implementation)
        return [found] if isinstance(found, Tensor) else found

    def _dispatch(self, *arguments: Any) -> Any:
        if private.is_traced():
            return self.operator(*arguments)
        if not (signed := shortcut.sign(arguments)):
            return self._compute(*arguments) if launcher.recording.get() else self.operator(*arguments)
        return self.recorded.apply(*arguments) if signed[2] and torch.is_grad_enabled() else self._repeat(*arguments)

    def _parse(self, arguments: Sequence[Any]) -> tuple[Torch, Operands, Options]:
        values, count = self.defaults.copy(), len(self.operation.operands._fields)
        for (i, is_dtype), x in zip(self.places, arguments, strict=False):
            values[i] = dtype_name(x) if is_dtype else x
        operands, options = self.operation.operands(*values[:count]), self.operation.options(*values[count:])
        return Torch(operands[0].device, arguments[-1]), operands, options

    def _repeat(self, *arguments: Any) -> Any:
        return shortcut.repeat(self._compute, arguments)

    def _fake(self, *arguments: Any) -> Any:
        _, operands, options = self._parse(arguments)
        types = self.operation.results(operands, options)
        return _packed([operands[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in types])

    def _compute(self, *arguments: Any) -> Any:
        (xp, operands, options), operation = self._parse(arguments), self.operation
        operands = operation.aligned(xp, operands, options)
        first = {option: getattr(operands, names[0]) for option, names in operation.transposes.items()}
        flags = {option: not x.is_contiguous() and x.mT.is_contiguous() for option, x in first.items()}
        stored = _swapped(operation, operands, as_stored := options._replace(**flags))
        types = {
            key: Type(tuple(x.shape), dtypes.of(x), launcher.is_dense(x, 16)) for key, x in present(stored).items()
        }
        place = launcher.device_of(stored[0]), xp.implementation
        if plan := _plan(operation, operation.operands(**types), as_stored, *place):
            results = plan.run(xp, stored)
        elif launcher.recording.get() or all(is_empty(x.shape) for x in operation.results(operands, options)):
            return self._fake(*arguments)
        else:
            # Demanding a kernel is about this operation, and not about others that its plain version calls.
            xp = Torch(xp.device, None if xp.implementation == "cute" else xp.implementation)
            with torch.autocast(xp.device.type, enabled=False) if private.may_autocast() else contextlib.nullcontext():
                results = self.plain(xp, operands, options)
        return _packed([x.contiguous().detach() for x in results])  # Autograd lets nobody write to a view.

    def _forward(self, ctx: Any, *arguments: Any) -> Any:
        output = self._repeat(*arguments)
        self._save(ctx, arguments, output)
        return output

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Of the tensors that `backward` does not read, it keeps only the types."""
        given, saves = dict(zip(self.parameters, inputs, strict=True)), self.operation.saves
        given |= {0: output} if isinstance(output, Tensor) else dict(enumerate(output))
        ctx.save_for_backward(*[given.pop(key) for key in saves])
        ctx.given = {key: (x.shape, x.dtype) if isinstance(x, Tensor) else x for key, x in given.items()}

    def _backward(self, ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        given = ctx.given | dict(zip(self.operation.saves, ctx.saved_tensors, strict=True))
        for name in (name for name in self.parameters if type(given[name]) is tuple):  # A stand-in takes no memory.
            given[name] = cotangents[0].new_empty((), dtype=given[name][1]).expand(given[name][0])
        wanted = " ".join(itertools.compress(self.parameters, ctx.needs_input_grad))
        results = [given[i] if isinstance(given[i], Tensor) else None for i in range(len(cotangents))]
        found = iter(shortcut.call(self._gradients, *map(given.get, self.parameters), *cotangents, *results, wanted))
        return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)

    def _gradients(self, *arguments: Any) -> tuple[Tensor, ...]:
        """From the op's arguments, the cotangents, the results and the wanted names, in a form that can be replayed."""
        count = len(self.parameters)
        (xp, operands, options), outputs = self._parse(arguments[:count]), arguments[count:-1]
        pullback = Pullback(arguments[-1].split(), outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :])
        found = self.operation.gradients(xp, self.operation.aligned(xp, operands, options), options, pullback)
        return tuple(summed_to(found[name], getattr(operands, name).shape) for name in pullback.wanted)


def _packed(results: Results) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _autocast(x: Any) -> Any:
    is_cast = isinstance(x, Tensor) and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    kind = "cuda" if is_cast and launcher.device_of(x).type == "cuda" else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if is_cast and torch.is_autocast_enabled(kind) else x


def public(operation: Operation, autocast: int = 0, pack: Callable[..., Any] = lambda x: x) -> Callable[..., Any]:
    """The body of a public function, for `shortcut.call`. It takes the arrays, `check`'s keywords and `implementation`.

    The first `autocast` arrays take autocast's dtype, as the operands of `torch.mm` do.
    """
    count = len(operation.arguments or operation.operands._fields)

    @shortcut.once
    def check(*arguments: Any) -> Options:
        launcher.check_tensors(operation.given(arguments[:count]))
        check_implementation(arguments[-1])
        xp, operands = Torch(arguments[0].device, None), operation.operands(*arguments[:count])
        return operation.check(xp, operands, *arguments[count:-1])

    def body(*arguments: Any) -> Any:
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            arguments = (*[_autocast(x) for x in arguments[:autocast]], *arguments[autocast:])
        options, xp = check(*arguments), Torch(arguments[0].device, arguments[-1])
        return pack(*operation.arrange(xp, operation, operation.operands(*arguments[:count]), options))

    return body
