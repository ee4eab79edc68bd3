"""The table through which a scheduler finds the groups of a ragged product. A warp fills it from their sizes.

The rows are divided into sets, one for each member of a `vmap`. A set is divided into segments of consecutive rows: the
rows before its first group, then each of its groups, and then the rows past its last group.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from cutlass import Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.traced import Traced


class Segment(NamedTuple):
    first_row: Uint32
    tiles_before: Uint32  # how many rows of tiles the earlier segments take


@dataclasses.dataclass(frozen=True)
class GroupTable(Traced):
    """An array in global memory with a `Segment` for each segment, and one more that marks the end of the last."""

    address: Int64
    groups: Uint32  # the number of groups in each set
    segments: Uint32  # the number of segments in all sets together

    def segment(self, index: Uint32) -> Segment:
        return Segment(*ptx.load_vector("global.nc", self.address + Int64(index) * 8, words=2))

    def prefetch(self) -> None:
        """Fetches the table into the L1 cache, a part in each thread, so that `find` waits for memory only once."""
        ptx.asm("prefetch.global.L1 [$0];", [], self.address + Int64(ptx.smaller(ptx.thread() * 4, self.segments)) * 8)

    @cute.jit
    def find(self, tile_row: Uint32) -> Uint32:
        """The index of the segment that holds a row of tiles, by binary search.

        It is the last segment that starts at or before that row of tiles, so it is never an empty one.
        """
        low = Uint32(0)
        high = self.segments
        while high - low > 1:
            middle = (low + high) >> 1
            is_before = self.segment(middle).tiles_before <= tile_row
            low = ptx.select(is_before, middle, low)
            high = ptx.select(is_before, high, middle)
        return low


def _capped_prefix_sum(value: Uint32, cap: Uint32) -> Uint32:
    """An inclusive prefix sum over the warp. Every partial sum is capped, so that sizes near 2**31 cannot wrap."""
    for distance in (1, 2, 4, 8, 16):
        earlier = ptx.shuffle_from(value, (ptx.lane() - distance) & 31)
        value = ptx.smaller(value + ptx.select(ptx.lane() >= distance, earlier, 0), cap)
    return value


@cute.jit
def tabulate(table: GroupTable, height: Uint32, rows: Uint32, size_of: Callable[[Uint32, Uint32], Uint32]) -> None:
    """Fills the table for tiles of `height` rows. One warp calls it, and takes 32 segments at a time.

    Each set has `rows` rows, and groups that reach beyond those are cut off. `size_of(set, segment)` gives the size of
    any segment but a set's last, which must be under 2**31.
    """
    lane = ptx.lane()
    ptx.store_vector("global", table.address, [Uint32(0), Uint32(0)], when=lane == 0)
    segments_per_set = table.groups + 2
    tiles_before = Uint32(0)
    set_index = Uint32(0)
    while set_index * segments_per_set < table.segments:
        rows_before = Uint32(0)
        first_segment = Uint32(0)
        while first_segment < segments_per_set:
            segment = first_segment + lane
            stated_size = size_of(set_index, ptx.smaller(segment, table.groups))
            size = ptx.select(segment <= table.groups, ptx.smaller(stated_size, rows), rows)
            end = ptx.smaller(rows_before + _capped_prefix_sum(size, rows), rows)
            start = ptx.select(lane > 0, ptx.shuffle_from(end, (lane - 1) & 31), rows_before)
            tiles_through = tiles_before + ptx.warp_prefix_sum((end - start + height - 1) // height)
            entry = table.address + Int64(set_index * segments_per_set + segment + 1) * 8
            ptx.store_vector("global", entry, [set_index * rows + end, tiles_through], when=segment < segments_per_set)
            rows_before = ptx.shuffle_from(end, 31)
            tiles_before = ptx.shuffle_from(tiles_through, 31)
            first_segment += 32
        set_index += 1
