"""Evaluates a function and its derivative with the framework's own steps, in the dtype of its arrays."""

from collections.abc import Sequence

from jax_kernels.expressions.activations import function_of
from jax_kernels.expressions.terms import Term
from jax_kernels.operations.activation.definition import ACTIVATION_VJP, Operands, Options, VjpOperands, inputs_of
from jax_kernels.operations.core.arrays import total, widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.runtime.shapes import Tensor, broadcast


def _evaluate(xp: Backend, terms: Sequence[Term], inputs: Results, cotangent: Tensor = None) -> list[Tensor]:
    """Gives each term in the shape that all the arrays broadcast to, even if it does not depend on them all."""
    shape = broadcast([x.shape for x in (*inputs, cotangent) if x is not None])
    assert shape is not None
    return [xp.broadcast(x, shape) for x in xp.arithmetic(inputs[0]).evaluate(terms, inputs, cotangent)]


def value(xp: Backend, activation: str | None, inputs: Results) -> Tensor:
    return _evaluate(xp, [function_of(activation, len(inputs)).value], inputs)[0]


def gradients(xp: Backend, activation: str | None, inputs: Results, cotangent: Tensor) -> list[Tensor]:
    return _evaluate(xp, function_of(activation, len(inputs)).gradients, inputs, cotangent)


def tangent(xp: Backend, activation: str | None, inputs: Results, tangents: Results) -> Tensor:
    """The result's tangent from those of the inputs, in which None stands for zeros. JAX can transpose its steps."""
    pairs = zip(function_of(activation, len(inputs)).gradients, tangents, strict=True)
    return total(_evaluate(xp, [gradient], inputs, x)[0] for gradient, x in pairs if x is not None)


def forward(xp: Backend, x: Operands, options: Options) -> Results:
    out = value(xp, options.activation, [widened(xp, each) for each in inputs_of(x)])
    return [xp.fresh(out, options.out_dtype)]


def backward(xp: Backend, x: VjpOperands, options: Options) -> Results:
    cotangent, *inputs = (widened(xp, each) for each in (x.cotangent, *inputs_of(x)))
    found = [xp.fresh(each, options.out_dtype) for each in gradients(xp, options.activation, inputs, cotangent)]
    absent = [xp.zeros(like.shape, like.dtype) for like in ACTIVATION_VJP.result_types(x, options)[len(found) :]]
    return [*found, *absent]
