"""moe on torch tensors."""

import functools
from collections.abc import Sequence

from torch import Tensor

from jax_kernels.operations.moe import MOE, Layer, gate_and_up, plain
from jax_kernels.operations.moe_derivatives import GRADIENTS, SAVING, TANGENT
from jax_kernels.operations.moe_layout import Options
from jax_kernels.operations.operation import Operation, Results
from jax_kernels.operations.quantized_products import QUANTIZED_MOE, QUANTIZED_MOE_DERIVATIVES
from jax_kernels.torch import binding, quantized, shortcut
from jax_kernels.torch.custom_op import Torch, calls
from jax_kernels.torch.quantized import Quantized


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    w_in: Tensor | Quantized | Sequence[Tensor | Quantized],
    w_out: Tensor | Quantized,
    *,
    activation: str | None = "silu",
    transpose_w: bool = False,
    implementation: str | None = None,
) -> Tensor:
    """A mixture-of-experts layer. No token is dropped, and the kernels read the routing on the device.

    For each token it is the sum over j of `weights[j] * (activation(x @ gate[e]) * (x @ up[e])) @ w_out[e]`, where
    `e = experts[j]`. The gated activation and each expert's result may be rounded to x's dtype. The sum is in float32.
    Where no kernel serves, it reads the experts' sizes on the host, and so cannot be captured in a graph.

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
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      `[..., d]` in the dtype of `x`. Gradients flow to `x`, `weights` and the matrices.

    >>> w_in, w_out = torch.ones(2, 1, 2), torch.tensor([[[1.0]], [[10.0]]])
    >>> jkt.moe(torch.tensor([2.0]), torch.tensor([0, 1]), torch.tensor([0.5, 0.5]), w_in, w_out, activation="relu")
    tensor([22.])
    """
    gate, up = gate_and_up(w_in)
    if isinstance(gate, Quantized) or isinstance(up, Quantized) or isinstance(w_out, Quantized):
        return _quantized_moe(x, gate, w_out, experts, weights, up, activation, transpose_w, implementation)
    return shortcut.call(_moe, x, gate, w_out, experts, weights, up, activation, transpose_w, implementation)


def _saving_if_trained(saving: Operation, forward: binding.Binding, xp: Torch, x: Layer, options: Options) -> Results:
    return xp.call(saving, x, options)[:1] if binding.is_trained(x) else forward.call(xp, x, options)


_LAYER = "Tensor x, Tensor w_in, Tensor w_out, Tensor experts, Tensor weights, Tensor? up"
_OPTIONS = "str? activation, ScalarType out_dtype, str? implementation"
_PULLED = "Tensor gate_value, Tensor up_value, Tensor cotangent, Tensor? of_gate, Tensor? of_up"
_ASKED = "str wanted, int summed, bool flips_in, bool flips_out"
_forward = binding.Binding(MOE, f"({_LAYER}, {_OPTIONS}) -> Tensor", plain)
binding.Binding(SAVING, f"({_LAYER}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)")
binding.Binding(GRADIENTS, f"({_LAYER}, {_PULLED}, {_ASKED}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
assert TANGENT.unfused
calls.update({MOE.name: functools.partial(_saving_if_trained, SAVING, _forward), TANGENT.name: TANGENT.unfused})
_moe = binding.public(MOE, autocast=("x", "w_in", "w_out", "up"))

_FORM = "ScalarType out_dtype, str? activation, bool transpose_in, bool transpose_out"
_QUANTIZED_SAVING, _QUANTIZED_TANGENT, _QUANTIZED_GRADIENTS = QUANTIZED_MOE_DERIVATIVES
_quantized_forward = quantized.bind(QUANTIZED_MOE, _FORM)
quantized.bind(_QUANTIZED_SAVING, _FORM, "(Tensor, Tensor, Tensor)")
quantized.bind(_QUANTIZED_GRADIENTS, f"{_FORM}, {_ASKED}", "(Tensor, Tensor, Tensor, Tensor, Tensor)")
assert _QUANTIZED_TANGENT.unfused
calls[_QUANTIZED_TANGENT.name] = _QUANTIZED_TANGENT.unfused
calls[QUANTIZED_MOE.name] = functools.partial(_saving_if_trained, _QUANTIZED_SAVING, _quantized_forward)
_quantized_moe = quantized.public(QUANTIZED_MOE, autocast=("x", "w_in", "w_out", "up"))
