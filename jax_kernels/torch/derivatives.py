"""The derivatives of any custom op: reverse mode, forward mode, and both under torch.func at any depth.

torch's own rule for custom ops refuses torch.func and drops tangents. So each op gets an autograd kernel that works as
those of torch's built-in ops do, on one level of transforms at a time.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jax_kernels.operations.core.arrays import summed_to
from jax_kernels.operations.core.operation import present
from jax_kernels.operations.core.rules import Pullback
from jax_kernels.torch import dtensor, launcher, private, replay
from jax_kernels.torch.custom_op import CustomOp, packed, unpacked

_library = torch.library.Library("jax_kernels", "IMPL")
# A meta tensor that torch.func has wrapped takes the last.
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta", "AutogradOther")


def _conjugate(x: Tensor | None) -> Tensor | None:
    return x.conj() if x is not None and x.is_complex() else x


class Derivatives:
    def __init__(self, op: CustomOp) -> None:
        self.op, self.rules, self.parameters = op, op.rules, op.schema.parameters
        name = f"jax_kernels_{op.operation.name}"
        # `recorded` computes the results, past the dispatcher. `_attached` is given them, in a last argument.
        self.recorded: Any = _function(name, self._forward, self._backward)
        self._attached = _function(name, self._attach, lambda ctx, *gradients: (*self._backward(ctx, *gradients), None))
        op.definition.register_autograd(self._backward, setup_context=self._save)
        self._below_autograd = private.below_autograd
        for key in _AUTOGRAD_KEYS if self._below_autograd else ():
            _library.impl(op.operation.name, self._kernel, key)

    def _kernel(self, *arguments: Any) -> Any:
        rules, has_tangents = self.rules, launcher.has_tangents(arguments)
        is_recorded = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
        lacks_rule = not rules.jvp if has_tangents else is_recorded and not rules.vjp
        if lacks_rule and rules.is_composite:
            xp, operands, options = self.op.parse(arguments)
            return packed(rules.run_plain(xp, rules.operation.aligned(xp, operands, options), options))
        if has_tangents:
            return self._with_tangents(arguments)
        with self._below_autograd():
            output = self.op.operator(*arguments)
        return (
            private.apply_at_this_level(self._attached, *arguments, [output]) if is_recorded and rules.vjp else output
        )

    def _with_tangents(self, arguments: Sequence[Any]) -> Any:
        (xp, duals, options), operation = self.op.parse(arguments), self.op.operation
        if not self.rules.jvp:
            raise NotImplementedError(f"{operation.name} has no forward-mode derivative")
        pairs = {name: forward_ad.unpack_dual(x) for name, x in present(duals).items()}
        x = operation.aligned(xp, duals._replace(**{name: pair.primal for name, pair in pairs.items()}), options)
        tangents = {
            name: tangent.expand(getattr(x, name).shape) for name, (_, tangent) in pairs.items() if tangent is not None
        }
        results, of_results = self.rules.jvp(xp, x, options, x._make(map(tangents.get, x._fields)))
        return packed(
            [
                forward_ad.make_dual(out, tangent)
                if tangent is not None and (out.is_floating_point() or out.is_complex())
                else out
                for out, tangent in zip(results, of_results, strict=True)
            ]
        )

    def _forward(self, ctx: Any, *arguments: Any) -> Any:
        output = self.op.repeat(*arguments)
        self._save(ctx, arguments, output)
        return output

    def _attach(self, ctx: Any, *arguments: Any) -> Any:
        (output,) = arguments[-1]
        self._save(ctx, arguments[:-1], output)
        return output

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Of the tensors that `backward` does not read, it keeps only the types."""
        given = dict(zip((*self.parameters, *self.op.operation.results), (*inputs, *unpacked(output)), strict=True))
        ctx.save_for_backward(*[given.pop(key) for key in self.rules.saves])
        ctx.given = {key: (x.shape, x.dtype) if isinstance(x, Tensor) else x for key, x in given.items()}
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        parameters, like = self.parameters, next((x for x in cotangents if x is not None), None)
        if like is None:
            return (None,) * len(parameters)
        given, needed = (
            ctx.given | dict(zip(self.rules.saves, ctx.saved_tensors, strict=True)),
            ctx.needs_input_grad,
        )
        for name in (name for name in parameters if type(given[name]) is tuple):  # A stand-in takes no memory.
            given[name] = torch.empty((), dtype=given[name][1], device=like.device).expand(given[name][0])
        wanted = tuple(itertools.compress(parameters, needed))
        results = [given[name] if name in self.rules.saves else None for name in self.op.operation.results]
        with contextlib.nullcontext() if type(like) is Tensor else dtensor.plain_tensors_allowed(like):
            found = iter(replay.call(self._gradients, *map(given.get, parameters), *cotangents, *results, wanted))
        return tuple(next(found) if is_needed else None for is_needed in needed[: len(parameters)])

    def _gradients(self, *arguments: Any) -> tuple[Tensor | None, ...]:
        """From the op's arguments, the cotangents, the results and the wanted names, in a form that can be replayed.

        For complex numbers, torch's gradients are the conjugates of those that a transpose takes and gives.
        """
        count = len(self.parameters)
        (xp, operands, options), outputs = self.op.parse(arguments[:count]), arguments[count:-1]
        cotangents, results = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
        pullback = Pullback(arguments[-1], list(map(_conjugate, cotangents)), results)
        found = self.rules.gradients(xp, self.op.operation.aligned(xp, operands, options), options, pullback)
        return tuple(_conjugate(summed_to(found[name], getattr(operands, name).shape)) for name in pullback.wanted)


def _function(name: str, forward: Any, backward: Any) -> type[torch.autograd.Function]:
    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )
