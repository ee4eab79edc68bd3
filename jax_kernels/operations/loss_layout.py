"""What the operations of linear_cross_entropy share: their operands and axes, and how a call is cut into blocks.

A flat call has one batch axis, and one axis of tokens. Batch axes along which nothing but the tokens differ join the
latter. The table's batch axis may have size 1.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from jax_kernels.operations.operation import Operation, Results, present, varying
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Tensor, is_empty, is_one

Carried = TypeVar("Carried")
Found = dict[str, Tensor]  # "others" and "picked" (loss_terms.py), and the gradients of "x" and "table", in float32
TABLES = ("table", "table_dot")


class Operands(NamedTuple):
    x: Tensor
    table: Tensor
    labels: Tensor  # In an operation they are int32: -1 for a token that is ignored, and n for none of these rows.
    weights: Tensor = None


class Moving(NamedTuple):
    """The operands, their first result, and those of their tangents that are not zero."""

    x: Tensor
    table: Tensor
    labels: Tensor
    others: Tensor
    x_dot: Tensor = None
    table_dot: Tensor = None


class Pulled(NamedTuple):
    """The operands, their first result, and the cotangents of both results."""

    x: Tensor
    table: Tensor
    labels: Tensor
    others: Tensor
    of_others: Tensor
    of_picked: Tensor


class Options(NamedTuple):
    token_axes: int  # how many there are
    soft_cap: float | None = None
    z_loss: float = 0.0
    transpose_table: bool = False
    precision: Any = None  # JAX's
    reduction: str = "none"
    wanted: str = ""  # the operands to give gradients for, with a space between
    is_part: bool = False  # whether `Pulled.others` also covers rows of the table that other devices have


def tokens(options: Options) -> list[str]:
    return [f"m{i}" for i in range(options.token_axes)]


def token_sum(x: Tensor, options: Options) -> Tensor:
    return x.sum(tuple(range(-options.token_axes, 0))) if options.token_axes else x


def axes(x: Any, options: Options, results: Sequence[str]) -> str:
    """A result is named as in `Found`, or is "total". A gradient that is not wanted is empty."""
    each = " ".join(tokens(options))
    own = dict.fromkeys(("x", "x_dot"), f"{each} d") | dict.fromkeys(TABLES, "n d") | {"total": ""}
    operands = ", ".join(f"{name}: {own.get(name, each)}" for name in x._fields)
    unwanted = {"x", "table"} - set(options.wanted.split())
    return f"{operands} -> {', '.join('0' if name in unwanted else own.get(name, each) for name in results)}"


def rows(x: Any, options: Options) -> Extent:
    """Of the table."""
    return x.table.shape[-1 if options.transpose_table else -2]


def tables(x: Any) -> list[Tensor]:
    return [each for name, each in present(x).items() if name in TABLES]


class Folding(NamedTuple):
    tokens: tuple[Extent, ...]  # their shape, with the batch axes
    rank: int  # of the batch
    kept: int  # how many of its axes stay the batch

    @classmethod
    def of(cls, operation: Operation, x: Any, options: Options) -> Self:
        found = operation.labels(x, options)
        rank = len(found.batch)
        kept = rank if "table" in options.wanted.split() else varying(tables(x), rank)
        return cls(tuple(found.sizes[label] for label in found.operands["labels"]), rank, kept)

    @property
    def shape(self) -> tuple[Extent, Extent]:
        """Of the flat labels."""
        return math.prod(self.tokens[: self.kept]), math.prod(self.tokens[self.kept :])

    def members(self, table: Tensor) -> Extent:
        return 1 if all(map(is_one, table.shape[: self.rank])) else self.shape[0]

    def flat(self, xp: Backend, name: str, x: Tensor) -> Tensor:
        if name not in TABLES:
            rest = x.shape[len(self.tokens) :]
            return xp.broadcast(x, (*self.tokens, *rest)).reshape(*self.shape, *rest)
        if not is_one(members := self.members(x)):
            x = xp.broadcast(x, (*self.tokens[: self.kept], *x.shape[self.kept :]))
        return x.reshape(members, *x.shape[-2:])


def on_flat_call(
    operation: Operation, compute: Callable[[Backend, Any, Options], Found], xp: Backend, x: Any, options: Options
) -> Found:
    """Everything in `Found`, in its shape. `compute` takes flat operands, and leaves out what is not wanted."""
    x = operation.aligned(xp, x, options)
    folding, wanted = Folding.of(operation, x, options), options.wanted.split()
    batch, d = folding.tokens[: folding.rank], x.x.shape[-1]
    shapes = {"x": (*folding.tokens, d), "table": (*batch, rows(x, options), d)}
    shapes = {name: shape if name in wanted else (*batch, 0) for name, shape in shapes.items()}
    shapes |= dict.fromkeys(("others", "picked"), folding.tokens)
    found: Found = {}
    if not is_empty(folding.tokens):
        flat = x._replace(**{name: folding.flat(xp, name, each) for name, each in present(x).items()})
        found = compute(xp, flat, options)
    return {
        name: found[name].reshape(shape) if name in found else xp.zeros(shape, "float32")
        for name, shape in shapes.items()
    }


def last_block(xp: Backend, length: Extent, size: Extent) -> Extent:
    return xp.smaller(length, (length - 1) % size + 1)


def in_blocks(
    xp: Backend,
    length: Extent,
    size: Extent,
    axis: int,
    step: Callable[[Tensor, Extent, Carried], tuple[Results, Carried]],
    carried: Carried,
) -> tuple[Results, Carried]:
    """Each block's results, joined along an axis. `step` takes a block's start and size, and what is carried.

    The last block may be short. It goes first, outside the loop, so what is carried may begin as None.
    """
    if isinstance(length, int) and length <= size:
        return step(0, length, carried)
    last = last_block(xp, length, size)
    ends, carried = step(length - last, last, carried)
    joined = [xp.zeros((*x.shape[:axis], length, *x.shape[axis + 1 :]), dtypes.of(x)) for x in ends]

    def with_blocks(wholes: Results, blocks: Results, start: Tensor) -> Results:
        return [xp.with_block(whole, block, start, axis) for whole, block in zip(wholes, blocks, strict=True)]

    def next_block(number: Tensor, state: tuple[Results, Carried]) -> tuple[Results, Carried]:
        blocks, carried = step(number * size, xp.smaller(length, size), state[1])
        return with_blocks(state[0], blocks, number * size), carried

    return xp.loop(0, (length - 1) // size, next_block, (with_blocks(joined, ends, length - last), carried))


def over_tokens(
    xp: Backend, x: Any, size: int, step: Callable[[Any, Tensor], tuple[Results, Tensor]]
) -> tuple[Results, Tensor]:
    """The same for flat operands. `step` takes those of a block, and the table's gradient so far, or None."""
    length = x.labels.shape[1]

    def on_block(start: Tensor, count: Extent, carried: Tensor) -> tuple[Results, Tensor]:
        own = {name: each for name, each in present(x).items() if name not in TABLES and count is not length}
        return step(x._replace(**{name: xp.window(each, {1: (start, count)}) for name, each in own.items()}), carried)

    return in_blocks(xp, length, size, 1, on_block, None)
