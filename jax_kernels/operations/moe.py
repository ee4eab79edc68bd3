"""moe: for each token, the weighted sum of its experts' gated layers.

moe_layout.py has its axes, moe_plain.py its plain version, and moe_derivatives.py its derivative.
"""

import math
from collections.abc import Sequence

from jax_kernels.kernels.moe.plan import Layer
from jax_kernels.operations import checks, moe_derivatives, moe_layout, moe_plain
from jax_kernels.operations.moe_layout import Options
from jax_kernels.operations.operation import Gradients, Operation, Pullback, Results
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Tensor


def gate_and_up(w_in: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """`w_in` as two operands, of which the second is None if one array holds both."""
    if not isinstance(w_in, tuple | list):
        return w_in, None
    if len(w_in) != 2 or w_in[1] is None:
        raise ValueError(f"w_in must be one array or a pair of arrays (gate, up), got {len(w_in)} items")
    return w_in


def _check_matrices(x: Layer, transposed: bool) -> None:
    d, step, shape = x.x.shape[-1], -1 if transposed else 1, tuple(x.w_out.shape)
    if len(shape) != 3 or shape[1:][::step][1] != d:
        form = "[E, d, n] with transpose_w" if transposed else "[E, n, d]"
        raise ValueError(f"w_out must be {form}, where x has d = {d}, got shape {shape}")
    n, width = shape[1:][::step][0], "2n" if x.up is None else "n"
    wanted = (shape[0], *(d, 2 * n if x.up is None else n)[::step])
    for name, w in {"w_in": x.w_in}.items() if x.up is None else {"w_in[0]": x.w_in, "w_in[1]": x.up}.items():
        if tuple(w.shape) != wanted:
            form = f"[E, {width}, d]" if transposed else f"[E, d, {width}]"
            raise ValueError(f"{name} must be {form} = {wanted}, to go with x and w_out, got shape {tuple(w.shape)}")
    if x.up is not None and x.up.dtype != x.w_in.dtype:
        raise TypeError(f"w_in[1] must have the dtype of w_in[0], {dtypes.of(x.w_in)}, got {dtypes.of(x.up)}")


def _check(xp: Backend, x: Layer, activation: object, transpose_w: bool) -> Options:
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
    _check_matrices(x, transposed)
    checks.countable(xp, math.prod(x.experts.shape), "entries in experts, which is tokens times k")
    return Options(dtypes.of(x.x), checks.activation(activation), transposed, transposed)


def _arrange(xp: Backend, operation: Operation, x: Layer, options: Options) -> Results:
    x = x._replace(experts=xp.cast(x.experts, "int64" if dtypes.bits(dtypes.of(x.experts)) == 64 else "int32"))
    if len(x.x.shape) > 1:
        return xp.call(operation, x, options)
    one = x._replace(x=x.x[None], experts=x.experts[None], weights=x.weights[None])
    return [xp.call(operation, one, options)[0].squeeze(0)]


def plain(xp: Backend, x: Layer, options: Options) -> Results:
    return moe_layout.on_flat_layer(MOE, moe_plain.forward, xp, x, options)


def _backward(xp: Backend, x: Layer, options: Options, pullback: Pullback) -> Gradients:
    """Nothing was saved, as in an exported program, so the pre-activations are computed again."""
    _, *saved = xp.call(moe_derivatives.SAVING, x, options)
    return moe_derivatives.gradients(xp, x, options, saved, pullback.cotangents, pullback.wanted)


MOE: Operation = Operation(
    name="moe",
    operands=Layer,
    options=Options,
    arguments=("x", "w_in", "w_out", "experts", "weights", "w_in[1]"),
    check=_check,
    indices=("experts",),
    arrange=_arrange,
    axes=lambda x, options: moe_layout.axes(x, options, {}, ["x"]),
    transposes=moe_derivatives.transposes(),
    dtypes=lambda x, options: [options.out_dtype],
    plan=lambda types, options, devices: moe_layout.plan(MOE, moe_derivatives.launch_forward, types, options),
    split=moe_layout.split,
    merge=lambda *given: moe_derivatives.merge_forward(MOE, *given),
    separable=lambda x, options: "m" if x.up is None else "m n",
    work=moe_layout.work,
    tangent=moe_derivatives.tangent,
    backward=_backward,
    saves=Layer._fields,
)
