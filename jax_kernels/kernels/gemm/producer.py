"""The thread that copies tiles of the operands into shared memory."""

from typing import Any, NamedTuple

from cutlass import Int64, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import hopper, pipeline, schedule
from jax_kernels.kernels.gemm.variant import ROW_BYTES, Variant


class Operands(NamedTuple):
    a: Int64  # its map
    a_batch: Uint32
    a_rows: Uint32  # that are loaded of each tile
    b: list[Int64]  # two maps for the gate and the up weights, which fill half a tile each


def a_rows(v: Variant, work: schedule.Work) -> Uint32:
    return ptx.smaller(work.m, Uint32(v.tile_m)) if v.trims_a else Uint32(v.tile_m)


def box_rows(extent: int, k_major: bool, sharers: int) -> int:
    """Rows of a box, such that each of the blocks that share a tile copies as many boxes of it."""
    if k_major:
        return extent // sharers
    return 64 if extent // 64 % sharers == 0 else 64 // sharers


def _copy(
    to: Uint32, source: Int64, at: list[Uint32], barrier: Uint32, extent: int, k_major: bool, share: tuple[Any, ...]
) -> None:
    """`at` is the batch, the row or column, and k. `share` is our index among the sharers, their count and mask."""
    batch, start, k = at
    index, sharers, mask = share
    rows = box_rows(extent, k_major, sharers)
    if k_major:
        boxes = [(index * rows, [batch, start + index * rows, k])]
    elif rows == 64:
        boxes = [(index * 64 + i, [batch, k, start + index * 64 + i]) for i in range(0, extent, 64 * sharers)]
    else:
        boxes = [(index * rows + i, [batch, k + index * rows, start + i]) for i in range(0, extent, 64)]
    for row, place in boxes:
        hopper.load_box(to + row * ROW_BYTES, source, place, barrier, mask if sharers > 1 else None)


def _b_parts(v: Variant, work: schedule.Work, operands: Operands, tile: schedule.Tile) -> list[tuple[Int64, Uint32]]:
    """The map and first row of each of the equal parts that fill a tile of `b`."""
    if v.gathers:
        return [(operands.b[0], schedule.b_row(v, work, tile, tile.column + i)) for i in range(0, v.tile_n, v.chunk)]
    return [(source, tile.column) for source in operands.b]


def _fill(v: Variant, operands: Operands, parts: list[Any], tile: schedule.Tile, step: Uint32, stage: Uint32) -> None:
    here, barrier, k = schedule.place(v), pipeline.full(v, stage), tile.first_k + step * v.tile_k
    a_batch, b_batch = ptx.smaller(tile.batch, operands.a_batch - 1), tile.b_batch
    if v.ragged == "k":
        # A window begins at any row. Where the group ends early, the box begins before it, in zeros.
        a_batch, b_batch, k = k, k, ptx.smaller(tile.k_end - k, Uint32(v.tile_k)) - v.tile_k
    first = here.split * (v.cluster_m * v.cluster_n)
    same_rows = Uint32(sum(1 << (n * v.cluster_m) for n in range(v.cluster_n))) << (first + here.m)
    same_columns = Uint32((1 << v.cluster_m) - 1) << (first + here.n * v.cluster_m)
    b_share, a_share = (here.m, v.cluster_m, same_columns), (here.n, v.cluster_n, same_rows)
    hopper.barrier_expect(barrier, (operands.a_rows + v.tile_n) * ROW_BYTES)
    extent = v.tile_n // len(parts)
    for i, (source, start) in enumerate(parts):
        to = pipeline.b_tile(v, stage) + i * extent * ROW_BYTES
        _copy(to, source, [b_batch, start, k], barrier, extent, v.b_k_major, b_share)
    _copy(pipeline.a_tile(v, stage), operands.a, [a_batch, tile.row, k], barrier, v.tile_m, v.a_k_major, a_share)


@cute.jit
def produce(v: Variant, work: schedule.Work, operands: Operands) -> None:
    cursor = pipeline.Cursor(Uint32(0), Uint32(1))
    number = ptx.block() // v.cluster
    count = schedule.count(v, work)
    while number < count:
        tile = schedule.tile(v, work, number)
        parts = _b_parts(v, work, operands, tile)
        step = Uint32(0)
        while step < tile.steps:
            hopper.barrier_wait(pipeline.empty(v, cursor.stage), cursor.parity)
            _fill(v, operands, parts, tile, step, cursor.stage)
            cursor = pipeline.following(v, cursor)
            step += 1
        number += ptx.blocks() // v.cluster
    if const_expr(v.cluster_m * v.cluster_n > 1):
        # The block must outlive its peers' last arrivals at its barriers.
        for _ in range_constexpr(v.stages):
            hopper.barrier_wait(pipeline.empty(v, cursor.stage), cursor.parity)
            cursor = pipeline.following(v, cursor)
