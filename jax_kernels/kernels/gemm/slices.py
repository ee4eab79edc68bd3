"""Adds up a product whose K was cut into more slices than a cluster has blocks, and runs its epilogue.

A block owns 32 neighbouring results. Each of its warps sums every eighth slice, and the first warp then adds those sums
in the order of the warps. So the order of summing never changes, and there are no counters to reset.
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

_WARPS, _LOADS = 8, 9


def _with_slices(total: Float32, first: Int64, size: Uint32, start: Uint32, count: Uint32) -> Float32:
    parts = [start + i * _WARPS for i in range(_LOADS)]
    terms = [ptx.load("global", first + Int64(x) * Int64(size) * 4, Float32, when=x < count) for x in parts]
    return sum(terms, total)


def _finish(each: Elementwise, out: DirectOutput, batch: Uint32, row: Uint32, column: Uint32) -> None:
    def entries(name: str, vector: Vector) -> Iterable[Float32]:
        position = row if name == "a_scale" else column
        return map(vector.to_float, vector.fetch(ptx.smaller(batch, vector.batch - 1), [position]))

    first, *others = (ptx.load("shared", ptx.shared_base() + (32 * i + ptx.lane()) * 4, Float32) for i in range(_WARPS))
    (x,) = each.finished([sum(others, first)], entries)
    out.write(out.place(batch, row, column), x, row < out.m)


@dataclasses.dataclass(frozen=True)
class SliceSumKernel:
    @cute.kernel
    def add(self, sums: Int64, slices: Uint32, elementwise: Elementwise, out: DirectOutput) -> None:
        size = out.m * out.n
        batch, entry = ptx.block() // ceil_div(size, 32), ptx.block() % ceil_div(size, 32) * 32 + ptx.lane()
        first = sums + (Int64(batch * slices) * Int64(size) + Int64(ptx.smaller(entry, size - 1))) * 4
        total, start = Float32(0), ptx.warp()
        while start < slices:
            total = _with_slices(total, first, size, start, slices)
            start += _WARPS * _LOADS
        ptx.store("shared", ptx.shared_base() + ptx.thread() * 4, total)
        ptx.sync_block()
        if ptx.warp() == 0:
            _finish(elementwise, out, batch, entry // out.n, entry % out.n)

    def launch(self, stream: Any, given: SlicedGemmArguments, elementwise: Elementwise, out: DirectOutput) -> None:
        ptx.name_kernel(self.add, "gemm_slices")
        self.add(given.sums, Uint32(given.slices), elementwise, out).launch(
            grid=(Uint32(given.product.out.batch) * ceil_div(out.m * out.n, 32), 1, 1),
            block=(32 * _WARPS, 1, 1),
            smem=128 * _WARPS,
            stream=stream,
        )
