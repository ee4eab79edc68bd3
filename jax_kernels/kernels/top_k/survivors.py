"""A warp reads a stretch of a row, and lists the elements that reach a threshold, in the order of their indices."""

import functools
from typing import NamedTuple

from cutlass import Boolean, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows
from jax_kernels.kernels.top_k.sources import Ranking


class Threshold(NamedTuple):
    """Larger keys reach it, and so do equal keys up to the end of `vector`. So one comparison serves each element."""

    key: Uint32
    vector: Uint32


def past_any_row(bits: int) -> Uint32:
    """The vector of a threshold that all equal keys reach."""
    return Uint32((1 << 31) // rows.per_vector(bits))


def threshold_at(row: rows.Row, ranking: Ranking, rank: Uint64, bits: int) -> Threshold:
    """What reaches the rank reaches it, and less than a vector more."""
    return Threshold(ranking.key_of(rank), (ranking.index_of(rank) + row.head) // rows.per_vector(bits))


def rank_of(row: rows.Row, ranking: Ranking, threshold: Threshold, bits: int) -> Uint64:
    last = rows.first_index(row, threshold.vector + 1, bits) - 1
    return ranking.rank(threshold.key, ptx.smaller(last, ranking.last))


class Survivors(NamedTuple):
    """A lane's part of a stretch. Its vectors lie 32 apart."""

    first: Uint32  # the index of its first element
    keys: list[Uint32]  # top-aligned
    passed: Uint32  # a bit for each key
    places: list[Uint32]  # for each vector, the warp's survivors before it
    count: Uint32  # of the whole warp


def _flags(conditions: list[Boolean]) -> Uint32:
    return functools.reduce(Uint32.__or__, [ptx.select(x, Uint32(1 << i), 0) for i, x in enumerate(conditions)])


@cute.jit
def _load(row: rows.Row, start: Uint32, bits: int, loads: int) -> tuple[list[list[Uint32]], Uint32]:
    """The words, and a bit for each element that is in the row. The others repeat elements that are."""
    vectors = [start + 32 * i + ptx.lane() for i in range(loads)]
    loaded = [[Uint32(0)] * 4 for _ in range(loads)]
    inside = ~Uint32(0)
    if rows.is_whole(row, start, bits) & rows.is_whole(row, start + (32 * loads - 1), bits):
        address = row.base + Int64(vectors[0]) * 16
        loaded = [ptx.load_vector(rows.STREAM, address + 512 * i) for i in range(loads)]
    else:
        loaded = rows.load_vectors(row, [ptx.smaller(vector, row.vectors - 1) for vector in vectors], bits)
        firsts = [rows.first_index(row, vector, bits) for vector in vectors]
        inside = _flags([first + i < row.length for first in firsts for i in range(rows.per_vector(bits))])
    return loaded, inside


def _places(passed: Uint32, bits: int, loads: int) -> tuple[list[Uint32], Uint32]:
    """The counts of several vectors share a word, so that one prefix sum serves them all."""
    size, width = rows.per_vector(bits), 256 // bits
    counts = [ptx.count_bits(passed & Uint32((1 << size) - 1 << size * i)) for i in range(loads)]
    places, total = [], Uint32(0)
    for first in range(0, loads, 32 // width):
        together = counts[first : first + 32 // width]
        own = sum([count << width * i for i, count in enumerate(together)], Uint32(0))
        through = ptx.warp_prefix_sum(own)
        whole = ptx.shuffle_from(through, 31)
        for i in range(len(together)):
            places.append(total + (((through - own) >> width * i) & (1 << width) - 1))
            total += (whole >> width * i) & (1 << width) - 1
    return places, total


def find(row: rows.Row, threshold: Threshold, start: Uint32, bits: int, loads: int) -> Survivors:
    """Among `32 * loads` vectors from `start` on, in a row that is not empty. A lane takes 32 elements at most."""
    own = start + ptx.lane()
    loaded, inside = _load(row, start, bits, loads)
    keys: list[Uint32] = []
    passed = Uint32(0)
    for i, words in enumerate(loaded):
        is_late = own + 32 * i > threshold.vector
        least = (threshold.key + Uint32(is_late)) << (32 - bits)
        is_reachable = ~is_late | (least != 0)  # Nothing is above the largest key.
        for key in rows.top_aligned_keys(words, row.order, bits):
            test = f"{{ .reg .pred p; setp.ge.and.u32 p, $2, $3, $4; @p add.u32 $0, $0, {1 << len(keys)}; }}"
            (passed,) = ptx.asm(test, [Uint32], passed, key, least, is_reachable, pure=True, tied=1)
            keys.append(key)
    passed &= inside
    return Survivors(rows.first_index(row, own, bits), keys, passed, *_places(passed, bits, loads))


def append(found: Survivors, ranking: Ranking, address: Uint32, bits: int) -> None:
    """Writes their ranks to shared memory. Left to itself, the compiler takes twice as many instructions."""
    size, scale, behind = rows.per_vector(bits), ranking.last + 1, ranking.last - found.first
    for i, place in enumerate(found.places):
        to = address + place * 8
        for j in range(size):
            (to,) = ptx.asm(
                f"""{{ .reg .pred p; .reg .b32 t; .reg .b64 rank;
                and.b32 t, $2, {1 << size * i + j}; setp.ne.u32 p, t, 0;
                sub.u32 t, $5, {32 * size * i + j}; cvt.u64.u32 rank, t; mad.wide.u32 rank, $3, $4, rank;
                @p st.shared.b64 [$0], rank; @p add.u32 $0, $0, 8; }}""",
                [Uint32],
                *(to, found.passed, found.keys[size * i + j] >> (32 - bits), scale, behind),
                tied=1,
            )
