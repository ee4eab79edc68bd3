"""The GEMM kernel, which is persistent and warp-specialised. It runs the parts that parts.py describes.

The first warpgroup is the producer: one of its threads, or many if a loader needs them, has the loaders fill a ring of
stages in shared memory (pipeline.py). Up to four more warpgroups are the consumers, which run the main loop on those
stages with float32 accumulators in registers. Either the consumers share a tile's rows, or they take turns on whole
tiles (ping-pong), so that one's epilogue runs during the other's main loop. Where the tiles are too few to occupy the
GPU, several blocks or consumers split K (split_k.py). Each warp then runs the epilogue on its own rows.

The accumulators' rows come in strips of 64, and their columns in steps of 8. So where M fits those strips badly, a
swapped tiling computes the transpose of each tile, and its epilogue turns that around (epilogues/transposed.py).

Loaders give zeros past every edge and epilogues write nothing there, so any M, N and K work, and no value crosses from
one row to another. Sums are always formed in the same order.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Float32, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.gemm import arch, pipeline, split_k
from jax_kernels.kernels.gemm.loops.plain import PlainLoop
from jax_kernels.kernels.gemm.operands import Operand
from jax_kernels.kernels.gemm.parts import (
    DeferredEpilogue,
    Epilogue,
    Helper,
    Loader,
    MainLoop,
    Parts,
    PipelineState,
    Scheduler,
    Tile,
)
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits


class _Step(NamedTuple):
    """One step along K of a tile, and the stage that it goes into."""

    tile: Tile
    k: Uint32
    stage: Uint32


# Loaders, each with the values that its `locate` or `advance` gave for a step.
_Located = list[tuple[Loader, list[Any]]]


def _load(located: _Located, step: _Step) -> None:
    for loader, values in located:
        loader.load(step.tile, values, step.k, step.stage)


@cute.jit
def _open_stage(traits: GemmTraits, announces: bool, located: _Located, step: _Step) -> None:
    """Run by one thread: tells the stage's barrier how many bytes to wait for, and starts the single-thread copies."""
    size = sum([loader.counted_bytes(values) for loader, values in located])
    if const_expr(announces):
        if step.k == step.tile.first_k:
            pipeline.announce(traits, step.stage, step.tile)
    pipeline.expect_bytes(traits, step.stage, size, step.k == step.tile.first_k if const_expr(announces) else None)
    _load(_select_loaders(located, cooperative=False), step)


def _select_loaders(located: _Located, *, cooperative: bool) -> _Located:
    """The loaders that all threads of the producer run if `cooperative`, and otherwise those that one thread runs."""
    return [pair for pair in located if pair[0].is_cooperative == cooperative]


@cute.jit
def _fill_stage(traits: GemmTraits, announces: bool, located: _Located, step: _Step) -> None:
    if const_expr(traits.threads_read_tiles):  # One fence here orders all the consumers' loads before the copies.
        arch.hardware(traits).sync.fence_shared()
    if const_expr(len(_select_loaders(located, cooperative=True)) > 0):
        if ptx.warp() == 0:
            if pipeline.elect(traits):
                _open_stage(traits, announces, located, step)
        _load(_select_loaders(located, cooperative=True), step)
    else:
        _open_stage(traits, announces, located, step)


@cute.jit
def _produce(traits: GemmTraits, scheduler: Scheduler, a: Loader, b: Loader) -> None:
    state = PipelineState(Uint32(0), Uint32(1))  # A new barrier has finished phase 1, so the first stages are free.
    tile_id = ptx.block() // traits.cluster
    tiles = scheduler.count()
    a_history, b_history = a.first_history(), b.first_history()
    while tile_id < tiles:
        tile = scheduler.tile(tile_id)
        a_located, b_located = a.locate(tile, a_history), b.locate(tile, b_history)
        step = Uint32(0)
        while step < tile.steps:
            k = tile.first_k + step * traits.tile_k
            located, next_k = [(b, b_located), (a, a_located)], k + traits.tile_k
            a_located, b_located = a.advance(tile, a_located, next_k), b.advance(tile, b_located, next_k)
            pipeline.wait_until_empty(traits, state)
            _fill_stage(traits, scheduler.announces_tiles, located, _Step(tile, k, state.stage))
            state = pipeline.advance(traits, state)
            step += 1
        a_history, b_history = a.next_history(tile, a_located), b.next_history(tile, b_located)
        tile_id += ptx.blocks() // traits.cluster
    scheduler.finish()
    if const_expr(traits.multicast_blocks > 1):
        # The block must outlive its peers' last arrivals at its barriers.
        for _ in range_constexpr(traits.stages):
            pipeline.wait_until_empty(traits, state)
            state = pipeline.advance(traits, state)
    a.finish()
    b.finish()


@cute.jit
def _run_helper(traits: GemmTraits, scheduler: Scheduler, helper: Helper) -> None:
    state, tile_id, tiles = PipelineState(Uint32(0), Uint32(0)), ptx.block() // traits.cluster, scheduler.count()
    while tile_id < tiles:
        state = helper.supply(scheduler.tile(tile_id), state)
        tile_id += ptx.blocks() // traits.cluster


def _first_row(traits: GemmTraits, tile: Tile) -> Uint32:
    """The first row of the result that this warp owns."""
    return tile.row if traits.swapped else tile.row + pipeline.first_row(traits, 0)


@cute.jit
def _consume(traits: GemmTraits, scheduler: Scheduler, main_loop: MainLoop, epilogue: Epilogue) -> None:
    warp = pipeline.consumer_warp()
    consumer = warp // 4
    clusters = ptx.blocks() // traits.cluster
    tile_id = ptx.block() // traits.cluster
    tiles = scheduler.count()
    state = PipelineState(Uint32(0), Uint32(0))
    tiles_done = Uint32(0)
    if const_expr(traits.pingpong):  # All tiles have equal steps, so a consumer knows how many the other takes.
        state = pipeline.skip(traits, state, consumer * scheduler.tile(tile_id).steps)
        tile_id += consumer * clusters
    while tile_id < tiles:
        tile = pipeline.announced(traits, state) if const_expr(scheduler.announces_tiles) else scheduler.tile(tile_id)
        row = _first_row(traits, tile)
        prefetched = epilogue.prefetch(tile, row)
        if const_expr(traits.pingpong):
            pipeline.wait_for_turn(traits, consumer, tiles_done)
        accumulators, state, observed = main_loop.multiply(state, tile, consumer)
        prepared = epilogue.prepare(tile, prefetched, observed, tiles_done)
        has_rows = (row < tile.row_end) & (row < tile.row + traits.tile_m)
        if const_expr(traits.splits > 1):
            thread_row = row + (ptx.lane() % 4 * 2 if traits.swapped else ptx.lane() // 4)
            accumulators = split_k.reduce(traits, accumulators, warp, has_rows & (thread_row < tile.row_end))
            has_rows &= split_k.finishes(traits, warp)
        if has_rows:
            epilogue.finish(tile, row, accumulators, prepared)
        if const_expr(traits.pingpong):
            state = pipeline.skip(traits, state, tile.steps)
        tile_id += clusters * (2 if traits.pingpong else 1)
        tiles_done += 1
    arch.hardware(traits).stores.wait(0)


@cute.jit
def _finish_piece_if_due(epilogue: DeferredEpilogue, steps: Uint32, pending: list[Any], stage: Uint32) -> list[Any]:
    """Finishes the next piece of the previous tile's epilogue, if this step is its turn among the tile's `steps`.

    `pending` is the number of this step, the number of the next piece, and then the values that the epilogue holds.
    """
    step, number, held = pending[0], pending[1], pending[2:]
    if (number < epilogue.pieces()) & (step * epilogue.pieces() >= number * steps):
        held = epilogue.piece(number, held)
        number += 1
    return [step + 1, number, *held]


@cute.jit
def finish_pieces(epilogue: DeferredEpilogue, number: Uint32, held: list[Any]) -> None:
    """Finishes all pieces of a held tile, from one number on."""
    while number < epilogue.pieces():
        held = epilogue.piece(number, held)
        number += 1


@cute.jit
def _consume_deferred(
    traits: GemmTraits, scheduler: Scheduler, main_loop: PlainLoop, epilogue: DeferredEpilogue
) -> None:
    """Runs a consumer whose epilogue for each tile is spread over the next tile's steps."""
    consumer = pipeline.consumer_warp() // 4
    tile_id = ptx.block() // traits.cluster
    tiles = scheduler.count()
    state = PipelineState(Uint32(0), Uint32(0))
    zero, zeros = Uint32(0), [[Float32(0)] * traits.accumulators] * traits.strips
    empty_tile = Tile(*[zero] * len(Tile._fields))
    pending = [
        zero,
        Uint32(epilogue.pieces()),
        *epilogue.hold(empty_tile, zero, zeros, epilogue.prefetch(empty_tile, zero)),
    ]
    while tile_id < tiles:
        tile = pipeline.announced(traits, state)
        row = _first_row(traits, tile)
        tile = tile._replace(row_end=ptx.smaller(tile.row_end, tile.row + traits.tile_m))
        prefetched = epilogue.prefetch(tile, row)
        finish_piece = functools.partial(_finish_piece_if_due, epilogue, tile.steps)
        accumulators, state, pending = main_loop.multiply_observing(state, tile, consumer, pending, finish_piece)
        finish_pieces(epilogue, pending[1], pending[2:])
        first_piece = ptx.select(row < tile.row_end, zero, epilogue.pieces())
        pending = [zero, first_piece, *epilogue.hold(tile, row, accumulators, prefetched)]
        tile_id += ptx.blocks() // traits.cluster
    finish_pieces(epilogue, pending[1], pending[2:])
    arch.hardware(traits).stores.wait(0)


def _set_registers(traits: GemmTraits, *, is_consumer: bool) -> None:
    if (budget := traits.register_budget) and (set_registers := arch.hardware(traits).set_registers):
        set_registers(budget.consumer if is_consumer else budget.producer, is_consumer)


def _consumer_for(traits: GemmTraits, epilogue: Epilogue) -> Callable[..., None]:
    return _consume_deferred if isinstance(epilogue, DeferredEpilogue) and traits.is_asynchronous else _consume


def _copying_threads(traits: GemmTraits, both: list[Loader]) -> tuple[int, int]:
    """How often the threads of the loaders arrive in each step at the stage's `full` barrier, and at the helper's."""
    cooperative = [loader for loader in both if loader.is_cooperative]
    at_full = sum(loader.arrivals for loader in cooperative if not loader.feeds_helper())
    at_helper = sum(loader.arrivals for loader in cooperative if loader.feeds_helper())
    return traits.loader_threads * at_full, traits.loader_threads * at_helper


@dataclasses.dataclass(frozen=True)
class _Kernel:
    traits: GemmTraits
    leads: bool  # whether the next kernel may start before this one ends (kernels/dependent_launch.py)

    @cute.kernel
    def kernel(
        self, scheduler: Scheduler, a: Loader, b: Loader, main_loop: MainLoop, epilogue: Epilogue, helper: Helper | None
    ) -> None:
        traits = self.traits
        b, a, epilogue = b.on_device(), a.on_device(), epilogue.on_device()
        pipeline.initialize(traits, *_copying_threads(traits, [a, b]))
        dependent_launch.wait_for_previous(leads=self.leads)
        scheduler, main_loop = scheduler.on_device(), main_loop.on_device()
        if ptx.warp() < 4:
            _set_registers(traits, is_consumer=False)
            is_cooperative = any([a.is_cooperative, b.is_cooperative])
            if const_expr(is_cooperative and helper is None):
                _produce(traits, scheduler, a, b)
            elif ptx.warp() == 0:
                if const_expr(is_cooperative):
                    _produce(traits, scheduler, a, b)
                elif pipeline.elect(traits):
                    _produce(traits, scheduler, a, b)
            elif const_expr(helper is not None):
                _run_helper(traits, scheduler, helper)
            if const_expr(traits.splits > 1):
                split_k.wait_until_stages_are_free(traits)
        else:
            _set_registers(traits, is_consumer=True)
            _consumer_for(traits, epilogue)(traits, scheduler, main_loop, epilogue)


def loaders(traits: GemmTraits, a: Operand, b: Operand) -> tuple[Loader, Loader]:
    """On the host: gives the parts with which the kernel's architecture copies two operands."""
    loader = arch.hardware(traits).loader
    return loader(traits, a), loader(traits, b)


def launch(
    name: str, stream: Any, resident: Uint32, parts: Parts, *, follows: bool = False, leads: bool = False
) -> None:
    """On the host: launches the kernel, of which `resident` clusters fit on the GPU at once.

    With `follows`, it may start before the previous kernel ends. With `leads`, it lets the next kernel do so. That is
    programmatic dependent launch (kernels/dependent_launch.py).
    """
    traits = parts.scheduler.traits
    kernel = _Kernel(traits, leads).kernel
    ptx.name_kernel(kernel, f"{name}_{traits.a_dtype}_{traits.tile_m}x{traits.tile_n}")
    kernel(*parts).launch(
        grid=(parts.scheduler.clusters(Uint32(resident)) * traits.cluster, 1, 1),
        block=(128 * (1 + traits.consumers), 1, 1),
        cluster=(traits.cluster, 1, 1) if traits.cluster > 1 else None,
        smem=traits.shared_bytes,
        min_blocks_per_mp=traits.blocks,
        preferred_smem_carveout=100 if traits.blocks > 1 else None,
        use_pdl=dependent_launch.use_pdl(follows),
        stream=stream,
    )
