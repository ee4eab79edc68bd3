"""Inputs of linear_logprobs, and its results and gradients in float64."""

from typing import NamedTuple

import numpy as np

from tests.support import data, losses, oracle


class Policy(NamedTuple):
    x: np.ndarray
    table: np.ndarray
    labels: np.ndarray
    bias: np.ndarray
    temperature: np.ndarray


def policy(m=40, n=300, d=32, dtype="bfloat16", scale=2.0, seed=0):
    """Some tokens are ignored, and some have a temperature of 0."""
    x, table, labels, temperature = losses.head(m, n, d, dtype, scale, seed)
    temperature[3::6] = 0
    return Policy(x, table, labels, data.normal((n,), seed=seed + 2), temperature)


@np.errstate(invalid="ignore", over="ignore")
def exact(given, cotangents, soft_cap=None, of_mean=0.0):
    """The four results, and the gradients of x, the table, the bias and the temperature.

    `cotangents` has a row for each float result. `of_mean` is the cotangent of each token's mean logit.
    """
    counts, temperature = (given.labels >= 0)[:, None], oracle.wide(given.temperature)[:, None]
    x, table = np.where(counts, oracle.wide(given.x), 0), oracle.wide(given.table)
    logits, slopes, divisor = x @ table.T + oracle.wide(given.bias), 1, np.where(temperature > 0, temperature, 1)
    if soft_cap:
        logits, slopes = soft_cap * np.tanh(logits / soft_cap), np.cosh(logits / soft_cap) ** -2.0
    logits = logits / divisor
    lse, is_label = np.logaddexp.reduce(logits, 1, keepdims=True), np.arange(len(table)) == given.labels[:, None]
    softmax, logs = np.exp(logits - lse), np.where(logits > -np.inf, logits - lse, 0)
    entropy = -(softmax * logs).sum(1, keepdims=True)
    results = np.where(is_label, logits - lse, 0).sum(1), lse[:, 0], entropy[:, 0], logits.argmax(1)
    of_logprob, of_lse, of_entropy = oracle.wide(cotangents)[..., None]
    g = of_logprob * (is_label - softmax) + of_lse * softmax - of_entropy * softmax * (logs + entropy)
    g = counts * (g + np.reshape(of_mean, (-1, 1)) / len(table)) / divisor
    of_temperature = -(g * (logs + lse) * (temperature > 0)).sum(1)
    g = g * slopes
    return [np.where(counts[:, 0], each, 0) for each in results], [g @ table, g.T @ x, g.sum(0), of_temperature]


def assert_gradients(got, wanted, dtype, roundings=1):
    limit = roundings * {"bfloat16": 4e-3, "float16": 6e-4, "float32": 2e-5}[np.dtype(dtype).name]
    for mine, theirs in zip(got, wanted, strict=False):
        assert mine.shape == theirs.shape
        assert np.linalg.norm(oracle.wide(mine) - theirs) <= limit * np.linalg.norm(theirs)


def assert_results(got, wanted, largest_logit=20):
    """The floats may be off by a few roundings of the largest logit in float32."""
    for mine, theirs in zip(got[:3], wanted, strict=False):
        np.testing.assert_allclose(mine, theirs, rtol=1e-6, atol=1e-6 * largest_logit)
    np.testing.assert_array_equal(got[3], wanted[3])
