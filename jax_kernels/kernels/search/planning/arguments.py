"""The launch arguments of the search's kernels. A plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments, Matrix
from jax_kernels.kernels.top_k.planning.arguments import Selection
from jax_kernels.runtime.launch import Slot

# The most rows of the database in a chunk. It is a power of two, because a column is kept in the low bits of a word.
MAX_CHUNK = 128
# This many neighbouring lanes score one row exactly.
LANES_PER_ROW = 8


class BiasTable(NamedTuple):
    """A [count, length] array, with a column for each row of the database. Its address is null if there is no bias."""

    address: Slot
    count: Slot
    length: Slot
    rows: Slot  # the address of each query's row in it, or null if equal runs of queries take its rows in order


class SummariesArguments(NamedTuple):
    product: GemmArguments  # Its result holds the maxima.
    bias: BiasTable
    runners_up: Slot  # the address of a table of the same shape as the maxima, or null
    norms: Slot  # the address of the rows' squared norms, [norms_batch, n], or null
    norms_batch: Slot
    scales: Slot  # the address of the scales of 8-bit rows, float32 [the database's batch, n], or null
    longest: Slot  # the address of the result that has the largest squared norm in each chunk, [batch, chunks], or null


class Lists(NamedTuple):
    """The addresses of the scratch with which queries share chunks (sharing.py), or nulls."""

    counters: Slot
    pairs: Slot
    tiles: Slot


class RescoreArguments(NamedTuple):
    product: GemmArguments  # Each query is a batch of one row.
    bias: BiasTable
    chosen: Slot  # the address of the chunks' numbers, [queries, k]
    k: Slot
    chunks: Slot
    lists: Lists
    # The rest are null without runners-up.
    maxima: Slot  # the address of those chunks' maxima, [queries, k]
    columns: Slot  # the address of the second result, [queries, k]
    runners_up: Slot  # the address of [queries, chunks]


class FinalistsArguments(NamedTuple):
    selection: Selection  # Its `x` is the scores, and its `n` the number of rows in the database.
    maxima: Slot  # These three are the addresses of [queries, k].
    chosen: Slot
    columns: Slot  # or null, if every chunk was rescored
    shift: Slot  # A chunk has 2**shift vectors.
    capacity: Slot
    shared_bytes: Slot


class ScoreArguments(NamedTuple):
    """What it takes to score a row exactly, and to bound its score from the first pass (exact.py)."""

    queries: Matrix
    database: Matrix
    scales: Slot
    bias: BiasTable
    exclude: Slot  # the address of [queries, excluded] indices
    excluded: Slot
    exclude_bytes: Slot  # of one of them
    error: Slot
    rounding: Slot


class Summaries(NamedTuple):
    """The results of the first pass."""

    maxima: Matrix
    runners_up: Slot
    longest: Slot
    chunk: Slot  # its number of rows


class Winners(NamedTuple):
    """The addresses of the results."""

    scores: Slot  # [queries, k]
    indices: Slot
    scored: Slot  # for each query, how many rows were scored exactly
    k: Slot
    index_bytes: Slot


class VerifyArguments(NamedTuple):
    scoring: ScoreArguments
    summaries: Summaries
    winners: Winners
    # The rest are null or zero where k is 1 and a few lanes serve a query.
    best: Slot  # the address of the largest maxima, [queries, seeds]
    chosen: Slot  # the address of their chunks' numbers
    seeds: Slot
    limit: Slot  # A list of this many exact scores is cut back to its best k.
    shared_bytes: Slot
