"""Sets of keys that a block can walk more than once, and the two things it does on such a walk.

A walk hands each thread a vector's worth of keys at a time, with their indices. A key and its
complemented index make one 64-bit rank. No two ranks are equal, and the larger is the better.
"""

import functools
from typing import Any, NamedTuple

from cutlass import Boolean, Uint32, Uint64, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows

# Vectors that a thread has in flight while it rereads chunks.
_LOADS = 4


class Ranking(NamedTuple):
    """rank = key << index_bits | ~index, with no more index bits than needed, so that ranges are tight."""

    index_bits: Uint32

    @property
    def last(self) -> Uint32:
        return (Uint32(1) << self.index_bits) - 1

    def rank(self, key: Uint32, index: Uint32) -> Uint64:
        return Uint64(key) * Uint64(self.last + 1) + Uint64(self.last - index)

    def key_of(self, rank: Uint64) -> Uint32:
        return Uint32(rank >> Uint64(self.index_bits))

    def index_of(self, rank: Uint64) -> Uint32:
        return ~Uint32(rank) & self.last

    def lowest(self, key: Uint32) -> Uint64:
        return self.rank(key, self.last)

    def highest(self, key: Uint32) -> Uint64:
        return self.rank(key, Uint32(0))


def ranking_for(count: Uint32) -> Ranking:
    return Ranking(ptx.bit_length(ptx.larger(count, Uint32(1)) - 1))


class Table(NamedTuple):
    """`length` keys in shared memory."""

    address: Uint32
    length: Uint32


class Ranks(NamedTuple):
    """`count` ranks in shared memory. They can only be counted."""

    address: Uint32
    count: Uint32


class Whole(NamedTuple):
    """All the elements of a row."""

    row: rows.Row

    @property
    def items(self) -> Uint32:
        return self.row.vectors

    @property
    def length(self) -> Uint32:
        return self.row.length

    def fetch(self, items: list[Uint32], bits: int) -> list[tuple[list[Uint32], Uint32]]:
        """For each position of the walk, a vector's words and the index of its first element."""
        loaded = rows.load_vectors(self.row, items, bits, "global.nc")
        return [(loaded[i], rows.first_index(self.row, vector, bits)) for i, vector in enumerate(items)]

    def keys(self, words: list[Uint32], bits: int) -> list[Uint32]:
        return rows.keys_of(words, self.row.order, bits)


class Chunks(NamedTuple):
    """The elements of a row that lie in `count` chunks, whose ranks are listed in shared memory."""

    whole: Any  # a source such as Whole, whose items are the row's vectors
    shift: Uint32
    address: Uint32
    count: Uint32
    ranking: Ranking  # of the chunks

    @property
    def items(self) -> Uint32:
        return self.count << self.shift

    @property
    def length(self) -> Uint32:
        return self.whole.length

    def _vector(self, item: Uint32) -> Uint32:
        """The vector at a position of the walk, or one past the row at a position past the walk."""
        listed = (item >> self.shift) < self.count
        number = self.ranking.index_of(ptx.load("shared", self.address + (item >> self.shift) * 8, when=listed))
        return ptx.select(listed, (number << self.shift) + (item & ((Uint32(1) << self.shift) - 1)), self.whole.items)

    def fetch(self, items: list[Uint32], bits: int) -> Any:
        return self.whole.fetch(list(map(self._vector, items)), bits)

    def keys(self, words: list[Uint32], bits: int) -> Any:
        return self.whole.keys(words, bits)


class Count(NamedTuple):
    """Counts the ranks from `high` down to `high - reach`, in bins 2**shift wide. Bin 0 is the best."""

    ranking: Ranking
    high: Uint64
    reach: Uint64
    shift: Uint32
    bins: Uint32

    def bin_address(self, rank: Uint64) -> Uint32:
        return self.bins + Uint32((self.high - rank) >> Uint64(self.shift)) * 4

    def take(self, ranks: list[Uint64], exist: list[Boolean]) -> None:
        for rank, exists in zip(ranks, exist, strict=True):
            ptx.increment(self.bin_address(rank), exists & (self.high - rank <= self.reach))


class Keep(NamedTuple):
    """Lists the ranks from `low` up, in any order. The counter counts on when the list is full."""

    ranking: Ranking
    low: Uint64
    counter: Uint32
    address: Uint32
    capacity: Uint32

    def take(self, ranks: list[Uint64], exist: list[Boolean]) -> None:
        _append(self, ranks, [exists & (rank >= self.low) for rank, exists in zip(ranks, exist, strict=True)])


class KeepUpTo(NamedTuple):
    """The same, but for the ranks above `high`."""

    keep: Keep
    high: Uint64

    @property
    def ranking(self) -> Ranking:
        return self.keep.ranking

    def take(self, ranks: list[Uint64], exist: list[Boolean]) -> None:
        self.keep.take(ranks, [exists & (rank <= self.high) for rank, exists in zip(ranks, exist, strict=True)])


@cute.jit
def _append(keep: Keep, ranks: list[Uint64], passed: list[Boolean]) -> None:
    mine = sum([Uint32(flag) for flag in passed], Uint32(0))
    if ptx.warp_any(functools.reduce(Boolean.__or__, passed)):
        through = ptx.warp_prefix_sum(mine)
        place = ptx.shuffle_from(ptx.fetch_add(keep.counter, through, ptx.lane() == 31), 31) + through - mine
        fits = place + mine <= keep.capacity
        address = keep.address + place * 8
        for i in range_constexpr(len(ranks)):
            ptx.store("shared", address, ranks[i], when=passed[i] & fits)
            address = ptx.select(passed[i], address + 8, address)


# The compiler takes a method call within a branch or a loop for a change to the object. These four hide theirs.
def _fetch(source: Any, items: list[Uint32], bits: int) -> Any:
    return source.fetch(items, bits)


def _keys(source: Any, words: list[Uint32], bits: int) -> Any:
    return source.keys(words, bits)


def _take(visitor: Count | Keep | KeepUpTo, ranks: list[Uint64], exist: list[Boolean]) -> None:
    visitor.take(ranks, exist)


def _visit(visitor: Count | Keep | KeepUpTo, keys: list[Uint32], first: Uint32, length: Uint32) -> None:
    ranks = [visitor.ranking.rank(key, first + i) for i, key in enumerate(keys)]
    visitor.take(ranks, [first + i < length for i in range(len(keys))])


@cute.jit
def walk(source: Any, visitor: Any, threads: int, bits: int) -> None:
    """Shows `visitor` all of a Table, of Ranks, or of a source with the methods of Whole. A warp stays together."""
    start = ptx.warp() * 32
    if const_expr(isinstance(source, Table)):
        while start * 4 < source.length:
            first = (start + ptx.lane()) * 4
            keys = ptx.load_vector("shared", source.address + first * 4, when=first < source.length)
            _visit(visitor, keys, first, source.length)
            start += threads
    elif const_expr(isinstance(source, Ranks)):
        while start < source.count:
            places = [start + i * threads + ptx.lane() for i in range(_LOADS)]
            exist = [place < source.count for place in places]
            ranks = [ptx.load("shared", source.address + places[i] * 8, Uint64, when=exist[i]) for i in range(_LOADS)]
            _take(visitor, ranks, exist)
            start += _LOADS * threads
    else:
        items = source.items
        while start < items:
            fetched = _fetch(source, [start + i * threads + ptx.lane() for i in range(_LOADS)], bits)
            for i in range_constexpr(_LOADS):
                if start + i * threads < items:
                    _visit(visitor, _keys(source, fetched[i][0], bits), fetched[i][1], source.length)
            start += _LOADS * threads
