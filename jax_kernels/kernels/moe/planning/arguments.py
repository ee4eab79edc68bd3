"""The launch arguments of a layer of experts' kernels.

An entry is one of a token's k choices, numbered `token * k + j`. Its row is its position once sorted by expert.
What the products save for an entry is in its slot, which has the entry's number unless the layer runs in passes.
"""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.runtime.launch import Slot

# The routing makes a table of groups (gemm/schedulers/groups.py) for each of these heights of a cluster's tile.
TILE_HEIGHTS = (16, 32, 64, 128, 256)
# Such a table has a row for each expert and this many more: for an empty segment before the experts, for the entries
# whose experts do not exist, and to mark the end.
EXTRA_TABLE_ROWS = 3
# Each block of the counting sort adds up the other blocks' counts, and each of its warps takes this many blocks.
BLOCKS_PER_WARP = 8
# The gradient of an entry's routing weight is left as partial sums, each over this many columns.
COLUMNS_PER_SUM = 64
# A layer is not sorted if one warp holds its entries, and the lowest tile its tokens (moe/few_tokens.py).
MAX_UNSORTED_ENTRIES, MAX_UNSORTED_TOKENS = 32, TILE_HEIGHTS[0]


class RouteArguments(NamedTuple):
    experts: Slot  # the address of each entry's expert
    count: Slot  # the number of entries
    groups: Slot  # the number of experts
    entries: Slot  # the address of int32 [count]: the entry in each row, once they are sorted by expert
    rows: Slot  # the address of int32 [count]: each entry's row, or -1 if its expert does not exist
    tables: Slot  # the address of int32 [heights, groups + EXTRA_TABLE_ROWS, 2]: a table of groups for each height
    order: Slot  # the address of int32 [groups]: the experts, with the busiest first if they are ranked
    block_counts: Slot  # the address of scratch for each block's count of each expert


class TrainingArguments(NamedTuple):
    """The addresses of what the forward pass saves, and of what the backward pass makes of it."""

    slots: Slot  # the slot in each row
    gate: Slot  # the gate's pre-activations, [slots, n]
    up: Slot  # up's pre-activations, [slots, n]
    weights: Slot  # each slot's routing weight
    gate_gradient: Slot  # [rows, n], or [rows, 2n] with up's gradient too, if `up_gradient` is null
    up_gradient: Slot
    weight_gradient_sums: Slot  # the partial sums of each slot's routing weight's gradient


class ExpertGemmArguments(NamedTuple):
    """The arguments of any of the layer's products. Addresses that a product has no use for are null."""

    product: GemmArguments
    tables: Slot  # the address of the routing's tables of groups
    groups: Slot  # the number of experts
    entries: Slot  # the address of the entry in each row
    experts_per_token: Slot
    order: Slot  # the address of the experts' numbers, with the busiest first
    second_a: Slot  # the address of the `a` of a second product, which is added to the first
    second_b: Slot  # the address of that product's `b`, or of up's matrices where they are not in `b`
    training: TrainingArguments
    up_bias: Slot  # the address of up's bias, where that is not in the product's own
    experts: Slot  # the address of each entry's expert, in a layer that is not sorted and so has no tables
    tokens: Slot  # the number of tokens in such a layer
    rows: Slot  # the address at which such a layer's first product writes each entry's row
    next_b: Slot  # the address of the second product's matrices, which that first one prefetches


class BiasGradientArguments(NamedTuple):
    """The arguments from `entries` on are null or zero unless the rows are gathered."""

    terms: Slot  # the address of the rows to sum, [rows or tokens, width]
    width: Slot
    tables: Slot  # the address of the routing's tables of groups
    groups: Slot  # the number of experts
    out: Slot  # the address of float32 [groups, width]
    entries: Slot  # the address of the entry in each row
    count: Slot  # the number of entries
    experts_per_token: Slot
    weights: Slot  # the address of each entry's routing weight
    bias: Slot  # the address of [groups, width]
    weight_gradient_sums: Slot  # the address of the partial sums of each entry's dot product with the bias


class CombineArguments(NamedTuple):
    terms: Slot  # the address of the rows to sum, [rows, width]
    rows: Slot  # the address of int32 [tokens, k]: each entry's row, or -1 if it has none
    weights: Slot  # the address of each entry's weight, or null
    out: Slot
    tokens: Slot
    experts_per_token: Slot
    width: Slot
