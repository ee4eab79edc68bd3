"""Shared memory in verify.py, for the kernel that uses it and the plan that must fit it: four counters, three lists."""

from jax_kernels.kernels.search.planning.arguments import LANES_PER_ROW

PER_THREAD = 4  # chunks, or seeds, in one step of the walk
# With this many on an SM, each has the registers to keep all its loads of a row in flight.
RESIDENT_THREADS = 1024
_COUNTER_BYTES = 16


def slack(threads: int) -> int:
    """The walk pauses once a list has more entries than this."""
    return max(threads, 128)


def list_offset(number: int, threads: int) -> int:
    return _COUNTER_BYTES + number * 8 * (slack(threads) + PER_THREAD * threads)


def shared_bytes(threads: int, limit: int) -> int:
    return list_offset(2, threads) + 8 * (limit + threads // LANES_PER_ROW)
