"""The entry points that the compiler builds for the layer's products.

Each is a ragged GEMM with a group for each expert, whose table of groups the routing has made (route.py). Rows past the
last expert's are neither read nor written, so entries whose experts do not exist cost nothing. A layer of
few tokens has no routing, and its forward products find their experts by themselves (few_tokens.py).
"""

import dataclasses
from typing import Any, ClassVar

from cutlass import Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Gated, Interleaved, Vector
from jax_kernels.kernels.gemm.epilogues.store import DeferredStore
from jax_kernels.kernels.gemm.loops.plain import PlainLoop
from jax_kernels.kernels.gemm.operands import FirstRow, GateAndUp, InterleavedColumns, Operand
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Epilogue, Loader, Parts, Tile
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.gemm.schedulers.dense import DenseTiles
from jax_kernels.kernels.gemm.schedulers.groups import GroupTable
from jax_kernels.kernels.gemm.schedulers.ragged import RaggedKTiles, RaggedRowTiles
from jax_kernels.kernels.moe.epilogues import StoreAndSavePreActivations, StoreExpertGradients
from jax_kernels.kernels.moe.few_tokens import ChosenExpertTiles, Handover
from jax_kernels.kernels.moe.gradients import ExpertGradients, pre_activation_addresses
from jax_kernels.kernels.moe.planning.arguments import EXTRA_TABLE_ROWS, TILE_HEIGHTS, ExpertGemmArguments
from jax_kernels.kernels.ptx import ceil_div


@dataclasses.dataclass(frozen=True)
class _BusiestFirstTiles(RaggedKTiles):
    """Schedules the experts with the most rows first, and every other wave in reverse, to balance the blocks."""

    order: Int64  # the address of the experts' numbers, with the busiest first

    def group(self, position: Uint32) -> Uint32:
        return ptx.load("global.nc", self.order + Int64(position) * 4)

    def tile(self, number: Uint32) -> Tile:
        clusters = ptx.blocks() // self.traits.cluster
        wave = number // clusters
        is_reversed = (wave % 2 == 1) & ((wave + 1) * clusters <= self.count())
        return super().tile(ptx.select(is_reversed, (2 * wave + 1) * clusters - 1 - number, number))


def routed_group_table(height: int, tables: Int64, groups: Int64) -> GroupTable:
    """The table of groups that the routing has made for tiles of `height` rows."""
    address = tables + (groups + EXTRA_TABLE_ROWS) * (8 * TILE_HEIGHTS.index(height))
    return GroupTable(address, Uint32(groups), Uint32(groups + 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ExpertGemm(GemmTraits):
    name: ClassVar[str]  # the kernel's name in profiles
    bias_dtype: str | None
    index_bits: int  # in a layer that is not sorted, the width of the integers that name the experts, and otherwise 0

    def table(self, args: ExpertGemmArguments) -> GroupTable:
        height = self.tile_m * self.cluster_m if self.ragged == "rows" else TILE_HEIGHTS[0]
        return routed_group_table(height, args.tables, args.groups)

    def row_scheduler(self, args: ExpertGemmArguments, width: int, handover: Handover | None = None) -> DenseTiles:
        """The scheduler of a product whose groups divide the rows. `handover` is for `ChosenExpertTiles`."""
        if not self.index_bits:
            return RaggedRowTiles.of(self, args.product, width, self.table(args))
        sizes = Uint32(args.tokens), Uint32(args.experts_per_token)
        return ChosenExpertTiles.of(self, args.product, width, self.index_bits, args.experts, *sizes, handover)

    def output(self, args: ExpertGemmArguments, width: int) -> Output:
        return Output.of(self, args.product.out, self.a_dtype, width, is_aligned=True)

    def loaders(self, args: ExpertGemmArguments, a: Operand, b: Operand) -> tuple[Loader, Loader]:
        """The operands' loaders. An operand that has a row for each token is gathered through the sorted entries."""
        if self.gathers_a:
            a = a.gathered(args.entries, Uint32(args.experts_per_token))
        if self.gathers_b:
            b = b.gathered(args.entries, Uint32(args.experts_per_token))
        return driver.loaders(self, a, b)

    def parts(self, args: ExpertGemmArguments) -> Parts:
        raise NotImplementedError

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(ExpertGemmArguments, arguments)
        leads = bool(self.index_bits)  # For a few tokens, a launch's start is a large share of its time.
        follows = leads and not isinstance(self, UpProjection)
        driver.launch(self.name, stream, args.product.resident_clusters, self.parts(args), follows=follows, leads=leads)


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpProjection(_ExpertGemm):
    """Gathers each expert's tokens, multiplies them by its first matrices, and applies the activation or the gating."""

    name = "moe_up"
    function: str  # the text of the activation or the gating
    layout: str
    saves_pre_activations: bool

    def _weights_and_steps(self, args: ExpertGemmArguments) -> tuple[Operand, Elementwise]:
        """The operand `b`, and the elementwise steps that go with the order in which it puts columns into a tile."""
        product, is_pair = args.product, args.second_b != 0
        bias = Vector.of(product.bias, self.bias_dtype)
        if self.layout == "ungated":
            return Operand.b(self, product.b), Elementwise(self, self.tile_n, bias=bias, function=self.function)
        if self.layout == "interleaved":
            b = Operand.b(self, product.b).starting_at(InterleavedColumns())
            return b, Interleaved(self, self.tile_n // 2, bias=bias, function=self.function)
        up = product.b._replace(address=ptx.select(is_pair, args.second_b, product.b.address))
        up_start = ptx.select(is_pair, 0, Uint32(product.out.columns))
        up_bias = bias and dataclasses.replace(bias, address=ptx.select(is_pair, args.up_bias, bias.address))
        gated = Gated(self, self.tile_n // 2, bias=bias, function=self.function, up_bias=up_bias, up_start=up_start)
        return Operand.b(self, product.b, up).starting_at(GateAndUp(up_start)), gated

    def parts(self, args: ExpertGemmArguments) -> Parts:
        a, (b, elementwise) = Operand.a(self, args.product.a), self._weights_and_steps(args)
        output = dataclasses.replace(self.output(args, elementwise.width), is_interleaved=self.layout == "interleaved")
        store = DeferredStore(self, elementwise, output)
        epilogue: Epilogue = store
        if self.saves_pre_activations:
            addresses = pre_activation_addresses(args.training, self.layout)
            saved = [dataclasses.replace(output, descriptor=None, address=x) for x in addresses]
            epilogue = StoreAndSavePreActivations(self, args.training.slots, store, saved)
        loaders = self.loaders(args, a.starting_at(FirstRow()) if self.index_bits else a, b)
        handover = Handover(args.rows, args.next_b, args.product.out.columns * args.product.a.columns * 2)
        scheduler = self.row_scheduler(args, elementwise.width, handover)
        return Parts(scheduler, *loaders, PlainLoop(self, peels_first_step=True), epilogue)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DownProjection(_ExpertGemm):
    """Multiplies rows that are already sorted by their experts' matrices."""

    name = "moe_down"
    sums_two_products: bool  # whether it adds `second_a @ second_b`

    def parts(self, args: ExpertGemmArguments) -> Parts:
        product, width = args.product, self.tile_n
        scheduler = self.row_scheduler(args, width)
        a, b = Operand.a(self, product.a), Operand.b(self, product.b)
        if self.sums_two_products:
            padded_k = ceil_div(scheduler.k, self.tile_k) * self.tile_k
            a, b = a.continued_in(args.second_a, padded_k), b.continued_in(args.second_b, padded_k)
            scheduler = dataclasses.replace(scheduler, k=2 * padded_k)
        elementwise = Elementwise(self, width, bias=Vector.of(product.bias, self.bias_dtype))
        store = DeferredStore(self, elementwise, self.output(args, width))
        return Parts(scheduler, *self.loaders(args, a, b), PlainLoop(self, peels_first_step=True), store)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GateBackward(_ExpertGemm):
    """Gathers the layer's cotangent, multiplies it by the down matrices, and gives the pre-activations' gradients."""

    name = "moe_gate_backward"
    function: str  # the text of the activation or the gating, with its gradients
    layout: str  # that of the gradients
    weights_dtype: str

    def parts(self, args: ExpertGemmArguments) -> Parts:
        product, width, out = args.product, self.tile_n, args.product.out
        kinds = self.a_dtype, self.function, self.layout, self.weights_dtype
        gradients = ExpertGradients(*kinds, args.training, Uint32(out.rows), Uint32(out.columns), out.address)
        epilogue = StoreExpertGradients(self, args.training.slots, gradients)
        a, b = self.loaders(args, Operand.a(self, product.a), Operand.b(self, product.b))
        return Parts(self.row_scheduler(args, width), a, b, PlainLoop(self, peels_first_step=True), epilogue)


class WeightGradient(_ExpertGemm):
    """Computes the gradient of each expert's matrix, `a.T @ b` over that expert's rows."""

    name = "moe_weight_gradient"

    def parts(self, args: ExpertGemmArguments) -> Parts:
        product, width = args.product, self.tile_n
        scheduler = _BusiestFirstTiles.of(self, product, width, self.table(args), args.order)
        a, b = self.loaders(args, Operand.a(self, product.a), Operand.b(self, product.b))
        store = DeferredStore(self, Elementwise(self, width), self.output(args, width))
        return Parts(scheduler, a, b, PlainLoop(self, peels_first_step=True), store)
