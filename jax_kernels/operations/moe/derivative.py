"""The plain versions of moe's JVP and VJP, on a flat layer. core/derivatives.py names their operands and options."""

from jax_kernels.operations.core.arrays import (
    product_rule,
    total,
)
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import (
    Operands,
    Options,
    Results,
)
from jax_kernels.operations.moe.definition import DERIVATIVE
from jax_kernels.operations.moe.flat import halves
from jax_kernels.operations.moe.plain import SortedEntries
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def jvp(xp: Backend, x: Operands, options: Options) -> Results:
    order, activation = SortedEntries.of(xp, x, options), options.activation
    rows, rows_tangent = order.from_tokens(x.x), order.from_tokens(x.x_tangent)
    gate, up = order.from_entries(x.gate_value), order.from_entries(x.up_value)
    gate_tangent, up_tangent = product_rule(order.project_in, (rows, x.w_in), (rows_tangent, x.w_in_tangent)), None
    if x.up is not None:
        up_tangent = product_rule(order.project_in, (rows, x.up), (rows_tangent, x.up_tangent))
    elif gate_tangent is not None:
        gate_tangent, up_tangent = halves(gate_tangent)
    value = xp.activate(activation, gate)
    through_gate = None if gate_tangent is None else xp.times_slope(activation, gate, gate_tangent * up)
    activated_tangent = total([through_gate, None if up_tangent is None else value * up_tangent])
    terms_tangent = product_rule(order.project_out, (value * up, x.w_out), (activated_tangent, x.w_out_tangent))
    terms = None if x.weights_tangent is None else order.project_out(value * up, x.w_out)
    return [product_rule(order.sum_by_token, (terms, x.weights), (terms_tangent, x.weights_tangent))]


def vjp(xp: Backend, x: Operands, options: Options) -> Results:
    order, wanted, found = SortedEntries.of(xp, x, options), options.wanted, {}
    gate, up, weights = map(order.from_entries, (x.gate_value, x.up_value, x.weights.reshape(-1, 1)))
    cotangent, value = (
        order.from_tokens(xp.cast(x.out_cotangent, dtypes.of(x.x))),
        xp.activate(options.activation, gate),
    )
    # This is the gradient of the gated activation, but for each entry's weight.
    unweighted = order.multiply(cotangent, x.w_out, not options.transpose_out, rounds=False)
    through_gate = xp.times_slope(options.activation, gate, unweighted * weights * up)
    of_gate = total([through_gate, order.from_entries(x.gate_value_cotangent)])
    of_up = total([unweighted * weights * value, order.from_entries(x.up_value_cotangent)])
    # For each of the first matrices, the gradient of its product.
    of_products = {"w_in": xp.concatenate([of_gate, of_up], -1)} if x.up is None else {"w_in": of_gate, "up": of_up}

    def matrix_gradient(name: str, lhs: Tensor, rhs: Tensor) -> Tensor:
        return order.multiply(rhs, lhs) if name in options.transposed_gradients else order.multiply(lhs, rhs)

    if "weights" in wanted:
        found["weights"] = order.to_entries((unweighted * value * up).sum(-1)[:, None])
    if "w_out" in wanted:
        found["w_out"] = matrix_gradient("w_out", value * up * weights, cotangent)
    for name, g in of_products.items():
        if name in wanted:
            found[name] = matrix_gradient(name, order.from_tokens(x.x), g)
    if "x" in wanted:
        terms = (order.multiply(g, getattr(x, name), not options.transpose_in) for name, g in of_products.items())
        found["x"] = total(map(order.sum_by_token, terms))
    return [found.get(name) for name in DERIVATIVE.differentiable]
