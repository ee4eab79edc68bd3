"""linear_cross_entropy: a language model's last product and its loss, without the matrix of logits.

It calls one of two operations: that for each token's loss (loss_tokens.py), or that for their sum (loss_total.py).
loss_layout.py has their axes, loss_plain.py their plain versions, and loss_launches.py their kernels.
"""

import dataclasses
import math

from jax_kernels.operations import checks, loss_terms
from jax_kernels.operations.loss_layout import Operands, Options, rows
from jax_kernels.operations.loss_tokens import TERMS
from jax_kernels.operations.loss_total import TOTAL, weighted
from jax_kernels.operations.operation import Operation, Results
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend

REDUCTIONS = ("none", "sum", "mean")
# Within these, the cap, its inverse and a logit over it are all normal float32 numbers with room to spare.
_CAPS = 1e-20, 1e20


def _check_shapes(xp: Backend, x: Operands, options: Options) -> None:
    if not x.x.shape:
        raise ValueError("x must be [..., d], got a scalar")
    (*leading, d), shape = x.x.shape, tuple(x.table.shape)
    if len(shape) != 2 or shape[0 if options.transpose_table else 1] != d:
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
    if cap is not None and not _CAPS[0] <= cap <= _CAPS[1]:
        limits = f"from {_CAPS[0]:g} to {_CAPS[1]:g}"
        raise ValueError(f"soft_cap must be positive, {limits}, or None for no cap, got {soft_cap}")
    flag = checks.flag(transposed, "transpose_table")
    options = Options(len(x.labels.shape), cap, checks.number(z_loss, "z_loss"), flag, reduction=reduction)
    _check_shapes(xp, x, options)
    return options


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """All that sets a token apart goes into its weight: whether it is ignored or has no label, and the mean.

    A label past the table makes the loss NaN, unless its weight is 0. The NaN of one token's loss is put in last, and
    is no factor in any gradient, so that the caller can drop that token.
    """
    n, labels = rows(x, options), xp.counts(x.labels)
    is_ignored = (labels if dtypes.of(x.labels).startswith("u") else x.labels) < 0
    weights = xp.cast(~is_ignored if x.weights is None else xp.where(is_ignored, 0, x.weights), "float32")
    is_wrong, is_left_out = (labels >= n) & (weights != 0), is_ignored | (labels >= n)
    weights, x = xp.where(is_left_out, 0, weights), Operands(x.x, x.table, xp.where(is_left_out, -1, labels))
    if options.reduction == "none":
        return [xp.where(is_wrong, math.nan, weighted(xp, xp.call(TERMS, x, options), weights, options))]
    if options.reduction == "mean":
        weights = weights / loss_terms.nonzero(xp, xp.where(weights < 0, -weights, weights).sum())
    x = x._replace(labels=xp.where(is_wrong, n, x.labels), weights=xp.where(is_wrong, math.nan, weights))
    return xp.call(TOTAL, x, options._replace(reduction="none"))


LOSS = dataclasses.replace(TERMS, check=_check, arrange=_arrange, indices=("labels",))
