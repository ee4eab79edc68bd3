"""The operands, options, checks and axes of matmul."""

from typing import Any, NamedTuple

from jax_kernels.operations.activation import calls, functions
from jax_kernels.operations.core import checks
from jax_kernels.operations.core.arrays import summed_labels, unbatched_size
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.quantized import fp8_activations
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor, broadcast


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    up: Tensor = None
    a_scale: Tensor = None
    b_scale: Tensor = None
    bias: Tensor = None


class Options(NamedTuple):
    out_dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None  # a name or an expression, which beside `up` may be a gating
    precision: Any = None  # JAX's
    summed: int = 0  # how many of the last batch axes are contracted too, as they are in a shared weight's gradient
    # For a bare product: whether it ends as float16 with no scale on the way, so that its gradient has that range too.
    ends_as_float16: bool = False
    is_gradient: bool = False  # If so, the devices' shares of it are rounded before they are summed, as JAX's own are.
    compute_dtype: str | None = None  # what `a` is rounded to first (quantized/fp8_activations.py)


def weights(x: Operands) -> list[Tensor]:
    """The matrices that `a` is multiplied by."""
    return [x.b] if x.up is None else [x.b, x.up]


def _check(
    xp: Backend,
    x: Operands,
    transpose_a: bool,
    transpose_b: bool,
    activation: object,
    out_dtype: str | None,
    compute_dtype: str | None,
) -> Options:
    transpose_a = checks.flag(transpose_a, "transpose_a") and len(x.a.shape) > 1
    transpose_b = checks.flag(transpose_b, "transpose_b") and len(x.b.shape) > 1
    *batch, m, n = checks.product(x.a.shape, x.b.shape, transpose_a, transpose_b, ("a", "b"))
    checks.real(x.a_scale, "a_scale")
    checks.real(x.b_scale, "b_scale")
    checks.bias(x.bias, n)
    if x.a_scale is not None and (shape := tuple(x.a_scale.shape)):
        if shape[-2:] != (m, 1) or broadcast([shape[:-2], batch]) != tuple(batch):
            raise ValueError(f"a_scale must be a scalar or [..., m, 1] = {(*batch, m, 1)}, got shape {shape}")
    if x.b_scale is not None and (shape := tuple(x.b_scale.shape)) and shape not in ((1, n), (n,)):
        raise ValueError(f"b_scale must be a scalar, [n] or [1, n] = (1, {n}), got shape {shape}")
    out_dtype = out_dtype or dtypes.product(dtypes.of(x.a), dtypes.of(x.b))
    compute_dtype = fp8_activations.checked(compute_dtype, x.a, {"b": x.b})
    return Options(out_dtype, transpose_a, transpose_b, functions.checked(activation), compute_dtype=compute_dtype)


def unfused(xp: Backend, x: Operands, options: Options) -> Results:
    """Computes each product by itself, unrounded, and then applies the activation or the gating."""
    unrounded = options._replace(out_dtype=dtypes.common(options.out_dtype, "float32"), activation=None)
    products = [xp.call(MATMUL, x._replace(b=w, up=None), unrounded)[0] for w in weights(x)]
    return [calls.activate_in_one_step(xp, options.activation, products, options.out_dtype)]


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """A vector is multiplied as a matrix of one row or column."""
    is_row, is_column = len(x.a.shape) == 1, len(x.b.shape) == 1
    matrices = Operands(x.a[None] if is_row else x.a, x.b[:, None] if is_column else x.b, *x[2:])
    if options.transpose_a and options.compute_dtype:  # Its blocks lie along its last axis.
        matrices, options = matrices._replace(a=matrices.a.mT), options._replace(transpose_a=False)
    if isinstance(options.activation, functions.Uncompiled):
        (out,) = unfused(xp, matrices, options)
    else:
        (out,) = xp.call(operation, matrices, options)
    out = out.squeeze(-2) if is_row else out
    return [out.squeeze(-1) if is_column else out]


def _axes(operands: Operands, options: Options) -> str:
    summed = " ".join([*summed_labels(options.summed), ""])
    return f"a: {summed}m k, b: {summed}k n, up: k n, a_scale: m 1, b_scale: 1 n, bias: 1 n -> m n"


def _separable(x: Operands, options: Options) -> str:
    is_linear = not options.activation and x.up is None and x.bias is None and dtypes.is_inexact(options.out_dtype)
    return " ".join(["m n k", *summed_labels(options.summed)]) if is_linear else "m n"


MATMUL = Operation(
    name="matmul",
    operands=Operands,
    options=Options,
    axes=_axes,
    dtypes=lambda operands, options: [options.out_dtype],
    transposes={"transpose_a": ("a",), "transpose_b": ("b", "up")},
    check=_check,
    arrange=_arrange,
    split=lambda options: " ".join(["...", *summed_labels(options.summed), "m n k"]),
    separable=_separable,
    work=lambda x, sizes: unbatched_size(sizes) * len(weights(x)),
)
