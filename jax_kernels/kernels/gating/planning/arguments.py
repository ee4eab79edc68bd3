"""The launch arguments of these kernels. Each address is of an array with the shape of one in the product."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import Product
from jax_kernels.runtime.launch import Slot


class Saving(NamedTuple):
    product: Product
    gate: Slot
    up: Slot


class Differentiating(NamedTuple):
    product: Product  # Its result is the gate's gradient.
    gate: Slot
    up: Slot
    up_gradient: Slot


class Summing(NamedTuple):
    product: Product
    second_a: Slot
    second_b: Slot
