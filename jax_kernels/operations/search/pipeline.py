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
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.search.planning import exhaustive, methods, scoring
from jax_kernels.kernels.search.planning import finalists as finalists_tunable
from jax_kernels.kernels.search.planning import rescore as rescore_tunable
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.kernels.search.planning import verify as verify_tunables
from jax_kernels.kernels.search.planning.database import Database, RowLayout
from jax_kernels.kernels.search.planning.methods import FinalKernels, Method, Problem
from jax_kernels.kernels.top_k.planning import heuristic as top_k_heuristic
from jax_kernels.kernels.top_k.planning import tunables as top_k_tunables
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.preparation import row_unit
from jax_kernels.operations.search import preparation
from jax_kernels.operations.search.preparation import PreparedSearch
from jax_kernels.runtime.shapes import Extent, Tensor
from jax_kernels.runtime.tunable import Array, Tunable

MAX_K = top_k_heuristic.MAX_K
# One block of queries may take this much memory for its summaries and candidates, or for its stored scores.
BLOCK_BYTES, _STORED_BLOCK_BYTES = 576 << 20, 256 << 20
# Copies of the database and the bias may be this large together. A search then still takes under 1 GB.
_MAX_COPY_BYTES = 256 << 20
# From this many queries on, padding a small database takes less time than the first pass would lose without TMA.
_QUERIES_WORTH_A_COPY = 1024
# A search with fewer products of entries than this is quick on any data, and looks for no centre.
_MIN_PRODUCTS_TO_CENTRE = 1 << 24
# The first pass counts the bytes from one row to the next in 32 bits.
_MAX_PITCH = 1 << 28
# Adding a bias to stored scores with the framework's array operations takes this many times the scores' memory.
_UNFUSED_BIAS_MEMORY = 4
# Where k is above this share of n, scoring the survivors one by one is slower than a float32 product of all rows.
_MAX_SHARE_TO_FILTER = 1 / 32

# The GEMM that stores all scores. XLA's product never counts as faster here, because it would need smaller blocks.
_STORED_SCORES_GEMM = dataclasses.replace(dense_gemm.GEMM, slower=lambda call, target: None)
# The first pass, for the calls in which the framework's own version is known to be faster.
_SLOWER_SUMMARIES = dataclasses.replace(
    summaries_tunable.SUMMARIES,
    slower=lambda call, target: "k is so large a share of n that a float32 product is faster",
)
# These inputs have an entry or a row for each query, so they are cut into blocks with the queries.
_PER_QUERY_INPUTS = ("queries", "bias_rows", "exclude")


@dataclasses.dataclass(frozen=True)
class Search:
    """How the kernels serve one call."""

    prepared: PreparedSearch
    problem: Problem
    method: Method
    block_size: int | None  # how many queries of each member of the batch are searched at a time, or None for all
    index_dtype: str
    layout: RowLayout | None  # that of rows which are read in place, though they are not dense and aligned

    @property
    def _centres(self) -> bool:
        p, database = self.problem, self.prepared.steps["database"]
        can = p.metric == "l2" and database.dtype == "float32" and database.shape[0] == 1
        return can and "norms" not in self.prepared.steps and p.queries * p.n * p.d >= _MIN_PRODUCTS_TO_CENTRE

    @property
    def fuses_bias(self) -> bool:
        """Whether the first GEMM adds the bias. The one that stores scores takes only one row per batch member."""
        steps = self.prepared.steps
        if "bias" not in steps:
            return False
        if self.method.ending is not FinalKernels.STORED:
            return True
        return not self.prepared.per_query and steps["bias"].shape[0] in (1, steps["queries"].shape[0])

    @property
    def _has_bias_rows(self) -> bool:
        """Whether an array must say which row of the bias each query takes."""
        is_cut_into_blocks = self.prepared.per_query and self.block_size is not None
        return "bias" in self.prepared.steps and (
            is_cut_into_blocks or not self.prepared.bias_is_in_order or not self.fuses_bias
        )

    @property
    def _first_kernel(self) -> Tunable[Any]:
        if self.problem.metric == "product" and self.problem.k > max(_MAX_SHARE_TO_FILTER * self.problem.n, 1):
            return _SLOWER_SUMMARIES
        return _STORED_SCORES_GEMM if self.method.ending is FinalKernels.STORED else summaries_tunable.SUMMARIES

    @property
    def _options(self) -> Any:
        """The options of the first kernel, which the kernel that rescores also takes."""
        method, has_bias, metric = self.method, self.fuses_bias, self.problem.metric
        if method.ending is FinalKernels.STORED:
            extras = ("bias",) if has_bias else ()
            return dense_gemm.Options("float32", transpose_b=True, extras=extras, bias_masks=has_bias)
        return summaries_tunable.Options(
            chunk=method.chunk,
            has_bias=has_bias,
            runners_up=method.runners_up,
            per_query=self.prepared.per_query,
            has_bias_rows=self._has_bias_rows,
            has_norms="norms" in self.prepared.steps,
            has_scales="scales" in self.prepared.steps,
            metric=metric,
            columns_only=method.ending is FinalKernels.NEAREST and not metric,
            centres=self._centres,
            layout=self.layout,
        )

    @property
    def _input_names(self) -> list[str]:
        """The names of the first kernel's inputs, in order."""
        options = self._options
        return ["queries", "database", *options.extras] if self.method.ending is FinalKernels.STORED else options.inputs

    def _select_from_stored(self, xp: Backend, x: Mapping[str, Tensor], scores: Tensor) -> Sequence[Tensor]:
        """Selects the winners among all scores, after adding any bias that the GEMM did not."""
        if "bias" in x and not self.fuses_bias:
            bias = xp.cast(x["bias"][x["bias_rows"]], "float32")
            scores = xp.where(bias == -math.inf, bias, scores + bias)
        options = top_k_tunables.Options(
            self.problem.k, index_dtype=self.index_dtype, nan_order=xp.conventions.nan_order, follows=True
        )
        return xp.launch(top_k_tunables.TOP_K, [scores], options)

    def _rescore(self, xp: Backend, x: Mapping[str, Tensor], summaries: Sequence[Tensor]) -> Sequence[Tensor]:
        """Chooses each query's k best chunks, scores them again, and selects the winners among those scores."""
        queries, k = x["queries"], self.problem.k
        maxima, *runners_up = (table.reshape(-1, table.shape[-1]) for table in summaries)
        best_maxima, chosen = xp.launch(
            top_k_tunables.TOP_K, [maxima], top_k_tunables.Options(k, follows=True, leads=True)
        )
        tables = [chosen, best_maxima, *runners_up] if runners_up else [chosen]
        inputs = [queries.reshape(-1, 1, queries.shape[-1]), *(x[name] for name in self._input_names[1:]), *tables]
        scores, *columns = xp.launch(rescore_tunable.RESCORE, inputs, self._options)
        options = finalists_tunable.Options(self.problem.n, self.index_dtype)
        winners = xp.launch(finalists_tunable.FINALISTS, [scores, best_maxima, chosen, *columns], options)
        return [result.reshape(*queries.shape[:2], k) for result in winners]

    def _verify(self, xp: Backend, x: Mapping[str, Tensor], summaries: Sequence[Tensor]) -> Sequence[Tensor]:
        """Finds the winners by scoring rows exactly: those that survive any first pass, whose results are given."""
        p, inputs = self.problem, {name: array for name, array in x.items() if name != "norms"}
        tunable: Tunable[Any] = verify_tunables.NEAREST if summaries else exhaustive.EXHAUSTIVE
        inputs |= zip(("maxima", "runners_up", "longest", "centre"), summaries, strict=False)
        if self.method.ending is FinalKernels.VERIFIED:
            tunable, maxima = verify_tunables.VERIFY, summaries[0]
            seed_options = top_k_tunables.Options(_seed_count(self.prepared, p, self.method), follows=True, leads=True)
            seeds = xp.launch(top_k_tunables.TOP_K, [maxima.reshape(-1, maxima.shape[-1])], seed_options)
            inputs["best"], inputs["chosen"] = seeds
        options = scoring.Options(
            p.metric, self.method.chunk, p.k, self.index_dtype, tuple(inputs), "norms" in x, self.layout
        )
        return xp.launch(tunable, list(inputs.values()), options)

    def _search_block(self, xp: Backend, x: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Casts and pads one block of queries, and runs all of the search's kernels on it."""
        steps = self.prepared.steps["queries"]
        queries = xp.cast(x["queries"], steps.dtype)
        x = {**x, "queries": xp.dense(xp.pad(queries, 0, steps.pad) if steps.pad else queries)}
        if self.method.ending is FinalKernels.EXHAUSTIVE:
            return self._verify(xp, x, ())
        inputs = [xp.cast(x["queries"], self.prepared.product_dtype), *(x[name] for name in self._input_names[1:])]
        first_results = xp.launch(self._first_kernel, inputs, self._options)
        if self.method.ending is FinalKernels.STORED:
            return self._select_from_stored(xp, x, first_results[0])
        if self.method.ending is FinalKernels.RESCORED:
            return self._rescore(xp, x, first_results)
        return self._verify(xp, x, first_results)

    def _prepared_operands(self, xp: Backend, operands: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gives the operands as the kernels take them, but leaves casting and padding the queries to each block."""
        leading_shape, folded_shape, x = self.prepared.leading_shape, self.prepared.steps["queries"].shape[:2], {}
        for name, steps in self.prepared.steps.items():
            operand, width = operands[name], operands[name].shape[-1]
            if name in _PER_QUERY_INPUTS:
                x[name] = xp.broadcast(operand, (*leading_shape, width)).reshape(*folded_shape, width)
            elif name == "database" and self.layout and self.layout.pitch != self.layout.width:
                x[name] = xp.span(operand).reshape(1, 1, -1)
            else:
                x[name] = xp.dense(steps.apply(xp, operand))
        if self._has_bias_rows:
            row_numbers = xp.arange(x["bias"].shape[0]).reshape(operands["bias"].shape[:-1])
            x["bias_rows"] = xp.broadcast(row_numbers, leading_shape).reshape(folded_shape)
        return x

    def run(self, xp: Backend, operands: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Gives the scores and the indices.

        A search that scores rows exactly, or ends in nearest.py, also gives the number of rows that each query scored.
        """
        x = self._prepared_operands(xp, operands)
        batch, m = x["queries"].shape[:2]

        def step(number: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
            """Searches one block. The last is moved back to fit, so that every block takes the same kernels."""
            start, size = number * block_size, xp.smaller(m, block_size)
            block = {
                name: xp.block(array, start, size, 1) if name in _PER_QUERY_INPUTS else array
                for name, array in x.items()
            }
            return [xp.with_block(*pair, start, 1) for pair in zip(results, self._search_block(xp, block), strict=True)]

        if block_size := self.block_size:
            result_types = [(self.problem.k, "float32"), (self.problem.k, self.index_dtype)]
            if self.method.ending not in (FinalKernels.STORED, FinalKernels.RESCORED):
                result_types.append((1, "int32"))
            empty = [xp.zeros((batch, m, width), dtype) for width, dtype in result_types]
            results = xp.loop(0, (m + block_size - 1) // block_size, step, empty)
        else:
            results = self._search_block(xp, x)
        return [result.reshape(*self.prepared.leading_shape, result.shape[-1]) for result in results]


def _bytes(x: Array) -> int:
    return math.prod(map(dense_gemm.size_or_default, x.shape)) * _item_bytes(x.dtype)


def _item_bytes(dtype: str) -> int:
    return ITEM_BYTES.get(dtype) or np.dtype(dtype).itemsize


def _seed_count(prepared: PreparedSearch, p: Problem, method: Method) -> int:
    """The number of chunks whose best rows verify.py scores first, to find its threshold.

    It is enough for k of those rows not to be excluded, where there can be so many. Having fewer only costs time.
    """
    excluded = prepared.steps["exclude"].shape[-1] if "exclude" in prepared.steps else 0
    return min(p.k + excluded, -(-p.n // max(method.chunk, 1)), top_k_heuristic.MAX_K)


def _refusal(
    operands: Mapping[str, Array], prepared: PreparedSearch, strided: Collection[str], p: Problem
) -> str | None:
    """Why the kernels do not serve a search, or None. Each kernel may still refuse for reasons of its own."""
    if p.k > MAX_K:
        return f"k = {p.k} is above {MAX_K}, the most that the search kernels serve"
    if not (
        prepared.is_narrow or all(ITEM_BYTES.get(prepared.steps[name].dtype, 0) > 1 for name in ("queries", "database"))
    ):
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


def _layout(database: Array, pitch: int, is_strided: bool) -> RowLayout | None:
    """The layout of rows that are not dense multiples of 16 bytes, if a filtered search can read them in place."""
    d = database.shape[-1]
    if is_strided:
        return RowLayout(d, pitch) if 0 < pitch <= _MAX_PITCH else None
    return RowLayout(d, d) if d % row_unit(database.dtype) else None


def _route(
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
    if not (is_large or (p.metric and suits_first_pass and p.queries < _QUERIES_WORTH_A_COPY)):
        return p, method, None
    p = p._replace(metric=p.metric or "product")
    return p, methods.method_for(p) if suits_first_pass else Method(FinalKernels.EXHAUSTIVE), layout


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
      pitch: the database's, if it is a slice of a matrix's columns.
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
    problem, method, layout = _route(problem, prepared, operands["database"], layout)
    if layout:
        prepared = preparation.prepare(
            operands, pads_rows=False, pads_queries=method.ending is not FinalKernels.EXHAUSTIVE
        )
        queries, strided = prepared.steps["queries"], [name for name in strided if name != "database"]
    if reason := _refusal(operands, prepared, strided, problem):
        return reason
    search = Search(prepared, problem, method, None, index_dtype, layout)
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
        x.shape[-1] * _item_bytes(x.dtype) for name, x in prepared.steps.items() if name in _PER_QUERY_INPUTS
    )
    block_size = _block_size(
        m,
        budget=budget // batch,
        result_bytes=method.bytes_per_query(problem, _seed_count(prepared, problem, method)),
        copy_bytes=query_bytes * (1 + extra_copies),
        is_always_copied=extra_copies > 0 or "queries" in strided,
    )
    if block_size == 0:
        return f"one query for each of {batch} databases or biases would need too much memory"
    return dataclasses.replace(search, block_size=block_size)
