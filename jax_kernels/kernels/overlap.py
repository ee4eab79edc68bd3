"""Programmatic dependent launch, by which a kernel's blocks start while the kernel before it is still running.

Only a kernel that follows another of the same operation is launched so, and only in top_k and the searches, where it
saves 0.5 to 1.5 us. Ragged products, layers of experts and the search for one neighbour take up to 7% longer with it.
Cards before Hopper launch as usual.
"""

from typing import Any

from cutlass import Int32

from jax_kernels.kernels import ptx


def allowed(follows: Any = True) -> Int32:
    """On the host: a launch's `use_pdl`."""
    return Int32(follows if ptx.is_hopper_or_later() else 0)


def follow() -> None:
    """Waits until the earlier kernels have ended, and lets the next one start. No global access may come before it."""
    if ptx.is_hopper_or_later():
        ptx.asm("griddepcontrol.wait; griddepcontrol.launch_dependents;", [])
