"""The custom op behind matmul and gated_matmul, its plain torch version, and its derivative.

The tensors are a, b, up, a_scale, b_scale and bias; all but the first two may be None. a and b have two
dimensions or more, and any transposing is in their strides.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jax_kernels.kernels.gemm.layout import Steps, lay_out
from jax_kernels.kernels.gemm.plan import GEMM, VECTORS, Options
from jax_kernels.runtime.tunable import Call, dtype_name
from jax_kernels.torch import dispatch, launcher

_EXTRAS = ("up", *VECTORS)
_ACTIVATIONS: dict[str | None, Any] = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_exact": functional.gelu,
}


def is_fp8(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize == 1)


def common_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """The dtype that holds the values of both."""
    wide = [dtype for dtype in (a, b) if not is_fp8(dtype)]
    if len(wide) < 2 and not any(dtype.is_floating_point for dtype in wide):
        return torch.bfloat16
    return functools.reduce(torch.promote_types, wide)


def sum_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    common = common_dtype(a, b)
    return torch.promote_types(common, torch.float32) if common.is_floating_point else common


def plain_sums(a: Tensor, b: Tensor) -> Tensor:
    common, wide = common_dtype(a.dtype, b.dtype), sum_dtype(a.dtype, b.dtype)
    if a.is_cuda and common != wide and b.ndim == 2:
        sums = torch.mm(a.flatten(0, -2).to(common), b.to(common), out_dtype=wide)
        return sums.view(*a.shape[:-1], b.shape[-1])
    return a.to(wide) @ b.to(wide)


def without_autocast(x: Tensor) -> Any:
    """Entering an autocast costs as much as a launch, so it is entered only to leave another."""
    return (
        torch.autocast(x.device.type, enabled=False)
        if torch._C._is_any_autocast_enabled()
        else contextlib.nullcontext()
    )


def _plain(a: Tensor, b: Tensor, extras: Sequence[Any], activation: str | None, out_dtype: torch.dtype) -> Tensor:
    up, a_scale, b_scale, bias = extras
    with without_autocast(a):
        if (
            a.dtype == b.dtype == out_dtype
            and not is_fp8(a.dtype)
            and not activation
            and all(x is None for x in extras)
        ):
            return (a @ b).contiguous()
        out = plain_sums(a, b)
        for operation, x in ((torch.mul, a_scale), (torch.mul, b_scale), (torch.add, bias)):
            out = out if x is None else operation(out, x.to(torch.promote_types(out.dtype, torch.float32)))
        out = _ACTIVATIONS[activation](out)
        return (out if up is None else out * plain_sums(a, up)).to(out_dtype).contiguous()


def prepare(x: Tensor, steps: Steps) -> Tensor:
    x = x.to(getattr(torch, steps.dtype))
    x = x.mT if steps.swap else x
    if steps.pad:  # through bytes, because fp8 cannot be padded
        x = functional.pad(x.contiguous().view(torch.uint8), (0, steps.pad * x.itemsize)).view(x.dtype)
    return x.expand(steps.expanded)


def is_transposed(x: Tensor) -> bool:
    """Whether the kernel can read `x.mT` in place, but not `x`."""
    return not x.is_contiguous() and x.mT.is_contiguous()


@launcher.remembered
def _plan(types: Any, device: torch.device, flags: Any, out_dtype: torch.dtype, implementation: str | None) -> Any:
    """The launch, and for each operand the steps that it needs first, if any."""
    present = [x for x in types if x]
    rank = max(len(shape) for shape, _ in present)
    operands = [launcher.array((1,) * (rank - len(shape)) + shape, dtype) for shape, dtype in present]
    extras = tuple(name for name, x in zip(_EXTRAS, types[2:], strict=True) if x)
    layout = lay_out(operands, Options(dtype_name(out_dtype), flags[0], flags[1], flags[2], extras))
    call = Call(tuple(steps.array for steps in layout.steps), layout.options)
    needed = [steps if steps.changes(x) else None for steps, x in zip(layout.steps, operands, strict=True)]
    return launcher.bind(GEMM, call, device, implementation, layout.result), needed


def _multiply(
    a: Tensor,
    b: Tensor,
    up: Tensor | None,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype,
    implementation: str | None,
) -> Tensor:
    transpose_a, transpose_b = is_transposed(a), is_transposed(b)
    stored = [a.mT if transpose_a else a, b, up, a_scale, b_scale, bias]
    if transpose_b:
        stored[1:3] = b.mT, None if up is None else up.mT
    types = tuple(None if x is None else (x.shape, x.dtype) for x in stored)
    bound, needed = _plan(types, a.device, (transpose_a, transpose_b, activation), out_dtype, implementation)
    if not bound:
        return _plain(a, b, (up, a_scale, b_scale, bias), activation, out_dtype)
    present = [x for x in stored if x is not None]
    return bound(*[prepare(x, steps) if steps else x for x, steps in zip(present, needed, strict=True)])[0]


def _fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), dtype=rest[-2])


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.activation, _, ctx.implementation = inputs[6:]


def _through_activation(gradient: Tensor, x: Tensor, activation: str | None) -> Tensor:
    if activation == "relu":
        return torch.where(x > 0, gradient, 0)
    if activation == "silu":
        sigmoid = torch.sigmoid(x)
        return gradient * sigmoid * (1 + x * (1 - sigmoid))
    return torch.ops.aten.gelu_backward(gradient, x, approximate="tanh" if activation == "gelu_tanh" else "none")


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    a, b, up, a_scale, b_scale, bias = ctx.saved_tensors
    needs, common, wide = ctx.needs_input_grad, common_dtype(a.dtype, b.dtype), sum_dtype(a.dtype, b.dtype)

    def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return multiply(left, right, None, None, None, None, None, wide if is_fp8(dtype) else dtype, ctx.implementation)

    def scaled(x: Tensor, *scales: Any) -> Tensor:
        return functools.reduce(torch.mul, [scale.to(wide) for scale in scales if scale is not None], x)

    def total(x: Tensor, like: Tensor) -> Tensor:
        return x.to(wide).sum_to_size(like.shape).to(like.dtype) if x.shape != like.shape else x.to(like.dtype)

    # The sums were never stored, so they are computed again where the derivative depends on them.
    sums: Any = product(a, b, wide) if ctx.activation or up is not None or needs[3] or needs[4] else None
    terms = []  # each weight, with the gradient of its sums
    if ctx.activation or up is not None:
        inner = scaled(sums, a_scale, b_scale) + (0 if bias is None else bias.to(wide))
        gradient = gradient.to(wide)
        if up is not None:
            terms.append((2, up, (gradient * _ACTIVATIONS[ctx.activation](inner)).to(common)))
            gradient = gradient * product(a, up, wide)
        gradient = _through_activation(gradient, inner, ctx.activation) if ctx.activation else gradient
    terms.append((1, b, scaled(gradient, a_scale, b_scale).to(common)))

    found: list[Any] = [None] * 9
    if needs[0]:
        whole = len(terms) == 1 and a.shape[:-2] == gradient.shape[:-2]
        found[0] = total(
            functools.reduce(torch.add, [product(d, w.mT, a.dtype if whole else wide) for _, w, d in terms]), a
        )
    for position, weight, d in terms:
        if needs[position] and weight.ndim == 2:
            found[position] = total(product(a.flatten(0, -2).mT, d.flatten(0, -2), weight.dtype), weight)
        elif needs[position]:
            found[position] = total(product(a.mT, d, wide), weight)
    for position, vector, other in ((3, a_scale, b_scale), (4, b_scale, a_scale)):
        found[position] = total(scaled(gradient * sums, other), vector) if needs[position] else None
    found[5] = total(gradient, bias) if needs[5] else None
    return tuple(found)


multiply = dispatch.define("matmul", _multiply, _fake, _save, _backward)
