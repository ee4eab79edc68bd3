"""The rules for vmap and for counting FLOPs, which follow from an operation's axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils import flop_counter

from jax_kernels.operations.core.operation import Axes, Operands, Options
from jax_kernels.runtime.shapes import Shape
from jax_kernels.runtime.tunable import Array
from jax_kernels.torch.custom_op import CustomOp


def labelled(
    op: CustomOp, arguments: Sequence[Any], shapes: Sequence[Shape | None] = ()
) -> tuple[Operands, Options, Axes]:
    """Gives a call's operands, as types, with its options and its axes' labels.

    Args:
      shapes: one for each argument, which is None unless that stands for a tensor. By default they are its own.
    """
    shapes = shapes or _shapes(arguments)
    types = [x if shape is None else Array(tuple(shape), "") for x, shape in zip(arguments, shapes, strict=True)]
    operands, options = op.schema.split(types)
    return operands, options, op.operation.labels(operands, options)


def _shapes(arguments: Sequence[Any]) -> list[Any]:
    return [getattr(x, "shape", None) for x in arguments]


def _vmap(op: CustomOp, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    """The mapped axis becomes the first batch axis of one call."""
    moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(arguments, dims, strict=True)]
    shapes = [shape if dim is None else shape[1:] for shape, dim in zip(_shapes(moved), dims, strict=True)]
    *_, axes = labelled(op, moved, shapes)
    for i, name in enumerate(op.schema.parameters):
        if name in axes.operands:
            lacking = len(axes.operands[name]) - len(shapes[i])
            moved[i] = moved[i][(None if dims[i] is None else slice(None), *[None] * lacking)]
    output = op.operator(*moved)
    return output, 0 if isinstance(output, Tensor) else (0,) * len(output)


def _flops(op: CustomOp, *arguments: Any, out_val: Any) -> int:
    operands, _, axes = labelled(op, arguments)
    return 2 * math.prod(axes.sizes[label] for label in axes.batch) * op.operation.work(operands, axes.sizes)


def register(op: CustomOp) -> None:
    op.definition.register_vmap(functools.partial(_vmap, op))
    flop_counter.register_flop_formula(op.operator.overloadpacket, get_raw=True)(functools.partial(_flops, op))
