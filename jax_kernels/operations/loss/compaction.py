"""Puts a flat call's tokens that are not ignored first, on the device, so that the kernels can skip the rest.

The blocks' shapes stay as they are, and the kernels read how many of a block's tokens count. So a captured graph
replays with other labels.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax_kernels.kernels.loss.planning.arguments import COUNT_UNIT
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, present
from jax_kernels.operations.loss import flat
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor, is_one

# Fewer tokens than this are not worth the further launches, since they take little longer than reading the table.
MIN_TOKENS = 512


class Block(NamedTuple):
    x: Operands
    count: Tensor  # int32 [1], or None if all of its tokens count


# From a block and the sums over the blocks before it, it gives the block's results and the new sums.
BlockStep = Callable[[Block, flat.Named], tuple[flat.Named, flat.Named]]


def applies(x: Operands) -> bool:
    batch, m = x.labels.shape
    return is_one(batch) and (not isinstance(m, int) or m >= MIN_TOKENS)


def positions(xp: Backend, x: Operands) -> Tensor:
    """Each token's place, [m], once those that count come first. Both kinds keep their order."""
    counts = xp.cast(x.labels[0] >= 0, "int64").cumsum(0)
    return xp.where(x.labels[0] >= 0, counts - 1, counts[-1] + xp.cast(xp.arange(x.labels.shape[1]), "int64") - counts)


def inverse(xp: Backend, places: Tensor) -> Tensor:
    """The token in each place."""
    return xp.put(places * 0, places, xp.cast(xp.arange(places.shape[0]), "int64"), 0)


def _along_tokens(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.reshape(1, tokens.shape[0], *[1] * (len(like.shape) - 2))


def take_tokens(xp: Backend, by_token: Tensor, tokens: Tensor) -> Tensor:
    return xp.take(by_token, _along_tokens(tokens, by_token), 1)


def block_of(xp: Backend, x: Operands, tokens: Tensor) -> Block:
    """The block of some tokens, of which those that count come first."""
    by_token = {name: each for name, each in present(x).items() if not flat.is_shared(name)}
    block = x._replace(**{name: take_tokens(xp, each, tokens) for name, each in by_token.items()})
    units = (xp.cast(block.labels >= 0, "int32").sum(1) + (COUNT_UNIT - 1)) // COUNT_UNIT
    return Block(block, xp.cast((units * COUNT_UNIT).clip(0, tokens.shape[0]), "int32"))


def over_tokens(xp: Backend, x: Operands, size: int, step: BlockStep, sums: flat.Named) -> flat.Named:
    """Runs a step on each block of tokens, with the ignored ones last, and gives the results and the final sums.

    It has a loop of its own, which scatters each block's results into place. `flat.over_tokens` would join them in
    the blocks' order, and then need a gather to undo that.
    """
    if not applies(x):
        assert not sums
        return flat.over_tokens(xp, x, size, lambda block, sums: step(Block(block, None), sums))
    length, tokens = x.labels.shape[1], inverse(xp, positions(xp, x))
    first_size = xp.smaller(length, (length - 1) % size + 1)

    def with_block(
        start: Tensor, count: Extent, by_token: flat.Named, sums: flat.Named
    ) -> tuple[flat.Named, flat.Named]:
        own = xp.block(tokens, start, count, 0)
        found, sums = step(block_of(xp, x, own), sums)
        by_token = by_token or {
            name: xp.zeros((1, length, *each.shape[2:]), dtypes.of(each)) for name, each in found.items()
        }
        filled = {name: xp.put(whole, _along_tokens(own, whole), found[name], 1) for name, whole in by_token.items()}
        return filled, sums

    def next_block(number: Tensor, state: tuple[flat.Named, flat.Named]) -> tuple[flat.Named, flat.Named]:
        return with_block(first_size + number * size, xp.smaller(length, size), *state)

    by_token, sums = with_block(0, first_size, {}, sums)
    if not isinstance(length, int) or length > size:
        by_token, sums = xp.loop(0, (length - 1) // size, next_block, (by_token, sums))
    return by_token | sums
