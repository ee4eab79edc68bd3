"""The `Tunable` of the kernel that applies a function.

It takes the function's inputs, and gives its value. Or it takes a cotangent before those, and gives their gradients.
"""

import dataclasses

from jax_kernels.expressions.activations import kernel_text
from jax_kernels.kernels.activation.planning.arguments import ENTRIES_PER_THREAD, ActivationArguments
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable

_DTYPES = ("bfloat16", "float16", "float32")


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: str
    activation: str | None
    has_cotangent: bool


def _input_names(call: Call) -> tuple[str, ...]:
    """The names of a call's inputs, which include `up` only if the function is a gating."""
    names = ("cotangent", "x", "up") if call.options.has_cotangent else ("x", "up")
    return names[: len(call.inputs)]


def _arity(call: Call) -> int:
    return 2 if "up" in _input_names(call) else 1


def _result_names(call: Call) -> tuple[str, ...]:
    return ("out", "up_gradient") if call.options.has_cotangent and _arity(call) == 2 else ("out",)


def _results(call: Call) -> list[Array]:
    return [Array(call.inputs[0].shape, call.options.out_dtype) for _ in _result_names(call)]


def _refusal(call: Call, target: Target) -> str | None:
    if any(x.dtype not in _DTYPES for x in (*call.inputs, *_results(call))):
        return f"the kernel takes and gives {', '.join(_DTYPES)}"
    if not call.inputs[0].shape or call.inputs[0].shape[-1] % ENTRIES_PER_THREAD:
        return f"the kernel takes rows whose length is a multiple of {ENTRIES_PER_THREAD}"
    return None


def _static(call: Call, config: Fixed) -> dict[str, Scalar]:
    options = call.options
    return {
        "function": kernel_text(options.activation, _arity(call), with_gradients=options.has_cotangent),
        "out_dtype": options.out_dtype,
        **{f"{name}_dtype": x.dtype for name, x in zip(_input_names(call), call.inputs, strict=True)},
    }


def _arguments(call: Call, config: Fixed, target: Target) -> ActivationArguments:
    buffers = {name: i for i, name in enumerate((*_input_names(call), *_result_names(call)))}
    return ActivationArguments(Size(0), *(Pointer(buffers.get(name)) for name in ActivationArguments._fields[1:]))


ACTIVATION = Tunable(
    name="activation",
    entry="jax_kernels.kernels.activation.kernel:Activation",
    results=_results,
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=_static,
    arguments=_arguments,
    refusal=_refusal,
    exact=True,
)
