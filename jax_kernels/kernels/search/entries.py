"""What the compiler builds for the two products of a search.

Both use the main loop that sums all of K in one chain, so they give a score the same bits whatever their tilings are.
"""

import dataclasses
from typing import Any

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.divisor import Divisor
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.loops.plain import PlainLoop
from jax_kernels.kernels.gemm.operands import Operand
from jax_kernels.kernels.gemm.parts import Epilogue, Parts, Scheduler
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles, FastDivisionTiles
from jax_kernels.kernels.ptx import ceil_div
from jax_kernels.kernels.search import columns, narrow, rescore, sharing
from jax_kernels.kernels.search.bias import Bias
from jax_kernels.kernels.search.kept_queries import KeptQueries
from jax_kernels.kernels.search.planning.arguments import RescoreArguments, SummariesArguments
from jax_kernels.kernels.search.summaries import WriteSummaries


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pass(GemmTraits):
    chunk: int  # rows of the database in a chunk
    runners_up: bool  # whether the chunks' summaries have them
    bias_dtype: str | None

    @property
    def epilogue_bytes(self) -> int:
        """Results go straight to global memory. A tile under 64 rows needs the room all the same: wgmma reads 64."""
        return 0 if self.tile_m >= 64 else super().epilogue_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summaries(_Pass):
    per_query: bool  # whether the bias differs among a tile's queries
    even_rows: bool  # whether such a bias has an even length
    metric: str | None
    has_norms: bool
    columns_only: bool
    narrow_dtype: str | None = None  # of a database of 8 bits, which is widened to `b_dtype`
    has_scales: bool = False
    keeps_a: bool = False  # whether stages keep their queries from tile to tile (kept_queries.py)

    @property
    def has_helper(self) -> bool:
        return self.narrow_dtype is not None

    @property
    def threads_read_tiles(self) -> bool:
        return self.metric is not None and not self.has_norms

    @property
    def stage_bytes(self) -> int:
        return super().stage_bytes + self.tile_n * narrow.NARROW_ROW_BYTES * self.has_helper

    @property
    def _has_table(self) -> bool:
        return bool(self.metric or (self.bias_dtype and not self.per_query))

    @property
    def epilogue_bytes(self) -> int:
        return max(super().epilogue_bytes, columns.table_bytes(self) * self._has_table)

    def _launch(self, stream: Any, given: SummariesArguments) -> None:
        product, width, out = given.product, self.tile_n, given.product.out
        scores = out._replace(columns=out.columns * self.chunk)
        bias = Bias.of(given.bias, self.bias_dtype, out.batch * out.rows)
        sizes = {"queries": Uint32(out.rows), "chunks": Uint32(out.columns), "n": Uint32(product.b.rows)}
        table = columns.Columns(
            self,
            metric=self.metric,
            chunk=self.chunk,
            bias=None if self.per_query else bias,
            norms=given.norms if self.has_norms else None,
            norms_batch=Uint32(given.norms_batch),
            scales=given.scales if self.has_scales else None,
            longest=given.longest,
            down=Divisor.of(ceil_div(Uint32(out.rows), self.tile_m)),
            **sizes,
        )
        epilogue = WriteSummaries(
            self,
            chunk=self.chunk,
            has_seconds=not self.columns_only,
            maxima=out.address,
            runners_up=given.runners_up if self.runners_up else None,
            columns=table if self._has_table else None,
            bias=bias if self.per_query else None,
            has_even_rows=self.even_rows,
            **sizes,
        )
        main_loop = PlainLoop(self, peels=True)
        if self.threads_read_tiles:
            main_loop = columns.RowNormLoop(self, peels=True, columns=table)
        scheduler = FastDivisionTiles.like(DenseTiles.of(self, product._replace(out=scores), width))
        database = Operand.b(self, product.b)
        if self.narrow_dtype:
            database = dataclasses.replace(database, dtype=self.narrow_dtype, goes_to_helper=True)
        a, b = driver.loaders(self, Operand.a(self, product.a), database)
        parts = Parts(
            scheduler=scheduler,
            a=KeptQueries(self, a) if self.keeps_a else a,
            b=b,
            main_loop=main_loop,
            epilogue=epilogue,
            helper=narrow.Widener(self, self.narrow_dtype) if self.narrow_dtype else None,
        )
        driver.launch("gemm_summaries", stream, product.resident, parts, leads=True)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(SummariesArguments, arguments))


class Rescore(_Pass):
    def _launch(self, stream: Any, given: RescoreArguments) -> None:
        product, width, out = given.product, self.tile_n, given.product.out
        chosen = rescore.Chosen(self.chunk, given.chosen, Uint32(out.batch), Uint32(given.k))
        tables = rescore.RunnersUp(given.maxima, given.columns, given.runners_up, Uint32(given.chunks))
        bias, d = Bias.of(given.bias, self.bias_dtype, out.batch), Uint32(product.a.columns)
        queries, database = Operand.a(self, product.a), Operand.b(self, product.b)
        scheduler: Scheduler
        epilogue: Epilogue
        if self.gathers_a:
            queries = queries.gathered(given.lists.pairs, chosen.k)
            sharing.PairSortKernels(self.tile_m, self.runners_up).launch(stream, given.lists, chosen, tables)
            scheduler = sharing.SharedChunks(self, given.lists, d)
            epilogue = sharing.WritePairs(self, out.address, given.lists.pairs, chosen.k, bias)
        else:
            database = dataclasses.replace(database, piece_extent=self.chunk, origins=rescore.ChosenChunks(chosen))
            if self.runners_up:
                scheduler = rescore.ListedChunks.of(self, product, width, chosen, tables)
            else:
                scheduler = rescore.EveryChunk.of(self, product, width, chosen)
            epilogue = rescore.WriteScores(self, out.address, Uint32(out.columns), chosen, bias)
        parts = Parts(scheduler, *driver.loaders(self, queries, database), PlainLoop(self), epilogue)
        driver.launch("gemm_rescore", stream, product.resident, parts, follows=True, leads=True)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(RescoreArguments, arguments))
