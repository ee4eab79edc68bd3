"""The entry points that the compiler builds for a search's two GEMMs: the first pass, and the one that rescores.

Both use the main loop in which the tensor cores sum all of K themselves, so they give a score the same bits whatever
their tilings are.
"""

import dataclasses
from typing import Any

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.loops.plain import PlainLoop
from jax_kernels.kernels.gemm.operands import Operand
from jax_kernels.kernels.gemm.parts import Epilogue, MainLoop, Parts, Scheduler
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles, FastDivisionTiles
from jax_kernels.kernels.ptx import ceil_div
from jax_kernels.kernels.search import centre, columns, rescore, shared_rescore, widen_database
from jax_kernels.kernels.search.bias import Bias
from jax_kernels.kernels.search.kept_queries import KeptQueriesLoader
from jax_kernels.kernels.search.planning.arguments import RescoreArguments, SummariesArguments
from jax_kernels.kernels.search.summaries import WriteSummaries


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SearchTraits(GemmTraits):
    """The static arguments that both GEMMs have."""

    chunk: int  # the number of database rows in a chunk
    runners_up: bool  # whether each chunk's summary has its second largest score, beside its largest
    bias_dtype: str | None

    @property
    def epilogue_bytes(self) -> int:
        """Results go straight to global memory, so they need no epilogue buffers.

        A tile of under 64 rows keeps that memory all the same, because wgmma reads 64 rows, and the second pass lists
        its tiles there.
        """
        return 0 if self.tile_m >= 64 else super().epilogue_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summaries(_SearchTraits):
    """The first pass, which writes a summary of each chunk of scores (summaries.py)."""

    per_query: bool  # whether the bias differs among a tile's queries
    bias_length_is_even: bool  # whether a per-query bias has rows of even length, whose pairs take one load
    metric: str | None  # one of exact.py's, or None if the pass's scores are final
    has_norms: bool  # whether the rows' squared norms are an input
    columns_only: bool  # whether the table of runners-up holds only the columns of the maxima
    narrow_dtype: str | None = None  # the stored type of an 8-bit database, which is widened to `b_dtype`
    has_scales: bool = False  # whether the rows have scales
    keeps_a: bool = False  # whether stages keep their queries from tile to tile (kept_queries.py)
    centres: bool = False  # whether it may subtract a centre from both operands (centre.py)
    has_pitch: bool = False  # whether the database's rows lie further apart than their length

    @property
    def has_helper(self) -> bool:
        return self.narrow_dtype is not None

    @property
    def threads_read_tiles(self) -> bool:
        return self.metric is not None and not self.has_norms

    @property
    def stage_bytes(self) -> int:
        if self.has_helper:
            return super().stage_bytes + self.tile_n * widen_database.NARROW_ROW_BYTES
        return super().stage_bytes

    @property
    def _has_column_table(self) -> bool:
        return bool(self.metric or (self.bias_dtype and not self.per_query))

    @property
    def epilogue_bytes(self) -> int:
        if self._has_column_table:
            return max(super().epilogue_bytes, columns.table_bytes(self))
        return super().epilogue_bytes

    def _launch(self, stream: Any, arguments: SummariesArguments) -> None:
        product, width, out = arguments.product, self.tile_n, arguments.product.out
        scores = out._replace(columns=out.columns * self.chunk)
        bias = Bias.of(arguments.bias, self.bias_dtype, out.batch * out.rows)
        sizes = {"queries": Uint32(out.rows), "chunks": Uint32(out.columns), "n": Uint32(product.b.rows)}
        column_terms = columns.ColumnTerms(
            self,
            metric=self.metric,
            chunk=self.chunk,
            bias=None if self.per_query else bias,
            norms=arguments.norms if self.has_norms else None,
            norms_batch=Uint32(arguments.norms_batch),
            scales=arguments.scales if self.has_scales else None,
            max_squares=arguments.longest,
            tiles_down=Divisor.of(ceil_div(Uint32(out.rows), self.tile_m)),
            **sizes,
        )
        epilogue = WriteSummaries(
            self,
            chunk=self.chunk,
            has_runner_up_scores=not self.columns_only,
            maxima=out.address,
            runners_up=arguments.runners_up if self.runners_up else None,
            columns=column_terms if self._has_column_table else None,
            bias=bias if self.per_query else None,
            bias_length_is_even=self.bias_length_is_even,
            **sizes,
        )
        main_loop: MainLoop = PlainLoop(self, peels_first_step=True)
        if self.threads_read_tiles:
            main_loop = columns.RowNormLoop(self, peels_first_step=True, columns=column_terms)
        if self.centres:
            assert isinstance(main_loop, columns.RowNormLoop), "the norms must be summed once the centre is subtracted"
            centre.FindCentre().launch(stream, product.b, arguments.pitch, arguments.centre)
            main_loop = centre.CentringLoop(self, main_loop, arguments.centre)
        scheduler = FastDivisionTiles.like(DenseTiles.of(self, product._replace(out=scores), width))
        database = dataclasses.replace(Operand.b(self, product.b), pitch=arguments.pitch if self.has_pitch else None)
        if self.narrow_dtype:
            database = dataclasses.replace(database, dtype=self.narrow_dtype, goes_to_helper=True)
        a, b = driver.loaders(self, Operand.a(self, product.a), database)
        parts = Parts(
            scheduler=scheduler,
            a=KeptQueriesLoader(self, a) if self.keeps_a else a,
            b=b,
            main_loop=main_loop,
            epilogue=epilogue,
            helper=widen_database.Widener(self, self.narrow_dtype) if self.narrow_dtype else None,
        )
        driver.launch("gemm_summaries", stream, product.resident_clusters, parts, follows=self.centres, leads=True)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(SummariesArguments, arguments))


class Rescore(_SearchTraits):
    """The second pass, which computes the scores in each query's k best chunks (rescore.py and shared_rescore.py)."""

    def _launch(self, stream: Any, arguments: RescoreArguments) -> None:
        product, width, out = arguments.product, self.tile_n, arguments.product.out
        chosen = rescore.ChosenChunks(self.chunk, arguments.chosen, Uint32(out.batch), Uint32(arguments.k))
        tables = rescore.RunnerUpTables(
            arguments.maxima, arguments.columns, arguments.runners_up, Uint32(arguments.chunks)
        )
        bias, d = Bias.of(arguments.bias, self.bias_dtype, out.batch), Uint32(product.a.columns)
        queries, database = Operand.a(self, product.a), Operand.b(self, product.b)
        scheduler: Scheduler
        epilogue: Epilogue
        if self.gathers_a:
            queries = queries.gathered(arguments.lists.pairs, chosen.k)
            shared_rescore.PairSortKernels(self.tile_m, self.runners_up).launch(stream, arguments.lists, chosen, tables)
            scheduler = shared_rescore.SharedChunkTiles(self, arguments.lists, d)
            epilogue = shared_rescore.WritePairScores(self, out.address, arguments.lists.pairs, chosen.k, bias)
        else:
            database = dataclasses.replace(database, piece_extent=self.chunk, origins=rescore.ChunkOrigins(chosen))
            if self.runners_up:
                scheduler = rescore.ListedChunkTiles.of(self, product, width, chosen, tables)
            else:
                scheduler = rescore.AllChunkTiles.of(self, product, width, chosen)
            epilogue = rescore.WriteScores(self, out.address, Uint32(out.columns), chosen, bias)
        parts = Parts(scheduler, *driver.loaders(self, queries, database), PlainLoop(self), epilogue)
        driver.launch("gemm_rescore", stream, product.resident_clusters, parts, follows=True, leads=True)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(RescoreArguments, arguments))
