"""The top-k kernels' declaration.

The inputs are x [..., n] and, optionally, int32 lengths [...]. Row counts only guide the choice: every
configuration is right for any count.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jax_kernels.kernels.top_k import heuristic, layout, order
from jax_kernels.kernels.top_k.arguments import ChunkedSelection, Order, Selection
from jax_kernels.kernels.top_k.heuristic import Config, Problem
from jax_kernels.runtime.launch import Pointer, Scalar, Size, Value
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

MAX_K = 4096
# A symbolic row count is taken as 1 for rows this long, because splitting them is fast for any count.
_LONG_ROW, _UNKNOWN_ROWS = 1 << 19, 256
# Enough blocks for those that write maxima to end evenly, and few enough for idle ones to cost little.
_SPLIT_BLOCKS_PER_SM = 64
# Up to these, XLA finds a maximum in one kernel that ends before our block has passed its barriers.
_ONE_REDUCTION_N, _ONE_REDUCTION_ELEMENTS = 1 << 14, 1 << 20


@dataclasses.dataclass(frozen=True)
class Options:
    k: Any  # an int, or a symbolic size
    largest: bool = True
    fill_index: int = -1
    like_torch: bool = False  # int64 indices, and NaN of either sign above +inf


def _problem(call: Call, target: Target) -> Problem:
    x = call.inputs[0]
    unknown = 1 if x.shape[-1] >= _LONG_ROW else _UNKNOWN_ROWS
    rows = math.prod(unknown if size is None else size for size in x.shape[:-1])
    return Problem(rows, x.shape[-1], call.options.k, order.BITS[x.dtype], target.shared_bytes)


def _refusal(call: Call, target: Target) -> str | None:
    x, k = call.inputs[0], call.options.k
    if x.dtype not in order.BITS:
        return f"no kernel selects among {x.dtype}; there are kernels for {', '.join(order.BITS)}"
    if x.shape[-1] is None:
        return "the length of the selected axis is symbolic"
    if k > MAX_K:
        return f"k = {k} is above {MAX_K}, the most that the kernels sort on chip"
    if (rows := math.prod(size or 1 for size in x.shape[:-1])) >= 2**31:
        return f"the kernels take fewer than 2**31 rows, and there are {rows}"
    return None


def _slower(call: Call, target: Target) -> str | None:
    problem = _problem(call, target)
    if problem.k > 1 or call.options.like_torch or heuristic.default(problem, target).method == "lanes":
        return None
    is_small = problem.n <= _ONE_REDUCTION_N and problem.rows * problem.n <= _ONE_REDUCTION_ELEMENTS
    return "the best entry of a few short rows is one reduction, which XLA starts faster" if is_small else None


def _results(call: Call) -> tuple[Array, Array]:
    x = call.inputs[0]
    shape = (*x.shape[:-1], call.options.k)
    return Array(shape, x.dtype), Array(shape, "int64" if call.options.like_torch else "int32")


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    common: dict[str, Scalar] = {"method": config.method, "bits": order.BITS[call.inputs[0].dtype]}
    if config.method == "lanes":
        return common | {
            "width": heuristic.power_of_two(call.options.k),
            "lanes": config.threads,
            "float64": config.float64,
        }
    return common | {"threads": config.threads, "cluster": config.cluster, "loads": config.loads}


def _scratch(call: Call, config: Config) -> list[Array]:
    return [Array((*call.inputs[0].shape[:-1], config.first_maxima), "uint32")] if config.has_scratch else []


def _arguments(call: Call, config: Config, target: Target) -> Selection | ChunkedSelection:
    dtype, options, problem, count = call.inputs[0].dtype, call.options, _problem(call, target), len(call.inputs)
    selection = Selection(
        x=Pointer(0, align=1),
        lengths=Pointer(1 if count > 1 else None, align=1),
        values=Pointer(count, align=1),
        indices=Pointer(count + 1, align=1),
        rows=Size(0, 0, -1),
        n=problem.n,
        limit=Value(1, default=problem.n) if count > 1 else problem.n,
        k=problem.k,
        order=Order(*order.order_constants(dtype, options.largest, options.like_torch)),
        fill_bits=order.fill_bits(dtype, options.largest),
        fill_index=options.fill_index,
        index_bytes=8 if options.like_torch else 4,
    )
    if config.method == "lanes":
        return selection
    span = max(32 * config.loads, heuristic.power_of_two(problem.vectors) // config.first_maxima)
    return ChunkedSelection(
        selection=selection,
        scratch=Pointer(count + 2 if config.has_scratch else None, align=1),
        stored=config.first_maxima,
        table=config.table,
        capacity=problem.capacity,
        shared_bytes=heuristic.shared_bytes(problem, config),
        most_parts=-(-problem.vectors // (span * layout.SPLIT_THREADS // 32)),
        most_blocks=_SPLIT_BLOCKS_PER_SM * target.sms,
    )


def _examples(call: Call) -> dict[int, np.ndarray]:
    x, *lengths = call.inputs
    return {1: np.full(x.shape[:-1], x.shape[-1], np.int32)} if lengths else {}


TOP_K = Tunable(
    name="top_k",
    entry="jax_kernels.kernels.top_k.entry:top_k",
    results=_results,
    default=lambda call, target: heuristic.default(_problem(call, target), target),
    candidates=lambda call, target: heuristic.candidates(_problem(call, target), target),
    static=_static,
    arguments=_arguments,
    scratch=_scratch,
    refusal=_refusal,
    slower=_slower,
    untimed=("largest", "fill_index", "like_torch"),
    examples=_examples,
    exact=True,
)
