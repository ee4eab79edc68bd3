"""top_k: the k best entries along the last axis, and their indices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax_kernels.kernels.top_k.planning import sample_sort as sample_sort_tunables
from jax_kernels.kernels.top_k.planning import tunables as kernel
from jax_kernels.operations import checks
from jax_kernels.operations.operation import Gradients, Operation, Plan, Pullback, Results, present
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shard, Tensor, is_empty
from jax_kernels.runtime.tunable import Array, Call

# Under automatic partitioning, a row is selected in parts only if that leaves at most this share of it.
_WORTH_SPLITTING = 1 / 4


class Operands(NamedTuple):
    x: Tensor
    lengths: Tensor = None


class Options(NamedTuple):
    k: Extent
    largest: bool = True
    fill_index: int = -1
    like_torch: bool = False
    axis: int = -1  # Only the public function has another.
    sorted: bool = True


Select = Callable[[Operands, Options], Results]


def _check(xp: Backend, operands: Operands, k: int, axis: int, largest: bool, sorted: bool, fill_index: int) -> Options:
    (x, lengths), name = operands, "dim" if xp.like_torch else "axis"
    dtype, shape, axis = dtypes.of(x), tuple(x.shape), checks.integer(axis, name)
    if dtypes.is_complex(dtype) or dtypes.bits(dtype) < 8 or (xp.like_torch and dtypes.is_fp8(dtype)):
        wanted = "integers, or real numbers of 16" if xp.like_torch else "real numbers of 8"
        raise TypeError(f"x must hold {wanted} bits or more, got {dtype}")
    if not (shape := shape or (1,) * xp.like_torch):  # To torch a scalar is a row of one entry.
        raise ValueError("x must have at least one dimension, got a scalar")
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
    return Options(k, largest, fill_index, xp.like_torch, axis - len(shape), checks.flag(sorted, "sorted"))


def _arrange(xp: Backend, operation: Operation, operands: Operands, options: Options) -> Results:
    if len(operands.x.shape) == 0:
        return [x.squeeze(0) for x in xp.call(operation, Operands(operands.x[None], operands.lengths), options)]
    if options.axis == -1:
        return xp.call(operation, operands, options)
    moved = Operands(xp.moveaxis(operands.x, [options.axis], [-1]), operands.lengths)
    return [xp.moveaxis(x, [-1], [options.axis]) for x in xp.call(operation, moved, options._replace(axis=-1))]


def index_dtype(like_torch: bool) -> str:
    return "int64" if like_torch else "int32"


def within(xp: Backend, lengths: Tensor, size: Extent) -> Tensor:
    """Which of each row's `size` positions come before its length."""
    return xp.arange(size)[(None,) * len(lengths.shape)] < lengths[..., None]


def _best_of_part(select: Select, part: Operands, start: Tensor, options: Options) -> Results:
    """The candidates from the part of each row that begins at `start`, with their indices in the whole row."""
    own = None if part.lengths is None else part.lengths.clip(0) - start
    values, indices = select(Operands(part.x, own), options._replace(k=min(options.k, part.x.shape[-1])))
    return values, indices + start[..., None]


def best_of_parts(
    xp: Backend, select: Select, found: Results, lengths: Tensor | None, size: int, options: Options
) -> Results:
    """The best of the candidates, side by side, that were found in parts of `size` entries.

    Among equal values, position follows index, so ties fall as in the whole row. The parts before a row's
    length are full and those after it empty, so the real candidates come first, and a length counts them.
    """
    (values, indices), each = found, min(options.k, size)
    real = None if lengths is None else lengths.clip(0) // size * each + (lengths.clip(0) % size).clip(max=each)
    values, positions = select(Operands(values, real), options._replace(fill_index=0))
    indices = xp.take(indices, positions, -1)
    return values, indices if lengths is None else xp.where(within(xp, lengths, options.k), indices, options.fill_index)


def _plan(types: Operands, options: Options, devices: int) -> Plan | str:
    *rows, n = types.x.shape
    if not isinstance(options.k, int):
        return "k is symbolic"
    is_static = all(isinstance(size, int) for size in types.x.shape)
    # How x is sharded cannot be seen here. Cut into as many parts as there are devices, it splits either way.
    parts = devices if is_static and n % devices == 0 and devices * options.k <= n * _WORTH_SPLITTING else 1
    shape = (*rows, parts, n // parts) if parts > 1 else types.x.shape

    def own(options: Options) -> kernel.Options:
        return kernel.Options(options.k, options.largest, options.fill_index, options.like_torch, options.sorted)

    def run(xp: Backend, operands: Operands) -> Results:
        def select(operands: Operands, options: Options) -> Results:
            return sample_sort_tunables.select(xp, list(present(operands).values()), own(options))

        if parts == 1:
            return select(operands, options)
        x, lengths = operands
        part = Operands(x.reshape(shape), None if lengths is None else lengths[..., None])
        starts = (xp.arange(parts) * shape[-1])[(None,) * len(rows)]
        found = [each.reshape(*rows, -1) for each in _best_of_part(select, part, starts, options)]
        return best_of_parts(xp, select, found, lengths, shape[-1], options)

    inputs = Array(shape, types.x.dtype), Array(shape[:-1], "int32")
    call = Call(inputs[: len(present(types))], own(options))
    return Plan(sample_sort_tunables.first_kernel(call), call, run, splits_rows=is_static)


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Each device selects in its own part of the rows, and only its k candidates travel."""
    select, size = functools.partial(xp.call, TOP_K), part.x.shape[-1]
    start = (shard.index("n") * size)[(None,) * (len(part.x.shape) - 1)]
    found = [shard.gather(x, "n") for x in _best_of_part(select, part, start, options)]
    return best_of_parts(xp, select, found, part.lengths, size, options)


def _if_filled(xp: Backend, lengths: Tensor | None, x: Tensor) -> Tensor:
    """Zero in the slots that a short row leaves empty."""
    return x if lengths is None else xp.where(within(xp, lengths, x.shape[-1]), x, xp.zeros((), dtypes.of(x)))


def _tangent(xp: Backend, operands: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    results, lengths = xp.call(TOP_K, operands, options), operands.lengths
    if is_empty(results[0].shape):
        return results, [None, None]
    return results, [_if_filled(xp, lengths, xp.take(dots.x, _if_filled(xp, lengths, results[1]), -1)), None]


def _backward(xp: Backend, operands: Operands, options: Options, pullback: Pullback) -> Gradients:
    terms, indices = (_if_filled(xp, operands.lengths, x) for x in (pullback.cotangents[0], pullback.results[1]))
    return {"x": xp.scatter(terms, indices, -1, operands.x.shape[-1])}


TOP_K = Operation(
    name="top_k",
    operands=Operands,
    options=Options,
    check=_check,
    recheck=lambda xp, operands, options: checks.k_among(xp, options.k, operands.x.shape[-1]),
    arrange=_arrange,
    axes="x: n, lengths: -> k, k",
    counts=("lengths",),
    broadcasts=False,
    dtypes=lambda operands, options: (dtypes.of(operands.x), index_dtype(options.like_torch)),
    plan=_plan,
    split="... n",
    merge=_merge,
    tangent=_tangent,
    backward=_backward,
    saves=("lengths", 1),
)
