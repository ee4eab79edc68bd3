"""The entry points that the compiler builds for dense and ragged products. Each assembles a kernel from parts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

from cutlass import Int32, Int64, Uint32, const_expr, cute

from jax_kernels.expressions.activations import IDENTITY_TEXT
from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver, slices
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Gated, Vector
from jax_kernels.kernels.gemm.epilogues.store import Store, ragged_store
from jax_kernels.kernels.gemm.epilogues.transposed import DirectOutput, StoreTransposed
from jax_kernels.kernels.gemm.loops.promoting import loop_for_result
from jax_kernels.kernels.gemm.operands import Operand
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Epilogue, Parts
from jax_kernels.kernels.gemm.planning.arguments import GemmArguments, Matrix, RaggedGemmArguments, SlicedGemmArguments
from jax_kernels.kernels.gemm.planning.tiling import FEW_SLICES, GemmTraits
from jax_kernels.kernels.gemm.schedulers import groups
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles, FastDivisionTiles, SlicedTiles
from jax_kernels.kernels.gemm.schedulers.ragged import RaggedKTiles, RaggedRowTiles


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemm(GemmTraits):
    """The dense product. Its fields are the static arguments that planning/dense.py gives."""

    out_dtype: str
    aligned_out: bool  # whether the result's rows are whole multiples of 16 bytes
    gated: bool  # whether the result is `function(a @ b, a @ up)`
    function: str  # the text of the activation or the gating
    a_scale_dtype: str | None = None
    b_scale_dtype: str | None = None
    bias_dtype: str | None = None
    bias_masks: bool = False  # whether a bias of -inf gives -inf even where the product is NaN or +inf

    @property
    def width(self) -> int:
        """How many columns of the result a tile gives."""
        return self.tile_n // 2 if self.gated else self.tile_n

    def operands(self, product: GemmArguments) -> tuple[Operand, Operand]:
        weights = [product.b, product.b._replace(address=product.up)] if self.gated else [product.b]
        return Operand.a(self, product.a), Operand.b(self, *weights)

    def output(self, matrix: Matrix) -> Output:
        return Output.of(self, matrix, self.out_dtype, self.width, is_aligned=self.aligned_out)

    def elementwise(self, product: GemmArguments) -> Elementwise:
        return (Gated if self.gated else Elementwise)(
            self,
            self.width,
            a_scale=Vector.of(product.a_scale, self.a_scale_dtype, is_scale=True),
            b_scale=Vector.of(product.b_scale, self.b_scale_dtype, is_scale=True),
            bias=Vector.of(product.bias, self.bias_dtype),
            function=self.function,
            bias_masks=self.bias_masks,
        )

    def store(self, product: GemmArguments) -> Store:
        return Store(self, self.elementwise(product), self.output(product.out))

    def epilogue(self, product: GemmArguments) -> Epilogue:
        if not self.swapped:
            return self.store(product)
        return StoreTransposed(
            self, self.elementwise(product), DirectOutput.of(product.out, self.out_dtype), self.aligned_out
        )

    def dense_scheduler(self, product: GemmArguments) -> DenseTiles:
        return FastDivisionTiles.like(DenseTiles.of(self, product, self.width))

    def parts(self, product: GemmArguments, epilogue: Epilogue, *, peels_first_step: bool = False) -> Parts:
        """The dense product's parts, around a given epilogue. `PlainLoop` describes `peels_first_step`."""
        loop = loop_for_result(self, self.out_dtype, peels_first_step=peels_first_step)
        return Parts(self.dense_scheduler(product), *driver.loaders(self, *self.operands(product)), loop, epilogue)

    def launch_sliced(
        self, stream: Any, name: str, args: SlicedGemmArguments, parts_of: Callable[[Self, GemmArguments], Parts]
    ) -> None:
        """Splits K through global memory: the GEMM stores float32 sums for each slice, and slices.py adds them.

        `parts_of` gives the parts of a product whose K is not split.
        """
        product, out = args.product, args.product.out
        partial_product = product._replace(out=out._replace(address=args.sums, batch=out.batch * args.slices))
        without_epilogue = dataclasses.replace(
            self, out_dtype="float32", function=IDENTITY_TEXT, a_scale_dtype=None, b_scale_dtype=None, bias_dtype=None
        )
        parts = parts_of(without_epilogue, partial_product)
        scheduler = SlicedTiles.of(without_epilogue, partial_product, self.width, Uint32(args.slices))
        driver.launch(name, stream, product.resident_clusters, parts._replace(scheduler=scheduler))
        adder = slices.SliceSumKernel(has_few_slices=self.slices <= FEW_SLICES)
        adder.launch(stream, args, self.elementwise(product), DirectOutput.of(out, self.out_dtype))

    def _storing_parts(self, product: GemmArguments) -> Parts:
        return self.parts(product, self.epilogue(product))

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        if const_expr(self.slices > 1):
            self.launch_sliced(stream, "gemm", ptx.named_arguments(SlicedGemmArguments, arguments), Gemm._storing_parts)
        else:
            product = ptx.named_arguments(GemmArguments, arguments)
            driver.launch("gemm", stream, product.resident_clusters, self._storing_parts(product))


def _segment_size(sizes: Int64, starts: Int64, groups_per_set: Uint32, set_index: Uint32, segment: Uint32) -> Uint32:
    """The rows in one segment of a set: those before its first group, or a group's. A negative size counts as zero."""
    address = ptx.select(
        segment == 0, starts + Int64(set_index) * 4, sizes + Int64(set_index * groups_per_set + segment - 1) * 4
    )
    return Uint32(ptx.larger(ptx.load("global.nc", address, Int32, when=(segment > 0) | (starts != 0)), Int32(0)))


@dataclasses.dataclass(frozen=True)
class GroupTableKernel:
    """The one-warp kernel that fills a ragged product's table of groups (schedulers/groups.py) from their sizes."""

    tile_height: int  # the number of rows in a cluster's tile

    @cute.kernel
    def tabulate(self, sizes: Int64, starts: Int64, table: groups.GroupTable, rows: Uint32) -> None:
        groups.tabulate(
            table, Uint32(self.tile_height), rows, functools.partial(_segment_size, sizes, starts, table.groups)
        )

    def launch(self, stream: Any, args: RaggedGemmArguments) -> groups.GroupTable:
        table = groups.GroupTable(args.table, Uint32(args.groups), Uint32(args.sets * (args.groups + 2)))
        ptx.name_kernel(self.tabulate, "gemm_ragged_groups")
        self.tabulate(args.sizes, args.starts, table, Uint32(args.product.a.rows // args.sets)).launch(
            grid=(1, 1, 1), block=(32, 1, 1), stream=stream
        )
        return table


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedGemm(GemmTraits):
    """The ragged product, which first builds its table of groups. planning/ragged.py gives its static arguments."""

    out_dtype: str
    bias_dtype: str | None = None

    def _launch(self, stream: Any, args: RaggedGemmArguments) -> None:
        product, width, has_ragged_rows = args.product, self.tile_n, self.ragged == "rows"
        table = GroupTableKernel(self.tile_m * self.cluster_m).launch(stream, args)
        scheduler = (RaggedRowTiles if has_ragged_rows else RaggedKTiles).of(self, product, width, table)
        output = Output.of(self, product.out, self.out_dtype, width, is_aligned=True)
        a, b = driver.loaders(self, Operand.a(self, product.a), Operand.b(self, product.b))
        epilogue = ragged_store(Elementwise(self, width, bias=Vector.of(product.bias, self.bias_dtype)), output)
        parts = Parts(scheduler, a, b, loop_for_result(self, self.out_dtype, peels_first_step=True), epilogue)
        driver.launch("gemm_ragged", stream, product.resident_clusters, parts)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        self._launch(stream, ptx.named_arguments(RaggedGemmArguments, arguments))
