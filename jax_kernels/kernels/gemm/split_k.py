"""Adds up a tile whose K was split over a cluster, or over a block's consumers, in an order that never changes.

Each warp's rows are finished by one block, a different one from warp to warp. Once all main loops have ended, the
stages are free, and every warp sends its accumulators into that block's. A barrier there counts their bytes, and the
warp that finishes adds them in the order of the parts. Nothing is in global memory, so there is nothing to reset.
"""

import cutlass
from cutlass import Boolean, Float32, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Accumulators
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.gemm.schedulers.dense import place
from jax_kernels.kernels.gemm.sm90 import instructions

# The loads of further parts start early only as far as this many registers hold them.
_IN_FLIGHT = 64


def finishes(traits: GemmTraits, warp: Uint32) -> Boolean:
    return (warp % traits.split_k == place(traits).split) & (warp < 4 * traits.tile_consumers)


def _address(traits: GemmTraits, warp: Uint32, part: Uint32) -> Uint32:
    return ptx.shared_base() + (warp // traits.split_k * traits.splits + part) * traits.part_bytes + ptx.lane() * 16


def _send(traits: GemmTraits, held: Accumulators, warp: Uint32, when: Boolean) -> None:
    own, part = (
        warp % (4 * traits.tile_consumers),
        place(traits).split * traits.split_steps + warp // (4 * traits.tile_consumers),
    )
    flat, first = [value for strip in held for value in strip], _address(traits, own, part)
    if traits.split_k == 1:  # st.async needs a cluster.
        for entry in range(0, len(flat), 4):
            ptx.store_vector("shared", first + entry * 128, flat[entry : entry + 4], when=when)
        ptx.asm(f"bar.sync 1, {128 * traits.consumers};", [])
        return
    first, barrier = (ptx.in_block(x, own % traits.split_k) for x in (first, pipeline.arrived(traits, own)))
    for entry in range(0, len(flat), 4):
        instructions.send_vector(first + entry * 128, flat[entry : entry + 4], barrier, when)


def _add(traits: GemmTraits, held: Accumulators, warp: Uint32, part: Uint32, when: Boolean) -> Accumulators:
    first, entries = _address(traits, warp, part), range(0, traits.strips * traits.accumulators, 4)
    theirs = (x for entry in entries for x in ptx.load_vector("shared", first + entry * 128, Float32, when=when))
    return [[value + next(theirs) for value in strip] for strip in held]


def sync(traits: GemmTraits) -> None:
    """Every thread of the cluster calls this once, when it has no more use for the stages."""
    if traits.split_k == 1:
        ptx.asm("barrier.sync 2;", [])
    else:
        ptx.cluster_arrive("relaxed")
        ptx.cluster_wait()


@cute.jit
def reduce(traits: GemmTraits, held: Accumulators, warp: Uint32, has_rows: Boolean) -> Accumulators:
    """The whole sums, in the warps that finish. `has_rows` says whether this thread holds any row of the result."""
    size = ptx.count_bits(ptx.ballot(has_rows)) * (traits.splits * traits.part_bytes // 32)
    sync(traits)
    _send(traits, held, warp, has_rows)
    held = [[Float32(0) for _ in strip] for strip in held]
    if finishes(traits, warp):
        if const_expr(traits.split_k > 1):
            if instructions.elect():
                instructions.barrier_expect(pipeline.arrived(traits, warp), size)
            instructions.barrier_wait(pipeline.arrived(traits, warp), Uint32(0))
        for part in cutlass.range(traits.splits, unroll=max(1, _IN_FLIGHT // (traits.strips * traits.accumulators))):
            held = _add(traits, held, warp, Uint32(part), has_rows)
    return held
