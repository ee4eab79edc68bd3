"""The GEMM kernel for Hopper, which is persistent and warp-specialised. Its parts are described in parts.py.

The first warpgroup is the producer: one of its threads, or all if they gather rows, has the loaders fill a ring of
stages in shared memory (pipeline.py). Up to three more warpgroups are the consumers, which run the main loop on those
stages with float32 accumulators in registers. Either the consumers share a tile's rows, or they take turns on whole
tiles (ping-pong), so that one's epilogue runs during the other's main loop. Where the tiles are too few to occupy the
GPU, the blocks of a cluster split K (split_k.py). Each warp then runs the epilogue on its own rows.

TMA reads zeros past every edge and drops writes there, so any M, N and K work, and no value crosses from one row to
another. Sums are always formed in the same order.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Boolean, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Cursor, Epilogue, Loader, MainLoop, Parts, Scheduler, Tile
from jax_kernels.kernels.gemm.sm90 import instructions, pipeline, split_k
from jax_kernels.kernels.gemm.sm90.tiling import Variant

# The producer's warpgroup gives up the registers that it does not need. The consumers' share is by their number.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, {2: 240, 3: 160}


class _Step(NamedTuple):
    tile: Tile
    a_located: list[Any]
    b_located: list[Any]
    k: Uint32
    stage: Uint32


def _load_a(v: Variant, a: Loader, step: _Step) -> None:
    a.load(step.tile, step.a_located, step.k, pipeline.a_tile(v, step.stage), pipeline.full(v, step.stage))


def _load_b(v: Variant, b: Loader, step: _Step, a_bytes: Uint32 | int) -> None:
    instructions.barrier_expect(pipeline.full(v, step.stage), a_bytes + b.size())
    b.load(step.tile, step.b_located, step.k, pipeline.b_tile(v, step.stage), pipeline.full(v, step.stage))


@cute.jit
def _fill(v: Variant, a: Loader, b: Loader, step: _Step, has_a: Boolean) -> None:
    a_bytes = Uint32(a.size())
    if const_expr(v.gathers_a):
        if ptx.warp() == 0:
            if instructions.elect():
                _load_b(v, b, step, 0)
        _load_a(v, a, step)
    elif const_expr(v.keeps_a):
        _load_b(v, b, step, ptx.select(has_a, 0, a_bytes))
        if ~has_a:
            _load_a(v, a, step)
    else:
        _load_b(v, b, step, a_bytes)
        _load_a(v, a, step)


@cute.jit
def _produce(v: Variant, scheduler: Scheduler, a: Loader, b: Loader) -> None:
    cursor = Cursor(Uint32(0), Uint32(1))  # A new barrier counts as past phase 1, so the first lap does not wait.
    number = ptx.block() // v.cluster
    count = scheduler.count()
    # If a lap is whole tiles, then after a lap on the same rows each stage holds the part of `a` that it needs next.
    row, batch, on_these_rows = Uint32(0), Uint32(0), Uint32(0)
    while number < count:
        tile = scheduler.tile(number)
        a_located, b_located = a.locate(tile), b.locate(tile)
        is_same = (
            (tile.row == row) & (tile.a_batch == batch) & (Uint32(v.stages) % ptx.larger(tile.steps, Uint32(1)) == 0)
        )
        row, batch, on_these_rows = tile.row, tile.a_batch, ptx.select(is_same, on_these_rows, 0)
        step = Uint32(0)
        while step < tile.steps:
            instructions.barrier_wait(pipeline.empty(v, cursor.stage), cursor.parity)
            k = tile.first_k + step * v.tile_k
            _fill(v, a, b, _Step(tile, a_located, b_located, k, cursor.stage), on_these_rows >= v.stages)
            cursor = pipeline.following(v, cursor)
            step += 1
        on_these_rows += tile.steps
        number += ptx.blocks() // v.cluster
    if const_expr(v.cluster_m * v.cluster_n > 1):
        # The block must outlive its peers' last arrivals at its barriers.
        for _ in range_constexpr(v.stages):
            instructions.barrier_wait(pipeline.empty(v, cursor.stage), cursor.parity)
            cursor = pipeline.following(v, cursor)


@cute.jit
def _consume(v: Variant, scheduler: Scheduler, main_loop: MainLoop, epilogue: Epilogue) -> None:
    warp = pipeline.consumer_warp()
    consumer = warp // 4
    clusters = ptx.blocks() // v.cluster
    number = ptx.block() // v.cluster
    count = scheduler.count()
    cursor = Cursor(Uint32(0), Uint32(0))
    done = Uint32(0)
    if const_expr(v.pingpong):  # All tiles have as many steps, so a consumer knows how many stages the other takes.
        cursor = pipeline.skip(v, cursor, consumer * scheduler.tile(number).steps)
        number += consumer * clusters
    while number < count:
        tile = scheduler.tile(number)
        row = tile.row + consumer % v.sharers * (64 * v.strips) + warp % 4 * 16
        prefetched = epilogue.prefetch(tile, row)
        if const_expr(v.pingpong):
            instructions.barrier_wait(pipeline.turn(v, consumer), (done ^ consumer ^ 1) & 1)
        accumulators, cursor, observed = main_loop.multiply(cursor, tile, consumer)
        prepared = epilogue.prepare(tile, prefetched, observed, done)
        has_rows = (row < tile.row_end) & (row < tile.row + v.tile_m)
        if const_expr(v.split_k > 1):
            accumulators = split_k.reduce(v, accumulators, warp, has_rows & (row + ptx.lane() // 4 < tile.row_end))
            has_rows &= split_k.finishes(v, warp)
        if has_rows:
            epilogue.finish(tile, row, accumulators, prepared)
        if const_expr(v.pingpong):
            cursor = pipeline.skip(v, cursor, tile.steps)
        number += clusters * (v.consumers // v.sharers)
        done += 1
    instructions.wait_for_stores(0)


@dataclasses.dataclass(frozen=True)
class Kernel:
    v: Variant

    @cute.kernel
    def kernel(self, scheduler: Scheduler, a: Loader, b: Loader, main_loop: MainLoop, epilogue: Epilogue) -> None:
        v = self.v
        b, a, main_loop, epilogue = b.on_device(), a.on_device(), main_loop.on_device(), epilogue.on_device()
        pipeline.initialize(v)
        scheduler = scheduler.on_device()
        if ptx.warp() < 4:
            if const_expr(v.consumers > 1):
                cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            if const_expr(v.gathers_a):
                _produce(v, scheduler, a, b)
                instructions.wait_for_copies()
            elif ptx.warp() == 0:
                if instructions.elect():
                    _produce(v, scheduler, a, b)
            if const_expr(v.split_k > 1):
                split_k.sync()
        else:
            if const_expr(v.consumers > 1):
                cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS[v.consumers])
            _consume(v, scheduler, main_loop, epilogue)
        if const_expr(v.split_k > 1):
            split_k.sync()


def launch(name: str, stream: Any, resident: Uint32, parts: Parts) -> None:
    """On the host. `resident` clusters fit on the GPU at once."""
    v, kernel = parts.scheduler.v, Kernel(parts.scheduler.v).kernel
    ptx.name_kernel(kernel, f"{name}_{v.a_dtype}_{v.tile_m}x{v.tile_n}")
    kernel(*parts).launch(
        grid=(parts.scheduler.clusters(Uint32(resident)) * v.cluster, 1, 1),
        block=(128 * (1 + v.consumers), 1, 1),
        cluster=(v.cluster, 1, 1) if v.cluster > 1 else None,
        smem=v.shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
    )
