"""What a GEMM kernel is compiled for, and the shared memory that follows from it."""

import dataclasses

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
# Tiles in shared memory are rows of 128 bytes, the widest swizzle. So a step along K is 128 bytes too.
ROW_BYTES = 128
# A warp stores 16 rows of the result at a time, and fills one such slab while the other is on its way.
SLAB_BYTES, SLABS_PER_WARP = 16 * ROW_BYTES, 2
BARRIER_BYTES = 1024
SHARED_BYTES = 227 * 1024
# Deeper than this hides no more latency, and only lengthens the start.
MAX_STAGES = 16
# The most rows of `b` in a chunk of a search: a power of two, which a tile's width must hold.
MAX_CHUNK = 128
# Sums that a thread can hold beside everything else, by the number of consumers.
_MAX_SUMS = {1: 192, 2: 192, 3: 96}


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
        """Whether a thread has registers for this many sets of sums."""
        return sets * self.strips * self.tile_n // 2 <= _MAX_SUMS[self.consumers]

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * ROW_BYTES

    @property
    def staging_bytes(self) -> int:
        return 4 * self.consumers * SLABS_PER_WARP * SLAB_BYTES

    @property
    def stages(self) -> int:
        return min(self.max_stages, (SHARED_BYTES - BARRIER_BYTES - self.staging_bytes) // self.stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.staging_bytes + BARRIER_BYTES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant(Tiling):
    a_dtype: str
    b_dtype: str
    out_dtype: str
    a_k_major: bool  # whether K is the contiguous axis
    b_k_major: bool
    aligned_out: bool  # whether the result's rows are whole multiples of 16 bytes
    gated: bool = False
    activation: str | None = None
    a_scale_dtype: str | None = None
    b_scale_dtype: str | None = None
    bias_dtype: str | None = None
    ragged: str | None = None  # "rows" or "k": the dimension that groups divide
    chunk: int = 0  # in a search, the rows of `b` in a chunk
    gathers: bool = False  # whether a search scores chosen chunks for one query at a time, or else sums up all chunks
    runners_up: bool = False  # whether the chunks' summaries have them

    @property
    def tile_k(self) -> int:
        return ROW_BYTES // ITEM_BYTES[self.a_dtype]

    @property
    def out_n(self) -> int:
        return self.tile_n // 2 if self.gated else self.tile_n

    @property
    def trims_a(self) -> bool:
        """Whether a matrix of fewer than `tile_m` rows is loaded in boxes of just its own rows."""
        return self.a_k_major and self.cluster_n == 1

    @property
    def staging_bytes(self) -> int:
        """Summaries go straight to global memory. A tile under 64 rows needs the room all the same: wgmma reads 64."""
        return 0 if self.chunk and self.tile_m >= 64 else super().staging_bytes

    @property
    def sifts(self) -> bool:
        """Whether only contested chunks are scored."""
        return self.gathers and self.runners_up

    @property
    def chain(self) -> int:
        """Stages that the tensor cores sum before the sum is added up in float32; 0 for all of K.

        They truncate as they add, and keep only some 14 bits for fp8. With 16-bit operands that shows only in a
        float32 result, which gets short chains if there are registers for them. A search needs one order of
        summing in every tiling, so it never does.
        """
        is_wide = self.out_dtype == "float32"
        if ITEM_BYTES[self.a_dtype] == 1:
            return 1 if is_wide else 4
        return 4 if is_wide and not self.chunk and self.holds(2) else 0
