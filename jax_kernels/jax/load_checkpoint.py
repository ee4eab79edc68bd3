"""jk.load_checkpoint."""

import contextlib
import math
import os
from collections.abc import Callable
from typing import TypeAlias

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_kernels.checkpoints import reading
from jax_kernels.checkpoints.layer import Leaves, Parts
from jax_kernels.jax import binding
from jax_kernels.jax.quantized import Quantized

Placement: TypeAlias = "jax.Device | Sharding | None"


def _sharding_of_leaf(sharding: NamedSharding, leaf: jax.Array) -> NamedSharding:
    """The weight's sharding, except along any axis that this leaf is too short to be split along."""

    def divides(size: int, axes: str | tuple[str, ...] | None) -> bool:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return size % math.prod(sharding.mesh.shape[name] for name in names) == 0

    spec = [axes if divides(size, axes) else None for size, axes in zip(leaf.shape, sharding.spec, strict=False)]
    return sharding.update(spec=PartitionSpec(*spec))


def _quantized(parts: Parts | Leaves, placement: Placement) -> Quantized:
    """Packs the weight on one of the devices that will hold it."""
    first = next(iter(placement.addressable_devices)) if isinstance(placement, Sharding) else placement
    with jax.default_device(first) if first else contextlib.nullcontext():
        w = (Quantized.from_parts if isinstance(parts, Parts) else Quantized.from_leaves)(**parts._asdict())
    if not isinstance(placement, NamedSharding):
        return jax.device_put(w, placement)
    placement.shard_shape(w.shape)  # This refuses a sharding that an array of this shape could not have.
    return w.mapped(lambda leaf: jax.device_put(leaf, _sharding_of_leaf(placement, leaf)))


def load_checkpoint(
    folder_or_hub_name: str | os.PathLike[str],
    device: "Placement | Callable[[str], Placement]" = None,
    revision: str | None = None,
    include: Callable[[str], bool] | None = None,
) -> dict[str, jax.Array | Quantized]:
    """Reads a Hugging Face checkpoint. The tensors of each quantised layer become one Quantized `[..., n, k]`.

    Args:
      folder_or_hub_name: a folder with `config.json` and safetensors files, or the name of a repository on the Hub.
      device: a device, a sharding, or a function from a weight's name to either.
      revision: a branch, tag or commit of that repository.
      include: a function that says of a weight's name whether to read it.

    Returns:
      The weights by name. A Quantized has the name that its weight would have had unquantised.

    >>> weights = jk.load_checkpoint("Qwen/Qwen3-8B-AWQ", include=lambda name: ".mlp." in name)  # doctest: +SKIP
    """

    def convert(name: str, x: reading.Stored) -> jax.Array | Quantized:
        placement = device(name) if callable(device) else device
        if isinstance(x, Parts | Leaves):
            return jax.block_until_ready(_quantized(x, placement))
        # `as_array` refuses integers that JAX would wrap as it narrows them.
        return jax.block_until_ready(jax.device_put(binding.as_array(x, "it") if x.itemsize == 8 else x, placement))

    return reading.load(folder_or_hub_name, revision, include, convert)
