"""The entry points for a layer of quantised experts that trains, or that has so few tokens that it is not sorted.

They are the quantised product (entries.py) with the layer's own epilogues or its own scheduler. The matrices are
frozen, so the backward pass writes nothing for their gradients.
"""

import dataclasses
import functools
from typing import Any, ClassVar

from cutlass import Float32, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver
from jax_kernels.kernels.gemm.epilogues.elementwise import Terms
from jax_kernels.kernels.gemm.epilogues.transposed import RowVectors, StoreTransposed
from jax_kernels.kernels.gemm.operands import FirstRow
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.moe.few_tokens import ChosenExpertTiles, Handover
from jax_kernels.kernels.moe.gradients import ExpertGradients, RowVector, pre_activation_addresses
from jax_kernels.kernels.quantized.entries import QuantizedGemm
from jax_kernels.kernels.quantized.planning.arguments import FewTokensArguments, QuantizedTrainingArguments


def _load_slots(slots: Int64, vectors: RowVectors) -> list[Uint32]:
    """The slot in each of a thread's rows."""
    return [ptx.load("global.nc", slots + Int64(vectors.row + x) * 4, when=vectors.has_row(x)) for x in vectors.offsets]


@dataclasses.dataclass(frozen=True)
class _StoreAndSave(Epilogue):
    """Stores the activation in the order of the rows, and saves the pre-activations in that of the slots."""

    store: StoreTransposed
    slots: Int64  # the address of the slot in each row
    saved: list[Int64]  # the addresses of the pre-activations

    def prefetch(self, tile: Tile, row: Uint32) -> Terms:
        return self.store.prefetch(tile, row)

    def _input(self, accumulators: Accumulators, terms: Terms, strip: int, number: int, group: int) -> list[Float32]:
        return self.store.pre_activations(accumulators, terms, strip, group)[number]

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Terms) -> None:
        out, terms = self.store.out, self.store.elementwise.terms_for_tile(tile, prefetched)
        slots = _load_slots(self.slots, RowVectors(self.traits, tile, 0, out.n))
        for strip in range(self.store.result_strips):
            self.store.write_strip(tile, accumulators, terms, strip)
            vectors = RowVectors(self.traits, tile, strip, out.n)
            for number, array in enumerate(self.saved):
                saved = dataclasses.replace(out, address=array)
                values = functools.partial(self._input, accumulators, terms, strip, number)
                for slot, (offset, words) in zip(slots, vectors.of(out.dtype, values), strict=True):
                    address = saved.address_of(Uint32(0), slot, vectors.column)
                    ptx.store_vector("global.cs", address, words, when=vectors.exists(offset))


def _group(accumulators: list[Float32], group: int) -> list[Float32]:
    return accumulators[4 * group :][:4]


@dataclasses.dataclass(frozen=True)
class _StoreGradients(Epilogue):
    """Stores the gradients of the pre-activations and of the routing weights (moe/gradients.py).

    The whole product is rounded and transposed first. That frees the registers to load a strip's pre-activations at
    once.
    """

    gradients: ExpertGradients

    def prefetch(self, tile: Tile, row: Uint32) -> list[Uint32]:
        return _load_slots(self.gradients.arrays.slots, RowVectors(self.traits, tile, 0, self.gradients.n))

    def _fetch(self, strip: RowVectors, slots: list[Uint32]) -> list[tuple[RowVector, list[list[Uint32]]]]:
        """This thread's vectors in a strip, each with its pre-activations."""
        vectors = [
            RowVector(strip.row + offset, strip.column, slot, strip.exists(offset))
            for offset, slot in zip(strip.offsets, slots, strict=True)
        ]
        return [
            (x, [ptx.load_vector("global.nc", array, when=x.exists) for array in self.gradients.pre_activations(x)])
            for x in vectors
        ]

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: list[Uint32]) -> None:
        gradients, weights = self.gradients, self.gradients.weights.fetch(Uint32(0), prefetched)
        strips = [RowVectors(self.traits, tile, i, gradients.n) for i in range(self.traits.strips)]
        fetched, products = self._fetch(strips[0], prefetched), []
        for strip, sums in zip(strips, accumulators, strict=True):
            products.append([words for _, words in strip.of(gradients.dtype, functools.partial(_group, sums))])
        for number, product in enumerate(products, 1):
            current, fetched = fetched, self._fetch(strips[number], prefetched) if number < len(strips) else []
            for (vector, inputs), words, weight in zip(current, product, weights, strict=True):
                gradients.store(vector, gradients.weights.to_float(weight), words, inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainingGemm(QuantizedGemm):
    name: ClassVar[str]  # the kernel's name in profiles

    def training_epilogue(self, args: QuantizedTrainingArguments) -> Epilogue:
        raise NotImplementedError

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(QuantizedTrainingArguments, arguments)
        parts = self.quantized_parts(args.gemm, self.scheduler(stream, args.gemm), self.training_epilogue(args))
        driver.launch(f"{self.name}_{self.b_dtype}", stream, args.gemm.ragged.product.resident_clusters, parts)


class SavingUpProjection(_TrainingGemm):
    name = "moe_quantized_saving_up"

    def training_epilogue(self, args: QuantizedTrainingArguments) -> Epilogue:
        store = self.storing_epilogue(args.gemm)
        assert isinstance(store, StoreTransposed)
        saved = pre_activation_addresses(args.training, "halves" if self.gated else "ungated")
        return _StoreAndSave(self, store, args.training.slots, saved)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GateBackward(_TrainingGemm):
    name = "moe_quantized_gate_backward"
    layout: str  # that of the gradients
    weights_dtype: str

    def training_epilogue(self, args: QuantizedTrainingArguments) -> Epilogue:
        out, kinds = args.gemm.ragged.product.out, (self.out_dtype, self.function, self.layout, self.weights_dtype)
        return _StoreGradients(
            self, ExpertGradients(*kinds, args.training, Uint32(out.rows), Uint32(out.columns), None)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FewTokensGemm(QuantizedGemm):
    """Either product of a layer that is not sorted (moe/few_tokens.py)."""

    index_bits: int  # the width of the integers that name the experts
    is_first: bool

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(FewTokensArguments, arguments)
        product, sizes = args.gemm.ragged.product, (Uint32(args.tokens), Uint32(args.gemm.experts_per_token))
        handover = Handover(args.rows, args.next_b, args.next_matrix_bytes) if const_expr(self.is_first) else None
        scheduler = ChosenExpertTiles.of(self, product, self.width, self.index_bits, args.experts, *sizes, handover)
        origins = FirstRow() if const_expr(self.is_first) else None
        parts = self.quantized_parts(args.gemm, scheduler, self.storing_epilogue(args.gemm), origins)
        name = f"moe_quantized_few_tokens_{self.b_dtype}"
        driver.launch(name, stream, product.resident_clusters, parts, follows=not self.is_first, leads=True)
