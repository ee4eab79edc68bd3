"""Every private name of torch that we use. Each only saves host time, and has a public way to fall back on."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _find(path: str, fallback: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any = "cuda") -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def _perhaps() -> bool:
    return True


current_device: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
raw_stream: Callable[[int], int] = _find("_C._cuda_getCurrentRawStream", _stream)
# This is how compiled programs allocate on the current GPU, in half the time of torch.empty_strided.
allocate_here: Callable[..., torch.Tensor] = _find("_C._dynamo.guards._empty_strided_cuda", allocate)
may_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", _perhaps)

_dispatch_modes = _find("_C._len_torch_dispatch_stack", _perhaps)
_function_modes = _find("_C._is_torch_function_mode_enabled", _perhaps)
_transforms = _find("_C._are_functorch_transforms_active", _perhaps)
_jit_trace = _find("_C._get_tracing_state", torch.jit.is_tracing)
_forward_level = functools.partial(getattr, torch.autograd.forward_ad, "_current_level", 0)


def is_traced() -> bool:
    """Whether anything may trace or transform calls, and so must see them. The answer True is always safe."""
    return torch.compiler.is_compiling() or bool(
        _dispatch_modes() or _function_modes() or _transforms() or _jit_trace() or _forward_level() >= 0
    )
