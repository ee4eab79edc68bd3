"""Each token sums the rows of its k entries, times their weights, in float32 and in the order of the entries.

A warp owns 256 columns of one token, and each lane 8 of those. It has the loads of several rows in flight at once.
An entry that has no row adds nothing, whatever its weight is.
"""

import dataclasses
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Vector
from jax_kernels.kernels.moe.planning.arguments import CombineArguments
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _COLUMNS = 4, 256


@dataclasses.dataclass(frozen=True)
class Combine:
    dtype: str
    out_dtype: str
    weights_dtype: str | None
    at_once: int  # rows

    def _added(
        self, job: CombineArguments, sums: list[Float32], first: Uint32, end: Uint32, column: Uint32
    ) -> list[Float32]:
        """The sums with the next entries added."""
        entries = [first + i for i in range(self.at_once)]
        rows = [ptx.load("global.nc", job.rows + Int64(x) * 4, Int32, when=x < end, otherwise=-1) for x in entries]
        factors = [Float32(1)] * self.at_once
        if self.weights_dtype:
            weights = Vector(self.weights_dtype, job.weights, Uint32(1), end, None)
            factors = list(map(weights.to_float, weights.fetch(Uint32(0), entries)))
        addresses = [job.terms + (Int64(row) * job.width + Int64(column)) * 2 for row in rows]
        vectors = [ptx.load_vector("global.cs", x, when=row >= 0) for x, row in zip(addresses, rows, strict=True)]
        for row, factor, words in zip(rows, factors, vectors, strict=True):
            pairs = zip(ptx.unpacked(self.dtype, words), sums, strict=True)
            sums = [ptx.fma(ptx.select(row >= 0, factor, 0.0), term, so_far) for term, so_far in pairs]
        return sums

    def _store(self, job: CombineArguments, token: Uint32, column: Uint32, sums: list[Float32]) -> None:
        place = Int64(token) * job.width + Int64(column)
        if self.out_dtype != "float32":
            ptx.store_vector("global", job.out + place * 2, ptx.packed(self.out_dtype, sums))
            return
        for half in (0, 1):
            ptx.store_vector("global", job.out + place * 4 + 16 * half, sums[4 * half :][:4])

    @cute.kernel
    def kernel(self, job: CombineArguments) -> None:
        number, across = ptx.block() * _WARPS + ptx.warp(), ceil_div(Uint32(job.width), _COLUMNS)
        token, column = number // across, number % across * _COLUMNS + ptx.lane() * 8
        if (token < Uint32(job.tokens)) & (column < Uint32(job.width)):
            first, sums = token * Uint32(job.experts_per_token), [Float32(0)] * 8
            end = first + Uint32(job.experts_per_token)
            while first < end:
                sums = self._added(job, sums, first, end, column)
                first += self.at_once
            self._store(job, token, column, sums)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        job = ptx.named(CombineArguments, arguments)
        blocks = ceil_div(Uint32(job.tokens) * ceil_div(Uint32(job.width), _COLUMNS), _WARPS)
        ptx.name_kernel(self.kernel, f"moe_combine_{self.dtype}")
        self.kernel(job).launch(grid=(blocks, 1, 1), block=(32 * _WARPS, 1, 1), stream=stream)
