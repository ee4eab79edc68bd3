"""A function as text, which operations carry as an option and kernels are compiled from.

The fields are parted by semicolons: the version, the inputs, each step, and then the value and any gradients. The steps
are called t0, t1 and so on, and the cotangent is g. This is `min(x, 7) * y` without its gradients:

    v1;x,y;min(x,7.0);mul(t0,y);t1

Equal functions have the same text.
"""

import functools
import re

from jax_kernels.expressions.function import Function
from jax_kernels.expressions.terms import ARITIES, COTANGENT, INPUTS, Node, Term, constant, step, steps_in

VERSION = 1
_TEXT = re.compile(r"v(\d+);(x|x,y);(?:(.*);)?([^;]+)")
_STEP = re.compile(r"(\w+)\((.+)\)")


def is_text(activation: str) -> bool:
    return activation.startswith(f"v{VERSION};")


def to_text(function: Function) -> str:
    results = [function.value, *function.gradients]
    names = {node: f"t{i}" for i, node in enumerate(steps_in(results))}

    def listed(terms: list[Term] | tuple[Term, ...]) -> str:
        return ",".join(names.get(x, x.name) if isinstance(x, Node) else repr(x) for x in terms)

    steps = [f"{node.name}({listed(node.operands)})" for node in names]
    return ";".join([f"v{VERSION}", listed(INPUTS[: function.arity]), *steps, listed(results)])


@functools.lru_cache(maxsize=1024)
def from_text(text: str) -> Function:
    """Reads a function. Raises ValueError if the text is not one, or is of a later version."""
    if not (fields := _TEXT.fullmatch(text)) or int(fields[1]) != VERSION:
        raise ValueError(f"{text!r:.80} is not an expression of version {VERSION}, which this release reads")
    arity = len(fields[2].split(","))
    known: dict[str, Term] = {node.name: node for node in (*INPUTS[:arity], COTANGENT)}

    def terms(listed: str) -> list[Term]:
        try:
            return [known[name] if name in known else constant(float(name)) for name in listed.split(",")]
        except ValueError:
            raise ValueError(f"the expression {text!r:.80} has an unknown name among {listed!r:.40}") from None

    for i, written in enumerate(fields[3].split(";") if fields[3] else ()):
        if not (parts := _STEP.fullmatch(written)) or ARITIES.get(parts[1]) != len(operands := terms(parts[2])):
            raise ValueError(f"the expression {text!r:.80} has the unknown step {written!r:.40}")
        known[f"t{i}"] = step(parts[1], *operands)
    value, *gradients = terms(fields[4])
    return Function(arity, value, tuple(gradients))
