"""What a format is: a class that says which tensors make up a quantised layer, and turns them into its parts."""

import abc
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jax_kernels.checkpoints.folder import Entry, Json
from jax_kernels.operations.quantized.array import Block


class Parts(NamedTuple):
    """The arguments of `Quantized.from_parts`."""

    values: np.ndarray
    scales: np.ndarray
    dtype: str
    block: Block
    zero_points: np.ndarray | None = None
    global_scale: np.ndarray | None = None
    order: np.ndarray | None = None


class Leaves(NamedTuple):
    """The arguments of `Quantized.from_leaves`."""

    leaves: dict[str, np.ndarray]
    dtype: str
    block: Block
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    """The tensors of one quantised weight."""

    name: str  # the name that the weight would have had
    entries: Mapping[str, Entry]  # all those of the checkpoint

    def full_name(self, key: str) -> str:
        """In a key, * stands for the weight's name. A key without one names a tensor of the weight's module."""
        module, dot, _ = self.name.rpartition(".")
        return self.name + key[1:] if key.startswith("*") else module + dot + key

    def __contains__(self, key: str) -> bool:
        return self.full_name(key) in self.entries

    def entry(self, key: str) -> Entry:
        if key not in self:
            raise ValueError(f"the checkpoint lacks {self.full_name(key)}")
        return self.entries[self.full_name(key)]

    def read(self, key: str, dtype: str | None = None, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Reads a tensor, which must have any dtype and shape that are given."""
        entry, name = self.entry(key), self.full_name(key)
        if dtype not in (None, entry.dtype):
            raise ValueError(f"{name} must be {dtype}, got {entry.dtype}")
        if shape not in (None, entry.shape):
            raise ValueError(f"by the config and the other tensors, {name} must have shape {shape}, got {entry.shape}")
        return entry.read()

    def matrix_shape(self, key: str) -> tuple[int, ...]:
        if len(shape := self.entry(key).shape) < 2:
            raise ValueError(f"{self.full_name(key)} must be a matrix or a stack of them, got shape {shape}")
        return shape


class Format(abc.ABC):
    """One `quant_method`. Its constructor takes the `quantization_config`, and refuses one that it cannot read."""

    # The keys of all tensors that a layer can have, with those that are left out, such as the activations' scales.
    keys: ClassVar[tuple[str, ...]]

    def __init__(self, config: Json) -> None:
        self.config = config

    @abc.abstractmethod
    def weight_name(self, name: str, entry: Entry) -> str | None:
        """If this tensor holds a layer's quantised values, gives the name that the weight would have had."""

    @abc.abstractmethod
    def parts(self, layer: Layer) -> Parts | Leaves: ...


def setting(config: Json, key: str, known: Collection[Any], default: object = None) -> Any:
    """A setting of a config, in lower case if it is text, which must be one of some values."""
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in list(known):
        raise ValueError(f"the config's {key} is {value!r:.60}, and must be {' or '.join(map(repr, known))}")
    return value


def group_size(config: Json) -> int | None:
    """The entries along k that share a scale, or None for all."""
    if type(size := config.get("group_size")) is not int or (size < 1 and size != -1):
        raise ValueError(f"the config's group_size must be a positive integer or -1, got {size!r:.60}")
    return None if size == -1 else size


def block_size(config: Json, key: str) -> Block:
    size = config.get(key)
    if not isinstance(size, list) or len(size) != 2 or any(type(x) is not int or x < 1 for x in size):
        raise ValueError(f"the config's {key} must be two positive integers, got {size!r:.60}")
    return size[0], size[1]


def blocks_in(size: int, block: int | None) -> int:
    return 1 if block is None else -(-size // block)
