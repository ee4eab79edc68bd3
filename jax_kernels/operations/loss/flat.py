"""How a call of one of the loss's operations becomes a flat call, and how that is cut into blocks.

A flat call has one batch axis, and one axis of tokens. Batch axes along which nothing but the tokens differ join the
latter. The table's batch axis may have size 1.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeVar

from jax_kernels.operations.core.arrays import (
    varying_rank,
)
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import primal_name
from jax_kernels.operations.core.operation import (
    Names,
    Operands,
    Operation,
    Options,
    Results,
    Step,
    present,
)
from jax_kernels.operations.loss import terms
from jax_kernels.operations.loss.definition import DERIVATIVE, TOTAL_WITH_GRADIENTS, token_sum
from jax_kernels.operations.loss.terms import Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Shape, Tensor, is_empty, is_one

Carried = TypeVar("Carried")
# From a flat call, it gives results by their names: both terms, and any wanted gradients in float32.
FlatFunction = Callable[[Backend, Operands, Options], Mapping[str, Tensor]]


def wanted_gradients(options: Options) -> Names:
    """The operands that a call must give gradients for. Only the VJP's options can ask for any."""
    return options.wanted if isinstance(options, DERIVATIVE.vjp.options) else ()


def has_cotangents(x: Operands) -> bool:
    """Whether these are the VJP's operands, and not those of a sum that gives its own gradients."""
    return isinstance(x, DERIVATIVE.vjp.operands)


def term_cotangents(xp: Backend, x: Operands, found: Terms, options: Options) -> Terms:
    """The cotangents of a block's terms, which are either given or those of the weighted sum of the losses."""
    if not has_cotangents(x):
        return terms.zero_if_ignored(xp, x.labels, terms.slopes(xp, found, x.weights, options.z_loss))
    of_lse = x.lse_without_label_cotangent
    if options.is_table_split:
        of_lse = of_lse * xp.exp(found.lse_without_label - x.lse_without_label)
    return terms.zero_if_ignored(xp, x.labels, Terms(of_lse, x.label_logit_cotangent))


def _is_table(name: str) -> bool:
    return primal_name(name) == "table"


class Flattening(NamedTuple):
    tokens: tuple[Extent, ...]  # their shape, with the batch axes
    rank: int  # of the batch
    kept: int  # how many of its axes stay the batch

    @classmethod
    def of(cls, operation: Operation, x: Operands, options: Options) -> Self:
        axes = operation.labels(x, options)
        rank, tables = len(axes.batch), [each for name, each in present(x).items() if _is_table(name)]
        kept = rank if "table" in wanted_gradients(options) else varying_rank(tables, rank)
        return cls(tuple(axes.sizes[label] for label in axes.operands["labels"]), rank, kept)

    @property
    def shape(self) -> tuple[Extent, Extent]:
        """The shape of the flat labels."""
        return math.prod(self.tokens[: self.kept]), math.prod(self.tokens[self.kept :])

    def _flat_array(self, xp: Backend, name: str, x: Tensor) -> Tensor:
        if not _is_table(name):
            rest = x.shape[len(self.tokens) :]
            return xp.broadcast(x, (*self.tokens, *rest)).reshape(*self.shape, *rest)
        if all(map(is_one, x.shape[: self.rank])):
            return x.reshape(1, *x.shape[-2:])
        return xp.broadcast(x, (*self.tokens[: self.kept], *x.shape[self.kept :])).reshape(self.shape[0], *x.shape[-2:])

    def apply(self, xp: Backend, x: Operands) -> Operands:
        return x._replace(**{name: self._flat_array(xp, name, each) for name, each in present(x).items()})


def sum_of_losses(xp: Backend, found: Terms, weights: Tensor, options: Options) -> dict[str, Tensor]:
    """The first two results of TOTAL_WITH_GRADIENTS."""
    losses = terms.losses(xp, found, options.z_loss)
    return {"total": token_sum(losses * weights, options), "losses": losses}


def on_flat_call(operation: Operation, compute: FlatFunction) -> Step:
    """Computes an operation by a function of a flat call."""

    def step(xp: Backend, x: Operands, options: Options) -> Results:
        flattening, found = Flattening.of(operation, x, options), {}
        if not is_empty(flattening.tokens):
            found = dict(compute(xp, flattening.apply(xp, x), options))

        def result(name: str, shape: Shape) -> Tensor:
            return found[name].reshape(shape) if name in found else xp.zeros(shape, "float32")

        if operation is TOTAL_WITH_GRADIENTS:
            both_terms = Terms(*(result(name, flattening.tokens) for name in Terms._fields))
            found |= sum_of_losses(xp, both_terms, x.weights, options)
        types = operation.result_types(x, options)
        return [result(name, like.shape) for name, like in zip(operation.results, types, strict=True)]

    return step


def in_blocks(
    xp: Backend,
    length: Extent,
    size: Extent,
    axis: int,
    step: Callable[[Tensor, Extent, Carried], tuple[Results, Carried]],
    carried: Carried,
) -> tuple[Results, Carried]:
    """Joins each block's results along an axis. `step` takes a block's start and size, and the value that is carried.

    The last block may be short. It goes first, outside the loop, so the carried value may begin as None.
    """
    if isinstance(length, int) and length <= size:
        return step(0, length, carried)
    last = xp.smaller(length, (length - 1) % size + 1)
    ends, carried = step(length - last, last, carried)
    joined = [xp.zeros((*x.shape[:axis], length, *x.shape[axis + 1 :]), dtypes.of(x)) for x in ends]

    def with_blocks(wholes: Results, blocks: Results, start: Tensor) -> Results:
        return [xp.with_block(whole, block, start, axis) for whole, block in zip(wholes, blocks, strict=True)]

    def next_block(number: Tensor, state: tuple[Results, Carried]) -> tuple[Results, Carried]:
        blocks, carried = step(number * size, xp.smaller(length, size), state[1])
        return with_blocks(state[0], blocks, number * size), carried

    return xp.loop(0, (length - 1) // size, next_block, (with_blocks(joined, ends, length - last), carried))


# From a block of tokens and the table's gradient so far, it gives the block's results and that gradient.
TokenStep = Callable[[Operands, Tensor], tuple[Results, Tensor]]


def over_tokens(xp: Backend, x: Operands, size: int, step: TokenStep) -> tuple[Results, Tensor]:
    """Runs a step on each block of a flat call's tokens. The table's gradient begins as None."""
    length = x.labels.shape[1]

    def on_block(start: Tensor, count: Extent, carried: Tensor) -> tuple[Results, Tensor]:
        cut = {name: each for name, each in present(x).items() if not _is_table(name) and count is not length}
        return step(x._replace(**{name: xp.window(each, {1: (start, count)}) for name, each in cut.items()}), carried)

    return in_blocks(xp, length, size, 1, on_block, None)
