"""What the two searches, matmul_top_k and knn, have in common. The first two operands of both are the same."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from jax_kernels.kernels.gemm.planning.dense import NARROW, known
from jax_kernels.kernels.search import plan as kernels
from jax_kernels.operations import checks, quantized, top_k
from jax_kernels.operations.operation import Axes, Operands, Operation, Options, Plan, Results, Type, present
from jax_kernels.operations.quantized import Stored
from jax_kernels.operations.rows import take_rows
from jax_kernels.runtime.backend import Backend, Extent, Tensor, is_one

# From queries [..., m, d] and rows [..., n, d], a number for each pair.
Pairwise = Callable[[Tensor, Tensor], Tensor]
# A label's start and size.
Windows = Mapping[str, tuple[Tensor, Extent]]

# Entries of any array in a block of the plain version. Sorting scores takes several times their own size.
_BLOCK_ELEMENTS = 1 << 24
# With fewer rows than this in a block, merging the blocks' winners would be much of the work.
_FEWEST_ROWS = 1 << 13


def check_operands(queries: Tensor, database: Tensor) -> Extent:
    """Gives the number of rows."""
    checks.real(queries, "queries")
    checks.real(database, "database")
    if len(database.shape) != 2:
        raise ValueError(f"database must be [n, d], got shape {tuple(database.shape)}")
    return checks.product(queries.shape, database.shape, False, True, ("queries", "database"))[-1]


def arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    if len(x.queries.shape) > 1:
        return xp.call(operation, x, options)
    return [each.squeeze(0) for each in xp.call(operation, x._replace(queries=x.queries[None]), options)]


def _unpacked(named: Mapping[str, Any], scales: Callable[[Stored], Any]) -> dict[str, Any]:
    """The kernels take a Quantized as its values and a scale for each row."""
    x = named["database"]
    return {**named, "database": x.values, "scales": scales(x)} if isinstance(x, Stored) else dict(named)


def plan(types: Mapping[str, Type], options: Options, metric: str | None, bias: str = "bias") -> Plan | str:
    """`types` has the kernels' names for the operands, and `bias` is the operation's own name for that one."""
    x: Any = types["database"]
    if isinstance(x, Stored):
        if not x.is_scaled_by_rows:
            return "the kernels search a quantised database of int8 or fp8, with no zero points and one scale in a row"
        x = dataclasses.replace(x, values=Type(x.shape, x.values.dtype, x.values.is_dense))
    own = _unpacked({**types, "database": x}, lambda x: Type((*x.shape[:-1], 1), "float32"))
    if own["database"].dtype in NARROW:  # Its norms may be from before it was quantised.
        own.pop("norms", None)
    strided = [name for name, each in own.items() if not each.is_dense]
    search = kernels.search_for(own, strided, options.k, metric, top_k.index_dtype(options.like_torch))
    if isinstance(search, str):
        return search.replace("the bias", f"the {bias}")

    def run(xp: Backend, x: Operands) -> Results:
        named = {name: getattr(x, bias if name == "bias" else name) for name in types}
        inputs = _unpacked(named, lambda x: quantized.wide_scales(xp, quantized.by_rows(xp, x).scales))
        return search.run(xp, inputs)[:2]

    return Plan(search.tunable, search.call, run, search.layout.copies(own))


def _block_sizes(xp: Backend, axes: Axes, database: Tensor, k: int, depth: int) -> dict[str, Extent]:
    """The size of a block along n, and along each axis of the queries. A score takes `depth` entries to compute."""
    labels, n, d = axes.results[0][:-1], axes.sizes["n"], max(known(axes.sizes["d"]), 1)
    queries, scores = math.prod(known(axes.sizes[label]) for label in labels), _BLOCK_ELEMENTS // depth
    rows = max(2 * k, min(max(scores // queries, _FEWEST_ROWS), _BLOCK_ELEMENTS // d), 1)
    sizes = {"n": min(n, rows) if isinstance(n, int) else n}
    room = min(scores // known(sizes["n"]), _BLOCK_ELEMENTS // max(d, known(axes.sizes.get("e", 1))))
    databases = _BLOCK_ELEMENTS // (known(sizes["n"]) * d)
    for label, own in zip(labels[::-1], (1, *database.shape[-3::-1]), strict=True):
        most = max(1, room if is_one(own) else min(room, databases))
        sizes[label] = xp.smaller(axes.sizes[label], most)
        taken = sizes[label] if isinstance(sizes[label], int) else most
        room, databases = room // taken, databases // (1 if is_one(own) else taken)
    return sizes


def in_blocks(
    xp: Backend,
    operation: Operation,
    x: Operands,
    options: Options,
    scores: Callable[[Operands, Tensor], Tensor],
    depth: int = 1,
    finish: Callable[[Results], Results] = lambda best: best,
) -> Results:
    """The plain version: the top k of `scores(part, start)`, for blocks of queries and of rows from `start` on.

    `finish` makes a block's results from its winners, of which there are n if k is more than that.
    """
    axes = operation.labels(x, options)
    labels, n = axes.results[0][:-1], axes.sizes["n"]
    k = min(options.k, n) if isinstance(n, int) else options.k
    sizes = _block_sizes(xp, axes, x.database, k, depth)

    def select(values: Tensor, k: int) -> Results:
        return xp.call(top_k.TOP_K, top_k.Operands(values), top_k.Options(k, like_torch=options.like_torch))

    def cut(name: str, array: Tensor, windows: Windows) -> Tensor:
        own = enumerate(axes.operands[name])
        blocks = {i: windows[label] for i, label in own if label in windows and not is_one(array.shape[i])}
        return xp.window(array, blocks) if blocks or isinstance(array, Stored) else array

    def with_rows(best: Results, windows: Windows, start: Tensor, size: Extent) -> Results:
        windows = {**windows, "n": (start, size)}
        found = scores(x._replace(**{name: cut(name, each, windows) for name, each in present(x).items()}), start)
        found = xp.broadcast(found, [*(sizes[label] for label in labels), size])
        values, indices = select(found, xp.smaller(k, size))
        if not best:
            return [values, indices]
        values, places = select(xp.concatenate([best[0], values], -1), k)
        return [values, xp.take(xp.concatenate([best[1], indices + start], -1), places, -1)]

    def through_database(windows: Windows) -> Results:
        best = with_rows([], windows, 0, size := sizes["n"])
        if size != n:
            best = xp.loop(1, n // size, lambda number, best: with_rows(best, windows, number * size, size), best)
        return finish(with_rows(best, windows, n - n % size, n % size) if size != n and n % size else best)

    def in_turns(label: str, inner: Callable[[Windows], Results], windows: Windows) -> Results:
        axis, size = labels.index(label), sizes[label]

        def step(number: Tensor, results: Any) -> Results:
            found = inner({**windows, label: (number * size, size)})
            return [xp.with_block(*pair, number * size, axis) for pair in zip(results, found, strict=True)]

        shape = [*(sizes[own] for own in labels[:axis]), *(axes.sizes[own] for own in labels[axis:]), options.k]
        empty = [xp.zeros(shape, dtype) for dtype in operation.dtypes(x, options)]
        return xp.loop(0, (axes.sizes[label] + size - 1) // size, step, empty)

    # A closure that called itself would keep the operands alive until Python next collects cycles.
    whole: Callable[[Windows], Results] = through_database
    for label in reversed(labels):
        whole = whole if sizes[label] == axes.sizes[label] else functools.partial(in_turns, label, whole)
    return whole({})


def unit(xp: Backend, x: Tensor) -> tuple[Tensor, Tensor]:
    """Vectors over their norms, and the norms' inverses; both are zero for a zero vector. No square overflows."""
    factor = xp.magnitude(x, [-1])
    square = ((x / factor) ** 2).sum(-1)[..., None]
    inverse = xp.where(square > 0, xp.where(square > 0, square, 1) ** -0.5, 0)
    return x / factor * inverse, inverse / factor


def chosen_rows(xp: Backend, database: Tensor, indices: Tensor) -> Tensor:
    """Each query's k rows, as [..., m, k, d]."""
    if not isinstance(database, Stored):
        return take_rows(xp, database[..., None, :, :], indices)
    flat = indices.reshape(*indices.shape[:-2], indices.shape[-2] * indices.shape[-1], 1)
    return xp.take(database, flat, -2).reshape(*indices.shape, database.shape[-1])
