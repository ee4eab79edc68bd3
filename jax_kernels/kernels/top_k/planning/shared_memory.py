"""Shared memory of the selecting block, for the kernel that uses it and the plan that must fit it.

In order: a header, the bins, then two lists of `capacity` ranks. The table of maxima overlays the
second list, and runs on past it: the table is dead before that list is first written.
"""

BINS_PER_THREAD = 4
SPLIT_THREADS = 256  # in a block of the kernel that only writes maxima

# filter.py: where r of the sample are expected to be winners, r + DEVIATIONS * sqrt(r) + MARGIN reach the threshold.
DEVIATIONS, MARGIN = 3.5, 4

# buckets.py
SAMPLES_PER_BUCKET = 32
COUNTER_BYTES = 128  # Atomics on one cache line take turns, so each bucket's counter has its own.
TREE_LEVELS_ON_CHIP = 10
QUEUE_LOADS = 4  # vectors that a lane reads at a time
QUEUE_BATCH = 128  # ranks that a warp takes from its queue at a time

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


def filter_bytes(threads: int, capacity: int, sample: int, is_sorted: bool) -> int:
    """The sample overlays the lists, and only sorting needs the second."""
    return lists_offset(threads) + max(8 * capacity * (1 + is_sorted), 4 * sample)


def queue_bytes(bits: int) -> int:
    return 8 * (QUEUE_BATCH + 32 * QUEUE_LOADS * 128 // bits)


def partition_bytes(bits: int) -> int:
    """The top of the tree of splitters, and then each warp's queue."""
    return (8 << TREE_LEVELS_ON_CHIP) + SPLIT_THREADS // 32 * queue_bytes(bits)
