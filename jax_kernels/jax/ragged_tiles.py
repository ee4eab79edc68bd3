"""The ragged products of JAX's plain version, as batched products of tiles.

A tile is some rows of one group, padded with zeros, so no value crosses from one group to another. There are two parts:

1. Where the groups are even enough for it to pay, one batched product takes a tile of every group, and reads the
   matrices in place.
2. A loop takes the rows that are left, in steps of several tiles. It copies or dequantises each tile's matrix. Its
   length follows the groups' sizes, so an empty group and a row in no group cost no products.

The host waits for the device once to choose the first part, and once for each step of the second. A few rows
with quantised matrices need no tiles, and no wait.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.jax.matmul import bare_product
from jax_kernels.operations.matmul.definition import Options
from jax_kernels.operations.quantized.array import dequantize
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.operations.quantized.products import dequantized
from jax_kernels.operations.ragged_dot.plain import ROWS_PER_MATRIX_READ, capacity
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent

# A tile of the loop that is higher than this is no faster, and has more padding.
_MAX_TILE_HEIGHT = 512
# The height of a tile where the number of rows or of groups is symbolic.
_SYMBOLIC_TILE_HEIGHT = 64
# The entries of matrices and of rows that one step of the loop holds.
_ENTRIES_PER_STEP = 1 << 23
# An accelerator takes this many times as many, so that a step takes several times as long as the host's wait for it.
_ACCELERATOR_SCALE = 12
# The last step is filled up with empty tiles, which cost as much as others. So a step has no more tiles than this,
# unless the loop could then take more than that many steps.
_MAX_TILES_PER_STEP, _FEW_STEPS = 32, 8
# A tile of the loop moves its matrix three times: it reads it, writes a copy, and reads that.
_MATRIX_MOVES = 3
# With more rows than this in the mean group, tiles save more reads of a matrix than its wide copy costs.
_MAX_MEAN_ROWS_TO_FUSE = 1


class Groups(NamedTuple):
    """Runs of rows. Those of all members of a batch are numbered in one sequence."""

    starts: jax.Array
    sizes: jax.Array

    @classmethod
    def between(cls, edges: jax.Array) -> Self:
        edges = edges.astype(jnp.int32)
        return cls(edges[..., :-1].reshape(-1), jnp.diff(edges).reshape(-1))

    def first_rows(self, height: int, end: Extent) -> jax.Array:
        """[groups, height] indices of rows, with `end` for padding."""
        offsets = lax.iota(jnp.int32, height)[None]
        return jnp.where(offsets < self.sizes[:, None], self.starts[:, None] + offsets, end)

    def tile_counts(self, height: int) -> jax.Array:
        return -(-self.sizes // height)


class Weights(NamedTuple):
    matrices: jax.Array | QuantizedView
    bias: jax.Array | None  # a row for each group
    matrix_of_group: jax.Array | None = None  # None if each group has its own


class _Tiles(NamedTuple):
    """The tiles of one step. Any past the last are empty, and belong to its group."""

    group: jax.Array
    rows: jax.Array  # [tiles, height] indices, with the index past the last row for padding
    is_first: jax.Array  # whether each tile is the first of its group


class _Tiling(NamedTuple):
    rows: Extent
    capacity: int | None  # the height of the first part's tiles, or None if there is no such part
    height: int  # the rows in each of the loop's tiles
    per_step: int  # the tiles in each step of the loop
    is_one_step: bool  # whether one step takes all tiles, whatever the groups' sizes are

    @classmethod
    def of(cls, xp: LoweringBackend, rows: Extent, groups: Extent, k: Extent, n: Extent, may_pad: bool) -> Self:
        if not all(isinstance(size, int) for size in (k, n)):
            return cls(rows, None, _SYMBOLIC_TILE_HEIGHT, 1, False)
        is_known = isinstance(rows, int) and isinstance(groups, int)
        height = min(_MAX_TILE_HEIGHT, capacity(rows, groups)) if is_known else _SYMBOLIC_TILE_HEIGHT
        entries = _ENTRIES_PER_STEP * (_ACCELERATOR_SCALE if xp.is_on_accelerator() else 1)
        per_step = max(1, entries // max(1, k * n + height * (k + n)))
        if not is_known:
            return cls(rows, None, height, min(per_step, _MAX_TILES_PER_STEP), False)
        most_tiles = (rows + min(rows, groups) * (height - 1)) // height
        if most_tiles <= per_step:
            return cls(rows, None, height, most_tiles, True)
        per_step = min(per_step, max(_MAX_TILES_PER_STEP, most_tiles // _FEW_STEPS))
        tiling = cls(rows, capacity(rows, groups), height, per_step, False)
        return tiling if may_pad and tiling.padding_pays(groups, most_tiles) else tiling._replace(capacity=None)

    def padding_pays(self, groups: int, saved_tiles: Any) -> Any:
        """Whether the first part costs less than the tiles that it saves the loop."""
        assert self.capacity
        tile_cost = self.height + _MATRIX_MOVES * ROWS_PER_MATRIX_READ
        return saved_tiles > groups * (self.capacity + ROWS_PER_MATRIX_READ) // tile_cost


def _take(xp: LoweringBackend, x: jax.Array, positions: jax.Array, *, fills: bool = False) -> jax.Array:
    """Gathers along the first axis. With `fills`, a position past the end gives zeros."""
    bits = _as_bits(xp, x)
    taken = bits.at[positions].get(mode="fill", fill_value=0) if fills else bits.at[positions].get(mode="clip")
    return _from_bits(taken, x.dtype)


def _as_bits(xp: LoweringBackend, x: jax.Array) -> jax.Array:
    """Narrow floats as integers on a CPU, where XLA would widen a whole array to move a part of it."""
    bits = dtypes.bits(x.dtype.name) if dtypes.is_float(x.dtype.name) else 0
    return lax.bitcast_convert_type(x, f"uint{bits}") if bits in (8, 16) and not xp.is_on_accelerator() else x


def _from_bits(x: jax.Array, dtype: Any) -> jax.Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def _is_read_in_place(xp: LoweringBackend, a: jax.Array, b: jax.Array | QuantizedView) -> bool:
    """Whether a product takes both operands as they are, and widens neither."""
    if isinstance(b, QuantizedView) or a.dtype != b.dtype or not dtypes.is_inexact(a.dtype.name):
        return False
    return xp.is_on_accelerator() or a.dtype.itemsize >= 4


def _rounded_product(xp: LoweringBackend, a: jax.Array, b: jax.Array, options: Options) -> jax.Array:
    """A batched product in the result's dtype. On an accelerator its sums are never stored in a wider one."""
    if not (xp.is_on_accelerator() and a.dtype == b.dtype == options.out_dtype in ("bfloat16", "float16")):
        return bare_product(xp, a, b, options).astype(options.out_dtype)
    left, right = "gkm" if options.transpose_a else "gmk", "gnk" if options.transpose_b else "gkn"
    return jnp.einsum(f"{left},{right}->gmn", a, b, precision=options.precision)


def _padded_if_it_pays(
    tiling: _Tiling, groups: Groups, left: Groups, padded: Callable[[], jax.Array], zeros: Callable[[], jax.Array]
) -> tuple[jax.Array, Groups]:
    """Gives the first part's result and the rows that it leaves, or else zeros and all the rows."""
    saved_tiles = (groups.tile_counts(tiling.height) - left.tile_counts(tiling.height)).sum()
    pays = tiling.padding_pays(groups.sizes.shape[0], saved_tiles)
    return lax.cond(pays, padded, zeros), jax.tree.map(lambda yes, no: jnp.where(pays, yes, no), left, groups)


def _over_tiles(tiling: _Tiling, groups: Groups, step: Callable[[_Tiles, Any], Any], state: Any) -> Any:
    """Runs a step on each few tiles that the groups are cut into, in their order."""
    counts = groups.tile_counts(tiling.height)
    ends = counts.cumsum(dtype=jnp.int32)

    def on_step(number: jax.Array | int, state: Any) -> Any:
        tiles = number * tiling.per_step + lax.iota(jnp.int32, tiling.per_step)
        group = (ends[None] <= jnp.minimum(tiles, ends[-1] - 1)[:, None]).sum(1, jnp.int32)
        skipped = (tiles - (ends - counts)[group]) * tiling.height
        rest = Groups(groups.starts[group] + skipped, groups.sizes[group] - skipped)
        return step(_Tiles(group, rest.first_rows(tiling.height, tiling.rows), skipped == 0), state)

    if tiling.is_one_step:
        return on_step(0, state)
    return lax.fori_loop(jnp.int32(0), -(-ends[-1] // tiling.per_step), on_step, state)


def _reads_each_matrix_about_once(xp: LoweringBackend, lhs: jax.Array, weights: Weights, groups: Groups) -> bool:
    """Whether the rows are so few, on an accelerator, that each may as well read its quantised matrix by itself."""
    rows, count = lhs.shape[0], groups.sizes.shape[0]
    is_few = isinstance(rows, int) and isinstance(count, int) and rows <= _MAX_MEAN_ROWS_TO_FUSE * count
    return is_few and isinstance(weights.matrices, QuantizedView) and xp.is_on_accelerator()


def _row_by_row(xp: LoweringBackend, lhs: jax.Array, weights: Weights, groups: Groups, options: Options) -> jax.Array:
    """One reduction, into which XLA fuses the dequantising. So no wide matrix is stored, and the host never waits."""
    (matrices, bias, matrix_of_group), rows = weights, xp.arange(lhs.shape[0])[:, None]
    is_in_group = (groups.starts[None] <= rows) & (rows < (groups.starts + groups.sizes)[None])
    group = is_in_group.argmax(1)
    numbers = group if matrix_of_group is None else matrix_of_group[group]
    assert isinstance(matrices, QuantizedView)
    real = dequantize(xp, matrices.mapped(lambda leaf: _take(xp, leaf, numbers)))
    sums = (real * lhs[:, None]).sum(2) if options.transpose_b else (real * lhs[..., None]).sum(1)
    sums = sums if bias is None else sums + bias[group].astype(sums.dtype)
    return jnp.where(is_in_group.any(1)[:, None], sums, 0).astype(options.out_dtype)


def products(xp: LoweringBackend, lhs: jax.Array, weights: Weights, groups: Groups, options: Options) -> jax.Array:
    """Multiplies each group's rows by its matrix, and adds its bias. Rows in no group are zero."""
    if _reads_each_matrix_about_once(xp, lhs, weights, groups):
        return _row_by_row(xp, lhs, weights, groups, options)
    (rows, k), (matrices, bias, matrix_of_group) = lhs.shape, weights
    n, count = matrices.shape[1 if options.transpose_b else 2], groups.sizes.shape[0]
    tiling = _Tiling.of(xp, rows, count, k, n, matrix_of_group is None and _is_read_in_place(xp, lhs, matrices))

    def multiply(tile_rows: jax.Array, tile_matrices: jax.Array, factor: Any, tile_bias: Any) -> jax.Array:
        tiles = _take(xp, lhs, tile_rows, fills=True)
        if factor is None and tile_bias is None:
            return _rounded_product(xp, tiles, tile_matrices, options)
        sums = bare_product(xp, tiles, tile_matrices, options)
        sums = sums if factor is None else sums * factor
        sums = sums if tile_bias is None else sums + tile_bias[:, None].astype(sums.dtype)
        return sums.astype(options.out_dtype)

    def zeros() -> jax.Array:
        return jnp.zeros_like(lhs, options.out_dtype, (rows, n))

    def padded() -> jax.Array:
        assert tiling.capacity and not isinstance(matrices, QuantizedView)
        tile_rows = groups.first_rows(tiling.capacity, rows)
        found = multiply(tile_rows, matrices, None, bias).reshape(tile_rows.size, n)
        # A row that is in no tile keeps a place that is out of bounds, and so becomes zero.
        places = jnp.full_like(tile_rows, tile_rows.size, shape=(rows,))
        places = places.at[tile_rows.reshape(-1)].set(xp.arange(tile_rows.size), mode="drop")
        return _take(xp, found, places, fills=True)

    def step(tiles: _Tiles, out: jax.Array) -> jax.Array:
        numbers = tiles.group if matrix_of_group is None else matrix_of_group[tiles.group]
        if isinstance(matrices, QuantizedView):
            chosen = matrices.mapped(lambda leaf: _take(xp, leaf, numbers))
            real, factor = dequantized(xp, chosen, lhs.dtype.name, (1, 2))
            real = xp.stored(real)  # XLA would otherwise store the scales, repeated for each weight.
        else:
            real, factor = _take(xp, matrices, numbers), None
        found = multiply(tiles.rows, real, factor, None if bias is None else bias[tiles.group])
        # Each row of padding gets a place of its own past the end, so that no two places are the same.
        places = tiles.rows.reshape(-1)
        places = jnp.where(places < rows, places, rows + xp.arange(places.size))
        return out.at[places].set(_as_bits(xp, found).reshape(places.size, n), mode="drop", unique_indices=True)

    if tiling.capacity:
        left = Groups(groups.starts + tiling.capacity, (groups.sizes - tiling.capacity).clip(0))
        out, left = _padded_if_it_pays(tiling, groups, left, padded, zeros)
    else:
        out, left = zeros(), groups
    return _from_bits(_over_tiles(tiling, left, step, _as_bits(xp, out)), out.dtype)


def outer_products(xp: LoweringBackend, lhs: jax.Array, rhs: jax.Array, groups: Groups, options: Options) -> jax.Array:
    """Gives `lhs[rows].T @ rhs[rows]` for the rows of each group.

    A group's tiles are added up one after another, so the sum is the same on every run. A group that exceeds the
    capacity is left whole to the loop, so that its sum is rounded once.
    """
    (rows, k), n, count = lhs.shape, rhs.shape[1], groups.sizes.shape[0]
    tiling = _Tiling.of(xp, rows, count, k, n, _is_read_in_place(xp, lhs, rhs))

    def operands(tile_rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _take(xp, lhs, tile_rows, fills=True), _take(xp, rhs, tile_rows, fills=True)

    def zeros() -> jax.Array:
        return jnp.zeros_like(lhs, options.out_dtype, (count, k, n))

    def padded() -> jax.Array:
        assert tiling.capacity
        return _rounded_product(xp, *operands(groups.first_rows(tiling.capacity, rows)), options)

    def add(state: tuple[jax.Array, jax.Array], tile: tuple[jax.Array, ...]) -> tuple[Any, None]:
        (out, total), (product, group, is_first) = state, tile
        total = jnp.where(is_first, 0, total) + product
        rounded = _as_bits(xp, total.astype(options.out_dtype))
        return (lax.dynamic_update_index_in_dim(out, rounded, group, 0), total), None

    def step(tiles: _Tiles, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        sums = bare_product(xp, *operands(tiles.rows), options)
        return lax.scan(add, state, (sums, tiles.group, tiles.is_first))[0]

    if tiling.capacity:
        left = groups._replace(sizes=jnp.where(groups.sizes > tiling.capacity, groups.sizes, 0))
        out, left = _padded_if_it_pays(tiling, groups, left, padded, zeros)
    else:
        out, left = zeros(), groups
    accumulator = dtypes.accumulator(lhs.dtype.name, rhs.dtype.name, options.out_dtype)
    total = jnp.zeros_like(lhs, jax.dtypes.canonicalize_dtype(accumulator), (k, n))
    return _from_bits(_over_tiles(tiling, left, step, (_as_bits(xp, out), total))[0], out.dtype)
