"""A warp reads a span of a row, and lists its survivors, the elements that reach a threshold, in index order."""

import functools
from typing import NamedTuple

from cutlass import Boolean, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows
from jax_kernels.kernels.top_k.sources import Ranking


class Threshold(NamedTuple):
    """A threshold that larger keys reach, and that equal keys reach if they lie in `vector` or an earlier one.

    Ties are thus broken by whole vectors, and not by indices, so that each element needs only one comparison.
    """

    key: Uint32
    vector: Uint32


def vector_past_any_row(bits: int) -> Uint32:
    """The `Threshold.vector` with which all equal keys reach the threshold."""
    return Uint32((1 << 31) // rows.elements_per_vector(bits))


def threshold_at(row: rows.Row, ranking: Ranking, rank: Uint64, bits: int) -> Threshold:
    """Converts a rank to a Threshold, which passes all that reaches the rank, and less than one vector more."""
    return Threshold(ranking.key_of(rank), (ranking.index_of(rank) + row.head) // rows.elements_per_vector(bits))


def rank_of(row: rows.Row, ranking: Ranking, threshold: Threshold, bits: int) -> Uint64:
    """Gives the rank that exactly the survivors of a Threshold reach."""
    last_index = rows.first_index(row, threshold.vector + 1, bits) - 1
    return ranking.rank(threshold.key, ptx.smaller(last_index, ranking.max_index))


class Survivors(NamedTuple):
    """One lane's elements of a warp's span, and which of them survive. The lane's vectors lie 32 vectors apart."""

    first_index: Uint32  # the index in the row of the lane's first element
    keys: list[Uint32]  # the keys of all the lane's elements, in the top bits of their words
    passed: Uint32  # a bit for each key, which is set if it survives
    offsets: list[Uint32]  # for each of the lane's vectors, the number of the warp's survivors before it
    count: Uint32  # the number of survivors in the whole warp


def _bit_mask(conditions: list[Boolean]) -> Uint32:
    return functools.reduce(Uint32.__or__, [ptx.select(x, Uint32(1 << i), 0) for i, x in enumerate(conditions)])


@cute.jit
def _load(row: rows.Row, start: Uint32, bits: int, loads: int) -> tuple[list[list[Uint32]], Uint32]:
    """Loads this lane's vectors of a span. Gives their words, and a bit for each element that lies inside the row.

    The elements outside the row repeat ones that are inside.
    """
    vectors = [start + 32 * i + ptx.lane() for i in range(loads)]
    loaded = [[Uint32(0)] * 4 for _ in range(loads)]
    inside = ~Uint32(0)
    if rows.is_inside_row(row, start, bits) & rows.is_inside_row(row, start + (32 * loads - 1), bits):
        address = row.base + Int64(vectors[0]) * 16
        loaded = [ptx.load_vector(rows.STREAMING_GLOBAL, address + 512 * i) for i in range(loads)]
    else:
        loaded = rows.load_vectors(row, [ptx.smaller(vector, row.vectors - 1) for vector in vectors], bits)
        first_indices = [rows.first_index(row, vector, bits) for vector in vectors]
        inside = _bit_mask(
            [first + i < row.length for first in first_indices for i in range(rows.elements_per_vector(bits))]
        )
    return loaded, inside


def _list_offsets(passed: Uint32, bits: int, loads: int) -> tuple[list[Uint32], Uint32]:
    """Gives the `offsets` and the `count` of Survivors.

    The counts of several vectors are packed into one word, so that one prefix sum serves them all.
    """
    size, field_bits = rows.elements_per_vector(bits), 256 // bits
    counts = [ptx.count_bits(passed & Uint32((1 << size) - 1 << size * i)) for i in range(loads)]
    offsets, total = [], Uint32(0)
    for first in range(0, loads, 32 // field_bits):
        word_counts = counts[first : first + 32 // field_bits]
        packed_counts = sum([count << field_bits * i for i, count in enumerate(word_counts)], Uint32(0))
        inclusive_sums = ptx.warp_prefix_sum(packed_counts)
        warp_sums = ptx.shuffle_from(inclusive_sums, 31)
        for i in range(len(word_counts)):
            offsets.append(total + (((inclusive_sums - packed_counts) >> field_bits * i) & (1 << field_bits) - 1))
            total += (warp_sums >> field_bits * i) & (1 << field_bits) - 1
    return offsets, total


def find(row: rows.Row, threshold: Threshold, start: Uint32, bits: int, loads: int) -> Survivors:
    """Finds the survivors among the `32 * loads` vectors from `start` on.

    The row must not be empty, and `loads` vectors must hold no more than 32 elements.
    """
    first_vector = start + ptx.lane()
    loaded, inside = _load(row, start, bits, loads)
    keys: list[Uint32] = []
    passed = Uint32(0)
    for i, words in enumerate(loaded):
        loses_ties = first_vector + 32 * i > threshold.vector
        min_key = (threshold.key + Uint32(loses_ties)) << (32 - bits)
        is_reachable = ~loses_ties | (min_key != 0)  # `min_key` wraps to 0 past the largest key.
        for key in rows.top_aligned_keys(words, row.order, bits):
            test = f"{{ .reg .pred p; setp.ge.and.u32 p, $2, $3, $4; @p add.u32 $0, $0, {1 << len(keys)}; }}"
            (passed,) = ptx.asm(test, [Uint32], passed, key, min_key, is_reachable, pure=True, tied=1)
            keys.append(key)
    passed &= inside
    return Survivors(rows.first_index(row, first_vector, bits), keys, passed, *_list_offsets(passed, bits, loads))


def append(survivors: Survivors, ranking: Ranking, address: Uint32, bits: int) -> None:
    """Writes the survivors' ranks to a list in shared memory, starting at `address`.

    It is written in PTX, because the compiler's own code takes twice as many instructions.
    """
    size = rows.elements_per_vector(bits)
    scale = ranking.max_index + 1
    first_complement = ranking.max_index - survivors.first_index
    for i, offset in enumerate(survivors.offsets):
        destination = address + offset * 8
        for j in range(size):
            (destination,) = ptx.asm(
                f"""{{ .reg .pred p; .reg .b32 t; .reg .b64 rank;
                and.b32 t, $2, {1 << size * i + j}; setp.ne.u32 p, t, 0;
                sub.u32 t, $5, {32 * size * i + j}; cvt.u64.u32 rank, t; mad.wide.u32 rank, $3, $4, rank;
                @p st.shared.b64 [$0], rank; @p add.u32 $0, $0, 8; }}""",
                [Uint32],
                *(destination, survivors.passed, survivors.keys[size * i + j] >> (32 - bits), scale, first_complement),
                tied=1,
            )
