"""The main loop for weights of 8 or 4 bits and 16-bit activations. The tiling is swapped: weights are the MMA's rows.

A warp reads its 16 rows of a stage in chunks along K, and widens each chunk in registers (fragments.py). No weight is
rounded by its scale. Scales that do not vary along K are applied once, at the end, and the others in one of two ways:

- Each group along K is summed in a second set of accumulators, which is scaled in float32 and added to the total.
- With `scales_weights`, bfloat16 weights are multiplied by their scale's power of two, which is exact, and is all of an
  e8m0 scale. The total is kept in units of the current scale's mantissa, so between two groups it is multiplied by the
  ratio of theirs, which lies between 1/2 and 2. That needs no second set, and so a tile can be twice as large.

A run is what the tensor cores sum before the threads touch the accumulators: a group, or else a stage. With mma.sync,
ptxas interleaves the widening with the products. wgmma multiplies a chunk while the next is widened, and where scaling
takes long, two consumers start their runs in strict turns, so that one multiplies while the other scales. Otherwise
they would soon both multiply at once, and both scale at once. At the start of a tile the second consumer passes the
turn to the first, and after the tile's last run it passes none.
"""

import dataclasses
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, named_barriers, pipeline
from jax_kernels.kernels.gemm.loops import plain
from jax_kernels.kernels.gemm.parts import Accumulators, LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.ptx import ceil_div
from jax_kernels.kernels.quantized import scales
from jax_kernels.kernels.quantized.fragments import Fragments, mantissa, widen_chunk
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits

# For each strip, a number for each of the thread's two rows, or none.
RowFactors = list[list[Float32]]


def _load_scales(traits: QuantizedTraits, stage: Uint32, k: int, is_wanted: bool) -> RowFactors:
    """The scales of the group that holds a position within a stage."""
    group = k * traits.groups_per_stage // TILE_K
    return [scales.load_weight_scales(traits, stage, group, i) if is_wanted else [] for i in range(traits.strips)]


def _load_units(traits: QuantizedTraits, stage: Uint32, k: int) -> RowFactors:
    """The units that the total is kept in while a group is summed, if the kernel rescales."""
    return [list(map(mantissa, strip)) for strip in _load_scales(traits, stage, k, traits.rescales)]


def _apply_scales(total: Accumulators, factors: RowFactors) -> Accumulators:
    strips = zip(total, factors, strict=True)
    return [
        [x * row_scales[i // 2 % 2] if row_scales else x for i, x in enumerate(strip)] for strip, row_scales in strips
    ]


def _ratios(old: RowFactors, new: RowFactors) -> RowFactors:
    """The factors that bring a total from some units to others."""
    return [
        [ptx.compute("div.approx.ftz.f32 $0, $1, $2;", Float32, *pair) for pair in zip(*strips, strict=True)]
        for strips in zip(old, new, strict=True)
    ]


def _add_scaled_group(total: Accumulators, terms: Accumulators, factors: RowFactors) -> Accumulators:
    strips = zip(total, terms, factors, strict=True)
    return [
        [scales.add_scaled(x, new[i], row_scales[i // 2 % 2 :][:1]) for i, x in enumerate(old)]
        for old, new, row_scales in strips
    ]


def _await_turn(traits: QuantizedTraits, consumer: Uint32) -> None:
    if traits.consumers_alternate:
        ptx.asm("bar.sync $0, 256;", [], named_barriers.MAIN_LOOP_TURN + consumer)


def _pass_turn(traits: QuantizedTraits, consumer: Uint32, when: Boolean | None = None) -> None:
    if traits.consumers_alternate:
        ptx.predicated("bar.arrive $0, 256;", when, named_barriers.MAIN_LOOP_TURN + (consumer ^ 1))


class _LoopState(NamedTuple):
    total: Accumulators
    units: RowFactors  # those of the total
    group_sums: Accumulators  # the second set of accumulators, or none if the sums are not promoted
    fragments: Fragments  # with wgmma, the next chunk, which is already widened


def _step(traits: QuantizedTraits, start: _LoopState, state: PipelineState, has_more: Boolean) -> _LoopState:
    """Multiplies one stage chunk by chunk, and widens the first chunk of the next stage.

    A tile's last step, where `has_more` is false, has no next stage, and widens its own first chunk again.
    """
    (total, units, _, fragments), stage, run = start, state.stage, traits.run_length
    sums, consumer = start.group_sums or total, pipeline.consumer_warp() // 4
    mma = arch.hardware(traits).mma
    advanced = pipeline.advance(traits, state, traits.split_steps)
    next_state = PipelineState(*(ptx.select(has_more, *pair) for pair in zip(advanced, state, strict=True)))
    for first in range(0, TILE_K, traits.chunk_k):
        end = first + traits.chunk_k
        if first % run == 0:
            _await_turn(traits, consumer)
        sums = mma.start_from_registers(traits, sums, fragments, stage, first, not traits.promotes or first % run > 0)
        if end % run == 0:
            _pass_turn(traits, consumer, (has_more | (consumer == 0)) if end == TILE_K else None)
        factors = _load_scales(traits, stage, first, traits.scales_groups and end % run == 0)
        if first % run:
            mma.wait(1)
        if end == TILE_K:
            pipeline.wait_until_full(traits, next_state)
        next_chunk = next_state.stage if end == TILE_K else stage, end % TILE_K
        fragments = widen_chunk(traits, *next_chunk)
        if end % run == 0:
            old_units, units = units, _load_units(traits, *next_chunk)
            ratios = [ptx.opaque(strip) if strip else [] for strip in _ratios(old_units, units)]
            if run == TILE_K:
                # This wait passes at once. Without its branch, ptxas would wait for wgmma before it widens.
                pipeline.wait_until_full(traits, state)
            mma.wait(0)
            sums = _apply_scales([ptx.opaque(strip) for strip in sums], ratios)
            sums = [ptx.opaque(strip) for strip in sums] if traits.rescales else sums
            total = _add_scaled_group(total, sums, factors) if traits.promotes else sums
    pipeline.release_after_loads(traits, stage)
    return _LoopState(total, units, sums if traits.promotes else [], fragments)


def _synchronous_step(traits: QuantizedTraits, start: _LoopState, state: PipelineState) -> _LoopState:
    """Waits for a stage, multiplies it chunk by chunk, and releases it."""
    (total, units, *_), stage, run, mma = start, state.stage, traits.run_length, arch.hardware(traits).mma
    pipeline.wait_until_full(traits, state)
    for first in range(0, TILE_K, traits.chunk_k):
        if first % run == 0:
            old_units, units = units, _load_units(traits, stage, first)
            sums = _apply_scales(total, _ratios(old_units, units))
        accumulate = not traits.promotes or first % run > 0
        sums = mma.start_from_registers(traits, sums, widen_chunk(traits, stage, first), stage, first, accumulate)
        if (first + traits.chunk_k) % run == 0:
            factors = _load_scales(traits, stage, first, traits.scales_groups)
            total = _add_scaled_group(total, sums, factors) if traits.promotes else sums
    pipeline.release_after_loads(traits, stage)
    return _LoopState(total, units, [], [])


@dataclasses.dataclass(frozen=True)
class DequantizingLoop(MainLoop):
    """Widens the weights in registers as it multiplies them. Every consumer must have a step in every tile."""

    traits: QuantizedTraits

    @cute.jit
    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        traits, steps = self.traits, tile.steps
        if const_expr(traits.split_steps > 1):
            state = pipeline.skip(traits, state, consumer // traits.tile_consumers)
            steps = ceil_div(steps - consumer // traits.tile_consumers, traits.split_steps)
        _pass_turn(traits, consumer, consumer == 1)
        pipeline.wait_until_full(traits, state)
        row_scales = _load_scales(traits, state.stage, 0, traits.has_row_scales)
        loop_state = _LoopState(plain.zeros(traits), _load_units(traits, state.stage, 0), [], [])
        if const_expr(traits.uses_wgmma):
            group_sums = plain.zeros(traits) if const_expr(traits.promotes) else []
            loop_state = _LoopState(loop_state.total, loop_state.units, group_sums, widen_chunk(traits, state.stage, 0))
            for step in cutlass.range(Int32(steps), unroll=1):
                loop_state = _step(traits, loop_state, state, Uint32(step) + 1 < steps)
                state = pipeline.advance(traits, state, traits.split_steps)
        else:
            for _ in cutlass.range(Int32(steps), unroll=1):
                loop_state = _synchronous_step(traits, loop_state, state)
                state = pipeline.advance(traits, state, traits.split_steps)
        return LoopResult(_apply_scales(_apply_scales(loop_state.total, loop_state.units), row_scales), state, [])
