"""The operands, options, checks and axes of top_k."""

from typing import NamedTuple

from jax_kernels.operations.core import checks
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor


class Operands(NamedTuple):
    x: Tensor
    lengths: Tensor = None


class Options(NamedTuple):
    k: Extent
    index_dtype: str
    largest: bool = True
    fill_index: int = -1
    axis: int = -1  # `_arrange` moves any other axis to the end, so rules and plans see only -1.
    sorted: bool = True


def select(xp: Backend, x: Tensor, k: Extent) -> Results:
    """Gives the k largest entries along the last axis, and their indices."""
    return xp.call(TOP_K, Operands(x), Options(k, xp.conventions.index_dtype))


def within(xp: Backend, lengths: Tensor, size: Extent) -> Tensor:
    """Says which of each row's `size` positions come before its length."""
    return xp.arange(size)[(None,) * len(lengths.shape)] < lengths[..., None]


def _check_dtype(xp: Backend, dtype: str) -> None:
    takes_fp8 = xp.conventions.selects_in_fp8
    if dtypes.is_complex(dtype) or dtypes.bits(dtype) < 8 or (dtypes.is_fp8(dtype) and not takes_fp8):
        wanted = "real numbers of 8" if takes_fp8 else "integers, or real numbers of 16"
        raise TypeError(f"x must hold {wanted} bits or more, got {dtype}")


def _check(xp: Backend, operands: Operands, k: int, axis: int, largest: bool, sorted: bool, fill_index: int) -> Options:
    (x, lengths), name = operands, xp.conventions.axis_keyword
    axis = checks.integer(axis, name)
    _check_dtype(xp, dtypes.of(x))
    if not x.shape and not xp.conventions.selects_in_scalars:
        raise ValueError("x must have at least one dimension, got a scalar")
    shape = tuple(x.shape) or (1,)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{name} must be from {-len(shape)} to {len(shape) - 1} for x of shape {shape}, got {axis}")
    axis %= len(shape)
    if not -(2**31) <= (fill_index := checks.integer(fill_index, "fill_index")) < 2**31:
        raise ValueError(f"fill_index must fit in an int32, got {fill_index}")
    if lengths is not None:
        checks.integers(lengths, "lengths")
        rows = shape[:axis] + shape[axis + 1 :]
        checks.for_rows(lengths.shape, "lengths", rows, "have the shape of x without the selected axis")
    k, largest = checks.k_among(xp, k, shape[axis]), checks.flag(largest, "largest")
    return Options(k, xp.conventions.index_dtype, largest, fill_index, axis - len(shape), checks.flag(sorted, "sorted"))


def _arrange(xp: Backend, operation: Operation, operands: Operands, options: Options) -> Results:
    if len(operands.x.shape) == 0:
        return [x.squeeze(0) for x in xp.call(operation, Operands(operands.x[None], operands.lengths), options)]
    if options.axis == -1:
        return xp.call(operation, operands, options)
    moved = Operands(xp.moveaxis(operands.x, [options.axis], [-1]), operands.lengths)
    return [xp.moveaxis(x, [-1], [options.axis]) for x in xp.call(operation, moved, options._replace(axis=-1))]


TOP_K = Operation(
    name="top_k",
    operands=Operands,
    options=Options,
    results=("values", "indices"),
    axes="x: n, lengths: -> k, k",
    dtypes=lambda operands, options: (dtypes.of(operands.x), options.index_dtype),
    check=_check,
    recheck=lambda xp, operands, options: checks.k_among(xp, options.k, operands.x.shape[-1]),
    arrange=_arrange,
    typical_integers=lambda x: {"lengths": range(x.x.shape[-1], x.x.shape[-1] + 1)},
    counts=("lengths",),
    split="... n",
)
