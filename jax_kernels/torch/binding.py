"""Makes any definition a torch custom op with all its rules, and gives it a public function.

A call goes through the custom op where something traces it, and past the dispatcher elsewhere.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from jax_kernels.operations import rows
from jax_kernels.operations.operation import Operands, Operation, Options, Results, present
from jax_kernels.runtime.choice import check_implementation
from jax_kernels.torch import launcher, private, shortcut, spreading
from jax_kernels.torch.custom_op import CustomOp, Step, Torch, calls, unpacked
from jax_kernels.torch.derivatives import Derivatives


class Binding:
    """`plain` is not needed by an operation that fuses others. `prepare` applies any option that the schema lacks."""

    def __init__(
        self, operation: Operation, schema: str, plain: Step | None = None, prepare: Step | None = None
    ) -> None:
        plain = plain or operation.unfused
        assert plain
        self.op, self.prepare = CustomOp(operation, schema, plain), prepare
        derivatives = Derivatives(self.op)
        self.recorded = derivatives.recorded.apply if operation.backward else self.op.operator
        spreading.register(self.op)
        calls[operation.name] = self.call

    def call(self, xp: Torch, operands: Operands, options: Options) -> Results:
        operands = self.prepare(xp, operands, options) if self.prepare else operands
        return unpacked(self._dispatch(*self.op.arguments(xp, operands, options)))

    def _dispatch(self, *arguments: Any) -> Any:
        op = self.op
        if private.is_traced():
            return op.operator(*arguments)
        if not (signed := shortcut.sign(arguments)):
            return op.compute(*arguments) if launcher.recording.get() else op.operator(*arguments)
        return self.recorded(*arguments) if signed[2] and torch.is_grad_enabled() else op.repeat(*arguments)


def is_trained(operands: Operands) -> bool:
    """Whether to save for a backward pass. An exported program may never run one, so it recomputes if it must."""
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in present(operands).values())
    return is_recorded and not torch.compiler.is_exporting()


def _autocast(x: Any) -> Any:
    is_cast = isinstance(x, Tensor) and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    kind = "cuda" if is_cast and launcher.device_of(x).type == "cuda" else "cpu"
    if is_cast and launcher.survey() and not torch.is_autocast_enabled(kind):
        kind = "cpu"  # A host without a GPU has no other autocast to explain a program under.
    return x.to(torch.get_autocast_dtype(kind)) if is_cast and torch.is_autocast_enabled(kind) else x


def public(
    operation: Operation, autocast: Collection[str] = (), pack: Callable[..., Any] = lambda x: x
) -> Callable[..., Any]:
    """The body of a public function, for `shortcut.call`. It takes the arrays, `check`'s keywords and `implementation`.

    The operands that `autocast` names take autocast's dtype, as the operands of `torch.mm` do.
    """
    count = len(operation.arguments or operation.operands._fields)

    is_cast = [name in autocast for name in operation.operands._fields[:count]]

    @shortcut.once
    def check(*arguments: Any) -> Options:
        launcher.check_tensors(operation.given(arguments[:count]))
        check_implementation(arguments[-1])
        xp, operands = Torch(arguments[0].device, None), operation.operands(*arguments[:count])
        return operation.check(xp, operands, *arguments[count:-1])

    def body(*arguments: Any) -> Any:
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            arguments = (
                *[_autocast(x) if is_cast[i] else x for i, x in enumerate(arguments[:count])],
                *arguments[count:],
            )
        options, xp = check(*arguments), Torch(arguments[0].device, arguments[-1])
        return pack(*operation.arrange(xp, operation, operation.operands(*arguments[:count]), options))

    return body


# These two have no public function. As ops, they keep their order of summing under torch.compile.
Binding(rows.TAKE_ROWS, "(Tensor rows, Tensor positions, str? implementation) -> Tensor")
Binding(rows.SUM_ROWS, "(Tensor terms, Tensor positions, SymInt n, int summed, str? implementation) -> Tensor")
