"""The declarations of the sample sort's kernels (top_k/buckets.py), and the rule for when it is used.

ROW_SAMPLES takes x and, optionally, lengths, and gives the keys of a sample of each row. BUCKETS takes the same inputs,
followed by the values and indices that a smaller top-k has selected from that sample.
"""

import dataclasses
import math

from jax_kernels.kernels.top_k.planning import heuristic, order, shared_memory
from jax_kernels.kernels.top_k.planning import tunables as top_k_tunables
from jax_kernels.kernels.top_k.planning.arguments import Buckets, RowSamplerArguments, SampleSortArguments
from jax_kernels.runtime.launch import Pointer
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# A bucket's size is distributed as a sum of 32 exponentials, each with a mean of one stride. It passes this many
# strides once in 20 million times.
_CAPACITY_IN_STRIDES = 72
# The number of winners in the sample passes its mean by this many standard deviations, plus the margin, as rarely.
_DEVIATIONS, _MARGIN = 5.5, 8
# The sample has one element from each segment of this many. A longer stride would make the sample cheaper, but its
# buckets would not fit every GPU's shared memory.
_STRIDE = 64
_CAPACITY = _CAPACITY_IN_STRIDES * _STRIDE
_PARTITION_BLOCKS_PER_SM = 8
# The other top-k kernels sort all of a row's winners in one block. The sample sort is faster than that from this n and
# this k on, provided that k is also at least _MIN_K_PER_ROW times the number of rows.
_LONG_ROW, _LARGE_K, _MIN_K_PER_ROW = 1 << 19, 1000, 100


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int = 0  # the size of a block that sorts a bucket; ROW_SAMPLES does not use it


def _sample_size(call: Call) -> int:
    return int(-(-call.inputs[0].shape[-1] // _STRIDE))


def _bucket_count(call: Call) -> int:
    """The buckets of a row: enough to hold its k winners almost surely, or else to hold the whole row."""
    expected_winners = call.options.k / _STRIDE
    wanted = math.ceil(
        (expected_winners + _DEVIATIONS * math.sqrt(expected_winners) + _MARGIN) / shared_memory.SAMPLES_PER_BUCKET
    )
    return min(wanted, _sample_size(call) // shared_memory.SAMPLES_PER_BUCKET + 1)


def selected_samples(call: Call) -> int:
    """The k of the smaller top-k, which selects the sample's best elements so that splitters can be taken from them."""
    return min(_bucket_count(call) * shared_memory.SAMPLES_PER_BUCKET, _sample_size(call))


def _bits(call: Call) -> int:
    return order.BITS[call.inputs[0].dtype]


def _sample_arguments(call: Call, config: Config, target: Target) -> RowSamplerArguments:
    selection = top_k_tunables.selection(call, has_lengths=len(call.inputs) > 1)
    return RowSamplerArguments(selection._replace(indices=Pointer(None), k=_sample_size(call)), _STRIDE)


ROW_SAMPLES = Tunable(
    name="top_k_sample",
    entry="jax_kernels.kernels.top_k.buckets:RowSampler",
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


def _tree_levels(call: Call) -> int:
    return _bucket_count(call).bit_length()


def _scratch(call: Call, config: Config) -> list[Array]:
    """The types of `Buckets.trees`, `Buckets.counters` and `Buckets.ranks`. A rank takes two uint32."""
    rows, bucket_count = call.inputs[0].shape[:-1], _bucket_count(call)
    shapes = (2 << _tree_levels(call),), (bucket_count, shared_memory.COUNTER_BYTES // 4), (bucket_count, 2 * _CAPACITY)
    return [Array((*rows, *shape), "uint32") for shape in shapes]


def _arguments(call: Call, config: Config, target: Target) -> SampleSortArguments:
    input_count = len(call.inputs)
    buckets = Buckets(
        sample_keys=Pointer(input_count - 2, align=1),
        sample_positions=Pointer(input_count - 1, align=1),
        trees=Pointer(input_count + 2, align=1),
        counters=Pointer(input_count + 3, align=1),
        ranks=Pointer(input_count + 4, align=1),
        selected_samples=selected_samples(call),
        stride=_STRIDE,
        count=_bucket_count(call),
        tree_levels=_tree_levels(call),
        capacity=_CAPACITY,
    )
    elements_per_step = shared_memory.SCAN_THREADS * shared_memory.QUEUE_LOADS * 128 // _bits(call)
    return SampleSortArguments(
        selection=top_k_tunables.selection(call, has_lengths=input_count > 3),
        buckets=buckets,
        shared_bytes=shared_memory.shared_bytes(config.threads, _CAPACITY, 0),
        max_blocks_per_row=-(-call.inputs[0].shape[-1] // elements_per_step),
        max_blocks=_PARTITION_BLOCKS_PER_SM * target.sms,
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
    """Says whether a top-k call should use the sample sort, rather than the kernels that tunables.py declares."""
    (*rows, n), k = call.inputs[0].shape, call.options.k
    if not isinstance(n, int):
        return False
    if k > heuristic.MAX_K and (call.options.sorted or k > heuristic.MAX_UNSORTED_K or n > _STRIDE * k):
        return True
    has_few_rows = all(isinstance(size, int) for size in rows) and math.prod(rows) * _MIN_K_PER_ROW <= k
    is_too_long_for_filter = k >= heuristic.FILTER_FEW_ROWS_FROM_K and n > heuristic.FILTER_MAX_N_PER_K * k
    return bool(is_too_long_for_filter or (has_few_rows and n >= _LONG_ROW and k >= _LARGE_K))
