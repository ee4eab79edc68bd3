"""Matrix products in plain XLA: the specification, and what serves wherever no kernel does."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.kernels.gemm.plan import VECTORS, Options

ACTIVATIONS: dict[str | None, Any] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}


@dataclasses.dataclass(frozen=True)
class Product:
    """A product of operands of one rank, whose batch dimensions broadcast."""

    options: Options
    precision: Any
    summed: tuple[int, ...] = ()  # batch axes that are contracted too, and keep a size of 1

    def plain(self, out_dtype: Any) -> "Product":
        options = dataclasses.replace(self.options, out_dtype=jnp.dtype(out_dtype).name, activation=None, extras=())
        return dataclasses.replace(self, options=options)


def is_fp8(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1


def common_dtype(a: Any, b: Any) -> Any:
    """The dtype that holds the values of both."""
    wide = [dtype for dtype in (a, b) if not is_fp8(dtype)]
    if len(wide) < 2 and not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in wide):
        return jnp.dtype(jnp.bfloat16)
    return jnp.result_type(*wide)


@jax.numpy_dtype_promotion("standard")
def sum_dtype(a: Any, b: Any, out: Any) -> Any:
    """Float32, unless the operands or the result need more, or the operands are integers."""
    common = common_dtype(a, b)
    if jnp.issubdtype(common, jnp.inexact):
        return jnp.result_type(common, jnp.float32, jnp.float32 if is_fp8(out) else out)
    if jnp.issubdtype(out, jnp.inexact):
        return jnp.result_type(jnp.float32, jnp.float32 if is_fp8(out) else out)
    return jnp.dtype(out) if jnp.dtype(out).itemsize >= 4 else jnp.dtype(jnp.int32)


def multiply(a: jax.Array, b: jax.Array, product: Product, on_cpu: bool) -> jax.Array:
    options, rank = product.options, a.ndim - 2
    dtype = sum_dtype(a.dtype, b.dtype, options.out_dtype)
    if on_cpu:  # It lacks some products of narrow operands into wide sums.
        a, b = a.astype(dtype), b.astype(dtype)
    elif not (is_fp8(a.dtype) and is_fp8(b.dtype)):
        a, b = (x.astype(common_dtype(a.dtype, b.dtype)) for x in (a, b))
    # A batch axis that only one operand has is, to dot_general, a free axis of that operand.
    only_a = [i for i in range(rank) if b.shape[i] == 1 and a.shape[i] != 1]
    only_b = [i for i in range(rank) if a.shape[i] == 1 and b.shape[i] != 1]
    shared = [i for i in range(rank) if i not in (*only_a, *only_b, *product.summed)]

    def places(axes: Sequence[int], dropped: Sequence[int]) -> list[int]:
        return [axis - sum(other < axis for other in dropped) for axis in axes]

    contracted = (
        places([*product.summed, rank + 1 - options.transpose_a], only_b),
        places([*product.summed, rank + options.transpose_b], only_a),
    )
    numbers = contracted, (places(shared, only_b), places(shared, only_a))
    out = lax.dot_general(lax.squeeze(a, only_b), lax.squeeze(b, only_a), numbers, product.precision, dtype)
    order = [*shared, *only_a, rank, *only_b, rank + 1]
    return lax.expand_dims(out.transpose(sorted(range(len(order)), key=order.__getitem__)), product.summed)


def finish(products: Sequence[jax.Array], vectors: Mapping[str, jax.Array], options: Options) -> jax.Array:
    """The epilogue. `products` are the unrounded sums: one, or two for a gated product."""
    out = products[0]
    if vectors or options.activation:
        out = out.astype(jnp.result_type(out, jnp.float32))
    for name in filter(vectors.__contains__, VECTORS):
        out = (jnp.add if name == "bias" else jnp.multiply)(out, vectors[name].astype(out.dtype))
    out = ACTIVATIONS[options.activation](out)
    return functools.reduce(jnp.multiply, products[1:], out).astype(options.out_dtype)


def split(operands: Sequence[Any], options: Options) -> tuple[Any, list[Any], dict[str, Any]]:
    """Operands as: a, the one or two weights, and the vectors by name."""
    a, b, *extras = operands
    vectors = dict(zip(options.extras, extras, strict=True))
    return a, [b, vectors.pop("up")] if "up" in vectors else [b], vectors
