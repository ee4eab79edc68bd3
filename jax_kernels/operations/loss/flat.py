"""How a call of one of the loss's operations becomes a flat call, and how that is cut into blocks.

A flat call has one batch axis, and one axis of tokens. Batch axes along which nothing but the tokens differ join the
latter. The batch axis of the table or of the bias may have size 1.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from jax_kernels.operations.core.arrays import varying_rank
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.derivatives import primal_name
from jax_kernels.operations.core.operation import Names, Operands, Operation, Options, Results, Step, present
from jax_kernels.operations.loss import terms
from jax_kernels.operations.loss.definition import (
    DERIVATIVE,
    KEPT,
    TOTAL_WITH_GRADIENTS,
    given_results,
    losses,
    slopes,
    token_sum,
)
from jax_kernels.operations.loss.terms import Terms
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Shape, Tensor, is_empty, is_one

Named = dict[str, Tensor]
# From a flat call, it gives the results that are not empty, by their names. Gradients are in float32.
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
        return terms.zero_if_ignored(xp, x.labels, slopes(xp, found, x.weights, options))
    given = Terms.among(present(x), "_cotangent")
    if options.is_table_split:
        # The residuals cover all devices' logits, and this device's have only a share of that probability.
        share, of_entropy = xp.exp(found.lse_without_label - x.lse_without_label), given.entropy_without_label
        given = given._replace(
            lse_without_label=given.lse_without_label * share,
            entropy_without_label=None if of_entropy is None else of_entropy * share,
        )
    return terms.zero_if_ignored(xp, x.labels, given)


def is_shared(name: str) -> bool:
    """Whether an operand belongs to the table's rows, and not to the tokens."""
    return primal_name(name) in DERIVATIVE.weights


class Flattening(NamedTuple):
    tokens: tuple[Extent, ...]  # the shape of the tokens, with the batch axes
    rank: int  # the number of batch axes
    kept: int  # how many of those stay in the batch, while the others join the tokens

    @classmethod
    def of(cls, operation: Operation, x: Operands, options: Options) -> Self:
        axes = operation.labels(x, options)
        rank, shared = len(axes.batch), [each for name, each in present(x).items() if is_shared(name)]
        kept = rank if any(map(is_shared, wanted_gradients(options))) else varying_rank(shared, rank)
        return cls(tuple(axes.sizes[label] for label in axes.operands["labels"]), rank, kept)

    @property
    def shape(self) -> tuple[Extent, Extent]:
        """The shape of the flat labels."""
        return math.prod(self.tokens[: self.kept]), math.prod(self.tokens[self.kept :])

    def _flat_array(self, xp: Backend, name: str, x: Tensor) -> Tensor:
        if not is_shared(name):
            rest = x.shape[len(self.tokens) :]
            return xp.broadcast(x, (*self.tokens, *rest)).reshape(*self.shape, *rest)
        if all(map(is_one, x.shape[: self.rank])):
            return x.reshape(1, *x.shape[self.rank :])
        broadcast = xp.broadcast(x, (*self.tokens[: self.kept], *x.shape[self.kept :]))
        return broadcast.reshape(self.shape[0], *x.shape[self.rank :])

    def apply(self, xp: Backend, x: Operands) -> Operands:
        """Kept exponentials that several cotangents share are dropped, and not copied for each."""
        if (kept_terms := getattr(x, "kept_terms", None)) is not None and tuple(kept_terms.shape[:-1]) != self.tokens:
            x = x._replace(**dict.fromkeys(KEPT))
        return x._replace(**{name: self._flat_array(xp, name, each) for name, each in present(x).items()})


def sum_of_losses(xp: Backend, found: Terms, weights: Tensor, options: Options) -> dict[str, Tensor]:
    """The first two results of TOTAL_WITH_GRADIENTS."""
    by_token = losses(xp, found, options)
    return {"total": token_sum(by_token * weights, options), "losses": by_token}


def on_flat_call(operation: Operation, compute: FlatFunction) -> Step:
    """Computes an operation by a function of a flat call."""

    def step(xp: Backend, x: Operands, options: Options) -> Results:
        flattening, found = Flattening.of(operation, x, options), {}
        if not is_empty(flattening.tokens):
            found = dict(compute(xp, flattening.apply(xp, x), options))

        def result(name: str, shape: Shape, dtype: str = "float32") -> Tensor:
            return found[name].reshape(shape) if name in found else xp.zeros(shape, dtype)

        if operation is TOTAL_WITH_GRADIENTS:
            by_token = Terms.among({name: result(name, flattening.tokens) for name in given_results(options)})
            found |= sum_of_losses(xp, by_token, x.weights, options)
        types = operation.result_types(x, options)
        return [result(name, like.shape, like.dtype) for name, like in zip(operation.results, types, strict=True)]

    return step


def in_blocks(
    xp: Backend,
    length: Extent,
    size: Extent,
    axis: int,
    step: Callable[[Tensor, Extent, Named], tuple[Named, Named]],
    sums: Named,
) -> tuple[Named, Named]:
    """Joins each block's results along an axis. `step` takes a block's start and size, and some sums that it adds to.

    The last block may be short. It goes first, outside the loop, so its step may begin further sums.
    """
    if isinstance(length, int) and length <= size:
        return step(0, length, sums)
    last = xp.smaller(length, (length - 1) % size + 1)
    ends, sums = step(length - last, last, sums)
    joined = {name: xp.zeros((*x.shape[:axis], length, *x.shape[axis + 1 :]), dtypes.of(x)) for name, x in ends.items()}

    def with_blocks(wholes: Named, blocks: Named, start: Tensor) -> Named:
        return {name: xp.with_block(whole, blocks[name], start, axis) for name, whole in wholes.items()}

    def next_block(number: Tensor, state: tuple[Named, Named]) -> tuple[Named, Named]:
        blocks, sums = step(number * size, xp.smaller(length, size), state[1])
        return with_blocks(state[0], blocks, number * size), sums

    return xp.loop(0, (length - 1) // size, next_block, (with_blocks(joined, ends, length - last), sums))


# From a block of tokens and the sums over the blocks before it, it gives the block's results and the new sums.
TokenStep = Callable[[Operands, Named], tuple[Named, Named]]


def over_tokens(xp: Backend, x: Operands, size: int, step: TokenStep) -> Named:
    """Runs a step on each block of a flat call's tokens, and gives their results and the sums. Those begin as none."""
    length = x.labels.shape[1]

    def on_block(start: Tensor, count: Extent, sums: Named) -> tuple[Named, Named]:
        cut = {name: each for name, each in present(x).items() if not is_shared(name) and count is not length}
        return step(x._replace(**{name: xp.window(each, {1: (start, count)}) for name, each in cut.items()}), sums)

    by_token, sums = in_blocks(xp, length, size, 1, on_block, {})
    return by_token | sums
