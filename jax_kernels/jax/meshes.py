"""Any operation on an explicit mesh, and inside `shard_map`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_kernels.operations.operation import Axes, Operands, Operation, Options, Results, present
from jax_kernels.runtime.backend import Backend, is_empty

Split = tuple[str, ...]  # the mesh axes that one axis of an array is split over


@dataclasses.dataclass(frozen=True)
class _Shard:
    splits: Mapping[str, Split]

    def count(self, label: str) -> int:
        return math.prod(map(lax.axis_size, self.splits.get(label, ())))

    def index(self, label: str) -> jax.Array:
        return lax.axis_index(self.splits[label])

    def sum(self, x: jax.Array, *labels: str) -> jax.Array:
        return lax.psum(x, tuple(axis for label in labels for axis in self.splits[label]))

    def gather(self, x: jax.Array, label: str) -> jax.Array:
        return lax.all_gather(x, self.splits[label], axis=x.ndim - 1, tiled=True, to="invarying")


def _splits_of(x: jax.Array) -> list[Split]:
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in jax.typeof(x).sharding.spec]


def without_reductions(x: jax.Array) -> jax.Array:
    """An array whose type says that it is `reduced` or `unreduced` over some mesh axes, as an ordinary one."""
    sharding, manual = jax.typeof(x).sharding, jax.typeof(x).manual_axis_type
    if sharding.spec.reduced or sharding.spec.unreduced:
        x = jax.reshard(x, sharding.update(spec=sharding.spec.update(reduced=frozenset(), unreduced=frozenset())))
    return lax.pcast(x, tuple(sorted(manual.reduced)), to="varying") if manual.reduced else x


def explicit_mesh(arrays: Sequence[jax.Array]) -> Any:
    """The mesh of the first array whose type says that it is sharded, or None."""
    return next((jax.typeof(x).sharding.mesh for x in arrays if any(_splits_of(x))), None)


def _choose_splits(
    order: str, axes: Axes, named: Mapping[str, jax.Array], units: Mapping[str, int]
) -> dict[str, Split]:
    """Each label is split as the first operand splits it, unless an earlier label has one of those mesh axes."""
    splits: dict[str, Split] = {}
    shape, mesh = [axes.sizes[label] for label in axes.results[0]], explicit_mesh(list(named.values()))
    for label in order.replace("...", " ".join(axes.batch)).split():
        places = [(x, axes.operands[name].index(label)) for name, x in named.items() if label in axes.operands[name]]
        held = [(x.size, _splits_of(x)[axis]) for x, axis in places if x.shape[axis] != 1]
        split = next((split for _, split in held if split), ())
        count = math.prod(mesh.shape[axis] for axis in split)
        if not any(label in labels for labels in axes.results):
            split = split if count > 1 else ()  # No merge would sum over it.
            # Where the operands disagree on a reduced axis, either those that are split travel, or the results do.
            sizes = math.prod(shape), sum(size for size, own in held if own)
            is_cheaper = not any(map(jax.export.is_symbolic_dim, sizes)) and sizes[0] < sizes[1]
            split = split if not is_empty(shape) and (is_cheaper or all(own == split for _, own in held)) else ()
        if split and label in units:
            split = split if axes.sizes[label] % (count * units[label]) == 0 else ()
        if split and not any(set(split) & set(earlier) for earlier in splits.values()):
            splits[label] = split
    return splits


def on_shards(xp: Backend, operation: Operation, operands: Operands, options: Options) -> Results:
    """Runs the operation on each device's part of operands that are on an explicit mesh."""
    axes, named = operation.labels(operands, options), present(operands)
    mesh = explicit_mesh(list(named.values()))
    order = operation.split if isinstance(operation.split, str) else operation.split(options)
    splits = _choose_splits(order, axes, named, operation.units(operands, options))

    def spec(labels: Sequence[str], shape: Sequence[Any]) -> PartitionSpec:
        return PartitionSpec(*(splits.get(label) if n != 1 else None for label, n in zip(labels, shape, strict=True)))

    def local(part: Operands) -> Results:
        if operation.merge and splits.keys() - set(axes.batch):
            return list(operation.merge(xp, _Shard(splits), part, options))
        return list(xp.call(operation, part, options))

    inputs = operation.operands(**{name: spec(axes.operands[name], x.shape) for name, x in named.items()})
    outputs = [spec(labels, [axes.sizes[label] for label in labels]) for labels in axes.results]
    with jax.sharding.use_abstract_mesh(mesh):
        placed = jax.tree.map(lambda x, wanted: jax.reshard(x, NamedSharding(mesh, wanted)), operands, inputs)
        # Only the axes in use are named, because shard_map refuses one that vmap has mapped away.
        if names := {name for split in splits.values() for name in split}:
            return jax.shard_map(local, in_specs=(inputs,), out_specs=outputs, axis_names=names)(placed)
        return local(placed)


def _varying(x: jax.Array, axes: Split) -> jax.Array:
    """The transpose of this is a sum. XLA's CPU backend aborts on one of bfloat16, unless all mesh axes are manual."""
    mesh = jax.typeof(x).sharding.mesh
    is_cpu = mesh.abstract_device is not None and mesh.abstract_device.device_kind == "cpu"
    is_widened = is_cpu and x.dtype == "bfloat16" and not mesh.are_all_axes_manual
    return lax.pcast(x.astype("float32") if is_widened else x, axes, to="varying").astype(x.dtype)


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, makes each array vary over all the mesh axes that any does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own)) for own in varying]
    return [_varying(x, axes) if axes else x for x, axes in zip(arrays, missing, strict=True)]
