"""A mixture-of-experts layer as launches. An entry is one of a token's k choices, and a row its place once sorted.

    forward:   experts --ROUTE--> maps;  x --UP--> activation --DOWN--> a result for each row --COMBINE--> y
    backward:  experts --ROUTE--> maps;  y's cotangent --GATES--> the gradients of the pre-activations and weights
               those --DOWN--> --COMBINE--> x's gradient;  two or three MATRICES --> the matrices' gradients

No gathered copy of x or of the cotangent is written: the products gather rows as they load them. The backward pass
routes again, which takes under a hundredth of its time, so it needs only the operands and the pre-activations.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jax_kernels.kernels.moe.planning import products, routing
from jax_kernels.kernels.moe.planning.routing import Maps
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Tensor
from jax_kernels.runtime.tunable import Array, Call, Tunable

ALIGNMENT = 8  # of d and n
# Entries and vectors are counted in 32 bits, with room to spare.
MAX_ENTRIES, MAX_ELEMENTS = 1 << 30, 1 << 35


class Layer(NamedTuple):
    """The kernels take it in these shapes, with no batch axes."""

    x: Tensor  # [tokens, d]
    w_in: Tensor  # [groups, d, 2n], or the gate's [groups, d, n]
    w_out: Tensor  # [groups, n, d]
    experts: Tensor  # [tokens, k]
    weights: Tensor
    up: Tensor = None


@dataclasses.dataclass(frozen=True)
class Form:
    activation: str | None
    transpose_in: bool  # whether the last two axes of `w_in` and `up` are swapped
    transpose_out: bool


def _inputs(**named: Tensor) -> dict[str, Tensor]:
    return {name: x for name, x in named.items() if x is not None}


def _launch(
    xp: Backend, tunable: Tunable[Any], layer: Layer, inputs: dict[str, Tensor], **options: Any
) -> Sequence[Tensor]:
    own = products.Options(tuple(inputs), layer.experts.shape[1], **options)
    return xp.launch(tunable, list(inputs.values()), own)


def _route(xp: Backend, layer: Layer, *, orders: bool = False) -> Maps:
    options = routing.RouteOptions(layer.w_out.shape[0], orders)
    return Maps(*xp.launch(routing.ROUTE, [layer.experts.reshape(-1)], options))


def first_call(experts: Array, groups: int, *, is_backward: bool) -> Call:
    return Call((experts,), routing.RouteOptions(groups, orders=is_backward))


def _combined(xp: Backend, layer: Layer, maps: Maps, terms: Tensor, weights: Sequence[Tensor], dtype: str) -> Tensor:
    inputs = [terms, maps.rows.reshape(layer.experts.shape), *weights]
    return xp.launch(routing.COMBINE, inputs, routing.CombineOptions(dtype))[0]


def forward(xp: Backend, layer: Layer, form: Form, out_dtype: str, saves: bool) -> list[Tensor]:
    """The result and, if it saves them, the gate and up. Those are undefined where an expert does not exist."""
    maps, is_pair = _route(xp, layer), layer.up is not None
    inputs = _inputs(a=layer.x[None], b=layer.w_in, second_b=layer.up, entries=maps.entries, tables=maps.tables)
    options = {"transpose_b": form.transpose_in, "activation": form.activation, "is_pair": is_pair, "saves": saves}
    activated, *saved = _launch(xp, products.UP, layer, inputs, gathered="a", **options)
    inputs = _inputs(a=activated, b=layer.w_out, tables=maps.tables)
    (terms,) = _launch(xp, products.DOWN, layer, inputs, transpose_b=form.transpose_out)
    return [_combined(xp, layer, maps, terms, [layer.weights], out_dtype), *saved]


def around(xp: Backend, layer: Layer, products: Callable[[Tensor, Tensor], Tensor], out_dtype: str) -> Tensor:
    """The layer with other products, which take a gathered copy of x, [1, entries, d], and the routing's tables."""
    maps = _route(xp, layer)
    tokens = (maps.entries // layer.experts.shape[1]).clip(0, layer.x.shape[0] - 1)  # Rows of no expert hold anything.
    rows = xp.take(layer.x, xp.cast(tokens, "int64")[:, None], 0)
    return _combined(xp, layer, maps, products(rows[None], maps.tables), [layer.weights], out_dtype)


def backward(
    xp: Backend,
    layer: Layer,
    form: Form,
    cotangent: Tensor,
    saved: Sequence[Tensor],
    wanted: Collection[str],
    flips: tuple[bool, bool],
) -> dict[str, Tensor]:
    """The gradients of some of the layer's arrays. That of the weights is float32.

    `flips` says whether those of the first matrices and of the second are to be transposed.
    """
    maps, found = _route(xp, layer, orders=True), {}
    shared = {"entries": maps.entries, "tables": maps.tables}
    inputs = _inputs(a=cotangent[None], b=layer.w_out, gate=saved[0], up=saved[1], weights=layer.weights, **shared)
    options = {"transpose_b": not form.transpose_out, "activation": form.activation, "is_pair": layer.up is not None}
    weighted, sums, *of_pre = _launch(xp, products.GATES, layer, inputs, gathered="a", **options)

    def outer(tokens: Tensor, rows: Tensor, tokens_first: bool) -> Tensor:
        a, b = (tokens[None], rows) if tokens_first else (rows, tokens[None])
        inputs = _inputs(a=a, b=b, order=maps.order, **shared)
        return _launch(xp, products.MATRICES, layer, inputs, gathered="a" if tokens_first else "b")[0]

    if "weights" in wanted:
        found["weights"] = xp.where(maps.rows >= 0, sums.sum(-1), 0).reshape(layer.weights.shape)
    if "w_out" in wanted:
        found["w_out"] = outer(cotangent, weighted, flips[1])
    for name, rows in zip(("w_in", "up"), of_pre, strict=False):
        found |= {name: outer(layer.x, rows, not flips[0])} if name in wanted else {}
    if "x" in wanted:
        second = {"second_a": of_pre[1], "second_b": layer.up} if layer.up is not None else {}
        inputs = _inputs(a=of_pre[0], b=layer.w_in, tables=maps.tables, **second)
        (terms,) = _launch(xp, products.DOWN, layer, inputs, transpose_b=not form.transpose_in)
        found["x"] = _combined(xp, layer, maps, terms, [], dtypes.of(layer.x))
    return found
