"""The derivative of sample, which is zero: neither a token nor its logprob passes a gradient."""

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.sample.definition import SAMPLE, Operands, Options


def jvp(xp: Backend, operands: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
    return xp.call(SAMPLE, operands, options), [None, None]
