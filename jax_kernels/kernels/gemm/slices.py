"""The second kernel of split-K through global memory: it adds up the slices' sums, and applies the epilogue.

It serves products whose K is cut into more slices than a cluster has blocks, and all where there are no clusters
(split_k.py serves the others). With few slices, a thread adds up one result. With many, a block owns 32 neighbouring
results: each of its warps sums every eighth slice, and the first warp then adds those sums in the order of the warps.
So the order of summing never changes, and there are no counters to reset.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from cutlass import Float32, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Vector
from jax_kernels.kernels.gemm.epilogues.transposed import DirectOutput
from jax_kernels.kernels.gemm.planning.arguments import SlicedGemmArguments
from jax_kernels.kernels.gemm.planning.tiling import FEW_SLICES
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _LOADS_IN_FLIGHT = 8, FEW_SLICES + 1


def _add_slices(
    total: Float32, address: Int64, slice_size: Uint32, start: Uint32, stride: int, slices: Uint32
) -> Float32:
    """Adds a few slices, every `stride`-th from slice `start` on, to the total of one result.

    `address` is that of the result's partial sum in slice 0, and a slice has `slice_size` entries.
    """
    indices = [start + i * stride for i in range(_LOADS_IN_FLIGHT)]
    terms = [ptx.load("global", address + Int64(x) * Int64(slice_size) * 4, Float32, when=x < slices) for x in indices]
    return sum(terms, total)


def _sum_of_warps() -> Float32:
    """Adds the warps' sums of this lane's result from shared memory."""
    first, *rest = (ptx.load("shared", ptx.shared_base() + (32 * i + ptx.lane()) * 4, Float32) for i in range(_WARPS))
    return sum(rest, first)


def _finish(elementwise: Elementwise, out: DirectOutput, batch: Uint32, entry: Uint32, total: Float32) -> None:
    """Applies the epilogue to the total of one entry of a matrix, and stores the result."""
    row, column = entry // out.n, entry % out.n

    def vector_entries(name: str, vector: Vector) -> Iterable[Float32]:
        position = row if name == "a_scale" else column
        return map(vector.to_float, vector.fetch(ptx.smaller(batch, vector.batch - 1), [position]))

    (x,) = elementwise.activated([elementwise.with_terms([total], vector_entries)])
    out.write(out.address_of(batch, row, column), x, row < out.m)


@dataclasses.dataclass(frozen=True)
class SliceSumKernel:
    has_few_slices: bool

    @property
    def _results_per_block(self) -> int:
        return 32 * _WARPS if self.has_few_slices else 32

    @cute.kernel
    def add(self, sums: Int64, slices: Uint32, elementwise: Elementwise, out: DirectOutput) -> None:
        slice_size, results = out.m * out.n, self._results_per_block
        blocks = ceil_div(slice_size, results)
        batch, entry = ptx.block() // blocks, ptx.block() % blocks * results + ptx.thread() % results
        address = sums + (Int64(batch * slices) * Int64(slice_size) + Int64(ptx.smaller(entry, slice_size - 1))) * 4
        if const_expr(self.has_few_slices):
            _finish(elementwise, out, batch, entry, _add_slices(Float32(0), address, slice_size, Uint32(0), 1, slices))
        else:
            total, start = Float32(0), ptx.warp()
            while start < slices:
                total = _add_slices(total, address, slice_size, start, _WARPS, slices)
                start += _WARPS * _LOADS_IN_FLIGHT
            ptx.store("shared", ptx.shared_base() + ptx.thread() * 4, total)
            ptx.sync_block()
            if ptx.warp() == 0:
                _finish(elementwise, out, batch, entry, _sum_of_warps())

    def launch(self, stream: Any, args: SlicedGemmArguments, elementwise: Elementwise, out: DirectOutput) -> None:
        ptx.name_kernel(self.add, "gemm_slices")
        self.add(args.sums, Uint32(args.slices), elementwise, out).launch(
            grid=(Uint32(args.product.out.batch) * ceil_div(out.m * out.n, self._results_per_block), 1, 1),
            block=(32 * _WARPS, 1, 1),
            smem=128 * _WARPS,
            stream=stream,
        )
