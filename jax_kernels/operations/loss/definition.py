"""The operands, options, checks and axes of linear_cross_entropy, which calls one of two operations.

LOSS gives the two terms of each token's loss (terms.py). Its VJP computes the logits again, so with the forward pass
that makes four products.

TOTAL gives the weighted sum of the losses. The cotangent of a sum is one number, and can be applied last. So where the
sum will be differentiated, TOTAL_WITH_GRADIENTS stands in for it, and also gives each token's loss and both gradients,
in three products. The gradients stay in float32 until they meet that cotangent, so that loss scaling works for float16.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_kernels.operations.core import checks
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import FusedDerivative
from jax_kernels.operations.core.operation import Operation, Results, Signature
from jax_kernels.operations.core.operation import Options as AnyOptions
from jax_kernels.operations.loss import terms
from jax_kernels.operations.loss.terms import Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor

REDUCTIONS = ("none", "sum", "mean")
# Within these, the cap, its inverse and a logit over it are all normal float32 numbers with room to spare.
_CAPS = 1e-20, 1e20


class Operands(NamedTuple):
    x: Tensor
    table: Tensor
    labels: Tensor  # In an operation they are int32: -1 for a token that is ignored, and n for none of these rows.
    weights: Tensor = None


class Options(NamedTuple):
    token_axes: int  # how many there are
    soft_cap: float | None = None
    z_loss: float = 0.0
    transpose_table: bool = False
    precision: Any = None  # JAX's
    reduction: str = "none"


def token_labels(options: Options) -> list[str]:
    return [f"m{i}" for i in range(options.token_axes)]


def token_sum(x: Tensor, options: Options) -> Tensor:
    return x.sum(tuple(range(-options.token_axes, 0))) if options.token_axes else x


def table_rows(x: Operands, options: Options) -> Extent:
    return x.table.shape[-1 if options.transpose_table else -2]


def weighted_losses(xp: Backend, both_terms: Results, weights: Tensor, options: Options) -> Tensor:
    return terms.losses(xp, Terms(*both_terms), options.z_loss) * weights


def _check_shapes(xp: Backend, x: Operands, options: Options) -> None:
    if not x.x.shape:
        raise ValueError("x must be [..., d], got a scalar")
    (*leading, d), shape = x.x.shape, tuple(x.table.shape)
    if len(shape) != 2 or shape[0 if options.transpose_table else 1] != d:
        form = "[d, n] with transpose_table" if options.transpose_table else "[n, d]"
        raise ValueError(f"table must be {form}, where x has d = {d}, got shape {shape}")
    if not xp.is_symbolic(n := table_rows(x, options)) and not 0 < n < 2**31:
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
    n, labels = table_rows(x, options), xp.counts(x.labels)
    is_ignored = (labels if dtypes.of(x.labels).startswith("u") else x.labels) < 0
    weights = xp.cast(~is_ignored if x.weights is None else xp.where(is_ignored, 0, x.weights), "float32")
    is_wrong, is_left_out = (labels >= n) & (weights != 0), is_ignored | (labels >= n)
    weights, x = xp.where(is_left_out, 0, weights), Operands(x.x, x.table, xp.where(is_left_out, -1, labels))
    if options.reduction == "none":
        return [xp.where(is_wrong, math.nan, weighted_losses(xp, xp.call(operation, x, options), weights, options))]
    if options.reduction == "mean":
        weights = weights / terms.nonzero(xp, xp.where(weights < 0, -weights, weights).sum())
    x = x._replace(labels=xp.where(is_wrong, n, x.labels), weights=xp.where(is_wrong, math.nan, weights))
    return xp.call(TOTAL, x, options._replace(reduction="none"))


def _signature(options: Options, *results: Sequence[str]) -> Signature:
    tokens = token_labels(options)
    return Signature({"x": [*tokens, "d"], "table": ["n", "d"], "labels": tokens, "weights": tokens}, results)


def _total_with_gradients_axes(x: Operands, options: AnyOptions) -> Signature:
    """A gradient that is not wanted is empty. That of the table is never transposed."""
    labels = _signature(options).operands
    gradients = (labels[name] if name in options.wanted else ["0"] for name in DERIVATIVE.differentiable)
    return _signature(options, [], token_labels(options), *gradients)


LOSS = Operation(
    name="linear_cross_entropy",
    operands=Operands,
    options=Options,
    results=Terms._fields,
    axes=lambda x, options: _signature(options, token_labels(options), token_labels(options)),
    dtypes=lambda x, options: ["float32"] * 2,
    transposes={"transpose_table": ("table",)},
    check=_check,
    arrange=_arrange,
    indices=("labels",),
    split=lambda options: " ".join(["...", *token_labels(options), "n"]),
    separable=lambda x, options: " ".join(token_labels(options)),
    work=lambda x, sizes: math.prod(size for label, size in sizes.items() if label[0] in "mnd"),
)
DERIVATIVE: FusedDerivative = FusedDerivative(
    primal=LOSS,
    forward=LOSS,
    residuals=("lse_without_label",),
    differentiable=("x", "table"),
    weights=("table",),
    gradient_dtype="float32",
    # It says whether the residual also covers rows of the table that other devices have.
    vjp_options={"is_table_split": (bool, False)},
    vjp_products=3,
)
TOTAL = dataclasses.replace(
    LOSS,
    name="linear_cross_entropy_total",
    part_of=LOSS.name,
    results=("total",),
    axes=lambda x, options: _signature(options, []),
    dtypes=lambda x, options: ["float32"],
)
TOTAL_WITH_GRADIENTS = dataclasses.replace(
    TOTAL,
    name="linear_cross_entropy_total_with_gradients",
    options=DERIVATIVE.vjp.options,
    results=("total", "losses", *DERIVATIVE.vjp.results),
    axes=_total_with_gradients_axes,
    dtypes=lambda x, options: ["float32"] * 4,
    work=lambda x, sizes: DERIVATIVE.vjp_products * LOSS.work(x, sizes),
)
