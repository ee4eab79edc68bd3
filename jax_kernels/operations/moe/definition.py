"""The operands, options, checks and axes of moe. An entry is one of a token's k choices.

Where a derivative will be taken, FORWARD stands in for moe, and also gives each entry's pre-activations in x's
dtype. They are all that the backward pass keeps beside the operands, and are undefined where an expert does not exist.
Up's are empty in a layer that has no gate. With a `capacity`, they have a row for each slot instead (passes.py).
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_kernels.operations.activation import functions
from jax_kernels.operations.core import checks
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import FusedDerivative
from jax_kernels.operations.core.operation import Operation, Results, present
from jax_kernels.operations.moe import layouts, plain
from jax_kernels.operations.quantized import fp8_activations
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor, is_empty

MATRICES = ("w_in", "w_out", "up")
BIASES = ("b_in", "b_out", "b_up")
PRE_ACTIVATIONS = ("gate_value", "up_value")
_OF_TOKENS = ("x", "experts", "weights")


class Operands(NamedTuple):
    x: Tensor
    w_in: Tensor  # the gate's matrices, and up's among them unless `up` is given or the layer has no gate
    w_out: Tensor
    experts: Tensor
    weights: Tensor
    up: Tensor = None
    b_in: Tensor = None  # an entry for each column of `w_in`
    b_out: Tensor = None
    b_up: Tensor = None  # an entry for each column of `up`


class Options(NamedTuple):
    out_dtype: str
    activation: str | None = "silu"
    transpose_in: bool = False
    transpose_out: bool = False
    precision: Any = None  # JAX's
    layout: str = "halves"
    compute_dtype: str | None = None  # what each product's activations are rounded to (quantized/fp8_activations.py)
    capacity: int | None = None  # JAX's: how many entries the scratch has room for, which is more than k (passes.py)


def gate_and_up(given: Tensor | Sequence[Tensor], name: str) -> Sequence[Tensor]:
    """The public function's `w_in` or `b_in` as two operands, of which the second is None unless it is a pair."""
    if not isinstance(given, tuple | list):
        return given, None
    if len(given) != 2 or given[0] is None or given[1] is None:
        raise ValueError(f"{name} must be one array or a pair of arrays (gate, up), got {len(given)} items")
    return given


def check_gating(gating: object, layout: object) -> None:
    if gating is not None and layout == "ungated":
        raise ValueError(
            "gating needs a gate and up, and with layout='ungated' there is one product. Pass an activation"
        )


def _check_layout(x: Operands, layout: object) -> str:
    if not isinstance(layout, str) or layout not in layouts.LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(layouts.LAYOUTS)}, got {layout!r}")
    if x.up is not None and layout != "halves":
        raise ValueError(f"w_in is a pair (gate, up), whose layout is always 'halves', got {layout!r}")
    return layout


def _check_matrices(x: Operands, transposed: bool, layout: str) -> None:
    d, shape = x.x.shape[-1], tuple(x.w_out.shape)
    if len(shape) != 3 or shape[1 if transposed else 2] != d:
        form = "[E, d, n] with transpose_w" if transposed else "[E, n, d]"
        raise ValueError(f"w_out must be {form}, where x has d = {d}, got shape {shape}")
    n = shape[2 if transposed else 1]
    if layout == "ungated":
        columns, width, matrices = n, "n", {"w_in": x.w_in}
    elif x.up is None:
        columns, width, matrices = 2 * n, "2n", {"w_in": x.w_in}
    else:
        columns, width, matrices = n, "n", {"w_in[0]": x.w_in, "w_in[1]": x.up}
    form = f"[E, {width}, d]" if transposed else f"[E, d, {width}]"
    wanted = (shape[0], columns, d) if transposed else (shape[0], d, columns)
    for name, w in matrices.items():
        if tuple(w.shape) != wanted:
            raise ValueError(f"{name} must be {form} = {wanted}, to go with x and w_out, got shape {tuple(w.shape)}")
    if x.up is not None and x.up.dtype != x.w_in.dtype:
        raise TypeError(f"w_in[1] must have the dtype of w_in[0], {dtypes.of(x.w_in)}, got {dtypes.of(x.up)}")


def _check_biases(x: Operands, transposed: bool) -> None:
    count, columns = x.w_out.shape[0], x.w_in.shape[1 if transposed else 2]
    if x.b_up is None:
        wanted = {"b_in": (x.b_in, "an entry for each column of w_in", columns if x.up is None else 2 * columns)}
    elif x.up is None:
        raise ValueError("b_in may be a pair only if w_in is one")
    else:
        wanted = {
            "b_in[0]": (x.b_in, "an entry for each column of w_in[0]", columns),
            "b_in[1]": (x.b_up, "an entry for each column of w_in[1]", columns),
        }
    for name, (bias, meaning, size) in (wanted | {"b_out": (x.b_out, "[E, d]", x.x.shape[-1])}).items():
        if bias is not None:
            checks.floats(bias, name)
            if tuple(bias.shape) != (count, size):
                raise ValueError(f"{name} must have shape {(count, size)}, which is {meaning}, got {tuple(bias.shape)}")
    if x.b_up is not None and x.b_up.dtype != x.b_in.dtype:
        raise TypeError(f"b_in[1] must have the dtype of b_in[0], {dtypes.of(x.b_in)}, got {dtypes.of(x.b_up)}")


def _check(
    xp: Backend,
    x: Operands,
    activation: object,
    layout: object,
    transpose_w: bool,
    out_dtype: str | None,
    compute_dtype: str | None,
) -> Options:
    transposed, tokens = checks.flag(transpose_w, "transpose_w"), tuple(x.x.shape[:-1])
    for name in ("x", "w_in", "w_out", "weights"):
        checks.floats(getattr(x, name), name, or_fp8=name != "x")
    checks.integers(x.experts, "experts")
    if not x.x.shape:
        raise ValueError("x must be [..., d], got a scalar")
    if not x.experts.shape or tuple(x.experts.shape[:-1]) != tokens:
        raise ValueError(
            f"experts must be [..., k] with x's leading shape {tokens}, got shape {tuple(x.experts.shape)}"
        )
    if tuple(x.weights.shape) != tuple(x.experts.shape):
        raise ValueError(
            f"weights must have the shape of experts, {tuple(x.experts.shape)}, got {tuple(x.weights.shape)}"
        )
    layout = _check_layout(x, layout)
    _check_matrices(x, transposed, layout)
    _check_biases(x, transposed)
    if out_dtype and not dtypes.is_float(out_dtype):
        raise TypeError(f"the result's dtype must be a real floating-point type, got {out_dtype}")
    checks.countable(xp, math.prod(x.experts.shape), "entries in experts, which is tokens times k")
    matrices = {"w_in": x.w_in, "w_out": x.w_out} | ({} if x.up is None else {"w_in[1]": x.up})
    options = Options(out_dtype or dtypes.of(x.x), functions.checked(activation), transposed, transposed, layout=layout)
    return options._replace(compute_dtype=fp8_activations.checked(compute_dtype, x.x, matrices))


def _with_uncompiled(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """Applies a function that has no expression between two ragged products, as the plain version does."""
    if is_empty(*(each.shape for each in present(x).values())):
        return xp.call(operation, x, options._replace(activation=None))
    rows = {name: each.reshape(-1, each.shape[-1]) for name, each in present(x).items() if name in _OF_TOKENS}
    (out,) = plain.forward(xp, x._replace(**rows), options, None)
    return [xp.cast(out, options.out_dtype).reshape(x.x.shape)]


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    x = x._replace(experts=xp.cast(x.experts, "int64" if dtypes.bits(dtypes.of(x.experts)) == 64 else "int32"))
    if x.up is not None and x.b_in is not None and x.b_up is None:
        of_gate, of_up = layouts.parted(x.b_in, "halves")
        x = x._replace(b_in=of_gate, b_up=of_up)
    if len(x.x.shape) == 1:
        one_token = x._replace(**{name: getattr(x, name)[None] for name in _OF_TOKENS})
        return [_arrange(xp, operation, one_token, options)[0].squeeze(0)]
    if isinstance(options.activation, functions.Uncompiled):
        return _with_uncompiled(xp, operation, x, options)
    return xp.call(operation, x, options)


def _width_label(x: Operands, options: Options) -> str:
    """An expert's width is never split where the gate and up lie in one matrix, so it then has another label."""
    return "h" if x.up is None and options.layout != "ungated" else "n"


def _axes(x: Operands, options: Options) -> str:
    width = _width_label(x, options)
    columns = "n" if width == "n" else "f"
    matrices = f"w_in: e d {columns}, w_out: e {width} d, up: e d {columns}"
    return f"x: m d, experts: m k, weights: m k, {matrices}, b_in: e {columns}, b_out: e d, b_up: e {columns} -> m d"


def _forward_axes(x: Operands, options: Options) -> str:
    width, rows = _width_label(x, options), "capacity" if options.capacity else "m k"
    return f"{_axes(x, options)}, {rows} {width}, {rows} {'0' if options.layout == 'ungated' else width}"


def _work(x: Operands, sizes: Mapping[str, Extent]) -> Extent:
    columns = sizes["f"] + sizes["h"] if "f" in sizes else sizes["n"] * (2 if x.up is None else 3)
    return sizes["m"] * sizes["k"] * sizes["d"] * columns


MOE = Operation(
    name="moe",
    operands=Operands,
    options=Options,
    axes=_axes,
    dtypes=lambda x, options: [options.out_dtype],
    transposes={"transpose_in": ("w_in", "up"), "transpose_out": ("w_out",)},
    arguments=("x", "w_in", "w_out", "experts", "weights", "w_in[1]", "b_in", "b_out", "b_in[1]"),
    check=_check,
    arrange=_arrange,
    typical_integers=lambda x: {"experts": range(x.w_out.shape[-3])},
    indices=("experts",),
    split=lambda options: "... n" if options.capacity else "... m e n",
    separable=lambda x, options: "m n" if _width_label(x, options) == "n" and x.b_out is None else "m",
    work=_work,
)
FORWARD = dataclasses.replace(
    MOE,
    name="moe_forward",
    part_of=MOE.name,
    results=("out", *PRE_ACTIVATIONS),
    axes=_forward_axes,
    dtypes=lambda x, options: [options.out_dtype, dtypes.of(x.x), dtypes.of(x.x)],
)
DERIVATIVE = FusedDerivative(
    primal=MOE,
    forward=FORWARD,
    residuals=PRE_ACTIVATIONS,
    checkpoint_name="moe_pre_activations",
    differentiable=("x", "w_in", "w_out", "weights", "up", *BIASES),
    weights=(*MATRICES, *BIASES),
    follows_layout=True,
)
