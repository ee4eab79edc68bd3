"""How the products' plain versions and derivatives apply an activation to their pre-activations.

Those are one product, or the gate's and up's. A named activation is a step or two that the framework has, and
differentiates, by itself. Any other function goes through its operation.
"""

from jax_kernels.expressions.activations import NAMED
from jax_kernels.operations.activation import plain
from jax_kernels.operations.activation.definition import ACTIVATION, ACTIVATION_VJP, Operands, Options, VjpOperands
from jax_kernels.operations.activation.functions import Activation, Uncompiled
from jax_kernels.operations.core.arrays import widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def _is_named(activation: Activation) -> bool:
    return activation is None or (isinstance(activation, str) and activation in NAMED)


def activate(xp: Backend, activation: Activation, pre_activations: Results, dtype: str | None = None) -> Tensor:
    """Computes the result in float32 at least, and rounds it to a dtype if one is given."""
    inputs = [widened(xp, x) for x in pre_activations]
    dtype = dtype or dtypes.of(inputs[0])
    if not isinstance(activation, Uncompiled) and _is_named(activation):
        return xp.cast(plain.value(xp, activation, inputs), dtype)
    return activate_in_one_step(xp, activation, inputs, dtype)


def activate_in_one_step(xp: Backend, activation: Activation, inputs: Results, dtype: str) -> Tensor:
    """Applies an activation to inputs in float32 or wider. torch.compile can trace it, as it reads no expression."""
    if isinstance(activation, Uncompiled):
        return xp.cast(activation(*inputs), dtype)
    return xp.call(ACTIVATION, Operands(*inputs), Options(dtype, activation))[0]


def gradients(xp: Backend, activation: str | None, pre_activations: Results, cotangent: Tensor) -> Results:
    """Gives the pre-activations' gradients in their dtype. Only a framework that fuses steps widens them first."""
    dtype, arrays = dtypes.of(pre_activations[0]), (cotangent, *pre_activations)
    if xp.conventions.fuses_steps:
        cotangent, *pre_activations = (widened(xp, x) for x in arrays)
    elif not _is_named(activation):
        return xp.call(ACTIVATION_VJP, VjpOperands(*arrays), Options(dtype, activation))[: len(pre_activations)]
    return [xp.cast(x, dtype) for x in plain.gradients(xp, activation, pre_activations, cotangent)]
