"""The derivatives of any custom op: reverse mode, forward mode, and both under torch.func at any depth.

torch's own rule for custom ops refuses torch.func and drops tangents. So each op gets an autograd kernel that works as
those of torch's built-in ops do, on one level of transforms at a time.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jax_kernels.operations.core.arrays import summed_to
from jax_kernels.operations.core.operation import present
from jax_kernels.operations.core.rules import Pullback
from jax_kernels.runtime.choice import without_invariance
from jax_kernels.torch import dtensor, launcher, private, replay
from jax_kernels.torch.custom_op import CustomOp, as_op_output, as_results

_library = torch.library.Library("jax_kernels", "IMPL")
# AutogradOther is the dispatch key of a meta tensor that torch.func has wrapped.
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta", "AutogradOther")


def _conjugate(x: Tensor | None) -> Tensor | None:
    return x.conj() if x is not None and x.is_complex() else x


class Derivatives:
    """Registers an op's derivatives with torch's autograd."""

    def __init__(self, op: CustomOp) -> None:
        self.op, self.rules, self.parameters = op, op.rules, op.schema.parameters
        name = f"jax_kernels_{op.operation.name}"
        # `autograd_function` computes the results itself, and bypasses the dispatcher. `_attaching_function` is given
        # them in an extra last argument, and only attaches the backward pass to them.
        self.autograd_function: Any = _autograd_function(name, self._forward, self._backward)
        self._attaching_function = _autograd_function(
            name, self._attach, lambda ctx, *gradients: (*self._backward(ctx, *gradients), None)
        )
        op.definition.register_autograd(self._backward, setup_context=self._save)
        self._below_autograd = private.below_autograd
        if self._below_autograd:
            for key in _AUTOGRAD_KEYS:
                _library.impl(op.operation.name, self._autograd_kernel, key)

    def _autograd_kernel(self, *arguments: Any) -> Any:
        """The op's implementation for the autograd dispatch keys, which serves both forward and reverse mode."""
        rules, has_tangents = self.rules, launcher.has_tangents(arguments)
        needs_gradient = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
        lacks_rule = not rules.jvp if has_tangents else needs_gradient and not rules.vjp
        if lacks_rule and rules.is_composite:
            xp, operands, options = self.op.parse(arguments)
            return as_op_output(rules.run_plain(xp, rules.operation.aligned(xp, operands, options), options))
        if has_tangents:
            return self._with_tangents(arguments)
        with self._below_autograd():
            output = self.op.operator(*arguments)
        if needs_gradient and rules.vjp:
            return private.apply_at_this_level(self._attaching_function, *arguments, [output])
        return output

    def _with_tangents(self, arguments: Sequence[Any]) -> Any:
        """Applies the JVP rule to dual tensors, and gives the results as dual tensors."""
        (xp, duals, options), operation = self.op.parse(arguments), self.op.operation
        if not self.rules.jvp:
            raise NotImplementedError(f"{operation.name} has no forward-mode derivative")
        pairs = {name: forward_ad.unpack_dual(x) for name, x in present(duals).items()}
        x = operation.aligned(xp, duals._replace(**{name: pair.primal for name, pair in pairs.items()}), options)
        tangents = {
            name: tangent.expand(getattr(x, name).shape) for name, (_, tangent) in pairs.items() if tangent is not None
        }
        results, result_tangents = self.rules.jvp(xp, x, options, x._make(map(tangents.get, x._fields)))
        return as_op_output(
            [
                forward_ad.make_dual(out, tangent)
                if tangent is not None and (out.is_floating_point() or out.is_complex())
                else out
                for out, tangent in zip(results, result_tangents, strict=True)
            ]
        )

    def _forward(self, ctx: Any, *arguments: Any) -> Any:
        output = self.op.replay_or_compute(*arguments)
        self._save(ctx, arguments, output)
        return output

    def _attach(self, ctx: Any, *arguments: Any) -> Any:
        (output,) = arguments[-1]
        self._save(ctx, arguments[:-1], output)
        return output

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Saves the tensors that the VJP rule reads.

        `ctx.unsaved` gets the shape and dtype of every other tensor, and the arguments that are not tensors.
        """
        values = dict(zip((*self.parameters, *self.op.operation.results), (*inputs, *as_results(output)), strict=True))
        ctx.save_for_backward(*[values.pop(key) for key in self.rules.saves])
        ctx.unsaved = {key: (x.shape, x.dtype) if isinstance(x, Tensor) else x for key, x in values.items()}
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        parameters, any_cotangent = self.parameters, next((x for x in cotangents if x is not None), None)
        if any_cotangent is None:
            return (None,) * len(parameters)
        values = ctx.unsaved | dict(zip(self.rules.saves, ctx.saved_tensors, strict=True))
        values["implementation"] = without_invariance(values["implementation"])
        needs_gradient = ctx.needs_input_grad
        for name in parameters:
            if type(values[name]) is tuple:  # A tensor that was not saved gets a placeholder of one expanded element.
                shape, dtype = values[name]
                values[name] = torch.empty((), dtype=dtype, device=any_cotangent.device).expand(shape)
        wanted = tuple(itertools.compress(parameters, needs_gradient))
        results = [values[name] if name in self.rules.saves else None for name in self.op.operation.results]
        is_ordinary = type(any_cotangent) is Tensor
        with contextlib.nullcontext() if is_ordinary else dtensor.plain_tensors_allowed(any_cotangent):
            gradients = iter(replay.call(self._gradients, *map(values.get, parameters), *cotangents, *results, wanted))
        return tuple(next(gradients) if is_needed else None for is_needed in needs_gradient[: len(parameters)])

    def _gradients(self, *arguments: Any) -> tuple[Tensor | None, ...]:
        """Computes the wanted gradients. Its arguments are flat, so that the call can be replayed.

        They are the op's arguments, then the cotangents, then the results, and last the names of the operands that need
        a gradient. For complex numbers, torch's gradients are the conjugates of those that the VJP rule takes and
        gives.
        """
        count = len(self.parameters)
        (xp, operands, options), outputs = self.op.parse(arguments[:count]), arguments[count:-1]
        cotangents, results = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
        pullback = Pullback(arguments[-1], list(map(_conjugate, cotangents)), results)
        gradients = self.rules.gradients(xp, self.op.operation.aligned(xp, operands, options), options, pullback)
        return tuple(_conjugate(summed_to(gradients[name], getattr(operands, name).shape)) for name in pullback.wanted)


def _autograd_function(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> type[torch.autograd.Function]:
    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )
