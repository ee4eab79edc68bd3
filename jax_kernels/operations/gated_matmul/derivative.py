"""The JVP of gated_matmul, and its backward pass, which is made of fusions and plain products."""

import functools

from jax_kernels.operations.activation import calls
from jax_kernels.operations.activation import plain as activation
from jax_kernels.operations.core.arrays import product_rule, total, widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands as JvpOperands
from jax_kernels.operations.core.operation import Results, present
from jax_kernels.operations.core.rules import Gradients, Producer, Pullback
from jax_kernels.operations.gated_matmul.definition import (
    DERIVATIVE,
    GATE_BACKWARD,
    MATMUL_SUM,
    GateBackwardOperands,
    SumOperands,
)
from jax_kernels.operations.matmul.definition import MATMUL, Options
from jax_kernels.operations.matmul.derivative import gradient_of
from jax_kernels.operations.matmul.plain import accumulator_dtype, bare_product, with_float16_range
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def jvp(xp: Backend, x: JvpOperands, options: Options) -> Results:
    multiply = functools.partial(bare_product, xp, options=with_float16_range(x, options))
    tangents = [
        product_rule(multiply, (x.a, w), (x.a_tangent, t)) for w, t in ((x.b, x.b_tangent), (x.up, x.up_tangent))
    ]
    tangent = activation.tangent(xp, options.activation, [widened(xp, x.gate_value), widened(xp, x.up_value)], tangents)
    (result,) = DERIVATIVE.jvp.result_types(x, options)
    return [xp.broadcast(xp.cast(tangent, result.dtype), result.shape)]


def _can_fuse(producer: Producer, gate: Tensor) -> bool:
    """Whether the cotangent comes from a bare product, into whose epilogue the gate's derivative can go."""
    if producer.operation is not MATMUL or producer.options.out_dtype != dtypes.of(gate):
        return False
    return len(present(producer.operands)) == 2 and not producer.options.activation and not producer.options.summed


def _pre_activation_gradients(xp: Backend, residuals: Results, options: Options, pullback: Pullback) -> Results:
    (g, *of_residuals), producer, (gate, up) = pullback.cotangents, pullback.producer, residuals
    if producer and _can_fuse(producer, gate):
        operands = GateBackwardOperands(producer.operands.a, producer.operands.b, gate, up)
        return xp.call(GATE_BACKWARD, operands, producer.options._replace(activation=options.activation))
    if g is None:
        found: Results = [xp.zeros((), options.out_dtype)] * 2
    else:
        found = calls.gradients(xp, options.activation, residuals, g)
    if not of_residuals:  # Only a second derivative gives the pre-activations cotangents of their own.
        return found
    return [xp.broadcast(total(pair), gate.shape) for pair in zip(found, of_residuals, strict=True)]


def backward(xp: Backend, x: JvpOperands, options: Options, residuals: Results, pullback: Pullback) -> Gradients:
    """The operands may be the JVP's. A gradient then takes the type of its operand's tangent."""
    like = {name: getattr(x, f"{name}_tangent", getattr(x, name)) for name in pullback.wanted}
    (of_gate, of_up), found = _pre_activation_gradients(xp, residuals, options, pullback), {}
    if "a" in like:
        narrow = dtypes.common(dtypes.of(x.a), dtypes.of(x.b))
        is_final = like["a"].shape[:-2] == of_gate.shape[:-2] and not dtypes.is_fp8(dtypes.of(like["a"]))
        dtype = dtypes.of(like["a"]) if is_final else accumulator_dtype(x, options)
        operands = SumOperands(xp.cast(of_gate, narrow), x.b, xp.cast(of_up, narrow), x.up)
        product = Options(dtype, transpose_b=not options.transpose_b, precision=options.precision)
        (found["a"],) = xp.call(MATMUL_SUM, operands, product)
    for name, g in (("b", of_gate), ("up", of_up)):
        if name in like:
            found[name] = gradient_of(
                xp, "b", g, x.a, like[name], dtypes.of(like[name]), with_float16_range(x, options)
            )
    return found
