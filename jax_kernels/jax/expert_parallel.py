"""`moe` where the tokens and the experts are split over the same mesh axes.

A token is sent once to every device that holds one of its experts, and that device's partial result comes back. An
all-to-all has a fixed size, so a device has a number of slots for each other one, somewhat more than even routing
fills. Tokens that find no slot go in further rounds, which are skipped where no device needs them.

Every gather here has unique indices, and so has the scatter that is its transpose. All sums, in the gradients too, are
over an axis of an array, in float32. So no result depends on the order in which threads or messages arrive.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_kernels.jax import meshes
from jax_kernels.operations.core.operation import Operands, present

Axes = tuple[Hashable, ...]
Layer = Callable[[Operands, str], jax.Array]  # one device's `moe`, given the dtype of its result

_OF_TOKENS = ("x", "experts", "weights")  # All other operands have the experts along their first axis.
# Slots are this multiple of the tokens that even routing sends, or that mean and so many standard deviations if more.
_MARGIN, _DEVIATIONS = 1.25, 6
# Each token gets a slot where that adds few bytes. The program then has no further rounds to decide on.
_FEW_TOKENS, _MOST_TOKENS = 128, 0.75


def _of_experts(operands: Operands) -> dict[str, jax.Array]:
    return {name: x for name, x in present(operands).items() if name not in _OF_TOKENS}


def _slots(tokens: int, k: int, devices: int) -> int:
    """How many of its tokens a device can send to each other one in a round."""
    if jax.export.is_symbolic_dim(tokens) or tokens <= _FEW_TOKENS:
        return tokens
    mean = tokens * (1 - (1 - 1 / devices) ** k)
    slots = math.ceil(max(_MARGIN * mean, mean + _DEVIATIONS * math.sqrt(mean), 1))
    return tokens if slots > _MOST_TOKENS * tokens else slots


def _sends_tokens(operands: Operands, token_shards: int, expert_shards: int, devices: int) -> bool:
    """Whether the tokens and their results are fewer bytes than the experts, given into how many parts each is cut."""
    *leading, d = operands.x.shape
    if jax.export.is_symbolic_dim(tokens := math.prod(leading)):
        return True
    sent = 2 * _slots(tokens // token_shards, operands.experts.shape[-1], devices) * d * operands.x.dtype.itemsize
    return sent * expert_shards < sum(x.size * x.dtype.itemsize for x in _of_experts(operands).values())


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@dataclasses.dataclass(frozen=True)
class _Routes:
    """Where a device's tokens go. A token has m copies, which go to its experts' devices in rising order."""

    devices: jax.Array  # [tokens, m], with the number of devices for a copy that goes nowhere
    ranks: jax.Array  # [tokens, m]: how many earlier tokens go to the same device

    @classmethod
    def of(cls, experts: jax.Array, own: int, count: int) -> Self:
        """`own` is the number of experts on each of `count` devices."""
        goes = ((experts // own)[..., None] == jnp.arange(count)).any(1)
        devices = jnp.sort(jnp.where(goes, jnp.arange(count), count))[:, : min(experts.shape[1], count)]
        ranks = jnp.take_along_axis(jnp.cumsum(goes, 0) - 1, devices, 1, mode="fill", fill_value=-1)
        return cls(devices, ranks)

    def slots_in(self, round_: jax.Array | int, slots: int, count: int) -> jax.Array:
        """Each copy's slot among all that this device sends. One that does not go in this round is past the end."""
        own_slots, past = self.ranks - round_ * slots, count * slots + jnp.arange(self.ranks.size)
        return jnp.where(
            (own_slots >= 0) & (own_slots < slots), self.devices * slots + own_slots, past.reshape(self.ranks.shape)
        )


def _round(layer: Layer, operands: Operands, slot_of_copy: jax.Array, slots: int, axes: Axes) -> jax.Array:
    """Sends the copies that have a slot, and gives the sum of each token's partial results in float32."""
    (tokens, m), size = slot_of_copy.shape, lax.axis_size(axes) * slots
    copies = jnp.arange(tokens * m)
    copy_in_slot = (
        (tokens * m + jnp.arange(size)).at[slot_of_copy.ravel()].set(copies, mode="drop", unique_indices=True)
    )
    exchanged = functools.partial(lax.all_to_all, axis_name=axes, split_axis=0, concat_axis=0, tiled=True)

    def sent(x: jax.Array, fill: int) -> jax.Array:
        # The gradient of the broadcast is a sum, which the casts put into float32. XLA stores none of these steps.
        source = _wide(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        rows = (
            jnp.broadcast_to(source[:, None], (tokens, m, x.shape[1])).astype(x.dtype).reshape(tokens * m, x.shape[1])
        )
        return exchanged(rows.at[copy_in_slot].get(mode="fill", fill_value=fill, unique_indices=True))

    experts = sent(operands.experts, -1) - lax.axis_index(axes) * operands.w_out.shape[0]
    received = operands._replace(x=sent(operands.x, 0), experts=experts, weights=sent(operands.weights, 0))
    results = exchanged(layer(received, operands.x.dtype.name))
    partial = _wide(results.at[slot_of_copy].get(mode="fill", fill_value=0, unique_indices=True))
    return functools.reduce(operator.add, jnp.unstack(partial, axis=1))


def _exchange(layer: Layer, operands: Operands, axes: Axes) -> jax.Array:
    """The layer on tokens [t, d], in float32."""
    (tokens, k), count = operands.experts.shape, lax.axis_size(axes)
    routes, slots = _Routes.of(operands.experts, operands.w_out.shape[0], count), _slots(tokens, k, count)

    def round_(number: jax.Array | int, operands: Operands) -> jax.Array:
        return _round(layer, operands, routes.slots_in(number, slots, count), slots, axes)

    total = round_(0, operands)
    if slots == tokens:
        return total
    # All devices must agree, those along other axes too, since a round may hold collectives over those.
    last = lax.pmax(routes.ranks.max() // slots, tuple({*axes, *jax.typeof(routes.ranks).manual_axis_type.varying}))

    def further_rounds(total: jax.Array, operands: Operands) -> jax.Array:
        @jax.checkpoint
        def step(total: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
            return lax.cond(number <= last, lambda: total + round_(number, operands), lambda: total), None

        return lax.scan(step, total, jnp.arange(1, -(-tokens // slots)))[0]

    # The checkpoints keep a gradient from saving anything for rounds that may never run.
    return jax.checkpoint(lambda *args: lax.cond(last > 0, further_rounds, lambda total, _: total, *args))(
        total, operands
    )


def _in_shard_map(layer: Layer, operands: Operands, out_dtype: str, axes: Axes) -> jax.Array:
    x, k = operands.x, operands.experts.shape[-1]
    # An index that does not fit in int32 is past all experts either way.
    experts = jnp.clip(operands.experts, max=min(jnp.iinfo(operands.experts.dtype).max, 2**31 - 1))
    experts = jnp.maximum(experts.astype(jnp.int32) if experts.dtype.kind == "u" else experts, -1).astype(jnp.int32)
    flat = operands._replace(
        x=x.reshape(-1, x.shape[-1]), experts=experts.reshape(-1, k), weights=operands.weights.reshape(-1, k)
    )
    # The casts' transposes are sums across devices, which must stay outside the rounds.
    named = present(flat)
    alike = meshes.vary_alike([*named.values(), lax.axis_index(axes)])
    return (
        _exchange(layer, flat._replace(**dict(zip(named, alike, strict=False))), axes)
        .astype(out_dtype)
        .reshape(x.shape)
    )


def over_axes(layer: Layer, operands: Operands, out_dtype: str, axis_name: Hashable) -> jax.Array:
    """Inside `shard_map`, sends the tokens or gathers the experts, whichever is fewer bytes."""
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    operands = jax.tree.map(meshes.without_reductions, operands)
    if lax.axis_size(axes) == 1 or 0 in (*operands.x.shape, *operands.experts.shape, operands.w_out.shape[0]):
        return layer(operands, out_dtype)
    if _sends_tokens(operands, 1, 1, lax.axis_size(axes)):
        return _in_shard_map(layer, operands, out_dtype, axes)
    gathered = {name: lax.all_gather(x, axes, tiled=True) for name, x in _of_experts(operands).items()}
    return layer(operands._replace(**gathered), out_dtype)


def on_explicit_mesh(layer: Layer, operands: Operands, out_dtype: str) -> jax.Array | None:
    """Sends the tokens if the experts' mesh axes split those too, and they are fewer bytes. Otherwise it gives None."""
    splits = {name: meshes.splits_in(jax.typeof(x).sharding.spec) for name, x in present(operands).items()}
    of_tokens, axes = splits["x"][:-1], splits["w_out"][0]
    manual, mesh = {axis for split in of_tokens for axis in split}, jax.typeof(operands.x).sharding.mesh
    if not axes or not manual.issuperset(axes) or any(0 in x.shape for x in present(operands).values()):
        return None
    token_shards, devices = (math.prod(mesh.shape[axis] for axis in each) for each in (manual, axes))
    if devices == 1 or not _sends_tokens(operands, token_shards, devices, devices):
        return None

    def placed(name: str, x: jax.Array) -> jax.Array:
        """Matrices are gathered along the tokens' other axes, as in FSDP, and stay split along any others."""
        inner = [tuple(axis for axis in split if axis not in manual) for split in splits[name][1:]]
        spec = (*of_tokens, ()) if name in _OF_TOKENS else (axes, *inner)
        return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*(split or None for split in spec))))

    tokens_spec = PartitionSpec(*(split or None for split in of_tokens))
    specs = {name: tokens_spec if name in _OF_TOKENS else PartitionSpec(axes) for name in splits}
    on_device = functools.partial(_in_shard_map, layer, out_dtype=out_dtype, axes=axes)
    with jax.sharding.use_abstract_mesh(mesh):
        inputs = operands._replace(**{name: placed(name, x) for name, x in present(operands).items()})
        mapped = jax.shard_map(
            on_device, in_specs=(operands._replace(**specs),), out_specs=tokens_spec, axis_names=manual
        )
        return mapped(inputs)
