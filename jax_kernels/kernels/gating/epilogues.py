"""The epilogues of a gated product's forward and backward passes.

The pre-activations are the two products, gate and up, before the activation. The forward epilogue saves them, and the
backward epilogue turns the gradient of the gating's result into their gradients.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple, Self

from cutlass import Boolean, Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.activation import arithmetic
from jax_kernels.kernels.gemm import output
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.gemm.planning.tiling import BUFFERS_PER_WARP, EPILOGUE_BUFFER_BYTES
from jax_kernels.kernels.gemm.swizzle import swizzled


@dataclasses.dataclass(frozen=True)
class StoreWithPreActivations(Epilogue):
    gated: Elementwise
    outputs: list[Output]  # the gated result, then the gate's pre-activation, and then up's

    def on_device(self) -> Self:
        return dataclasses.replace(self, outputs=[out.on_device() for out in self.outputs])

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        return self.gated.prefetch(tile, row)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        def pre_activation(half: int, strip: int, group: int) -> list[Float32]:
            return accumulators[strip][half * self.traits.tile_n // 4 + 4 * group :][:4]

        def activated(strip: int, group: int) -> list[Float32]:
            return self.gated.apply(accumulators[strip], prefetched, strip, group)

        # The pre-activations go first, so that any bulk stores empty their buffers while the activation is computed.
        out, gate, up = self.outputs
        gate.write(tile, row, functools.partial(pre_activation, 0))
        up.write(tile, row, functools.partial(pre_activation, 1), earlier=1)
        out.write(tile, row, activated, earlier=2)


class _RowVector(NamedTuple):
    """Eight neighbouring entries in a row, which one lane works on."""

    staged: Uint32  # the address of the product's entries in shared memory
    offset: Int64  # its offset in bytes, within each of the pre-activations and their gradients
    exists: Boolean
    gate: list[Uint32]  # the packed pre-activations of the gate
    up: list[Uint32]  # the packed pre-activations of up


@dataclasses.dataclass(frozen=True)
class StoreGateGradients(Epilogue):
    """Stores the gradients of the gate and up, where the product is the gradient of the gating's result.

    The product is rounded, as it would be in memory, and passes through the warp's epilogue buffers. That gives each
    lane whole vectors of a row, so its loads and stores are wide and coalesced. While the warp works on one buffer, the
    loads for the next are in flight, in registers that the rounding has freed.
    """

    dtype: str
    function: str  # the text of the gating, with its gradients
    gate: Int64
    up: Int64
    gate_gradient: Int64
    up_gradient: Int64
    m: Uint32
    n: Uint32

    def prefetch(self, tile: Tile, row: Uint32) -> list[Uint32]:
        return []

    def _stage_and_prefetch(
        self, tile: Tile, row: Uint32, strip: int, first: int, words: list[Uint32], buffer: Uint32
    ) -> list[_RowVector]:
        """Stages a strip's 64 columns from `first` on, and starts to load their pre-activations."""
        ptx.sync_warp()
        output.stage_columns(self.traits, buffer, words, first)
        ptx.sync_warp()
        buffer_row, column, vectors = ptx.lane() // 8, tile.column + ptx.lane() % 8 * 8, []
        corner = ((Int64(tile.batch) * Int64(self.m) + Int64(row + buffer_row)) * Int64(self.n) + Int64(column)) * 2
        for row_offset in range(0, 16, 4):
            exists = (row + buffer_row + (64 * strip + row_offset) < tile.row_end) & (column + first < self.n)
            offset = corner + Int64(self.n) * (2 * (64 * strip + row_offset))
            loaded = [ptx.load_vector("global.cs", x + offset + 2 * first, when=exists) for x in (self.gate, self.up)]
            vectors.append(
                _RowVector(
                    swizzled(buffer, buffer_row + row_offset, ptx.lane() % 8 * 16), offset + 2 * first, exists, *loaded
                )
            )
        return vectors

    def _store(self, vector: _RowVector) -> None:
        packed = ptx.load_vector("shared", vector.staged), vector.gate, vector.up
        entries = zip(*(ptx.unpacked(self.dtype, words) for words in packed), strict=True)
        gradients = [arithmetic.value_and_gradients(self.function, inputs, g)[1] for g, *inputs in entries]
        for array, values in zip((self.gate_gradient, self.up_gradient), zip(*gradients, strict=True), strict=True):
            ptx.store_vector(
                "global.cs", array + vector.offset, ptx.packed(self.dtype, list(values)), when=vector.exists
            )

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[Uint32]) -> None:
        rounded = [ptx.packed(self.dtype, strip) for strip in accumulators]
        in_flight: list[_RowVector] = []
        for number, (strip, first) in enumerate(
            itertools.product(range(self.traits.strips), range(0, self.traits.tile_n, 64))
        ):
            buffer = output.warp_buffers(self.traits) + number % BUFFERS_PER_WARP * EPILOGUE_BUFFER_BYTES
            ready, in_flight = in_flight, self._stage_and_prefetch(tile, row, strip, first, rounded[strip], buffer)
            for vector in ready:
                self._store(vector)
        for vector in in_flight:
            self._store(vector)
