"""Programmatic dependent launch (PDL), by which a kernel's blocks start while the previous kernel is still running.

A kernel is launched with PDL only if it `follows`, which means that the previous kernel belongs to the same operation.
Only top_k, the searches and a layer of experts for a few tokens do that, where it saves up to 1.5 us. Ragged products,
larger layers and the search for one neighbour take up to 7% longer with it. GPUs before Hopper launch without it.

A kernel lets the next one start early only if it `leads`, which means that the next is also one of this library's. XLA
launches its own kernels with PDL too, and they read with `ld.global.nc`, which the compiler may move above their
`griddepcontrol.wait`. If they started early, they could read results that are not yet written.
"""

from typing import Any

from cutlass import Boolean, Int32, Int64, Uint32

from jax_kernels.kernels import ptx


def use_pdl(follows: Any = True) -> Int32:
    """Gives a launch's `use_pdl`, on the host: the value of `follows`, or 0 before Hopper."""
    return Int32(follows if ptx.is_hopper_or_later() else 0)


def wait_for_previous(*, leads: bool | Boolean) -> None:
    """Waits until the earlier kernels have ended, and then, if `leads` is true, lets the next kernel start early.

    No access to global memory may come before this call.
    """
    if ptx.is_hopper_or_later():
        ptx.asm("griddepcontrol.wait;", [])
        if leads is not False:
            ptx.predicated("griddepcontrol.launch_dependents;", None if leads is True else leads)


def prefetch_for_next(address: Int64, size: Uint32, when: Boolean) -> None:
    """Starts to bring bytes that the next kernel will read into the L2 cache. Before Hopper it does nothing.

    The address and the size are multiples of 16.
    """
    if ptx.is_hopper_or_later():
        ptx.predicated("cp.async.bulk.prefetch.L2.global [$0], $1;", when, address, size)
