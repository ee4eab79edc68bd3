"""ragged_dot on torch tensors."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jax_kernels.kernels.gemm import checks
from jax_kernels.kernels.gemm.ragged_plan import ALIGNMENT, RAGGED, Options
from jax_kernels.kernels.top_k.checks import flag
from jax_kernels.runtime.choice import check_implementation
from jax_kernels.runtime.tunable import Call, dtype_name
from jax_kernels.torch import dispatch, launcher, product
from jax_kernels.torch.matmul import autocast, result_dtype


def _result_shape(lhs: Tensor, rhs: Tensor, sizes: Tensor) -> tuple[int, ...]:
    return (lhs.shape[0], rhs.shape[2]) if rhs.ndim == 3 else (sizes.shape[0], lhs.shape[1], rhs.shape[1])


def _plain(lhs: Tensor, rhs: Tensor, sizes: Tensor, out_dtype: torch.dtype) -> Tensor:
    """It reads the sizes on the host, so it cannot be captured."""
    if lhs.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"no kernel serves this ragged_dot of {lhs.dtype}, and without one it cannot be captured")
    out = lhs.new_zeros(_result_shape(lhs, rhs, sizes), dtype=out_dtype)
    edges = itertools.accumulate(sizes.clamp(min=0).tolist(), initial=0)
    for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise(edges))):
        if rhs.ndim == 3:
            out[rows] = product.plain_sums(lhs[rows], rhs[group])
        else:
            out[group] = product.plain_sums(lhs[rows].mT, rhs[rows])
    return out


def _padding(shape: Any) -> list[int]:
    """For each axis, the zeros that the kernel needs after it. Rows and groups need none."""
    return [0, *(-size % ALIGNMENT for size in shape[1:])]


def _aligned(x: Tensor) -> Tensor:
    padding = _padding(x.shape)
    return functional.pad(x, [n for after in reversed(padding) for n in (0, after)]) if any(padding) else x


@launcher.remembered
def _plan(shapes: Any, dtype: torch.dtype, device: torch.device, options: Options, implementation: str | None) -> Any:
    padded = [(1, *map(sum, zip(shape, _padding(shape), strict=True)))[-3:] for shape in shapes[:2]]
    inputs = (*(launcher.array(shape, dtype) for shape in padded), launcher.array((1, *shapes[2]), torch.int32))
    return launcher.bind(RAGGED, Call(inputs, options), device, implementation)


def _multiply(lhs: Tensor, rhs: Tensor, sizes: Tensor, out_dtype: torch.dtype, implementation: str | None) -> Tensor:
    """With rhs [groups, k, n], the product. With rhs [m, n], each group's `lhs.T @ rhs`."""
    is_transposed = rhs.ndim == 3 and product.is_transposed(rhs)
    stored = rhs.mT if is_transposed else rhs
    options = Options(dtype_name(out_dtype), "rows" if rhs.ndim == 3 else "k", is_transposed)
    bound = _plan((lhs.shape, stored.shape, sizes.shape), lhs.dtype, lhs.device, options, implementation)
    if not bound:
        return _plain(lhs, rhs, sizes, out_dtype)
    (out,), shape = (
        bound(_aligned(lhs), _aligned(stored), launcher.narrow_counts(sizes)),
        _result_shape(lhs, rhs, sizes),
    )
    out = out[0].detach() if rhs.ndim == 3 else out  # Autograd lets nobody write to an op's result that is a view.
    return out if out.shape == shape else out[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)


def _fake(lhs: Tensor, rhs: Tensor, sizes: Tensor, out_dtype: torch.dtype, _: Any) -> Tensor:
    return lhs.new_empty(_result_shape(lhs, rhs, sizes), dtype=out_dtype)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.implementation = inputs[4]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    lhs, rhs, sizes = ctx.saved_tensors
    gradient = gradient.to(lhs.dtype)
    pairs = ((gradient, rhs.mT) if rhs.ndim == 3 else (rhs, gradient.mT), (lhs, gradient))
    found = [
        _operator(*pair, sizes, lhs.dtype, ctx.implementation) if needed else None
        for pair, needed in zip(pairs, ctx.needs_input_grad, strict=False)
    ]
    return *found, None, None, None


_operator = dispatch.define("ragged_dot", _multiply, _fake, _save, _backward)


@dispatch.once
def _check(lhs: Tensor, rhs: Tensor, sizes: Tensor, transpose_rhs: bool, implementation: str | None) -> None:
    launcher.check_tensors({"lhs": lhs, "rhs": rhs, "group_sizes": sizes})
    is_integer = launcher.holds_integers(sizes)
    checks.check_ragged(lhs.shape, rhs.shape, sizes, is_integer, flag(transpose_rhs, "transpose_rhs"))
    check_implementation(implementation)


def _ragged_dot(
    lhs: Tensor, rhs: Tensor, sizes: Tensor, transpose_rhs: bool, out_dtype: Any, implementation: str | None
) -> Tensor:
    _check(lhs, rhs, sizes, transpose_rhs, implementation)
    lhs, rhs = autocast(lhs, rhs.mT if transpose_rhs else rhs)
    out_dtype = result_dtype(lhs, rhs, out_dtype)
    if lhs.dtype != rhs.dtype or product.is_fp8(lhs.dtype):
        dtype = product.common_dtype(lhs.dtype, rhs.dtype)
        lhs, rhs = lhs.to(dtype), rhs.to(dtype)
    return _operator(lhs, rhs, sizes, out_dtype, implementation)


def ragged_dot(
    lhs: Tensor,
    rhs: Tensor,
    *,
    group_sizes: Tensor,
    transpose_rhs: bool = False,
    out_dtype: torch.dtype | None = None,
    implementation: str | None = None,
) -> Tensor:
    """`jk.ragged_dot` on torch tensors. `group_sizes` is by keyword because torch's own takes offsets there."""
    return dispatch.call(_ragged_dot, lhs, rhs, group_sizes, transpose_rhs, out_dtype, implementation)
