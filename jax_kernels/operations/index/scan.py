"""Makes the narrow copy of an Index's rows that the first pass scans. Its proof is in search/index_queries.py."""

import math
from typing import NamedTuple

from jax_kernels.kernels.search.planning.index_queries import LARGEST_ENTRY, QUERY_ERROR, QUERY_LENGTH, rounding
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.preparation import row_unit
from jax_kernels.operations.core.rows import take_rows
from jax_kernels.operations.search import l2_filter, plain
from jax_kernels.runtime.shapes import Tensor

# For each dtype of the copy, the least ratio of a row's radius to its length that the frame expects.
SCAN_DTYPES = {"float16": 2.0**-11, "int8": 2.0**-8}

# A piece has about this many entries, since converting it may store a few float32 arrays of that size.
_PIECE_ENTRIES = 1 << 24
# The frame comes from this many first rows, without those whose squared distance is this many times the median.
_SAMPLE_ROWS, _FAR = 1024, 16
# In units, a row's entries are about this large. A query in float16 then has room for thousands of times more or less.
_TYPICAL_ENTRY = 4
# The frame's unit is within the first of these factors of 1, and its ratio is at most the second.
_LARGEST_UNIT, _LARGEST_RATIO = 2.0**40, 0.25
# A row's scale brings its largest entry to the first of these, unless that would make the scale less than the second.
_LARGEST_VALUE, _SMALLEST_SCALE = 127, 2.0**-80
# For L2, this is above the approximate score of any row that has an entry past LARGEST_ENTRY.
_FAR_TERM = -(2.0**98)
# A row is normalised right, even where subnormal numbers are flushed, if its largest entry is within this factor of 1.
_NORMALIZED_RANGE = 2.0**100


class Scan(NamedTuple):
    scan: Tensor  # [n, d and any padding]
    scales: Tensor  # [n]
    terms: Tensor  # [n]


class _Rounded(NamedTuple):
    """Rows in the narrow dtype. Each number has a last axis of size 1."""

    values: Tensor
    scale: Tensor
    length: Tensor
    radius: Tensor
    is_bounded: Tensor  # A row that is not has values of zero.


def _peak(xp: Backend, x: Tensor) -> Tensor:
    """Each row's largest magnitude, which is inf if it holds NaN."""
    return xp.largest(xp.where(x == x, abs(x), math.inf), [-1])


def _length(x: Tensor) -> Tensor:
    return (x * x).sum(-1)[..., None] ** 0.5


def _vectors(xp: Backend, rows: Tensor, metric: str) -> Tensor:
    x = xp.cast(rows, "float32")
    return plain.normalized(xp, x)[0] if metric == "cosine" else x


def _rounded(xp: Backend, y: Tensor, scan_dtype: str) -> _Rounded:
    """Scales and rounds the vectors y of the proof, and measures each one's radius."""
    peak, error = _peak(xp, y), rounding(y.shape[-1])
    is_bounded = peak <= LARGEST_ENTRY
    scale = (xp.where(is_bounded, peak, 0) / _LARGEST_VALUE).clip(_SMALLEST_SCALE)
    wide = xp.where(is_bounded, y, 0) / scale
    # The loss is measured on the stored values, since a compiler may skip a rounding whose result is widened again.
    values = xp.stored(xp.cast(wide.round() if scan_dtype == "int8" else wide, scan_dtype))
    lost, length = _length(wide - xp.cast(values, "float32")), _length(wide)
    radius = scale * (lost + (QUERY_ERROR + error) * (length + lost + 1)) * (1 + 2 * error) + 2.0**-70
    return _Rounded(values, scale, scale * length, radius, is_bounded)


def frame_of(xp: Backend, rows: Tensor, metric: str, scan_dtype: str) -> Tensor:
    """The centre, the unit and the ratio that suit the first rows, as float32 [d + 2]. All are finite."""
    count, d = min(rows.shape[0], _SAMPLE_ROWS), rows.shape[1]
    sample = _vectors(xp, take_rows(xp, rows, xp.arange(count)) if count else xp.zeros((1, d), "float32"), metric)
    is_usable = _peak(xp, sample) <= LARGEST_ENTRY / 2
    sample = xp.where(is_usable, sample, 0)
    distances = xp.where(is_usable, _length(sample - l2_filter.centre(xp, sample)) ** 2, math.inf)[:, 0]
    median = xp.take(distances, xp.argsort(distances)[count // 2 :][:1], 0)
    is_near = is_usable & ((distances <= _FAR * median) | (median == 0))[:, None]

    def mean(x: Tensor) -> Tensor:
        return (xp.where(is_near, x, 0) / xp.cast(is_near.sum(0).clip(1), "float32")).sum(0)

    centre, unit = mean(sample), xp.zeros((1,), "float32") + 1
    if metric == "l2":
        spread = mean(_length(sample - centre))
        typical = xp.where(spread > 0, spread, _length(centre)) / (_TYPICAL_ENTRY * math.sqrt(d))
        unit = xp.magnitude(typical, [0]).clip(1 / _LARGEST_UNIT, _LARGEST_UNIT)
    found = _rounded(xp, (sample - centre) / unit, scan_dtype)
    length = mean(found.length)
    ratio = xp.where(length > 0, mean(found.radius) / length, 0)
    return xp.concatenate([centre, unit, ratio.clip(SCAN_DTYPES[scan_dtype], _LARGEST_RATIO)], 0)


def padded_width(d: int, scan_dtype: str) -> int:
    return d + -d % row_unit(scan_dtype)


def piece_rows(d: int) -> int:
    """How many rows to convert at a time."""
    return max(1, _PIECE_ENTRIES // d)


def scan_of(xp: Backend, rows: Tensor, frame: Tensor, metric: str, scan_dtype: str) -> Scan:
    """Makes the copy of some rows, with their scales and terms. Each depends only on its row and on the frame."""
    d, vectors = rows.shape[1], _vectors(xp, rows, metric)
    centre, unit, ratio = frame[None, :d], frame[d], frame[d + 1]
    found = _rounded(xp, (vectors - centre) / unit, scan_dtype)
    if metric == "l2":
        terms = (found.radius**2 / ratio - (1 - rounding(d)) * found.length**2) / 2 + 2.0**-100
        terms = xp.where(found.is_bounded, terms, _FAR_TERM)
    else:
        terms = xp.where(found.is_bounded, QUERY_LENGTH * found.radius, math.inf)
    terms = xp.where((vectors != vectors).any(-1)[:, None], -math.inf, terms)
    if metric == "cosine":
        # The bits tell a row of subnormal numbers from a row of zeros, as no arithmetic does where those are flushed.
        bits = xp.largest(xp.bitcast(xp.cast(rows, "float32"), "int32") & 0x7FFFFFFF, [-1])
        peak = xp.bitcast(bits, "float32")
        is_extreme = (bits > 0) & ((peak < 1 / _NORMALIZED_RANGE) | ((peak > _NORMALIZED_RANGE) & (peak < math.inf)))
        terms = xp.where(is_extreme, math.inf, terms)
    padding = padded_width(d, scan_dtype) - d
    return Scan(xp.pad(found.values, 0, padding) if padding else found.values, found.scale[:, 0], terms[:, 0])
