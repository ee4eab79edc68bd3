"""The declarations of the two kernels that end a filtered search: search/verify.py's, and search/nearest.py's.

The options name their inputs. Those are the first pass's operands; its results `maxima`, `runners_up` and `longest`
(the chunks' largest squared norms); perhaps `exclude` [batch, m, e]; and for VERIFY each query's largest maxima `best`
and the numbers of their chunks `chosen`, both [batch * m, seeds]. They give scores and indices [batch, m, k], and the
number of rows that were scored exactly, [batch, m, 1]. After a pass over an Index's copy, the queries and the database
are the original ones, of any width, and `lines` is a further input (search/index_queries.py).
"""

import dataclasses
import math

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.search.planning import index_queries, verify_memory
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.kernels.search.planning.arguments import (
    LANES_PER_ROW,
    ScoreArguments,
    SummaryTables,
    VerifyArguments,
    Winners,
)
from jax_kernels.kernels.search.planning.summaries import pointer
from jax_kernels.kernels.top_k.planning.heuristic import next_power_of_two
from jax_kernels.runtime.dtypes import bits
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# Up to this width the first-order error bounds hold with the margins below.
MAX_WIDTH = 1 << 16
# Rounding a row's entries to each type changes its squared norm by at most this share, apart from underflow.
_SQUARED_NORM_ERRORS = {"float32": 0, "bfloat16": 2**-7 + 2**-12, "float16": 2**-10 + 2**-18}
# The list of exact scores has room for at most this many beyond k, so that it fits every card's shared memory.
_MAX_SPARE_RANKS = 2048
_THREADS = (32, 64, 128, 256, 512)


@dataclasses.dataclass(frozen=True)
class Options:
    metric: str | None  # one of exact.py's; NEAREST needs none where the first pass's scores are final
    chunk: int  # the number of database rows in a chunk
    k: int
    index_dtype: str
    inputs: tuple[str, ...]  # the names of the inputs, in order
    has_norms: bool = False  # whether the first pass took the rows' squared norms as an input


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int


def error_bounds(query_dtype: str, database_dtype: str, d: int, has_norms: bool = False) -> tuple[float, float]:
    """Gives the values of `error` and `rounding` in the proof (search/exact.py).

    Norms that the caller gives for 16-bit rows may be those from before the rows were rounded. Callers keep such norms,
    and XLA may skip a rounding to 16 bits if it widens the result again.
    """
    if database_dtype == "float32":
        operand_error = 2**-9 + 2**-20  # Both operands are read as TF32.
    elif (query_dtype, database_dtype) == ("float32", "float16"):
        operand_error = 2**-10  # The queries are rounded to float16, and some entries may be subnormal there.
    elif query_dtype == "float32":
        operand_error = 2**-8  # The queries are rounded to bfloat16.
    else:
        operand_error = 0
    rounding = index_queries.rounding(d)
    norm_error = _SQUARED_NORM_ERRORS[database_dtype] if has_norms else 0
    margin = 1 + 2 * (rounding + norm_error)  # This makes up for norms that are too low.
    return (operand_error + rounding) * margin, rounding + norm_error


def _input_types(call: Call) -> dict[str, Array]:
    return dict(zip(call.options.inputs, call.inputs, strict=True))


def _results(call: Call) -> list[Array]:
    (batch, m), options = call.inputs[0].shape[:2], call.options
    shape = (batch, m, options.k)
    return [Array(shape, "float32"), Array(shape, options.index_dtype), Array((batch, m, 1), "int32")]


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    types = _input_types(call)
    dtypes = {"query_dtype": types["queries"].dtype, "database_dtype": types["database"].dtype}
    bias_dtype = types["bias"].dtype if "bias" in types and call.options.metric else None
    row_bits = types["database"].shape[2] * bits(types["database"].dtype)
    for_index = {"has_lines": "lines" in types, "is_aligned": row_bits % 128 == 0}
    return {"metric": call.options.metric, "bias_dtype": bias_dtype, "threads": config.threads} | dtypes | for_index


def _arguments(call: Call, config: Config, target: Target) -> VerifyArguments:
    options, names, types, first_result = call.options, call.options.inputs, _input_types(call), len(call.inputs)

    def matrix(name: str) -> Matrix:
        return Matrix(pointer(names, name), *(Size.of(names.index(name), axis) for axis in range(3)))

    def width(name: str) -> Size | int:
        return Size.of(names.index(name), -1) if name in names else 0

    queries, database = types["queries"], types["database"]
    error, rounding = error_bounds(queries.dtype, database.dtype, database.shape[2], options.has_norms)
    scoring = ScoreArguments(
        queries=matrix("queries"),
        database=matrix("database"),
        scales=pointer(names, "scales", 4),
        bias=summaries_tunable.bias_table(names),
        exclude=pointer(names, "exclude", 4),
        excluded=width("exclude"),
        exclude_bytes=np.dtype(types["exclude"].dtype).itemsize if "exclude" in names else 4,
        error=error,
        rounding=rounding,
        lines=pointer(names, "lines", 8),
    )
    scores, indices, scored = (Pointer(first_result + i, align=4) for i in range(3))
    exact_list_limit = options.k + min(max(options.k, 64), _MAX_SPARE_RANKS)
    return VerifyArguments(
        scoring=scoring,
        summaries=SummaryTables(
            matrix("maxima"), pointer(names, "runners_up"), pointer(names, "longest"), options.chunk
        ),
        winners=Winners(scores, indices, scored, options.k, np.dtype(options.index_dtype).itemsize),
        seed_maxima=pointer(names, "best", 4),
        seed_chunks=pointer(names, "chosen", 4),
        seeds=width("chosen"),
        exact_list_limit=exact_list_limit,
        shared_bytes=verify_memory.shared_bytes(config.threads, exact_list_limit),
    )


def _default(call: Call, target: Target) -> Config:
    """A block mostly waits for memory, so it gets all the threads that it can use, if all blocks stay resident."""
    types = _input_types(call)
    queries, chunks = math.prod(map(dense_gemm.size_or_default, call.inputs[0].shape[:2])), types["maxima"].shape[2]
    useful_threads = max(types["chosen"].shape[1] * LANES_PER_ROW, chunks // verify_memory.CHUNKS_PER_THREAD)
    if queries <= target.sms:  # With an SM for each block, idle threads cost nothing, and they may be needed.
        useful_threads = _THREADS[-1]
    resident_threads = verify_memory.RESIDENT_THREADS * target.sms / queries
    threads = min(useful_threads, max(resident_threads, call.options.k, 64), _THREADS[-1])
    return Config(next_power_of_two(max(threads, _THREADS[0])))


def _examples(call: Call) -> dict[int, np.ndarray]:
    """Inputs for tuning. Their summaries rule out every row but the seeds, which is close to a real search."""
    values, chunks = summaries_tunable.examples(call), -(-call.inputs[1].shape[1] // call.options.chunk)
    for i, (name, x) in enumerate(_input_types(call).items()):
        if name in ("maxima", "best", "longest", "exclude"):
            values[i] = np.full(x.shape, -math.inf if name in ("maxima", "best") else 1, x.dtype)
        elif name == "runners_up":
            values[i] = np.full(x.shape, -math.inf, np.float32).view(np.int32)
        elif name == "chosen":
            starts = np.random.default_rng(0).integers(chunks - x.shape[1] + 1, size=(x.shape[0], 1))
            values[i] = (starts + np.arange(x.shape[1])).astype(np.int32)
    return values


VERIFY = Tunable(
    name="search_verify",
    entry="jax_kernels.kernels.search.verify:Verify",
    results=_results,
    default=_default,
    candidates=lambda call, target: map(Config, _THREADS),
    static=_static,
    arguments=_arguments,
    untimed=("index_dtype",),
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
