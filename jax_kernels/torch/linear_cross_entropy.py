"""linear_cross_entropy on torch tensors."""

from torch import Tensor

from jax_kernels.operations.linear_cross_entropy import LOSS
from jax_kernels.operations.loss_layout import Operands, Options
from jax_kernels.operations.loss_tokens import DIFFERENTIABLE, GRADIENTS, TANGENT, TERMS, plain
from jax_kernels.operations.loss_total import SAVING, TOTAL, summed
from jax_kernels.operations.operation import Results
from jax_kernels.torch import binding, private, shortcut
from jax_kernels.torch.custom_op import Torch, calls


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
    return shortcut.call(_loss, x, table, labels, weights, reduction, soft_cap, z_loss, transpose_table, implementation)


def _total(xp: Torch, x: Operands, options: Options) -> Results:
    """Under torch.func a tensor does not say whether it is mapped over, or whether it will be given a gradient."""
    wanted = [name for name in DIFFERENTIABLE if getattr(x, name).requires_grad]
    if not (wanted and binding.is_trained(x)) or private.is_transformed():
        return summed(xp, x, options)
    return xp.call(SAVING, x, options._replace(wanted=" ".join(wanted)))[:1]


_OPERANDS, _OPTIONS = "Tensor x, Tensor table, Tensor labels", "int token_axes, float? soft_cap, str? implementation"
_PULLED = "Tensor others, Tensor of_others, Tensor of_picked"
binding.Binding(TERMS, f"({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)", plain)
binding.Binding(
    SAVING, f"({_OPERANDS}, Tensor weights, str wanted, float z_loss, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)"
)
binding.Binding(GRADIENTS, f"({_OPERANDS}, {_PULLED}, str wanted, {_OPTIONS}) -> (Tensor, Tensor)")
assert TANGENT.unfused
calls.update({TOTAL.name: _total, TANGENT.name: TANGENT.unfused})
_loss = binding.public(LOSS, autocast=DIFFERENTIABLE)
