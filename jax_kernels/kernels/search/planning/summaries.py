"""The declaration of a search's first pass.

It takes queries [batch, m, d] and a database [batch or 1, n, d], and then those of these that the options name: a bias
[any, n], each query's row in it [batch, m], and the rows' scales or squared norms [batch or 1, n]. It gives the maxima
of chunks of scores, [batch, m, chunks], and optionally their runners-up (summaries.py). A filtering pass, which is one
that has a metric, also gives the largest squared norm in each chunk, [batch, chunks] (columns.py). Only such a pass
takes a database of 8 bits.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import heuristic
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import MAX_STAGES, ROW_BYTES, Config
from jax_kernels.kernels.search.planning.arguments import BiasTable, SummariesArguments
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# A row of maxima is padded to whole vectors.
_PADDING = 4
# The share of the SMs that may stay idle so that each of the others keeps its queries.
_IDLE_SHARE = 0.035
# From this many steps along K, and where at least this share of the tiles sum their rows' squares, both consumers
# should share that work, which lies in the main loop.
_LONG_MEASURING, _MEASURING_SHARE = 8, 1 / 4
# From this many steps, the main loop counts for more than the epilogue does.
_LONG_LOOP = 16
# With fewer tiles than this for each SM, a stage would seldom meet the same queries twice.
_KEEPING_FROM = 8


@dataclasses.dataclass(frozen=True)
class Options:
    chunk: int
    has_bias: bool
    runners_up: bool
    per_query: bool = False  # whether the bias may differ among the queries of one member of the batch
    has_bias_rows: bool = False
    has_norms: bool = False
    metric: str | None = None  # one of exact.py's
    columns_only: bool = False  # whether the runners-up are left out of their words, as one winner needs none
    has_scales: bool = False

    @property
    def inputs(self) -> list[str]:
        optional = {
            "bias": self.has_bias,
            "bias_rows": self.has_bias_rows,
            "scales": self.has_scales,
            "norms": self.has_norms,
        }
        return ["queries", "database", *(name for name, is_given in optional.items() if is_given)]


def product(call: Call) -> Call:
    """The same call as a plain product."""
    queries, database = call.inputs[:2]
    wide = Array(database.shape, queries.dtype) if _is_narrow(call) else database
    return Call((queries, wide), dense_gemm.Options("float32", transpose_b=True))


def _is_narrow(call: Call) -> bool:
    return call.inputs[1].dtype in dense_gemm.NARROW


def chunk_count(n: int, chunk: int) -> int:
    return -(-n // (chunk * _PADDING)) * _PADDING


def pointer(inputs: list[str] | tuple[str, ...], name: str, align: int = 16) -> Pointer:
    return Pointer(inputs.index(name) if name in inputs else None, align=align)


def bias_table(inputs: list[str] | tuple[str, ...]) -> BiasTable:
    count, length = (Size.of(inputs.index("bias"), axis) if "bias" in inputs else 1 for axis in (0, 1))
    return BiasTable(pointer(inputs, "bias", 8), count, length, pointer(inputs, "bias_rows", 4))


def examples(call: Call) -> dict[int, np.ndarray]:
    """Random bits would do for neither a mask, nor a row's number, nor a norm."""
    named = zip(call.options.inputs, enumerate(call.inputs), strict=False)
    fixed = [(i, x) for name, (i, x) in named if name in ("bias_rows", "norms") or x.dtype == "bool"]
    return {i: np.full(x.shape, x.dtype != "int32", x.dtype) for i, x in fixed}


def traits_of(call: Call, config: Config) -> dict[str, Scalar]:
    """The static arguments that both passes have."""
    options, bias_dtype = call.options, call.inputs[2].dtype if call.options.has_bias else None
    own = {"chunk": options.chunk, "runners_up": options.runners_up, "bias_dtype": bias_dtype}
    return dense_gemm.traits_of(product(call), config) | own


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    named = {name: getattr(call.options, name) for name in ("per_query", "metric", "has_norms", "columns_only")}
    even_rows = call.options.per_query and call.inputs[1].shape[1] % 2 == 0
    if _is_narrow(call):
        named |= {"narrow_dtype": call.inputs[1].dtype, "has_scales": call.options.has_scales}
    return traits_of(call, config) | named | {"even_rows": even_rows, "keeps_a": config.keeps_a}


def _results(call: Call) -> list[Array]:
    batch, m, n = dense_gemm.results(product(call))[0].shape
    chunks, options = chunk_count(n, call.options.chunk), call.options
    tables = [Array((batch, m, chunks), "float32"), Array((batch, m, chunks), "int32")][: 1 + options.runners_up]
    return [*tables, Array((batch, chunks), "float32")] if options.metric else tables


def problem(call: Call) -> Problem:
    options = call.options
    cost = (1 + 8 / options.chunk) * (1 if options.runners_up else 0.3)
    plain = dense_gemm.problem(product(call))
    return plain.with_needs(cost=cost, reduced_columns=options.chunk, prefetches_tile=options.per_query)


def _steps(p: Problem) -> int:
    return math.ceil(p.k * p.item_bytes / ROW_BYTES)


def _keeping_queries(p: Problem, config: Config) -> Config | None:
    """The same tiling with a ring of whole tiles, whose stages can then keep their queries."""
    stages = config.stages // _steps(p) * _steps(p)
    return (
        dataclasses.replace(config, max_stages=stages, raster_group=8, keeps_a=True)
        if stages >= 4 and p.m > 64
        else None
    )


def _tilings(call: Call, target: Target) -> list[Config]:
    """The helper that widens a database needs registers, a deep ring, and a wide tile that no other block shares."""
    found = list(arch.tilings(problem(call), target))
    if not _is_narrow(call):
        return found
    has_registers = (c for c in found if c.consumers < 3 and (c.strips == 1 or call.options.chunk > 8))
    return [c for c in has_registers if c.max_stages == MAX_STAGES and c.cluster_m == 1 and c.tile_n > 64]


def _candidates(call: Call, target: Target) -> Iterator[Config]:
    yield from heuristic.with_raster_groups(p := problem(call), tilings := _tilings(call, target))
    yield from dict.fromkeys(filter(None, (_keeping_queries(p, c) for c in tilings if not _is_narrow(call))))


def _suits(options: Options, p: Problem, config: Config) -> bool:
    """What the cost model does not know of these epilogues, as it was measured on an H100."""
    has_table = options.metric or (options.has_bias and not options.per_query)
    if p.m <= 64:
        return True
    if has_table and options.chunk == 8 and config.pingpong and (config.strips > 1 or _steps(p) >= _LONG_LOOP):
        return False  # Two strips would spill, and one loads too much of the database for each of its products.
    if options.per_query:  # The two consumers' loads of a tile's biases must together keep the memory busy.
        return config.tile_consumers == 2 and config.tile_n <= 128 and (config.cluster == 1 or p.m > 256)
    share = 0 if not options.metric or options.has_norms else 128 / p.m if options.metric == "product" else 1
    return config.tile_consumers == 2 or share < _MEASURING_SHARE or _steps(p) < _LONG_MEASURING


@functools.lru_cache(maxsize=4096)
def _default(call: Call, target: Target) -> Config:
    p, options = problem(call), call.options
    tilings = _tilings(call, target)
    config = min([c for c in tilings if _suits(options, p, c)] or tilings, key=lambda c: arch.cost(p, c, target))
    is_measured = options.metric and not options.has_norms  # Then loads are not what a tile waits for.
    is_long = p.batch * math.prod(p.grid(config)) * config.cluster >= _KEEPING_FROM * target.sms
    return (_keeping_queries(p, config) if is_long and config.pingpong and not is_measured else None) or config


def _arguments(call: Call, config: Config, target: Target) -> SummariesArguments:
    options, count = call.options, len(call.inputs)
    given = dense_gemm.arguments(product(call), config, target, out=count)
    if config.keeps_a:  # A cluster stays on its rows of tiles if the height of a band divides the number of clusters.
        heights = range(1, min(problem(call).grid(config)[0], given.resident) + 1)
        raster_group = max(height for height in heights if given.resident % height <= _IDLE_SHARE * given.resident)
        given = given._replace(raster_group=raster_group, resident=given.resident // raster_group * raster_group)
    return SummariesArguments(
        product=given,
        bias=bias_table(options.inputs),
        runners_up=Pointer(count + 1 if options.runners_up else None),
        norms=pointer(options.inputs, "norms", 4),
        norms_batch=Size.of(count - 1, 0) if options.has_norms else 1,
        scales=pointer(options.inputs, "scales", 4),
        longest=Pointer(count + 2 if options.metric else None),
    )


SUMMARIES = Tunable(
    name="gemm_summaries",
    entry="jax_kernels.kernels.search.entries:Summaries",
    results=_results,
    default=_default,
    candidates=_candidates,
    static=_static,
    arguments=_arguments,
    refusal=lambda call, target: dense_gemm.refusal(product(call), target, takes_tf32=call.options.metric is not None),
    examples=examples,
    exact=True,
)
