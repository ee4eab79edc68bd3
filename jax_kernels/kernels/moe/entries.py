"""The entry points that the compiler builds for the layer's products.

Each is a ragged GEMM with a group for each expert, whose table of groups the routing has made (route.py). Rows past the
last expert's are neither read nor written, so entries whose experts do not exist cost nothing.
"""

import dataclasses
from typing import Any, ClassVar

from cutlass import Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.epilogues.elementwise import Elementwise, Gated, Vector
from jax_kernels.kernels.gemm.epilogues.store import DeferredStore
from jax_kernels.kernels.gemm.loops.plain import PlainLoop
from jax_kernels.kernels.gemm.operands import GateAndUp, Operand
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Loader, Parts, Tile
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.gemm.schedulers.groups import GroupTable
from jax_kernels.kernels.gemm.schedulers.ragged import RaggedKTiles, RaggedRowTiles
from jax_kernels.kernels.moe.epilogues import StoreAndSavePreActivations, StoreExpertGradients
from jax_kernels.kernels.moe.planning.arguments import TILE_HEIGHTS, ExpertGemmArguments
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
    return GroupTable(tables + (groups + 3) * (8 * TILE_HEIGHTS.index(height)), Uint32(groups), Uint32(groups + 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ExpertGemm(GemmTraits):
    name: ClassVar[str]  # the kernel's name in profiles
    activation: str | None

    def table(self, args: ExpertGemmArguments) -> GroupTable:
        return routed_group_table(
            self.tile_m * self.cluster_m if self.ragged == "rows" else TILE_HEIGHTS[0], args.tables, args.groups
        )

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
        driver.launch(self.name, stream, args.product.resident_clusters, self.parts(args))


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpProjection(_ExpertGemm):
    """Gathers each expert's tokens, and computes `activation(x @ gate) * (x @ up)`."""

    name = "moe_up"
    saves_pre_activations: bool

    def parts(self, args: ExpertGemmArguments) -> Parts:
        product, width, is_pair = args.product, self.tile_n // 2, args.second_b != 0
        up = product.b._replace(address=ptx.select(is_pair, args.second_b, product.b.address))
        store = DeferredStore(self, Gated(self, width, activation=self.activation), self.output(args, width))
        saved = [dataclasses.replace(store.output, descriptor=None, address=x) for x in (args.gate, args.up)]
        scheduler = RaggedRowTiles.of(self, product, width, self.table(args))
        origins = GateAndUp(ptx.select(is_pair, 0, Uint32(product.out.columns)))
        a, b = self.loaders(args, Operand.a(self, product.a), Operand.b(self, product.b, up).starting_at(origins))
        epilogue = StoreAndSavePreActivations(self, args.entries, store, saved) if self.saves_pre_activations else store
        return Parts(scheduler, a, b, PlainLoop(self, peels_first_step=True), epilogue)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DownProjection(_ExpertGemm):
    """Multiplies rows that are already sorted by their experts' matrices."""

    name = "moe_down"
    sums_two_products: bool  # whether it adds `second_a @ second_b`

    def parts(self, args: ExpertGemmArguments) -> Parts:
        product, width = args.product, self.tile_n
        scheduler = RaggedRowTiles.of(self, product, width, self.table(args))
        a, b = Operand.a(self, product.a), Operand.b(self, product.b)
        if self.sums_two_products:
            padded_k = ceil_div(scheduler.k, self.tile_k) * self.tile_k
            a, b = a.continued_in(args.second_a, padded_k), b.continued_in(args.second_b, padded_k)
            scheduler = dataclasses.replace(scheduler, k=2 * padded_k)
        store = DeferredStore(self, Elementwise(self, width), self.output(args, width))
        return Parts(scheduler, *self.loaders(args, a, b), PlainLoop(self, peels_first_step=True), store)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GateBackward(_ExpertGemm):
    """Gathers the layer's cotangent, multiplies it by the down matrices, and gives the pre-activations' gradients."""

    name = "moe_gate_backward"
    weights_dtype: str

    def parts(self, args: ExpertGemmArguments) -> Parts:
        product, width, n, is_pair = args.product, self.tile_n, args.product.out.columns, args.up_gradient != 0
        epilogue = StoreExpertGradients(
            self,
            entries=args.entries,
            activation=self.activation,
            n=Uint32(n),
            pre_activations=[args.gate, args.up],
            gradients=[args.gate_gradient, ptx.select(is_pair, args.up_gradient, args.gate_gradient + 2 * n)],
            pitch=Uint32(ptx.select(is_pair, n, 2 * n)),
            weights=Vector(self.weights_dtype, args.weights, Uint32(1), Uint32(product.out.rows), None),
            weighted_activations=product.out.address,
            weight_gradient_sums=args.weight_gradient_sums,
        )
        scheduler = RaggedRowTiles.of(self, product, width, self.table(args))
        a, b = self.loaders(args, Operand.a(self, product.a), Operand.b(self, product.b))
        return Parts(scheduler, a, b, PlainLoop(self, peels_first_step=True), epilogue)


class WeightGradient(_ExpertGemm):
    """Computes the gradient of each expert's matrix, `a.T @ b` over that expert's rows."""

    name = "moe_weight_gradient"

    def parts(self, args: ExpertGemmArguments) -> Parts:
        product, width = args.product, self.tile_n
        scheduler = _BusiestFirstTiles.of(self, product, width, self.table(args), args.order)
        a, b = self.loaders(args, Operand.a(self, product.a), Operand.b(self, product.b))
        store = DeferredStore(self, Elementwise(self, width), self.output(args, width))
        return Parts(scheduler, a, b, PlainLoop(self, peels_first_step=True), store)
