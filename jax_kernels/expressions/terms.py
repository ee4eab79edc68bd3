"""The terms of an expression: float32 constants, truth values, inputs, and steps on other terms.

Terms are compared by their structure, and `step` gives each the simplest form that it knows. So functions that differ
only in how they were written down have equal terms.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

# The number of operands of each step. Arithmetic is IEEE's, and `min` and `max` give NaN if either operand is.
ARITIES = {
    **dict.fromkeys(("neg", "abs", "floor", "ceil", "round", "sqrt", "rsqrt", "not"), 1),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "logistic"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "min", "max", "lt", "le", "eq", "and", "or"), 2),
    "select": 3,
}
# These activations are single steps, because kernels and frameworks alike have faster forms for them than their parts
# would give. For each, `<name>_vjp(x, cotangent)` is the cotangent times its derivative at x.
FUSED_ACTIVATIONS = ("relu", "silu", "gelu_tanh", "gelu_exact")
ARITIES |= dict.fromkeys(FUSED_ACTIVATIONS, 1) | {f"{name}_vjp": 2 for name in FUSED_ACTIVATIONS}
CONDITIONS = ("lt", "le", "eq", "and", "or", "not")  # the steps that give truth values

_COMMUTATIVE = ("add", "mul", "min", "max", "eq", "and", "or")
# The steps that are carried out at once on constants.
_FOLDED: dict[str, Callable[..., np.generic]] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p", "tanh")},
    **{"neg": np.negative, "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
    **{"min": np.minimum, "max": np.maximum, "lt": np.less, "le": np.less_equal, "eq": np.equal, "not": np.logical_not},
}
# An integer power up to this is a few multiplications, which are as exact as the general step and far faster.
_MAX_MULTIPLIED_POWER = 16
# A step is folded into selects between constants only while they have this few, since it copies them.
_MAX_FOLDED_SELECTS = 3


@dataclasses.dataclass(frozen=True)
class Node:
    """A step on its operands, or an input if it has none. The digest stands for its whole structure."""

    name: str = dataclasses.field(compare=False)
    operands: tuple["Term", ...] = dataclasses.field(compare=False, repr=False)
    digest: str = dataclasses.field(repr=False)


Term: TypeAlias = Node | float | bool


def _key(term: Term) -> str:
    """A text that only equal terms share. Constants sort after all nodes."""
    return term.digest if isinstance(term, Node) else f"~{term!r}"


def _node(name: str, *operands: Term) -> Node:
    return Node(name, operands, hashlib.sha256(" ".join([name, *map(_key, operands)]).encode()).hexdigest())


INPUTS, COTANGENT = (_node("x"), _node("y")), _node("g")


def constant(value: float | np.generic | np.ndarray) -> float | bool:
    """A truth value as it is, or a number as the shortest decimal that gives its float32."""
    if np.asarray(value).dtype == bool:
        return bool(value)
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))


def is_condition(term: Term) -> bool:
    return term.name in CONDITIONS if isinstance(term, Node) else isinstance(term, bool)


def as_number(term: Term) -> Term:
    """A truth value as 1 or 0, and a number as it is."""
    return step("select", term, 1.0, 0.0) if is_condition(term) else term


def as_condition(term: Term) -> Term:
    """Whether a number is not zero, and a truth value as it is."""
    return term if is_condition(term) else step("not", step("eq", term, 0.0))


def _selects_between_constants(term: Term) -> float:
    """How many selects choose a term's value among constants, or infinity if it has other steps."""
    if not isinstance(term, Node):
        return 0
    return 1 + sum(map(_selects_between_constants, term.operands[1:])) if term.name == "select" else np.inf


def _folded_into_selects(name: str, operands: list[Term]) -> Term:
    """Carries out a step on each choice among constants. JAX's derivative of `min` divides two such choices."""
    position, select = next((i, x) for i, x in enumerate(operands) if isinstance(x, Node))
    condition, yes, no = select.operands
    before, after = operands[:position], operands[position + 1 :]
    return step("select", condition, step(name, *before, yes, *after), step(name, *before, no, *after))


def _power(x: Term, exponent: float) -> Term:
    if abs(exponent) == 0.5:
        return step("sqrt" if exponent > 0 else "rsqrt", x)
    if not exponent.is_integer() or abs(exponent) > _MAX_MULTIPLIED_POWER:
        return _node("pow", x, exponent)
    if exponent == 0:
        return 1.0
    if exponent < 0:
        return step("div", 1.0, _power(x, -exponent))
    root = _power(x, exponent // 2)
    return step("mul", step("mul", root, root), x if exponent % 2 else 1.0)


def _select(condition: Term, yes: Term, no: Term) -> Term:
    if not isinstance(condition, Node):
        return yes if condition else no
    if is_condition(yes) and is_condition(no):
        return step("or", step("and", condition, yes), step("and", step("not", condition), no))
    if condition.name == "not":
        return _select(condition.operands[0], no, yes)
    yes, no = as_number(yes), as_number(no)
    return yes if _key(yes) == _key(no) else _node("select", condition, yes, no)


def _as_comparison(extreme: Term, operand: Term) -> Term | None:
    """If one term is the minimum or the maximum of the other and a third, the condition on which the two are equal."""
    if not isinstance(extreme, Node) or extreme.name not in ("min", "max") or operand not in extreme.operands:
        return None
    third = extreme.operands[1] if extreme.operands[0] == operand else extreme.operands[0]
    return step("le", operand, third) if extreme.name == "min" else step("le", third, operand)


def _simplified(name: str, operands: list[Term]) -> Term:
    """The term for a step, after algebraic identities. A commutative step must come with any constant last."""
    first, last = operands[0], operands[-1]
    if name == "eq" and (comparison := _as_comparison(first, last) or _as_comparison(last, first)):
        return comparison
    if name in ("not", "neg") and isinstance(first, Node) and first.name == name:
        return first.operands[0]
    if isinstance(last, Node):
        return _node(name, *operands)
    if name in ("and", "or"):
        is_identity = last if name == "and" else not last
        return first if is_identity else last
    if (name in ("mul", "div") and last == 1) or (name in ("add", "sub") and last == 0):
        return first
    return _power(first, last) if name == "pow" else _node(name, *operands)


def step(name: str, *given: Term) -> Term:
    """The term for a step on some others. A truth value counts as 1 or 0 where a number is wanted, as in NumPy."""
    if name == "select":
        return _select(as_condition(given[0]), *given[1:])
    operands = list(map(as_condition if name in ("and", "or", "not") else as_number, given))
    if name in _COMMUTATIVE:
        operands.sort(key=_key)
    selects = sum(map(_selects_between_constants, operands))
    if name in _FOLDED and selects == 0:
        with np.errstate(all="ignore"):
            return constant(_FOLDED[name](*(np.float64(x) for x in operands if not isinstance(x, Node))))
    if name in _FOLDED and selects <= _MAX_FOLDED_SELECTS:
        return _folded_into_selects(name, operands)
    return _simplified(name, operands)


def not_equal(a: Term, b: Term) -> Term:
    return step("not", step("eq", a, b))


def sign(x: Term) -> Term:
    """1 or -1, or x itself if that is a zero or NaN."""
    return step("select", step("lt", 0.0, x), 1.0, step("select", step("lt", x, 0.0), -1.0, x))


def steps_in(terms: Iterable[Term]) -> list[Node]:
    """The steps that some terms need, each after its operands, in an order that follows from their structure alone."""
    ordered: dict[Node, None] = {}
    pending = [(term, False) for term in terms][::-1]
    while pending:
        term, is_expanded = pending.pop()
        if is_expanded:
            assert isinstance(term, Node)
            ordered[term] = None
        elif isinstance(term, Node) and term.operands and term not in ordered:
            pending += [(term, True), *((operand, False) for operand in term.operands[::-1])]
    return list(ordered)
