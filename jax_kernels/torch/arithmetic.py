"""The steps of an expression (jax_kernels/expressions), on torch tensors."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from jax_kernels.torch import private


def _silu_vjp(x: Tensor, cotangent: Tensor) -> Tensor:
    if not private.may_differentiate():  # `silu_backward` cannot itself be differentiated.
        return torch.ops.aten.silu_backward(cotangent, x)
    sigmoid = torch.sigmoid(x)
    return cotangent * sigmoid * (1 + x * (1 - sigmoid))


_SAME_NAME = (
    *("neg", "abs", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc"),
    *("add", "sub", "mul", "div", "pow", "lt", "le", "eq"),
)
STEPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **{"logistic": torch.sigmoid, "min": torch.minimum, "max": torch.maximum, "select": torch.where},
    **{"and": torch.logical_and, "or": torch.logical_or, "not": torch.logical_not},
    "relu": functional.relu,
    "relu_vjp": lambda x, cotangent: torch.where(x > 0, cotangent, 0),
    "silu": functional.silu,
    "silu_vjp": _silu_vjp,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_tanh_vjp": lambda x, cotangent: torch.ops.aten.gelu_backward(cotangent, x, approximate="tanh"),
    "gelu_exact": functional.gelu,
    "gelu_exact_vjp": lambda x, cotangent: torch.ops.aten.gelu_backward(cotangent, x),
}
