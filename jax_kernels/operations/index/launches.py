"""The plan of `Index.search`. The first pass of knn's pipeline reads the narrow copy, and the last kernel the rows."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_kernels.kernels.search.planning import index_queries
from jax_kernels.kernels.search.planning.arguments import INDEX_METRIC
from jax_kernels.kernels.search.planning.summaries import NARROW_DTYPES, SUMMARIES
from jax_kernels.operations.core.arrays import varying_rank
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, present
from jax_kernels.operations.core.rules import Plan
from jax_kernels.operations.search import pipeline
from jax_kernels.operations.search.definition import KnnOptions
from jax_kernels.operations.search.execution import Search
from jax_kernels.runtime.shapes import Tensor
from jax_kernels.runtime.tunable import Array

# float32 holds all numbers of these types, and the kernels score rows of them.
_DTYPES = ("float32", "bfloat16", "float16", *NARROW_DTYPES)
_PIPELINE_NAMES = {"database": "rows", "scan": "database", "mask": "bias", "terms": "norms"}


class _IndexSearch(Search):
    """A search whose first pass takes the copy as its database, and the rows' terms in place of their norms."""

    @property
    def _options(self) -> Any:
        return dataclasses.replace(super()._options, metric=INDEX_METRIC)

    def _prepared_operands(self, xp: Backend, operands: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rows = xp.dense(operands["rows"].reshape(1, *operands["rows"].shape[-2:]))
        return super()._prepared_operands(xp, operands) | {"rows": rows, "frame": operands["frame"].reshape(-1)}

    def _search_block(self, xp: Backend, x: Mapping[str, Tensor]) -> Sequence[Tensor]:
        queries = xp.dense(xp.cast(x["queries"], "float32"))
        options = index_queries.Options(str(self.problem.metric), x["database"].shape[-1])
        scaled, lines = xp.launch(index_queries.INDEX_QUERIES, [queries, x["frame"]], options)
        summaries = xp.launch(SUMMARIES, [scaled, *(x[name] for name in self._input_names[1:])], self._options)
        filters = {name: x[name] for name in ("bias", "bias_rows", "exclude") if name in x}
        return self._verify(xp, {"queries": queries, "database": x["rows"], **filters, "lines": lines}, summaries)


def pipeline_operands(x: Operands) -> dict[str, Any]:
    """The operands under the pipeline's names."""
    return {_PIPELINE_NAMES.get(name, name): each for name, each in present(x).items()}


def search_for(types: Operands, options: KnnOptions) -> Search | str:
    """Plans the search of an index, or gives the reason why the kernels do not serve it."""
    inputs = {name: x for name, x in pipeline_operands(types).items() if name not in ("rows", "frame")}
    strided = [name for name, x in inputs.items() if not x.is_dense]
    # Its memory is reckoned as if the first pass rounded queries of float32 that have the copy's width.
    inputs["queries"] = Array((*types.queries.shape[:-1], types.scan.shape[-1]), "float32")
    found = pipeline.search_for(inputs, strided, options.k, options.metric, options.index_dtype)
    return found if isinstance(found, str) else _IndexSearch(**vars(found))


def plan(types: Operands, options: KnnOptions, devices: int) -> Plan | str:
    """Plans `Index.search`. A call that it refuses goes to knn, whose own kernels may serve it."""
    if types.queries.dtype not in _DTYPES or types.database.dtype not in _DTYPES:
        return "float32 does not hold the queries or the rows"
    if varying_rank([types.database, types.scan, types.scales, types.terms, types.frame], len(types.scan.shape) - 2):
        return "each member of the batch has an index of its own"
    if isinstance(search := search_for(types, options), str):
        return search
    return Plan(lambda xp, x: search.run(xp, pipeline_operands(x))[:2])
