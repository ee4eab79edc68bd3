"""ragged_dot as one launch. The members of a batch become sets of groups, and k and n are padded to whole vectors."""

import math
from collections.abc import Mapping
from typing import Any

from jax_kernels.kernels.gemm.planning import ragged as ragged_gemm
from jax_kernels.kernels.quantized.planning import tunables as quantized_gemm
from jax_kernels.operations.core.operation import present
from jax_kernels.operations.core.preparation import Preparation, PreparedProduct, row_unit, vector_dtype
from jax_kernels.operations.core.rules import Plan
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT, Operands, Options, is_outer
from jax_kernels.runtime.shapes import Extent, Shape, Tensor
from jax_kernels.runtime.tunable import Array


def _padding(size: Extent, dtype: str = "") -> int:
    """How many zeros to append to an axis. Given the dtype, it also makes rows of that length whole vectors."""
    return -size % max(ragged_gemm.ALIGNMENT, row_unit(dtype)) if isinstance(size, int) else 0


def _matrices_and_bias(x: Operands, batch: Shape, n: Extent) -> list[Preparation]:
    """The members of a batch share their matrices only if they share their bias too."""
    rhs, bias, groups = x.rhs, x.bias, x.sizes.shape[-1]
    is_shared = math.prod(rhs.shape[:-3]) == 1 and (not bias or math.prod(bias.shape[:-2]) == 1)
    members = rhs.shape[:-3] if is_shared else batch
    count, pad_rows, pad = math.prod(members) * groups, _padding(rhs.shape[-2]), _padding(rhs.shape[-1], rhs.dtype)
    sizes = rhs.shape[-2] + pad_rows, rhs.shape[-1] + pad
    found = [Preparation(rhs.dtype, False, pad, (*members, groups, *sizes), (count, *sizes), pad_rows)]
    if bias:
        found.append(Preparation(vector_dtype(bias.dtype), False, 0, (*members, groups, n), (count, n)))
    return found


def _inputs(x: Operands, options: Options, result: Shape) -> tuple[Preparation, ...]:
    batch, (m, k), n, groups = result[: len(x.sizes.shape) - 1], x.lhs.shape[-2:], result[-1], x.sizes.shape[-1]
    sets, pad_k, pad_n = math.prod(batch), _padding(k, x.lhs.dtype), _padding(n)
    lhs = Preparation(x.lhs.dtype, False, pad_k, (*batch, m, k + pad_k), (1, sets * m, k + pad_k))
    bias: list[Preparation] = []
    if is_outer(x):
        rhs = Preparation(x.rhs.dtype, options.transpose_rhs, pad_n, (*batch, m, n + pad_n), (1, sets * m, n + pad_n))
    else:
        rhs, *bias = _matrices_and_bias(x, batch, n)
    sizes = Preparation("int32", False, 0, (*batch, groups), (sets, groups))
    start = [Preparation("int32", False, 0, tuple(batch), (sets,))] if x.start else []
    return lhs, rhs, sizes, *start, *bias


def prepare(types: Operands, options: Options, out: Array, formats: Mapping[str, Any] | None = None) -> PreparedProduct:
    """Works out how a product is put to the kernel. `formats` are the further options of the quantised kernel."""
    names, inputs = tuple(present(types)), _inputs(types, options, out.shape)
    if formats:
        quantized = quantized_gemm.Options(out.dtype, transpose_b=options.transpose_rhs, extras=names[2:], **formats)
        return PreparedProduct(inputs, quantized, out.shape)
    ragged, transpose_rhs = ("k", False) if is_outer(types) else ("rows", options.transpose_rhs)
    return PreparedProduct(inputs, ragged_gemm.Options(out.dtype, ragged, transpose_rhs, names[3:]), out.shape)


def plan(types: Operands, options: Options, devices: int) -> Plan:
    (out,), outer = RAGGED_DOT.result_types(types, options), is_outer(types)

    def unpadded(x: Tensor) -> Tensor:
        return (x[:, : out.shape[-2]] if outer else x)[..., : out.shape[-1]]

    if quantized_gemm.widens(types.lhs.dtype, types.rhs.dtype) and not outer:
        prepared = prepare(types, options, out, {"b_dtype": types.rhs.dtype})
        return prepared.plan(quantized_gemm.QUANTIZED, present(types), unpadded=unpadded)
    return prepare(types, options, out).plan(ragged_gemm.RAGGED, present(types), unpadded=unpadded)
