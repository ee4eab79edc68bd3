"""linear_cross_entropy on torch tensors."""

from torch import Tensor

from jax_kernels.operations.loss import RULES
from jax_kernels.operations.loss.definition import LOSS
from jax_kernels.torch import binding, replay


def linear_cross_entropy(
    x: Tensor,
    table: Tensor,
    labels: Tensor,
    *,
    weights: Tensor | None = None,
    reduction: str = "mean",
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    transpose_table: bool = False,
    implementation: str | None = None,
) -> Tensor:
    """The cross-entropy of the logits `x @ table.T`, which are in float32 and never exist as a whole.

    A token's loss is `lse - logits[label] + z_loss * lse**2`, times its weight. `lse` is the log-sum-exp of its logits.
    If x or the table requires a gradient, a sum or a mean computes it at once. So evaluate under `torch.no_grad()`.

    Args:
      x: `[..., d]` floats.
      table: `[n, d]` floats, as `lm_head.weight` is.
      labels: `[...]` integers. A negative label is ignored: its token has no loss and no gradient. A label of n or more
        gives NaN, unless its weight is 0.
      weights: `[...]` real numbers, or a shape of that rank that broadcasts to it. There is one for each token, not for
        each class.
      reduction: "none", "sum" or "mean". The mean divides by the sum of the weights' magnitudes, over the tokens that
        are not ignored, and is 0 if there are none.
      soft_cap: a Python number from 1e-20 to 1e20. The logits then become `soft_cap * tanh(logits / soft_cap)`.
      z_loss: a Python number.
      transpose_table: whether the table is `[d, n]`.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      A float32 scalar, or `[...]` with `reduction="none"`. Gradients flow to `x`, `table` and `weights`.

    >>> x, table = torch.tensor([[50.0], [1.0]]), torch.tensor([[1.0], [-1.0]])
    >>> jkt.linear_cross_entropy(x, table, torch.tensor([1, -100]))
    tensor(100.)
    """
    return replay.call(_loss, x, table, labels, weights, reduction, soft_cap, z_loss, transpose_table, implementation)


binding.bind(RULES)
_loss = binding.public_body(LOSS, autocast=("x", "table"))
