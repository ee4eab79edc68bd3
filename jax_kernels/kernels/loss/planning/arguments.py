"""The launch arguments of these kernels."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.runtime.launch import Slot

# The shift of a token that has no mass. It is finite, so that subtracting it from -inf gives no NaN.
LOWEST = -1e38
# A stored mass is at most 2 to this power. float16 needs all its range. bfloat16 leaves room above for sums of
# products, and below for the scales that undo the shifts.
HEADROOM = {"float16": 14, "bfloat16": 48}


class ExpLogitsArguments(NamedTuple):
    product: GemmArguments  # Its result is the masses. Where they are not stored, only its sizes count.
    n: Slot  # the rows of the table
    soft_cap: Slot
    # The rest are addresses of [batch, m]. All hold float32 but the labels.
    labels: Slot
    references: Slot  # may be null
    shifts: Slot
    totals: Slot
    picked: Slot
    pairs: Slot  # scratch with a shift and a total for each tile, [batch, m, tiles, 2]


class LabelRowsArguments(NamedTuple):
    sums: Slot  # the address of float32 [..., width], whose rows are counted across all leading axes
    x: Slot  # that of [tokens, width]
    factors: Slot  # that of float32 [tokens]
    rows: Slot  # that of int32 [tokens], which ascend
    order: Slot  # that of int32 [tokens], the token that has each of those rows
    tokens: Slot
    width: Slot
