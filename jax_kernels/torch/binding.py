"""Makes any operation a torch custom op with all its rules, and gives it the body of a public function.

A call goes through the custom op where something traces it, and past the dispatcher elsewhere.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from jax_kernels.operations.core import rows
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Rules
from jax_kernels.runtime.choice import check_implementation
from jax_kernels.torch import axis_rules, dtensor, launcher, private, replay
from jax_kernels.torch.custom_op import CustomOp, Step, TorchBackend, calls, unpacked
from jax_kernels.torch.derivatives import Derivatives


class _Dispatcher:
    """Registers an operation's op and its rules, and calls it by the cheapest way that is right."""

    def __init__(self, rules: Rules) -> None:
        self.op = CustomOp(rules)
        derivatives = Derivatives(self.op)
        self.recorded = derivatives.recorded.apply if rules.vjp else self.op.operator
        axis_rules.register(self.op)
        dtensor.register(self.op)

    def call(self, xp: TorchBackend, operands: Operands, options: Options) -> Results:
        return unpacked(self._dispatch(*self.op.schema.join(operands, options, xp.implementation)))

    def _dispatch(self, *arguments: Any) -> Any:
        op = self.op
        if private.is_traced():
            return op.operator(*arguments)
        if not (signed := replay.sign(arguments)):
            return op.compute(*arguments) if launcher.recording.get() else op.operator(*arguments)
        return self.recorded(*arguments) if signed[2] and torch.is_grad_enabled() else op.repeat(*arguments)


def _call_plain(rules: Rules, xp: TorchBackend, operands: Operands, options: Options) -> Results:
    return rules.run_plain(xp, rules.operation.aligned(xp, operands, options), options)


def _call_for_training(
    rules: Rules, otherwise: Step, xp: TorchBackend, operands: Operands, options: Options
) -> Results:
    """An exported program may never run a backward pass, so it saves nothing for one, and recomputes if it must."""
    wanted = tuple(name for name, x in present(operands).items() if x.requires_grad) if torch.is_grad_enabled() else ()
    if not wanted or torch.compiler.is_exporting():
        return otherwise(xp, operands, options)
    assert rules.for_training
    # Under torch.func a tensor does not say whether it is mapped over, or whether it will be given a gradient.
    return rules.for_training(xp, operands, options, None if private.is_transformed() else wanted)


def bind(all_rules: Iterable[Rules], plain: Step | None = None) -> None:
    """Registers an operation, with the parts of its derivative and its quantised variant.

    A part that has no kernels and saves nothing for a backward pass needs no op, and is called as its plain version.

    Args:
      all_rules: the `RULES` of its folder.
      plain: its plain version in torch, unless it has one that both front ends share.
    """
    for rules in (each.with_plain(plain) for each in all_rules):
        call = _Dispatcher(rules).call if rules.plan or rules.saves else functools.partial(_call_plain, rules)
        calls[rules.operation.name] = functools.partial(_call_for_training, rules, call) if rules.for_training else call


def _autocast(x: Any) -> Any:
    is_cast = isinstance(x, Tensor) and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    kind = "cuda" if is_cast and launcher.device_of(x).type == "cuda" else "cpu"
    if is_cast and launcher.dry_run() and not torch.is_autocast_enabled(kind):
        kind = "cpu"  # A host without a GPU has no other autocast to explain a program under.
    return x.to(torch.get_autocast_dtype(kind)) if is_cast and torch.is_autocast_enabled(kind) else x


def public(
    operation: Operation, autocast: Collection[str] = (), pack: Callable[..., Any] = lambda x: x
) -> Callable[..., Any]:
    """The body of a public function, for `replay.call`. It takes the arrays, `check`'s keywords and `implementation`.

    The operands that `autocast` names take autocast's dtype, as the operands of `torch.mm` do.
    """
    count = len(operation.arguments or operation.operands._fields)

    is_cast = [name in autocast for name in operation.operands._fields[:count]]

    @replay.once
    def check(*arguments: Any) -> Options:
        launcher.check_tensors(operation.given(arguments[:count]))
        check_implementation(arguments[-1])
        xp, operands = TorchBackend(arguments[0].device, None), operation.operands(*arguments[:count])
        return operation.check(xp, operands, *arguments[count:-1])

    def body(*arguments: Any) -> Any:
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            arguments = (
                *[_autocast(x) if is_cast[i] else x for i, x in enumerate(arguments[:count])],
                *arguments[count:],
            )
        options, xp = check(*arguments), TorchBackend(arguments[0].device, arguments[-1])
        return pack(*operation.arrange(xp, operation, operation.operands(*arguments[:count]), options))

    return body


bind(rows.RULES)  # These have no public function. As ops, they keep their order of summing under torch.compile.
