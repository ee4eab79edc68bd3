"""Which kernels serve a search, and how long its chunks are. Costs are bytes of memory traffic for one query."""

import dataclasses
import enum
import itertools
from typing import NamedTuple

from jax_kernels.kernels.search.planning.summaries import chunk_count

# From a swizzle's 8 rows to the narrowest of the wide tiles.
_CHUNKS = (8, 16, 32, 64, 128)
# Scores are stored only where k is at least this share of n.
_STORED_FROM = 1 / 128
# Of a query's k best chunks, this share is taken to need rescoring beyond chance, since like rows often lie together.
_CLUSTERED = 0.05
# For each score: multiplying a pair of elements, and finding runners-up in long chunks.
_PRODUCT_COST, _RUNNER_UP_COST = 0.0075, 1.5
# The fastest tile is 192 rows wide. A chunk that does not divide it slows the product by this share.
_UNEVEN_COST = 0.04
# On normal data, about this many times k rows survive a filtering pass.
_SURVIVORS = 1.25
# Eight lanes for each query keep the GPU busy if there are this many queries for each chunk that they walk through.
_NEAREST_FROM = 8


class Ending(enum.Enum):
    """What follows the first product."""

    STORED = "top_k of all scores"
    RESCORED = "top_k of the maxima, a second product, and the finalists"
    VERIFIED = "top_k of the maxima, and exact scores for the survivors"
    NEAREST = "one kernel, for k = 1"


class Problem(NamedTuple):
    queries: int
    n: int
    d: int
    k: int
    item: int  # bytes of an entry of the database
    metric: str | None  # if the first pass only filters


@dataclasses.dataclass(frozen=True)
class Method:
    ending: Ending
    chunk: int = 0
    runners_up: bool = True

    def held(self, p: Problem, seeds: int) -> int:
        """Bytes for each query."""
        if self.ending is Ending.STORED:
            return 4 * p.n + 12 * p.k
        later = p.k * (self.chunk + 6) if self.ending is Ending.RESCORED else 2 * seeds + 3 * p.k + 1
        return 4 * (chunk_count(p.n, self.chunk) * (1 + self.runners_up) + later)


def _runners_up_cost(p: Problem, chunk: int) -> float:
    """The epilogue runs beside the next tile's main loop, and slows it a little even where it is the shorter."""
    epilogue = _RUNNER_UP_COST * (1 + 8 / chunk)
    return p.n * max(epilogue - _PRODUCT_COST * p.d * p.item / 2, epilogue / 8)


def _rescored_cost(p: Problem, method: Method) -> float:
    chunk = method.chunk
    summaries, each = 4 * p.n / chunk * (2 + method.runners_up), chunk * (2 * p.d + 8)
    if not method.runners_up:
        return summaries + p.k * each
    return summaries + p.k * (_CLUSTERED + p.k * chunk / p.n / 2) * each + _runners_up_cost(p, chunk)


def _filtered_cost(p: Problem, chunk: int) -> float:
    """Two tables are written, and the maxima are read twice. A chunk that has two survivors is scored whole."""
    survivors = _SURVIVORS * p.k
    wholes = (survivors - 1) / 2 * (_CLUSTERED + survivors * chunk / p.n)
    uneven = _UNEVEN_COST * _PRODUCT_COST * p.n * p.d * p.item / 2 if 192 % chunk and p.queries > 128 else 0
    return 16 * p.n / chunk + wholes * chunk * p.d * p.item + _runners_up_cost(p, chunk) + uneven


def method_for(p: Problem) -> Method:
    """The way that costs a query least."""
    chunks = [chunk for chunk in _CHUNKS if p.k * chunk <= p.n]
    chunk = min(chunks, key=lambda chunk: _filtered_cost(p, chunk), default=8) if p.metric else max(chunks, default=8)
    if p.k == 1 and p.queries >= _NEAREST_FROM * chunk_count(p.n, chunk):
        return Method(Ending.NEAREST, chunk)
    if p.metric:
        return Method(Ending.VERIFIED, chunk)
    ways = [Method(Ending.RESCORED, *way) for way in itertools.product(chunks, (False, True))]
    costs = {way: _rescored_cost(p, way) for way in ways}
    if p.k >= _STORED_FROM * p.n and all(cost > 8 * p.n for cost in costs.values()):  # They are written, and then read.
        return Method(Ending.STORED)
    return min(costs, key=costs.__getitem__)
