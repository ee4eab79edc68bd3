"""The GEMM kernel for Hopper, which is persistent and warp-specialised. Its parts are described in parts.py.

The first warpgroup is the producer: one of its threads, or all if they gather rows, has the loaders fill a ring of
stages in shared memory (pipeline.py). Up to three more warpgroups are the consumers, which run the main loop on those
stages with float32 accumulators in registers. Either the consumers share a tile's rows, or they take turns on whole
tiles (ping-pong), so that one's epilogue runs during the other's main loop. Where the tiles are too few to occupy the
GPU, the blocks of a cluster split K (split_k.py). Each warp then runs the epilogue on its own rows.

wgmma's rows come in strips of 64, and its columns in steps of 8. So where M fits those strips badly, a swapped tiling
computes the transpose of each tile, and its epilogue turns that around (epilogues/transposed.py).

In a ragged product a tile takes a search to find, so the producer announces it to the consumers. They share its rows,
and where the epilogue allows it they finish one tile while they multiply the next.

TMA reads zeros past every edge and drops writes there, so any M, N and K work, and no value crosses from one row to
another. Sums are always formed in the same order.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import overlap, ptx
from jax_kernels.kernels.gemm import pipeline, split_k
from jax_kernels.kernels.gemm.loops.plain import PlainLoop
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
from jax_kernels.kernels.gemm.sm90 import instructions


class _Step(NamedTuple):
    tile: Tile
    a_located: list[Any]
    b_located: list[Any]
    k: Uint32
    stage: Uint32


def _load_a(traits: GemmTraits, a: Loader, step: _Step) -> None:
    a.load(step.tile, step.a_located, step.k, pipeline.a_tile(traits, step.stage), pipeline.full(traits, step.stage))


def _load_b(traits: GemmTraits, b: Loader, step: _Step) -> None:
    b.load(step.tile, step.b_located, step.k, pipeline.b_tile(traits, step.stage), pipeline.full(traits, step.stage))


@cute.jit
def _expect(traits: GemmTraits, step: _Step, size: Uint32 | int) -> None:
    if const_expr(traits.ragged):
        if step.k == step.tile.first_k:
            pipeline.announce(traits, step.stage, step.tile)
    instructions.barrier_expect(pipeline.full(traits, step.stage), size)


@cute.jit
def _fill(traits: GemmTraits, a: Loader, b: Loader, step: _Step, has_a: Boolean) -> None:
    a_bytes = Uint32(a.size())
    if const_expr(traits.gathers_a):
        if ptx.warp() == 0:
            if instructions.elect():
                _expect(traits, step, b.size())
                _load_b(traits, b, step)
        _load_a(traits, a, step)
    elif const_expr(traits.gathers_b):
        if ptx.warp() == 0:
            if instructions.elect():
                _expect(traits, step, a_bytes)
                _load_a(traits, a, step)
        _load_b(traits, b, step)
    elif const_expr(traits.keeps_a):
        _expect(traits, step, ptx.select(has_a, 0, a_bytes) + b.size())
        _load_b(traits, b, step)
        if ~has_a:
            _load_a(traits, a, step)
    else:
        _expect(traits, step, a_bytes + b.size())
        _load_b(traits, b, step)
        _load_a(traits, a, step)


@cute.jit
def _produce(traits: GemmTraits, scheduler: Scheduler, a: Loader, b: Loader) -> None:
    state = PipelineState(Uint32(0), Uint32(1))  # A new barrier counts as past phase 1, so the first lap does not wait.
    number = ptx.block() // traits.cluster
    count = scheduler.count()
    # If a lap is whole tiles, then after a lap on the same rows each stage holds the part of `a` that it needs next.
    row, batch, on_these_rows = Uint32(0), Uint32(0), Uint32(0)
    while number < count:
        tile = scheduler.tile(number)
        a_located, b_located = a.locate(tile), b.locate(tile)
        is_same = (
            (tile.row == row)
            & (tile.a_batch == batch)
            & (Uint32(traits.stages) % ptx.larger(tile.steps, Uint32(1)) == 0)
        )
        row, batch, on_these_rows = tile.row, tile.a_batch, ptx.select(is_same, on_these_rows, 0)
        step = Uint32(0)
        while step < tile.steps:
            k = tile.first_k + step * traits.tile_k
            current = _Step(tile, a_located, b_located, k, state.stage)
            a_located, b_located = (
                a.advance(tile, a_located, k + traits.tile_k),
                b.advance(tile, b_located, k + traits.tile_k),
            )
            instructions.barrier_wait(pipeline.empty(traits, state.stage), state.phase)
            if const_expr(traits.loads_tiles):  # One fence here orders all the consumers' loads before TMA's writes.
                instructions.fence_async_proxy()
            _fill(traits, a, b, current, on_these_rows >= traits.stages)
            state = pipeline.following(traits, state)
            step += 1
        on_these_rows += tile.steps
        number += ptx.blocks() // traits.cluster
    if const_expr(traits.cluster_m * traits.cluster_n > 1):
        # The block must outlive its peers' last arrivals at its barriers.
        for _ in range_constexpr(traits.stages):
            instructions.barrier_wait(pipeline.empty(traits, state.stage), state.phase)
            state = pipeline.following(traits, state)


@cute.jit
def _help(traits: GemmTraits, scheduler: Scheduler, helper: Helper) -> None:
    state, number, count = PipelineState(Uint32(0), Uint32(0)), ptx.block() // traits.cluster, scheduler.count()
    while number < count:
        state = helper.supply(scheduler.tile(number), state)
        number += ptx.blocks() // traits.cluster


def _first_row(traits: GemmTraits, tile: Tile) -> Uint32:
    """Of this warp."""
    return tile.row if traits.swapped else tile.row + pipeline.first_row(traits, 0)


@cute.jit
def _consume(traits: GemmTraits, scheduler: Scheduler, main_loop: MainLoop, epilogue: Epilogue) -> None:
    warp = pipeline.consumer_warp()
    consumer = warp // 4
    clusters = ptx.blocks() // traits.cluster
    number = ptx.block() // traits.cluster
    count = scheduler.count()
    state = PipelineState(Uint32(0), Uint32(0))
    done = Uint32(0)
    if const_expr(
        traits.pingpong
    ):  # All tiles have as many steps, so a consumer knows how many stages the other takes.
        state = pipeline.skip(traits, state, consumer * scheduler.tile(number).steps)
        number += consumer * clusters
    while number < count:
        tile = pipeline.announced(traits, state) if const_expr(traits.ragged) else scheduler.tile(number)
        row = _first_row(traits, tile)
        prefetched = epilogue.prefetch(tile, row)
        if const_expr(traits.pingpong):
            instructions.barrier_wait(pipeline.turn(traits, consumer), (done ^ consumer ^ 1) & 1)
        accumulators, state, observed = main_loop.multiply(state, tile, consumer)
        prepared = epilogue.prepare(tile, prefetched, observed, done)
        has_rows = (row < tile.row_end) & (row < tile.row + traits.tile_m)
        if const_expr(traits.splits > 1):
            holds_any = has_rows & (row + (ptx.lane() % 4 * 2 if traits.swapped else ptx.lane() // 4) < tile.row_end)
            accumulators = split_k.reduce(traits, accumulators, warp, holds_any)
            has_rows &= split_k.finishes(traits, warp)
        if has_rows:
            epilogue.finish(tile, row, accumulators, prepared)
        if const_expr(traits.pingpong):
            state = pipeline.skip(traits, state, tile.steps)
        number += clusters * (1 + traits.pingpong)
        done += 1
    instructions.wait_for_stores(0)


@cute.jit
def _piece_if_due(epilogue: DeferredEpilogue, steps: Uint32, pending: list[Any], stage: Uint32) -> list[Any]:
    """`pending` is the number of this step, that of the next piece, and then what the epilogue holds."""
    step, number, held = pending[0], pending[1], pending[2:]
    if (number < epilogue.pieces()) & (step * epilogue.pieces() >= number * steps):
        held = epilogue.piece(number, held)
        number += 1
    return [step + 1, number, *held]


@cute.jit
def _last_pieces(epilogue: DeferredEpilogue, pending: list[Any]) -> None:
    number, held = pending[1], pending[2:]
    while number < epilogue.pieces():
        held = epilogue.piece(number, held)
        number += 1


@cute.jit
def _consume_late(traits: GemmTraits, scheduler: Scheduler, main_loop: PlainLoop, epilogue: DeferredEpilogue) -> None:
    """The same for a ragged product in which each tile's epilogue runs during the next one's steps."""
    consumer = pipeline.consumer_warp() // 4
    number = ptx.block() // traits.cluster
    count = scheduler.count()
    state = PipelineState(Uint32(0), Uint32(0))
    zero, zeros = Uint32(0), [[Float32(0)] * (traits.tile_n // 2)] * traits.strips
    empty = Tile(*[zero] * len(Tile._fields))
    pending = [zero, Uint32(epilogue.pieces()), *epilogue.hold(empty, zero, zeros, epilogue.prefetch(empty, zero))]
    while number < count:
        tile = pipeline.announced(traits, state)
        row = _first_row(traits, tile)
        tile = tile._replace(row_end=ptx.smaller(tile.row_end, tile.row + traits.tile_m))
        prefetched = epilogue.prefetch(tile, row)
        work = functools.partial(_piece_if_due, epilogue, tile.steps)
        accumulators, state, pending = main_loop.alongside(state, tile, consumer, pending, work)
        _last_pieces(epilogue, pending)
        first = ptx.select(row < tile.row_end, zero, epilogue.pieces())
        pending = [zero, first, *epilogue.hold(tile, row, accumulators, prefetched)]
        number += ptx.blocks() // traits.cluster
    _last_pieces(epilogue, pending)
    instructions.wait_for_stores(0)


@dataclasses.dataclass(frozen=True)
class Kernel:
    traits: GemmTraits
    leads: bool

    @cute.kernel
    def kernel(
        self, scheduler: Scheduler, a: Loader, b: Loader, main_loop: MainLoop, epilogue: Epilogue, helper: Helper | None
    ) -> None:
        traits = self.traits
        b, a, main_loop, epilogue = b.on_device(), a.on_device(), main_loop.on_device(), epilogue.on_device()
        pipeline.initialize(traits)
        overlap.follow(leads=self.leads)
        scheduler = scheduler.on_device()
        if ptx.warp() < 4:
            if const_expr(traits.registers):
                cute.arch.setmaxregister_decrease(min(traits.registers))
            if const_expr(traits.gathers):
                _produce(traits, scheduler, a, b)
                instructions.wait_for_copies()
            elif ptx.warp() == 0:
                if instructions.elect():
                    _produce(traits, scheduler, a, b)
            elif const_expr(traits.has_helper):
                _help(traits, scheduler, helper)
            if const_expr(traits.splits > 1):
                split_k.sync(traits)
        else:
            if const_expr(traits.registers):
                cute.arch.setmaxregister_increase(max(traits.registers))
            consume = _consume_late if const_expr(isinstance(epilogue, DeferredEpilogue)) else _consume
            consume(traits, scheduler, main_loop, epilogue)


def launch(
    name: str, stream: Any, resident: Uint32, parts: Parts, *, follows: bool = False, leads: bool = False
) -> None:
    """On the host. `resident` clusters fit on the GPU at once. For `follows` and `leads`, see overlap.py."""
    traits, kernel = parts.scheduler.traits, Kernel(parts.scheduler.traits, leads).kernel
    ptx.name_kernel(kernel, f"{name}_{traits.a_dtype}_{traits.tile_m}x{traits.tile_n}")
    kernel(*parts).launch(
        grid=(parts.scheduler.clusters(Uint32(resident)) * traits.cluster, 1, 1),
        block=(128 * (1 + traits.consumers), 1, 1),
        cluster=(traits.cluster, 1, 1) if traits.cluster > 1 else None,
        smem=traits.shared_bytes,
        min_blocks_per_mp=traits.blocks,
        preferred_smem_carveout=100 if traits.blocks > 1 else None,
        use_pdl=overlap.allowed(follows),
        stream=stream,
    )
