"""The table through which a scheduler finds the groups of a ragged product. A warp fills it from their sizes.

The rows are divided into sets, one for each member of a `vmap`. A set has a run of the rows before its first group, a
run for each group, and a run of the rows past its last.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from cutlass import Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.traced import Traced


class Run(NamedTuple):
    first_row: Uint32
    tiles_before: Uint32  # how many rows of tiles the earlier runs take


@dataclasses.dataclass(frozen=True)
class GroupTable(Traced):
    """It has an entry for each run, and one more for the end of the last."""

    address: Int64
    groups: Uint32  # in each set
    runs: Uint32  # in all

    def run(self, index: Uint32) -> Run:
        return Run(*ptx.load_vector("global.nc", self.address + Int64(index) * 8, words=2))

    def prefetch(self) -> None:
        """Each thread fetches a part into the L1 cache, so that the first search waits for memory only once."""
        ptx.asm("prefetch.global.L1 [$0];", [], self.address + Int64(ptx.smaller(ptx.thread() * 4, self.runs)) * 8)

    @cute.jit
    def find(self, tile_row: Uint32) -> Uint32:
        """The run that holds a row of tiles: the last with no more rows of tiles before it, so never an empty one."""
        low = Uint32(0)
        high = self.runs
        while high - low > 1:
            middle = (low + high) >> 1
            is_before = self.run(middle).tiles_before <= tile_row
            low = ptx.select(is_before, middle, low)
            high = ptx.select(is_before, high, middle)
        return low


def _capped_prefix_sum(value: Uint32, cap: Uint32) -> Uint32:
    """Capping every partial sum keeps sizes near 2**31 from wrapping."""
    for distance in (1, 2, 4, 8, 16):
        earlier = ptx.shuffle_from(value, (ptx.lane() - distance) & 31)
        value = ptx.smaller(value + ptx.select(ptx.lane() >= distance, earlier, 0), cap)
    return value


@cute.jit
def tabulate(table: GroupTable, height: Uint32, rows: Uint32, size_of: Callable[[Uint32, Uint32], Uint32]) -> None:
    """One warp runs this, for tiles of one height. Each set has `rows` rows, where its groups are cut off.

    `size_of(set, run)` is asked about all but a set's last run, and a run's size is under 2**31.
    """
    lane = ptx.lane()
    ptx.store_vector("global", table.address, [Uint32(0), Uint32(0)], when=lane == 0)
    each = table.groups + 2
    tiles = Uint32(0)
    number = Uint32(0)
    while number * each < table.runs:
        done = Uint32(0)
        first = Uint32(0)
        while first < each:
            run = first + lane
            given = size_of(number, ptx.smaller(run, table.groups))
            size = ptx.select(run <= table.groups, ptx.smaller(given, rows), rows)
            end = ptx.smaller(done + _capped_prefix_sum(size, rows), rows)
            start = ptx.select(lane > 0, ptx.shuffle_from(end, (lane - 1) & 31), done)
            through = tiles + ptx.warp_prefix_sum((end - start + height - 1) // height)
            entry = table.address + Int64(number * each + run + 1) * 8
            ptx.store_vector("global", entry, [number * rows + end, through], when=run < each)
            done = ptx.shuffle_from(end, 31)
            tiles = ptx.shuffle_from(through, 31)
            first += 32
        number += 1
