"""A second pass for searches with many queries, in which all the queries that need a chunk rescored share its tile.

A pair is a query and one of its k best chunks, numbered `query * k + slot`. Four small kernels sort the pairs to
rescore by their chunks, as a counting sort does. They clear a counter for each chunk, count its pairs, give it a range
of the list and cut that into tiles, and fill the list. A tile of the GEMM is then one chunk of the database times the
gathered queries of some of its pairs. So a pair costs little more than reading its query, however many queries have
duplicate winners.

Atomics decide the order within the lists, which changes from run to run. No score depends on that order.
"""

import dataclasses
from typing import Any

from cutlass import Boolean, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Scheduler, Tile
from jax_kernels.kernels.ptx import ceil_div
from jax_kernels.kernels.search import rescore
from jax_kernels.kernels.search.bias import Bias
from jax_kernels.kernels.search.planning.arguments import PairLists
from jax_kernels.kernels.search.rescore import ChosenChunks, RunnerUpTables

_THREADS = 256
# Byte offsets in `PairLists.counters`: the number of listed pairs, the number of tiles, and a counter for each chunk.
_PAIR_COUNT, _TILE_COUNT, _CHUNK_COUNTERS = 0, 4, 8


def _global_thread() -> Uint32:
    """This thread's number in the grid, which is the number of the pair or the chunk that it serves."""
    return ptx.block() * _THREADS + ptx.thread()


def _chunk_counter(lists: PairLists, chunk: Uint32) -> Int64:
    return lists.counters + _CHUNK_COUNTERS + Int64(chunk) * 4


def _launch(stream: Any, kernel: Any, name: str, threads: Uint32, *arguments: Any) -> None:
    ptx.name_kernel(kernel, name)
    kernel(*arguments).launch(
        grid=(ceil_div(threads, _THREADS), 1, 1),
        block=(_THREADS, 1, 1),
        use_pdl=dependent_launch.use_pdl(),
        stream=stream,
    )


@dataclasses.dataclass(frozen=True)
class PairSortKernels:
    """The four kernels that sort the pairs by chunk, and cut the sorted list into tiles of `tile_m` pairs."""

    tile_m: int
    has_runners_up: bool

    @cute.kernel
    def clear(self, lists: PairLists, chunks: Uint32) -> None:
        dependent_launch.wait_for_previous(leads=True)
        ptx.store(
            "global",
            lists.counters + Int64(_global_thread()) * 4,
            Uint32(0),
            when=_global_thread() < chunks + _CHUNK_COUNTERS // 4,
        )

    @cute.kernel
    def count(self, lists: PairLists, chosen: ChosenChunks, tables: RunnerUpTables) -> None:
        """Counts, for each chunk, the pairs that must be rescored."""
        dependent_launch.wait_for_previous(leads=True)
        if _global_thread() < chosen.queries * chosen.k:
            must_rescore = Boolean(True)
            if const_expr(self.has_runners_up):
                must_rescore = rescore.decide_rescoring(chosen, tables, _global_thread())
            ptx.fetch_add(_chunk_counter(lists, rescore.chunk_of(chosen, _global_thread())), 1, must_rescore)

    @cute.kernel
    def place(self, lists: PairLists, chunks: Uint32) -> None:
        """Gives each chunk a range of the list, and writes its tiles. Its counter becomes the range's start."""
        dependent_launch.wait_for_previous(leads=True)
        size = ptx.load("global", _chunk_counter(lists, _global_thread()), when=_global_thread() < chunks)
        start = ptx.fetch_add(lists.counters + _PAIR_COUNT, size, size > 0)
        tile = ptx.fetch_add(lists.counters + _TILE_COUNT, ceil_div(size, self.tile_m), size > 0)
        ptx.store("global", _chunk_counter(lists, _global_thread()), start, when=size > 0)
        end = start + size
        while start < end:
            stop = ptx.smaller(start + self.tile_m, end)
            ptx.store_vector("global", lists.tiles + Int64(tile) * 16, [start, stop, _global_thread(), Uint32(0)])
            start, tile = stop, tile + 1

    @cute.kernel
    def fill(self, lists: PairLists, chosen: ChosenChunks, tables: RunnerUpTables) -> None:
        """Writes each pair that must be rescored into its chunk's range of the list."""
        dependent_launch.wait_for_previous(leads=True)
        if _global_thread() < chosen.queries * chosen.k:
            must_rescore = Boolean(True)
            if const_expr(self.has_runners_up):
                must_rescore = ptx.load("global", tables.columns + Int64(_global_thread()) * 4) == ~Uint32(0)
            place = ptx.fetch_add(_chunk_counter(lists, rescore.chunk_of(chosen, _global_thread())), 1, must_rescore)
            ptx.store("global", lists.pairs + Int64(place) * 4, _global_thread(), when=must_rescore)

    def launch(self, stream: Any, lists: PairLists, chosen: ChosenChunks, tables: RunnerUpTables) -> None:
        """On the host: launches the four kernels in order, with a thread for each chunk or for each pair."""
        chunk_threads, pair_threads = tables.chunks + _CHUNK_COUNTERS, chosen.queries * chosen.k
        _launch(stream, self.clear, "gemm_rescore_clear", chunk_threads, lists, tables.chunks)
        _launch(stream, self.count, "gemm_rescore_count", pair_threads, lists, chosen, tables)
        _launch(stream, self.place, "gemm_rescore_place", chunk_threads, lists, tables.chunks)
        _launch(stream, self.fill, "gemm_rescore_fill", pair_threads, lists, chosen, tables)


@dataclasses.dataclass(frozen=True)
class SharedChunkTiles(Scheduler):
    """The scheduler of the tiles that `PairSortKernels` wrote. A tile's rows are positions in the list of pairs."""

    lists: PairLists
    d: Uint32  # the width of a row, which is the GEMM's K

    def clusters(self, resident: Uint32) -> Uint32:
        return resident

    def count(self) -> Uint32:
        return ptx.load("global.nc", self.lists.counters + _TILE_COUNT)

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
            self.d,
            ceil_div(self.d, self.traits.tile_k),
        )


@dataclasses.dataclass(frozen=True)
class WritePairScores(Epilogue):
    """Adds the bias to each row of a tile, and writes it to the place of that row's pair in the result."""

    address: Int64  # the address of the result, float32 [queries * k, chunk]
    pairs: Int64  # the address of the sorted list of pairs
    k: Uint32  # the number of pairs that each query has
    bias: Bias | None

    def _thread_rows(self, row: Uint32) -> list[Uint32]:
        """The rows whose accumulators this thread holds, two in each strip. `row` is the warp's first."""
        return [
            row + (64 * strip + 8 * half) + ptx.lane() // 4 for strip in range(self.traits.strips) for half in (0, 1)
        ]

    def prefetch(self, tile: Tile, row: Uint32) -> list[Uint32]:
        """Loads the number of the pair in each of this thread's rows."""
        return [
            ptx.load("global.nc", self.pairs + Int64(position) * 4, when=position < tile.row_end)
            for position in self._thread_rows(row)
        ]

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[Uint32]) -> None:
        column, offsets = 2 * (ptx.lane() % 4), range(0, self.traits.tile_n, 8)
        for i, (position, pair) in enumerate(zip(self._thread_rows(row), prefetched, strict=True)):
            scores = [accumulators[i // 2][offset // 2 + 2 * (i % 2) :][:2] for offset in offsets]
            if self.bias:
                bias_row = self.bias.row_address(pair // self.k)
                biases = [
                    self.bias.pair_to_floats(self.bias.fetch_pair(bias_row, tile.column + column, x)) for x in offsets
                ]
                scores = [list(map(self.bias.add_to, *operands)) for operands in zip(scores, biases, strict=True)]
            address = self.address + (Int64(pair) * self.traits.tile_n + Int64(column)) * 4
            for offset, values in zip(offsets, scores, strict=True):
                ptx.store_vector("global", address + 4 * offset, values, when=position < tile.row_end)
