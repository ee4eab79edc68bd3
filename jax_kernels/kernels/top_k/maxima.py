"""The pass that reads a whole row: the largest key of each chunk of 2**shift vectors."""

import functools
from typing import Any

from cutlass import Int64, Uint32, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k import rows
from jax_kernels.kernels.top_k.planning.arguments import Order


def chunk_shift(row: rows.Row, most: Uint32) -> Uint32:
    """The smallest shift that cuts the row into at most `most` chunks, a power of two."""
    needed, allowed = ptx.bit_length(ptx.larger(row.vectors, Uint32(1)) - 1), ptx.bit_length(most - 1)
    return ptx.larger(needed, allowed) - allowed


def chunk_count(row: rows.Row, shift: Uint32) -> Uint32:
    return (row.vectors + (Uint32(1) << shift) - 1) >> shift


def _largest(words: list[Uint32], order: Order, bits: int) -> Uint32:
    return functools.reduce(ptx.larger, rows.top_aligned_keys(words, order, bits)) >> (32 - bits)


@cute.jit
def _vector_maxima(row: rows.Row, start: Uint32, vectors: list[Uint32], bits: int) -> list[Uint32]:
    """`vectors` are this lane's, 32 apart, of a warp's stretch that begins at `start`."""
    count = len(vectors)
    best = [Uint32(0) for _ in range(count)]
    if rows.is_whole(row, start, bits) & rows.is_whole(row, start + (32 * count - 1), bits):
        address = row.base + Int64(vectors[0]) * 16
        loaded = [ptx.load_vector(rows.STREAM, address + 512 * i) for i in range(count)]
        best = [_largest(words, row.order, bits) for words in loaded]
    else:
        loaded = rows.load_vectors(row, vectors, bits)
        best = [ptx.select(vectors[i] < row.vectors, _largest(loaded[i], row.order, bits), 0) for i in range(count)]
    return best


def _put(space: str, address: Any, chunk: Uint32, key: Uint32, when: Any) -> None:
    ptx.store(space, address + address.dtype(chunk) * 4, key, when=when)


@cute.jit
def write_maxima(
    row: rows.Row, shift: Uint32, warp: Uint32, warps: Any, address: Any, space: str, bits: int, loads: int
) -> None:
    """Writes the maxima to `address`. `warps` warps share the row, each with `loads` vectors a lane in flight."""
    lane = ptx.lane()
    chunk = Uint32(1) << shift
    span = ptx.larger(chunk, Uint32(32 * loads))  # What a warp takes at a time: whole chunks, whole loads.
    start = warp * span
    running = Uint32(0)
    while start < row.vectors:
        vectors = [start + 32 * i + lane for i in range(loads)]
        best = _vector_maxima(row, start, vectors, bits)
        if shift < 5:
            for level in range_constexpr(4):
                if shift > level:
                    best = [ptx.larger(key, ptx.shuffle_xor(key, 1 << level)) for key in best]
            leads = (lane & (chunk - 1)) == 0
            first, stride = vectors[0] >> shift, Uint32(32) >> shift
            for i in range_constexpr(loads):
                _put(space, address, first + i * stride, best[i], leads & (vectors[i] < row.vectors))
        else:
            for i in range_constexpr(loads):
                running = ptx.larger(running, best[i])
                end = start + 32 * (i + 1)
                if ((end & (chunk - 1)) == 0) | (end >= row.vectors):
                    top = ptx.warp_reduce("max", running)
                    _put(space, address, vectors[i] >> shift, top, (lane == 0) & (vectors[i] < row.vectors))
                    running = Uint32(0)
        start += 32 * loads
        if (start & (span - 1)) == 0:
            start += (warps - 1) * span
