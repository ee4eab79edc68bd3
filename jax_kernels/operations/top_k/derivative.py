"""The derivative of top_k's values, which gathers a tangent and scatters a cotangent by the indices."""

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.core.rules import Gradients, Pullback
from jax_kernels.operations.top_k.definition import TOP_K, Operands, Options, within
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor, is_empty


def _zero_where_empty(xp: Backend, lengths: Tensor | None, x: Tensor) -> Tensor:
    """Puts zero in the slots that a short row leaves empty."""
    return x if lengths is None else xp.where(within(xp, lengths, x.shape[-1]), x, xp.zeros((), dtypes.of(x)))


def jvp(xp: Backend, operands: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
    results, lengths = xp.call(TOP_K, operands, options), operands.lengths
    if is_empty(results[0].shape):
        return results, [None, None]
    selected = xp.take(tangents.x, _zero_where_empty(xp, lengths, results[1]), -1)
    return results, [_zero_where_empty(xp, lengths, selected), None]


def vjp(xp: Backend, operands: Operands, options: Options, pullback: Pullback) -> Gradients:
    terms, indices = (_zero_where_empty(xp, operands.lengths, x) for x in (pullback.cotangents[0], pullback.results[1]))
    return {"x": xp.scatter(terms, indices, -1, operands.x.shape[-1])}
