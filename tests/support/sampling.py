"""Requests and rows for the tests of `sample`."""

import numpy as np

from tests.support import data, oracle

LEVEL = 1e-5  # A right sampler fails a test this rarely. The seeds are fixed.
KINDS = (*data.KINDS, "huge", "all -inf", "finite bits")

# The parameters of `sample` that filter nothing, and a request of each kind.
UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
REQUESTS = {
    "greedy": {"temperature": 0.0},
    "unfiltered": {"temperature": 1.3},
    "top-k": {"top_k": 40},
    "a large top-k": {"top_k": 1500, "temperature": 3.0},
    "top-p": {"top_p": 0.7},
    "a small top-p": {"top_p": 0.05, "temperature": 4.0},
    "min-p": {"min_p": 0.02},
    "top-k and top-p": {"top_k": 50, "top_p": 0.8, "temperature": 2.0},
    "top-k and min-p": {"top_k": 1000, "min_p": 0.01, "top_p": 0.99},
    "all four": {"temperature": 2.5, "top_k": 2000, "top_p": 0.6, "min_p": 0.03},
}
EXTREMES = [
    *REQUESTS.values(),
    *({"temperature": t, "top_p": p} for t in (1e-6, 100) for p in (0, 0.9, 1)),
    {"temperature": -1, "top_k": 5},
    {"top_k": -3, "top_p": 7, "min_p": -1},
    {"top_k": 2**31 - 1, "top_p": -1},
    {"min_p": 1},
    {"min_p": 5, "top_k": 9},
    {"temperature": np.nan},
    {"top_p": np.nan, "min_p": np.nan},
]


def parameters(requests):
    """Arrays with a value for each request."""
    return {
        name: np.array([request.get(name, default) for request in requests], "int32" if name == "top_k" else "float32")
        for name, default in UNFILTERED.items()
    }


def awkward_row(kind, n, dtype):
    x = data.awkward(kind if kind in data.KINDS else "any bits", (n,), dtype)
    with np.errstate(all="ignore"):
        rows = {
            "huge": 1e30 * data.normal((n,)),
            "all -inf": np.full(n, -np.inf),
            "finite bits": np.where(abs(x) < 1e30, x, 0),
        }
        return rows.get(kind, x).astype(dtype)


def assert_kept(logits, requests, tokens, logprobs):
    for row, request, token, logprob in zip(logits, requests, tokens, logprobs, strict=True):
        chances, wanted = oracle.sampled(row, **request | {"top_p": request.get("top_p", 1) + 1e-6})
        assert token >= 0 and chances[token] > 0, request
        np.testing.assert_allclose(logprob, wanted[token], rtol=2e-6, atol=3e-6, err_msg=str(request))
