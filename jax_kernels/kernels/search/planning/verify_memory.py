"""The layout of shared memory in search/rank_lists.py, which the kernels and their declarations both need.

Four counters come first, and then three lists of 64-bit ranks: rows to score, chunks to score, and exact ranks.
"""

# A thread takes this many chunks, or seeds, in one step of the scan.
CHUNKS_PER_THREAD = 4
# With this many threads on an SM, each has the registers to keep all its loads of a row in flight.
RESIDENT_THREADS = 1024
_COUNTER_BYTES = 16
# The list of exact ranks has room for at most this many beyond k, so that it fits every card's shared memory.
_MAX_SPARE_RANKS = 2048


def list_limit(threads: int) -> int:
    """The scan pauses once the list of rows or the list of chunks has more entries than this."""
    return max(threads, 128)


def list_offset(number: int, threads: int) -> int:
    """The byte offset of list 0, 1 or 2. The first two have room for one step of the scan beyond their limit."""
    return _COUNTER_BYTES + number * 8 * (list_limit(threads) + CHUNKS_PER_THREAD * threads)


def exact_list_limit(k: int) -> int:
    return k + min(max(k, 64), _MAX_SPARE_RANKS)


def shared_bytes(threads: int, k: int, ranks_per_step: int) -> int:
    return list_offset(2, threads) + 8 * (exact_list_limit(k) + ranks_per_step)
