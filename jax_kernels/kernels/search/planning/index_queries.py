"""The declaration of the kernel that prepares an Index's queries, and the constants of its proof (index_queries.py).

It takes float32 queries [batch, m, d] and the index's frame, which is its centre, its unit and its ratio, [d + 2]. It
gives the first pass's float16 queries [batch, m, padded width], and each query's slope and offset [batch, m, 2].

Saved indexes depend on these constants, so a change to any needs a new version of their format.
"""

import dataclasses

import numpy as np

from jax_kernels.kernels.search.planning.arguments import IndexQueriesArguments
from jax_kernels.runtime.launch import Pointer, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable

# Rounding a query to float16 moves it by less than this share of its length.
QUERY_ERROR = 2.0**-11 * 1.01
# For dot products and cosines, a query is scaled to at most this length.
QUERY_LENGTH = 1024.0
# Nothing overflows while the entries of the vectors, and those of the float16 queries, are within these limits.
LARGEST_ENTRY, LARGEST_QUERY_ENTRY = 2.0**50, 2.0**15


def rounding(d: int) -> float:
    """The share of a product that float32's and the tensor cores' sums may lose, in rows of width d (exact.py)."""
    return (4 * d + 256) * 2**-24


@dataclasses.dataclass(frozen=True)
class Options:
    metric: str
    padded_width: int


def _results(call: Call) -> list[Array]:
    leading = call.inputs[0].shape[:2]
    return [Array((*leading, call.options.padded_width), "float16"), Array((*leading, 2), "float32")]


def _arguments(call: Call, config: Fixed, target: Target) -> IndexQueriesArguments:
    return IndexQueriesArguments(
        queries=Pointer(0, align=4),
        frame=Pointer(1, align=4),
        scaled=Pointer(2),
        lines=Pointer(3),
        count=Size(0, 0, 2),
        width=Size.of(0, 2),
        padded_width=call.options.padded_width,
        rounding=rounding(call.inputs[0].shape[2]),
    )


INDEX_QUERIES = Tunable(
    name="search_index_queries",
    entry="jax_kernels.kernels.search.index_queries:IndexQueries",
    results=_results,
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=lambda call, config: {"metric": call.options.metric},
    arguments=_arguments,
    examples=lambda call: {1: np.ones(call.inputs[1].shape, np.float32)},
    exact=True,
    prepares=True,
)
