"""Sums each expert's rows, which gives the gradient of a bias.

A block owns 64 columns of one expert. Eight lanes share a row, so the block takes 32 rows at a time, and each thread
sums every 32nd. Those sums are then added within each warp, and across the warps in their order. So the sums are the
same on every run, and an idle expert's are zeros.

For the bias of the experts' results, the rows are the layer's cotangent, gathered by token and times the routing
weights. The same pass gives each entry's dot product of that cotangent with the bias, for its weight's gradient.
"""

import dataclasses
import operator
from typing import Any

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.epilogues.elementwise import Vector
from jax_kernels.kernels.gemm.schedulers.groups import GroupTable
from jax_kernels.kernels.moe.planning.arguments import COLUMNS_PER_SUM, BiasGradientArguments
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _ROWS_IN_FLIGHT = 8, 8
_ROWS_PER_PASS = 4 * _WARPS


@dataclasses.dataclass(frozen=True)
class BiasGradient:
    dtype: str  # the dtype of the rows
    weights_dtype: str | None = None  # that of the routing weights, if the rows are gathered
    bias_dtype: str | None = None  # that of the bias, if the rows are gathered

    def _bias(self, args: BiasGradientArguments, expert: Uint32, column: Uint32) -> list[Float32]:
        if not self.bias_dtype:
            return []
        bias = Vector(self.bias_dtype, args.bias, Uint32(args.groups), args.width, None)
        return list(map(bias.to_float, bias.fetch(expert, [column + i for i in range(8)])))

    def _store_dot(
        self, args: BiasGradientArguments, entry: Uint32, column: Uint32, dot: Float32, when: Boolean
    ) -> None:
        """Adds up the dot products of the eight lanes that share a row, and stores that."""
        dot = ptx.reduce_lanes(operator.add, dot, 8)
        element = Int64(entry) * Int64(ceil_div(args.width, COLUMNS_PER_SUM)) + Int64(column // COLUMNS_PER_SUM)
        ptx.store("global", args.weight_gradient_sums + element * 4, dot, when=when & (ptx.lane() % 8 == 0))

    def _add_rows(
        self,
        args: BiasGradientArguments,
        sums: list[Float32],
        bias: list[Float32],
        first: Uint32,
        end: Uint32,
        column: Uint32,
    ) -> list[Float32]:
        """Adds to the sums this thread's rows of the next few passes, which begin at row `first`."""
        rows = [first + ptx.thread() // 8 + i * _ROWS_PER_PASS for i in range(_ROWS_IN_FLIGHT)]
        exists = [(row < end) & (column < args.width) for row in rows]
        entries, factors = rows, [Float32(1)] * len(rows)
        if self.weights_dtype:
            entries = [ptx.load("global.nc", args.entries + Int64(row) * 4, when=row < end) for row in rows]
            weights = Vector(self.weights_dtype, args.weights, Uint32(1), Uint32(args.count), None)
            factors = list(map(weights.to_float, weights.fetch(Uint32(0), entries)))
            rows = [entry // Uint32(args.experts_per_token) for entry in entries]
        addresses = [args.terms + (Int64(row) * Int64(args.width) + Int64(column)) * 2 for row in rows]
        vectors = [ptx.load_vector("global.nc", x, when=when) for x, when in zip(addresses, exists, strict=True)]
        for entry, factor, words, when in zip(entries, factors, vectors, exists, strict=True):
            terms = ptx.unpacked(self.dtype, words)
            sums = [ptx.fma(ptx.select(when, factor, 0.0), x, total) for x, total in zip(terms, sums, strict=True)]
            if bias:
                dot = sum((x * y for x, y in zip(terms, bias, strict=True)), Float32(0))
                self._store_dot(args, entry, column, ptx.select(when, dot, 0.0), when)
        return sums

    def _store_sums(
        self, args: BiasGradientArguments, sums: list[Float32], expert: Uint32, first_column: Uint32
    ) -> None:
        """Adds up the block's sums of each column through shared memory, and stores them."""
        for distance in (8, 16):
            sums = [x + ptx.shuffle_xor(x, distance) for x in sums]
        for half in (0, 1):
            address = ptx.shared_base() + (ptx.warp() * COLUMNS_PER_SUM + ptx.lane() * 8 + 4 * half) * 4
            ptx.store_vector("shared", address, sums[4 * half :][:4], when=ptx.lane() < 8)
        ptx.sync_block()
        offset, column = ptx.thread() % COLUMNS_PER_SUM, first_column + ptx.thread()
        of_warps = [
            ptx.load("shared", ptx.shared_base() + (i * COLUMNS_PER_SUM + offset) * 4, Float32) for i in range(_WARPS)
        ]
        address = args.out + (Int64(expert) * Int64(args.width) + Int64(column)) * 4
        ptx.store(
            "global", address, sum(of_warps[1:], of_warps[0]), when=(ptx.thread() == offset) & (column < args.width)
        )

    @cute.kernel
    def kernel(self, args: BiasGradientArguments) -> None:
        blocks_across = ceil_div(args.width, COLUMNS_PER_SUM)
        expert, first_column = ptx.block() // blocks_across, ptx.block() % blocks_across * COLUMNS_PER_SUM
        table = GroupTable(args.tables, Uint32(args.groups), Uint32(args.groups + 1))
        column = first_column + ptx.lane() % 8 * 8
        first, end = table.segment(expert + 1).first_row, table.segment(expert + 2).first_row
        sums, bias = [Float32(0)] * 8, self._bias(args, expert, column)
        while first < end:
            sums = self._add_rows(args, sums, bias, first, end, column)
            first += _ROWS_IN_FLIGHT * _ROWS_PER_PASS
        self._store_sums(args, sums, expert, first_column)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(BiasGradientArguments, arguments)
        args = args._replace(width=Uint32(args.width))
        blocks = Uint32(args.groups) * ceil_div(args.width, COLUMNS_PER_SUM)
        ptx.name_kernel(self.kernel, f"moe_bias_gradient_{self.dtype}")
        self.kernel(args).launch(
            grid=(blocks, 1, 1), block=(32 * _WARPS, 1, 1), smem=4 * _WARPS * COLUMNS_PER_SUM, stream=stream
        )
