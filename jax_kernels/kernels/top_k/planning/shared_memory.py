"""The layout of a top-k block's shared memory, for the kernels that use it and the planning code that must fit it.

In order, it holds a header, the bins of a histogram, and two lists of `capacity` 8-byte ranks. The table of chunk
maxima starts where the second list does, and may be longer: the table is no longer needed when that list is first
written.
"""

BINS_PER_THREAD = 4
# The block size of the kernels that only pass over their input: chunks.py's first, and all but buckets.py's last.
SCAN_THREADS = 256

# If r elements of filter.py's sample are expected to be winners, it picks a threshold that
# r + DEVIATIONS * sqrt(r) + MARGIN of them reach.
DEVIATIONS, MARGIN = 3.5, 4

# The sizes of the sample sort (buckets.py).
SAMPLES_PER_BUCKET = 32
COUNTER_BYTES = 128  # Atomics on one cache line are serialised, so each bucket's counter has its own line.
SHARED_TREE_LEVELS = 10  # the top levels of the tree of splitters, which are copied to shared memory
QUEUE_LOADS = 4  # the vectors that a lane reads at a time, before their survivors are queued
QUEUE_BATCH = 128  # the ranks that a warp takes from its queue at a time

# The offsets of the header's fields and of the bins, in bytes from the start of shared memory.
COUNTERS = 0  # eight words, each of which counts the ranks of one attempt to fill a list
KTH_BIN = 32  # four words, through which the thread that finds the k-th rank's bin tells the block
WARP_TOTALS = 64  # a word for each warp, for sums across the block
WARP_MAXIMA = 192  # a word for each warp, for a maximum across the block
WARP_MINIMA = 320  # a word for each warp, for a minimum across the block
BINS = 448


def lists_offset(threads: int) -> int:
    return BINS + 4 * BINS_PER_THREAD * threads


def shared_bytes(threads: int, capacity: int, table_capacity: int) -> int:
    """The shared memory of a block with two lists of `capacity` ranks, and a table of `table_capacity` chunk maxima."""
    return lists_offset(threads) + 8 * capacity + max(8 * capacity, 4 * table_capacity)


def filter_bytes(threads: int, capacity: int, sample_size: int, is_sorted: bool) -> int:
    """The shared memory of a block of filter.py. The sample overlays the lists, and only sorting needs two."""
    lists = 2 if is_sorted else 1
    return lists_offset(threads) + max(8 * capacity * lists, 4 * sample_size)


def queue_bytes(bits: int) -> int:
    """The size of a warp's queue in buckets.py, which has room for one batch and for all the elements of one read."""
    return 8 * (QUEUE_BATCH + 32 * QUEUE_LOADS * 128 // bits)


def partition_bytes(bits: int) -> int:
    """The shared memory of a block that partitions a row: the top of the tree of splitters, then each warp's queue."""
    return (8 << SHARED_TREE_LEVELS) + SCAN_THREADS // 32 * queue_bytes(bits)
