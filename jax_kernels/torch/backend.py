"""The array steps that definitions ask for (runtime/backend.py), in torch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from jax_kernels.runtime.backend import Shape
from jax_kernels.torch import launcher

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_exact": functional.gelu,
}


def _along(shape: Shape, axis: int, size: int) -> list[int]:
    return [size if i == axis % len(shape) else other for i, other in enumerate(shape)]


@dataclasses.dataclass
class ArraySteps:
    device: torch.device

    like_torch: ClassVar[bool] = True
    launch: ClassVar[Any] = staticmethod(launcher.run)
    broadcast: ClassVar[Any] = staticmethod(torch.broadcast_to)
    concatenate: ClassVar[Any] = staticmethod(torch.cat)
    where: ClassVar[Any] = staticmethod(torch.where)

    def is_symbolic(self, value: object) -> bool:
        return isinstance(value, torch.SymInt)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == getattr(torch, dtype) else x.to(getattr(torch, dtype))

    def moveaxis(self, x: Tensor, source: Sequence[int], destination: Sequence[int]) -> Tensor:
        return x.movedim(tuple(source), tuple(destination))

    def zeros(self, shape: Shape, dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=self.device)

    def activate(self, name: str | None, x: Tensor) -> Tensor:
        return _ACTIVATIONS[name](x)

    def times_slope(self, name: str | None, x: Tensor, factor: Tensor) -> Tensor:
        if name == "silu":
            sigmoid = torch.sigmoid(x)
            return factor * sigmoid * (1 + x * (1 - sigmoid))
        if name in ("gelu_tanh", "gelu_exact"):
            return torch.ops.aten.gelu_backward(factor, x, approximate="tanh" if name == "gelu_tanh" else "none")
        return torch.where(x > 0, factor, 0) if name else factor

    def counts(self, x: Tensor) -> Tensor:
        return x if x.dtype == torch.int32 else x.long().clamp(0, 2**31 - 1).int()

    def dense(self, x: Tensor) -> Tensor:
        return launcher.dense(x, 16)

    def pad(self, x: Tensor, rows: int, columns: int) -> Tensor:
        if x.itemsize == 1 and x.is_floating_point():  # fp8 cannot be padded as it is.
            return self.pad(x.view(torch.uint8), rows, columns).view(x.dtype)
        return functional.pad(x, (0, columns, 0, rows))

    def take(self, x: Tensor, positions: Tensor, axis: int) -> Tensor:
        shape = torch.broadcast_shapes(_along(x.shape, axis, 1), positions.shape)
        return x.expand(_along(shape, axis, x.shape[axis])).gather(axis, positions.expand(shape))

    def scatter(self, terms: Tensor, positions: Tensor, axis: int, size: int) -> Tensor:
        return terms.new_zeros(_along(terms.shape, axis, size)).scatter_add(axis, positions.expand(terms.shape), terms)

    def block(self, x: Tensor, start: int, size: int, axis: int) -> Tensor:
        return x.narrow(axis, min(start, x.shape[axis] - size), size)

    def with_block(self, x: Tensor, block: Tensor, start: int, axis: int) -> Tensor:
        self.block(x, start, block.shape[axis], axis).copy_(block)
        return x

    def loop(self, first: int, stop: int, step: Callable[[int, Any], Any], state: Any) -> Any:
        return functools.reduce(lambda state, number: step(number, state), range(first, stop), state)
