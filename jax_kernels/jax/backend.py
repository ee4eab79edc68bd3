"""The JAX implementation of `Backend` (operations/core/backend.py), the array functions that operations use."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_kernels.expressions.function import Arithmetic
from jax_kernels.jax import arithmetic, rows
from jax_kernels.operations.core.backend import Backend, Conventions
from jax_kernels.runtime.shapes import Extent, Shape, is_one
from jax_kernels.runtime.tunable import Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _slice_as_integers(x: jax.Array, starts: Sequence[jax.Array], sizes: Shape) -> jax.Array:
    """`lax.dynamic_slice` for types of 8 or 16 bits, which it slices as unsigned integers.

    XLA's CPU backend would otherwise widen all of x to float32 before slicing it. The barrier keeps the slice inside
    any loop that surrounds it.
    """
    x, starts = lax.optimization_barrier((x, starts))
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.dynamic_slice(bits, starts, sizes), x.dtype)


@_slice_as_integers.defjvp
def _slice_tangent(sizes: Shape, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _slice_as_integers(*primals, sizes), lax.dynamic_slice(tangents[0], primals[1], sizes)


def _shift_and_exp_sum(x: jax.Array, lowest: float) -> tuple[jax.Array, jax.Array]:
    """Each row's maximum, which is at least `lowest`, and its sum of `exp(x - maximum)`, from a single read of x."""

    def merge(a: Any, b: Any) -> Any:
        is_first, factor = a[0] > b[0], jnp.exp(-abs(a[0] - b[0]))
        return jnp.maximum(a[0], b[0]), jnp.where(is_first, a[1] + b[1] * factor, b[1] + a[1] * factor)

    # Each entry is its own maximum and a sum of 1. No maximum is -inf, since the gap between two such would be NaN.
    entries = jnp.maximum(x, lowest), (x != -jnp.inf).astype(x.dtype)
    return lax.reduce(entries, (x.dtype.type(lowest), x.dtype.type(0)), merge, [x.ndim - 1])


class ArrayBackend(Backend):
    """The array functions that all JAX backends share. A subclass adds either `call` or `launch`."""

    conventions = Conventions(
        index_dtype="int32",
        nan_order="by sign",
        axis_keyword="axis",
        selects_in_scalars=False,
        selects_in_fp8=True,
        has_symbolic_ints=False,
        fuses_steps=True,
    )
    is_symbolic: Any = staticmethod(jax.export.is_symbolic_dim)
    smaller: Any = staticmethod(jax.core.min_dim)
    holds: Any = staticmethod(bool)
    add_rows: Any = staticmethod(rows.add_rows)
    argsort: Any = staticmethod(jnp.argsort)
    moveaxis: Any = staticmethod(jnp.moveaxis)
    concatenate: Any = staticmethod(jnp.concatenate)
    where: Any = staticmethod(jnp.where)
    zeros: Any = staticmethod(jnp.zeros)
    named: Any = staticmethod(checkpoint_name)
    exp: Any = staticmethod(jnp.exp)
    log: Any = staticmethod(jnp.log)
    tanh: Any = staticmethod(jnp.tanh)
    softplus: Any = staticmethod(jax.nn.softplus)
    block: Any = staticmethod(lax.dynamic_slice_in_dim)
    with_block: Any = staticmethod(lax.dynamic_update_slice_in_dim)

    def zeros_of(self, types: Iterable[Array]) -> list[jax.Array]:
        """An array of zeros for each of these types."""
        return [self.zeros(x.shape, x.dtype) for x in types]

    def cast(self, x: jax.Array, dtype: str) -> jax.Array:
        x = x.real if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating) else x
        return x.astype(jax.dtypes.canonicalize_dtype(dtype))

    def count_up_to(self, ascending: jax.Array, limits: jax.Array) -> jax.Array:
        if self.is_symbolic(ascending.shape[0]):  # A binary search needs to know its number of steps.
            return (ascending[None] <= limits[:, None]).sum(1, jnp.int32)
        return jnp.searchsorted(ascending, limits, side="right", method="scan_unrolled")

    def bitcast(self, x: jax.Array, dtype: str) -> jax.Array:
        return lax.bitcast_convert_type(x, dtype)

    def argmax(self, x: jax.Array) -> jax.Array:
        return lax.argmax(x, x.ndim - 1, jnp.int32)

    def largest(self, x: jax.Array, axes: Sequence[int]) -> jax.Array:
        return x.max(tuple(axes), keepdims=True)

    def broadcast(self, x: jax.Array, shape: Shape) -> jax.Array:
        return jnp.broadcast_to(x, tuple(shape))

    def arange(self, size: Extent) -> jax.Array:
        return lax.iota(jnp.int32, size)

    def exponentials(self, x: jax.Array, lowest: float) -> tuple[jax.Array, jax.Array, jax.Array]:
        if self.is_on_accelerator():  # The call is being lowered, so it needs no derivative.
            shift, exp_sum = _shift_and_exp_sum(x, lowest)
            return shift, jnp.exp(x - shift[..., None]), exp_sum
        shift = x.max(-1).clip(lowest)
        shifted = jnp.exp(x - shift[..., None])
        return shift, shifted, shifted.sum(-1)

    def sum_of_squares(self, x: jax.Array) -> jax.Array:
        """On an accelerator it is one reduction of two operands, which are the halves of the axis.

        XLA's tuner tries a reduction of one operand in Triton. For the differences of all pairs of two sets of vectors,
        it picks tiles that spill their registers, and take minutes to compile.
        """
        if not self.is_on_accelerator():
            return lax.square(x).sum(-1)
        axis, zero, half = x.ndim - 1, x.dtype.type(0), (x.shape[-1] + 1) // 2
        squares = lax.pad(lax.square(x), zero, [*[(0, 0, 0)] * axis, (0, 2 * half - x.shape[-1], 0)])
        halves = squares[..., :half], squares[..., half:]
        first, second = lax.reduce(halves, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), [axis])
        return first + second

    def times(self, x: jax.Array, factor: jax.Array, dtype: str) -> jax.Array:
        return self.cast(x * factor, dtype)

    def arithmetic(self, like: jax.Array) -> Arithmetic[jax.Array]:
        return Arithmetic(arithmetic.STEPS, lambda value: jnp.asarray(value, like.dtype))

    def fresh(self, x: jax.Array, dtype: str) -> jax.Array:
        return self.cast(x, dtype)

    def magnitude(self, x: jax.Array, axes: Sequence[int]) -> jax.Array:
        magnitudes = jnp.abs(lax.stop_gradient(x))
        peak = magnitudes.max(tuple(axes), keepdims=True, where=jnp.isfinite(magnitudes), initial=0)
        return jnp.where(peak > 0, jnp.ldexp(jnp.ones_like(peak), jnp.frexp(peak)[1] - 1), 1)

    def counts(self, x: jax.Array) -> jax.Array:
        return (jnp.clip(x, 0, 2**31 - 1) if jnp.iinfo(x.dtype).max >= 2**31 else x).astype(jnp.int32)

    def dense(self, x: jax.Array) -> jax.Array:
        return x

    def stored(self, x: jax.Array) -> jax.Array:
        return lax.optimization_barrier(x)

    def is_transposed(self, x: jax.Array) -> bool:
        return False

    def pad(self, x: jax.Array, rows: int, columns: int) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, rows), (0, columns)])

    def take(self, x: jax.Array, positions: jax.Array, axis: int) -> jax.Array:
        return jnp.take_along_axis(x, positions, axis, mode="promise_in_bounds", wrap_negative_indices=False)

    def put(self, x: jax.Array, positions: jax.Array, values: jax.Array, axis: int) -> jax.Array:
        """Where all entries after the axis go to one position, they are moved as a slice."""
        axis %= x.ndim
        rank = axis + 1 if all(map(is_one, positions.shape[axis + 1 :])) else x.ndim
        places = [lax.broadcasted_iota(positions.dtype, values.shape[:rank], i) for i in range(rank)]
        places[axis] = jnp.broadcast_to(positions.reshape(positions.shape[:rank]), values.shape[:rank])
        return x.at[tuple(places)].set(values, mode="promise_in_bounds", unique_indices=True)

    def put_in_rows(self, x: jax.Array, columns: jax.Array, values: jax.Array | float) -> jax.Array:
        """XLA fuses this into the steps that read its result, as it would not a scatter."""
        is_chosen = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == columns[..., None]
        return jnp.where(is_chosen, jnp.asarray(values)[..., None] if jnp.ndim(values) else values, x)

    def scatter(self, terms: jax.Array, positions: jax.Array, axis: int, size: Extent) -> jax.Array:
        like = jnp.zeros_like(terms, shape=[size if i == axis % terms.ndim else n for i, n in enumerate(terms.shape)])
        return jax.linear_transpose(lambda x: self.take(x, positions, axis), like)(terms)[0]

    def window(self, x: jax.Array, blocks: Mapping[int, tuple[Any, Extent]]) -> jax.Array:
        starts, sizes = zip(*(blocks.get(axis, (0, size)) for axis, size in enumerate(x.shape)), strict=True)
        starts = tuple(jnp.asarray(start, jnp.int32) for start in starts)
        is_narrow = jax.dtypes.itemsize_bits(x.dtype) in (8, 16) and x.dtype != jnp.bool_
        return (_slice_as_integers if is_narrow else lax.dynamic_slice)(x, starts, sizes)

    def loop(self, first: int, stop: Extent, step: Callable[[jax.Array, Any], Any], state: Any) -> Any:
        """Loops with `lax.scan`, which has a reverse-mode derivative, or with `fori_loop` if the length is symbolic."""
        if self.is_symbolic(stop):
            return lax.fori_loop(jnp.int32(first), jnp.asarray(stop, jnp.int32), step, state)
        if first == stop:
            return state

        def body(carry: tuple[jax.Array, Any], _: None) -> tuple[tuple[jax.Array, Any], None]:
            index, state = carry
            return (index + 1, step(index, state)), None

        (_, state), _ = lax.scan(body, (jnp.int32(first), state), length=stop - first)
        return state

    def repeat(self, count: jax.Array, most: Extent, step: Callable[[jax.Array, Any], Any], state: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), count.astype(jnp.int32), step, state)
