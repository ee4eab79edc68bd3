"""The plain version of linear_cross_entropy and of its derivatives, on flat operands. It is also their specification.

It holds the logits of one block of tokens at a time. Each product goes over the table in blocks too, since it may
widen its operands, and since its share of the table's gradient is a further array until it is added.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_kernels.kernels.loss.planning.arguments import LOWEST
from jax_kernels.operations import loss_terms, matmul
from jax_kernels.operations.loss_layout import Found, Moving, Operands, Options, Pulled, in_blocks, over_tokens, rows
from jax_kernels.operations.loss_terms import Terms, nonzero, through_cap, without_ignored
from jax_kernels.operations.operation import Results, product_rule, total
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Tensor

# In entries. torch keeps up to six float32 arrays of a block's logits at once.
BLOCK_OF_LOGITS, BLOCK_OF_TABLE = 1 << 26, 1 << 24


def _fitting(entries: int, *sizes: Extent) -> int:
    """How many arrays of these sizes fit. A symbolic size counts as 1."""
    return max(1, entries // max(1, math.prod(size for size in sizes if isinstance(size, int))))


def _over_tokens(
    xp: Backend, x: Any, options: Options, step: Callable[[Any, Tensor], tuple[Results, Tensor]]
) -> tuple[Results, Tensor]:
    (batch, _, d), n = x.x.shape, rows(x, options)
    return over_tokens(xp, x, min(_fitting(BLOCK_OF_LOGITS, batch, width) for width in (n, d)), step)


def _over_table(
    xp: Backend, x: Tensor, table: Tensor, options: Options, step: Callable[..., tuple[Results, Any]], carried: Any
) -> tuple[Results, Any]:
    """`step` takes a block's start, the block, and what is carried. Its results are joined along their last axis."""
    axis = 1 + options.transpose_table
    n = table.shape[axis]

    def on_block(start: Tensor, size: Extent, carried: Any) -> tuple[Results, Any]:
        return step(start, table if size is n else xp.window(table, {axis: (start, size)}), carried)

    if not isinstance(n, int):
        return on_block(0, n, carried)
    return in_blocks(xp, n, _fitting(BLOCK_OF_TABLE, x.shape[0], x.shape[2]), 2, on_block, carried)


def _product(options: Options) -> matmul.Options:
    return matmul.Options("float32", False, not options.transpose_table, None, options.precision)


def _bare_logits(xp: Backend, x: Tensor, table: Tensor, options: Options) -> Tensor:
    def step(start: Tensor, block: Tensor, carried: None) -> tuple[Results, None]:
        return [xp.cast(matmul.bare(xp, x, block, _product(options)), "float32")], None

    return _over_table(xp, x, table, options, step, None)[0][0]


class _Softmax(NamedTuple):
    logits: Tensor
    is_label: Tensor
    masses: Tensor  # with none for the label
    total: Tensor
    terms: Terms


def _softmax(xp: Backend, x: Any, options: Options) -> _Softmax:
    logits = loss_terms.capped(xp, _bare_logits(xp, x.x, x.table, options), options)
    n, labels = logits.shape[2], x.labels[..., None]
    is_label, picked = xp.arange(n)[None, None] == labels, xp.take(logits, xp.cast(labels.clip(0, n - 1), "int64"), 2)
    others = xp.where(is_label, -math.inf, logits)
    shift = xp.largest(others, [2]).clip(LOWEST)
    masses, picked = xp.exp(others - shift), xp.where(labels < n, picked, 0)
    sums = masses.sum(2)
    terms = loss_terms.of_masses(xp, x.labels, shift[..., 0], sums, picked[..., 0])
    return _Softmax(logits, is_label, masses, nonzero(xp, sums), terms)


def _cleaned(xp: Backend, x: Any) -> Any:
    return x._replace(x=without_ignored(xp, x.labels, x.x))


def forward(xp: Backend, x: Operands, options: Options) -> Found:
    found, _ = _over_tokens(xp, x, options, lambda x, _: (list(_softmax(xp, _cleaned(xp, x), options).terms), None))
    return Terms(*found)._asdict()


def tangent(xp: Backend, x: Moving, options: Options) -> Found:
    def step(x: Moving, carried: None) -> tuple[Results, None]:
        x, x_dot = _cleaned(xp, x), without_ignored(xp, x.labels, x.x_dot)
        own = _softmax(xp, x, options)
        dot = product_rule(lambda a, b: _bare_logits(xp, a, b, options), (x.x, x.table), (x_dot, x.table_dot))
        dot = through_cap(own.logits, dot, options)
        return [(own.masses * dot).sum(2) / own.total, xp.where(own.is_label, dot, 0).sum(2)], None

    return Terms(*_over_tokens(xp, x, options, step)[0])._asdict()


def _of_logits(xp: Backend, x: Operands | Pulled, options: Options) -> tuple[Terms, Tensor]:
    own = _softmax(xp, x, options)
    g = loss_terms.cotangents(xp, x, own.terms, options)
    of_capped = xp.where(own.is_label, g.picked[..., None], own.masses * (g.others / own.total)[..., None])
    return own.terms, through_cap(own.logits, of_capped, options)


def gradients(xp: Backend, x: Operands | Pulled, options: Options) -> Found:
    (batch, _, d), wanted, product = x.x.shape, options.wanted.split(), _product(options)

    def step(x: Operands | Pulled, of_table: Tensor) -> tuple[Results, Tensor]:
        x = _cleaned(xp, x)
        terms, of_logits = _of_logits(xp, x, options)

        def with_block(start: Tensor, block: Tensor, sums: Results) -> tuple[Results, Results]:
            (of_x, of_table), size = sums, block.shape[1 + options.transpose_table]
            g = xp.block(of_logits, start, size, 2)
            if "x" in wanted:
                of_x = total([of_x, matmul.gradient_of(xp, "a", g, x.x, block, "float32", product)])
            if "table" in wanted:
                like = xp.broadcast(xp.zeros((), dtypes.of(block)), (batch, size, d))
                share = matmul.gradient_of(xp, "b", g, x.x, like, "float32", product._replace(transpose_b=True))
                of_table = xp.with_block(of_table, xp.block(of_table, start, size, 1) + share, start, 1)
            return [], [of_x, of_table]

        if of_table is None and "table" in wanted:
            of_table = xp.zeros((batch, rows(x, options), d), "float32")
        _, (of_x, of_table) = _over_table(xp, x.x, x.table, options, with_block, [None, of_table])
        return [*terms, of_x] if "x" in wanted else list(terms), of_table

    found, of_table = _over_tokens(xp, x, options, step)
    return dict(zip((*Terms._fields, "x"), found, strict=False)) | ({"table": of_table} if "table" in wanted else {})
