"""The entry points that the compiler builds for the loss's two variants of the dense GEMM."""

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
class ExpLogitsGemm(Gemm):
    """Computes the logits and sums their exponentials in each tile (exp_logits.py), then merges tiles (merge.py)."""

    is_capped: bool  # whether the logits pass through a soft cap
    stores_exp_logits: bool
    token_inputs: str  # the fields of `TokenInputs` that are not null, with spaces between them
    gives_entropy: bool
    gives_best: bool

    def _launch(self, stream: Any, args: ExpLogitsArguments) -> None:
        product, given = args.product, self.token_inputs.split()
        epilogue = ExpLogitsEpilogue(
            self,
            elementwise=self.elementwise(product) if self.bias_dtype else None,
            labels=args.labels,
            **{name: address if name in given else None for name, address in args.inputs._asdict().items()},
            label_logits=args.label_logits,
            tile_sums=args.tile_sums,
            tile_records=args.statistics.tile_records if self.gives_entropy or self.gives_best else None,
            gives_entropy=self.gives_entropy,
            gives_best=self.gives_best,
            m=Uint32(product.out.rows),
            n=Uint32(args.n),
            soft_cap=args.soft_cap if self.is_capped else None,
            output=self.output(product.out) if self.stores_exp_logits else None,
        )
        driver.launch(
            "loss_exp_logits", stream, product.resident_clusters, self.parts(product, epilogue, peels_first_step=True)
        )
        stored_dtype = self.out_dtype if self.stores_exp_logits else None
        MergeKernel(self.tile_n, stored_dtype, self.gives_entropy, self.gives_best).launch(stream, args)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(ExpLogitsArguments, arguments))


class AccumulatingGemm(Gemm):
    """Adds a product to a float32 result. Each entry is added to once, so the sums are the same on every run."""

    def _launch(self, stream: Any, product: GemmArguments) -> None:
        store = Store(
            self,
            self.elementwise(product),
            Output.of(self, product.out, "float32", self.width, is_aligned=True, adds=True),
        )
        parts = self.parts(product, store)._replace(scheduler=DisjointTiles.of(self, product, self.width))
        driver.launch("gemm_accumulating", stream, product.resident_clusters, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(GemmArguments, arguments))
