"""Maps a search's operands to the kernels' inputs: which axes are merged, and which operands are cast or copied.

The operands have the same rank, with batch axes that broadcast: queries [..., m, d], database [..., n, d], and
optionally its scales [..., n, 1], bias [..., m or 1, n], exclude [..., m or 1, e] and norms [..., 1, n]. The kernels
take one batch axis, of databases, into which the first few axes are merged. All later axes are merged into the queries'
axis, so that a database is read once for all of them.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.search.planning.summaries import NARROW_DTYPES
from jax_kernels.operations.core.preparation import Preparation, row_unit, vector_dtype
from jax_kernels.runtime.shapes import Extent, Shape, broadcast, is_one
from jax_kernels.runtime.tunable import Array

# Each row of the bias becomes a member of the kernels' batch only if it serves this many queries, which fill a tile.
# For fewer, it is not worth reading the database again.
_TILE_QUERIES = 128


@dataclasses.dataclass(frozen=True)
class PreparedSearch:
    steps: Mapping[str, Preparation]  # the steps that turn each operand into a kernel's input, by its name
    leading_shape: tuple[Extent, ...]  # the results' shape without its last axis, k
    per_query: bool  # whether the bias differs among the queries of one member of the kernels' batch
    bias_is_in_order: bool  # whether equal runs of queries take the bias's rows in order

    @property
    def is_narrow(self) -> bool:
        """Whether the database has 8-bit entries, which the kernels widen to 16 bits."""
        return self.steps["database"].dtype in NARROW_DTYPES and ITEM_BYTES.get(self.steps["queries"].dtype, 0) > 1

    @property
    def product_dtype(self) -> str:
        """The type of both operands as the first GEMM multiplies them."""
        if self.is_narrow:
            return "float16" if self.steps["queries"].dtype == "float16" else "bfloat16"
        return self.steps["database"].dtype

    def copies(self, operands: Mapping[str, Array]) -> list[str]:
        """Says in words which operands must be copied, and why."""
        return [f"{name} ({change})" for name, steps in self.steps.items() if (change := steps.changes(operands[name]))]


def _query_dtype(queries: str, database: str) -> str:
    """The type in which the kernels take the queries, which holds them exactly. Any that none takes stays as it is."""
    if queries == database and queries not in NARROW_DTYPES:
        return queries
    if queries in NARROW_DTYPES:  # Every 16-bit type holds them.
        return "float16" if database in NARROW_DTYPES else database
    return "float32" if queries in ITEM_BYTES and ITEM_BYTES.get(database, 0) > 1 else queries


def _varying_rank(shape: Shape) -> int:
    """The number of axes up to and including the last one whose size is not 1."""
    return max((axis + 1 for axis, size in enumerate(shape) if not is_one(size)), default=0)


def prepare(operands: Mapping[str, Array], *, pads_rows: bool = True, pads_queries: bool = True) -> PreparedSearch:
    """Works out how each operand is cast, padded to whole multiples of 16 bytes, broadcast and reshaped."""
    (queries, database), bias = (operands[name] for name in ("queries", "database")), operands.get("bias")
    leading_shape: Any = broadcast(
        [x.shape[:-1] if name == "queries" else (*x.shape[:-2], 1) for name, x in operands.items()]
    )
    # The first `batch_rank` axes become the kernels' batch, and the rest their queries.
    batch_rank = max(_varying_rank(operands[name].shape[:-2]) for name in ("database", "norms") if name in operands)
    bias_rank = _varying_rank(bias.shape[:-1]) if bias else 0
    queries_per_bias_row = math.prod(leading_shape[bias_rank:])
    per_query = (
        bias_rank > batch_rank and isinstance(queries_per_bias_row, int) and queries_per_bias_row < _TILE_QUERIES
    )
    if not per_query:
        batch_rank = max(batch_rank, bias_rank)
    folded_shape = math.prod(leading_shape[:batch_rank]), math.prod(leading_shape[batch_rank:])

    def for_each_query(x: Array, dtype: str, pad: int) -> Preparation:
        return Preparation(dtype, False, pad, (*leading_shape, x.shape[-1] + pad), (*folded_shape, x.shape[-1] + pad))

    def for_each_database(x: Array, dtype: str, pad: int, tail: tuple[Extent, ...]) -> Preparation:
        batch_shape = leading_shape[:batch_rank] if _varying_rank(x.shape[:-2]) else x.shape[:batch_rank]
        return Preparation(
            dtype,
            False,
            pad,
            (*batch_shape, *x.shape[batch_rank:-1], x.shape[-1] + pad),
            (math.prod(batch_shape), *tail),
        )

    (n, d), dtype = database.shape[-2:], database.dtype
    query_pad, pad = (-d % row_unit(dtype) if pads else 0 for pads in (pads_queries, pads_rows))
    steps = {
        "queries": for_each_query(queries, _query_dtype(queries.dtype, dtype), query_pad),
        "database": for_each_database(database, dtype, pad, (n, d + pad)),
    }
    if bias:
        dtype = "bool" if bias.dtype == "bool" else vector_dtype(bias.dtype)
        steps["bias"] = Preparation(dtype, False, 0, bias.shape, (math.prod(bias.shape[:-1]), n))
    if "scales" in operands:
        steps["scales"] = for_each_database(operands["scales"], "float32", 0, (n,))
    if "norms" in operands:
        steps["norms"] = for_each_database(operands["norms"], "float32", 0, (n,))
    if "exclude" in operands:
        steps["exclude"] = for_each_query(operands["exclude"], operands["exclude"].dtype, 0)
    bias_is_in_order = not bias or bias.shape[:bias_rank] == leading_shape[:bias_rank]
    return PreparedSearch(steps, leading_shape, per_query, bias_is_in_order)
