"""top_k on torch tensors."""

import math
from typing import Any, NamedTuple

import torch

from jax_kernels.kernels.top_k import checks
from jax_kernels.kernels.top_k.plan import TOP_K, Options
from jax_kernels.runtime.choice import check_implementation
from jax_kernels.runtime.tunable import Call
from jax_kernels.torch import dispatch, launcher

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TopK(NamedTuple):
    values: torch.Tensor
    indices: torch.Tensor


def _order_keys(x: torch.Tensor) -> torch.Tensor:
    """Signed integers in the kernels' order."""
    if x.dtype == torch.bool:
        return x.to(torch.int8)
    bits = x.view(_INTEGERS[x.itemsize])
    limits = torch.iinfo(bits.dtype)
    if not x.is_floating_point():
        return bits if x.dtype.is_signed else bits ^ limits.min
    negative_nans = round(1 / torch.finfo(x.dtype).eps) - 1  # Taking these off wraps them round to the top.
    return torch.where(bits < 0, bits ^ limits.max, bits) - negative_nans


def _last_value(dtype: torch.dtype, largest: bool) -> Any:
    if dtype == torch.bool:
        return not largest
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max


def _within(lengths: torch.Tensor, size: int) -> torch.Tensor:
    return torch.arange(size, device=lengths.device) < lengths[..., None]


def _plain(x: torch.Tensor, k: int, largest: bool, lengths: torch.Tensor | None, fill_index: int) -> list[torch.Tensor]:
    """A stable sort, because `torch.topk` leaves the order of ties open."""
    keys = ~_order_keys(x) if largest else _order_keys(x)
    if lengths is not None:
        keys = torch.where(_within(lengths, x.shape[-1]), keys, torch.iinfo(keys.dtype).max)
    indices = keys.sort(stable=True).indices[..., :k].contiguous()
    bits = x.view(_INTEGERS[x.itemsize]).gather(-1, indices)
    if lengths is not None:
        filled = _within(lengths, k)
        last = torch.full((), _last_value(x.dtype, largest), dtype=x.dtype, device=x.device).view(bits.dtype)
        bits, indices = torch.where(filled, bits, last), torch.where(filled, indices, fill_index)
    return [bits.contiguous().view(x.dtype), indices.contiguous()]


@launcher.remembered
def _plan(
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    limited: bool,
    implementation: str | None,
    *options: Any,
) -> launcher.Bound | None:
    k, largest, fill_index = options
    inputs = (launcher.array(shape, dtype), launcher.array(shape[:-1], torch.int32))[: 1 + limited]
    return launcher.bind(TOP_K, Call(inputs, Options(k, largest, fill_index, like_torch=True)), device, implementation)


def _select(
    x: torch.Tensor, k: int, largest: bool, lengths: torch.Tensor | None, fill_index: int, implementation: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Along the last dimension."""
    lengths = None if lengths is None else launcher.narrow_counts(lengths)
    bound = _plan(x.shape, x.dtype, x.device, lengths is not None, implementation, k, largest, fill_index)
    if not bound:
        values, indices = _plain(x, k, largest, lengths, fill_index)
    else:
        values, indices = bound(x) if lengths is None else bound(x, lengths.expand(x.shape[:-1]))
    return values, indices


def _fake(x: torch.Tensor, k: int, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty((*x.shape[:-1], k)), x.new_empty((*x.shape[:-1], k), dtype=torch.int64)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(output[1], inputs[3])


def _backward(ctx: Any, gradient: torch.Tensor, _: Any) -> tuple[Any, ...]:
    indices, lengths = ctx.saved_tensors
    if lengths is not None:
        filled = _within(lengths, indices.shape[-1])
        gradient, indices = torch.where(filled, gradient, 0), torch.where(filled, indices, 0)
    return gradient.new_zeros(ctx.shape).scatter_add(-1, indices, gradient), None, None, None, None, None


_operator = dispatch.define("top_k", _select, _fake, _save, _backward)


@dispatch.once
def _check(
    x: torch.Tensor, lengths: Any, k: int, dim: int, largest: bool, sorted: bool, fill_index: int, implementation: Any
) -> tuple[Any, ...]:
    launcher.check_tensors({"x": x}, lengths=lengths)
    if x.dtype.is_complex or (x.itemsize == 1 and x.dtype.is_floating_point):
        raise TypeError(f"x must hold integers, or real numbers of 16 bits or more, got {x.dtype}")
    shape = x.shape
    dim = checks.check_axis(dim, shape, "dim")
    k = k if isinstance(k, torch.SymInt) else checks.integer(k, "k")
    checks.check_k(k, shape[dim])
    checks.flag(sorted, "sorted")
    check_implementation(implementation)
    if lengths is not None:
        rows = shape[:dim] + shape[dim + 1 :]
        checks.check_lengths(lengths.shape, lengths.dtype, launcher.holds_integers(lengths), rows)
    return k, dim, checks.flag(largest, "largest"), checks.check_fill_index(fill_index), implementation


def _top_k(x: torch.Tensor, lengths: Any, *options: Any) -> TopK:
    k, dim, largest, fill_index, implementation = _check(x, lengths, *options)
    rest = k, largest, lengths, fill_index, implementation
    if dim == x.ndim - 1:
        return TopK(*_operator(x, *rest))
    values, indices = _operator(x.movedim(dim, -1), *rest)
    return TopK(values.movedim(-1, dim), indices.movedim(-1, dim))


def top_k(
    x: torch.Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    lengths: torch.Tensor | int | None = None,
    fill_index: int = -1,
    implementation: str | None = None,
) -> TopK:
    """`jk.top_k` with torch's habits: int64 indices, and NaN of either sign above +inf.

    >>> jkt.top_k(torch.tensor([3.0, 7.0, 7.0, 1.0]), 2)
    TopK(values=tensor([7., 7.]), indices=tensor([1, 2]))
    """
    if isinstance(lengths, int) and isinstance(x, torch.Tensor):
        lengths = torch.full((), max(0, min(lengths, 2**31 - 1)), dtype=torch.int32, device=x.device)
    return dispatch.call(_top_k, x, lengths, k, dim, largest, sorted, fill_index, implementation)
