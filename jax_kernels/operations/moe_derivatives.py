"""The derivative of moe, as three operations that no public function calls by name.

Where a derivative will be taken, SAVING stands in for moe, and also gives each entry's two pre-activations in x's
dtype. They are all that the backward pass keeps beside the operands, and are undefined where an expert does not exist.
GRADIENTS is that pass. JAX reaches it by transposing TANGENT.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jax_kernels.kernels.moe import plan as kernels
from jax_kernels.kernels.moe.plan import Layer
from jax_kernels.operations import moe_layout, moe_plain
from jax_kernels.operations.moe_layout import MATRICES, Options, for_kernels, layer_of, on_flat_layer, padded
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
from jax_kernels.runtime.backend import Backend, Shard, Tensor

_DIFFERENTIABLE = ("x", "w_in", "w_out", "weights", "up")
_SAVED = {"gate_value": "pre", "up_value": "pre"}


class Moving(NamedTuple):
    """A layer, its pre-activations, and those of its tangents that are not zero."""

    x: Tensor
    w_in: Tensor
    w_out: Tensor
    experts: Tensor
    weights: Tensor
    gate_value: Tensor
    up_value: Tensor
    up: Tensor = None
    x_dot: Tensor = None
    w_in_dot: Tensor = None
    w_out_dot: Tensor = None
    weights_dot: Tensor = None
    up_dot: Tensor = None


class Pulled(NamedTuple):
    """A layer, its pre-activations, and its result's cotangent."""

    x: Tensor
    w_in: Tensor
    w_out: Tensor
    experts: Tensor
    weights: Tensor
    gate_value: Tensor
    up_value: Tensor
    cotangent: Tensor
    up: Tensor = None
    # Only a second derivative gives the pre-activations cotangents of their own.
    of_gate: Tensor = None
    of_up: Tensor = None


def launch_forward(xp: Backend, x: Layer, options: Options, saves: bool = False) -> Results:
    out, *saved = kernels.forward(xp, for_kernels(xp, x, options), options.form, options.out_dtype, saves)
    return [out[:, : x.x.shape[1]], *(each[:, : x.w_out.shape[1 + options.transpose_out]] for each in saved)]


def _launch_backward(xp: Backend, x: Pulled, options: Options) -> Results:
    layer, wanted = for_kernels(xp, x, options), set(options.wanted.split())
    is_split = x.up is None and layer.up is not None and "w_in" in wanted
    cotangent, *saved = (xp.dense(padded(xp, each)) for each in (x.cotangent, x.gate_value, x.up_value))
    flips = options.flips_in, options.flips_out
    found = kernels.backward(xp, layer, options.form, cotangent, saved, wanted | {"up"} if is_split else wanted, flips)
    d, n = x.x.shape[1], x.gate_value.shape[1]
    first = (d, n if layer.up is not None else 2 * n)[:: -1 if options.flips_in else 1]
    for name in found.keys() & MATRICES:
        rows, columns = first if name != "w_out" else (d, n) if options.flips_out else (n, d)
        found[name] = found[name][:, :rows, :columns]
    found |= {"x": found["x"][:, :d]} if "x" in found else {}
    if is_split:
        found["w_in"] = xp.concatenate([found["w_in"], found.pop("up")], -1 - options.flips_in)
    return list(map(found.get, _DIFFERENTIABLE))


def _gradients_axes(x: Pulled, options: Options) -> str:
    """A gradient that is not wanted is empty."""
    own = moe_layout.labels(x, options)
    for name, flips in zip(MATRICES, (options.flips_in, options.flips_out, options.flips_in), strict=True):
        experts, rows, columns = own[name].split()
        own[name] = f"{experts} {columns} {rows}" if flips else own[name]
    results = [own[name] if name in options.wanted.split() else "0" for name in _DIFFERENTIABLE]
    return moe_layout.axes(x, options, _SAVED | {"cotangent": "x", "of_gate": "pre", "of_up": "pre"}, results)


def _plan_gradients(types: Pulled, options: Options, devices: int) -> Plan | str:
    if types.of_gate or types.of_up:
        return "no kernel takes cotangents of the pre-activations"
    return moe_layout.plan(GRADIENTS, _launch_backward, types, options)


def gradients(
    xp: Backend, x: Layer, options: Options, saved: Results, cotangents: Results, wanted: Collection[str]
) -> Gradients:
    """From the cotangents of SAVING's results. Batch axes that share their matrices are summed as tokens are."""
    rank, (g, *others) = len(x.w_out.shape) - 3, cotangents
    matrices = moe_layout.matrices(x)
    kept = varying(matrices.values(), rank)
    shared = {name: without_ones(w, kept, rank) for name, w in matrices.items()}
    g = xp.zeros(x.x.shape, dtypes.of(x.x)) if g is None else xp.cast(g, dtypes.of(x.x))
    own = dict(zip((*_SAVED, "cotangent", "of_gate", "of_up"), (*saved, g, *others), strict=False))
    is_viewed = {name: xp.is_transposed(matrices["w_out" if name == "w_out" else "w_in"]) for name in matrices}
    options = options._replace(
        wanted=" ".join(wanted),
        summed=rank - kept,
        flips_in=options.transpose_in != is_viewed["w_in"],
        flips_out=options.transpose_out != is_viewed["w_out"],
    )
    found = dict(zip(_DIFFERENTIABLE, xp.call(GRADIENTS, Pulled(**x._asdict() | shared | own), options), strict=True))
    for name in matrices.keys() & wanted:
        gradient = with_ones(found[name], kept, rank)
        found[name] = gradient.mT if is_viewed[name] else gradient
    return found


def tangent(xp: Backend, x: Layer, options: Options, dots: Layer) -> tuple[Results, Results]:
    out, gate, up = xp.call(SAVING, x, options)
    moved = {f"{name}_dot": getattr(dots, name) for name in _DIFFERENTIABLE}
    return [out], xp.call(TANGENT, Moving(**x._asdict(), gate_value=gate, up_value=up, **moved), options)


def _tangent_backward(xp: Backend, x: Moving, options: Options, pullback: Pullback) -> Gradients:
    wanted = [name.removesuffix("_dot") for name in pullback.wanted]
    found = gradients(xp, layer_of(x), options, (x.gate_value, x.up_value), pullback.cotangents, wanted)
    return {f"{name}_dot": found[name] for name in wanted}


def _with_own_experts(shard: Shard, part: Any) -> Any:
    if shard.count("e") == 1:
        return part
    return part._replace(experts=part.experts - shard.index("e") * part.w_out.shape[-3])


def merge_forward(operation: Operation, xp: Backend, shard: Shard, part: Layer, options: Options) -> Results:
    """A device that has some of the experts, or some of their width, gives its share of each token's sum."""
    if shard.count("e") * shard.count("n") == 1:
        return xp.call(operation, part, options)
    part, wide = _with_own_experts(shard, part), dtypes.common(options.out_dtype, "float32")
    share, *saved = xp.call(operation, part, options._replace(out_dtype=wide))
    is_own = ((part.experts >= 0) & (part.experts < part.w_out.shape[-3]))[..., None]
    out, *saved = operation.added_up(shard, part, options, [share, *(xp.where(is_own, x, 0) for x in saved)])
    return [xp.cast(out, options.out_dtype), *saved]


def _merge_gradients(xp: Backend, shard: Shard, part: Pulled, options: Options) -> Results:
    """With the experts split, a device computes its own pre-activations again. XLA then drops their sum in SAVING."""
    if shard.count("e") > 1:
        part = _with_own_experts(shard, part)
        _, gate, up = xp.call(SAVING, layer_of(part), options._replace(wanted=""))
        part = part._replace(gate_value=gate, up_value=up)
    return GRADIENTS.added_up(shard, part, options, xp.call(GRADIENTS, part, options))


def transposes(*suffixes: str) -> Mapping[str, tuple[str, ...]]:
    named = {"transpose_in": ("w_in", "up"), "transpose_out": ("w_out",)}
    return {flag: tuple(name + suffix for suffix in ("", *suffixes) for name in names) for flag, names in named.items()}


def _fusion(name: str, plain: Callable[[Backend, Any, Options], Results], **fields: Any) -> Operation:
    defaults: dict[str, Any] = {"transposes": transposes(), "work": moe_layout.work, "backward": None, "saves": ()}
    operation: Operation = Operation(
        name=name,
        options=Options,
        check=lambda xp, x, options: options,
        separable=lambda x, options: moe_layout.labels(x, options)["x"].removesuffix("d"),
        unfused=lambda *given: on_flat_layer(operation, plain, *given),
        **defaults | fields,
    )
    return operation


SAVING: Operation = _fusion(
    "moe_saving",
    functools.partial(moe_plain.forward, saves=True),
    operands=Layer,
    axes=lambda x, options: moe_layout.axes(x, options, {}, ("x", "pre", "pre")),
    dtypes=lambda x, options: [options.out_dtype, dtypes.of(x.x), dtypes.of(x.x)],
    plan=lambda types, options, _: moe_layout.plan(
        SAVING, functools.partial(launch_forward, saves=True), types, options
    ),
    split=moe_layout.split,
    merge=lambda *given: merge_forward(SAVING, *given),
    backward=lambda xp, x, options, asked: gradients(xp, x, options, asked.results[1:], asked.cotangents, asked.wanted),
    saves=(*Layer._fields, 1, 2),
)
TANGENT = _fusion(
    "moe_tangent",
    moe_plain.tangent,
    operands=Moving,
    axes=lambda x, options: moe_layout.axes(x, options, _SAVED | {f"{n}_dot": n for n in _DIFFERENTIABLE}, ["x"]),
    transposes=transposes("_dot"),
    dtypes=lambda x, options: [options.out_dtype],
    plan=lambda types, options, devices: "no kernel fuses a tangent",
    outruns_plain=lambda x: False,
    backward=_tangent_backward,
)
GRADIENTS: Operation = _fusion(
    "moe_gradients",
    lambda *given: list(map(moe_plain.gradients(*given).get, _DIFFERENTIABLE)),
    operands=Pulled,
    axes=_gradients_axes,
    dtypes=lambda x, options: [dtypes.of(each) for each in (x.x, x.w_in, x.w_out, x.weights, x.w_in)],
    plan=_plan_gradients,
    split=moe_layout.split,
    merge=_merge_gradients,
    work=lambda x, sizes: 2 * moe_layout.work(x, sizes),
)
