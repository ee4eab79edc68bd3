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
    """`jk.linear_cross_entropy` on torch tensors. The table is `lm_head.weight`, and `weights` has one for each token.

    Where x or the table requires a gradient, a sum or a mean computes it at once. So evaluate under `torch.no_grad()`.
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
