"""The main loop where both operands are fp8, and wgmma reads them from shared memory.

The tensor cores sum one step of one strip at a time, in a second set of accumulators, which is then scaled and added to
the strip's total. That set is only one strip's, so a tile may have 256 rows. While one consumer adds, the other has the
tensor cores.
"""

import dataclasses

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, pipeline
from jax_kernels.kernels.gemm.loops import plain
from jax_kernels.kernels.gemm.parts import Accumulators, LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.quantized import scales
from jax_kernels.kernels.quantized.planning.traits import QuantizedTraits


def _by_row(traits: QuantizedTraits, stage: Uint32, strip: int) -> list[Float32]:
    """The scales of this thread's two rows of wgmma's, if there are any."""
    if traits.swapped:
        return scales.of_weights(traits, stage, 0, strip) if traits.b_entries else []
    rows = pipeline.thread_rows(traits, strip) if traits.a_entries else []
    return [ptx.load("shared", pipeline.table(traits, stage) + 4 * row, Float32) for row in rows]


def _factors(traits: QuantizedTraits, stage: Uint32, strip: int) -> list[list[Float32]]:
    """For each accumulator, what to multiply its term by."""
    by_row, entries = _by_row(traits, stage, strip), range(traits.accumulators)
    if not (traits.a_entries if traits.swapped else traits.b_entries):
        return [by_row[i // 2 % 2 :][:1] for i in entries]
    if not traits.swapped and traits.b_span > 1:
        spans = [
            ptx.load("shared", scales.b_address(traits, stage, 0, x), Float32)
            for x in range(0, traits.tile_n, traits.b_span)
        ]
        both = [[x * by_row[half] if by_row else x for half in (0, 1)] for x in spans]
        return [[both[2 * i // traits.b_span][i // 2 % 2]] for i in entries]
    columns = [first + 2 * (ptx.lane() % 4) for first in range(0, 2 * traits.accumulators, 8)]
    places = [
        pipeline.table(traits, stage) + 4 * x if traits.swapped else scales.b_address(traits, stage, 0, x)
        for x in columns
    ]
    pairs = [ptx.load_vector("shared", place, Float32, words=2) for place in places]
    return [[pairs[i // 4][i % 2], *by_row[i // 2 % 2 :][:1]] for i in entries]


def _step(traits: QuantizedTraits, held: Accumulators, stage: Uint32, consumer: Uint32) -> Accumulators:
    """`held` is the total and then the second set. Were that made anew, ptxas would keep registers for each one."""
    (*total, part), mma = held, arch.hardware(traits).mma
    for i, own in enumerate(total):
        factors = _factors(traits, stage, i)
        (part,) = mma.start_stage(traits, [part], stage, [pipeline.strip_in_tile(traits, consumer, i)], Boolean(False))
        mma.wait(0)
        if i == traits.strips - 1:
            pipeline.release_after_loads(traits, stage)
        part = ptx.opaque(part)
        total[i] = ptx.opaque(list(map(scales.plus_term, own, part, factors)))
    return [*total, part]


@dataclasses.dataclass(frozen=True)
class BlockScaledLoop(MainLoop):
    traits: QuantizedTraits

    @cute.jit
    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        held = [*plain.zeros(self.traits), [Float32(0)] * self.traits.accumulators]
        for _ in cutlass.range(Int32(tile.steps), unroll=1):
            pipeline.wait_until_full(self.traits, state)
            held, state = _step(self.traits, held, state.stage, consumer), pipeline.advance(self.traits, state)
        return LoopResult(held[:-1], state, [])
