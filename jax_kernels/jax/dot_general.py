"""jk.dot_general and jk.einsum."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_kernels import invariance
from jax_kernels.jax import binding, quantized_einsum
from jax_kernels.jax.lowering import LoweringBackend
from jax_kernels.jax.matmul import check_reduction_order, with_precision
from jax_kernels.jax.quantized import Quantized
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.dot_general import RULES
from jax_kernels.operations.dot_general.definition import DOT_GENERAL, Operands, Options, batch_of, spelled_out
from jax_kernels.runtime.choice import INVARIANT, check_implementation


def dot_general(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    reduction_order: object = None,
    implementation: str | None = None,
) -> jax.Array:
    """`lax.dot_general`, on the kernels of `jk.matmul`. Flax's layers take it as their `dot_general`.

    A kernel serves where each operand has its batch axes first, and its contracted axes together and in the same order.
    Otherwise XLA serves, unless `implementation="cute"` asks for the kernel and so for a copy.

    Args:
      lhs: any shape and dtype.
      rhs: any shape and dtype. One of the two may be a Quantized that is contracted along its last axis alone.
      dimension_numbers: `((lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch))`, each a sequence of axes.
      precision: as in `jnp.matmul`. It matters only for float32 operands.
      preferred_element_type: the result's dtype. By default it is that of `lax.dot_general`.
      out_sharding: the result's sharding on an explicit mesh.
      reduction_order: None or "unordered", which are the orders that `lax.dot_general` has on a GPU.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.

    Returns:
      An array with the batch axes, then the other axes of `lhs`, then those of `rhs`.

    >>> x, w = jnp.ones((2, 5, 4, 8), jnp.bfloat16), jnp.ones((4, 8, 16), jnp.bfloat16)
    >>> jk.dot_general(x, w, (((2, 3), (0, 1)), ((), ()))).shape
    (2, 5, 16)
    """
    check_reduction_order(reduction_order)
    operands = [
        x if isinstance(x, Quantized) else binding.as_array(x, name) for name, x in (("lhs", lhs), ("rhs", rhs))
    ]
    x, is_quantized = Operands(*operands), any(isinstance(each, Quantized) for each in operands)
    lax_dot_general = functools.partial(
        lax.dot_general, dimension_numbers=dimension_numbers, preferred_element_type=preferred_element_type
    )
    # This also makes the checks, for which a Quantized counts as an array of floats.
    result_type = jax.eval_shape(
        lax_dot_general, *(jax.ShapeDtypeStruct(each.shape, jnp.float32 if is_quantized else each.dtype) for each in x)
    )
    contracted, batch = ([tuple(map(int, np.atleast_1d(axes))) for axes in pair] for pair in dimension_numbers)
    # Each axis gets a number, as in an einsum. A contracted or batch axis of rhs takes that of its partner in lhs.
    lhs_axis_of = dict(zip((*contracted[1], *batch[1]), (*contracted[0], *batch[0]), strict=True))
    lhs_ids = tuple(range(x.lhs.ndim))
    rhs_ids = tuple(lhs_axis_of.get(axis, x.lhs.ndim + axis) for axis in range(x.rhs.ndim))
    out_ids = (*batch[0], *(axis_id for axis_id in (*lhs_ids, *rhs_ids) if axis_id not in lhs_axis_of.values()))
    if is_quantized:
        keywords = {"precision": precision, "preferred_element_type": preferred_element_type}
        result = quantized_einsum.contract(x, (lhs_ids, rhs_ids), out_ids, implementation=implementation, **keywords)
    else:
        may_copy = invariance.applied_to(implementation) in ("cute", INVARIANT)
        options = Options(lhs_ids, rhs_ids, out_ids, result_type.dtype.name, may_copy=may_copy)
        result = binding.run(DOT_GENERAL, x, with_precision(x, options, precision), implementation)
    return result if out_sharding is None else jax.reshard(result, out_sharding)


@functools.cache
def _dot_general_with(implementation: str | None) -> Callable[..., jax.Array]:
    """`dot_general` with its `implementation` bound.

    It is cached because the function is part of the cache key of a jit inside `jnp.einsum`.
    """
    return functools.partial(dot_general, implementation=implementation)


def einsum(subscripts: Any, /, *operands: Any, implementation: str | None = None, **keywords: Any) -> jax.Array:
    """`jnp.einsum`, with `jk.dot_general` for each product. Flax's `Einsum` takes it as its `einsum_op`.

    Args:
      subscripts: the axes' names, as in "btd,dhk->bthk".
      operands: arrays of any shape and dtype, or one array and a Quantized as in `dot_general`.
      implementation: "cute" demands a kernel, "xla" takes XLA, and None takes the faster that applies.
      keywords: those of `jnp.einsum`, such as `preferred_element_type` and `out_sharding`.

    Returns:
      What `jnp.einsum` returns.

    >>> jk.einsum("btd,dhk->bthk", jnp.ones((2, 5, 8)), jnp.ones((8, 4, 16))).shape
    (2, 5, 4, 16)
    """
    check_implementation(implementation)
    if any(isinstance(x, Quantized) for x in (subscripts, *operands)):
        sharding = keywords.pop("out_sharding", None)
        keywords.pop("optimize", None)  # Two operands can be contracted in only one order.
        result = quantized_einsum.einsum(subscripts, operands, implementation=implementation, **keywords)
        return result if sharding is None else jax.reshard(result, sharding)
    return jnp.einsum(subscripts, *operands, **keywords, _dot_general=_dot_general_with(implementation))


def _plain(xp: LoweringBackend, x: Operands, options: Options) -> Results:
    shapes, ids = spelled_out(x, options)
    lhs, rhs = x.lhs.reshape(shapes[0]), x.rhs.reshape(shapes[1])
    shared = [axis for axis in ids.lhs if axis in ids.rhs]
    contracted, batch = [axis for axis in shared if axis not in ids.out], batch_of(ids)
    dimension_numbers: Any = [
        [tuple(map(ids.lhs.index, axes)), tuple(map(ids.rhs.index, axes))] for axes in (contracted, batch)
    ]
    product = lax.dot_general(lhs, rhs, dimension_numbers, options.precision, options.out_dtype)
    product_ids = [*batch, *(axis for axis in (*ids.lhs, *ids.rhs) if axis not in shared)]
    out = product.transpose(list(map(product_ids.index, ids.out)))
    return [out.reshape(DOT_GENERAL.result_types(x, options)[0].shape)]


binding.bind(RULES, _plain)
