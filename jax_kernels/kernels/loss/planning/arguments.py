"""The launch arguments of the loss's kernels, and the limits on their shifts (loss/exp_logits.py)."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.runtime.launch import Slot

# The shift of a token whose exponentials are all zero. It is finite, so that subtracting it from -inf gives no NaN.
LOWEST = -1e38
# A stored exponential is at most 2 to this power. float16 needs all its range. bfloat16 leaves room above for sums of
# products, and below for the scales that undo the shifts.
HEADROOM = {"float16": 14, "bfloat16": 48}
# 2 to this power is zero in float32. An exponent is raised to it where it is a factor, so that 0 * -inf gives no NaN.
LOWEST_EXPONENT = -200.0
# A count of tokens is a multiple of this, or else all of them. So no step along K holds one that does not count.
COUNT_UNIT = 128


class TokenInputs(NamedTuple):
    """The addresses of float32 [batch, m] arrays, each of which may be null."""

    references: Slot  # for each token, a logit that is the least it is shifted by
    inverse_temperatures: Slot
    intercepts: Slot  # A stored exponential is multiplied by `intercept + slope * logit`.
    slopes: Slot


class Statistics(NamedTuple):
    """The addresses of the optional results, which are [batch, m] and leave out the label. Each may be null."""

    exponent_sums: Slot  # each token's sum of its shifted exponentials, each times its own exponent
    best_logits: Slot  # its largest logit, before the temperature
    best_columns: Slot  # the first column that has that logit, in int32
    tile_records: Slot  # scratch [batch, m, tiles, 4], which has those three for each tile, and one word of padding


class ExpLogitsArguments(NamedTuple):
    product: GemmArguments  # Its result holds the exponentials. If they are not stored, only its sizes are used.
    n: Slot  # the number of rows in the table
    soft_cap: Slot
    inputs: TokenInputs
    # The next four are addresses of [batch, m] arrays. The labels are int32, and the others float32.
    labels: Slot
    shifts: Slot
    exp_sums: Slot  # each token's sum of shifted exponentials, without its label's
    label_logits: Slot  # before the temperature
    tile_sums: Slot  # the address of scratch [batch, m, tiles, 2], for each token's shift and sum in each tile
    statistics: Statistics
    count: Slot  # the address of the number of first tokens that count, in a batch of one; or null if all do


class CountedGemmArguments(NamedTuple):
    product: GemmArguments
    count: Slot  # the address of an int32, the number of first tokens that count


class LabelRowsArguments(NamedTuple):
    sums: Slot  # the address of the table's gradient, float32 [..., width], whose rows count across all leading axes
    x: Slot  # the address of [tokens, width]
    factors: Slot  # the address of float32 [tokens], by which each token's x is multiplied
    rows: Slot  # the address of int32 [tokens]: the rows of `sums` that the tokens go to, in ascending order
    order: Slot  # the address of int32 [tokens]: the token that goes to each entry of `rows`
    tokens: Slot
    width: Slot
