"""The usual epilogue, which stores one result for each entry of the product."""

import dataclasses
from typing import Any, Self

from cutlass import Uint32, cute, range_constexpr

from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, DeferredEpilogue, Epilogue, Tile
from jax_kernels.kernels.ptx import packed


@dataclasses.dataclass(frozen=True)
class Store(Epilogue):
    elementwise: Elementwise
    output: Output

    def on_device(self) -> Self:
        return dataclasses.replace(self, output=self.output.on_device())

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        return self.elementwise.prefetch(tile, row)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        terms = self.elementwise.of_tile(tile, prefetched)
        self.output.write(
            tile, row, lambda strip, group: self.elementwise.apply(accumulators[strip], terms, strip, group)
        )


class DeferredStore(Store, DeferredEpilogue):
    """The same for results of 16 bits in aligned rows. A piece is one slab."""

    def pieces(self) -> int:
        return len(self.output.sections())

    def hold(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> list[Any]:
        terms, groups = self.elementwise.of_tile(tile, prefetched), range(self.output.width // 8)
        strips = [
            [x for i in groups for x in self.elementwise.apply(own, terms, strip, i)]
            for strip, own in enumerate(accumulators)
        ]
        return [tile, row, [packed(self.output.dtype, values) for values in strips]]

    @cute.jit
    def piece(self, number: Uint32, held: list[Any]) -> list[Any]:
        tile, row, words = held
        for section in range_constexpr(self.pieces()):
            if number == section:
                self.output.write_section(tile, row, section, words)
        return held


def store_for(elementwise: Elementwise, output: Output) -> Store:
    """For a ragged product. Three consumers lack the registers to finish late."""
    is_late = (
        output.traits.consumers < 3 and output.dtype != "float32" and output.traits.strips * output.traits.tile_n <= 256
    )
    return (DeferredStore if is_late else Store)(output.traits, elementwise, output)
