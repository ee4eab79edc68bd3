"""The declarations of the two kernels that end a filtered search, VERIFY (verify.py) and NEAREST (nearest.py).

The options name their inputs. Those are the first pass's operands and results; perhaps `exclude` [batch, m, e]; and for
VERIFY the seeds' maxima `best` and their chunks `chosen`, both [batch * m, seeds]. They give scores and indices
[batch, m, k], and the number of rows that were scored exactly, [batch, m, 1].
"""

import dataclasses
import math

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.kernels.search.planning import verify_memory
from jax_kernels.kernels.search.planning.arguments import (
    LANES_PER_ROW,
    ScoreArguments,
    Summaries,
    VerifyArguments,
    Winners,
)
from jax_kernels.kernels.search.planning.summaries import pointer
from jax_kernels.kernels.top_k.planning.heuristic import power_of_two
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# Up to this width the first-order error bounds hold with the margins below.
MAX_WIDTH = 1 << 16
# The most that rounding a row's entries to this type changes its squared norm, as a share of it, bar underflow.
_ROUNDED_SQUARES = {"float32": 0, "bfloat16": 2**-7 + 2**-12, "float16": 2**-10 + 2**-18}
_THREADS = (32, 64, 128, 256, 512)


@dataclasses.dataclass(frozen=True)
class Options:
    metric: str | None  # one of exact.py's; NEAREST needs none where the first pass's scores are final
    chunk: int
    k: int
    index_dtype: str
    inputs: tuple[str, ...]
    has_norms: bool = False  # whether the first pass was given them


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int


def error_bounds(query_dtype: str, database_dtype: str, d: int, has_norms: bool = False) -> tuple[float, float]:
    """`error` and `rounding` in the proof (exact.py). The factor makes up for norms that are too low.

    Given norms of 16-bit rows may be those from before the rows were rounded. Callers keep such norms, and XLA may
    skip a rounding to 16 bits if it widens the result again.
    """
    reading = 2**-9 + 2**-20 if database_dtype == "float32" else 2**-8 if query_dtype == "float32" else 0
    rounding, unrounded = (4 * d + 256) * 2**-24, _ROUNDED_SQUARES[database_dtype] if has_norms else 0
    return (reading + rounding) * (1 + 2 * (rounding + unrounded)), rounding + unrounded


def _types(call: Call) -> dict[str, Array]:
    return dict(zip(call.options.inputs, call.inputs, strict=True))


def _results(call: Call) -> list[Array]:
    rows, options = call.inputs[0].shape[:2], call.options
    return [Array((*rows, options.k), dtype) for dtype in ("float32", options.index_dtype)] + [
        Array((*rows, 1), "int32")
    ]


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    types = _types(call)
    dtypes = {"query_dtype": types["queries"].dtype, "database_dtype": types["database"].dtype}
    bias_dtype = types["bias"].dtype if "bias" in types and call.options.metric else None
    return {"metric": call.options.metric, "bias_dtype": bias_dtype, "threads": config.threads} | dtypes


def _arguments(call: Call, config: Config, target: Target) -> VerifyArguments:
    options, names, types, out = call.options, call.options.inputs, _types(call), len(call.inputs)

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
    )
    scores, indices, scored = (Pointer(out + i, align=4) for i in range(3))
    limit = options.k + max(options.k, 64)
    return VerifyArguments(
        scoring=scoring,
        summaries=Summaries(matrix("maxima"), pointer(names, "runners_up"), pointer(names, "longest"), options.chunk),
        winners=Winners(scores, indices, scored, options.k, np.dtype(options.index_dtype).itemsize),
        best=pointer(names, "best", 4),
        chosen=pointer(names, "chosen", 4),
        seeds=width("chosen"),
        limit=limit,
        shared_bytes=verify_memory.shared_bytes(config.threads, limit),
    )


def _default(call: Call, target: Target) -> Config:
    """A block waits on memory, so it is as wide as is useful, and as lets all blocks be on the GPU at once."""
    types = _types(call)
    queries, chunks = math.prod(map(dense_gemm.known, call.inputs[0].shape[:2])), types["maxima"].shape[2]
    useful = max(types["chosen"].shape[1] * LANES_PER_ROW, chunks // verify_memory.PER_THREAD)
    useful = _THREADS[-1] if queries <= target.sms else useful  # Idle threads cost nothing, and may be needed.
    threads = min(useful, max(verify_memory.RESIDENT_THREADS * target.sms / queries, call.options.k, 64), _THREADS[-1])
    return Config(power_of_two(max(threads, _THREADS[0])))


def _examples(call: Call) -> dict[int, np.ndarray]:
    """Summaries that rule out every row but those of the seeds, which is nearly what a search meets."""
    found, chunks = summaries_tunable.examples(call), -(-call.inputs[1].shape[1] // call.options.chunk)
    for i, (name, x) in enumerate(_types(call).items()):
        if name in ("maxima", "best", "longest", "exclude"):
            found[i] = np.full(x.shape, -math.inf if name in ("maxima", "best") else 1, x.dtype)
        elif name == "runners_up":
            found[i] = np.full(x.shape, -math.inf, np.float32).view(np.int32)
        elif name == "chosen":
            starts = np.random.default_rng(0).integers(chunks - x.shape[1] + 1, size=(x.shape[0], 1))
            found[i] = (starts + np.arange(x.shape[1])).astype(np.int32)
    return found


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
