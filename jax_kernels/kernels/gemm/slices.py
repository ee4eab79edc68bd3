"""The second kernel of split-K through global memory: it adds up the slices' sums, and applies the epilogue.

It serves products whose K is cut into more slices than a cluster has blocks (split_k.py serves the others). A block
owns 32 neighbouring results. Each of its warps sums every eighth slice, and the first warp then adds those sums in the
order of the warps. So the order of summing never changes, and there are no counters to reset.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from cutlass import Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Vector
from jax_kernels.kernels.gemm.epilogues.transposed import DirectOutput
from jax_kernels.kernels.gemm.planning.arguments import SlicedGemmArguments
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _LOADS_IN_FLIGHT = 8, 9


def _add_slices(total: Float32, address: Int64, slice_size: Uint32, start: Uint32, slices: Uint32) -> Float32:
    """Adds a warp's next few slices, from slice `start` on, to the total of one result.

    `address` is that of the result's partial sum in slice 0, and a slice has `slice_size` entries.
    """
    indices = [start + i * _WARPS for i in range(_LOADS_IN_FLIGHT)]
    terms = [ptx.load("global", address + Int64(x) * Int64(slice_size) * 4, Float32, when=x < slices) for x in indices]
    return sum(terms, total)


def _finish(elementwise: Elementwise, out: DirectOutput, batch: Uint32, row: Uint32, column: Uint32) -> None:
    """Adds the warps' sums of one result from shared memory, applies the epilogue, and stores the result."""

    def vector_entries(name: str, vector: Vector) -> Iterable[Float32]:
        position = row if name == "a_scale" else column
        return map(vector.to_float, vector.fetch(ptx.smaller(batch, vector.batch - 1), [position]))

    first, *rest = (ptx.load("shared", ptx.shared_base() + (32 * i + ptx.lane()) * 4, Float32) for i in range(_WARPS))
    (x,) = elementwise.apply_to_values([sum(rest, first)], vector_entries)
    out.write(out.address_of(batch, row, column), x, row < out.m)


@dataclasses.dataclass(frozen=True)
class SliceSumKernel:
    @cute.kernel
    def add(self, sums: Int64, slices: Uint32, elementwise: Elementwise, out: DirectOutput) -> None:
        slice_size = out.m * out.n
        batch, entry = ptx.block() // ceil_div(slice_size, 32), ptx.block() % ceil_div(slice_size, 32) * 32 + ptx.lane()
        address = sums + (Int64(batch * slices) * Int64(slice_size) + Int64(ptx.smaller(entry, slice_size - 1))) * 4
        total, start = Float32(0), ptx.warp()
        while start < slices:
            total = _add_slices(total, address, slice_size, start, slices)
            start += _WARPS * _LOADS_IN_FLIGHT
        ptx.store("shared", ptx.shared_base() + ptx.thread() * 4, total)
        ptx.sync_block()
        if ptx.warp() == 0:
            _finish(elementwise, out, batch, entry // out.n, entry % out.n)

    def launch(self, stream: Any, args: SlicedGemmArguments, elementwise: Elementwise, out: DirectOutput) -> None:
        ptx.name_kernel(self.add, "gemm_slices")
        self.add(args.sums, Uint32(args.slices), elementwise, out).launch(
            grid=(Uint32(args.product.out.batch) * ceil_div(out.m * out.n, 32), 1, 1),
            block=(32 * _WARPS, 1, 1),
            smem=128 * _WARPS,
            stream=stream,
        )
