"""jk.elementwise, and how a public function's `activation` and `gating` are traced."""

import dataclasses

import jax
from jax.typing import ArrayLike

from jax_kernels.expressions.function import CannotCompile
from jax_kernels.expressions.text import to_text
from jax_kernels.jax import binding, scope, tracing
from jax_kernels.operations.activation import RULES, calls, functions
from jax_kernels.operations.activation.functions import ActivationLike, EntryWise, TracedFunction, Uncompiled


class Elementwise(TracedFunction):
    """A traced function, as `elementwise` gives it, which can also be called on JAX arrays."""

    def __call__(self, *inputs: ArrayLike) -> jax.Array:
        functions.check_inputs(self, inputs)
        arrays = [binding.as_array(x, "an input") for x in inputs]
        xp = binding.TracingBackend(scope.current(None))
        return calls.activate(xp, self.activation, arrays, jax.numpy.result_type(*arrays, float).name)


def _traced(function: EntryWise, arity: int) -> TracedFunction:
    if isinstance(function, TracedFunction):
        return function
    try:
        return TracedFunction(arity, to_text(tracing.trace(function, arity)))
    except CannotCompile as error:
        return TracedFunction(arity, Uncompiled(function, arity, str(error)))


def elementwise(function: EntryWise) -> Elementwise:
    """Traces a function once, for use as an `activation` or a `gating`. The numbers that it closes over are frozen.

    A bare function serves too, but outside `jit` it is traced again on every call.

    Args:
      function: works entry by entry on one float32 array, or on two if it requires two arguments.

    Returns:
      A function that computes the same, and that is equal to any other with the same steps.

    >>> capped = jk.elementwise(lambda x: jnp.minimum(x, 6.0))
    >>> jk.matmul(jnp.ones((1, 4)), jnp.array([[1.0, 2.0]] * 4), activation=capped).tolist()
    [[4.0, 6.0]]
    """
    traced = _traced(function, functions.arity_of(function))
    return Elementwise(traced.arity, traced.activation)


def as_option(activation: ActivationLike, gating: EntryWise | None, implementation: str | None) -> object:
    """Traces whichever of the two is a function, and gives what an operation's `check` takes for both."""
    given, arity = functions.chosen(activation, gating)
    if given is None or isinstance(given, str):
        return given
    option = functions.activation_of(_traced(given, arity), arity)
    if isinstance(option, Uncompiled) and implementation != "xla":
        functions.warn_of_uncompiled(arity, option.step)
    return option


# XLA fuses a function's steps by itself, and with their neighbours, so it is given no kernel.
binding.bind(dataclasses.replace(rules, plan=None) for rules in RULES)
