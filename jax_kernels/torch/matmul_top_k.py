"""matmul_top_k on torch tensors, and its plain version."""

import functools

import torch
from torch import Tensor

from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.search import MATMUL_TOP_K_RULES, plain
from jax_kernels.operations.search.definition import MATMUL_TOP_K, MatmulTopKOperands, MatmulTopKOptions
from jax_kernels.torch import binding, quantized, replay
from jax_kernels.torch.custom_op import TorchBackend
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
    return replay.call(_matmul_top_k, queries, database, bias, k, implementation)


def scores_product(xp: TorchBackend, queries: Tensor, rows: Tensor) -> Tensor:
    """`queries @ rows.mT`, in at least the precision of float32, for the plain versions of the searches.

    TF32 changes which neighbours are found. Its switch applies to the whole process, so where it is on, the product is
    computed in float64 instead.
    """
    settings = torch.backends.cuda.matmul if xp.device.type == "cuda" else torch.backends.mkldnn.matmul
    would_lose_precision = settings.fp32_precision not in ("ieee", "none") and max(queries.itemsize, rows.itemsize) > 2
    return bare_product(xp, queries, rows.mT, "float64" if would_lose_precision else "float32")


def _plain(xp: TorchBackend, x: MatmulTopKOperands, options: MatmulTopKOptions) -> Results:
    return plain.matmul_top_k(xp, x, options, functools.partial(scores_product, xp))


binding.bind(MATMUL_TOP_K_RULES, _plain)
_matmul_top_k = binding.public_body(MATMUL_TOP_K, autocast=("queries", "database"), pack=TopK)
_quantized_matmul_top_k = quantized.public_body(MATMUL_TOP_K, autocast=("queries",), pack=TopK)
