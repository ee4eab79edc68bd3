"""The shape of a GEMM kernel on Hopper, and the shared memory that follows from it."""

import dataclasses

from jax_kernels.runtime.cards import SHARED_BYTES

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
# Tiles in shared memory are rows of 128 bytes, the widest swizzle. So a step along K is 128 bytes too.
ROW_BYTES = 128
# A warp stores 16 rows of the result at a time, and fills one such slab while the other is on its way.
EPILOGUE_BUFFER_BYTES, BUFFERS_PER_WARP = 16 * ROW_BYTES, 2
BARRIER_BYTES = 1024
# Deeper than this hides no more latency, and only lengthens the start.
MAX_STAGES = 16
# The accumulators that a thread can hold beside everything else, by the number of consumers.
_MAX_ACCUMULATORS = {1: 192, 2: 192, 3: 96}
# The driver keeps this much of an SM's shared memory for each block.
_RESERVED_BYTES = 1024
# A warp that holds its results transposed turns 16 rows x 16 columns around at a time, and up to four such squares.
SQUARE_BYTES, SQUARES_PER_WARP = 512, 4
# The producer's threads beside those of its first warp.
HELPER_THREADS = 96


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
    # Whether wgmma computes the transpose. Its strips of 64 are then columns, and tile_m is any multiple of 8.
    swapped: bool = False
    blocks: int = 1  # on each SM
    split_steps: int = 1  # consumers that share the same strips, and take the tile's steps in turn
    slices: int = 1  # of K, which a second kernel adds up

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def tile_consumers(self) -> int:
        """Warpgroups that share one tile's strips."""
        return 1 if self.pingpong else self.consumers // self.split_steps

    @property
    def splits(self) -> int:
        """Of K, whose sums are added up in shared memory."""
        return self.split_k * self.split_steps

    @property
    def part_bytes(self) -> int:
        """Of one warp's accumulators."""
        return self.strips * self.accumulators * 128

    @property
    def split_bytes(self) -> int:
        """The room in the stages that adding up the parts takes."""
        return -(-4 * self.tile_consumers // self.split_k) * self.splits * self.part_bytes if self.splits > 1 else 0

    @property
    def strips(self) -> int:
        """Strips of 64 of wgmma's rows that each of them holds."""
        return max(1, (self.tile_n if self.swapped else self.tile_m) // 64 // self.tile_consumers)

    @property
    def accumulators(self) -> int:
        """That a thread holds for each strip."""
        return (self.tile_m if self.swapped else self.tile_n) // 2

    @property
    def can_gate(self) -> bool:
        """Whether each thread can hold the gate's accumulators and up's for the same results."""
        return not (self.strips % 2 if self.swapped else self.tile_n % 128)

    def holds(self, sets: int) -> bool:
        """Whether a thread has registers for this many sets of accumulators."""
        return sets * self.strips * self.accumulators <= _MAX_ACCUMULATORS[self.consumers]

    @property
    def a_bytes(self) -> int:
        return self.tile_m * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.tile_n * ROW_BYTES

    @property
    def table_bytes(self) -> int:
        """That each stage has beside its tiles."""
        return 0

    @property
    def buffers(self) -> int:
        return BUFFERS_PER_WARP

    @property
    def squares(self) -> int:
        return min(SQUARES_PER_WARP, -(-self.tile_m // 16))

    @property
    def staging_bytes(self) -> int:
        return (
            4 * self.consumers * (self.squares * SQUARE_BYTES if self.swapped else self.buffers * EPILOGUE_BUFFER_BYTES)
        )

    @property
    def stages(self) -> int:
        room = (SHARED_BYTES["sm_90a"] + _RESERVED_BYTES) // self.blocks - _RESERVED_BYTES
        most = (room - BARRIER_BYTES - self.staging_bytes) // (self.stage_bytes + self.table_bytes)
        stages = min(most, max(self.max_stages, -(-self.split_bytes // self.stage_bytes)))
        return stages - stages % self.split_steps  # A consumer must see every lap of a stage that it waits for.

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + self.table_bytes) + self.staging_bytes + BARRIER_BYTES


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmTraits(Tiling):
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
    def has_helper(self) -> bool:
        return False

    @property
    def loads_tiles(self) -> bool:
        """Whether the consumers' threads load from the tiles that TMA brought, as well as wgmma."""
        return False

    @property
    def releases_by_lane(self) -> bool:
        """Whether every lane of a consumer releases a stage, because each has loaded from the stage's table."""
        return False

    @property
    def registers(self) -> tuple[int, ...]:
        """Of a producer's thread and a consumer's, where the producer gives up all that it does not need."""
        if self.consumers not in (2, 3) or self.blocks > 1:
            return ()
        is_busy = self.gathers or self.ragged or self.has_helper or self.splits > 1
        return (32, 160) if self.consumers == 3 else (40, 232) if is_busy else (24, 240)

    @property
    def interleaves(self) -> bool:
        """Whether a thread's two columns in a swapped strip are neighbours, and not 8 apart."""
        return False

    @property
    def tile_k(self) -> int:
        return ROW_BYTES // ITEM_BYTES[self.a_dtype]
