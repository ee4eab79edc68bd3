"""jk.accelerate: traces a function, and edits its jaxpr. replacements.py says what is replaced."""

import collections
import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend import core, linear_util

from jax_kernels.jax import flax_interop, private, scope
from jax_kernels.jax.replacements import DataFlow, Replacement, find_replacement

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The primitives that only call the jaxprs in their parameters. The jaxprs of any other primitive are left as they are,
# because it may give them a meaning of its own.
_CALL_PRIMITIVES = (
    "jit",
    "closed_call",
    "eval_jaxpr",
    "scan",
    "while",
    "cond",
    "remat2",
    "shard_map",
    "custom_jvp_call",
    "custom_vjp_call",
)
# Under jax_remat3, jax_custom_vjp3 and jax_custom_jvp3, checkpoints and custom derivatives are objects in a parameter
# of `call_hi_primitive`. These are the class names of the custom derivatives, and the parameters that hold their rules.
_CUSTOM_DERIVATIVES = ("CustomVJPTraced", "CustomJVPTraced")
_DERIVATIVE_RULES = ("fwd", "bwd", "jvp_fun", "jvp_rule")

# The edited form of each jaxpr in each scope, or None if it needs no edit. It is cached because a jit compiles again
# unless it gets the same jaxpr object each time.
_edited_jaxprs: weakref.WeakKeyDictionary[Any, dict[scope.Scope, Any]] = weakref.WeakKeyDictionary()


def accelerate(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, with its selections and ragged products on our kernels. Nothing else is changed, in it or in the process.

    It replaces `lax.top_k`, `lax.approx_max_k` and `approx_min_k` (by the exact result), `lax.ragged_dot` and
    `ragged_dot_general`, and a product whose only use is a top-k over its last axis. Such a product is ranked in
    float32 before it is rounded, so its near ties may fall differently. `jk.explain` lists the replacements.

    It composes with `jit`, `grad` and `vmap` on either side. `fn` is traced on each call, so put a `jit` around it.

    >>> search = jk.accelerate(lambda queries, rows: jax.lax.top_k(queries @ rows.T, 2))
    >>> queries, rows = jnp.ones((1, 2)), jnp.array([[1.0, 0.0], [0.0, 2.0], [2.0, 1.0]])
    >>> search(queries, rows)[1].tolist(), jk.explain(search, queries, rows, target="h100")[0].operation
    ([[2, 1]], 'matmul_top_k')
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return flax_interop.call_in_transform(_run_edited, fn, *args, **kwargs)

    return accelerated


def _run_edited(function: Callable[[], Result]) -> Result:
    """Traces a function without arguments, and runs its edited jaxpr. Results that are not tracers pass unchanged."""
    returned: list[Any] = []  # the leaves and the tree structure of the function's result

    def traced() -> dict[int, Any]:
        returned[:] = leaves, _ = jax.tree.flatten(function())
        return {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

    program, types = jax.make_jaxpr(traced, return_shape=True)()
    computed = dict(zip(sorted(types), core.jaxpr_as_fun(_edited(program))(), strict=True))
    leaves, structure = returned
    return jax.tree.unflatten(structure, [computed.get(i, leaf) for i, leaf in enumerate(leaves)])


def _edited(value: Any) -> Any:
    """Edits a jaxpr, or all jaxprs in a tuple. It gives the same object if there is nothing to edit."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        by_scope, current_scope = _edited_jaxprs.setdefault(value, {}), scope.current(None)
        if current_scope not in by_scope:
            edit: Any = _with_replacements if isinstance(value, core.Jaxpr) else _closed_with_replacements
            by_scope[current_scope] = edit(value)
        return by_scope[current_scope] or value
    if type(value) is tuple and any(_edited(item) is not item for item in value):
        return tuple(map(_edited, value))
    return value


def _closed_with_replacements(program: core.ClosedJaxpr) -> core.ClosedJaxpr | None:
    """Edits a ClosedJaxpr, which is a class of its own before jax 0.11. It gives None if nothing is replaced."""
    return program.replace(jaxpr=inner) if (inner := _with_replacements(program.jaxpr)) else None


def _edited_rule(name: str, rule: linear_util.WrappedFun) -> linear_util.WrappedFun:
    """Wraps a custom derivative's rule so that it is edited when called, since JAX traces rules only on demand.

    The rule named `bwd` computes on arrays. Every other rule returns a jaxpr as its first result.
    """

    def edited(*args: Any) -> Any:
        if name == "bwd":
            return _run_edited(functools.partial(rule.call_wrapped, *args))
        program, *rest = rule.call_wrapped(*args)
        return _edited(program), *rest

    return linear_util.wrap_init(edited, debug_info=rule.debug_info)


@contextlib.contextmanager
def _tracing_context(equation: core.JaxprEqn) -> Iterator[None]:
    """Restores the context in which an equation's jaxprs were traced. Only `shard_map` sets one."""
    parameters = equation.params
    if equation.primitive.name != "shard_map":
        yield
        return
    with private.inside_shard_map(parameters["mesh"].shape.items(), parameters["check_vma"]):
        yield


def _edited_function(function: Callable[..., Result]) -> Callable[..., Result]:
    return functools.wraps(function)(lambda *args: _run_edited(functools.partial(function, *args)))


def _edited_hi_primitive(primitive: Any) -> Any:
    """Edits the object that a `call_hi_primitive` calls: a checkpoint's jaxpr, or a custom derivative's functions.

    It gives an edited copy, or the same object if there is nothing to edit.
    """
    kind, edited = type(primitive).__name__, copy.copy(primitive)
    if kind == "RematTraced" and (program := _edited(primitive.jaxpr)) is not primitive.jaxpr:
        changes = {"jaxpr": program}
    elif kind in _CUSTOM_DERIVATIVES:
        changes = {name: _edited_function(rule) for name, rule in primitive.params.items() if name in _DERIVATIVE_RULES}
        edited.expand = _edited_function(primitive.expand)
    else:
        return primitive
    vars(edited).update(changes, params=primitive.params | changes)
    return edited


def _with_edited_programs(equation: core.JaxprEqn) -> core.JaxprEqn:
    """Edits the jaxprs and derivative rules in an equation's parameters. If none changes, it gives the same object."""
    if equation.primitive.name == "call_hi_primitive":
        name, called = private.hi_primitive(equation)
        edited = _edited_hi_primitive(called)
        return equation if edited is called else equation.replace(params=equation.params | {name: edited})
    if equation.primitive.name not in _CALL_PRIMITIVES:
        return equation
    with _tracing_context(equation):
        parameters = {
            name: _edited_rule(name, value) if isinstance(value, linear_util.WrappedFun) else _edited(value)
            for name, value in equation.params.items()
        }
    if all(parameters[name] is value for name, value in equation.params.items()):
        return equation
    return equation.replace(params=parameters)


def _trace_replacement(equation: core.JaxprEqn, replacement: Replacement) -> core.Jaxpr:
    """Traces a replacement to a jaxpr whose results have the dtypes and shardings of the equation's."""

    def with_type(x: jax.Array, like: Any) -> jax.Array:
        if (x.dtype, x.weak_type) != (like.dtype, like.weak_type):
            x = jax.lax.convert_element_type_p.bind(x, new_dtype=like.dtype, weak_type=like.weak_type, sharding=None)
        return x if jax.typeof(x).sharding.spec == like.sharding.spec else jax.reshard(x, like.sharding)

    def function(*inputs: jax.Array) -> list[jax.Array]:
        results = replacement.function(*inputs)
        return [with_type(x, like.aval) for x, like in zip(results, equation.outvars, strict=True)]

    with equation.ctx.manager:
        return jax.make_jaxpr(function)(*(x.aval for x in replacement.inputs)).jaxpr


def _with_replacements(program: core.Jaxpr) -> core.Jaxpr | None:
    """Rewrites a jaxpr, and those nested in it, with each replacement inlined. It gives None if there is none."""
    used = [*program.outvars, *(x for equation in program.eqns for x in equation.invars)]
    uses = collections.Counter(x for x in used if isinstance(x, core.Var))
    data_flow = DataFlow({x: equation for equation in program.eqns for x in equation.outvars}, uses)
    replacements = {
        id(equation): replacement for equation in program.eqns if (replacement := find_replacement(equation, data_flow))
    }
    absorbed = {id(equation) for replacement in replacements.values() for equation in replacement.absorbed}
    substitutions: dict[Any, Any] = {}
    equations, is_changed = [], bool(replacements)

    def substituted(variables: Sequence[Any]) -> list[Any]:
        return [substitutions.get(x, x) if isinstance(x, core.Var) else x for x in variables]

    for equation in program.eqns:
        if replacement := replacements.get(id(equation)):
            inner = _trace_replacement(equation, replacement)
            substitutions.update(zip(inner.invars, substituted(replacement.inputs), strict=True))
            equations += [
                inlined.replace(invars=substituted(inlined.invars), source_info=equation.source_info)
                for inlined in inner.eqns
            ]
            substitutions.update(zip(equation.outvars, substituted(inner.outvars), strict=True))
        elif id(equation) not in absorbed:
            edited = _with_edited_programs(equation)
            equations.append(edited.replace(invars=substituted(edited.invars)))
            is_changed |= edited is not equation
    outvars = substituted(program.outvars)
    return program.replace(eqns=equations, outvars=outvars, debug_info=program.debug_info) if is_changed else None
