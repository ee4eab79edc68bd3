"""linear_cross_entropy: a language model's last product and its loss, without the matrix of logits.

LOSS gives the two terms of each token's loss (loss_terms.py). TOTAL is the weighted sum of the losses. It is an
operation only so that its derivative can take one product less (loss_derivatives.py). loss_layout.py has their axes,
loss_plain.py their plain versions, and loss_launches.py their kernels.
"""

import dataclasses
import functools
import math

from jax_kernels.operations import checks, loss_derivatives, loss_launches, loss_layout, loss_plain, loss_terms
from jax_kernels.operations.loss_derivatives import TANGENT, TRANSPOSES
from jax_kernels.operations.loss_layout import Moving, Operands, Options, rows, token_sum, tokens
from jax_kernels.operations.loss_terms import Terms
from jax_kernels.operations.operation import Operation, Results, total
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Shard, Tensor

REDUCTIONS = ("none", "sum", "mean")


def _check_shapes(xp: Backend, x: Operands, options: Options) -> None:
    if not x.x.shape:
        raise ValueError("x must be [..., d], got a scalar")
    (*leading, d), shape = x.x.shape, tuple(x.table.shape)
    if len(shape) != 2 or shape[not options.transpose_table] != d:
        form = "[d, n] with transpose_table" if options.transpose_table else "[n, d]"
        raise ValueError(f"table must be {form}, where x has d = {d}, got shape {shape}")
    if not xp.is_symbolic(n := rows(x, options)) and not 0 < n < 2**31:
        raise ValueError(f"table must have from 1 to 2**31 - 1 entries to choose from, got shape {shape}")
    if tuple(x.labels.shape) != tuple(leading):
        raise ValueError(f"labels must have x's leading shape, {tuple(leading)}, got {tuple(x.labels.shape)}")
    if x.weights is not None:
        checks.for_rows(x.weights.shape, "weights", x.labels.shape, "have the shape of labels")


def _check(xp: Backend, x: Operands, reduction: str, soft_cap: object, z_loss: object, transposed: bool) -> Options:
    checks.floats(x.x, "x")
    checks.floats(x.table, "table")
    checks.integers(x.labels, "labels")
    checks.real(x.weights, "weights")
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}, got {reduction!r}")
    cap = None if soft_cap is None else checks.number(soft_cap, "soft_cap")
    if cap is not None and cap <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap, got {soft_cap}")
    flag = checks.flag(transposed, "transpose_table")
    options = Options(len(x.labels.shape), cap, checks.number(z_loss, "z_loss"), flag, reduction=reduction)
    _check_shapes(xp, x, options)
    return options


def _weighted(xp: Backend, terms: Results, weights: Tensor, options: Options) -> Tensor:
    return loss_terms.losses(xp, Terms(*terms), options) * weights


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """All that sets a token apart goes into its weight: whether it is ignored or has no label, and the mean."""
    n, labels = rows(x, options), xp.counts(x.labels)
    is_ignored = (labels if dtypes.of(x.labels).startswith("u") else x.labels) < 0
    weights = xp.cast(~is_ignored if x.weights is None else xp.where(is_ignored, 0, x.weights), "float32")
    if options.reduction == "mean":
        weights = weights / loss_terms.nonzero(xp, weights.sum())
    weights = xp.where(labels < n, weights, math.nan)
    x = Operands(x.x, x.table, xp.where(is_ignored, -1, labels.clip(None, n)))
    if options.reduction == "none":
        return [_weighted(xp, xp.call(operation, x, options), weights, options)]
    return xp.call(TOTAL, x._replace(weights=weights), options._replace(reduction="none"))


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """A device that has some of the table's rows finds both terms over those. Only the terms travel."""
    if shard.count("n") == 1:
        return xp.call(LOSS, part, options)
    n, is_ignored = rows(part, options), part.labels < 0
    own = part.labels - shard.index("n") * n
    labels = xp.where(is_ignored, -1, xp.where((own >= 0) & (own < n), own, n))
    others, picked = xp.call(LOSS, part._replace(labels=labels), options)
    parts = shard.gather(others[..., None], "n")
    shift = xp.largest(parts, [-1])
    others = shift[..., 0] + xp.log(xp.exp(parts - shift).sum(-1))
    return [xp.where(is_ignored, 0, others), shard.sum(picked, "n")]


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    terms = xp.call(LOSS, x, options)
    return terms, xp.call(TANGENT, Moving(*x[:3], terms[0], dots.x, dots.table), options)


_FUSED = loss_derivatives.defined(
    "linear_cross_entropy",
    Terms._fields,
    loss_plain.forward,
    loss_launches.forward,
    operands=Operands,
    check=_check,
    arrange=_arrange,
    split=lambda options: " ".join(["...", *tokens(options), "n"]),
    merge=_merge,
    tangent=_tangent,
    backward=lambda xp, x, options, asked: loss_derivatives.gradients(
        xp, x, options, asked.results[0], asked.cotangents, asked.wanted
    ),
    saves=("x", "table", "labels", 0),
)
plain = _FUSED.unfused
LOSS: Operation = dataclasses.replace(_FUSED, unfused=None)


def summed(xp: Backend, x: Operands, options: Options) -> Results:
    terms = xp.call(LOSS, x._replace(weights=None), options)
    return [token_sum(_weighted(xp, terms, x.weights, options), options)]


def _merge_total(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """With the table's rows split, no device knows a token's softmax before the others have sent their terms."""
    if shard.count("n") == 1:
        (share,) = xp.call(TOTAL, part, options)
    else:
        terms = _merge(xp, shard, part._replace(weights=None), options)
        share = token_sum(_weighted(xp, terms, part.weights, options), options)
    return [shard.sum(share, *(label for label in tokens(options) if shard.count(label) > 1))]


def _total_tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """Under vmap each member has a cotangent of its own, and SAVING would keep a gradient of the table for each."""
    is_moving = dots.x is not None or dots.table is not None
    if is_moving and len(x.table.shape) == 2:
        return loss_derivatives.total_tangent(xp, x, options, dots)
    unweighted = x._replace(weights=None)
    terms, moved = _tangent(xp, unweighted, options, dots) if is_moving else (xp.call(LOSS, unweighted, options), [])
    slopes = loss_terms.slopes(xp, Terms(*terms), x.weights, options)
    shares = [slope * dot for slope, dot in zip(slopes, moved, strict=False)]
    shares += [] if dots.weights is None else [_weighted(xp, terms, dots.weights, options)]
    return [token_sum(_weighted(xp, terms, x.weights, options), options)], [token_sum(total(shares), options)]


TOTAL: Operation = Operation(
    name="linear_cross_entropy_total",
    operands=Operands,
    options=Options,
    check=lambda xp, x, options: options,
    axes=lambda x, options: loss_layout.axes(x, options, ["total"]),
    transposes=TRANSPOSES,
    dtypes=lambda x, options: ["float32"],
    plan=lambda types, options, devices: "it is a sum over the results of linear_cross_entropy",
    split=LOSS.split,
    merge=_merge_total,
    work=functools.partial(loss_derivatives.work, 1),
    unfused=summed,
    tangent=_total_tangent,
    backward=None,
    saves=(),
)
