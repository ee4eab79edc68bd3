"""Makes one quantised weight from rows of several, as where experts are stacked, or a gate is joined to its up."""

import math
from collections.abc import Sequence

import numpy as np

from jax_kernels.checkpoints.layer import Parts, blocks_in
from jax_kernels.operations.quantized.array import E8M0


def _by_block(parts: Parts, x: np.ndarray) -> np.ndarray:
    """The scales or the zero points, with a row for each block of rows of each matrix."""
    *batch, n, _ = parts.values.shape
    return x.reshape(math.prod(batch) * blocks_in(n, parts.block[0]), -1)


def _blocks_of_rows(parts: Parts) -> np.ndarray:
    """For each row of the weight, its row in what `_by_block` gives."""
    *batch, n, _ = parts.values.shape
    matrix, row = np.divmod(np.arange(math.prod(batch) * n), n)
    return matrix * blocks_in(n, parts.block[0]) + row // (parts.block[0] or n)


def _numbered_through(numbers: Sequence[np.ndarray]) -> np.ndarray:
    """Joins runs of numbers that each begin at 0, so that each goes on from the one before."""
    starts = np.cumsum([0, *(each[-1] + 1 for each in numbers)])
    return np.concatenate([each + start for each, start in zip(numbers, starts, strict=False)])


def _block_height(blocks: np.ndarray, height: int | None) -> int | None:
    """The height of the sources' blocks if the rows [..., n] keep those whole, and otherwise 1."""
    size = height or blocks.shape[-1]
    return height if (blocks[..., ::size].repeat(size, -1)[..., : blocks.shape[-1]] == blocks).all() else 1


def _for_each_matrix(sources: Sequence[Parts], arrays: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Joins arrays that have one row of some width for each matrix of their source, or one for all."""
    counts = (math.prod(source.values.shape[:-2]) for source in sources)
    return np.concatenate(
        [np.broadcast_to(x.reshape(-1, width), (count, width)) for x, count in zip(arrays, counts, strict=True)]
    )


def _shared_by_rows(table: np.ndarray, matrices: np.ndarray) -> np.ndarray | None:
    """For each new matrix, the row of a table that all its rows' source matrices have, or None if they differ."""
    kinds = np.unique(table, axis=0, return_inverse=True)[1].reshape(-1)[matrices]
    return table[matrices[..., 0]] if (kinds == kinds[..., :1]).all() else None


def _as_float32(scales: np.ndarray) -> np.ndarray:
    return (scales.view(E8M0) if scales.dtype == np.uint8 else scales).astype(np.float32)


def gathered(sources: Sequence[Parts], rows: np.ndarray) -> Parts:
    """The weight [..., n, k] that has the given rows [..., n], which count through all the sources' matrices."""
    first = sources[0]
    kinds = {(x.dtype, x.block, x.values.shape[-1], x.scales.dtype, x.global_scale is None) for x in sources}
    if len(kinds) > 1:
        raise ValueError("it is made of several weights, which are not quantised alike")
    blocks = _numbered_through(list(map(_blocks_of_rows, sources)))[rows]
    matrices = _numbered_through([np.arange(x.values[..., 0].size) // x.values.shape[-2] for x in sources])[rows]
    height = _block_height(blocks, first.block[0])
    first_rows = np.s_[..., :: height or rows.shape[-1]]  # Each block of the new weight takes its first row's scales.
    kept = blocks[first_rows]
    global_scale, zero_points, order = None, None, None
    values = np.concatenate([x.values.reshape(-1, x.values.shape[-1]) for x in sources])[rows]
    scales = np.concatenate([_by_block(x, x.scales) for x in sources])[kept]
    if zeros := [x.zero_points for x in sources if x.zero_points is not None]:
        given = (np.zeros(x.scales.shape, zeros[0].dtype) if x.zero_points is None else x.zero_points for x in sources)
        zero_points = np.concatenate(list(map(_by_block, sources, given)))[kept]
    if global_scales := [x.global_scale for x in sources if x.global_scale is not None]:
        table = _for_each_matrix(sources, global_scales, 1)
        if (shared := _shared_by_rows(table, matrices)) is None:  # Those that differ go into the blocks' scales.
            scales = _as_float32(scales) * table[matrices[first_rows]]
        else:
            global_scale = shared[..., 0]
    if orders := [x.order for x in sources if x.order is not None]:
        k = orders[0].shape[-1]
        table = _for_each_matrix(sources, [np.arange(k) if x.order is None else x.order for x in sources], k)
        if (order := _shared_by_rows(table, matrices)) is None:
            raise ValueError("it is made of several weights, whose g_idx differ")
    return Parts(values, scales, first.dtype, (height, first.block[1]), zero_points, global_scale, order)
