"""A warpgroup's sums over K for one tile.

Sums are a list for each strip of 64 rows. In each, a thread holds rows `lane // 4` and 8 below it, of its
warp's 16: entries 4j and 4j + 1 are columns 8j + 2 * (lane % 4) and the next in the first row, and
entries 4j + 2 and 4j + 3 the same in the second.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import hopper, pipeline
from jax_kernels.kernels.gemm.variant import Variant

Sums = list[list[Float32]]


class Product(NamedTuple):
    sums: Sums
    cursor: pipeline.Cursor


def _multiply(v: Variant, sums: list[Float32], stage: Uint32, strip: Uint32, step: int, add: Boolean) -> list[Float32]:
    a = hopper.operand(pipeline.a_tile(v, stage) + strip * hopper.BOX_BYTES, v.a_k_major, step)
    b = hopper.operand(pipeline.b_tile(v, stage), v.b_k_major, step)
    return hopper.multiply(sums, a, b, add, [v.a_dtype, v.b_dtype], [v.a_k_major, v.b_k_major])


def _start_stage(v: Variant, sums: Sums, stage: Uint32, first_strip: Uint32, add: Boolean) -> Sums:
    hopper.begin_multiplies()
    for step in range(4):
        sums = [_multiply(v, strip, stage, first_strip + i, step, add) for i, strip in enumerate(sums)]
        add = Boolean(True)
    hopper.commit_multiplies()
    return sums


def _cleared(v: Variant, needs_zeros: bool) -> Sums:
    count = v.tile_n // 2
    return [[Float32(0)] * count if needs_zeros else hopper.unset(count) for _ in range(v.strips)]


@cute.jit
def _chain(v: Variant, sums: Sums, cursor: pipeline.Cursor, steps: Uint32, consumer: Uint32, ends: Boolean) -> Product:
    """Sums `steps` stages within the tensor cores, overwriting `sums`. `ends` says whether the tile ends here."""
    step = Uint32(0)
    previous = cursor.stage
    while step < steps:
        hopper.barrier_wait(pipeline.full(v, cursor.stage), cursor.parity)
        sums = _start_stage(v, sums, cursor.stage, consumer % v.sharers * v.strips, step > 0)
        hopper.wait_for_multiplies(1)
        pipeline.release(v, previous, step > 0)
        previous = cursor.stage
        cursor = pipeline.following(v, cursor)
        step += 1
    if const_expr(v.pingpong):
        hopper.barrier_arrive(pipeline.turn(v, consumer ^ 1), ends & (ptx.lane() == 0))
    hopper.wait_for_multiplies(0)
    pipeline.release(v, previous, steps > 0)
    return Product([hopper.settle(strip) for strip in sums], cursor)


def _added(sums: Sums, part: Sums) -> Sums:
    return [[a + b for a, b in zip(old, new, strict=True)] for old, new in zip(sums, part, strict=True)]


@cute.jit
def _chains(v: Variant, cursor: pipeline.Cursor, steps: Uint32, consumer: Uint32) -> Product:
    sums = _cleared(v, True)
    while steps > 0:
        length = ptx.smaller(steps, Uint32(v.chain))
        part, cursor = _chain(v, _cleared(v, False), cursor, length, consumer, length == steps)
        sums = _added(sums, part)
        steps -= length
    return Product(sums, cursor)


def multiply(v: Variant, cursor: pipeline.Cursor, steps: Uint32, consumer: Uint32) -> Product:
    if v.chain:
        return _chains(v, cursor, steps, consumer)
    # A split or ragged tile may have no steps at all.
    return _chain(v, _cleared(v, v.split_k > 1 or bool(v.ragged)), cursor, steps, consumer, Boolean(True))
