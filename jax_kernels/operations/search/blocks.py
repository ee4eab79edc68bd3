"""The loop of both searches' plain versions, which score one block of queries and of rows at a time."""

import functools
import math
from collections.abc import Callable, Mapping

from jax_kernels.kernels.gemm.planning.dense import known
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import (
    Axes,
    Operands,
    Operation,
    Options,
    Results,
    present,
)
from jax_kernels.operations.quantized.array import QuantizedLeaves
from jax_kernels.operations.top_k.definition import select
from jax_kernels.runtime.shapes import Extent, Tensor, is_one

# It has the start and the size of a block along some labels.
Windows = Mapping[str, tuple[Tensor, Extent]]

# No array in a block has more entries than this. Sorting scores takes several times their own size.
BLOCK_ELEMENTS = 1 << 24
# With fewer rows than this in a block, merging the blocks' winners would be much of the work.
FEWEST_ROWS = 1 << 13


def _block_sizes(xp: Backend, axes: Axes, database: Tensor, k: int, depth: int) -> dict[str, Extent]:
    """The size of a block along n, and along each axis of the queries. A score takes `depth` entries to compute."""
    labels, n, d = axes.results[0][:-1], axes.sizes["n"], max(known(axes.sizes["d"]), 1)
    queries, scores = math.prod(known(axes.sizes[label]) for label in labels), BLOCK_ELEMENTS // depth
    rows = max(2 * k, min(max(scores // queries, FEWEST_ROWS), BLOCK_ELEMENTS // d), 1)
    sizes = {"n": min(n, rows) if isinstance(n, int) else n}
    room = min(scores // known(sizes["n"]), BLOCK_ELEMENTS // max(d, known(axes.sizes.get("e", 1))))
    databases = BLOCK_ELEMENTS // (known(sizes["n"]) * d)
    for label, of_database in zip(labels[::-1], (1, *database.shape[-3::-1]), strict=True):
        most = max(1, room if is_one(of_database) else min(room, databases))
        sizes[label] = xp.smaller(axes.sizes[label], most)
        taken = sizes[label] if isinstance(sizes[label], int) else most
        room, databases = room // taken, databases // (1 if is_one(of_database) else taken)
    return sizes


def search_in_blocks(
    xp: Backend,
    operation: Operation,
    x: Operands,
    options: Options,
    scores: Callable[[Operands, Tensor], Tensor],
    depth: int = 1,
    finish: Callable[[Results], Results] = lambda best: best,
) -> Results:
    """Gives the top k of `scores(part, start)`, for blocks of queries and of the rows from `start` on.

    `finish` makes a block's results from its winners, of which there are n if k is more than that.
    """
    axes = operation.labels(x, options)
    labels, n = axes.results[0][:-1], axes.sizes["n"]
    k = min(options.k, n) if isinstance(n, int) else options.k
    sizes = _block_sizes(xp, axes, x.database, k, depth)

    def cut(name: str, array: Tensor, windows: Windows) -> Tensor:
        numbered = enumerate(axes.operands[name])
        blocks = {i: windows[label] for i, label in numbered if label in windows and not is_one(array.shape[i])}
        return xp.window(array, blocks) if blocks or isinstance(array, QuantizedLeaves) else array

    def with_rows(best: Results, windows: Windows, start: Tensor, size: Extent) -> Results:
        windows = {**windows, "n": (start, size)}
        found = scores(x._replace(**{name: cut(name, each, windows) for name, each in present(x).items()}), start)
        found = xp.broadcast(found, [*(sizes[label] for label in labels), size])
        values, indices = select(xp, found, xp.smaller(k, size))
        if not best:
            return [values, indices]
        values, places = select(xp, xp.concatenate([best[0], values], -1), k)
        return [values, xp.take(xp.concatenate([best[1], indices + start], -1), places, -1)]

    def through_database(windows: Windows) -> Results:
        best = with_rows([], windows, 0, size := sizes["n"])
        if size != n:
            best = xp.loop(1, n // size, lambda number, best: with_rows(best, windows, number * size, size), best)
        return finish(with_rows(best, windows, n - n % size, n % size) if size != n and n % size else best)

    def along(label: str, inner: Callable[[Windows], Results], windows: Windows) -> Results:
        axis, size = labels.index(label), sizes[label]

        def step(number: Tensor, results: Results) -> Results:
            found = inner({**windows, label: (number * size, size)})
            return [xp.with_block(*pair, number * size, axis) for pair in zip(results, found, strict=True)]

        shape = [*(sizes[outer] for outer in labels[:axis]), *(axes.sizes[each] for each in labels[axis:]), options.k]
        empty = [xp.zeros(shape, dtype) for dtype in operation.dtypes(x, options)]
        return xp.loop(0, (axes.sizes[label] + size - 1) // size, step, empty)

    # A closure that called itself would keep the operands alive until Python next collects cycles.
    whole: Callable[[Windows], Results] = through_database
    for label in reversed(labels):
        whole = whole if sizes[label] == axes.sizes[label] else functools.partial(along, label, whole)
    return whole({})
