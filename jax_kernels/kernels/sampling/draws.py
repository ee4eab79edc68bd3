"""Random numbers, and a block's draw among items that have integer weights.

Integer sums do not depend on their order, so any number of threads draws the same item, and never one of weight zero.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.top_k.planning import shared_memory

Weight = Callable[[Uint32], Uint64]  # of an item, by its position

# Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROUNDS, _MULTIPLIERS, _KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def random_pair(seed: list[Uint32], offset: list[Uint32], attempt: Uint32) -> list[Uint64]:
    """Two fractions of 2**64."""
    words = [*offset, attempt, Uint32(0)]
    for _ in range(_ROUNDS):
        a, b = (Uint64(word) * factor for word, factor in zip(words[::2], _MULTIPLIERS, strict=True))
        words = [Uint32(b >> 32) ^ words[1] ^ seed[0], Uint32(b), Uint32(a >> 32) ^ words[3] ^ seed[1], Uint32(a)]
        seed = [word + Uint32(step) for word, step in zip(seed, _KEY_STEPS, strict=True)]
    return [Uint64(words[i]) << 32 | Uint64(words[i + 1]) for i in (0, 2)]


def part_of(total: Uint64, fraction: Uint64) -> Uint64:
    return ptx.compute("mul.hi.u64 $0, $1, $2;", Uint64, total, fraction)


class Sums(NamedTuple):
    """A thread has the items from `first` on, which take the running sum from `before` to `through`."""

    first: Uint32
    before: Uint64
    through: Uint64
    total: Uint64


class Found(NamedTuple):
    position: Uint32
    through: Uint64  # the running sum, with this item


def _words(threads: int) -> Uint32:
    return ptx.shared_base() + shared_memory.lists_offset(threads)


def _warp_prefix_sum(value: Uint64, lanes: int) -> Uint64:
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        value += ptx.select(ptx.lane() >= distance, ptx.shuffle_from(value, (ptx.lane() - distance) & 31), 0)
    return value


@cute.jit
def add_up(count: Uint32, weight: Weight, threads: int) -> Sums:
    each, own = (count + (threads - 1)) // threads, Uint64(0)
    first = ptx.thread() * each
    position = first
    while position < ptx.smaller(first + each, count):
        own += weight(position)
        position += 1
    through, totals, warps = _warp_prefix_sum(own, 32), _words(threads) + 16, threads // 32
    ptx.store("shared", totals + ptx.warp() * 8, through, when=ptx.lane() == 31)
    ptx.sync_block()
    theirs = ptx.load("shared", totals + ptx.lane() * 8, Uint64, when=ptx.lane() < warps)
    ptx.sync_block()
    running = _warp_prefix_sum(theirs, warps)
    through += ptx.shuffle_from(running - theirs, ptx.warp())
    return Sums(first, through - own, through, ptx.shuffle_from(running, warps - 1))


@cute.jit
def find(sums: Sums, weight: Weight, target: Uint64, threads: int) -> Found:
    """The first item with which the running sum passes `target`, which must be less than the total."""
    address = _words(threads)
    if (sums.before <= target) & (target < sums.through):
        position, through = sums.first, sums.before
        while through <= target:
            through += weight(position)
            position += 1
        ptx.store("shared", address, through)
        ptx.store("shared", address + 8, position - 1)
    ptx.sync_block()
    found = Found(ptx.load("shared", address + 8), ptx.load("shared", address, Uint64))
    ptx.sync_block()
    return found
