"""The first steps of sample's plain version. Each front end then filters and draws with its own random numbers."""

import math
from typing import NamedTuple

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.sample.definition import Operands
from jax_kernels.operations.top_k.definition import select
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


class RankedRow(NamedTuple):
    """A row in the order of `top_k` if a filter needs that, and otherwise as it was given."""

    tokens: Tensor
    scaled: Tensor  # each logit less the largest, over the temperature; it is -inf for a token that cannot be drawn
    is_candidate: Tensor  # whether top_k keeps it
    has_no_token: Tensor  # for each row, whether nothing is above -inf


def ranked(xp: Backend, x: Operands) -> RankedRow:
    logits, temperature = xp.cast(x.logits, "float32"), xp.cast(x.temperature, "float32")[..., None]
    logits, n = xp.where(logits == logits, logits, -math.inf), logits.shape[-1]
    is_sorted, places = x.top_k is not None or x.top_p is not None, xp.arange(n)[(None,) * (len(logits.shape) - 1)]
    best, tokens = select(xp, logits, n if is_sorted else 1)
    top, first = best[..., :1], tokens[..., :1]
    if is_sorted:
        logits = best
    else:
        tokens = xp.broadcast(xp.cast(places, dtypes.of(tokens)), logits.shape)
    gaps = xp.where(logits == top, 0.0, logits - top)
    is_drawn = (gaps > -math.inf) & ((abs(top) < math.inf) | (tokens == first))
    scaled = xp.where(is_drawn, xp.where(gaps < 0, gaps / xp.where(temperature > 0, temperature, 1.0), 0.0), -math.inf)
    k = 0 if x.top_k is None else xp.counts(x.top_k)[..., None]
    is_candidate = xp.where(temperature > 0, (places < k) | (k <= 0), tokens == first)
    return RankedRow(tokens, scaled, is_candidate, top[..., 0] == -math.inf)
