"""How a call of moe, or of an operation of its derivative, becomes one flat layer.

All leading axes of the tokens become one. Where the matrices vary along batch axes, each member of the batch gets
experts of its own, so that a batch is still one layer. A flat layer has x [tokens, d], experts and weights [tokens, k],
matrices and biases with one leading axis, and pre-activations [tokens * k, n] or [slots, n].
"""

import math
from typing import NamedTuple

from jax_kernels.operations.core.arrays import varying_rank
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import primal_name
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results, Step, present
from jax_kernels.operations.moe.definition import DERIVATIVE, PRE_ACTIVATIONS
from jax_kernels.operations.moe.passes import FlatStep, Pass, Passes
from jax_kernels.runtime.shapes import Extent, Tensor, is_empty, is_one


def of_experts(x: Operands) -> dict[str, Tensor]:
    """The matrices and the biases among the operands, with their tangents."""
    return {name: each for name, each in present(x).items() if primal_name(name) in DERIVATIVE.weights}


class Flattening(NamedTuple):
    tokens: tuple[Extent, ...]  # the shape of the tokens, with the batch axes
    members: tuple[Extent, ...]  # the batch axes along which there are other experts, and then ones

    @classmethod
    def of(cls, operation: Operation, x: Operands, options: Options) -> "Flattening":
        """Each member of a VJP's batch gets its own gradients of the matrices, and so needs experts of its own."""
        axes = operation.labels(x, options)
        tokens, rank = tuple(axes.sizes[label] for label in axes.operands["x"][:-1]), len(axes.batch)
        wants_experts = operation is DERIVATIVE.vjp and any(name in DERIVATIVE.weights for name in options.wanted)
        kept = rank if wants_experts else varying_rank(of_experts(x).values(), rank)
        return cls(tokens, (*tokens[:kept], *[1] * (rank - kept)))

    def _flat_array(self, xp: Backend, name: str, x: Tensor, has_slots: bool) -> Tensor:
        is_of_experts = primal_name(name) in DERIVATIVE.weights
        leading = self.members if is_of_experts else self.tokens
        if has_slots and name.startswith(PRE_ACTIVATIONS):
            leading = leading[:-1]
        rest = tuple(x.shape[len(leading) :])
        whole = x if tuple(x.shape) == (*leading, *rest) else xp.broadcast(x, (*leading, *rest))
        if is_of_experts or name.startswith(PRE_ACTIVATIONS):
            return whole.reshape(math.prod(leading) * rest[0], *rest[1:])
        return whole.reshape(math.prod(leading), *rest)

    def apply(self, xp: Backend, x: Operands, options: Options) -> Operands:
        if not all(map(is_one, self.members)):
            count, ones = x.w_out.shape[-3], [1] * (len(self.tokens) + 1 - len(self.members))
            first = xp.arange(math.prod(self.members)).reshape(*self.members, *ones) * count
            x = x._replace(experts=xp.where((x.experts >= 0) & (x.experts < count), x.experts + first, -1))
        has_slots = bool(options.capacity)
        return x._replace(**{name: self._flat_array(xp, name, each, has_slots) for name, each in present(x).items()})


def _in_passes(passes: Passes, x: Operands, options: Options, compute: FlatStep, forward: FlatStep | None) -> Results:
    xp = passes.xp
    first = compute(xp, x, options, passes.part(0))
    if forward is None:
        return [*passes.with_further(first[:1], lambda part: compute(xp, x, options, part)[:1]), *first[1:]]

    def with_own_pre_activations(part: Pass) -> Results:
        _, *found = forward(xp, DERIVATIVE.primal_operands(x), DERIVATIVE.primal_options(options), part)
        of_first_pass = {name: None for name in x._fields if name.startswith(PRE_ACTIVATIONS)}
        return compute(xp, x._replace(**of_first_pass | dict(zip(PRE_ACTIVATIONS, found, strict=True))), options, part)

    return passes.with_further(first, with_own_pre_activations)


def on_flat_layer(operation: Operation, compute: FlatStep, forward: FlatStep | None = None) -> Step:
    """Computes an operation by a function of flat operands. A derivative also needs the `forward` with residuals."""

    def on_flat(xp: Backend, x: Operands, options: Options) -> Results:
        flattening = Flattening.of(operation, x, options)
        layer = flattening.apply(xp, x, options)
        if not options.capacity:
            return compute(xp, layer, options, None)
        passes = Passes.of(xp, layer, math.prod(flattening.tokens[:-1]), options.capacity)
        return _in_passes(passes, layer, options, compute, forward)

    def step(xp: Backend, x: Operands, options: Options) -> Results:
        types = operation.result_types(x, options)
        if is_empty(*(each.shape for each in present(x).values())):
            found: Results = [None] * len(types)
        else:
            found = on_flat(xp, x, options)
        return [
            xp.zeros(like.shape, like.dtype) if out is None else xp.cast(out, like.dtype).reshape(like.shape)
            for out, like in zip(found, types, strict=True)
        ]

    return step
