"""jk.quantize and jk.Quantized."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.jax import binding, flax_interop, scope
from jax_kernels.jax.backend import ArrayBackend
from jax_kernels.operations.quantized import array as quantized
from jax_kernels.operations.quantized import parts as quantized_parts
from jax_kernels.operations.quantized import quantize as rounding
from jax_kernels.operations.quantized import stacks
from jax_kernels.operations.quantized.array import LEAVES, Block, Format, QuantizedLeaves

_BACKEND = ArrayBackend()


class _StaticData(str):
    """The static part of a Quantized as a pytree, which is its `Format.pytree_text`.

    An export may hold the text without the reduced shape after the semicolon. Such a text equals one with any reduced
    shape, so that the export accepts all those arrays.
    """

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return False
        return all(a == b for a, b in zip(self.split(";"), other.split(";"), strict=False))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.partition(";")[0])


@functools.cache
def _static_data(format_: Format) -> _StaticData:
    """Gives the same object for a format each time, so that `jit` finds its program without calling `__eq__`."""
    return _StaticData(format_.pytree_text)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized(QuantizedLeaves):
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
        global_scale: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> "Quantized":
        """From a checkpoint's tensors, as they are.

        Args:
          values: [..., n, k] in `dtype`. For 4 bits, uint8 [..., n, k / 2] or [..., n, blocks, bytes], with the low
            half of each byte first, and int4 in two's complement; or an array of a 4-bit dtype.
          scales: an entry for each block, as floating-point numbers, or as e8m0 or its bits in uint8.
          dtype: float8_e4m3fn, int8, int4, uint4, float4_e2m1fn or nf4. Codes of uint4 and their zero points are
            stored as int4, with 8 taken from both.
          block: the rows and the entries along k that share a scale. None is the whole axis.
          zero_points: an entry for each block.
          global_scale: one number, or one for each matrix, which multiplies the scales. Those may then stay in e4m3.
          order: [k] or [..., k] integers. Column j of the other parts is column `order[j]` of the array.

        >>> values, scales = jnp.array([[0x21, 0xF8]], jnp.uint8), jnp.array([[0.5]])
        >>> jk.Quantized.from_parts(values, scales, dtype="int4", block=(1, 4)).dequantize().tolist()
        [[0.5, 1.0, -4.0, -0.5]]
        """
        format_ = quantized.format_of(dtype, block, takes_unsigned=True)
        given = zip(LEAVES, (values, scales, zero_points, global_scale, order), strict=True)
        parts = {name: None if x is None and name in LEAVES[2:] else binding.as_array(x, name) for name, x in given}
        if order is not None and not isinstance(order, jax.core.Tracer):
            quantized_parts.check_order(np.asarray(order))
        make = _from_parts_jitted if format_.has_nibbles else _from_parts  # A jit would copy 8-bit values.
        return make(parts, format_)

    @classmethod
    def stack(cls, arrays: Iterable["Quantized"]) -> "Quantized":
        """Joins arrays of one shape and format along a new first axis, as `jnp.stack` does."""
        return Quantized(**vars(stacks.stacked(_BACKEND, list(arrays), Quantized)))

    def __getitem__(self, index: object) -> "Quantized":
        """Indexes the leading axes."""
        return Quantized(**vars(stacks.indexed(self, index)))

    @classmethod
    def from_leaves(
        cls, leaves: Mapping[str, Any] | Sequence[Any], *, dtype: DTypeLike, block: Block, shape: Sequence[int]
    ) -> "Quantized":
        """From the leaves of a Quantized that was saved, as orbax restores them without a target.

        Args:
          leaves: `values`, `scales` and any of `zero_points`, `global_scale` and `order`, by name or in that order.
          dtype: that of the array that was saved. So are `block` and `shape`.
        """
        arrays = {name: binding.as_array(x, name) for name, x in quantized_parts.named_leaves(leaves).items()}
        format_ = quantized.format_of(dtype, block, takes_unsigned=True)
        return Quantized(**vars(quantized_parts.from_leaves(arrays, format_, shape)))

    @property
    def dtype(self) -> jnp.dtype | str:
        """The dtype of the values, or "nf4"."""
        return "nf4" if self.format.dtype == "nf4" else jnp.dtype(self.format.dtype)

    def parts(self) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The values, the scales, and the zero points or None, in the form that `from_parts` takes."""
        return quantized_parts.parts(_BACKEND, self)

    def dequantize(self) -> jax.Array:
        """The array that it stands for, in float32."""
        quantized.check_fit(self, "this Quantized")
        return _dequantize(self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], str]:
        keys = map(jax.tree_util.GetAttrKey, self.format.leaf_names)
        return list(zip(keys, self.leaves, strict=True)), _static_data(self.format)

    @classmethod
    def tree_unflatten(cls, text: str, leaves: Sequence[Any]) -> Self:
        return cls(format=Format.parse(text), **dict(zip(LEAVES, leaves, strict=False)))


# Exported programs hold this name.
jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_kernels.Quantized",
    serialize_auxdata=str.encode,
    deserialize_auxdata=lambda data: _StaticData(data.decode()),
)


def _to_state_dict(x: Quantized) -> dict[str, Any]:
    return dict(zip(x.format.leaf_names, x.leaves, strict=True), format=x.format.text)


def _from_state_dict(target: Quantized, state: Mapping[str, Any]) -> Quantized:
    if (saved := Format.parse(state["format"])).text != target.format.text:
        raise ValueError(f"the saved Quantized has the format {saved.text}, and its target has {target.format.text}")
    return Quantized.from_leaves(state, dtype=saved.dtype, block=saved.block, shape=target.shape)


flax_interop.register_serialization(Quantized, _to_state_dict, _from_state_dict)


def _from_parts(parts: Mapping[str, jax.Array | None], format_: Format) -> Quantized:
    return Quantized(**vars(quantized_parts.from_parts(_BACKEND, QuantizedLeaves(format=format_, **parts))))


@jax.custom_jvp
def _with_tangent_marker(scales: jax.Array, x: jax.Array) -> jax.Array:
    """Gives the scales, with a tangent of zeros whenever x has a tangent.

    That tangent tells a later product that x is being differentiated, and so that a gradient would be lost.
    """
    return scales


@_with_tangent_marker.defjvp
def _zero_tangent(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # A sum of no entries is zero, but makes the tangent depend on that of x.
    empty_sum = tangents[1][..., None][..., :0].sum().astype(primals[0].dtype)
    return _with_tangent_marker(*primals), jnp.zeros_like(primals[0]) + empty_sum


@functools.partial(jax.jit, static_argnums=1)
def _quantize(x: jax.Array, format_: Format) -> Quantized:
    # The kernel takes whole rows, so an explicit mesh would gather those that it splits.
    is_split = any(jax.typeof(x).sharding.spec[-1:])
    xp = binding.TracingBackend(scope.current(None))
    result = rounding.quantize(xp, lax.stop_gradient(x), format_, may_launch=not is_split)
    return Quantized(result.values, _with_tangent_marker(result.scales, x), None, result.format)


_from_parts_jitted = jax.jit(_from_parts, static_argnums=1)
_dequantize = jax.jit(functools.partial(quantized.dequantize, _BACKEND))


def quantize(x: ArrayLike, dtype: DTypeLike, *, block: Block = (1, None)) -> Quantized:
    """Rounds x to the nearest numbers of 8 or 4 bits, with a float32 scale for each block.

    A scale maps its block's largest magnitude to the dtype's largest: 448, 127, 7, 6 or 1. No gradient passes through
    it: a quantised weight is frozen, and differentiating a product by quantised activations is an error.

    Args:
      x: `[..., n, k]` floats.
      dtype: float8_e4m3fn, int8, int4, float4_e2m1fn or nf4.
      block: the rows and the entries along k that share a scale. None is the whole axis. The last block may be short.

    Returns:
      A Quantized of the same shape.

    >>> w = jk.quantize(jnp.array([[7.0, 1.2], [-0.5, 0.0]]), "int4")
    >>> jk.matmul(jnp.ones(2, jnp.bfloat16), w, transpose_b=True).tolist()
    [8.0, -0.5]
    """
    return _quantize(binding.as_array(x, "x"), quantized.format_of(dtype, block))


binding.bind(rounding.RULES)
