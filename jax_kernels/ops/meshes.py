"""What every operation needs on explicit meshes and inside `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

Axes = tuple[str, ...]  # the mesh axes that one dimension is split over


def explicit_mesh(arrays: Sequence[Any]) -> Any:
    """The mesh of the first array whose type says that it is sharded, or None."""
    return next((jax.typeof(x).sharding.mesh for x in arrays if any(axes_of(x))), None)


def axes_of(x: Any) -> list[Axes]:
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in jax.typeof(x).sharding.spec]


def first_split(operands: Sequence[Sequence[Axes]]) -> list[Axes]:
    """For each dimension that the operands share, how the first that splits it does."""
    return [next(filter(None, axes), ()) for axes in zip(*operands, strict=True)]


def disjoint(wanted: Sequence[Axes]) -> list[Axes]:
    """A mesh axis can split only one dimension of an operation: the first that wants it. The others are gathered."""
    taken: list[Axes] = []
    for axes in wanted:
        taken.append(() if any(set(axes) & set(earlier) for earlier in taken) else axes)
    return taken


def where_sized(axes: Sequence[Axes], shape: Sequence[Any]) -> list[Axes]:
    """An operand is not split along the dimensions in which it is broadcast."""
    return [entry if size != 1 else () for entry, size in zip(axes, shape, strict=True)]


def spec(axes: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in axes))


def on_shards(
    function: Callable[..., Any], arrays: Sequence[Any], inputs: Sequence[Sequence[Axes]], outputs: Sequence[Axes]
) -> Any:
    """Runs `function` on each device's part of the arrays, split as `inputs` says. Results are split as `outputs`."""
    mesh = explicit_mesh(arrays)
    specs = tuple(map(spec, inputs))
    with jax.sharding.use_abstract_mesh(mesh):
        placed = [jax.reshard(x, NamedSharding(mesh, wanted)) for x, wanted in zip(arrays, specs, strict=True)]
        # Only the axes in use: shard_map refuses one that vmap has mapped away.
        names = {name for axes in inputs for entry in axes for name in entry}
        if not names:
            return function(*placed)
        return jax.shard_map(function, in_specs=specs, out_specs=spec(outputs), axis_names=names)(*placed)


def vary_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, makes each array vary over all the mesh axes that any does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own)) for own in varying]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)]
