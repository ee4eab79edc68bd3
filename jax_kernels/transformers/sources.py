"""A quantised checkpoint as a `state_dict` that transformers can load, whose tensors are read when it asks for them.

transformers renames a checkpoint's tensors, and stacks, joins, splits or reorders them, in a way of its own for each
family. So in place of a quantised weight it gets a column of numbers, one for each row. Where those numbers end up says
which rows make up each of the model's weights.
"""

import bisect
import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

import jax_kernels.torch as jkt
from jax_kernels.checkpoints import reading, rows
from jax_kernels.checkpoints.folder import Checkpoint
from jax_kernels.checkpoints.layer import Leaves, Parts
from jax_kernels.torch.load_checkpoint import converted


@dataclasses.dataclass
class _Unread:
    """A tensor that is not read yet. transformers takes `[...]` of it, as of a safetensors entry, then calls `to`."""

    to: Callable[..., Tensor]

    def __getitem__(self, index: object) -> "_Unread":
        return self


class Sources:
    """Hands a quantised checkpoint's weights to transformers, and makes a Quantized of the rows that come back."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.quantization
        self.method = checkpoint.quantization["quant_method"]
        self.plain, self.quantized = reading.weights_of(checkpoint)
        self._held: list[Parts | Leaves] = []  # the weights that have been read, for the tensors that are being made
        self._starts = [0]  # the number of the first row of each of those, and of the next

    def _row_numbers(self, name: str) -> Tensor:
        try:
            self._held.append(weight := self.quantized[name]())
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {name}: {error}") from error
        shape = (weight.shape if isinstance(weight, Leaves) else weight.values.shape)[:-1]
        self._starts.append(self._starts[-1] + int(np.prod(shape)))
        return torch.arange(*self._starts[-2:]).reshape(*shape, 1)

    def state_dict(self) -> dict[str, _Unread]:
        def plain(name: str) -> _Unread:
            def read(device: Device, dtype: torch.dtype | None) -> Tensor:
                return converted(self.plain[name].read(), device).to(dtype=dtype)

            return _Unread(read)

        def quantized(name: str) -> _Unread:
            return _Unread(lambda device, dtype: self._row_numbers(name))

        return {name: plain(name) for name in self.plain} | {name: quantized(name) for name in self.quantized}

    def weight(self, numbers: Tensor, device: Device) -> jkt.Quantized:
        """Makes the weight [..., n, k] whose rows have these numbers [..., n]."""
        if isinstance(saved := self._held[0], Leaves):  # It was saved as the model holds it.
            return converted(saved, device)
        found = numbers.cpu().numpy()
        first, last = (bisect.bisect(self._starts, number) - 1 for number in (found.min(), found.max()))
        parts = [each for each in self._held[first : last + 1] if isinstance(each, Parts)]
        return converted(rows.gathered(parts, found - self._starts[first]), device)

    def release(self) -> None:
        """Drops what has been read, once the tensors that it belongs to are made."""
        self._held, self._starts = [], [0]
