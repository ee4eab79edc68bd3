"""jk.moe."""

import functools
from collections.abc import Hashable, Sequence

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.jax import auto_expert_parallel, binding, expert_parallel, meshes
from jax_kernels.jax.elementwise import as_option
from jax_kernels.jax.matmul import result_dtype, with_precision
from jax_kernels.jax.quantized import Quantized
from jax_kernels.operations.activation.functions import ActivationLike, EntryWise, Uncompiled
from jax_kernels.operations.core.operation import Operands
from jax_kernels.operations.moe import RULES
from jax_kernels.operations.moe.definition import MOE, check_gating, gate_and_up
from jax_kernels.operations.quantized.fp8_activations import name_of


def moe(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    w_in: ArrayLike | Quantized | Sequence[ArrayLike | Quantized],
    w_out: ArrayLike | Quantized,
    *,
    activation: ActivationLike = "silu",
    gating: EntryWise | None = None,
    layout: str = "halves",
    b_in: ArrayLike | Sequence[ArrayLike] | None = None,
    b_out: ArrayLike | None = None,
    transpose_w: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    compute_dtype: DTypeLike | None = None,
    axis_name: Hashable = None,
    implementation: str | None = None,
) -> jax.Array:
    """A mixture-of-experts layer. No token is dropped, and the kernels read the routing on the device.

    For each token it is the sum over j of `weights[j] * (hidden @ w_out[e] + b_out[e])`, where `e = experts[j]`, and
    `hidden` is `activation(gate) * up` of the columns of `x @ w_in[e] + b_in[e]`. That and each expert's result may be
    rounded to x's dtype. The sum is in float32.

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
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      preferred_element_type: the result's floating-point dtype. By default it is that of `x`.
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
      axis_name: inside `shard_map`, the axis or the tuple of axes that splits both the tokens and the experts. Device i
        holds the i-th run of experts, `experts` holds global numbers, and each device gets its own tokens' results.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      `[..., d]`. Gradients flow to `x`, `weights`, the matrices and the biases.

    >>> w_in, w_out = jnp.ones((2, 1, 2)), jnp.array([[[1.0]], [[10.0]]])
    >>> experts, weights = jnp.array([[0, 1], [1, -1]]), jnp.array([[0.5, 0.5], [1.0, 1.0]])
    >>> jk.moe(jnp.array([[2.0], [1.0]]), experts, weights, w_in, w_out, activation="relu").tolist()
    [[22.0], [10.0]]
    """
    check_gating(gating, layout)
    (gate, up), (b_gate, b_up) = gate_and_up(w_in, "w_in"), gate_and_up(b_in, "b_in")
    arrays = x, gate, w_out, experts, weights, up, b_gate, b_out, b_up
    option = as_option(activation, gating, implementation)
    out_dtype = None if preferred_element_type is None else result_dtype(x, gate, preferred_element_type)
    operands, options = binding.check_arguments(
        MOE, arrays, option, layout, transpose_w, out_dtype, name_of(compute_dtype)
    )
    # The precision matters if either product has a float32 operand.
    matrix = operands.w_out if operands.w_out.dtype.itemsize >= 4 else operands.w_in
    options = with_precision((operands.x, matrix), options, precision)

    def layer(operands: Operands, out_dtype: str, capacity: int | None) -> jax.Array:
        own = options._replace(out_dtype=out_dtype, capacity=capacity)
        run = functools.partial(binding.run, MOE, options=own, implementation=implementation)
        if isinstance(option, Uncompiled) and meshes.explicit_mesh(jax.tree.leaves(operands)):
            # The layer is then a sort, gathers and ragged products, whose shardings an explicit mesh cannot infer.
            run = jax.sharding.auto_axes(run, out_sharding=jax.typeof(operands.x).sharding)
        return run(operands)

    if axis_name is not None:
        return expert_parallel.over_axes(layer, operands, options.out_dtype, axis_name)
    exchanged = expert_parallel.on_explicit_mesh(layer, operands, options.out_dtype)
    return layer(operands, options.out_dtype, None) if exchanged is None else exchanged


binding.bind(RULES, strategy=auto_expert_parallel.STRATEGY)
