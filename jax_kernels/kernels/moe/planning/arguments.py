"""The launch arguments of these kernels. An entry is one of a token's k choices, numbered `token * k + j`."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.runtime.launch import Slot

# The table of runs (gemm/schedulers/groups.py) is made for each of these heights of a cluster's tile.
HEIGHTS = (16, 32, 64, 128, 256)
# Each block of the counting sort adds up the others' counts, of this many blocks in each of its warps.
BLOCKS_PER_WARP = 8
# The gradient of an entry's weight is left as a sum for each run of this many columns.
SUMMED_COLUMNS = 64


class RouteArguments(NamedTuple):
    experts: Slot  # the address of each entry's expert
    count: Slot  # of the entries
    groups: Slot  # how many experts there are
    entries: Slot  # the address of int32 [count]: the entry in each row, once they are sorted by expert
    rows: Slot  # the address of int32 [count]: each entry's row, or -1 if its expert does not exist
    tables: Slot  # the address of int32 [len(HEIGHTS), groups + 3, 2]
    order: Slot  # the address of int32 [groups]: the experts, with the busiest first
    counts: Slot  # the address of scratch for each block's count of each expert


class ExpertGemmArguments(NamedTuple):
    """Any of the products. Addresses that it has no use for are null."""

    product: GemmArguments
    tables: Slot
    groups: Slot
    entries: Slot
    experts_per_token: Slot
    order: Slot
    second_a: Slot
    second_b: Slot
    gate: Slot  # the address of the pre-activations, [entries, n]
    up: Slot
    weights: Slot
    gate_gradient: Slot  # the address of [rows, n], or of [rows, 2n] if that of up is null
    up_gradient: Slot
    sums: Slot


class CombineArguments(NamedTuple):
    terms: Slot  # the address of [rows, width]
    rows: Slot
    weights: Slot  # or null
    out: Slot
    tokens: Slot
    experts_per_token: Slot
    width: Slot
