"""The three fusions of gated_matmul's derivative, as the products and elementwise steps that they fuse."""

from jax_kernels.operations.activation import calls
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.gated_matmul.definition import GateBackwardOperands, SumOperands
from jax_kernels.operations.matmul.definition import MATMUL, Operands, Options
from jax_kernels.operations.matmul.plain import bare_product, epilogue, with_float16_range


def forward(xp: Backend, x: Operands, options: Options) -> Results:
    sums = [bare_product(xp, x.a, w, with_float16_range(x, options)) for w in (x.b, x.up)]
    out = epilogue(xp, sums, x, options)
    return [out, *(xp.broadcast(xp.cast(each, options.out_dtype), out.shape) for each in sums)]


def gate_backward(xp: Backend, x: GateBackwardOperands, options: Options) -> Results:
    (g,) = xp.call(MATMUL, Operands(x.a, x.b), options._replace(activation=None))
    return calls.gradients(xp, options.activation, [x.gate, x.up], g)


def matmul_sum(xp: Backend, x: SumOperands, options: Options) -> Results:
    bare = with_float16_range(Operands(x.a, x.b), options)
    sums = bare_product(xp, x.a, x.b, bare) + bare_product(xp, x.second_a, x.second_b, bare)
    return [xp.cast(sums, options.out_dtype)]
