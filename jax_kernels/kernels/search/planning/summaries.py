"""The declaration of a search's first pass.

It takes queries [batch, m, d] and a database [batch or 1, n, d], and then those of these that the options name: a bias
[any, n], each query's row in it [batch, m], and the rows' scales or squared norms [batch or 1, n]. It gives the maxima
of chunks of scores, [batch, m, chunks], and optionally their runners-up (search/summaries.py). A filtering pass, which
is one that has a metric, also gives the largest squared norm in each chunk, [batch, chunks] (search/columns.py). Only
such a pass takes a database of 8 bits, or one with a `RowLayout`, beside which the queries may be wider than the rows.
If it centres, its last result is the centre (search/centre.py).
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import framework, heuristic
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import MAX_STAGES, ROW_BYTES, Config
from jax_kernels.kernels.search.planning.arguments import CENTRE_OFFSET, BiasTable, SummariesArguments
from jax_kernels.kernels.search.planning.database import Database, RowLayout
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# The first pass widens rows of these types to 16 bits.
NARROW_DTYPES = (*dense_gemm.EIGHT_BIT_DTYPES, "uint8")
# Chunk sizes range from the 8 rows of one swizzle pattern to the width of the narrowest of the wide tiles.
CHUNK_SIZES = (8, 16, 32, 64, 128)
# The first pass reads rows in place if their length and their pitch are multiples of this many bytes.
MIN_ALIGNMENT = 4
# A row of maxima is padded to a multiple of this many chunks, which is whole 16-byte vectors.
_CHUNKS_PER_VECTOR = 4
# This share of the SMs may stay idle, so that each of the others keeps the same queries in its stages.
_MAX_IDLE_SHARE = 0.035
# Summing the rows' squared norms is work in the main loop. Two consumers should share it where a tile has at least this
# many steps along K, and at least this share of the tiles do that work.
_MIN_STEPS_TO_SHARE_NORMS, _MIN_NORM_TILE_SHARE = 8, 1 / 4
# From this many steps along K, the main loop counts for more than the epilogue does.
_LONG_LOOP_STEPS = 16
# Stages keep their queries only with this many tiles for each SM. With fewer, they would seldom need the same again.
_MIN_TILES_TO_KEEP_QUERIES = 8
# An epilogue that finds only the maxima costs this share of one that also finds the runners-up.
_MAXIMA_ONLY_COST = 0.3


@dataclasses.dataclass(frozen=True)
class Options:
    chunk: int  # the number of database rows in a chunk
    has_bias: bool
    runners_up: bool  # whether to give each chunk's second largest score, packed with the column of its largest
    per_query: bool = False  # whether the bias may differ among the queries of one member of the batch
    has_bias_rows: bool = False  # whether an input says which row of the bias each query takes
    has_norms: bool = False  # whether the rows' squared norms are an input
    metric: str | None = None  # one of exact.py's if the pass only filters, and None if its scores are final
    columns_only: bool = False  # whether the packed words hold only the columns, which is enough where k is 1
    has_scales: bool = False  # whether the scales of 8-bit rows, or of an Index's, are an input
    centres: bool = False  # whether it may subtract a centre, for L2 in one database of float32 without norms
    layout: RowLayout | None = None

    @property
    def inputs(self) -> list[str]:
        """The names of the kernel's inputs, in order."""
        optional = {
            "bias": self.has_bias,
            "bias_rows": self.has_bias_rows,
            "scales": self.has_scales,
            "norms": self.has_norms,
        }
        return ["queries", "database", *(name for name, is_given in optional.items() if is_given)]


def _database(call: Call) -> Database:
    return Database.of(call.inputs[1], call.options.layout)


def as_gemm(call: Call) -> Call:
    """The call of the plain GEMM that would give all the products. An 8-bit database has the queries' type in it."""
    queries, rows = call.inputs[0], _database(call)
    widened = Array((rows.batch, rows.rows, queries.shape[2]), queries.dtype if _is_narrow(call) else rows.dtype)
    return Call((queries, widened), dense_gemm.Options("float32", transpose_b=True))


def _is_narrow(call: Call) -> bool:
    """Whether the database has 8-bit entries."""
    return call.inputs[1].dtype in NARROW_DTYPES


def chunk_count(n: int, chunk: int) -> int:
    """The number of chunks in a database of n rows, padded as a row of maxima is."""
    return -(-n // (chunk * _CHUNKS_PER_VECTOR)) * _CHUNKS_PER_VECTOR


def pointer(inputs: list[str] | tuple[str, ...], name: str, align: int = 16) -> Pointer:
    """The address of the input with this name, or null if there is none."""
    return Pointer(inputs.index(name) if name in inputs else None, align=align)


def bias_table(inputs: list[str] | tuple[str, ...]) -> BiasTable:
    count, length = (Size.of(inputs.index("bias"), axis) if "bias" in inputs else 1 for axis in (0, 1))
    return BiasTable(pointer(inputs, "bias", 8), count, length, pointer(inputs, "bias_rows", 4))


def examples(call: Call) -> dict[int, np.ndarray]:
    """Values for the inputs that tuning must not fill at random: masks and norms are all 1, and row numbers all 0."""
    values = {}
    for i, (name, x) in enumerate(zip(call.options.inputs, call.inputs, strict=False)):
        if name in ("bias_rows", "norms") or x.dtype == "bool":
            values[i] = np.full(x.shape, 0 if x.dtype == "int32" else 1, x.dtype)
    return values


def static_traits(call: Call, config: Config) -> dict[str, Scalar]:
    """The static arguments that both of a search's GEMMs have."""
    options, bias_dtype = call.options, call.inputs[2].dtype if call.options.has_bias else None
    search_traits = {"chunk": options.chunk, "runners_up": options.runners_up, "bias_dtype": bias_dtype}
    return dense_gemm.static_traits(as_gemm(call), config) | search_traits


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    options, database = call.options, _database(call)
    return static_traits(call, config) | {
        "per_query": options.per_query,
        "metric": options.metric,
        "has_norms": options.has_norms,
        "columns_only": options.columns_only,
        "narrow_dtype": database.dtype if _is_narrow(call) else None,
        "has_scales": options.has_scales,
        "centres": options.centres,
        "has_pitch": database.pitch != database.width,
        "b_alignment": database.alignment,
        "bias_length_is_even": options.per_query and database.rows % 2 == 0,
        # Queries that stayed in a stage would have the centre subtracted again.
        "keeps_a": config.keeps_a and not options.centres,
    }


def _results(call: Call) -> list[Array]:
    batch, m, n = dense_gemm.results(as_gemm(call))[0].shape
    chunks, options = chunk_count(n, call.options.chunk), call.options
    results = [Array((batch, m, chunks), "float32")]
    if options.runners_up:
        results.append(Array((batch, m, chunks), "int32"))
    if options.metric:
        results.append(Array((batch, chunks), "float32"))
    if options.centres:  # It is padded to whole steps.
        results.append(Array((CENTRE_OFFSET + _steps(problem(call)) * ROW_BYTES // 4,), "float32"))
    return results


def problem(call: Call) -> Problem:
    """The pass as the GEMM's heuristics see it."""
    options = call.options
    epilogue_cost = (1 + 8 / options.chunk) * (1 if options.runners_up else _MAXIMA_ONLY_COST)
    gathered = "b" if _database(call).alignment < 16 else None
    plain = dataclasses.replace(dense_gemm.problem(as_gemm(call)), widens_b=_is_narrow(call), gathered=gathered)
    return plain.with_needs(
        cost=epilogue_cost, reduced_columns=options.chunk, prefetches_tile=options.per_query, buffers=1
    )


def _steps(p: Problem) -> int:
    """The number of steps along K in a tile."""
    return math.ceil(p.k * p.item_bytes / ROW_BYTES)


def _with_kept_queries(p: Problem, config: Config) -> Config | None:
    """A variant of a configuration whose stages keep their queries (search/kept_queries.py), or None if it has none.

    Its number of stages is rounded down to a multiple of a tile's steps.
    """
    stages = config.stages // _steps(p) * _steps(p)
    if stages < 4 or p.m <= 64 or not config.is_asynchronous:
        return None
    return dataclasses.replace(config, max_stages=stages, raster_group=8, keeps_a=True)


def _tilings(call: Call, target: Target) -> list[Config]:
    """The tilings that can serve a call.

    A producer whose threads copy the rows needs more registers than three consumers leave it. On Hopper, the helper
    warps that widen an 8-bit database need registers, as many stages as fit, and a wide tile that no other block
    shares.
    """
    p = problem(call)
    tilings = [c for c in arch.tilings(p, target) if not (p.gathered and c.consumers > 2)]
    if not (_is_narrow(call) and target.has_wgmma):
        return tilings
    has_registers = (c for c in tilings if c.consumers < 3 and (c.strips == 1 or call.options.chunk > 8))
    return [c for c in has_registers if c.max_stages == MAX_STAGES and c.cluster_m == 1 and c.tile_n > 64]


def _candidates(call: Call, target: Target) -> Iterator[Config]:
    p, tilings = problem(call), _tilings(call, target)
    yield from heuristic.with_raster_groups(p, tilings)
    if not _is_narrow(call):
        variants = (_with_kept_queries(p, config) for config in tilings)
        yield from dict.fromkeys(variant for variant in variants if variant)


def _may_be_default(options: Options, p: Problem, config: Config) -> bool:
    """Whether a tiling may be the default. These rules were measured with wgmma, and its cost model lacks them."""
    has_column_table = options.metric or (options.has_bias and not options.per_query)
    if p.m <= 64 or not config.is_asynchronous:
        return True
    if (
        has_column_table
        and options.chunk == 8
        and config.pingpong
        and (config.strips > 1 or _steps(p) >= _LONG_LOOP_STEPS)
    ):
        return False  # Two strips would spill, and one loads too much of the database for each of its products.
    if options.per_query:  # The two consumers' loads of a tile's biases must together keep the memory busy.
        return config.tile_consumers == 2 and config.tile_n <= 128 and (config.cluster == 1 or p.m > 256)
    # This is the share of the tiles that sum their rows' squared norms.
    if not options.metric or options.has_norms:
        norm_tile_share = 0.0
    elif options.metric == "product":
        norm_tile_share = 128 / p.m
    else:
        norm_tile_share = 1.0
    return config.tile_consumers == 2 or norm_tile_share < _MIN_NORM_TILE_SHARE or _steps(p) < _MIN_STEPS_TO_SHARE_NORMS


@functools.lru_cache(maxsize=4096)
def _default(call: Call, target: Target) -> Config:
    p, options = problem(call), call.options
    tilings = _tilings(call, target)
    config = min(
        [c for c in tilings if _may_be_default(options, p, c)] or tilings, key=lambda c: arch.cost(p, c, target)
    )
    sums_norms = options.metric and not options.has_norms  # Such a tile is not limited by its loads.
    has_many_tiles = p.batch * math.prod(p.grid(config)) * config.cluster >= _MIN_TILES_TO_KEEP_QUERIES * target.sms
    if has_many_tiles and config.pingpong and not sums_norms:
        return _with_kept_queries(p, config) or config
    return config


def _arguments(call: Call, config: Config, target: Target) -> SummariesArguments:
    options, input_count = call.options, len(call.inputs)
    gemm = dense_gemm.arguments(as_gemm(call), config, target, out=input_count)._replace(b=_database(call).matrix(1))
    if config.keeps_a:
        # A cluster stays on the same queries if the height of a raster group divides the number of clusters.
        heights = range(1, min(problem(call).grid(config)[0], gemm.resident_clusters) + 1)
        raster_group = max(
            height for height in heights if gemm.resident_clusters % height <= _MAX_IDLE_SHARE * gemm.resident_clusters
        )
        gemm = gemm._replace(
            raster_group=raster_group, resident_clusters=gemm.resident_clusters // raster_group * raster_group
        )
    return SummariesArguments(
        product=gemm,
        bias=bias_table(options.inputs),
        runners_up=Pointer(input_count + 1 if options.runners_up else None),
        norms=pointer(options.inputs, "norms", 4),
        norms_batch=Size.of(input_count - 1, 0) if options.has_norms else 1,
        scales=pointer(options.inputs, "scales", 4),
        longest=Pointer(input_count + 2 if options.metric else None),
        pitch=_database(call).pitch,
        centre=Pointer(input_count + 3 if options.centres else None),
    )


SUMMARIES = Tunable(
    name="gemm_summaries",
    entry="jax_kernels.kernels.search.entries:Summaries",
    results=_results,
    default=_default,
    candidates=_candidates,
    static=_static,
    arguments=_arguments,
    refusal=lambda call, target: dense_gemm.refusal(as_gemm(call), target, takes_tf32=call.options.metric is not None),
    slower=lambda call, target: framework.reduction_is_slower(problem(call), target),
    untimed=("centres",),
    examples=examples,
    exact=True,
)
