"""Reads a row of the input as 16-byte vectors of keys, and writes a row of the results.

A key is an unsigned integer that is larger the better its element ranks. The map from bits to keys is a bijection, and
its constants are run-time arguments (planning/order.py). So one kernel serves every dtype that is `bits` wide, and
selects either the largest or the smallest.

A row may start at any element's address. Its vectors are counted from the 16-byte boundary at or before its start, and
the two at its ends are read element by element, so nothing outside the row is touched. A slot is one of the k positions
in a row of the results.
"""

import functools
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k.planning.arguments import Order, TopKArguments

# The state space for loads of data that is read once: read-only, and not kept in L1.
STREAMING_GLOBAL = "global.nc.L1::no_allocate"


class Row(NamedTuple):
    base: Int64  # the address of vector 0, which is a multiple of 16
    head: Uint32  # the number of elements of vector 0 that lie before the row
    length: Uint32  # in elements
    vectors: Uint32  # the number of vectors that hold any of the row's elements
    order: Order


def narrow_arguments(selection: TopKArguments) -> TopKArguments:
    """Narrows a launch's numbers to the 32 bits that the kernels use, and caps `limit` at n. It runs on the host."""
    narrow_fields = ("rows", "n", "k", "fill_bits", "fill_index", "index_bytes")
    return selection._replace(
        order=Order(*map(Uint32, selection.order)),
        limit=Uint32(ptx.smaller(selection.limit, selection.n)),
        **{name: Uint32(getattr(selection, name)) for name in narrow_fields},
    )


def elements_per_vector(bits: int) -> int:
    return 128 // bits


def row_at(address: Int64, length: Uint32, order: Order, bits: int) -> Row:
    head = (Uint32(address) & 15) // (bits // 8)
    vectors = ptx.select(length > 0, (head + length + (elements_per_vector(bits) - 1)) // elements_per_vector(bits), 0)
    return Row(address & -16, head, length, vectors, order)


def input_row(selection: TopKArguments, row_index: Uint32, bits: int) -> Row:
    """Describes a row of the input, cut to its length. A row past the last one is empty."""
    exists, has_lengths = row_index < selection.rows, selection.lengths != 0
    stored_length = ptx.load("global.nc", selection.lengths + Int64(row_index) * 4, Int32, when=exists & has_lengths)
    length = ptx.select(
        has_lengths, ptx.smaller(Uint32(ptx.larger(stored_length, Int32(0))), selection.limit), selection.limit
    )
    address = selection.x + Int64(row_index) * Int64(selection.n) * (bits // 8)
    return row_at(address, ptx.select(exists, length, 0), selection.order, bits)


def first_index(row: Row, vector: Uint32, bits: int) -> Uint32:
    """The index in the row of a vector's first element.

    An index before the row's start wraps round to a large number, so `index < length` checks both ends.
    """
    return vector * elements_per_vector(bits) - row.head


def position_hash(position: Uint32) -> Uint32:
    """A hash whose high bits place a sample within its segment, so that no period in the data can bias the sample."""
    mixed = (position + 1) * Uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 15)) * Uint32(0x85EBCA6B)


def is_inside_row(row: Row, vector: Uint32, bits: int) -> Boolean:
    """Says whether all of a vector's elements lie inside the row."""
    size = elements_per_vector(bits)
    return first_index(row, vector, bits) < ptx.select(row.length >= size, row.length - (size - 1), 0)


def _load_edge(row: Row, vector: Uint32, bits: int) -> list[Uint32]:
    """Loads, element by element, a vector that lies partly outside the row.

    Elements outside the row repeat the nearest one inside, which leaves the vector's maximum as it is.
    """
    last = row.head + row.length - 1
    elements = []
    for element in range(elements_per_vector(bits)):
        position = ptx.smaller(ptx.larger(vector * elements_per_vector(bits) + element, row.head), last)
        elements.append(ptx.load("global.nc", row.base + Int64(position) * (bits // 8), bits=bits))
    return elements if bits == 32 else [elements[i] | (elements[i + 1] << 16) for i in range(0, 8, 2)]


@cute.jit
def _reload_if_partial(row: Row, vector: Uint32, is_partial: Boolean, words: list[Uint32], bits: int) -> list[Uint32]:
    if is_partial:
        words = _load_edge(row, vector, bits)
    return words


@cute.jit
def load_vectors(row: Row, vectors: list[Uint32], bits: int, space: str = STREAMING_GLOBAL) -> list[list[Uint32]]:
    """Loads the four words of each vector, with all loads in flight together. A vector past the row gives zeros."""
    is_inside = [is_inside_row(row, vector, bits) for vector in vectors]
    loaded = [ptx.load_vector(space, row.base + Int64(vectors[i]) * 16, when=is_inside[i]) for i in range(len(vectors))]
    is_partial = [~is_inside[i] & (vectors[i] < row.vectors) for i in range(len(vectors))]
    if functools.reduce(Boolean.__or__, is_partial):
        loaded = [_reload_if_partial(row, vectors[i], is_partial[i], loaded[i], bits) for i in range(len(vectors))]
    return loaded


def _sign_mask(word: Uint32) -> Uint32:
    return Uint32(Int32(word) >> 31)


def top_aligned_keys(words: list[Uint32], order: Order, bits: int) -> list[Uint32]:
    """Gives each element's key in the top `bits` bits of a word. The bits below those are arbitrary."""
    if bits == 32:
        return [(word ^ (_sign_mask(word) & order.magnitude)) * order.scale + order.offset for word in words]
    keys = []
    for word in words:
        signs = ptx.compute("prmt.b32 $0, $1, 0, 0xbb99;", Uint32, word)  # Each half is filled with its sign bit.
        pair = word ^ (signs & order.magnitude)
        keys += [pair * (order.scale << 16) + order.offset, pair * order.scale + order.offset]
    return keys


def keys_of(words: list[Uint32], order: Order, bits: int) -> list[Uint32]:
    """Gives the key of each element in these words, zero-extended to 32 bits."""
    return [key >> (32 - bits) for key in top_aligned_keys(words, order, bits)]


def slice_of_results(
    selection: TopKArguments, row_index: Uint32, first: Uint32, end: Uint32, bits: int
) -> TopKArguments:
    """Gives arguments whose row 0 of the results is the slots from `first` up to `end` of this row's results."""
    offset = Int64(row_index) * Int64(selection.k) + Int64(first)
    values, indices = selection.values + offset * (bits // 8), selection.indices + offset * Int64(selection.index_bytes)
    return selection._replace(values=values, indices=indices, k=end - first)


def write_result(
    selection: TopKArguments, row_index: Uint32, slot: Uint32, key: Uint32, index: Uint32, bits: int, when: Boolean
) -> None:
    """Converts a key back to its element's bits, and writes those and the index to a slot of the results."""
    flipped = ((key - (selection.order.offset >> (32 - bits))) * selection.order.scale) << (32 - bits)
    value = (flipped ^ (_sign_mask(flipped) & selection.order.magnitude)) >> (32 - bits)
    _write(selection, row_index, slot, value, index, bits, when)


def _write(
    selection: TopKArguments, row_index: Uint32, slot: Uint32, value: Uint32, index: Uint32, bits: int, when: Boolean
) -> None:
    offset = Int64(row_index) * Int64(selection.k) + Int64(slot)
    ptx.store("global", selection.values + offset * (bits // 8), value, bits=bits, when=when)
    store_index(selection.indices + offset * Int64(selection.index_bytes), index, selection.index_bytes == 8, when)


def store_index(address: Int64, index: Uint32, is_int64: Boolean, when: Boolean) -> None:
    """Stores an index in global memory as an int32, or sign-extended to an int64."""
    ptx.store("global", address, index, when=when & ~is_int64)
    ptx.store_vector("global", address, [index, _sign_mask(index)], when=when & is_int64)


@cute.jit
def fill_slots(selection: TopKArguments, row_index: Uint32, first: Uint32, step: Uint32 | int, bits: int) -> None:
    """Writes the fill value and the fill index to the slots `first`, `first + step` and so on, up to k."""
    slot = first
    while slot < selection.k:
        _write(selection, row_index, slot, selection.fill_bits, selection.fill_index, bits, row_index < selection.rows)
        slot += step
