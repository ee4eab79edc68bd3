"""The launch arguments of the sampler. The planning code fills them in, and the kernel reads them, by name."""

from typing import NamedTuple

from jax_kernels.runtime.launch import Slot


class Parameter(NamedTuple):
    """A sampling parameter, such as the temperature, which has a value for each row or one for all rows."""

    address: Slot
    stride: Slot  # in bytes; it is 0 where all rows share one value
    is_wide: Slot  # whether a value has 64 bits, rather than 32
    value: Slot  # the bits of every row's value, where the address is null


class SamplerArguments(NamedTuple):
    logits: Slot  # the address of the input, [rows, n]
    tokens: Slot  # the address of the sampled tokens, [rows]
    logprobs: Slot  # the address of the tokens' float32 log-probabilities, [rows]
    rows: Slot
    n: Slot
    seeds: Parameter
    offsets: Parameter
    temperature: Parameter
    top_k: Parameter
    top_p: Parameter
    min_p: Parameter
    token_bytes: Slot  # 4 for int32 tokens, or 8 for int64
    shift: Slot  # A chunk is 2**shift vectors of 16 bytes.
    chunks: Slot  # the number of chunks in a row
    capacity: Slot  # the most ranks that a list of candidates in shared memory holds
    shared_bytes: Slot
