"""The entry points that the compiler builds for the loss's variants of the dense GEMM."""

import dataclasses
from typing import Any

from cutlass import Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.entries import Gemm
from jax_kernels.kernels.gemm.epilogues.store import Store
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.loss.counted import CountedKTiles, CountedRowTiles, CountedSlicedTiles, SliceSum
from jax_kernels.kernels.loss.exp_logits import ExpLogitsEpilogue
from jax_kernels.kernels.loss.merge import MergeKernel
from jax_kernels.kernels.loss.planning.arguments import CountedGemmArguments, ExpLogitsArguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpLogitsGemm(Gemm):
    """Computes the logits and sums their exponentials in each tile (exp_logits.py), then merges tiles (merge.py)."""

    is_capped: bool  # whether the logits pass through a soft cap
    stores_exp_logits: bool
    token_inputs: str  # the fields of `TokenInputs` that are not null, with spaces between them
    gives_entropy: bool
    gives_best: bool
    is_counted: bool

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
        parts = self.parts(product, epilogue, peels_first_step=True)
        if self.is_counted:
            parts = parts._replace(scheduler=CountedRowTiles.of(self, product, self.width, args.count))
        driver.launch("loss_exp_logits", stream, product.resident_clusters, parts)
        stored_dtype = self.out_dtype if self.stores_exp_logits else None
        MergeKernel(self.tile_n, stored_dtype, self.gives_entropy, self.gives_best).launch(stream, args)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(ExpLogitsArguments, arguments))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableGradientGemm(Gemm):
    """Sums over the tokens that count. If it `adds`, each entry is added to once, so every run gives the same sums."""

    adds: bool

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        product, count = ptx.named_arguments(CountedGemmArguments, arguments)
        output = Output.of(self, product.out, "float32", self.width, is_aligned=True, adds=self.adds)
        parts = self.parts(product, Store(self, self.elementwise(product), output))
        scheduler = CountedKTiles.of(self, product, self.width, count, self.adds)
        name = "gemm_accumulating" if const_expr(self.adds) else "loss_table_gradient"
        driver.launch(name, stream, product.resident_clusters, parts._replace(scheduler=scheduler))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokensGradientGemm(Gemm):
    """Gives x's gradient for the tokens that count, in the first member of a batch whose other members are scratch."""

    max_slices: int

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        product, count = ptx.named_arguments(CountedGemmArguments, arguments)
        resident = Uint32(product.resident_clusters)
        scheduler = CountedSlicedTiles.of(self, product, self.width, count, resident, self.max_slices)
        parts = self.parts(product, self.store(product))._replace(scheduler=scheduler)
        driver.launch("loss_tokens_gradient", stream, resident, parts)
        if const_expr(self.max_slices > 1):
            SliceSum().launch(stream, scheduler, product.out.address)
