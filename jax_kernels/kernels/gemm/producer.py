"""The thread that copies tiles of the operands into shared memory."""

from typing import Any, NamedTuple

from cutlass import Boolean, Int64, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import hopper, pipeline, schedule
from jax_kernels.kernels.gemm.variant import ROW_BYTES, Variant


class Operand(NamedTuple):
    maps: list[Int64]  # two for the gate and the up weights, which fill half a tile each
    batched: Boolean


def box_rows(extent: int, k_major: bool, sharers: int) -> int:
    """Rows of a box, such that each of the blocks that share a tile copies as many boxes of it."""
    if k_major:
        return extent // sharers
    return 64 if extent // 64 % sharers == 0 else 64 // sharers


def _copy(
    to: Uint32, source: Operand, at: list[Uint32], barrier: Uint32, extent: int, k_major: bool, share: tuple[Any, ...]
) -> None:
    """`at` is the batch, the row or column, and k. `share` is our index, their count and mask."""
    batch, start, k = ptx.select(source.batched, at[0], 0), at[1], at[2]
    index, sharers, mask = share
    extent //= len(source.maps)
    rows = box_rows(extent, k_major, sharers)
    boxes = []
    if k_major:
        boxes.append((index * rows, [batch, start + index * rows, k]))
    elif rows == 64:
        for first in range(0, extent, 64 * sharers):
            boxes.append((index * 64 + first, [batch, k, start + index * 64 + first]))
    else:
        for first in range(0, extent, 64):
            boxes.append((index * rows + first, [batch, k + index * rows, start + first]))
    for half, described in enumerate(source.maps):
        for row, place in boxes:
            address = to + (row + half * extent) * ROW_BYTES
            hopper.load_box(address, described, place, barrier, mask if sharers > 1 else None)


def _fill(v: Variant, a: Operand, b: Operand, tile: schedule.Tile, step: Uint32, stage: Uint32) -> None:
    here, barrier, k = schedule.place(v), pipeline.full(v, stage), tile.first_k + step * v.tile_k
    first = here.split * (v.cluster_m * v.cluster_n)
    same_rows = Uint32(sum(1 << (n * v.cluster_m) for n in range(v.cluster_n))) << (first + here.m)
    same_columns = Uint32((1 << v.cluster_m) - 1) << (first + here.n * v.cluster_m)
    hopper.barrier_expect(barrier, v.stage_bytes)
    b_share, a_share = (here.m, v.cluster_m, same_columns), (here.n, v.cluster_n, same_rows)
    _copy(pipeline.b_tile(v, stage), b, [tile.batch, tile.column, k], barrier, v.tile_n, v.b_k_major, b_share)
    _copy(pipeline.a_tile(v, stage), a, [tile.batch, tile.row, k], barrier, v.tile_m, v.a_k_major, a_share)


@cute.jit
def produce(v: Variant, work: schedule.Dense, a: Operand, b: Operand) -> None:
    cursor = pipeline.Cursor(Uint32(0), Uint32(1))
    number = ptx.block() // v.cluster
    count = schedule.count(v, work)
    while number < count:
        tile = schedule.tile(v, work, number)
        step = Uint32(0)
        while step < tile.steps:
            hopper.barrier_wait(pipeline.empty(v, cursor.stage), cursor.parity)
            _fill(v, a, b, tile, step, cursor.stage)
            cursor = pipeline.following(v, cursor)
            step += 1
        number += ptx.blocks() // v.cluster
    if const_expr(v.cluster_m * v.cluster_n > 1):
        # The block must outlive its peers' last arrivals at its barriers.
        for _ in range_constexpr(v.stages):
            hopper.barrier_wait(pipeline.empty(v, cursor.stage), cursor.parity)
            cursor = pipeline.following(v, cursor)
