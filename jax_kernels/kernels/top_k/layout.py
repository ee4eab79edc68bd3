"""Shared memory of the selecting block, for the kernel that uses it and the plan that must fit it.

In order: a header, the bins, then two lists of `capacity` ranks. The table of maxima overlays the
second list, and runs on past it: the table is dead before that list is first written.
"""

BINS_PER_THREAD = 4
SPLIT_THREADS = 256  # in a block of the kernel that only writes maxima

# The header, in bytes from its start.
COUNTERS = 0  # one word for each attempt at a list
CROSSING = 32
WARP_TOTALS = 64
WARP_HIGHS = 192
WARP_LOWS = 320
BINS = 448


def lists_offset(threads: int) -> int:
    return BINS + 4 * BINS_PER_THREAD * threads


def shared_bytes(threads: int, capacity: int, table: int) -> int:
    return lists_offset(threads) + 8 * capacity + max(8 * capacity, 4 * table)
