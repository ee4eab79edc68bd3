"""The main loop for weights of 8 or 4 bits and 16-bit activations. The tiling is swapped: weights are the MMA's rows.

A warp reads its 16 rows of a stage in chunks along K, and widens each chunk in registers. The widened values are exact,
but for NF4's, which are rounded once, and they are never scaled. Instead, each group along K that shares a scale is
summed in a second set of accumulators, which is scaled in float32 and added to the total. Scales that do not vary along
K are applied once, at the end.

With mma.sync, ptxas interleaves the widening with the products. wgmma multiplies a chunk while the next is widened, and
where scaling takes long, two consumers start their groups in strict turns, so that one multiplies while the other
scales. Otherwise they would soon both multiply at once, and both scale at once. At the start of a tile the second
consumer passes the turn to the first, and after the tile's last group it passes none.
"""

import dataclasses
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute

from jax_kernels.kernels import ptx, widening
from jax_kernels.kernels.gemm import arch, named_barriers, pipeline
from jax_kernels.kernels.gemm.loops import plain
from jax_kernels.kernels.gemm.parts import Accumulators, LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES
from jax_kernels.kernels.gemm.swizzle import swizzled, swizzled_64
from jax_kernels.kernels.ptx import ceil_div, sm80
from jax_kernels.kernels.quantized import scales
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits

# For each strip, a chunk's words in the order that the MMA takes them. For every 8 entries along K, there is a pair of
# 16-bit numbers from each of the thread's two rows.
Fragments = list[list[Uint32]]


def _strip_address(traits: QuantizedTraits, stage: Uint32, index: int) -> Uint32:
    """The address of the weights for this consumer's `index`-th strip."""
    strip = pipeline.strip_in_tile(traits, pipeline.consumer_warp() // 4, index)
    return pipeline.b_tile(traits, stage) + strip * (64 * traits.b_row_bytes)


def _weights_row(traits: QuantizedTraits, stage: Uint32, strip: int, warp_row: Uint32) -> tuple[Uint32, Uint32]:
    """Finds one of this warp's 16 rows in a strip, as the address of some swizzled rows and its number among them."""
    if traits.is_interleaved:
        return pipeline.b_tile(traits, stage), scales.interleaved_row(traits, strip, warp_row)
    return _strip_address(traits, stage, strip), pipeline.consumer_warp() % 4 * 16 + warp_row


def _load_pairs(traits: QuantizedTraits, stage: Uint32, strip: int, first: int) -> list[Uint32]:
    """Loads and widens a chunk of this warp's rows, which begins `first` entries into the stage.

    The numbers are still too large by `widening.excess`.
    """
    lane, dtypes = ptx.lane(), (traits.b_dtype, traits.a_dtype)
    if traits.b_row_bytes < ROW_BYTES:  # A word serves 32 entries along K, so a chunk of 16 takes half of its pairs.
        address = swizzled_64(*_weights_row(traits, stage, strip, lane % 16), first // 32 * 16 + lane // 16 * 16)
        words = sm80.ldmatrix(address, max(2, traits.chunk_k // 16))
        upper, lower = ([x for word in words[half::2] for x in widening.from_nibbles(word, *dtypes)] for half in (0, 1))
        return [x for pair in zip(upper, lower, strict=True) for x in pair][first % 32 // 4 :][: traits.chunk_k // 4]
    if not traits.b_k_major:
        address, warp = _strip_address(traits, stage, strip), pipeline.consumer_warp() % 4
        starts = (swizzled_64(address + 64 * k, lane, warp * 16) for k in range(first, first + traits.chunk_k, 32))
        words = [x for start in starts for x in sm80.ldmatrix(start, 4, transposed=True)]
        return [widening.from_bytes(word, *dtypes, positions) for word in words for positions in ((0, 2), (1, 3))]
    row, below = _weights_row(traits, stage, strip, lane // 4), (16 if traits.is_interleaved else 8) * ROW_BYTES
    starts = (swizzled(*row, k + lane % 4 * 2) for k in range(first, first + traits.chunk_k, 16))
    addresses = [start + k + half * below for start in starts for k in (0, 8) for half in (0, 1)]
    return [
        widening.from_bytes(word, *dtypes) for word in [ptx.load("shared", address, bits=16) for address in addresses]
    ]


def _widen_chunk(traits: QuantizedTraits, stage: Uint32, first: int) -> Fragments:
    """The exact fragments of the chunk that begins `first` entries into a stage, less any zero points."""
    fragments = []
    for strip in range(traits.strips):
        pairs = _load_pairs(traits, stage, strip, first)
        if traits.zero_points_dtype:
            zero_points = scales.load_weight_scales(
                traits, stage, first * traits.groups_per_stage // TILE_K, strip, word=1
            )
            for selector in (0x1010, 0x3232):
                terms = [widening.permuted(word, selector) for word in zero_points]
                pairs = [widening.minus(traits.a_dtype, x, terms[i % 2]) for i, x in enumerate(pairs)]
        else:
            pairs = [widening.without_excess(x, traits.b_dtype, traits.a_dtype) for x in pairs]
        fragments.append(ptx.opaque(pairs) if traits.is_asynchronous else pairs)
    return fragments


def _load_scales(traits: QuantizedTraits, stage: Uint32, group: int, is_wanted: bool) -> list[list[Float32]]:
    return [
        scales.load_weight_scales(traits, stage, group, strip) if is_wanted else [] for strip in range(traits.strips)
    ]


def _await_turn(traits: QuantizedTraits, consumer: Uint32) -> None:
    if traits.consumers_alternate:
        ptx.asm("bar.sync $0, 256;", [], named_barriers.MAIN_LOOP_TURN + consumer)


def _pass_turn(traits: QuantizedTraits, consumer: Uint32, when: Boolean | None = None) -> None:
    if traits.consumers_alternate:
        ptx.predicated("bar.arrive $0, 256;", when, named_barriers.MAIN_LOOP_TURN + (consumer ^ 1))


class _LoopState(NamedTuple):
    total: Accumulators
    group_sums: Accumulators  # the second set of accumulators, or none if the sums are not promoted
    fragments: Fragments  # the next chunk, which is already widened


def _step(traits: QuantizedTraits, start: _LoopState, state: PipelineState, has_more: Boolean) -> _LoopState:
    """Multiplies one stage chunk by chunk, and widens the first chunk of the next stage.

    A tile's last step, where `has_more` is false, has no next stage, and widens its own first chunk again.
    """
    (total, _, fragments), stage, group_length = start, state.stage, TILE_K // traits.groups_per_stage
    sums, consumer = start.group_sums or total, pipeline.consumer_warp() // 4
    mma = arch.hardware(traits).mma
    next_state = PipelineState(
        *(
            ptx.select(has_more, *pair)
            for pair in zip(pipeline.advance(traits, state, traits.split_steps), state, strict=True)
        )
    )
    for first in range(0, TILE_K, traits.chunk_k):
        end = first + traits.chunk_k
        if first % group_length == 0:
            _await_turn(traits, consumer)
        sums = mma.start_from_registers(
            traits, sums, fragments, stage, first, accumulate=not traits.promotes or first % group_length > 0
        )
        if end % group_length == 0:
            _pass_turn(traits, consumer, (has_more | (consumer == 0)) if end == TILE_K else None)
        factors = _load_scales(
            traits, stage, first // group_length, bool(traits.group_size) and end % group_length == 0
        )
        if first % group_length:
            mma.wait(1)
        if end == TILE_K:
            pipeline.wait_until_full(traits, next_state)
        fragments = _widen_chunk(traits, next_state.stage if end == TILE_K else stage, end % TILE_K)
        if end % group_length == 0:
            if traits.groups_per_stage == 1:
                # This wait passes at once. Without its branch, ptxas would wait for wgmma before it widens.
                pipeline.wait_until_full(traits, state)
            mma.wait(0)
            sums = [ptx.opaque(strip) for strip in sums]
            total = _add_scaled_group(total, sums, factors) if traits.promotes else sums
    pipeline.release_after_loads(traits, stage)
    return _LoopState(total, sums if traits.promotes else [], fragments)


def _synchronous_step(traits: QuantizedTraits, total: Accumulators, state: PipelineState) -> Accumulators:
    """Waits for a stage, multiplies it chunk by chunk, and releases it."""
    mma, stage, group_length, sums = arch.hardware(traits).mma, state.stage, TILE_K // traits.groups_per_stage, total
    pipeline.wait_until_full(traits, state)
    for first in range(0, TILE_K, traits.chunk_k):
        accumulate = not traits.promotes or first % group_length > 0
        sums = mma.start_from_registers(traits, sums, _widen_chunk(traits, stage, first), stage, first, accumulate)
        if (first + traits.chunk_k) % group_length == 0:
            factors = _load_scales(traits, stage, first // group_length, bool(traits.group_size))
            total = _add_scaled_group(total, sums, factors) if traits.promotes else sums
    pipeline.release_after_loads(traits, stage)
    return total


def _add_scaled_group(total: Accumulators, terms: Accumulators, factors: list[list[Float32]]) -> Accumulators:
    strips = zip(total, terms, factors, strict=True)
    return [
        [scales.add_scaled(x, new[i], row_scales[i // 2 % 2 :][:1]) for i, x in enumerate(old)]
        for old, new, row_scales in strips
    ]


def _apply_scales(total: Accumulators, factors: list[list[Float32]]) -> Accumulators:
    strips = zip(total, factors, strict=True)
    return [
        [x * row_scales[i // 2 % 2] if row_scales else x for i, x in enumerate(strip)] for strip, row_scales in strips
    ]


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
        final_scales = _load_scales(traits, state.stage, 0, traits.has_scales and not traits.group_size)
        total = plain.zeros(traits)
        if const_expr(traits.is_asynchronous):
            group_sums = plain.zeros(traits)[: traits.strips * traits.promotes]
            loop_state = _LoopState(total, group_sums, _widen_chunk(traits, state.stage, 0))
            for step in cutlass.range(Int32(steps), unroll=1):
                loop_state = _step(traits, loop_state, state, Uint32(step) + 1 < steps)
                state = pipeline.advance(traits, state, traits.split_steps)
            total = loop_state.total
        else:
            for _ in cutlass.range(Int32(steps), unroll=1):
                total = _synchronous_step(traits, total, state)
                state = pipeline.advance(traits, state, traits.split_steps)
        return LoopResult(_apply_scales(total, final_scales), state, [])
