"""The summaries that the exhaustive search (exhaustive.py) keeps of a chunk's exact scores.

A summary has two words. The first is the largest key. The second has the high bits of the second largest, and in its
low bits the column of the largest, which is the first among equals. Exclusions have no part in it.
"""

from typing import NamedTuple

from cutlass import Boolean, Int64, Uint32, Uint64

from jax_kernels.kernels import ptx
from jax_kernels.kernels.search.exact import rank_of
from jax_kernels.kernels.search.planning.arguments import MAX_CHUNK, ExhaustiveArguments


class Summary(NamedTuple):
    best: Uint32  # the largest key so far
    runner_up: Uint32  # the second largest key
    column: Uint32  # where the largest key is in its chunk


def empty() -> Summary:
    return Summary(Uint32(0), Uint32(0), Uint32(0))


def with_key(summary: Summary, key: Uint32, column: Uint32 | int) -> Summary:
    """Adds the key of a column that comes after all those so far."""
    return Summary(
        ptx.larger(summary.best, key),
        ptx.larger(summary.runner_up, ptx.smaller(summary.best, key)),
        ptx.select(key > summary.best, Uint32(column), summary.column),
    )


def _address(arguments: ExhaustiveArguments, query: Uint32, chunk: Uint32) -> Int64:
    return arguments.summaries + (Int64(query) * arguments.chunks + Int64(chunk)) * 8


def write(arguments: ExhaustiveArguments, query: Uint32, chunk: Uint32, summary: Summary, when: Boolean) -> None:
    words = [summary.best, summary.runner_up & ~Uint32(MAX_CHUNK - 1) | summary.column]
    ptx.store_vector("global", _address(arguments, query, chunk), words, when=when)


def read_four(arguments: ExhaustiveArguments, query: Uint32, first: Uint32) -> list[tuple[Uint64, Uint32]]:
    """For the four chunks from `first` on, the best row's rank and a bound on the others' keys. Absent ones have 0."""
    address, exists = _address(arguments, query, first), first < Uint32(arguments.chunks)
    words = [word for offset in (0, 16) for word in ptx.load_vector("global", address + offset, when=exists)]
    return [
        (
            rank_of(best, (first + i) * Uint32(arguments.chunk) + word % MAX_CHUNK),
            ptx.smaller(best, word | MAX_CHUNK - 1),
        )
        for i, (best, word) in enumerate(zip(words[::2], words[1::2], strict=True))
    ]
