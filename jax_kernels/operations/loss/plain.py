"""The plain version of the loss's terms, on a flat call. It is also their specification.

It holds the logits of one block of tokens at a time. A product goes over the table in blocks too where it would widen
its operands, or where its share of the table's gradient is a further array until it is added. A quantised
table's logits come from the quantised product, which has kernels of its own.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax_kernels.kernels.loss.planning.arguments import LOWEST
from jax_kernels.operations.core.arrays import total
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import present
from jax_kernels.operations.loss import flat, terms
from jax_kernels.operations.loss.definition import DERIVATIVE, Operands, Options, table_rows
from jax_kernels.operations.loss.terms import Best, Terms
from jax_kernels.operations.matmul import definition as matmul
from jax_kernels.operations.matmul.plain import bare_product
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor, is_one

# The entries in a block of logits, and in one of the table.
# torch keeps up to six float32 arrays of a block's logits at once, which take 1.6 GB.
BLOCK_OF_LOGITS, BLOCK_OF_TABLE = 1 << 26, 1 << 24
# A product with a block of the table fills an accelerator only if the block is this many times as large.
_ACCELERATOR_TABLE_SCALE = 4
# A block's tokens are a multiple of this where they can be, since cuBLAS computes whole tiles of up to this many rows.
_TOKEN_MULTIPLE = 256


def _fitting(entries: int, *sizes: Extent) -> int:
    """How many arrays of these sizes fit in a number of entries. A symbolic size counts as 1."""
    return max(1, entries // max(1, math.prod(size for size in sizes if isinstance(size, int))))


def _block_of_logits(xp: Backend, x: Operands, options: Options) -> int:
    """How many logits a block has.

    Each block reads the table and adds to its gradient, so an accelerator takes as many as fit the same memory. Fused
    steps need at most half as many arrays. So does a call in bfloat16 that has no tangents and no cap to take apart.
    An entropy and a temperature's derivative need the logarithms too, and so twice as many arrays.
    """
    block = BLOCK_OF_LOGITS // (2 if options.entropy or x.temperature is not None else 1)
    if not xp.is_on_accelerator():
        return block
    is_bfloat16 = dtypes.of(x.x) == dtypes.of(x.table) == "bfloat16"
    is_lean = is_bfloat16 and not options.soft_cap and not isinstance(x, DERIVATIVE.jvp.operands)
    return block * (2 if xp.conventions.fuses_steps else 1) * (2 if is_lean else 1)


def over_tokens(xp: Backend, x: Operands, options: Options, step: flat.TokenStep) -> flat.Named:
    """Runs a step on each block of tokens, in which those that are ignored are zero."""
    (batch, _, d), n = x.x.shape, table_rows(x, options)

    def on_block(block: Operands, sums: flat.Named) -> tuple[flat.Named, flat.Named]:
        return step(block._replace(x=terms.without_ignored(xp, block.labels, block.x)), sums)

    size = min(_fitting(_block_of_logits(xp, x, options), batch, width) for width in (n, d))
    return flat.over_tokens(xp, x, size - size % _TOKEN_MULTIPLE or size, on_block)


def over_table(
    xp: Backend,
    x: Tensor,
    table: Tensor,
    options: Options,
    step: Callable[[Tensor, Tensor, flat.Named], tuple[flat.Named, flat.Named]],
    sums: flat.Named,
    *,
    adds_to_table: bool = False,
) -> tuple[flat.Named, flat.Named]:
    """Runs a step on each block of the table's rows, and joins its results along their last axis.

    The step takes a block's start, the block, and some sums. A quantised table's blocks come as float32.
    `adds_to_table` says that the step adds a product to the table's gradient.
    """
    axis = 2 if options.transpose_table else 1
    n, is_quantized = table.shape[axis], isinstance(table, QuantizedLeaves)

    def on_block(start: Tensor, size: Extent, sums: flat.Named) -> tuple[flat.Named, flat.Named]:
        return step(start, table if size is n and not is_quantized else xp.window(table, {axis: (start, size)}), sums)

    is_alike = dtypes.of(x) == dtypes.of(table) and not is_quantized
    is_read_in_place = xp.is_on_accelerator() and is_alike and is_one(x.shape[0])
    # XLA has cuBLAS add a product in place, but float16's product is scaled first.
    is_added_in_place = xp.conventions.fuses_steps and dtypes.of(x) != "float16"
    if not isinstance(n, int) or (is_read_in_place and (is_added_in_place or not adds_to_table)):
        return on_block(0, n, sums)
    entries = BLOCK_OF_TABLE * (_ACCELERATOR_TABLE_SCALE if xp.is_on_accelerator() else 1)
    return flat.in_blocks(xp, n, _fitting(entries, x.shape[0], x.shape[2]), 2, on_block, sums)


def product_options(options: Options) -> matmul.Options:
    """The options of the product that gives the logits."""
    return matmul.Options("float32", transpose_b=not options.transpose_table, precision=options.precision)


def products(xp: Backend, x: Tensor, table: Tensor, options: Options) -> Tensor:
    """The logits before their bias, their cap and their temperature."""

    def product(rows: Tensor) -> Tensor:
        return xp.cast(bare_product(xp, x, rows, product_options(options)), "float32")

    if isinstance(table, QuantizedLeaves):
        return product(table)
    return over_table(xp, x, table, options, lambda start, block, sums: ({"out": product(block)}, sums), {})[0]["out"]


def by_column(xp: Backend, bias: Tensor) -> Tensor:
    """A bias or its tangent in the form that adds to the logits, or None."""
    return None if bias is None else xp.cast(bias, "float32")[:, None]


def at_labels(xp: Backend, by_logit: Tensor, labels: Tensor) -> Tensor:
    """Each token's entry at its label, or 0 where that is outside the table."""
    n = by_logit.shape[2]
    found = xp.take(by_logit, xp.cast(labels.clip(0, n - 1), "int64")[..., None], 2)[..., 0]
    return xp.where((labels >= 0) & (labels < n), found, 0)


class Softmax(NamedTuple):
    cap_slopes: Tensor  # the cap's derivative at each logit, or None if there is no cap
    temperature: Tensor  # each token's temperature, or None
    shift: Tensor  # the largest logit but the label's
    exp_logits: Tensor  # the exponentials of the logits less the shift, with zero for the label's
    exp_sum: Tensor  # their sum, or 1 where that is zero
    terms: Terms
    best: Best

    def through_logits(self, factor: Tensor) -> Tensor:
        """Multiplies a factor by each logit's derivative by its product."""
        factor = factor if self.cap_slopes is None else factor * self.cap_slopes
        return factor if self.temperature is None else factor / self.temperature[..., None]

    def exponents(self, xp: Backend) -> Tensor:
        """The logarithms of `exp_logits`, with zero where those are zero."""
        return xp.log(terms.nonzero(xp, self.exp_logits))


def softmax(xp: Backend, x: Operands, options: Options) -> Softmax:
    logits = total([products(xp, x.x, x.table, options), by_column(xp, x.bias)])
    logits = terms.capped(xp, logits, options.soft_cap)
    cap_slopes = terms.through_cap(logits, 1, options.soft_cap) if options.soft_cap else None
    logits = logits if x.temperature is None else logits / x.temperature[..., None]
    label_logit, best = at_labels(xp, logits, x.labels), Best(None, None)
    mean_logit = logits.sum(2) / logits.shape[2] if options.label_smoothing else None
    if options.argmax:
        best = Best(at_labels(xp, logits, argmax := xp.argmax(logits)), argmax)
    shift, exp_logits, exp_sum = xp.exponentials(xp.put_in_rows(logits, x.labels, -math.inf), LOWEST)
    found = Terms(terms.lse_from_exp_sum(xp, shift, exp_sum), label_logit, mean_logit=mean_logit)
    if options.entropy:
        exponent_sum = (exp_logits * xp.log(terms.nonzero(xp, exp_logits))).sum(2)
        found = found._replace(entropy_without_label=terms.entropy_from_exp_sum(xp, exp_sum, exponent_sum))
    found = terms.zero_if_ignored(xp, x.labels, found)
    return Softmax(cap_slopes, x.temperature, shift, exp_logits, terms.nonzero(xp, exp_sum), found, best)


def forward(xp: Backend, x: Operands, options: Options) -> flat.Named:
    def step(block: Operands, sums: flat.Named) -> tuple[flat.Named, flat.Named]:
        found = softmax(xp, block, options)
        return present(found.terms) | present(found.best), sums

    return over_tokens(xp, x, options, step)
