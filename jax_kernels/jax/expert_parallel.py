"""`moe` with its tokens and its experts split over the same axes, of an explicit mesh or inside `shard_map`.

JAX differentiates the exchange (exchange.py) here. auto_expert_parallel.py serves automatic sharding.
"""

import functools
import math
from collections.abc import Callable, Hashable

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_kernels.jax import meshes
from jax_kernels.jax.collectives import made_by, splits_in
from jax_kernels.jax.exchange import OF_TOKENS, Axes, Devices, Shares, exchange, of_experts, sends_tokens
from jax_kernels.operations.core.operation import Operands, present

# One device's `moe`, given the dtype of its result and its capacity.
Layer = Callable[[Operands, str, int | None], jax.Array]


def _in_shard_map(layer: Layer, operands: Operands, out_dtype: str, axes: Axes) -> jax.Array:
    def on_device(received: Operands, capacity: int | None) -> Shares:
        return Shares([layer(received, received.x.dtype.name, capacity)], [])

    flat = {name: x.reshape(-1, x.shape[-1]) if name in OF_TOKENS else x for name, x in present(operands).items()}
    # The casts' transposes are sums across devices, which must stay outside the rounds.
    alike = meshes.vary_alike([*flat.values(), lax.axis_index(axes)])
    (out,) = exchange(on_device, operands._replace(**dict(zip(flat, alike, strict=False))), Devices(axes)).of_tokens
    return out.astype(out_dtype).reshape(operands.x.shape)


def over_axes(layer: Layer, operands: Operands, out_dtype: str, axis_name: Hashable) -> jax.Array:
    """Inside `shard_map`, sends the tokens or gathers the experts, whichever is fewer bytes."""
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    operands = jax.tree.map(meshes.without_reductions, operands)
    if lax.axis_size(axes) == 1 or 0 in (*operands.x.shape, *operands.experts.shape, operands.w_out.shape[0]):
        return layer(operands, out_dtype, None)
    with made_by("moe"):
        if sends_tokens(operands, 1, 1, lax.axis_size(axes)):
            return _in_shard_map(layer, operands, out_dtype, axes)
        gathered = {name: lax.all_gather(x, axes, tiled=True) for name, x in of_experts(operands).items()}
    return layer(operands._replace(**gathered), out_dtype, None)


def on_explicit_mesh(layer: Layer, operands: Operands, out_dtype: str) -> jax.Array | None:
    """Sends the tokens if the experts' mesh axes split those too, and they are fewer bytes. Otherwise it gives None."""
    splits = {name: splits_in(jax.typeof(x).sharding.spec) for name, x in present(operands).items()}
    of_tokens, axes = splits["x"][:-1], splits["w_out"][0]
    manual, mesh = {axis for split in of_tokens for axis in split}, jax.typeof(operands.x).sharding.mesh
    if not axes or not manual.issuperset(axes) or any(0 in x.shape for x in present(operands).values()):
        return None
    token_shards, devices = (math.prod(mesh.shape[axis] for axis in each) for each in (manual, axes))
    if devices == 1 or not sends_tokens(operands, token_shards, devices, devices):
        return None

    def placed(name: str, x: jax.Array) -> jax.Array:
        """Matrices are gathered along the tokens' other axes, as in FSDP, and stay split along any others."""
        inner = [tuple(axis for axis in split if axis not in manual) for split in splits[name][1:]]
        spec = (*of_tokens, ()) if name in OF_TOKENS else (axes, *inner)
        return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*(split or None for split in spec))))

    tokens_spec = PartitionSpec(*(split or None for split in of_tokens))
    specs = {name: tokens_spec if name in OF_TOKENS else PartitionSpec(axes) for name in splits}
    on_device = functools.partial(_in_shard_map, layer, out_dtype=out_dtype, axes=axes)
    with jax.sharding.use_abstract_mesh(mesh), made_by("moe"):
        inputs = operands._replace(**{name: placed(name, x) for name, x in present(operands).items()})
        mapped = jax.shard_map(
            on_device, in_specs=(operands._replace(**specs),), out_specs=tokens_spec, axis_names=manual
        )
        return mapped(inputs)
