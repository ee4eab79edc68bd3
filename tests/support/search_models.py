"""NumPy models of the search kernels. Each takes its kernel's static and launch arguments, and works on host memory."""

import math

import numpy as np

from jax_kernels.kernels.search.planning import index_queries
from jax_kernels.kernels.search.planning.arguments import (
    FinalistsArguments,
    IndexQueriesArguments,
    RescoreArguments,
    SummariesArguments,
    UnfilteredArguments,
    VerifyArguments,
)
from jax_kernels.runtime.launch import unflatten
from tests.support import oracle
from tests.support.models import matrix, view


def _keys(scores):
    """Integers that are ordered as the float32 scores are."""
    bits = scores.view(np.int32)
    return np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _bias(table, dtype, queries):
    """The bias as floats, with a row for each query, or None if there is no bias."""
    if not dtype:
        return None
    rows = view(table.rows, (queries,), np.int32) if table.rows else np.arange(queries) // (queries // table.count)
    bias = view(table.address, (table.count, table.length), dtype)[rows]
    return np.where(bias, 0, -np.inf) if dtype == "bool" else oracle.wide(bias)


def _scores(queries, database, metric, bias):
    """All scores, as float32 [queries, n]. The largest is the best, and every NaN is the GPU's positive one."""
    assert queries.ctypes.data % 16 == database.ctypes.data % 16 == 0 and not queries[..., database.shape[2] :].any()
    queries = queries[..., : database.shape[2]]
    with np.errstate(all="ignore"):
        scores = oracle.search_scores(queries.reshape(len(database), -1, queries.shape[2]), database, metric)
        scores = scores.reshape(-1, database.shape[1])
        scores = (scores if bias is None else np.where(bias == -np.inf, -np.inf, scores + bias)).astype(np.float32)
    return np.where(np.isnan(scores), np.int32(0x7FFFFFFF).view(np.float32), scores + np.float32(0))


def _rows(database, dtype, pitch):
    """A database whose rows are `pitch` entries apart."""
    span = view(database.address, ((database.batch * database.rows - 1) * pitch + database.columns,), dtype)
    strides = [span.itemsize * entries for entries in (database.rows * pitch, pitch, 1)]
    return np.ndarray(database[1:], span.dtype, span.view(np.uint8), strides=strides)


def _chunked_scores(static, arguments):
    """The products with their bias, as [queries, chunks, chunk]. Columns past the database's end are -inf."""
    pitch = arguments.pitch if static.get("has_pitch") else arguments.product.b.columns
    a = matrix(arguments.product.a, static["a_dtype"])
    b = _rows(arguments.product.b, static.get("narrow_dtype") or static["b_dtype"], pitch)
    assert a[0, 0].nbytes % 16 == 0 and math.gcd(16, b[0, 0].nbytes, b.strides[1]) == static.get("b_alignment", 16) >= 4
    bias = _bias(arguments.bias, static["bias_dtype"], a.shape[0] * a.shape[1])
    if bias is not None and not static.get("per_query", True):
        bias = np.repeat(bias[:: a.shape[1]], a.shape[1], 0)
    scores = _scores(a, b, "dot", bias)
    scores = np.pad(scores, ((0, 0), (0, -b.shape[1] % (4 * static["chunk"]))), constant_values=-np.inf)
    return scores.reshape(len(scores), -1, static["chunk"])


def gemm_summaries(static, slots):
    """Summarises plain products whatever the metric, since the models that follow a filtering pass ignore them."""
    arguments = unflatten(SummariesArguments, slots)
    scores = _chunked_scores(static, arguments)
    order = np.argsort(~_keys(scores), kind="stable")
    ranked = np.take_along_axis(scores, order[..., :2], -1)
    view(arguments.product.out.address, scores.shape[:2], np.float32)[:] = ranked[..., 0]
    if static["runners_up"]:
        view(arguments.runners_up, scores.shape[:2], np.int32)[:] = ranked[..., 1].view(np.int32) & ~127 | order[..., 0]
    if static["metric"]:
        view(arguments.longest, (arguments.product.out.batch, scores.shape[1]), np.float32)[:] = np.inf


def gemm_rescore(static, slots):
    """Writes NaN for the chunks that the kernel would skip."""
    arguments = unflatten(RescoreArguments, slots)
    scores = _chunked_scores(static, arguments)
    assert arguments.chunks == scores.shape[1]
    chosen = view(arguments.chosen, (len(scores), arguments.k), np.int32)
    rescored = np.ones(chosen.shape, bool)
    if static["runners_up"]:
        words = np.take_along_axis(view(arguments.runners_up, (len(scores), arguments.chunks), np.int32), chosen, 1)
        rescored = _keys(words) | 127 >= _keys(view(arguments.maxima, chosen.shape, np.float32))[:, -1:]
        view(arguments.columns, chosen.shape, np.int32)[:] = np.where(rescored, -1, words & 127)
    scores = np.take_along_axis(scores, chosen[..., None], 1)
    view(arguments.product.out.address, scores.shape, np.float32)[:] = np.where(rescored[..., None], scores, np.nan)


def top_k_finalists(static, slots):
    arguments = unflatten(FinalistsArguments, slots)
    selection, chunk = arguments.selection, 4 << arguments.shift
    offsets, shape = np.arange(chunk), (selection.rows, selection.k, 1)
    scores = view(selection.x, (selection.rows, selection.k, chunk), np.float32)
    database_rows = view(arguments.chosen, shape, np.int32) * chunk + offsets
    is_candidate = database_rows < selection.n
    if arguments.columns:
        columns = view(arguments.columns, shape, np.int32)
        scores = np.where(columns < 0, scores, view(arguments.maxima, shape, np.float32))
        is_candidate &= (columns < 0) | (columns == offsets)
    sort_keys = [x.reshape(selection.rows, -1) for x in (database_rows, ~_keys(scores), ~is_candidate)]
    order = np.lexsort(sort_keys)[:, : selection.k]
    for address, dtype, values in (
        (selection.values, np.float32, scores),
        (selection.indices, f"int{8 * selection.index_bytes}", database_rows),
    ):
        view(address, shape[:2], dtype)[:] = np.take_along_axis(values.reshape(selection.rows, -1), order, 1)


def _write_winners(winners, scores, indices, scored):
    view(winners.scores, scores.shape, np.float32)[:] = scores
    view(winners.indices, scores.shape, f"int{8 * winners.index_bytes}")[:] = indices
    view(winners.scored, (len(scores),), np.int32)[:] = scored


def search_verify(static, slots):
    """Scores every row, where the kernel would rule most of them out."""
    scoring, _, winners, *_ = unflatten(VerifyArguments, slots)
    _score_all(static, scoring, winners)


def search_exhaustive(static, slots):
    _score_all(static, *unflatten(UnfilteredArguments, slots)[:2])


def _score_all(static, scoring, winners):
    metric, queries = static["metric"], matrix(scoring.queries, static["query_dtype"])
    database = _rows(scoring.database, static["database_dtype"], scoring.pitch)
    assert static["is_aligned"] == (database[0, 0].nbytes % 16 == database.strides[1] % 16 == 0)
    if scoring.scales:
        database = database.astype(np.float32) * view(scoring.scales, (*database.shape[:2], 1), np.float32)
    bias = _bias(scoring.bias, static["bias_dtype"], count := queries.shape[0] * queries.shape[1])
    scores = _scores(queries, database, "dot" if metric == "product" else metric, bias)
    if metric == "product":
        return _write_winners(winners, *oracle.top_k(scores, winners.k), scores.shape[1])
    is_allowed = np.ones(scores.shape, bool) if bias is None else bias == 0
    if scoring.excluded:
        exclude = view(scoring.exclude, (count, scoring.excluded), f"int{8 * scoring.exclude_bytes}")
        is_allowed &= ~oracle.excluded(exclude, scores.shape[1])
    best, indices = oracle.nearest(scores, winners.k, is_allowed)
    return _write_winners(winners, 0 - best if metric == "l2" else best, indices, scores.shape[1])


def index_lines(queries, frame, metric):
    """The first pass's queries, and each query's slope and offset, by the formulas in search/index_queries.py."""
    d, q, (*centre, unit, ratio) = queries.shape[1], oracle.wide(queries), oracle.wide(frame)
    z, rounding = (q - centre) / unit if metric == "l2" else q, index_queries.rounding(d)
    peak, norm = abs(z).max(1), np.linalg.norm(z, axis=1)
    if metric == "l2":
        is_bounded, factor, slope = peak <= index_queries.LARGEST_QUERY_ENTRY, np.ones(len(q)), 2 * unit**2
        offset = unit**2 * ((ratio + 2 * rounding - 1) * norm**2 + ratio * d * 2.0**-19) + 2.0**-120
    else:
        is_bounded = (peak >= 1 / index_queries.LARGEST_ENTRY) & (peak <= index_queries.LARGEST_ENTRY)
        slope = norm / (index_queries.QUERY_LENGTH - 1)
        factor = 1 / slope
        offset = z @ centre + rounding * norm * np.hypot(np.linalg.norm(centre), 2.0**-50) + 2.0**-120
        if metric == "cosine":
            slope, offset = slope / norm, offset / norm + rounding
    without_bound = np.where((peak == 0) & (metric != "l2"), 0, np.inf)
    lines = np.stack([np.where(is_bounded, slope, 0), np.where(is_bounded, offset, without_bound)], 1)
    return np.where(is_bounded[:, None], z * factor[:, None], 0).astype(np.float16), lines.astype(np.float32)


def search_index_queries(static, slots):
    args = unflatten(IndexQueriesArguments, slots)
    queries = view(args.queries, (args.count, args.width), np.float32)
    frame = view(args.frame, (args.width + 2,), np.float32)
    with np.errstate(all="ignore"):
        scaled, lines = index_lines(queries, frame, static["metric"])
    view(args.lines, (args.count, 2), np.float32)[:] = lines
    padding = (0, 0), (0, args.padded_width - args.width)
    view(args.scaled, (args.count, args.padded_width), np.float16)[:] = np.pad(scaled, padding)


def search_nearest(static, slots):
    if static["metric"]:
        return search_verify(static, slots)
    _, (maxima, runners_up, _, chunk), winners, *_ = unflatten(VerifyArguments, slots)
    shape = (maxima.batch * maxima.rows, maxima.columns)
    best, chosen = oracle.top_k(view(maxima.address, shape, np.float32), 1)
    columns = np.take_along_axis(view(runners_up, shape, np.int32), chosen, 1) & 127
    return _write_winners(winners, best, chosen * chunk + columns, 0)


KERNELS = {
    x.__name__: x
    for x in (
        gemm_summaries,
        gemm_rescore,
        top_k_finalists,
        search_verify,
        search_exhaustive,
        search_nearest,
        search_index_queries,
    )
}
