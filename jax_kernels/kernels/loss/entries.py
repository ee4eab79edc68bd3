"""What the compiler builds for the two variants of the dense GEMM."""

import dataclasses
from typing import Any

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.entries import Gemm
from jax_kernels.kernels.gemm.epilogues.store import Store
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.kernels.gemm.schedulers.dense import DisjointTiles
from jax_kernels.kernels.loss.exp_logits import ExpLogitsEpilogue
from jax_kernels.kernels.loss.merge import MergeKernel
from jax_kernels.kernels.loss.planning.arguments import ExpLogitsArguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logits(Gemm):
    is_capped: bool
    stores: bool
    has_references: bool

    def _launch(self, stream: Any, given: ExpLogitsArguments) -> None:
        product = given.product
        epilogue = ExpLogitsEpilogue(
            self,
            labels=given.labels,
            references=given.references if self.has_references else None,
            picked=given.picked,
            pairs=given.pairs,
            m=Uint32(product.out.rows),
            n=Uint32(given.n),
            soft_cap=given.soft_cap if self.is_capped else None,
            output=self.output(product.out) if self.stores else None,
        )
        driver.launch("loss_exp_logits", stream, product.resident, self.parts(product, epilogue, peels=True))
        MergeKernel(self.tile_n, self.out_dtype if self.stores else None).launch(stream, given)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(ExpLogitsArguments, arguments))


class AccumulatingGemm(Gemm):
    """TMA adds each entry of the product to the result once, so the sums are the same on every run."""

    def _launch(self, stream: Any, product: GemmArguments) -> None:
        store = Store(
            self,
            self.elementwise(product),
            Output.of(self, product.out, "float32", self.width, is_aligned=True, adds=True),
        )
        parts = self.parts(product, store)._replace(scheduler=DisjointTiles.of(self, product, self.width))
        driver.launch("gemm_accumulating", stream, product.resident, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(GemmArguments, arguments))
