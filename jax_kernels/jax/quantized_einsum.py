"""A product of an array and a Quantized whose axes have names, as `dot_general` and `einsum` give them."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import opt_einsum

from jax_kernels.jax import binding
from jax_kernels.jax.matmul import matmul
from jax_kernels.jax.quantized import Quantized

Labels = Sequence[Hashable]


def contract(operands: Sequence[Any], labels: Sequence[Labels], out: Labels, **options: Any) -> jax.Array:
    """Multiplies two operands, of which one is a Quantized, by `matmul`, which gets the options."""
    if len(operands) != 2 or all(isinstance(x, Quantized) for x in operands):
        raise TypeError("a Quantized can be multiplied by only one other operand, which must be an array")
    (x, x_labels), (w, w_labels) = sorted(
        zip(operands, labels, strict=True), key=lambda pair: isinstance(pair[0], Quantized)
    )
    x, (*leading, column, contracted) = binding.as_array(x, "the other operand"), w_labels
    summed = {*x_labels, *w_labels} - {*out}
    repeats = len({*x_labels}) < len(x_labels) or len({*w_labels}) < len(w_labels)
    if summed != {contracted} or contracted not in x_labels or column in x_labels or repeats:
        raise ValueError(
            "a Quantized must be contracted along its last axis and no other, and the axis before that must be one "
            f"that the other operand lacks. This one has shape {w.shape}"
        )
    # The array gets the leading axes of the weights, with size 1 where it lacks one, and then its other axes as rows.
    sizes, rows = dict(zip(x_labels, x.shape, strict=True)), [label for label in x_labels if label not in w_labels]
    x = x.transpose([list(x_labels).index(label) for label in (*leading, *rows, contracted) if label in x_labels])
    shape = [sizes.get(label, 1) for label in leading]
    x = x.reshape(*shape, math.prod(sizes[label] for label in rows), sizes[contracted]) if leading else x
    product = matmul(x, w, transpose_b=True, **options)
    product = product.reshape(*product.shape[: len(leading)], *(sizes[label] for label in rows), w.shape[-2])
    return jnp.transpose(product, list(map([*leading, *rows, column].index, out)))


def einsum(subscripts: Any, operands: Sequence[Any], **options: Any) -> jax.Array:
    if not isinstance(subscripts, str):
        raise TypeError("beside a Quantized, the subscripts must be a string")
    shapes = [x.shape if isinstance(x, Quantized) else jnp.shape(x) for x in operands]
    inputs, out, _ = opt_einsum.parser.parse_einsum_input([subscripts, *shapes], shapes=True)
    for names, shape in zip(inputs.split(","), shapes, strict=True):
        if len(names) != len(shape):
            raise ValueError(f"the subscripts {subscripts!r} name {len(names)} axes of an operand of shape {shape}")
    return contract(operands, inputs.split(","), out, **options)
