"""Exact search: the top k of queries @ database.T + bias, from the maxima of chunks of the scores.

One pass over the database keeps, for each query, only the largest score of each chunk of rows. Every winner
lies in the k best chunks, the earlier first among equals. Those are scored again, by the same instructions
in the same order and so to the same bits, and the winners selected among them. No buffer can overflow.
Where scoring again would read more than it costs to store the scores, a block of queries' scores is stored.

The inputs are queries [batch, m, d], database [batch or 1, n, d] and, optionally, bias [batch or 1, n].
"""

import dataclasses
import math
from typing import Any, Protocol

import numpy as np

from jax_kernels.authoring import Argument, Array, Call, Pointer, Scalar, Size, Target, Tunable
from jax_kernels.kernels.gemm import heuristic, plan
from jax_kernels.kernels.gemm.heuristic import Config, Problem
from jax_kernels.kernels.gemm.layout import Steps

MAX_K = 1024
# What one block of queries may hold in maxima, scores and candidates.
BLOCK_BYTES = 576 << 20
# With a copy of the database this large, a search still takes under 1 GB.
_COPY_BYTES = 256 << 20
# Scores in a block without the kernels. Sorting them takes several times their own size.
_PLAIN_BLOCK_ELEMENTS = 1 << 24
# From a swizzle's 8 rows to the narrowest of the wide tiles.
_CHUNKS = (8, 16, 32, 64, 128)
# Storing scores runs under the multiplying, so a stored byte costs about this much of one that is reread.
_STORE_COST = 0.8


@dataclasses.dataclass(frozen=True)
class Options:
    chunk: int
    has_bias: bool
    stores: bool = False  # the scores, as a second result
    gathers: bool = False  # Then each query is a batch, and a last input [batch, count] lists its chunks, ascending.


@dataclasses.dataclass(frozen=True)
class Method:
    options: Options
    queries: int  # in a block, at most


def method_for(batch: int, n: int, d: int, k: int, has_bias: bool) -> Method:
    """The way with the least traffic for each query."""

    def held(chunk: int, stores: bool) -> int:
        return 4 * (n // chunk + min(k * chunk, n) + n * stores + chunk)

    def traffic(way: tuple[int, bool]) -> float:
        chunk, stores = way
        reread = min(k * chunk, n) * (4 if stores else 2 * d)
        return 2 * held(chunk, False) + reread + 4 * n * _STORE_COST * stores

    chunk, stores = min(((chunk, stores) for chunk in _CHUNKS for stores in (False, True)), key=traffic)
    return Method(Options(chunk, has_bias, stores), max(1, BLOCK_BYTES // (batch * held(chunk, stores))))


def block_size(m: int, most: int) -> int:
    """Equal blocks, in whole tiles where they are that large."""
    unit = 128 if most >= 128 else 1
    return m if m <= most else unit * math.ceil(m / math.ceil(m / (most // unit * unit)) / unit)


def veto(k: int, database: Array, steps: Steps) -> str | None:
    """Why the kernels do not serve a search, beside their own refusals."""
    if k > MAX_K:
        return f"k = {k} is above {MAX_K}, the most that the search kernels serve"
    if steps.changes(database) and 2 * math.prod(steps.shape) > _COPY_BYTES:
        return "the database is too large to copy, and its width is not a multiple of 8 or its dtype not the queries'"
    return None


def database_block(queries: int, n: int, d: int, k: int) -> int:
    """Without the kernels: the rows of the database to score at a time."""
    return max(1, min(n, max(2 * k, _PLAIN_BLOCK_ELEMENTS // max(queries, d, 1))))


class FrontEnd(Protocol):
    def launch(self, inputs: list[Any], options: Options) -> list[Any]:
        """Runs SCORES."""

    def top_k(self, x: Any, k: int, largest: bool) -> Any:
        """Values and int32 indices along the last axis, in JAX's order."""

    def take(self, x: Any, indices: Any, axis: int) -> Any:
        """As `take_along_axis`."""


def search(front: FrontEnd, queries: Any, others: list[Any], k: int, options: Options) -> tuple[Any, Any]:
    """For one block of queries. `others` are the database and any bias."""
    d, chunk = queries.shape[-1], options.chunk
    maxima, *scores = front.launch([queries, *others], options)
    count = min(k, maxima.shape[-1])
    chosen = front.top_k(front.top_k(maxima, count, True)[1], count, False)[0]
    if options.stores:
        candidates = front.take(scores[0].reshape(*maxima.shape, chunk), chosen[..., None], 2)
    else:
        inputs = [queries.reshape(-1, 1, d), *others, chosen.reshape(-1, count)]
        (candidates,) = front.launch(inputs, dataclasses.replace(options, stores=True, gathers=True))
    values, places = front.top_k(candidates.reshape(*maxima.shape[:2], count * chunk), k, True)
    return values, front.take(chosen, places // chunk, 2) * chunk + places % chunk


def _dense(call: Call) -> Call:
    extras = ("bias",) * call.options.has_bias
    return Call(call.inputs[: 2 + len(extras)], plan.Options("float32", transpose_b=True, extras=extras))


def _results(call: Call) -> list[Array]:
    options = call.options
    if options.gathers:
        queries, count = call.inputs[-1].shape
        return [Array((queries, 1, count * options.chunk), "float32")]
    *rows, n = plan.results(_dense(call))[0].shape
    chunks = -(-n // options.chunk)
    return [Array((*rows, chunks), "int32"), Array((*rows, chunks * options.chunk), "float32")][: 1 + options.stores]


def _problem(call: Call) -> Problem:
    options, dense = call.options, plan.problem(_dense(call))
    n = _results(call)[0].shape[2] if options.gathers else dense.n
    return dataclasses.replace(dense, n=n, epilogue=0.5 + options.stores, chunk=options.chunk, gathers=options.gathers)


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    options = call.options
    own = {"aligned_out": True, "chunk": options.chunk, "stores": options.stores, "gathers": options.gathers}
    return plan.static(_dense(call), config) | own


def _arguments(call: Call, config: Config, target: Target) -> list[Argument]:
    table = len(call.inputs) - call.options.gathers
    dense = plan.arguments(_dense(call), config, target, out=table + call.options.stores)
    return [*dense, Pointer(table, align=4), Size.of(table, -1)]


def _refusal(call: Call, target: Target) -> str | None:
    if call.inputs[0].dtype in plan.FP8:
        return "no kernel searches fp8; there are kernels for bfloat16 and float16"
    return plan.refusal(_dense(call), target)


def _examples(call: Call) -> dict[int, np.ndarray]:
    if not call.options.gathers:
        return {}
    (queries, count), chunks = call.inputs[-1].shape, -(-call.inputs[1].shape[1] // call.options.chunk)
    firsts = np.random.default_rng(0).integers(chunks - count + 1, size=(queries, 1))
    return {len(call.inputs) - 1: (firsts + np.arange(count)).astype(np.int32)}


SCORES = Tunable(
    name="gemm_scores",
    entry="jax_kernels.kernels.gemm.entries:Scores",
    results=_results,
    default=lambda call, target: heuristic.default(_problem(call), target.sms),
    candidates=lambda call, target: heuristic.candidates(_problem(call), target.sms),
    static=_static,
    arguments=_arguments,
    refusal=_refusal,
    examples=_examples,
    exact=True,
)
