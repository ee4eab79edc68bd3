"""matmul and gated_matmul on torch tensors, and their plain version."""

import itertools
import math

import torch
from torch import Tensor

from jax_kernels.operations.activation.functions import ActivationLike, EntryWise
from jax_kernels.operations.core.arrays import total
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.gated_matmul import RULES as GATED_RULES
from jax_kernels.operations.gated_matmul.definition import GATED_MATMUL
from jax_kernels.operations.matmul import RULES
from jax_kernels.operations.matmul.definition import MATMUL, Operands, Options, weights
from jax_kernels.operations.matmul.plain import epilogue, folded, has_epilogue
from jax_kernels.operations.quantized.fp8_activations import name_of
from jax_kernels.runtime import dtypes
from jax_kernels.torch import binding, quantized, replay
from jax_kernels.torch.custom_op import TorchBackend
from jax_kernels.torch.elementwise import as_option
from jax_kernels.torch.quantized import Quantized
from jax_kernels.torch.replay import Float, by_value

# float64 adds up this many products of 16-bit integers exactly.
_MAX_EXACT_TERMS = 1 << 20


def matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: Tensor | None = None,
    activation: ActivationLike = None,
    a_scale: Tensor | float | None = None,
    b_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype | str | None = None,
    implementation: str | None = None,
) -> Tensor:
    """`activation((a @ b) * a_scale * b_scale + bias)`, summed and finished in float32, and rounded once.

    A transposed view, such as `weight.T`, is read in place.

    Args:
      a: `[..., m, k]` of any numeric dtype, or a Quantized in fp8. Batches and vectors behave as in NumPy's `matmul`.
      b: `[..., k, n]`, or a Quantized.
      transpose_a: whether `a` is `[..., k, m]`.
      transpose_b: whether `b` is `[..., n, k]`. A Quantized needs it.
      bias: `[n]` real numbers.
      activation: "relu", "relu2", "silu", "gelu_tanh", "gelu_exact", None, or an entry-wise function.
      a_scale: a scalar or `[..., m, 1]`.
      b_scale: a scalar, `[n]` or `[1, n]`.
      out_dtype: the result's dtype. By default it is the operands' promoted type, or bfloat16 if one is fp8. Beside a
        Quantized `b`, it is that of `a` unless that is fp8.
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      `[..., m, n]`.

    >>> jkt.matmul(torch.ones(2, 8), torch.ones(8, 2), bias=torch.tensor([0.0, -9.0]), activation="relu")[0]
    tensor([8., 0.])
    """
    a_tensor = a.values if isinstance(a, Quantized) else a
    a_scale, b_scale = by_value(Float, a_scale, a_tensor), by_value(Float, b_scale, a_tensor)
    option = as_option(activation, None, implementation, a_tensor)
    dtype = None if out_dtype is None else out_dtype_name(out_dtype)
    keywords = transpose_a, transpose_b, option, dtype, name_of(compute_dtype)
    if a_tensor is not a or isinstance(b, Quantized):
        return _quantized_matmul(a, b, None, a_scale, b_scale, bias, *keywords, implementation)
    return replay.call(_matmul, a, b, None, a_scale, b_scale, bias, *keywords, implementation)


def linear(
    input: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike = None,
    compute_dtype: torch.dtype | str | None = None,
    implementation: str | None = None,
) -> Tensor:
    """`activation(input @ weight.T + bias)`, rounded once. The arguments are those of `torch.nn.functional.linear`.

    Args:
      input: `[..., k]` of any numeric dtype.
      weight: `[n, k]`, or a Quantized, or `[k]` for a result without a last axis.
      bias: `[n]`, or one number. It is added in float32.
      activation: "relu", "relu2", "silu", "gelu_tanh", "gelu_exact", None, or an entry-wise function.
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      `[..., n]` in the operands' promoted dtype.

    >>> jkt.linear(torch.ones(3), torch.ones(2, 3), torch.tensor([1.0, -9.0]), activation="relu")
    tensor([4., 0.])
    """
    if (rank := getattr(weight, "ndim", 0)) > 2:
        raise ValueError(f"weight must be [n, k], got shape {tuple(weight.shape)}")
    if isinstance(bias, Tensor) and rank and bias.shape in ((), (1,)):
        bias = bias.expand(weight.shape[:-1] or (1,))
    return matmul(
        input,
        weight,
        transpose_b=True,
        bias=bias,
        activation=activation,
        compute_dtype=compute_dtype,
        implementation=implementation,
    )


def gated_matmul(
    x: Tensor,
    w_gate: Tensor | Quantized,
    w_up: Tensor | Quantized,
    *,
    activation: ActivationLike = "silu",
    gating: EntryWise | None = None,
    transpose_w: bool = False,
    compute_dtype: torch.dtype | str | None = None,
    implementation: str | None = None,
) -> Tensor:
    """`activation(x @ w_gate) * (x @ w_up)`, computed in float32 and rounded once.

    Args:
      x: `[..., k]` floats.
      w_gate: `[k, n]` floats, or a Quantized.
      w_up: of the same shape and dtype as `w_gate`.
      activation: "relu", "relu2", "silu", "gelu_tanh", "gelu_exact", None, or an entry-wise function.
      gating: an entry-wise function of the gate and up, which stands in for `activation(gate) * up`.
      transpose_w: whether the weights are `[n, k]`. Those of `nn.Linear` and a Quantized need it.
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      `[..., n]` in the operands' promoted dtype.

    >>> x, w = torch.ones(2, 4), torch.ones(4, 3)
    >>> jkt.gated_matmul(x, w, 2 * w, activation="relu")[0]
    tensor([32., 32., 32.])
    """
    option = as_option(activation, gating, implementation, x)
    if isinstance(w_gate, Quantized) or isinstance(w_up, Quantized):
        return _quantized_gated_matmul(x, w_gate, w_up, option, transpose_w, name_of(compute_dtype), implementation)
    return replay.call(_gated_matmul, x, w_gate, w_up, option, transpose_w, name_of(compute_dtype), implementation)


def out_dtype_name(out_dtype: object) -> str:
    if not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch dtype, got {out_dtype!r}")
    return str(out_dtype).removeprefix("torch.")


def _limbs(x: Tensor) -> list[Tensor]:
    """An integer's digits in base 2**16, lowest first, as float64. The highest keeps the sign."""
    if x.itemsize <= 2:
        return [x.double()]
    shifted = [x.long() >> shift for shift in range(0, 8 * x.itemsize, 16)]
    return [(digit & 0xFFFF).double() for digit in shifted[:-1]] + [shifted[-1].double()]


def _integer_product(a: Tensor, b: Tensor, bits: int) -> Tensor:
    """`a @ b` for integers, as int64 that is right in its low `bits` bits.

    It multiplies 16-bit digits in float64, because torch has no integer product on a GPU, and a slow one on the CPU.
    """
    pieces = zip(a.split(_MAX_EXACT_TERMS, -1), b.split(_MAX_EXACT_TERMS, -2), strict=True)
    pairs = (pair for piece in pieces for pair in itertools.product(*(enumerate(_limbs(x)) for x in piece)))
    return total((left @ right).long() << 16 * (i + j) for (i, left), (j, right) in pairs if 16 * (i + j) < bits)


def bare_product(xp: TorchBackend, a: Tensor, b: Tensor, out_dtype: str) -> Tensor:
    """`a @ b` in the accumulator's dtype, with no scales, bias or activation, and not yet rounded to `out_dtype`."""
    common = dtypes.common(dtypes.of(a), dtypes.of(b))
    accumulator = dtypes.accumulator(dtypes.of(a), dtypes.of(b), out_dtype)
    b = b.reshape(b.shape[-2:]) if math.prod(b.shape[:-2]) == 1 else b
    if not dtypes.is_inexact(accumulator):
        return xp.cast(_integer_product(a, b, dtypes.bits(accumulator)), accumulator)
    is_narrow = a.is_cuda and common in ("bfloat16", "float16") and accumulator == "float32"
    if is_narrow and b.ndim == 2:
        sums = torch.mm(xp.cast(a.flatten(0, -2), common), xp.cast(b, common), out_dtype=torch.float32)
        return sums.view(*a.shape[:-1], b.shape[-1])
    if is_narrow and a.ndim == b.ndim == 3 and len(a) == len(b):
        return torch.bmm(xp.cast(a, common), xp.cast(b, common), out_dtype=torch.float32)
    return xp.cast(a, accumulator) @ xp.cast(b, accumulator)


def _plain(xp: TorchBackend, x: Operands, options: Options) -> Results:
    x = folded(xp, x, options)
    dtype = options.out_dtype
    has_one_dtype = dtypes.of(x.a) == dtypes.of(x.b) == dtype
    if not has_epilogue(x, options) and has_one_dtype and dtypes.is_inexact(dtype) and not dtypes.is_fp8(dtype):
        return [x.a @ (x.b.reshape(x.b.shape[-2:]) if math.prod(x.b.shape[:-2]) == 1 else x.b)]
    return [epilogue(xp, [bare_product(xp, x.a, w, dtype) for w in weights(x)], x, options)]


binding.bind(RULES, _plain)
binding.bind(GATED_RULES, _plain)
_matmul = binding.public_body(MATMUL, autocast=("a", "b"))
_gated_matmul = binding.public_body(GATED_MATMUL, autocast=("a", "b", "up"))
_quantized_matmul = quantized.public_body(MATMUL, autocast=("a",))
_quantized_gated_matmul = quantized.public_body(GATED_MATMUL, autocast=("a",))
