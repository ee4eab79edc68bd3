"""The main loop for narrow weights beside 16-bit activations. The tiling is swapped, so the weights are wgmma's rows.

A warp reads its 16 rows of a stage in chunks along K, and widens each chunk in registers while wgmma multiplies the one
before it. The widened values are exact, and are never scaled: each group of them is summed in accumulators of its own,
which are scaled in float32 and added to the total. Scales that do not vary along K are applied once, at the end.

Where scaling takes long, two consumers start their groups in strict turns, so that one multiplies while the other
scales. Left to themselves they would fall into step. The second passes the first turn, and keeps the last.
"""

import dataclasses
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, named_barriers, pipeline
from jax_kernels.kernels.gemm.loops import plain
from jax_kernels.kernels.gemm.parts import Accumulators, LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES
from jax_kernels.kernels.gemm.swizzle import swizzled, swizzled_64
from jax_kernels.kernels.ptx import ceil_div, sm80
from jax_kernels.kernels.quantized import scales, widening
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits

# For each strip, a chunk's words in the order that wgmma takes them: for every 8 along K, a pair of each of two rows.
Fragments = list[list[Uint32]]


def _strip_address(traits: QuantizedTraits, stage: Uint32, index: int) -> Uint32:
    """The address of the weights for this consumer's `index`-th strip."""
    strip = pipeline.strip_in_tile(traits, pipeline.consumer_warp() // 4, index)
    return pipeline.b_tile(traits, stage) + strip * (64 * traits.b_row_bytes)


def _pairs(traits: QuantizedTraits, strip: Uint32, first: int) -> list[Uint32]:
    """A chunk of this warp's rows, which begins `first` entries into the stage. They still have their excess."""
    lane, warp, kinds = ptx.lane(), pipeline.consumer_warp() % 4, (traits.b_dtype, traits.a_dtype)
    if traits.b_row_bytes < ROW_BYTES:
        words = sm80.ldmatrix(
            swizzled_64(strip, warp * 16 + lane % 16, first // 2 + lane // 16 * 16), traits.chunk // 16
        )
        upper, lower = ([x for word in words[half::2] for x in widening.from_nibbles(word, *kinds)] for half in (0, 1))
        return [x for both in zip(upper, lower, strict=True) for x in both]
    if not traits.b_k_major:
        starts = (swizzled_64(strip + 64 * k, lane, warp * 16) for k in range(first, first + traits.chunk, 32))
        words = [x for start in starts for x in sm80.ldmatrix(start, 4, transposed=True)]
        return [widening.from_bytes(word, *kinds, places) for word in words for places in ((0, 2), (1, 3))]
    rows = [swizzled(strip, warp * 16 + lane // 4, k + lane % 4 * 2) for k in range(first, first + traits.chunk, 16)]
    places = [row + k + half * 8 * ROW_BYTES for row in rows for k in (0, 8) for half in (0, 1)]
    return [widening.from_bytes(word, *kinds) for word in [ptx.load("shared", place, bits=16) for place in places]]


def _widened(traits: QuantizedTraits, stage: Uint32, first: int) -> Fragments:
    found = []
    for strip in range(traits.strips):
        pairs = _pairs(traits, _strip_address(traits, stage, strip), first)
        if traits.zero_points_dtype:
            zero_points = scales.of_weights(traits, stage, first * traits.groups // TILE_K, strip, word=1)
            for selector in (0x1010, 0x3232):
                terms = [widening.permuted(word, selector) for word in zero_points]
                pairs = [widening.minus(traits.a_dtype, x, terms[i % 2]) for i, x in enumerate(pairs)]
        else:
            pairs = [widening.without_excess(x, traits.b_dtype, traits.a_dtype) for x in pairs]
        found.append(ptx.opaque(pairs))
    return found


def _scales(traits: QuantizedTraits, stage: Uint32, group: int, is_wanted: bool) -> list[list[Float32]]:
    return [scales.of_weights(traits, stage, group, strip) if is_wanted else [] for strip in range(traits.strips)]


def _await_turn(traits: QuantizedTraits, consumer: Uint32) -> None:
    if traits.alternates:
        ptx.asm("bar.sync $0, 256;", [], named_barriers.MAIN_LOOP_TURN + consumer)


def _pass_turn(traits: QuantizedTraits, consumer: Uint32, when: Boolean | None = None) -> None:
    if traits.alternates:
        ptx.guarded("bar.arrive $0, 256;", when, named_barriers.MAIN_LOOP_TURN + (consumer ^ 1))


class _Held(NamedTuple):
    total: Accumulators
    group: Accumulators  # the second set, if there is one
    ready: Fragments


def _step(traits: QuantizedTraits, start: _Held, state: PipelineState, has_more: Boolean) -> _Held:
    """A tile's last step has no stage to look ahead to, and widens a chunk of its own again."""
    (total, _, ready), stage, size = start, state.stage, TILE_K // traits.groups
    held, consumer = start.group or total, pipeline.consumer_warp() // 4
    mma = arch.hardware(traits).mma
    coming = PipelineState(
        *(
            ptx.select(has_more, *both)
            for both in zip(pipeline.advance(traits, state, traits.split_steps), state, strict=True)
        )
    )
    for first in range(0, TILE_K, traits.chunk):
        end = first + traits.chunk
        if first % size == 0:
            _await_turn(traits, consumer)
        held = mma.start_from_registers(
            traits, held, ready, stage, first, accumulate=not traits.promotes or first % size > 0
        )
        if end % size == 0:
            _pass_turn(traits, consumer, (has_more | (consumer == 0)) if end == TILE_K else None)
        factors = _scales(traits, stage, first // size, bool(traits.group) and end % size == 0)
        if first % size:
            mma.wait(1)
        if end == TILE_K:
            pipeline.wait_until_full(traits, coming)
        ready = _widened(traits, coming.stage if end == TILE_K else stage, end % TILE_K)
        if end % size == 0:
            if traits.groups == 1:  # This passes at once. Without a branch here, ptxas would wait before it widens.
                pipeline.wait_until_full(traits, state)
            mma.wait(0)
            held = [ptx.opaque(strip) for strip in held]
            total = _with_terms(total, held, factors) if traits.promotes else held
    pipeline.release_after_loads(traits, stage)
    return _Held(total, held if traits.promotes else [], ready)


def _with_terms(total: Accumulators, terms: Accumulators, factors: list[list[Float32]]) -> Accumulators:
    strips = zip(total, terms, factors, strict=True)
    return [[scales.plus_term(x, new[i], own[i // 2 % 2 :][:1]) for i, x in enumerate(old)] for old, new, own in strips]


def _scaled(total: Accumulators, factors: list[list[Float32]]) -> Accumulators:
    strips = zip(total, factors, strict=True)
    return [[x * own[i // 2 % 2] if own else x for i, x in enumerate(strip)] for strip, own in strips]


@dataclasses.dataclass(frozen=True)
class DequantizingLoop(MainLoop):
    """Every consumer must have a step in every tile."""

    traits: QuantizedTraits

    @cute.jit
    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        traits, steps = self.traits, tile.steps
        if const_expr(traits.split_steps > 1):
            state = pipeline.skip(traits, state, consumer // traits.tile_consumers)
            steps = ceil_div(steps - consumer // traits.tile_consumers, traits.split_steps)
        _pass_turn(traits, consumer, consumer == 1)
        pipeline.wait_until_full(traits, state)
        constant = _scales(traits, state.stage, 0, traits.has_helper and not traits.group)
        held = _Held(
            plain.zeros(traits),
            plain.zeros(traits)[: traits.strips * traits.promotes],
            _widened(traits, state.stage, 0),
        )
        for step in cutlass.range(Int32(steps), unroll=1):
            held = _step(traits, held, state, Uint32(step) + 1 < steps)
            state = pipeline.advance(traits, state, traits.split_steps)
        return LoopResult(_scaled(held.total, constant), state, [])
