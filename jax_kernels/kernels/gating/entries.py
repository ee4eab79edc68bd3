"""The entry points that the compiler builds. Each is the dense GEMM with some of its parts replaced."""

import dataclasses
from typing import Any

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gating.epilogues import StoreGateGradients, StoreWithPreActivations
from jax_kernels.kernels.gating.planning.arguments import GateBackwardArguments, GatedForwardArguments, GemmSumArguments
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.entries import Gemm
from jax_kernels.kernels.gemm.loops.promoting import loop_for_result
from jax_kernels.kernels.gemm.parts import Parts
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles, DisjointTiles
from jax_kernels.kernels.ptx import ceil_div


class GatedForward(Gemm):
    """The gated product, which also stores its two pre-activations for the backward pass."""

    def _launch(self, stream: Any, args: GatedForwardArguments) -> None:
        product, store = args.product, self.store(args.product)
        pre_activations = [self.output(product.out._replace(address=address)) for address in (args.gate, args.up)]
        epilogue = StoreWithPreActivations(self, store.elementwise, [store.output, *pre_activations])
        driver.launch("gemm_gated_forward", stream, product.resident_clusters, self.parts(product, epilogue))

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(GatedForwardArguments, arguments))


class GateBackward(Gemm):
    """A product that is the gated activation's gradient, and whose epilogue gives the gate's and up's from it."""

    def _launch(self, stream: Any, args: GateBackwardArguments) -> None:
        product = args.product
        epilogue = StoreGateGradients(
            self,
            self.out_dtype,
            self.function,
            gate=args.gate,
            up=args.up,
            gate_gradient=product.out.address,
            up_gradient=args.up_gradient,
            m=Uint32(product.out.rows),
            n=Uint32(product.out.columns),
        )
        parts = self.parts(product, epilogue, peels_first_step=True)._replace(
            scheduler=DisjointTiles.of(self, product, self.width)
        )
        driver.launch("gemm_gate_backward", stream, product.resident_clusters, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(GateBackwardArguments, arguments))


class GemmSum(Gemm):
    """The sum of two products, computed as one product whose K runs through both, each padded to whole steps."""

    def _launch(self, stream: Any, args: GemmSumArguments) -> None:
        first = args.product
        scheduler = DenseTiles.of(self, first, self.width)
        padded_k = ceil_div(scheduler.k, self.tile_k) * self.tile_k
        a, b = self.operands(first)
        loaders = driver.loaders(self, a.continued_in(args.second_a, padded_k), b.continued_in(args.second_b, padded_k))
        loop = loop_for_result(self, self.out_dtype)
        parts = Parts(dataclasses.replace(scheduler, k=2 * padded_k), *loaders, loop, self.store(first))
        driver.launch("gemm_sum", stream, first.resident_clusters, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(GemmSumArguments, arguments))
