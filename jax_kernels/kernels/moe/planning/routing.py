"""The `Tunable`s of the kernels that sort the entries by expert, and that sum each token's rows afterwards.

- ROUTE takes each entry's expert, [entries], and gives the four arrays of `RoutingMaps`.
- COMBINE takes the rows to sum [1, rows, width], each entry's row [tokens, k], and perhaps each entry's weight.
  It gives [tokens, width].
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jax_kernels.kernels.gemm.planning import framework
from jax_kernels.kernels.gemm.planning.dense import size_or_default
from jax_kernels.kernels.moe.planning.arguments import (
    BLOCKS_PER_WARP,
    EXTRA_TABLE_ROWS,
    TILE_HEIGHTS,
    CombineArguments,
    RouteArguments,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.shapes import Tensor
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable

# With four warps, the sort has six counters for each expert, and those of this many fill an H100's shared memory.
MAX_EXPERTS = 8192
# The counters of this many experts fit in the shared memory of every card.
_EXPERTS_ON_ANY_CARD = 4096
# Up to this many experts there is room for 16 warps' counters, and ranking them pair by pair takes no time.
_FEW_EXPERTS = 1024
# A warp of COMBINE loads at most this many rows before it uses any.
_MAX_ROWS_IN_FLIGHT = 8


class RoutingMaps(NamedTuple):
    """The index maps that the routing gives, all in int32."""

    entries: Tensor  # the entry in each row, once the entries are sorted by expert
    rows: Tensor  # each entry's row, or -1 if its expert does not exist
    tables: Tensor  # a table of groups (gemm/schedulers/groups.py) for each of TILE_HEIGHTS
    order: Tensor  # the experts, with the busiest first if they are ranked


@dataclasses.dataclass(frozen=True)
class RouteOptions:
    groups: int  # the number of experts
    ranks_experts: bool = False  # whether `RoutingMaps.order` should have the busiest experts first


@dataclasses.dataclass(frozen=True)
class CombineOptions:
    out_dtype: str
    follows: bool = False  # whether the product before it lets it start early, as it does in a layer that is not sorted


def reference_maps(experts: np.ndarray, groups: int) -> RoutingMaps:
    """Computes what ROUTE gives, in NumPy. The tuner times the other kernels on these maps."""
    keys = np.where((experts >= 0) & (experts < groups), experts, groups).astype(np.int64)
    entries, sizes = np.argsort(keys, kind="stable"), np.bincount(keys, minlength=groups + 1)
    segment_sizes = np.concatenate([[0, 0], sizes])
    tables = [np.stack([segment_sizes.cumsum(), (-(-segment_sizes // height)).cumsum()], 1) for height in TILE_HEIGHTS]
    rows, order = np.where(keys < groups, np.argsort(entries), -1), np.argsort(-sizes[:-1], kind="stable")
    return RoutingMaps(*(np.asarray(x, np.int32) for x in (entries, rows, tables, order)))


def expert_count(tables: Array) -> int:
    """The number of experts that the routing's tables of groups are for."""
    return int(tables.shape[1] - EXTRA_TABLE_ROWS)


def example_experts(count: int, groups: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, groups, count, np.int32)


def _warps(call: Call) -> int:
    return 16 if call.options.groups <= _FEW_EXPERTS else 4


def _counters(call: Call) -> int:
    """The number of counters in each of the sort's arrays."""
    return next((size for size in (_FEW_EXPERTS, _EXPERTS_ON_ANY_CARD) if call.options.groups <= size), MAX_EXPERTS)


def _route_refusal(call: Call, target: Target) -> str | None:
    if 4 * _counters(call) * (_warps(call) + 2) <= target.shared_bytes:
        return None
    return f"this card's kernels serve up to {_EXPERTS_ON_ANY_CARD} experts, and here are {call.options.groups}"


def _layer_is_slower(call: Call, target: Target) -> str | None:
    """The routing is a layer's first launch, so it speaks for the products, by their work for each 16-bit weight."""
    rows = size_or_default(call.inputs[0].shape[0]) / call.options.groups
    return framework.layer_is_slower(framework.Work(operations=2 * rows, moved_bytes=2, saved_bytes=2), target)


def _route_results(call: Call) -> list[Array]:
    shape, groups = call.inputs[0].shape, call.options.groups
    tables = len(TILE_HEIGHTS), groups + EXTRA_TABLE_ROWS, 2
    return [Array(result_shape, "int32") for result_shape in (shape, shape, tables, (groups,))]


def _route_static(call: Call, config: Fixed) -> dict[str, Scalar]:
    return {
        "index_bits": dtypes.bits(call.inputs[0].dtype),
        "max_experts": _counters(call),
        "warps": _warps(call),
        "ranks_experts": call.options.ranks_experts and call.options.groups <= _FEW_EXPERTS,
    }


def _route_arguments(call: Call, config: Fixed, target: Target) -> RouteArguments:
    return RouteArguments(Pointer(0, align=4), Size(0), call.options.groups, *map(Pointer, range(1, 6)))


def _route_examples(call: Call) -> dict[int, np.ndarray]:
    return {0: example_experts(call.inputs[0].shape[0], call.options.groups).astype(call.inputs[0].dtype)}


ROUTE = Tunable(
    name="moe_route",
    entry="jax_kernels.kernels.moe.route:Route",
    results=_route_results,
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=_route_static,
    arguments=_route_arguments,
    scratch=lambda call, config: [Array((BLOCKS_PER_WARP * _warps(call), call.options.groups), "int32")],
    refusal=_route_refusal,
    slower=_layer_is_slower,
    examples=_route_examples,
    exact=True,
)


def _combine_static(call: Call, config: Fixed) -> dict[str, Scalar]:
    terms, rows, *weights = call.inputs
    return {
        "dtype": terms.dtype,
        "out_dtype": call.options.out_dtype,
        "follows": call.options.follows,
        "weights_dtype": weights[0].dtype if weights else None,
        "rows_in_flight": min(_MAX_ROWS_IN_FLIGHT, max(2, 1 << (rows.shape[1] - 1).bit_length())),
    }


def _combine_arguments(call: Call, config: Fixed, target: Target) -> CombineArguments:
    weights, out = Pointer(2 if len(call.inputs) > 2 else None, align=1), Pointer(len(call.inputs))
    return CombineArguments(
        terms=Pointer(0),
        rows=Pointer(1),
        weights=weights,
        out=out,
        tokens=Size.of(1, 0),
        experts_per_token=Size.of(1, 1),
        width=Size.of(0, 2),
    )


def _combine_examples(call: Call) -> dict[int, np.ndarray]:
    shape = call.inputs[1].shape
    rows = np.random.default_rng(0).permutation(shape[0] * shape[1]).astype(np.int32).reshape(shape)
    return {1: np.where(rows < call.inputs[0].shape[1], rows, -1)}


COMBINE = Tunable(
    name="moe_combine",
    entry="jax_kernels.kernels.moe.combine:Combine",
    results=lambda call: [Array((call.inputs[1].shape[0], call.inputs[0].shape[2]), call.options.out_dtype)],
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=_combine_static,
    arguments=_combine_arguments,
    examples=_combine_examples,
    exact=True,
)
