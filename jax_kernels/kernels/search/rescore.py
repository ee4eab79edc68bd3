"""The parts of a search's second pass, which scores the rows of each query's k best chunks again.

Each query is a batch of one row, and a tile of `b` is gathered from its chosen chunks.

Where the first pass noted runners-up, most chunks need not be rescored. At least k scores reach the k-th best maximum,
so a chunk whose runner-up is below that threshold holds no winner but its maximum, whose column is known. A tile is
then one chunk. Before it starts, each block looks through its own tiles and lists those to rescore in shared memory.
"""

import dataclasses
from typing import NamedTuple, Self

from cutlass import Boolean, Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.operands import Origins
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles
from jax_kernels.kernels.ptx import ceil_div
from jax_kernels.kernels.search.bias import Bias
from jax_kernels.kernels.search.planning.arguments import MAX_CHUNK
from jax_kernels.kernels.traced import Traced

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


class RunnersUp(NamedTuple):
    maxima: Int64  # the address of those of the chosen chunks
    columns: Int64
    words: Int64
    chunks: Uint32  # for each query, among the words


def _key(bits: Int32) -> Int32:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def chunk_of(chosen: Chosen, pair: Uint32) -> Uint32:
    return ptx.load("global.nc", chosen.address + Int64(pair) * 4)


def note_column(chosen: Chosen, tables: RunnersUp, pair: Uint32) -> Boolean:
    """Says whether one of the chosen chunks must be rescored, and writes its column, or -1 if it must."""
    query = Int64(pair // chosen.k)
    threshold = ptx.load("global.nc", tables.maxima + ((query + 1) * Int64(chosen.k) - 1) * 4, Int32)
    word = ptx.load(
        "global.nc", tables.words + (query * Int64(tables.chunks) + Int64(chunk_of(chosen, pair))) * 4, Int32
    )
    # The column took the runner-up's low bits, so they count as the highest that they could have been.
    is_listed = (_key(word) | (MAX_CHUNK - 1)) >= _key(threshold)
    ptx.store("global", tables.columns + Int64(pair) * 4, ptx.select(is_listed, -1, word & (MAX_CHUNK - 1)))
    return is_listed


@dataclasses.dataclass(frozen=True)
class EveryChunk(DenseTiles):
    chosen: Chosen

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        return tile._replace(b_batch=tile.batch // (self.chosen.queries // self.b_batch))


@dataclasses.dataclass(frozen=True)
class ListedChunks(EveryChunk):
    tables: RunnersUp

    def clusters(self, resident: Uint32) -> Uint32:
        count = super().count()
        return ptx.smaller(count, ptx.larger(resident, ceil_div(count, _CAPACITY)))

    @cute.jit
    def on_device(self) -> Self:
        """Lists this block's tiles to rescore."""
        listed, k = pipeline.epilogue_memory(self.traits), self.chosen.k
        ptx.store("shared", listed, Uint32(0), when=ptx.thread() == 0)
        ptx.sync_block()
        number = ptx.block() + ptx.thread() * ptx.blocks()
        while number < self.batch * k:
            is_listed = note_column(self.chosen, self.tables, number)
            ptx.store("shared", listed + 4 + ptx.fetch_add(listed, 1, is_listed) * 4, number, when=is_listed)
            number += 128 * (1 + self.traits.consumers) * ptx.blocks()
        ptx.sync_block()
        return self

    def count(self) -> Uint32:
        """The kernel steps through the numbers by the number of blocks, so this gives it as many as are listed."""
        return ptx.load("shared", pipeline.epilogue_memory(self.traits)) * ptx.blocks()

    def tile(self, number: Uint32) -> Tile:
        return super().tile(ptx.load("shared", pipeline.epilogue_memory(self.traits) + 4 + number // ptx.blocks() * 4))


@dataclasses.dataclass(frozen=True)
class ChosenChunks(Origins):
    """Each piece of a tile of the database is one of the query's chosen chunks."""

    chosen: Chosen

    def starts(self, tile: Tile, corner: Uint32, pieces: int) -> list[Uint32]:
        return [self.chosen.row_of(tile, corner + piece * self.chosen.chunk) for piece in range(pieces)]


@dataclasses.dataclass(frozen=True)
class WriteScores(Epilogue):
    """A query is the first row of its tile, which the first four lanes hold."""

    address: Int64
    n: Uint32  # scores for each query
    chosen: Chosen
    bias: Bias | None

    def prefetch(self, tile: Tile, row: Uint32) -> list[list[Uint32]]:
        if not self.bias:
            return []
        start, chunk = self.bias.row_of(tile.batch), self.chosen.chunk
        firsts = [
            self.chosen.row_of(tile, tile.column + i) + ptx.lane() % 4 * 2 for i in range(0, self.traits.tile_n, chunk)
        ]
        return [self.bias.fetch_pair(start, first, offset) for first in firsts for offset in range(0, chunk, 8)]

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[list[Uint32]]) -> None:
        column = tile.column + 2 * ptx.lane()
        address = self.address + (Int64(tile.batch) * Int64(self.n) + Int64(column)) * 4
        for group in range(self.traits.tile_n // 8):
            scores = accumulators[0][4 * group :][:2]
            scores = list(map(self.bias.added, scores, self.bias.pair(prefetched[group]))) if self.bias else scores
            is_inside = (ptx.lane() < 4) & (column + 8 * group < self.n)
            ptx.store_vector("global", address + 32 * group, scores, when=is_inside)
