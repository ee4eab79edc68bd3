"""Main loops in which wgmma reads both operands from shared memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Accumulators, LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, GemmTraits
from jax_kernels.kernels.gemm.sm90 import instructions

# From what has been observed so far and a full stage, what has been observed then.
Observer = Callable[[list[Any], Uint32], list[Any]]


def _wgmma(
    traits: GemmTraits, held: list[Float32], stage: Uint32, strip: Uint32, step: int, add: Boolean
) -> list[Float32]:
    order = -1 if traits.swapped else 1
    left, right = [pipeline.a_tile(traits, stage), pipeline.b_tile(traits, stage)][::order]
    dtypes, k_major = [traits.a_dtype, traits.b_dtype][::order], [traits.a_k_major, traits.b_k_major][::order]
    a = instructions.descriptor(left + strip * instructions.BOX_BYTES, k_major[0], step)
    return instructions.wgmma(held, a, instructions.descriptor(right, k_major[1], step), add, dtypes, k_major)


def start_stage(
    traits: GemmTraits, held: Accumulators, stage: Uint32, strips: list[Uint32], add: Boolean
) -> Accumulators:
    instructions.wgmma_fence()
    for step in range(4):
        held = [_wgmma(traits, own, stage, strip, step, add) for own, strip in zip(held, strips, strict=True)]
        add = Boolean(True)
    instructions.wgmma_commit()
    return held


def cleared(traits: GemmTraits, needs_zeros: bool) -> Accumulators:
    count = traits.accumulators
    return [[Float32(0)] * count if needs_zeros else instructions.unset(count) for _ in range(traits.strips)]


def _ignore(observed: list[Any], stage: Uint32) -> list[Any]:
    return observed


def _next_stage(
    traits: GemmTraits, start: LoopResult, previous: Uint32, consumer: Uint32, add: Boolean, observe: Observer
) -> LoopResult:
    """One stage's wgmmas stay in flight while the next one's start, so each stage is released one step late."""
    held, state, observed = start
    instructions.barrier_wait(pipeline.full(traits, state.stage), state.phase)
    held = start_stage(
        traits, held, state.stage, [pipeline.strip(traits, consumer, i) for i in range(traits.strips)], add
    )
    instructions.wgmma_wait(1)
    pipeline.release(traits, previous, add)
    return LoopResult(held, pipeline.following(traits, state), observe(observed, state.stage))


@cute.jit
def _chain(
    traits: GemmTraits,
    start: LoopResult,
    steps: Uint32,
    consumer: Uint32,
    ends: Boolean,
    observe: Observer = _ignore,
    peels: bool = False,
) -> LoopResult:
    """Sums `steps` stages within the tensor cores, overwriting the accumulators. `ends` says if the tile ends here."""
    step, previous = Uint32(peels), start.state.stage
    held, state, observed = start
    if const_expr(peels):
        held, state, observed = _next_stage(traits, start, previous, consumer, Boolean(False), observe)
    while step < steps:
        stage, add = state.stage, (step > 0) | peels
        held, state, observed = _next_stage(traits, LoopResult(held, state, observed), previous, consumer, add, observe)
        previous = stage
        step += 1
    if const_expr(traits.pingpong):
        instructions.barrier_arrive(pipeline.turn(traits, consumer ^ 1), ends & (ptx.lane() == 0))
    instructions.wgmma_wait(0)
    pipeline.release(traits, previous, steps > 0)
    return LoopResult([instructions.settle(strip) for strip in held], state, observed)


def _added(total: Accumulators, part: Accumulators) -> Accumulators:
    return [[a + b for a, b in zip(old, new, strict=True)] for old, new in zip(total, part, strict=True)]


@dataclasses.dataclass(frozen=True)
class PlainLoop(MainLoop):
    """The tensor cores sum all of K, so the order of summing is the same in every tiling that does not split K."""

    # Whether the accumulators start as zeros, as they must where a tile may have no steps at all. Otherwise they are
    # undefined, and ptxas then keeps their registers from the epilogue.
    from_zeros: bool = False
    # Where every tile has a step, its first may stand before the loop. That frees those registers too, without the
    # time that zeroing them takes.
    peels: bool = False

    def observer(self, tile: Tile) -> tuple[list[Any], Observer]:
        """For a subclass that reads each stage while wgmma does: what it starts from, and its step."""
        return [], _ignore

    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        return self.alongside(state, tile, consumer, *self.observer(tile))

    def alongside(
        self, state: PipelineState, tile: Tile, consumer: Uint32, observed: list[Any], observe: Observer
    ) -> LoopResult:
        """The same, with other work after the start of each step."""
        start = LoopResult(cleared(self.traits, self.from_zeros), state, observed)
        return _chain(self.traits, start, tile.steps, consumer, Boolean(True), observe, self.peels)


@dataclasses.dataclass(frozen=True)
class PromotingLoop(MainLoop):
    """The tensor cores sum `length` stages at a time, and those sums are added up in a second set of accumulators."""

    length: int

    @cute.jit
    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        total, steps = cleared(self.traits, True), tile.steps
        while steps > 0:
            length = ptx.smaller(steps, Uint32(self.length))
            part = _chain(
                self.traits, LoopResult(cleared(self.traits, False), state, []), length, consumer, length == steps
            )
            total, state = _added(total, part.accumulators), part.state
            steps -= length
        return LoopResult(total, state, [])


def accurate_for(traits: GemmTraits, out_dtype: str, *, peels: bool = False) -> MainLoop:
    """The fastest main loop whose error does not show in a result of this type.

    The tensor cores truncate as they add, and keep only some 14 bits for fp8. With 16-bit operands that shows only in
    a float32 result, which gets short chains if there are registers for them.
    """
    is_wide = out_dtype == "float32"
    if ITEM_BYTES[traits.a_dtype] == 1:
        return PromotingLoop(traits, 1 if is_wide else 4)
    return (
        PromotingLoop(traits, 4)
        if is_wide and traits.holds(2)
        else PlainLoop(traits, traits.split_k > 1, peels and traits.split_k == 1)
    )
