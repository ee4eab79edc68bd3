"""The sampler's declaration.

The inputs are logits [..., n], seeds [..., 8 bytes], and then the parameters that the options name, each [...]. An
input after the first has either the logits' leading sizes or only ones. Every configuration gives the same bits.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_kernels.kernels.sampling.planning import shared_memory
from jax_kernels.kernels.sampling.planning.arguments import Parameter, Sampling
from jax_kernels.kernels.top_k.planning import order
from jax_kernels.kernels.top_k.planning.heuristic import power_of_two
from jax_kernels.kernels.top_k.planning.tunables import ROW_COUNTS, row_count, shape_refusal
from jax_kernels.runtime.launch import Pointer, Size, Value
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

DTYPES = ("float32", "bfloat16", "float16")
_ONE = 0x3F800000  # as a float32
_THREADS, _CLUSTERS = (128, 256, 512, 1024), (1, 2, 4, 8)
# By the size of a cluster. Past these, the clusters no longer all run at once.
_MOST_ROWS_PER_SM = {2: 1, 4: 1 / 4, 8: 3 / 16}
# What the tuner times.
_TYPICAL = {"temperature": 1, "top_k": 50, "top_p": 0.9, "min_p": 0.05}


@dataclasses.dataclass(frozen=True)
class Options:
    parameters: tuple[str, ...]  # among offsets, temperature, top_k, top_p and min_p
    token_dtype: str = "int32"


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int
    cluster: int = 1


def _chunks(call: Call) -> int:
    return shared_memory.chunk_count(call.inputs[0].shape[-1], order.BITS[call.inputs[0].dtype])


def _refusal(call: Call, target: Target) -> str | None:
    logits = call.inputs[0]
    if logits.dtype not in DTYPES:
        return f"no kernel samples from {logits.dtype}; there are kernels for {', '.join(DTYPES)}"
    return shape_refusal(logits, "the size of the vocabulary")


def _default(call: Call, target: Target) -> Config:
    """Few rows are shared by clusters. For many, small blocks best overlap one row's draw with another's reading."""
    rows, useful = row_count(call.inputs[0]), power_of_two(32 * _chunks(call) / shared_memory.GROUP)
    threads = max(_THREADS[0], min(useful, 512 if rows <= 2 * target.sms else 256))
    fitting = [
        size for size, share in _MOST_ROWS_PER_SM.items() if size * threads <= useful and rows <= share * target.sms
    ]
    return Config(threads, max(fitting, default=1) if target.has_clusters else 1)


def _candidates(call: Call, target: Target) -> Iterator[Config]:
    is_shared = target.has_clusters and row_count(call.inputs[0]) <= 16 * target.sms
    return (Config(threads, size) for threads in _THREADS for size in _CLUSTERS[: None if is_shared else 1])


def _buffers(call: Call) -> dict[str, int]:
    return {name: buffer for buffer, name in enumerate(("seeds", *call.options.parameters), 1)}


def _parameter(call: Call, name: str, default: int = 0) -> Parameter:
    if not (buffer := _buffers(call).get(name)):
        return Parameter(Pointer(None, align=1), stride=0, is_wide=0, value=default)
    x, is_seeds = call.inputs[buffer], name == "seeds"
    size = 8 if is_seeds else np.dtype(x.dtype).itemsize
    is_shared = all(own == 1 for own in x.shape[: -1 if is_seeds else None])
    return Parameter(Pointer(buffer, align=1), 0 if is_shared else size, int(size == 8), Value(buffer))


def _arguments(call: Call, config: Config, target: Target) -> Sampling:
    (*_, n), count = call.inputs[0].shape, len(call.inputs)
    capacity = shared_memory.capacity(n, config.threads, _chunks(call), target.shared_bytes)
    return Sampling(
        logits=Pointer(0, align=1),
        tokens=Pointer(count, align=1),
        logprobs=Pointer(count + 1, align=1),
        rows=Size(0, 0, -1),
        n=n,
        seeds=_parameter(call, "seeds"),
        offsets=_parameter(call, "offsets"),
        temperature=_parameter(call, "temperature", _ONE),
        top_k=_parameter(call, "top_k"),
        top_p=_parameter(call, "top_p", _ONE),
        min_p=_parameter(call, "min_p"),
        token_bytes=np.dtype(call.options.token_dtype).itemsize,
        shift=shared_memory.chunk_shift(n, order.BITS[call.inputs[0].dtype]),
        chunks=_chunks(call),
        capacity=capacity,
        shared_bytes=shared_memory.shared_bytes(config.threads, _chunks(call), capacity),
    )


def _examples(call: Call) -> dict[int, np.ndarray]:
    types = {
        buffer: (call.inputs[buffer], _TYPICAL[name]) for name, buffer in _buffers(call).items() if name in _TYPICAL
    }
    return {buffer: np.full(x.shape, value, x.dtype) for buffer, (x, value) in types.items()}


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
