"""Runs any operation in a program that XLA partitions automatically.

XLA decides the shardings while it compiles, and then calls back through `custom_partitioning`. It gives each operand's
sharding as a tiling over numbered devices. We express those on a mesh whose axes have prime sizes, since XLA may split
an array over a part of a user's mesh axis. From there on, all is as on an explicit mesh (meshes.py).

Inside a `shard_map` that is manual over only some axes, XLA partitions over each group of devices that differ only
along the other axes, and numbers a group's devices in an order of its own. To learn that order, the call gets a dummy
operand for each of those other axes, which is sharded along it. These operands are called probes.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jax_kernels.jax import collectives, meshes, private
from jax_kernels.jax.collectives import Split, splits_in
from jax_kernels.jax.custom_call import result_aval
from jax_kernels.jax.meshes import Shard
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Names, Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Rules
from jax_kernels.runtime.cache import kernel_cache, key
from jax_kernels.runtime.cache.folder import cache_folder
from jax_kernels.runtime.decisions import Collective
from jax_kernels.runtime.tuning import results as tuning_results

# This primitive stands for a call that is not yet partitioned. JAX only evaluates it abstractly, so it has no lowering.
_unpartitioned_p = jax.extend.core.Primitive("jax_kernels_whole")
_unpartitioned_p.multiple_results = True
_unpartitioned_p.def_abstract_eval(lambda x, *, results: [result_aval(x, out.shape, out.dtype) for out in results])


class Strategy(NamedTuple):
    """How an operation is computed under automatic sharding. By default, that is as on an explicit mesh.

    Attributes:
      choose_splits: chooses the mesh axes that split each label. It has the signature of `meshes.choose_splits`.
      on_part: computes one device's part of the results, under those splits.
      unread_results: the results that XLA will drop as dead code, so that `explain` leaves out their collectives.
    """

    choose_splits: Callable[..., dict[str, Split]] = meshes.choose_splits
    on_part: Callable[[Rules, Backend, Shard, Operands, Options], Results] = Rules.on_part
    unread_results: Names = ()


DEFAULT_STRATEGY = Strategy()
strategies: dict[Operation, Strategy] = {}  # that of each operation that `binding.bind` has registered


class Mesh(NamedTuple):
    """The devices of a program. Outside any `shard_map`, they count as one axis.

    Attributes:
      sizes: the size of each mesh axis, by its name.
      manual: the axes over which an enclosing `shard_map` is manual.
      devices: the list of devices that `custom_partitioning` needs.
    """

    sizes: Mapping[str, int]
    manual: frozenset[str]
    devices: Sequence[Any]

    @property
    def partitioned_axes(self) -> dict[str, int]:
        """The size of each axis that XLA may partition over, by its name."""
        return {axis: size for axis, size in self.sizes.items() if axis not in self.manual and size > 1}


def prepare_context(ctx: Any) -> tuple[Any, Mesh | None]:
    """Gives a lowering context in which `call` works, and its mesh, which is None in a shard_map without devices.

    `custom_partitioning` needs a list of devices, but only its length matters. JAX gives the real list to primitives
    that ask, and then refuses them any AbstractMesh, even in an export. So one device is repeated in its place.
    """
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        if isinstance(context.mesh, AbstractMesh):
            return ctx, None
        return ctx, Mesh(context.mesh.shape, context.manual_axes, list(context.mesh.devices.flat))
    devices = (ctx.module_context.backend.devices()[0],) * context.num_devices
    module = ctx.module_context.replace(axis_context=dataclasses.replace(context, device_assignment=devices))
    return ctx.replace(module_context=module), Mesh({"devices": len(devices)}, frozenset(), devices)


def _prime_factorizations(size: int) -> Iterator[tuple[int, ...]]:
    """Yields the prime factors of a size, in every distinct order."""
    primes = [p for p in range(2, size + 1) if size % p == 0 and all(p % q for q in range(2, math.isqrt(p) + 1))]
    if not primes:
        yield ()
    for prime in primes:
        for rest in _prime_factorizations(size // prime):
            yield (prime, *rest)


def _tile_indices(x: jax.ShapeDtypeStruct, device_count: int) -> Sequence[np.ndarray]:
    """For each axis of an array, gives the index of the tile that each device holds along it."""
    sharding = private.hlo_sharding(x)
    if sharding.is_replicated() or not sharding.is_tiled():
        return [np.zeros(device_count, int)] * x.ndim
    positions = np.argsort(sharding.tile_assignment_devices())
    return np.unravel_index(positions, sharding.tile_assignment_dimensions())[: x.ndim]


class _DeviceGrid(NamedTuple):
    """The devices that XLA partitions over, arranged on mesh axes of prime sizes.

    Attributes:
      mesh: a mesh with the grid's axes, and also the axes that are manual already or have size 1.
      axes: the names of the grid's axes.
      device_ids: XLA's number for the device at each position of the grid.
    """

    mesh: AbstractMesh
    axes: list[str]
    device_ids: np.ndarray

    def _tile_indices_for(self, split: Split) -> np.ndarray:
        """The index of the tile at each position of the grid, for an array axis that is split over these grid axes."""
        coordinates = dict(zip(self.axes, np.indices(self.device_ids.shape), strict=True))
        tile = np.zeros_like(self.device_ids)
        for axis in split:
            tile = tile * self.mesh.shape[axis] + coordinates[axis]
        return tile

    def split(self, tiles: np.ndarray) -> Split | None:
        """Finds the grid axes that an array axis is split over, from each device's tile index, or None if none fit."""
        tiles_on_grid = tiles[self.device_ids]
        strides = {axis: tiles_on_grid[tuple(int(axis == other) for other in self.axes)] for axis in self.axes}
        split = tuple(sorted(filter(strides.__getitem__, self.axes), key=strides.__getitem__, reverse=True))
        return split if np.array_equal(tiles_on_grid, self._tile_indices_for(split)) else None

    def sharding(self, spec: PartitionSpec, devices: Sequence[Any]) -> jax.sharding.Sharding:
        """Converts a PartitionSpec over the grid's axes to a sharding over XLA's numbered devices."""
        splits = splits_in(spec)
        used = [self.axes.index(axis) for split in splits for axis in split]
        counts = [math.prod(self.mesh.shape[axis] for axis in split) for split in splits]
        tiling = np.moveaxis(self.device_ids, used, range(len(used))).reshape(*counts, -1)
        xla = private.partitioner()
        if not used:
            return xla.GSPMDSharding(devices, xla.HloSharding.replicate())
        last_axis = [xla.OpSharding.Type.REPLICATED]
        tiled = xla.HloSharding.subgroup_with_device_ordering(np.ascontiguousarray(tiling), last_axis)
        return xla.GSPMDSharding(devices, tiled)


def _candidate_grids(mesh: Mesh, probes: Sequence[jax.ShapeDtypeStruct]) -> Iterator[_DeviceGrid]:
    """Yields a grid for each way to factor the mesh's axes into primes. The probes give the order of the devices."""
    device_ids = np.arange(count := math.prod(mesh.partitioned_axes.values()))
    if probes:
        # `lexsort` sorts by its last key first.
        device_ids = np.lexsort([_tile_indices(probe, count)[0] for probe in probes][::-1])
    for factors in itertools.product(*map(_prime_factorizations, mesh.partitioned_axes.values())):
        factors_by_axis = dict(zip(mesh.partitioned_axes, factors, strict=True))
        sizes = {
            f"{i}_{j}": size
            for i, axis in enumerate(mesh.sizes)
            for j, size in enumerate(factors_by_axis.get(axis, [mesh.sizes[axis]]))
        }
        axes = [f"{i}_{j}" for i, axis in enumerate(mesh.sizes) for j in range(len(factors_by_axis.get(axis, ())))]
        prime_mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Manual,) * len(sizes))
        yield _DeviceGrid(prime_mesh, axes, device_ids.reshape([sizes[axis] for axis in axes]))


def _make_probes(mesh: Mesh) -> list[jax.Array]:
    """Makes a vector that is sharded along each partitioned axis. Only a call inside a `shard_map` needs any."""
    if not mesh.manual:
        return []
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return [
        (jax.reshard if axis in explicit else jax.lax.with_sharding_constraint)(jnp.zeros(size), PartitionSpec(axis))
        for axis, size in mesh.partitioned_axes.items()
    ]


def _sharding_rule(operation: Operation, operands: Operands, options: Options, probe_count: int) -> object:
    """Makes the Shardy rule, by which XLA propagates shardings between axes that share a label that may be split."""
    axes, split_labels = operation.labels(operands, options), operation.split_labels(operands, options)
    unshared_factors, xla = (f"own{number}" for number in itertools.count()), private.partitioner()

    def factor(label: str, size: int) -> str:
        if label in split_labels and size == axes.sizes[label]:
            return f"shared{split_labels.index(label)}"
        return next(unshared_factors)

    def mapping(labels: Sequence[str], shape: Sequence[int]) -> object:
        return xla.ArrayMapping(*(factor(label, size) for label, size in zip(labels, shape, strict=True)))

    inputs = [mapping(axes.operands[name], x.shape) for name, x in present(operands).items()]
    results = zip(axes.results, operation.result_types(operands, options), strict=True)
    inputs += [xla.ArrayMapping(next(unshared_factors)) for _ in range(probe_count)]
    return xla.SdyShardingRule(tuple(inputs), tuple(mapping(labels, x.shape) for labels, x in results))


def _without_explicit_axes(on_part: Callable[[Shard, Operands], Results], shard: Shard, part: Operands) -> Results:
    """Calls `on_part` with any explicit axes of the current mesh made automatic.

    The caller's mesh is still set when XLA calls back. With explicit axes, JAX would add sharding constraints that XLA
    no longer removes at that stage.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return list(on_part(shard, part))
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))):
        return list(on_part(shard, jax.reshard(part, PartitionSpec())))


def _cache_fingerprint(cache_key: object) -> str:
    """A digest of all that decides which kernels a call will get.

    The lowered program holds no kernel yet, so the digest stands for them in the key of JAX's persistent cache.
    """
    facts = cache_key, key.package_digest(), list(kernel_cache.compilers(cache_folder())), tuning_results.digest()
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def call(
    mesh: Mesh,
    operation: Operation,
    operands: Operands,
    options: Options,
    on_part: Callable[[Sequence[Collective], Shard, Operands], Results],
    cache_key: object,
) -> Results:
    """Gives the results of running `on_part` on each device's part of the operands.

    Args:
      on_part: is also given the collectives by which XLA brings the operands into their parts.
      cache_key: everything else that decides what `on_part` does. Its `repr` goes into JAX's compilation cache key.
    """
    types, probes, xla = operation.result_types(operands, options), _make_probes(mesh), private.partitioner()
    strategy = strategies[operation]

    def partition(_: object, inputs: tuple[Operands, Sequence[Any]], results: Sequence[Any]) -> tuple[Any, ...]:
        (operand_types, probe_types), device_count = inputs, math.prod(mesh.partitioned_axes.values())
        tiles = {name: _tile_indices(x, device_count) for name, x in present(operand_types).items()}
        all_tiles = list(itertools.chain(*tiles.values()))
        # The best grid can express the splits of the most axes. Any other axis counts as whole.
        grid = min(_candidate_grids(mesh, probe_types), key=lambda grid: list(map(grid.split, all_tiles)).count(None))
        operand_splits = {name: [grid.split(indices) or () for indices in by_axis] for name, by_axis in tiles.items()}
        # Where two labels want one mesh axis, XLA has chosen between them already for the result.
        result_labels = operation.labels(operand_types, options).results[0]
        result_tiles = _tile_indices(results[0], device_count) if results else ()
        preferred = [label for label, indices in zip(result_labels, result_tiles, strict=False) if indices.any()]
        splits = strategy.choose_splits(operation, operand_types, options, operand_splits, grid.mesh, preferred)
        specs = meshes.partition_specs(operation, operand_types, options, splits)
        operand_shardings, result_shardings = jax.tree.map(lambda spec: grid.sharding(spec, mesh.devices), specs)
        input_shardings = operand_shardings, [probe.sharding for probe in probe_types]
        reshards: list[Collective] = []
        for name, x in present(operand_types).items():
            wanted = splits_in(getattr(specs[0], name))
            reshards += collectives.of_reshard(operation.public_name, x, operand_splits[name], wanted, grid.mesh.shape)

        def on_device(part: Operands, _: object) -> Results:
            with xla.check_vma(False):  # The check is still on where a shard_map runs eagerly.
                return _without_explicit_axes(functools.partial(on_part, reshards), Shard(splits), part)

        return grid.mesh, on_device, result_shardings, input_shardings

    function = xla.custom_partitioning(lambda operands, _: _unpartitioned_p.bind(operands[0], results=tuple(types)))
    rule = _sharding_rule(operation, operands, options, len(probes))

    def infer_result_shardings(mesh: object, inputs: tuple[Operands, Sequence[Any]], _: object) -> Any:
        """Gives the results' shardings to GSPMD. Shardy reads the sharding rule instead."""
        return partition(mesh, inputs, ())[2]

    function.def_partition(partition, infer_result_shardings, decode_shardings=False, sharding_rule=rule)
    with xla.set_xla_metadata(jax_kernels=_cache_fingerprint(cache_key)):
        return list(function(operands, probes))
