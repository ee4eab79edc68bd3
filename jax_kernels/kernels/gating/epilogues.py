"""The epilogues that save a gated product's pre-activations, and that turn its gradient into theirs."""

import dataclasses
import functools
import itertools
from typing import NamedTuple, Self

from cutlass import Boolean, Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import output
from jax_kernels.kernels.gemm.epilogues.activations import WITH_SLOPES
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.gemm.planning.tiling import BUFFERS_PER_WARP, EPILOGUE_BUFFER_BYTES
from jax_kernels.kernels.gemm.swizzle import swizzled


@dataclasses.dataclass(frozen=True)
class StoreWithPreActivations(Epilogue):
    gated: Elementwise
    outputs: list[Output]  # the result, the gate and up

    def on_device(self) -> Self:
        return dataclasses.replace(self, outputs=[each.on_device() for each in self.outputs])

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        return self.gated.prefetch(tile, row)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        def bare(half: int, strip: int, group: int) -> list[Float32]:
            return accumulators[strip][half * self.traits.tile_n // 4 + 4 * group :][:4]

        def activated(strip: int, group: int) -> list[Float32]:
            return self.gated.apply(accumulators[strip], prefetched, strip, group)

        # The bare products go first, so that TMA empties their slabs while the activation is computed.
        out, gate, up = self.outputs
        gate.write(tile, row, functools.partial(bare, 0))
        up.write(tile, row, functools.partial(bare, 1), earlier=1)
        out.write(tile, row, activated, earlier=2)


class _Run(NamedTuple):
    """Eight neighbouring entries in a row, which one lane works on."""

    staged: Uint32  # the address of the product's entries in shared memory
    offset: Int64  # in bytes, within each of the four arrays
    exists: Boolean
    gate: list[Uint32]
    up: list[Uint32]


@dataclasses.dataclass(frozen=True)
class StoreGateGradients(Epilogue):
    """The product is rounded, as it would be in memory, and passes through the warp's slabs.

    That gives each lane whole vectors of a row, so its loads and stores are wide and coalesced. While the warp works on
    one slab, the loads for the next are in flight, in registers that the rounding has freed.
    """

    dtype: str
    activation: str | None
    gate: Int64
    up: Int64
    gate_gradient: Int64
    up_gradient: Int64
    m: Uint32
    n: Uint32

    def prefetch(self, tile: Tile, row: Uint32) -> list[Uint32]:
        return []

    def _start(
        self, tile: Tile, row: Uint32, strip: int, first: int, words: list[Uint32], buffer: Uint32
    ) -> list[_Run]:
        """Stages a strip's 64 columns from `first` on, and starts to load their pre-activations."""
        ptx.sync_warp()
        output.stage_columns(self.traits, buffer, words, first)
        ptx.sync_warp()
        line, column, runs = ptx.lane() // 8, tile.column + ptx.lane() % 8 * 8, []
        corner = ((Int64(tile.batch) * Int64(self.m) + Int64(row + line)) * Int64(self.n) + Int64(column)) * 2
        for below in range(0, 16, 4):
            exists = (row + line + (64 * strip + below) < tile.row_end) & (column + first < self.n)
            offset = corner + Int64(self.n) * (2 * (64 * strip + below))
            loaded = [ptx.load_vector("global.cs", x + offset + 2 * first, when=exists) for x in (self.gate, self.up)]
            runs.append(_Run(swizzled(buffer, line + below, ptx.lane() % 8 * 16), offset + 2 * first, exists, *loaded))
        return runs

    def _store(self, run: _Run) -> None:
        vectors = ptx.load_vector("shared", run.staged), run.gate, run.up
        of_gate, of_up = [], []
        for g, gate, up in zip(*(ptx.unpacked(self.dtype, words) for words in vectors), strict=True):
            value, times_slope = WITH_SLOPES[self.activation](gate, g * up)
            of_gate.append(times_slope)
            of_up.append(g * value)
        for array, values in ((self.gate_gradient, of_gate), (self.up_gradient, of_up)):
            ptx.store_vector("global.cs", array + run.offset, ptx.packed(self.dtype, values), when=run.exists)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[Uint32]) -> None:
        rounded = [ptx.packed(self.dtype, strip) for strip in accumulators]
        waiting: list[_Run] = []
        for number, (strip, first) in enumerate(
            itertools.product(range(self.traits.strips), range(0, self.traits.tile_n, 64))
        ):
            buffer = output.warp_buffers(self.traits) + number % BUFFERS_PER_WARP * EPILOGUE_BUFFER_BYTES
            ready, waiting = waiting, self._start(tile, row, strip, first, rounded[strip], buffer)
            for run in ready:
                self._store(run)
        for run in waiting:
            self._store(run)
