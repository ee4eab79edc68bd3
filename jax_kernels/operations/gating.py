"""The derivative of gated_matmul, as four operations that fuse others. No public function calls them by name.

Where a derivative will be taken, SAVING stands in for gated_matmul, and also gives the two pre-activations in the
result's dtype. They are all that the backward pass keeps beside the operands. That pass turns the result's gradient
into theirs, within the epilogue of the product that gives it (GATE_GRADIENTS) if that product can be seen, and
multiplies both by the weights in one product (SUM). JAX reaches it by transposing TANGENT.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_kernels.kernels.gating.planning import tunables as kernels
from jax_kernels.kernels.gemm.planning.preparation import Steps
from jax_kernels.operations import matmul
from jax_kernels.operations.matmul import MATMUL, Operands, Options, bare, gradient_of, wide, with_range
from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Plan,
    Pullback,
    Results,
    Source,
    present,
    product_rule,
    total,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Tensor


class Moving(NamedTuple):
    """The operands of gated_matmul, its pre-activations, and those of the operands' tangents that are not zero."""

    a: Tensor
    b: Tensor
    up: Tensor
    gate_value: Tensor
    up_value: Tensor
    a_dot: Tensor = None
    b_dot: Tensor = None
    up_dot: Tensor = None


class Gated(NamedTuple):
    """`a @ b` is the gradient of `activation(gate) * up`."""

    a: Tensor
    b: Tensor
    gate: Tensor
    up: Tensor


class Pairs(NamedTuple):
    a: Tensor
    b: Tensor
    second_a: Tensor
    second_b: Tensor


def _fusion(name: str, results: int, unfused: Callable[[Backend, Any, Options], Results], **fields: Any) -> Operation:
    defaults: dict[str, Any] = {"merge": None, "tangent": None, "backward": None, "saves": (), "split": "..."}
    defaults |= {"dtypes": lambda x, options: [options.out_dtype] * results, "separable": lambda x, options: "m n"}
    defaults |= {"outruns_plain": lambda x: False}
    return dataclasses.replace(MATMUL, name=name, unfused=unfused, **defaults | fields)


def _plan_saving(types: Operands, options: Options, devices: int) -> Plan:
    return matmul.planned(kernels.SAVING, matmul.layout_of(present(types), options), present(types))


def _saving_unfused(xp: Backend, x: Operands, options: Options) -> Results:
    sums = [bare(xp, x.a, w, with_range(x, options)) for w in (x.b, x.up)]
    out = matmul.finish(xp, sums, x, options)
    return [out, *(xp.broadcast(xp.cast(each, options.out_dtype), out.shape) for each in sums)]


def _through_gate(xp: Backend, g: Tensor, saved: Results, activation: str | None) -> Results:
    """The gradients of the pre-activations. torch stores every step, so there they keep their own dtype."""
    dtype = dtypes.of(saved[0])
    g, gate, up = (x if xp.like_torch else wide(xp, x) for x in (g, *saved))
    return [xp.cast(x, dtype) for x in (xp.times_slope(activation, gate, g * up), g * xp.activate(activation, gate))]


def _gate_gradients_unfused(xp: Backend, x: Gated, options: Options) -> Results:
    (g,) = xp.call(MATMUL, Operands(x.a, x.b), options._replace(activation=None))
    return _through_gate(xp, g, (x.gate, x.up), options.activation)


def _plan_gate_gradients(types: Gated, options: Options, devices: int) -> Plan | str:
    layout = matmul.layout_of({"a": types.a, "b": types.b}, options)
    if not layout.result == types.gate.shape == types.up.shape:
        return "the pre-activations are broadcast"
    steps = Steps(options.out_dtype, False, 0, layout.result, kernels.GATE_GRADIENTS.results(layout.call)[0].shape)
    layout = dataclasses.replace(layout, steps=(*layout.steps, steps, steps))
    return matmul.planned(kernels.GATE_GRADIENTS, layout, present(types))


def _sum_unfused(xp: Backend, x: Pairs, options: Options) -> Results:
    own = with_range(Operands(x.a, x.b), options)
    return [xp.cast(bare(xp, x.a, x.b, own) + bare(xp, x.second_a, x.second_b, own), options.out_dtype)]


def _plan_sum(types: Pairs, options: Options, devices: int) -> Plan | str:
    if [(x.shape, x.dtype) for x in types[:2]] != [(x.shape, x.dtype) for x in types[2:]]:
        return "the two products differ in their operands' types"
    layout = matmul.layout_of({"a": types.a, "b": types.b}, options)
    return matmul.planned(kernels.SUM, dataclasses.replace(layout, steps=layout.steps * 2), present(types))


def tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    out, gate, up = xp.call(SAVING, x, options)
    return [out], xp.call(TANGENT, Moving(x.a, x.b, x.up, gate, up, dots.a, dots.b, dots.up), options)


def _tangent_unfused(xp: Backend, x: Moving, options: Options) -> Results:
    multiply = functools.partial(bare, xp, options=with_range(Operands(x.a, x.b), options))
    gate, up, terms = wide(xp, x.gate_value), wide(xp, x.up_value), []
    if (dot := product_rule(multiply, (x.a, x.b), (x.a_dot, x.b_dot))) is not None:
        dot = dot * up
        terms.append(xp.times_slope(options.activation, xp.broadcast(gate, dot.shape), dot))
    if (dot := product_rule(multiply, (x.a, x.up), (x.a_dot, x.up_dot))) is not None:
        terms.append(dot * xp.activate(options.activation, gate))
    return [xp.broadcast(xp.cast(total(terms), options.out_dtype), TANGENT.results(x, options)[0].shape)]


def _can_fuse(source: Source | None, gate: Tensor) -> bool:
    if not source or source.operation is not MATMUL or source.options.out_dtype != dtypes.of(gate):
        return False
    return len(present(source.operands)) == 2 and not source.options.activation and not source.options.summed


def _of_pre_activations(xp: Backend, saved: Results, options: Options, pullback: Pullback) -> Results:
    (g, *others), source = pullback.cotangents, pullback.source
    if source and _can_fuse(source, saved[0]):
        own = source.options._replace(activation=options.activation)
        return xp.call(GATE_GRADIENTS, Gated(*source.operands[:2], *saved), own)
    found = [xp.zeros((), options.out_dtype)] * 2 if g is None else _through_gate(xp, g, saved, options.activation)
    # Only a second derivative gives the saved pre-activations cotangents of their own.
    return [xp.broadcast(total(pair), saved[0].shape) for pair in zip(found, others, strict=True)] if others else found


def _of_operands(xp: Backend, x: Operands, like: Operands, found: Results, options: Options) -> Sequence[Tensor]:
    """From the pre-activations' gradients, those of a, b and up. `like` has the types of the wanted ones."""
    of_a, narrow, own = None, dtypes.common(dtypes.of(x.a), dtypes.of(x.b)), with_range(x, options)
    if like.a is not None:
        is_final = like.a.shape[:-2] == found[0].shape[:-2] and not dtypes.is_fp8(dtypes.of(like.a))
        dtype = dtypes.of(like.a) if is_final else matmul.accumulator(x, options)
        pairs = Pairs(xp.cast(found[0], narrow), x.b, xp.cast(found[1], narrow), x.up)
        (of_a,) = xp.call(SUM, pairs, Options(dtype, False, not options.transpose_b, None, options.precision))

    def of_weight(g: Tensor, w: Tensor) -> Tensor:
        return None if w is None else gradient_of(xp, "b", g, x.a, w, dtypes.of(w), own)

    return of_a, of_weight(found[0], like.b), of_weight(found[1], like.up)


def _saving_backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    names, found = ("a", "b", "up"), _of_pre_activations(xp, pullback.results[1:], options, pullback)
    like = Operands(*(getattr(x, name) if name in pullback.wanted else None for name in names))
    return dict(zip(names, _of_operands(xp, x, like, found, options), strict=True))


def _tangent_backward(xp: Backend, x: Moving, options: Options, pullback: Pullback) -> Gradients:
    names, found = ("a_dot", "b_dot", "up_dot"), _of_pre_activations(xp, (x.gate_value, x.up_value), options, pullback)
    like = Operands(*(getattr(x, name) if name in pullback.wanted else None for name in names))
    return dict(zip(names, _of_operands(xp, Operands(*x[:3]), like, found, options), strict=True))


SAVING = _fusion(
    "gated_matmul_saving",
    3,
    _saving_unfused,
    axes="a: m k, b: k n, up: k n -> m n, m n, m n",
    plan=_plan_saving,
    backward=_saving_backward,
    saves=("a", "b", "up", 1, 2),
)
TANGENT = _fusion(
    "gated_matmul_tangent",
    1,
    _tangent_unfused,
    operands=Moving,
    axes="a: m k, b: k n, up: k n, gate_value: m n, up_value: m n, a_dot: m k, b_dot: k n, up_dot: k n -> m n",
    transposes={"transpose_b": ("b", "up", "b_dot", "up_dot")},
    plan=lambda types, options, devices: "no kernel fuses a tangent",
    backward=_tangent_backward,
)
GATE_GRADIENTS = _fusion(
    "gate_gradients",
    2,
    _gate_gradients_unfused,
    operands=Gated,
    axes="a: m k, b: k n, gate: m n, up: m n -> m n, m n",
    transposes={"transpose_a": ("a",), "transpose_b": ("b",)},
    plan=_plan_gate_gradients,
)
SUM = _fusion(
    "matmul_sum",
    1,
    _sum_unfused,
    operands=Pairs,
    axes="a: m k, b: k n, second_a: m k, second_b: k n -> m n",
    transposes={"transpose_b": ("b", "second_b")},
    plan=_plan_sum,
    separable=lambda x, options: "m n k",
    work=lambda x, sizes: 2 * sizes["m"] * sizes["n"] * sizes["k"],
)
