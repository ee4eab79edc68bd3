"""matmul as one launch: which axes fold, and which operands must be copied first.

The product has operands of one rank, with batch dimensions that broadcast. The kernel takes one batch
dimension, and matrices whose rows are whole multiples of 16 bytes; for fp8, rows that run along K.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning.dense import FP8, VECTORS
from jax_kernels.kernels.quantized.planning import tunables as quantized_gemm
from jax_kernels.operations.core.operation import present
from jax_kernels.operations.core.preparation import Preparation, PreparedProduct, row_unit, vector_dtype
from jax_kernels.operations.core.rules import Plan
from jax_kernels.operations.matmul import plain
from jax_kernels.operations.matmul.definition import Operands, Options
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, broadcast
from jax_kernels.runtime.tunable import Array


class _Form(NamedTuple):
    """The form that the kernel takes a matrix in."""

    dtype: str
    swap: bool
    pad: int
    sizes: tuple[Extent, Extent]  # the last two, after swapping and padding


def _form(x: Array, dtype: str, k_major: bool, needs_k_major: bool) -> _Form:
    unit, (rows, columns) = row_unit(dtype), x.shape[-2:]
    # A copy is needed anyway for rows that are not aligned, so it may as well transpose.
    swap = not k_major and (needs_k_major or not isinstance(columns, int) or columns % unit != 0)
    rows, columns = (columns, rows) if swap else (rows, columns)
    pad = -columns % unit if isinstance(columns, int) else 0
    return _Form(dtype, swap, pad, (rows, columns + pad))


def _prepare(named: Mapping[str, Array], options: dense_gemm.Options, *, kernel_widens_b: bool) -> PreparedProduct:
    """An fp8 operand beside a wider one is cast, which is exact, unless it is b and the kernel widens it by itself."""
    a, b = named["a"], named["b"]
    m, n = a.shape[-1 if options.transpose_a else -2], b.shape[-2 if options.transpose_b else -1]
    batch = broadcast([x.shape[:-2] for x in named.values()])
    assert batch is not None
    a_dtype = b.dtype if a.dtype in FP8 and b.dtype not in FP8 and not kernel_widens_b else a.dtype
    b_dtype = a.dtype if b.dtype in FP8 and a.dtype not in FP8 and not kernel_widens_b else b.dtype
    a_form = _form(a, a_dtype, not options.transpose_a, a_dtype in FP8 or kernel_widens_b)
    b_form = _form(b, b_dtype, options.transpose_b, a_dtype in FP8)
    transpose_a, transpose_b = options.transpose_a != a_form.swap, options.transpose_b != b_form.swap

    # The last batch axes, as far as the weights do not vary along them, are just more rows.
    weights = [x for name, x in named.items() if name not in ("a", "a_scale")]
    kept = len(batch)
    while kept and not transpose_a and all(x.shape[kept - 1] == 1 for x in weights):
        kept -= 1

    def preparation(name: str, x: Array) -> Preparation:
        peers = [named[key] for key in ("b", "up") if key in named] if name in ("b", "up") else [x]
        varies = any(size != 1 for peer in peers for size in peer.shape[:kept])
        outer = batch[:kept] if varies else x.shape[:kept]
        per_row = name == "a" or (name == "a_scale" and any(size != 1 for size in x.shape[kept:]))
        inner = batch[kept:] if per_row else x.shape[kept:-2]
        if name in VECTORS:
            sizes = (m, 1) if per_row else x.shape[-2:]
            shape = math.prod(outer), math.prod((*inner, *sizes))
            return Preparation(vector_dtype(x.dtype), False, 0, (*outer, *inner, *sizes), shape)
        dtype, swap, pad, (rows, columns) = a_form if name == "a" else b_form
        expanded = (*outer, *inner, rows, columns)
        return Preparation(dtype, swap, pad, expanded, (math.prod(outer), math.prod(inner) * rows, columns))

    options = dataclasses.replace(options, transpose_a=transpose_a, transpose_b=transpose_b)
    return PreparedProduct(tuple(preparation(name, x) for name, x in named.items()), options, (*batch, m, n))


def prepare(named: Mapping[str, Array], options: Options, formats: Mapping[str, Any] | None = None) -> PreparedProduct:
    """Works out how a product is put to the kernel.

    Args:
      named: a, b, and then those of up, a_scale [..., m or 1, 1], b_scale and bias [..., 1, n or 1] that there are.
      formats: the further options of the quantised kernel, if the product is for that one.
    """
    shared = options.out_dtype, options.transpose_a, options.transpose_b, options.activation, tuple(named)[2:]
    kernel_options = quantized_gemm.Options(*shared, **formats) if formats else dense_gemm.Options(*shared)
    return _prepare(named, kernel_options, kernel_widens_b=bool(formats))


def widens(x: Operands) -> bool:
    """Whether b has 8 bits beside an `a` of 16, so that the quantised kernel widens it in registers."""
    return quantized_gemm.widens(dtypes.of(x.a), dtypes.of(x.b))


def plan(types: Operands, options: Options, devices: int) -> Plan:
    named = present(types)
    for name, k_is_last in (("a", not options.transpose_a), ("b", options.transpose_b)):
        named[name] = Array(plain.folded_shape(named[name].shape, options.summed, k_is_last), named[name].dtype)
    folded = functools.partial(plain.folded, options=options)
    if widens(types):
        return prepare(named, options, {"b_dtype": types.b.dtype}).plan(quantized_gemm.QUANTIZED, named, folded)
    return prepare(named, options).plan(dense_gemm.GEMM, named, folded)
