"""sample: a token from each row of logits, after temperature, top-k, top-p and min-p."""

import math
import numbers
from typing import NamedTuple

from jax_kernels.kernels.sampling.planning import tunables as kernel
from jax_kernels.operations import checks
from jax_kernels.operations.operation import Operation, Plan, Results, present
from jax_kernels.operations.top_k import TOP_K, index_dtype
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shape, Tensor, is_one
from jax_kernels.runtime.tunable import Array, Call


class Operands(NamedTuple):
    logits: Tensor
    seeds: Tensor  # 64 bits along a last axis: two uint32 in JAX, and one int64 in torch
    temperature: Tensor
    top_k: Tensor = None
    top_p: Tensor = None
    min_p: Tensor = None
    offsets: Tensor = None  # A row's random numbers follow from its seed and its offset.


class Options(NamedTuple):
    like_torch: bool = False


_PARAMETERS = Operands._fields[2:]
_INTEGERS = ("top_k", "offsets")


def check_number(value: object, name: str) -> None:
    """For a parameter that may be a Python number, before that becomes an array."""
    if isinstance(value, bool) or (name in _INTEGERS and isinstance(value, float)):
        raise TypeError(f"{name} must be {'an integer' if name in _INTEGERS else 'a real number'}, got {value!r}")
    if isinstance(value, numbers.Real) and value != value:
        raise ValueError(f"{name} must not be NaN")


def check_shape(shape: Shape, name: str, logits: Tensor) -> None:
    checks.for_rows(shape, name, logits.shape[:-1], "be a scalar, or have the shape of logits without its last axis")


def shared_shape(seeds: Shape, rows: Shape) -> tuple[Extent, ...]:
    """The shape of the rows that share one seed, with 1 along each axis that has a seed for each row.

    Those rows are told apart by their numbers within this shape, so no token depends on its place along the other axes.
    """
    return tuple(size if is_one(own) else 1 for own, size in zip(seeds or [1] * len(rows), rows, strict=True))


def _check(xp: Backend, operands: Operands) -> Options:
    shape = tuple(operands.logits.shape)
    if not dtypes.is_float(dtypes.of(operands.logits)):
        raise TypeError(f"logits must hold floating-point numbers, got {dtypes.of(operands.logits)}")
    if not (shape and xp.holds(shape[-1] >= 1)):
        raise ValueError(f"logits must be [..., n] with n at least 1, got shape {shape}")
    checks.k_among(xp, 1, shape[-1])
    check_shape(operands.seeds.shape[:-1], "seeds" if xp.like_torch else "key", operands.logits)
    for name in (name for name in _PARAMETERS if name in present(operands)):
        check_shape((x := getattr(operands, name)).shape, name, operands.logits)
        if name in _INTEGERS:
            checks.integers(x, name)
        elif not (dtypes.is_float(dtypes.of(x)) or dtypes.is_integer(dtypes.of(x))):
            raise TypeError(f"{name} must hold real numbers, got {dtypes.of(x)}")
    return Options(xp.like_torch)


def _kernel_dtype(name: str, dtype: str) -> str:
    if name in _INTEGERS:
        return dtype if dtype in ("int32", "int64") else "int32"
    return "float32" if name in _PARAMETERS else dtype


def _plan(types: Operands, options: Options, devices: int) -> Plan | str:
    sizes, inputs = SAMPLE.results(types, options)[0].shape, {}
    for name, x in present(types).items():
        # A number for all rows is read in place, unless XLA may split the call, which takes every buffer by rows.
        is_shared = name != "logits" and devices == 1 and all(map(is_one, x.shape[: len(sizes)]))
        inputs[name] = Array(x.shape if is_shared else (*sizes, *x.shape[len(sizes) :]), _kernel_dtype(name, x.dtype))
    own = kernel.Options(tuple(inputs)[2:], index_dtype(options.like_torch))

    def fitted(xp: Backend, x: Tensor, wanted: Array) -> Tensor:
        x = xp.counts(x) if wanted.dtype == "int32" else xp.cast(x, wanted.dtype)
        return xp.broadcast(x, wanted.shape)

    def run(xp: Backend, operands: Operands) -> Results:
        return xp.launch(kernel.SAMPLE, [fitted(xp, x, inputs[name]) for name, x in present(operands).items()], own)

    copies = ["logits are repeated for each key or parameter"] * (inputs["logits"].shape != types.logits.shape)
    is_static = all(isinstance(size, int) for size in inputs["logits"].shape)
    return Plan(kernel.SAMPLE, Call(tuple(inputs.values()), own), run, copies, splits_rows=is_static)


class Ranked(NamedTuple):
    """A row as the plain versions see it: in the order of `top_k` if a filter needs that, and else as it is."""

    tokens: Tensor
    scaled: Tensor  # each logit less the largest, over the temperature; it is -inf for a token that cannot be drawn
    is_candidate: Tensor  # whether top_k keeps it
    is_hopeless: Tensor  # for each row, whether nothing is above -inf


def ranked(xp: Backend, x: Operands) -> Ranked:
    logits, temperature = xp.cast(x.logits, "float32"), xp.cast(x.temperature, "float32")[..., None]
    logits, n = xp.where(logits == logits, logits, -math.inf), logits.shape[-1]
    is_sorted, places = x.top_k is not None or x.top_p is not None, xp.arange(n)[(None,) * (len(logits.shape) - 1)]
    best, tokens = xp.call(
        TOP_K, TOP_K.operands(logits), TOP_K.options(n if is_sorted else 1, like_torch=xp.like_torch)
    )
    top, first = best[..., :1], tokens[..., :1]
    if is_sorted:
        logits = best
    else:
        tokens = xp.broadcast(xp.cast(places, dtypes.of(tokens)), logits.shape)
    gaps = xp.where(logits == top, 0.0, logits - top)
    is_drawn = (gaps > -math.inf) & ((abs(top) < math.inf) | (tokens == first))
    scaled = xp.where(is_drawn, xp.where(gaps < 0, gaps / xp.where(temperature > 0, temperature, 1.0), 0.0), -math.inf)
    k = 0 if x.top_k is None else xp.counts(x.top_k)[..., None]
    is_candidate = xp.where(temperature > 0, (places < k) | (k <= 0), tokens == first)
    return Ranked(tokens, scaled, is_candidate, top[..., 0] == -math.inf)


SAMPLE: Operation = Operation(
    name="sample",
    operands=Operands,
    options=Options,
    check=_check,
    axes=f"logits: n, seeds: s, {', '.join(f'{name}:' for name in _PARAMETERS)} -> ,",
    dtypes=lambda operands, options: (index_dtype(options.like_torch), "float32"),
    plan=_plan,
    tangent=lambda xp, operands, options, dots: (xp.call(SAMPLE, operands, options), [None, None]),
    backward=None,
    saves=(),
)
