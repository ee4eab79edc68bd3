"""The operands and options of an entry-wise function, and of its VJP. All their axes are batch axes."""

from typing import NamedTuple

from jax_kernels.operations.core.operation import Operation
from jax_kernels.runtime.shapes import Tensor


class Operands(NamedTuple):
    x: Tensor
    up: Tensor = None  # the second input of a gating


class VjpOperands(NamedTuple):
    cotangent: Tensor
    x: Tensor
    up: Tensor = None


class Options(NamedTuple):
    out_dtype: str
    activation: str | None


def inputs_of(operands: Operands | VjpOperands) -> list[Tensor]:
    return [operands.x] if operands.up is None else [operands.x, operands.up]


ACTIVATION = Operation(
    name="activation",
    operands=Operands,
    options=Options,
    axes="x: , up: -> ",
    dtypes=lambda x, options: [options.out_dtype],
)
ACTIVATION_VJP = Operation(
    name="activation_gradients",
    operands=VjpOperands,
    options=Options,
    results=("x_gradient", "up_gradient"),
    axes=lambda x, options: "cotangent: , x: , up: -> , " + ("0" if x.up is None else ""),
    dtypes=lambda x, options: [options.out_dtype] * 2,
)
