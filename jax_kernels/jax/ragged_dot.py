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

# A tile is as high as the mean group, so at most half of the work is padding. Higher than this gains no speed.
_HIGHEST_TILE = 512
_SYMBOLIC_TILE = 64
# The entries of matrices and rows that are gathered at a time: enough to occupy a GPU.
_GATHERED = 1 << 24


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
    operands, options = binding.checked(RAGGED_DOT, arrays, transpose_rhs, out_dtype)
    out = binding.run(RAGGED_DOT, operands, with_precision(operands, options, precision), implementation)
    return out if out_sharding is None else jax.reshard(out, out_sharding)


class _Tiles(NamedTuple):
    """There are as many as any sizes could need. Those to spare come last, belong to the last group, and are empty."""

    group: jax.Array  # counted through all members of the batch
    rows: jax.Array  # [tiles, height], among the flat rows; one past the last where the tile has none
    is_first: jax.Array  # of its group


def _tiles(xp: LoweringBackend, edges: jax.Array, rows: Extent) -> _Tiles:
    """`edges` is [members, groups + 1], among all the members' rows."""
    starts, sizes = edges[:, :-1].reshape(-1), jnp.diff(edges).reshape(-1)
    groups = sizes.size
    if isinstance(rows, int) and isinstance(groups, int):
        height = min(_HIGHEST_TILE, -(-rows // groups))
        height += -height % 8 if height > 8 else 0
        count = (rows + min(rows, groups) * (height - 1)) // height
    else:
        height, count = _SYMBOLIC_TILE, rows // _SYMBOLIC_TILE + groups
    each = -(-sizes // height)
    group = xp.count_up_to(each.cumsum()[:-1], xp.arange(count))
    number = xp.arange(count) - (each.cumsum() - each)[group]
    offsets = number[:, None] * height + xp.arange(height)[None]
    return _Tiles(group, jnp.where(offsets < sizes[group, None], starts[group, None] + offsets, rows), number == 0)


def _gathered(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)


def _by_matrices(
    xp: LoweringBackend, x: Operands, tiles: _Tiles, matrix: jax.Array, options: matmul.Options
) -> jax.Array:
    """Tile i takes matrix `matrix[i]`, and the bias of its group."""
    lhs, rhs = x[:2]

    def multiply(some: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        sums = bare_product(xp, _gathered(lhs, some[0]), rhs[some[1]], options)
        return (sums if x.bias is None else sums + x.bias[some[2]][:, None].astype(sums.dtype)).astype(
            options.out_dtype
        )

    (count, height), (k, n), rows = tiles.rows.shape, rhs.shape[1:], lhs.shape[0]
    each = k * n + height * (k + n)
    at_once = max(1, _GATHERED // each) if isinstance(each, int) else 1
    if isinstance(count, int) and count <= at_once:
        products = multiply((tiles.rows, matrix, tiles.group))
    else:
        steps = (count + at_once - 1) // at_once
        at_once = -(-count // steps) if isinstance(count, int) else at_once
        turns = jnp.minimum(xp.arange(steps * at_once), count - 1).reshape(steps, at_once)
        products = lax.map(multiply, (tiles.rows[turns], matrix[turns], tiles.group[turns]))
    products = lax.collapse(products, 0, products.ndim - 1)
    nowhere = jnp.full_like(tiles.group, products.shape[0], shape=(rows,))
    return _gathered(products, nowhere.at[tiles.rows.reshape(-1)].set(xp.arange(count * height), mode="drop"))


def _outer(
    xp: LoweringBackend, lhs: jax.Array, rhs: jax.Array, tiles: _Tiles, groups: Extent, options: matmul.Options
) -> jax.Array:
    """A group's tiles are added up one after another, so the sum is the same on every run."""

    def product(rows: jax.Array) -> jax.Array:
        return bare_product(xp, _gathered(lhs, rows), _gathered(rhs, rows), options)

    def add(state: tuple[jax.Array, jax.Array], tile: _Tiles) -> tuple[tuple[jax.Array, jax.Array], None]:
        total = jnp.where(tile.is_first, 0, state[1]) + product(tile.rows)
        return (lax.dynamic_update_index_in_dim(state[0], total.astype(options.out_dtype), tile.group, 0), total), None

    total = jnp.zeros_like(product(tiles.rows[0]))
    return lax.scan(add, (jnp.zeros_like(total, options.out_dtype, (groups, *total.shape)), total), tiles)[0][0]


def _plain(xp: LoweringBackend, x: Operands, options: Options) -> Results:
    (out,), rank = RAGGED_DOT.result_types(x, options), x.sizes.ndim - 1
    if is_empty(x.sizes.shape, x.lhs.shape[:-1]) or (is_empty(x.lhs.shape) and x.bias is None):
        return [jnp.zeros(out.shape, out.dtype)]
    batch, dtype = out.shape[:rank], jax.dtypes.canonicalize_dtype(out.dtype).name
    lhs = flat_rows(xp, x.lhs, batch)
    if shares_matrices(x, batch) and (x.bias is None or all(map(is_one, x.bias.shape[:rank]))):
        (order, sizes), bias = regrouped(xp, x, batch), None if x.bias is None else x.bias[(0,) * rank]
        (flat,) = _plain(xp, Operands(lhs[order], x.rhs[(0,) * rank], sizes, None, bias), options)
        return [flat[jnp.argsort(order)].reshape(out.shape)]
    tiles, own = (
        _tiles(xp, flat_edges(xp, x, batch), lhs.shape[0]),
        matmul.Options(dtype, precision=options.precision),
    )
    if is_outer(x):
        rhs, groups = flat_rows(xp, x.rhs.mT if options.transpose_rhs else x.rhs, batch), math.prod(out.shape[:-2])
        return [_outer(xp, lhs, rhs, tiles, groups, own._replace(transpose_a=True)).reshape(out.shape)]
    bias = None if x.bias is None else flat_rows(xp, x.bias, batch)
    flat = Operands(lhs, x.rhs.reshape(math.prod(x.rhs.shape[:-2]), *x.rhs.shape[-2:]), None, None, bias)
    numbers = xp.arange(flat.rhs.shape[0]).reshape(x.rhs.shape[:-2])
    matrix = jnp.broadcast_to(numbers, (*batch, numbers.shape[-1])).reshape(-1)[tiles.group]
    return [_by_matrices(xp, flat, tiles, matrix, own._replace(transpose_b=options.transpose_rhs)).reshape(out.shape)]


binding.bind(RULES, _plain)
