"""The shared steps of sample's plain version. Each front end filters and draws with its own random numbers."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results, present
from jax_kernels.operations.sample.definition import SAMPLE, Operands, Options
from jax_kernels.operations.top_k.definition import select
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor, is_one

# The logits that are drawn from at once, unless one row has more. Sorting and filtering take up to 50 bytes for each.
BLOCK_OF_LOGITS = 1 << 22
# An accelerator takes this many times as many, since it is faster on more rows at once.
_ACCELERATOR_SCALE = 2
# top_p is lowered by one rounding of float32, so that a sum which equals it before rounding reaches it.
TOP_P_SLACK = 1 - 2**-23


def in_blocks(xp: Backend, x: Operands, options: Options, draw: Callable[[Operands], Results]) -> Results:
    """Draws from a block of rows at a time. No row's results depend on the others."""
    types, n = SAMPLE.result_types(x, options), x.logits.shape[-1]
    rows, block = tuple(types[0].shape), BLOCK_OF_LOGITS * (_ACCELERATOR_SCALE if xp.is_on_accelerator() else 1)
    if not all(isinstance(size, int) for size in (*rows, n)) or math.prod(rows) <= max(1, block // n):
        return draw(x)
    axis = next(axis for axis, size in enumerate(rows) if size > 1)
    steps = -(-rows[axis] // max(1, block // (math.prod(rows[axis + 1 :]) * n)))
    size = -(-rows[axis] // steps)
    varying = {name: each for name, each in present(x).items() if not is_one(each.shape[axis])}

    def step(number: Tensor, results: Results) -> Results:
        block = x._replace(**{name: xp.window(each, {axis: (number * size, size)}) for name, each in varying.items()})
        pairs = zip(results, in_blocks(xp, block, options, draw), strict=True)
        return [xp.with_block(whole, part, number * size, axis) for whole, part in pairs]

    return xp.loop(0, steps, step, [xp.zeros(like.shape, like.dtype) for like in types])


class RankedRow(NamedTuple):
    """A row's largest logits in the order of `top_k`, or else all of them as they were given."""

    tokens: Tensor
    scaled: Tensor  # each logit less the largest, over the temperature; it is -inf for a token that cannot be drawn
    is_candidate: Tensor  # whether top_k keeps it
    top: Tensor  # each row's largest logit


def real_logits(xp: Backend, x: Operands) -> Tensor:
    """The logits in float32, with -inf for NaN."""
    logits = xp.cast(x.logits, "float32")
    return xp.where(logits == logits, logits, -math.inf)


def divisor(xp: Backend, x: Operands) -> Tensor:
    """Each row's temperature, or 1 if it is greedy, as [..., 1]."""
    temperature = xp.cast(x.temperature, "float32")[..., None]
    return xp.where(temperature > 0, temperature, 1.0)


def ranked(xp: Backend, x: Operands, logits: Tensor, count: Extent | None) -> RankedRow:
    """Ranks the `count` largest of the `real_logits` in each row. With None it leaves the whole row in its order."""
    best, tokens = select(xp, logits, 1 if count is None else count)
    top, first = best[..., :1], tokens[..., :1]
    places = xp.arange(logits.shape[-1] if count is None else count)[(None,) * (len(logits.shape) - 1)]
    if count is None:
        tokens = xp.broadcast(xp.cast(places, dtypes.of(tokens)), logits.shape)
    else:
        logits = best
    gaps = xp.where(logits == top, 0.0, logits - top)
    is_drawn = (gaps > -math.inf) & ((abs(top) < math.inf) | (tokens == first))
    scaled = xp.where(is_drawn, xp.where(gaps < 0, gaps / divisor(xp, x), 0.0), -math.inf)
    k = 0 if x.top_k is None else xp.counts(x.top_k)[..., None]
    is_candidate = xp.where(xp.cast(x.temperature, "float32")[..., None] > 0, (places < k) | (k <= 0), tokens == first)
    return RankedRow(tokens, scaled, is_candidate, top[..., 0])


def needs_order(x: Operands) -> bool:
    """Whether any filter needs the logits in descending order."""
    return x.top_k is not None or x.top_p is not None
