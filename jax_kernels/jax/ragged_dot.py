"""jk.ragged_dot, and its plain version, which is also its specification.

XLA's own ragged product multiplies every row by every matrix. The plain version is made of those in ragged_tiles.py.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.jax import binding, ragged_tiles
from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.jax.matmul import check_reduction_order, result_dtype, with_precision
from jax_kernels.jax.quantized import Quantized
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.matmul import definition as matmul
from jax_kernels.operations.quantized.fp8_activations import name_of
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.operations.ragged_dot import RULES, quantized
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT, Operands, Options, group_edges, is_outer
from jax_kernels.operations.ragged_dot.plain import flat_edges, flat_rows, regrouped, shares_matrices
from jax_kernels.runtime.shapes import is_empty, is_one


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
    compute_dtype: DTypeLike | None = None,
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
      compute_dtype: float8_e4m3fn to round the activations to that, in blocks of 128, beside fp8 weights.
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
    operands, options = binding.check_arguments(RAGGED_DOT, arrays, transpose_rhs, out_dtype, name_of(compute_dtype))
    out = binding.run(RAGGED_DOT, operands, with_precision(operands, options, precision), implementation)
    return out if out_sharding is None else jax.reshard(out, out_sharding)


def _plain(xp: LoweringBackend, x: Operands, options: Options) -> Results:
    (out,), batch_rank = RAGGED_DOT.result_types(x, options), x.sizes.ndim - 1
    if is_empty(x.sizes.shape, x.lhs.shape[:-1]) or (is_empty(x.lhs.shape) and x.bias is None):
        return [jnp.zeros(out.shape, out.dtype)]
    if options.compute_dtype:
        return quantized.call_rounded(xp, x, options)
    if quantized.dequantizes_all(xp, x, options):
        return quantized.call_dequantized(xp, x, options)
    if isinstance(x.rhs, QuantizedView):
        x, options = quantized.with_real_lhs(xp, x, options)
    batch, dtype = out.shape[:batch_rank], jax.dtypes.canonicalize_dtype(out.dtype).name
    lhs, product = flat_rows(xp, x.lhs, batch), matmul.Options(dtype, precision=options.precision)
    if is_outer(x):
        rhs = flat_rows(xp, x.rhs.mT if options.transpose_rhs else x.rhs, batch)
        groups = ragged_tiles.Groups.between(flat_edges(xp, x, batch))
        return [
            ragged_tiles.outer_products(xp, lhs, rhs, groups, product._replace(transpose_a=True)).reshape(out.shape)
        ]
    matrices = x.rhs.reshape(math.prod(x.rhs.shape[:-2]), *x.rhs.shape[-2:])
    multiply = functools.partial(ragged_tiles.products, xp, options=product._replace(transpose_b=options.transpose_rhs))
    if shares_matrices(x, batch) and (x.bias is None or all(map(is_one, x.bias.shape[:batch_rank]))):
        (order, sizes), bias = regrouped(xp, x, batch), None if x.bias is None else x.bias[(0,) * batch_rank]
        groups = ragged_tiles.Groups.between(group_edges(xp, sizes, None, lhs.shape[0]))
        flat = multiply(lhs[order], ragged_tiles.Weights(matrices, bias), groups)
        return [flat[jnp.argsort(order)].reshape(out.shape)]
    weights = ragged_tiles.Weights(matrices, None if x.bias is None else flat_rows(xp, x.bias, batch))
    if tuple(x.rhs.shape[:batch_rank]) != tuple(batch):
        numbers = xp.arange(matrices.shape[0]).reshape(x.rhs.shape[:-2])
        weights = weights._replace(matrix_of_group=jnp.broadcast_to(numbers, (*batch, numbers.shape[-1])).reshape(-1))
    return [multiply(lhs, weights, ragged_tiles.Groups.between(flat_edges(xp, x, batch))).reshape(out.shape)]


binding.bind(RULES, _plain)
