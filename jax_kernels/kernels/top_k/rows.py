"""A row of the input as 16-byte vectors of order keys, and a row of the results.

A key is an unsigned integer that is larger the better its element ranks. The map is a bijection on bit
patterns, chosen at run time (order.py), so one kernel serves every dtype of a width, in both directions.

A row may start anywhere. Its vectors are counted from the 16-byte boundary at or before its start, and
the two at its ends are read element by element, so nothing outside the row is touched.
"""

import functools
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k.planning.arguments import Order, Selection

STREAM = "global.nc.L1::no_allocate"


class Row(NamedTuple):
    base: Int64  # address of vector 0
    head: Uint32  # elements of vector 0 that lie before the row
    length: Uint32
    vectors: Uint32
    order: Order


def make_job(given: Selection) -> Selection:
    """On the host: the launch's arguments as a kernel takes them, with 32-bit numbers."""
    numbers = ("rows", "n", "k", "fill_bits", "fill_index", "index_bytes")
    return given._replace(
        order=Order(*map(Uint32, given.order)),
        limit=Uint32(ptx.smaller(given.limit, given.n)),
        **{name: Uint32(getattr(given, name)) for name in numbers},
    )


def per_vector(bits: int) -> int:
    return 128 // bits


def row_at(address: Int64, length: Uint32, order: Order, bits: int) -> Row:
    head = (Uint32(address) & 15) // (bits // 8)
    vectors = ptx.select(length > 0, (head + length + (per_vector(bits) - 1)) // per_vector(bits), 0)
    return Row(address & -16, head, length, vectors, order)


def input_row(job: Selection, number: Uint32, bits: int) -> Row:
    """A row past the last is empty."""
    exists, limited = number < job.rows, job.lengths != 0
    given = ptx.load("global.nc", job.lengths + Int64(number) * 4, Int32, when=exists & limited)
    length = ptx.select(limited, ptx.smaller(Uint32(ptx.larger(given, Int32(0))), job.limit), job.limit)
    address = job.x + Int64(number) * Int64(job.n) * (bits // 8)
    return row_at(address, ptx.select(exists, length, 0), job.order, bits)


def first_index(row: Row, vector: Uint32, bits: int) -> Uint32:
    """Of a vector's first element. Before the row it wraps, so `index < length` checks both ends."""
    return vector * per_vector(bits) - row.head


def scattered(position: Uint32) -> Uint32:
    """A hash, whose high bits place a sample within its stretch, so that no period in the data can bias it."""
    mixed = (position + 1) * Uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 15)) * Uint32(0x85EBCA6B)


def is_whole(row: Row, vector: Uint32, bits: int) -> Boolean:
    size = per_vector(bits)
    return first_index(row, vector, bits) < ptx.select(row.length >= size, row.length - (size - 1), 0)


def _load_edge(row: Row, vector: Uint32, bits: int) -> list[Uint32]:
    """Elements outside the row repeat the nearest one inside, which leaves the vector's maximum as it is."""
    last = row.head + row.length - 1
    elements = []
    for element in range(per_vector(bits)):
        position = ptx.smaller(ptx.larger(vector * per_vector(bits) + element, row.head), last)
        elements.append(ptx.load("global.nc", row.base + Int64(position) * (bits // 8), bits=bits))
    return elements if bits == 32 else [elements[i] | (elements[i + 1] << 16) for i in range(0, 8, 2)]


@cute.jit
def _mend_edge(row: Row, vector: Uint32, partial: Boolean, words: list[Uint32], bits: int) -> list[Uint32]:
    if partial:
        words = _load_edge(row, vector, bits)
    return words


@cute.jit
def load_vectors(row: Row, vectors: list[Uint32], bits: int, space: str = STREAM) -> list[list[Uint32]]:
    """The words of each vector, all loads in flight together. A vector past the row holds zeros."""
    whole = [is_whole(row, vector, bits) for vector in vectors]
    loaded = [ptx.load_vector(space, row.base + Int64(vectors[i]) * 16, when=whole[i]) for i in range(len(vectors))]
    partial = [~whole[i] & (vectors[i] < row.vectors) for i in range(len(vectors))]
    if functools.reduce(Boolean.__or__, partial):
        loaded = [_mend_edge(row, vectors[i], partial[i], loaded[i], bits) for i in range(len(vectors))]
    return loaded


def _sign_mask(word: Uint32) -> Uint32:
    return Uint32(Int32(word) >> 31)


def top_aligned_keys(words: list[Uint32], order: Order, bits: int) -> list[Uint32]:
    """Each element's key in the top `bits` of a word. The bits below it mean nothing."""
    if bits == 32:
        return [(word ^ (_sign_mask(word) & order.magnitude)) * order.scale + order.offset for word in words]
    keys = []
    for word in words:
        signs = ptx.compute("prmt.b32 $0, $1, 0, 0xbb99;", Uint32, word)  # each half's sign, across that half
        pair = word ^ (signs & order.magnitude)
        keys += [pair * (order.scale << 16) + order.offset, pair * order.scale + order.offset]
    return keys


def keys_of(words: list[Uint32], order: Order, bits: int) -> list[Uint32]:
    return [key >> (32 - bits) for key in top_aligned_keys(words, order, bits)]


def slots_of(job: Selection, row: Uint32, first: Uint32, end: Uint32, bits: int) -> Selection:
    """The job whose row 0 is these slots of a row of the results."""
    place = Int64(row) * Int64(job.k) + Int64(first)
    values, indices = job.values + place * (bits // 8), job.indices + place * Int64(job.index_bytes)
    return job._replace(values=values, indices=indices, k=end - first)


def write_result(
    job: Selection, row: Uint32, slot: Uint32, key: Uint32, index: Uint32, bits: int, when: Boolean
) -> None:
    flipped = ((key - (job.order.offset >> (32 - bits))) * job.order.scale) << (32 - bits)
    value = (flipped ^ (_sign_mask(flipped) & job.order.magnitude)) >> (32 - bits)
    _write(job, row, slot, value, index, bits, when)


def _write(job: Selection, row: Uint32, slot: Uint32, value: Uint32, index: Uint32, bits: int, when: Boolean) -> None:
    place = Int64(row) * Int64(job.k) + Int64(slot)
    ptx.store("global", job.values + place * (bits // 8), value, bits=bits, when=when)
    store_index(job.indices + place * Int64(job.index_bytes), index, job.index_bytes == 8, when)


def store_index(address: Int64, index: Uint32, is_wide: Boolean, when: Boolean) -> None:
    """As int32, or as int64 if it is wide."""
    ptx.store("global", address, index, when=when & ~is_wide)
    ptx.store_vector("global", address, [index, _sign_mask(index)], when=when & is_wide)


@cute.jit
def fill_slots(job: Selection, row: Uint32, first: Uint32, step: Uint32 | int, bits: int) -> None:
    """Marks slots `first`, `first + step` and so on as empty."""
    slot = first
    while slot < job.k:
        _write(job, row, slot, job.fill_bits, job.fill_index, bits, row < job.rows)
        slot += step
