"""Random numbers, and a block's draw of one item with a probability in proportion to its integer weight.

Integer sums do not depend on their order, so any number of threads draws the same item, and never one of weight zero.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k.planning import shared_memory

Weight = Callable[[Uint32], Uint64]  # gives the weight of the item at a position

# Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROUNDS, _MULTIPLIERS, _KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def random_pair(seed: list[Uint32], offset: list[Uint32], attempt: Uint32) -> list[Uint64]:
    """Gives two uniform 64-bit numbers, by Philox with `seed` as its key, and `offset` and `attempt` as its counter."""
    words = [*offset, attempt, Uint32(0)]
    for _ in range(_ROUNDS):
        a, b = (Uint64(word) * factor for word, factor in zip(words[::2], _MULTIPLIERS, strict=True))
        words = [Uint32(b >> 32) ^ words[1] ^ seed[0], Uint32(b), Uint32(a >> 32) ^ words[3] ^ seed[1], Uint32(a)]
        seed = [word + Uint32(step) for word, step in zip(seed, _KEY_STEPS, strict=True)]
    return [Uint64(words[i]) << 32 | Uint64(words[i + 1]) for i in (0, 2)]


def fraction_of(total: Uint64, fraction: Uint64) -> Uint64:
    """Gives `total * fraction / 2**64`, rounded down."""
    return ptx.compute("mul.hi.u64 $0, $1, $2;", Uint64, total, fraction)


class PrefixSums(NamedTuple):
    """One thread's part of a block's prefix sum of weights. Each thread has a run of consecutive items."""

    first: Uint32  # the position of the thread's first item
    exclusive: Uint64  # the sum of the weights before the thread's items
    inclusive: Uint64  # the sum of the weights up to and including the thread's items
    total: Uint64  # the sum of all the weights


class FoundItem(NamedTuple):
    position: Uint32
    inclusive: Uint64  # the sum of the weights up to and including this item


def _scratch_address(threads: int) -> Uint32:
    return ptx.shared_base() + shared_memory.lists_offset(threads)


def _warp_prefix_sum(value: Uint64, lanes: int) -> Uint64:
    """Gives the inclusive prefix sum of 64-bit values over the first `lanes` lanes, which is a power of two."""
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        value += ptx.select(ptx.lane() >= distance, ptx.shuffle_from(value, (ptx.lane() - distance) & 31), 0)
    return value


@cute.jit
def prefix_sums(count: Uint32, weight: Weight, threads: int) -> PrefixSums:
    """Sums the weights of `count` items across the block."""
    items_per_thread, thread_total = (count + (threads - 1)) // threads, Uint64(0)
    first = ptx.thread() * items_per_thread
    position = first
    while position < ptx.smaller(first + items_per_thread, count):
        thread_total += weight(position)
        position += 1
    inclusive, totals_address, warps = _warp_prefix_sum(thread_total, 32), _scratch_address(threads) + 16, threads // 32
    ptx.store("shared", totals_address + ptx.warp() * 8, inclusive, when=ptx.lane() == 31)
    ptx.sync_block()
    warp_total = ptx.load("shared", totals_address + ptx.lane() * 8, Uint64, when=ptx.lane() < warps)
    ptx.sync_block()
    warp_inclusive = _warp_prefix_sum(warp_total, warps)
    inclusive += ptx.shuffle_from(warp_inclusive - warp_total, ptx.warp())
    return PrefixSums(first, inclusive - thread_total, inclusive, ptx.shuffle_from(warp_inclusive, warps - 1))


@cute.jit
def find(sums: PrefixSums, weight: Weight, target: Uint64, threads: int) -> FoundItem:
    """Gives every thread the first item whose inclusive prefix sum exceeds `target`, which must be below the total."""
    address = _scratch_address(threads)
    if (sums.exclusive <= target) & (target < sums.inclusive):
        position, inclusive = sums.first, sums.exclusive
        while inclusive <= target:
            inclusive += weight(position)
            position += 1
        ptx.store("shared", address, inclusive)
        ptx.store("shared", address + 8, position - 1)
    ptx.sync_block()
    found = FoundItem(ptx.load("shared", address + 8), ptx.load("shared", address, Uint64))
    ptx.sync_block()
    return found
