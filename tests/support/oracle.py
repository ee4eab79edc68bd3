"""The meaning of each operation, in NumPy, written apart from the package's own versions."""

import ml_dtypes
import numpy as np
import scipy.special
import scipy.stats

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x * scipy.special.ndtr(x),
}


def bits(x):
    x = np.asarray(x)
    return x.view(f"uint{8 * x.itemsize}")


def top_k(x, k, axis=-1, largest=True, lengths=None, fill_index=-1):
    x = np.moveaxis(np.asarray(x), axis, -1)
    if x.dtype.kind in "iub":
        keys = x.astype(object if x.itemsize == 8 else np.int64)
        last = not largest if x.dtype == bool else np.iinfo(x.dtype).min if largest else np.iinfo(x.dtype).max
    else:
        sign = 1 << (8 * x.itemsize - 1)
        magnitude = (bits(x) & (sign - 1)).astype(np.int64)
        keys, last = np.where(bits(x) >= sign, -1 - magnitude, magnitude), -np.inf if largest else np.inf
    lengths = np.broadcast_to(x.shape[-1] if lengths is None else lengths, x.shape[:-1])
    values, indices = np.full((*x.shape[:-1], k), last, x.dtype), np.full((*x.shape[:-1], k), fill_index, np.int32)
    for row in np.ndindex(x.shape[:-1]):
        own = keys[row][: max(0, int(lengths[row]))]
        order = np.argsort(-1 - own if largest else own, kind="stable")[:k]
        values[row][: len(order)], indices[row][: len(order)] = x[row][order], order
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def assert_selects(got, wanted):
    assert got[0].dtype == wanted[0].dtype
    np.testing.assert_array_equal(np.asarray(got[1]), wanted[1], strict=True)
    np.testing.assert_array_equal(bits(got[0]), bits(wanted[0]))


def wide(x):
    return np.asarray(x).astype(np.float64)


def matmul(a, b, *, up=None, transpose_a=False, transpose_b=False, bias=0, activation=None, a_scale=1, b_scale=1):
    def product(weights):
        left, right = wide(a), wide(weights)
        return (left.mT if transpose_a and left.ndim > 1 else left) @ (
            right.mT if transpose_b and right.ndim > 1 else right
        )

    with np.errstate(invalid="ignore", over="ignore"):
        out = ACTIVATIONS[activation](product(b) * wide(a_scale) * wide(b_scale) + wide(bias))
        return out if up is None else out * product(up)


def gate_gradients(g, gate, up, activation):
    """Those of `activation(gate) * up`, with the slope from differences."""
    (g, gate, up), function = map(wide, (g, gate, up)), ACTIVATIONS[activation]
    with np.errstate(invalid="ignore", over="ignore"):
        slope = gate > 0 if activation == "relu" else (function(gate + 1e-6) - function(gate - 1e-6)) / 2e-6
        return g * up * slope, g * function(gate)


def _runs(sizes, start):
    edges = np.cumsum(np.maximum(np.append(start, sizes).astype(np.int64), 0))
    return list(map(slice, edges[:-1], edges[1:]))


def ragged_dot(lhs, rhs, sizes, start=0, bias=None):
    out = np.zeros((len(lhs), rhs.shape[2]))
    for group, (rows, weights) in enumerate(zip(_runs(sizes, start), rhs, strict=True)):
        out[rows] = matmul(lhs[rows], weights, bias=0 if bias is None else bias[group])
    return out


def ragged_outer(lhs, rhs, sizes, start=0):
    return np.stack([matmul(lhs[rows].T, rhs[rows]) for rows in _runs(sizes, start)])


def error(got, wanted):
    return np.linalg.norm(wide(got) - wanted) / max(np.linalg.norm(wanted), 1e-30)


def assert_rounded_once(got, wanted, sums=3e-6):
    """Each entry is `wanted` to within one rounding, and an error in the sums of `sums` times a typical entry."""
    assert got.shape == wanted.shape
    info, finite = ml_dtypes.finfo(got.dtype), np.abs(wanted[np.isfinite(wanted)])
    slack = 8 * sums * (np.sqrt(np.mean(finite**2)) if finite.size else 0) + float(info.smallest_subnormal)
    np.testing.assert_allclose(wide(got), wanted, rtol=float(info.eps) / 2 + 8 * sums, atol=slack)


def search_scores(queries, database, metric):
    """In float64, with the best largest: for L2 they are minus the squared distances."""
    queries, database = wide(queries), wide(database)
    if metric == "l2":
        rows = range(queries.shape[-2])
        return -np.stack([np.square(queries[..., i, None, :] - database).sum(-1) for i in rows], -2)
    if metric == "cosine":
        norms = [np.linalg.norm(x, axis=-1, keepdims=True) for x in (queries, database)]
        queries, database = (
            x / np.where(norm == 0, 1, norm) for x, norm in zip((queries, database), norms, strict=True)
        )
    return queries @ database.mT


def excluded(exclude, n):
    found = np.zeros((*exclude.shape[:-1], n + 1), bool)
    np.put_along_axis(found, np.where((exclude < 0) | (exclude >= n), n, exclude), True, -1)
    return found[..., :n]


def nearest(scores, k, is_allowed=True):
    """The best k that are allowed and not NaN, and then slots of -inf and -1."""
    widths = [(0, 0)] * (scores.ndim - 1) + [(0, k)]
    is_allowed = np.pad(is_allowed & ~np.isnan(scores), widths)
    scores = np.where(is_allowed, np.pad(scores, widths), -np.inf)
    order = np.lexsort([-scores, ~is_allowed])[..., :k]
    indices = np.where(np.take_along_axis(is_allowed, order, -1), order, -1).astype(np.int32)
    return np.take_along_axis(scores, order, -1), indices


def assert_nearest(got, queries, database, metric, is_allowed=True, bias=0):
    """Up to the rounding of a float32 sum, the scores are right, and no row that was left out beats a returned one."""
    (scores, indices), sign = map(np.asarray, got), -1 if metric == "l2" else 1
    with np.errstate(all="ignore"):
        exact = search_scores(queries, database, metric) + bias
        sizes = -exact if metric == "l2" else search_scores(abs(queries), abs(database), metric) + abs(bias)
    (best, wanted), scores = nearest(exact, indices.shape[-1], is_allowed), sign * scores
    is_filled = wanted >= 0
    np.testing.assert_array_equal(indices >= 0, is_filled)
    assert (indices[~is_filled] == -1).all() and (scores[~is_filled] == -np.inf).all()
    assert np.take_along_axis(np.broadcast_to(is_allowed, exact.shape), indices, -1)[is_filled].all()
    tolerance = 2.0**-20 * np.maximum(*(np.take_along_axis(sizes, x, -1) for x in (indices, wanted)))[is_filled]
    for reference in (np.take_along_axis(exact, indices, -1), best):
        assert (abs(scores[is_filled] - reference[is_filled]) <= tolerance).all()
    earlier, later = (np.s_[..., :-1], np.s_[..., 1:])
    is_ordered = (scores[earlier] > scores[later]) | (scores[earlier] == scores[later]) & (
        indices[earlier] < indices[later]
    )
    assert is_ordered[is_filled[later]].all()


def assert_selects_in_any_order(got, wanted):
    """Slots that are left over must still come last."""
    places = [np.argsort(np.asarray(each[1]).astype(np.uint32), axis=-1, kind="stable") for each in (got, wanted)]
    assert_selects(
        *(
            [np.take_along_axis(np.asarray(x), own, -1) for x in each]
            for each, own in zip((got, wanted), places, strict=True)
        )
    )
    np.testing.assert_array_equal(np.asarray(got[1]) < 0, wanted[1] < 0)


def sampled(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """For one row, each token's chance to be drawn, and its logprob."""
    with np.errstate(invalid="ignore"):
        x = np.where(np.isnan(wide(logits)), -np.inf, wide(logits))
    order = np.lexsort([np.signbit(x), -x])
    chances, logprobs = np.zeros(len(x)), np.full(len(x), -np.inf)
    if not np.isfinite(x[order[0]]):
        chances[order[0]], logprobs[order[0]] = 1, min(0, x[order[0]])
        return chances, logprobs
    with np.errstate(invalid="ignore"):
        z = np.where(x > -np.inf, (x - x.max()) / (temperature if temperature > 0 else 1), -np.inf)
    order = order[: 1 if not temperature > 0 else top_k if top_k > 0 else None]
    masses = np.exp(z[order])
    if top_p < 1:
        order = order[: 1 + np.searchsorted(np.cumsum(masses) / masses.sum(), top_p - 1e-7)]
    chances[order] = np.where(masses < min(min_p, 1), 0, masses)[: len(order)]
    return chances / chances.sum(), scipy.special.log_softmax(z)


def fit(tokens, chances):
    """The p-value of a chi-square test, or 0 if a token had no chance. Tokens are pooled by their chances."""
    counts, order = np.bincount(np.ravel(tokens), minlength=len(chances)), np.argsort(-chances, kind="stable")
    if len(counts) > len(chances) or counts[chances == 0].any():
        return 0.0
    wanted = chances[order] * counts.sum()
    pools = np.minimum(np.cumsum(wanted) - wanted, counts.sum() - 20) // max(20, counts.sum() / 50)
    pools = np.unique(pools, return_inverse=True)[1]
    seen, wanted = np.bincount(pools, counts[order]), np.bincount(pools, wanted)
    seen, wanted = seen[wanted > 0], wanted[wanted > 0]
    return scipy.stats.chi2.sf((np.square(seen - wanted) / wanted).sum(), len(seen) - 1) if len(seen) > 1 else 1.0
