"""jk.ragged_dot, and its plain version, which is also its specification."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.jax import binding
from jax_kernels.jax.lowering import Site
from jax_kernels.jax.matmul import result_dtype, with_precision
from jax_kernels.operations.operation import Results
from jax_kernels.operations.ragged_dot import RAGGED_DOT, Operands, Options, accumulator, group_ends, is_outer
from jax_kernels.runtime.backend import is_empty


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    *,
    transpose_rhs: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Multiplies each run of `group_sizes[g]` rows of `lhs` by `rhs[g]`, as `lax.ragged_dot` does.

    Rows past the last group are zero, groups past the last row are cut, and a negative size counts as zero.

    Args:
      lhs: [m, k].
      rhs: [groups, k, n], or [groups, n, k] with `transpose_rhs`.
      group_sizes: [groups] integers. They are read on the device.

    >>> rhs = jnp.array([[[2.0]], [[3.0]]])
    >>> jk.ragged_dot(jnp.ones((4, 1)), rhs, jnp.array([1, 2]))[:, 0].tolist()
    [2.0, 3.0, 3.0, 0.0]
    """
    out_dtype = result_dtype(lhs, rhs, preferred_element_type)
    operands, options = binding.checked(RAGGED_DOT, (lhs, rhs, group_sizes), transpose_rhs, out_dtype)
    return binding.run(RAGGED_DOT, operands, with_precision(operands, options, precision), implementation)


def _plain(site: Site, x: Operands, options: Options) -> Results:
    """The members of a batch are laid end to end, each with a group for its last rows."""
    (out,), rank, dtype = RAGGED_DOT.results(x, options), x.sizes.ndim - 1, accumulator(x, options)
    if is_empty(*(each.shape for each in x)):
        return [jnp.zeros(out.shape, out.dtype)]
    sets, m = math.prod(out.shape[:rank]), x.lhs.shape[-2]
    lhs, rhs, sizes = (jnp.broadcast_to(y, out.shape[:rank] + y.shape[rank:]).reshape(sets, *y.shape[rank:]) for y in x)
    lhs, rhs = (y.astype(dtype if "cpu" in site.platforms else y.dtype) for y in (lhs, rhs))
    rows, ends = lax.collapse(lhs, 0, 2), group_ends(site, sizes, m)
    sizes = jnp.diff(ends, prepend=jnp.int32(0))
    sizes = (jnp.concatenate([sizes, m - ends[:, -1:]], 1) if sets != 1 else sizes).reshape(-1)
    if is_outer(x):
        numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())
        sums = lax.ragged_dot_general(rows, lax.collapse(rhs, 0, 2), sizes, numbers, options.precision, dtype)
        return [sums.reshape(sets, -1, *sums.shape[1:])[:, : ends.shape[1]].astype(out.dtype).reshape(out.shape)]
    rhs = jnp.pad(rhs.mT if options.transpose_rhs else rhs, ((0, 0), (0, int(sets != 1)), (0, 0), (0, 0)))
    sums = lax.ragged_dot(rows, lax.collapse(rhs, 0, 2), sizes, options.precision, dtype)
    is_grouped = (site.arange(m)[None] < ends[:, -1:]).reshape(-1, 1)
    return [jnp.where(is_grouped, sums, 0).astype(out.dtype).reshape(out.shape)]


binding.bind(RAGGED_DOT, _plain)
