"""Runs any operation on an explicit mesh, or inside `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_kernels.jax.collectives import Split, made_by, splits_in
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Rules
from jax_kernels.runtime.shapes import is_empty


def _widened_for_psum(x: jax.Array) -> jax.Array:
    """Widens bfloat16 to float32 on a CPU mesh that is not wholly manual, where XLA aborts on a psum of bfloat16."""
    mesh = jax.typeof(x).sharding.mesh
    is_cpu = mesh.abstract_device is not None and mesh.abstract_device.device_kind == "cpu"
    return x.astype("float32") if is_cpu and x.dtype == "bfloat16" and not mesh.are_all_axes_manual else x


@dataclasses.dataclass(frozen=True)
class Shard:
    """The JAX implementation of `Shard` (operations/core/backend.py), from the mesh axes that split each label."""

    splits: Mapping[str, Split]

    def count(self, label: str) -> int:
        return math.prod(map(lax.axis_size, self.splits.get(label, ())))

    def index(self, label: str) -> jax.Array:
        return lax.axis_index(self.splits[label])

    def sum(self, x: jax.Array, *labels: str) -> jax.Array:
        axes = tuple(axis for label in labels for axis in self.splits[label])
        return lax.psum(_widened_for_psum(x), axes).astype(x.dtype)

    def gather(self, x: jax.Array, label: str) -> jax.Array:
        # Only shard_map tracks the axes that an array varies over, so only there can the result be marked invariant.
        kind = "invarying" if jax.typeof(x).manual_axis_type.varying else "varying"
        return lax.all_gather(x, self.splits[label], axis=x.ndim - 1, tiled=True, to=kind)


def _splits_of(x: jax.Array) -> list[Split]:
    return splits_in(jax.typeof(x).sharding.spec)


def without_reductions(x: jax.Array) -> jax.Array:
    """Converts an array whose type is `reduced` or `unreduced` over some mesh axes to an ordinary one."""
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
    operand_splits: Mapping[str, Sequence[Split]],
    mesh: Any,
    preferred: Collection[str] = (),
) -> dict[str, Split]:
    """Chooses the mesh axes that each axis label is split over. A label that stays whole is left out.

    A label is split as in the first operand that splits it, unless an earlier label has taken one of those mesh axes,
    or the label's size does not divide evenly.

    Args:
      operand_splits: how each axis of each operand is split now.
      preferred: labels of the results that get their mesh axes before the results' other labels do.
    """
    axes, units = operation.labels(operands, options), operation.units(operands, options)
    shapes = [[axes.sizes[label] for label in labels] for labels in axes.results]
    result_size = next((math.prod(shape) for shape in shapes if not is_empty(shape)), 0)
    splits: dict[str, Split] = {}
    order = operation.split_labels(operands, options)
    reduced = set(order).difference(*axes.results)
    result_labels = iter(
        sorted((label for label in order if label not in reduced), key=lambda label: label not in preferred)
    )
    # The reduced labels keep their places in the order, and the results' labels fill the other places.
    for label in (label if label in reduced else next(result_labels) for label in order):
        sizes_and_splits = [
            (math.prod(x.shape), operand_splits[name][axis])
            for name, x in present(operands).items()
            for axis, axis_label in enumerate(axes.operands[name])
            if axis_label == label and x.shape[axis] != 1
        ]
        split = next((split for _, split in sizes_and_splits if split), ())
        count = math.prod(mesh.shape[axis] for axis in split)
        if label in reduced:
            # A reduced axis can stay split only if the results are then merged across devices. Where the operands
            # disagree on its split, that must move less data than gathering the operands that are split.
            split_size = sum(size for size, operand_split in sizes_and_splits if operand_split)
            is_symbolic = any(map(jax.export.is_symbolic_dim, (result_size, split_size)))
            is_merge_cheaper = not is_symbolic and result_size < split_size
            operands_agree = all(operand_split == split for _, operand_split in sizes_and_splits)
            if not (count > 1 and result_size != 0 and (is_merge_cheaper or operands_agree)):
                split = ()
        is_free = not any(set(split) & set(earlier) for earlier in splits.values())
        if split and is_free and axes.sizes[label] % (count * units.get(label, 1)) == 0:
            splits[label] = split
    return splits


def partition_specs(
    operation: Operation, operands: Operands, options: Options, splits: Mapping[str, Split]
) -> tuple[Operands, list[PartitionSpec]]:
    """The PartitionSpecs of the operands and of the results, given the mesh axes that split each label."""
    axes, named = operation.labels(operands, options), present(operands)

    def spec(labels: Sequence[str], shape: Sequence[Any]) -> PartitionSpec:
        return PartitionSpec(*(splits.get(label) if n != 1 else None for label, n in zip(labels, shape, strict=True)))

    inputs = operation.operands(**{name: spec(axes.operands[name], x.shape) for name, x in named.items()})
    return inputs, [spec(labels, [axes.sizes[label] for label in labels]) for labels in axes.results]


def on_shards(xp: Backend, rules: Rules, operands: Operands, options: Options) -> Results:
    """Runs the operation on each device's part of operands that are on an explicit mesh."""
    operation, named = rules.operation, present(operands)
    mesh, operand_splits = explicit_mesh(list(named.values())), {name: _splits_of(x) for name, x in named.items()}
    splits = choose_splits(operation, operands, options, operand_splits, mesh)
    in_specs, out_specs = partition_specs(operation, operands, options, splits)
    on_device: Callable[[Operands], Results] = functools.partial(rules.on_part, xp, Shard(splits), options=options)
    with jax.sharding.use_abstract_mesh(mesh), made_by(operation.public_name):
        placed = jax.tree.map(lambda x, spec: jax.reshard(x, NamedSharding(mesh, spec)), operands, in_specs)
        # Only the axes in use are named, because shard_map refuses one that vmap has mapped away.
        if not (used_axes := {name for split in splits.values() for name in split}):
            return on_device(placed)
        if mesh.manual_axes:
            # JAX cannot lower a shard_map inside another if it saves more than its operands for the backward pass.
            on_device = jax.checkpoint(on_device, prevent_cse=False)
            # Given no axes, shard_map takes all that are left. The XLA of jax 0.11 may abort if it takes only some.
            used_axes = used_axes if mesh.auto_axes else set()
        return jax.shard_map(on_device, in_specs=(in_specs,), out_specs=out_specs, axis_names=used_axes)(placed)


def _cast_to_varying(x: jax.Array, axes: Split) -> jax.Array:
    """Marks an array as varying over some mesh axes. The cast's transpose is a psum, so it may need widening."""
    return lax.pcast(_widened_for_psum(x), axes, to="varying").astype(x.dtype)


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, makes each array vary over all the mesh axes that any does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - axes_of_one)) for axes_of_one in varying]
    return [_cast_to_varying(x, axes) if axes else x for x, axes in zip(arrays, missing, strict=True)]
