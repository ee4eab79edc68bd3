"""The activations that have names, and the gating that any activation gives.

Options hold an activation as None, as one of NAMED, or as the text of a function. A function of two inputs is a gating.
"""

import functools

from jax_kernels.expressions.function import Function
from jax_kernels.expressions.terms import COTANGENT, FUSED_ACTIVATIONS, INPUTS, Node, Term, step, steps_in
from jax_kernels.expressions.text import from_text, to_text

_X, _UP = INPUTS


def _squared_relu() -> Function:
    relu = step("relu", _X)
    return Function(1, step("mul", relu, relu), (step("mul", COTANGENT, step("add", relu, relu)),))


NAMED = {name: Function(1, step(name, _X), (step(f"{name}_vjp", _X, COTANGENT),)) for name in FUSED_ACTIVATIONS}
NAMED["relu2"] = _squared_relu()
# The names that transformers has for those activations.
ALIASES = {
    "linear": None,
    "swish": "silu",
    "gelu_python": "gelu_exact",
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
}
_IDENTITY = Function(1, _X, (COTANGENT,))

# The time that a step adds to an epilogue, as a share of a plain store's. A step not listed is one instruction.
_STEP_COSTS = {
    **dict.fromkeys(("div", "exp", "sqrt", "rsqrt"), 0.5),
    **dict.fromkeys(("logistic", "silu", "gelu_tanh"), 1.0),
    **dict.fromkeys(("tanh", "expm1", "log", "log1p"), 2.0),
    **{"erf": 3.0, "gelu_exact": 3.0, "erfc": 4.0, "pow": 8.0, "relu": 0.0},
}
_INSTRUCTION_COST = 0.1


def _with_cotangent(term: Term, cotangent: Term) -> Term:
    """A gradient, with another term in the cotangent's place."""
    replaced: dict[Term, Term] = {COTANGENT: cotangent}
    for node in steps_in([term]):
        replaced[node] = step(node.name, *(replaced.get(x, x) for x in node.operands))
    return replaced[term] if isinstance(term, Node) else term


def _gated(activation: Function) -> Function:
    """`activation(gate) * up`, as a function of both."""
    of_gate = _with_cotangent(activation.gradients[0], step("mul", COTANGENT, _UP))
    return Function(2, step("mul", activation.value, _UP), (of_gate, step("mul", COTANGENT, activation.value)))


@functools.lru_cache(maxsize=1024)
def function_of(activation: str | None, arity: int) -> Function:
    """The function that an epilogue applies to one product, or with an arity of 2, to the gate's and up's."""
    if activation is None:
        function = _IDENTITY
    else:
        function = NAMED.get(activation) or from_text(activation)
    return _gated(function) if function.arity < arity else function


@functools.lru_cache(maxsize=1024)
def kernel_text(activation: str | None, arity: int, *, with_gradients: bool = False) -> str:
    """The text that a kernel is compiled from. It has no more than the kernel needs, so that more calls share one."""
    function = function_of(activation, arity)
    return to_text(function if with_gradients else function.without_gradients())


@functools.lru_cache(maxsize=1024)
def epilogue_cost(activation: str | None) -> float:
    """The time of an epilogue that applies an activation, as a multiple of a plain store's."""
    steps = steps_in([function_of(activation, 1).value])
    return 1 + sum(_STEP_COSTS.get(node.name, _INSTRUCTION_COST) for node in steps)


IDENTITY_TEXT = kernel_text(None, 1)
