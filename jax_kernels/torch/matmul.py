"""matmul and gated_matmul on torch tensors: their checks, and their arguments in the form that the op takes."""

from typing import Any

import torch
from torch import Tensor

from jax_kernels.kernels.gemm import checks
from jax_kernels.kernels.top_k.checks import flag
from jax_kernels.runtime.choice import check_implementation
from jax_kernels.torch import dispatch, launcher, product


def autocast(*operands: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, operands take its dtype, as those of `torch.mm` do. Scales and bias never do."""
    kind = "cuda" if operands[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if x.dtype in (torch.float32, torch.bfloat16, torch.float16) else x for x in operands)


def result_dtype(a: Tensor, b: Tensor, out_dtype: Any) -> torch.dtype:
    if out_dtype is None:
        is_fp8 = product.is_fp8(a.dtype) or product.is_fp8(b.dtype)
        return torch.bfloat16 if is_fp8 else a.dtype if a.dtype == b.dtype else torch.promote_types(a.dtype, b.dtype)
    if not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch dtype, got {out_dtype!r}")
    return out_dtype


def _run(a: Tensor, b: Tensor, extras: list[Any], activation: Any, out_dtype: Any, implementation: Any) -> Tensor:
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    out = product.multiply(left, right, *extras, activation, result_dtype(a, b, out_dtype), implementation)
    out = out if a.ndim > 1 else out.squeeze(-2)
    return out if b.ndim > 1 else out.squeeze(-1)


def _as_scale(scale: Any, like: Any) -> Any:
    is_number = isinstance(scale, (int, float)) and isinstance(like, Tensor)
    return torch.full((), scale, dtype=torch.float32, device=like.device) if is_number else scale


@dispatch.once
def _check_matmul(a: Tensor, b: Tensor, a_scale: Any, b_scale: Any, bias: Any, *options: Any) -> None:
    transpose_a, transpose_b, activation, _, implementation = options
    vectors = {"a_scale": a_scale, "b_scale": b_scale, "bias": bias}
    launcher.check_tensors({"a": a, "b": b}, **vectors)
    shapes = checks.check_product(a.shape, b.shape, flag(transpose_a, "transpose_a"), flag(transpose_b, "transpose_b"))
    for name, x in vectors.items():
        if x is not None:
            checks.check_vector(name, x.shape, shapes)
    checks.check_activation(activation)
    check_implementation(implementation)


def _matmul(
    a: Tensor, b: Tensor, a_scale: Any, b_scale: Any, bias: Any, transpose_a: bool, transpose_b: bool, *options: Any
) -> Tensor:
    _check_matmul(a, b, a_scale, b_scale, bias, transpose_a, transpose_b, *options)
    a, b = autocast(a, b)
    a, b = a.mT if transpose_a and a.ndim > 1 else a, b.mT if transpose_b and b.ndim > 1 else b
    return _run(a, b, [None, a_scale, b_scale, bias], *options)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    a_scale: Tensor | float | None = None,
    b_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    implementation: str | None = None,
) -> Tensor:
    """`jk.matmul` on torch tensors. A transposed view, such as `weight.T`, is read in place.

    >>> jkt.matmul(torch.ones(2, 8), torch.ones(8, 2), bias=torch.tensor([0.0, -9.0]), activation="relu")[0]
    tensor([8., 0.])
    """
    tensors = a, b, _as_scale(a_scale, a), _as_scale(b_scale, a), bias
    return dispatch.call(_matmul, *tensors, transpose_a, transpose_b, activation, out_dtype, implementation)


@dispatch.once
def _check_gated(
    x: Tensor, w_gate: Tensor, w_up: Tensor, activation: Any, transpose_w: bool, implementation: Any
) -> None:
    launcher.check_tensors({"x": x, "w_gate": w_gate, "w_up": w_up})
    checks.check_product(x.shape, w_gate.shape, False, flag(transpose_w, "transpose_w"), ("x", "w_gate"))
    checks.check_activation(activation)
    check_implementation(implementation)


def _gated(x: Tensor, w_gate: Tensor, w_up: Tensor, activation: Any, transpose_w: bool, implementation: Any) -> Tensor:
    _check_gated(x, w_gate, w_up, activation, transpose_w, implementation)
    x, w_gate, w_up = autocast(x, w_gate, w_up)
    checks.check_weights(w_gate, w_up)  # Autocast may have made their dtypes alike.
    w_gate, w_up = (w_gate.mT, w_up.mT) if transpose_w else (w_gate, w_up)
    return _run(x, w_gate, [w_up, None, None, None], activation, None, implementation)


def gated_matmul(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    *,
    activation: str | None = "silu",
    transpose_w: bool = False,
    implementation: str | None = None,
) -> Tensor:
    """`jk.gated_matmul` on torch tensors. The weights of two `nn.Linear` layers need `transpose_w=True`."""
    return dispatch.call(_gated, x, w_gate, w_up, activation, transpose_w, implementation)
