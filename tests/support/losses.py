"""Inputs of linear_cross_entropy, and its loss and gradients in float64."""

from typing import NamedTuple

import numpy as np

from tests.support import data, oracle


class Head(NamedTuple):
    x: np.ndarray
    table: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def head(m=40, n=300, d=32, dtype="bfloat16", scale=2.0, seed=0):
    """The logits have the deviation `scale`. Some tokens are ignored, and many share one label."""
    x, table = data.normal((m, d), seed=seed), data.normal((n, d), seed=seed + 1) * (scale * max(d, 1) ** -0.5)
    random = np.random.default_rng(seed)
    labels = random.integers(0, n, m, np.int32)
    labels[1::5], labels[2::7] = n - 1, -100
    return Head(x.astype(dtype), table.astype(dtype), labels, random.uniform(0.5, 2, m).astype(np.float32))


def well_predicted(gap, dtype):
    """Each label's logit is at least `gap` above the log-sum-exp of the others."""
    given = head(16, dtype=dtype, scale=0.1)
    x, table, labels = given.x.copy(), given.table.copy(), np.arange(16, dtype=np.int32)
    x[:, :16], table[:, :16] = np.eye(16), 0
    table[:16, :16] = np.diag(gap + np.log(len(table)) + np.linspace(0, 1, 16))
    return given._replace(x=x, table=table, labels=labels)


def exact(given, reduction="mean", soft_cap=None, z_loss=0.0, cotangent=1.0):
    """The result, and the gradients of x, the table and the weights."""
    counts = given.labels >= 0
    x, table = np.where(counts[:, None], oracle.wide(given.x), 0), oracle.wide(given.table)
    weights, logits, slopes = np.where(counts, oracle.wide(given.weights), 0), x @ table.T, 1
    if soft_cap:
        logits, slopes = soft_cap * np.tanh(logits / soft_cap), np.cosh(logits / soft_cap) ** -2.0
    is_label, lse = np.arange(len(table)) == given.labels[:, None], np.logaddexp.reduce(logits, 1)
    others = np.logaddexp.reduce(np.where(is_label, -np.inf, logits), 1)
    losses = counts * (np.logaddexp(0, others - (logits * is_label).sum(1)) + z_loss * lse**2)
    signs = np.where(weights < 0, -1, 1)
    divisor = (abs(weights).sum() or 1) if reduction == "mean" else 1
    result = weights * losses if reduction == "none" else (weights * losses).sum() / divisor
    softmax = np.exp(logits - lse[:, None])
    missed = np.where(is_label, -(softmax * ~is_label).sum(1, keepdims=True), softmax)
    g = (missed + 2 * z_loss * lse[:, None] * softmax) * slopes * (cotangent * weights / divisor)[:, None]
    return result, g @ table, g.T @ x, cotangent * counts * (losses - result * signs * (reduction == "mean")) / divisor


def assert_near(got, wanted, dtype, roundings=1):
    """The loss and the weights' gradient are in float32 whatever the dtype."""
    limit = roundings * {"bfloat16": 4e-3, "float16": 5e-4, "float32": 2e-5}[np.dtype(dtype).name]
    for mine, theirs, most in zip(got, wanted, (2e-5, limit, limit, 1e-4), strict=False):
        assert mine.shape == theirs.shape
        assert np.linalg.norm(oracle.wide(mine) - theirs) <= most * np.linalg.norm(theirs)


def mostly_ignored(share, m=800, dtype="bfloat16"):
    """A head with tokens enough for the kernels to skip those that are ignored, which hold NaN."""
    given = head(m, 304, dtype=dtype)
    is_ignored = np.random.default_rng(0).random(m) < share
    x = np.where(is_ignored[:, None], np.nan, oracle.wide(given.x)).astype(dtype)
    return given._replace(x=x, labels=np.where(is_ignored, -100, given.labels))
