"""Data that tries an Index's filter, and the filter itself in float64."""

import jax
import numpy as np

from tests.support import data, oracle
from tests.support.search_models import index_lines


def _offset(queries, rows):
    return queries + 30, rows + 30


def _two_clusters(queries, rows):
    return queries + 30, rows + np.where(np.arange(len(rows)) % 2, 30, -30)[:, None]


def _far_rows(queries, rows):
    rows[5], rows[777], rows[901], rows[1500] = rows[5] * 1e4, rows[777] * 1e17, 3e38, -3e38
    return queries, rows


def _nan_and_inf(queries, rows):
    rows[::7, 3], rows[1, 0], rows[2, 1], queries[0, 0] = np.nan, np.inf, -np.inf, np.nan
    return queries, rows


def _rows_of_every_magnitude(queries, rows):
    return queries, rows * np.exp2(np.random.default_rng(0).integers(-95, 50, (len(rows), 1)))


def _queries_of_every_magnitude(queries, rows):
    return queries * np.exp2(np.linspace(-100, 55, len(queries)))[:, None], rows


def _one_large_column(queries, rows):
    queries[:, 1], rows[:, 1] = queries[:, 1] * 100, rows[:, 1] * 100
    return queries, rows


def _later_rows_elsewhere(queries, rows):
    rows[1024:] = rows[1024:] * 1000 + 5000
    return queries * 1000 + 5000, rows


def _rounded_against_the_winners(queries, rows):
    """Every entry but the largest loses nearly half a step of int8, in the direction of the queries."""
    rows = np.round(rows * 20).clip(-100, 100) + np.where(np.arange(len(rows)) % 2, 0.499, -0.499)[:, None]
    rows[:, 0], rows[:1024] = 127, 0
    return abs(queries) * 0.01 + 20 * (1 + 2**-11 - 2**-20), rows


def _small(queries, rows):
    return queries * 1e-15, rows * 1e-15


def _large(queries, rows):
    return queries * 1e14, rows * 1e14


CASES = {
    spoil.__name__[1:]: spoil
    for spoil in (
        _offset,
        _two_clusters,
        _far_rows,
        _nan_and_inf,
        _rows_of_every_magnitude,
        _queries_of_every_magnitude,
        _one_large_column,
        _later_rows_elsewhere,
        _rounded_against_the_winners,
        _small,
        _large,
    )
}


def make(spoil, m=20, n=6001, d=64):
    return [np.asarray(x, np.float32) for x in spoil(data.normal((m, d), seed=1), data.normal((n, d)))]


def bounds(leaves, metric, queries):
    """For each query and row, the bound on the score that the filter would give if its products were exact."""
    _, scan, scales, terms, frame = map(np.asarray, jax.tree.leaves(leaves))
    with np.errstate(all="ignore"):
        scaled, lines = index_lines(queries, frame, metric)
        approximate = oracle.matmul(scaled, scan[:, : queries.shape[1]].T) * oracle.wide(scales) + oracle.wide(terms)
        found = oracle.wide(lines[:, :1]) * approximate + oracle.wide(lines[:, 1:])
    return np.where(approximate == -np.inf, -np.inf, np.where(np.isnan(found), np.inf, found))


def assert_bounded(leaves, metric, queries):
    with np.errstate(all="ignore"):
        exact = oracle.search_scores(queries, np.asarray(jax.tree.leaves(leaves)[0]), metric)
    assert (np.isnan(exact) | (exact <= bounds(leaves, metric, queries))).all()
