"""jkt.elementwise, and how a public function's `activation` and `gating` are traced."""

import torch
from torch import Tensor

from jax_kernels.operations.activation import RULES, calls, functions
from jax_kernels.operations.activation.functions import ActivationLike, EntryWise, TracedFunction, Uncompiled
from jax_kernels.runtime import dtypes
from jax_kernels.torch import binding, launcher, tracing
from jax_kernels.torch.custom_op import TorchBackend


class Elementwise(TracedFunction):
    """A traced function, which can also be called on tensors by itself."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        functions.check_inputs(self, inputs)
        launcher.check_tensors({f"input {i}": x for i, x in enumerate(inputs)})
        dtype = dtypes.of(inputs[0]) if inputs[0].is_floating_point() else None
        return calls.activate(TorchBackend(inputs[0].device, None), self.activation, inputs, dtype)


def _traced(function: EntryWise, arity: int, like: object) -> TracedFunction:
    """Traces a function unless it is traced already. It will have to work on the device of the operand `like`."""
    if isinstance(function, TracedFunction):
        return function
    if torch.compiler.is_dynamo_compiling():
        from jax_kernels.torch import dynamo_tracing  # It imports Dynamo, which takes seconds.

        text, unsupported = dynamo_tracing.trace(function, arity, getattr(like, "device", torch.device("cpu")))
    else:
        text, unsupported = tracing.trace(function, arity)
    return TracedFunction(arity, text or Uncompiled(function, arity, unsupported))


def elementwise(function: EntryWise) -> Elementwise:
    """Traces a function once, for use as an `activation` or a `gating`. The numbers that it closes over are frozen.

    A bare function serves too, but outside `torch.compile` it is traced again on every call.

    Args:
      function: works entry by entry on one float32 tensor, or on two if it requires two arguments.

    Returns:
      A function that computes the same, and that is equal to any other with the same steps.

    >>> capped = jkt.elementwise(lambda x: x.clamp(max=6.0))
    >>> jkt.matmul(torch.ones(1, 4), torch.tensor([[1.0, 2.0]] * 4), activation=capped)
    tensor([[4., 6.]])
    """
    arity = functions.arity_of(function.forward if isinstance(function, torch.nn.Module) else function)
    return Elementwise(arity, _traced(function, arity, None).activation)


@torch.compiler.assume_constant_result
def _warn(arity: int, step: str) -> None:
    """Warns of a step that no kernel can be compiled with. Under torch.compile it does so during compilation."""
    functions.warn_of_uncompiled(arity, step)


def as_option(activation: ActivationLike, gating: EntryWise | None, implementation: str | None, like: object) -> object:
    """Gives the one option that stands for `activation` and `gating` in an operation. A function is traced."""
    given, arity = functions.chosen(activation, gating)
    if isinstance(given, Elementwise) and given.arity == arity and isinstance(given.activation, str):
        return given.activation  # This is the same as below, in less of the host's time.
    if given is None or isinstance(given, str):
        return given
    option = functions.activation_of(_traced(given, arity, like), arity)
    if isinstance(option, Uncompiled) and implementation != "xla":
        _warn(arity, option.step)
    return option


binding.bind(RULES)
