"""The GEMM parts of a search's second pass, which scores the rows of each query's k best chunks again.

Each query is a member of the GEMM's batch, with one row, and a tile of `b` is gathered from its chosen chunks. A pair
is a query and one of those chunks, and is numbered `query * k + slot`.

Where the first pass wrote runners-up, most chunks need not be rescored. At least k scores reach the k-th best maximum,
so a chunk whose runner-up is below that threshold holds no winner but its maximum, whose column is known. A tile is
then one pair. Before it starts, each block looks through its own tiles and lists those to rescore in shared memory.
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

# A block can list this many tiles. The list's length, and then the list, lie in the epilogue's shared memory.
_MAX_TILES_PER_BLOCK = 2048


@dataclasses.dataclass(frozen=True)
class ChosenChunks(Traced):
    """The numbers of each query's k best chunks."""

    chunk: int  # the number of database rows in a chunk
    address: Int64  # the address of the numbers, int32 [queries, k]
    queries: Uint32
    k: Uint32

    def database_row(self, tile: Tile, column: Uint32) -> Uint32:
        """The row of the database that a column of the result comes from."""
        entry = Int64(tile.batch) * Int64(self.k) + Int64(ptx.smaller(column // self.chunk, self.k - 1))
        return ptx.load("global.nc", self.address + entry * 4) * self.chunk + column % self.chunk


class RunnerUpTables(NamedTuple):
    """The arrays with which the kernel decides which chunks to rescore."""

    maxima: Int64  # the address of the chosen chunks' maxima, [queries, k]
    columns: Int64  # the address of the result that has the columns of those maxima, [queries, k]
    words: Int64  # the address of the first pass's packed runners-up (summaries.py), [queries, chunks]
    chunks: Uint32


def _ordered_bits(bits: Int32) -> Int32:
    """Maps the bits of a float32 to a signed integer that is ordered as the floats are."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def chunk_of(chosen: ChosenChunks, pair: Uint32) -> Uint32:
    """The number of a pair's chunk."""
    return ptx.load("global.nc", chosen.address + Int64(pair) * 4)


def decide_rescoring(chosen: ChosenChunks, tables: RunnerUpTables, pair: Uint32) -> Boolean:
    """Says whether a pair's chunk must be rescored. Writes -1 to `columns` if so, or else its maximum's column."""
    query = Int64(pair // chosen.k)
    threshold = ptx.load("global.nc", tables.maxima + ((query + 1) * Int64(chosen.k) - 1) * 4, Int32)
    word = ptx.load(
        "global.nc", tables.words + (query * Int64(tables.chunks) + Int64(chunk_of(chosen, pair))) * 4, Int32
    )
    # The column has replaced the runner-up's low bits, so those count as the highest that they could have been.
    must_rescore = (_ordered_bits(word) | (MAX_CHUNK - 1)) >= _ordered_bits(threshold)
    ptx.store("global", tables.columns + Int64(pair) * 4, ptx.select(must_rescore, -1, word & (MAX_CHUNK - 1)))
    return must_rescore


@dataclasses.dataclass(frozen=True)
class AllChunkTiles(DenseTiles):
    """The scheduler that rescores all chosen chunks. Equal runs of queries take the databases in order."""

    chosen: ChosenChunks

    def tile(self, number: Uint32) -> Tile:
        tile = super().tile(number)
        return tile._replace(b_batch=tile.batch // (self.chosen.queries // self.b_batch))


@dataclasses.dataclass(frozen=True)
class ListedChunkTiles(AllChunkTiles):
    """The scheduler that rescores only the chosen chunks whose runner-up may be a winner."""

    tables: RunnerUpTables

    def clusters(self, resident: Uint32) -> Uint32:
        count = super().count()
        return ptx.smaller(count, ptx.larger(resident, ceil_div(count, _MAX_TILES_PER_BLOCK)))

    @cute.jit
    def on_device(self) -> Self:
        """Lists those of this block's tiles that must be rescored."""
        list_address, k = pipeline.epilogue_memory(self.traits), self.chosen.k
        ptx.store("shared", list_address, Uint32(0), when=ptx.thread() == 0)
        ptx.sync_block()
        number = ptx.block() + ptx.thread() * ptx.blocks()
        while number < self.batch * k:
            must_rescore = decide_rescoring(self.chosen, self.tables, number)
            ptx.store(
                "shared", list_address + 4 + ptx.fetch_add(list_address, 1, must_rescore) * 4, number, when=must_rescore
            )
            number += 128 * (1 + self.traits.consumers) * ptx.blocks()
        ptx.sync_block()
        return self

    def count(self) -> Uint32:
        """Gives a count at which this block, which takes every `blocks`-th number, gets just its listed tiles."""
        return ptx.load("shared", pipeline.epilogue_memory(self.traits)) * ptx.blocks()

    def tile(self, number: Uint32) -> Tile:
        return super().tile(ptx.load("shared", pipeline.epilogue_memory(self.traits) + 4 + number // ptx.blocks() * 4))


@dataclasses.dataclass(frozen=True)
class ChunkOrigins(Origins):
    """Each piece of a tile of the database is one of the query's chosen chunks."""

    chosen: ChosenChunks

    def starts(self, tile: Tile, corner: Uint32, pieces: int) -> list[Uint32]:
        return [self.chosen.database_row(tile, corner + piece * self.chosen.chunk) for piece in range(pieces)]


@dataclasses.dataclass(frozen=True)
class WriteScores(Epilogue):
    """Writes the scores with their bias. The query is the tile's first row, which the first four lanes hold."""

    address: Int64  # the address of the result, float32 [queries, n]
    n: Uint32  # the number of scores for each query, which is k chunks
    chosen: ChosenChunks
    bias: Bias | None

    def prefetch(self, tile: Tile, row: Uint32) -> list[list[Uint32]]:
        """Loads this lane's raw pair of biases for every 8 columns of the tile."""
        if not self.bias:
            return []
        bias_row, chunk = self.bias.row_address(tile.batch), self.chosen.chunk
        first_columns = [
            self.chosen.database_row(tile, tile.column + i) + ptx.lane() % 4 * 2
            for i in range(0, self.traits.tile_n, chunk)
        ]
        return [
            self.bias.fetch_pair(bias_row, first, offset) for first in first_columns for offset in range(0, chunk, 8)
        ]

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[list[Uint32]]) -> None:
        column = tile.column + 2 * ptx.lane()
        address = self.address + (Int64(tile.batch) * Int64(self.n) + Int64(column)) * 4
        for group in range(self.traits.tile_n // 8):
            scores = accumulators[0][4 * group :][:2]
            if self.bias:
                scores = list(map(self.bias.add_to, scores, self.bias.pair_to_floats(prefetched[group])))
            is_inside = (ptx.lane() < 4) & (column + 8 * group < self.n)
            ptx.store_vector("global", address + 32 * group, scores, when=is_inside)
