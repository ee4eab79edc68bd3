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
from jax_kernels.jax.replacements import Origins, Replacement, replacement

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The primitives that only call the programs in their parameters. Any other may give those a meaning of its own.
_CALLS = (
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
# Under jax_remat3, jax_custom_vjp3 and jax_custom_jvp3, those are objects in the parameter of a `call_hi_primitive`.
_CUSTOM_DERIVATIVES, _RULES = ("CustomVJPTraced", "CustomJVPTraced"), ("fwd", "bwd", "jvp_fun", "jvp_rule")

# A jit compiles once only if it gets the same jaxpr each time. None stands for a jaxpr that needs no edit.
_edits: weakref.WeakKeyDictionary[Any, dict[scope.Scope, Any]] = weakref.WeakKeyDictionary()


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
    """The function's arguments are closed over, and results that are not traced pass as they are."""
    returned: list[Any] = []

    def traced() -> dict[int, Any]:
        returned[:] = leaves, _ = jax.tree.flatten(function())
        return {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

    program, types = jax.make_jaxpr(traced, return_shape=True)()
    found = dict(zip(sorted(types), core.jaxpr_as_fun(_edited(program))(), strict=True))
    return jax.tree.unflatten(returned[1], [found.get(i, leaf) for i, leaf in enumerate(returned[0])])


def _edited(value: Any) -> Any:
    """A parameter with all its programs edited. It is the same object if none has changed."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        known, now = _edits.setdefault(value, {}), scope.current(None)
        if now not in known:
            known[now] = _with_replacements(value) if isinstance(value, core.Jaxpr) else _closed(value)
        return known[now] or value
    if type(value) is tuple and any(_edited(each) is not each for each in value):
        return tuple(map(_edited, value))
    return value


def _closed(program: core.ClosedJaxpr) -> core.ClosedJaxpr | None:
    """Before jax 0.11, a jaxpr with constants has a class of its own."""
    return program.replace(jaxpr=inner) if (inner := _with_replacements(program.jaxpr)) else None


def _edited_rule(name: str, rule: linear_util.WrappedFun) -> linear_util.WrappedFun:
    """JAX traces a custom derivative's rules when it needs them. `bwd` is a function, and the others give jaxprs."""

    def edited(*given: Any) -> Any:
        if name == "bwd":
            return _run_edited(functools.partial(rule.call_wrapped, *given))
        program, *others = rule.call_wrapped(*given)
        return _edited(program), *others

    return linear_util.wrap_init(edited, debug_info=rule.debug_info)


@contextlib.contextmanager
def _inside(equation: core.JaxprEqn) -> Iterator[None]:
    """What was set while its programs were traced."""
    given = equation.params
    if equation.primitive.name != "shard_map":
        yield
        return
    with private.inside_shard_map(given["mesh"].shape.items(), given["check_vma"]):
        yield


def _edited_function(function: Callable[..., Result]) -> Callable[..., Result]:
    return functools.wraps(function)(lambda *given: _run_edited(functools.partial(function, *given)))


def _edited_hi_primitive(primitive: Any) -> Any:
    """A checkpoint holds a jaxpr, and a custom derivative holds functions. It is the same object if it is neither."""
    kind, edited = type(primitive).__name__, copy.copy(primitive)
    if kind == "RematTraced" and (program := _edited(primitive.jaxpr)) is not primitive.jaxpr:
        changes = {"jaxpr": program}
    elif kind in _CUSTOM_DERIVATIVES:
        changes = {name: _edited_function(rule) for name, rule in primitive.params.items() if name in _RULES}
        edited.expand = _edited_function(primitive.expand)
    else:
        return primitive
    vars(edited).update(changes, params=primitive.params | changes)
    return edited


def _with_edited_programs(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive.name == "call_hi_primitive":
        name, called = private.hi_primitive(equation)
        edited = _edited_hi_primitive(called)
        return equation if edited is called else equation.replace(params=equation.params | {name: edited})
    if equation.primitive.name not in _CALLS:
        return equation
    with _inside(equation):
        own = {
            name: _edited_rule(name, value) if isinstance(value, linear_util.WrappedFun) else _edited(value)
            for name, value in equation.params.items()
        }
    return (
        equation if all(own[name] is value for name, value in equation.params.items()) else equation.replace(params=own)
    )


def _traced(equation: core.JaxprEqn, found: Replacement) -> core.Jaxpr:
    def fitted(x: jax.Array, like: Any) -> jax.Array:
        if (x.dtype, x.weak_type) != (like.dtype, like.weak_type):
            x = jax.lax.convert_element_type_p.bind(x, new_dtype=like.dtype, weak_type=like.weak_type, sharding=None)
        return x if jax.typeof(x).sharding.spec == like.sharding.spec else jax.reshard(x, like.sharding)

    def function(*inputs: jax.Array) -> list[jax.Array]:
        return [fitted(x, like.aval) for x, like in zip(found.function(*inputs), equation.outvars, strict=True)]

    with equation.ctx.manager:
        return jax.make_jaxpr(function)(*(x.aval for x in found.inputs)).jaxpr


def _with_replacements(program: core.Jaxpr) -> core.Jaxpr | None:
    read = [*program.outvars, *(x for equation in program.eqns for x in equation.invars)]
    uses = collections.Counter(x for x in read if isinstance(x, core.Var))
    origins = Origins({x: equation for equation in program.eqns for x in equation.outvars}, uses)
    replaced = {id(equation): found for equation in program.eqns if (found := replacement(equation, origins))}
    absorbed = {id(equation) for found in replaced.values() for equation in found.absorbed}
    names: dict[Any, Any] = {}
    equations, is_changed = [], bool(replaced)

    def renamed(variables: Sequence[Any]) -> list[Any]:
        return [names.get(x, x) if isinstance(x, core.Var) else x for x in variables]

    for equation in program.eqns:
        if found := replaced.get(id(equation)):
            inner = _traced(equation, found)
            names.update(zip(inner.invars, renamed(found.inputs), strict=True))
            equations += [
                each.replace(invars=renamed(each.invars), source_info=equation.source_info) for each in inner.eqns
            ]
            names.update(zip(equation.outvars, renamed(inner.outvars), strict=True))
        elif id(equation) not in absorbed:
            own = _with_edited_programs(equation)
            equations.append(own.replace(invars=renamed(own.invars)))
            is_changed |= own is not equation
    outvars = renamed(program.outvars)
    return program.replace(eqns=equations, outvars=outvars, debug_info=program.debug_info) if is_changed else None
