"""jk.moe."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_kernels.jax import binding
from jax_kernels.jax.matmul import with_precision
from jax_kernels.jax.quantized import Quantized
from jax_kernels.operations.moe import RULES
from jax_kernels.operations.moe.definition import MOE, gate_and_up


def moe(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    w_in: ArrayLike | Quantized | Sequence[ArrayLike | Quantized],
    w_out: ArrayLike | Quantized,
    *,
    activation: str | None = "silu",
    transpose_w: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """A mixture-of-experts layer. No token is dropped, and the kernels read the routing on the device.

    For each token it is the sum over j of `weights[j] * (activation(x @ gate[e]) * (x @ up[e])) @ w_out[e]`, where
    `e = experts[j]`. The gated activation and each expert's result may be rounded to x's dtype. The sum is in float32.

    Args:
      x: `[..., d]` floats of 16 bits or more.
      experts: `[..., k]` integers. An expert outside 0..E-1 adds nothing.
      weights: `[..., k]` floats.
      w_in: `[E, d, 2n]` floats with the gate's columns first, or a pair `(gate, up)` of `[E, d, n]`. Each may be a
        Quantized.
      w_out: `[E, n, d]` floats, or a Quantized.
      activation: "relu", "silu", "gelu_tanh", "gelu_exact" or None.
      transpose_w: whether the last two axes of all the matrices are swapped, as transformers holds them. A Quantized
        needs it.
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      `[..., d]` in the dtype of `x`. Gradients flow to `x`, `weights` and the matrices.

    >>> w_in, w_out = jnp.ones((2, 1, 2)), jnp.array([[[1.0]], [[10.0]]])
    >>> experts, weights = jnp.array([[0, 1], [1, -1]]), jnp.array([[0.5, 0.5], [1.0, 1.0]])
    >>> jk.moe(jnp.array([[2.0], [1.0]]), experts, weights, w_in, w_out, activation="relu").tolist()
    [[22.0], [10.0]]
    """
    gate, up = gate_and_up(w_in)
    operands, options = binding.check_arguments(MOE, (x, gate, w_out, experts, weights, up), activation, transpose_w)
    return binding.run(MOE, operands, with_precision(operands, options, precision), implementation)


binding.bind(RULES)
