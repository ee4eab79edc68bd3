"""The parts that a GEMM kernel is built from: a scheduler, a loader for each operand, a main loop and an epilogue.
Some kernels also have a helper.

A part is a frozen dataclass. It is built on the host and passed to the kernel, so its fields hold both what it is
compiled for (plain Python values) and what it is launched with (the DSL's values). The kernel calls `on_device` once,
in every thread, and works with the part that this returns. Only the scheduler's may touch global memory, since the
others run before the kernel has waited for the one that it follows (overlap.py).
"""

import dataclasses
from typing import Any, NamedTuple, Self

from cutlass import Float32, Uint32
from cutlass.base_dsl.utils.mlir_value_tree import extract_mlir_values, new_from_mlir_values

from jax_kernels.kernels.gemm.planning.tiling import GemmTraits

# A thread's accumulators: a list for each strip of 64 rows. In each strip, a thread holds two of its warp's 16 rows:
# row `lane // 4`, and the one 8 below it. Entries 4j and 4j + 1 are columns 8j + 2 * (lane % 4) and the next in the
# first row, and entries 4j + 2 and 4j + 3 are the same columns in the second. In a swapped tiling, these rows
# are the result's columns, and these columns its rows.
Accumulators = list[list[Float32]]


class Tile(NamedTuple):
    """What one block computes at a time."""

    batch: Uint32  # of the result
    a_batch: Uint32
    b_batch: Uint32
    row: Uint32
    row_end: Uint32  # Rows from this one on must not be written.
    column: Uint32  # of the result
    first_k: Uint32
    k_end: Uint32
    steps: Uint32  # along K, of one stage each


class PipelineState(NamedTuple):
    """A place in the ring of stages. The parity flips on each lap."""

    stage: Uint32
    phase: Uint32


class LoopResult(NamedTuple):
    accumulators: Accumulators
    state: PipelineState
    observed: list[Any]  # whatever else the main loop gathered from the stages


@dataclasses.dataclass(frozen=True)
class Traced:
    """A dataclass that the DSL can pass to a kernel and carry through a loop."""

    def __extract_mlir_values__(self) -> list[Any]:
        return extract_mlir_values(list(vars(self).values()))

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        fields = new_from_mlir_values(list(vars(self).values()), values)
        return type(self)(**dict(zip(vars(self), fields, strict=True)))


@dataclasses.dataclass(frozen=True)
class Part(Traced):
    traits: GemmTraits

    def on_device(self) -> Self:
        return self


class Scheduler(Part):
    """Numbers the tiles. Of c clusters, cluster i takes the tiles i, i + c, i + 2c and so on."""

    def clusters(self, resident: Uint32) -> Uint32:
        """On the host: how many clusters to launch, if `resident` fit on the GPU at once."""
        raise NotImplementedError

    def count(self) -> Uint32:
        raise NotImplementedError

    def tile(self, number: Uint32) -> Tile:
        """This block's part of one of its cluster's tiles."""
        raise NotImplementedError


class Loader(Part):
    """Fills one operand's share of each stage. One thread calls it, or for a gathered one a whole warpgroup."""

    def size(self) -> Uint32 | int:
        """The bytes that arrive in a stage."""
        raise NotImplementedError

    def locate(self, tile: Tile) -> list[Any]:
        """Whatever `load` needs for a tile's first step."""
        raise NotImplementedError

    def advance(self, tile: Tile, located: list[Any], k: Uint32) -> list[Any]:
        """The same for the step that begins at `k`. It is asked a step early, which hides any load's latency."""
        return located

    def load(self, tile: Tile, located: list[Any], k: Uint32, to: Uint32, barrier: Uint32) -> None:
        """Starts to copy the step that begins at `k` to shared memory. The barrier counts its bytes as they arrive."""
        raise NotImplementedError


class Helper(Part):
    """Adds to each stage what TMA cannot bring. The producer's last three warps call it."""

    def supply(self, tile: Tile, state: PipelineState) -> PipelineState:
        """Each thread arrives at the `full` barrier of each of the tile's stages."""
        raise NotImplementedError


class MainLoop(Part):
    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        """One warpgroup's accumulators for a tile, from the next stages, each of which it releases."""
        raise NotImplementedError


class Epilogue(Part):
    """In its methods, `row` is the first of the calling warp's rows."""

    def prefetch(self, tile: Tile, row: Uint32) -> Any:
        """Starts the epilogue's own loads ahead of the main loop, which hides their latency."""
        raise NotImplementedError

    def prepare(self, tile: Tile, prefetched: Any, observed: list[Any], done: Uint32) -> Any:
        """What `finish` gets as `prefetched`. `done` counts this warpgroup's earlier tiles.

        All warps that share the tile call it, even those that have no rows to finish, so it may use a barrier.
        """
        return prefetched

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Any) -> None:
        raise NotImplementedError


class DeferredEpilogue(Epilogue):
    """Finishes a tile in pieces, which are spread over the next tile's steps, while the tensor cores are at work.

    All blocks end their tiles at about the same time, so this also spreads their traffic out. It holds the rounded
    results in registers beside the next accumulators, in a list of fixed length.
    """

    def pieces(self) -> int:
        raise NotImplementedError

    def hold(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Any) -> list[Any]:
        raise NotImplementedError

    def piece(self, number: Uint32, held: list[Any]) -> list[Any]:
        """It gives what the later pieces need."""
        raise NotImplementedError


class Parts(NamedTuple):
    scheduler: Scheduler
    a: Loader
    b: Loader
    main_loop: MainLoop
    epilogue: Epilogue
    helper: Helper | None = None
