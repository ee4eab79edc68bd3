"""Chooses which kernels serve a search, and the size of its chunks. Costs are bytes of memory traffic for one query."""

import dataclasses
import enum
from typing import NamedTuple

from jax_kernels.kernels.search.planning import exhaustive
from jax_kernels.kernels.search.planning.summaries import CHUNK_SIZES, chunk_count

# All scores are stored only where k is at least this share of n.
_MIN_SHARE_TO_STORE = 1 / 128
# Of a query's k best chunks, this share is taken to need rescoring beyond chance, as similar rows often lie together.
_CLUSTERED_SHARE = 0.05
# The cost of multiplying one pair of 16-bit entries, and the cost for each score of finding runners-up in long chunks.
_PRODUCT_COST, _RUNNER_UP_COST = 0.0075, 1.5
# With more than so many queries, the fastest tile has this many rows of the database. A chunk size that does not divide
# that number slows the product by this share.
_FEW_QUERIES, _FASTEST_TILE_ROWS, _UNEVEN_SLOWDOWN = 128, 192, 0.04
# On normally distributed data, about this many times k rows survive a filtering pass.
_SURVIVORS_PER_WINNER = 1.25
# nearest.py gives each query eight lanes, which keep the GPU busy if there are this many queries for each chunk.
_NEAREST_QUERIES_PER_CHUNK = 8


class FinalKernels(enum.Enum):
    """The kernels that follow a search's first GEMM."""

    STORED = "top_k of all scores"
    RESCORED = "top_k of the maxima, a second product, and the finalists"
    VERIFIED = "top_k of the maxima, and exact scores for the survivors"
    NEAREST = "one kernel, for k = 1"
    EXHAUSTIVE = "exact scores for all rows, with no GEMM"


class Problem(NamedTuple):
    """A search for the best k of n rows of width d. `queries` counts those of the whole batch."""

    queries: int
    n: int
    d: int
    k: int
    item_bytes: int  # the size of an entry of the database, as the tensor cores read it
    metric: str | None  # one of exact.py's if the first pass only filters, and otherwise None


@dataclasses.dataclass(frozen=True)
class Method:
    ending: FinalKernels
    chunk: int = 0  # the number of database rows in a chunk, or 0 if the GEMM keeps no summaries
    runners_up: bool = True  # whether the first pass also writes each chunk's second largest score

    def bytes_per_query(self, p: Problem, seeds: int) -> int:
        """The memory that one query takes in the kernels' intermediate and final results."""
        if self.ending is FinalKernels.STORED:
            return 4 * p.n + 12 * p.k
        summary_words = chunk_count(p.n, self.chunk) * (2 if self.runners_up else 1) if self.chunk else 0
        later_words = p.k * (self.chunk + 6) if self.ending is FinalKernels.RESCORED else 2 * seeds + 3 * p.k + 1
        return 4 * (summary_words + later_words) + (exhaustive.bytes_per_query(p.n, p.k) if p.metric else 0)


def _runners_up_cost(p: Problem, chunk: int) -> float:
    """The extra cost of finding runners-up in the first pass's epilogue.

    The epilogue runs beside the next tile's main loop, and slows that a little even where it is the shorter of the two.
    """
    epilogue = _RUNNER_UP_COST * (1 + 8 / chunk)
    return p.n * max(epilogue - _PRODUCT_COST * p.d * p.item_bytes / 2, epilogue / 8)


def _rescored_cost(p: Problem, method: Method) -> float:
    """The cost of a search that rescores. The maxima are written and read, and any runners-up are written."""
    chunk = method.chunk
    summaries_cost = 4 * p.n / chunk * (3 if method.runners_up else 2)
    cost_per_chunk = chunk * (2 * p.d + 8)
    if not method.runners_up:
        return summaries_cost + p.k * cost_per_chunk
    rescored_chunks = p.k * (_CLUSTERED_SHARE + p.k * chunk / p.n / 2)
    return summaries_cost + rescored_chunks * cost_per_chunk + _runners_up_cost(p, chunk)


def _filtered_cost(p: Problem, chunk: int) -> float:
    """The cost of a search whose first pass only filters.

    The maxima and the runners-up are written, and the maxima are read twice. A chunk that has two survivors is scored
    whole.
    """
    survivors = _SURVIVORS_PER_WINNER * p.k
    whole_chunks = (survivors - 1) / 2 * (_CLUSTERED_SHARE + survivors * chunk / p.n)
    uneven = 0.0
    if _FASTEST_TILE_ROWS % chunk != 0 and p.queries > _FEW_QUERIES:
        uneven = _UNEVEN_SLOWDOWN * _PRODUCT_COST * p.n * p.d * p.item_bytes / 2
    return 16 * p.n / chunk + whole_chunks * chunk * p.d * p.item_bytes + _runners_up_cost(p, chunk) + uneven


def method_for(p: Problem) -> Method:
    """Gives the method that costs a query least."""
    chunks = [chunk for chunk in CHUNK_SIZES if p.k * chunk <= p.n]
    if p.metric:
        chunk = min(chunks, key=lambda chunk: _filtered_cost(p, chunk), default=CHUNK_SIZES[0])
    else:
        chunk = max(chunks, default=CHUNK_SIZES[0])
    if p.k == 1 and p.queries >= _NEAREST_QUERIES_PER_CHUNK * chunk_count(p.n, chunk):
        return Method(FinalKernels.NEAREST, chunk)
    if p.metric:
        return Method(FinalKernels.VERIFIED, chunk)
    methods = [Method(FinalKernels.RESCORED, size, runners_up) for size in chunks for runners_up in (False, True)]
    costs = {method: _rescored_cost(p, method) for method in methods}
    stored_cost = 8 * p.n  # All scores are written, and then read.
    if p.k >= _MIN_SHARE_TO_STORE * p.n and all(cost > stored_cost for cost in costs.values()):
        return Method(FinalKernels.STORED)
    return min(costs, key=costs.__getitem__)
