"""The checks on top_k's arguments that both front ends make."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

_INT32 = np.iinfo(np.int32)


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer that is known when the call is traced, got {value!r}")


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_axis(axis: Any, shape: Sequence[Any], name: str = "axis") -> int:
    axis = integer(axis, name)
    if len(shape) == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"{name} must be from {-len(shape)} to {len(shape) - 1} for x of shape {tuple(shape)}, got {axis}"
        )
    return axis % len(shape)


def check_k(k: Any, n: Any) -> None:
    if k < 0 or k > n:
        raise ValueError(f"k must be from 0 to the number of entries to choose from, {n}, got {k}")
    if isinstance(n, int) and n > _INT32.max:
        raise ValueError(f"there must be fewer than 2**31 entries to choose from, for int32 indices, got {n}")


def check_fill_index(fill_index: Any) -> int:
    fill_index = integer(fill_index, "fill_index")
    if not _INT32.min <= fill_index <= _INT32.max:
        raise ValueError(f"fill_index must fit in an int32, got {fill_index}")
    return fill_index


def check_lengths(shape: Sequence[Any], dtype: Any, is_integer: bool, rows: Sequence[Any]) -> None:
    if not is_integer:
        raise TypeError(f"lengths must hold integers, got {dtype}")
    if len(shape) > 0 and (len(shape) != len(rows) or any(a != 1 and a != b for a, b in zip(shape, rows, strict=True))):
        raise ValueError(
            f"lengths must have the shape of x without the selected axis, {tuple(rows)}, or broadcast to it "
            f"at the same rank, got {tuple(shape)}"
        )
