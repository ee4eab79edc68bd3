"""The kernel launches that compute moe and its gradients, on a layer whose batch axes are flattened (flat.py).

An entry is one of a token's k choices, and its row is its position once the entries are sorted by expert.

    forward:   experts --ROUTE--> maps;  x --UP--> activation --DOWN--> a result for each row --COMBINE--> y
    backward:  experts --ROUTE--> maps;  y's cotangent --GATE_BACKWARD--> the pre-activations' and weights' gradients
               those --DOWN--> --COMBINE--> x's gradient;  two or three WEIGHT_GRADIENT --> the matrices' gradients
               a BIAS_GRADIENT for each bias

No gathered copy of x or of the cotangent is written: the products gather rows as they load them. The backward pass
routes again, which takes under a hundredth of its time, so it needs only the operands and the pre-activations. For a
few tokens, a forward pass that saves nothing has no ROUTE: its products read the experts by themselves.

If the matrices are quantised, they are views (quantized/operation.py), and quantised kernels stand in for the products.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from jax_kernels.kernels.moe.planning import products, routing
from jax_kernels.kernels.moe.planning.arguments import MAX_UNSORTED_ENTRIES, MAX_UNSORTED_TOKENS
from jax_kernels.kernels.moe.planning.bias_gradient import BIAS_GRADIENT
from jax_kernels.kernels.moe.planning.routing import RoutingMaps
from jax_kernels.operations.core.arrays import total
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands as AnyOperands
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.core.operation import Options as AnyOptions
from jax_kernels.operations.core.rules import Plan, Planner
from jax_kernels.operations.moe import flat, padding, quantized
from jax_kernels.operations.moe.definition import DERIVATIVE, MATRICES, Operands, Options
from jax_kernels.operations.moe.passes import FlatStep, Pass
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor
from jax_kernels.runtime.tunable import Tunable

# The kernels count entries, and 16-byte vectors of their rows, in 32 bits. These limits leave room to spare.
_MAX_ENTRIES, _MAX_ELEMENTS = 1 << 30, 1 << 35


def _multiply(
    xp: Backend, tunable: Tunable[Any], layer: Operands, inputs: Mapping[str, Tensor], **options: Any
) -> Results:
    """Launches one of the layer's products, on those of the inputs that are not None."""
    present = {name: x for name, x in inputs.items() if x is not None}
    product = products.Options(tuple(present), layer.experts.shape[1], **options)
    if isinstance(present["b"], QuantizedView):
        return quantized.multiply(xp, tunable, present, product)
    return xp.launch(tunable, list(present.values()), product)


def _route(
    xp: Backend, layer: Operands, part: Pass | None, *, ranks_experts: bool = False
) -> tuple[RoutingMaps, Tensor | None]:
    """Sorts the entries of a layer, or of one pass, by expert. For a pass it also gives the slot in each row."""
    options = routing.RouteOptions(layer.w_out.shape[0], ranks_experts)
    maps = RoutingMaps(*xp.launch(routing.ROUTE, [part.experts if part else layer.experts.reshape(-1)], options))
    if not part:
        return maps, None
    slots = maps.entries.clip(0, maps.entries.shape[0] - 1)  # The rows past the last expert's are undefined.
    return maps._replace(entries=xp.take(part.entries, slots, 0), rows=xp.take(maps.rows, part.slots, 0)), slots


def _combine(
    xp: Backend, layer: Operands, rows: Tensor, terms: Tensor, weights: Tensor | None, options: routing.CombineOptions
) -> Tensor:
    """Sums each token's rows of the terms, times their weights if there are any. `rows` has each entry's."""
    inputs = [terms, rows.reshape(layer.experts.shape), *([] if weights is None else [weights])]
    return xp.launch(routing.COMBINE, inputs, options)[0]


def _has_few_tokens(layer: Operands) -> bool:
    tokens, k = layer.experts.shape
    return isinstance(tokens, int) and tokens <= MAX_UNSORTED_TOKENS and tokens * k <= MAX_UNSORTED_ENTRIES


def forward(
    xp: Backend, x: Operands, options: Options, part: Pass | None = None, *, saves_pre_activations: bool = False
) -> Results:
    layer, layout = padding.for_kernels(xp, x, options)
    is_sorted = saves_pre_activations or bool(part or options.compute_dtype) or not _has_few_tokens(layer)
    if is_sorted:
        maps, slots = _route(xp, layer, part)
        only_first = {"entries": maps.entries, "slots": slots if saves_pre_activations else None}
        grouping = {"tables": maps.tables}
    else:
        only_first, grouping = {"next_b": layer.w_out}, {"experts": layer.experts}
    biases = {"bias": layer.b_in, "up_bias": layer.b_up}
    tokens = layer.x[None]
    if options.compute_dtype:
        tokens = quantized.rounded_tokens(xp, tokens, maps.entries, layer.experts.shape[1])
    activated, *others = _multiply(
        xp,
        products.UP,
        layer,
        {"a": tokens, "b": layer.w_in, "second_b": layer.up, **only_first, **grouping, **biases},
        gathered="a" if is_sorted else None,
        transpose_b=options.transpose_in,
        activation=options.activation,
        is_pair=layer.up is not None,
        saves_pre_activations=saves_pre_activations,
        layout=layout,
    )
    inputs = {"a": activated, "b": layer.w_out, **grouping, "bias": layer.b_out}
    (terms,) = _multiply(xp, products.DOWN, layer, inputs, transpose_b=options.transpose_out)
    dtype = options.out_dtype if options.out_dtype in padding.KERNEL_DTYPES else "float32"
    rows = maps.rows if is_sorted else others[0]
    combine_options = routing.CombineOptions(dtype, follows=not is_sorted)
    out = _combine(xp, layer, rows, terms, layer.weights, combine_options)[:, : x.x.shape[1]]
    if not saves_pre_activations:
        return [out]
    gate, *up = (array[:, : padding.expert_width(x, options)] for array in others)
    return [out, gate, up[0] if up else None]


forward_with_residuals = functools.partial(forward, saves_pre_activations=True)


def _tokens_gradient(xp: Backend, layer: Operands, maps: RoutingMaps, gradients: Results, transpose_b: bool) -> Tensor:
    """x's gradient, from those of the pre-activations. The quantised kernel takes one matrix of a pair at a time."""

    def through(dtype: str, **inputs: Tensor) -> Tensor:
        (terms,) = _multiply(xp, products.DOWN, layer, inputs | {"tables": maps.tables}, transpose_b=transpose_b)
        return _combine(xp, layer, maps.rows, terms, None, routing.CombineOptions(dtype))

    if layer.up is None:
        return through(dtypes.of(layer.x), a=gradients[0], b=layer.w_in)
    if isinstance(layer.up, QuantizedView):
        return through("float32", a=gradients[0], b=layer.w_in) + through("float32", a=gradients[1], b=layer.up)
    return through(dtypes.of(layer.x), a=gradients[0], b=layer.w_in, second_a=gradients[1], second_b=layer.up)


def _padded_gradients(
    xp: Backend, layer: Operands, options: AnyOptions, cotangent: Tensor, residuals: Results, part: Pass | None
) -> dict[str, Tensor]:
    """Gives a padded layer's wanted gradients. Those of the routing weights and the biases are float32."""
    (maps, slots), wanted, gradients = _route(xp, layer, part, ranks_experts=True), options.wanted, {}
    routed, saved = {"entries": maps.entries, "tables": maps.tables}, dict(zip(("gate", "up"), residuals, strict=False))
    partial_sums = []  # of the routing weights' gradients
    if layer.b_out is not None and ("b_out" in wanted or "weights" in wanted):
        gathered = [cotangent[None], maps.tables, maps.entries, layer.weights, layer.b_out]
        gradients["b_out"], *partial_sums = xp.launch(BIAS_GRADIENT, gathered, None)
    if wanted == ("b_out",):
        return gradients
    weights = xp.take(layer.weights.reshape(-1), part.entries, 0) if part else layer.weights
    weighted_activations, weight_gradient_sums, *pre_activation_gradients = _multiply(
        xp,
        products.GATE_BACKWARD,
        layer,
        {"a": cotangent[None], "b": layer.w_out, **saved, "weights": weights, **routed, "slots": slots},
        gathered="a",
        transpose_b=not options.transpose_out,
        activation=options.activation,
        is_pair=layer.up is not None,
        layout=options.layout,
    )

    def matrix_gradient(tokens: Tensor, rows: Tensor, tokens_first: bool) -> Tensor:
        a, b = (tokens[None], rows) if tokens_first else (rows, tokens[None])
        inputs = {"a": a, "b": b, "order": maps.order, **routed}
        return _multiply(xp, products.WEIGHT_GRADIENT, layer, inputs, gathered="a" if tokens_first else "b")[0]

    if "weights" in wanted:
        of_slots = weight_gradient_sums.sum(-1)
        sums = total([xp.take(of_slots, part.slots, 0) if part else of_slots, *(x.sum(-1) for x in partial_sums)])
        gradients["weights"] = xp.where(maps.rows >= 0, sums, 0).reshape(layer.weights.shape)
    if "w_out" in wanted:
        gradients["w_out"] = matrix_gradient(cotangent, weighted_activations, "w_out" in options.transposed_gradients)
    for name, bias, rows in zip(("w_in", "up"), ("b_in", "b_up"), pre_activation_gradients, strict=False):
        if name in wanted:
            gradients[name] = matrix_gradient(layer.x, rows, name not in options.transposed_gradients)
        if bias in wanted:
            (gradients[bias],) = xp.launch(BIAS_GRADIENT, [rows, maps.tables], None)
    if "x" in wanted:
        gradients["x"] = _tokens_gradient(xp, layer, maps, pre_activation_gradients, not options.transpose_in)
    return {name: gradients[name] for name in wanted}


def backward(xp: Backend, x: AnyOperands, options: AnyOptions, part: Pass | None = None) -> Results:
    layer, layout = padding.for_kernels(xp, x, options)
    cotangent = xp.dense(padding.with_zeros(xp, xp.cast(x.out_cotangent, dtypes.of(x.x))))
    residuals = [xp.dense(padding.with_repeats(xp, each)) for each in (x.gate_value, x.up_value) if each is not None]
    padded_options = options._replace(layout=layout, wanted=padding.wanted_of_padded(x, options))
    padded = _padded_gradients(xp, layer, padded_options, cotangent, residuals, part)
    gradients = padding.unpadded(xp, x, options, padded)
    return [gradients.get(name) for name in DERIVATIVE.differentiable]


def _refusal(types: Operands, groups: Extent, entries: Extent) -> str | None:
    names = [dtypes.of(array) for array in (types.x, types.w_in, types.w_out)]
    if len(set(names)) > 1 or names[0] not in padding.KERNEL_DTYPES:
        return "the kernels take x, w_in and w_out all in bfloat16 or all in float16, and these are " + ", ".join(names)
    if not all(isinstance(size, int) for size in (groups, types.experts.shape[-1], *types.w_out.shape[-2:])):
        return "a size other than the number of tokens is symbolic"
    if groups > routing.MAX_EXPERTS:
        return f"the kernels serve up to {routing.MAX_EXPERTS} experts in all members of a batch, and here are {groups}"
    if isinstance(entries, int) and (entries >= _MAX_ENTRIES or entries * types.x.shape[-1] >= _MAX_ELEMENTS):
        return f"tokens * k must be under 2**30 and tokens * k * d under 2**35, and tokens * k is {entries}"
    return None


def planner(operation: Operation, launch: FlatStep, forward: FlatStep | None = None) -> Planner:
    """The planner of an operation, given the functions that `flat.on_flat_layer` takes."""

    def plan(types: Operands, options: Options, devices: int) -> Plan | str:
        tokens, batch_shape = flat.Flattening.of(operation, types, options)
        groups, entries = math.prod(batch_shape) * types.w_out.shape[-3], math.prod(tokens) * types.experts.shape[-1]
        if reason := quantized.refusal(types, options, operation) or _refusal(types, groups, entries):
            return reason
        is_padded = any(size % padding.ALIGNMENT for size in types.w_out.shape[-2:])
        matrices = {name: array for name, array in flat.of_experts(types).items() if name in MATRICES}
        copies = [f"{name} (padded)" for name in matrices if is_padded]
        copies += [f"{name} (broadcast)" for name, array in matrices.items() if array.shape[:-3] != batch_shape]
        return Plan(lambda xp, x: flat.on_flat_layer(operation, launch, forward)(xp, x, options), copies)

    return plan


def plan_backward(types: AnyOperands, options: AnyOptions, devices: int) -> Plan | str:
    if types.gate_value_cotangent or types.up_value_cotangent:
        return "no kernel takes cotangents of the pre-activations"
    return planner(DERIVATIVE.vjp, backward, forward_with_residuals)(types, options, devices)
