"""linear_logprobs and linear_cross_entropy on torch tensors."""

from typing import Any

from torch import Tensor

from jax_kernels.operations.loss import RULES
from jax_kernels.operations.loss.definition import LOSS, Logprobs, as_logprobs, is_unit_temperature
from jax_kernels.torch import binding, quantized, replay
from jax_kernels.torch.quantized import Quantized


def _as_operand(temperature: Tensor | float, x: Tensor) -> Any:
    return None if is_unit_temperature(temperature) else replay.by_value(replay.Float, temperature, x)


def linear_logprobs(
    x: Tensor,
    table: Tensor | Quantized,
    labels: Tensor,
    *,
    temperature: Tensor | float = 1.0,
    bias: Tensor | None = None,
    soft_cap: float | None = None,
    entropy: bool = False,
    argmax: bool = False,
    transpose_table: bool = False,
    implementation: str | None = None,
) -> Logprobs:
    """Each token's log-probability of its label, from one pass over logits that never exist as a whole.

    The logits are `cap(x @ table.T + bias) / temperature`, in float32.

    Args:
      x: `[..., d]` floats.
      table: `[n, d]` floats, as `lm_head.weight` is, or a Quantized.
      labels: `[...]` integers. A negative label is ignored: its token has zeros in all results, and no gradient. A
        label of n or more gives NaN.
      temperature: a number, or one for each token, in a shape of labels' rank that broadcasts to theirs. 0 or less
        counts as 1, as in the logprobs of `sample`.
      bias: `[n]` floats. -inf rules an entry out, unless there is a cap.
      soft_cap: a Python number from 1e-20 to 1e20. `cap(z)` is then `soft_cap * tanh(z / soft_cap)`.
      entropy: whether to give the entropy of each token's softmax, in nats.
      argmax: whether to give the position of each token's first largest logit, in int64.
      transpose_table: whether the table is `[d, n]`.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      The named tuple `(logprobs, logsumexp, entropy, argmax)`. Each is `[...]`, and the last two are None unless they
      are asked for. The first three are float32, and their gradients flow to `x`, `table`, `bias` and `temperature`.

    >>> x, table = torch.tensor([[-50.0]]), torch.tensor([[1.0], [-1.0]])
    >>> jkt.linear_logprobs(x, table, torch.tensor([0]), temperature=2.0, argmax=True)
    Logprobs(logprobs=tensor([-50.]), logsumexp=tensor([25.]), entropy=None, argmax=tensor([1]))
    """
    arrays = x, table, labels, None, bias, _as_operand(temperature, x)
    arguments = *arrays, soft_cap, transpose_table, False, entropy, argmax, implementation
    results = _quantized_logprobs(*arguments) if isinstance(table, Quantized) else replay.call(_logprobs, *arguments)
    return as_logprobs(results, entropy, argmax)


def linear_cross_entropy(
    x: Tensor,
    table: Tensor | Quantized,
    labels: Tensor,
    *,
    weights: Tensor | None = None,
    reduction: str = "mean",
    temperature: Tensor | float = 1.0,
    bias: Tensor | None = None,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    transpose_table: bool = False,
    implementation: str | None = None,
) -> Tensor:
    """The cross-entropy of the logits of `linear_logprobs`, which are in float32 and never exist as a whole.

    A token's loss is `lse - logits[label] + z_loss * lse**2`, times its weight. `lse` is the log-sum-exp of its logits.
    If an operand requires a gradient, a sum or a mean computes it at once. So evaluate under `torch.no_grad()`.

    Args:
      x: `[..., d]` floats.
      table: `[n, d]` floats, as `lm_head.weight` is, or a Quantized.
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
      label_smoothing: a Python number from 0 to 1, as in `F.cross_entropy`.
      transpose_table: whether the table is `[d, n]`.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      A float32 scalar, or `[...]` with `reduction="none"`. Gradients flow to `x`, `table`, `bias`, `weights` and
      `temperature`.

    >>> x, table = torch.tensor([[50.0], [1.0]]), torch.tensor([[1.0], [-1.0]])
    >>> jkt.linear_cross_entropy(x, table, torch.tensor([1, -100]))
    tensor(100.)
    """
    arrays = x, table, labels, weights, bias, _as_operand(temperature, x)
    arguments = *arrays, soft_cap, transpose_table, True, reduction, z_loss, label_smoothing, implementation
    return _quantized_loss(*arguments) if isinstance(table, Quantized) else replay.call(_loss, *arguments)


binding.bind(RULES)
_loss = binding.public_body(LOSS, autocast=("x", "table"))
_quantized_loss = quantized.public_body(LOSS, autocast=("x",))
_logprobs = binding.public_body(LOSS, autocast=("x", "table"), pack=lambda *results: results)
_quantized_logprobs = quantized.public_body(LOSS, autocast=("x",), pack=lambda *results: results)
