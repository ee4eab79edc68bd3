"""top_k on torch tensors, and its plain version."""

from typing import NamedTuple

import torch
from torch import Tensor

from jax_kernels.operations.operation import Results
from jax_kernels.operations.top_k import TOP_K, Operands, Options, within
from jax_kernels.runtime import dtypes
from jax_kernels.torch import binding, shortcut
from jax_kernels.torch.binding import Torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    """`jk.top_k` with torch's habits: int64 indices, and NaN of either sign above +inf.

    >>> jkt.top_k(torch.tensor([3.0, 7.0, 7.0, 1.0]), 2)
    TopK(values=tensor([7., 7.]), indices=tensor([1, 2]))
    """
    lengths = shortcut.by_value(shortcut.Count, lengths, x)
    return shortcut.call(_top_k, x, lengths, k, dim, largest, sorted, fill_index, implementation)


def _order_keys(x: Tensor) -> Tensor:
    """Signed integers in the kernels' order."""
    if x.dtype == torch.bool:
        return x.to(torch.int8)
    bits = x.view(_INTEGERS[x.itemsize])
    limits = torch.iinfo(bits.dtype)
    if not x.is_floating_point():
        return bits if x.dtype.is_signed else bits ^ limits.min
    negative_nans = round(1 / torch.finfo(x.dtype).eps) - 1  # Taking these off wraps them round to the top.
    return torch.where(bits < 0, bits ^ limits.max, bits) - negative_nans


def _plain(xp: Torch, operands: Operands, options: Options) -> Results:
    """A stable sort, because `torch.topk` leaves the order of ties open."""
    (x, lengths), k, largest = operands, options.k, options.largest
    keys = ~_order_keys(x) if largest else _order_keys(x)
    if lengths is not None:
        keys = torch.where(within(xp, lengths, x.shape[-1]), keys, torch.iinfo(keys.dtype).max)
    indices = keys.sort(stable=True).indices[..., :k]
    bits = x.view(_INTEGERS[x.itemsize]).gather(-1, indices)
    if lengths is not None:
        filled = within(xp, lengths, k)
        last = torch.full((), dtypes.last_value(dtypes.of(x), largest), dtype=x.dtype, device=x.device).view(bits.dtype)
        bits, indices = torch.where(filled, bits, last), torch.where(filled, indices, options.fill_index)
    return bits.view(x.dtype), indices


_SCHEMA = (
    "(Tensor x, SymInt k, bool largest, Tensor? lengths, SymInt fill_index, str? implementation) -> (Tensor, Tensor)"
)
binding.Binding(TOP_K, _SCHEMA, _plain)
_top_k = binding.public(TOP_K, pack=TopK)
