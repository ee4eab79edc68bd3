"""The shardings that DTensor may give an op, which follow from its operation's axes."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from jax_kernels.operations.core.operation import present
from jax_kernels.runtime.shapes import is_one
from jax_kernels.torch import private
from jax_kernels.torch.axis_rules import types_and_axes
from jax_kernels.torch.custom_op import CustomOp

if _HAS_DTENSOR := torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, experimental


def _shardings(op: CustomOp, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """Lists the placements along one mesh axis that need no collective, as pairs of the results' and the arguments'."""
    operands, options, axes = types_and_axes(op, arguments)
    arrays = present(operands)

    def placement(name: str, label: str | None) -> Any:
        """The placement of an argument when the axis with this label is sharded, or None if it is no tensor."""
        if name not in arrays:
            return None
        shape = arrays[name].shape
        labels = axes.operands[name][len(axes.operands[name]) - len(shape) :]
        return Shard(labels.index(label)) if label in labels and not is_one(shape[labels.index(label)]) else Replicate()

    strategies = [([Replicate()] * len(axes.results), [placement(name, None) for name in op.schema.parameters])]
    for label in (*axes.batch, *op.operation.separable(operands, options).split()):
        is_summed = any(label not in labels for labels in axes.results)
        if not is_one(axes.sizes[label]) and (op in _keyed_on_all_arguments or not is_summed):
            results = [Shard(labels.index(label)) if label in labels else Partial() for labels in axes.results]
            strategies.append((results, [placement(name, label) for name in op.schema.parameters]))
    return strategies


# The ops whose shardings DTensor caches by all their arguments. Only these are offered `Partial` results, since an
# option may decide whether the parts add up.
_keyed_on_all_arguments: set[CustomOp] = set()


def register(op: CustomOp) -> None:
    if _HAS_DTENSOR:
        experimental.register_sharding(op.operator)(functools.partial(_shardings, op))
        if private.tell_dtensor_all_arguments_matter(op.operator):
            _keyed_on_all_arguments.add(op)


def plain_tensors_allowed(like: Tensor) -> contextlib.AbstractContextManager[None]:
    """A context in which ordinary tensors, such as constants, count as replicated, if `like` is a DTensor."""
    is_distributed = _HAS_DTENSOR and isinstance(like, DTensor)
    return experimental.implicit_replication() if is_distributed else contextlib.nullcontext()
