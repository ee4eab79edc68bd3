"""Adds up a tile whose K was split over a cluster, in an order that never changes.

Each warp's rows are finished by one block, a different one from warp to warp. All leave their accumulators
in their own stages, which are free by then, and that block adds them in the order of the blocks. Nothing
is in global memory, so there is nothing to reset.
"""

import cutlass
from cutlass import Boolean, Float32, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Accumulators
from jax_kernels.kernels.gemm.schedulers.dense import place
from jax_kernels.kernels.gemm.sm90.tiling import Variant

# The loads of further parts start early only as far as this many registers hold them.
_IN_FLIGHT = 64


def finishes(v: Variant, warp: Uint32) -> Boolean:
    return warp % v.split_k == place(v).split


def _address(v: Variant, warp: Uint32, entry: int) -> Uint32:
    return ptx.shared_base() + (warp * (v.strips * v.accumulators) + entry) * 128 + ptx.lane() * 16


def _leave(v: Variant, held: Accumulators, warp: Uint32, when: Boolean) -> None:
    flat = [value for strip in held for value in strip]
    for entry in range(0, len(flat), 4):
        ptx.store_vector("shared", _address(v, warp, entry), flat[entry : entry + 4], when=when)


def _add(v: Variant, held: Accumulators, warp: Uint32, part: Uint32, when: Boolean) -> Accumulators:
    rank = part * (v.cluster_m * v.cluster_n) + ptx.block() % (v.cluster_m * v.cluster_n)
    first = ptx.in_block(_address(v, warp, 0), rank)
    theirs = (
        value
        for entry in range(0, v.strips * v.accumulators, 4)
        for value in ptx.load_vector("shared::cluster", first + entry * 128, Float32, when=when)
    )
    return [[value + next(theirs) for value in strip] for strip in held]


def sync() -> None:
    """Every thread of the cluster calls this twice: before the accumulators are read, and after."""
    ptx.cluster_arrive()
    ptx.cluster_wait()


@cute.jit
def reduce(v: Variant, held: Accumulators, warp: Uint32, has_rows: Boolean) -> Accumulators:
    """The whole sums, in the warps that finish. `has_rows` says whether this thread holds any row of the result."""
    ptx.asm(f"bar.sync 1, {128 * v.consumers};", [])  # No warp still reads a stage.
    # Two parts give the same sum in either order, so there a block starts from its own.
    is_pair = v.split_k == 2
    _leave(v, held, warp, has_rows & ~(finishes(v, warp) & is_pair))
    sync()
    if finishes(v, warp):
        if const_expr(is_pair):
            held = _add(v, held, warp, place(v).split ^ 1, has_rows)
        else:
            held = [[Float32(0) for _ in strip] for strip in held]
            for part in cutlass.range(v.split_k, unroll=max(1, _IN_FLIGHT // (v.strips * v.accumulators))):
                held = _add(v, held, warp, Uint32(part), has_rows)
    return held
