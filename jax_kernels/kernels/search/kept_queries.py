"""A loader that does not reload the queries while a block goes from one tile of the database to the next.

Suppose that the number of stages is a multiple of a tile's steps along K. Then, once the ring of stages has gone round
on the same queries, each stage already holds the part of them that it needs next.
"""

import dataclasses
from typing import Any, Self

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Loader, Tile


@cute.jit
def _load_unless_kept(loader: Loader, tile: Tile, located: list[Any], k: Uint32, stage: Uint32) -> None:
    if ~(located[0] >= loader.traits.stages):
        _load(loader, tile, located[1:], k, stage)


def _load(loader: Loader, tile: Tile, located: list[Any], k: Uint32, stage: Uint32) -> None:
    """Hides a method call, which the compiler would take for a change to `loader` if it stood in a branch."""
    loader.load(tile, located, k, stage)


@dataclasses.dataclass(frozen=True)
class KeptQueriesLoader(Loader):
    """Wraps the loader of the queries, and skips the copies that would change nothing in their stage.

    Its history is the last tile's row and batch, and how many consecutive steps have been on those queries.
    """

    inner: Loader

    def on_device(self) -> Self:
        return dataclasses.replace(self, inner=self.inner.on_device())

    def first_history(self) -> list[Uint32]:
        return [Uint32(0), Uint32(0), Uint32(0)]

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Any]:
        """Gives the number of steps that have been on this tile's queries, and then the inner loader's values."""
        row, batch, steps = history
        ring_holds_whole_tiles = Uint32(self.traits.stages) % ptx.larger(tile.steps, Uint32(1)) == 0
        has_same_queries = (tile.row == row) & (tile.a_batch == batch) & ring_holds_whole_tiles
        return [ptx.select(has_same_queries, steps, 0), *self.inner.locate(tile, [])]

    def counted_bytes(self, located: list[Any]) -> Uint32:
        return ptx.select(located[0] >= self.traits.stages, 0, Uint32(self.inner.counted_bytes(located[1:])))

    def load(self, tile: Tile, located: list[Any], k: Uint32, stage: Uint32) -> None:
        _load_unless_kept(self.inner, tile, located, k, stage)

    def next_history(self, tile: Tile, located: list[Any]) -> list[Uint32]:
        return [tile.row, tile.a_batch, located[0] + tile.steps]
