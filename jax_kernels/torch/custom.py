"""A user's own kernel as a torch operation. One custom op serves all such kernels, and takes the kernel's name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from jax_kernels.runtime.tunable import Tunable, call_of, tunables_by_id
from jax_kernels.torch import launcher, private

_kernels: dict[str, tuple[Tunable[Any], Any]] = {}  # the kernel and the options that each name stands for


@torch.library.custom_op("jax_kernels::custom", mutates_args=())
def _custom(inputs: Sequence[Tensor], name: str) -> list[Tensor]:
    tunable, options = _kernels[name]
    return _launch(tunable, inputs, options)


@_custom.register_fake
def _(inputs: Sequence[Tensor], name: str) -> list[Tensor]:
    tunable, options = _kernels[name]
    if launcher.dry_run():
        return launcher.run(tunable, inputs, options)
    return [
        inputs[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in tunable.results(call_of(inputs, options))
    ]


def _launch(tunable: Tunable[Any], inputs: Sequence[Tensor], options: Any) -> list[Tensor]:
    """Launches a kernel. A caller's tensor is never changed, so an input that the kernel updates is copied first."""
    updated = None if tunable.updates is None else tunable.updates % len(inputs)
    return launcher.run(tunable, [x.clone() if i == updated else x for i, x in enumerate(inputs)], options)


@torch.compiler.assume_constant_result
def _register_kernel(tunable_id: int, options_class: type | None, *values: Any) -> str:
    """Gives the name under which the custom op finds a kernel with its options, and registers a new pair.

    torch.compile passes only constants to this function. So the Tunable comes as its id, and the options come as their
    class and their fields' values.
    """
    tunable = tunables_by_id[tunable_id]
    options = None if options_class is None else options_class(*values)
    kernel = tunable, options
    name = next((name for name, known in _kernels.items() if known == kernel), f"{tunable.name} {len(_kernels)}")
    _kernels[name] = kernel
    return name


def run(tunable: Tunable[Any], inputs: Sequence[Tensor], options: Any) -> list[Tensor]:
    """Calls a kernel on torch tensors: through the custom op if they are traced or meta, and otherwise directly."""
    launcher.check_tensors({f"input {i}": x for i, x in enumerate(inputs)})
    if (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)) or launcher.has_tangents(inputs):
        raise ValueError(f"{tunable.name} has no derivative; call it under no_grad, or in a torch.autograd.Function")
    if not (private.is_traced() or inputs[0].is_meta):
        return _launch(tunable, inputs, options)
    values = [] if options is None else [getattr(options, field.name) for field in dataclasses.fields(options)]
    values = [guard_scalar(x) if isinstance(x, int | float) else x for x in values]  # Each value has its own graph.
    return _custom(list(inputs), _register_kernel(id(tunable), None if options is None else type(options), *values))
