"""Any operation on an explicit mesh, and inside `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Rules
from jax_kernels.runtime.shapes import is_empty

Split = tuple[str, ...]  # the mesh axes that one axis of an array is split over


def _summable(x: jax.Array) -> jax.Array:
    """XLA's CPU backend aborts on a sum of bfloat16 over devices, unless all mesh axes are manual."""
    mesh = jax.typeof(x).sharding.mesh
    is_cpu = mesh.abstract_device is not None and mesh.abstract_device.device_kind == "cpu"
    return x.astype("float32") if is_cpu and x.dtype == "bfloat16" and not mesh.are_all_axes_manual else x


@dataclasses.dataclass(frozen=True)
class Shard:
    splits: Mapping[str, Split]

    def count(self, label: str) -> int:
        return math.prod(map(lax.axis_size, self.splits.get(label, ())))

    def index(self, label: str) -> jax.Array:
        return lax.axis_index(self.splits[label])

    def sum(self, x: jax.Array, *labels: str) -> jax.Array:
        return lax.psum(_summable(x), tuple(axis for label in labels for axis in self.splits[label])).astype(x.dtype)

    def gather(self, x: jax.Array, label: str) -> jax.Array:
        kind = "invarying" if jax.typeof(x).manual_axis_type.varying else "varying"  # Only shard_map tracks that.
        return lax.all_gather(x, self.splits[label], axis=x.ndim - 1, tiled=True, to=kind)


def splits_in(spec: PartitionSpec) -> list[Split]:
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec]


def _splits_of(x: jax.Array) -> list[Split]:
    return splits_in(jax.typeof(x).sharding.spec)


def without_reductions(x: jax.Array) -> jax.Array:
    """An array whose type says that it is `reduced` or `unreduced` over some mesh axes, as an ordinary one."""
    sharding, manual = jax.typeof(x).sharding, jax.typeof(x).manual_axis_type
    if sharding.spec.reduced or sharding.spec.unreduced:
        x = jax.reshard(x, sharding.update(spec=sharding.spec.update(reduced=frozenset(), unreduced=frozenset())))
    return lax.pcast(x, tuple(sorted(manual.reduced)), to="varying") if manual.reduced else x


def explicit_mesh(arrays: Sequence[jax.Array]) -> Any:
    """The mesh of the first array whose type says that it is sharded, or None."""
    return next((jax.typeof(x).sharding.mesh for x in arrays if any(_splits_of(x))), None)


def choose_splits(
    operation: Operation,
    operands: Operands,
    options: Options,
    given: Mapping[str, Sequence[Split]],
    mesh: Any,
    first: Collection[str] = (),
) -> dict[str, Split]:
    """Each label is split as the first operand splits it, unless an earlier label has one of those mesh axes.

    `given` says how each axis of each operand is split now. The labels in `first` go before the results' other labels.
    """
    axes, units = operation.labels(operands, options), operation.units(operands, options)
    shapes = [[axes.sizes[label] for label in labels] for labels in axes.results]
    results = next((math.prod(shape) for shape in shapes if not is_empty(shape)), 0)
    splits: dict[str, Split] = {}
    order = operation.split_labels(operands, options)
    reduced = set(order).difference(*axes.results)
    others = iter(sorted((label for label in order if label not in reduced), key=lambda label: label not in first))
    for label in (label if label in reduced else next(others) for label in order):
        held = [
            (math.prod(x.shape), given[name][axis])
            for name, x in present(operands).items()
            for axis, own in enumerate(axes.operands[name])
            if own == label and x.shape[axis] != 1
        ]
        split = next((split for _, split in held if split), ())
        count = math.prod(mesh.shape[axis] for axis in split)
        if label in reduced:
            # Where the operands disagree on a reduced axis, either those that are split travel, or the results do.
            sizes = results, sum(size for size, own in held if own)
            is_cheaper = not any(map(jax.export.is_symbolic_dim, sizes)) and sizes[0] < sizes[1]
            is_summed = count > 1 and results != 0 and (is_cheaper or all(own == split for _, own in held))
            split = split if is_summed else ()
        is_free = not any(set(split) & set(earlier) for earlier in splits.values())
        if split and is_free and axes.sizes[label] % (count * units.get(label, 1)) == 0:
            splits[label] = split
    return splits


def specs(
    operation: Operation, operands: Operands, options: Options, splits: Mapping[str, Split]
) -> tuple[Operands, list[PartitionSpec]]:
    """Those of the operands and of the results."""
    axes, named = operation.labels(operands, options), present(operands)

    def spec(labels: Sequence[str], shape: Sequence[Any]) -> PartitionSpec:
        return PartitionSpec(*(splits.get(label) if n != 1 else None for label, n in zip(labels, shape, strict=True)))

    inputs = operation.operands(**{name: spec(axes.operands[name], x.shape) for name, x in named.items()})
    return inputs, [spec(labels, [axes.sizes[label] for label in labels]) for labels in axes.results]


def on_shards(xp: Backend, rules: Rules, operands: Operands, options: Options) -> Results:
    """Runs the operation on each device's part of operands that are on an explicit mesh."""
    operation, named = rules.operation, present(operands)
    mesh, given = explicit_mesh(list(named.values())), {name: _splits_of(x) for name, x in named.items()}
    splits = choose_splits(operation, operands, options, given, mesh)
    inputs, outputs = specs(operation, operands, options, splits)
    local: Callable[[Operands], Results] = functools.partial(rules.on_part, xp, Shard(splits), options=options)
    with jax.sharding.use_abstract_mesh(mesh):
        placed = jax.tree.map(lambda x, wanted: jax.reshard(x, NamedSharding(mesh, wanted)), operands, inputs)
        # Only the axes in use are named, because shard_map refuses one that vmap has mapped away.
        if not (names := {name for split in splits.values() for name in split}):
            return local(placed)
        if mesh.manual_axes:
            # JAX cannot lower a shard_map inside another if it saves more than its operands for the backward pass.
            local = jax.checkpoint(local, prevent_cse=False)
            # With no names it takes all the axes that are left. The XLA of jax 0.11 may abort if it takes only some.
            names = names if mesh.auto_axes else set()
        return jax.shard_map(local, in_specs=(inputs,), out_specs=outputs, axis_names=names)(placed)


def _varying(x: jax.Array, axes: Split) -> jax.Array:
    """The transpose of this is a sum."""
    return lax.pcast(_summable(x), axes, to="varying").astype(x.dtype)


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, makes each array vary over all the mesh axes that any does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own)) for own in varying]
    return [_varying(x, axes) if axes else x for x, axes in zip(arrays, missing, strict=True)]
