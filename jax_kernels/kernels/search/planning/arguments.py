"""The launch arguments of the search's kernels. A plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments, Matrix
from jax_kernels.kernels.top_k.planning.arguments import TopKArguments
from jax_kernels.runtime.launch import Slot

# A chunk has at most this many database rows. It is a power of two, because a column within a chunk is packed into the
# low bits of the runner-up's score (search/summaries.py).
MAX_CHUNK = 128
# This many neighbouring lanes score one row exactly.
LANES_PER_ROW = 8
# The metric of a first pass over an Index's copy. In place of the rows' squared norms it takes a term to add to each.
INDEX_METRIC = "index"
# search/narrow_scores.py serves rows of up to this many entries, which one lane takes in one load.
NARROW_WIDTH = 4
# The centre's entries (search/centre.py) start this many words into their array. The first says whether it is used.
CENTRE_OFFSET = 4


class BiasTable(NamedTuple):
    """A [count, length] array, with a column for each row of the database. Its address is null if there is no bias."""

    address: Slot
    count: Slot
    length: Slot
    rows: Slot  # the address of each query's row number, or null if equal runs of queries take the rows in order


class SummariesArguments(NamedTuple):
    """The arguments of the first pass."""

    product: GemmArguments  # Its result holds the maxima.
    bias: BiasTable
    runners_up: Slot  # the address of the result that has the packed runners-up, of the maxima's shape, or null
    norms: Slot  # the address of the rows' squared norms, [norms_batch, n], or null
    norms_batch: Slot
    scales: Slot  # the address of the scales of 8-bit rows, float32 [the database's batch, n], or null
    longest: Slot  # the address of the result that has the largest squared norm in each chunk, [batch, chunks], or null
    pitch: Slot  # the number of entries from one row of the database to the next
    centre: Slot  # the address of the result that has the centre (centre.py), or null


class PairLists(NamedTuple):
    """The addresses of the scratch in which (query, chunk) pairs are sorted by chunk (shared_rescore.py), or nulls."""

    counters: Slot  # the number of pairs, the number of tiles, and then a counter for each chunk
    pairs: Slot  # the sorted pairs
    tiles: Slot  # four int32 for each tile: its start and its end among the sorted pairs, its chunk, and padding


class RescoreArguments(NamedTuple):
    """The arguments of the second pass, which scores each query's k best chunks again."""

    product: GemmArguments  # Each query is a member of the batch, with one row.
    bias: BiasTable
    chosen: Slot  # the address of the best chunks' numbers, [queries, k]
    k: Slot
    chunks: Slot  # the number of chunks in the database
    lists: PairLists
    # The rest are null without runners-up.
    maxima: Slot  # the address of the best chunks' maxima, [queries, k]
    columns: Slot  # the address of the result that has each maximum's column, or -1 for a rescored chunk, [queries, k]
    runners_up: Slot  # the address of the first pass's packed runners-up, [queries, chunks]


class FinalistsArguments(NamedTuple):
    """The arguments of the kernel that selects the winners after the second pass."""

    selection: TopKArguments  # Its `x` is the scores, and its `n` the number of rows in the database.
    maxima: Slot  # the address of the best chunks' maxima, [queries, k]
    chosen: Slot  # the address of those chunks' numbers, [queries, k]
    columns: Slot  # the address of the second pass's `columns`, or null if every chunk was rescored
    shift: Slot  # A chunk has 2**shift vectors of four scores.
    capacity: Slot  # how many candidates fit in the list in shared memory
    shared_bytes: Slot


class ScoreArguments(NamedTuple):
    """What it takes to score a row exactly, and to bound its score from the first pass (exact.py)."""

    queries: Matrix
    database: Matrix
    pitch: Slot  # the number of entries from one row of the database to the next
    centre: Slot  # the address of the centre that the first pass subtracted (centre.py), or null
    scales: Slot  # the address of the scales of 8-bit rows, or null
    bias: BiasTable
    exclude: Slot  # the address of the indices of the rows that must not be returned, [queries, excluded]
    excluded: Slot  # how many such indices each query has
    exclude_bytes: Slot  # the size of one such index
    error: Slot  # The proof in exact.py defines this and `rounding`.
    rounding: Slot
    lines: Slot  # the address of each query's slope and offset if the first pass read an Index's copy, or null


class IndexQueriesArguments(NamedTuple):
    """The arguments of the kernel in search/index_queries.py."""

    queries: Slot  # the address of float32 [count, width]
    frame: Slot  # the address of the centre, the unit and the ratio, float32 [width + 2]
    scaled: Slot  # the address of the result for the first pass, float16 [count, padded_width]
    lines: Slot  # the address of the result that has each query's slope and offset, float32 [count, 2]
    count: Slot
    width: Slot
    padded_width: Slot
    rounding: Slot


class SummaryTables(NamedTuple):
    """The results of the first pass."""

    maxima: Matrix
    runners_up: Slot  # the address of the packed runners-up, of the maxima's shape
    longest: Slot  # the address of the largest squared norm in each chunk, [batch, chunks]
    chunk: Slot  # the number of database rows in a chunk


class Winners(NamedTuple):
    """Where a search's results go."""

    scores: Slot  # the address of float32 [queries, k]
    indices: Slot  # the address of [queries, k] integers of `index_bytes` each
    scored: Slot  # the address of an int32 for each query, which says how many rows were scored exactly
    k: Slot
    index_bytes: Slot
    list_limit: Slot  # Once a block's list of exact ranks is longer than this, it is cut back to its best k.


class ExhaustiveArguments(NamedTuple):
    """The scratch and the sizes of the exhaustive search (search/exhaustive.py)."""

    counts: Slot  # the address of the length of each database's list of queries
    entries: Slot  # the address of those lists, with four words for each query
    summaries: Slot  # the address of the exact summaries, two words each, [queries, chunks]
    chunk: Slot  # the number of database rows in a chunk
    chunks: Slot
    sms: Slot
    shared_bytes: Slot  # of the kernel that finds the winners


class UnfilteredArguments(NamedTuple):
    """The arguments of an exhaustive search for all queries."""

    scoring: ScoreArguments
    winners: Winners
    exhaustive: ExhaustiveArguments


class VerifyArguments(NamedTuple):
    """The arguments of the kernels in search/verify.py and search/nearest.py."""

    scoring: ScoreArguments
    summaries: SummaryTables
    winners: Winners
    exhaustive: ExhaustiveArguments
    max_scored: Slot  # A query that needs more rows scored than this is given up to the exhaustive search.
    # The kernel in nearest.py does not read the rest.
    seed_maxima: Slot  # the address of each query's largest maxima, [queries, seeds]
    seed_chunks: Slot  # the address of the numbers of their chunks, [queries, seeds]
    seeds: Slot  # how many chunks of each query have their best row scored first, to find a threshold
    shared_bytes: Slot
