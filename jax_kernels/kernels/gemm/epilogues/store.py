"""The usual epilogue, which stores one result for each entry of the product."""

import dataclasses
from typing import Self

from cutlass import Uint32

from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.gemm.sm90.output import Output


@dataclasses.dataclass(frozen=True)
class Store(Epilogue):
    elementwise: Elementwise
    output: Output

    def on_device(self) -> Self:
        return dataclasses.replace(self, output=self.output.on_device())

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        return self.elementwise.prefetch(tile, row)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        self.output.write(
            tile, row, lambda strip, group: self.elementwise.apply(accumulators[strip], prefetched, strip, group)
        )
