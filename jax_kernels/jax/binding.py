"""Makes any definition a JAX primitive, with its rules for vmap, derivatives and meshes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching

from jax_kernels.jax import lowering, meshes
from jax_kernels.jax import scope as scopes
from jax_kernels.jax.backend import ArraySteps
from jax_kernels.jax.custom_call import like
from jax_kernels.operations import rows
from jax_kernels.operations.operation import Operands, Operation, Options, Pullback, Results, Source, present
from jax_kernels.operations.quantized import Stored
from jax_kernels.operations.variants import VARIANTS, lost_gradient

_primitives: dict[Operation, Any] = {}
operations: dict[Any, Operation] = {}


@dataclasses.dataclass(frozen=True)
class Tracing(ArraySteps):
    """The backend while a program is traced."""

    scope: scopes.Scope

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        operands = operation.aligned(self, jax.tree.map(meshes.without_reductions, operands), options)
        named = present(operands)
        if meshes.explicit_mesh(list(named.values())):
            return meshes.on_shards(self, operation, operands, options)
        bind = functools.partial(_primitives[operation].bind, names=tuple(named), options=options, scope=self.scope)
        has_jvp = operation.tangent or operation.unfused
        function = bind if has_jvp else _with_backward(self, operation, tuple(named), options, bind)
        return function(*meshes.vary_alike(list(named.values())))


def _with_backward(
    xp: Tracing, operation: Operation, names: Sequence[str], options: Options, bind: Callable[..., Results]
) -> Callable[..., Results]:
    """Reverse mode for an operation that has no tangent. XLA drops the residuals and gradients that go unused."""

    def forward(*arrays: jax.Array) -> tuple[Results, Any]:
        results = bind(*arrays)
        return results, (operation.operands(**dict(zip(names, arrays, strict=True))), results)

    def backward(saved: Any, cotangents: Results) -> tuple[jax.Array | None, ...]:
        wanted = [name for name, x in present(saved[0]).items() if jnp.issubdtype(x.dtype, jnp.inexact)]
        return tuple(map(operation.gradients(xp, saved[0], options, Pullback(wanted, cotangents, saved[1])).get, names))

    function = jax.custom_vjp(lambda *arrays: bind(*arrays))
    function.defvjp(forward, backward)
    return function


def operands_of(operation: Operation, names: Sequence[str], values: Sequence[object]) -> Operands:
    return operation.operands(**dict.fromkeys(operation.operands._fields) | dict(zip(names, values, strict=True)))


def _source(x: jax.Array, scope: scopes.Scope) -> Source | None:
    """JAX has no interface for the equation behind a tracer. Only speed depends on it."""
    equation: Any = getattr(x, "parent", None)
    if not hasattr(equation, "in_tracers") or not (operation := operations.get(equation.primitive)):
        return None
    operands = operands_of(operation, equation.params["names"], equation.in_tracers)
    return Source(operation, operands, equation.params["options"]) if equation.params["scope"] == scope else None


def _jvp_of_unfused(
    xp: Tracing, operation: Operation, operands: Operands, options: Options, dots: Operands
) -> tuple[Results, Results]:
    def unfused(moving: dict[str, jax.Array]) -> Results:
        if not operation.unfused:
            raise TypeError(f"{operation.name} has no forward-mode derivative")
        return list(operation.unfused(xp, operands._replace(**moving), options))

    return jax.jvp(unfused, ({name: getattr(operands, name) for name in present(dots)},), (present(dots),))


def bind(operation: Operation, plain: lowering.Plain | None = None) -> None:
    """Registers the primitive. Its operands are those of the operation that are present, which `names` lists."""
    named = functools.partial(operands_of, operation)

    def abstract(*avals: Any, names: Sequence[str], options: Options, scope: scopes.Scope) -> list[Any]:
        return [like(avals[0], x.shape, x.dtype) for x in operation.results(named(names, avals), options)]

    def serve(site: lowering.Site, *arrays: jax.Array, names: Sequence[str], options: Options) -> Results:
        return site.serve(operation, named(names, arrays), options)

    def jvp(primals: Any, tangents: Any, *, names: Sequence[str], options: Options, scope: scopes.Scope) -> Any:
        xp, operands = Tracing(scope), named(names, primals)
        dots = named(names, [None if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x for x in tangents])
        if not present(dots) or not jnp.issubdtype(operation.dtypes(operands, options)[0], jnp.inexact):
            results = xp.call(operation, operands, options)
            moved: Results = [None] * len(results)
        elif operation.tangent:
            results, moved = operation.tangent(xp, operands, options, dots)
        else:
            results, moved = _jvp_of_unfused(xp, operation, operands, options, dots)
        zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
        return results, [zero if dot is None else dot for dot, zero in zip(moved, zeros, strict=True)]

    def transpose(cotangents: Any, *arrays: Any, names: Sequence[str], options: Options, scope: scopes.Scope) -> Any:
        if all(isinstance(x, ad.Zero) for x in cotangents):
            return [None] * len(arrays)
        wanted = [name for name, x in zip(names, arrays, strict=True) if ad.is_undefined_primal(x)]
        operands = named(names, [x.aval if ad.is_undefined_primal(x) else x for x in arrays])
        pullback = Pullback(wanted, list(map(ad.instantiate_zeros, cotangents)), (), _source(cotangents[0], scope))
        return list(map(operation.gradients(Tracing(scope), operands, options, pullback).get, names))

    def batch(arrays: Any, axes: Any, *, names: Sequence[str], options: Options, scope: scopes.Scope) -> Any:
        mapped = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        results = Tracing(scope).call(operation, named(names, mapped), options)
        return results, [0] * len(results)

    if plain:
        lowering.plain_versions[operation] = plain
    primitive = _primitives[operation] = lowering.define(operation.name, abstract, serve)
    operations[primitive] = operation
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = batch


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
    if (variant := VARIANTS.get(operation.name)) and any(isinstance(x, Stored) for x in arrays):
        variant.check_given(arrays)
        if variant.takes_quantized_activations and isinstance(arrays[0], Stored):
            _refuse_gradient(variant.arguments[0], arrays[0].leaves)
        leaves, formats = variant.flattened([lax.stop_gradient(x) if isinstance(x, Stored) else x for x in arrays])
        return checked(variant, leaves, formats, *keywords)
    fields = dict(zip(operation.arguments or operation.operands._fields, operation.operands._fields, strict=False))
    given = operation.given(arrays).items()
    saturating = (*operation.counts, *operation.indices)
    named = {fields[name]: as_array(x, name, saturates=fields[name] in saturating) for name, x in given}
    operands = operation.operands(**named)
    return operands, operation.check(Tracing(scopes.current(None)), operands, *keywords)


def _run(operation: Operation, operands: Operands, options: Options, scope: scopes.Scope) -> tuple[jax.Array, ...]:
    return tuple(operation.arrange(Tracing(scope), operation, operands, options))


# It is inlined while it is traced, so that `_source` can see through it. Before jax 0.11, True meant that.
_run_jitted = jax.jit(_run, static_argnums=(0, 2, 3), inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True)


def run(operation: Operation, operands: Operands, options: Options, implementation: str | None) -> Any:
    """The result, or a tuple if there are several."""
    operation = operation if isinstance(operands, operation.operands) else VARIANTS[operation.name]
    arrays = list(present(operands).values())
    # In jax 0.12 a derivative keeps the bounds of even that jit, so a traced call takes it only on a mesh.
    has_mesh = not all(jax.typeof(x).sharding.mesh.empty for x in arrays)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays) and not has_mesh
    results = (_run if is_traced else _run_jitted)(operation, operands, options, scopes.current(implementation))
    return results if len(results) > 1 else results[0]


# Several operations call these two, which have no public function.
bind(rows.TAKE_ROWS)
bind(rows.SUM_ROWS)
