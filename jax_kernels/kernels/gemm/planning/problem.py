"""A product as the heuristics see it: its sizes, and what its epilogue needs of a tiling."""

import dataclasses
import math
from collections.abc import Collection

from jax_kernels.kernels.gemm.planning.tiling import MIN_SWAPPED_TILE_M, Tiling

# The bytes that an SM's shared memory moves in a cycle, and those that the SM gets from L2 while all SMs read.
SHARED_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE = 128, 28
# One SM needs this many bytes in flight to stream at its share of the bandwidth. More make the blocks drift apart.
_STREAMING_BYTES = 72 * 1024


@dataclasses.dataclass(frozen=True)
class EpilogueNeeds:
    """What an epilogue asks of a tiling, on any architecture.

    Attributes:
      cost: the epilogue's time, as a multiple of a plain store's.
      is_gated: whether a thread must hold the gate's accumulators and up's for the same results.
      reduced_columns: the number of neighbouring columns that it reduces to one value, or 0 if it stores whole tiles.
        A tile's width is then a multiple of this, and K is never split, so that every tiling sums in the same order.
      prefetches_tile: whether it holds a register for each accumulator during the main loop.
      is_elementwise: whether it is the usual epilogue, which can also follow a swapped or a sliced product.
      max_consumers: the most consumers that leave each enough registers for it.
      max_deferred_strips: the most strips of accumulators that a consumer can hold for it during the next tile.
      buffers: the fewest epilogue buffers that a warp needs for it.
      cluster_heights: the numbers of rows that a cluster's tile may have, or nothing if any will do.
      invariant_width: the only tile_n under `batch_invariant`, if it sums across a tile's columns; or else 0.
      splits_k: whether the blocks of a cluster may split a tile's K.
    """

    cost: float = 1.0
    is_gated: bool = False
    reduced_columns: int = 0
    prefetches_tile: bool = False
    is_elementwise: bool = False
    max_consumers: int = 4
    max_deferred_strips: int = 4
    buffers: int = 1
    cluster_heights: Collection[int] = ()
    invariant_width: int = 0
    splits_k: bool = True

    def allow(self, tiling: Tiling) -> bool:
        """Whether the epilogue can run in a tiling."""
        if tiling.consumers > self.max_consumers:
            return False
        if tiling.is_asynchronous and tiling.strips > self.max_deferred_strips:
            return False
        if self.cluster_heights and tiling.tile_m * tiling.cluster_m not in self.cluster_heights:
            return False
        if self.is_gated and not tiling.can_gate:
            return False
        if tiling.split_k > 1 and not self.splits_k:
            return False
        if self.reduced_columns and (tiling.split_k > 1 or tiling.tile_n % self.reduced_columns):
            return False
        return self.is_elementwise or not (tiling.swapped or tiling.slices > 1)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of a product. `batch` and `m` only guide the choice: a tiling gives right results for any.

    Attributes:
      item_bytes: the size of an operand's entry. `out_item_bytes` is that of the result's.
      ragged: "rows" or "k" if groups divide that dimension. The batch is then the groups, and m or k their mean size.
      gathered: "a" or "b" if threads must copy that operand, as it has a row map or rows that TMA cannot read.
      widens_b: whether `b` has 8 bits, and lies in each stage beside the tile that a helper widens it into.
    """

    batch: int
    m: int
    n: int
    k: int
    item_bytes: int
    out_item_bytes: int
    a_k_major: bool
    epilogue: EpilogueNeeds
    ragged: str | None = None
    gathered: str | None = None
    widens_b: bool = False

    @property
    def columns(self) -> int:
        """The number of columns of accumulators, which in a gated product is twice that of results."""
        return 2 * self.n if self.epilogue.is_gated else self.n

    @property
    def moved_bytes(self) -> int:
        """The bytes of the operands and of any stored result, over the whole batch."""
        operand_bytes = (self.m + self.columns) * self.k * self.item_bytes
        result_bytes = 0 if self.epilogue.reduced_columns else self.m * self.n * self.out_item_bytes
        return self.batch * (operand_bytes + result_bytes)

    @property
    def cost_per_accumulator(self) -> float:
        """The epilogue's time for one accumulator, as a multiple of the time to store a 16-bit result."""
        per_result = self.epilogue.cost * self.out_item_bytes / 2
        return per_result / 2 if self.epilogue.is_gated else per_result

    def with_needs(self, **changes: object) -> "Problem":
        """This problem with some fields of its `EpilogueNeeds` replaced."""
        return dataclasses.replace(self, epilogue=dataclasses.replace(self.epilogue, **changes))  # type: ignore[arg-type]

    def stages(self, tiling: Tiling) -> int:
        """The number of stages that the kernel has in a tiling."""
        narrow_bytes = tiling.tile_n * tiling.step_bytes // 2 if self.widens_b else 0
        return tiling.stages_of(tiling.stage_bytes + narrow_bytes)

    def grid(self, tiling: Tiling) -> tuple[int, int]:
        """The numbers of clusters' tiles down and across one matrix of the result."""
        return -(-self.m // (tiling.tile_m * tiling.cluster_m)), -(-self.columns // (tiling.tile_n * tiling.cluster_n))

    def swapped_heights(self, max_tiles_down: int, max_height: int) -> list[int]:
        """The values of tile_m that are worth trying in a swapped tiling: the least for each number of tiles down."""
        heights = {8 * math.ceil(self.m / tiles_down / 8) for tiles_down in range(1, max_tiles_down + 1)}
        return sorted(height for height in heights if min(self.m / 2, MIN_SWAPPED_TILE_M) <= height <= max_height)

    def streams_b(self, tiling: Tiling) -> bool:
        """Whether a tiling reads `b` only once, past so few rows of `a` that the memory bounds it."""
        return self.grid(tiling)[0] == 1 and tiling.tile_m <= 64


def streaming_stages(tiling: Tiling) -> int:
    """The number of stages with which an SM's blocks have enough of `b` in flight to stream it."""
    return math.ceil(_STREAMING_BYTES / (tiling.blocks * tiling.tile_n * tiling.step_bytes))


def soft_maximum(*times: float) -> float:
    """Combines the times that several resources need for the same work. Those that are close hold each other up."""
    return float(sum(time**6 for time in times) ** (1 / 6))
