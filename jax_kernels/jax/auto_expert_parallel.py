"""`moe` with its tokens and its experts split over the same axes, in a program that XLA partitions automatically.

The split is known only once JAX has differentiated the program. So the forward pass and the VJP each make their own
exchange (exchange.py), and the VJP computes the pre-activations again on the device that holds their expert. Any other
axes are left to the operation's own `merge`.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jax_kernels.jax import meshes, partitioning
from jax_kernels.jax.backend import ArrayBackend
from jax_kernels.jax.collectives import Split
from jax_kernels.jax.exchange import OF_TOKENS, Devices, Shares, exchange, of_experts, sends_tokens
from jax_kernels.jax.meshes import Shard
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, present
from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.moe.definition import DERIVATIVE, FORWARD, MOE, PRE_ACTIVATIONS
from jax_kernels.operations.quantized.operation import QUANTIZED_OPERATIONS, QuantizedOperation


def _base(operation: Operation) -> Operation:
    return operation.base if isinstance(operation, QuantizedOperation) else operation


def _without_residuals(operands: Operands) -> Operands:
    return operands._replace(**{name: None for name in PRE_ACTIVATIONS if name in operands._fields})


def _choose_splits(
    operation: Operation,
    operands: Operands,
    options: Options,
    operand_splits: Mapping[str, Sequence[Split]],
    mesh: AbstractMesh,
    preferred: Collection[str],
) -> dict[str, Split]:
    """Lets the experts of `moe` stay split over axes that the tokens have taken, if those are fewer bytes to send."""
    splits = meshes.choose_splits(operation, operands, options, operand_splits, mesh, preferred)
    if _base(operation) not in (MOE, FORWARD, DERIVATIVE.vjp) or options.capacity:
        return splits
    labels, axes, layer = operation.labels(operands, options), operand_splits["w_out"][-3], _without_residuals(operands)
    of_tokens = {axis for label in labels.operands["x"] for axis in splits.get(label, ())}
    token_shards, devices = (math.prod(mesh.shape[axis] for axis in each) for each in (of_tokens, axes))
    # Under vmap, the members of a batch may have their own experts, or their own gradients of those.
    batches = [x.shape[: len(labels.batch)] for x in of_experts(layer).values()]
    if _base(operation) is DERIVATIVE.vjp:
        batches.append(tuple(labels.sizes[label] for label in labels.batch))
    if devices == 1 or not of_tokens.issuperset(axes) or any(math.prod(shape) != 1 for shape in batches):
        return splits
    if labels.sizes["e"] % devices or any(x.size == 0 for x in present(layer).values()):
        return splits
    return splits | {"e": axes} if sends_tokens(layer, token_shards, devices, devices) else splits


@dataclasses.dataclass(frozen=True)
class _ExchangingBackend(ArrayBackend):
    """The backend whose `call` computes `moe`, its forward pass or its VJP, with the experts along all of `axes`."""

    xp: Backend
    axes: Split

    def _call_as(self, wanted: Operation, like: Operation, operands: Operands, options: Options) -> Results:
        """Calls an operation, or its quantised variant if `like` is one, on those operands and options that it has."""
        wanted = QUANTIZED_OPERATIONS[wanted.name] if isinstance(like, QuantizedOperation) else wanted
        own_operands = wanted.operands(*(getattr(operands, name) for name in wanted.operands._fields))
        own_options = wanted.options(*(getattr(options, name) for name in wanted.options._fields))
        return self.xp.call(wanted, own_operands, own_options)

    def _out(self, operation: Operation, layer: Operands, options: Options) -> Results:
        def on_device(received: Operands, capacity: int | None) -> Shares:
            own = options._replace(out_dtype=received.x.dtype.name, capacity=capacity)
            return Shares(list(self._call_as(MOE, operation, received, own)), [])

        return exchange(on_device, layer, Devices(self.axes)).of_tokens

    def _pre_activations(self, operation: Operation, layer: Operands, options: Options) -> Results:
        """XLA drops this exchange unless forward mode, or a VJP that it has split in another way, reads them."""

        def on_device(received: Operands, _: int | None) -> Shares:
            is_local = (received.experts >= 0) & (received.experts < received.w_out.shape[0])
            found = (jnp.where(is_local[..., None], x, 0) for x in self.xp.call(operation, received, options)[1:])
            return Shares([x.reshape(len(x), -1) for x in found], [])

        return exchange(on_device, layer, Devices(self.axes)).of_tokens

    def _gradients(self, operation: Operation, layer: Operands, options: Options) -> Results:
        of_tokens = [name for name in options.wanted if name in OF_TOKENS]
        of_matrices = [name for name in options.wanted if name not in OF_TOKENS]

        def on_device(received: Operands, capacity: int | None) -> Shares:
            own = options._replace(summed=0, capacity=capacity)
            _, gate, up = self._call_as(FORWARD, operation, received, own)
            saved = received._replace(gate_value=gate, up_value=up if up.size else None)
            found = dict(zip(DERIVATIVE.differentiable, self.xp.call(operation, saved, own), strict=True))
            return Shares([found[name] for name in of_tokens], [found[name] for name in of_matrices])

        shares = exchange(
            on_device, layer._replace(out_cotangent=layer.out_cotangent.astype(layer.x.dtype)), Devices(self.axes)
        )
        gradients = dict(zip([*of_tokens, *of_matrices], [*shares.of_tokens, *shares.of_experts], strict=True))
        return [gradients.get(name, jnp.zeros(0)) for name in DERIVATIVE.differentiable]

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        axes = operation.labels(operands, options)
        tokens = [axes.sizes[label] for label in axes.operands["x"][:-1]]

        def flat(name: str, x: jax.Array) -> jax.Array:
            if name in OF_TOKENS:
                return jnp.broadcast_to(x, (*tokens, x.shape[-1])).reshape(-1, x.shape[-1])
            return x.reshape(x.shape[len(axes.batch) :])

        layer = _without_residuals(operands)
        layer = layer._replace(**{name: flat(name, x) for name, x in present(layer).items()})
        if _base(operation) is DERIVATIVE.vjp:
            found = self._gradients(operation, layer, options)
        elif _base(operation) is FORWARD:
            found = [*self._out(operation, layer, options), *self._pre_activations(operation, layer, options)]
        else:
            found = self._out(operation, layer, options)
        types = operation.result_types(operands, options)
        return [x.astype(like.dtype).reshape(like.shape) for x, like in zip(found, types, strict=True)]


def _on_part(rules: Rules, xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Computes one device's part of the results, with an exchange if the experts share mesh axes with the tokens."""
    axes = shard.splits.get("e", ())
    if not any(set(axes) & set(split) for label, split in shard.splits.items() if label != "e"):
        return rules.on_part(xp, shard, part, options)
    others = {label: tuple(axis for axis in split if axis not in axes) for label, split in shard.splits.items()}
    return rules.on_part(_ExchangingBackend(xp, axes), Shard(others), part, options)


# The VJP computes its own pre-activations, so nothing reads those of the forward pass.
STRATEGY = partitioning.Strategy(_choose_splits, _on_part, unread_results=PRE_ACTIVATIONS)
