"""Exact search: each query's best k rows of a database, from summaries of chunks of the scores.

A chunk is a run of consecutive rows. One pass over the database keeps, for each query, only the largest score of each
chunk (summaries.py). Every winner lies in the k best chunks, the earlier first among equals. Those are scored again, by
the same instructions in the same order and so to the same bits, and the winners are selected among them (finalists.py).
Where rows are wide, the pass also keeps each chunk's second largest score, its runner-up, and only chunks that may hold
a second winner are scored again (rescore.py). No buffer can overflow.

Where k is a large share of n, so that most chunks would be scored again, all scores are stored instead, for a block of
queries at a time.

For float32 operands, for a database of 8 bits and for knn, that pass only filters, and the rows that survive it are
scored exactly (exact.py). A query with too many survivors has all rows scored, by all SMs (exhaustive.py). So has every
query where the rows are very narrow. The files named here are in kernels/search.

This module chooses among those methods, and sizes the blocks of queries. execution.py launches the kernels.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.search.planning import exhaustive, methods, scoring
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.kernels.search.planning.database import Database, RowLayout
from jax_kernels.kernels.search.planning.methods import FinalKernels, Method, Problem
from jax_kernels.kernels.top_k.planning import heuristic as top_k_heuristic
from jax_kernels.operations.core.preparation import row_unit
from jax_kernels.operations.search import preparation
from jax_kernels.operations.search.execution import PER_QUERY_INPUTS, Search
from jax_kernels.operations.search.preparation import PreparedSearch
from jax_kernels.runtime.shapes import Extent
from jax_kernels.runtime.tunable import Array

MAX_K = top_k_heuristic.MAX_K
# One block of queries may take this much memory for its summaries and candidates, or for its stored scores.
BLOCK_BYTES, _STORED_BLOCK_BYTES = 576 << 20, 256 << 20
# Copies of the database and the bias may be this large together. A search then still takes under 1 GB.
_MAX_COPY_BYTES = 256 << 20
# From this many queries on, padding a small database takes less time than the first pass would lose without TMA.
_QUERIES_WORTH_A_COPY = 1024
# The first pass counts the bytes from one row to the next in 32 bits.
_MAX_PITCH = 1 << 28
# Adding a bias to stored scores with the framework's array operations takes this many times the scores' memory.
_UNFUSED_BIAS_MEMORY = 4


def _bytes(x: Array) -> int:
    return math.prod(map(dense_gemm.size_or_default, x.shape)) * _item_bytes(x.dtype)


def _item_bytes(dtype: str) -> int:
    return ITEM_BYTES.get(dtype) or np.dtype(dtype).itemsize


def _refusal(
    operands: Mapping[str, Array], prepared: PreparedSearch, strided: Collection[str], p: Problem
) -> str | None:
    """Why the kernels do not serve a search, or None. Each kernel may still refuse for reasons of its own."""
    if p.k > MAX_K:
        return f"k = {p.k} is above {MAX_K}, the most that the search kernels serve"
    are_wide_floats = all(ITEM_BYTES.get(prepared.steps[name].dtype, 0) > 1 for name in ("queries", "database"))
    if not (prepared.is_narrow or are_wide_floats):
        dtypes = f"{operands['database'].dtype} with queries of {operands['queries'].dtype}"
        return f"no kernel searches {dtypes}; there are kernels for float32, bfloat16, float16, fp8, int8 and uint8"
    if p.metric and p.d > scoring.MAX_WIDTH:
        return f"the error bound holds for rows of up to {scoring.MAX_WIDTH} entries, and these have {p.d}"
    reasons = {name: prepared.steps[name].changes(operands[name]) for name in ("database", "bias") if name in operands}
    copied = [name for name, why in reasons.items() if why or name in strided]
    if sum(_bytes(prepared.steps[name].array) for name in copied) > _MAX_COPY_BYTES:
        name = max(copied, key=lambda name: _bytes(prepared.steps[name].array))
        why = f"would have to be {reasons[name]}" if reasons[name] else "is not contiguous or not aligned to 16 bytes"
        return f"the {name} is too large to copy, and {why}"
    return None


def _block_size(m: Extent, budget: int, result_bytes: int, copy_bytes: int, is_always_copied: bool) -> int | None:
    """How many of m queries to search at a time within `budget` bytes: None if all fit, and 0 if not even one does.

    The blocks are of equal size, and are whole tiles of 128 queries where they are that large.

    Args:
      result_bytes: the memory that the kernels' results take for one query.
      copy_bytes: the memory that the copies of one query take. Cutting a block out of the queries copies them.
      is_always_copied: whether the queries are copied even if they are not cut into blocks.
    """
    unblocked_bytes = result_bytes + copy_bytes if is_always_copied else result_bytes
    if isinstance(m, int) and m * unblocked_bytes <= budget:
        return None
    max_size = budget // (result_bytes + copy_bytes)
    unit = 128 if max_size >= 128 else 1
    max_size = max_size // unit * unit
    if max_size == 0 or not isinstance(m, int):
        return max_size
    blocks = math.ceil(m / max_size)
    return unit * math.ceil(m / blocks / unit)


def _block_size_for(search: Search, operands: Mapping[str, Array], strided: Collection[str]) -> int | None:
    """Counts the memory that one query of a search takes, and gives the `_block_size` that fits its budget."""
    prepared, problem, method = search.prepared, search.problem, search.method
    queries = prepared.steps["queries"]
    batch, m, _ = queries.shape
    if method.ending is not FinalKernels.STORED:
        budget = BLOCK_BYTES
    elif "bias" in operands and not search.fuses_bias:
        budget = _STORED_BLOCK_BYTES // _UNFUSED_BIAS_MEMORY
    else:
        budget = _STORED_BLOCK_BYTES
    # Cutting out a block of queries makes one copy. Casting and padding it make up to two more, and rounding it one.
    extra_copies = 2 if queries.changes(operands["queries"]) else 0
    if queries.dtype != prepared.product_dtype:
        extra_copies += 1
    query_bytes = sum(
        x.shape[-1] * _item_bytes(x.dtype) for name, x in prepared.steps.items() if name in PER_QUERY_INPUTS
    )
    return _block_size(
        m,
        budget=budget // batch,
        result_bytes=method.bytes_per_query(problem, search.seed_count),
        copy_bytes=query_bytes * (1 + extra_copies),
        is_always_copied=extra_copies > 0 or "queries" in strided,
    )


def _layout(database: Array, pitch: int, is_strided: bool) -> RowLayout | None:
    """The layout of rows that are not dense multiples of 16 bytes, if a filtered search can read them in place."""
    d = database.shape[-1]
    if is_strided:
        return RowLayout(d, pitch) if 0 < pitch <= _MAX_PITCH else None
    return RowLayout(d, d) if d % row_unit(database.dtype) else None


def _choose_method(
    p: Problem, prepared: PreparedSearch, database: Array, layout: RowLayout | None
) -> tuple[Problem, Method, RowLayout | None]:
    """Chooses the method, and whether to read rows that have a layout in place, for which the search must filter."""
    bias_rows = prepared.steps["bias"].shape[0] if "bias" in prepared.steps else 0
    method, is_large = methods.method_for(p), _bytes(prepared.steps["database"].array) > _MAX_COPY_BYTES
    if (
        exhaustive.has_narrow_kernel(p.metric, database.shape[-1], bias_rows)
        and method.ending is not FinalKernels.NEAREST
    ):
        return p, Method(FinalKernels.EXHAUSTIVE), layout
    if not layout:
        return p, method, None
    suits_first_pass = Database(1, p.n, *layout, database.dtype).alignment >= summaries_tunable.MIN_ALIGNMENT
    is_faster_in_place = p.metric is not None and suits_first_pass and p.queries < _QUERIES_WORTH_A_COPY
    if not (is_large or is_faster_in_place):
        return p, method, None
    p = p._replace(metric=p.metric or "product")
    if not suits_first_pass:
        return p, Method(FinalKernels.EXHAUSTIVE), layout
    return p, methods.method_for(p), layout


def search_for(
    operands: Mapping[str, Array],
    strided: Collection[str],
    k: int,
    metric: str | None,
    index_dtype: str,
    pitch: int = 0,
) -> Search | str:
    """Plans a search, or gives the reason why the kernels do not serve it.

    Args:
      strided: the names of the operands that are not contiguous and aligned.
      metric: knn's metric, or None for matmul_top_k.
      pitch: the entries from one row of the database to the next, if it is a slice of a matrix's columns.
    """
    sizes = [*operands["database"].shape, *(operands["exclude"].shape[-1:] if "exclude" in operands else ())]
    if not all(isinstance(size, int) for size in (*sizes, k)):
        return "the database's shape, k or the number of exclusions is symbolic"
    prepared = preparation.prepare(operands)
    queries, (_, n, d) = prepared.steps["queries"], prepared.steps["database"].shape
    batch, m, _ = queries.shape
    if not isinstance(batch, int):
        return "the number of biases is symbolic"
    metric = metric or ("product" if queries.dtype == "float32" or prepared.is_narrow else None)
    query_count = batch * dense_gemm.size_or_default(m)
    problem = Problem(query_count, n, d, k, ITEM_BYTES.get(prepared.product_dtype, 0), metric)
    layout = _layout(operands["database"], pitch, "database" in strided)
    problem, method, layout = _choose_method(problem, prepared, operands["database"], layout)
    if layout:
        prepared = preparation.prepare(
            operands, pads_rows=False, pads_queries=method.ending is not FinalKernels.EXHAUSTIVE
        )
        strided = [name for name in strided if name != "database"]
    if reason := _refusal(operands, prepared, strided, problem):
        return reason
    search = Search(prepared, problem, method, None, index_dtype, layout)
    block_size = _block_size_for(search, operands, strided)
    if block_size == 0:
        each = f" for each of {batch} databases or biases" if batch > 1 else ""
        return f"one query{each} would need too much memory"
    return dataclasses.replace(search, block_size=block_size)
