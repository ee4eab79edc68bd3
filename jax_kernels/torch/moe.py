"""moe on torch tensors."""

from collections.abc import Sequence

from torch import Tensor

from jax_kernels.operations.moe import RULES
from jax_kernels.operations.moe.definition import MOE, gate_and_up
from jax_kernels.torch import binding, quantized, replay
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
    return replay.call(_moe, x, gate, w_out, experts, weights, up, activation, transpose_w, implementation)


binding.bind(RULES)
_moe = binding.public_body(MOE, autocast=("x", "w_in", "w_out", "up"))
_quantized_moe = quantized.public_body(MOE, autocast=("x", "w_in", "w_out", "up"))
