"""The shardings that DTensor may give an op, which follow from its operation's axes."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from jax_kernels.operations.core.operation import present
from jax_kernels.runtime.shapes import is_one
from jax_kernels.torch import private
from jax_kernels.torch.axis_rules import labelled
from jax_kernels.torch.custom_op import CustomOp

if _HAS_DTENSOR := torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, experimental


def _shardings(op: CustomOp, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """The placements of the results and of the arguments that need no collective, along one axis of a mesh."""
    operands, options, axes = labelled(op, arguments)
    arrays = present(operands)

    def placement(name: str, label: str | None) -> Any:
        if name not in arrays:
            return None
        shape = arrays[name].shape
        labels = axes.operands[name][len(axes.operands[name]) - len(shape) :]
        return Shard(labels.index(label)) if label in labels and not is_one(shape[labels.index(label)]) else Replicate()

    found = [([Replicate()] * len(axes.results), [placement(name, None) for name in op.schema.parameters])]
    for label in (*axes.batch, *op.operation.separable(operands, options).split()):
        is_summed = any(label not in labels for labels in axes.results)
        if not is_one(axes.sizes[label]) and (op in _keyed_on_all_arguments or not is_summed):
            results = [Shard(labels.index(label)) if label in labels else Partial() for labels in axes.results]
            found.append((results, [placement(name, label) for name in op.schema.parameters]))
    return found


_keyed_on_all_arguments: set[CustomOp] = set()


def register(op: CustomOp) -> None:
    if _HAS_DTENSOR:
        experimental.register_sharding(op.operator)(functools.partial(_shardings, op))
        if private.tell_dtensor_all_arguments_matter(op.operator):
            _keyed_on_all_arguments.add(op)


def plain_tensors_allowed(like: Tensor) -> contextlib.AbstractContextManager[None]:
    """Lets a rule mix DTensors with the constants that it makes."""
    is_distributed = _HAS_DTENSOR and isinstance(like, DTensor)
    return experimental.implicit_replication() if is_distributed else contextlib.nullcontext()
