"""The schedulers of products over a block of tokens, of which only the first few count, in a number on the device.

The others are ignored tokens, for which nothing is read or written. With few tokens left, x's gradient has too few
tiles for the GPU. So there the device also chooses into how many slices to cut K, and a second kernel adds those up in
their order.
"""

import dataclasses
from typing import Any, Self

from cutlass import Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Tile
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles, DisjointTiles
from jax_kernels.kernels.ptx import ceil_div

_THREADS = 256
_WAVE_COST = 840  # the cost of a wave of unsliced tiles, which is a multiple of every number of slices
_SLICE_COST = 16  # the cost of adding up one more slice
_SLICES_RADIX = 16  # A cost and its number of slices share one integer, so that one minimum finds both.


@dataclasses.dataclass(frozen=True)
class CountedRowTiles(DenseTiles):
    """Schedules a product whose rows are the tokens."""

    tokens: Int64  # the address of their number

    def on_device(self) -> Self:
        return dataclasses.replace(self, m=ptx.load("global.nc", self.tokens))


@dataclasses.dataclass(frozen=True)
class CountedKTiles(DisjointTiles):
    """Schedules a product that sums over the tokens.

    Without any, a product that adds has no tiles. One that stores gets a step that lies outside both operands.
    """

    tokens: Int64  # the address of their number
    adds: bool
    first_k: Uint32 | None = None  # on the device

    def on_device(self) -> Self:
        count, tile_k = ptx.load("global.nc", self.tokens), self.traits.tile_k
        m = ptx.select(count == 0, 0, self.m) if self.adds else self.m
        first_k = ptx.select(count == 0, ceil_div(self.k, tile_k) * tile_k, 0)
        return dataclasses.replace(self, m=m, k=ptx.larger(count, Uint32(1)), first_k=first_k)

    def tile(self, number: Uint32) -> Tile:
        return super().tile(number)._replace(first_k=self.first_k)


@dataclasses.dataclass(frozen=True)
class CountedSlicedTiles(CountedRowTiles):
    """Gives each slice of K a member of the result's batch, and on the device lowers `batch` to the slices in use."""

    resident: Uint32  # the number of clusters that run at once
    max_slices: int

    def on_device(self) -> Self:
        whole = dataclasses.replace(super().on_device(), batch=Uint32(1))
        best, steps = ~Uint32(0), ceil_div(self.k, self.traits.tile_k)
        for slices in range(1, self.max_slices + 1):
            waves = (whole.count() * slices + self.resident - 1) // self.resident
            cost = waves * (_WAVE_COST // slices) + _SLICE_COST * slices
            best = ptx.select(steps >= slices, ptx.smaller(best, cost * _SLICES_RADIX + slices), best)
        return dataclasses.replace(whole, batch=best % _SLICES_RADIX)

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        first, end = (tile.steps * (tile.batch + i) // self.batch for i in (0, 1))
        return tile._replace(first_k=first * self.traits.tile_k, steps=end - first)


@dataclasses.dataclass(frozen=True)
class SliceSum:
    """Adds the later slices to the first. A thread owns four neighbouring sums at a time."""

    @cute.kernel
    def kernel(self, scheduler: CountedSlicedTiles, sums: Int64) -> None:
        slice_bytes, used = Int64(scheduler.m) * Int64(scheduler.n) * 4, scheduler.on_device()
        slices, end = used.batch, ptx.select(used.batch > 1, Int64(used.m) * Int64(used.n) * 4, 0)
        offset = Int64(ptx.block() * _THREADS + ptx.thread()) * 16
        while offset < end:
            _add_slices(sums + offset, slice_bytes, slices, scheduler.max_slices)
            offset += Int64(ptx.blocks()) * (_THREADS * 16)

    def launch(self, stream: Any, scheduler: CountedSlicedTiles, sums: Int64) -> None:
        ptx.name_kernel(self.kernel, "loss_tokens_gradient_slices")
        self.kernel(scheduler, sums).launch(grid=(8 * scheduler.resident, 1, 1), block=(_THREADS, 1, 1), stream=stream)


def _add_slices(address: Int64, slice_bytes: Int64, slices: Uint32, max_slices: int) -> None:
    terms = [ptx.load_vector("global", address + slice_bytes * i, Float32, when=slices > i) for i in range(max_slices)]
    ptx.store_vector("global", address, [sum(column[1:], column[0]) for column in zip(*terms, strict=True)])
