"""Exact search: the top k of queries @ database.T + bias, from summaries of chunks of the scores.

One pass over the database keeps, for each query, only the largest score of each chunk of rows (summaries.py). Every
winner lies in the k best chunks, the earlier first among equals. Those are scored again, by the same instructions
in the same order and so to the same bits, and the winners selected among them (finalists.py). Where rows are
wide, the pass also notes runners-up, and only chunks that may hold a second winner are scored again (rescore.py).
No buffer can overflow.

Where k is a large share of n, so that most chunks would be scored again, a block of scores is stored instead.

The operands are queries [..., m, d], database [..., n, d] and, optionally, bias [..., 1, n].
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from jax_kernels.kernels.gemm import plan
from jax_kernels.kernels.gemm.layout import Layout, Steps, lay_out
from jax_kernels.kernels.search import finalists_plan, scores_plan
from jax_kernels.kernels.top_k import plan as top_k_plan
from jax_kernels.runtime.backend import Backend, Tensor
from jax_kernels.runtime.tunable import Array, Call, Tunable

MAX_K = 1024
# What one block of queries may hold in summaries and candidates.
BLOCK_BYTES = 576 << 20
# With a copy of the database this large, a search still takes under 1 GB.
_COPY_BYTES = 256 << 20
# Scores in a block without the kernels. Sorting them takes several times their own size.
_PLAIN_BLOCK_ELEMENTS = 1 << 24
# A symbolic number of queries is worked through this many at a time, which is a tile's worth.
_SYMBOLIC_BLOCK = 128
# From a swizzle's 8 rows to the narrowest of the wide tiles.
_CHUNKS = (8, 16, 32, 64, 128)
# Scores are stored only where k is at least this share of n, and this many bytes of them at a time.
_STORED_FROM, _STORED_BYTES = 1 / 128, 256 << 20
# The costs below are bytes of memory traffic that take as long.
# Of a query's k best chunks, this share is taken to need rescoring beyond chance, since like rows often lie together.
_CLUSTERED = 0.05
# For each score: multiplying a pair of elements, and finding runners-up in long chunks.
_PRODUCT_COST, _RUNNER_UP_COST = 0.0075, 1.5

# XLA's product is no rival here, because it would need smaller blocks.
_STORING = dataclasses.replace(plan.GEMM, slower=lambda call, target: None)


@dataclasses.dataclass(frozen=True)
class Method:
    product: Tunable[Any]  # the first kernel
    options: Any
    queries: int  # in a block, at most


def _held(n: int, k: int, options: scores_plan.Options) -> int:
    """Bytes for each query."""
    return 4 * (scores_plan.chunk_count(n, options.chunk) * (1 + options.runners_up) + k * (options.chunk + 6))


def _cost(n: int, d: int, k: int, options: scores_plan.Options) -> float:
    chunk = options.chunk
    summaries, each = 4 * n / chunk * (2 + options.runners_up), chunk * (2 * d + 8)
    if not options.runners_up:
        return summaries + k * each
    # The epilogue runs beside the next tile's main loop, and slows it a little even where it is the shorter.
    epilogue = _RUNNER_UP_COST * (1 + 8 / chunk)
    exposed = max(epilogue - _PRODUCT_COST * d, epilogue / 8)
    return summaries + k * (_CLUSTERED + k * chunk / n / 2) * each + n * exposed


def method_for(batch: int, n: int, d: int, k: int, has_bias: bool) -> Method:
    """The way that costs a query least. Scores that are stored are written, and then read."""
    ways = itertools.product([chunk for chunk in _CHUNKS if k * chunk <= n], [has_bias], (False, True))
    costs = {way: _cost(n, d, k, way) for way in itertools.starmap(scores_plan.Options, ways)}
    if k >= _STORED_FROM * n and all(cost > 8 * n for cost in costs.values()):
        options = plan.Options("float32", transpose_b=True, extras=("bias",) * has_bias, bias_masks=has_bias)
        return Method(_STORING, options, max(1, _STORED_BYTES // (batch * (4 * n + 12 * k))))
    best = min(costs, key=costs.__getitem__)
    return Method(scores_plan.SUMMARIES, best, max(1, BLOCK_BYTES // (batch * _held(n, k, best))))


def _block_size(m: int, most: int) -> int:
    """Equal blocks, in whole tiles where they are that large."""
    unit = 128 if most >= 128 else 1
    return m if m <= most else unit * math.ceil(m / math.ceil(m / (most // unit * unit)) / unit)


def _refusal(k: int, database: Array, steps: Steps, is_dense: bool) -> str | None:
    """Why the kernels do not serve a search, beside their own refusals. A dense database is contiguous and aligned."""
    if k > MAX_K:
        return f"k = {k} is above {MAX_K}, the most that the search kernels serve"
    if steps.dtype in plan.FP8:
        return "no kernel searches fp8; there are kernels for bfloat16 and float16"
    if 2 * math.prod(steps.shape) <= _COPY_BYTES:
        return None
    if steps.changes(database):
        return "the database is too large to copy, and its width is not a multiple of 8 or its dtype not the queries'"
    return None if is_dense else "the database is too large to copy, and is not contiguous or not aligned to 16 bytes"


def database_block(queries: int, n: int, d: int, k: int) -> int:
    """Without the kernels: the rows of the database to score at a time."""
    return max(1, min(n, max(2 * k, _PLAIN_BLOCK_ELEMENTS // max(queries, d, 1))))


@dataclasses.dataclass(frozen=True)
class Search:
    """How the kernels serve one call."""

    layout: Layout
    method: Method
    batch: int
    block: int  # queries at a time
    k: int
    wide_indices: bool

    @property
    def call(self) -> Call:
        """Of the first kernel."""
        queries, *others = self.layout.call.inputs
        return Call((Array((self.batch, self.block, queries.shape[2]), queries.dtype), *others), self.method.options)

    @property
    def _index_dtype(self) -> str:
        return "int64" if self.wide_indices else "int32"

    def _search_block(self, xp: Backend, queries: Tensor, others: Sequence[Tensor]) -> Sequence[Tensor]:
        """The values and indices [batch, block, k]."""
        first = xp.launch(self.method.product, [queries, *others], self.method.options)
        if self.method.product is _STORING:
            return xp.launch(top_k_plan.TOP_K, first, top_k_plan.Options(self.k, like_torch=self.wide_indices))
        maxima, *runners_up = (x.reshape(-1, x.shape[-1]) for x in first)
        best, chosen = xp.launch(top_k_plan.TOP_K, [maxima], top_k_plan.Options(self.k))
        tables = [chosen, best, *runners_up] if runners_up else [chosen]
        each = queries.reshape(-1, 1, queries.shape[-1])
        scores, *columns = xp.launch(scores_plan.RESCORE, [each, *others, *tables], self.method.options)
        options = finalists_plan.Options(others[0].shape[1], self._index_dtype)
        found = xp.launch(finalists_plan.FINALISTS, [scores, best, chosen, *columns], options)
        return [x.reshape(*queries.shape[:2], self.k) for x in found]

    def run(self, xp: Backend, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        (queries, *others), block = self.layout.apply(xp, operands), self.block
        _, m, d = queries.shape
        queries, *others = map(xp.dense, (xp.broadcast(queries, (self.batch, m, d)), *others))
        queries = queries if isinstance(m, int) else xp.pad(queries, block, 0)

        def step(number: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
            """The last block is moved back to fit, so that every block takes the same kernels."""
            found = self._search_block(xp, xp.block(queries, number * block, block, 1), others)
            return [xp.with_block(x, new, number * block, 1) for x, new in zip(results, found, strict=True)]

        if block == m:
            found = self._search_block(xp, queries, others)
        else:
            empty = [xp.zeros((*queries.shape[:2], self.k), dtype) for dtype in ("float32", self._index_dtype)]
            found = [x[:, :m] for x in xp.loop(0, (m + block - 1) // block, step, empty)]
        return [x.reshape(*self.layout.result[:-1], self.k) for x in found]


def search_for(operands: Sequence[Array], is_dense: bool, k: int, wide_indices: bool) -> Search | str:
    """The search, or the reason why the kernels do not serve it. `is_dense` is about the database."""
    has_bias = len(operands) > 2
    layout = lay_out(operands, plan.Options("float32", transpose_b=True, extras=("bias",) * has_bias))
    (_, m, d), n = layout.steps[0].shape, layout.steps[1].shape[1]
    batch = next((steps.shape[0] for steps in layout.steps if steps.shape[0] != 1), 1)
    if not all(isinstance(size, int) for size in (batch, n, d)):
        return "the database's shape is symbolic"
    if reason := _refusal(k, operands[1], layout.steps[1], is_dense):
        return reason
    method = method_for(batch, n, d, k, has_bias)
    block = _block_size(m, method.queries) if isinstance(m, int) else min(method.queries, _SYMBOLIC_BLOCK)
    return Search(layout, method, batch, block, k, wide_indices)
