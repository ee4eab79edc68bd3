"""Sets of keys that a block can iterate over more than once, and the visitors that it applies to them.

A source is such a set: a KeyTable, a RankList or any VectorSource. `walk` makes one pass over a source, and hands each
thread's visitor a vector's worth of ranks at a time. The visitor either counts them in bins (Histogram) or lists those
that reach a threshold (ListAppender).

A rank is a key and its complemented index in one 64-bit integer. No two ranks are equal, and the larger is the better,
so the lower index wins among equal keys.
"""

import functools
from typing import Any, NamedTuple, Protocol

from cutlass import Boolean, Uint32, Uint64, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows

# The loads that a thread has in flight while it walks a row, chunks of a row, or a list of ranks.
_LOADS = 4


class Ranking(NamedTuple):
    """Packs a key and an index into a rank, and unpacks them: rank = key << index_bits | (max_index - index).

    It has no more index bits than are needed, so that a range of ranks, which a histogram must cover, is tight.
    """

    index_bits: Uint32

    @property
    def max_index(self) -> Uint32:
        return (Uint32(1) << self.index_bits) - 1

    def rank(self, key: Uint32, index: Uint32) -> Uint64:
        return Uint64(key) * Uint64(self.max_index + 1) + Uint64(self.max_index - index)

    def key_of(self, rank: Uint64) -> Uint32:
        return Uint32(rank >> Uint64(self.index_bits))

    def index_of(self, rank: Uint64) -> Uint32:
        return ~Uint32(rank) & self.max_index

    def lowest(self, key: Uint32) -> Uint64:
        """The lowest rank that has this key."""
        return self.rank(key, self.max_index)

    def highest(self, key: Uint32) -> Uint64:
        """The highest rank that has this key."""
        return self.rank(key, Uint32(0))


def ranking_for(count: Uint32) -> Ranking:
    """Gives the Ranking for indices below `count`."""
    return Ranking(ptx.bit_length(ptx.larger(count, Uint32(1)) - 1))


class KeyTable(NamedTuple):
    """A source of `length` 32-bit keys in shared memory. A key's index is its position in the table."""

    address: Uint32
    length: Uint32


class RankList(NamedTuple):
    """A source of `count` ranks in shared memory. It may only be walked with a Histogram."""

    address: Uint32
    count: Uint32


class VectorSource(Protocol):
    """A source whose elements are loaded from global memory, a vector at a time."""

    @property
    def items(self) -> Uint32:
        """The number of vectors in a walk."""

    @property
    def length(self) -> Uint32:
        """A walk ignores the elements whose index is not below this."""

    def fetch(self, items: list[Uint32], bits: int) -> list[tuple[list[Uint32], Uint32]]:
        """Loads the vectors at these positions of the walk. Gives each one's words and its first element's index."""

    def keys(self, words: list[Uint32], bits: int) -> list[Uint32]:
        """Gives the key of each element in the words of one vector."""


class WholeRow(NamedTuple):
    """A VectorSource of all the elements of a row."""

    row: rows.Row

    @property
    def items(self) -> Uint32:
        return self.row.vectors

    @property
    def length(self) -> Uint32:
        return self.row.length

    def fetch(self, items: list[Uint32], bits: int) -> list[tuple[list[Uint32], Uint32]]:
        loaded = rows.load_vectors(self.row, items, bits, "global.nc")
        return [(loaded[i], rows.first_index(self.row, vector, bits)) for i, vector in enumerate(items)]

    def keys(self, words: list[Uint32], bits: int) -> list[Uint32]:
        return rows.keys_of(words, self.row.order, bits)


class ListedChunks(NamedTuple):
    """A VectorSource of those elements of a row that lie in `count` of its chunks."""

    row_source: VectorSource  # a source such as WholeRow, whose items are the row's vectors
    shift: Uint32  # A chunk is 2**shift vectors.
    address: Uint32  # the address in shared memory of the chunks' ranks
    count: Uint32
    ranking: Ranking  # unpacks a chunk's index from its rank

    @property
    def items(self) -> Uint32:
        return self.count << self.shift

    @property
    def length(self) -> Uint32:
        return self.row_source.length

    def _vector_at(self, item: Uint32) -> Uint32:
        """Maps a position in the walk to a vector of the row. A position past the walk gives a vector past the row."""
        is_listed = (item >> self.shift) < self.count
        chunk = self.ranking.index_of(ptx.load("shared", self.address + (item >> self.shift) * 8, when=is_listed))
        return ptx.select(
            is_listed, (chunk << self.shift) + (item & ((Uint32(1) << self.shift) - 1)), self.row_source.items
        )

    def fetch(self, items: list[Uint32], bits: int) -> list[tuple[list[Uint32], Uint32]]:
        return self.row_source.fetch(list(map(self._vector_at, items)), bits)

    def keys(self, words: list[Uint32], bits: int) -> list[Uint32]:
        return self.row_source.keys(words, bits)


class Histogram(NamedTuple):
    """A visitor that counts the ranks from `high` down to `high - extent`, in bins 2**shift wide. Bin 0 is the best."""

    ranking: Ranking
    high: Uint64
    extent: Uint64
    shift: Uint32
    bins: Uint32  # the address in shared memory of the bins, which are a word each

    def bin_address(self, rank: Uint64) -> Uint32:
        return self.bins + Uint32((self.high - rank) >> Uint64(self.shift)) * 4

    def take(self, ranks: list[Uint64], is_valid: list[Boolean]) -> None:
        for rank, valid in zip(ranks, is_valid, strict=True):
            ptx.increment(self.bin_address(rank), valid & (self.high - rank <= self.extent))


class ListAppender(NamedTuple):
    """A visitor that appends the ranks from `low` up to a list in shared memory, in any order.

    The counter goes on counting when the list is full, so a count above `capacity` shows an overflow.
    """

    ranking: Ranking
    low: Uint64
    counter: Uint32  # the address in shared memory of the list's length, which must start at zero
    address: Uint32  # the address of the list
    capacity: Uint32

    def take(self, ranks: list[Uint64], is_valid: list[Boolean]) -> None:
        _append(self, ranks, [valid & (rank >= self.low) for rank, valid in zip(ranks, is_valid, strict=True)])


class BoundedListAppender(NamedTuple):
    """A visitor that lists ranks as `keep` does, but leaves out those above `high`."""

    keep: ListAppender
    high: Uint64

    @property
    def ranking(self) -> Ranking:
        return self.keep.ranking

    def take(self, ranks: list[Uint64], is_valid: list[Boolean]) -> None:
        self.keep.take(ranks, [valid & (rank <= self.high) for rank, valid in zip(ranks, is_valid, strict=True)])


Visitor = Histogram | ListAppender | BoundedListAppender


@cute.jit
def _append(keep: ListAppender, ranks: list[Uint64], passed: list[Boolean]) -> None:
    """Appends the ranks that passed to the list, with one atomic for the whole warp."""
    lane_count = sum([Uint32(flag) for flag in passed], Uint32(0))
    if ptx.warp_any(functools.reduce(Boolean.__or__, passed)):
        inclusive_sum = ptx.warp_prefix_sum(lane_count)
        position = (
            ptx.shuffle_from(ptx.fetch_add(keep.counter, inclusive_sum, ptx.lane() == 31), 31)
            + inclusive_sum
            - lane_count
        )
        fits = position + lane_count <= keep.capacity
        address = keep.address + position * 8
        for i in range_constexpr(len(ranks)):
            ptx.store("shared", address, ranks[i], when=passed[i] & fits)
            address = ptx.select(passed[i], address + 8, address)


# CuTeDSL assumes that a method call inside a dynamic branch or loop changes its object, and so carries the object
# through that branch or loop. These four functions hide the method calls of `walk` from it.
def _fetch(source: VectorSource, items: list[Uint32], bits: int) -> list[tuple[list[Uint32], Uint32]]:
    return source.fetch(items, bits)


def _keys(source: VectorSource, words: list[Uint32], bits: int) -> list[Uint32]:
    return source.keys(words, bits)


def _take(visitor: Visitor, ranks: list[Uint64], is_valid: list[Boolean]) -> None:
    visitor.take(ranks, is_valid)


def _visit(visitor: Visitor, keys: list[Uint32], first: Uint32, length: Uint32) -> None:
    ranks = [visitor.ranking.rank(key, first + i) for i, key in enumerate(keys)]
    visitor.take(ranks, [first + i < length for i in range(len(keys))])


@cute.jit
def walk(source: Any, visitor: Visitor, threads: int, bits: int) -> None:
    """Passes every rank of a source to `visitor.take`, with flags that say which of the ranks are valid.

    The source is a KeyTable, a RankList or a VectorSource. The block's threads share the work, and a
    warp's lanes stay converged, so a visitor may use shuffles and votes.
    """
    start = ptx.warp() * 32
    if const_expr(isinstance(source, KeyTable)):
        while start * 4 < source.length:
            first = (start + ptx.lane()) * 4
            keys = ptx.load_vector("shared", source.address + first * 4, when=first < source.length)
            _visit(visitor, keys, first, source.length)
            start += threads
    elif const_expr(isinstance(source, RankList)):
        while start < source.count:
            positions = [start + i * threads + ptx.lane() for i in range(_LOADS)]
            is_valid = [position < source.count for position in positions]
            ranks = [
                ptx.load("shared", source.address + positions[i] * 8, Uint64, when=is_valid[i]) for i in range(_LOADS)
            ]
            _take(visitor, ranks, is_valid)
            start += _LOADS * threads
    else:
        items = source.items
        while start < items:
            fetched = _fetch(source, [start + i * threads + ptx.lane() for i in range(_LOADS)], bits)
            for i in range_constexpr(_LOADS):
                if start + i * threads < items:
                    _visit(visitor, _keys(source, fetched[i][0], bits), fetched[i][1], source.length)
            start += _LOADS * threads
