"""Makes any definition a torch custom op, with its fake and autograd rules, and a public function that calls it.

A call goes through the custom op where something traces it, and past the dispatcher elsewhere.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from jax_kernels.operations.operation import Operands, Operation, Options, Plan, Pullback, Results, Type, present
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import is_empty
from jax_kernels.runtime.choice import check_implementation, refused
from jax_kernels.runtime.tunable import Array, dtype_name
from jax_kernels.torch import launcher, private, shortcut
from jax_kernels.torch.backend import ArraySteps

bindings: dict[str, "Binding"] = {}


@dataclasses.dataclass(frozen=True)
class Torch(ArraySteps):
    implementation: str | None

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        return bindings[operation.name].call(self, operands, options)


Step = Callable[[Torch, Operands, Options], Any]


@launcher.remembered
def _plan(operation: Operation, types: Operands, options: Options, device: Device, how: str | None) -> Plan | None:
    """The plan if kernels serve the call, or None if plain torch does. `how` is the implementation asked for."""
    if how == "xla" or is_empty(*(x.shape for x in present(types).values())):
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
    """An operation's custom op.

    Args:
      schema: the op's. Its parameters are named as the operands and options are, and the last is `implementation`.
        It has no options that transpose, because a tensor's strides say that.
      plain: gives the results in plain torch.
      prepare: gives operands on which any other option that the schema lacks has done its work.
    """

    def __init__(self, operation: Operation, schema: str, plain: Step, prepare: Step | None = None) -> None:
        self.operation, self.plain, self.prepare = operation, plain, prepare
        self.parameters = tuple(re.findall(r"(\w+)[,)]", schema.partition("->")[0]))
        name = f"jax_kernels::{operation.name}"
        self.operator = torch.library.custom_op(name, self._repeat, mutates_args=(), schema=schema)
        self.operator.register_fake(self._fake)
        self.operator.register_autograd(self._backward, setup_context=self._save)
        rules = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self.recorded: Any = type(f"jax_kernels_{operation.name}", (torch.autograd.Function,), rules)
        bindings[operation.name] = self

    def call(self, xp: Torch, operands: Operands, options: Options) -> Results:
        operands = self.prepare(xp, operands, options) if self.prepare else operands
        operands = _swapped(self.operation, operands, options)
        given = dict(zip((*operands._fields, *options._fields), (*operands, *options), strict=True))
        arguments = [getattr(torch, given[x]) if x.endswith("dtype") else given[x] for x in self.parameters[:-1]]
        found = self._dispatch(*arguments, xp.implementation)
        return [found] if isinstance(found, Tensor) else found

    def _dispatch(self, *arguments: Any) -> Any:
        if private.is_traced():
            return self.operator(*arguments)
        if not (signed := shortcut.sign(arguments)):
            return self._compute(*arguments) if launcher.recording.get() else self.operator(*arguments)
        return self.recorded.apply(*arguments) if signed[2] and torch.is_grad_enabled() else self._repeat(*arguments)

    def _parse(self, arguments: Sequence[Any]) -> tuple[Torch, Operands, Options]:
        given = dict(zip(self.parameters, arguments, strict=True)) | {"like_torch": True}
        given = {name: dtype_name(x) if isinstance(x, torch.dtype) else x for name, x in given.items()}
        kinds = self.operation.operands, self.operation.options
        operands, options = (kind(**{name: given[name] for name in kind._fields if name in given}) for kind in kinds)
        return Torch(operands[0].device, arguments[-1]), operands, options

    def _repeat(self, *arguments: Any) -> Any:
        return shortcut.repeat(self._compute, arguments)

    def _fake(self, *arguments: Any) -> Any:
        _, operands, options = self._parse(arguments)
        types = self.operation.results(operands, options)
        return _packed([operands[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in types])

    def _compute(self, *arguments: Any) -> Any:
        (xp, operands, options), operation = self._parse(arguments), self.operation
        if all(is_empty(x.shape) for x in operation.results(operands, options)):
            return self._fake(*arguments)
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
        elif launcher.recording.get():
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
        results = [output] if isinstance(output, Tensor) else output
        given = dict([*zip(self.parameters, inputs, strict=True), *enumerate(results)])
        ctx.given = {key: Array(x.shape, x.dtype) if isinstance(x, Tensor) else x for key, x in given.items()}
        ctx.save_for_backward(*map(given.get, self.operation.saves))

    def _backward(self, ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        given = ctx.given | dict(zip(self.operation.saves, ctx.saved_tensors, strict=True))
        make = cotangents[0].new_empty  # The stand-ins take no memory.
        given |= {key: make((), dtype=x.dtype).expand(x.shape) for key, x in given.items() if isinstance(x, Array)}
        xp, operands, options = self._parse([given[name] for name in self.parameters])
        wanted = [name for name, is_needed in zip(self.parameters, ctx.needs_input_grad, strict=True) if is_needed]
        pullback = Pullback(wanted, cotangents, [given[i] for i in range(len(cotangents))])
        found = self.operation.gradients(xp, self.operation.aligned(xp, operands, options), options, pullback)
        return tuple(found[x].sum_to_size(given[x].shape) if x in found else None for x in self.parameters)


def _packed(results: Results) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _autocast(x: Any) -> Any:
    if not isinstance(x, Tensor) or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return x
    kind = "cuda" if launcher.device_of(x).type == "cuda" else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def public(operation: Operation, autocast: int = 0, pack: Callable[..., Any] = lambda x: x) -> Callable[..., Any]:
    """The body of a public function, for `shortcut.call`. It takes the arrays, `check`'s keywords and `implementation`.

    Args:
      autocast: how many of the first arrays take autocast's dtype, as the operands of `torch.mm` do.
      pack: makes the return value from the results.
    """
    count = len(operation.arguments or operation.operands._fields)

    @shortcut.once
    def check(*arguments: Any) -> Options:
        launcher.check_tensors(operation.given(arguments[:count]))
        check_implementation(arguments[-1])
        xp, operands = Torch(arguments[0].device, None), operation.operands(*arguments[:count])
        return operation.check(xp, operands, *arguments[count:-1])

    def body(*arguments: Any) -> Any:
        arguments = (*[_autocast(x) for x in arguments[:autocast]], *arguments[autocast:])
        options, xp = check(*arguments), Torch(arguments[0].device, arguments[-1])
        return pack(*operation.arrange(xp, operation, operation.operands(*arguments[:count]), options))

    return body
