"""moe as launches, on a flat layer. An entry is one of a token's k choices, and a row its place once sorted.

    forward:   experts --ROUTE--> maps;  x --UP--> activation --DOWN--> a result for each row --COMBINE--> y
    backward:  experts --ROUTE--> maps;  y's cotangent --GATE_BACKWARD--> the pre-activations' and weights' gradients
               those --DOWN--> --COMBINE--> x's gradient;  two or three WEIGHT_GRADIENT --> the matrices' gradients

No gathered copy of x or of the cotangent is written: the products gather rows as they load them. The backward pass
routes again, which takes under a hundredth of its time, so it needs only the operands and the pre-activations.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

from jax_kernels.kernels.moe.planning import products, routing
from jax_kernels.kernels.moe.planning.routing import Maps
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands as AnyOperands
from jax_kernels.operations.core.operation import Operation, Results, Step
from jax_kernels.operations.core.operation import Options as AnyOptions
from jax_kernels.operations.core.rules import (
    Plan,
    Planner,
)
from jax_kernels.operations.moe import flat
from jax_kernels.operations.moe.definition import DERIVATIVE, MATRICES, Operands, Options
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor
from jax_kernels.runtime.tunable import Tunable

ALIGNMENT = 8  # of d and n
# Entries and vectors are counted in 32 bits, with room to spare.
_MAX_ENTRIES, _MAX_ELEMENTS = 1 << 30, 1 << 35
_KERNEL_DTYPES = ("bfloat16", "float16")


def _padded(xp: Backend, x: Tensor) -> Tensor:
    """Pads rows to whole vectors. A stack of matrices gets as many rows as it would have if it were transposed."""
    rows, columns = -x.shape[-2] % ALIGNMENT if len(x.shape) > 2 else 0, -x.shape[-1] % ALIGNMENT
    return xp.pad(x, rows, columns) if rows or columns else x


def _width(x: Operands, options: Options) -> Extent:
    """The width of an expert, n."""
    return x.w_out.shape[2 if options.transpose_out else 1]


def readable_weights(xp: Backend, weights: Tensor) -> Tensor:
    """The routing weights, in a dtype that the kernels read."""
    return weights if dtypes.of(weights) in _KERNEL_DTYPES else xp.cast(weights, "float32")


def _for_kernels(xp: Backend, x: Operands, options: Options) -> Operands:
    """A flat layer in the sizes and dtypes that the kernels take. Zeros in the matrices change no result."""
    first = [x.w_in] if x.up is None else [x.w_in, x.up]
    if x.up is None and _width(x, options) % ALIGNMENT:
        first = list(flat.halves(x.w_in, options.transpose_in))
    tokens, w_out, w_in, *up = (_padded(xp, each) for each in (x.x, x.w_out, *first))
    return Operands(
        *(xp.dense(each) for each in (tokens, w_in, w_out, x.experts, readable_weights(xp, x.weights), *up))
    )


def _multiply(
    xp: Backend, tunable: Tunable[Any], layer: Operands, inputs: Mapping[str, Tensor], **options: Any
) -> Results:
    """Launches one of the layer's products, on those of the inputs that are not None."""
    given = {name: x for name, x in inputs.items() if x is not None}
    return xp.launch(tunable, list(given.values()), products.Options(tuple(given), layer.experts.shape[1], **options))


def route(xp: Backend, layer: Operands, *, ranks_experts: bool = False) -> Maps:
    options = routing.RouteOptions(layer.w_out.shape[0], ranks_experts)
    return Maps(*xp.launch(routing.ROUTE, [layer.experts.reshape(-1)], options))


def combine(xp: Backend, layer: Operands, maps: Maps, terms: Tensor, weights: Tensor | None, dtype: str) -> Tensor:
    """Sums each token's rows of the terms, times their weights if there are any."""
    inputs = [terms, maps.rows.reshape(layer.experts.shape), *([] if weights is None else [weights])]
    return xp.launch(routing.COMBINE, inputs, routing.CombineOptions(dtype))[0]


def forward(xp: Backend, x: Operands, options: Options, *, saves_pre_activations: bool = False) -> Results:
    layer = _for_kernels(xp, x, options)
    maps = route(xp, layer)
    activated, *pre_activations = _multiply(
        xp,
        products.UP,
        layer,
        {"a": layer.x[None], "b": layer.w_in, "second_b": layer.up, "entries": maps.entries, "tables": maps.tables},
        gathered="a",
        transpose_b=options.transpose_in,
        activation=options.activation,
        is_pair=layer.up is not None,
        saves_pre_activations=saves_pre_activations,
    )
    inputs = {"a": activated, "b": layer.w_out, "tables": maps.tables}
    (terms,) = _multiply(xp, products.DOWN, layer, inputs, transpose_b=options.transpose_out)
    out = combine(xp, layer, maps, terms, layer.weights, options.out_dtype)
    return [out[:, : x.x.shape[1]], *(each[:, : _width(x, options)] for each in pre_activations)]


forward_with_residuals = functools.partial(forward, saves_pre_activations=True)


def _padded_gradients(
    xp: Backend, layer: Operands, options: AnyOptions, cotangent: Tensor, residuals: Results, wanted: Collection[str]
) -> dict[str, Tensor]:
    """Gives the gradients of some of a padded layer's arrays. That of the routing weights is float32."""
    maps, found, (gate, up) = route(xp, layer, ranks_experts=True), {}, residuals
    sorting = {"entries": maps.entries, "tables": maps.tables}
    weighted, sums, *of_products = _multiply(
        xp,
        products.GATE_BACKWARD,
        layer,
        {"a": cotangent[None], "b": layer.w_out, "gate": gate, "up": up, "weights": layer.weights, **sorting},
        gathered="a",
        transpose_b=not options.transpose_out,
        activation=options.activation,
        is_pair=layer.up is not None,
    )

    def matrix_gradient(tokens: Tensor, rows: Tensor, tokens_first: bool) -> Tensor:
        a, b = (tokens[None], rows) if tokens_first else (rows, tokens[None])
        inputs = {"a": a, "b": b, "order": maps.order, **sorting}
        return _multiply(xp, products.WEIGHT_GRADIENT, layer, inputs, gathered="a" if tokens_first else "b")[0]

    if "weights" in wanted:
        found["weights"] = xp.where(maps.rows >= 0, sums.sum(-1), 0).reshape(layer.weights.shape)
    if "w_out" in wanted:
        found["w_out"] = matrix_gradient(cotangent, weighted, "w_out" in options.transposed_gradients)
    for name, rows in zip(("w_in", "up"), of_products, strict=False):
        if name in wanted:
            found[name] = matrix_gradient(layer.x, rows, name not in options.transposed_gradients)
    if "x" in wanted:
        second = {} if layer.up is None else {"second_a": of_products[1], "second_b": layer.up}
        inputs = {"a": of_products[0], "b": layer.w_in, "tables": maps.tables, **second}
        (terms,) = _multiply(xp, products.DOWN, layer, inputs, transpose_b=not options.transpose_in)
        found["x"] = combine(xp, layer, maps, terms, None, dtypes.of(layer.x))
    return found


def backward(xp: Backend, x: AnyOperands, options: AnyOptions) -> Results:
    """The VJP. One `w_in` whose halves had to be padded apart gets its gradient in two pieces, which are joined."""
    layer, (d, n) = _for_kernels(xp, x, options), (x.x.shape[1], x.gate_value.shape[1])
    is_split = x.up is None and layer.up is not None and "w_in" in options.wanted
    cotangent = xp.cast(x.out_cotangent, dtypes.of(x.x))
    cotangent, *residuals = (xp.dense(_padded(xp, each)) for each in (cotangent, x.gate_value, x.up_value))
    wanted = (*options.wanted, "up") if is_split else options.wanted
    found = _padded_gradients(xp, layer, options, cotangent, residuals, wanted)
    for name in found.keys() & MATRICES:
        rows, columns = (n, d) if name == "w_out" else (d, 2 * n if layer.up is None else n)
        is_transposed = name in options.transposed_gradients
        found[name] = found[name][:, :columns, :rows] if is_transposed else found[name][:, :rows, :columns]
    if "x" in found:
        found["x"] = found["x"][:, :d]
    if is_split:
        axis = -2 if "w_in" in options.transposed_gradients else -1
        found["w_in"] = xp.concatenate([found["w_in"], found.pop("up")], axis)
    return [found.get(name) for name in DERIVATIVE.differentiable]


def _refusal(types: Operands, groups: Extent, entries: Extent) -> str | None:
    given = [dtypes.of(each) for each in (types.x, types.w_in, types.w_out)]
    if len(set(given)) > 1 or given[0] not in _KERNEL_DTYPES:
        return "the kernels take x, w_in and w_out all in bfloat16 or all in float16, and these are " + ", ".join(given)
    if not all(isinstance(size, int) for size in (groups, types.experts.shape[-1], *types.w_out.shape[-2:])):
        return "a size other than the number of tokens is symbolic"
    if groups > routing.MAX_EXPERTS:
        return f"the kernels serve up to {routing.MAX_EXPERTS} experts in all members of a batch, and here are {groups}"
    if isinstance(entries, int) and (entries >= _MAX_ENTRIES or entries * types.x.shape[-1] >= _MAX_ELEMENTS):
        return f"tokens * k must be under 2**30 and tokens * k * d under 2**35, and tokens * k is {entries}"
    return None


def planner(operation: Operation, launch: Step) -> Planner:
    """The planner of an operation whose launches a function makes on a flat layer."""

    def plan(types: Operands, options: Options, devices: int) -> Plan | str:
        tokens, members = flat.Flattening.of(operation, types, options)
        groups, entries = math.prod(members) * types.w_out.shape[-3], math.prod(tokens) * types.experts.shape[-1]
        if reason := _refusal(types, groups, entries):
            return reason
        is_padded, matrices = any(size % ALIGNMENT for size in types.w_out.shape[-2:]), flat.matrices(types)
        copies = [f"{name} (padded)" for name in matrices if is_padded]
        copies += [f"{name} (broadcast)" for name, each in matrices.items() if each.shape[:-3] != members]
        return Plan(lambda xp, x: flat.on_flat_layer(operation, launch)(xp, x, options), copies)

    return plan


def plan_backward(types: AnyOperands, options: AnyOptions, devices: int) -> Plan | str:
    if types.gate_value_cotangent or types.up_value_cotangent:
        return "no kernel takes cotangents of the pre-activations"
    return planner(DERIVATIVE.vjp, backward)(types, options, devices)
