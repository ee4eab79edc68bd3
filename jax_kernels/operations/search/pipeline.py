"""Exact search: each query's best k rows of a database, from summaries of chunks of the scores.

One pass over the database keeps, for each query, only the largest score of each chunk of rows (summaries.py). Every
winner lies in the k best chunks, the earlier first among equals. Those are scored again, by the same instructions
in the same order and so to the same bits, and the winners selected among them (finalists.py). Where rows are
wide, the pass also notes runners-up, and only chunks that may hold a second winner are scored again (rescore.py).
No buffer can overflow.

Where k is a large share of n, so that most chunks would be scored again, a block of scores is stored instead.

For float32 operands, for a database of 8 bits and for knn, that pass only filters, and the rows that survive it are
scored exactly (exact.py).
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.kernels.search.planning import finalists as finalists_tunable
from jax_kernels.kernels.search.planning import methods
from jax_kernels.kernels.search.planning import rescore as rescore_tunable
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.kernels.search.planning import verify as verify_tunables
from jax_kernels.kernels.search.planning.methods import Ending, Method, Problem
from jax_kernels.kernels.top_k.planning import heuristic as top_k_heuristic
from jax_kernels.kernels.top_k.planning import tunables as top_k_plan
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.search import preparation
from jax_kernels.operations.search.preparation import PreparedSearch
from jax_kernels.runtime.shapes import Extent, Tensor
from jax_kernels.runtime.tunable import Array, Tunable

MAX_K = 1024
# What one block of queries may hold in summaries and candidates, or in stored scores.
BLOCK_BYTES, _STORED_BYTES = 576 << 20, 256 << 20
# With copies of the database and the bias this large, a search still takes under 1 GB.
_COPY_BYTES = 256 << 20
# Adding a bias to stored scores by array steps takes this many times their memory.
_BIAS_STEPS = 4
# From this share of n on, the survivors take longer to score one by one than all rows do in a float32 product.
_DENSE_FROM = 1 / 32

# XLA's product is no rival here, because it would need smaller blocks.
_STORING = dataclasses.replace(dense_gemm.GEMM, slower=lambda call, target: None)
_OUTRUN = dataclasses.replace(
    summaries_tunable.SUMMARIES,
    slower=lambda call, target: "k is so large a share of n that a float32 product is faster",
)
_BY_QUERY = ("queries", "bias_rows", "exclude")


@dataclasses.dataclass(frozen=True)
class Search:
    """How the kernels serve one call."""

    prepared: PreparedSearch
    problem: Problem
    method: Method
    most: int | None  # queries of each member of the batch in a block, or None if they need no blocks
    index_dtype: str

    @property
    def fuses_bias(self) -> bool:
        """Whether the first product adds the bias. The plain GEMM takes a row for each member of its batch."""
        if "bias" not in (steps := self.prepared.steps) or self.method.ending is not Ending.STORED:
            return "bias" in steps
        return not self.prepared.per_query and steps["bias"].shape[0] in (1, steps["queries"].shape[0])

    @property
    def _has_bias_rows(self) -> bool:
        is_cut = self.prepared.per_query and self.most is not None
        return "bias" in self.prepared.steps and (is_cut or not self.prepared.is_in_order or not self.fuses_bias)

    @property
    def tunable(self) -> Tunable[Any]:
        """The first kernel."""
        if self.problem.metric == "product" and self.problem.k > max(_DENSE_FROM * self.problem.n, 1):
            return _OUTRUN
        return _STORING if self.method.ending is Ending.STORED else summaries_tunable.SUMMARIES

    @property
    def _options(self) -> Any:
        method, has_bias, metric = self.method, self.fuses_bias, self.problem.metric
        if method.ending is Ending.STORED:
            return dense_gemm.Options("float32", transpose_b=True, extras=("bias",) * has_bias, bias_masks=has_bias)
        return summaries_tunable.Options(
            chunk=method.chunk,
            has_bias=has_bias,
            runners_up=method.runners_up,
            per_query=self.prepared.per_query,
            has_bias_rows=self._has_bias_rows,
            has_norms="norms" in self.prepared.steps,
            has_scales="scales" in self.prepared.steps,
            metric=metric,
            columns_only=method.ending is Ending.NEAREST and not metric,
        )

    @property
    def _inputs(self) -> list[str]:
        """Of the first kernel."""
        options = self._options
        return ["queries", "database", *options.extras] if self.method.ending is Ending.STORED else options.inputs

    def _from_stored(self, xp: Backend, x: Mapping[str, Tensor], scores: Tensor) -> Sequence[Tensor]:
        if "bias" in x and not self.fuses_bias:
            bias = xp.cast(x["bias"][x["bias_rows"]], "float32")
            scores = xp.where(bias == -math.inf, bias, scores + bias)
        options = top_k_plan.Options(
            self.problem.k, index_dtype=self.index_dtype, nan_order=xp.conventions.nan_order, follows=True
        )
        return xp.launch(top_k_plan.TOP_K, [scores], options)

    def _rescored(self, xp: Backend, x: Mapping[str, Tensor], first: Sequence[Tensor]) -> Sequence[Tensor]:
        (maxima, *runners_up), queries, k = (x.reshape(-1, x.shape[-1]) for x in first), x["queries"], self.problem.k
        best, chosen = xp.launch(top_k_plan.TOP_K, [maxima], top_k_plan.Options(k, follows=True, leads=True))
        tables = [chosen, best, *runners_up] if runners_up else [chosen]
        inputs = [queries.reshape(-1, 1, queries.shape[-1]), *(x[name] for name in self._inputs[1:]), *tables]
        scores, *columns = xp.launch(rescore_tunable.RESCORE, inputs, self._options)
        options = finalists_tunable.Options(self.problem.n, self.index_dtype)
        found = xp.launch(finalists_tunable.FINALISTS, [scores, best, chosen, *columns], options)
        return [each.reshape(*queries.shape[:2], k) for each in found]

    def _verified(self, xp: Backend, x: Mapping[str, Tensor], first: Sequence[Tensor]) -> Sequence[Tensor]:
        p, tunable = self.problem, verify_tunables.NEAREST
        named = {name: each for name, each in x.items() if name != "norms"}
        named |= zip(("maxima", "runners_up", "longest"), first, strict=False)
        if self.method.ending is Ending.VERIFIED:
            seeds = top_k_plan.Options(_seeds(self.prepared, p, self.method), follows=True, leads=True)
            found = xp.launch(top_k_plan.TOP_K, [first[0].reshape(-1, first[0].shape[-1])], seeds)
            named, tunable = named | dict(zip(("best", "chosen"), found, strict=True)), verify_tunables.VERIFY
        options = verify_tunables.Options(
            p.metric, self.method.chunk, p.k, self.index_dtype, tuple(named), "norms" in x
        )
        return xp.launch(tunable, list(named.values()), options)

    def _search_block(self, xp: Backend, x: Mapping[str, Tensor]) -> Sequence[Tensor]:
        steps = self.prepared.steps["queries"]
        queries = xp.cast(x["queries"], steps.dtype)
        x = {**x, "queries": xp.dense(xp.pad(queries, 0, steps.pad) if steps.pad else queries)}
        inputs = [xp.cast(x["queries"], self.prepared.product_dtype), *(x[name] for name in self._inputs[1:])]
        first = xp.launch(self.tunable, inputs, self._options)
        if self.method.ending is Ending.STORED:
            return self._from_stored(xp, x, first[0])
        return (self._rescored if self.method.ending is Ending.RESCORED else self._verified)(xp, x, first)

    def _prepared_operands(self, xp: Backend, operands: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The queries are cast and padded later, a block at a time."""
        leading, folded, x = self.prepared.leading, self.prepared.steps["queries"].shape[:2], {}
        for name, steps in self.prepared.steps.items():
            given, width = operands[name], operands[name].shape[-1]
            if name in _BY_QUERY:
                x[name] = xp.broadcast(given, (*leading, width)).reshape(*folded, width)
            else:
                x[name] = xp.dense(steps.apply(xp, given))
        if self._has_bias_rows:
            numbers = xp.arange(x["bias"].shape[0]).reshape(operands["bias"].shape[:-1])
            x["bias_rows"] = xp.broadcast(numbers, leading).reshape(folded)
        return x

    def run(self, xp: Backend, operands: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """The scores and the indices. A search that ends in verify_plan's kernels also gives their third result."""
        x = self._prepared_operands(xp, operands)
        batch, m = x["queries"].shape[:2]

        def step(number: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
            """The last block is moved back to fit, so that every block takes the same kernels."""
            start, size = number * most, xp.smaller(m, most)
            part = {name: xp.block(each, start, size, 1) if name in _BY_QUERY else each for name, each in x.items()}
            return [xp.with_block(*pair, start, 1) for pair in zip(results, self._search_block(xp, part), strict=True)]

        if most := self.most:
            kinds = [(self.problem.k, "float32"), (self.problem.k, self.index_dtype), (1, "int32")]
            count = 3 if self.method.ending in (Ending.VERIFIED, Ending.NEAREST) else 2
            empty = [xp.zeros((batch, m, width), dtype) for width, dtype in kinds[:count]]
            found = xp.loop(0, (m + most - 1) // most, step, empty)
        else:
            found = self._search_block(xp, x)
        return [each.reshape(*self.prepared.leading, each.shape[-1]) for each in found]


def _bytes(x: Array) -> int:
    return math.prod(map(dense_gemm.known, x.shape)) * _item(x.dtype)


def _item(dtype: str) -> int:
    return ITEM_BYTES.get(dtype) or np.dtype(dtype).itemsize


def _seeds(prepared: PreparedSearch, p: Problem, method: Method) -> int:
    """So many chunks hold k rows that are not excluded. Fewer seeds would only cost time."""
    excluded = prepared.steps["exclude"].shape[-1] if "exclude" in prepared.steps else 0
    return min(p.k + excluded, -(-p.n // max(method.chunk, 1)), top_k_heuristic.MAX_K)


def _refusal(
    operands: Mapping[str, Array], prepared: PreparedSearch, strided: Collection[str], p: Problem
) -> str | None:
    """Why the kernels do not serve a search, beside their own refusals."""
    if p.k > MAX_K:
        return f"k = {p.k} is above {MAX_K}, the most that the search kernels serve"
    if not (
        prepared.is_narrow or all(ITEM_BYTES.get(prepared.steps[name].dtype, 0) > 1 for name in ("queries", "database"))
    ):
        given = f"{operands['database'].dtype} with queries of {operands['queries'].dtype}"
        return (
            f"no kernel searches {given}; there are kernels for float32, bfloat16 and float16, and rows of fp8 or int8"
        )
    if p.metric and p.d > verify_tunables.MAX_WIDTH:
        return f"the error bound holds for rows of up to {verify_tunables.MAX_WIDTH} entries, and these have {p.d}"
    reasons = {name: prepared.steps[name].changes(operands[name]) for name in ("database", "bias") if name in operands}
    copied = [name for name, why in reasons.items() if why or name in strided]
    if sum(_bytes(prepared.steps[name].array) for name in copied) > _COPY_BYTES:
        name = max(copied, key=lambda name: _bytes(prepared.steps[name].array))
        why = f"would have to be {reasons[name]}" if reasons[name] else "is not contiguous or not aligned to 16 bytes"
        return f"the {name} is too large to copy, and {why}"
    return None


def _most(m: Extent, room: int, held: int, copies: int, is_copied: bool) -> int | None:
    """Equal blocks, in whole tiles where they are that large. Cutting a block out of the queries copies them."""
    if isinstance(m, int) and m * (held + copies * is_copied) <= room:
        return None
    most = room // (held + copies)
    unit = 128 if most >= 128 else 1
    most = most // unit * unit
    return unit * math.ceil(m / math.ceil(m / most) / unit) if most and isinstance(m, int) else most


def search_for(
    operands: Mapping[str, Array], strided: Collection[str], k: int, metric: str | None, index_dtype: str
) -> Search | str:
    """The search, or the reason why the kernels do not serve it.

    Args:
      strided: the operands that are not contiguous and aligned.
      metric: knn's, or None for matmul_top_k.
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
    count = batch * dense_gemm.known(m)
    problem = Problem(count, n, d, k, ITEM_BYTES.get(prepared.product_dtype, 0), metric)
    if reason := _refusal(operands, prepared, strided, problem):
        return reason
    method = methods.method_for(problem)
    search = Search(prepared, problem, method, None, index_dtype)
    room = BLOCK_BYTES
    if method.ending is Ending.STORED:
        room = _STORED_BYTES // (_BIAS_STEPS if "bias" in operands and not search.fuses_bias else 1)
    # A block of queries may be cut out, cast, padded and rounded, and each of those makes a copy.
    steps = bool(queries.changes(operands["queries"])) * 2 + (queries.dtype != prepared.product_dtype)
    copies = sum(x.shape[-1] * _item(x.dtype) for name, x in prepared.steps.items() if name in _BY_QUERY) * (1 + steps)
    held = method.held(problem, _seeds(prepared, problem, method))
    if (most := _most(m, room // batch, held, copies, bool(steps) or "queries" in strided)) == 0:
        return f"one query for each of {batch} databases or biases would need too much memory"
    return dataclasses.replace(search, most=most)
