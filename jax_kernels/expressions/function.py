"""An entry-wise function of one or two numbers with its derivative, and how either is evaluated."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from jax_kernels.expressions.terms import COTANGENT, INPUTS, Node, Term, steps_in

Number = TypeVar("Number")

# An epilogue repeats each step for up to 192 accumulators, so a longer function would take minutes to compile.
MAX_STEPS = 256


class CannotCompile(Exception):
    """A function is valid, but no kernel can be compiled from it. The message is a noun phrase for what is at fault."""


@dataclasses.dataclass(frozen=True)
class Arithmetic(Generic[Number]):
    """The numbers that an expression is evaluated on, such as a framework's arrays or a kernel's registers.

    Attributes:
      steps: a function for each name in `terms.ARITIES`.
      constant: makes such a number from a Python float.
    """

    steps: Mapping[str, Callable[..., Number]]
    constant: Callable[[float], Number]

    def evaluate(
        self, terms: Sequence[Term], inputs: Sequence[Number], cotangent: Number | None = None
    ) -> list[Number]:
        """Gives the values of some terms. It drops each other value after its last use, since that may be large."""
        known: dict[Term, Number] = dict(zip(INPUTS, inputs, strict=False))
        if cotangent is not None:
            known[COTANGENT] = cotangent

        def value(term: Term) -> Number:
            return known[term] if isinstance(term, Node) else self.constant(term)

        ordered = steps_in(terms)
        last_user = {operand: node for node in ordered for operand in node.operands if operand not in terms}
        for node in ordered:
            known[node] = self.steps[node.name](*map(value, node.operands))
            for operand in node.operands:
                if last_user.get(operand) is node:
                    known.pop(operand, None)
        return list(map(value, terms))


@dataclasses.dataclass(frozen=True)
class Function:
    """A function of the first `arity` of `terms.INPUTS`.

    Attributes:
      value: its result.
      gradients: for each input, `terms.COTANGENT` times the derivative by that input. Each is linear in the cotangent,
        so with a tangent in the cotangent's place it serves forward mode too. There are none if only the value is kept.
    """

    arity: int
    value: Term
    gradients: tuple[Term, ...] = ()

    def without_gradients(self) -> "Function":
        return Function(self.arity, self.value)


def _is_linear(term: Term) -> bool:
    """Whether a term is linear in the cotangent, by the form of its steps."""
    linear: set[Term] = {COTANGENT}
    for node in steps_in([term]):
        uses = [operand in linear for operand in node.operands]
        is_linear_or_zero = [operand in linear or operand == 0 for operand in node.operands]
        if not any(uses):
            continue
        if node.name in ("add", "sub", "neg"):
            is_linear = all(is_linear_or_zero)
        elif node.name == "select":
            is_linear = all(is_linear_or_zero[1:])
        elif node.name == "mul":
            is_linear = not all(uses)
        elif node.name == "div":
            is_linear = not uses[1]
        else:
            is_linear = node.name.endswith("_vjp") and not uses[0]
        if not is_linear:
            return False
        linear.add(node)
    return term in linear or term == 0


def checked(function: Function) -> Function:
    """Gives a traced function back if kernels can be compiled from it, and otherwise raises CannotCompile."""
    if (count := len(steps_in([function.value, *function.gradients]))) > MAX_STEPS:
        raise CannotCompile(f"{count} steps with those of its derivative, where the limit is {MAX_STEPS}")
    if not all(map(_is_linear, function.gradients)):
        raise CannotCompile("a custom derivative that is not linear in the cotangent")
    return function
