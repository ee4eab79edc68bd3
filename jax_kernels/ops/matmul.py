"""jk.matmul and jk.gated_matmul: their checks, and their arguments in the form that the primitive takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.kernels.gemm import checks
from jax_kernels.kernels.gemm.plan import Options
from jax_kernels.kernels.top_k.checks import flag
from jax_kernels.ops import scope as scopes
from jax_kernels.ops.arrays import as_array
from jax_kernels.ops.product import multiply
from jax_kernels.ops.product_xla import Product, is_fp8


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    a_scale: ArrayLike | None = None,
    b_scale: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`activation((a @ b) * a_scale * b_scale + bias)`, summed and finished in float32, and rounded once.

    Args:
      a: [..., m, k], or [..., k, m] with `transpose_a`. Batches and vectors behave as in `jnp.matmul`.
      b: [..., k, n], or [..., n, k] with `transpose_b`.
      bias: [n].
      activation: "relu", "silu", "gelu_tanh" or "gelu_exact".
      a_scale: a scalar or [..., m, 1].
      b_scale: a scalar or [1, n].
      precision: as in `jnp.matmul`. It matters for float32 operands alone.
      preferred_element_type: of the result. By default the operands' promoted type, or bfloat16 if one is fp8.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    >>> a, b = jnp.ones((2, 64), jnp.bfloat16), jnp.ones((64, 3), jnp.bfloat16)
    >>> jk.matmul(a, b, bias=jnp.array([0.0, -60.0, -70.0]), activation="relu")[0].tolist()
    [64.0, 4.0, 0.0]
    """
    a, b = as_array(a, "a"), as_array(b, "b")
    transposes = flag(transpose_a, "transpose_a") and a.ndim > 1, flag(transpose_b, "transpose_b") and b.ndim > 1
    shapes = checks.check_product(a.shape, b.shape, *transposes)
    checks.check_activation(activation)
    given = {"a_scale": a_scale, "b_scale": b_scale, "bias": bias}
    vectors = {name: as_real(x, name) for name, x in given.items() if x is not None}
    for name, x in vectors.items():
        checks.check_vector(name, x.shape, shapes)
    options = Options(result_dtype(a, b, preferred_element_type), *transposes, activation, tuple(vectors))
    product = Product(options, resolve_precision(precision, a, b))
    return _run(product, scopes.current(implementation), a, b, *vectors.values())


def gated_matmul(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    *,
    activation: str | None = "silu",
    transpose_w: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)`, in float32 and rounded once.

    Args:
      x: [..., k].
      w_gate: [k, n], or [n, k] with `transpose_w`.
      w_up: like `w_gate`.

    >>> x, w = jnp.ones((2, 4), jnp.bfloat16), jnp.ones((4, 3), jnp.bfloat16)
    >>> jk.gated_matmul(x, w, 2 * w, activation="relu")[0].tolist()
    [32.0, 32.0, 32.0]
    """
    x, w_gate, w_up = as_array(x, "x"), as_array(w_gate, "w_gate"), as_array(w_up, "w_up")
    checks.check_weights(w_gate, w_up)
    checks.check_product(x.shape, w_gate.shape, False, flag(transpose_w, "transpose_w"), ("x", "w_gate"))
    checks.check_activation(activation)
    options = Options(result_dtype(x, w_gate, None), False, bool(transpose_w), activation, ("up",))
    product = Product(options, resolve_precision(precision, x, w_gate))
    return _run(product, scopes.current(implementation), x, w_gate, w_up)


def as_real(value: Any, name: str) -> jax.Array:
    x = as_array(value, name)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must hold real numbers, got {x.dtype}")
    return x


def result_dtype(a: jax.Array, b: jax.Array, preferred: DTypeLike | None) -> str:
    if preferred is None:
        return "bfloat16" if is_fp8(a.dtype) or is_fp8(b.dtype) else jnp.result_type(a, b).name
    try:
        if jnp.issubdtype(dtype := jax.dtypes.canonicalize_dtype(preferred), jnp.number):
            return str(dtype.name)
    except TypeError:
        pass
    raise TypeError(f"preferred_element_type must be a numeric dtype, got {preferred!r}")


@functools.cache
def _check_precision(precision: Any) -> None:
    square = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    jax.eval_shape(functools.partial(lax.dot, precision=precision), square, square)


def resolve_precision(precision: Any, a: jax.Array, b: jax.Array) -> Any:
    """Settled now, because the framework's setting may be another by the time the call is lowered."""
    precision = tuple(precision) if isinstance(precision, list) else precision
    try:
        if precision is not None:
            _check_precision(precision)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"precision must be one that jax.lax.dot takes, such as 'highest', got {precision!r}"
        ) from error
    if a.dtype == b.dtype and a.dtype.itemsize < 4:
        return lax.Precision.DEFAULT
    return precision or jax.default_matmul_precision.value or lax.Precision.DEFAULT


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(product: Product, scope: scopes.Scope, a: jax.Array, b: jax.Array, *extras: jax.Array) -> jax.Array:
    rank = max(a.ndim, b.ndim, 2)
    operands = [a, b[:, None] if b.ndim == 1 else b, *extras]
    out = multiply(*(lax.expand_dims(x, range(rank - x.ndim)) for x in operands), product=product, scope=scope)
    return lax.squeeze(out, [axis for axis, x in ((rank - 2, a), (rank - 1, b)) if x.ndim == 1])
