"""jk.linear_cross_entropy."""

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_kernels.jax import binding
from jax_kernels.jax.matmul import with_precision
from jax_kernels.operations.loss import RULES
from jax_kernels.operations.loss.definition import LOSS


def linear_cross_entropy(
    x: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    transpose_table: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """The cross-entropy of the logits `x @ table.T`, which are in float32 and never exist as a whole.

    A token's loss is `lse - logits[label] + z_loss * lse**2`, times its weight. `lse` is the log-sum-exp of its logits.

    Args:
      x: `[..., d]` floats.
      table: `[n, d]` floats.
      labels: `[...]` integers. A negative label is ignored: its token has no loss and no gradient. A label of n or more
        gives NaN, unless its weight is 0.
      weights: `[...]` real numbers, or a shape of that rank that broadcasts to it. There is one for each token, not for
        each class.
      reduction: "none", "sum" or "mean". The mean divides by the sum of the weights' magnitudes, over the tokens that
        are not ignored, and is 0 if there are none.
      soft_cap: a Python number from 1e-20 to 1e20. The logits then become `soft_cap * tanh(logits / soft_cap)`.
      z_loss: a Python number.
      transpose_table: whether the table is `[d, n]`, as Flax's `Linear` holds it.
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      A float32 scalar, or `[...]` with `reduction="none"`. Gradients flow to `x`, `table` and `weights`.

    >>> x, table = jnp.array([[0.0], [50.0], [1.0]]), jnp.array([[1.0], [-1.0]])
    >>> losses = jk.linear_cross_entropy(x, table, jnp.array([0, 1, -100]), reduction="none")
    >>> [round(loss, 3) for loss in losses.tolist()]
    [0.693, 100.0, 0.0]
    """
    keywords = reduction, soft_cap, z_loss, transpose_table
    operands, options = binding.check_arguments(LOSS, (x, table, labels, weights), *keywords)
    return binding.run(LOSS, operands, with_precision(operands, options, precision), implementation)


binding.bind(RULES)
