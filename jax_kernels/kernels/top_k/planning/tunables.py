"""The top-k kernels' declaration.

The inputs are x [..., n] and, optionally, int32 lengths [...]. Row counts only guide the choice: every
configuration is right for any count. buckets_plan.py takes the calls whose k is too large for these kernels.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jax_kernels.kernels.top_k.planning import heuristic, order, shared_memory
from jax_kernels.kernels.top_k.planning.arguments import ChunkedSelection, FilteredSelection, Order, Selection
from jax_kernels.kernels.top_k.planning.heuristic import Config, Problem
from jax_kernels.runtime.launch import Pointer, Scalar, Size, Value
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# An export with a symbolic row count holds the kernels for these counts, and for this many beyond them.
ROW_COUNTS, _MANY_ROWS = (2, 8, 32, 128, 1024), 8192
# Enough blocks for those that write maxima to end evenly, and few enough for idle ones to cost little.
_SPLIT_BLOCKS_PER_SM = 64
# Up to these, XLA finds a maximum in one kernel that ends before our block has passed its barriers.
_ONE_REDUCTION_N, _ONE_REDUCTION_ELEMENTS = 1 << 14, 1 << 20


@dataclasses.dataclass(frozen=True)
class Options:
    k: Any  # an int, or a symbolic size
    largest: bool = True
    fill_index: int = -1
    index_dtype: str = "int32"
    nan_order: order.NanOrder = "by sign"
    sorted: bool = True
    follows: bool = False  # whether it comes after another kernel of the same operation
    leads: bool = False  # whether another comes after it


UNTIMED = ("largest", "fill_index", "index_dtype", "nan_order", "follows", "leads")


def row_count(x: Array) -> int:
    return math.prod(size or 1 for size in x.shape[:-1]) * (_MANY_ROWS if None in x.shape[:-1] else 1)


def _problem(call: Call, target: Target) -> Problem:
    x, rows = call.inputs[0], row_count(call.inputs[0])
    sizes = rows, x.shape[-1], call.options.k, order.BITS[x.dtype], target.shared_bytes
    return Problem(*sizes, sorted=call.options.sorted, has_lengths=len(call.inputs) > 1)


def refusal(call: Call, target: Target) -> str | None:
    x = call.inputs[0]
    if x.dtype not in order.BITS:
        return f"no kernel selects among {x.dtype}; there are kernels for {', '.join(order.BITS)}"
    return shape_refusal(x, "the length of the selected axis")


def shape_refusal(x: Array, last_axis: str) -> str | None:
    """For any kernel that takes whole rows."""
    if x.shape[-1] is None:
        return f"{last_axis} is symbolic"
    if (rows := math.prod(size or 1 for size in x.shape[:-1])) >= 2**31:
        return f"the kernels take fewer than 2**31 rows, and there are {rows}"
    return None


def _slower(call: Call, target: Target) -> str | None:
    problem = _problem(call, target)
    has_xlas_order = call.options.nan_order == "by sign"
    if problem.k > 1 or not has_xlas_order or heuristic.default(problem, target).method == "lanes":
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
            "width": heuristic.power_of_two(call.options.k),
            "lanes": config.threads,
            "float64": config.float64,
        }
    if config.method == "filter":
        common["sorted"] = call.options.sorted
    return common | {"threads": config.threads, "cluster": config.cluster, "loads": config.loads}


def _scratch(call: Call, config: Config) -> list[Array]:
    return [Array((*call.inputs[0].shape[:-1], config.first_maxima), "uint32")] if config.has_scratch else []


def selection(call: Call, has_lengths: bool) -> Selection:
    """For a call whose first inputs are x and perhaps lengths, and whose first results are values and indices."""
    (*_, n), dtype, options, count = call.inputs[0].shape, call.inputs[0].dtype, call.options, len(call.inputs)
    return Selection(
        x=Pointer(0, align=1),
        lengths=Pointer(1 if has_lengths else None, align=1),
        values=Pointer(count, align=1),
        indices=Pointer(count + 1, align=1),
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


def _arguments(call: Call, config: Config, target: Target) -> Selection | FilteredSelection | ChunkedSelection:
    problem, count = _problem(call, target), len(call.inputs)
    job = selection(call, count > 1)
    if config.method == "lanes":
        return job
    if config.method == "filter":
        capacity = heuristic.filter_capacity(problem, config)
        shared_bytes = heuristic.shared_bytes(problem, config)
        return FilteredSelection(job, config.table, capacity, shared_bytes, int(config.prefetches))
    span = max(32 * config.loads, heuristic.power_of_two(problem.vectors) // config.first_maxima)
    return ChunkedSelection(
        selection=job,
        scratch=Pointer(count + 2 if config.has_scratch else None, align=1),
        stored=config.first_maxima,
        table=config.table,
        capacity=problem.capacity,
        shared_bytes=heuristic.shared_bytes(problem, config),
        most_parts=-(-problem.vectors // (span * shared_memory.SPLIT_THREADS // 32)),
        most_blocks=_SPLIT_BLOCKS_PER_SM * target.sms,
    )


def examples(call: Call) -> dict[int, np.ndarray]:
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
