"""Tensor maps, which describe an array to TMA."""

import dataclasses
from typing import Any

import cutlass
from cutlass import Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import cuda
from cutlass.experimental.cuda import tensor_map

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES
from jax_kernels.kernels.traced import Traced
from jax_kernels.runtime import dtypes


@dataclasses.dataclass(frozen=True)
class TensorMap(Traced):
    """A map that reaches the kernel as a grid constant, which is where TMA can read it."""

    encoded: ir.Value

    def __extract_mlir_attributes__(self) -> list[Any]:
        return cutlass.grid_constant.__extract_mlir_attributes__()

    def address(self) -> Int64:
        """In the kernel: gives the map's address, and starts to prefetch the map."""
        address = Int64(tensor_map.TensorMap(self.encoded).get_ptr().toint())
        ptx.predicated("prefetch.tensormap [$0];", ptx.thread() == 64, address)
        return address


def _on_stack(element_type: Any, values: list[Any]) -> Any:
    array = cutlass.Array(element_type, len(values), space=cutlass.AddressSpace.rmem)
    for i, value in enumerate(values):
        array[i] = element_type(value)
    return array.ir_value()


def describe(
    matrix: Matrix,
    dtype: str,
    box_rows: int,
    rows_between_batches: int | None = None,
    row_bytes: int = ROW_BYTES,
    *,
    adds: bool = False,
    pitch: Int64 | None = None,
) -> TensorMap:
    """On the host: a map whose boxes are `box_rows` swizzled rows of 128 or 64 bytes.

    Reads past an edge give zeros, and writes past it are dropped. If the driver refuses the map, the launch returns
    its error, where the DSL's own helper would abort the process. TMA needs to know the dtype only where it `adds`.
    `pitch` is the number of entries from one row to the next, if that is more than a row has.
    """
    item_bytes = dtypes.bits(dtype) // 8
    pitch = (matrix.columns if pitch is None else pitch) * item_bytes
    status, encoded = cuda.tensor_map_encode_tiled(
        Int32(int(tensor_map.TensorMapDataType[dtype if adds else f"uint{8 * item_bytes}"])).ir_value(),
        Int32(3).ir_value(),
        cuda.cast(ir.Type.parse("!ptr.ptr<#ptr.generic_space>"), matrix.address.ir_value()),
        _on_stack(Int64, [matrix.columns, matrix.rows, matrix.batch]),
        _on_stack(Int64, [pitch, pitch * (rows_between_batches or matrix.rows)]),
        _on_stack(Int32, [row_bytes // item_bytes, box_rows, 1]),
        _on_stack(Int32, [1, 1, 1]),
        Int32(int(tensor_map.TensorMapInterleave.none)).ir_value(),
        Int32(int(tensor_map.TensorMapSwizzle[f"s{row_bytes}b"])).ir_value(),
        Int32(int(tensor_map.TensorMapL2Promotion.l2_128b)).ir_value(),
        Int32(int(tensor_map.TensorMapFloatOOBFill.none)).ir_value(),
        results=[cuda.ResultType.get(), tensor_map.TensorMap._get_mlir_type()],
    )
    cuda.return_if_error([cuda.cast(Int32.mlir_type, status)])
    return TensorMap(encoded)
