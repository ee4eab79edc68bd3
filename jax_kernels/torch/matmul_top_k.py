"""matmul_top_k on torch tensors, and its plain version."""

import functools

import torch
from torch import Tensor

from jax_kernels.operations.matmul_top_k import MATMUL_TOP_K, Operands, Options, plain
from jax_kernels.operations.operation import Results
from jax_kernels.operations.quantized_products import QUANTIZED_MATMUL_TOP_K, QUANTIZED_SEARCH_DERIVATIVES
from jax_kernels.operations.search_derivatives import GRADIENTS, TANGENT
from jax_kernels.torch import binding, quantized, shortcut
from jax_kernels.torch.custom_op import Torch, calls
from jax_kernels.torch.matmul import bare_product
from jax_kernels.torch.quantized import Quantized
from jax_kernels.torch.top_k import TopK


def matmul_top_k(
    queries: Tensor,
    database: Tensor | Quantized,
    k: int,
    *,
    bias: Tensor | None = None,
    implementation: str | None = None,
) -> TopK:
    """`top_k(queries @ database.T + bias, k)` with float32 scores, in under 1 GB of extra memory.

    Args:
      queries: `[..., d]` real numbers.
      database: `[n, d]` real numbers, or a Quantized.
      k: from 0 to n.
      bias: `[n]`, or `[..., n]` with a row for each query. Rows with -inf rank last, and keep their indices.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      float32 scores and int64 indices, both `[..., k]`.

    >>> database = torch.tensor([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]])
    >>> jkt.matmul_top_k(torch.ones(2), database, 2)[1]
    tensor([1, 2])
    """
    if isinstance(database, Quantized):
        return _quantized_matmul_top_k(queries, database, bias, k, implementation)
    return shortcut.call(_matmul_top_k, queries, database, bias, k, implementation)


def product(xp: Torch, queries: Tensor, rows: Tensor) -> Tensor:
    """TF32 changes which neighbours are found. Its switch is the process's, so where it is on, float64 serves."""
    settings = torch.backends.cuda.matmul if xp.device.type == "cuda" else torch.backends.mkldnn.matmul
    is_rounded = settings.fp32_precision not in ("ieee", "none") and max(queries.itemsize, rows.itemsize) > 2
    return bare_product(xp, queries, rows.mT, "float64" if is_rounded else "float32")


def _plain(xp: Torch, x: Operands, options: Options) -> Results:
    return plain(xp, x, options, functools.partial(product, xp))


_SCHEMA = "(Tensor queries, Tensor database, Tensor? bias, SymInt k, str? implementation) -> (Tensor, Tensor)"
binding.Binding(MATMUL_TOP_K, _SCHEMA, _plain)
_matmul_top_k = binding.public(MATMUL_TOP_K, autocast=("queries", "database"), pack=TopK)

quantized.bind(QUANTIZED_MATMUL_TOP_K, "SymInt k", "(Tensor, Tensor)", _plain)
_quantized_matmul_top_k = quantized.public(QUANTIZED_MATMUL_TOP_K, autocast=("queries",), pack=TopK)

# These have no kernels, so they need not be ops.
calls.update({each.name: each.unfused for each in (TANGENT, GRADIENTS, *QUANTIZED_SEARCH_DERIVATIVES) if each.unfused})
