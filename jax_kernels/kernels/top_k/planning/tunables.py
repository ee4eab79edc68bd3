"""The declaration of the top-k kernels of lanes.py, chunks.py and filter.py.

The inputs are x [..., n] and, optionally, int32 lengths [...]. The number of rows only guides the choice of a
configuration: each is correct for any number. sample_sort.py takes the calls whose k is too large for these kernels.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jax_kernels.kernels.top_k.planning import heuristic, order, shared_memory
from jax_kernels.kernels.top_k.planning.arguments import ChunksArguments, FilterArguments, Order, TopKArguments
from jax_kernels.kernels.top_k.planning.heuristic import Config, Problem
from jax_kernels.runtime.launch import Pointer, Scalar, Size, Value
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# An export with a symbolic row count holds a configuration for each of ROW_COUNTS. For larger counts it holds one more,
# which is chosen as if the symbolic sizes multiplied to _MANY_ROWS.
ROW_COUNTS, _MANY_ROWS = (2, 8, 32, 128, 1024), 8192
# The kernel that writes chunk maxima to scratch gets enough blocks for the SMs to finish together, and few enough for
# those without work to cost little.
_SPLIT_BLOCKS_PER_SM = 64
# Up to this row length and this total size, XLA finds a maximum with one reduction kernel, which ends before a block
# of chunks.py has passed its barriers.
_ONE_REDUCTION_N, _ONE_REDUCTION_ELEMENTS = 1 << 14, 1 << 20


@dataclasses.dataclass(frozen=True)
class Options:
    k: Any  # an int, or a symbolic size
    largest: bool = True
    fill_index: int = -1
    index_dtype: str = "int32"
    nan_order: order.NanOrder = "by sign"
    sorted: bool = True
    follows: bool = False  # whether the previous kernel belongs to the same operation (kernels/dependent_launch.py)
    leads: bool = False  # whether the next kernel belongs to the same operation


# The options that have no bearing on speed, so that calls which differ in them share tuning results.
UNTIMED = ("largest", "fill_index", "index_dtype", "nan_order", "follows", "leads")


def row_count(x: Array) -> int:
    """The number of rows to plan for. Symbolic leading sizes together count as _MANY_ROWS."""
    known_rows = math.prod(size or 1 for size in x.shape[:-1])
    return known_rows * _MANY_ROWS if None in x.shape[:-1] else known_rows


def _problem(call: Call, target: Target) -> Problem:
    x, rows = call.inputs[0], row_count(call.inputs[0])
    sizes = rows, x.shape[-1], call.options.k, order.BITS[x.dtype], target.shared_bytes
    return Problem(*sizes, sorted=call.options.sorted, has_lengths=len(call.inputs) > 1)


def refusal(call: Call, target: Target) -> str | None:
    x = call.inputs[0]
    if x.dtype not in order.BITS:
        return f"no kernel selects among {x.dtype}; there are kernels for {', '.join(order.BITS)}"
    return shape_refusal(x, "the length of the selected axis")


def shape_refusal(x: Array, last_axis_name: str) -> str | None:
    """Says why a kernel that works on whole rows cannot take the shape of x, or gives None if it can."""
    if x.shape[-1] is None:
        return f"{last_axis_name} is symbolic"
    if (rows := math.prod(size or 1 for size in x.shape[:-1])) >= 2**31:
        return f"the kernels take fewer than 2**31 rows, and there are {rows}"
    return None


def _slower(call: Call, target: Target) -> str | None:
    problem = _problem(call, target)
    has_xla_nan_order = call.options.nan_order == "by sign"
    if problem.k > 1 or not has_xla_nan_order or heuristic.default(problem, target).method == "lanes":
        return None
    is_small = problem.n <= _ONE_REDUCTION_N and problem.rows * problem.n <= _ONE_REDUCTION_ELEMENTS
    return "the best entry of a few short rows is one reduction, which XLA starts faster" if is_small else None


def results(call: Call) -> tuple[Array, Array]:
    x = call.inputs[0]
    shape = (*x.shape[:-1], call.options.k)
    return Array(shape, x.dtype), Array(shape, call.options.index_dtype)


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    common: dict[str, Scalar] = {"method": config.method, "bits": order.BITS[call.inputs[0].dtype]}
    if config.method == "lanes":
        return common | {
            "padded_k": heuristic.next_power_of_two(call.options.k),
            "lanes": config.threads,
            "float64": config.float64,
        }
    if config.method == "filter":
        common["sorted"] = call.options.sorted
    return common | {"threads": config.threads, "cluster": config.cluster, "loads": config.loads}


def _scratch(call: Call, config: Config) -> list[Array]:
    return [Array((*call.inputs[0].shape[:-1], config.max_chunks), "uint32")] if config.has_scratch else []


def selection(call: Call, has_lengths: bool) -> TopKArguments:
    """Gives the arguments that all top-k kernels share.

    The call's first inputs must be x and, with `has_lengths`, the lengths. Its first results must be values and
    indices.
    """
    (*_, n), dtype, options, input_count = call.inputs[0].shape, call.inputs[0].dtype, call.options, len(call.inputs)
    return TopKArguments(
        x=Pointer(0, align=1),
        lengths=Pointer(1 if has_lengths else None, align=1),
        values=Pointer(input_count, align=1),
        indices=Pointer(input_count + 1, align=1),
        rows=Size(0, 0, -1),
        n=n,
        limit=Value(1, default=n) if has_lengths else n,
        k=options.k,
        order=Order(*order.order_constants(dtype, options.largest, options.nan_order)),
        fill_bits=order.fill_bits(dtype, options.largest),
        fill_index=options.fill_index,
        index_bytes=np.dtype(options.index_dtype).itemsize,
        follows=int(options.follows),
        leads=int(options.leads),
    )


def _arguments(call: Call, config: Config, target: Target) -> TopKArguments | FilterArguments | ChunksArguments:
    problem, input_count = _problem(call, target), len(call.inputs)
    common = selection(call, has_lengths=input_count > 1)
    if config.method == "lanes":
        return common
    if config.method == "filter":
        capacity = heuristic.filter_capacity(problem, config)
        shared_bytes = heuristic.shared_bytes(problem, config)
        return FilterArguments(common, config.table, capacity, shared_bytes, int(config.prefetches))
    vectors_per_warp = max(32 * config.loads, heuristic.next_power_of_two(problem.vectors) // config.max_chunks)
    return ChunksArguments(
        selection=common,
        scratch=Pointer(input_count + 2 if config.has_scratch else None, align=1),
        max_chunks=config.max_chunks,
        table_capacity=config.table,
        capacity=problem.capacity,
        shared_bytes=heuristic.shared_bytes(problem, config),
        max_blocks_per_row=-(-problem.vectors // (vectors_per_warp * shared_memory.SCAN_THREADS // 32)),
        max_blocks=_SPLIT_BLOCKS_PER_SM * target.sms,
    )


def examples(call: Call) -> dict[int, np.ndarray]:
    """Gives the tuner full-length rows to time, in place of random lengths."""
    x, *lengths = call.inputs
    return {1: np.full(x.shape[:-1], x.shape[-1], np.int32)} if lengths else {}


TOP_K = Tunable(
    name="top_k",
    entry="jax_kernels.kernels.top_k.entries:top_k",
    results=results,
    default=lambda call, target: heuristic.default(_problem(call, target), target),
    candidates=lambda call, target: heuristic.candidates(_problem(call, target), target),
    static=_static,
    arguments=_arguments,
    scratch=_scratch,
    refusal=refusal,
    slower=_slower,
    untimed=UNTIMED,
    examples=examples,
    exact=True,
    row_counts=ROW_COUNTS,
)
