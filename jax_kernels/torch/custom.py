"""A user's own kernel as a torch operation. One custom op serves them all, and is told which by a name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from jax_kernels.runtime.tunable import Tunable, by_id, call_of
from jax_kernels.torch import launcher, private

_kernels: dict[str, tuple[Tunable[Any], Any]] = {}


@torch.library.custom_op("jax_kernels::custom", mutates_args=())
def _custom(inputs: Sequence[Tensor], name: str) -> list[Tensor]:
    tunable, options = _kernels[name]
    return _launched(tunable, inputs, options)


@_custom.register_fake
def _(inputs: Sequence[Tensor], name: str) -> list[Tensor]:
    tunable, options = _kernels[name]
    if launcher.dry_run():
        return launcher.run(tunable, inputs, options)
    return [
        inputs[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in tunable.results(call_of(inputs, options))
    ]


def _launched(tunable: Tunable[Any], inputs: Sequence[Tensor], options: Any) -> list[Tensor]:
    """A caller's tensor is never changed, so one that the kernel updates is copied."""
    updated = None if tunable.updates is None else tunable.updates % len(inputs)
    return launcher.run(tunable, [x.clone() if i == updated else x for i, x in enumerate(inputs)], options)


@torch.compiler.assume_constant_result
def _name_of(identity: int, kind: type | None, *values: Any) -> str:
    """The options come as their class and their fields, since torch.compile hands on only constants."""
    kernel = (tunable := by_id[identity]), kind and kind(*values)
    name = next((name for name, known in _kernels.items() if known == kernel), f"{tunable.name} {len(_kernels)}")
    _kernels[name] = kernel
    return name


def run(tunable: Tunable[Any], inputs: Sequence[Tensor], options: Any) -> list[Tensor]:
    launcher.check_tensors({f"input {i}": x for i, x in enumerate(inputs)})
    if (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)) or launcher.has_tangents(inputs):
        raise ValueError(f"{tunable.name} has no derivative; call it under no_grad, or in a torch.autograd.Function")
    if not (private.is_traced() or inputs[0].is_meta):
        return _launched(tunable, inputs, options)
    values = [] if options is None else [getattr(options, field.name) for field in dataclasses.fields(options)]
    values = [guard_scalar(x) if isinstance(x, int | float) else x for x in values]  # Each value has its own graph.
    return _custom(list(inputs), _name_of(id(tunable), None if options is None else type(options), *values))
