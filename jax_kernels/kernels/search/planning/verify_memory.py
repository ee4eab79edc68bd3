"""The layout of shared memory in search/verify.py, which the kernel and its declaration both need.

Four counters come first, and then three lists of 64-bit ranks: rows to score, chunks to score, and exact ranks.
"""

from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW

# A thread takes this many chunks, or seeds, in one step of the scan.
CHUNKS_PER_THREAD = 4
# With this many threads on an SM, each has the registers to keep all its loads of a row in flight.
RESIDENT_THREADS = 1024
_COUNTER_BYTES = 16


def list_limit(threads: int) -> int:
    """The scan pauses once the list of rows or the list of chunks has more entries than this."""
    return max(threads, 128)


def list_offset(number: int, threads: int) -> int:
    """The byte offset of list 0, 1 or 2. The first two have room for one step of the scan beyond their limit."""
    return _COUNTER_BYTES + number * 8 * (list_limit(threads) + CHUNKS_PER_THREAD * threads)


def shared_bytes(threads: int, exact_list_limit: int) -> int:
    return list_offset(2, threads) + 8 * (exact_list_limit + threads // LANES_PER_ROW)
