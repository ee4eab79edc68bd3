"""Traces an entry-wise JAX function, and the derivative that JAX gives it, to an expression."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_kernels.expressions import terms
from jax_kernels.expressions.function import CannotCompile, Function, checked
from jax_kernels.expressions.terms import COTANGENT, INPUTS, Node, Term, step
from jax_kernels.operations.activation import functions
from jax_kernels.operations.activation.functions import TRACED_SHAPE, EntryWise

# The primitives that an expression has as steps of the same name.
_SAME_NAME = (
    *("neg", "abs", "floor", "ceil", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "logistic"),
    *("add", "sub", "mul", "div", "pow", "min", "max", "lt", "le", "eq", "and", "or", "not"),
)
# These leave each entry as it is. `_equation` checks that none of them changes the number of entries.
_IDENTITIES = (
    *("convert_element_type", "copy", "stop_gradient", "name", "broadcast_in_dim", "reshape", "squeeze"),
    *("pvary", "reshard", "sharding_constraint"),
)
_RULES: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(step, name) for name in _SAME_NAME},
    **dict.fromkeys(_IDENTITIES, lambda x: x),
    "add_any": functools.partial(step, "add"),
    "gt": lambda a, b: step("lt", b, a),
    "ge": lambda a, b: step("le", b, a),
    "ne": terms.not_equal,
    "xor": terms.not_equal,
    "sign": terms.sign,
    "square": lambda x: step("mul", x, x),
    "exp2": lambda x: step("exp", step("mul", x, terms.constant(math.log(2)))),
    "log2": lambda x: step("mul", step("log", x), terms.constant(1 / math.log(2))),
    **dict.fromkeys(("fma", "fmuladd"), lambda a, b, c: step("add", step("mul", a, b), c)),
    "one_minus_square": lambda x: step("mul", step("add", 1.0, x), step("sub", 1.0, x)),
    "is_finite": lambda x: step("lt", step("abs", x), math.inf),
    "clamp": lambda low, x, high: step("min", step("max", x, low), high),
}
# These call the program that is their parameter. Any custom derivative has been applied by the time that they are read.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
# The names of the primitives that move or combine their first operand's entries begin with these.
_MIXING = (
    *("reduce_", "arg", "cum", "dot_general", "conv_general", "fft"),
    *("sort", "top_k", "approx_top_k", "rev", "transpose"),
    *("slice", "dynamic_", "gather", "scatter", "concatenate", "stack", "unstack", "split", "pad", "jax_kernels_"),
)
_UNKNOWN = step("abs", INPUTS[0])  # It stands for what a step that we lack gives, so that the rest can be checked.


class _Reader:
    """Turns a jaxpr into terms. It reads on past a step that we lack, since a later one may mix entries."""

    def __init__(self, arity: int) -> None:
        self.arity = arity
        self.unsupported: list[str] = []

    def _lack(self, what: str, operands: Sequence[Term] = ()) -> Term:
        self.unsupported.append(what)
        return _UNKNOWN if any(isinstance(x, Node) for x in operands) else math.nan

    def _constant(self, value: object) -> Term:
        if isinstance(value, jax.core.Tracer) or jax.typeof(value).size != 1 or not _is_real(jax.typeof(value).dtype):
            return self._lack("an array that it closes over, in place of a Python number")
        return terms.constant(np.asarray(value).reshape(()))

    def _step(self, equation: core.JaxprEqn, operands: list[Term]) -> Term:
        name, parameters, dtype = equation.primitive.name, equation.params, equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
        if name in _IDENTITIES and not isinstance(operands[0], Node) and np.can_cast(dtype, np.float64):
            return terms.constant(np.asarray(operands[0]).astype(dtype))
        if dtype not in (np.bool_, np.float32, np.float64) and name != "select_n":  # A choice rounds nothing.
            return self._lack(f"its step {name} in {dtype}", operands)
        if name == "integer_pow":
            term = step("pow", operands[0], float(parameters["y"]))
        elif name == "select_n" and len(operands) == 3:
            term = step("select", operands[0], operands[2], operands[1])
        elif name == "round" and parameters["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            term = step("round", operands[0])
        elif name in _RULES:
            term = _RULES[name](*operands)
        else:
            return self._lack(f"its step {name}", operands)
        return terms.as_condition(term) if dtype == np.bool_ else terms.as_number(term)

    def _equation(self, equation: core.JaxprEqn, operands: list[Term]) -> list[Term]:
        name = equation.primitive.name
        if name in _CALLS:
            (program,) = (x for x in equation.params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
            if getattr(program, "jaxpr", program).debug_info.func_name == "exp_neg_sq":
                # From jax 0.12 on this is the slope of erf, which JAX computes from its argument's bits.
                return [step("exp", step("neg", step("mul", operands[0], operands[0])))]
            return self.read(program, operands)
        is_moved = name.startswith(_MIXING) and name not in ("reduce_precision", "jax_kernels_activation")
        # A gather may take entries of a table at positions that the input gives.
        moved = operands[:1] if name in ("gather", "dynamic_slice") else operands
        is_resized = any(x.aval.size != math.prod(TRACED_SHAPE) for x in equation.outvars)  # type: ignore[attr-defined]
        if (is_moved or (is_resized and name in _RULES)) and any(isinstance(x, Node) for x in moved):
            raise functions.mixes_entries(self.arity, name)
        if len(equation.outvars) != 1:
            return [self._lack(f"its step {name}", operands)] * len(equation.outvars)
        return [self._step(equation, operands)]

    def read(self, program: core.Jaxpr | core.ClosedJaxpr, inputs: Sequence[Term]) -> list[Term]:
        """Gives the terms of a program's results."""
        jaxpr = getattr(program, "jaxpr", program)
        known = dict(zip(jaxpr.constvars, map(self._constant, getattr(program, "consts", ())), strict=True))
        known |= zip(jaxpr.invars, inputs, strict=True)

        def term(x: core.Var | core.Literal) -> Term:
            return self._constant(x.val) if isinstance(x, core.Literal) else known[x]

        for equation in jaxpr.eqns:
            known |= zip(equation.outvars, self._equation(equation, list(map(term, equation.invars))), strict=True)
        return list(map(term, jaxpr.outvars))


def _is_real(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


def trace(function: EntryWise, arity: int) -> Function:
    """Traces a function of `arity` arrays, with its derivative.

    Raises CannotCompile if it has a step that expressions lack, and ValueError if it mixes entries.
    """
    functions.check_callable(function, arity)

    # These two are new on every call, so that JAX's cache of traces never serves a function whose constants changed.
    def value(*inputs: jax.Array) -> list[jax.Array]:
        try:
            result = function(*inputs)
        except Exception as error:
            error.add_note(functions.tracing_note(arity))
            raise
        functions.check_result(arity, result, jax.Array)
        return [result.astype(jnp.float32)]

    def gradients(cotangent: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, ...]:
        return jax.vjp(value, *inputs)[1]([cotangent])

    def read(program: Callable[..., Sequence[jax.Array]], inputs: Sequence[Term]) -> list[Term]:
        reader, types = _Reader(arity), [jax.ShapeDtypeStruct(TRACED_SHAPE, jnp.float32)] * len(inputs)
        results = reader.read(jax.make_jaxpr(program)(*types), inputs)
        if reader.unsupported:
            raise CannotCompile(reader.unsupported[0])
        return results

    (result,) = read(value, INPUTS[:arity])
    return checked(Function(arity, result, tuple(read(gradients, [COTANGENT, *INPUTS[:arity]]))))
