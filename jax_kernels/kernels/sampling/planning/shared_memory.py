"""The sampler's chunks and its shared memory, for the kernel and for the plan that must fit them.

A token depends on the chunks and on LISTED_K, so those may follow neither the batch nor the configuration.

Shared memory begins as that of a top-k block does, with a header and bins. Then come the words of `draws.py`, a key and
a sum for each chunk, and three lists of ranks.
"""

from jax_kernels.kernels.top_k.planning import shared_memory

GROUP = 4  # chunks that a warp reads at once
MAX_CHUNKS = 4096
LISTED_K = 1024  # Up to this top_k, the kept entries are sorted in shared memory.
DRAW_BYTES = 8 * 32 + 16


def chunk_shift(n: int, bits: int) -> int:
    """A chunk is 2**shift vectors, of which a warp reads 32 at a time."""
    return max(5, ((n - 1) // (MAX_CHUNKS * 128 // bits)).bit_length())


def chunk_count(n: int, bits: int) -> int:
    """In whole groups. The chunks past the row hold -inf."""
    return GROUP * -(-n // (GROUP * 128 // bits << chunk_shift(n, bits)))


def capacity(n: int, threads: int, chunks: int, room: int) -> int:
    """Of a list, whose overflow costs only time. Small blocks get less, so that several fit on an SM."""
    sizes = [size for size in (4 * LISTED_K, 2 * LISTED_K) if shared_bytes(threads, chunks, size) <= room]
    return min(sizes[0 if threads >= 512 else -1], max(n + n % 2, 2 * GROUP))


def keys_offset(threads: int) -> int:
    return shared_memory.lists_offset(threads) + DRAW_BYTES


def shared_bytes(threads: int, chunks: int, capacity: int) -> int:
    return keys_offset(threads) + 8 * chunks + 8 * (2 * capacity + min(capacity, LISTED_K))
