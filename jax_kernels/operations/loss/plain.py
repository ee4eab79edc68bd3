"""The plain version of the loss's two terms, on a flat call. It is also their specification.

It holds the logits of one block of tokens at a time. Each product goes over the table in blocks too, since it may
widen its operands, and since its share of the table's gradient is a further array until it is added.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_kernels.kernels.loss.planning.arguments import LOWEST
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.loss import flat, terms
from jax_kernels.operations.loss.definition import Operands, Options, table_rows
from jax_kernels.operations.loss.terms import Terms
from jax_kernels.operations.matmul import definition as matmul
from jax_kernels.operations.matmul.plain import bare_product
from jax_kernels.runtime.shapes import Extent, Tensor

# These count entries. torch keeps up to six float32 arrays of a block's logits at once.
BLOCK_OF_LOGITS, BLOCK_OF_TABLE = 1 << 26, 1 << 24


def _fitting(entries: int, *sizes: Extent) -> int:
    """How many arrays of these sizes fit in a number of entries. A symbolic size counts as 1."""
    return max(1, entries // max(1, math.prod(size for size in sizes if isinstance(size, int))))


def over_tokens(xp: Backend, x: Operands, options: Options, step: flat.TokenStep) -> tuple[Results, Tensor]:
    """Runs a step on each block of tokens, in which those that are ignored are zero."""
    (batch, _, d), n = x.x.shape, table_rows(x, options)

    def on_block(block: Operands, carried: Tensor) -> tuple[Results, Tensor]:
        return step(block._replace(x=terms.without_ignored(xp, block.labels, block.x)), carried)

    return flat.over_tokens(xp, x, min(_fitting(BLOCK_OF_LOGITS, batch, width) for width in (n, d)), on_block)


def over_table(
    xp: Backend, x: Tensor, table: Tensor, options: Options, step: Callable[..., tuple[Results, Any]], carried: Any
) -> tuple[Results, Any]:
    """Runs a step on each block of the table's rows, and joins its results along their last axis.

    The step takes a block's start, the block, and the value that is carried.
    """
    axis = 2 if options.transpose_table else 1
    n = table.shape[axis]

    def on_block(start: Tensor, size: Extent, carried: Any) -> tuple[Results, Any]:
        return step(start, table if size is n else xp.window(table, {axis: (start, size)}), carried)

    if not isinstance(n, int):
        return on_block(0, n, carried)
    return flat.in_blocks(xp, n, _fitting(BLOCK_OF_TABLE, x.shape[0], x.shape[2]), 2, on_block, carried)


def product_options(options: Options) -> matmul.Options:
    """The options of the product that gives the logits."""
    return matmul.Options("float32", transpose_b=not options.transpose_table, precision=options.precision)


def uncapped_logits(xp: Backend, x: Tensor, table: Tensor, options: Options) -> Tensor:
    def step(start: Tensor, block: Tensor, carried: None) -> tuple[Results, None]:
        return [xp.cast(bare_product(xp, x, block, product_options(options)), "float32")], None

    return over_table(xp, x, table, options, step, None)[0][0]


class Softmax(NamedTuple):
    logits: Tensor
    is_label: Tensor
    exp_logits: Tensor  # shifted by the largest, and with zero for the label
    exp_sum: Tensor  # their sum, or 1 where that is zero
    terms: Terms


def softmax(xp: Backend, x: Operands, options: Options) -> Softmax:
    logits = terms.capped(xp, uncapped_logits(xp, x.x, x.table, options), options.soft_cap)
    n, labels = logits.shape[2], x.labels[..., None]
    is_label = xp.arange(n)[None, None] == labels
    label_logit = xp.where(labels < n, xp.take(logits, xp.cast(labels.clip(0, n - 1), "int64"), 2), 0)
    without_label = xp.where(is_label, -math.inf, logits)
    shift = xp.largest(without_label, [2]).clip(LOWEST)
    exp_logits = xp.exp(without_label - shift)
    exp_sum = exp_logits.sum(2)
    both_terms = terms.from_exp_sum(xp, x.labels, shift[..., 0], exp_sum, label_logit[..., 0])
    return Softmax(logits, is_label, exp_logits, terms.nonzero(xp, exp_sum), both_terms)


def forward(xp: Backend, x: Operands, options: Options) -> dict[str, Tensor]:
    found, _ = over_tokens(xp, x, options, lambda block, _: (list(softmax(xp, block, options).terms), None))
    return Terms(*found)._asdict()
