"""Makes any operation a torch custom op with all its rules, and gives it the body of a public function.

A call goes through the custom op where something traces it. Elsewhere it bypasses torch's dispatcher if it can.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from jax_kernels import invariance
from jax_kernels.operations.core import rows
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Rules
from jax_kernels.runtime.choice import check_implementation
from jax_kernels.torch import axis_rules, dtensor, launcher, private, replay
from jax_kernels.torch.custom_op import CustomOp, Step, TorchBackend, as_results, call_functions
from jax_kernels.torch.derivatives import Derivatives


class _Dispatcher:
    """Registers an operation's op and its rules, and sends each call by the cheapest route that is correct for it."""

    def __init__(self, rules: Rules) -> None:
        self.op = CustomOp(rules)
        derivatives = Derivatives(self.op)
        self.with_autograd = derivatives.autograd_function.apply if rules.vjp else self.op.operator
        axis_rules.register(self.op)
        dtensor.register(self.op)

    def call(self, xp: TorchBackend, operands: Operands, options: Options) -> Results:
        return as_results(self._dispatch(*self.op.schema.join(operands, options, xp.implementation)))

    def _dispatch(self, *arguments: Any) -> Any:
        op = self.op
        if private.is_traced():
            return op.operator(*arguments)
        if not (signed := replay.sign(arguments)):
            return op.compute(*arguments) if launcher.recording.get() else op.operator(*arguments)
        _, _, requires_grad = signed
        if requires_grad and torch.is_grad_enabled():
            return self.with_autograd(*arguments)
        return op.replay_or_compute(*arguments)


def _call_plain(rules: Rules, xp: TorchBackend, operands: Operands, options: Options) -> Results:
    xp = TorchBackend(xp.device, rules.implementation_for(xp.implementation))
    return rules.run_plain(xp, rules.operation.aligned(xp, operands, options), options)


def _call_for_training(
    rules: Rules, ordinary_call: Step, xp: TorchBackend, operands: Operands, options: Options
) -> Results:
    """Calls the operation's rule for training if any operand needs a gradient, and `ordinary_call` otherwise.

    An export takes `ordinary_call` too. It may never run a backward pass, so it saves nothing for one, and recomputes
    if it must.
    """
    wanted = tuple(name for name, x in present(operands).items() if x.requires_grad) if torch.is_grad_enabled() else ()
    if not wanted or torch.compiler.is_exporting():
        return ordinary_call(xp, operands, options)
    # Under torch.func a tensor does not say whether it is mapped over, or whether it will be given a gradient.
    is_known = not private.is_transformed()
    if rules.training_options:
        return ordinary_call(xp, operands, rules.training_options(xp, operands, options) if is_known else options)
    assert rules.for_training
    return rules.for_training(xp, operands, options, wanted if is_known else None)


def bind(all_rules: Iterable[Rules], plain: Step | None = None) -> None:
    """Registers an operation, with the parts of its derivative and its quantised variant.

    A part that has no kernels and saves nothing for a backward pass needs no op, and is called as its plain version.

    Args:
      all_rules: the `RULES` that the operation's package in jax_kernels/operations exports.
      plain: its plain version in torch, unless it has one that both front ends share.
    """
    for shared_rules in all_rules:
        rules = shared_rules.with_plain(plain)
        call = _Dispatcher(rules).call if rules.plan or rules.saves else functools.partial(_call_plain, rules)
        if rules.for_training or rules.training_options:
            call = functools.partial(_call_for_training, rules, call)
        call_functions[rules.operation.name] = call


def _autocast(x: Any) -> Any:
    """Casts a floating-point tensor to autocast's dtype, if autocast is on for its device."""
    if not isinstance(x, Tensor) or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return x
    device_type = "cuda" if launcher.device_of(x).type == "cuda" else "cpu"
    if launcher.dry_run() and not torch.is_autocast_enabled(device_type):
        device_type = "cpu"  # On a host without a GPU, a program can be explained only under the CPU's autocast.
    return x.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else x


def public_body(
    operation: Operation, autocast: Collection[str] = (), pack: Callable[..., Any] = lambda x: x
) -> Callable[..., Any]:
    """Makes the body of a public function, which is to be passed to `replay.call`.

    The body takes the arrays, then the keywords of `operation.check`, and then `implementation`, all by position.

    Args:
      autocast: the operands that take autocast's dtype, as the operands of `torch.mm` do.
      pack: makes the public function's return value from the results.
    """
    array_count = len(operation.arguments or operation.operands._fields)
    is_cast = [name in autocast for name in operation.operands._fields[:array_count]]

    @replay.once_per_signature
    def check(*arguments: Any) -> Options:
        launcher.check_tensors(operation.given(arguments[:array_count]))
        check_implementation(arguments[-1])
        xp, operands = TorchBackend(arguments[0].device, None), operation.operands(*arguments[:array_count])
        return operation.check(xp, operands, *arguments[array_count:-1])

    def body(*arguments: Any) -> Any:
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            arguments = (
                *[_autocast(x) if is_cast[i] else x for i, x in enumerate(arguments[:array_count])],
                *arguments[array_count:],
            )
        options, xp = check(*arguments), TorchBackend(arguments[0].device, invariance.applied_to(arguments[-1]))
        return pack(*operation.arrange(xp, operation, operation.operands(*arguments[:array_count]), options))

    return body


# `take_rows` and `sum_rows` have no public function. As ops, they keep their order of summing under torch.compile.
bind(rows.RULES)
