"""The rules that follow from an operation's axes: for vmap, for DTensor and for counting FLOPs."""

import contextlib
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from jax_kernels.operations.operation import Axes, Operands, Options, present
from jax_kernels.runtime.backend import is_one
from jax_kernels.runtime.tunable import Array
from jax_kernels.torch import private
from jax_kernels.torch.custom_op import CustomOp

if _HAS_DTENSOR := torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, experimental


def _labelled(op: CustomOp, arguments: Sequence[Any], shapes: Sequence[Any]) -> tuple[Operands, Options, Axes]:
    """`shapes` has one for each argument that stands for a tensor, and None for the others."""
    types = [x if shape is None else Array(tuple(shape), "") for x, shape in zip(arguments, shapes, strict=True)]
    operands, options = op.split(types)
    return operands, options, op.operation.labels(operands, options)


def _shapes(arguments: Sequence[Any]) -> list[Any]:
    return [getattr(x, "shape", None) for x in arguments]


def _vmap(op: CustomOp, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    """The mapped axis becomes the first batch axis of one call."""
    moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(arguments, dims, strict=True)]
    shapes = [shape if dim is None else shape[1:] for shape, dim in zip(_shapes(moved), dims, strict=True)]
    *_, axes = _labelled(op, moved, shapes)
    for i, name in enumerate(op.parameters):
        if name in axes.operands:
            lacking = len(axes.operands[name]) - len(shapes[i])
            moved[i] = moved[i][(None if dims[i] is None else slice(None), *[None] * lacking)]
    output = op.operator(*moved)
    return output, 0 if isinstance(output, Tensor) else (0,) * len(output)


def _shardings(op: CustomOp, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """The placements of the results and of the arguments that need no collective, along one axis of a mesh."""
    operands, options, axes = _labelled(op, arguments, _shapes(arguments))
    arrays = present(operands)

    def placement(name: str, label: str | None) -> Any:
        if name not in arrays:
            return None
        shape = arrays[name].shape
        labels = axes.operands[name][len(axes.operands[name]) - len(shape) :]
        return Shard(labels.index(label)) if label in labels and not is_one(shape[labels.index(label)]) else Replicate()

    found = [([Replicate()] * len(axes.results), [placement(name, None) for name in op.parameters])]
    for label in (*axes.batch, *op.operation.separable(operands, options).split()):
        is_summed = any(label not in labels for labels in axes.results)
        if not is_one(axes.sizes[label]) and (op in _keyed_on_all_arguments or not is_summed):
            results = [Shard(labels.index(label)) if label in labels else Partial() for labels in axes.results]
            found.append((results, [placement(name, label) for name in op.parameters]))
    return found


_keyed_on_all_arguments: set[CustomOp] = set()


def _flops(op: CustomOp, *arguments: Any, out_val: Any) -> int:
    operands, _, axes = _labelled(op, arguments, _shapes(arguments))
    return 2 * math.prod(axes.sizes[label] for label in axes.batch) * op.operation.work(operands, axes.sizes)


def register(op: CustomOp) -> None:
    op.definition.register_vmap(functools.partial(_vmap, op))
    flop_counter.register_flop_formula(op.operator.overloadpacket, get_raw=True)(functools.partial(_flops, op))
    if _HAS_DTENSOR:
        experimental.register_sharding(op.operator)(functools.partial(_shardings, op))
        if private.tell_dtensor_all_arguments_matter(op.operator):
            _keyed_on_all_arguments.add(op)


def whole_along(x: Tensor, dims: Collection[int]) -> Tensor:
    """Gathers a DTensor along some dims."""
    if not (_HAS_DTENSOR and isinstance(x, DTensor)):
        return x
    return x.redistribute(placements=[Replicate() if any(map(p.is_shard, dims)) else p for p in x.placements])


def plain_tensors_allowed(like: Tensor) -> contextlib.AbstractContextManager[None]:
    """Lets a rule mix DTensors with the constants that it makes."""
    is_distributed = _HAS_DTENSOR and isinstance(like, DTensor)
    return experimental.implicit_replication() if is_distributed else contextlib.nullcontext()
