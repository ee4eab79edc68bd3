"""Converts a database of 8-bit numbers to 16 bits in shared memory, for the first pass.

A loader copies each step's bytes to the end of its stage. The producer's helper warps widen them, exactly, into the
tile that the tensor cores read, so the rest of the pass is that of a 16-bit database. The rows' scales are applied to
the products (columns.py).
"""

import dataclasses

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx, widening
from jax_kernels.kernels.gemm import arch, pipeline
from jax_kernels.kernels.gemm.parts import Helper, PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import HELPER_THREADS, ROW_BYTES
from jax_kernels.kernels.gemm.swizzle import swizzled, swizzled_64

# The size of one row's part of a stage, before it is widened.
NARROW_ROW_BYTES = ROW_BYTES // 2
# A thread loads this many vectors before it widens any.
_LOADS_IN_FLIGHT = 3


@dataclasses.dataclass(frozen=True)
class Widener(Helper):
    dtype: str  # the type that the database is stored in

    def _widen(self, stage: Uint32) -> None:
        """Widens the database's tile in one stage. Four threads share a row, and each takes 16 of its bytes."""
        traits, wide_tile = self.traits, pipeline.b_tile(self.traits, stage)
        row, offset = pipeline.helper_thread() // 4, pipeline.helper_thread() % 4 * 16
        source = swizzled_64(wide_tile + traits.tile_n * ROW_BYTES, row, offset)
        destinations = [swizzled(wide_tile, row, 2 * offset + i) for i in (0, 16)]
        row_offsets = range(0, traits.tile_n, HELPER_THREADS // 4)
        for first in range(0, len(row_offsets), _LOADS_IN_FLIGHT):
            predicates = {
                x: None if x + row_offsets.step <= traits.tile_n else row + x < traits.tile_n
                for x in row_offsets[first:][:_LOADS_IN_FLIGHT]
            }
            vectors = [
                ptx.load_vector("shared", source + x * NARROW_ROW_BYTES, when=when) for x, when in predicates.items()
            ]
            for (row_offset, when), words in zip(predicates.items(), vectors, strict=True):
                pairs = [x for word in words for x in widening.widen_to_pairs(word, self.dtype, traits.b_dtype)]
                for i, destination in enumerate(destinations):
                    ptx.store_vector("shared", destination + row_offset * ROW_BYTES, pairs[4 * i :][:4], when=when)

    @cute.jit
    def supply(self, tile: Tile, state: PipelineState) -> PipelineState:
        step = Uint32(0)
        while step < tile.steps:
            pipeline.wait(self.traits, pipeline.extra_barrier(self.traits, state.stage), state.phase)
            self._widen(state.stage)
            arch.hardware(self.traits).sync.fence_shared()
            pipeline.arrive_at_full(self.traits, state.stage)
            state = pipeline.advance(self.traits, state)
            step += 1
        return state
