"""knn on torch tensors, and its plain version."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from jax_kernels.operations.knn import KNN, Operands, Options, plain
from jax_kernels.operations.operation import Results
from jax_kernels.operations.quantized_products import QUANTIZED_KNN
from jax_kernels.torch import binding, quantized, shortcut
from jax_kernels.torch.custom_op import Torch
from jax_kernels.torch.matmul_top_k import product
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
    """`jk.knn` on torch tensors, with int64 indices. As `torch.cdist`, it is never narrowed by autocast."""
    if isinstance(database, Quantized):
        return _quantized_knn(queries, database, mask, exclude, norms, k, metric, implementation)
    return shortcut.call(_knn, queries, database, mask, exclude, norms, k, metric, implementation)


def _distances(queries: Tensor, rows: Tensor) -> Tensor:
    """`cdist` stores no differences, but takes their root. In float64, squaring that again loses nothing."""
    return torch.cdist(queries.double(), rows.double(), compute_mode="donot_use_mm_for_euclid_dist").square_()


def _plain(xp: Torch, x: Operands, options: Options) -> Results:
    return plain(xp, x, options, functools.partial(product, xp), _distances, depth=2)


_SCHEMA = (
    "(Tensor queries, Tensor database, Tensor? mask, Tensor? exclude, Tensor? norms, SymInt k, str metric, "
    "str? implementation) -> (Tensor, Tensor)"
)
binding.Binding(KNN, _SCHEMA, _plain)
_knn = binding.public(KNN, pack=Neighbours)

quantized.bind(QUANTIZED_KNN, "SymInt k, str metric", "(Tensor, Tensor)", _plain)
_quantized_knn = quantized.public(QUANTIZED_KNN, pack=Neighbours)
