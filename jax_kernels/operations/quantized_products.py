"""The operations that take a Quantized, as variants (variants.py) with plans and plain versions of their own.

The plain version of a product dequantises its operands. So does the product that gives the activations' gradient,
because it contracts the weights' rows, and the kernels scale along K alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax_kernels.kernels.gemm.planning.dense import FP8
from jax_kernels.kernels.gemm.planning.preparation import Layout, Steps
from jax_kernels.kernels.moe import plan as layer_kernels
from jax_kernels.kernels.quantized.planning import tunables as kernel
from jax_kernels.operations import (
    matmul,
    moe,
    moe_derivatives,
    moe_layout,
    quantized,
    ragged_dot,
    search_derivatives,
    variants,
)
from jax_kernels.operations.gated_matmul import GATED_MATMUL
from jax_kernels.operations.knn import KNN
from jax_kernels.operations.matmul import MATMUL
from jax_kernels.operations.matmul_top_k import MATMUL_TOP_K
from jax_kernels.operations.moe import MOE
from jax_kernels.operations.operation import Operands, Operation, Options, Plan, Results, Type, present
from jax_kernels.operations.ragged_dot import RAGGED_DOT
from jax_kernels.operations.variants import View
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Tensor, is_one
from jax_kernels.runtime.tunable import Array

# The largest weight is brought near this, which leaves float16's range to those that are much smaller.
_FLOAT16_PEAK = 2.0**14
# A smaller factor could underflow, or make a bias overflow. Weights that need one give results of zero in float16.
_SMALLEST_FACTOR = 2.0**-90


def _kind(x: Tensor) -> str:
    return x.format.dtype if isinstance(x, View) else dtypes.of(x)


def _check_weights(x: Operands, names: Mapping[str, str], flag: str, is_transposed: bool) -> None:
    first, *weights = present(x)
    if not isinstance(x[0], View) and not dtypes.is_float(_kind(x[0])):
        raise TypeError(f"{names[first]} must hold real floating-point numbers beside a Quantized, got {_kind(x[0])}")
    if isinstance(x[0], View) and not (_kind(x[0]) in FP8 and _kind(x[1]) in FP8 and x[0].zero_points is None):
        raise TypeError(
            f"a Quantized {names[first]} must be fp8 with no zero points, and {names[weights[0]]} must then be "
            f"fp8 too, got {_kind(x[0])} and {_kind(x[1])}"
        )
    for name in weights:
        if isinstance(getattr(x, name), View) and not is_transposed:
            raise ValueError(f"a Quantized {names[name]} has k as its last axis, so it needs {flag}=True")


def _check_twins(gate: Tensor, up: Tensor, names: Mapping[str, str], own: str) -> None:
    def described(x: Tensor) -> str:
        if not isinstance(x, View):
            return "an array"
        zeros = "no" if x.zero_points is None else dtypes.of(x.zero_points)
        return f"{_kind(x)} in blocks of {x.block}, with {dtypes.of(x.scales)} scales and {zeros} zero points"

    if up is not None and described(up) != described(gate):
        raise TypeError(
            f"{names['up']} must be quantised as {names[own]} is, which is {described(gate)}, got {described(up)}"
        )


def _leaves(views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the kernel's names: the operands, with values for a view, and then all scales and zero points."""
    found = {name: x.values if isinstance(x, View) else x for name, x in views.items()}
    for name, x in views.items():
        found |= {f"{name}_scales": x.scales, f"{name}_zero_points": x.zero_points} if isinstance(x, View) else {}
    return {name: x for name, x in found.items() if x is not None}


def _values(x: Tensor) -> Array:
    """With the batch of all its leaves."""
    return Type((*x.shape[:-2], *x.values.shape[-2:]), x.values.dtype) if isinstance(x, View) else x


def _formats(a: Tensor, b: Tensor) -> dict[str, Any]:
    blocks = {f"{name}_block": x.block for name, x in (("a", a), ("b", b)) if isinstance(x, View)}
    return {"b_dtype": _kind(b), **blocks}


def _with_blocks(layout: Layout, views: Mapping[str, Tensor]) -> Layout:
    """Scales and zero points are broadcast and folded as their values are. Those of `a` have one row for each."""
    steps, leaves = dict(zip(views, layout.steps, strict=True)), _leaves(views)
    for name, leaf in leaves.items():
        if name not in views:
            own = steps[name.partition("_")[0]]
            shape = own.shape[0], own.shape[1] if name == "a_scales" else leaf.shape[-2], leaf.shape[-1]
            steps[name] = Steps(leaf.dtype, False, 0, (*own.expanded[:-2], *leaf.shape[-2:]), shape)
    return Layout(tuple(steps.values()), dataclasses.replace(layout.options, extras=tuple(leaves)[2:]), layout.result)


def _wide_dtype(x: Operands, options: Options, is_forward: bool) -> str:
    """A result of 32 bits or more would show the weights' rounding, unless it is a gradient on its way to 16."""
    dtype = dtypes.common(dtypes.of(x[0]), dtypes.of(x[1]))
    return dtypes.common(dtype, options.out_dtype) if is_forward and dtypes.bits(options.out_dtype) > 16 else dtype


def _wide_options(x: Operands, options: Options, dtype: str) -> Options:
    is_widened = dtypes.bits(dtype) > dtypes.bits(dtypes.of(x[0]))
    options = options._replace(precision="highest") if is_widened else options
    return options._replace(out_dtype="float32") if dtype == "float16" else options


def _on_wide(xp: Backend, x: Operands, options: Options, dtype: str, multiply: Callable[[Operands], Results]) -> Tensor:
    """A product, with at most a bias, of operands that are dequantised to a dtype."""
    pair, factor = {}, None
    for name, each in zip(x._fields[:2], x, strict=False):
        wide = quantized.dequantize(xp, each) if isinstance(each, View) else each
        if isinstance(each, View) and dtype == "float16":
            factor = (xp.magnitude(wide, range(len(wide.shape))).reshape(()) / _FLOAT16_PEAK).clip(_SMALLEST_FACTOR)
            wide = wide / factor
        pair[name] = xp.cast(wide, dtype)
    if factor is not None and x.bias is not None:
        pair["bias"] = xp.cast(x.bias, "float32") / factor
    (out,) = multiply(x._replace(**pair))
    return xp.cast(out if factor is None else out * factor, options.out_dtype)


def _plain_product(xp: Backend, base: Operation, x: Operands, options: Options, dtype: str) -> Tensor:
    own = _wide_options(x, options, dtype)
    return _on_wide(xp, x, options, dtype, lambda wide: xp.call(base, wide, own))


def _gradient_plan(base: Operation, x: Operands, options: Options, devices: int) -> Plan | str:
    dtype = _wide_dtype(x, options, False)
    types = {name: Type(each.shape, dtype) for name, each in zip(x._fields[:2], x, strict=False)}
    if isinstance(plan := base.plan(x._replace(**types), _wide_options(x, options, dtype), devices), str):
        return plan
    return plan._replace(
        run=lambda xp, views: [_on_wide(xp, views, options, dtype, functools.partial(plan.run, xp))],
        copies=[*plan.copies, *(f"{name} (dequantised)" for name in types if isinstance(getattr(x, name), View))],
    )


def _is_forward(x: matmul.Operands, options: matmul.Options) -> bool:
    is_b_right, is_a_right = (
        options.transpose_b or not isinstance(x.b, View),
        not (options.transpose_a and isinstance(x.a, View)),
    )
    return is_a_right and is_b_right and not options.summed


def _check_matmul(flag: str, x: matmul.Operands, options: Any, names: Mapping[str, str]) -> None:
    _check_twins(x.b, x.up, names, "b")
    _check_weights(x, names, flag, options.transpose_b)
    if isinstance(x.a, View) and options.transpose_a:
        raise ValueError("a Quantized a has k as its last axis, so it cannot have transpose_a=True")


def _as_vector(xp: Backend, x: Tensor, vector: Tensor, is_b: bool) -> tuple[Tensor, Tensor]:
    """8-bit values with a scale for each row are a plain array and a vector, which matmul takes as they are."""
    if not isinstance(x, View) or not x.is_scaled_by_rows:
        return x, vector
    scales = quantized.wide_scales(xp, (x if is_one(x.scales.shape[-2]) else quantized.by_rows(xp, x)).scales)
    scales = scales.mT if is_b else scales
    return x.values, scales if vector is None else scales * xp.cast(vector, "float32")


def _rows_apart(xp: Backend, x: Operands) -> Operands:
    """The activations' rows are folded, sharded and grouped one by one."""
    return x._replace(**{x._fields[0]: quantized.by_rows(xp, x[0])}) if isinstance(x[0], View) else x


def _simplify_matmul(xp: Backend, x: matmul.Operands) -> matmul.Operands:
    (a, a_scale), (b, b_scale) = _as_vector(xp, x.a, x.a_scale, False), _as_vector(xp, x.b, x.b_scale, True)
    return _rows_apart(xp, x._replace(a=a, a_scale=a_scale, b=b, b_scale=b_scale))


def _plan_matmul(x: matmul.Operands, options: matmul.Options, devices: int) -> Plan | str:
    if not _is_forward(x, options):
        return _gradient_plan(MATMUL, x, options, devices)
    views = present(x)
    values = {name: _values(each) for name, each in views.items()}
    layout = _with_blocks(matmul.layout_of(values, options, _formats(x.a, x.b)), views)
    return matmul.planned(kernel.QUANTIZED, layout, _leaves(views), lambda xp, x: _leaves(present(x)).values())


def plain_matmul(xp: Backend, x: matmul.Operands, options: matmul.Options) -> Results:
    dtype, is_bare = _wide_dtype(x, options, _is_forward(x, options)), len(present(x)) == 2 and not options.activation
    own = options if is_bare else options._replace(out_dtype=matmul.accumulator(x, options), activation=None)
    sums = [_plain_product(xp, MATMUL, matmul.Operands(x.a, w), own, dtype) for w in matmul.weights(x)]
    return [matmul.finish(xp, sums, x, options)]


def _by_kernel_names(x: ragged_dot.Operands) -> dict[str, Tensor]:
    return {{"lhs": "a", "rhs": "b"}.get(name, name): each for name, each in present(x).items()}


def _plan_ragged(x: ragged_dot.Operands, options: ragged_dot.Options, devices: int) -> Plan | str:
    if ragged_dot.is_outer(x) or (isinstance(x.rhs, View) and not options.transpose_rhs):
        return _gradient_plan(RAGGED_DOT, x, options, devices)
    (out,), views = RAGGED_DOT.results(x, options), _by_kernel_names(x)
    values = x._replace(lhs=_values(x.lhs), rhs=_values(x.rhs))
    layout = _with_blocks(ragged_dot.layout_of(values, options, out, _formats(x.lhs, x.rhs)), views)
    return matmul.planned(
        kernel.QUANTIZED,
        layout,
        _leaves(views),
        inputs=lambda xp, x: _leaves(_by_kernel_names(x)).values(),
        fitted=lambda padded: padded[..., : out.shape[-1]],
    )


def plain_ragged(xp: Backend, x: ragged_dot.Operands, options: ragged_dot.Options) -> Results:
    return [_plain_product(xp, RAGGED_DOT, x, options, _wide_dtype(x, options, options.transpose_rhs))]


def _check_moe(x: layer_kernels.Layer, options: Any, names: Mapping[str, str]) -> None:
    _check_twins(x.w_in, x.up, names, "w_in")
    _check_weights(x, names, "transpose_w", options.transpose_in)


def _launch_layer(xp: Backend, x: layer_kernels.Layer, options: moe_layout.Options) -> Results:
    def multiply(views: dict[str, Tensor], **own: Any) -> Tensor:
        named, formats = _leaves(views), _formats(views["a"], views["b"])
        described = kernel.Options(dtypes.of(x.x), transpose_b=True, extras=tuple(named)[2:], **formats, **own)
        return xp.launch(kernel.QUANTIZED, list(named.values()), described)[0]

    def products(rows: Tensor, tables: Tensor) -> Tensor:
        first = {"a": rows, "b": x.w_in, "up": x.up, "tables": tables}
        activated = multiply(first, activation=options.activation, is_halved=x.up is None)
        return multiply({"a": activated, "b": x.w_out, "tables": tables})

    layer = x._replace(weights=moe_layout.readable(xp, x.weights))
    return [layer_kernels.around(xp, layer, products, options.out_dtype)]


def _plan_moe(x: layer_kernels.Layer, options: moe_layout.Options, devices: int) -> Plan | str:
    for w in (x.w_in, x.w_out):
        if not isinstance(w, View) or w.shape[-1] % (8 if w.format.has_nibbles else 16):
            return "the kernels take matrices that are all quantised, with rows of whole multiples of 16 bytes"
        if reason := kernel.format_refusal(x.x.dtype, _kind(w), [kernel.group_of(w.scales, w.block)], False):
            return reason
    return moe_layout.plan(MOE, _launch_layer, x, options)


QUANTIZED_MATMUL = variants.derive(
    MATMUL,
    ("a", "b", "up"),
    check=functools.partial(_check_matmul, "transpose_b"),
    plan=_plan_matmul,
    simplify=_simplify_matmul,
)
# The fused operations of its own derivative take no views.
QUANTIZED_GATED_MATMUL = variants.derive(
    dataclasses.replace(GATED_MATMUL, tangent=MATMUL.tangent),
    ("a", "b", "up"),
    check=functools.partial(_check_matmul, "transpose_w"),
    plan=_plan_matmul,
    simplify=_rows_apart,
)
QUANTIZED_RAGGED_DOT = variants.derive(
    dataclasses.replace(RAGGED_DOT, saves=(*RAGGED_DOT.saves, "start")),
    ("lhs", "rhs"),
    check=lambda x, options, names: _check_weights(x, names, "transpose_rhs", options.transpose_rhs),
    plan=_plan_ragged,
    simplify=_rows_apart,
)
QUANTIZED_MOE = variants.derive(MOE, moe_layout.MATRICES, check=_check_moe, plan=_plan_moe, unfused=moe.plain)
QUANTIZED_MOE_DERIVATIVES = [
    variants.derive(each, moe_layout.MATRICES, unfused=each.unfused, has_kernels=False)
    for each in (moe_derivatives.SAVING, moe_derivatives.TANGENT, moe_derivatives.GRADIENTS)
]
QUANTIZED_MATMUL_TOP_K = variants.derive(MATMUL_TOP_K, ("database",))
QUANTIZED_KNN = variants.derive(KNN, ("database",))
QUANTIZED_SEARCH_DERIVATIVES = [
    variants.derive(each, ("database",), unfused=each.unfused, has_kernels=False)
    for each in (search_derivatives.TANGENT, search_derivatives.GRADIENTS)
]
