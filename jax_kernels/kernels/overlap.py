"""Programmatic dependent launch, by which a kernel's blocks start while the kernel before it is still running.

Only a kernel that follows another of the same operation is launched so, and only in top_k and the searches, where it
saves 0.5 to 1.5 us. Ragged products, layers of experts and the search for one neighbour take up to 7% longer with it.
Cards before Hopper launch as usual.

A kernel lets the next one start early only if it `leads`, which means that the next is one of ours. XLA launches its
own kernels so too, and they read with `ld.global.nc`, which the compiler may move above their wait.
"""

from typing import Any

from cutlass import Boolean, Int32

from jax_kernels.kernels import ptx


def allowed(follows: Any = True) -> Int32:
    """On the host: a launch's `use_pdl`."""
    return Int32(follows if ptx.is_hopper_or_later() else 0)


def follow(*, leads: bool | Boolean) -> None:
    """Waits until the earlier kernels have ended. No global access may come before it."""
    if ptx.is_hopper_or_later():
        ptx.asm("griddepcontrol.wait;", [])
        if leads is not False:
            ptx.guarded("griddepcontrol.launch_dependents;", None if leads is True else leads)
