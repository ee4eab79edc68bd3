"""Tensor maps: how the copy engine sees an array."""

from typing import Any

import cutlass
from cutlass import Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import cuda
from cutlass.experimental.cuda import tensor_map

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.variant import ITEM_BYTES, ROW_BYTES

TensorMap = cutlass.GridConstant[tensor_map.TensorMap]


def _on_stack(kind: Any, values: list[Any]) -> Any:
    array = cutlass.Array(kind, len(values), space=cutlass.AddressSpace.rmem)
    for i, value in enumerate(values):
        array[i] = kind(value)
    return array.ir_value()


def describe(address: Int64, dtype: str, shape: list[Any], rows: int) -> Any:
    """On the host: a map of a [batch, rows, columns] array, cut into swizzled boxes of `rows` x 128 bytes.

    Reads past an edge give zeros, and writes past it are dropped.
    """
    return _encode(address, ITEM_BYTES[dtype], shape, shape[1], rows)


def describe_windows(address: Int64, dtype: str, shape: list[Any], window: int, rows: int) -> Any:
    """A map of a matrix in which batch i is the `window` rows from row i on, so that each has edges of its own."""
    return _encode(address, ITEM_BYTES[dtype], [shape[0], window, shape[1]], 1, rows)


def _encode(address: Int64, item: int, shape: list[Any], batch_rows: Any, rows: int) -> Any:
    """The DSL's own helper aborts the process if the driver refuses a map; this returns the error from the launch."""
    pitch = shape[2] * item
    status, described = cuda.tensor_map_encode_tiled(
        Int32(int(tensor_map.TensorMapDataType[f"uint{8 * item}"])).ir_value(),
        Int32(3).ir_value(),
        cuda.cast(ir.Type.parse("!ptr.ptr<#ptr.generic_space>"), address.ir_value()),
        _on_stack(Int64, shape[::-1]),
        _on_stack(Int64, [pitch, pitch * batch_rows]),
        _on_stack(Int32, [ROW_BYTES // item, rows, 1]),
        _on_stack(Int32, [1, 1, 1]),
        Int32(int(tensor_map.TensorMapInterleave.none)).ir_value(),
        Int32(int(tensor_map.TensorMapSwizzle.s128b)).ir_value(),
        Int32(int(tensor_map.TensorMapL2Promotion.l2_128b)).ir_value(),
        Int32(int(tensor_map.TensorMapFloatOOBFill.none)).ir_value(),
        results=[cuda.ResultType.get(), tensor_map.TensorMap._get_mlir_type()],
    )
    cuda.return_if_error([cuda.cast(Int32.mlir_type, status)])
    return tensor_map.TensorMap(described)


def address_of(described: Any) -> Int64:
    """In the kernel: the address of a map, which starts to be fetched."""
    address = Int64(described.get_ptr().toint())
    ptx.guarded("prefetch.tensormap [$0];", ptx.thread() == 64, address)
    return address
