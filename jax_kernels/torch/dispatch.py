"""The ways into an operation: as a custom op where something traces the call, and past the dispatcher elsewhere."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jax_kernels.torch import shortcut


def _is_eager(arguments: Sequence[Any]) -> bool:
    """Whether nothing traces or transforms a call on these."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return False
    for x in arguments:
        if (kind := type(x)) in shortcut.TENSORS:
            if not (x.is_cuda or x.is_cpu) or x.is_neg():
                return False
        elif kind not in shortcut.VALUES:
            return False
    return True


def _needs_gradient(arguments: Sequence[Any]) -> bool:
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments))


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for a public function's whole body: by the shortcut, if nothing must see its steps."""
    if _is_eager(arguments) and not _needs_gradient(arguments):
        return shortcut.repeat(function, arguments)
    return function(*arguments)


def define(name: str, function: Any, fake: Any, save: Any, backward: Any) -> Callable[..., Any]:
    """Registers a custom op, and returns a function that means the same. `save` and `backward` are autograd's."""
    repeated = functools.wraps(function)(lambda *arguments: shortcut.repeat(function, arguments))
    operator = torch.library.custom_op(f"jax_kernels::{name}", repeated, mutates_args=())
    operator.register_fake(fake)
    operator.register_autograd(backward, setup_context=save)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = shortcut.repeat(function, arguments)
        save(ctx, arguments, output)
        return output

    rules = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    recorded: Any = type(f"jax_kernels_{name}", (torch.autograd.Function,), rules)

    def run(*arguments: Any) -> Any:
        if not _is_eager(arguments):
            return operator(*arguments)
        return recorded.apply(*arguments) if _needs_gradient(arguments) else shortcut.repeat(function, arguments)

    return run
