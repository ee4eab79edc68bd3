"""Inputs, among them those that have broken other top-k kernels."""

import ml_dtypes
import numpy as np

from tests.support.oracle import bits

TOP_K_DTYPES = ("float32", "bfloat16", "float16", "int32", "uint32")


def normal(shape, dtype="float32", seed=0):
    x = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    if np.dtype(dtype).kind in "iu":
        return np.asarray(x * 2.0 ** (8 * np.dtype(dtype).itemsize - 4)).astype(np.int64).astype(dtype)
    return np.asarray(x).astype(dtype)


def _specials(rng, shape, dtype):
    """NaN of both signs and several payloads, infinities, both zeros and denormals; the extremes of an integer."""
    width = 8 * np.dtype(dtype).itemsize
    sign = 1 << (width - 1)
    infinity = int(bits(np.array(np.inf, dtype))) if np.dtype(dtype).kind not in "iu" else sign - 8
    magnitudes = [0, 1, 2, infinity - 1, infinity, infinity + 1, infinity + 3, sign - 1]
    return rng.choice(np.array(magnitudes + [sign | m for m in magnitudes], f"uint{width}"), shape).view(dtype)


def _with_winners(x, places):
    x = np.sort(x.astype(np.float64), axis=-1).astype(x.dtype)
    places = np.unique(places % x.shape[-1])
    out = np.empty_like(x)
    out[..., np.concatenate([np.setdiff1d(np.arange(x.shape[-1]), places), places])] = x
    return out


def awkward(kind, shape, dtype, seed=0):
    rng, x, n = np.random.default_rng([seed, *shape]), normal(shape, dtype, seed), shape[-1]
    lowest = np.iinfo(dtype).min if x.dtype.kind in "iu" else -np.inf
    makers = {
        "normal": lambda: x,
        "any bits": lambda: rng.integers(0, 256, (*shape[:-1], n * x.itemsize), np.uint8).view(dtype),
        "one bin": lambda: (1 + 0.24 * rng.permuted(np.broadcast_to(np.arange(n), shape), axis=-1) / n).astype(dtype),
        "constant": lambda: np.full(shape, 3, dtype),
        "two values": lambda: (rng.random(shape) < rng.random((*shape[:-1], 1)) ** 4).astype(dtype),
        "ties at the cut": lambda: np.round(normal(shape) * 2 + 16).astype(dtype),
        "ascending": lambda: _with_winners(x, np.arange(0)),
        "descending": lambda: _with_winners(x, np.arange(0))[..., ::-1],
        "one stretch": lambda: _with_winners(x, n // 3 + np.arange(1024)),
        "1024 apart": lambda: _with_winners(x, np.arange(0, n, 1024)),
        "mostly lowest": lambda: np.where(rng.random(shape) < 3 / n, x, np.array(lowest, dtype)),
        "specials": lambda: _specials(rng, shape, dtype),
        "all NaN": lambda: np.full(shape, ~np.uint64(0)).astype(f"uint{8 * x.itemsize}").view(dtype),
    }
    assert tuple(makers) == KINDS
    return np.ascontiguousarray(makers[kind]())


KINDS = (
    *("normal", "any bits", "one bin", "constant", "two values", "ties at the cut", "ascending", "descending"),
    *("one stretch", "1024 apart", "mostly lowest", "specials", "all NaN"),
)


def awkward_rows(n, dtype, seed=0):
    """A row of each kind."""
    return np.concatenate([awkward(kind, (1, n), dtype, seed) for kind in KINDS])


def with_lengths(x, k):
    """Lengths of every sort for the rows, and `x` with the entries that rank first past them."""
    n = x.shape[-1]
    lengths = np.resize(
        np.array([0, k - 1, n + 5, -3, n // 2, k, n, 1, n - 1, k + 1, 2**31 - 1], np.int32), x.shape[:-1]
    )
    stale = np.iinfo(x.dtype).max if x.dtype.kind in "iu" else ml_dtypes.bfloat16("nan")
    return np.where(np.arange(n) < lengths[..., None], x, np.array(stale).astype(x.dtype)), lengths
