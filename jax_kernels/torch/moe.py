"""moe on torch tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jax_kernels.operations.activation.functions import ActivationLike, EntryWise
from jax_kernels.operations.moe import RULES
from jax_kernels.operations.moe.definition import MOE, check_gating, gate_and_up
from jax_kernels.operations.quantized.fp8_activations import name_of
from jax_kernels.torch import binding, quantized, replay
from jax_kernels.torch.elementwise import as_option
from jax_kernels.torch.matmul import out_dtype_name
from jax_kernels.torch.quantized import Quantized


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    w_in: Tensor | Quantized | Sequence[Tensor | Quantized],
    w_out: Tensor | Quantized,
    *,
    activation: ActivationLike = "silu",
    gating: EntryWise | None = None,
    layout: str = "halves",
    b_in: Tensor | Sequence[Tensor] | None = None,
    b_out: Tensor | None = None,
    transpose_w: bool = False,
    out_dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype | str | None = None,
    implementation: str | None = None,
) -> Tensor:
    """A mixture-of-experts layer. No token is dropped, and the kernels read the routing on the device.

    For each token it is the sum over j of `weights[j] * (hidden @ w_out[e] + b_out[e])`, where `e = experts[j]`, and
    `hidden` is `activation(gate) * up` of the columns of `x @ w_in[e] + b_in[e]`. That and each expert's result may be
    rounded to x's dtype. The sum is in float32.
    Where no kernel serves, it reads the experts' sizes on the host, and so cannot be captured in a graph.

    Args:
      x: `[..., d]` floats of 16 bits or more.
      experts: `[..., k]` integers. An expert outside 0..E-1 adds nothing.
      weights: `[..., k]` floats.
      w_in: `[E, d, 2n]` floats, or a pair `(gate, up)` of `[E, d, n]`. Each may be a Quantized.
      w_out: `[E, n, d]` floats, or a Quantized.
      activation: "relu", "relu2", "silu", "gelu_tanh", "gelu_exact", None, or an entry-wise function.
      gating: an entry-wise function of the gate and up, which stands in for `activation(gate) * up`.
      layout: what the columns of `w_in` are: "halves" (the gate's, then up's), "interleaved" (the gate's are the even
        ones), or "ungated" (there are n, and `hidden` is their activation). A pair is always "halves".
      b_in: `[E, 2n]` floats in the order of the columns of `w_in`, or a pair if that is one.
      b_out: `[E, d]` floats.
      transpose_w: whether the last two axes of all the matrices are swapped, as transformers holds them. A Quantized
        needs it.
      out_dtype: the result's floating-point dtype. By default it is that of `x`.
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      `[..., d]`. Gradients flow to `x`, `weights`, the matrices and the biases.

    >>> w_in, w_out = torch.ones(2, 1, 2), torch.tensor([[[1.0]], [[10.0]]])
    >>> jkt.moe(torch.tensor([2.0]), torch.tensor([0, 1]), torch.tensor([0.5, 0.5]), w_in, w_out, activation="relu")
    tensor([22.])
    """
    check_gating(gating, layout)
    (gate, up), (b_gate, b_up) = gate_and_up(w_in, "w_in"), gate_and_up(b_in, "b_in")
    option = as_option(activation, gating, implementation, x)
    dtype = None if out_dtype is None else out_dtype_name(out_dtype)
    arguments = (
        x,
        gate,
        w_out,
        experts,
        weights,
        up,
        b_gate,
        b_out,
        b_up,
        option,
        layout,
        transpose_w,
        dtype,
        name_of(compute_dtype),
        implementation,
    )
    if isinstance(gate, Quantized) or isinstance(up, Quantized) or isinstance(w_out, Quantized):
        return _quantized_moe(*arguments)
    return replay.call(_moe, *arguments)


binding.bind(RULES)
_moe = binding.public_body(MOE, autocast=("x", "w_in", "w_out", "up"))
_quantized_moe = quantized.public_body(MOE, autocast=("x", "w_in", "w_out", "up"))
