"""Converts between NumPy arrays and tensors. It goes through bytes, as torch does not know NumPy's narrow floats."""

import numpy as np
import torch
from torch import Tensor

from jax_kernels.runtime import dtypes


def from_numpy(x: np.ndarray) -> Tensor:
    """A tensor on the CPU, which shares the array's memory if that is contiguous and writable."""
    dtype = getattr(torch, x.dtype.name)
    if x.size == 0:
        return torch.empty(x.shape, dtype=dtype, device="cpu")
    data = np.require(x, x.dtype.newbyteorder("="), ["C", "W"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(data).view(dtype).reshape(x.shape)


def to_numpy(x: Tensor) -> np.ndarray:
    if x.numel() == 0:
        return np.empty(tuple(x.shape), dtypes.of(x))
    return x.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().view(dtypes.of(x)).reshape(x.shape)
