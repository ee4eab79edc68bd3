"""The meaning of each operation, in NumPy, written apart from the package's own versions."""

import ml_dtypes
import numpy as np
import scipy.special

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


def _runs(sizes):
    ends = np.cumsum(np.maximum(np.asarray(sizes).astype(np.int64), 0))
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def ragged_dot(lhs, rhs, sizes):
    out = np.zeros((len(lhs), rhs.shape[2]))
    for rows, weights in zip(_runs(sizes), rhs, strict=True):
        out[rows] = matmul(lhs[rows], weights)
    return out


def ragged_outer(lhs, rhs, sizes):
    return np.stack([matmul(lhs[rows].T, rhs[rows]) for rows in _runs(sizes)])


def error(got, wanted):
    return np.linalg.norm(wide(got) - wanted) / max(np.linalg.norm(wanted), 1e-30)


def assert_rounded_once(got, wanted, sums=3e-6):
    """Each entry is `wanted` to within one rounding, and an error in the sums of `sums` times a typical entry."""
    assert got.shape == wanted.shape
    info, finite = ml_dtypes.finfo(got.dtype), np.abs(wanted[np.isfinite(wanted)])
    slack = 8 * sums * (np.sqrt(np.mean(finite**2)) if finite.size else 0) + float(info.smallest_subnormal)
    np.testing.assert_allclose(wide(got), wanted, rtol=float(info.eps) / 2 + 8 * sums, atol=slack)
