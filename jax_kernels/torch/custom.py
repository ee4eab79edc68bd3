"""A user's own kernel on torch tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from jax_kernels.runtime.tunable import Call, Tunable
from jax_kernels.torch import launcher


@launcher.remembered
def _plan(tunable: Tunable[Any], call: Call, device: torch.device) -> launcher.Bound | None:
    return launcher.bind(tunable, call, device, "cute")


@torch.compiler.disable
def run(tunable: Tunable[Any], inputs: Sequence[torch.Tensor], options: Any) -> list[torch.Tensor]:
    launcher.check_tensors(**{f"input {i}": launcher.required(x, f"input {i}") for i, x in enumerate(inputs)})
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        raise ValueError(f"{tunable.name} has no derivative; call it under no_grad, or in a torch.autograd.Function")
    call, device = Call(tuple(launcher.array(x.shape, x.dtype) for x in inputs), options), inputs[0].device
    if bound := _plan(tunable, call, device):
        return bound(*inputs)
    return [torch.zeros(x.shape, dtype=getattr(torch, x.dtype), device=device) for x in tunable.results(call)]
