"""jk.top_k, and its plain version, which is also its specification.

`lax.top_k` is given integer keys, because on floats some backends misplace NaN or alter its bits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_kernels.jax import binding
from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.operations.core import checks
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.top_k import RULES
from jax_kernels.operations.top_k.definition import TOP_K, Operands, Options, within
from jax_kernels.runtime.dtypes import last_value
from jax_kernels.runtime.shapes import Extent

# With shorter chunks than this, taking their maxima costs more than it saves.
_MIN_CHUNK_LENGTH = 8
# XLA sorts a row of up to this many entries in one launch, so chunks would only add launches.
_MAX_SORTED_LENGTH = 1024


def top_k(
    x: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    is_stable: bool = True,
    lengths: ArrayLike | None = None,
    fill_index: int = -1,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The k best entries along an axis, bit for bit those of a stable sort.

    The order is +NaN > +inf > ... > +0 > -0 > ... > -inf > -NaN, with the lower index first among equals.

    Args:
      x: any shape, with integers or floats.
      k: from 0 to the size of the selected axis.
      axis: the axis to select along. Any but the last costs a transpose.
      largest: False takes the smallest entries, in ascending order.
      sorted: False allows any order, which is the same on every run.
      is_stable: accepted as in `lax.top_k`. The result is stable either way.
      lengths: integers, in the shape of `x` without the selected axis, or a shape of that rank that broadcasts to it,
        or one number. Only the first `lengths[i]` entries of row `i` are read.
      fill_index: the index in the slots that a short row leaves over. They come last, and hold the value that ranks
        last.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      The values and their int32 indices, in the shape of `x` with `k` along `axis`.

    >>> values, indices = jk.top_k(jnp.array([3.0, 7.0, 7.0, 1.0]), 2)
    >>> values.tolist(), indices.tolist()
    ([7.0, 7.0], [1, 2])
    """
    checks.flag(is_stable, "is_stable")
    operands, options = binding.check_arguments(TOP_K, (x, lengths), k, axis, largest, sorted, fill_index)
    return binding.run(TOP_K, operands, options, implementation)


def _ordered_bits(bits: jax.Array, dtype: str) -> jax.Array:
    """Maps a float's bits to a signed integer that sorts as the float does. The map is its own inverse."""
    int_min, int_max = map(bits.dtype.type, (np.iinfo(bits.dtype).min, np.iinfo(bits.dtype).max))
    if dtype.endswith("fnu"):  # Such a type has no sign bit.
        return bits ^ int_min
    # In place of -0, the fnuz types have their NaN, which must stay the least.
    return jnp.where(bits < 0, -bits | int_min if dtype.endswith("fnuz") else bits ^ int_max, bits)


def _to_keys(x: jax.Array) -> jax.Array:
    """Maps values to integers that sort in the same order."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return _ordered_bits(lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}"), x.dtype.name)
    return x.astype(jnp.int8) if x.dtype == jnp.bool_ else x


def _from_keys(keys: jax.Array, dtype: Any) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.floating):
        return lax.bitcast_convert_type(_ordered_bits(keys, jnp.dtype(dtype).name), dtype)
    return keys.astype(dtype)


def _top_keys_on_cpu(keys: jax.Array, k: Extent) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` for integer keys of up to 32 bits, which it maps to float32 values in the same order.

    XLA's CPU backend has an exact selection for float32, but sorts whole rows of any other type.
    """
    sign_flip = np.uint32(1 << 31) if keys.dtype == jnp.uint32 else keys.dtype.type(0)
    best, indices = lax.top_k(_from_keys((keys ^ sign_flip).astype(jnp.int32), jnp.float32), k)
    return _to_keys(best).astype(keys.dtype) ^ sign_flip, indices


def _top_1(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` for k = 1 as a single reduction, into which XLA fuses the computation of the keys."""

    def better(a: Any, b: Any) -> Any:
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

    axis, worst = keys.ndim - 1, (keys.dtype.type(jnp.iinfo(keys.dtype).min), np.int32(2**31 - 1))
    best, index = lax.reduce((keys, lax.broadcasted_iota(jnp.int32, keys.shape, axis)), worst, better, [axis])
    return best[..., None], index[..., None]


def _top_keys_by_chunks(keys: jax.Array, k: Extent) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` for long rows, which XLA would sort whole on a GPU.

    A row is cut into chunks, and only some are searched: each of the k largest keys lies in one of the k chunks with
    the largest maxima. Padding comes last, and so loses ties.
    """
    *rows, n = keys.shape
    if not (isinstance(n, int) and isinstance(k, int)) or n <= _MAX_SORTED_LENGTH or n < k * _MIN_CHUNK_LENGTH**2:
        return lax.top_k(keys, k)
    length = 1 << (math.isqrt(n // k).bit_length() - 1)
    count, lowest = -(-n // length), keys.dtype.type(jnp.iinfo(keys.dtype).min)
    chunks = lax.pad(keys, lowest, [*[(0, 0, 0)] * len(rows), (0, count * length - n, 0)]).reshape(*rows, count, length)
    chosen = _top_keys_by_chunks(chunks.max(-1), k)[1].sort(-1, stable=False)
    candidates = jnp.take_along_axis(chunks, chosen[..., None], -2, mode="promise_in_bounds")
    best, places = _top_keys_by_chunks(candidates.reshape(*rows, k * length), k)
    return best, jnp.take_along_axis(chosen, places // length, -1, mode="promise_in_bounds") * length + places % length


def _plain(xp: LoweringBackend, operands: Operands, options: Options) -> Results:
    (x, lengths), k, largest = operands, options.k, options.largest
    keys = _to_keys(x) if largest else ~_to_keys(x)
    if lengths is not None:
        # Entries past the length come later than any real one, so they lose ties too.
        keys = jnp.where(within(xp, lengths, x.shape[-1]), keys, keys.dtype.type(jnp.iinfo(keys.dtype).min))
    if k == 1:
        keys, indices = _top_1(keys)
    elif xp.platforms == ("cpu",) and keys.dtype.itemsize <= 4:
        keys, indices = _top_keys_on_cpu(keys, k)
    elif xp.devices == 1:
        keys, indices = _top_keys_by_chunks(keys, k)
    else:  # XLA partitions this without gathering a row that lies on several devices.
        keys, indices = lax.top_k(keys, k)
    keys = keys if largest else ~keys
    if lengths is not None:
        is_within_length = within(xp, lengths, k)
        fill_key = _to_keys(jnp.asarray(np.array(last_value(x.dtype.name, largest), x.dtype)))
        keys = jnp.where(is_within_length, keys, fill_key)
        indices = jnp.where(is_within_length, indices, np.int32(options.fill_index))
    return _from_keys(keys, x.dtype), indices


binding.bind(RULES, _plain)
