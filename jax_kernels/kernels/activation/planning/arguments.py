"""The launch arguments of the kernel that applies a function."""

from typing import NamedTuple

from jax_kernels.runtime.launch import Slot

ENTRIES_PER_THREAD = 8


class ActivationArguments(NamedTuple):
    """The addresses of arrays that all have `count` entries. Any that a call lacks is null."""

    count: Slot
    x: Slot
    up: Slot
    cotangent: Slot
    out: Slot  # the function's value, or with a cotangent, the gradient of x
    up_gradient: Slot
