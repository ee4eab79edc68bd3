"""Lists what our calls send between devices, for `jk.explain`.

A call traces its collectives under a named scope, which their transposes inherit. So they can be told from the user's.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import PartitionSpec

from jax_kernels.jax import private
from jax_kernels.runtime.decisions import Collective, format_types

Split = tuple[str, ...]  # the mesh axes that one axis of an array is split over
Sizes = Mapping[Any, int]  # the size of each mesh axis

_SCOPE = re.compile(r"jax_kernels\.(\w+)")
# The kind of each collective, by the start of its primitive's name.
_KINDS = {
    "all_to_all": "all-to-all",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "unreduced_reduce_scatter": "reduce-scatter",
    "psum": "all-reduce",
    "unreduced_psum": "all-reduce",
    "pmax": "all-reduce",
}


def made_by(operation: str) -> contextlib.AbstractContextManager[object]:
    """The scope in which a call of an operation traces its collectives."""
    return jax.named_scope(f"jax_kernels.{operation}")


def splits_in(spec: PartitionSpec) -> list[Split]:
    """The mesh axes that a PartitionSpec splits each axis of an array over."""
    entries = spec.update(reduced=frozenset(), unreduced=frozenset())
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def _devices(axes: Sequence[Any], sizes: Sizes) -> int:
    return math.prod(sizes.get(axis, 1) for axis in axes)


def _part(x: Any, splits: Sequence[Split], sizes: Sizes) -> jax.ShapeDtypeStruct:
    """The type of one device's part of an array."""
    return jax.ShapeDtypeStruct(
        [n // _devices(split, sizes) for n, split in zip(x.shape, splits, strict=True)], x.dtype
    )


def _collective(operation: str, kind: str, whole: jax.ShapeDtypeStruct, devices: int) -> Iterator[Collective]:
    """Yields a collective, unless it moves nothing. `whole` is the larger of a device's operand and result."""
    if devices > 1 and 0 not in whole.shape:
        phases = 2 if kind == "all-reduce" else 1  # An all-reduce is a reduce-scatter and then an all-gather.
        received = math.prod(whole.shape) * whole.dtype.itemsize * (devices - 1) * phases
        yield Collective(operation, kind, format_types([whole]), devices, received // devices)


def of_reshard(
    operation: str, x: Any, before: Sequence[Split], after: Sequence[Split], sizes: Sizes
) -> Iterator[Collective]:
    """Yields the collective that changes an array's splits. Splitting an array further needs none."""
    lost: list[str] = []
    gained: list[str] = []
    for old, new in zip(before, after, strict=True):
        kept = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
        lost += old[kept:]
        gained += new[kept:]
    kind = "all-to-all" if set(lost) & set(gained) else "all-gather"
    return _collective(operation, kind, _part(x, after, sizes), _devices(lost, sizes))


def _of_equation(operation: str, equation: core.JaxprEqn, sizes: Sizes) -> Iterator[Collective]:
    name = equation.primitive.name
    kind = next((kind for start, kind in _KINDS.items() if name.startswith(start)), None)
    if not kind and name != "reshard":
        return
    for operand, result in zip(equation.invars, equation.outvars, strict=True):
        source: Any = operand.aval
        target: Any = result.aval
        before, after = (splits_in(x.sharding.spec) for x in (source, target))
        if kind:
            axes = equation.params.get("axes") or equation.params["axis_name"]
            whole = _part(source, before, sizes) if kind == "reduce-scatter" else _part(target, after, sizes)
            yield from _collective(operation, kind, whole, _devices(axes if isinstance(axes, tuple) else [axes], sizes))
        else:
            mesh_sizes = {**source.sharding.mesh.shape, **target.sharding.mesh.shape}
            summed = tuple(source.sharding.spec.unreduced - target.sharding.spec.unreduced)
            yield from _collective(
                operation, "all-reduce", _part(source, before, mesh_sizes), _devices(summed, mesh_sizes)
            )
            yield from of_reshard(operation, source, before, after, mesh_sizes)


def _walk(program: core.Jaxpr, sizes: Sizes, operation: str | None) -> Iterator[Collective]:
    for equation in program.eqns:
        scope = _SCOPE.search(str(equation.source_info.name_stack))
        owner = operation or (scope and scope[1])
        if owner:
            yield from _of_equation(owner, equation, sizes)
        inner_sizes = equation.params["mesh"].shape if equation.primitive.name == "shard_map" else sizes
        for inner in core.jaxprs_in_params(equation.params):
            for found in _walk(inner, inner_sizes, owner):
                is_round = bool(owner) and equation.primitive.name == "cond"
                yield found._replace(is_further_round=True) if is_round else found


def in_program(
    program: core.Jaxpr, sizes: Sizes, operation: str | None = None, used: Sequence[bool] | None = None
) -> list[Collective]:
    """The collectives of our calls that a program's results need, or those of its results that are `used`.

    If an `operation` is given, all of the program is one call of it.
    """
    live = private.without_dead_code(program, [True] * len(program.outvars) if used is None else used)
    return list(_walk(live, sizes, operation))
