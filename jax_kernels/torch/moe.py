"""moe on torch tensors."""

from collections.abc import Sequence

from torch import Tensor

from jax_kernels.operations.moe import MOE, Layer, gate_and_up, plain
from jax_kernels.operations.moe_derivatives import GRADIENTS, SAVING, TANGENT
from jax_kernels.operations.moe_layout import Options
from jax_kernels.operations.operation import Results
from jax_kernels.torch import binding, shortcut
from jax_kernels.torch.custom_op import Torch, calls


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    w_in: Tensor | Sequence[Tensor],
    w_out: Tensor,
    *,
    activation: str | None = "silu",
    transpose_w: bool = False,
    implementation: str | None = None,
) -> Tensor:
    """`jk.moe` on torch tensors. transformers' `gate_up_proj` and `down_proj` need `transpose_w=True`.

    Where no kernel serves, it reads the experts' sizes on the host, and so cannot be captured in a graph.
    """
    gate, up = gate_and_up(w_in)
    return shortcut.call(_moe, x, gate, w_out, experts, weights, up, activation, transpose_w, implementation)


def _saving_if_trained(xp: Torch, x: Layer, options: Options) -> Results:
    return xp.call(SAVING, x, options)[:1] if binding.is_trained(x) else _forward.call(xp, x, options)


_LAYER = "Tensor x, Tensor w_in, Tensor w_out, Tensor experts, Tensor weights, Tensor? up"
_OPTIONS = "str? activation, ScalarType out_dtype, str? implementation"
_PULLED = "Tensor gate_value, Tensor up_value, Tensor cotangent, Tensor? of_gate, Tensor? of_up"
_ASKED = "str wanted, int summed, bool flips_in, bool flips_out"
_forward = binding.Binding(MOE, f"({_LAYER}, {_OPTIONS}) -> Tensor", plain)
binding.Binding(SAVING, f"({_LAYER}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)")
binding.Binding(GRADIENTS, f"({_LAYER}, {_PULLED}, {_ASKED}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
assert TANGENT.unfused
calls.update({MOE.name: _saving_if_trained, TANGENT.name: TANGENT.unfused})
_moe = binding.public(MOE, autocast=("x", "w_in", "w_out", "up"))
