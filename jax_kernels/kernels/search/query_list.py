"""The lists of the queries that the exhaustive search serves (exhaustive.py), one for each database of the batch.

An entry has four words: a query's number, the `factor` and the `square` of its `Query`, and padding. The entries are in
no particular order, and no result depends on it.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.search.exact import Query, Scorer
from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW, ExhaustiveArguments, ScoreArguments

_THREADS = 128


class Entry(NamedTuple):
    """The fields of a listed query's `Query` that have these names."""

    number: Uint32
    factor: Float32
    square: Float32


class QueryList(NamedTuple):
    """The list that a block serves, together with other blocks."""

    first_row: Int64  # the number of its database's first row, among the rows of all databases
    entries: Int64  # the address of its entries
    count: Uint32  # the number of its entries
    block: Uint32  # this block's number among those that serve it


def of_block(scorer: Scorer, arguments: ExhaustiveArguments, blocks: Uint32) -> QueryList:
    """The list of this block, in a grid that has so many blocks for each database."""
    database = Int64(ptx.block() // blocks)
    entries = arguments.entries + database * Int64(scorer.queries_per_database) * 16
    count = ptx.load("global", arguments.counts + database * 4)
    return QueryList(database * Int64(scorer.n), entries, count, ptx.block() % blocks)


def entry(listed: QueryList, place: Uint32) -> Entry:
    """Reads an entry. A place past the end gives the last."""
    number, *floats, _ = ptx.load_vector("global", listed.entries + Int64(ptx.smaller(place, listed.count - 1)) * 16)
    return Entry(number, *(ptx.bitcast(word, Float32) for word in floats))


def _write(arguments: ExhaustiveArguments, place: Uint32, query: Query, when: Boolean) -> None:
    words = [query.number, query.factor, query.square, Uint32(0)]
    ptx.store_vector("global", arguments.entries + Int64(place) * 16, words, when=when)


def append(scorer: Scorer, arguments: ExhaustiveArguments, query: Query, when: Boolean) -> None:
    """Adds a query to its database's list."""
    database = query.number // scorer.queries_per_database
    place = ptx.fetch_add(arguments.counts + Int64(database) * 4, 1, when)
    _write(arguments, database * scorer.queries_per_database + place, query, when)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The two kernels that start the lists: as empty, or with all queries in them."""

    @cute.kernel
    def _clear(self, counts: Int64, databases: Uint32) -> None:
        dependent_launch.wait_for_previous(leads=True)
        database = ptx.block() * _THREADS + ptx.thread()
        ptx.store("global", counts + Int64(database) * 4, Uint32(0), when=database < databases)

    @cute.kernel
    def _fill(self, scorer: Scorer, arguments: ExhaustiveArguments, query_count: Uint32) -> None:
        number = ptx.block() * (_THREADS // LANES_PER_ROW) + ptx.thread() // LANES_PER_ROW
        writes, per_database = (number < query_count) & (ptx.lane() % LANES_PER_ROW == 0), scorer.queries_per_database
        _write(arguments, number, scorer.query(ptx.smaller(number, query_count - 1)), writes)
        count = arguments.counts + Int64(number // per_database) * 4
        ptx.store("global", count, per_database, when=writes & (number % per_database == 0))

    def clear(self, stream: Any, scoring: ScoreArguments, arguments: ExhaustiveArguments) -> None:
        databases = Uint32(scoring.database.batch)
        ptx.name_kernel(self._clear, "search_clear_lists")
        self._clear(arguments.counts, databases).launch(
            grid=(ptx.ceil_div(databases, _THREADS), 1, 1),
            block=(_THREADS, 1, 1),
            use_pdl=dependent_launch.use_pdl(),
            stream=stream,
        )

    def fill(self, stream: Any, scorer: Scorer, scoring: ScoreArguments, arguments: ExhaustiveArguments) -> None:
        query_count = Uint32(scoring.queries.batch * scoring.queries.rows)
        ptx.name_kernel(self._fill, "search_list_queries")
        self._fill(scorer, arguments, query_count).launch(
            grid=(ptx.ceil_div(query_count, _THREADS // LANES_PER_ROW), 1, 1), block=(_THREADS, 1, 1), stream=stream
        )
