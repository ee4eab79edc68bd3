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

from jax_kernels.jax import lowering, meshes, private
from jax_kernels.jax import scope as scopes
from jax_kernels.jax.backend import ArraySteps
from jax_kernels.jax.custom_call import like
from jax_kernels.operations.core import rows
from jax_kernels.operations.core.operation import Names, Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Producer, Pullback, Rules
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.operations.quantized.operation import QUANTIZED_OPERATIONS, lost_gradient

Plain = Callable[[lowering.LoweringBackend, Operands, Options], Results]

_primitives: dict[Operation, Primitive] = {}
operations: dict[Primitive, Operation] = {}


@dataclasses.dataclass(frozen=True)
class TracingBackend(ArraySteps):
    """The backend while a program is traced."""

    scope: scopes.Scope

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        operands = operation.aligned(self, jax.tree.map(meshes.without_reductions, operands), options)
        named = present(operands)
        if meshes.explicit_mesh(list(named.values())):
            return meshes.on_shards(self, lowering.bound_rules[operation], operands, options)
        arrays = meshes.vary_alike(list(named.values()))
        return _primitives[operation].bind(*arrays, names=tuple(named), options=options, scope=self.scope)


def operands_of(operation: Operation, names: Names, values: Sequence[object]) -> Operands:
    """The named tuple of operands, from the values of those that are present."""
    return operation.operands(**dict.fromkeys(operation.operands._fields) | dict(zip(names, values, strict=True)))


def _producer(x: jax.Array, scope: scopes.Scope) -> Producer | None:
    """The call that gave a tracer, if it is one of ours and was made in the same scope."""
    if not (equation := private.equation_behind(x)):
        return None
    primitive, values, parameters = equation
    if not (operation := operations.get(primitive)) or parameters["scope"] != scope:
        return None
    return Producer(operation, operands_of(operation, parameters["names"], values), parameters["options"])


def _results_and_tangents(
    xp: TracingBackend, rules: Rules, operands: Operands, options: Options, tangents: Operands
) -> tuple[Results, Results]:
    """A tangent that is None stands for zeros. A composite operation without a rule is differentiated in its parts."""
    operation, given = rules.operation, present(tangents)
    if not given or not jnp.issubdtype(operation.dtypes(operands, options)[0], jnp.inexact):
        return xp.call(operation, operands, options), [None] * len(operation.results)
    if rules.jvp:
        return rules.jvp(xp, operands, options, tangents)
    if not rules.is_composite:
        raise TypeError(f"{operation.name} has no derivative")

    def plain(varying: dict[str, jax.Array]) -> Results:
        return list(rules.run_plain(xp, operands._replace(**varying), options))

    return jax.jvp(plain, ({name: getattr(operands, name) for name in given},), (given,))


def _define(rules: Rules) -> None:
    """Registers the primitive. Its operands are those of the operation that are present, which `names` lists."""
    operation = rules.operation
    named = functools.partial(operands_of, operation)

    def abstract(*avals: Any, names: Names, options: Options, scope: scopes.Scope) -> list[Any]:
        return [like(avals[0], x.shape, x.dtype) for x in operation.result_types(named(names, avals), options)]

    def serve(xp: lowering.LoweringBackend, arrays: Sequence[jax.Array], *, names: Names, options: Options) -> Results:
        return xp.serve(operation, named(names, arrays), options)

    def jvp(primals: Any, tangents: Any, *, names: Names, options: Options, scope: scopes.Scope) -> Any:
        given = named(names, [None if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x for x in tangents])
        results, found = _results_and_tangents(TracingBackend(scope), rules, named(names, primals), options, given)
        zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
        return results, [zero if tangent is None else tangent for tangent, zero in zip(found, zeros, strict=True)]

    def transpose(cotangents: Any, *arrays: Any, names: Names, options: Options, scope: scopes.Scope) -> Any:
        if all(isinstance(x, ad.Zero) for x in cotangents):
            return [None] * len(arrays)
        wanted = tuple(name for name, x in zip(names, arrays, strict=True) if ad.is_undefined_primal(x))
        operands = named(names, [x.aval if ad.is_undefined_primal(x) else x for x in arrays])
        pullback = Pullback(wanted, list(map(ad.instantiate_zeros, cotangents)), (), _producer(cotangents[0], scope))
        return list(map(rules.gradients(TracingBackend(scope), operands, options, pullback).get, names))

    def batch(arrays: Any, axes: Any, *, names: Names, options: Options, scope: scopes.Scope) -> Any:
        mapped = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        results = TracingBackend(scope).call(operation, named(names, mapped), options)
        return results, [0] * len(results)

    primitive = _primitives[operation] = lowering.define(operation.name, abstract, serve)
    operations[primitive], lowering.bound_rules[operation] = operation, rules
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = batch


def bind(all_rules: Iterable[Rules], plain: Plain | None = None) -> None:
    """Registers an operation, with the parts of its derivative and its quantised variant.

    Args:
      all_rules: the `RULES` of its folder.
      plain: its plain version in JAX, unless it has one that both front ends share.
    """
    for rules in all_rules:
        _define(rules.with_plain(plain))


def as_array(value: Any, name: str, *, saturates: bool = False) -> jax.Array:
    """JAX would wrap the host's 64-bit integers as it narrows them. Those that do not fit saturate, or are refused."""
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


def checked(operation: Operation, arrays: Sequence[object], *keywords: object) -> tuple[Operands, Options]:
    """A public function's arguments as operands and options. Where any is Quantized, they are the variant's."""
    if (variant := QUANTIZED_OPERATIONS.get(operation.name)) and any(isinstance(x, QuantizedLeaves) for x in arrays):
        variant.check_given(arrays)
        if variant.takes_quantized_activations and isinstance(arrays[0], QuantizedLeaves):
            _refuse_gradient(variant.arguments[0], arrays[0].leaves)
        leaves, formats = variant.flattened(
            [lax.stop_gradient(x) if isinstance(x, QuantizedLeaves) else x for x in arrays]
        )
        return checked(variant, leaves, formats, *keywords)
    fields = dict(zip(operation.arguments or operation.operands._fields, operation.operands._fields, strict=False))
    given = operation.given(arrays).items()
    saturating = (*operation.counts, *operation.indices)
    named = {fields[name]: as_array(x, name, saturates=fields[name] in saturating) for name, x in given}
    operands = operation.operands(**named)
    return operands, operation.check(TracingBackend(scopes.current(None)), operands, *keywords)


def _run(operation: Operation, operands: Operands, options: Options, scope: scopes.Scope) -> tuple[jax.Array, ...]:
    return tuple(operation.arrange(TracingBackend(scope), operation, operands, options))


# It is inlined while it is traced, so that `_producer` can see through it. Before jax 0.11, True meant that.
_run_jitted = jax.jit(_run, static_argnums=(0, 2, 3), inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True)


def run(operation: Operation, operands: Operands, options: Options, implementation: str | None) -> Any:
    """The result, or a tuple if there are several."""
    operation = operation if isinstance(operands, operation.operands) else QUANTIZED_OPERATIONS[operation.name]
    arrays = list(present(operands).values())
    # In jax 0.12 a derivative keeps the bounds of even that jit, so a traced call takes it only on a mesh.
    has_mesh = not all(jax.typeof(x).sharding.mesh.empty for x in arrays)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays) and not has_mesh
    results = (_run if is_traced else _run_jitted)(operation, operands, options, scopes.current(implementation))
    return results if len(results) > 1 else results[0]


bind(rows.RULES)  # Several operations call these, which have no public function.
