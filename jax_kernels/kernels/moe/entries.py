"""What the compiler builds for the layer's products. Each is a ragged GEMM whose table the routing has made.

Rows past the last expert's are neither read nor written, so entries whose experts do not exist cost nothing.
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
from jax_kernels.kernels.moe.epilogues import StoreAndSave, StoreGradients
from jax_kernels.kernels.moe.planning.arguments import HEIGHTS, ExpertGemmArguments
from jax_kernels.kernels.ptx import ceil_div


@dataclasses.dataclass(frozen=True)
class _BusiestFirst(RaggedKTiles):
    """Tiles come in falling order of their work, and every other wave is dealt in reverse, to even out the blocks."""

    order: Int64

    def group(self, position: Uint32) -> Uint32:
        return ptx.load("global.nc", self.order + Int64(position) * 4)

    def tile(self, number: Uint32) -> Tile:
        clusters = ptx.blocks() // self.traits.cluster
        wave = number // clusters
        is_reversed = (wave % 2 == 1) & ((wave + 1) * clusters <= self.count())
        return super().tile(ptx.select(is_reversed, (2 * wave + 1) * clusters - 1 - number, number))


def table_for(height: int, tables: Int64, groups: Int64) -> GroupTable:
    """The routing's table for tiles of this height."""
    return GroupTable(tables + (groups + 3) * (8 * HEIGHTS.index(height)), Uint32(groups), Uint32(groups + 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Product(GemmTraits):
    name: ClassVar[str]  # the kernel's, in profiles
    activation: str | None

    def table(self, given: ExpertGemmArguments) -> GroupTable:
        return table_for(
            self.tile_m * self.cluster_m if self.ragged == "rows" else HEIGHTS[0], given.tables, given.groups
        )

    def output(self, given: ExpertGemmArguments, width: int) -> Output:
        return Output.of(self, given.product.out, self.a_dtype, width, is_aligned=True)

    def loaders(self, given: ExpertGemmArguments, a: Operand, b: Operand) -> tuple[Loader, Loader]:
        """An operand that has a row for each token is gathered through the sorted entries."""
        if self.gathers_a:
            a = a.gathered(given.entries, Uint32(given.experts_per_token))
        if self.gathers_b:
            b = b.gathered(given.entries, Uint32(given.experts_per_token))
        return driver.loaders(self, a, b)

    def parts(self, given: ExpertGemmArguments) -> Parts:
        raise NotImplementedError

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given = ptx.named(ExpertGemmArguments, arguments)
        driver.launch(self.name, stream, given.product.resident, self.parts(given))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Up(_Product):
    name = "moe_up"
    saves_pre_activations: bool

    def parts(self, given: ExpertGemmArguments) -> Parts:
        product, width, is_pair = given.product, self.tile_n // 2, given.second_b != 0
        up = product.b._replace(address=ptx.select(is_pair, given.second_b, product.b.address))
        store = DeferredStore(self, Gated(self, width, activation=self.activation), self.output(given, width))
        saved = [dataclasses.replace(store.output, descriptor=None, address=x) for x in (given.gate, given.up)]
        scheduler = RaggedRowTiles.of(self, product, width, self.table(given))
        halves = GateAndUp(ptx.select(is_pair, 0, Uint32(product.out.columns)))
        a, b = self.loaders(given, Operand.a(self, product.a), Operand.b(self, product.b, up).starting_at(halves))
        epilogue = StoreAndSave(self, given.entries, store, saved) if self.saves_pre_activations else store
        return Parts(scheduler, a, b, PlainLoop(self, peels=True), epilogue)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Down(_Product):
    name = "moe_down"
    is_sum: bool  # of two products

    def parts(self, given: ExpertGemmArguments) -> Parts:
        product, width = given.product, self.tile_n
        scheduler = RaggedRowTiles.of(self, product, width, self.table(given))
        a, b = Operand.a(self, product.a), Operand.b(self, product.b)
        if self.is_sum:
            depth = ceil_div(scheduler.k, self.tile_k) * self.tile_k
            a, b = a.continued_in(given.second_a, depth), b.continued_in(given.second_b, depth)
            scheduler = dataclasses.replace(scheduler, k=2 * depth)
        store = DeferredStore(self, Elementwise(self, width), self.output(given, width))
        return Parts(scheduler, *self.loaders(given, a, b), PlainLoop(self, peels=True), store)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GateBackward(_Product):
    name = "moe_gate_backward"
    weights_dtype: str

    def parts(self, given: ExpertGemmArguments) -> Parts:
        product, width, n, is_pair = given.product, self.tile_n, given.product.out.columns, given.up_gradient != 0
        epilogue = StoreGradients(
            self,
            entries=given.entries,
            activation=self.activation,
            n=Uint32(n),
            pre_activations=[given.gate, given.up],
            gradients=[given.gate_gradient, ptx.select(is_pair, given.up_gradient, given.gate_gradient + 2 * n)],
            pitch=Uint32(ptx.select(is_pair, n, 2 * n)),
            weights=Vector(self.weights_dtype, given.weights, Uint32(1), Uint32(product.out.rows), None),
            weighted=product.out.address,
            sums=given.sums,
        )
        scheduler = RaggedRowTiles.of(self, product, width, self.table(given))
        a, b = self.loaders(given, Operand.a(self, product.a), Operand.b(self, product.b))
        return Parts(scheduler, a, b, PlainLoop(self, peels=True), epilogue)


class WeightGradient(_Product):
    name = "moe_weight_gradient"

    def parts(self, given: ExpertGemmArguments) -> Parts:
        product, width = given.product, self.tile_n
        scheduler = _BusiestFirst.of(self, product, width, self.table(given), given.order)
        a, b = self.loaders(given, Operand.a(self, product.a), Operand.b(self, product.b))
        store = DeferredStore(self, Elementwise(self, width), self.output(given, width))
        return Parts(scheduler, a, b, PlainLoop(self, peels=True), store)
