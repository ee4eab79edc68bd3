"""The operands, options, checks and axes of sample."""

import numbers
from typing import NamedTuple

from jax_kernels.operations.core import checks
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, present
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Shape, Tensor, is_one


class Operands(NamedTuple):
    logits: Tensor
    seeds: Tensor  # 64 bits along a last axis: two uint32 in JAX, and one int64 in torch
    temperature: Tensor
    top_k: Tensor = None
    top_p: Tensor = None
    min_p: Tensor = None
    offsets: Tensor = None  # A row's random numbers follow from its seed and its offset.


class Options(NamedTuple):
    index_dtype: str


PARAMETERS = Operands._fields[2:]
INTEGERS = ("top_k", "offsets")


def check_number(value: object, name: str) -> None:
    """Checks a parameter that may be a Python number, before that becomes an array."""
    if isinstance(value, bool) or (name in INTEGERS and isinstance(value, float)):
        raise TypeError(f"{name} must be {'an integer' if name in INTEGERS else 'a real number'}, got {value!r}")
    if isinstance(value, numbers.Real) and value != value:
        raise ValueError(f"{name} must not be NaN")


def check_shape(shape: Shape, name: str, logits: Tensor) -> None:
    checks.for_rows(shape, name, logits.shape[:-1], "be a scalar, or have the shape of logits without its last axis")


def shared_shape(seeds: Shape, rows: Shape) -> tuple[Extent, ...]:
    """The shape of the rows that share one seed, with 1 along each axis that has a seed for each row.

    Those rows are told apart by their numbers within this shape, so no token depends on its place along the other axes.
    """
    return tuple(size if is_one(given) else 1 for given, size in zip(seeds or [1] * len(rows), rows, strict=True))


def _check(xp: Backend, operands: Operands) -> Options:
    """Checks all operands but the seeds, which each front end makes from arguments that it has checked."""
    shape = tuple(operands.logits.shape)
    if not dtypes.is_float(dtypes.of(operands.logits)):
        raise TypeError(f"logits must hold floating-point numbers, got {dtypes.of(operands.logits)}")
    if not (shape and xp.holds(shape[-1] >= 1)):
        raise ValueError(f"logits must be [..., n] with n at least 1, got shape {shape}")
    checks.k_among(xp, 1, shape[-1])
    for name in (name for name in PARAMETERS if name in present(operands)):
        check_shape((x := getattr(operands, name)).shape, name, operands.logits)
        if name in INTEGERS:
            checks.integers(x, name)
        elif not (dtypes.is_float(dtypes.of(x)) or dtypes.is_integer(dtypes.of(x))):
            raise TypeError(f"{name} must hold real numbers, got {dtypes.of(x)}")
    return Options(xp.conventions.index_dtype)


SAMPLE = Operation(
    name="sample",
    operands=Operands,
    options=Options,
    results=("tokens", "logprobs"),
    axes=f"logits: n, seeds: s, {', '.join(f'{name}:' for name in PARAMETERS)} -> ,",
    dtypes=lambda operands, options: (options.index_dtype, "float32"),
    check=_check,
)
