"""The epilogues that save the experts' pre-activations, and that give their gradients.

Both work on one strip of 64 rows at a time, and a consumer that defers them has only one. The pre-activations are kept
in the order of the entries, and not of the sorted rows, so that they mean the same however the rows were sorted. In a
layer that runs in passes, an entry's number here is that of its slot.
"""

import dataclasses
from typing import Any, NamedTuple, Self

from cutlass import Int64, Uint32, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import driver, output
from jax_kernels.kernels.gemm.epilogues.elementwise import Terms
from jax_kernels.kernels.gemm.epilogues.store import Store
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, DeferredEpilogue, Tile
from jax_kernels.kernels.gemm.planning.tiling import EPILOGUE_BUFFER_BYTES
from jax_kernels.kernels.gemm.swizzle import swizzled
from jax_kernels.kernels.moe.gradients import ExpertGradients, RowVector
from jax_kernels.kernels.ptx import sm80

_NO_ENTRY = 2**32 - 1  # what a row past its group's end has in place of an entry


class _Prefetched(NamedTuple):
    entries: list[Uint32]  # in lane l, the entry in the warp's row `l % 16` of each strip
    terms: Terms


@dataclasses.dataclass(frozen=True)
class _EntryEpilogue(DeferredEpilogue):
    """A deferred epilogue that needs to know the entry in each of its rows."""

    entries: Int64  # the address of the entry in each sorted row

    def prefetch(self, tile: Tile, row: Uint32) -> _Prefetched:
        rows = [row + ptx.lane() % 16 + 64 * strip for strip in range(self.traits.strips)]
        entries = [
            ptx.load("global.nc", self.entries + Int64(x) * 4, when=x < tile.row_end, otherwise=_NO_ENTRY) for x in rows
        ]
        return _Prefetched(entries, Terms([], [], []))

    def begin_tile(self, tile: Tile, row: Uint32, accumulators: Accumulators, terms: Terms) -> Accumulators:
        """Does the part of the work that needs float32, and gives each strip's values for the rest."""
        return accumulators

    def hold_strip(self, tile: Tile, row: Uint32, entry: Uint32, words: list[Uint32]) -> list[Any]:
        """Gives the values that `piece` needs for one strip, from the rounded values that `begin_tile` gave."""
        raise NotImplementedError

    def hold(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: _Prefetched) -> list[Any]:
        (values,) = self.begin_tile(tile, row, accumulators, prefetched.terms)
        return self.hold_strip(tile, row, prefetched.entries[0], ptx.packed(self.traits.a_dtype, values))

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: _Prefetched) -> None:
        strips = self.begin_tile(tile, row, accumulators, prefetched.terms)
        rounded = [ptx.opaque(ptx.packed(self.traits.a_dtype, values)) for values in strips]
        for strip, (entry, words) in enumerate(zip(prefetched.entries, rounded, strict=True)):
            driver.finish_pieces(self, Uint32(0), self.hold_strip(tile, row + 64 * strip, entry, words))


@dataclasses.dataclass(frozen=True)
class StoreAndSavePreActivations(_EntryEpilogue):
    """Stores the activation, and saves the pre-activations, with their bias, during the next tile's main loop.

    The activation is stored at once, from the float32 accumulators. Each deferred piece saves one epilogue buffer of
    pre-activations, which is 64 columns.
    """

    store: Store
    saved: list[Output]  # the pre-activations of the gate, and of up if there is one

    def on_device(self) -> Self:
        return dataclasses.replace(self, store=self.store.on_device())

    def pieces(self) -> int:
        return self.traits.tile_n // 64

    def prefetch(self, tile: Tile, row: Uint32) -> _Prefetched:
        return super().prefetch(tile, row)._replace(terms=self.store.prefetch(tile, row))

    def begin_tile(self, tile: Tile, row: Uint32, accumulators: Accumulators, terms: Terms) -> Accumulators:
        elementwise = self.store.elementwise
        terms, groups = elementwise.terms_for_tile(tile, terms), range(elementwise.width // 8)
        strips = [
            [elementwise.pre_activations(x, terms, i, group) for group in groups] for i, x in enumerate(accumulators)
        ]
        self.store.output.write(tile, row, lambda strip, group: elementwise.activated(strips[strip][group]))
        return [[x for i in range(len(self.saved)) for group in strip for x in group[i]] for strip in strips]

    def hold_strip(self, tile: Tile, row: Uint32, entry: Uint32, words: list[Uint32]) -> list[Any]:
        return [tile, row, entry, words]

    def _save(self, number: int, held: list[Any]) -> None:
        tile, row, entry, words = held
        buffer = output.warp_buffers(self.traits) + number % self.traits.buffers * EPILOGUE_BUFFER_BYTES
        half, first = divmod(64 * number, self.store.output.width)
        output.wait_for_buffers(self.traits, 0)
        self.saved[half].stage_columns(buffer, words, 64 * number)
        entries = [ptx.shuffle_from(entry, warp_row) for warp_row in output.vector_rows(Uint32(0))]
        output.copy_vectors(self.saved[half], buffer, tile, row, first, entries)

    @cute.jit
    def piece(self, number: Uint32, held: list[Any]) -> list[Any]:
        for piece in range_constexpr(self.pieces()):
            if number == piece:
                self._save(piece, held)
        return held


class _HeldTile(NamedTuple):
    """What a thread keeps of a tile while its pieces are finished."""

    row: Uint32
    column: Uint32
    entry: Uint32  # the entry in the warp's row `lane % 16`
    weight: Uint32  # the bits of that entry's routing weight
    words: list[Uint32]  # the rounded product, without its first 64 columns, which are staged at once


@dataclasses.dataclass(frozen=True)
class StoreExpertGradients(_EntryEpilogue):
    """Stores the gradients of the pre-activations and of the routing weights, and the weighted activation.

    The product is rounded, and passes through the warp's first epilogue buffer, which gives each lane whole vectors of
    a row. A warp's vectors cover 4 rows of 64 columns. Piece i stores each lane's vector i - 2, and starts to fetch the
    pre-activations of its vector i into the second buffer. It fetches with cp.async, because ptxas would wait for an
    ordinary load before it starts the next step.
    """

    gradients: ExpertGradients

    def pieces(self) -> int:
        return self.traits.tile_n // 16 + 2

    def _stage(self, words: list[Uint32], first: int) -> None:
        ptx.sync_warp()
        output.stage_columns(self.traits, output.warp_buffers(self.traits), words, first)
        ptx.sync_warp()

    def hold_strip(self, tile: Tile, row: Uint32, entry: Uint32, words: list[Uint32]) -> list[Any]:
        (weight,) = self.gradients.weights.fetch(Uint32(0), [entry])
        self._stage(words, 0)
        return list(_HeldTile(row, tile.column, entry, weight, words[16:]))

    def _row_vector(self, held: _HeldTile, number: Uint32) -> tuple[Uint32, RowVector]:
        """One of this lane's vectors, and before it its row among the warp's 16."""
        warp_row, column = ptx.lane() // 8 + number % 4 * 4, held.column + number // 4 * 64 + ptx.lane() % 8 * 8
        entry = ptx.shuffle_from(held.entry, warp_row)
        exists = (number < self.traits.tile_n // 16) & (entry != Uint32(_NO_ENTRY)) & (column < self.gradients.n)
        return warp_row, RowVector(held.row + warp_row, column, entry, exists)

    def _fetch_addresses(self, number: Uint32) -> list[Uint32]:
        """The addresses in shared memory at which the pre-activations of one of this lane's vectors arrive."""
        first = output.warp_buffers(self.traits) + EPILOGUE_BUFFER_BYTES + number % 2 * 1024 + ptx.lane() * 16
        return [first] if self.gradients.layout == "ungated" else [first, first + 512]

    def _fetch(self, held: _HeldTile, number: Uint32) -> None:
        _, vector = self._row_vector(held, number)
        for addresses in zip(self._fetch_addresses(number), self.gradients.pre_activations(vector), strict=True):
            sm80.cp_async(*addresses, Uint32(16), vector.exists)
        sm80.cp_async_commit()

    def _store(self, held: _HeldTile, number: Uint32) -> None:
        warp_row, vector = self._row_vector(held, number)
        weight = self.gradients.weights.to_float(ptx.shuffle_from(held.weight, warp_row))
        sm80.cp_async_wait(1)
        staged = swizzled(output.warp_buffers(self.traits), warp_row, ptx.lane() % 8 * 16)
        product, *inputs = (ptx.load_vector("shared", x) for x in (staged, *self._fetch_addresses(number)))
        self.gradients.store(vector, weight, product, inputs)

    @cute.jit
    def piece(self, number: Uint32, held: list[Any]) -> list[Any]:
        held_tile = _HeldTile(*held)
        for section in range_constexpr(len(held_tile.words) // 16):
            if number == 6 + 4 * section:
                self._stage(held_tile.words, 64 * section)
        self._store(held_tile, number - 2)
        self._fetch(held_tile, number)
        return held
