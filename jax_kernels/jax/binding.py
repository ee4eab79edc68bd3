"""Makes any operation a JAX primitive, with its rules for vmap, derivatives and meshes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_kernels.jax import lowering, meshes, partitioning, private
from jax_kernels.jax import scope as scopes
from jax_kernels.jax.backend import ArrayBackend
from jax_kernels.jax.custom_call import result_aval
from jax_kernels.operations.activation.functions import Uncompiled
from jax_kernels.operations.core import rows
from jax_kernels.operations.core.operation import Names, Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Producer, Pullback, Rules
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.operations.quantized.operation import QUANTIZED_OPERATIONS, lost_gradient
from jax_kernels.runtime.choice import without_invariance
from jax_kernels.runtime.shapes import Extent

Plain = Callable[[lowering.LoweringBackend, Operands, Options], Results]

_primitives: dict[Operation, Primitive] = {}
operations: dict[Primitive, Operation] = {}


@dataclasses.dataclass(frozen=True)
class TracingBackend(ArrayBackend):
    """The backend that is used while a program is traced. Its `call` binds the operation's primitive."""

    scope: scopes.Scope

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        operands = operation.aligned(self, jax.tree.map(meshes.without_reductions, operands), options)
        named = present(operands)
        if meshes.explicit_mesh(list(named.values())):
            return meshes.on_shards(self, lowering.bound_rules[operation], operands, options)
        arrays = meshes.vary_alike(list(named.values()))
        return _primitives[operation].bind(*arrays, names=tuple(named), options=options, scope=self.scope)

    def implementation_here(self) -> str | None:
        return self.scope.implementation

    def repeat(self, count: jax.Array, most: Extent, step: Callable[[jax.Array, Any], Any], state: Any) -> Any:
        """Takes `most` steps. A plain version is traced here only to be differentiated, which needs a fixed number."""
        return self.loop(0, most, step, state)


def operands_of(operation: Operation, names: Names, values: Sequence[object]) -> Operands:
    """Makes an operation's named tuple of operands from the names and values of those that are not None."""
    return operation.operands(**dict.fromkeys(operation.operands._fields) | dict(zip(names, values, strict=True)))


def _producer(x: jax.Array, scope: scopes.Scope) -> Producer | None:
    """The call that produced a tracer, if it is of one of our operations and was made in the same scope."""
    if not (equation := private.equation_behind(x)):
        return None
    primitive, values, parameters = equation
    if not (operation := operations.get(primitive)) or parameters["scope"] != scope:
        return None
    return Producer(operation, operands_of(operation, parameters["names"], values), parameters["options"])


def _results_and_tangents(
    xp: TracingBackend, rules: Rules, operands: Operands, options: Options, tangents: Operands
) -> tuple[Results, Results]:
    """Computes an operation's results and their tangents, in which None stands for zeros.

    A composite operation without a JVP rule is differentiated through its plain version.
    """
    operation, nonzero_tangents = rules.operation, present(tangents)
    if not nonzero_tangents or not jnp.issubdtype(operation.dtypes(operands, options)[0], jnp.inexact):
        return xp.call(operation, operands, options), [None] * len(operation.results)
    if rules.jvp:
        return rules.jvp(xp, operands, options, tangents)
    if not rules.is_composite:
        raise TypeError(f"{operation.name} has no derivative")

    def plain(varying: dict[str, jax.Array]) -> Results:
        return list(rules.run_plain(xp, operands._replace(**varying), options))

    return jax.jvp(plain, ({name: getattr(operands, name) for name in nonzero_tangents},), (nonzero_tangents,))


def _define(rules: Rules) -> None:
    """Registers an operation's primitive, with its rules for lowering, JVP, transposition and vmap.

    The primitive takes only the operands that are not None, and its parameter `names` says which those are.
    """
    operation = rules.operation
    as_operands = functools.partial(operands_of, operation)

    def abstract_eval(*avals: Any, names: Names, options: Options, scope: scopes.Scope) -> list[Any]:
        types = operation.result_types(as_operands(names, avals), options)
        return [result_aval(avals[0], x.shape, x.dtype) for x in types]

    def serve(xp: lowering.LoweringBackend, arrays: Sequence[jax.Array], *, names: Names, options: Options) -> Results:
        return xp.serve(operation, as_operands(names, arrays), options)

    def jvp(primals: Any, tangents: Any, *, names: Names, options: Options, scope: scopes.Scope) -> Any:
        nonzero = [None if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x for x in tangents]
        xp, operands = TracingBackend(scope), as_operands(names, primals)
        results, result_tangents = _results_and_tangents(xp, rules, operands, options, as_operands(names, nonzero))
        zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
        return results, [zero if x is None else x for x, zero in zip(result_tangents, zeros, strict=True)]

    def transpose(cotangents: Any, *arrays: Any, names: Names, options: Options, scope: scopes.Scope) -> Any:
        if all(isinstance(x, ad.Zero) for x in cotangents):
            return [None] * len(arrays)
        wanted = tuple(name for name, x in zip(names, arrays, strict=True) if ad.is_undefined_primal(x))
        operands = as_operands(names, [x.aval if ad.is_undefined_primal(x) else x for x in arrays])
        scope = scope.using(without_invariance(scope.implementation))
        pullback = Pullback(wanted, list(map(ad.instantiate_zeros, cotangents)), (), _producer(cotangents[0], scope))
        return list(map(rules.gradients(TracingBackend(scope), operands, options, pullback).get, names))

    def batch(arrays: Any, axes: Any, *, names: Names, options: Options, scope: scopes.Scope) -> Any:
        mapped = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        results = TracingBackend(scope).call(operation, as_operands(names, mapped), options)
        return results, [0] * len(results)

    primitive = _primitives[operation] = lowering.define(operation.name, abstract_eval, serve)
    operations[primitive], lowering.bound_rules[operation] = operation, rules
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = batch


def bind(
    all_rules: Iterable[Rules],
    plain: Plain | None = None,
    strategy: partitioning.Strategy = partitioning.DEFAULT_STRATEGY,
) -> None:
    """Registers an operation, with the parts of its derivative and its quantised variant.

    Args:
      all_rules: the `RULES` that the operation's package in jax_kernels/operations exports.
      plain: its plain version in JAX, unless it has one that both front ends share.
      strategy: how it is computed under automatic sharding.
    """
    for rules in all_rules:
        _define(rules.with_plain(plain))
        partitioning.strategies[rules.operation] = strategy


def as_array(value: Any, name: str, *, saturates: bool = False) -> jax.Array:
    """Converts an argument to a JAX array.

    JAX would wrap 64-bit integers from the host as it narrows them to 32 bits. Here, those that do not fit are clamped
    if `saturates` is set, and are otherwise an error.
    """
    if isinstance(value, jax.Array):
        return value
    if not isinstance(value, np.ndarray | np.generic | int | float | complex) and not hasattr(value, "__jax_array__"):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__} {value!r:.60}")
    if type(value) is int and saturates:
        value = max(-(2**31), min(value, 2**31 - 1))
    elif isinstance(value, np.ndarray | np.integer) and value.dtype.kind in "iu" and value.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        if limits.bits < 8 * value.itemsize and not limits.min <= value.min() <= value.max() <= limits.max:
            if not saturates:
                raise ValueError(
                    f"{name} holds integers that do not fit in {limits.dtype}, to which JAX would narrow them; "
                    "cast it, or set jax_enable_x64"
                )
            value = np.clip(value, limits.min, limits.max)
    return jnp.asarray(value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refuse_gradient(name: str, leaves: Sequence[jax.Array | None]) -> None:
    """Raises if any of the leaves is being differentiated."""


@_refuse_gradient.defjvp
def _raise_lost_gradient(name: str, primals: object, tangents: object) -> tuple[None, None]:
    raise lost_gradient(name, "quantise jax.lax.stop_gradient of it")


def check_arguments(operation: Operation, arrays: Sequence[object], *keywords: object) -> tuple[Operands, Options]:
    """Checks a public function's arguments, and gives them as the operation's operands and options.

    If any array is a Quantized, it gives the operands and options of the operation's quantised variant.
    """
    if (variant := QUANTIZED_OPERATIONS.get(operation.name)) and any(isinstance(x, QuantizedLeaves) for x in arrays):
        if variant.takes_quantized_activations and isinstance(arrays[0], QuantizedLeaves):
            _refuse_gradient(variant.arguments[0], arrays[0].leaves)
        for name, x in zip(variant.arguments, arrays, strict=False):
            if not isinstance(x, QuantizedLeaves) or x.order is None:
                continue
            if jax.typeof(x.values).sharding.spec[-1:] != (None,):
                raise ValueError(f"{name} has an order, so it cannot be sharded along k. Shard its rows")
        leaves, formats = variant.flattened(
            [lax.stop_gradient(x) if isinstance(x, QuantizedLeaves) else x for x in arrays]
        )
        return check_arguments(variant, leaves, formats, *keywords)
    field_of = dict(zip(operation.arguments or operation.operands._fields, operation.operands._fields, strict=False))
    arguments = operation.given(arrays).items()
    saturating = (*operation.counts, *operation.indices)
    named = {field_of[name]: as_array(x, name, saturates=field_of[name] in saturating) for name, x in arguments}
    operands = operation.operands(**named)
    return operands, operation.check(TracingBackend(scopes.current(None)), operands, *keywords)


def _run(operation: Operation, operands: Operands, options: Options, scope: scopes.Scope) -> tuple[jax.Array, ...]:
    return tuple(operation.arrange(TracingBackend(scope), operation, operands, options))


# This jit is inlined during tracing, so that `_producer` can see through it. Before jax 0.11, `inline=True` did that.
_run_jitted = jax.jit(_run, static_argnums=(0, 2, 3), inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True)


def run(operation: Operation, operands: Operands, options: Options, implementation: str | None) -> Any:
    """Calls an operation on what `check_arguments` gave. It returns the result, or a tuple if there are several."""
    operation = operation if isinstance(operands, operation.operands) else QUANTIZED_OPERATIONS[operation.name]
    arrays = list(present(operands).values())
    # In jax 0.12 even an inlined jit stays a separate call in a derivative, which hides producers from `_producer`.
    # So a call on tracers goes through the jit only if it is on a mesh.
    has_mesh = not all(jax.typeof(x).sharding.mesh.empty for x in arrays)
    skips_jit = any(isinstance(x, jax.core.Tracer) for x in arrays) and not has_mesh
    skips_jit |= any(isinstance(x, Uncompiled) for x in options)  # It may close over tracers, and must not be cached.
    results = (_run if skips_jit else _run_jitted)(operation, operands, options, scopes.current(implementation))
    return results if len(results) > 1 else results[0]


bind(rows.RULES)  # `take_rows` and `sum_rows` have no public function, but several operations call them.
