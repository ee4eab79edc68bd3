"""The exhaustive search's kernel for L2 on rows of up to four entries, such as points in space.

In exact.py one lane sums all of such a row, and here a thread does the same for four queries of its own. A warp copies
a chunk to shared memory as float32, from which all its lanes read the same row. A row that is masked or absent becomes
NaN there. Distances are compared by their bits, which puts NaN last.

Only the least distance in each group of eight rows is compared with the best so far. At the end of the chunk, the best
group is scored again, to find the row and the runner-up.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.search import exact_summaries, query_list
from jax_kernels.kernels.search.bias import is_filtered
from jax_kernels.kernels.search.exact import Scorer, Vector
from jax_kernels.kernels.search.exact_summaries import Summary
from jax_kernels.kernels.search.planning.arguments import MAX_CHUNK, NARROW_WIDTH, ExhaustiveArguments
from jax_kernels.kernels.search.query_list import QueryList

_QUERIES_PER_THREAD, _GROUP_ROWS = 4, 8
# A warp takes this many chunks in a row, whose summaries fill a sector of memory.
_CHUNKS = 4
# The groups are padded, so that lanes which score different ones again read different banks.
_GROUP_BYTES = 16 * (_GROUP_ROWS + 1)
_WARP_BYTES = MAX_CHUNK // _GROUP_ROWS * _GROUP_BYTES

Point = Sequence[Float32]


def _buffer() -> Uint32:
    """The address of this warp's copy of a chunk."""
    return ptx.shared_base() + ptx.warp() * _WARP_BYTES


def _copy_chunk(scorer: Scorer, first_row: Int64, start: Uint32, size: Uint32) -> None:
    """Copies the `size` rows from `start` on to this warp's buffer. `first_row` is where their database begins."""
    for first in range(0, MAX_CHUNK, 32):
        column = first + ptx.lane()
        row, is_in_chunk = start + column, column < size
        exists = is_in_chunk & (row < scorer.n)
        address = scorer.database + (first_row + Int64(row)) * Int64(scorer.row_pitch)
        x = Vector(address, scorer.row_factors(scorer.scales + first_row * 4, row, exists))
        entries = scorer.load_entries("global.nc", scorer.database_dtype, x, Uint32(0), NARROW_WIDTH, exists)
        if scorer.bias:
            exists &= ~is_filtered(scorer.bias.to_float(scorer.bias.fetch(scorer.bias.address, row)))
        entries[0] = ptx.select(exists, entries[0], math.nan)
        place = _buffer() + column // _GROUP_ROWS * _GROUP_BYTES + column % _GROUP_ROWS * 16
        ptx.store_vector("shared", place, entries, when=is_in_chunk)


def _read_group(offset: Uint32) -> list[Point]:
    return [ptx.load_vector("shared", _buffer() + offset + 16 * i, Float32) for i in range(_GROUP_ROWS)]


def _distance_bits(scorer: Scorer, query: Point, row: Point) -> Uint32:
    total = Float32(0)
    for q, x in zip(query, row, strict=False):
        total = scorer.add_term(q, x, total)
    return ptx.bitcast(total, Uint32)


def _add_group(scorer: Scorer, queries: list[Point], offset: Uint32, summaries: list[Summary]) -> list[Summary]:
    """Adds a group of rows to each query's summary, which has complemented distances as keys and offsets as columns."""
    rows = _read_group(offset)
    least = [functools.reduce(ptx.smaller, [_distance_bits(scorer, query, row) for row in rows]) for query in queries]
    return [exact_summaries.with_key(summary, ~bits, offset) for summary, bits in zip(summaries, least, strict=True)]


@cute.jit
def _summarize_groups(scorer: Scorer, queries: list[Point], size: Uint32) -> list[Summary]:
    summaries, offset = [exact_summaries.empty()] * _QUERIES_PER_THREAD, Uint32(0)
    while offset < size // _GROUP_ROWS * _GROUP_BYTES:
        summaries = _add_group(scorer, queries, offset, summaries)
        offset += _GROUP_BYTES
    return summaries


def _summary_of_rows(scorer: Scorer, query: Point, of_groups: Summary) -> Summary:
    """Scores a query's best group again, and turns the summary of a chunk's groups into that of its rows."""
    found = exact_summaries.empty()
    for i, row in enumerate(_read_group(of_groups.column)):
        found = exact_summaries.with_key(found, ~_distance_bits(scorer, query, row), i)
    complements = found.best, ptx.larger(found.runner_up, of_groups.runner_up)
    unmasked = Uint32(1)  # Masked rows have become NaN already.
    best, runner_up = (scorer.key(0.0 - ptx.bitcast(~bits, Float32), unmasked) for bits in complements)
    return Summary(best, runner_up, of_groups.column // _GROUP_BYTES * _GROUP_ROWS + found.column)


def _summarize_chunk(
    scorer: Scorer,
    arguments: ExhaustiveArguments,
    listed: QueryList,
    numbers: list[tuple[Uint32, Boolean]],
    queries: list[Point],
    chunk: Uint32,
) -> None:
    size = Uint32(arguments.chunk)
    _copy_chunk(scorer, listed.first_row, chunk * size, size)
    ptx.sync_warp()
    for (number, exists), query, of_groups in zip(
        numbers, queries, _summarize_groups(scorer, queries, size), strict=True
    ):
        exact_summaries.write(arguments, number, chunk, _summary_of_rows(scorer, query, of_groups), exists)
    ptx.sync_warp()


def _load_queries(
    scorer: Scorer, listed: QueryList, group: Uint32, width: int
) -> tuple[list[tuple[Uint32, Boolean]], list[Point]]:
    """This thread's queries: each one's number with whether it exists, and each one's entries."""
    places = [(group * _QUERIES_PER_THREAD + i) * 32 + ptx.lane() for i in range(_QUERIES_PER_THREAD)]
    numbers = [(query_list.entry(listed, place).number, place < listed.count) for place in places]
    vectors = [Vector(ptx.row_address(scorer.queries, number, scorer.query_pitch)) for number, _ in numbers]
    load = functools.partial(scorer.load_entries, "global.nc", scorer.query_dtype)
    return numbers, [load(x, Uint32(0), NARROW_WIDTH)[:width] for x in vectors]


@dataclasses.dataclass(frozen=True)
class NarrowScores:
    width: int

    threads = 128
    blocks_per_sm = 5
    shared_bytes = threads // 32 * _WARP_BYTES

    @cute.kernel
    def kernel(self, scorer: Scorer, arguments: ExhaustiveArguments, blocks: Uint32) -> None:
        dependent_launch.wait_for_previous(leads=True)
        listed, warps, width = query_list.of_block(scorer, arguments, blocks), self.threads // 32, self.width
        groups, item = ptx.ceil_div(listed.count, 32 * _QUERIES_PER_THREAD), listed.block * warps + ptx.warp()
        while item < groups * (Uint32(arguments.chunks) // _CHUNKS):
            (numbers, queries), done = _load_queries(scorer, listed, item % groups, width), Uint32(0)
            while done < _CHUNKS:
                _summarize_chunk(scorer, arguments, listed, numbers, queries, item // groups * _CHUNKS + done)
                done += 1
            item += blocks * warps
