"""The loop of the plain versions of both searches, which score a block of queries against a block of rows at a time."""

import functools
import math
from collections.abc import Callable, Mapping

from jax_kernels.kernels.gemm.planning.dense import size_or_default
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Axes, Operands, Operation, Options, Results, present
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.operations.top_k.definition import select
from jax_kernels.runtime.shapes import Extent, Tensor, is_one

# Maps the labels of some axes to a block's start and size along each.
Windows = Mapping[str, tuple[Tensor, Extent]]

# An array in a block has at most this many entries. Sorting the scores takes several times their own memory.
BLOCK_ELEMENTS = 1 << 24
# With fewer rows than this in a block, merging the blocks' winners would be much of the work.
MIN_BLOCK_ROWS = 1 << 13
# A block's rows are a multiple of this where they can be, so that its scores are aligned for a product and a selection.
_ROW_MULTIPLE = 1 << 10
# Each block's selection takes a dozen small launches, so an accelerator that fuses steps takes this many times as many
# scores at once. It does so only up to a k for which top_k sorts no more than an eighth of them.
_ACCELERATOR_SCALE, _MAX_SCALED_K = 4, MIN_BLOCK_ROWS // 64

# From a block of queries' operands, which have all the database's rows, and their winners, it gives their results.
Finish = Callable[[Operands, Results], Results]


def _max_scores(xp: Backend, n: Extent, k: Extent) -> int:
    """The most scores that one block may have."""
    selects_few = isinstance(n, int) and isinstance(k, int) and n >= MIN_BLOCK_ROWS and k <= _MAX_SCALED_K
    is_scaled = selects_few and xp.is_on_accelerator() and xp.conventions.fuses_steps
    return BLOCK_ELEMENTS * (_ACCELERATOR_SCALE if is_scaled else 1)


def _block_sizes(xp: Backend, axes: Axes, database: Tensor, k: int, entries_per_score: int) -> dict[str, Extent]:
    """The size of a block along n, and along each axis of the queries, by the axes' labels.

    Computing one score takes `entries_per_score` entries of an intermediate array.
    """
    labels, n, d = axes.results[0][:-1], axes.sizes["n"], max(size_or_default(axes.sizes["d"]), 1)
    queries = math.prod(size_or_default(axes.sizes[label]) for label in labels)
    max_scores = _max_scores(xp, n, k) // entries_per_score
    rows = min(max(max_scores // queries, MIN_BLOCK_ROWS), BLOCK_ELEMENTS // d)
    if rows >= _ROW_MULTIPLE:
        rows -= rows % _ROW_MULTIPLE
    rows = max(2 * k, rows, 1)
    sizes = {"n": min(n, rows) if isinstance(n, int) else n}
    max_queries = min(
        max_scores // size_or_default(sizes["n"]), BLOCK_ELEMENTS // max(d, size_or_default(axes.sizes.get("e", 1)))
    )
    max_databases = BLOCK_ELEMENTS // (size_or_default(sizes["n"]) * d)
    # The innermost axis is served first. It is m, along which all queries search the same database.
    database_sizes = (*database.shape[:-2], 1)
    for label, database_size in zip(reversed(labels), reversed(database_sizes), strict=True):
        max_size = max(1, max_queries if is_one(database_size) else min(max_queries, max_databases))
        sizes[label] = xp.smaller(axes.sizes[label], max_size)
        size = sizes[label] if isinstance(sizes[label], int) else max_size
        max_queries //= size
        if not is_one(database_size):
            max_databases //= size
    return sizes


def search_in_blocks(
    xp: Backend,
    operation: Operation,
    x: Operands,
    options: Options,
    scores: Callable[[Operands, Tensor], Tensor],
    entries_per_score: int = 1,
    finish: Finish = lambda block, best: best,
    winners: int | None = None,
    has_empty_slots: bool = False,
) -> Results:
    """Gives each query's top k scores and their indices, without holding all scores at once.

    `scores(block, start)` gives the scores of a block of the operands, whose rows of the database begin at `start`.
    Computing one score takes `entries_per_score` entries of an intermediate array. `finish` makes the results for a
    block of queries from its winners, of which there are `winners` or by default k, but at most n.
    `has_empty_slots` says that a score of -inf marks a slot as empty, so that its index does not matter.
    """
    axes = operation.labels(x, options)
    labels, n = axes.results[0][:-1], axes.sizes["n"]
    k = options.k if winners is None else winners
    k = min(k, n) if isinstance(n, int) else k
    sizes = _block_sizes(xp, axes, x.database, k, entries_per_score)
    is_one_loop = has_empty_slots and sizes["n"] != n
    if is_one_loop:  # The blocks are evened out, so that the last overlaps the one before it little.
        block_count = -(-n // sizes["n"])
        even_size = -(-n // block_count)
        sizes["n"] = min(sizes["n"], even_size + -even_size % _ROW_MULTIPLE)

    def slice_operand(name: str, array: Tensor, windows: Windows) -> Tensor:
        """A quantised database is dequantised if its rows are cut, and otherwise stays as it is."""
        numbered_labels = enumerate(axes.operands[name])
        blocks = {i: windows[label] for i, label in numbered_labels if label in windows and not is_one(array.shape[i])}
        if isinstance(array, QuantizedLeaves) and "n" in windows:
            return xp.window(array, blocks)
        if isinstance(array, QuantizedLeaves) and blocks:
            return xp.broadcast(array, array.shape).mapped(lambda leaf: xp.window(leaf, blocks))
        return xp.window(array, blocks) if blocks else array

    def slice_operands(windows: Windows) -> Operands:
        return x._replace(**{name: slice_operand(name, array, windows) for name, array in present(x).items()})

    def merge_rows(best: Results, windows: Windows, start: Tensor, size: Extent, seen: Tensor = None) -> Results:
        """Scores `size` rows from `start` on, and merges their winners into `best`. It is empty for the first rows.

        It leaves out the first `seen` of those rows.
        """
        block = slice_operands({**windows, "n": (start, size)})
        block_scores = xp.broadcast(scores(block, start), [*(sizes[label] for label in labels), size])
        if not (seen is None or (isinstance(seen, int) and seen == 0)):
            block_scores = xp.where(xp.arange(size)[(None,) * len(labels)] < seen, -math.inf, block_scores)
        values, indices = select(xp, block_scores, xp.smaller(k, size))
        if not best:
            return [values, indices]
        values, positions = select(xp, xp.concatenate([best[0], values], -1), k)
        return [values, xp.take(xp.concatenate([best[1], indices + start], -1), positions, -1)]

    def in_one_loop(windows: Windows) -> Results:
        """Moves the last block back to fit, so that all blocks have one shape, and XLA compiles the steps only once."""
        size, shape = sizes["n"], [*(sizes[label] for label in labels), k]
        steps = -(-n // size)

        def step(number: Tensor, best: Results) -> Results:
            seen = (number == steps - 1) * (steps * size - n)
            return merge_rows(best, windows, number * size - seen, size, seen)

        return xp.loop(0, steps, step, [xp.zeros(shape, "float32") - math.inf, xp.zeros(shape, options.index_dtype)])

    def search_all_rows(windows: Windows) -> Results:
        """Searches the whole database for one block of queries."""
        if is_one_loop:
            return finish(slice_operands(windows), in_one_loop(windows))
        size = sizes["n"]
        best = merge_rows([], windows, 0, size)
        if size != n:
            best = xp.loop(1, n // size, lambda number, best: merge_rows(best, windows, number * size, size), best)
            if n % size:
                best = merge_rows(best, windows, n - n % size, n % size)
        return finish(slice_operands(windows), best)

    def loop_along(label: str, inner: Callable[[Windows], Results], windows: Windows) -> Results:
        """Calls `inner` on each block along one axis of the queries, and joins the results."""
        axis, size = labels.index(label), sizes[label]

        def step(number: Tensor, results: Results) -> Results:
            block_results = inner({**windows, label: (number * size, size)})
            return [xp.with_block(*pair, number * size, axis) for pair in zip(results, block_results, strict=True)]

        shape = [*(sizes[outer] for outer in labels[:axis]), *(axes.sizes[whole] for whole in labels[axis:]), options.k]
        empty = [xp.zeros(shape, dtype) for dtype in operation.dtypes(x, options)]
        return xp.loop(0, (axes.sizes[label] + size - 1) // size, step, empty)

    # Each axis that has several blocks wraps one more loop around the search. A closure that called itself instead
    # would keep the operands alive until Python next collects cycles.
    search: Callable[[Windows], Results] = search_all_rows
    for label in reversed(labels):
        if sizes[label] != axes.sizes[label]:
            search = functools.partial(loop_along, label, search)
    return search({})
