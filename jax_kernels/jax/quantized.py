"""jk.quantize and jk.Quantized."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.jax import binding
from jax_kernels.jax.backend import ArraySteps
from jax_kernels.operations import quantized
from jax_kernels.operations.quantized import Block, Format, Stored

_STEPS = ArraySteps()


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized(Stored):
    """Stands for a real array [..., n, k] that equals `(values - zero_points) * scales`, with a scale for each block.

    `jk.quantize` and `from_parts` make one. It stands as a weight in `matmul`, `gated_matmul`, `ragged_dot` and `moe`,
    with their transposing flag set, and as a search's database. It gets no gradient. It is a pytree whose leaves have
    the array's own rank, in an order that suits the kernels, so use `parts` to read them.
    """

    @classmethod
    def from_parts(
        cls,
        values: ArrayLike,
        scales: ArrayLike,
        *,
        dtype: DTypeLike,
        block: Block,
        zero_points: ArrayLike | None = None,
    ) -> "Quantized":
        """From a checkpoint's tensors, as they are.

        Args:
          values: [..., n, k] in `dtype`. For 4 bits, uint8 [..., n, k / 2] or [..., n, blocks, bytes], with the low
            half of each byte first, and int4 in two's complement.
          scales: an entry for each block, as floating-point numbers, or as e8m0 or its bits in uint8.
          dtype: float8_e4m3fn, int8, int4 or float4_e2m1fn.
          block: the rows and the entries along k that share a scale. None is the whole axis.
          zero_points: an entry for each block.

        >>> values, scales = jnp.array([[0x21, 0xF8]], jnp.uint8), jnp.array([[0.5]])
        >>> jk.Quantized.from_parts(values, scales, dtype="int4", block=(1, 4)).dequantize().tolist()
        [[0.5, 1.0, -4.0, -0.5]]
        """
        format_, zeros = quantized.format_of(dtype, block), zero_points
        parts = binding.as_array(values, "values"), binding.as_array(scales, "scales")
        make = _packed_from_parts if format_.has_nibbles else _from_parts  # jit would copy 8-bit values.
        return make((*parts, None if zeros is None else binding.as_array(zeros, "zero_points")), format_)

    @property
    def dtype(self) -> jnp.dtype:
        """Of the values."""
        return jnp.dtype(self.format.dtype)

    def parts(self) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The values, the scales, and the zero points or None, in the form that `from_parts` takes."""
        return quantized.parts(_STEPS, self)

    def dequantize(self) -> jax.Array:
        """The array that it stands for, in float32."""
        quantized.check_fit(self, "this Quantized")
        return _dequantize(self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], str]:
        keys = map(jax.tree_util.GetAttrKey, ("values", "scales", "zero_points"))
        return list(zip(keys, self.leaves, strict=True)), self.format.text

    @classmethod
    def tree_unflatten(cls, text: str, leaves: tuple[Any, Any, Any]) -> Self:
        return cls(*leaves, Format.parse(text))


# Exported programs hold this name.
jax.export.register_pytree_node_serialization(
    Quantized, serialized_name="jax_kernels.Quantized", serialize_auxdata=str.encode, deserialize_auxdata=bytes.decode
)


def _from_parts(parts: tuple[jax.Array, jax.Array, jax.Array | None], format_: Format) -> Quantized:
    return Quantized(**vars(quantized.from_parts(_STEPS, parts, format_)))


@functools.partial(jax.jit, static_argnums=1)
def _quantize(x: jax.Array, format_: Format) -> Quantized:
    return Quantized(**vars(quantized.quantize(_STEPS, lax.stop_gradient(x), format_)))


_packed_from_parts = jax.jit(_from_parts, static_argnums=1)
_dequantize = jax.jit(functools.partial(quantized.dequantize, _STEPS))


def quantize(x: ArrayLike, dtype: DTypeLike, *, block: Block = (1, None)) -> Quantized:
    """Rounds x to the nearest numbers of 8 or 4 bits, with a float32 scale for each block.

    A scale maps its block's largest magnitude to the dtype's largest: 448, 127, 7 or 6. No gradient passes through it.

    Args:
      x: `[..., n, k]` floats.
      dtype: float8_e4m3fn, int8, int4 or float4_e2m1fn.
      block: the rows and the entries along k that share a scale. None is the whole axis. The last block may be short.

    Returns:
      A Quantized of the same shape.

    >>> w = jk.quantize(jnp.array([[7.0, 1.2], [-0.5, 0.0]]), "int4")
    >>> jk.matmul(jnp.ones(2, jnp.bfloat16), w, transpose_b=True).tolist()
    [8.0, -0.5]
    """
    return _quantize(binding.as_array(x, "x"), quantized.format_of(dtype, block))
