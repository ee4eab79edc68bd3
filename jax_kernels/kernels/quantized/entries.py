"""The entry point for quantised products: the dense or ragged GEMM, with a main loop that applies scales.

With 16-bit activations, the weights are widened in registers (dequantizing_loop.py). Where both operands are fp8, the
tensor cores read them as they are, and each step's sums are scaled (block_scaled_loop.py). Neither writes a wide copy
of a weight. In both, threads of the producer fetch the scales (scales.py).
"""

import dataclasses
from typing import Any

from cutlass import Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.entries import Gemm, GroupTableKernel
from jax_kernels.kernels.gemm.epilogues.elementwise import Gated
from jax_kernels.kernels.gemm.epilogues.transposed import DirectOutput, StoreTransposed
from jax_kernels.kernels.gemm.operands import GateAndUp, InterleavedColumns, Operand, Origins
from jax_kernels.kernels.gemm.parts import Epilogue, Parts, Scheduler
from jax_kernels.kernels.gemm.planning.arguments import GemmArguments, SlicedGemmArguments
from jax_kernels.kernels.gemm.schedulers.ragged import RaggedRowTiles
from jax_kernels.kernels.gemm.stream_k import StreamKEpilogue, StreamKTiles
from jax_kernels.kernels.moe.entries import routed_group_table
from jax_kernels.kernels.quantized.block_scaled_loop import BlockScaledLoop
from jax_kernels.kernels.quantized.dequantizing_loop import DequantizingLoop
from jax_kernels.kernels.quantized.planning.arguments import QuantizedGemmArguments
from jax_kernels.kernels.quantized.planning.traits import QuantizedTraits
from jax_kernels.kernels.quantized.scales import LoaderWithScales, ScaleHelper, ScaleSource, ScaleTables
from jax_kernels.kernels.quantized.transposed_scales import TransposedScaleSource


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedGemm(QuantizedTraits, Gemm):
    is_routed: bool  # whether the routing of a layer of experts has already made the table of groups

    def scheduler(self, stream: Any, args: QuantizedGemmArguments) -> Scheduler:
        ragged = args.ragged
        if self.stream_k:
            return StreamKTiles.of(self, ragged.product, self.width)
        if not self.ragged:
            return self.dense_scheduler(ragged.product)
        if self.is_routed:
            table = routed_group_table(self.tile_m, ragged.table, ragged.groups)
        else:
            table = GroupTableKernel(self.tile_m).launch(stream, ragged)
        return RaggedRowTiles.of(self, ragged.product, self.width, table)

    def storing_epilogue(self, args: QuantizedGemmArguments) -> Epilogue:
        """The epilogue that stores the result. A gated product with a bias is an expert's, whose tiling is swapped."""
        product = args.ragged.product
        if not isinstance(steps := self.elementwise(product), Gated) or not steps.bias:
            return self.epilogue(product)
        up_bias = dataclasses.replace(steps.bias, address=args.up_bias)
        steps = dataclasses.replace(steps, up_bias=up_bias, up_start=Uint32(args.up_start))
        out = DirectOutput.of(product.out, self.out_dtype)
        return StoreTransposed(self, steps, out, self.aligned_out, bias_stride=2 if self.is_interleaved else 1)

    def quantized_parts(
        self, args: QuantizedGemmArguments, scheduler: Scheduler, epilogue: Epilogue, a_origins: Origins | None = None
    ) -> Parts:
        product = args.ragged.product
        a, b = self.operands(product)
        a = a.starting_at(a_origins) if a_origins else a
        b = b.starting_at(GateAndUp(Uint32(args.up_start)))
        if self.is_interleaved:
            b = Operand.b(self, product.b).starting_at(InterleavedColumns())
        if self.gathers_a:
            a = a.gathered(args.entries, Uint32(args.experts_per_token))
        sources = [ScaleSource.of(args.a, None)] if self.a_scales_dtype else []
        if self.is_transposed:
            sources = [TransposedScaleSource.of(args.b, 0)]
        elif self.b_scales_dtype:
            sources.append(ScaleSource.of(args.b, 0))
            if len(b.matrices) > 1:
                sources.append(ScaleSource.of(args.b._replace(arrays=args.up), 1, args.up_start))
        a_loader, b_loader = driver.loaders(self, a, b)
        tables = ScaleTables(self, sources)
        if sources and not self.has_helper:  # They go with the first loader in a step that all threads run.
            if b_loader.is_cooperative:
                b_loader = LoaderWithScales(self, b_loader, tables)
            else:
                a_loader = LoaderWithScales(self, a_loader, tables)
        return Parts(
            scheduler=scheduler,
            a=a_loader,
            b=b_loader,
            main_loop=(DequantizingLoop if self.widens_weights else BlockScaledLoop)(self),
            epilogue=epilogue,
            helper=ScaleHelper(self, tables) if self.has_helper else None,
        )

    def _parts(self, stream: Any, args: QuantizedGemmArguments) -> Parts:
        epilogue = self.storing_epilogue(args)
        epilogue = StreamKEpilogue(self, epilogue, args.partial_sums) if self.stream_k else epilogue
        return self.quantized_parts(args, self.scheduler(stream, args), epilogue)

    def _launch(self, stream: Any, args: QuantizedGemmArguments) -> None:
        def parts_of(kernel: QuantizedGemm, product: GemmArguments) -> Parts:
            return kernel._parts(stream, args._replace(ragged=args.ragged._replace(product=product)))

        name, product = f"gemm_quantized_{self.b_dtype}", args.ragged.product
        if self.slices > 1:
            self.launch_sliced(stream, name, SlicedGemmArguments(product, args.partial_sums, args.slices), parts_of)
        else:
            driver.launch(name, stream, product.resident_clusters, self._parts(stream, args))

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(QuantizedGemmArguments, arguments))
