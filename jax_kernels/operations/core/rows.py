"""A gather of rows and its transpose, a scatter-add whose sums have the same order on every run.

On a GPU, both frameworks scatter with atomic additions, whose order changes from run to run. They also differentiate a
gather by such a scatter. So wherever a row may be taken more than once, it goes through these two operations, each of
which is the other's derivative. Neither has a kernel.
"""

import math
from typing import NamedTuple

from jax_kernels.operations.core.arrays import insert_batch_axes, summed_labels, varying_rank, widened
from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.core.rules import Gradients, Pullback, Rules, merge_by_sum
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor, is_empty


class TakeOperands(NamedTuple):
    rows: Tensor
    positions: Tensor  # Each is in bounds.


class TakeOptions(NamedTuple):
    pass


class SumOperands(NamedTuple):
    terms: Tensor
    positions: Tensor


class SumOptions(NamedTuple):
    n: Extent  # the number of rows in the result
    summed: int = 0  # how many further axes of positions there are


def _position_labels(options: SumOptions) -> str:
    return " ".join([*summed_labels(options.summed), "m"])


TAKE_ROWS = Operation(
    name="take_rows",
    operands=TakeOperands,
    options=TakeOptions,
    axes="rows: n d, positions: m -> m d",
    dtypes=lambda x, options: [dtypes.of(x.rows)],
    split="n ... m",
    separable=lambda x, options: "m",
)
SUM_ROWS = Operation(
    name="sum_rows",
    operands=SumOperands,
    options=SumOptions,
    axes=lambda x, options: f"terms: {_position_labels(options)} d, positions: {_position_labels(options)} -> n d",
    dtypes=lambda x, options: [dtypes.of(x.terms)],
    split=lambda options: f"... {_position_labels(options)}",
    separable=lambda x, options: _position_labels(options),
)


def take_rows(xp: Backend, rows: Tensor, positions: Tensor) -> Tensor:
    """From rows [..., n, d] and positions [..., m], gives the rows at those positions, as [..., m, d]."""
    return xp.call(TAKE_ROWS, TakeOperands(rows, positions), TakeOptions())[0]


def sum_rows(xp: Backend, terms: Tensor, positions: Tensor, like: Tensor) -> Tensor:
    """The transpose of `take_rows` from an array of the shape of `like`, summed in float32 at least.

    The last batch axes that `like` shares are summed here. Any earlier ones are left to the caller.
    """
    rank = len(like.shape) - 2
    kept = varying_rank([like], rank)
    (sums,) = xp.call(SUM_ROWS, SumOperands(widened(xp, terms), positions), SumOptions(like.shape[-2], rank - kept))
    return insert_batch_axes(sums, kept, rank)


def _take(xp: Backend, x: TakeOperands, options: TakeOptions) -> Results:
    return [xp.take(x.rows, x.positions[..., None], -2)]


def _merge_take(xp: Backend, shard: Shard, part: TakeOperands, options: TakeOptions) -> Results:
    """A device that has some of the rows gives zeros for the others."""
    if shard.count("n") == 1:
        return xp.call(TAKE_ROWS, part, options)
    size = part.rows.shape[-2]
    local = part.positions - shard.index("n") * size
    found = take_rows(xp, part.rows, local.clip(0, size - 1))
    return [shard.sum(xp.where(((local >= 0) & (local < size))[..., None], found, 0), "n")]


def _take_jvp(xp: Backend, x: TakeOperands, options: TakeOptions, tangents: TakeOperands) -> tuple[Results, Results]:
    return [take_rows(xp, *x)], [take_rows(xp, tangents.rows, x.positions)]


def _take_vjp(xp: Backend, x: TakeOperands, options: TakeOptions, pullback: Pullback) -> Gradients:
    return {"rows": sum_rows(xp, pullback.cotangents[0], x.positions, x.rows)}


def _sum(xp: Backend, x: SumOperands, options: SumOptions) -> Results:
    axes = SUM_ROWS.labels(x, options)
    *leading, d = (axes.sizes[label] for label in axes.operands["terms"])
    batch, count = leading[: len(axes.batch)], math.prod(leading[len(axes.batch) :])
    if is_empty([count]):
        return [xp.zeros((*batch, options.n, d), dtypes.of(x.terms))]
    terms = xp.broadcast(x.terms, (*leading, d)).reshape(*batch, count, d)
    return [xp.add_rows(terms, xp.broadcast(x.positions, leading).reshape(*batch, count), options.n)]


def _sum_jvp(xp: Backend, x: SumOperands, options: SumOptions, tangents: SumOperands) -> tuple[Results, Results]:
    return xp.call(SUM_ROWS, x, options), xp.call(SUM_ROWS, x._replace(terms=tangents.terms), options)


def _sum_vjp(xp: Backend, x: SumOperands, options: SumOptions, pullback: Pullback) -> Gradients:
    (cotangent,) = pullback.cotangents
    rank = len(cotangent.shape) - 2
    return {"terms": take_rows(xp, insert_batch_axes(cotangent, rank, rank + options.summed), x.positions)}


RULES = (
    Rules(
        operation=TAKE_ROWS,
        plain=_take,
        is_composite=True,
        heeds_invariance=False,
        merge=_merge_take,
        jvp=_take_jvp,
        vjp=_take_vjp,
        saves=("positions",),
    ),
    Rules(
        operation=SUM_ROWS,
        plain=_sum,
        is_composite=True,
        merge=merge_by_sum(SUM_ROWS),
        jvp=_sum_jvp,
        vjp=_sum_vjp,
        saves=("positions",),
    ),
)
