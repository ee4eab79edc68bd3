"""knn on torch tensors, and its plain version."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.search import KNN_RULES, plain
from jax_kernels.operations.search.definition import KNN, KnnOperands, KnnOptions
from jax_kernels.torch import binding, quantized, replay
from jax_kernels.torch.custom_op import TorchBackend
from jax_kernels.torch.matmul_top_k import scores_product
from jax_kernels.torch.quantized import Quantized


class Neighbours(NamedTuple):
    scores: Tensor
    indices: Tensor


def knn(
    queries: Tensor,
    database: Tensor | Quantized,
    k: int,
    *,
    metric: str = "l2",
    mask: Tensor | None = None,
    exclude: Tensor | None = None,
    norms: Tensor | None = None,
    implementation: str | None = None,
) -> Neighbours:
    """Each query's k nearest rows, exactly: best first, and the lower index first among equals.

    Autocast leaves its operands as they are, as it does those of `torch.cdist`.

    Args:
      queries: `[..., d]` real numbers.
      database: `[n, d]` real numbers, or a Quantized. A row that holds NaN is never returned.
      k: it may exceed n. Slots that are left over hold index -1 and the worst score, +inf or -inf.
      metric: "l2" gives squared distances, computed from differences. "cosine" and "dot" give similarities. A zero
        vector has cosine 0.
      mask: `[n]` or `[..., n]` booleans, true for the rows that may be returned.
      exclude: `[..., e]` indices of rows that may not be returned. Negative ones mean nothing.
      norms: `[n]`, the rows' squared norms summed in float32, if you keep them. They save a little time.
      implementation: "cute" demands a kernel, "xla" takes plain torch, and None takes the faster that applies.

    Returns:
      A named tuple of float32 `scores` and int64 `indices`, both `[..., k]`.

    >>> points = torch.tensor([[0.0, 0.0], [3.0, 4.0], [1.0, 0.0]])
    >>> jkt.knn(points, points, 1, exclude=torch.arange(3)[:, None]).scores[:, 0]
    tensor([ 1., 20.,  1.])
    """
    if isinstance(database, Quantized):
        return _quantized_knn(queries, database, mask, exclude, norms, k, metric, implementation)
    return replay.call(_knn, queries, database, mask, exclude, norms, k, metric, implementation)


def _squared_distances(queries: Tensor, rows: Tensor) -> Tensor:
    """The squared distance from each query to each row, computed from differences.

    `cdist` does not store the differences, but it takes a square root. In float64, squaring that again loses nothing.
    """
    return torch.cdist(queries.double(), rows.double(), compute_mode="donot_use_mm_for_euclid_dist").square_()


def _plain(xp: TorchBackend, x: KnnOperands, options: KnnOptions) -> Results:
    return plain.knn(xp, x, options, functools.partial(scores_product, xp), _squared_distances, depth=2)


binding.bind(KNN_RULES, _plain)
_knn = binding.public_body(KNN, pack=Neighbours)
_quantized_knn = quantized.public_body(KNN, pack=Neighbours)
