"""Lazy logits, which are not computed until something other than the loss needs them.

A model's head gives these in place of a tensor. They record the steps that models take between the head and the loss:
casts, reshapes, slices of the tokens, scaling and a soft cap. If `F.cross_entropy` then gets them, the fused loss runs.
Any other use computes them with the model's own steps. So the model's own code decides what the loss is.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import jax_kernels.torch as jkt
from jax_kernels.transformers.linear import QuantizedLinear

Step = Callable[[Tensor], Tensor]


@dataclasses.dataclass
class _History:
    """One call of a head, and the steps that were recorded after it."""

    hidden: Tensor
    table: Tensor | jkt.Quantized
    bias: Tensor | None
    has_gradients: bool  # whether gradients were enabled at the head
    steps: list[tuple[int, Step]]  # Step i makes tensor i + 1 from an earlier one.
    tensors: list[Tensor]  # It is empty until the logits are computed.
    is_fused: bool = False

    @property
    def is_lazy(self) -> bool:
        """Whether a further step can be recorded. Under another grad mode than the head's, it must be computed."""
        return not self.tensors and torch.is_grad_enabled() == self.has_gradients

    def computed(self) -> list[Tensor]:
        """Computes the tensors of all steps at once, since the caller may change one of them in place."""
        if not self.tensors:
            with torch.set_grad_enabled(self.has_gradients):
                linear = jkt.linear if isinstance(self.table, jkt.Quantized) else functional.linear
                self.tensors.append(linear(self.hidden, self.table, self.bias))
                for source, step in self.steps:
                    self.tensors.append(step(self.tensors[source]))
        return self.tensors


def _computed(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_computed, x))
    return x.tensor() if isinstance(x, LazyLogits) else x


@dataclasses.dataclass(eq=False)
class LazyLogits:
    """Stands for `scale * z`, or for `scale * tanh(inner_scale * z)`, where z is `hidden @ table.T + bias`."""

    history: _History
    number: int  # its position among the history's tensors
    hidden: Tensor
    dtype: torch.dtype
    scale: float = 1.0
    inner_scale: float | None = None

    @classmethod
    def of(cls, head: nn.Linear, hidden: Tensor) -> "LazyLogits":
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        table = head.quantized if isinstance(head, QuantizedLinear) else head.weight
        return cls(_History(hidden, table, head.bias, torch.is_grad_enabled(), [], []), 0, hidden, dtype)

    def tensor(self) -> Tensor:
        return self.history.computed()[self.number]

    def _after(self, step: Step, is_fusible: bool = True, **changes: Any) -> "LazyLogits | Tensor":
        """Records a step that the fused loss can take, with its changes to the fields, and computes any other."""
        if not (is_fusible and self.history.is_lazy):
            return step(self.tensor())
        self.history.steps.append((self.number, step))
        return dataclasses.replace(self, number=len(self.history.steps), **changes)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.history.table.shape[0]])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "LazyLogits | Tensor":
        like = self.hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        is_fusible = like.is_floating_point() and like.device == self.device
        return self._after(lambda x: x.to(*args, **kwargs), is_fusible, dtype=like.dtype)

    def contiguous(self) -> "LazyLogits | Tensor":
        return self._after(Tensor.contiguous)

    def reshape(self, *shape: Any) -> "LazyLogits | Tensor":
        if len(shape) < 2 or shape[-1] != self.shape[-1]:
            return self.tensor().reshape(*shape)
        return self._after(lambda x: x.reshape(shape), hidden=self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))

    def view(self, *shape: Any) -> "LazyLogits | Tensor":
        return self.reshape(*shape) if len(shape) > 1 else self.tensor().view(*shape)

    def __getitem__(self, index: Any) -> "LazyLogits | Tensor":
        items = index if isinstance(index, tuple) else ()
        is_sliced = bool(items) and all(item is ... or isinstance(item, slice) for item in items)
        if not is_sliced or items[-1] != slice(None):
            return self.tensor()[index]
        return self._after(lambda x: x[index], hidden=self.hidden[index])

    def __mul__(self, factor: Any) -> "LazyLogits | Tensor":
        if type(factor) not in (int, float) or factor <= 0:
            return self.tensor() * _computed(factor)
        return self._after(lambda x: x * factor, scale=self.scale * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "LazyLogits | Tensor":
        if type(divisor) not in (int, float) or divisor <= 0:
            return self.tensor() / _computed(divisor)
        return self._after(lambda x: x / divisor, scale=self.scale / divisor)

    def tanh(self) -> "LazyLogits | Tensor":
        return self._after(torch.tanh, self.inner_scale is None, scale=1.0, inner_scale=self.scale)

    def float(self) -> "LazyLogits | Tensor":
        return self._after(Tensor.float, dtype=torch.float32)

    def _loss(self, labels: Tensor, options: Mapping[str, Any]) -> Tensor | None:
        """The fused loss, or None if `F.cross_entropy` with these keywords would compute something else."""
        is_plain = all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
        if not (is_plain and self.history.is_lazy):
            return None
        if self.hidden.ndim != 2 or labels.is_floating_point() or options["ignore_index"] >= 0:
            return None
        factor = self.scale if self.inner_scale is None else self.scale * self.inner_scale
        self.history.is_fused = True
        return jkt.linear_cross_entropy(
            self.hidden,
            self.history.table,
            labels,
            reduction=options["reduction"],
            temperature=1.0 if math.isclose(factor, 1) else 1 / factor,
            bias=self.history.bias,
            soft_cap=None if self.inner_scale is None else 1 / self.inner_scale,
            label_smoothing=options.get("label_smoothing", 0.0),
        )

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, LazyLogits) and function is torch.tanh and not kwargs:
            return first.tanh()
        if isinstance(first, LazyLogits) and function is functional.cross_entropy:
            loss = first._loss(_computed(args[1]), kwargs)
            if loss is not None:
                return loss
        return function(*_computed(args), **{name: _computed(x) for name, x in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda logits, *args: getattr(logits.tensor(), name)(*_computed(args))


# Python looks operators up in the class, and not through `__getattr__`.
for _name in "add radd iadd sub rsub isub imul rtruediv itruediv pow matmul neg eq ne lt le gt ge len setitem".split():
    setattr(LazyLogits, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
