"""jk.matmul_top_k, and its plain version, which is also its specification."""

import functools
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_kernels.jax import binding
from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.jax.matmul import bare_product, with_precision
from jax_kernels.jax.quantized import Quantized
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.matmul import definition as matmul
from jax_kernels.operations.search import MATMUL_TOP_K_RULES, plain
from jax_kernels.operations.search.definition import MATMUL_TOP_K, MatmulTopKOperands, MatmulTopKOptions


def matmul_top_k(
    queries: ArrayLike,
    database: ArrayLike | Quantized,
    k: int,
    *,
    bias: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`top_k(queries @ database.T + bias, k)` with float32 scores, in under 1 GB of extra memory.

    Args:
      queries: `[..., d]` real numbers.
      database: `[n, d]` real numbers, or a Quantized.
      k: from 0 to n.
      bias: `[n]`, or `[..., n]` with a row for each query. Rows with -inf rank last, and keep their indices.
      precision: for float32 operands. None means HIGHEST, because TF32 changes which neighbours are found. The kernels
        are exact in float32 whatever it is.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      float32 scores and int32 indices, both `[..., k]`.

    >>> database = jnp.array([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]])
    >>> jk.matmul_top_k(jnp.array([1.0, 1.0]), database, 2)[1].tolist()
    [1, 2]
    """
    operands, options = binding.check_arguments(MATMUL_TOP_K, (queries, database, bias), k)
    options = with_precision(operands, options, lax.Precision.HIGHEST if precision is None else precision)
    return binding.run(MATMUL_TOP_K, operands, options, implementation)


def scores_product(xp: LoweringBackend, precision: Any, queries: jax.Array, rows: jax.Array) -> jax.Array:
    """`queries @ rows.mT`, summed in at least float32, for the plain versions of the searches."""
    return bare_product(xp, queries, rows, matmul.Options("float32", transpose_b=True, precision=precision))


def _plain(xp: LoweringBackend, x: MatmulTopKOperands, options: MatmulTopKOptions) -> Results:
    return plain.matmul_top_k(xp, x, options, functools.partial(scores_product, xp, options.precision))


binding.bind(MATMUL_TOP_K_RULES, _plain)
