"""The main loop where both operands are fp8, and wgmma reads them from shared memory.

The tensor cores sum one step of one strip at a time, in a second set of accumulators, which is then scaled and added to
the strip's total. That set is only one strip's, so a tile may have 256 rows. While one consumer adds, the other has the
tensor cores.
"""

import dataclasses

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.loops.plain import cleared, start_stage
from jax_kernels.kernels.gemm.parts import Accumulators, Cursor, MainLoop, Multiplied, Tile
from jax_kernels.kernels.gemm.sm90 import instructions
from jax_kernels.kernels.quantized import scales
from jax_kernels.kernels.quantized.planning.traits import Quantizing


def _by_row(v: Quantizing, stage: Uint32, strip: int) -> list[Float32]:
    """The scales of this thread's two rows of wgmma's, if there are any."""
    if v.swapped:
        return scales.of_weights(v, stage, 0, strip) if v.b_entries else []
    rows = pipeline.own_rows(v, strip) if v.a_entries else []
    return [ptx.load("shared", pipeline.table(v, stage) + 4 * row, Float32) for row in rows]


def _factors(v: Quantizing, stage: Uint32, strip: int) -> list[list[Float32]]:
    """For each accumulator, what to multiply its term by."""
    by_row, entries = _by_row(v, stage, strip), range(v.accumulators)
    if not (v.a_entries if v.swapped else v.b_entries):
        return [by_row[i // 2 % 2 :][:1] for i in entries]
    if not v.swapped and v.b_span > 1:
        spans = [ptx.load("shared", scales.b_address(v, stage, 0, x), Float32) for x in range(0, v.tile_n, v.b_span)]
        both = [[x * by_row[half] if by_row else x for half in (0, 1)] for x in spans]
        return [[both[2 * i // v.b_span][i // 2 % 2]] for i in entries]
    columns = [first + 2 * (ptx.lane() % 4) for first in range(0, 2 * v.accumulators, 8)]
    places = [pipeline.table(v, stage) + 4 * x if v.swapped else scales.b_address(v, stage, 0, x) for x in columns]
    pairs = [ptx.load_vector("shared", place, Float32, words=2) for place in places]
    return [[pairs[i // 4][i % 2], *by_row[i // 2 % 2 :][:1]] for i in entries]


def _step(v: Quantizing, held: Accumulators, stage: Uint32, consumer: Uint32) -> Accumulators:
    """`held` is the total and then the second set. Were that made anew, ptxas would keep registers for each one."""
    *total, part = held
    for i, own in enumerate(total):
        factors = _factors(v, stage, i)
        (part,) = start_stage(v, [part], stage, [pipeline.strip(v, consumer, i)], Boolean(False))
        instructions.wgmma_wait(0)
        if i == v.strips - 1:
            pipeline.release_after_loads(v, stage)
        part = instructions.settle(part)
        total[i] = instructions.settle(list(map(scales.plus_term, own, part, factors)))
    return [*total, part]


@dataclasses.dataclass(frozen=True)
class Waves(MainLoop):
    v: Quantizing

    @cute.jit
    def multiply(self, cursor: Cursor, tile: Tile, consumer: Uint32) -> Multiplied:
        held = [*cleared(self.v, True), [Float32(0)] * self.v.accumulators]
        for _ in cutlass.range(Int32(tile.steps), unroll=1):
            instructions.barrier_wait(pipeline.full(self.v, cursor.stage), cursor.parity)
            held, cursor = _step(self.v, held, cursor.stage, consumer), pipeline.following(self.v, cursor)
        return Multiplied(held[:-1], cursor, [])
