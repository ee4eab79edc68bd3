"""Sums the experts' results for each token: the rows of its k entries, times their weights, in float32 and in order.

A warp owns 256 columns of one token, and each lane 8 of those. It has the loads of several rows in flight at once. An
entry that has no row, because its expert does not exist, adds nothing, whatever its weight is.
"""

import dataclasses
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Vector
from jax_kernels.kernels.moe.planning.arguments import CombineArguments
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _COLUMNS_PER_WARP = 4, 256


@dataclasses.dataclass(frozen=True)
class Combine:
    dtype: str  # the dtype of the rows that are summed
    out_dtype: str
    weights_dtype: str | None  # None if the rows are summed without weights
    rows_in_flight: int  # how many rows a warp loads before it uses any
    follows: bool  # whether it starts while the product that gives the rows still runs (kernels/dependent_launch.py)

    def _add_entries(
        self, args: CombineArguments, sums: list[Float32], first: Uint32, end: Uint32, column: Uint32
    ) -> list[Float32]:
        """Adds to the sums the next few of a token's entries, from `first` on and before `end`."""
        entries = [first + i for i in range(self.rows_in_flight)]
        rows = [ptx.load("global.nc", args.rows + Int64(x) * 4, Int32, when=x < end, otherwise=-1) for x in entries]
        factors = [Float32(1)] * self.rows_in_flight
        if self.weights_dtype:
            weights = Vector(self.weights_dtype, args.weights, Uint32(1), end, None)
            factors = list(map(weights.to_float, weights.fetch(Uint32(0), entries)))
        if self.follows:  # The maps and the weights are from before that product, which has waited for them.
            dependent_launch.wait_for_previous(leads=False)
        addresses = [args.terms + (Int64(row) * args.width + Int64(column)) * 2 for row in rows]
        vectors = [ptx.load_vector("global.cs", x, when=row >= 0) for x, row in zip(addresses, rows, strict=True)]
        for row, factor, words in zip(rows, factors, vectors, strict=True):
            pairs = zip(ptx.unpacked(self.dtype, words), sums, strict=True)
            sums = [ptx.fma(ptx.select(row >= 0, factor, 0.0), term, total) for term, total in pairs]
        return sums

    @cute.kernel
    def kernel(self, args: CombineArguments) -> None:
        warp, warps_per_token = ptx.block() * _WARPS + ptx.warp(), ceil_div(Uint32(args.width), _COLUMNS_PER_WARP)
        token, column = warp // warps_per_token, warp % warps_per_token * _COLUMNS_PER_WARP + ptx.lane() * 8
        if (token < Uint32(args.tokens)) & (column < Uint32(args.width)):
            first, sums = token * Uint32(args.experts_per_token), [Float32(0)] * 8
            end = first + Uint32(args.experts_per_token)
            while first < end:
                sums = self._add_entries(args, sums, first, end, column)
                first += self.rows_in_flight
            ptx.store_floats(self.out_dtype, args.out, Int64(token) * args.width + Int64(column), sums)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(CombineArguments, arguments)
        blocks = ceil_div(Uint32(args.tokens) * ceil_div(Uint32(args.width), _COLUMNS_PER_WARP), _WARPS)
        ptx.name_kernel(self.kernel, f"moe_combine_{self.dtype}")
        self.kernel(args).launch(
            grid=(blocks, 1, 1),
            block=(32 * _WARPS, 1, 1),
            use_pdl=dependent_launch.use_pdl(self.follows),
            stream=stream,
        )
