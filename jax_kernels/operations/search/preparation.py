"""How a search is put to the kernels: which axes fold, which types are searched, and which operands must be copied.

The operands have one rank, with batch axes that broadcast: queries [..., m, d], database [..., n, d], and optionally
its scales [..., n, 1], bias [..., m or 1, n], exclude [..., m or 1, e] and norms [..., 1, n]. The kernels take one
batch axis, of databases. All the axes after it are just more queries, so that a database is read once for all of them.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jax_kernels.kernels.gemm.planning.dense import FP8, NARROW
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.operations.core.preparation import Preparation, row_unit, vector_dtype
from jax_kernels.runtime.shapes import Extent, Shape, broadcast, is_one
from jax_kernels.runtime.tunable import Array

# A row of the bias that serves fewer queries than a tile has is no reason to read the database again.
_TILE_QUERIES = 128


@dataclasses.dataclass(frozen=True)
class PreparedSearch:
    steps: Mapping[str, Preparation]  # for each operand
    leading: tuple[Extent, ...]  # the results' shape without k
    per_query: bool  # whether the bias differs among the queries of one member of the kernels' batch
    is_in_order: bool  # whether equal runs of queries take the bias's rows in order

    @property
    def is_narrow(self) -> bool:
        """Whether the kernels widen the database."""
        return self.steps["database"].dtype in NARROW and ITEM_BYTES.get(self.steps["queries"].dtype, 0) > 1

    @property
    def product_dtype(self) -> str:
        if self.is_narrow:
            return "float16" if self.steps["queries"].dtype == "float16" else "bfloat16"
        return self.steps["database"].dtype

    def copies(self, operands: Mapping[str, Array]) -> list[str]:
        return [f"{name} ({change})" for name, steps in self.steps.items() if (change := steps.changes(operands[name]))]


def _dtypes(queries: str, database: str) -> tuple[str, str]:
    """The types that hold both exactly. Only the queries may be the wider, as float32 beside bfloat16 or 8 bits."""
    if queries == database or (queries, database) == ("float32", "bfloat16"):
        return queries, database
    if queries not in ITEM_BYTES or database not in ITEM_BYTES or (database in NARROW and queries not in FP8):
        return queries, database
    others = {queries, database} - set(FP8)
    common = "float32" if len(others) == 2 else next(iter(others), database)
    return common, common


def _varying(shape: Shape) -> int:
    """How many axes there are up to the last that is not broadcast."""
    return max((axis + 1 for axis, size in enumerate(shape) if not is_one(size)), default=0)


def prepare(operands: Mapping[str, Array]) -> PreparedSearch:
    (queries, database), bias = (operands[name] for name in ("queries", "database")), operands.get("bias")
    leading: Any = broadcast(
        [x.shape[:-1] if name == "queries" else (*x.shape[:-2], 1) for name, x in operands.items()]
    )
    kept = max(_varying(operands[name].shape[:-2]) for name in ("database", "norms") if name in operands)
    biased = _varying(bias.shape[:-1]) if bias else 0
    each = math.prod(leading[biased:])
    per_query = biased > kept and isinstance(each, int) and each < _TILE_QUERIES
    kept = kept if per_query else max(kept, biased)
    folded = math.prod(leading[:kept]), math.prod(leading[kept:])

    def for_queries(x: Array, dtype: str, pad: int) -> Preparation:
        return Preparation(dtype, False, pad, (*leading, x.shape[-1] + pad), (*folded, x.shape[-1] + pad))

    def for_batch(x: Array, dtype: str, pad: int, tail: tuple[Extent, ...]) -> Preparation:
        outer = leading[:kept] if _varying(x.shape[:-2]) else x.shape[:kept]
        return Preparation(dtype, False, pad, (*outer, *x.shape[kept:-1], x.shape[-1] + pad), (math.prod(outer), *tail))

    (n, d), (query_dtype, dtype) = database.shape[-2:], _dtypes(queries.dtype, database.dtype)
    pad = -d % row_unit(dtype)
    steps = {
        "queries": for_queries(queries, query_dtype, pad),
        "database": for_batch(database, dtype, pad, (n, d + pad)),
    }
    if bias:
        dtype = "bool" if bias.dtype == "bool" else vector_dtype(bias.dtype)
        steps["bias"] = Preparation(dtype, False, 0, bias.shape, (math.prod(bias.shape[:-1]), n))
    if "scales" in operands:
        steps["scales"] = for_batch(operands["scales"], "float32", 0, (n,))
    if "norms" in operands:
        steps["norms"] = for_batch(operands["norms"], "float32", 0, (n,))
    if "exclude" in operands:
        steps["exclude"] = for_queries(operands["exclude"], operands["exclude"].dtype, 0)
    return PreparedSearch(steps, leading, per_query, not bias or bias.shape[:biased] == leading[:biased])
