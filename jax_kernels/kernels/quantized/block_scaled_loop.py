"""The main loop where both operands are fp8 with scales in blocks, and the tensor cores multiply them as they are.

The tensor cores sum one step of one strip at a time, in a second set of accumulators, which is then scaled and added to
the strip's total. That set is only one strip's, or half of that, so a tile may have 256 rows or 256 columns. While one
consumer adds, the other has the tensor cores.
"""

import dataclasses
import itertools

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, pipeline
from jax_kernels.kernels.gemm.loops import plain
from jax_kernels.kernels.gemm.parts import Accumulators, LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.quantized import scales
from jax_kernels.kernels.quantized.planning.traits import QuantizedTraits


def _row_scales(traits: QuantizedTraits, stage: Uint32, strip: int) -> list[Float32]:
    """The scales of this thread's two rows in a strip of accumulators, or none if that operand has no scales."""
    if traits.swapped:
        return scales.load_weight_scales(traits, stage, 0, strip) if traits.b_scale_count else []
    rows = pipeline.thread_rows(traits, strip) if traits.a_scale_count else []
    return [ptx.load("shared", pipeline.table(traits, stage) + 4 * row, Float32) for row in rows]


def _factors(traits: QuantizedTraits, stage: Uint32, strip: int, indices: range) -> list[list[Float32]]:
    """For some of a strip's accumulators, the scales by which their sums over this step are multiplied."""
    row_scales = _row_scales(traits, stage, strip)
    if not (traits.a_scale_count if traits.swapped else traits.b_scale_count):
        return [row_scales[i // 2 % 2 :][:1] for i in indices]
    if not traits.swapped and traits.b_rows_per_scale > 1:
        b_scales = [
            ptx.load("shared", scales.b_scale_address(traits, stage, 0, x), Float32)
            for x in range(2 * indices.start, 2 * indices.stop, traits.b_rows_per_scale)
        ]
        combined = [[x * row_scales[half] if row_scales else x for half in (0, 1)] for x in b_scales]
        return [[combined[2 * i // traits.b_rows_per_scale][i // 2 % 2]] for i in range(len(indices))]
    columns = [first + 2 * (ptx.lane() % 4) for first in range(2 * indices.start, 2 * indices.stop, 8)]
    addresses = [
        pipeline.table(traits, stage) + 4 * x if traits.swapped else scales.b_scale_address(traits, stage, 0, x)
        for x in columns
    ]
    pairs = [ptx.load_vector("shared", address, Float32, words=2) for address in addresses]
    return [[pairs[i // 4][i % 2], *row_scales[i // 2 % 2 :][:1]] for i in range(len(indices))]


def _step(traits: QuantizedTraits, accumulators: Accumulators, stage: Uint32, consumer: Uint32) -> Accumulators:
    """Multiplies one stage, and adds its scaled sums to the totals.

    `accumulators` has each strip's total, and last the second set. That set is carried from step to step, because ptxas
    would keep separate registers for every set that was made anew.
    """
    (*total, partial), mma = accumulators, arch.hardware(traits).mma
    total, size = [list(strip) for strip in total], len(partial)
    for i, first in itertools.product(range(traits.strips), range(0, traits.accumulators, size)):
        factors = _factors(traits, stage, i, range(first, first + size))
        strips = [pipeline.strip_in_tile(traits, consumer, i)]
        (partial,) = mma.start_stage(traits, [partial], stage, strips, False, 2 * first)
        mma.wait(0)
        if (i, first + size) == (traits.strips - 1, traits.accumulators):
            pipeline.release_after_loads(traits, stage)
        partial = ptx.opaque(partial)
        total[i][first : first + size] = ptx.opaque(list(map(scales.add_scaled, total[i][first:], partial, factors)))
    return [*total, partial]


@dataclasses.dataclass(frozen=True)
class BlockScaledLoop(MainLoop):
    traits: QuantizedTraits

    @cute.jit
    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        accumulators = [*plain.zeros(self.traits), [Float32(0)] * self.traits.partial_accumulators]
        for _ in cutlass.range(Int32(tile.steps), unroll=1):
            pipeline.wait_until_full(self.traits, state)
            accumulators = _step(self.traits, accumulators, state.stage, consumer)
            state = pipeline.advance(self.traits, state)
        return LoopResult(accumulators[:-1], state, [])
