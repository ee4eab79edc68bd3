"""The operation behind `Index.search`. It is knn with the index's further arrays, and has the same results."""

import dataclasses

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Results, extended
from jax_kernels.operations.search.definition import KNN, KnnOperands, KnnOptions
from jax_kernels.runtime.shapes import Tensor

INDEX_SEARCH = dataclasses.replace(
    KNN,
    name="index_search",
    operands=extended(
        KnnOperands, "IndexOperands", dict.fromkeys(("scan", "scales", "terms", "frame"), (Tensor, None))
    ),
    axes=str(KNN.axes).replace("->", ", scan: n s, scales: 1 n, terms: 1 n, frame: 1 f ->"),
)


def plain(xp: Backend, x: Operands, options: KnnOptions) -> Results:
    return xp.call(KNN, KnnOperands(*x[: len(KnnOperands._fields)]), options)
