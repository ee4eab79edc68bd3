"""top_k on torch tensors, and its plain version."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.top_k import RULES
from jax_kernels.operations.top_k.definition import TOP_K, Operands, Options, within
from jax_kernels.runtime import dtypes
from jax_kernels.torch import binding, replay
from jax_kernels.torch.custom_op import TorchBackend

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# With shorter chunks than this, taking their maxima costs more than it saves.
_MIN_CHUNK_LENGTH = 8


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def top_k(
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    lengths: Tensor | int | None = None,
    fill_index: int = -1,
    implementation: str | None = None,
) -> TopK:
    """The k best entries along a dimension, bit for bit those of a stable sort.

    NaN of either sign ranks above +inf, and +0 above -0. The lower index comes first among equals.

    Args:
      x: any shape, with integers or floats.
      k: from 0 to the size of the selected axis.
      dim: the dimension to select along. Any but the last costs a transpose.
      largest: False takes the smallest entries, in ascending order.
      sorted: False allows any order, which is the same on every run.
      lengths: integers, in the shape of `x` without the selected axis, or a shape of that rank that broadcasts to it,
        or one number. Only the first `lengths[i]` entries of row `i` are read.
      fill_index: the index in the slots that a short row leaves over. They come last, and hold the value that ranks
        last.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      A named tuple of `values` and int64 `indices`, in the shape of `x` with `k` along `dim`.

    >>> jkt.top_k(torch.tensor([3.0, 7.0, 7.0, 1.0]), 2)
    TopK(values=tensor([7., 7.]), indices=tensor([1, 2]))
    """
    lengths = replay.by_value(replay.Count, lengths, x)
    return replay.call(_top_k, x, lengths, k, dim, largest, sorted, fill_index, implementation)


def _order_keys(x: Tensor) -> Tensor:
    """Maps values to signed integers that sort as the kernels rank the values, with NaN of either sign highest."""
    if x.dtype == torch.bool:
        return x.to(torch.int8)
    bits = x.view(_INTEGER_OF_SIZE[x.itemsize])
    limits = torch.iinfo(bits.dtype)
    if not x.is_floating_point():
        return bits if x.dtype.is_signed else bits ^ limits.min
    # The negative NaNs have the lowest keys. Subtracting their number from all keys wraps them round to the top.
    negative_nans = round(1 / torch.finfo(x.dtype).eps) - 1
    return (bits >> 8 * x.itemsize - 1).bitwise_and_(limits.max).bitwise_xor_(bits).sub_(negative_nans)


def _stable_top_k(keys: Tensor, k: int) -> Tensor:
    """The indices of the k largest keys, with the lower index first among equals.

    `torch.topk` leaves the order of ties open. So it is given each key with its reversed index in the low 32 bits, and
    keys of 64 bits, which have no room for that, are sorted.
    """
    if keys.itemsize == 8:
        return keys.sort(stable=True, descending=True).indices[..., :k]
    return torch.arange(keys.shape[-1], 0, -1, device=keys.device).add(keys, alpha=1 << 32).topk(k).indices


def _chunked_top_k(keys: Tensor, k: int) -> Tensor:
    """The indices of the k largest keys, with the lower index first among equals, found quickly in long rows.

    A row is cut into chunks, and only some are searched: each of the k largest keys lies in one of the k chunks with
    the largest maxima, or in the remainder after the last whole chunk.
    """
    n = keys.shape[-1]
    if (chunk_length := math.isqrt(n // k)) < _MIN_CHUNK_LENGTH:
        return _stable_top_k(keys, k)
    chunked_length, offsets = n - n % chunk_length, torch.arange(chunk_length, device=keys.device)
    maxima = keys[..., :chunked_length].unflatten(-1, (-1, chunk_length)).amax(-1)
    starts = _stable_top_k(maxima, k).sort().values * chunk_length
    remainder = (chunked_length + offsets[: n % chunk_length]).expand(*keys.shape[:-1], -1)
    candidates = torch.cat([(starts[..., None] + offsets).flatten(-2), remainder], -1)
    return candidates.gather(-1, _stable_top_k(keys.gather(-1, candidates), k))


def _plain(xp: TorchBackend, operands: Operands, options: Options) -> Results:
    (x, lengths), k, largest = operands, options.k, options.largest
    keys = _order_keys(x) if largest else ~_order_keys(x)
    if lengths is not None:
        keys = torch.where(within(xp, lengths, x.shape[-1]), keys, torch.iinfo(keys.dtype).min)
    indices = _chunked_top_k(keys, k)
    bits = xp.take(x.view(_INTEGER_OF_SIZE[x.itemsize]), indices, -1)
    if lengths is not None:
        is_within_length = within(xp, lengths, k)
        fill_value = torch.full((), dtypes.last_value(dtypes.of(x), largest), dtype=x.dtype, device=x.device)
        bits = torch.where(is_within_length, bits, fill_value.view(bits.dtype))
        indices = torch.where(is_within_length, indices, options.fill_index)
    return bits.view(x.dtype), indices


binding.bind(RULES, _plain)
_top_k = binding.public_body(TOP_K, pack=lambda values, indices: TopK(values.contiguous(), indices.contiguous()))
