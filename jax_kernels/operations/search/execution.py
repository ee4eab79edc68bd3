"""A planned search, which launches its kernels on each block of queries. pipeline.py has the algorithm and plans it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.search.planning import exhaustive, scoring
from jax_kernels.kernels.search.planning import finalists as finalists_tunable
from jax_kernels.kernels.search.planning import rescore as rescore_tunable
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.kernels.search.planning import verify as verify_tunables
from jax_kernels.kernels.search.planning.database import RowLayout
from jax_kernels.kernels.search.planning.methods import FinalKernels, Method, Problem
from jax_kernels.kernels.top_k.planning import heuristic as top_k_heuristic
from jax_kernels.kernels.top_k.planning import tunables as top_k_tunables
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.search import plain
from jax_kernels.operations.search.preparation import PreparedSearch
from jax_kernels.runtime.shapes import Tensor
from jax_kernels.runtime.tunable import Tunable

# A search with fewer products of entries than this is quick on any data, and looks for no centre.
_MIN_PRODUCTS_TO_CENTRE = 1 << 24
# Where k is above this share of n, scoring the survivors one by one is slower than a float32 product of all rows.
_MAX_SHARE_TO_FILTER = 1 / 32

# The GEMM that stores all scores. XLA's product never counts as faster here, because it would need smaller blocks.
_STORED_SCORES_GEMM = dataclasses.replace(dense_gemm.GEMM, slower=lambda call, target: None)
# The first pass, for the calls in which the framework's own version is known to be faster.
_SLOWER_SUMMARIES = dataclasses.replace(
    summaries_tunable.SUMMARIES,
    slower=lambda call, target: "k is so large a share of n that a float32 product is faster",
)
# The kernel that ends each kind of search in which rows may be scored exactly.
_SCORING_KERNELS: dict[FinalKernels, Tunable[Any]] = {
    FinalKernels.VERIFIED: verify_tunables.VERIFY,
    FinalKernels.NEAREST: verify_tunables.NEAREST,
    FinalKernels.EXHAUSTIVE: exhaustive.EXHAUSTIVE,
}
# These inputs have an entry or a row for each query, so they are cut into blocks with the queries.
PER_QUERY_INPUTS = ("queries", "bias_rows", "exclude")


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
        """Whether the first pass may move the origin (kernels/search/centre.py)."""
        p, database = self.problem, self.prepared.steps["database"]
        is_supported = p.metric == "l2" and database.dtype == "float32" and database.shape[0] == 1
        is_worthwhile = p.queries * p.n * p.d >= _MIN_PRODUCTS_TO_CENTRE
        return is_supported and is_worthwhile and "norms" not in self.prepared.steps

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
    def seed_count(self) -> int:
        """The number of chunks whose best rows verify.py scores first, to find its threshold.

        It is enough for k of those rows not to be excluded, where there can be so many. Having fewer only costs time.
        """
        steps, p = self.prepared.steps, self.problem
        excluded = steps["exclude"].shape[-1] if "exclude" in steps else 0
        return min(p.k + excluded, -(-p.n // max(self.method.chunk, 1)), top_k_heuristic.MAX_K)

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
            scores = plain.with_bias(xp, scores, x["bias"][x["bias_rows"]])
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
        inputs |= zip(("maxima", "runners_up", "longest", "centre"), summaries, strict=False)
        if self.method.ending is FinalKernels.VERIFIED:
            maxima = summaries[0]
            seed_options = top_k_tunables.Options(self.seed_count, follows=True, leads=True)
            seeds = xp.launch(top_k_tunables.TOP_K, [maxima.reshape(-1, maxima.shape[-1])], seed_options)
            inputs["best"], inputs["chosen"] = seeds
        options = scoring.Options(
            p.metric, self.method.chunk, p.k, self.index_dtype, tuple(inputs), "norms" in x, self.layout
        )
        return xp.launch(_SCORING_KERNELS[self.method.ending], list(inputs.values()), options)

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
            if name in PER_QUERY_INPUTS:
                x[name] = xp.broadcast(operand, (*leading_shape, width)).reshape(*folded_shape, width)
            elif name == "database" and self.layout and self.layout.pitch != self.layout.width:
                x[name] = xp.span(operand).reshape(1, 1, -1)
            else:
                x[name] = xp.dense(steps.apply(xp, operand))
        if self._has_bias_rows:
            row_numbers = xp.arange(x["bias"].shape[0]).reshape(operands["bias"].shape[:-1])
            x["bias_rows"] = xp.broadcast(row_numbers, leading_shape).reshape(folded_shape)
        return x

    def _search_in_blocks(self, xp: Backend, x: Mapping[str, Tensor], block_size: int) -> Sequence[Tensor]:
        """Searches a block of queries at a time. The last is moved back to fit, so that all take the same kernels."""
        batch, m = x["queries"].shape[:2]

        def step(number: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
            start, size = number * block_size, xp.smaller(m, block_size)
            block = {
                name: xp.block(array, start, size, 1) if name in PER_QUERY_INPUTS else array
                for name, array in x.items()
            }
            return [xp.with_block(*pair, start, 1) for pair in zip(results, self._search_block(xp, block), strict=True)]

        result_types = [(self.problem.k, "float32"), (self.problem.k, self.index_dtype)]
        if self.method.ending in _SCORING_KERNELS:
            result_types.append((1, "int32"))
        empty = [xp.zeros((batch, m, width), dtype) for width, dtype in result_types]
        results: Sequence[Tensor] = xp.loop(0, (m + block_size - 1) // block_size, step, empty)
        return results

    def run(self, xp: Backend, operands: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Gives the scores and the indices.

        A search that scores rows exactly, or ends in nearest.py, also gives the number of rows that each query scored.
        """
        x = self._prepared_operands(xp, operands)
        results = self._search_in_blocks(xp, x, self.block_size) if self.block_size else self._search_block(xp, x)
        return [result.reshape(*self.prepared.leading_shape, result.shape[-1]) for result in results]
