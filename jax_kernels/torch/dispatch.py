"""The ways into an operation: as a custom op where something traces the call, and past the dispatcher elsewhere."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from jax_kernels.torch import shortcut

Check = TypeVar("Check", bound=Callable[..., Any])


def _is_traced() -> bool:
    """Whether anything traces or transforms calls, and so must see them."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, for a public function's whole body: by the shortcut, if nothing must see its steps."""
    return function(*arguments) if _is_traced() else shortcut.repeat(function, arguments)


def once(check: Check) -> Check:
    """Runs a check once for each signature that passes, for calls that miss the shortcut. It returns no tensor."""
    passed: dict[bytes, Any] = {}

    def checked(*arguments: Any) -> Any:
        if _is_traced() or not (signed := shortcut.sign(arguments)):
            return check(*arguments)
        if (found := passed.get(signed[0], passed)) is passed:
            if len(passed) >= shortcut.MOST_SIGNATURES:
                passed.clear()
            found = passed[signed[0]] = check(*arguments)
        return found

    return checked  # type: ignore[return-value]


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
        if _is_traced() or not (signed := shortcut.sign(arguments)):
            return operator(*arguments)
        needs_gradient = signed[2] and torch.is_grad_enabled()
        return recorded.apply(*arguments) if needs_gradient else shortcut.repeat(function, arguments)

    return run
