"""A gather of rows and its transpose, a scatter-add whose sums have the same order on every run.

On a GPU, both frameworks scatter with atomic additions, whose order changes from run to run. They also differentiate a
gather by such a scatter. So wherever a row may be taken more than once, it goes through these two operations, each of
which is the other's derivative. Neither has a kernel.
"""

import math
from typing import NamedTuple

from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Pullback,
    Results,
    row_labels,
    varying,
    with_ones,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shard, Tensor, is_empty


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


def take_rows(xp: Backend, rows: Tensor, positions: Tensor) -> Tensor:
    """From rows [..., n, d] and positions [..., m], the rows at those positions, as [..., m, d]."""
    return xp.call(TAKE_ROWS, TakeOperands(rows, positions), TakeOptions())[0]


def sum_rows(xp: Backend, terms: Tensor, positions: Tensor, like: Tensor) -> Tensor:
    """The transpose of `take_rows` from an array of the shape of `like`, summed in float32 at least.

    The last batch axes that `like` shares are summed here. Any earlier ones are left to the caller.
    """
    rank = len(like.shape) - 2
    kept, terms = varying([like], rank), xp.cast(terms, dtypes.common(dtypes.of(terms), "float32"))
    (sums,) = xp.call(SUM_ROWS, SumOperands(terms, positions), SumOptions(like.shape[-2], rank - kept))
    return with_ones(sums, kept, rank)


def _take(xp: Backend, x: TakeOperands, options: TakeOptions) -> Results:
    return [xp.take(x.rows, x.positions[..., None], -2)]


def _merge_take(xp: Backend, shard: Shard, part: TakeOperands, options: TakeOptions) -> Results:
    """A device that has some of the rows gives zeros for the others."""
    if shard.count("n") == 1:
        return xp.call(TAKE_ROWS, part, options)
    size = part.rows.shape[-2]
    own = part.positions - shard.index("n") * size
    found = take_rows(xp, part.rows, own.clip(0, size - 1))
    return [shard.sum(xp.where(((own >= 0) & (own < size))[..., None], found, 0), "n")]


def _take_tangent(xp: Backend, x: TakeOperands, options: TakeOptions, dots: TakeOperands) -> tuple[Results, Results]:
    return [take_rows(xp, *x)], [take_rows(xp, dots.rows, x.positions)]


def _take_backward(xp: Backend, x: TakeOperands, options: TakeOptions, pullback: Pullback) -> Gradients:
    return {"rows": sum_rows(xp, pullback.cotangents[0], x.positions, x.rows)}


def _sum(xp: Backend, x: SumOperands, options: SumOptions) -> Results:
    axes = SUM_ROWS.labels(x, options)
    *leading, d = (axes.sizes[label] for label in axes.operands["terms"])
    batch, count = leading[: len(axes.batch)], math.prod(leading[len(axes.batch) :])
    if is_empty([count]):
        return [xp.zeros((*batch, options.n, d), dtypes.of(x.terms))]
    terms = xp.broadcast(x.terms, (*leading, d)).reshape(*batch, count, d)
    return [xp.add_rows(terms, xp.broadcast(x.positions, leading).reshape(*batch, count), options.n)]


def _merge_sum(xp: Backend, shard: Shard, part: SumOperands, options: SumOptions) -> Results:
    return SUM_ROWS.added_up(shard, part, options, xp.call(SUM_ROWS, part, options))


def _sum_tangent(xp: Backend, x: SumOperands, options: SumOptions, dots: SumOperands) -> tuple[Results, Results]:
    return xp.call(SUM_ROWS, x, options), xp.call(SUM_ROWS, x._replace(terms=dots.terms), options)


def _sum_backward(xp: Backend, x: SumOperands, options: SumOptions, pullback: Pullback) -> Gradients:
    (cotangent,) = pullback.cotangents
    rank = len(cotangent.shape) - 2
    found = take_rows(xp, with_ones(cotangent, rank, rank + options.summed), x.positions)
    return {"terms": found}


TAKE_ROWS: Operation = Operation(
    name="take_rows",
    operands=TakeOperands,
    options=TakeOptions,
    check=lambda xp, x, options: options,
    axes="rows: n d, positions: m -> m d",
    dtypes=lambda x, options: [dtypes.of(x.rows)],
    plan=lambda types, options, devices: "no kernel gathers rows",
    split="n ... m",
    merge=_merge_take,
    outruns_plain=lambda x: False,
    separable=lambda x, options: "m",
    unfused=_take,
    tangent=_take_tangent,
    backward=_take_backward,
    saves=("positions",),
)
SUM_ROWS: Operation = Operation(
    name="sum_rows",
    operands=SumOperands,
    options=SumOptions,
    check=lambda xp, x, options: options,
    axes=lambda x, options: f"terms: {row_labels(options.summed)} d, positions: {row_labels(options.summed)} -> n d",
    dtypes=lambda x, options: [dtypes.of(x.terms)],
    plan=lambda types, options, devices: "no kernel adds rows",
    split=lambda options: f"... {row_labels(options.summed)}",
    merge=_merge_sum,
    outruns_plain=lambda x: False,
    separable=lambda x, options: row_labels(options.summed),
    unfused=_sum,
    tangent=_sum_tangent,
    backward=_sum_backward,
    saves=("positions",),
)
