"""Sorts the entries by expert, with a counting sort that is stable and parallel. It makes index maps only.

Each warp owns a range of the entries, and the ranges follow the order of the blocks and of their warps. A first kernel
counts each block's entries for each expert; a launch of one block has no need of it. In the second, a block adds up the
other blocks' counts, and counts its own warps' in shared memory. That gives each warp its first row for each expert.
The warp then goes through its range 32 entries at a time, and lanes with the same expert take the next rows in the
order of the lanes. Atomics only ever add integers, so the maps are the same on every run.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Boolean, Int64, Uint32, Uint64, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.schedulers import groups
from jax_kernels.kernels.moe.planning.arguments import BLOCKS_PER_WARP, EXTRA_TABLE_ROWS, TILE_HEIGHTS, RouteArguments
from jax_kernels.kernels.ptx import ceil_div

# A lane loads this many entries before it uses any. One block serves as many entries as its lanes load at once.
_LOADS_IN_FLIGHT = 4


class _Range(NamedTuple):
    start: Uint32
    end: Uint32


def _int32_address(array: Int64, index: Uint32) -> Int64:
    return array + Int64(index) * 4


def load_experts(array: Int64, index_bits: int, entries: list[Uint32], end: Uint32, groups: Uint32) -> list[Uint32]:
    """Loads the experts of some entries. One that does not exist, or is past the `end` entries, becomes `groups`."""
    index_type = Uint64 if index_bits == 64 else Uint32
    addresses = [array + Int64(entry) * (index_bits // 8) for entry in entries]
    experts = [
        ptx.load("global.nc", x, index_type, when=entry < end, otherwise=index_type(groups))
        for x, entry in zip(addresses, entries, strict=True)
    ]
    return [Uint32(ptx.smaller(expert, index_type(groups))) for expert in experts]


@dataclasses.dataclass(frozen=True)
class Route:
    """The two kernels of the counting sort.

    Shared memory has `warps + 2` arrays with a counter for each expert: one for each warp, one for the totals over all
    blocks, and one for the offsets.
    """

    index_bits: int  # the width of the integers that name the entries' experts
    max_experts: int  # the number of counters in each array
    warps: int
    ranks_experts: bool  # whether `order` has the busiest experts first, or all in numerical order

    def _counter(self, array: Uint32 | int, expert: Uint32) -> Uint32:
        """The address of an expert's counter in one of the arrays."""
        return ptx.shared_base() + (expert + array * self.max_experts) * 4

    def _total_counter(self, expert: Uint32) -> Uint32:
        """The address of the number of an expert's entries in all blocks."""
        return self._counter(self.warps, expert)

    def _offset_counter(self, expert: Uint32) -> Uint32:
        """The address of a counter that first holds an expert's entries in earlier blocks, and later its first row."""
        return self._counter(self.warps + 1, expert)

    def _warp_range(self, count: Uint32) -> _Range:
        length = ceil_div(count // (ptx.blocks() * self.warps) + 1, 32) * 32
        start = ptx.smaller((ptx.block() * self.warps + ptx.warp()) * length, count)
        return _Range(start, ptx.smaller(start + length, count))

    def _load_experts(self, args: RouteArguments, first: Uint32, end: Uint32) -> list[Uint32]:
        """Loads the experts of this lane's next entries."""
        entries = [first + 32 * i + ptx.lane() for i in range(_LOADS_IN_FLIGHT)]
        return load_experts(args.experts, self.index_bits, entries, end, args.groups)

    @cute.jit
    def _count(self, args: RouteArguments, arrays: int, array: Uint32) -> None:
        """Clears the first `arrays` arrays of counters, and counts this warp's entries in the given one."""
        expert = ptx.thread()
        while expert < args.groups:
            for number in range_constexpr(arrays):
                ptx.store("shared", self._counter(number, expert), Uint32(0))
            expert += 32 * self.warps
        ptx.sync_block()
        first, end = self._warp_range(args.count)
        while first < end:
            experts = self._load_experts(args, first, end)
            for i in range_constexpr(_LOADS_IN_FLIGHT):
                ptx.increment(self._counter(array, experts[i]), experts[i] < args.groups)
            first += 32 * _LOADS_IN_FLIGHT

    @cute.kernel
    def count(self, args: RouteArguments) -> None:
        self._count(args, 1, Uint32(0))
        ptx.sync_block()
        expert = ptx.thread()
        while expert < args.groups:
            block_count = ptx.load("shared", self._counter(0, expert))
            ptx.store("global", _int32_address(args.block_counts, ptx.block() * args.groups + expert), block_count)
            expert += 32 * self.warps

    def _add_other_blocks(self, args: RouteArguments, first: Uint32) -> None:
        """Adds this warp's share of the other blocks' counts, for a few experts in each lane."""

        def count(block: Uint32, expert: Uint32) -> Uint32:
            is_other = (block < ptx.blocks()) & (block != ptx.block()) & (expert < args.groups)
            return ptx.load("global.nc", _int32_address(args.block_counts, block * args.groups + expert), when=is_other)

        blocks = [ptx.warp() + i * self.warps for i in range(BLOCKS_PER_WARP)]
        experts = [first + 32 * i + ptx.lane() for i in range(_LOADS_IN_FLIGHT)]
        for expert, counts in [(expert, [count(block, expert) for block in blocks]) for expert in experts]:
            earlier = [ptx.select(block < ptx.block(), x, 0) for block, x in zip(blocks, counts, strict=True)]
            ptx.fetch_add(self._total_counter(expert), sum(counts), expert < args.groups)
            ptx.fetch_add(self._offset_counter(expert), sum(earlier), expert < args.groups)

    def _scan_warps(self, expert: Uint32) -> None:
        """Turns each warp's count of an expert into the number of its entries in all earlier warps and blocks."""
        counts = [ptx.load("shared", self._counter(warp, expert)) for warp in range(self.warps)]
        before = ptx.load("shared", self._offset_counter(expert))
        total = ptx.load("shared", self._total_counter(expert))
        for warp, count in enumerate(counts):
            ptx.store("shared", self._counter(warp, expert), before)
            before += count
        ptx.store("shared", self._total_counter(expert), total + sum(counts))

    @cute.jit
    def _find_first_rows(self, args: RouteArguments) -> None:
        """Run by one warp: sets each expert's offset to its first row, by a prefix sum over the totals."""
        rows_before, first = Uint32(0), Uint32(0)
        while first < args.groups:
            expert = first + ptx.lane()
            size = ptx.load("shared", self._total_counter(expert), when=expert < args.groups)
            end = rows_before + ptx.warp_prefix_sum(size)
            ptx.store("shared", self._offset_counter(expert), end - size, when=expert < args.groups)
            rows_before = ptx.shuffle_from(end, 31)
            first += 32

    def _place(self, args: RouteArguments, entry: Uint32, expert: Uint32, is_in_range: Boolean) -> None:
        """Gives one entry in each lane its row, and writes the maps in both directions."""
        exists, counter, same_expert = expert < args.groups, self._counter(ptx.warp(), expert), ptx.match_any(expert)
        taken = ptx.load("shared", counter, when=exists)
        rank = ptx.count_bits(same_expert & ptx.earlier_lanes())
        row = ptx.load("shared", self._offset_counter(expert), when=exists) + taken + rank
        ptx.sync_warp()
        ptx.store("shared", counter, taken + ptx.count_bits(same_expert), when=exists & (rank == 0))
        ptx.sync_warp()
        ptx.store("global", _int32_address(args.entries, row), entry, when=exists)
        ptx.store("global", _int32_address(args.rows, entry), ptx.select(exists, row, ~Uint32(0)), when=is_in_range)

    def _segment_size(self, set_index: Uint32, segment: Uint32) -> Uint32:
        return ptx.load("shared", self._total_counter(segment - 1), when=segment > 0)

    @cute.jit
    def _write_tables(self, args: RouteArguments) -> None:
        """Writes a table of groups for each height. The last warps do it, as they are the first to lack entries."""
        height_index = ptx.blocks() * self.warps - 1 - (ptx.block() * self.warps + ptx.warp())
        while height_index < len(TILE_HEIGHTS):
            address = args.tables + Int64(height_index * (args.groups + EXTRA_TABLE_ROWS)) * 8
            table = groups.GroupTable(address, args.groups, args.groups + 2)
            groups.tabulate(table, Uint32(TILE_HEIGHTS[0]) << height_index, args.count, self._segment_size)
            height_index += ptx.blocks() * self.warps

    @cute.jit
    def _rank(self, expert: Uint32, count: Uint32) -> Uint32:
        """The number of experts that have more entries than this one, or as many and a lower number."""
        size, other, rank = ptx.load("shared", self._total_counter(expert)), ptx.lane(), Uint32(0)
        while other < count:
            other_size = ptx.load("shared", self._total_counter(other))
            rank += Uint32((other_size > size) | ((other_size == size) & (other < expert)))
            other += 32
        return ptx.warp_reduce("add", rank)

    @cute.jit
    def _write_order(self, args: RouteArguments) -> None:
        if const_expr(self.ranks_experts):
            expert = ptx.block() * self.warps + ptx.warp()
            while expert < args.groups:
                ptx.store(
                    "global", _int32_address(args.order, self._rank(expert, args.groups)), expert, when=ptx.lane() == 0
                )
                expert += ptx.blocks() * self.warps
        else:
            expert = ptx.block() * (32 * self.warps) + ptx.thread()
            while expert < args.groups:
                ptx.store("global", _int32_address(args.order, expert), expert)
                expert += ptx.blocks() * (32 * self.warps)

    @cute.kernel
    def place(self, args: RouteArguments) -> None:
        self._count(args, self.warps + 2, ptx.warp())
        first = ptx.select(ptx.blocks() > 1, Uint32(0), args.groups)
        while first < args.groups:
            self._add_other_blocks(args, first)
            first += 32 * _LOADS_IN_FLIGHT
        ptx.sync_block()
        expert = ptx.thread()
        while expert < args.groups:
            self._scan_warps(expert)
            expert += 32 * self.warps
        ptx.sync_block()
        if ptx.warp() == 0:
            self._find_first_rows(args)
        ptx.sync_block()
        first, end = self._warp_range(args.count)
        while first < end:
            experts = self._load_experts(args, first, end)
            for i in range_constexpr(_LOADS_IN_FLIGHT):
                entry = first + 32 * i + ptx.lane()
                self._place(args, entry, experts[i], entry < end)
            first += 32 * _LOADS_IN_FLIGHT
        self._write_tables(args)
        self._write_order(args)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(RouteArguments, arguments)
        args = args._replace(count=Uint32(args.count), groups=Uint32(args.groups))
        blocks = ptx.smaller(
            ceil_div(args.count, 32 * self.warps * _LOADS_IN_FLIGHT), Uint32(BLOCKS_PER_WARP * self.warps)
        )
        block, array_bytes = (32 * self.warps, 1, 1), 4 * self.max_experts
        ptx.name_kernel(self.count, "moe_route_count")
        ptx.name_kernel(self.place, "moe_route_place")
        if blocks > 1:
            self.count(args).launch(grid=(blocks, 1, 1), block=block, smem=array_bytes, stream=stream)
        self.place(args).launch(
            grid=(blocks, 1, 1),
            block=block,
            smem=array_bytes * (self.warps + 2),
            stream=stream,
        )
