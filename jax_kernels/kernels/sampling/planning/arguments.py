"""The launch arguments of the sampler. Its plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.runtime.launch import Slot


class Parameter(NamedTuple):
    """A number for each row."""

    address: Slot
    stride: Slot  # in bytes; it is 0 where all rows share one number
    is_wide: Slot  # whether it has 64 bits, and not 32
    value: Slot  # its bits, where the address is null


class Sampling(NamedTuple):
    logits: Slot  # These three are addresses.
    tokens: Slot
    logprobs: Slot
    rows: Slot
    n: Slot
    seeds: Parameter
    offsets: Parameter
    temperature: Parameter
    top_k: Parameter
    top_p: Parameter
    min_p: Parameter
    token_bytes: Slot
    shift: Slot  # These are the sizes of layout.py.
    chunks: Slot
    capacity: Slot
    shared_bytes: Slot
