"""The shape of a GEMM kernel on Hopper, and the shared memory that follows from it."""

import dataclasses

from jax_kernels.runtime.cards import SHARED_BYTES

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
# Tiles in shared memory are rows of 128 bytes, the widest swizzle. So a step along K is 128 bytes too.
ROW_BYTES = 128
# A warp stores 16 rows of the result at a time, and fills one such slab while the other is on its way.
SLAB_BYTES, SLABS_PER_WARP = 16 * ROW_BYTES, 2
BARRIER_BYTES = 1024
# Deeper than this hides no more latency, and only lengthens the start.
MAX_STAGES = 16
# The accumulators that a thread can hold beside everything else, by the number of consumers.
_MAX_ACCUMULATORS = {1: 192, 2: 192, 3: 96}


@dataclasses.dataclass(frozen=True)
class Tiling:
    tile_m: int  # below 64, only that many rows of `a` are loaded, and the rest of the product is ignored
    tile_n: int  # columns of the accumulator: a gated product has half as many results
    consumers: int = 2  # warpgroups that multiply
    pingpong: bool = False  # whether they take turns on whole tiles, or share each tile's rows
    cluster_m: int = 1  # blocks that share a tile of `b`
    cluster_n: int = 1  # blocks that share a tile of `a`
    split_k: int = 1  # blocks that share a tile of the result
    max_stages: int = MAX_STAGES  # Streaming weights with too much in flight makes the blocks drift apart.

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def sharers(self) -> int:
        """Warpgroups that work on one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def strips(self) -> int:
        """Strips of 64 rows that each of them holds."""
        return max(1, self.tile_m // 64 // self.sharers)

    def holds(self, sets: int) -> bool:
        """Whether a thread has registers for this many sets of accumulators."""
        return sets * self.strips * self.tile_n // 2 <= _MAX_ACCUMULATORS[self.consumers]

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * ROW_BYTES

    @property
    def staging_bytes(self) -> int:
        return 4 * self.consumers * SLABS_PER_WARP * SLAB_BYTES

    @property
    def stages(self) -> int:
        return min(self.max_stages, (SHARED_BYTES["sm_90a"] - BARRIER_BYTES - self.staging_bytes) // self.stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.staging_bytes + BARRIER_BYTES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant(Tiling):
    """What all parts of a kernel are compiled for."""

    a_dtype: str
    b_dtype: str
    a_k_major: bool  # whether K is the contiguous axis
    b_k_major: bool
    gathers_a: bool = False  # whether the producer's whole warpgroup copies the rows of `a`, in place of TMA
    gathers_b: bool = False
    keeps_a: bool = False  # whether a stage that holds the right part of `a` from its last lap is spared the load
    ragged: str | None = None  # "rows" or "k": the dimension that groups divide, in sizes that only the device knows

    @property
    def gathers(self) -> bool:
        return self.gathers_a or self.gathers_b

    @property
    def tile_k(self) -> int:
        return ROW_BYTES // ITEM_BYTES[self.a_dtype]
