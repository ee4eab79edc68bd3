"""ragged_dot on torch tensors, and its plain version."""

import contextlib
import itertools

import torch
from torch import Tensor

from jax_kernels.operations.core import checks
from jax_kernels.operations.core.operation import Results, present
from jax_kernels.operations.quantized.fp8_activations import name_of
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.operations.ragged_dot import RULES
from jax_kernels.operations.ragged_dot import quantized as quantized_rules
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT, Operands, Options
from jax_kernels.torch import binding, dtensor, launcher, quantized, ragged_batches, replay
from jax_kernels.torch.custom_op import TorchBackend
from jax_kernels.torch.matmul import out_dtype_name
from jax_kernels.torch.quantized import Quantized
from jax_kernels.torch.replay import Count, by_value


def ragged_dot(
    lhs: Tensor | Quantized,
    rhs: Tensor | Quantized,
    *,
    group_sizes: Tensor | None = None,
    offsets: Tensor | None = None,
    group_offset: Tensor | int | None = None,
    transpose_rhs: bool = False,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    compute_dtype: torch.dtype | str | None = None,
    implementation: str | None = None,
) -> Tensor:
    """Multiplies each run of `group_sizes[g]` rows of `lhs` by `rhs[g]`.

    Rows in no group are zero, groups past the last row are cut, and a negative size or offset counts as zero. Where no
    kernel serves, it reads the sizes on the host, and so cannot be captured in a graph.

    Args:
      lhs: `[m, k]` of any numeric dtype, or a Quantized in fp8.
      rhs: `[groups, k, n]`, or a Quantized.
      group_sizes: `[groups]` integers. The kernels read them on the device.
      offsets: `[groups]` integers, in place of `group_sizes`: the groups' running ends, as torch's grouped product
        takes them.
      group_offset: an integer of shape `()` or `(1,)`, as in megablox. `group_sizes` then covers all groups, `rhs`
        holds those from this one on, and the other groups' rows are zero.
      transpose_rhs: whether `rhs` is `[groups, n, k]`. A Quantized needs it.
      bias: `[len(rhs), n]` real numbers, which are added to each group's rows before they are rounded.
      out_dtype: the result's dtype. By default it is as in `matmul`.
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      `[m, n]`.

    >>> jkt.ragged_dot(torch.ones(4, 1), torch.tensor([[[2.0]], [[3.0]]]), group_sizes=torch.tensor([1, 2]))[:, 0]
    tensor([2., 3., 3., 0.])
    """
    if (group_sizes is None) == (offsets is None):
        raise TypeError(
            f"ragged_dot takes either group_sizes or offsets, got {'neither' if offsets is None else 'both'}"
        )
    lhs_tensor = lhs.values if isinstance(lhs, Quantized) else lhs
    sizes = group_sizes if offsets is None else _sizes_from_offsets(lhs_tensor, offsets)
    start = by_value(Count, group_offset, lhs_tensor)
    dtype = None if out_dtype is None else out_dtype_name(out_dtype)
    with contextlib.nullcontext() if start is None else dtensor.plain_tensors_allowed(lhs_tensor):
        if lhs_tensor is not lhs or isinstance(rhs, Quantized):
            return _quantized_ragged_dot(
                lhs, rhs, sizes, start, bias, transpose_rhs, dtype, name_of(compute_dtype), implementation
            )
        return replay.call(
            _ragged_dot, lhs, rhs, sizes, start, bias, transpose_rhs, dtype, name_of(compute_dtype), implementation
        )


def _sizes_from_offsets(lhs: Tensor, offsets: Tensor) -> Tensor:
    launcher.check_tensors({"lhs": lhs, "offsets": offsets})
    checks.integers(offsets, "offsets")
    if offsets.ndim != 1:
        raise ValueError(f"offsets must be [groups], got shape {tuple(offsets.shape)}")
    return offsets.diff(prepend=offsets.new_zeros(1))


def _plain(xp: TorchBackend, x: Operands, options: Options) -> Results:
    """The plain version, which reads the sizes on the host, and so cannot be captured in a CUDA graph."""
    if options.compute_dtype:
        return quantized_rules.call_rounded(xp, x, options)
    if quantized_rules.dequantizes_all(xp, x, options):
        return quantized_rules.call_dequantized(xp, x, options)
    if xp.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"no kernel serves this ragged_dot of {x.lhs.dtype}, and without one it cannot be captured")
    (result,), rank = RAGGED_DOT.result_types(x, options), x.sizes.ndim - 1
    out, batch = xp.zeros(result.shape, result.dtype), result.shape[:rank]
    if out.is_meta:
        return [out]
    if isinstance(x.rhs, QuantizedView):
        x, options = quantized_rules.with_real_lhs(xp, x, options)
    whole = {name: xp.broadcast(y, (*batch, *y.shape[rank:])) for name, y in present(x).items()}
    for index in itertools.product(*map(range, batch)):
        member = Operands(**{name: y[index] for name, y in whole.items()})
        ragged_batches.multiply(xp, member, options, out[index])
    return [out]


binding.bind(RULES, _plain)
_ragged_dot = binding.public_body(RAGGED_DOT, autocast=("lhs", "rhs"))
_quantized_ragged_dot = quantized.public_body(RAGGED_DOT, autocast=("lhs",))
