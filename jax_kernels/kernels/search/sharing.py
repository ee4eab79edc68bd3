"""A second pass in which all the queries that need a chunk rescored share it, for searches with many queries.

A pair is a query and one of its k best chunks, numbered `query * k + slot`. Four small kernels sort the pairs to
rescore by their chunks: they clear a counter for each chunk, count its pairs, give it a stretch of the list and cut
that into tiles, and fill the list. A tile of the GEMM is then one chunk of the database times the gathered queries of
some of its pairs. So a pair costs little more than reading its query, however many queries have duplicate winners.

Atomics decide the order within the lists, which changes from run to run. No score depends on that order.
"""

import dataclasses
from typing import Any

from cutlass import Boolean, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import overlap, ptx
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Scheduler, Tile
from jax_kernels.kernels.ptx import ceil_div
from jax_kernels.kernels.search import rescore
from jax_kernels.kernels.search.bias import Bias
from jax_kernels.kernels.search.planning.arguments import Lists
from jax_kernels.kernels.search.rescore import Chosen, RunnersUp

_THREADS = 256
# The counters are those of the pairs and of the tiles, and then one for each chunk.
_PAIRS, _TILES, _CHUNKS = 0, 4, 8


def _item() -> Uint32:
    return ptx.block() * _THREADS + ptx.thread()


def _counter(lists: Lists, chunk: Uint32) -> Int64:
    return lists.counters + _CHUNKS + Int64(chunk) * 4


@dataclasses.dataclass(frozen=True)
class PairSortKernels:
    tile_m: int
    has_runners_up: bool

    @cute.kernel
    def clear(self, lists: Lists, chunks: Uint32) -> None:
        overlap.follow(leads=True)
        ptx.store("global", lists.counters + Int64(_item()) * 4, Uint32(0), when=_item() < chunks + _CHUNKS // 4)

    @cute.kernel
    def count(self, lists: Lists, chosen: Chosen, tables: RunnersUp) -> None:
        overlap.follow(leads=True)
        if _item() < chosen.queries * chosen.k:
            is_listed = Boolean(True)
            if const_expr(self.has_runners_up):
                is_listed = rescore.note_column(chosen, tables, _item())
            ptx.fetch_add(_counter(lists, rescore.chunk_of(chosen, _item())), 1, is_listed)

    @cute.kernel
    def place(self, lists: Lists, chunks: Uint32) -> None:
        """Each chunk's counter becomes the start of its stretch."""
        overlap.follow(leads=True)
        size = ptx.load("global", _counter(lists, _item()), when=_item() < chunks)
        start = ptx.fetch_add(lists.counters + _PAIRS, size, size > 0)
        tile = ptx.fetch_add(lists.counters + _TILES, ceil_div(size, self.tile_m), size > 0)
        ptx.store("global", _counter(lists, _item()), start, when=size > 0)
        end = start + size
        while start < end:
            stop = ptx.smaller(start + self.tile_m, end)
            ptx.store_vector("global", lists.tiles + Int64(tile) * 16, [start, stop, _item(), Uint32(0)])
            start, tile = stop, tile + 1

    @cute.kernel
    def fill(self, lists: Lists, chosen: Chosen, tables: RunnersUp) -> None:
        overlap.follow(leads=True)
        if _item() < chosen.queries * chosen.k:
            is_listed = Boolean(True)
            if const_expr(self.has_runners_up):
                is_listed = ptx.load("global", tables.columns + Int64(_item()) * 4) == ~Uint32(0)
            place = ptx.fetch_add(_counter(lists, rescore.chunk_of(chosen, _item())), 1, is_listed)
            ptx.store("global", lists.pairs + Int64(place) * 4, _item(), when=is_listed)

    def launch(self, stream: Any, lists: Lists, chosen: Chosen, tables: RunnersUp) -> None:
        """On the host."""
        by_chunk, by_pair = (tables.chunks + _CHUNKS, tables.chunks), (chosen.queries * chosen.k, chosen, tables)
        for name, (items, *given) in {"clear": by_chunk, "count": by_pair, "place": by_chunk, "fill": by_pair}.items():
            ptx.name_kernel(kernel := getattr(self, name), f"gemm_rescore_{name}")
            grid = ceil_div(items, _THREADS), 1, 1
            kernel(lists, *given).launch(grid=grid, block=(_THREADS, 1, 1), use_pdl=overlap.allowed(), stream=stream)


@dataclasses.dataclass(frozen=True)
class SharedChunks(Scheduler):
    """A tile's rows are positions in the list of pairs."""

    lists: Lists
    k: Uint32  # the contracted size

    def clusters(self, resident: Uint32) -> Uint32:
        return resident

    def count(self) -> Uint32:
        return ptx.load("global.nc", self.lists.counters + _TILES)

    def tile(self, number: Uint32) -> Tile:
        (start, stop, chunk, _), zero = ptx.load_vector("global.nc", self.lists.tiles + Int64(number) * 16), Uint32(0)
        return Tile(
            zero,
            zero,
            zero,
            start,
            stop,
            chunk * self.traits.tile_n,
            zero,
            self.k,
            ceil_div(self.k, self.traits.tile_k),
        )


@dataclasses.dataclass(frozen=True)
class WritePairs(Epilogue):
    address: Int64  # of [pairs, chunk] scores
    pairs: Int64
    k: Uint32  # pairs for each query
    bias: Bias | None

    def _rows(self, row: Uint32) -> list[Uint32]:
        return [
            row + (64 * strip + 8 * half) + ptx.lane() // 4 for strip in range(self.traits.strips) for half in (0, 1)
        ]

    def prefetch(self, tile: Tile, row: Uint32) -> list[Uint32]:
        return [ptx.load("global.nc", self.pairs + Int64(own) * 4, when=own < tile.row_end) for own in self._rows(row)]

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[Uint32]) -> None:
        column, offsets = 2 * (ptx.lane() % 4), range(0, self.traits.tile_n, 8)
        for i, (own, pair) in enumerate(zip(self._rows(row), prefetched, strict=True)):
            scores = [accumulators[i // 2][offset // 2 + 2 * (i % 2) :][:2] for offset in offsets]
            if self.bias:
                start = self.bias.row_of(pair // self.k)
                biases = [self.bias.pair(self.bias.fetch_pair(start, tile.column + column, x)) for x in offsets]
                scores = [list(map(self.bias.added, *both)) for both in zip(scores, biases, strict=True)]
            address = self.address + (Int64(pair) * self.traits.tile_n + Int64(column)) * 4
            for offset, values in zip(offsets, scores, strict=True):
                ptx.store_vector("global", address + 4 * offset, values, when=own < tile.row_end)
