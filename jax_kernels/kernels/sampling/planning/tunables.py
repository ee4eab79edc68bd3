"""The sampler's declaration.

The inputs are logits [..., n], seeds [..., 8 bytes], and then the parameters that the options name, each [...]. An
input after the first has either the logits' leading sizes or only ones. Every configuration gives the same bits.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_kernels.kernels.sampling.planning import shared_memory
from jax_kernels.kernels.sampling.planning.arguments import Parameter, SamplerArguments
from jax_kernels.kernels.top_k.planning import order
from jax_kernels.kernels.top_k.planning.heuristic import next_power_of_two
from jax_kernels.kernels.top_k.planning.tunables import ROW_COUNTS, row_count, shape_refusal
from jax_kernels.runtime.launch import Pointer, Size, Value
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

DTYPES = ("float32", "bfloat16", "float16")
_FLOAT32_ONE = 0x3F800000  # the bits of 1.0
_THREADS, _CLUSTERS = (128, 256, 512, 1024), (1, 2, 4, 8)
# For each cluster size, the most rows for each SM with which all the clusters still run at once.
_MAX_ROWS_PER_SM = {2: 1, 4: 1 / 4, 8: 3 / 16}
# The parameters' values while the tuner times the kernel.
_TYPICAL_VALUES = {"temperature": 1, "top_k": 50, "top_p": 0.9, "min_p": 0.05}


@dataclasses.dataclass(frozen=True)
class Options:
    # The names of the inputs after the seeds, in order: any of offsets, temperature, top_k, top_p and min_p.
    parameters: tuple[str, ...]
    token_dtype: str = "int32"


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int
    cluster: int = 1


def _chunk_count(call: Call) -> int:
    return shared_memory.chunk_count(call.inputs[0].shape[-1], order.BITS[call.inputs[0].dtype])


def _refusal(call: Call, target: Target) -> str | None:
    logits = call.inputs[0]
    if logits.dtype not in DTYPES:
        return f"no kernel samples from {logits.dtype}; there are kernels for {', '.join(DTYPES)}"
    return shape_refusal(logits, "the size of the vocabulary")


def _default(call: Call, target: Target) -> Config:
    """Gives each row a cluster if the rows are few, and a small block if they are many.

    Small blocks best overlap one row's draw with the reading of another row.
    """
    rows = row_count(call.inputs[0])
    useful_threads = next_power_of_two(32 * _chunk_count(call) / shared_memory.CHUNKS_PER_GROUP)
    threads = max(_THREADS[0], min(useful_threads, 512 if rows <= 2 * target.sms else 256))
    fitting_clusters = [
        size
        for size, rows_per_sm in _MAX_ROWS_PER_SM.items()
        if size * threads <= useful_threads and rows <= rows_per_sm * target.sms
    ]
    return Config(threads, max(fitting_clusters, default=1) if target.has_clusters else 1)


def _candidates(call: Call, target: Target) -> Iterator[Config]:
    tries_clusters = target.has_clusters and row_count(call.inputs[0]) <= 16 * target.sms
    clusters = _CLUSTERS if tries_clusters else (1,)
    return (Config(threads, cluster) for threads in _THREADS for cluster in clusters)


def _parameter_buffers(call: Call) -> dict[str, int]:
    """Maps the name of each parameter that the call passes to its position among the inputs."""
    return {name: buffer for buffer, name in enumerate(("seeds", *call.options.parameters), 1)}


def _parameter(call: Call, name: str, default: int = 0) -> Parameter:
    """Gives a parameter's launch arguments. If the call does not pass it, every row gets the bits `default`."""
    if not (buffer := _parameter_buffers(call).get(name)):
        return Parameter(Pointer(None, align=1), stride=0, is_wide=0, value=default)
    x = call.inputs[buffer]
    if name == "seeds":  # The last axis holds the 8 bytes of one seed.
        item_bytes, row_shape = 8, x.shape[:-1]
    else:
        item_bytes, row_shape = np.dtype(x.dtype).itemsize, x.shape
    stride = 0 if all(size == 1 for size in row_shape) else item_bytes
    return Parameter(Pointer(buffer, align=1), stride=stride, is_wide=int(item_bytes == 8), value=Value(buffer))


def _arguments(call: Call, config: Config, target: Target) -> SamplerArguments:
    (*_, n), input_count = call.inputs[0].shape, len(call.inputs)
    capacity = shared_memory.capacity(n, config.threads, _chunk_count(call), target.shared_bytes)
    return SamplerArguments(
        logits=Pointer(0, align=1),
        tokens=Pointer(input_count, align=1),
        logprobs=Pointer(input_count + 1, align=1),
        rows=Size(0, 0, -1),
        n=n,
        seeds=_parameter(call, "seeds"),
        offsets=_parameter(call, "offsets"),
        temperature=_parameter(call, "temperature", _FLOAT32_ONE),
        top_k=_parameter(call, "top_k"),
        top_p=_parameter(call, "top_p", _FLOAT32_ONE),
        min_p=_parameter(call, "min_p"),
        token_bytes=np.dtype(call.options.token_dtype).itemsize,
        shift=shared_memory.chunk_shift(n, order.BITS[call.inputs[0].dtype]),
        chunks=_chunk_count(call),
        capacity=capacity,
        shared_bytes=shared_memory.shared_bytes(config.threads, _chunk_count(call), capacity),
    )


def _examples(call: Call) -> dict[int, np.ndarray]:
    examples = {}
    for name, buffer in _parameter_buffers(call).items():
        if name in _TYPICAL_VALUES:
            x = call.inputs[buffer]
            examples[buffer] = np.full(x.shape, _TYPICAL_VALUES[name], x.dtype)
    return examples


SAMPLE = Tunable(
    name="sample",
    entry="jax_kernels.kernels.sampling.kernel:Sampler",
    results=lambda call: [Array(call.inputs[0].shape[:-1], dtype) for dtype in (call.options.token_dtype, "float32")],
    default=_default,
    candidates=_candidates,
    static=lambda call, config: {"dtype": call.inputs[0].dtype, "threads": config.threads, "cluster": config.cluster},
    arguments=_arguments,
    refusal=_refusal,
    untimed=("token_dtype",),
    examples=_examples,
    exact=True,
    row_counts=ROW_COUNTS,
)
