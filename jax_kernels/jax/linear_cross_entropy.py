"""jk.linear_logprobs and jk.linear_cross_entropy."""

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_kernels.jax import binding
from jax_kernels.jax.matmul import with_precision
from jax_kernels.jax.quantized import Quantized
from jax_kernels.operations.loss import RULES
from jax_kernels.operations.loss.definition import LOSS, Logprobs, as_logprobs, is_unit_temperature

# Exported programs hold this name.
jax.export.register_namedtuple_serialization(Logprobs, serialized_name="jax_kernels.Logprobs")


def linear_logprobs(
    x: ArrayLike,
    table: ArrayLike | Quantized,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    soft_cap: float | None = None,
    entropy: bool = False,
    argmax: bool = False,
    transpose_table: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> Logprobs:
    """Each token's log-probability of its label, from one pass over logits that never exist as a whole.

    The logits are `cap(x @ table.T + bias) / temperature`, in float32.

    Args:
      x: `[..., d]` floats.
      table: `[n, d]` floats, or a Quantized.
      labels: `[...]` integers. A negative label is ignored: its token has zeros in all results, and no gradient. A
        label of n or more gives NaN.
      temperature: a number, or one for each token, in a shape of labels' rank that broadcasts to theirs. 0 or less
        counts as 1, as in the logprobs of `sample`.
      bias: `[n]` floats. -inf rules an entry out, unless there is a cap.
      soft_cap: a Python number from 1e-20 to 1e20. `cap(z)` is then `soft_cap * tanh(z / soft_cap)`.
      entropy: whether to give the entropy of each token's softmax, in nats.
      argmax: whether to give the position of each token's first largest logit.
      transpose_table: whether the table is `[d, n]`, as Flax's `Linear` holds it.
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      The named tuple `(logprobs, logsumexp, entropy, argmax)`. Each is `[...]`, and the last two are None unless they
      are asked for. The first three are float32, and their gradients flow to `x`, `table`, `bias` and `temperature`.

    >>> x, table = jnp.array([[0.0], [-50.0]]), jnp.array([[1.0], [-1.0]])
    >>> found = jk.linear_logprobs(x, table, jnp.array([0, 0]), temperature=2.0, entropy=True, argmax=True)
    >>> [round(each, 3) for each in (*found.logprobs.tolist(), *found.entropy.tolist())], found.argmax.tolist()
    ([-0.693, -50.0, 0.693, 0.0], [0, 1])
    """
    arrays = x, table, labels, None, bias, None if is_unit_temperature(temperature) else temperature
    operands, options = binding.check_arguments(LOSS, arrays, soft_cap, transpose_table, False, entropy, argmax)
    results = binding.run(LOSS, operands, with_precision(operands, options, precision), implementation)
    return as_logprobs(results, entropy, argmax)


def linear_cross_entropy(
    x: ArrayLike,
    table: ArrayLike | Quantized,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    temperature: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    transpose_table: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """The cross-entropy of the logits of `linear_logprobs`, which are in float32 and never exist as a whole.

    A token's loss is `lse - logits[label] + z_loss * lse**2`, times its weight. `lse` is the log-sum-exp of its logits.

    Args:
      x: `[..., d]` floats.
      table: `[n, d]` floats, or a Quantized.
      labels: `[...]` integers. A negative label is ignored: its token has no loss and no gradient. A label of n or more
        gives NaN, unless its weight is 0.
      weights: `[...]` real numbers, or a shape of that rank that broadcasts to it. There is one for each token, not for
        each class.
      reduction: "none", "sum" or "mean". The mean divides by the sum of the weights' magnitudes, over the tokens that
        are not ignored, and is 0 if there are none.
      temperature: a number, or one for each token. 0 or less counts as 1.
      bias: `[n]` floats.
      soft_cap: a Python number from 1e-20 to 1e20, as in `linear_logprobs`.
      z_loss: a Python number.
      label_smoothing: a Python number from 0 to 1. The label's logit gives that share of its place to the mean logit.
      transpose_table: whether the table is `[d, n]`, as Flax's `Linear` holds it.
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      A float32 scalar, or `[...]` with `reduction="none"`. Gradients flow to `x`, `table`, `bias`, `weights` and
      `temperature`.

    >>> x, table = jnp.array([[0.0], [50.0], [1.0]]), jnp.array([[1.0], [-1.0]])
    >>> losses = jk.linear_cross_entropy(x, table, jnp.array([0, 1, -100]), reduction="none")
    >>> [round(loss, 3) for loss in losses.tolist()]
    [0.693, 100.0, 0.0]
    """
    arrays = x, table, labels, weights, bias, None if is_unit_temperature(temperature) else temperature
    keywords = soft_cap, transpose_table, True, reduction, z_loss, label_smoothing
    operands, options = binding.check_arguments(LOSS, arrays, *keywords)
    return binding.run(LOSS, operands, with_precision(operands, options, precision), implementation)


binding.bind(RULES)
