"""Goes through a checkpoint's weights, each of which is one tensor or a quantised layer's several."""

import functools
import os
import re
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jax_kernels.checkpoints.bitsandbytes import Bitsandbytes
from jax_kernels.checkpoints.compressed_tensors import CompressedTensors
from jax_kernels.checkpoints.floats import FineGrainedFp8, Mxfp4
from jax_kernels.checkpoints.folder import PACKED_FP4, Checkpoint, Entry, Json
from jax_kernels.checkpoints.integers import Awq, Gptq
from jax_kernels.checkpoints.layer import Format, Layer, Leaves, Parts, setting
from jax_kernels.checkpoints.saved import METHOD, Saved

FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fp8": FineGrainedFp8,
    "gptq": Gptq,
    METHOD: Saved,
    "mxfp4": Mxfp4,
}
# A tensor with such a name that belongs to no layer shows that the checkpoint is not what its config says.
_PART_OF_A_LAYER = re.compile(
    r"(qweight|qzeros|g_idx|absmax|quant_map|SCB|_scale_inv|proj_(blocks|scales)|weight_(packed|scale\w*|zero_point))$"
)

Weight = TypeVar("Weight")
Stored = np.ndarray | Parts | Leaves


def format_of(quantization: Json) -> Format:
    return FORMATS[setting(quantization, "quant_method", FORMATS)](quantization)


def weights_of(checkpoint: Checkpoint) -> tuple[dict[str, Entry], dict[str, Callable[[], Parts | Leaves]]]:
    """Gives the plain tensors, and the function that reads each quantised weight, by their names."""
    plain = dict(checkpoint.entries)
    quantized: dict[str, Callable[[], Parts | Leaves]] = {}
    if checkpoint.quantization:
        format_ = format_of(checkpoint.quantization)
        for name in filter(None, map(format_.weight_name, checkpoint.entries, checkpoint.entries.values())):
            layer = Layer(name, checkpoint.entries)
            quantized[name] = functools.partial(format_.parts, layer)
            for key in format_.keys:
                plain.pop(layer.full_name(key), None)
    for name, entry in plain.items():
        if _PART_OF_A_LAYER.search(name) or entry.dtype == PACKED_FP4 or name in quantized:
            if checkpoint.quantization:
                cause = f"whose values are missing or not in {checkpoint.quantization['quant_method']}'s format"
            else:
                cause = "but the config names no format"
            raise ValueError(f"{name} is part of a quantised layer, {cause}")
    return plain, quantized


def load(
    folder_or_hub_name: str | os.PathLike[str],
    revision: str | None,
    include: Callable[[str], bool] | None,
    convert: Callable[[str, Stored], Weight],
) -> dict[str, Weight]:
    """Reads the weights one at a time, and keeps only what a front end converts each to, given its name."""
    if include is not None and not callable(include):
        raise TypeError(f"include must be a function from a name to a bool, got {include!r:.60}")
    plain, quantized = weights_of(Checkpoint.open(folder_or_hub_name, revision))
    readers: dict[str, Callable[[], Stored]] = {name: entry.read for name, entry in plain.items()}
    readers |= quantized
    loaded = {}
    for name in filter(include, sorted(readers)):
        try:
            loaded[name] = convert(name, readers[name]())
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {name}: {error}") from error
    return loaded
