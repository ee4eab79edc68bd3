"""The declarations of the sample sort (buckets.py).

ROW_SAMPLES takes x and perhaps lengths. BUCKETS takes those, and then the keys and positions of the sample's best.
"""

import dataclasses
import math

from jax_kernels.kernels.top_k.planning import heuristic, order, shared_memory
from jax_kernels.kernels.top_k.planning import tunables as top_k_tunables
from jax_kernels.kernels.top_k.planning.arguments import BucketedSelection, Buckets, SampledSelection
from jax_kernels.runtime.launch import Pointer
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# A bucket's size has the spread of a sum of 32 exponentials. It passes this many stretches once in 20 million times.
_CAPACITY_IN_STRETCHES = 72
# The sample's share of the winners passes its mean by this many standard deviations as rarely.
_DEVIATIONS, _MARGIN = 5.5, 8
# The length of a stretch. A longer one makes the sample cheaper, but its buckets would not fit every card.
_STRIDE = 64
_CAPACITY = _CAPACITY_IN_STRETCHES * _STRIDE
_BLOCKS_PER_SM = 8  # that partition
# One block sorts a row's winners in the other kernels. From this n and this k on, the sample sort is faster than that,
# if there are at least so many winners for each row in the batch.
_LONG_ROW, _LARGE_K, _K_PER_ROW = 1 << 19, 1000, 100


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int = 0  # of a block that sorts a bucket


def _sample_size(call: Call) -> int:
    return int(-(-call.inputs[0].shape[-1] // _STRIDE))


def _bucket_count(call: Call) -> int:
    expected = call.options.k / _STRIDE
    wanted = math.ceil((expected + _DEVIATIONS * math.sqrt(expected) + _MARGIN) / shared_memory.SAMPLES_PER_BUCKET)
    return min(wanted, _sample_size(call) // shared_memory.SAMPLES_PER_BUCKET + 1)


def selected_samples(call: Call) -> int:
    return min(_bucket_count(call) * shared_memory.SAMPLES_PER_BUCKET, _sample_size(call))


def _bits(call: Call) -> int:
    return order.BITS[call.inputs[0].dtype]


def _sample_arguments(call: Call, config: Config, target: Target) -> SampledSelection:
    selection = top_k_tunables.selection(call, len(call.inputs) > 1)
    return SampledSelection(selection._replace(indices=Pointer(None), k=_sample_size(call)), _STRIDE)


ROW_SAMPLES = Tunable(
    name="top_k_sample",
    entry="jax_kernels.kernels.top_k.buckets:Sample",
    results=lambda call: [Array((*call.inputs[0].shape[:-1], _sample_size(call)), "uint32")],
    default=lambda call, target: Config(),
    candidates=lambda call, target: [Config()],
    static=lambda call, config: {"bits": _bits(call)},
    arguments=_sample_arguments,
    refusal=top_k_tunables.refusal,
    untimed=top_k_tunables.UNTIMED,
    examples=top_k_tunables.examples,
    exact=True,
)


def _levels(call: Call) -> int:
    return _bucket_count(call).bit_length()


def _scratch(call: Call, config: Config) -> list[Array]:
    rows, count = call.inputs[0].shape[:-1], _bucket_count(call)
    shapes = (2 << _levels(call),), (count, shared_memory.COUNTER_BYTES // 4), (count, 2 * _CAPACITY)
    return [Array((*rows, *shape), "uint32") for shape in shapes]


def _arguments(call: Call, config: Config, target: Target) -> BucketedSelection:
    inputs = len(call.inputs)
    buckets = Buckets(
        keys=Pointer(inputs - 2, align=1),
        positions=Pointer(inputs - 1, align=1),
        trees=Pointer(inputs + 2, align=1),
        counters=Pointer(inputs + 3, align=1),
        ranks=Pointer(inputs + 4, align=1),
        selected=selected_samples(call),
        stride=_STRIDE,
        count=_bucket_count(call),
        levels=_levels(call),
        capacity=_CAPACITY,
    )
    per_step = shared_memory.SPLIT_THREADS * shared_memory.QUEUE_LOADS * 128 // _bits(call)
    return BucketedSelection(
        selection=top_k_tunables.selection(call, inputs > 3),
        buckets=buckets,
        shared_bytes=shared_memory.shared_bytes(config.threads, _CAPACITY, 0),
        most_parts=-(-call.inputs[0].shape[-1] // per_step),
        most_blocks=_BLOCKS_PER_SM * target.sms,
    )


def _default(call: Call, target: Target) -> Config:
    return Config(1024 if top_k_tunables.row_count(call.inputs[0]) * _bucket_count(call) <= 2 * target.sms else 512)


BUCKETS = Tunable(
    name="top_k_buckets",
    entry="jax_kernels.kernels.top_k.buckets:SampleSort",
    results=top_k_tunables.results,
    default=_default,
    candidates=lambda call, target: [Config(512), Config(1024)],
    static=lambda call, config: {"bits": _bits(call), "threads": config.threads},
    arguments=_arguments,
    scratch=_scratch,
    untimed=top_k_tunables.UNTIMED,
    exact=True,
)


def serves(call: Call) -> bool:
    """Whether a selection is for the sample sort, and not for one of the other kernels."""
    (*rows, n), k = call.inputs[0].shape, call.options.k
    if not isinstance(n, int):
        return False
    if k > heuristic.MAX_K and (call.options.sorted or k > heuristic.MAX_UNSORTED_K or n > _STRIDE * k):
        return True
    is_few = all(isinstance(size, int) for size in rows) and math.prod(rows) * _K_PER_ROW <= k
    is_sparse = k >= heuristic.FILTER_FEW_ROWS_FROM_K and n > heuristic.FILTER_MOST_N_PER_K * k
    return bool(is_sparse or (is_few and n >= _LONG_ROW and k >= _LARGE_K))
