"""The operands, options, checks and axes of linear_logprobs and linear_cross_entropy, which share two operations.

LOSS gives each token's terms (terms.py), and its best logit. A result that a call does not need is empty. Its VJP
computes those logits again that the forward pass has not kept (kept.py), which makes three to four products in all.

TOTAL gives the weighted sum of the losses. The cotangent of a sum is one number, and can be applied last. So where the
sum will be differentiated, TOTAL_WITH_GRADIENTS stands in for it, and also gives each token's loss and the gradients,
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
from jax_kernels.operations.loss.terms import Best, Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor

REDUCTIONS = ("none", "sum", "mean")
# Within these, the cap, its inverse and a logit over it are all normal float32 numbers with room to spare.
_CAPS = 1e-20, 1e20
KEPT = ("kept_exp_logits", "kept_terms")
KEPT_TERMS = ("stamps", "shifts", "exp_sums", "label_logits")


class Operands(NamedTuple):
    x: Tensor
    table: Tensor
    labels: Tensor  # In an operation they are int32: -1 for a token that is ignored, and n for none of these rows.
    weights: Tensor = None
    bias: Tensor = None
    temperature: Tensor = None  # In an operation it is positive, and there is one for each token.


class Options(NamedTuple):
    token_axes: int  # the number of axes that the labels have
    soft_cap: float | None = None
    z_loss: float = 0.0
    transpose_table: bool = False
    precision: Any = None  # JAX's
    reduction: str | None = "none"  # It is None for linear_logprobs.
    label_smoothing: float = 0.0
    entropy: bool = False
    argmax: bool = False
    kept: int = 0  # how many entries `kept_exp_logits` has for each token
    kept_term_count: int = len(KEPT_TERMS)


class Logprobs(NamedTuple):
    """What `linear_logprobs` gives for each token."""

    logprobs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


def as_logprobs(results: Results, entropy: bool, argmax: bool) -> Logprobs:
    """Names the results of a call of `linear_logprobs`, which has only those that were asked for."""
    return Logprobs(results[0], results[1], results[2] if entropy else None, results[-1] if argmax else None)


def given_results(options: Options) -> list[str]:
    """The results of LOSS that are not empty."""
    is_needed = {"entropy_without_label": options.entropy, "mean_logit": bool(options.label_smoothing)}
    is_needed |= dict.fromkeys(Best._fields, options.argmax)
    return [name for name in (*Terms._fields, *Best._fields) if is_needed.get(name, True)]


def by_name(results: Results, options: Options) -> dict[str, Tensor]:
    """Names the results of LOSS or of its JVP, without those that are empty."""
    return {name: x for name, x in zip(LOSS.results, results, strict=False) if name in given_results(options)}


def terms_in(results: Results, options: Options) -> Terms:
    return Terms.among(by_name(results, options))


def residuals(found: Terms) -> Results:
    """The residuals of a forward pass that has kept no exponentials."""
    return [getattr(found, name, None) for name in DERIVATIVE.residuals]


def token_labels(options: Options) -> list[str]:
    return [f"m{i}" for i in range(options.token_axes)]


def token_sum(x: Tensor, options: Options) -> Tensor:
    return x.sum(tuple(range(-options.token_axes, 0))) if options.token_axes else x


def table_rows(x: Operands, options: Options) -> Extent:
    return x.table.shape[-1 if options.transpose_table else -2]


def losses(xp: Backend, found: Terms, options: Options) -> Tensor:
    return terms.losses(xp, found, options.z_loss, options.label_smoothing)


def slopes(xp: Backend, found: Terms, weights: Tensor, options: Options) -> Terms:
    return terms.slopes(xp, found, weights, options.z_loss, options.label_smoothing)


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
    for name in ("weights", "temperature"):
        if (by_token := getattr(x, name)) is not None:
            checks.for_rows(by_token.shape, name, x.labels.shape, "have the shape of labels")
    if x.bias is not None and tuple(x.bias.shape) != (n,):
        raise ValueError(f"bias must be [n] = ({n},), got shape {tuple(x.bias.shape)}")


def _loss_options(options: Options, reduction: object, z_loss: object, label_smoothing: object) -> Options:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, REDUCTIONS))}, got {reduction!r}")
    if not 0 <= (smoothing := checks.number(label_smoothing, "label_smoothing")) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    return options._replace(reduction=reduction, z_loss=checks.number(z_loss, "z_loss"), label_smoothing=smoothing)


def _logprobs_options(options: Options, entropy: object, argmax: object) -> Options:
    entropy, argmax = checks.flag(entropy, "entropy"), checks.flag(argmax, "argmax")
    return options._replace(reduction=None, entropy=entropy, argmax=argmax)


def _check(xp: Backend, x: Operands, soft_cap: object, transposed: object, is_loss: bool, *own: object) -> Options:
    """Checks a call of either public function. `own` has the keywords that only that one takes."""
    checks.floats(x.x, "x")
    checks.floats(x.table, "table")
    checks.integers(x.labels, "labels")
    checks.real(x.weights, "weights")
    checks.real(x.temperature, "temperature")
    if x.bias is not None:
        checks.floats(x.bias, "bias")
    cap = None if soft_cap is None else checks.number(soft_cap, "soft_cap")
    if cap is not None and not _CAPS[0] <= cap <= _CAPS[1]:
        limits = f"from {_CAPS[0]:g} to {_CAPS[1]:g}"
        raise ValueError(f"soft_cap must be positive, {limits}, or None for no cap, got {soft_cap}")
    options = Options(len(x.labels.shape), cap, transpose_table=checks.flag(transposed, "transpose_table"))
    _check_shapes(xp, x, options)
    return _loss_options(options, *own) if is_loss else _logprobs_options(options, *own)


def is_unit_temperature(temperature: object) -> bool:
    """Whether it is the default, which needs no operand."""
    return type(temperature) in (int, float) and temperature == 1


def _logprobs(xp: Backend, x: Operands, options: Options, is_wrong: Tensor) -> Results:
    named = by_name(xp.call(LOSS, x, options), options)
    found = Terms.among(named)
    results = [terms.logprobs(xp, found), terms.logsumexp(xp, found)]
    if options.entropy:
        results.append(terms.entropy(xp, found))
    results = [xp.where(is_wrong, math.nan, xp.where(x.labels < 0, 0, each)) for each in results]
    if options.argmax:
        results.append(xp.cast(xp.where(x.labels < 0, 0, named["best_column"]), xp.conventions.index_dtype))
    return results


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """All that sets a token apart goes into its weight: whether it is ignored or has no label, and the mean.

    A label past the table makes the loss NaN, unless its weight is 0. The NaN of one token's loss is put in last, and
    is no factor in any gradient, so that the caller can drop that token.
    """
    n, labels = table_rows(x, options), xp.counts(x.labels)
    is_ignored = (labels if dtypes.of(x.labels).startswith("u") else x.labels) < 0
    weights = xp.cast(~is_ignored if x.weights is None else xp.where(is_ignored, 0, x.weights), "float32")
    is_wrong, is_left_out = (labels >= n) & (weights != 0), is_ignored | (labels >= n)
    weights, x = xp.where(is_left_out, 0, weights), x._replace(labels=xp.where(is_left_out, -1, labels), weights=None)
    if x.temperature is not None:
        temperature = xp.cast(x.temperature, "float32")
        x = x._replace(temperature=xp.where(is_left_out | (temperature <= 0), 1, temperature))
    if options.reduction is None:
        return _logprobs(xp, x, options, is_wrong)
    if options.reduction == "none":
        found = terms_in(xp.call(operation, x, options), options)
        return [xp.where(is_wrong, math.nan, losses(xp, found, options) * weights)]
    if options.reduction == "mean":
        weights = weights / terms.nonzero(xp, xp.where(weights < 0, -weights, weights).sum())
    x = x._replace(labels=xp.where(is_wrong, n, x.labels), weights=xp.where(is_wrong, math.nan, weights))
    return xp.call(TOTAL, x, options._replace(reduction="none"))


def _signature(options: Options, *results: Sequence[str]) -> Signature:
    tokens = token_labels(options)
    by_token = dict.fromkeys(("labels", "weights", "temperature"), tokens)
    return Signature({"x": [*tokens, "d"], "table": ["n", "d"], "bias": ["n"], **by_token}, results)


def _axes(x: Operands, options: Options) -> Signature:
    given = given_results(options)
    tokens = token_labels(options)
    kept = [[*tokens, "kept"], [*tokens, "kept_term_count"]] if options.kept else [["0"]] * 2
    return _signature(options, *(tokens if name in given else ["0"] for name in (*Terms._fields, *Best._fields)), *kept)


def _dtypes(x: Operands, options: Options) -> list[str]:
    others = {"best_column": "int32", "kept_exp_logits": dtypes.of(x.x) if options.kept else "float32"}
    return [others.get(name, "float32") for name in LOSS.results]


def _total_with_gradients_axes(x: Operands, options: AnyOptions) -> Signature:
    """A gradient that is not wanted is empty. That of the table is never transposed."""
    labels = _signature(options).operands
    gradients = (labels[name] if name in options.wanted else ["0"] for name in DERIVATIVE.differentiable)
    return _signature(options, [], token_labels(options), *gradients)


LOSS: Operation = Operation(
    name="linear_cross_entropy",
    operands=Operands,
    options=Options,
    results=(*Terms._fields, *Best._fields, *KEPT),
    axes=_axes,
    dtypes=_dtypes,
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
    residuals=("lse_without_label", "entropy_without_label", *KEPT),
    constant_results=(*Best._fields, *KEPT),
    differentiable=("x", "table", "bias", "temperature"),
    weights=("table", "bias"),
    gradient_dtype="float32",
    # It says whether the residuals also cover rows of the table that other devices have.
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
    dtypes=lambda x, options: ["float32"] * (2 + len(DERIVATIVE.vjp.results)),
    work=lambda x, sizes: DERIVATIVE.vjp_products * LOSS.work(x, sizes),
)
