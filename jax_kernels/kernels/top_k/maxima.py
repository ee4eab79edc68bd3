"""The pass that reads a whole row, and finds the largest key of each chunk. A chunk is 2**shift consecutive vectors."""

import functools

from cutlass import Boolean, Int64, Uint32, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows
from jax_kernels.kernels.top_k.planning.arguments import Order


def chunk_shift(row: rows.Row, max_chunks: Uint32) -> Uint32:
    """The smallest shift that cuts the row into at most `max_chunks` chunks. `max_chunks` must be a power of two."""
    vector_bits, chunk_bits = ptx.bit_length(ptx.larger(row.vectors, Uint32(1)) - 1), ptx.bit_length(max_chunks - 1)
    return ptx.larger(vector_bits, chunk_bits) - chunk_bits


def chunk_count(row: rows.Row, shift: Uint32) -> Uint32:
    return (row.vectors + (Uint32(1) << shift) - 1) >> shift


def _largest_key(words: list[Uint32], order: Order, bits: int) -> Uint32:
    return functools.reduce(ptx.larger, rows.top_aligned_keys(words, order, bits)) >> (32 - bits)


@cute.jit
def _vector_maxima(row: rows.Row, start: Uint32, vectors: list[Uint32], bits: int) -> list[Uint32]:
    """Gives the largest key of each of this lane's vectors, or 0 for one past the row.

    The vectors lie 32 apart, among the `32 * len(vectors)` that the warp reads from `start` on.
    """
    count = len(vectors)
    best = [Uint32(0) for _ in range(count)]
    if rows.is_inside_row(row, start, bits) & rows.is_inside_row(row, start + (32 * count - 1), bits):
        address = row.base + Int64(vectors[0]) * 16
        loaded = [ptx.load_vector(rows.STREAMING_GLOBAL, address + 512 * i) for i in range(count)]
        best = [_largest_key(words, row.order, bits) for words in loaded]
    else:
        loaded = rows.load_vectors(row, vectors, bits)
        best = [ptx.select(vectors[i] < row.vectors, _largest_key(loaded[i], row.order, bits), 0) for i in range(count)]
    return best


def _store_maximum(space: str, address: Uint32 | Int64, chunk: Uint32, key: Uint32, when: Boolean) -> None:
    ptx.store(space, address + address.dtype(chunk) * 4, key, when=when)


@cute.jit
def write_maxima(
    row: rows.Row,
    shift: Uint32,
    warp: Uint32,
    warps: Uint32 | int,
    address: Uint32 | Int64,
    space: str,
    bits: int,
    loads: int,
) -> None:
    """Writes each chunk's largest key to an array at `address`, in the state space `space`.

    The row is shared among `warps` warps, of which this is number `warp`. Each lane has `loads` vectors in flight.
    """
    lane = ptx.lane()
    chunk_vectors = Uint32(1) << shift
    span = ptx.larger(chunk_vectors, Uint32(32 * loads))  # A warp's span holds whole chunks and whole loads.
    start = warp * span
    running_maximum = Uint32(0)
    while start < row.vectors:
        vectors = [start + 32 * i + lane for i in range(loads)]
        best = _vector_maxima(row, start, vectors, bits)
        if shift < 5:
            for level in range_constexpr(4):
                if shift > level:
                    best = [ptx.larger(key, ptx.shuffle_xor(key, 1 << level)) for key in best]
            starts_chunk = (lane & (chunk_vectors - 1)) == 0
            first, stride = vectors[0] >> shift, Uint32(32) >> shift
            for i in range_constexpr(loads):
                _store_maximum(space, address, first + i * stride, best[i], starts_chunk & (vectors[i] < row.vectors))
        else:
            for i in range_constexpr(loads):
                running_maximum = ptx.larger(running_maximum, best[i])
                end = start + 32 * (i + 1)
                if ((end & (chunk_vectors - 1)) == 0) | (end >= row.vectors):
                    chunk_maximum = ptx.warp_reduce("max", running_maximum)
                    _store_maximum(
                        space, address, vectors[i] >> shift, chunk_maximum, (lane == 0) & (vectors[i] < row.vectors)
                    )
                    running_maximum = Uint32(0)
        start += 32 * loads
        if (start & (span - 1)) == 0:
            start += (warps - 1) * span
