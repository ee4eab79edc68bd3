"""The declaration of the exhaustive search (exhaustive.py), alone or after a filter, with scoring.py's inputs."""

import math

from jax_kernels.kernels.gemm.planning.dense import size_or_default
from jax_kernels.kernels.search.planning import scoring, summaries, verify_memory
from jax_kernels.kernels.search.planning.arguments import NARROW_WIDTH, ExhaustiveArguments, UnfilteredArguments
from jax_kernels.runtime.launch import Pointer, Scalar
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable

# Up to k chunks are scored again, row by row. They are so short that those hold at most this share of the rows.
_MAX_RESCORED_SHARE = 1 / 32
# A query's winners are found by one warp if there are so many queries, and k is at most its lanes.
_MANY_QUERIES, _WARP, _BLOCK = 2048, 32, 256


def _chunk(n: int, k: int) -> int:
    """The number of rows that one exact summary stands for."""
    sizes = summaries.CHUNK_SIZES
    return max((size for size in sizes if k * size <= _MAX_RESCORED_SHARE * n), default=sizes[0])


def bytes_per_query(n: int, k: int) -> int:
    """The scratch that one query takes, for its exact summaries and for its entry in a list."""
    return 8 * summaries.chunk_count(n, _chunk(n, k)) + 16


def has_narrow_kernel(metric: str | None, width: int, bias_rows: int) -> bool:
    """Whether search/narrow_scores.py serves a search, given the number of rows that any mask has."""
    return metric == "l2" and width <= NARROW_WIDTH and bias_rows <= 1


def query_count(call: Call) -> int:
    return math.prod(map(size_or_default, call.inputs[0].shape[:2]))


def _selecting_threads(call: Call) -> int:
    return _WARP if query_count(call) >= _MANY_QUERIES and call.options.k <= _WARP else _BLOCK


def static_traits(call: Call) -> dict[str, Scalar]:
    width, bias = scoring.database(call).width, scoring.input_types(call).get("bias")
    is_narrow = has_narrow_kernel(call.options.metric, width, bias.shape[0] if bias else 0)
    own = {"selecting_threads": _selecting_threads(call), "narrow_width": width if is_narrow else 0}
    return scoring.static_traits(call) | own


def scratch(call: Call) -> list[Array]:
    """The types of the `counts`, the `entries` and the `summaries` of `ExhaustiveArguments`."""
    rows, queries = scoring.database(call), call.inputs[0].shape[:2]
    chunks = summaries.chunk_count(rows.rows, _chunk(rows.rows, call.options.k))
    return [Array((rows.batch,), "int32"), Array((*queries, 4), "int32"), Array((*queries, chunks, 2), "int32")]


def arguments(call: Call, target: Target, *, has_scratch: bool = True) -> ExhaustiveArguments:
    n, k, threads = scoring.database(call).rows, call.options.k, _selecting_threads(call)
    first_scratch = len(call.inputs) + len(scoring.results(call))
    counts, entries, exact_summaries = (Pointer(first_scratch + i if has_scratch else None) for i in range(3))
    return ExhaustiveArguments(
        counts=counts,
        entries=entries,
        summaries=exact_summaries,
        chunk=_chunk(n, k),
        chunks=summaries.chunk_count(n, _chunk(n, k)),
        sms=target.sms,
        shared_bytes=verify_memory.shared_bytes(threads, k, verify_memory.CHUNKS_PER_THREAD * threads),
    )


def _refusal(call: Call, target: Target) -> str | None:
    return "the database has 2**31 or more rows" if scoring.database(call).rows >= 2**31 else None


EXHAUSTIVE = Tunable(
    name="search_exhaustive",
    entry="jax_kernels.kernels.search.exhaustive:Unfiltered",
    results=scoring.results,
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=lambda call, config: static_traits(call),
    arguments=lambda call, config, target: UnfilteredArguments(
        scoring.arguments(call), scoring.winners(call), arguments(call, target)
    ),
    scratch=lambda call, config: scratch(call),
    refusal=_refusal,
    untimed=("index_dtype",),
    examples=summaries.examples,
    exact=True,
)
