"""What the compiler builds for the two passes of a search.

Both use the main loop that sums all of K in one chain, so they give a score the same bits whatever their tilings are.
"""

import dataclasses
from typing import Any

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Vector
from jax_kernels.kernels.gemm.operands.tiles import Tiles
from jax_kernels.kernels.gemm.parts import Parts
from jax_kernels.kernels.gemm.schedulers.dense import Dense
from jax_kernels.kernels.gemm.sm90 import kernel
from jax_kernels.kernels.gemm.sm90.main_loop import OneChain
from jax_kernels.kernels.gemm.sm90.tiling import Variant
from jax_kernels.kernels.search import rescore
from jax_kernels.kernels.search.arguments import Rescoring, Summarizing
from jax_kernels.kernels.search.summaries import WriteSummaries


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pass(Variant):
    chunk: int  # rows of the database in a chunk
    runners_up: bool  # whether the chunks' summaries have them
    bias_dtype: str | None = None

    @property
    def staging_bytes(self) -> int:
        """Results go straight to global memory. A tile under 64 rows needs the room all the same: wgmma reads 64."""
        return 0 if self.tile_m >= 64 else super().staging_bytes


class Summaries(_Pass):
    def _launch(self, stream: Any, given: Summarizing) -> None:
        product, width, out = given.product, self.tile_n, given.product.out
        scores = out._replace(columns=out.columns * self.chunk)
        epilogue = WriteSummaries(
            self,
            Elementwise(self, width, bias=Vector.of(product.bias, self.bias_dtype), bias_masks=True),
            chunk=self.chunk,
            maxima=out.address,
            runners_up=given.runners_up if self.runners_up else None,
            queries=Uint32(out.rows),
            chunks=Uint32(out.columns),
            n=Uint32(product.b.rows),
        )
        parts = Parts(
            scheduler=Dense.of(self, product._replace(out=scores), width),
            a=Tiles.of_a(self, product.a),
            b=Tiles.of_b(self, [product.b], width),
            main_loop=OneChain(self, from_zeros=self.bias_dtype is not None),
            epilogue=epilogue,
        )
        kernel.launch("gemm_summaries", stream, product.resident, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(Summarizing, arguments))


class Rescore(_Pass):
    def _launch(self, stream: Any, given: Rescoring) -> None:
        product, width, out = given.product, self.tile_n, given.product.out
        chosen = rescore.Chosen(self.chunk, given.chosen, Uint32(out.batch), Uint32(given.k))
        scheduler = rescore.EveryChunk.of(self, product, width, chosen)
        if self.runners_up:
            tables = given.maxima, given.columns, given.runners_up, Uint32(given.chunks)
            scheduler = rescore.ListedChunks.of(self, product, width, chosen, *tables)
        vector = Vector.of(product.bias, self.bias_dtype)
        bias = rescore.GatheredBias(self, width, bias=vector, bias_masks=True, chosen=chosen)
        parts = Parts(
            scheduler=scheduler,
            a=Tiles.of_a(self, product.a),
            b=rescore.GatheredChunks.of_b(self, [product.b], self.chunk, chosen),
            main_loop=OneChain(self),
            epilogue=rescore.WriteScores(self, bias, out.address, Uint32(out.columns)),
        )
        kernel.launch("gemm_rescore", stream, product.resident, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(Rescoring, arguments))
