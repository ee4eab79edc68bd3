"""jk.explain and jk.precompile, which list and compile the kernels that a function would run."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jax_kernels.jax import collectives, dimensions, programs, scope
from jax_kernels.runtime.compile.pool import Compiled
from jax_kernels.runtime.decisions import Decision, Explanation
from jax_kernels.runtime.progress import track
from jax_kernels.runtime.target import Target, parse_target


def _is_array(leaf: object) -> bool:
    """Whether an argument is to be traced. A NumPy scalar has a shape too, but counts as a static number such as k."""
    return hasattr(leaf, "shape") and not isinstance(leaf, type | np.generic)


def _is_on_abstract_mesh(x: object) -> bool:
    return isinstance(getattr(getattr(x, "sharding", None), "mesh", None), jax.sharding.AbstractMesh)


def list_decisions(
    fn: Callable[..., Any], args: Iterable[Any], target: Target | None, kwargs: Mapping[str, Any] | None = None
) -> Explanation:
    """Lists how each call in `fn` would be served, by lowering `fn` without compiling any kernel.

    Arguments that are not arrays are passed as they are. A call under automatic sharding is decided only when XLA
    partitions it, so a program that has one is compiled by XLA too, if its mesh has real devices.
    """
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs or {})))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}

    def call(traced: dict[int, Any]) -> list[jax.Array]:
        positional, named = jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        results = fn(*positional, **named)
        # An argument that was updated in place, as a Flax NNX model is, is a result too. Without it, JAX would
        # drop the calls that compute the update.
        input_ids = set(map(id, traced.values()))
        updated = [x for x in jax.tree.leaves((positional, named)) if id(x) not in input_ids]
        return [x for x in jax.tree.leaves((results, updated)) if isinstance(x, jax.Array)]

    recorder = scope.Recorder()
    with scope.targeting(target), scope.recording(recorder), jax.disable_jit(False):
        platforms = ("cuda",) if scope.current(None).target else None
        traced = jax.jit(call).trace(arrays)
        module = traced.lower(lowering_platforms=platforms).compiler_ir()
        sent = collectives.in_program(traced.jaxpr.jaxpr, {})
        decisions = [recorder[number] for number in programs.markers(module)]
        if not any(decision.pending_call for decision in decisions) or any(map(_is_on_abstract_mesh, arrays.values())):
            return Explanation(decisions, sent)
        compile_recorder = scope.Recorder()
        compile_recorder.per_device = {}
        with scope.recording(compile_recorder):
            jax.jit(call).lower(arrays).compile()
    resolved: list[Decision] = []
    for decision in decisions:
        if decision.pending_call:
            for of_part, sent_by_part in compile_recorder.per_device.get(decision.pending_call, ()):
                resolved += of_part
                sent += sent_by_part
        else:
            resolved.append(decision)
    return Explanation(resolved, sent)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """For each call in `fn(*args, **kwargs)`, its kernel, or why XLA serves it. Nothing is run.

    It prints as a short line for each call, and its `details()` has all that is known of each launch. A call in a loop
    is listed once. Under automatic sharding XLA compiles the program, and a line shows one device's part.
    On a mesh, further lines give the calls' collectives, with the bytes that each device receives.

    Args:
      args: arrays, `jax.ShapeDtypeStruct`s, or other values. So are `kwargs`.
      target: a GPU to lower for. By default, the current target, or else this host.

    >>> print(jk.explain(jk.top_k, jnp.zeros((2, 64), jnp.int8), k=5, target="h100"))  # doctest: +ELLIPSIS
    top_k(int8[2,64]) -> XLA: no kernel selects among int8; ...
    """
    return list_decisions(fn, args, None if target is None else parse_target(target), kwargs)


def _accepts_keyword(fn: Callable[..., Any], name: str) -> bool:
    return any(x.name == name or x.kind == x.VAR_KEYWORD for x in inspect.signature(fn).parameters.values())


def precompile(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = "h100",
    candidates: bool = False,
    sizes: Mapping[str, Iterable[int]] | None = None,
    **kwargs: Any,
) -> Compiled:
    """Fills the cache with the kernels that `fn(*args, **kwargs)` needs. It needs no GPU.

    It raises `KernelError` unless all of them are in the cache at the end.

    Args:
      args: arrays, `jax.ShapeDtypeStruct`s, or other values. So are `kwargs`.
      target: the GPU to compile for, as `jk.target` names it. None means the current target, or else this host's GPU.
      candidates: also compile all that `jk.autotune` may try.
      sizes: for each symbolic dimension of the arguments (`jax.export.symbolic_shape`), the sizes that it will have.
        `fn` is traced for each combination. Without any symbolic dimension, a `fn` that takes `sizes` is given it.

    >>> x = jax.ShapeDtypeStruct((64, 50257), jnp.float32)
    >>> jk.precompile(lambda x: jk.top_k(x, 50), x, target="h100").failed
    {}
    """
    names = dimensions.symbol_names((args, kwargs))
    if sizes is not None and not names:
        if isinstance(sizes, Mapping) and not _accepts_keyword(fn, "sizes"):
            raise ValueError("sizes is for symbolic dimensions, and no argument has one; see jax.export.symbolic_shape")
        kwargs, sizes = kwargs | {"sizes": sizes}, None
    combinations = [{}] if sizes is None else dimensions.combinations(sizes, names)
    decisions: dict[Decision, None] = {}
    for combination in track(combinations, len(combinations), "tracing"):
        positional, named = dimensions.with_sizes((args, kwargs), combination) if combination else (args, kwargs)
        decisions |= dict.fromkeys(explain(fn, *positional, target=target, **named))
    return Explanation(decisions).compiled(candidates)
