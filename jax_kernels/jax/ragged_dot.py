"""jk.ragged_dot, and its plain version, which is also its specification.

XLA's own ragged product multiplies every row by every matrix. The plain version cuts each group into tiles of one
height, pads the last with zeros, and multiplies each tile by its own matrix. So its work and memory follow the rows,
and no value crosses from one group to another.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.jax import binding
from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.jax.matmul import bare_product, check_reduction_order, result_dtype, with_precision
from jax_kernels.jax.quantized import Quantized
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.matmul import definition as matmul
from jax_kernels.operations.ragged_dot import RULES
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT, Operands, Options, is_outer
from jax_kernels.operations.ragged_dot.plain import flat_edges, flat_rows, regrouped, shares_matrices
from jax_kernels.runtime.shapes import Extent, is_empty, is_one

# A tile is as high as the mean group, so at most half of the work is padding. A higher one than this is no faster.
_MAX_TILE_HEIGHT = 512
# The height of a tile where the number of rows or of groups is symbolic.
_SYMBOLIC_TILE_HEIGHT = 64
# The number of entries, of matrices and of rows, that one step of the loop over tiles holds: enough to occupy a GPU.
_ENTRIES_PER_STEP = 1 << 24


def ragged_dot(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    *,
    transpose_rhs: bool = False,
    bias: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    reduction_order: object = None,
    implementation: str | None = None,
) -> jax.Array:
    """Multiplies each run of `group_sizes[g]` rows of `lhs` by `rhs[g]`, as `lax.ragged_dot` does.

    Rows in no group are zero, groups past the last row are cut, and a negative size or offset counts as zero.

    Args:
      lhs: `[m, k]` of any numeric dtype, or a Quantized in fp8.
      rhs: `[groups, k, n]`, or a Quantized.
      group_sizes: `[groups]` integers. The kernels read them on the device.
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      preferred_element_type: the result's dtype. By default it is as in `matmul`.
      group_offset: an integer of shape `()` or `(1,)`, as in megablox. `group_sizes` then covers all groups, `rhs`
        holds those from this one on, and the other groups' rows are zero.
      transpose_rhs: whether `rhs` is `[groups, n, k]`. A Quantized needs it.
      bias: `[len(rhs), n]` real numbers, which are added to each group's rows before they are rounded.
      out_sharding: the result's sharding on an explicit mesh.
      reduction_order: None or "unordered", as in `dot_general`.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      `[m, n]`.

    >>> rhs = jnp.array([[[2.0]], [[3.0]]])
    >>> jk.ragged_dot(jnp.ones((4, 1)), rhs, jnp.array([1, 2]))[:, 0].tolist()
    [2.0, 3.0, 3.0, 0.0]
    >>> jk.ragged_dot(jnp.ones((4, 1)), rhs, jnp.array([1, 1, 2]), group_offset=1)[:, 0].tolist()
    [0.0, 2.0, 3.0, 3.0]
    """
    check_reduction_order(reduction_order)
    out_dtype, arrays = result_dtype(lhs, rhs, preferred_element_type), (lhs, rhs, group_sizes, group_offset, bias)
    operands, options = binding.check_arguments(RAGGED_DOT, arrays, transpose_rhs, out_dtype)
    out = binding.run(RAGGED_DOT, operands, with_precision(operands, options, precision), implementation)
    return out if out_sharding is None else jax.reshard(out, out_sharding)


class _Tiles(NamedTuple):
    """The tiles of rows that the groups are cut into.

    There are as many as any group sizes could need. Spare tiles come last, belong to the last group, and are empty.

    Attributes:
      group: each tile's group, where the groups of all members of the batch are numbered in one sequence.
      rows: [tiles, height] indices into the rows of the flattened batch. Padding has the index past the last row.
      is_first: whether each tile is the first of its group.
    """

    group: jax.Array
    rows: jax.Array
    is_first: jax.Array


def _make_tiles(xp: LoweringBackend, edges: jax.Array, rows: Extent) -> _Tiles:
    """Cuts groups into tiles. `edges` is [batch members, groups + 1], and indexes the rows of the flattened batch."""
    starts, sizes = edges[:, :-1].reshape(-1), jnp.diff(edges).reshape(-1)
    groups = sizes.size
    if isinstance(rows, int) and isinstance(groups, int):
        height = min(_MAX_TILE_HEIGHT, -(-rows // groups))
        if height > 8:
            height += -height % 8
        count = (rows + min(rows, groups) * (height - 1)) // height
    else:
        height, count = _SYMBOLIC_TILE_HEIGHT, rows // _SYMBOLIC_TILE_HEIGHT + groups
    tiles_per_group = -(-sizes // height)
    group = xp.count_up_to(tiles_per_group.cumsum()[:-1], xp.arange(count))
    index_in_group = xp.arange(count) - (tiles_per_group.cumsum() - tiles_per_group)[group]
    offsets = index_in_group[:, None] * height + xp.arange(height)[None]
    tile_rows = jnp.where(offsets < sizes[group, None], starts[group, None] + offsets, rows)
    return _Tiles(group, tile_rows, index_in_group == 0)


def _gather_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Gathers rows of x, with zeros for an index that is out of bounds."""
    return x.at[rows].get(mode="fill", fill_value=0)


def _multiply_tiles(
    xp: LoweringBackend, x: Operands, tiles: _Tiles, matrix: jax.Array, options: matmul.Options
) -> jax.Array:
    """Multiplies the rows of tile i by `rhs[matrix[i]]`, adds its group's bias, and puts the rows back in order."""
    lhs, rhs = x[:2]

    def multiply(some_tiles: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        tile_rows, tile_matrix, tile_group = some_tiles
        sums = bare_product(xp, _gather_rows(lhs, tile_rows), rhs[tile_matrix], options)
        if x.bias is not None:
            sums = sums + x.bias[tile_group][:, None].astype(sums.dtype)
        return sums.astype(options.out_dtype)

    (count, height), (k, n), rows = tiles.rows.shape, rhs.shape[1:], lhs.shape[0]
    entries_per_tile = k * n + height * (k + n)
    tiles_per_step = max(1, _ENTRIES_PER_STEP // entries_per_tile) if isinstance(entries_per_tile, int) else 1
    if isinstance(count, int) and count <= tiles_per_step:
        products = multiply((tiles.rows, matrix, tiles.group))
    else:
        steps = (count + tiles_per_step - 1) // tiles_per_step
        tiles_per_step = -(-count // steps) if isinstance(count, int) else tiles_per_step
        tile_indices = jnp.minimum(xp.arange(steps * tiles_per_step), count - 1).reshape(steps, tiles_per_step)
        products = lax.map(multiply, (tiles.rows[tile_indices], matrix[tile_indices], tiles.group[tile_indices]))
    products = lax.collapse(products, 0, products.ndim - 1)
    # A row that is in no tile keeps an index that is out of bounds, and so becomes zero.
    out_of_bounds = jnp.full_like(tiles.group, products.shape[0], shape=(rows,))
    return _gather_rows(products, out_of_bounds.at[tiles.rows.reshape(-1)].set(xp.arange(count * height), mode="drop"))


def _sum_outer_products(
    xp: LoweringBackend, lhs: jax.Array, rhs: jax.Array, tiles: _Tiles, groups: Extent, options: matmul.Options
) -> jax.Array:
    """Gives `lhs[rows].T @ rhs[rows]` for the rows of each group.

    A group's tiles are added up one after another, so the sum is the same on every run.
    """

    def product(rows: jax.Array) -> jax.Array:
        return bare_product(xp, _gather_rows(lhs, rows), _gather_rows(rhs, rows), options)

    def add(state: tuple[jax.Array, jax.Array], tile: _Tiles) -> tuple[tuple[jax.Array, jax.Array], None]:
        total = jnp.where(tile.is_first, 0, state[1]) + product(tile.rows)
        return (lax.dynamic_update_index_in_dim(state[0], total.astype(options.out_dtype), tile.group, 0), total), None

    total = jnp.zeros_like(product(tiles.rows[0]))
    return lax.scan(add, (jnp.zeros_like(total, options.out_dtype, (groups, *total.shape)), total), tiles)[0][0]


def _plain(xp: LoweringBackend, x: Operands, options: Options) -> Results:
    (out,), batch_rank = RAGGED_DOT.result_types(x, options), x.sizes.ndim - 1
    if is_empty(x.sizes.shape, x.lhs.shape[:-1]) or (is_empty(x.lhs.shape) and x.bias is None):
        return [jnp.zeros(out.shape, out.dtype)]
    batch, dtype = out.shape[:batch_rank], jax.dtypes.canonicalize_dtype(out.dtype).name
    lhs = flat_rows(xp, x.lhs, batch)
    if shares_matrices(x, batch) and (x.bias is None or all(map(is_one, x.bias.shape[:batch_rank]))):
        (order, sizes), bias = regrouped(xp, x, batch), None if x.bias is None else x.bias[(0,) * batch_rank]
        (flat,) = _plain(xp, Operands(lhs[order], x.rhs[(0,) * batch_rank], sizes, None, bias), options)
        return [flat[jnp.argsort(order)].reshape(out.shape)]
    tiles = _make_tiles(xp, flat_edges(xp, x, batch), lhs.shape[0])
    product_options = matmul.Options(dtype, precision=options.precision)
    if is_outer(x):
        rhs, groups = flat_rows(xp, x.rhs.mT if options.transpose_rhs else x.rhs, batch), math.prod(out.shape[:-2])
        sums = _sum_outer_products(xp, lhs, rhs, tiles, groups, product_options._replace(transpose_a=True))
        return [sums.reshape(out.shape)]
    bias = None if x.bias is None else flat_rows(xp, x.bias, batch)
    flat = Operands(lhs, x.rhs.reshape(math.prod(x.rhs.shape[:-2]), *x.rhs.shape[-2:]), None, None, bias)
    matrix_indices = xp.arange(flat.rhs.shape[0]).reshape(x.rhs.shape[:-2])
    matrix = jnp.broadcast_to(matrix_indices, (*batch, matrix_indices.shape[-1])).reshape(-1)[tiles.group]
    products = _multiply_tiles(xp, flat, tiles, matrix, product_options._replace(transpose_b=options.transpose_rhs))
    return [products.reshape(out.shape)]


binding.bind(RULES, _plain)
