"""jk.matmul and jk.gated_matmul, and their plain version, which is also their specification."""

import functools
import string
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.jax import binding
from jax_kernels.jax.elementwise import as_option
from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.jax.quantized import Quantized
from jax_kernels.operations.activation.functions import ActivationLike, EntryWise
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.gated_matmul import RULES as GATED_RULES
from jax_kernels.operations.gated_matmul.definition import GATED_MATMUL
from jax_kernels.operations.matmul import RULES
from jax_kernels.operations.matmul.definition import MATMUL, Operands, Options, weights
from jax_kernels.operations.matmul.plain import accumulator_dtype, epilogue
from jax_kernels.operations.quantized.fp8_activations import name_of
from jax_kernels.runtime import dtypes


def matmul(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: ArrayLike | None = None,
    activation: ActivationLike = None,
    a_scale: ArrayLike | None = None,
    b_scale: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`activation((a @ b) * a_scale * b_scale + bias)`, summed and finished in float32, and rounded once.

    Args:
      a: `[..., m, k]` of any numeric dtype, or a Quantized in fp8. Batches and vectors behave as in NumPy's `matmul`.
      b: `[..., k, n]`, or a Quantized.
      transpose_a: whether `a` is `[..., k, m]`.
      transpose_b: whether `b` is `[..., n, k]`. A Quantized needs it.
      bias: `[n]` real numbers.
      activation: "relu", "relu2", "silu", "gelu_tanh", "gelu_exact", None, or an entry-wise function.
      a_scale: a scalar or `[..., m, 1]`.
      b_scale: a scalar, `[n]` or `[1, n]`.
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      preferred_element_type: the result's dtype. By default it is the operands' promoted type, or bfloat16 if one is
        fp8. Beside a Quantized `b`, it is that of `a` unless that is fp8.
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      `[..., m, n]`.

    >>> a, b = jnp.ones((2, 64), jnp.bfloat16), jnp.ones((64, 3), jnp.bfloat16)
    >>> jk.matmul(a, b, bias=jnp.array([0.0, -60.0, -70.0]), activation="relu")[0].tolist()
    [64.0, 4.0, 0.0]
    """
    arrays, out_dtype = (a, b, None, a_scale, b_scale, bias), result_dtype(a, b, preferred_element_type)
    option = as_option(activation, None, implementation)
    operands, options = binding.check_arguments(
        MATMUL, arrays, transpose_a, transpose_b, option, out_dtype, name_of(compute_dtype)
    )
    return binding.run(MATMUL, operands, with_precision(operands, options, precision), implementation)


def gated_matmul(
    x: ArrayLike,
    w_gate: ArrayLike | Quantized,
    w_up: ArrayLike | Quantized,
    *,
    activation: ActivationLike = "silu",
    gating: EntryWise | None = None,
    transpose_w: bool = False,
    precision: lax.PrecisionLike = None,
    compute_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)`, computed in float32 and rounded once.

    Args:
      x: `[..., k]` floats.
      w_gate: `[k, n]` floats, or a Quantized.
      w_up: of the same shape and dtype as `w_gate`.
      activation: "relu", "relu2", "silu", "gelu_tanh", "gelu_exact", None, or an entry-wise function.
      gating: an entry-wise function of the gate and up, which stands in for `activation(gate) * up`.
      transpose_w: whether the weights are `[n, k]`. A Quantized needs it.
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      `[..., n]` in the operands' promoted dtype.

    >>> x, w = jnp.ones((2, 4), jnp.bfloat16), jnp.ones((4, 3), jnp.bfloat16)
    >>> jk.gated_matmul(x, w, 2 * w, activation="relu")[0].tolist()
    [32.0, 32.0, 32.0]
    """
    option = as_option(activation, gating, implementation)
    operands, options = binding.check_arguments(
        GATED_MATMUL, (x, w_gate, w_up), option, transpose_w, name_of(compute_dtype)
    )
    options = options._replace(out_dtype=result_dtype(x, w_gate, None) or options.out_dtype)
    return binding.run(GATED_MATMUL, operands, with_precision(operands, options, precision), implementation)


def result_dtype(a: Any, b: Any, preferred: DTypeLike | None) -> str | None:
    """The result's dtype if the caller or a weakly typed operand decides it.

    Otherwise it gives None, which leaves the dtype to the operation's definition. That knows nothing of weak types.
    """
    if preferred is None:
        is_weak = any(getattr(x, "weak_type", False) for x in (a, b)) and all(hasattr(x, "astype") for x in (a, b))
        if is_weak and not any(dtypes.is_fp8(dtypes.of(x)) for x in (a, b)):
            return jnp.result_type(a, b).name
        return None
    try:
        if jnp.issubdtype(dtype := jax.dtypes.canonicalize_dtype(preferred), jnp.number):
            return str(dtype.name)
    except TypeError:
        pass
    raise TypeError(f"preferred_element_type must be a numeric dtype, got {preferred!r}")


def check_reduction_order(order: object) -> None:
    """Checks the `reduction_order` that lax's products take from jax 0.12 on, as a string or as an enum."""
    if order is not None and getattr(order, "name", order) != "unordered":
        raise ValueError(
            f"reduction_order must be None or 'unordered', since the kernels choose their own, got {order!r}"
        )


@functools.cache
def _check_precision(precision: Any) -> None:
    square = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    jax.eval_shape(functools.partial(lax.dot, precision=precision), square, square)


def with_precision(operands: Any, options: Any, precision: Any) -> Any:
    """Checks a precision, and gives the options with the precision that applies to the first two operands.

    JAX's default is read now, during tracing, because it may have changed by the time that the call is lowered.
    """
    precision = tuple(precision) if isinstance(precision, list) else precision
    try:
        if precision is not None:
            _check_precision(precision)
    except (ValueError, TypeError):
        raise ValueError(f"precision must be one that lax.dot takes, such as 'highest', got {precision!r}") from None
    if operands[0].dtype == operands[1].dtype and operands[0].dtype.itemsize < 4 and not hasattr(options, "formats"):
        precision = lax.Precision.DEFAULT
    return options._replace(precision=precision or jax.default_matmul_precision.value or lax.Precision.DEFAULT)


def bare_product(xp: LoweringBackend, a: jax.Array, b: jax.Array, options: Options) -> jax.Array:
    """`a @ b` in the accumulator's dtype, with no scales, bias or activation, and not yet rounded to the result's."""
    dtype = jax.dtypes.canonicalize_dtype(accumulator_dtype(Operands(a, b), options)).name
    common, precision = dtypes.common(*(operand_dtypes := (a.dtype.name, b.dtype.name))), options.precision
    # XLA lacks some products of narrow operands into wide sums on the CPU, and on a GPU most of those of integers.
    if not dtypes.is_inexact(common) and (common, dtype) != ("int8", "int32"):
        a, b, precision = xp.cast(a, dtype), xp.cast(b, dtype), lax.Precision.HIGHEST
    elif "cpu" in xp.platforms:
        a, b = xp.cast(a, dtype), xp.cast(b, dtype)
    elif not all(map(dtypes.is_fp8, operand_dtypes)):
        a, b = xp.cast(a, common), xp.cast(b, common)
    if {"int4", "uint4"} & set(operand_dtypes):  # On a GPU, XLA can get a product wrong that it fuses this cast into.
        a, b = xp.stored(a), xp.stored(b)
    batch = "..." + string.ascii_uppercase[: options.summed]
    subscripts = f"{batch}{'km' if options.transpose_a else 'mk'},{batch}{'nk' if options.transpose_b else 'kn'}->...mn"
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)


def _plain(xp: LoweringBackend, x: Operands, options: Options) -> Results:
    return [epilogue(xp, [bare_product(xp, x.a, w, options) for w in weights(x)], x, options)]


binding.bind(RULES, _plain)
binding.bind(GATED_RULES, _plain)
