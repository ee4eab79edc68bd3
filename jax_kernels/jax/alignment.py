"""Keeps XLA from giving a kernel a misaligned buffer.

XLA's dynamic-slice fusion lets a custom call read a slice of a larger array in place, or write its result into one.
That saves a `scan` a copy of each layer. But XLA checks only the slice's size, and not its offset. An optimisation
barrier between the slice and the call makes XLA copy the slice to a buffer of its own.

XLA simplifies a program before it fuses, so the jaxpr does not show which slice will end up beside which call. We go
by sizes: an array gets a barrier if the program has a misaligned, contiguous slice that is at least as large. Few
programs have a large one. If one still reaches a kernel, the handler raises an error (ffi/handler.cc).
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend import core

from jax_kernels.jax import programs
from jax_kernels.runtime.launch import MAX_ALIGNMENT
from jax_kernels.runtime.shapes import Extent, Shape, is_one


class _Slice(NamedTuple):
    """A part of an array that an equation reads or writes."""

    whole: ShapedArray
    shape: Shape
    starts: Sequence[Extent] | None = None  # the start along each axis, or None if that is known only at run time

    def may_be_misaligned(self) -> bool:
        """Whether it is contiguous, and may start at an offset that is not a multiple of the alignment."""
        sliced_axes = [axis for axis, size in enumerate(self.shape) if size != self.whole.shape[axis]]
        if not sliced_axes or not all(map(is_one, self.shape[: sliced_axes[-1]])):
            return False
        strides = [math.prod(self.whole.shape[axis + 1 :]) * self.whole.dtype.itemsize for axis in sliced_axes]
        if self.starts is None:
            return any(stride % MAX_ALIGNMENT != 0 for stride in strides)
        offset = sum(self.starts[axis] * stride for axis, stride in zip(sliced_axes, strides, strict=True))
        return bool(offset % MAX_ALIGNMENT != 0)


def _types(variables: Sequence[Any]) -> list[ShapedArray]:
    return [x.aval for x in variables]


def _scattered_shape(equation: core.JaxprEqn) -> Shape:
    """The shape of the window that a scatter updates at each of its indices."""
    numbers, (whole, _, updates) = equation.params["dimension_numbers"], _types(equation.invars)
    sizes = (updates.shape[axis] for axis in numbers.update_window_dims)
    unit_axes = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    return [1 if axis in unit_axes else next(sizes) for axis in range(whole.ndim)]


def _slices(equation: core.JaxprEqn) -> Iterator[_Slice]:
    """The slices that an equation reads or writes.

    Gathers and scatters count too, because XLA turns those with a single window into a slice or an update of one.
    """
    name, parameters = equation.primitive.name, equation.params
    operands, results = _types(equation.invars), _types(equation.outvars)
    if name == "slice":
        yield _Slice(operands[0], results[0].shape, parameters["start_indices"])
    elif name == "split":
        starts = [0] * operands[0].ndim
        for part in results:
            yield _Slice(operands[0], part.shape, tuple(starts))
            starts[parameters["axis"]] += part.shape[parameters["axis"]]
    elif name in ("dynamic_slice", "gather"):
        yield _Slice(operands[0], parameters["slice_sizes"])
    elif name == "dynamic_update_slice":
        yield _Slice(operands[0], operands[1].shape)
    elif name == "scatter":
        yield _Slice(operands[0], _scattered_shape(equation))


@dataclasses.dataclass(frozen=True)
class Guard:
    """Puts optimisation barriers on the arrays that may be misaligned slices, which it tells by their sizes.

    Attributes:
      largest_slice: the number of elements in the program's largest slice that may be misaligned.
      boundary_sizes: the numbers of elements in an export's arguments and results, which its callers may slice.
    """

    largest_slice: float
    boundary_sizes: frozenset[Extent] = frozenset()

    @classmethod
    def of(cls, program: core.Jaxpr | None, *, for_export: bool) -> Self:
        """Makes the guard for a program. If the program is not known, every array gets a barrier."""
        if program is None:
            return cls(math.inf)
        slices = (slice_ for equation in programs.equations(program) for slice_ in _slices(equation))
        sizes = [math.prod(slice_.shape) for slice_ in slices if slice_.may_be_misaligned()]
        boundary = [x.aval for x in (*program.invars, *program.outvars)] if for_export else []
        return cls(
            max((size for size in sizes if isinstance(size, int)), default=0),
            frozenset(x.size for x in boundary if isinstance(x, ShapedArray)),
        )

    def _needs_barrier(self, size: Extent) -> bool:
        return not isinstance(size, int) or size <= self.largest_slice or size in self.boundary_sizes

    def __call__(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Gives the arrays, each behind a barrier if it needs one.

        They do not share one barrier, because XLA's dynamic-slice fusion can look through a barrier around a tuple.
        """
        return [lax.optimization_barrier(x) if self._needs_barrier(x.size) else x for x in arrays]
