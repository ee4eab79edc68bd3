"""The derivative of an entry-wise function, which is the one that it was traced with."""

from jax_kernels.operations.activation import plain
from jax_kernels.operations.activation.definition import (
    ACTIVATION,
    ACTIVATION_VJP,
    Operands,
    Options,
    VjpOperands,
    inputs_of,
)
from jax_kernels.operations.core.arrays import widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.core.rules import Gradients, Pullback
from jax_kernels.runtime import dtypes


def jvp(xp: Backend, x: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
    inputs = [widened(xp, each) for each in inputs_of(x)]
    wide_tangents = [None if each is None else widened(xp, each) for each in tangents[: len(inputs)]]
    tangent = plain.tangent(xp, options.activation, inputs, wide_tangents)
    return xp.call(ACTIVATION, x, options), [xp.cast(tangent, options.out_dtype)]


def vjp(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    operands = VjpOperands(pullback.cotangents[0], *x)
    gradients = xp.call(ACTIVATION_VJP, operands, options._replace(out_dtype=dtypes.of(x.x)))
    return dict(zip(x._fields, gradients, strict=True))
