"""The entry point for a layer's first product under `compute_dtype`, which gives its result rounded to e4m3.

In the tile that has 128 results in a row, the four lanes of a quad hold a whole block, so the epilogue rounds them.
Any other tiling stores 16-bit results in scratch, for the kernel of quantize.py. Both give the same bits.
"""

import dataclasses
from typing import Any

from cutlass import Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver, output
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Terms
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.gemm.swizzle import swizzled
from jax_kernels.kernels.quantized.entries import QuantizedGemm
from jax_kernels.kernels.quantized.planning.arguments import QuantizeArguments, RoundingArguments
from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH
from jax_kernels.kernels.quantized.quantize import Quantize, rounded_block


@dataclasses.dataclass(frozen=True)
class _StoreRounded(Epilogue):
    elementwise: Elementwise
    dtype: str  # The results are first rounded to it, as they would be if they were stored.
    values: Output
    scales: Int64

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        return self.elementwise.prefetch(tile, row)

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        (sums,), buffer, lane = accumulators, output.warp_buffers(self.traits), ptx.lane()
        groups = [self.elementwise.apply(sums, prefetched, 0, group) for group in range(BLOCK_LENGTH // 8)]
        ptx.sync_warp()
        for half in (0, 1):
            entries = ptx.packed(self.dtype, [x for group in groups for x in group[2 * half :][:2]])
            (words, scale), warp_row = rounded_block(ptx.unpacked(self.dtype, entries), 4), lane // 4 + 8 * half
            for i, word in enumerate(words):  # A word has two entries from each of two groups of 8 columns.
                address = swizzled(buffer, warp_row, 16 * i + lane % 4 * 2)
                ptx.store("shared", address, word, bits=16)
                ptx.store("shared", address + 8, word >> 16, bits=16)
            block = Int64(row + warp_row) * Int64(self.values.n // BLOCK_LENGTH) + Int64(tile.column // BLOCK_LENGTH)
            ptx.store("global", self.scales + block * 4, scale, when=(row + warp_row < tile.row_end) & (lane % 4 == 0))
        output.copy_vectors(self.values, buffer, tile, row, 0, output.vector_rows(row))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundingUpProjection(QuantizedGemm):
    rounds_in_epilogue: bool

    def _rounding_epilogue(self, args: RoundingArguments) -> Epilogue:
        product = args.gemm.ragged.product
        values = Output(
            self,
            self.a_dtype,
            BLOCK_LENGTH,
            rows_may_end_early=True,
            is_aligned=True,
            descriptor=None,
            address=args.values,
            m=Uint32(product.out.rows),
            n=Uint32(product.out.columns),
        )
        return _StoreRounded(self, self.elementwise(product), self.out_dtype, values, args.scales)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(RoundingArguments, arguments)
        product = args.gemm.ragged.product
        epilogue = (
            self._rounding_epilogue(args) if const_expr(self.rounds_in_epilogue) else self.storing_epilogue(args.gemm)
        )
        parts = self.quantized_parts(args.gemm, self.scheduler(stream, args.gemm), epilogue)
        driver.launch("moe_quantized_rounding_up", stream, product.resident_clusters, parts)
        if const_expr(not self.rounds_in_epilogue):
            out = product.out
            blocks = out.rows * ptx.ceil_div(out.columns, BLOCK_LENGTH)
            Quantize(self.out_dtype).launch(
                stream, QuantizeArguments(out.address, args.values, args.scales, blocks, out.columns)
            )
