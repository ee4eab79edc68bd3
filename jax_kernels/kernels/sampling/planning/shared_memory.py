"""The sampler's chunks and shared memory, for the kernel that uses them and the planning code that must fit them.

The sampled token depends on how a row is cut into chunks, and on MAX_SORTED_K. So neither may depend on the batch size
or on the configuration.

Shared memory begins as that of a top-k block does, with a header and bins. Then come the scratch of draws.py, a key and
a sum for each chunk, and three lists of ranks: the candidates, a spare list, and the sorted best.
"""

from jax_kernels.kernels.top_k.planning import shared_memory

CHUNKS_PER_GROUP = 4  # A warp reads a group of this many consecutive chunks at once.
MAX_CHUNKS = 4096
MAX_SORTED_K = 1024  # Up to this top_k, the kept entries are sorted in shared memory.
DRAW_BYTES = 8 * 32 + 16  # the scratch of draws.py: a 64-bit sum for each warp, and the result of a search


def chunk_shift(n: int, bits: int) -> int:
    """A chunk is 2**shift vectors. The shift is at least 5, because a warp reads 32 vectors at a time."""
    return max(5, ((n - 1) // (MAX_CHUNKS * 128 // bits)).bit_length())


def chunk_count(n: int, bits: int) -> int:
    """The number of chunks in a row, rounded up to whole groups. The chunks past the row's end hold -inf."""
    return CHUNKS_PER_GROUP * -(-n // (CHUNKS_PER_GROUP * 128 // bits << chunk_shift(n, bits)))


def capacity(n: int, threads: int, chunks: int, shared_limit: int) -> int:
    """The most ranks that a list of candidates holds, given that a block may have `shared_limit` bytes.

    An overflow costs only time. Small blocks get shorter lists, so that several of them fit on an SM.
    """
    fitting_sizes = [
        size for size in (4 * MAX_SORTED_K, 2 * MAX_SORTED_K) if shared_bytes(threads, chunks, size) <= shared_limit
    ]
    preferred = max(fitting_sizes) if threads >= 512 else min(fitting_sizes)
    return min(preferred, max(n + n % 2, 2 * CHUNKS_PER_GROUP))


def keys_offset(threads: int) -> int:
    """The offset in shared memory of the chunks' keys, in bytes."""
    return shared_memory.lists_offset(threads) + DRAW_BYTES


def shared_bytes(threads: int, chunks: int, capacity: int) -> int:
    return keys_offset(threads) + 8 * chunks + 8 * (2 * capacity + min(capacity, MAX_SORTED_K))
