"""Index: a database with a narrow copy of its rows, by which knn's filter reads a half or a quarter of the bytes."""

import functools

from jax_kernels.operations.core.rules import Rules
from jax_kernels.operations.index import launches
from jax_kernels.operations.index.definition import INDEX_SEARCH, plain
from jax_kernels.operations.search import derivative, sharding

RULES = (
    Rules(
        operation=INDEX_SEARCH,
        plain=plain,
        is_composite=True,
        plan=launches.plan,
        merge=functools.partial(sharding.merge_knn, INDEX_SEARCH),
        jvp=functools.partial(derivative.knn_jvp, INDEX_SEARCH),
        vjp=derivative.knn_vjp,
        saves=("queries", "database", "indices"),
    ),
)
