"""How the `activation` and `gating` of a public function become one option. Each front end brings its tracer."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from jax_kernels.expressions.activations import ALIASES, NAMED
from jax_kernels.expressions.text import is_text
from jax_kernels.runtime.errors import FallbackWarning
from jax_kernels.runtime.shapes import Tensor

EntryWise: TypeAlias = Callable[..., Tensor]
ActivationLike: TypeAlias = str | EntryWise | None  # what a public function takes
# What the public functions call a function of each number of inputs.
ARGUMENT_NAMES = {1: "activation", 2: "gating"}
# A function is traced on arrays of this shape. Its two sizes differ, so that a step which mixes entries shows.
TRACED_SHAPE = (2, 3)


@dataclasses.dataclass(frozen=True, eq=False)
class Uncompiled:
    """A function that has no expression, because of some step. The framework applies it between two products."""

    function: EntryWise
    arity: int
    step: str

    def __call__(self, x: Tensor, up: Tensor = None) -> Tensor:
        if self.arity == 2:
            return self.function(x, up)
        return self.function(x) if up is None else self.function(x) * up


# A name, the text of an expression, a function that has none, or None for no activation.
Activation: TypeAlias = str | Uncompiled | None


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """What `elementwise` gives. Two are equal if their expressions are."""

    arity: int
    activation: str | Uncompiled


def arity_of(function: object) -> int:
    """How many arrays a function takes: 2 if it requires two positional arguments, and otherwise 1."""
    if isinstance(function, TracedFunction):
        return function.arity
    if not callable(function):
        raise TypeError(f"function must be a function of one array or of two, got {function!r:.60}")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some of torch's built-in functions have no signature.
        return 1
    is_required = [x.default is x.empty for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return 2 if sum(is_required) == 2 else 1


def check_callable(function: object, arity: int) -> None:
    if callable(function):
        return
    if arity == 1:
        raise _unknown_activation(function)
    raise TypeError(f"gating must be a function, got {function!r:.60}")


def _unknown_activation(activation: object) -> ValueError:
    return ValueError(f"activation must be None or one of {', '.join(NAMED)}, or a function, got {activation!r:.60}")


def mixes_entries(arity: int, step: str) -> ValueError:
    return ValueError(
        f"{ARGUMENT_NAMES[arity]} must work entry by entry, and its step {step} mixes entries. Apply it to the result "
        "of a product that has no activation"
    )


def check_result(arity: int, result: object, kind: type) -> None:
    """Checks that a function that is being traced has returned an array of a kind, with its inputs' shape."""
    if not isinstance(result, kind):
        raise TypeError(f"{ARGUMENT_NAMES[arity]} must return one array, got {type(result).__name__}")
    if (shape := tuple(result.shape)) != TRACED_SHAPE:  # type: ignore[attr-defined]
        raise ValueError(
            f"{ARGUMENT_NAMES[arity]} must work entry by entry, and for an array of shape {TRACED_SHAPE} it gave one "
            f"of shape {shape}"
        )


def tracing_note(arity: int) -> str:
    """A note for any error that a function raises while it is traced."""
    arrays = "a float32 array" if arity == 1 else "two float32 arrays, the gate and up,"
    return (
        f"{ARGUMENT_NAMES[arity]} was called with {arrays} of shape {TRACED_SHAPE}. It must work entry by entry, on "
        "arrays of any shape."
    )


def warn_of_uncompiled(arity: int, step: str) -> None:
    # The text has no shapes, so that Python shows it once.
    message = (
        f"{ARGUMENT_NAMES[arity]} runs apart from the products' kernels, and can take several times as long: no kernel "
        f"can be compiled with {step}."
    )
    warnings.warn(message, FallbackWarning, stacklevel=1)


def chosen(activation: ActivationLike, gating: EntryWise | None) -> tuple[ActivationLike, int]:
    """Of `activation` and `gating`, gives the one that applies, and how many inputs it must have."""
    if gating is None:
        return activation, 1
    if isinstance(gating, str):
        raise TypeError(f"gating must be a function of the gate and up, got {gating!r:.60}. Pass a name as activation")
    if not isinstance(activation, str) or activation != "silu":
        raise ValueError(
            "gating stands in for activation(gate) * up, so activation must be left at its default, got "
            f"{activation!r:.60}"
        )
    return gating, 2


def activation_of(traced: TracedFunction, arity: int) -> str | Uncompiled:
    if traced.arity != arity:
        wanted = "one array" if arity == 1 else "two arrays, the gate and up"
        raise TypeError(f"{ARGUMENT_NAMES[arity]} must be a function of {wanted}, and this one takes {traced.arity}")
    return traced.activation


def check_inputs(traced: TracedFunction, inputs: Sequence[object]) -> None:
    if len(inputs) != traced.arity:
        raise TypeError(f"this function takes {'one array' if traced.arity == 1 else 'two arrays'}, got {len(inputs)}")


def checked(activation: object) -> str | None:
    """Checks an activation that a front end has traced if it was a function, and gives it as an option.

    One that is Uncompiled stays in the options only until `Operation.arrange` takes it out, so no rule sees one.
    """
    if activation is None or isinstance(activation, Uncompiled):
        return cast(str | None, activation)
    if isinstance(activation, str):
        if activation == "gelu":
            raise ValueError(
                "activation 'gelu' is ambiguous: say 'gelu_tanh' (JAX's default) or 'gelu_exact' (torch's default, "
                "and what transformers means by it)"
            )
        if activation in ALIASES:
            return ALIASES[activation]
        if activation in NAMED or is_text(activation):
            return activation
    raise _unknown_activation(activation)
