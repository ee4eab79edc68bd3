"""Sorts the entries by expert, with a counting sort that is stable and parallel. It makes index maps only.

Each warp owns a stretch of the entries, and the stretches follow the order of the blocks and of their warps. A first
kernel counts each block's entries for each expert; one block alone has no need of it. In the second, a block adds up
the other blocks' counts, and counts its own warps' in shared memory. That gives each warp its first row for each
expert. The warp then goes through its stretch 32 entries at a time, and lanes with the same expert take the next rows
in the order of the lanes. Atomics only ever add integers, so the maps are the same on every run.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Boolean, Int64, Uint32, Uint64, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.schedulers import groups
from jax_kernels.kernels.moe.planning.arguments import BLOCKS_PER_WARP, HEIGHTS, RouteArguments
from jax_kernels.kernels.ptx import ceil_div

# A warp loads this many times 32 entries before it uses any. A block with no more than that needs no other to help.
_AT_ONCE = 4


class _Stretch(NamedTuple):
    start: Uint32
    end: Uint32


def _word(array: Int64, index: Uint32) -> Int64:
    return array + Int64(index) * 4


@dataclasses.dataclass(frozen=True)
class Route:
    """Shared memory has a counter for each expert in each of `warps + 2` lists: the warps' own, and the two below."""

    bits: int  # of an expert's number
    capacity: int  # the most experts
    warps: int
    ranks_experts: bool  # whether the experts are ranked by their sizes, or listed as they come

    def _counter(self, owner: Uint32 | int, expert: Uint32) -> Uint32:
        return ptx.shared_base() + (expert + owner * self.capacity) * 4

    def _total(self, expert: Uint32) -> Uint32:
        return self._counter(self.warps, expert)

    def _before(self, expert: Uint32) -> Uint32:
        """First the expert's entries in earlier blocks, and later its first row."""
        return self._counter(self.warps + 1, expert)

    def _stretch(self, count: Uint32) -> _Stretch:
        length = ceil_div(count // (ptx.blocks() * self.warps) + 1, 32) * 32
        start = ptx.smaller((ptx.block() * self.warps + ptx.warp()) * length, count)
        return _Stretch(start, ptx.smaller(start + length, count))

    def _experts(self, job: RouteArguments, first: Uint32, end: Uint32) -> list[Uint32]:
        """Of this lane's next entries. The number of experts stands for any that does not exist."""
        kind = Uint64 if self.bits == 64 else Uint32
        entries = [first + 32 * i + ptx.lane() for i in range(_AT_ONCE)]
        addresses = [job.experts + Int64(entry) * (self.bits // 8) for entry in entries]
        pairs = zip(addresses, entries, strict=True)
        found = [ptx.load("global.nc", x, kind, when=entry < end, otherwise=kind(job.groups)) for x, entry in pairs]
        return [Uint32(ptx.smaller(expert, kind(job.groups))) for expert in found]

    @cute.jit
    def _count(self, job: RouteArguments, lists: int, owner: Uint32) -> None:
        """Clears the first lists, and counts the warp's entries in one of them."""
        expert = ptx.thread()
        while expert < job.groups:
            for number in range_constexpr(lists):
                ptx.store("shared", self._counter(number, expert), Uint32(0))
            expert += 32 * self.warps
        ptx.sync_block()
        first, end = self._stretch(job.count)
        while first < end:
            experts = self._experts(job, first, end)
            for i in range_constexpr(_AT_ONCE):
                ptx.increment(self._counter(owner, experts[i]), experts[i] < job.groups)
            first += 32 * _AT_ONCE

    @cute.kernel
    def count(self, job: RouteArguments) -> None:
        self._count(job, 1, Uint32(0))
        ptx.sync_block()
        expert = ptx.thread()
        while expert < job.groups:
            found = ptx.load("shared", self._counter(0, expert))
            ptx.store("global", _word(job.counts, ptx.block() * job.groups + expert), found)
            expert += 32 * self.warps

    def _add_blocks(self, job: RouteArguments, first: Uint32) -> None:
        """Adds this warp's share of the other blocks' counts, for a few experts in each lane."""

        def count(block: Uint32, expert: Uint32) -> Uint32:
            is_other = (block < ptx.blocks()) & (block != ptx.block()) & (expert < job.groups)
            return ptx.load("global.nc", _word(job.counts, block * job.groups + expert), when=is_other)

        blocks = [ptx.warp() + i * self.warps for i in range(BLOCKS_PER_WARP)]
        experts = [first + 32 * i + ptx.lane() for i in range(_AT_ONCE)]
        for expert, found in [(expert, [count(block, expert) for block in blocks]) for expert in experts]:
            earlier = [ptx.select(block < ptx.block(), x, 0) for block, x in zip(blocks, found, strict=True)]
            ptx.fetch_add(self._total(expert), sum(found), expert < job.groups)
            ptx.fetch_add(self._before(expert), sum(earlier), expert < job.groups)

    def _add_warps(self, expert: Uint32) -> None:
        """Each warp's count becomes the number of the expert's entries before that warp's."""
        counts = [ptx.load("shared", self._counter(warp, expert)) for warp in range(self.warps)]
        before, total = ptx.load("shared", self._before(expert)), ptx.load("shared", self._total(expert))
        for warp, count in enumerate(counts):
            ptx.store("shared", self._counter(warp, expert), before)
            before += count
        ptx.store("shared", self._total(expert), total + sum(counts))

    @cute.jit
    def _find_first_rows(self, job: RouteArguments) -> None:
        done, first = Uint32(0), Uint32(0)
        while first < job.groups:
            expert = first + ptx.lane()
            size = ptx.load("shared", self._total(expert), when=expert < job.groups)
            end = done + ptx.warp_prefix_sum(size)
            ptx.store("shared", self._before(expert), end - size, when=expert < job.groups)
            done = ptx.shuffle_from(end, 31)
            first += 32

    def _place(self, job: RouteArguments, entry: Uint32, expert: Uint32, is_own: Boolean) -> None:
        exists, counter, peers = expert < job.groups, self._counter(ptx.warp(), expert), ptx.lanes_with(expert)
        taken = ptx.load("shared", counter, when=exists)
        rank = ptx.count_bits(peers & ptx.earlier_lanes())
        row = ptx.load("shared", self._before(expert), when=exists) + taken + rank
        ptx.sync_warp()
        ptx.store("shared", counter, taken + ptx.count_bits(peers), when=exists & (rank == 0))
        ptx.sync_warp()
        ptx.store("global", _word(job.entries, row), entry, when=exists)
        ptx.store("global", _word(job.rows, entry), ptx.select(exists, row, ~Uint32(0)), when=is_own)

    def _size_of(self, member: Uint32, run: Uint32) -> Uint32:
        return ptx.load("shared", self._total(run - 1), when=run > 0)

    @cute.jit
    def _tabulate(self, job: RouteArguments) -> None:
        """The last warps do it, since they are the first to have no entries."""
        number = ptx.blocks() * self.warps - 1 - (ptx.block() * self.warps + ptx.warp())
        while number < len(HEIGHTS):
            table = groups.GroupTable(job.tables + Int64(number * (job.groups + 3)) * 8, job.groups, job.groups + 2)
            groups.tabulate(table, Uint32(HEIGHTS[0]) << number, job.count, self._size_of)
            number += ptx.blocks() * self.warps

    @cute.jit
    def _rank(self, expert: Uint32, count: Uint32) -> Uint32:
        size, other, rank = ptx.load("shared", self._total(expert)), ptx.lane(), Uint32(0)
        while other < count:
            theirs = ptx.load("shared", self._total(other))
            rank += Uint32((theirs > size) | ((theirs == size) & (other < expert)))
            other += 32
        return ptx.warp_reduce("add", rank)

    @cute.jit
    def _order(self, job: RouteArguments) -> None:
        if const_expr(self.ranks_experts):
            expert = ptx.block() * self.warps + ptx.warp()
            while expert < job.groups:
                ptx.store("global", _word(job.order, self._rank(expert, job.groups)), expert, when=ptx.lane() == 0)
                expert += ptx.blocks() * self.warps
        else:
            expert = ptx.block() * (32 * self.warps) + ptx.thread()
            while expert < job.groups:
                ptx.store("global", _word(job.order, expert), expert)
                expert += ptx.blocks() * (32 * self.warps)

    @cute.kernel
    def place(self, job: RouteArguments) -> None:
        self._count(job, self.warps + 2, ptx.warp())
        first = ptx.select(ptx.blocks() > 1, Uint32(0), job.groups)
        while first < job.groups:
            self._add_blocks(job, first)
            first += 32 * _AT_ONCE
        ptx.sync_block()
        expert = ptx.thread()
        while expert < job.groups:
            self._add_warps(expert)
            expert += 32 * self.warps
        ptx.sync_block()
        if ptx.warp() == 0:
            self._find_first_rows(job)
        ptx.sync_block()
        first, end = self._stretch(job.count)
        while first < end:
            experts = self._experts(job, first, end)
            for i in range_constexpr(_AT_ONCE):
                entry = first + 32 * i + ptx.lane()
                self._place(job, entry, experts[i], entry < end)
            first += 32 * _AT_ONCE
        self._tabulate(job)
        self._order(job)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        job = ptx.named(RouteArguments, arguments)
        job = job._replace(count=Uint32(job.count), groups=Uint32(job.groups))
        blocks = ptx.smaller(ceil_div(job.count, 32 * self.warps * _AT_ONCE), Uint32(BLOCKS_PER_WARP * self.warps))
        block, size = (32 * self.warps, 1, 1), 4 * self.capacity
        ptx.name_kernel(self.count, "moe_route_count")
        ptx.name_kernel(self.place, "moe_route_place")
        if blocks > 1:
            self.count(job).launch(grid=(blocks, 1, 1), block=block, smem=size, stream=stream)
        self.place(job).launch(
            grid=(blocks, 1, 1),
            block=block,
            smem=size * (self.warps + 2),
            stream=stream,
        )
