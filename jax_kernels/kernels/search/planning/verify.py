"""The declarations of the two kernels that end a filtered search: search/verify.py's, and search/nearest.py's.

Their inputs are those in scoring.py; the first pass's results `maxima`, `runners_up`, `longest` (the chunks' largest
squared norms) and any `centre`; and for VERIFY each query's largest maxima `best` and the numbers of their chunks
`chosen`, both [batch * m, seeds]. After a pass over an Index's copy, the queries and the database are the original
ones, and `lines` is a further input (search/index_queries.py).
"""

import dataclasses
import math

import numpy as np

from jax_kernels.kernels.search.planning import exhaustive, scoring, verify_memory
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, SummaryTables, VerifyArguments
from jax_kernels.kernels.search.planning.summaries import pointer
from jax_kernels.kernels.top_k.planning.heuristic import next_power_of_two
from jax_kernels.runtime.launch import Scalar
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Call, Tunable

_THREADS = (32, 64, 128, 256, 512)
# One block scores this share of the rows in the time that all SMs take to read them. Many queries may have a larger
# share, since their blocks run side by side, and the exhaustive search would take about 1 / 11 of their time for a row.
_SHARE_OF_FEW, _SHARE_OF_MANY, _MANY_QUERIES = 1 / 96, 1 / 32, 128
# For up to that many queries, scoring this many entries takes less time than the exhaustive search's launches do.
_FREE_ENTRIES = 1 << 17


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int


def _max_scored(call: Call) -> int:
    """The most rows that a query may need scored before it is given up. It allows each winner two whole chunks."""
    rows = scoring.database(call)
    queries = exhaustive.query_count(call)
    chosen = scoring.input_types(call).get("chosen")
    share = _SHARE_OF_MANY if queries >= _MANY_QUERIES else _SHARE_OF_FEW
    free_rows = _FREE_ENTRIES * min(1, _MANY_QUERIES / max(queries, 1)) / rows.width
    seeds = chosen.shape[1] if chosen else 1
    return int(max(share * rows.rows, free_rows)) + 2 * (seeds + 1) * call.options.chunk


def _may_give_up(call: Call) -> bool:
    """Whether a query can need so many rows scored that the exhaustive search must take it over."""
    return call.options.metric is not None and _max_scored(call) < scoring.database(call).rows


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    traits = exhaustive.static_traits(call) | {"threads": config.threads, "may_give_up": _may_give_up(call)}
    if not _may_give_up(call):  # Calls that differ only in the exhaustive search's traits then share a kernel.
        traits |= {"selecting_threads": 0, "narrow_width": 0}
    return traits


def _arguments(call: Call, config: Config, target: Target) -> VerifyArguments:
    options, names = call.options, call.options.inputs
    tables = scoring.matrix(call, "maxima"), pointer(names, "runners_up"), pointer(names, "longest")
    return VerifyArguments(
        scoring=scoring.arguments(call),
        summaries=SummaryTables(*tables, options.chunk),
        winners=scoring.winners(call),
        exhaustive=exhaustive.arguments(call, target, has_scratch=_may_give_up(call)),
        max_scored=_max_scored(call) if _may_give_up(call) else 2**32 - 1,
        seed_maxima=pointer(names, "best", 4),
        seed_chunks=pointer(names, "chosen", 4),
        seeds=scoring.width(call, "chosen"),
        shared_bytes=verify_memory.shared_bytes(config.threads, options.k, config.threads // LANES_PER_ROW),
    )


def _without_centre(call: Call) -> Call:
    """The same call without a centre, whose tuning results it shares."""
    kept = {name: x for name, x in scoring.input_types(call).items() if name != "centre"}
    return Call(tuple(kept.values()), dataclasses.replace(call.options, inputs=tuple(kept)))


def _default(call: Call, target: Target) -> Config:
    """A block mostly waits for memory, so it gets all the threads that it can use, if all blocks stay resident."""
    types = scoring.input_types(call)
    queries, chunks = exhaustive.query_count(call), types["maxima"].shape[2]
    useful_threads = max(types["chosen"].shape[1] * LANES_PER_ROW, chunks // verify_memory.CHUNKS_PER_THREAD)
    if queries <= target.sms:  # With an SM for each block, idle threads cost nothing, and they may be needed.
        useful_threads = _THREADS[-1]
    resident_threads = verify_memory.RESIDENT_THREADS * target.sms / queries
    threads = min(useful_threads, max(resident_threads, call.options.k, 64), _THREADS[-1])
    return Config(next_power_of_two(max(threads, _THREADS[0])))


def _examples(call: Call) -> dict[int, np.ndarray]:
    """Inputs for tuning. Their summaries rule out every row but the seeds, which is close to a real search."""
    values, chunks = summaries_tunable.examples(call), -(-scoring.database(call).rows // call.options.chunk)
    for i, (name, x) in enumerate(scoring.input_types(call).items()):
        if name in ("maxima", "best", "longest", "exclude"):
            values[i] = np.full(x.shape, -math.inf if name in ("maxima", "best") else 1, x.dtype)
        elif name == "centre":
            values[i] = np.zeros(x.shape, np.float32)
        elif name == "runners_up":
            values[i] = np.full(x.shape, -math.inf, np.float32).view(np.int32)
        elif name == "chosen":
            starts = np.random.default_rng(0).integers(chunks - x.shape[1] + 1, size=(x.shape[0], 1))
            values[i] = (starts + np.arange(x.shape[1])).astype(np.int32)
    return values


VERIFY = Tunable(
    name="search_verify",
    entry="jax_kernels.kernels.search.verify:Verify",
    results=scoring.results,
    default=_default,
    candidates=lambda call, target: map(Config, _THREADS),
    static=_static,
    arguments=_arguments,
    scratch=lambda call, config: exhaustive.scratch(call) if _may_give_up(call) else [],
    untimed=("index_dtype",),
    tuned_as=_without_centre,
    examples=_examples,
    exact=True,
)
NEAREST = dataclasses.replace(
    VERIFY,
    name="search_nearest",
    entry="jax_kernels.kernels.search.nearest:Nearest",
    default=lambda call, target: Config(128),
    candidates=lambda call, target: map(Config, (64, 128, 256)),
)
