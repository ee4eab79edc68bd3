"""Sends each token to the devices that hold its experts, and brings their partial results back.

A token is sent once to every such device. An all-to-all has a fixed size, so a device has a number of slots for each
other one, somewhat more than even routing fills. Tokens that find no slot go in further rounds, which are skipped where
no device needs them.

Every gather here has unique indices, and so has the scatter that is its transpose. All sums over devices, in the
gradients too, are over an axis of an array, in float32. So no result depends on the order in which messages arrive.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.operations.core.operation import Operands, present

Axes = tuple[Hashable, ...]

# The operands of moe and of its VJP that are sent. All others have the experts along their first axis.
OF_TOKENS = ("x", "experts", "weights", "out_cotangent")
# There is room for this multiple of what even routing sends, or for that mean and so many standard deviations if more.
_MARGIN, _DEVIATIONS = 1.25, 6
# With this few tokens, or where the room would exceed this share of the worst case, there is room for everything. That
# adds few bytes, and the program then has no further rounds or passes to decide on.
_FEW_TOKENS, _MAX_SHARE = 128, 0.75


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices along some manual mesh axes, as one of them sees the others."""

    axes: Axes

    def count(self) -> int:
        return lax.axis_size(self.axes)

    def index(self) -> jax.Array:
        return lax.axis_index(self.axes)

    def all_to_all(self, x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, self.axes, 0, 0, tiled=True)

    def largest(self, x: jax.Array) -> jax.Array:
        """The maximum over all devices. Those along other axes count too, since a round may hold their collectives."""
        # A set's order differs between processes, which must all compile the same groups of devices.
        return lax.pmax(x, tuple(sorted({*self.axes, *jax.typeof(x).manual_axis_type.varying})))


class Shares(NamedTuple):
    """What a device computes from the tokens that it has received."""

    of_tokens: list[jax.Array]  # Each has a row for each token, which goes back to the token's own device.
    of_experts: list[jax.Array]  # Each is a sum over the tokens, and stays.


# It is given the operands with the tokens that a device has received, and the option `capacity` for them.
OnDevice = Callable[[Operands, int | None], Shares]


def of_experts(operands: Operands) -> dict[str, jax.Array]:
    return {name: x for name, x in present(operands).items() if name not in OF_TOKENS}


def _has_room_for_all(tokens: int) -> bool:
    return jax.export.is_symbolic_dim(tokens) or tokens <= _FEW_TOKENS


def _room_for(mean: float) -> int:
    return math.ceil(max(_MARGIN * mean, mean + _DEVIATIONS * math.sqrt(mean), 1))


def _slots(tokens: int, k: int, devices: int) -> int:
    """How many of its tokens a device can send to each other one in a round."""
    if _has_room_for_all(tokens):
        return tokens
    slots = _room_for(tokens * (1 - (1 - 1 / devices) ** k))
    return tokens if slots > _MAX_SHARE * tokens else slots


def _capacity(tokens: int, k: int, devices: int) -> int | None:
    """How many entries a device's scratch has room for. With even routing it gets as many as it sends."""
    if _has_room_for_all(tokens):
        return None
    capacity = _room_for(tokens * k) + k
    return None if capacity > _MAX_SHARE * devices * _slots(tokens, k, devices) * k else capacity


def sends_tokens(operands: Operands, token_shards: int, expert_shards: int, devices: int) -> bool:
    """Whether the tokens and their results are fewer bytes than the experts, given into how many parts each is cut."""
    *leading, d = operands.x.shape
    if jax.export.is_symbolic_dim(tokens := math.prod(leading)):
        return True
    sent = 2 * _slots(tokens // token_shards, operands.experts.shape[-1], devices) * d * operands.x.dtype.itemsize
    return sent * expert_shards < sum(x.size * x.dtype.itemsize for x in of_experts(operands).values())


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@dataclasses.dataclass(frozen=True)
class _Routes:
    """Where a device's tokens go. A token has m copies, which go to its experts' devices in rising order."""

    devices: jax.Array  # [tokens, m], with the number of devices for a copy that goes nowhere
    ranks: jax.Array  # [tokens, m]: how many earlier tokens go to the same device

    @classmethod
    def of(cls, experts: jax.Array, experts_per_device: int, count: int) -> Self:
        """Finds the routes of tokens with these experts, on `count` devices."""
        goes = ((experts // experts_per_device)[..., None] == jnp.arange(count)).any(1)
        devices = jnp.sort(jnp.where(goes, jnp.arange(count), count))[:, : min(experts.shape[1], count)]
        ranks = jnp.take_along_axis(jnp.cumsum(goes, 0) - 1, devices, 1, mode="fill", fill_value=-1)
        return cls(devices, ranks)

    def slots_in(self, round_: jax.Array | int, slots: int, count: int) -> jax.Array:
        """Each copy's slot among all that this device sends. One that does not go in this round is past the end."""
        own_slots, past = self.ranks - round_ * slots, count * slots + jnp.arange(self.ranks.size)
        return jnp.where(
            (own_slots >= 0) & (own_slots < slots), self.devices * slots + own_slots, past.reshape(self.ranks.shape)
        )


def _round(
    on_device: Callable[[Operands], Shares], operands: Operands, slot_of_copy: jax.Array, slots: int, devices: Devices
) -> Shares:
    """Sends the copies that have a slot, and gives the sum of each token's partial results in float32."""
    (tokens, m), size = slot_of_copy.shape, devices.count() * slots
    copies = jnp.arange(tokens * m)
    copy_in_slot = (
        (tokens * m + jnp.arange(size)).at[slot_of_copy.ravel()].set(copies, mode="drop", unique_indices=True)
    )

    def sent(x: jax.Array, fill: int) -> jax.Array:
        # The gradient of the broadcast is a sum, which the casts put into float32. XLA stores none of these steps.
        source = _wide(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        rows = (
            jnp.broadcast_to(source[:, None], (tokens, m, x.shape[1])).astype(x.dtype).reshape(tokens * m, x.shape[1])
        )
        return devices.all_to_all(rows.at[copy_in_slot].get(mode="fill", fill_value=fill, unique_indices=True))

    def returned(x: jax.Array) -> jax.Array:
        partial = _wide(devices.all_to_all(x).at[slot_of_copy].get(mode="fill", fill_value=0, unique_indices=True))
        return functools.reduce(operator.add, jnp.unstack(partial, axis=1))

    # An empty slot holds zeros, and is routed to no expert.
    of_tokens = {name: x for name, x in present(operands).items() if name in OF_TOKENS}
    received = {name: sent(x, fill=-1 if name == "experts" else 0) for name, x in of_tokens.items()}
    received["experts"] -= devices.index() * operands.w_out.shape[0]
    shares = on_device(operands._replace(**received))
    return shares._replace(of_tokens=list(map(returned, shares.of_tokens)))


def _as_int32(experts: jax.Array) -> jax.Array:
    """Narrows experts' numbers to int32, so that one that was out of range stays so."""
    experts = jnp.clip(experts, max=min(jnp.iinfo(experts.dtype).max, 2**31 - 1))
    return jnp.maximum(experts.astype(jnp.int32) if experts.dtype.kind == "u" else experts, -1).astype(jnp.int32)


def exchange(on_device: OnDevice, operands: Operands, devices: Devices) -> Shares:
    """Computes on tokens [t, d] that are split over the same axes as the experts. Their results are in float32."""
    operands = operands._replace(experts=_as_int32(operands.experts))
    (tokens, k), count = operands.experts.shape, devices.count()
    routes, slots = _Routes.of(operands.experts, operands.w_out.shape[0], count), _slots(tokens, k, count)

    def round_(number: jax.Array | int, operands: Operands) -> Shares:
        slot_of_copy, capacity = routes.slots_in(number, slots, count), _capacity(tokens, k, count)
        return _round(lambda received: on_device(received, capacity), operands, slot_of_copy, slots, devices)

    total = round_(0, operands)
    if slots == tokens:
        return total
    last = devices.largest(routes.ranks.max() // slots)

    def further_rounds(total: Shares, operands: Operands) -> Shares:
        @jax.checkpoint
        def step(total: Shares, number: jax.Array) -> tuple[Shares, None]:
            def with_round() -> Shares:
                return jax.tree.map(operator.add, total, round_(number, operands))

            return lax.cond(number <= last, with_round, lambda: total), None

        return lax.scan(step, total, jnp.arange(1, -(-tokens // slots)))[0]

    # The checkpoints keep a gradient from saving anything for rounds that may never run.
    if_needed = jax.checkpoint(lambda *args: lax.cond(last > 0, further_rounds, lambda total, _: total, *args))
    return if_needed(total, operands)
