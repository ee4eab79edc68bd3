"""A user's own kernel on torch tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from jax_kernels.runtime.tunable import Tunable
from jax_kernels.torch import launcher


@torch.compiler.disable
def run(tunable: Tunable[Any], inputs: Sequence[torch.Tensor], options: Any) -> list[torch.Tensor]:
    launcher.check_tensors({f"input {i}": x for i, x in enumerate(inputs)})
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        raise ValueError(f"{tunable.name} has no derivative; call it under no_grad, or in a torch.autograd.Function")
    return launcher.run(tunable, inputs, options)
