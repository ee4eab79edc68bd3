"""Stream-K, by which all blocks end together where the tiles would leave some of them idle in the last wave.

All but the last two waves are whole tiles. The steps of the other tiles are dealt out in equal ranges, one for each
block. A range is at least as long as a tile, so a tile is shared by at most two blocks, which are neighbours. A block
takes its range from the back. So it first sums the start of a tile, and hands that to the next block through scratch.
Last it sums the end of a tile, and adds the start that the block before it has long since handed over. Where a tile is
cut follows from the sizes alone, so sums are formed in the same order on every run.

Scratch arrives uninitialised, so the flag that marks a warp's sums is a number of 64 bits that no arithmetic gives. The
warp that reads the sums clears it.
"""

import dataclasses
from typing import Any, NamedTuple, Self

from cutlass import Float32, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Accumulators, Epilogue, Tile
from jax_kernels.kernels.gemm.schedulers.dense import DisjointTiles
from jax_kernels.kernels.ptx import ceil_div

_READY = 0x7FB5_9C3E_7FA1_D2C7  # two signalling NaNs


class _Range(NamedTuple):
    """A block's work."""

    whole_tiles: Uint32
    first: Uint32  # the first of its steps, which are counted over the tiles that are not whole
    end: Uint32


class StreamKTiles(DisjointTiles):
    """Schedules the whole tiles as usual, and then the pieces of a block's range. No cluster may share tiles."""

    def _steps(self) -> Uint32:
        return ceil_div(self.k, self.traits.tile_k)

    def _range(self) -> _Range:
        tiles, blocks = super().count(), ptx.blocks()
        whole_tiles = tiles // blocks - 1
        steps = (tiles - whole_tiles * blocks) * self._steps()
        first, end = (steps // blocks * x + ptx.smaller(x, steps % blocks) for x in (ptx.block(), ptx.block() + 1))
        return _Range(whole_tiles, first, end)

    def clusters(self, resident: Uint32) -> Uint32:
        return ptx.smaller(super().count(), resident)

    def count(self) -> Uint32:
        """Gives a bound on this block's own numbers, which is all that the kernel needs."""
        whole_tiles, first, end = self._range()
        return (whole_tiles + (end - 1) // self._steps() - first // self._steps() + 1) * ptx.blocks()

    def tile(self, number: Uint32) -> Tile:
        (whole_tiles, first, end), steps, wave = self._range(), self._steps(), number // ptx.blocks()
        is_whole, shared = wave < whole_tiles, (end - 1) // steps - (wave - whole_tiles)
        start = ptx.select(is_whole, 0, ptx.larger(first, shared * steps) - shared * steps)
        stop = ptx.select(is_whole, steps, ptx.smaller(end - shared * steps, steps))
        tile = super().tile(ptx.select(is_whole, number, whole_tiles * ptx.blocks() + shared))
        return tile._replace(first_k=start * self.traits.tile_k, steps=stop - start)


@dataclasses.dataclass(frozen=True)
class StreamKEpilogue(Epilogue):
    """Hands over the sums of a tile's start, or else adds any such sums and runs another epilogue."""

    inner: Epilogue
    scratch: Int64

    def on_device(self) -> Self:
        return dataclasses.replace(self, inner=self.inner.on_device())

    def prefetch(self, tile: Tile, row: Uint32) -> Any:
        return self.inner.prefetch(tile, row)

    @cute.jit
    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Any) -> None:
        if tile.first_k + tile.steps * self.traits.tile_k < tile.k_end:
            _hand_over(self, accumulators)
        else:
            if tile.first_k > 0:
                accumulators = _with_handed_over(self, accumulators)
            _finish(self.inner, tile, row, accumulators, prefetched)


def _finish(epilogue: Epilogue, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Any) -> None:
    """Hides a method call, which the compiler would take for a change to `epilogue` if it stood in a branch."""
    epilogue.finish(tile, row, accumulators, prefetched)


def _addresses(epilogue: StreamKEpilogue, block: Uint32) -> tuple[Int64, Int64]:
    """The addresses of this lane's first sums from a block, and of its warp's flag."""
    traits = epilogue.traits
    start = epilogue.scratch + Int64(block * (4 * traits.consumers) + pipeline.consumer_warp()) * traits.stream_k_bytes
    return start + Int64(ptx.lane() * 16), start + traits.warp_accumulator_bytes


def _hand_over(epilogue: StreamKEpilogue, accumulators: Accumulators) -> None:
    (address, flag), sums = _addresses(epilogue, ptx.block()), [x for strip in accumulators for x in strip]
    for first in range(0, len(sums), 4):
        ptx.store_vector("global.cg", address + 128 * first, sums[first : first + 4])
    ptx.sync_warp()
    ptx.store("release.gpu.global", flag, Uint64(_READY), when=ptx.lane() == 0)


def _with_handed_over(epilogue: StreamKEpilogue, accumulators: Accumulators) -> Accumulators:
    (address, flag), size = _addresses(epilogue, ptx.block() - 1), epilogue.traits.accumulators
    poll = "ld.acquire.gpu.global.b64 seen, [$0]; setp.ne.u64 waits, seen, $1; @waits bra AGAIN;"
    ptx.asm(f"{{ .reg .b64 seen; .reg .pred waits; AGAIN: {poll} }}", [], flag, Uint64(_READY))
    ptx.sync_warp()
    ptx.store("global", flag, Uint64(0), when=ptx.lane() == 0)
    added = []
    for number, strip in enumerate(accumulators):
        firsts = range(number * size, (number + 1) * size, 4)
        earlier = [x for first in firsts for x in ptx.load_vector("global.cg", address + 128 * first, Float32)]
        added.append([x + y for x, y in zip(earlier, strip, strict=True)])
    return added
