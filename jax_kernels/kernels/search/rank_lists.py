"""The lists in shared memory with which a block finds one query's best k rows, and the scoring of what they name.

There are three: single rows to score, whole chunks to score, and the exact ranks that reach the threshold. None can
overflow. When one of the first two passes its limit, their rows are scored. When the third does, it is sorted and cut
back to k, which raises the threshold.
"""

from typing import NamedTuple

from cutlass import Boolean, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.search import exact
from jax_kernels.kernels.search.exact import Query, Scorer, index_of_rank, key_of_rank, rank_of
from jax_kernels.kernels.search.planning import verify_memory
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, Winners
from jax_kernels.kernels.top_k import ranks

# Up to this many ranks, comparing every pair takes less time than a bitonic sort.
_MAX_PAIRWISE_SORT = 256


class RankList(NamedTuple):
    """A list of 64-bit ranks in shared memory."""

    counter: Uint32  # the address of its length
    address: Uint32
    limit: Uint32  # The list has room for this many entries, and for all that the block can append in one more step.


class BlockState(NamedTuple):
    """What a block works with: its query, the database's chunks, and the three lists."""

    query: Query
    chunk: Uint32  # the number of database rows in a chunk
    chunks: Uint32
    k: Uint32
    row_list: RankList  # Single rows to score. An entry has the key of a row's bound, and the row's index.
    chunk_list: RankList  # Chunks to score. An entry has the key of the runner-up's bound, and the best row's index.
    exact_list: RankList  # The exact ranks that reached the threshold.
    scored: Uint32  # the address of the count of the rows that have been scored


def append(target: RankList, rank: Uint64, when: Boolean) -> Boolean:
    """Appends a rank to a list, and says whether that took the list over its limit."""
    place = ptx.fetch_add(target.counter, 1, when)
    ptx.store("shared", target.address + place * 8, rank, when=when)
    return place >= target.limit


@cute.jit
def keep_best(block: BlockState, threshold: Uint64, threads: int) -> Uint64:
    """Sorts the exact ranks, keeps the best k, and gives the new threshold."""
    address, count = block.exact_list.address, ptx.load("shared", block.exact_list.counter)
    if count <= min(threads, _MAX_PAIRWISE_SORT):
        has_rank = ptx.thread() < count
        rank = ptx.load("shared", address + ptx.thread() * 8, Uint64, when=has_rank)
        place = ranks.sorted_position(rank, address, Uint32(0), ptx.select(has_rank, count, 0))
        ptx.sync_block()
        ptx.store("shared", address + place * 8, rank, when=has_rank)
    else:
        ranks.bitonic_sort(address, count, threads)
    ptx.store("shared", block.exact_list.counter, ptx.smaller(count, block.k), when=ptx.thread() == 0)
    ptx.sync_block()
    return ptx.load("shared", address + (block.k - 1) * 8, Uint64, when=count >= block.k, otherwise=threshold)


def _score_item(
    scorer: Scorer, block: BlockState, item: Uint32, listed_rows: Uint32, total: Uint32, threshold: Uint64
) -> Boolean:
    """Scores one item with this lane's group. Says whether the list of exact ranks passed its limit.

    The first `listed_rows` items are the rows in `row_list`. The rest, up to `total`, are all rows of the chunks in
    `chunk_list`. A chunk's best row is skipped there, since it is listed by itself.
    """
    is_single_row, is_first_lane = item < listed_rows, ptx.lane() % LANES_PER_ROW == 0
    address = ptx.select(
        is_single_row,
        block.row_list.address + item * 8,
        block.chunk_list.address + (item - listed_rows) // block.chunk * 8,
    )
    entry = ptx.load("shared", address, Uint64, when=item < total)
    listed_row = index_of_rank(entry)
    row = ptx.select(
        is_single_row, listed_row, (listed_row & (0 - block.chunk)) + (item - listed_rows & block.chunk - 1)
    )
    must_score = (
        (is_single_row | (row != listed_row)) & (rank_of(key_of_rank(entry), row) >= threshold) & (row < scorer.n)
    )
    ptx.increment(block.scored, must_score & is_first_lane)
    rank = scorer.rank(block.query, row, must_score, threshold)
    return append(block.exact_list, rank, (rank != 0) & is_first_lane)


@cute.jit
def score_listed(scorer: Scorer, block: BlockState, threshold: Uint64, threads: int) -> Uint64:
    """Scores all listed rows and chunks, empties those two lists, and gives the new threshold."""
    listed_rows = ptx.load("shared", block.row_list.counter)
    total = listed_rows + ptx.load("shared", block.chunk_list.counter) * block.chunk
    ptx.sync_block()
    ptx.store("shared", block.row_list.counter, Uint32(0), when=ptx.thread() == 0)
    ptx.store("shared", block.chunk_list.counter, Uint32(0), when=ptx.thread() == 0)
    first = Uint32(0)
    while first < total:
        is_over_limit = _score_item(scorer, block, first + ptx.thread() // LANES_PER_ROW, listed_rows, total, threshold)
        first += threads // LANES_PER_ROW
        if ptx.sync_block_any(is_over_limit) | (first >= total):
            threshold = keep_best(block, threshold, threads)
    ptx.sync_block()
    return threshold


def initialize(query: Query, winners: Winners, chunk: Int64, chunks: Int64, threads: int) -> BlockState:
    """Empties the lists. The block must synchronise before it uses them."""
    base, limit, k = ptx.shared_base(), Uint32(verify_memory.list_limit(threads)), Uint32(winners.k)
    ptx.store_vector("shared", base, [Uint32(0)] * 4, when=ptx.thread() == 0)
    row_list, chunk_list, exact_list = (base + verify_memory.list_offset(i, threads) for i in range(3))
    return BlockState(
        query=query,
        chunk=Uint32(chunk),
        chunks=Uint32(chunks),
        k=k,
        row_list=RankList(base, row_list, limit),
        chunk_list=RankList(base + 4, chunk_list, limit),
        exact_list=RankList(base + 8, exact_list, Uint32(winners.list_limit)),
        scored=base + 12,
    )


def scored_and_listed(block: BlockState) -> Uint32:
    """How many rows will have been scored at most, once the lists have been."""
    scored, rows, chunks = (
        ptx.load("shared", x) for x in (block.scored, block.row_list.counter, block.chunk_list.counter)
    )
    return scored + rows + chunks * block.chunk


@cute.jit
def write_winners(block: BlockState, winners: Winners, metric: str | None, scored: Uint32, threads: int) -> None:
    """Writes the query's results from the exact ranks, which must be sorted."""
    slot, count, number = ptx.thread(), ptx.load("shared", block.exact_list.counter), Int64(block.query.number)
    while slot < block.k:
        rank = ptx.load("shared", block.exact_list.address + slot * 8, Uint64, when=slot < count)
        exact.write_winner(winners, metric, number * Int64(block.k) + Int64(slot), rank, Boolean(True))
        slot += threads
    ptx.store("global", winners.scored + number * 4, scored, when=ptx.thread() == 0)
