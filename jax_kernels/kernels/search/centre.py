"""Moves an L2 search's origin into the midst of the rows, where they lie far from it.

The filter's error grows with the vectors' lengths (exact.py), and distances do not depend on the origin. So a kernel of
one block looks at nine rows. Each entry of the centre is the median of the medians of three, which a few stray rows do
not move. If the centre is long beside their spread, the first pass's consumers subtract it from both tiles of each
stage, in place, before they multiply them. Otherwise the centre is zero, and they skip that.

Any finite centre gives right results. This choice affects only the time.
"""

import dataclasses
import functools
import math
from typing import Any, Self

from cutlass import Boolean, Float32, Int64, Uint32, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.gemm import arch, named_barriers, pipeline
from jax_kernels.kernels.gemm.loops.plain import Observer, uninitialized
from jax_kernels.kernels.gemm.parts import LoopResult, MainLoop, PipelineState, Tile
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled_rows
from jax_kernels.kernels.search.columns import RowNormLoop, thread_in_tile
from jax_kernels.kernels.search.planning.arguments import CENTRE_OFFSET

_THREADS = 512
# The centre is found from this many rows, which are evenly spaced. `_median` needs a power of three.
_SAMPLES = 9
# The centre is used if its squared norm is this many times the sum of the entries' median squared deviations. For
# normal rows that is about 16 times their variance, beyond which the filter leaves several times as many rows.
_FAR = 48
# A thread loads this many vectors of a stage before it stores any.
_LOADS_IN_FLIGHT = 4


def _median(values: list[Float32]) -> Float32:
    """The median of three values, or the median of the medians of each three. A NaN counts as one of the others."""
    if len(values) > 3:
        return _median([_median(values[i : i + 3]) for i in range(0, len(values), 3)])
    a, b, c = values
    return ptx.float_maximum(ptx.float_minimum(a, b), ptx.float_minimum(ptx.float_maximum(a, b), c))


def _write_entry(database: Matrix, pitch: Int64, entries: Int64, column: Uint32) -> Float32:
    """Writes one entry of the centre, and gives its square less `_FAR` times its median squared deviation."""
    rows = [(database.rows - 1) * i // (_SAMPLES - 1) for i in range(_SAMPLES)]
    load = functools.partial(ptx.load, "global.nc", value_type=Float32, when=column < Uint32(database.columns))
    samples = [load(database.address + (row * pitch + Int64(column)) * 4) for row in rows]
    entry = _median(samples)
    entry = ptx.select(ptx.magnitude(entry) < math.inf, entry, 0.0)
    ptx.store("global", entries + Int64(column) * 4, entry)
    return entry * entry - _FAR * _median([(x - entry) * (x - entry) for x in samples])


def _block_sum(value: Float32) -> Float32:
    ptx.store(
        "shared", ptx.shared_base() + ptx.warp() * 4, ptx.reduce_lanes(Float32.__add__, value), when=ptx.lane() == 0
    )
    ptx.sync_block()
    of_warp = ptx.load("shared", ptx.shared_base() + ptx.lane() * 4, Float32, when=ptx.lane() < _THREADS // 32)
    return ptx.reduce_lanes(Float32.__add__, of_warp)


@dataclasses.dataclass(frozen=True)
class FindCentre:
    """The kernel that writes the centre, or zeros if it is not worth subtracting, after a flag that says which."""

    @cute.kernel
    def kernel(self, database: Matrix, pitch: Int64, centre: Int64) -> None:
        dependent_launch.wait_for_previous(leads=True)
        entries, step = centre + CENTRE_OFFSET * 4, ROW_BYTES // 4
        column, end, excess = ptx.thread(), ptx.ceil_div(Uint32(database.columns), step) * step, Float32(0)
        while column < end:
            excess += _write_entry(database, pitch, entries, column)
            column += _THREADS
        column, is_used = ptx.thread(), _block_sum(excess) > 0.0
        ptx.store_vector("global", centre, [Uint32(is_used)] * CENTRE_OFFSET, when=ptx.thread() == 0)
        while (column < end) & ~is_used:
            ptx.store("global", entries + Int64(column) * 4, Float32(0))
            column += _THREADS

    def launch(self, stream: Any, database: Matrix, pitch: Int64, centre: Int64) -> None:
        ptx.name_kernel(self.kernel, "search_centre")
        self.kernel(database, pitch, centre).launch(grid=(1, 1, 1), block=(_THREADS, 1, 1), smem=128, stream=stream)


def _subtract(traits: GemmTraits, entries: Int64, stage: Uint32) -> None:
    """Subtracts a step's entries of the centre from a stage. Its two tiles lie together, like the rows of one."""
    threads, per_row, rows = 128 * traits.tile_consumers, traits.step_bytes // 16, traits.tile_m + traits.tile_n
    row, offset = thread_in_tile(traits) // per_row, thread_in_tile(traits) % per_row * 16
    first = swizzled_rows(pipeline.a_tile(traits, stage), traits.step_bytes, row, offset)
    row_offsets = range(0, rows, threads // per_row)
    centre = ptx.load_vector("global", entries + Int64(offset), Float32)
    for start in range(0, len(row_offsets), _LOADS_IN_FLIGHT):
        places = [
            (first + below * traits.step_bytes, None if below + row_offsets.step <= rows else row < rows - below)
            for below in row_offsets[start : start + _LOADS_IN_FLIGHT]
        ]
        vectors = [ptx.load_vector("shared", address, Float32, when=when) for address, when in places]
        for (address, when), vector in zip(places, vectors, strict=True):
            ptx.store_vector("shared", address, [x - c for x, c in zip(vector, centre, strict=True)], when=when)
    arch.hardware(traits).sync.fence_shared()
    barrier = named_barriers.STAGE_REWRITTEN + pipeline.consumer_warp() // (4 * traits.tile_consumers)
    ptx.asm(f"bar.sync $0, {threads};", [], barrier)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SubtractingLoop(RowNormLoop):
    """A main loop that subtracts the centre from each stage, and then multiplies it and sums its rows' squares.

    From step to step it carries one value after `RowNormLoop`'s, which is the step's offset in the centre's array.
    """

    centre: Int64

    def observer(self, tile: Tile) -> tuple[list[Any], Observer]:
        first, observe = super().observer(tile)
        return [*first, Uint32(CENTRE_OFFSET * 4)], lambda observed, stage: [*observe(observed, stage), observed[-1]]

    def rewriter(self) -> Observer:
        def subtract(observed: list[Any], stage: Uint32) -> list[Any]:
            _subtract(self.traits, self.centre + Int64(observed[-1]), stage)
            return [*observed[:-1], observed[-1] + self.traits.step_bytes]

        return subtract

    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        accumulators, state, (*norms, _offset) = super().multiply(state, tile, consumer)
        return LoopResult(accumulators, state, norms)


def _multiply(loop: MainLoop, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
    """Hides a method call, which the compiler would take for a change to `loop` if it stood in a branch."""
    return loop.multiply(state, tile, consumer)


@cute.jit
def _multiply_either(
    subtracts: Boolean, subtracting: MainLoop, plain: MainLoop, start: LoopResult, tile: Tile, consumer: Uint32
) -> LoopResult:
    result = start
    if subtracts:
        result = _multiply(subtracting, start.state, tile, consumer)
    else:
        result = _multiply(plain, start.state, tile, consumer)
    return result


@dataclasses.dataclass(frozen=True)
class CentringLoop(MainLoop):
    """Takes one of two loops for a tile, since a branch in each step would slow the rows that need no centre."""

    plain: RowNormLoop
    centre: Int64
    is_used: Uint32 | None = None  # the centre's flag, which `on_device` loads

    def on_device(self) -> Self:
        return dataclasses.replace(self, is_used=ptx.load("global", self.centre))

    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        subtracting = _SubtractingLoop(**vars(self.plain), centre=self.centre)
        start = LoopResult(uninitialized(self.traits), state, self.plain.observer(tile)[0])
        return _multiply_either(self.is_used != 0, subtracting, self.plain, start, tile, consumer)
