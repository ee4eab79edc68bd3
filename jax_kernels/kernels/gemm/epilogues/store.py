"""The usual epilogue, which stores one result for each entry of the product."""

import dataclasses
from typing import Any, Self

from cutlass import Uint32, cute, range_constexpr

from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, DeferredEpilogue, Epilogue, Tile
from jax_kernels.kernels.ptx import packed

# A thread has spare registers for the packed results of this many accumulators, unless there are three consumers.
_MAX_DEFERRED_ACCUMULATORS = 128


@dataclasses.dataclass(frozen=True)
class Store(Epilogue):
    elementwise: Elementwise
    output: Output

    def on_device(self) -> Self:
        return dataclasses.replace(self, output=self.output.on_device())

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        return self.elementwise.prefetch(tile, row)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        terms = self.elementwise.terms_for_tile(tile, prefetched)
        self.output.write(
            tile, row, lambda strip, group: self.elementwise.apply(accumulators[strip], terms, strip, group)
        )


class DeferredStore(Store, DeferredEpilogue):
    """Stores a tile during the next tile's main loop, one epilogue buffer at a time.

    The results wait in registers, packed to 16 bits. So they must have a 16-bit dtype, and aligned rows.
    """

    def pieces(self) -> int:
        return len(self.output.sections())

    def hold(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> list[Any]:
        terms, groups = self.elementwise.terms_for_tile(tile, prefetched), range(self.output.width // 8)
        strips = [
            [x for i in groups for x in self.elementwise.apply(strip_accumulators, terms, strip, i)]
            for strip, strip_accumulators in enumerate(accumulators)
        ]
        return [tile, row, [packed(self.output.dtype, values) for values in strips]]

    @cute.jit
    def piece(self, number: Uint32, held: list[Any]) -> list[Any]:
        tile, row, words = held
        for section in range_constexpr(self.pieces()):
            if number == section:
                self.output.write_section(tile, row, section, words)
        return held


def ragged_store(elementwise: Elementwise, output: Output) -> Store:
    """The epilogue of a ragged product, which is deferred if the packed results fit in the spare registers."""
    traits = output.traits
    has_registers = traits.consumers < 3 and traits.strips * traits.tile_n // 2 <= _MAX_DEFERRED_ACCUMULATORS
    if has_registers and output.dtype != "float32":
        return DeferredStore(traits, elementwise, output)
    return Store(traits, elementwise, output)
