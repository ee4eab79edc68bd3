"""The plain versions of moe's JVP and VJP, on a flat layer. core/derivatives.py names their operands and options."""

from jax_kernels.operations.activation import calls
from jax_kernels.operations.activation import plain as activation
from jax_kernels.operations.core.arrays import product_rule, total
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Options, Results
from jax_kernels.operations.moe import layouts
from jax_kernels.operations.moe.definition import DERIVATIVE
from jax_kernels.operations.moe.passes import Pass
from jax_kernels.operations.moe.plain import SortedEntries
from jax_kernels.operations.quantized.fp8_activations import rounded, unrounded
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def _pre_activations(order: SortedEntries, x: Operands) -> list[Tensor]:
    return [order.from_slots(each) for each in (x.gate_value, x.up_value) if each is not None]


def _activated(xp: Backend, x: Operands, options: Options, pre_activations: Results) -> Tensor:
    """The activation as the second product gets it."""
    activated = calls.activate(xp, options.activation, pre_activations)
    return rounded(xp, xp.cast(activated, dtypes.of(x.x))) if options.compute_dtype else activated


def jvp(xp: Backend, x: Operands, options: Options, part: Pass | None) -> Results:
    order = SortedEntries.of(xp, x, unrounded(options), part)
    rows, rows_tangent = order.from_tokens(x.x), order.from_tokens(x.x_tangent)
    pre_activations = _pre_activations(order, x)

    def product_tangent(w: Tensor, w_tangent: Tensor, bias_tangent: Tensor) -> Tensor:
        tangent = product_rule(order.project_in, (rows, w), (rows_tangent, w_tangent))
        return total([tangent, order.from_experts(bias_tangent)])

    first = product_tangent(x.w_in, x.w_in_tangent, x.b_in_tangent)
    if x.up is not None:
        tangents = [first, product_tangent(x.up, x.up_tangent, x.b_up_tangent)]
    else:
        tangents = [None] * len(pre_activations) if first is None else layouts.parted(first, options.layout)
    activated = _activated(xp, x, options, pre_activations)
    activated_tangent = activation.tangent(xp, options.activation, pre_activations, tangents)
    of_product = product_rule(order.project_out, (activated, x.w_out), (activated_tangent, x.w_out_tangent))
    terms_tangent = total([of_product, order.from_experts(x.b_out_tangent)])
    terms = None if x.weights_tangent is None else order.project_out(activated, x.w_out, x.b_out)
    return [product_rule(order.sum_by_token, (terms, x.weights), (terms_tangent, x.weights_tangent))]


def vjp(xp: Backend, x: Operands, options: Options, part: Pass | None) -> Results:
    order, wanted, found = SortedEntries.of(xp, x, unrounded(options), part), options.wanted, {}
    pre_activations, weights = _pre_activations(order, x), order.from_entries(x.weights.reshape(-1, 1))
    cotangent = order.from_tokens(xp.cast(x.out_cotangent, dtypes.of(x.x)))
    activated = _activated(xp, x, options, pre_activations)
    # This is the gradient of the activation, but for each entry's weight.
    unweighted = order.multiply(cotangent, x.w_out, not options.transpose_out, rounds=False)
    through_activation = calls.gradients(xp, options.activation, pre_activations, unweighted * weights)
    pairs = zip(through_activation, (x.gate_value_cotangent, x.up_value_cotangent), strict=False)
    parts = [total([gradient, order.from_slots(own)]) for gradient, own in pairs]
    # For each of the first matrices and its bias, the gradient of their product.
    if x.up is None:
        of_products = {("w_in", "b_in"): layouts.joined(xp, parts, options.layout)}
    else:
        of_products = {("w_in", "b_in"): parts[0], ("up", "b_up"): parts[1]}

    def matrix_gradient(name: str, lhs: Tensor, rhs: Tensor) -> Tensor:
        return order.multiply(rhs, lhs) if name in options.transposed_gradients else order.multiply(lhs, rhs)

    if "weights" in wanted:
        of_bias = None if x.b_out is None else (order.from_experts(x.b_out) * cotangent).sum(-1)
        by_row = total([(unweighted * activated).sum(-1), of_bias])
        found["weights"] = order.to_entries(order.where_exists(by_row[:, None]))
    if "w_out" in wanted:
        found["w_out"] = matrix_gradient("w_out", activated * weights, cotangent)
    if "b_out" in wanted:
        found["b_out"] = order.sum_by_expert(cotangent * weights, x.b_out)
    for (name, bias), g in of_products.items():
        if name in wanted:
            found[name] = matrix_gradient(name, order.from_tokens(x.x), g)
        if bias in wanted:
            found[bias] = order.sum_by_expert(g, getattr(x, bias))
    if "x" in wanted:
        terms = (order.multiply(g, getattr(x, name), not options.transpose_in) for (name, _), g in of_products.items())
        found["x"] = total(map(order.sum_by_token, terms))
    return [found.get(name) for name in DERIVATIVE.differentiable]
