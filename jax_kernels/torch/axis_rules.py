"""An op's rules for vmap and for counting FLOPs, which follow from the labels of its operation's axes."""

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


def types_and_axes(
    op: CustomOp, arguments: Sequence[Any], shapes: Sequence[Shape | None] = ()
) -> tuple[Operands, Options, Axes]:
    """From an op's arguments, gives the operands' shapes as `Array`s, the options, and the labels of all axes.

    Args:
      shapes: the shape to assume for each argument that is a tensor, and None for each other. By default they are the
        arguments' own shapes.
    """
    shapes = shapes or _shapes(arguments)
    types = [x if shape is None else Array(tuple(shape), "") for x, shape in zip(arguments, shapes, strict=True)]
    operands, options = op.schema.split(types)
    return operands, options, op.operation.labels(operands, options)


def _shapes(arguments: Sequence[Any]) -> list[Any]:
    return [getattr(x, "shape", None) for x in arguments]


def _vmap(op: CustomOp, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    """The vmap rule, which makes one call with the mapped axis as its first batch axis."""
    moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(arguments, dims, strict=True)]
    shapes = [shape if dim is None else shape[1:] for shape, dim in zip(_shapes(moved), dims, strict=True)]
    *_, axes = types_and_axes(op, moved, shapes)
    for i, name in enumerate(op.schema.parameters):
        if name in axes.operands:
            # Each operand gets the mapped axis, of size 1 if it is not mapped, and then the batch axes that it lacks.
            mapped_axis = None if dims[i] is None else slice(None)
            missing_axes = len(axes.operands[name]) - len(shapes[i])
            moved[i] = moved[i][(mapped_axis, *[None] * missing_axes)]
    output = op.operator(*moved)
    return output, 0 if isinstance(output, Tensor) else (0,) * len(output)


def _flops(op: CustomOp, *arguments: Any, out_val: Any) -> int:
    operands, _, axes = types_and_axes(op, arguments)
    return 2 * math.prod(axes.sizes[label] for label in axes.batch) * op.operation.work(operands, axes.sizes)


def register(op: CustomOp) -> None:
    op.definition.register_vmap(functools.partial(_vmap, op))
    flop_counter.register_flop_formula(op.operator.overloadpacket, get_raw=True)(functools.partial(_flops, op))
