"""The launch arguments of these kernels. Each address is of an array with the shape of one in the product."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.runtime.launch import Slot


class GatedForwardArguments(NamedTuple):
    product: GemmArguments
    gate: Slot
    up: Slot


class GateBackwardArguments(NamedTuple):
    product: GemmArguments  # Its result is the gate's gradient.
    gate: Slot
    up: Slot
    up_gradient: Slot


class GemmSumArguments(NamedTuple):
    product: GemmArguments
    second_a: Slot
    second_b: Slot
