"""The launch arguments of the GEMM's variants for gated layers."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import GemmArguments
from jax_kernels.runtime.launch import Slot


class GatedForwardArguments(NamedTuple):
    product: GemmArguments
    gate: Slot  # the address at which to store the gate's pre-activation, which has the result's shape
    up: Slot  # the address at which to store up's pre-activation


class GateBackwardArguments(NamedTuple):
    product: GemmArguments  # Its result is the gate's gradient.
    gate: Slot  # the address of the gate's saved pre-activation, which has the result's shape
    up: Slot  # the address of up's saved pre-activation
    up_gradient: Slot  # the address at which to store up's gradient


class GemmSumArguments(NamedTuple):
    product: GemmArguments
    second_a: Slot  # the address of the second product's `a`, which has the shape of the first's
    second_b: Slot  # the address of the second product's `b`, which has the shape of the first's
