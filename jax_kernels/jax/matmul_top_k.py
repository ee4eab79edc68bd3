"""jk.matmul_top_k, and its plain version, which is also its specification."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_kernels.jax import binding
from jax_kernels.jax.lowering import Site
from jax_kernels.jax.matmul import bare_product, with_precision
from jax_kernels.operations import matmul
from jax_kernels.operations.matmul_top_k import MATMUL_TOP_K, Operands, Options, in_blocks
from jax_kernels.operations.operation import Results


def matmul_top_k(
    queries: ArrayLike,
    database: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`top_k(queries @ database.T + bias, k)` with float32 scores, in under 1 GB of extra memory.

    Args:
      queries: [..., d].
      database: [n, d].
      bias: [n]. A float32 `-0.5 * |row|^2` gives L2 search. Rows with -inf rank last, and keep their indices.
      precision: for float32 operands. None means HIGHEST, because TF32 changes which neighbours are found.

    Returns:
      float32 scores and int32 indices, both [..., k].

    >>> database = jnp.array([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]])
    >>> jk.matmul_top_k(jnp.array([1.0, 1.0]), database, 2)[1].tolist()
    [1, 2]
    """
    operands, options = binding.checked(MATMUL_TOP_K, (queries, database, bias), k)
    options = with_precision(operands, options, lax.Precision.HIGHEST if precision is None else precision)
    return binding.run(MATMUL_TOP_K, operands, options, implementation)


def _rows(database: jax.Array, start: Any, size: int) -> jax.Array:
    """They are sliced as integers, inside the loop: the CPU would first widen all of a 16-bit database to float32."""
    if database.dtype.itemsize > 2 or database.dtype == jnp.bool_:
        return lax.dynamic_slice_in_dim(database, start, size, -2)
    database, start = lax.optimization_barrier((database, start))
    bits = lax.bitcast_convert_type(database, f"uint{8 * database.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.dynamic_slice_in_dim(bits, start, size, -2), database.dtype)


def _plain(site: Site, x: Operands, options: Options) -> Results:
    own = matmul.Options("float32", transpose_b=True, precision=options.precision)
    return in_blocks(site, x, options, lambda *block: bare_product(site, x.queries, _rows(x.database, *block), own))


binding.bind(MATMUL_TOP_K, _plain)
