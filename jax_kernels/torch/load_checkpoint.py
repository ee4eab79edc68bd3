"""load_checkpoint, into torch tensors."""

import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from jax_kernels.checkpoints import reading
from jax_kernels.checkpoints.layer import Leaves, Parts
from jax_kernels.torch import host_arrays
from jax_kernels.torch.quantized import Quantized


def _tensor(x: np.ndarray, device: Device) -> Tensor:
    return host_arrays.from_numpy(x).to(device)


def converted(x: reading.Stored, device: Device) -> Tensor | Quantized:
    """Makes a tensor or a Quantized of a weight that has been read, on a device or else torch's default one."""
    device = torch.get_default_device() if device is None else device
    if isinstance(x, Leaves):
        leaves = {name: _tensor(leaf, device) for name, leaf in x.leaves.items()}
        return Quantized.from_leaves(leaves, dtype=x.dtype, block=x.block, shape=x.shape)
    if not isinstance(x, Parts):
        return _tensor(x, device)
    arrays = {name: _tensor(part, device) for name, part in x._asdict().items() if isinstance(part, np.ndarray)}
    return Quantized.from_parts(**x._asdict() | arrays)


def load_checkpoint(
    folder_or_hub_name: str | os.PathLike[str],
    device: Device | Callable[[str], Device] = None,
    revision: str | None = None,
    include: Callable[[str], bool] | None = None,
) -> dict[str, Tensor | Quantized]:
    """Reads a Hugging Face checkpoint. The tensors of each quantised layer become one Quantized `[..., n, k]`.

    Args:
      folder_or_hub_name: a folder with `config.json` and safetensors files, or the name of a repository on the Hub.
      device: a device, or a function from a weight's name to one.
      revision: a branch, tag or commit of that repository.
      include: a function that says of a weight's name whether to read it.

    Returns:
      The weights by name. A Quantized has the name that its weight would have had unquantised.

    >>> weights = jkt.load_checkpoint("Qwen/Qwen3-8B-AWQ", include=lambda name: ".mlp." in name)  # doctest: +SKIP
    """
    return reading.load(
        folder_or_hub_name,
        revision,
        include,
        lambda name, x: converted(x, device(name) if callable(device) else device),
    )
