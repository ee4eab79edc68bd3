"""Any operation in a program that XLA partitions automatically.

XLA decides the shardings while it compiles, and then calls back through `custom_partitioning`. It gives each operand's
sharding as a tiling over numbered devices. We express those on a mesh whose axes have prime sizes, since XLA may split
an array over a part of a user's mesh axis. From there on, all is as on an explicit mesh (meshes.py).

Inside a `shard_map` that is manual over only some axes, XLA numbers the devices of one group along the other axes, in
an order of its own. Further operands, the rulers, tell us that order: each is sharded along one of those axes.
"""

import dataclasses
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

from jax_kernels.jax import meshes, private
from jax_kernels.jax.custom_call import like
from jax_kernels.jax.meshes import Split
from jax_kernels.operations.core.backend import Shard
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.runtime.cache import kernel_cache, key
from jax_kernels.runtime.cache.folder import cache_folder
from jax_kernels.runtime.tuning import results as tuning_results

# It stands for the call before that is partitioned. JAX asks it only for its types, so it has no lowering.
_whole_p = jax.extend.core.Primitive("jax_kernels_whole")
_whole_p.multiple_results = True
_whole_p.def_abstract_eval(lambda x, *, results: [like(x, out.shape, out.dtype) for out in results])


class Mesh(NamedTuple):
    """The devices of a program. Outside any `shard_map`, they count as one axis."""

    sizes: Mapping[str, int]
    manual: frozenset[str]
    devices: Sequence[Any]

    @property
    def free(self) -> dict[str, int]:
        return {axis: size for axis, size in self.sizes.items() if axis not in self.manual and size > 1}


def prepared(ctx: Any) -> tuple[Any, Mesh | None]:
    """A lowering context in which `call` works, and its mesh. That is None in a shard_map that has no devices.

    `custom_partitioning` needs a list of devices, but only its length matters. JAX gives the real list to primitives
    that ask, and then refuses them any AbstractMesh, even in an export.
    """
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        if isinstance(context.mesh, AbstractMesh):
            return ctx, None
        return ctx, Mesh(context.mesh.shape, context.manual_axes, list(context.mesh.devices.flat))
    devices = (ctx.module_context.backend.devices()[0],) * context.num_devices
    module = ctx.module_context.replace(axis_context=dataclasses.replace(context, device_assignment=devices))
    return ctx.replace(module_context=module), Mesh({"devices": len(devices)}, frozenset(), devices)


def _factorings(size: int) -> Iterator[tuple[int, ...]]:
    """Its prime factors, in every order."""
    primes = [p for p in range(2, size + 1) if size % p == 0 and all(p % q for q in range(2, math.isqrt(p) + 1))]
    yield from ((p, *rest) for p in primes for rest in _factorings(size // p)) if primes else [()]


def _tiles(x: jax.ShapeDtypeStruct, devices: int) -> Sequence[np.ndarray]:
    """For each axis of an array, the tile that each device has."""
    sharding = private.hlo_sharding(x)
    if sharding.is_replicated() or not sharding.is_tiled():
        return [np.zeros(devices, int)] * x.ndim
    places = np.argsort(sharding.tile_assignment_devices())
    return np.unravel_index(places, sharding.tile_assignment_dimensions())[: x.ndim]


class _Grid(NamedTuple):
    """The devices of one group, on axes of prime sizes."""

    mesh: AbstractMesh  # It has the manual axes too.
    axes: list[str]
    numbers: np.ndarray

    def _tile(self, split: Split) -> np.ndarray:
        """The tile at each place, of an axis that is split over some of the grid's."""
        places, tile = dict(zip(self.axes, np.indices(self.numbers.shape), strict=True)), np.zeros_like(self.numbers)
        for axis in split:
            tile = tile * self.mesh.shape[axis] + places[axis]
        return tile

    def split(self, tiles: np.ndarray) -> Split | None:
        """The inverse, from each device's tile."""
        own = tiles[self.numbers]
        strides = {axis: own[tuple(int(axis == other) for other in self.axes)] for axis in self.axes}
        split = tuple(sorted(filter(strides.__getitem__, self.axes), key=strides.__getitem__, reverse=True))
        return split if np.array_equal(own, self._tile(split)) else None

    def sharding(self, spec: PartitionSpec, devices: Sequence[Any]) -> jax.sharding.Sharding:
        splits = meshes.splits_in(spec)
        used = [self.axes.index(axis) for split in splits for axis in split]
        counts = [math.prod(self.mesh.shape[axis] for axis in split) for split in splits]
        tiling = np.moveaxis(self.numbers, used, range(len(used))).reshape(*counts, -1)
        xla = private.partitioner()
        if not used:
            return xla.GSPMDSharding(devices, xla.HloSharding.replicate())
        last_axis = [xla.OpSharding.Type.REPLICATED]
        tiled = xla.HloSharding.subgroup_with_device_ordering(np.ascontiguousarray(tiling), last_axis)
        return xla.GSPMDSharding(devices, tiled)


def _grids(mesh: Mesh, rulers: Sequence[jax.ShapeDtypeStruct]) -> Iterator[_Grid]:
    numbers = np.arange(count := math.prod(mesh.free.values()))
    if rulers:
        numbers = np.lexsort([_tiles(ruler, count)[0] for ruler in rulers][::-1])
    for factors in itertools.product(*map(_factorings, mesh.free.values())):
        parts = dict(zip(mesh.free, factors, strict=True))
        sizes = {
            f"{i}_{j}": p
            for i, axis in enumerate(mesh.sizes)
            for j, p in enumerate(parts.get(axis, [mesh.sizes[axis]]))
        }
        axes = [f"{i}_{j}" for i, axis in enumerate(mesh.sizes) for j in range(len(parts.get(axis, ())))]
        whole = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Manual,) * len(sizes))
        yield _Grid(whole, axes, numbers.reshape([sizes[axis] for axis in axes]))


def _rulers(mesh: Mesh) -> list[jax.Array]:
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return [
        (jax.reshard if axis in explicit else jax.lax.with_sharding_constraint)(jnp.zeros(size), PartitionSpec(axis))
        for axis, size in mesh.free.items()
        if mesh.manual
    ]


def _rule(operation: Operation, operands: Operands, options: Options, rulers: int) -> object:
    """XLA may pass a sharding on between the axes that have one label, if that may be split."""
    axes, shared = operation.labels(operands, options), operation.split_labels(operands, options)
    others, xla = (f"own{number}" for number in itertools.count()), private.partitioner()

    def mapping(labels: Sequence[str], shape: Sequence[int]) -> object:
        own = zip(labels, shape, strict=True)
        return xla.ArrayMapping(
            *(f"shared{shared.index(i)}" if i in shared and size == axes.sizes[i] else next(others) for i, size in own)
        )

    inputs = [mapping(axes.operands[name], x.shape) for name, x in present(operands).items()]
    results = zip(axes.results, operation.result_types(operands, options), strict=True)
    inputs += [xla.ArrayMapping(next(others)) for _ in range(rulers)]
    return xla.SdyShardingRule(tuple(inputs), tuple(mapping(labels, x.shape) for labels, x in results))


def _without_explicit_axes(on_part: Callable[[Shard, Operands], Results], shard: Shard, part: Operands) -> Results:
    """The caller's mesh is still set. With explicit axes, JAX would add constraints that XLA no longer removes."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return list(on_part(shard, part))
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))):
        return list(on_part(shard, jax.reshard(part, PartitionSpec())))


def _stamp(about: object) -> str:
    """The program holds no kernel yet, so this stands for them in the key of JAX's persistent cache."""
    facts = about, key.package_digest(), list(kernel_cache.compilers(cache_folder())), tuning_results.digest()
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def call(
    mesh: Mesh,
    operation: Operation,
    operands: Operands,
    options: Options,
    on_part: Callable[[Shard, Operands], Results],
    about: object,
) -> Results:
    """The results of `on_part` on each device. `about` is all else that decides what it does."""
    types, rulers, xla = operation.result_types(operands, options), _rulers(mesh), private.partitioner()

    def partition(_: object, inputs: tuple[Operands, Sequence[Any]], results: Sequence[Any]) -> tuple[Any, ...]:
        whole, count = inputs[0], math.prod(mesh.free.values())
        tiles = {name: _tiles(x, count) for name, x in present(whole).items()}
        every = list(itertools.chain(*tiles.values()))
        grid = min(_grids(mesh, inputs[1]), key=lambda grid: list(map(grid.split, every)).count(None))
        given = {name: [grid.split(each) or () for each in own] for name, own in tiles.items()}
        # Where two labels want one mesh axis, XLA has chosen between them already for the result.
        chosen = zip(
            operation.labels(whole, options).results[0], _tiles(results[0], count) if results else (), strict=False
        )
        splits = meshes.choose_splits(
            operation, whole, options, given, grid.mesh, [i for i, own in chosen if own.any()]
        )
        of_operands, of_results = jax.tree.map(
            lambda spec: grid.sharding(spec, mesh.devices), meshes.specs(operation, whole, options, splits)
        )
        of_inputs = of_operands, [ruler.sharding for ruler in inputs[1]]

        def local(part: Operands, _: object) -> Results:
            with xla.check_vma(False):  # It is still set where a shard_map runs eagerly.
                return _without_explicit_axes(on_part, meshes.Shard(splits), part)

        return grid.mesh, local, of_results, of_inputs

    function = xla.custom_partitioning(lambda operands, _: _whole_p.bind(operands[0], results=tuple(types)))
    rule = _rule(operation, operands, options, len(rulers))

    def infer(mesh: object, inputs: tuple[Operands, Sequence[Any]], _: object) -> Any:
        """GSPMD asks this where Shardy reads the rule."""
        return partition(mesh, inputs, ())[2]

    function.def_partition(partition, infer, decode_shardings=False, sharding_rule=rule)
    with xla.set_xla_metadata(jax_kernels=_stamp(about)):
        return list(function(operands, rulers))
