"""The main loop in which both operands come from shared memory as they are, and the tensor cores sum all of K."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, pipeline
from jax_kernels.kernels.gemm.parts import Accumulators, LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits

# An observer does extra work beside the tensor cores in each step. It takes the values that it returned for the
# previous step and the number of the full stage, and returns the values for the next step.
Observer = Callable[[list[Any], Uint32], list[Any]]


class Observers(NamedTuple):
    before: Observer  # It runs before a stage is multiplied, and may rewrite it.
    after: Observer  # It runs once the stage's products have started.


def zeros(traits: GemmTraits) -> Accumulators:
    return [[Float32(0)] * traits.accumulators for _ in range(traits.strips)]


def uninitialized(traits: GemmTraits) -> Accumulators:
    return [arch.hardware(traits).mma.uninitialized(traits.accumulators) for _ in range(traits.strips)]


def _observe_nothing(observed: list[Any], stage: Uint32) -> list[Any]:
    return observed


_NO_OBSERVERS = Observers(_observe_nothing, _observe_nothing)


def _run(observer: Observer, observed: list[Any], stage: Uint32) -> list[Any]:
    """Hides a call of a field, which the compiler would take for a change to the tuple if it stood in a loop."""
    return observer(observed, stage)


def _next_stage(
    traits: GemmTraits, partial: LoopResult, previous: Uint32, consumer: Uint32, accumulate: Boolean, observe: Observers
) -> LoopResult:
    """Waits for the next stage, starts to multiply it, and releases the `previous` one.

    One stage's products stay in flight while the next one's start, so each stage is released one step late.
    """
    (accumulators, state, observed), mma = partial, arch.hardware(traits).mma
    pipeline.wait_until_full(traits, state)
    observed = observe.before(observed, state.stage)
    strips = pipeline.consumer_strips(traits, consumer)
    accumulators = mma.start_stage(traits, accumulators, state.stage, strips, accumulate)
    mma.wait(1)
    pipeline.release(traits, previous, accumulate)
    return LoopResult(accumulators, pipeline.advance(traits, state), observe.after(observed, state.stage))


@cute.jit
def _sum_asynchronously(
    traits: GemmTraits,
    start: LoopResult,
    steps: Uint32,
    consumer: Uint32,
    ends_tile: Boolean,
    observe: Observers,
    peels_first_step: bool,
) -> LoopResult:
    step, previous = Uint32(peels_first_step), start.state.stage
    accumulators, state, observed = start
    if const_expr(peels_first_step):
        accumulators, state, observed = _next_stage(traits, start, previous, consumer, Boolean(False), observe)
    while step < steps:
        stage, partial = state.stage, LoopResult(accumulators, state, observed)
        accumulators, state, observed = _next_stage(
            traits, partial, previous, consumer, (step > 0) | peels_first_step, observe
        )
        previous = stage
        step += 1
    if const_expr(traits.pingpong):
        pipeline.pass_turn(traits, consumer, ends_tile)
    arch.hardware(traits).mma.wait(0)
    pipeline.release(traits, previous, steps > 0)
    return LoopResult([ptx.opaque(strip) for strip in accumulators], state, observed)


def _add_stage(traits: GemmTraits, accumulators: Accumulators, stage: Uint32, consumer: Uint32) -> Accumulators:
    strips = pipeline.consumer_strips(traits, consumer)
    return arch.hardware(traits).mma.start_stage(traits, accumulators, stage, strips, True)


@cute.jit
def _sum_synchronously(
    traits: GemmTraits, start: LoopResult, steps: Uint32, consumer: Uint32, has_rows: Boolean, observe: Observers
) -> LoopResult:
    """Each warp multiplies by itself, so one that has no rows leaves the tensor cores to the others."""
    accumulators, state, observed = zeros(traits), start.state, start.observed
    for _ in cutlass.range(Int32(steps), unroll=1):
        pipeline.wait_until_full(traits, state)
        observed = _run(observe.before, observed, state.stage)
        if has_rows:
            accumulators = _add_stage(traits, accumulators, state.stage, consumer)
        observed = _run(observe.after, observed, state.stage)
        pipeline.release_after_loads(traits, state.stage)
        state = pipeline.advance(traits, state)
    return LoopResult(accumulators, state, observed)


def sum_stages(
    traits: GemmTraits,
    tile: Tile,
    start: LoopResult,
    steps: Uint32,
    consumer: Uint32,
    ends_tile: Boolean,
    observe: Observers = _NO_OBSERVERS,
    peels_first_step: bool = False,
) -> LoopResult:
    """Sums a tile's next `steps` stages within the tensor cores, and overwrites the accumulators with that sum."""
    if traits.is_asynchronous:
        return _sum_asynchronously(traits, start, steps, consumer, ends_tile, observe, peels_first_step)
    has_rows = Boolean(True)
    if not traits.swapped:
        first_row = pipeline.first_row(traits, 0)
        has_rows = (first_row < traits.tile_m) & (tile.row + first_row < tile.row_end)
    return _sum_synchronously(traits, start, steps, consumer, has_rows, observe)


@dataclasses.dataclass(frozen=True)
class PlainLoop(MainLoop):
    """Sums all of K within the tensor cores, in an order that is the same in every tiling that does not split K."""

    # Whether the accumulators start as zeros, as they must where a tile may have no steps at all. Otherwise they are
    # undefined, and ptxas then keeps their registers from the epilogue.
    from_zeros: bool = False
    # Whether a tile's first step is peeled off the loop, which needs every tile to have a step. That also frees the
    # accumulators' registers for the epilogue, without the time that zeroing them takes.
    peels_first_step: bool = False

    def observer(self, tile: Tile) -> tuple[list[Any], Observer]:
        """Gives an `Observer`'s first values and that observer. A subclass overrides it to read the stages too."""
        return [], _observe_nothing

    def rewriter(self) -> Observer:
        """Gives an `Observer` that runs before a stage is multiplied. It shares its values with the other."""
        return _observe_nothing

    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        return self.multiply_observing(state, tile, consumer, *self.observer(tile))

    def multiply_observing(
        self, state: PipelineState, tile: Tile, consumer: Uint32, observed: list[Any], observe: Observer
    ) -> LoopResult:
        """Multiplies a tile, and calls `observe` after the start of each step."""
        start = LoopResult(zeros(self.traits) if self.from_zeros else uninitialized(self.traits), state, observed)
        both = Observers(self.rewriter(), observe)
        return sum_stages(self.traits, tile, start, tile.steps, consumer, Boolean(True), both, self.peels_first_step)
