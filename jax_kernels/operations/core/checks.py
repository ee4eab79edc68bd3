"""The checks that several operations make on their arguments."""

import operator
from typing import Any

import numpy as np

from jax_kernels.operations.core.backend import Backend
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Shape, Tensor, broadcast

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return value if isinstance(value, int) else operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer that is known when the call is traced, got {value!r}")


def number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number that is known when the call is traced, got {value!r:.60}")
    if not -_LARGEST_FLOAT32 <= value <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, which ends at {_LARGEST_FLOAT32:.1e}, got {value}")
    return float(value)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def k_among(xp: Backend, k: object, n: Extent) -> Extent:
    count: Extent = k if xp.is_symbolic(k) else integer(k, "k")
    if not (xp.holds(count >= 0) and xp.holds(count <= n)):
        raise ValueError(f"k must be from 0 to the number of entries to choose from, {n}, got {k}")
    countable(xp, n, "entries to choose from, for int32 indices")
    return count


def countable(xp: Backend, count: Extent, what: str) -> None:
    """Checks that so many things can be numbered in int32."""
    if not xp.is_symbolic(count) and not xp.holds(count < 2**31):
        raise ValueError(f"there must be fewer than 2**31 {what}, got {count}")


def real(x: Tensor | None, name: str) -> None:
    if x is not None and dtypes.is_complex(dtypes.of(x)):
        raise TypeError(f"{name} must hold real numbers, got {dtypes.of(x)}")


def floats(x: Tensor, name: str, *, or_fp8: bool = False) -> None:
    dtype = dtypes.of(x)
    if not dtypes.is_float(dtype) or (dtypes.is_fp8(dtype) and not or_fp8):
        bits = 8 if or_fp8 else 16
        raise TypeError(f"{name} must hold real floating-point numbers of {bits} bits or more, got {dtype}")


def integers(x: Tensor, name: str) -> None:
    if not dtypes.is_integer(dtypes.of(x)):
        raise TypeError(f"{name} must hold integers, got {dtypes.of(x)}")


def for_rows(shape: Shape, name: str, rows: Shape, wanted: str) -> None:
    """Checks that an array has one value, or one for each row of another. `wanted` says so in the error."""
    if len(shape) and (len(shape) != len(rows) or any(a != b and a != 1 for a, b in zip(shape, rows, strict=True))):
        raise ValueError(
            f"{name} must {wanted}, {tuple(rows)}, or broadcast to it at the same rank, got {tuple(shape)}"
        )


def for_queries(x: Tensor, name: str, queries: Shape, last: str, size: Extent) -> None:
    """Checks that an array is one vector for all queries, or one for each. `queries` is their shape without d."""
    shape = tuple(x.shape)
    fits = len(shape) <= len(queries) + 1 and broadcast([shape[:-1], queries]) == tuple(queries)
    if not (shape and fits and shape[-1] == size):
        wanted = f"[{last}] = ({size},), or [..., {last}] that broadcasts to {(*queries, size)}"
        raise ValueError(f"{name} must be {wanted}, got shape {shape}")


def bias_dtype(x: Tensor | None) -> None:
    real(x, "bias")
    if x is not None and dtypes.of(x) == "bool":
        raise TypeError(
            "bias must hold numbers, got bool. To filter, pass where(keep, 0, -inf), or give knn a mask; "
            "to add 0 or 1, cast it to float32"
        )


def bias(x: Tensor | None, n: Extent, queries: Shape = ()) -> None:
    bias_dtype(x)
    if x is not None and queries:
        for_queries(x, "bias", queries, "n", n)
    elif x is not None and tuple(x.shape) != (n,):
        raise ValueError(f"bias must be [n] = ({n},), got shape {tuple(x.shape)}")


def _matrix_shape(shape: Shape, is_transposed: bool) -> tuple[Extent, Extent]:
    return (shape[-1], shape[-2]) if is_transposed else (shape[-2], shape[-1])


def product(a: Shape, b: Shape, transpose_a: bool, transpose_b: bool, names: tuple[str, str]) -> Shape:
    """The shape of a product, in which a vector counts as a matrix of one row or column."""
    for name, shape in zip(names, (a, b), strict=True):
        if len(shape) == 0:
            raise ValueError(f"{name} must have at least one dimension, got a scalar")
    m, k = (1, a[0]) if len(a) == 1 else _matrix_shape(a, transpose_a)
    depth, n = (b[0], 1) if len(b) == 1 else _matrix_shape(b, transpose_b)
    batch = broadcast([a[:-2], b[:-2]])
    if k == depth and batch is not None:
        return (*batch, m, n)
    both = f"{names[0]} of shape {tuple(a)} and {names[1]} of shape {tuple(b)}"
    if k != depth:
        raise ValueError(f"{both} must agree in the contracted dimension, got {k} and {depth}")
    raise ValueError(f"the batch dimensions of {both} do not broadcast")
