"""The tiles of a layer of so few tokens that one warp holds all its entries, and which is therefore not sorted.

Each expert that any entry chooses is multiplied once, by all the tokens. That takes no longer than for its own tokens
would, since the time goes to reading its matrices. The expert's results go to the rows from `first * tokens` on, where
`first` is the first entry that chooses it. So an entry's row is that plus its token, and no other row is ever summed.

The memory would idle from the first product's last copies until the second's first. So each block of the first then
starts to bring a share of the second's matrices into the L2 cache.
"""

import dataclasses
from typing import ClassVar, NamedTuple, Self

from cutlass import Int64, Uint32

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.gemm.parts import Tile
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles
from jax_kernels.kernels.moe.route import load_experts
from jax_kernels.kernels.ptx import ceil_div

# Each block prefetches this much. More only delays the first product's end, which waits for these reads.
_PREFETCHED_BYTES = 48 * 1024


class Handover(NamedTuple):
    """What the first product does for the kernels after it."""

    rows: Int64  # the address at which it writes each entry's row, or -1 if the entry has none
    next_matrices: Int64  # the address of the second product's matrices
    matrix_bytes: Int64  # the size of each


@dataclasses.dataclass(frozen=True)
class ChosenExpertTiles(DenseTiles):
    """Schedules one row of tiles for each chosen expert. All tokens fit in the height of a tile."""

    announces_tiles: ClassVar[bool] = True

    index_bits: int  # the width of the integers that name the entries' experts
    experts: Int64  # the address of each entry's expert
    tokens: Uint32
    experts_per_token: Uint32
    handover: Handover | None  # Only the first product has one.
    first_entries: Uint32 | None = None  # on the device, a bit for each entry that is the first to choose an expert

    def on_device(self) -> Self:
        entry, count = ptx.lane(), self.tokens * self.experts_per_token
        (expert,) = load_experts(self.experts, self.index_bits, [entry], count, self.b_batch)
        first, exists = _lowest_bit(ptx.match_any(expert)), expert < self.b_batch
        if self.handover is not None:
            row = ptx.select(exists, first * self.tokens + entry // self.experts_per_token, ~Uint32(0))
            is_writer = (ptx.block() == 0) & (ptx.thread() < count)
            ptx.store("global", self.handover.rows + Int64(entry) * 4, row, when=is_writer)
        return dataclasses.replace(self, first_entries=ptx.ballot(exists & (first == entry)))

    def clusters(self, resident: Uint32) -> Uint32:
        return ptx.smaller(resident, self.tokens * self.experts_per_token * self.tiles_across())

    def count(self) -> Uint32:
        return ptx.count_bits(self.first_entries) * self.tiles_across()

    def _first_entry_and_expert(self, position: Uint32) -> tuple[Uint32, Uint32]:
        """Finds the `position`-th chosen expert, and gives the first entry that chooses it, and its number."""
        first = ptx.compute("fns.b32 $0, $1, 0, $2;", Uint32, self.first_entries, position + 1)
        return first, ptx.load("global.nc", self.experts + Int64(first) * (self.index_bits // 8), when=first < 32)

    def finish(self) -> None:
        if self.handover is not None:
            size = Uint32(ptx.smaller(self.handover.matrix_bytes, Int64(1 << 30)))
            shares = ceil_div(size, _PREFETCHED_BYTES)
            first, expert = self._first_entry_and_expert(ptx.block() // shares)
            offset = ptx.block() % shares * _PREFETCHED_BYTES
            address = self.handover.next_matrices + Int64(expert) * self.handover.matrix_bytes + Int64(offset)
            share = ptx.smaller(size - offset, Uint32(_PREFETCHED_BYTES))
            dependent_launch.prefetch_for_next(address, share, when=(first < 32) & (ptx.thread() == 0))

    def tile(self, number: Uint32) -> Tile:
        first, expert = self._first_entry_and_expert(number // self.tiles_across())
        column = number % self.tiles_across() * self.width
        zero, row = Uint32(0), first * self.tokens
        return Tile(
            zero, zero, expert, row, row + self.tokens, column, zero, self.k, ceil_div(self.k, self.traits.tile_k)
        )


def _lowest_bit(mask: Uint32) -> Uint32:
    return ptx.count_bits(~mask & (mask - 1))
