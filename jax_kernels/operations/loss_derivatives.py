"""The derivatives of linear_cross_entropy, as three operations that no public function calls by name.

GRADIENTS takes the cotangents of each token's two terms, and computes the logits again. With the forward pass, that
makes four products. JAX reaches it by transposing TANGENT.

The cotangent of a weighted sum is one number, and can be applied last. So where such a sum will be differentiated,
SAVING stands in for it, and also gives each token's loss and both gradients, in three products. The gradients stay in
float32 until they meet that cotangent, so that loss scaling works for float16.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jax_kernels.operations import loss_launches, loss_layout, loss_plain, loss_terms
from jax_kernels.operations.loss_layout import Found, Moving, Operands, Options, Pulled, on_flat_call
from jax_kernels.operations.loss_terms import Terms
from jax_kernels.operations.operation import Gradients, Operation, Plan, Pullback, Results, present, total, varying
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Tensor

Compute = Callable[[Backend, Any, Options], Found]
DIFFERENTIABLE = ("x", "table")
TRANSPOSES = {"transpose_table": ("table",)}


def work(products: int, x: Any, sizes: Mapping[str, Extent]) -> Extent:
    return products * math.prod(size for label, size in sizes.items() if label[0] in "mnd")


def defined(
    name: str,
    results: Sequence[str],
    plain: Compute,
    launches: Compute | None,
    finish: Callable[[Backend, Any, Options, Found], Found] = lambda xp, x, options, found: found,
    **fields: Any,
) -> Operation:
    """An operation whose results are some of those that a function of flat operands finds, and `finish` adds."""

    def run(compute: Compute, xp: Backend, x: Any, options: Options) -> Results:
        found = finish(xp, x, options, on_flat_call(operation, compute, xp, x, options))
        return [found[each] for each in results]

    def plan(types: Any, options: Options, devices: int) -> Plan | str:
        if not launches:
            return "no kernel fuses a tangent"
        return loss_launches.plan(operation, functools.partial(run, launches, options=options), types, options)

    defaults: dict[str, Any] = {"check": lambda xp, x, options: options, "backward": None, "saves": ()}
    defaults |= {"transposes": TRANSPOSES, "unfused": functools.partial(run, plain)}
    operation: Operation = Operation(
        name=name,
        options=Options,
        axes=lambda x, options: loss_layout.axes(x, options, results),
        dtypes=lambda x, options: ["float32"] * len(results),
        plan=plan,
        separable=lambda x, options: " ".join(loss_layout.tokens(options)),
        work=functools.partial(work, 3 if "table" in results else 1),
        **defaults | fields,
    )
    return operation


def _as_stored(found: Found, options: Options) -> Found:
    return found | {"table": found["table"].mT} if options.transpose_table and "table" in found else found


def gradients(
    xp: Backend, x: Operands | Moving, options: Options, others: Tensor, cotangents: Results, wanted: Collection[str]
) -> Gradients:
    """From the cotangents of both terms. Batch axes that share their table are summed as tokens are."""
    rank = len(x.table.shape) - 2
    kept = varying(loss_layout.tables(x), rank)
    table = x.table.reshape(*x.table.shape[:kept], *x.table.shape[-2:])
    pulled = Pulled(x.x, table, x.labels, others, *(others * 0 if g is None else g for g in cotangents))
    own = options._replace(token_axes=options.token_axes + rank - kept, wanted=" ".join(wanted))
    of_x, of_table = xp.call(GRADIENTS, pulled, own)
    found = {"x": of_x, "table": of_table[(*[slice(None)] * kept, *[None] * (rank - kept))]}
    return _as_stored({name: found[name] for name in wanted}, options)


def _tangent_backward(xp: Backend, x: Moving, options: Options, pullback: Pullback) -> Gradients:
    wanted = [name.removesuffix("_dot") for name in pullback.wanted]
    return {f"{name}_dot": g for name, g in gradients(xp, x, options, x.others, pullback.cotangents, wanted).items()}


def _backward_of_unfused(operation: Operation, xp: Backend, x: Any, options: Options, pullback: Pullback) -> Gradients:
    """Only a second derivative in torch needs it."""

    def unfused(moving: Found) -> Results:
        assert operation.unfused
        return operation.unfused(xp, x._replace(**moving), options)

    return xp.vjp(unfused, {name: getattr(x, name) for name in pullback.wanted}, pullback.cotangents)


def _with_total(xp: Backend, x: Operands, options: Options, found: Found) -> Found:
    losses = loss_terms.losses(xp, Terms(found["others"], found["picked"]), options)
    return found | {"losses": losses, "total": loss_layout.token_sum(losses * x.weights, options)}


def _slopes_of_total(saved: Results, options: Options) -> Found:
    """From SAVING's results, the gradient of each operand that it has one for."""
    found = dict(zip(("weights", *DIFFERENTIABLE), saved[1:], strict=True))
    return _as_stored({name: found[name] for name in ("weights", *options.wanted.split())}, options)


def total_tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """For operands without batch axes."""
    options = options._replace(wanted=" ".join(name for name in DIFFERENTIABLE if name in present(dots)))
    slopes = _slopes_of_total(saved := xp.call(SAVING, x, options), options)
    return saved[:1], [total((slopes[name] * xp.cast(dot, "float32")).sum() for name, dot in present(dots).items())]


def _saving_backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    (g, *others), slopes = pullback.cotangents, _slopes_of_total(pullback.results, options)
    if any(each is not None for each in others) or not slopes.keys() >= set(pullback.wanted):
        return _backward_of_unfused(SAVING, xp, x, options, pullback)

    def gradient(slope: Tensor, like: Tensor) -> Tensor:
        factor = g[(..., *[None] * (len(slope.shape) - len(g.shape)))]
        return xp.times(slope, factor, dtypes.of(like if like.shape == slope.shape else slope))

    return {name: gradient(slopes[name], getattr(x, name)) for name in pullback.wanted}


SAVING: Operation = defined(
    "linear_cross_entropy_saving",
    ("total", "losses", *DIFFERENTIABLE),
    loss_plain.gradients,
    loss_launches.gradients,
    _with_total,
    operands=Operands,
    backward=_saving_backward,
    saves=(*Operands._fields, 1, 2, 3),
)
TANGENT = defined(
    "linear_cross_entropy_tangent",
    Terms._fields,
    loss_plain.tangent,
    None,
    operands=Moving,
    transposes={"transpose_table": loss_layout.TABLES},
    backward=_tangent_backward,
)
GRADIENTS: Operation = defined(
    "linear_cross_entropy_gradients",
    DIFFERENTIABLE,
    loss_plain.gradients,
    loss_launches.gradients,
    operands=Pulled,
    backward=lambda *given: _backward_of_unfused(GRADIENTS, *given),
    saves=Pulled._fields,
)
