"""A linear layer whose weight is a Quantized."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import jax_kernels.torch as jkt


def loaded(weight: jkt.Quantized) -> jkt.Quantized:
    """The weight with its leaves at hand. accelerate brings those of an offloaded module only when it is called."""
    return weight() if "_hf_hook" in vars(weight) else weight


def _frozen_error() -> RuntimeError:
    return RuntimeError(
        "a quantised weight cannot be changed. To merge an adapter, load the plain model and merge there"
    )


class _Dequantized(Tensor):
    """What `layer.weight` gives to code that reads it. It is dequantised only if its values are used."""

    quantized: jkt.Quantized
    _is_hf_initialized = True

    def __new__(cls, weight: jkt.Quantized, dtype: torch.dtype) -> "_Dequantized":
        stand_in = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=dtype, device=weight.device)
        stand_in.quantized = weight
        return stand_in

    @property
    def data(self) -> "_Dequantized":
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise _frozen_error()

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function._schema.is_mutable and isinstance(args[0], cls):
            raise _frozen_error()

        def real(x: Any) -> Any:
            if isinstance(x, cls):
                return loaded(x.quantized).dequantize().to(x.dtype)
            return list(map(real, x)) if isinstance(x, list | tuple) else x

        return function(*map(real, args), **{name: real(x) for name, x in (kwargs or {}).items()})


class QuantizedLinear(nn.Linear):
    """A linear layer with a frozen, quantised weight. It is an `nn.Linear`, since PEFT adapts no other kind."""

    def __init__(self, weight: jkt.Quantized, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.quantized, self.dtype = weight, dtype
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:
        return _Dequantized(self.quantized, self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return jkt.matmul(x, loaded(self._modules["quantized"]), transpose_b=True, bias=self._parameters["bias"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        """Follows a change of dtype, as a layer with a plain weight would."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)
