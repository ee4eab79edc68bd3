"""The epilogues that save the pre-activations, and that give their gradients. A consumer has one strip here.

The pre-activations are kept in the order of the entries, so that they mean the same however the rows were sorted.
"""

import dataclasses
from typing import Any, NamedTuple, Self

from cutlass import Boolean, Float32, Int64, Uint32, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import output
from jax_kernels.kernels.gemm.epilogues.activations import WITH_SLOPES
from jax_kernels.kernels.gemm.epilogues.elementwise import Terms, Vector
from jax_kernels.kernels.gemm.epilogues.store import Store
from jax_kernels.kernels.gemm.output import Output
from jax_kernels.kernels.gemm.parts import Accumulators, DeferredEpilogue, Tile
from jax_kernels.kernels.gemm.planning.tiling import BUFFERS_PER_WARP, EPILOGUE_BUFFER_BYTES
from jax_kernels.kernels.gemm.swizzle import swizzled
from jax_kernels.kernels.moe.planning.arguments import SUMMED_COLUMNS
from jax_kernels.kernels.ptx import ceil_div, sm80


@dataclasses.dataclass(frozen=True)
class _ByEntry(DeferredEpilogue):
    entries: Int64

    def prefetch(self, tile: Tile, row: Uint32) -> Uint32:
        """Lane l gets the entry in the warp's row l."""
        own = row + ptx.lane() % 16
        return ptx.load("global.nc", self.entries + Int64(own) * 4, when=own < tile.row_end)


@dataclasses.dataclass(frozen=True)
class StoreAndSave(_ByEntry):
    """The gated activation is stored at once, from the float32 accumulators. A piece is a slab of pre-activations."""

    store: Store
    saved: list[Output]  # the gate and up

    def on_device(self) -> Self:
        return dataclasses.replace(self, store=self.store.on_device())

    def pieces(self) -> int:
        return self.traits.tile_n // 64

    def hold(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Uint32) -> list[Any]:
        self.store.finish(tile, row, accumulators, Terms([], [], []))
        return [tile, row, prefetched, ptx.packed(self.traits.a_dtype, accumulators[0])]

    def _save(self, number: int, held: list[Any]) -> None:
        tile, row, entry, words = held
        buffer = output.warp_buffers(self.traits) + number % BUFFERS_PER_WARP * EPILOGUE_BUFFER_BYTES
        half, first = divmod(64 * number, self.traits.tile_n // 2)
        output.wait_for_buffers(self.traits, 0)
        output.stage_columns(self.traits, buffer, words, 64 * number)
        entries = [ptx.shuffle_from(entry, own) for own in output.vector_rows(Uint32(0))]
        output.copy_vectors(self.saved[half], buffer, tile, row, first, entries)

    @cute.jit
    def piece(self, number: Uint32, held: list[Any]) -> list[Any]:
        for buffer in range_constexpr(self.pieces()):
            if number == buffer:
                self._save(buffer, held)
        return held


class _Held(NamedTuple):
    row: Uint32
    row_end: Uint32
    column: Uint32
    entry: Uint32
    weight: Uint32  # that entry's, as its bits
    words: list[Uint32]  # the rounded product, past its first 64 columns


class _Run(NamedTuple):
    """Eight neighbouring numbers in a row, which one lane works on. A warp's run is 4 rows of 64 columns."""

    line: Uint32  # among the warp's rows
    column: Uint32
    entry: Uint32
    exists: Boolean


@dataclasses.dataclass(frozen=True)
class StoreGradients(_ByEntry):
    """The product is the gradient of the gated activation, but for the entry's weight.

    So its dot product with that activation is the weight's gradient, and the experts' results need not be kept.

    The product is rounded, and passes through the warp's first slab, which gives each lane whole vectors of a row.
    Piece i stores run i - 2, and starts to fetch the pre-activations of run i into the second slab. That is by
    cp.async, because ptxas would wait for an ordinary load before it starts the next step.
    """

    activation: str | None
    n: Uint32
    pre_activations: list[Int64]
    gradients: list[Int64]  # of those
    pitch: Uint32  # the numbers in a row of the gradients
    weights: Vector
    weighted: Int64  # the address of the gated activation times its weight, for the gradient of the second matrices
    sums: Int64

    def pieces(self) -> int:
        return self.traits.tile_n // 16 + 2

    def _stage(self, words: list[Uint32], first: int) -> None:
        ptx.sync_warp()
        output.stage_columns(self.traits, output.warp_buffers(self.traits), words, first)
        ptx.sync_warp()

    def hold(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Uint32) -> list[Any]:
        (weight,), words = (
            self.weights.fetch(Uint32(0), [prefetched]),
            ptx.packed(self.traits.a_dtype, accumulators[0]),
        )
        self._stage(words, 0)
        return list(_Held(row, tile.row_end, tile.column, prefetched, weight, words[16:]))

    def _run(self, held: _Held, number: Uint32) -> _Run:
        line, column = ptx.lane() // 8 + number % 4 * 4, held.column + number // 4 * 64 + ptx.lane() % 8 * 8
        exists = (number < self.traits.tile_n // 16) & (held.row + line < held.row_end) & (column < self.n)
        return _Run(line, column, ptx.shuffle_from(held.entry, line), exists)

    def _fetched(self, number: Uint32) -> list[Uint32]:
        """Where this lane's gate and up arrive."""
        return [
            output.warp_buffers(self.traits) + EPILOGUE_BUFFER_BYTES + number % 2 * 1024 + ptx.lane() * 16 + half
            for half in (0, 512)
        ]

    def _fetch(self, held: _Held, number: Uint32) -> None:
        run = self._run(held, number)
        offset = (Int64(run.entry) * Int64(self.n) + Int64(run.column)) * 2
        for to, array in zip(self._fetched(number), self.pre_activations, strict=True):
            sm80.cp_async(to, array + offset, Uint32(16), run.exists)
        sm80.cp_async_commit()

    def _store(self, held: _Held, number: Uint32) -> None:
        run, dtype, dot, results = self._run(held, number), self.traits.a_dtype, Float32(0), []
        weight = self.weights.to_float(ptx.shuffle_from(held.weight, run.line))
        sm80.cp_async_wait(1)
        places = (
            swizzled(output.warp_buffers(self.traits), run.line, ptx.lane() % 8 * 16),
            *self._fetched(number),
        )
        for g, gate, up in zip(*(ptx.unpacked(dtype, ptx.load_vector("shared", x)) for x in places), strict=True):
            value, times_slope = WITH_SLOPES[self.activation](gate, g * weight * up)
            dot = ptx.fma(g, value * up, dot)
            results.append((times_slope, g * weight * value, value * up * weight))
        arrays = *((address, self.pitch) for address in self.gradients), (self.weighted, self.n)
        for (address, pitch), values in zip(arrays, zip(*results, strict=True), strict=True):
            address += (Int64(held.row + run.line) * Int64(pitch) + Int64(run.column)) * 2
            ptx.store_vector("global.cs", address, ptx.packed(dtype, list(values)), when=run.exists)
        dot = ptx.select(run.exists, dot, 0.0)
        for distance in (1, 2, 4):
            dot += ptx.shuffle_xor(dot, distance)
        place = Int64(run.entry) * Int64(ceil_div(self.n, SUMMED_COLUMNS)) + Int64(run.column // SUMMED_COLUMNS)
        ptx.store("global", self.sums + place * 4, dot, when=run.exists & (ptx.lane() % 8 == 0))

    @cute.jit
    def piece(self, number: Uint32, held: list[Any]) -> list[Any]:
        own = _Held(*held)
        for buffer in range_constexpr(len(own.words) // 16):
            if number == 6 + 4 * buffer:
                self._stage(own.words, 64 * buffer)
        self._store(own, number - 2)
        self._fetch(own, number)
        return held
