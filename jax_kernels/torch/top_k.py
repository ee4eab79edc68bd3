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

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Below this, taking the maxima of chunks costs more than it saves.
_SHORTEST_CHUNK = 8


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
    """Signed integers in the kernels' order."""
    if x.dtype == torch.bool:
        return x.to(torch.int8)
    bits = x.view(_INTEGERS[x.itemsize])
    limits = torch.iinfo(bits.dtype)
    if not x.is_floating_point():
        return bits if x.dtype.is_signed else bits ^ limits.min
    negative_nans = round(1 / torch.finfo(x.dtype).eps) - 1  # Taking these off wraps them round to the top.
    return (bits >> 8 * x.itemsize - 1).bitwise_and_(limits.max).bitwise_xor_(bits).sub_(negative_nans)


def _ranked(keys: Tensor, k: int) -> Tensor:
    """The places of the k largest keys. `torch.topk` leaves the order of ties open, so it is given none."""
    if keys.itemsize == 8:
        return keys.sort(stable=True, descending=True).indices[..., :k]
    return torch.arange(keys.shape[-1], 0, -1, device=keys.device).add(keys, alpha=1 << 32).topk(k).indices


def _best(keys: Tensor, k: int) -> Tensor:
    """The same for long rows. Every winner lies in the k chunks with the largest maxima, or after the last chunk."""
    n = keys.shape[-1]
    if (chunk := math.isqrt(n // k)) < _SHORTEST_CHUNK:
        return _ranked(keys, k)
    whole, steps = n - n % chunk, torch.arange(chunk, device=keys.device)
    starts = _ranked(keys[..., :whole].unflatten(-1, (-1, chunk)).amax(-1), k).sort().values * chunk
    rest = (whole + steps[: n % chunk]).expand(*keys.shape[:-1], -1)
    places = torch.cat([(starts[..., None] + steps).flatten(-2), rest], -1)
    return places.gather(-1, _ranked(keys.gather(-1, places), k))


def _plain(xp: TorchBackend, operands: Operands, options: Options) -> Results:
    (x, lengths), k, largest = operands, options.k, options.largest
    keys = _order_keys(x) if largest else ~_order_keys(x)
    if lengths is not None:
        keys = torch.where(within(xp, lengths, x.shape[-1]), keys, torch.iinfo(keys.dtype).min)
    indices = _best(keys, k)
    bits = xp.take(x.view(_INTEGERS[x.itemsize]), indices, -1)
    if lengths is not None:
        filled = within(xp, lengths, k)
        last = torch.full((), dtypes.last_value(dtypes.of(x), largest), dtype=x.dtype, device=x.device).view(bits.dtype)
        bits, indices = torch.where(filled, bits, last), torch.where(filled, indices, options.fill_index)
    return bits.view(x.dtype), indices


binding.bind(RULES, _plain)
_top_k = binding.public(TOP_K, pack=lambda values, indices: TopK(values.contiguous(), indices.contiguous()))
