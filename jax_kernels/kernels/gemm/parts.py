"""The parts that a GEMM kernel is built from: a scheduler, a loader for each operand, a main loop and an epilogue.
Some kernels also have a helper.

A part is a frozen dataclass. It is built on the host and passed to the kernel, so its fields hold both what it is
compiled for (plain Python values) and what it is launched with (the DSL's values). The kernel calls `on_device` once,
in every thread, and works with the part that this returns. Only the scheduler's `on_device` may touch global memory,
since the others run before the kernel has waited for the one that it follows (kernels/dependent_launch.py).
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

from cutlass import Float32, Uint32

from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.traced import Traced

# A thread's accumulators: a list for each strip of 64 rows. A warp owns 16 rows of each strip, and all of the tile's
# columns. A thread holds two of those rows: row `lane // 4`, and the one 8 below it. Entries 4j and 4j + 1 are columns
# 8j + 2 * (lane % 4) and the next in the first row, and entries 4j + 2 and 4j + 3 are the same columns in the second.
# In a swapped tiling, these rows are the result's columns, and these columns its rows.
Accumulators = list[list[Float32]]


class Tile(NamedTuple):
    """The part of the result that one block computes at a time, and the range of K that it sums over."""

    batch: Uint32  # the result's index in its batch
    a_batch: Uint32  # the index of the matrix of `a` in its batch
    b_batch: Uint32  # the index of the matrix of `b` in its batch
    row: Uint32  # the first row of the result
    row_end: Uint32  # Rows from this one on must not be written.
    column: Uint32  # the first column of the result
    first_k: Uint32
    k_end: Uint32
    steps: Uint32  # the number of steps along K, each of which fills one stage


class PipelineState(NamedTuple):
    """A position in the ring of stages. The phase flips each time that the position wraps round."""

    stage: Uint32
    phase: Uint32


class LoopResult(NamedTuple):
    """What a main loop gives for one tile."""

    accumulators: Accumulators
    state: PipelineState  # the position after the tile's last stage
    observed: list[Any]  # whatever else the main loop gathered from the stages


@dataclasses.dataclass(frozen=True)
class Part(Traced):
    traits: GemmTraits

    def on_device(self) -> Self:
        return self


class Scheduler(Part):
    """Numbers the tiles. Of c clusters, cluster i takes the tiles i, i + c, i + 2c and so on."""

    # Whether only the producer computes each tile, because that is slow, and passes it to the consumers in shared
    # memory along with the tile's first stage.
    announces_tiles: ClassVar[bool] = False

    def clusters(self, resident: Uint32) -> Uint32:
        """On the host: gives how many clusters to launch, if `resident` fit on the GPU at once."""
        raise NotImplementedError

    def count(self) -> Uint32:
        """Gives the number of tiles for all clusters together."""
        raise NotImplementedError

    def tile(self, number: Uint32) -> Tile:
        """Gives this block's part of one of its cluster's tiles."""
        raise NotImplementedError

    def finish(self) -> None:
        """The producer calls this once it has started its last copies."""


class Loader(Part):
    """Fills one operand's tile in each stage. An architecture makes one from an `Operand` (operands.py)."""

    # Whether `traits.loader_threads` threads call it, and each arrives at the stage's barrier. Otherwise one does.
    is_cooperative: ClassVar[bool] = False
    arrivals: ClassVar[int] = 1  # how often each thread of a cooperative loader arrives in a step

    def feeds_helper(self) -> bool:
        """Whether its copies go to the helper, whose barrier then counts them in place of the stage's."""
        return False

    def first_history(self) -> list[Uint32]:
        """Gives the values that this loader carries from tile to tile, as they are before the first."""
        return []

    def locate(self, tile: Tile, history: list[Uint32]) -> list[Any]:
        """Gives the values that `load` needs for a tile's first step."""
        raise NotImplementedError

    def advance(self, tile: Tile, located: list[Any], k: Uint32) -> list[Any]:
        """Gives the values that `load` needs for the step that begins at `k`.

        It is called a step early, to hide the latency of any loads that it makes.
        """
        return located

    def counted_bytes(self, located: list[Any]) -> Uint32 | int:
        """Gives how many bytes of a step the stage's `full` barrier must wait for."""
        raise NotImplementedError

    def load(self, tile: Tile, located: list[Any], k: Uint32, stage: Uint32) -> None:
        """Starts to copy the step that begins at `k` into a stage."""
        raise NotImplementedError

    def next_history(self, tile: Tile, located: list[Any]) -> list[Uint32]:
        """Gives the values that this loader carries to the next tile, after a tile's last step."""
        return []

    def finish(self) -> None:
        """Waits for any copies that must end before the thread does."""


class Helper(Part):
    """Adds to each stage what no loader can copy as it is. The producer's last three warps call it."""

    def supply(self, tile: Tile, state: PipelineState) -> PipelineState:
        """Fills in a tile's stages. Each thread must arrive at the `full` barrier of each."""
        raise NotImplementedError


class MainLoop(Part):
    def multiply(self, state: PipelineState, tile: Tile, consumer: Uint32) -> LoopResult:
        """Sums one warpgroup's accumulators for a tile from the next stages, and releases each of those."""
        raise NotImplementedError


class Epilogue(Part):
    """Turns a tile's accumulators into results. In its methods, `row` is the first row that the calling warp owns."""

    def prefetch(self, tile: Tile, row: Uint32) -> Any:
        """Starts the epilogue's own loads ahead of the main loop, which hides their latency."""
        raise NotImplementedError

    def prepare(self, tile: Tile, prefetched: Any, observed: list[Any], tiles_done: Uint32) -> Any:
        """Gives what `finish` gets as `prefetched`. `tiles_done` counts this warpgroup's earlier tiles.

        All warps that share the tile call it, even those that have no rows to finish, so it may use a barrier.
        """
        return prefetched

    def finish(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Any) -> None:
        """Writes the results of the calling warp's rows."""
        raise NotImplementedError


class DeferredEpilogue(Epilogue):
    """Finishes a tile in pieces, which are spread over the next tile's steps, while the tensor cores are at work.

    All blocks end their tiles at about the same time, so this also spreads their traffic out. It needs a scheduler that
    announces its tiles. Where the tensor cores are not asynchronous, the kernel calls `finish` as for any epilogue.
    """

    def pieces(self) -> int:
        raise NotImplementedError

    def hold(self, tile: Tile, row: Uint32, accumulators: Accumulators, prefetched: Any) -> list[Any]:
        """Gives the values of a tile that stay in registers during the next one, in a list of fixed length."""
        raise NotImplementedError

    def piece(self, number: Uint32, held: list[Any]) -> list[Any]:
        """Finishes one piece of the held tile, and gives the values that the later pieces need."""
        raise NotImplementedError


class Parts(NamedTuple):
    scheduler: Scheduler
    a: Loader
    b: Loader
    main_loop: MainLoop
    epilogue: Epilogue
    helper: Helper | None = None
