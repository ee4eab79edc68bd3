"""What the compiler builds: each entry is the dense GEMM with one or two of its parts replaced."""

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
    def _launch(self, stream: Any, given: GatedForwardArguments) -> None:
        product, store = given.product, self.store(given.product)
        others = [self.output(product.out._replace(address=address)) for address in (given.gate, given.up)]
        epilogue = StoreWithPreActivations(self, store.elementwise, [store.output, *others])
        driver.launch("gemm_gated_forward", stream, product.resident, self.parts(product, epilogue))

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(GatedForwardArguments, arguments))


class GateBackward(Gemm):
    def _launch(self, stream: Any, given: GateBackwardArguments) -> None:
        product = given.product
        epilogue = StoreGateGradients(
            self,
            self.out_dtype,
            self.activation,
            gate=given.gate,
            up=given.up,
            gate_gradient=product.out.address,
            up_gradient=given.up_gradient,
            m=Uint32(product.out.rows),
            n=Uint32(product.out.columns),
        )
        parts = self.parts(product, epilogue, peels=True)._replace(
            scheduler=DisjointTiles.of(self, product, self.width)
        )
        driver.launch("gemm_gate_backward", stream, product.resident, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(GateBackwardArguments, arguments))


class Sum(Gemm):
    """The sum of two products is one product whose K runs through both, each padded to whole steps."""

    def _launch(self, stream: Any, given: GemmSumArguments) -> None:
        first = given.product
        scheduler = DenseTiles.of(self, first, self.width)
        depth = ceil_div(scheduler.k, self.tile_k) * self.tile_k
        a, b = self.operands(first)
        loaders = driver.loaders(self, a.continued_in(given.second_a, depth), b.continued_in(given.second_b, depth))
        loop = loop_for_result(self, self.out_dtype)
        parts = Parts(dataclasses.replace(scheduler, k=2 * depth), *loaders, loop, self.store(first))
        driver.launch("gemm_sum", stream, first.resident, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named(GemmSumArguments, arguments))
