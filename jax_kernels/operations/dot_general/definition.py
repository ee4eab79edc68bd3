"""The operands, options and axes of dot_general. `lax.dot_general` makes its checks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from jax_kernels.operations.core.arrays import unbatched_size
from jax_kernels.operations.core.operation import Operation
from jax_kernels.runtime.shapes import Extent, Tensor, is_one

AxisIds = tuple[int, ...]  # a number that names each axis of an array


class Operands(NamedTuple):
    lhs: Tensor
    rhs: Tensor


class Options(NamedTuple):
    """The axes of the operands and of the result. Each axis's number occurs in two or all three of them."""

    lhs: AxisIds
    rhs: AxisIds
    out: AxisIds
    out_dtype: str
    precision: Any = None  # JAX's
    may_copy: bool = False  # whether a kernel is wanted even if an array must be copied for it

    @property
    def ids(self) -> tuple[AxisIds, AxisIds, AxisIds]:
        return self.lhs, self.rhs, self.out


def batch_of(options: Options) -> AxisIds:
    """The axes that all three arrays have."""
    return tuple(axis for axis in options.out if axis in options.lhs and axis in options.rhs)


def spelled_out(x: Operands, options: Options) -> tuple[list[tuple[Extent, ...]], Options]:
    """Gives the shapes of the three arrays, and their axes, once those that vmap has added are numbered or dropped."""
    rank, first = len(x.lhs.shape) - len(options.lhs), max((*options.lhs, *options.rhs), default=0) + 1
    added = [[axis for axis in range(rank) if not is_one(each.shape[axis])] for each in x]
    added.append(sorted({*added[0], *added[1]}))
    lhs, rhs, out = ((*(first + axis for axis in axes), *ids) for axes, ids in zip(added, options.ids, strict=True))
    shapes = [(*(each.shape[axis] for axis in axes), *each.shape[rank:]) for each, axes in zip(x, added, strict=False)]
    sizes = dict(zip((*lhs, *rhs), (*shapes[0], *shapes[1]), strict=True))
    return [*shapes, tuple(sizes[axis] for axis in out)], options._replace(lhs=lhs, rhs=rhs, out=out)


def _labels(ids: Iterable[int]) -> str:
    return " ".join(f"i{axis}" for axis in ids)


DOT_GENERAL = Operation(
    name="dot_general",
    operands=Operands,
    options=Options,
    axes=lambda x, options: f"lhs: {_labels(options.lhs)}, rhs: {_labels(options.rhs)} -> {_labels(options.out)}",
    dtypes=lambda x, options: [options.out_dtype],
    split=lambda options: f"... {_labels(dict.fromkeys((*options.out, *options.lhs)))}",
    work=lambda x, sizes: unbatched_size(sizes),
)
