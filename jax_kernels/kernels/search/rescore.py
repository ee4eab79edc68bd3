"""The parts of a search's second pass, which scores the rows of each query's k best chunks again.

Each query is a batch of one row, and a tile of `b` is gathered from its chosen chunks.

Where the first pass noted runners-up, most chunks need not be rescored. At least k scores reach the k-th best maximum,
so a chunk whose runner-up is below that threshold holds no winner but its maximum, whose column is known. A tile is
then one chunk. Before it starts, each block looks through its own tiles and lists those to rescore in shared memory.
"""

import dataclasses
from typing import Self

from cutlass import Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms, Vector
from jax_kernels.kernels.gemm.operands.tiles import Piece, Tiles
from jax_kernels.kernels.gemm.parts import Accumulators, Tile, Traced
from jax_kernels.kernels.gemm.schedulers.dense import Dense, ceil_div
from jax_kernels.kernels.gemm.sm90 import pipeline
from jax_kernels.kernels.search.arguments import MAX_CHUNK
from jax_kernels.kernels.search.summaries import Scores

# The most tiles for one block. Their list and its length lie where other products stage their results.
_CAPACITY = 2048


@dataclasses.dataclass(frozen=True)
class Chosen(Traced):
    """The numbers of each query's k best chunks."""

    chunk: int
    address: Int64
    queries: Uint32
    k: Uint32

    def row_of(self, tile: Tile, column: Uint32) -> Uint32:
        """The row of the database that a column of the result comes from."""
        entry = Int64(tile.batch) * Int64(self.k) + Int64(ptx.smaller(column // self.chunk, self.k - 1))
        return ptx.load("global.nc", self.address + entry * 4) * self.chunk + column % self.chunk

    def batch_of(self, query: Uint32, count: Uint32) -> Uint32:
        """Which of `count` databases, or of their biases, a query is scored against."""
        return query // (self.queries // count)


@dataclasses.dataclass(frozen=True)
class EveryChunk(Dense):
    chosen: Chosen

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        return tile._replace(b_batch=self.chosen.batch_of(tile.batch, self.b_batch))


def _key(bits: Int32) -> Int32:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@dataclasses.dataclass(frozen=True)
class ListedChunks(EveryChunk):
    maxima: Int64
    columns: Int64
    runners_up: Int64
    chunks: Uint32  # for each query, among the runners-up

    def clusters(self, resident: Uint32) -> Uint32:
        count = super().count()
        return ptx.smaller(count, ptx.larger(resident, ceil_div(count, _CAPACITY)))

    @cute.jit
    def on_device(self) -> Self:
        """Lists this block's tiles to rescore. Also writes each chunk's column, or -1 if the chunk is rescored."""
        listed, k = pipeline.staging(self.v), self.chosen.k
        ptx.store("shared", listed, Uint32(0), when=ptx.thread() == 0)
        ptx.sync_block()
        number = ptx.block() + ptx.thread() * ptx.blocks()
        while number < self.batch * k:
            query = Int64(number // k)
            chunk = ptx.load("global.nc", self.chosen.address + Int64(number) * 4)
            threshold = ptx.load("global.nc", self.maxima + ((query + 1) * Int64(k) - 1) * 4, Int32)
            word = ptx.load("global.nc", self.runners_up + (query * Int64(self.chunks) + Int64(chunk)) * 4, Int32)
            # The column took the runner-up's low bits, so they count as the highest that they could have been.
            is_listed = (_key(word) | (MAX_CHUNK - 1)) >= _key(threshold)
            ptx.store("global", self.columns + Int64(number) * 4, ptx.select(is_listed, -1, word & (MAX_CHUNK - 1)))
            ptx.store("shared", listed + 4 + ptx.fetch_add(listed, 1, is_listed) * 4, number, when=is_listed)
            number += 128 * (1 + self.v.consumers) * ptx.blocks()
        ptx.sync_block()
        return self

    def count(self) -> Uint32:
        """The kernel steps through the numbers by the number of blocks, so this gives it as many as are listed."""
        return ptx.load("shared", pipeline.staging(self.v)) * ptx.blocks()

    def tile(self, number: Uint32) -> Tile:
        return super().tile(ptx.load("shared", pipeline.staging(self.v) + 4 + number // ptx.blocks() * 4))


@dataclasses.dataclass(frozen=True)
class GatheredChunks(Tiles):
    chosen: Chosen

    def locate(self, tile: Tile) -> list[Piece]:
        firsts = range(0, self.v.tile_n, self.chosen.chunk)
        return [Piece(self.maps[0], self.chosen.row_of(tile, tile.column + first)) for first in firsts]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatheredBias(Elementwise):
    chosen: Chosen

    def batch_of(self, tile: Tile, vector: Vector) -> Uint32:
        return self.chosen.batch_of(tile.batch, vector.batch)

    def bias_position(self, tile: Tile, column: Uint32) -> Uint32:
        return self.chosen.row_of(tile, column)


@dataclasses.dataclass(frozen=True)
class WriteScores(Scores):
    address: Int64
    n: Uint32  # scores for each query

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        """A query is the first row of its tile, which the first four lanes hold."""
        (scores,) = self.scores(accumulators, prefetched)
        column = tile.column + 2 * ptx.lane()
        address = self.address + (Int64(tile.batch) * Int64(self.n) + Int64(column)) * 4
        for i in range(0, len(scores), 4):
            is_inside = (ptx.lane() < 4) & (column + 2 * i < self.n)
            ptx.store_vector("global", address + 8 * i, scores[i : i + 2], when=is_inside)
