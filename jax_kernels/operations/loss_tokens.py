"""The two terms of each token's loss (loss_terms.py) as an operation, TERMS, and two more for its derivatives.

GRADIENTS takes the cotangents of the terms, and computes the logits again. With the forward pass, that makes four
products. JAX reaches it by transposing TANGENT.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jax_kernels.operations import loss_launches, loss_layout, loss_plain
from jax_kernels.operations.loss_layout import Found, Moving, Operands, Options, Pulled, on_flat_call
from jax_kernels.operations.loss_terms import Terms
from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Plan,
    Pullback,
    Results,
    varying,
    with_ones,
    without_ones,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shard, Tensor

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
        split=lambda options: " ".join(["...", *loss_layout.tokens(options), "n"]),
        separable=lambda x, options: " ".join(loss_layout.tokens(options)),
        work=functools.partial(work, 3 if "table" in results else 1),
        **defaults | fields,
    )
    return operation


def as_stored(found: Found, options: Options) -> Found:
    return found | {"table": found["table"].mT} if options.transpose_table and "table" in found else found


def gradients(
    xp: Backend, x: Operands | Moving, options: Options, others: Tensor, cotangents: Results, wanted: Collection[str]
) -> Gradients:
    """From the cotangents of both terms. Batch axes that share their table are summed as tokens are."""
    rank = len(x.table.shape) - 2
    kept = varying(loss_layout.tables(x), rank)
    table = without_ones(x.table, kept, rank)
    pulled = Pulled(x.x, table, x.labels, others, *(others * 0 if g is None else g for g in cotangents))
    own = options._replace(token_axes=options.token_axes + rank - kept, wanted=" ".join(wanted))
    of_x, of_table = xp.call(GRADIENTS, pulled, own)
    found = {"x": of_x, "table": with_ones(of_table, kept, rank)}
    return as_stored({name: found[name] for name in wanted}, options)


def _tangent_backward(xp: Backend, x: Moving, options: Options, pullback: Pullback) -> Gradients:
    wanted = [name.removesuffix("_dot") for name in pullback.wanted]
    return {f"{name}_dot": g for name, g in gradients(xp, x, options, x.others, pullback.cotangents, wanted).items()}


def backward_of_unfused(operation: Operation, xp: Backend, x: Any, options: Options, pullback: Pullback) -> Gradients:
    """Only a second derivative in torch needs it."""

    def unfused(moving: Found) -> Results:
        assert operation.unfused
        return operation.unfused(xp, x._replace(**moving), options)

    return xp.vjp(unfused, {name: getattr(x, name) for name in pullback.wanted}, pullback.cotangents)


def _with_own_labels(xp: Backend, shard: Shard, part: Any, options: Options) -> Any:
    n = loss_layout.rows(part, options)
    own = part.labels - shard.index("n") * n
    return part._replace(labels=xp.where(part.labels < 0, -1, xp.where((own >= 0) & (own < n), own, n)))


def merge_terms(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """A device that has some of the table's rows finds both terms over those. Only the terms travel."""
    if shard.count("n") == 1:
        return xp.call(TERMS, part, options)
    others, picked = xp.call(TERMS, _with_own_labels(xp, shard, part, options), options)
    parts = shard.gather(others[..., None], "n")
    shift = xp.largest(parts, [-1])
    others = shift[..., 0] + xp.log(xp.exp(parts - shift).sum(-1))
    return [xp.where(part.labels < 0, 0, others), shard.sum(picked, "n")]


def gradient_shares(xp: Backend, shard: Shard, part: Pulled, options: Options) -> Results:
    """What a device's tokens and rows of the table add to the gradients."""
    if shard.count("n") > 1:
        part, options = _with_own_labels(xp, shard, part, options), options._replace(is_part=True)
    return xp.call(GRADIENTS, part, options)


def added_up(
    operation: Operation, xp: Backend, shard: Shard, part: Any, options: Options, shares: Results
) -> list[Tensor]:
    """The last two results are the gradients. One that will end as bfloat16 travels as that."""
    ends = zip(shares[-2:], (part.x, part.table), strict=True)
    narrow = [xp.cast(share, "bfloat16") if dtypes.of(like) == "bfloat16" else share for share, like in ends]
    return [xp.cast(x, "float32") for x in operation.added_up(shard, part, options, [*shares[:-2], *narrow])]


def _merge_gradients(xp: Backend, shard: Shard, part: Pulled, options: Options) -> Results:
    return added_up(GRADIENTS, xp, shard, part, options, gradient_shares(xp, shard, part, options))


def tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    terms = xp.call(TERMS, x, options)
    return terms, xp.call(TANGENT, Moving(*x[:3], terms[0], dots.x, dots.table), options)


_fused_terms = defined(
    "linear_cross_entropy",
    Terms._fields,
    loss_plain.forward,
    loss_launches.forward,
    operands=Operands,
    merge=merge_terms,
    tangent=tangent,
    backward=lambda xp, x, options, asked: gradients(xp, x, options, asked.results[0], asked.cotangents, asked.wanted),
    saves=("x", "table", "labels", 0),
)
# As the public operation, it is always listed by `explain`, and "cute" demands its kernel.
TERMS: Operation = dataclasses.replace(_fused_terms, unfused=None)
plain = _fused_terms.unfused
TANGENT = defined(
    "linear_cross_entropy_tangent",
    Terms._fields,
    loss_plain.tangent,
    None,
    operands=Moving,
    transposes={"transpose_table": loss_layout.TABLES},
    outruns_plain=lambda x: False,
    backward=_tangent_backward,
)
GRADIENTS: Operation = defined(
    "linear_cross_entropy_gradients",
    DIFFERENTIABLE,
    loss_plain.gradients,
    loss_launches.gradients,
    operands=Pulled,
    merge=_merge_gradients,
    backward=lambda *given: backward_of_unfused(GRADIENTS, *given),
    saves=Pulled._fields,
)
