"""Turns group sizes, read on the device, into the table of runs that the schedule searches."""

from cutlass import Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import schedule
from jax_kernels.kernels.gemm.variant import Variant


def _capped_prefix_sum(value: Uint32, cap: Uint32) -> Uint32:
    """Capping every partial sum keeps sizes near 2**31 from wrapping."""
    for distance in (1, 2, 4, 8, 16):
        earlier = ptx.shuffle_from(value, (ptx.lane() - distance) & 31)
        value = ptx.smaller(value + ptx.select(ptx.lane() >= distance, earlier, 0), cap)
    return value


@cute.jit
def tabulate(v: Variant, sizes: Int64, groups: schedule.Groups, rows: Uint32) -> None:
    """By one warp. Each set of groups has `rows` rows; a negative size counts as zero, and a group is cut there."""
    lane = ptx.lane()
    ptx.store_vector("global", groups.table, [Uint32(0), Uint32(0)], when=lane == 0)
    tiles = Uint32(0)
    number = Uint32(0)
    while number * (groups.each + 1) < groups.runs:
        done = Uint32(0)
        first = Uint32(0)
        while first <= groups.each:
            group = first + lane
            given = ptx.load(
                "global.nc", sizes + Int64(number * groups.each + group) * 4, Int32, when=group < groups.each
            )
            size = ptx.select(group < groups.each, ptx.smaller(Uint32(ptx.larger(given, Int32(0))), rows), rows)
            end = ptx.smaller(done + _capped_prefix_sum(size, rows), rows)
            start = ptx.select(lane > 0, ptx.shuffle_from(end, (lane - 1) & 31), done)
            through = tiles + ptx.warp_prefix_sum(schedule.tiles_down(v, end - start))
            entry = groups.table + Int64(number * (groups.each + 1) + group + 1) * 8
            ptx.store_vector("global", entry, [number * rows + end, through], when=group <= groups.each)
            done = ptx.shuffle_from(end, 31)
            tiles = ptx.shuffle_from(through, 31)
            first += 32
        number += 1
