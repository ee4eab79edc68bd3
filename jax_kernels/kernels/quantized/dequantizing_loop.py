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
from jax_kernels.kernels.gemm import output, pipeline
from jax_kernels.kernels.gemm.loops.plain import cleared
from jax_kernels.kernels.gemm.parts import Accumulators, Cursor, MainLoop, Multiplied, Tile
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES
from jax_kernels.kernels.gemm.schedulers.dense import ceil_div
from jax_kernels.kernels.gemm.sm90 import instructions
from jax_kernels.kernels.quantized import scales, widening
from jax_kernels.kernels.quantized.operands import strip_of
from jax_kernels.kernels.quantized.planning.traits import TILE_K, Quantizing

# For each strip, a chunk's words in the order that wgmma takes them: for every 8 along K, a pair of each of two rows.
Fragments = list[list[Uint32]]


def _matrices(address: Uint32, count: int, how: str = "") -> list[Uint32]:
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{how}.shared.b16 {ptx.registers(0, count)}, [${count}];"
    return ptx.asm(text, [Uint32] * count, address)


def _pairs(v: Quantizing, strip: Uint32, first: int) -> list[Uint32]:
    """A chunk of this warp's rows, which begins `first` entries into the stage. They still have their excess."""
    lane, warp, kinds = ptx.lane(), pipeline.consumer_warp() % 4, (v.b_dtype, v.a_dtype)
    if v.b_row_bytes < ROW_BYTES:
        words = _matrices(
            output.swizzled_half(strip, warp * 16 + lane % 16, first // 2 + lane // 16 * 16), v.chunk // 16
        )
        upper, lower = ([x for word in words[half::2] for x in widening.from_nibbles(word, *kinds)] for half in (0, 1))
        return [x for both in zip(upper, lower, strict=True) for x in both]
    if not v.b_k_major:
        starts = (output.swizzled_half(strip + 64 * k, lane, warp * 16) for k in range(first, first + v.chunk, 32))
        words = [x for start in starts for x in _matrices(start, 4, ".trans")]
        return [widening.from_bytes(word, *kinds, places) for word in words for places in ((0, 2), (1, 3))]
    rows = [output.swizzled(strip, warp * 16 + lane // 4, k + lane % 4 * 2) for k in range(first, first + v.chunk, 16)]
    places = [row + k + half * 8 * ROW_BYTES for row in rows for k in (0, 8) for half in (0, 1)]
    return [widening.from_bytes(word, *kinds) for word in [ptx.load("shared", place, bits=16) for place in places]]


def _widened(v: Quantizing, stage: Uint32, first: int) -> Fragments:
    found = []
    for strip in range(v.strips):
        pairs = _pairs(v, strip_of(v, stage, strip), first)
        if v.zero_points_dtype:
            zero_points = scales.of_weights(v, stage, first * v.groups // TILE_K, strip, word=1)
            for selector in (0x1010, 0x3232):
                terms = [widening.permuted(word, selector) for word in zero_points]
                pairs = [widening.minus(v.a_dtype, x, terms[i % 2]) for i, x in enumerate(pairs)]
        else:
            pairs = [widening.without_excess(x, v.b_dtype, v.a_dtype) for x in pairs]
        found.append(instructions.settle(pairs))
    return found


def _start_chunk(
    v: Quantizing, held: Accumulators, ready: Fragments, stage: Uint32, first: int, add: bool
) -> Accumulators:
    instructions.wgmma_fence()
    for i, k in enumerate(range(first, first + v.chunk, 16)):
        b = instructions.descriptor(pipeline.a_tile(v, stage) + k // 64 * v.tile_m * ROW_BYTES, True, k % 64 // 16)
        pairs = zip(held, ready, strict=True)
        held = [instructions.wgmma_from_registers(own, a[4 * i :][:4], b, add or i > 0, v.a_dtype) for own, a in pairs]
    instructions.wgmma_commit()
    return held


def _scales(v: Quantizing, stage: Uint32, group: int, is_wanted: bool) -> list[list[Float32]]:
    return [scales.of_weights(v, stage, group, strip) if is_wanted else [] for strip in range(v.strips)]


def _await_turn(v: Quantizing, consumer: Uint32) -> None:
    if v.alternates:
        ptx.asm("bar.sync $0, 256;", [], pipeline.TURN_BARRIERS + consumer)


def _pass_turn(v: Quantizing, consumer: Uint32, when: Boolean | None = None) -> None:
    if v.alternates:
        ptx.guarded("bar.arrive $0, 256;", when, pipeline.TURN_BARRIERS + (consumer ^ 1))


class _Held(NamedTuple):
    total: Accumulators
    group: Accumulators  # the second set, if there is one
    ready: Fragments


def _step(v: Quantizing, start: _Held, cursor: Cursor, has_more: Boolean) -> _Held:
    """A tile's last step has no stage to look ahead to, and widens a chunk of its own again."""
    (total, _, ready), stage, size = start, cursor.stage, TILE_K // v.groups
    held, consumer = start.group or total, pipeline.consumer_warp() // 4
    coming = Cursor(
        *(
            ptx.select(has_more, *both)
            for both in zip(pipeline.following(v, cursor, v.split_steps), cursor, strict=True)
        )
    )
    for first in range(0, TILE_K, v.chunk):
        end = first + v.chunk
        if first % size == 0:
            _await_turn(v, consumer)
        held = _start_chunk(v, held, ready, stage, first, add=not v.promotes or first % size > 0)
        if end % size == 0:
            _pass_turn(v, consumer, (has_more | (consumer == 0)) if end == TILE_K else None)
        factors = _scales(v, stage, first // size, bool(v.group) and end % size == 0)
        if first % size:
            instructions.wgmma_wait(1)
        if end == TILE_K:
            instructions.barrier_wait(pipeline.full(v, coming.stage), coming.parity)
        ready = _widened(v, coming.stage if end == TILE_K else stage, end % TILE_K)
        if end % size == 0:
            if v.groups == 1:  # This passes at once. Without a branch here, ptxas would wait before it widens.
                instructions.barrier_wait(pipeline.full(v, stage), cursor.parity)
            instructions.wgmma_wait(0)
            held = [instructions.settle(strip) for strip in held]
            total = _with_terms(total, held, factors) if v.promotes else held
    pipeline.release_after_loads(v, stage)
    return _Held(total, held if v.promotes else [], ready)


def _with_terms(total: Accumulators, terms: Accumulators, factors: list[list[Float32]]) -> Accumulators:
    strips = zip(total, terms, factors, strict=True)
    return [[scales.plus_term(x, new[i], own[i // 2 % 2 :][:1]) for i, x in enumerate(old)] for old, new, own in strips]


def _scaled(total: Accumulators, factors: list[list[Float32]]) -> Accumulators:
    strips = zip(total, factors, strict=True)
    return [[x * own[i // 2 % 2] if own else x for i, x in enumerate(strip)] for strip, own in strips]


@dataclasses.dataclass(frozen=True)
class Widening(MainLoop):
    """Every consumer must have a step in every tile."""

    v: Quantizing

    @cute.jit
    def multiply(self, cursor: Cursor, tile: Tile, consumer: Uint32) -> Multiplied:
        v, steps = self.v, tile.steps
        if const_expr(v.split_steps > 1):
            cursor = pipeline.skip(v, cursor, consumer // v.sharers)
            steps = ceil_div(steps - consumer // v.sharers, v.split_steps)
        _pass_turn(v, consumer, consumer == 1)
        instructions.barrier_wait(pipeline.full(v, cursor.stage), cursor.parity)
        constant = _scales(v, cursor.stage, 0, v.has_helper and not v.group)
        held = _Held(cleared(v, True), cleared(v, True)[: v.strips * v.promotes], _widened(v, cursor.stage, 0))
        for step in cutlass.range(Int32(steps), unroll=1):
            held = _step(v, held, cursor, Uint32(step) + 1 < steps)
            cursor = pipeline.following(v, cursor, v.split_steps)
        return Multiplied(_scaled(held.total, constant), cursor, [])
