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


def _add_stage(v: Variant, sums: Sums, stage: Uint32, first_strip: Uint32) -> Sums:
    """For fp8, whose tensor cores keep only some 14 bits of a sum: each stage is added in float32."""
    added = []
    for i, strip in enumerate(sums):
        (part,) = _start_stage(v, [hopper.unset(len(strip))], stage, first_strip + i, Boolean(False))
        hopper.wait_for_multiplies(0)
        if i == len(sums) - 1:
            pipeline.release(v, stage, Boolean(True))
        added.append(hopper.settle([old + new for old, new in zip(strip, hopper.settle(part), strict=True)]))
    return added


def _pass_turn(v: Variant, consumer: Uint32) -> None:
    if v.pingpong:
        hopper.barrier_arrive(pipeline.turn(v, consumer ^ 1), ptx.lane() == 0)


@cute.jit
def multiply(v: Variant, cursor: pipeline.Cursor, steps: Uint32, consumer: Uint32) -> Product:
    first_strip = consumer % v.sharers * v.strips
    if const_expr(v.is_fp8 or v.split_k > 1 or bool(v.ragged)):  # A split or ragged tile may have no steps.
        sums = [[Float32(0) for _ in range(v.tile_n // 2)] for _ in range(v.strips)]
    else:
        sums = [hopper.unset(v.tile_n // 2) for _ in range(v.strips)]
    step = Uint32(0)
    previous = cursor.stage
    while step < steps:
        hopper.barrier_wait(pipeline.full(v, cursor.stage), cursor.parity)
        if const_expr(v.is_fp8):
            sums = _add_stage(v, sums, cursor.stage, first_strip)
        else:
            sums = _start_stage(v, sums, cursor.stage, first_strip, step > 0)
            hopper.wait_for_multiplies(1)
            pipeline.release(v, previous, step > 0)
        previous = cursor.stage
        cursor = pipeline.following(v, cursor)
        step += 1
    _pass_turn(v, consumer)
    if const_expr(not v.is_fp8):
        hopper.wait_for_multiplies(0)
        pipeline.release(v, previous, steps > 0)
        sums = [hopper.settle(strip) for strip in sums]
    return Product(sums, cursor)
