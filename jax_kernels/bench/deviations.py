"""How far the kernels' results are from the plain version's, measured on the host.

A benchmark's `agrees` allows for peers that round in other places. These measures are only for our own two versions,
so they are tighter, and they look at small parts of a result, among which one wrong tile or row cannot hide.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_kernels.bench.workload import Workload

Arrays = Sequence[Any]

# A product's error is taken over runs of this many entries. That averages their roundings, and is less than any tile.
_RUN_LENGTH = 64
# For 16 bits, the limit is about two and a half units in the last place, as a gradient is rounded several times on its
# way. The only result in float32 is the loss, in which the limit amounts to under 0.1% of a sum of exponentials.
# A computed value that is rounded to fp8 may fall on either side of a boundary, which moves it by up to 1 / 8. One such
# value may be much of a run.
_PRODUCT_LIMITS = {"float8_e4m3fn": 0.1, "bfloat16": 2e-2, "float16": 2.5e-3, "float32": 1e-4}
# Float32 sums in another order, or on tensor cores that truncate, differ by some 1e-6. The scores of a query's
# neighbours are typically 1e-3 apart.
_SCORE_LIMIT = 3e-5
# A logprob may be this far off, since the kernel's exponentials and logarithms are the GPU's approximate ones.
_LOGPROB_LIMIT = 1e-3
# A right sampler passes this many standard deviations in under one run in a million.
_MAX_STANDARD_DEVIATIONS = 5


class Deviation(NamedTuple):
    """One measure of a result's error, and the most that it may be. An error of NaN is over any limit."""

    what: str
    error: float
    limit: float

    @property
    def is_within_limit(self) -> bool:
        return self.error <= self.limit

    @property
    def share_of_limit(self) -> float:
        if self.limit and math.isfinite(self.error):
            return self.error / self.limit
        return 0 if self.is_within_limit else math.inf


def _run_norms(x: np.ndarray) -> np.ndarray:
    runs = np.pad(x.reshape(-1), (0, -x.size % _RUN_LENGTH)).reshape(-1, _RUN_LENGTH)
    return np.sqrt(np.einsum("ij,ij->i", runs, runs))


def _products(workload: Workload, inputs: Arrays, actual: Arrays, expected: Arrays) -> Iterator[Deviation]:
    """The largest relative error of a run in each result. A run whose norm is below the median counts as that."""
    rounds_gated_values = workload.op == "moe" and workload["fp8"]
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True), 1):
        wide = theirs.astype(np.float32)
        norms, errors = _run_norms(wide), _run_norms(ours.astype(np.float32) - wide)
        relative = np.where(errors == 0, 0, errors / np.maximum(norms, np.median(norms)))
        what = f"the relative error of result {number} of {len(actual)}"
        coarsest = "float8_e4m3fn" if rounds_gated_values else ours.dtype.name
        yield Deviation(what, float(relative.max()), _PRODUCT_LIMITS[coarsest])


def _selection(workload: Workload, inputs: Arrays, actual: Arrays, expected: Arrays) -> Iterator[Deviation]:
    for name, ours, theirs in zip(("values", "indices"), actual, expected, strict=True):
        yield Deviation(f"the share of {name} that differ", float(np.mean(ours != theirs)), 0)


def _exact_scores(workload: Workload, inputs: Arrays, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The float64 score of each pair of a query and a row of the database, given as two arrays of indices."""
    a, b = (np.asarray(x)[indices].astype(np.float64) for x, indices in zip(inputs, (queries, rows), strict=False))
    if workload["weights"]:  # The kernels search only a database that has one scale for each row.
        b *= np.asarray(inputs[-1])[rows]
    products, metric = (a * b).sum(1), workload.settings.get("metric")
    if metric == "l2":
        return np.square(a - b).sum(1)
    if metric == "cosine":
        return products / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    if workload.settings.get("bias"):
        return products + np.broadcast_to(inputs[2], (workload["m"], workload["n"]))[queries, rows]
    return products


def _neighbours(workload: Workload, inputs: Arrays, actual: Arrays, expected: Arrays) -> Iterator[Deviation]:
    """Compares two searches. Where they name different rows, those must tie to within the scores' rounding."""
    (scores, indices), (their_scores, their_indices) = actual, expected
    scale = np.abs(their_scores).max(1, keepdims=True)
    yield Deviation("the relative error of a score", float((np.abs(scores - their_scores) / scale).max()), _SCORE_LIMIT)
    ordered = np.sort(indices)
    is_invalid = (ordered < 0) | (ordered >= workload["n"]) | (np.diff(ordered, prepend=-1) == 0)
    yield Deviation("the share of neighbours that are repeated or do not exist", float(is_invalid.mean()), 0)
    queries, places = np.nonzero(indices != their_indices)
    if queries.size and not is_invalid.any():
        ours, theirs = (_exact_scores(workload, inputs, queries, x[queries, places]) for x in (indices, their_indices))
        gap = float((np.abs(ours - theirs) / scale[queries, 0]).max())
        yield Deviation("the relative gap between a neighbour's score and the right one's", gap, _SCORE_LIMIT)


def _draws(workload: Workload, inputs: Arrays, actual: Arrays, expected: Arrays) -> Iterator[Deviation]:
    """Checks a sampler, whose draws no other repeats. `expected` has the least logprob that each row's filters keep.

    A draw's quantile is the kept probability of all likelier tokens, and half of that of the equally likely ones. If
    the draws have the right distribution, a quantile has a mean of 1/2 and a variance of at most 1/12.
    """
    (tokens, logprobs), (last_token, least_kept) = actual, expected
    is_invalid = (tokens < 0) | (tokens > last_token)
    yield Deviation("the share of tokens that do not exist", float(is_invalid.mean()), 0)
    if is_invalid.any():
        return
    temperature = np.asarray(inputs[2])[:, None]
    scaled = np.asarray(inputs[0]).astype(np.float32) / np.where(temperature > 0, temperature, 1)
    scaled -= scaled.max(1, keepdims=True)
    exact = scaled - np.log(np.exp(scaled).sum(1, keepdims=True))
    drawn = np.take_along_axis(exact, tokens[:, None], 1)
    yield Deviation("the error of a logprob", float(np.abs(logprobs - drawn[:, 0]).max()), _LOGPROB_LIMIT)
    threshold = least_kept[:, None] - _LOGPROB_LIMIT
    yield Deviation("the share of tokens that a filter should have dropped", float(np.mean(drawn < threshold)), 0)
    kept = np.exp(exact) * (exact >= threshold)
    quantiles = (kept.sum(1, where=exact > drawn) + kept.sum(1, where=exact == drawn) / 2) / kept.sum(1)
    bias = abs(float(quantiles.mean()) - 0.5)
    yield Deviation("the bias of the draws' quantiles", bias, _MAX_STANDARD_DEVIATIONS / math.sqrt(12 * len(tokens)))


_MEASURES: dict[str, Callable[[Workload, Arrays, Arrays, Arrays], Iterator[Deviation]]] = {
    "top_k": _selection,
    "sample": _draws,
    "matmul_top_k": _neighbours,
    "knn": _neighbours,
}


def worst_deviation(workload: Workload, inputs: Arrays, actual: Arrays, expected: Arrays) -> Deviation:
    """Of all the measures of a workload's results, the one that is nearest to its limit, or furthest over it."""
    actual, expected = [np.asarray(x) for x in actual], [np.asarray(x) for x in expected]
    with np.errstate(all="ignore"):  # A wrong result may hold anything.
        deviations = _MEASURES.get(workload.op, _products)(workload, inputs, actual, expected)
        return max(deviations, key=lambda deviation: deviation.share_of_limit)
