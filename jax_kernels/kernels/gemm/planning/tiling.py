"""The shape of a GEMM kernel, and the shared memory and registers that follow from it."""

import dataclasses
from typing import NamedTuple

from jax_kernels.runtime.architectures import ARCHITECTURES, HOPPER, RESERVED_SHARED_BYTES, Arch

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
# Tiles in shared memory are rows of 128 bytes, the widest swizzle. So that is the usual step along K too.
ROW_BYTES = 128
# One step of 64 rows of `a` or 64 columns of `b` takes this much of a tile, whichever axis is contiguous.
STRIP_BYTES = 64 * ROW_BYTES
# A warp stores 16 rows of the result at a time, and fills one such buffer while the other is on its way.
EPILOGUE_BUFFER_BYTES, BUFFERS_PER_WARP = 16 * ROW_BYTES, 2
# The shared memory for the mbarriers and the announced tiles (gemm/pipeline.py).
BARRIER_BYTES = 1024
# A ring that is deeper than this hides no more latency, and only lengthens the start.
MAX_STAGES = 16
# While the consumers read one stage and the producer waits for it, a third must be on its way.
MIN_STAGES = 3
# The accumulators that a thread can hold beside everything else, by the MMA, the consumers and the blocks on an SM.
# Only on Hopper does the producer give its registers to the consumers.
_MAX_ACCUMULATORS = {
    "wgmma": {(1, 1): 192, (2, 1): 192, (3, 1): 96},
    "mma.sync": {(1, 1): 192, (2, 1): 128, (1, 2): 64},
}
# In a swapped tiling, a warp transposes its 16-bit results in squares of 16 x 16, and up to four squares at a time.
SQUARE_BYTES, SQUARES_PER_WARP = 512, 4
# M is not cut into swapped tiles of fewer rows than this, unless it is cut into only two.
MIN_SWAPPED_TILE_M = 48
# Up to this many slices of K, one thread adds up all of a result's sums (gemm/slices.py).
FEW_SLICES = 8
# A helper has the threads of the producer's last three warps.
HELPER_THREADS = 96


def entries_across(bits: int) -> int:
    """The entries in a row of a tile whose contiguous axis is M or N. No swizzle is narrower than 64 bytes here."""
    return 128 if bits == 4 else 64


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a product is divided among blocks and warpgroups.

    Attributes:
      tile_m: the rows of a tile. Below 64, only that many rows of `a` are loaded, and the other accumulators are
        ignored.
      tile_n: the columns of a tile's accumulators. A gated product has half as many results.
      consumers: the number of warpgroups that multiply.
      pingpong: whether the consumers take turns on whole tiles, or share each tile's rows.
      cluster_m: the number of blocks that share a tile of `b`.
      cluster_n: the number of blocks that share a tile of `a`.
      split_k: the number of blocks in a cluster that split K for one tile of the result.
      max_stages: the most stages in the ring. Streaming weights with too much in flight makes the blocks drift apart.
      swapped: whether the transpose is computed. The strips of 64 are then columns, and tile_m is any multiple of 8.
      blocks: the number of blocks on each SM.
      split_steps: the number of consumers that share the same strips, and take the tile's steps in turn.
      slices: the number of slices of K whose sums go through global memory, for a second kernel to add up.
      step_bytes: the bytes along K in a stage. With 64, a card that has little shared memory still holds large tiles.
      epilogue_buffers: the most epilogue buffers that a warp has. One is enough where no bulk store reads them.
      may_promote: whether a float32 result of 16-bit operands is summed in short runs where registers allow it.
      scales_weights: whether quantised weights are scaled as they are widened (quantized/dequantizing_loop.py).
      uses_mma_sync: whether Hopper multiplies widened weights with mma.sync. For a few tokens, that holds up the
        widening less than wgmma does.
      stream_k: whether the blocks share the steps of the last tiles evenly (gemm/stream_k.py).
      arch: the name of the architecture whose instructions and shared memory the kernel is written for.
    """

    tile_m: int
    tile_n: int
    consumers: int = 2
    pingpong: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    max_stages: int = MAX_STAGES
    swapped: bool = False
    blocks: int = 1
    split_steps: int = 1
    slices: int = 1
    step_bytes: int = dataclasses.field(default=ROW_BYTES, kw_only=True)
    epilogue_buffers: int = dataclasses.field(default=BUFFERS_PER_WARP, kw_only=True, repr=False)
    may_promote: bool = dataclasses.field(default=True, kw_only=True, repr=False)
    scales_weights: bool = dataclasses.field(default=False, kw_only=True, repr=False)
    uses_mma_sync: bool = dataclasses.field(default=False, kw_only=True, repr=False)
    stream_k: bool = dataclasses.field(default=False, kw_only=True, repr=False)
    arch: str = dataclasses.field(default=HOPPER.name, kw_only=True, repr=False)

    @property
    def features(self) -> Arch:
        return ARCHITECTURES[self.arch]

    @property
    def is_asynchronous(self) -> bool:
        """Whether the tensor cores read the stages by themselves, while the threads go on to other work."""
        return self.features.mma == "wgmma"

    @property
    def multicast_blocks(self) -> int:
        """The number of blocks in a cluster that share their tiles of the operands. It is 1 if none do."""
        return self.cluster_m * self.cluster_n

    @property
    def cluster(self) -> int:
        """The number of blocks in a cluster."""
        return self.multicast_blocks * self.split_k

    @property
    def tile_consumers(self) -> int:
        """The number of consumers among which one tile's strips are divided."""
        return 1 if self.pingpong else self.consumers // self.split_steps

    @property
    def splits(self) -> int:
        """The number of parts of K whose sums are added up in shared memory."""
        return self.split_k * self.split_steps

    @property
    def sums_in_order(self) -> bool:
        """Whether one consumer sums all of K for a result, from its start to its end."""
        return self.splits == self.slices == 1 and not self.stream_k

    @property
    def warp_accumulator_bytes(self) -> int:
        """The size of all accumulators of one warp."""
        return self.strips * self.accumulators * 128

    @property
    def stream_k_bytes(self) -> int:
        """The scratch in which a warp hands its accumulators to another block, with a flag after them."""
        return self.warp_accumulator_bytes + 128

    @property
    def split_bytes(self) -> int:
        """The room in the stages that adding up the parts of K takes."""
        finishing_warps = -(-4 * self.tile_consumers // self.split_k)
        return finishing_warps * self.splits * self.warp_accumulator_bytes if self.splits > 1 else 0

    @property
    def strips(self) -> int:
        """The number of strips of 64 rows of accumulators that one consumer holds."""
        return max(1, (self.tile_n if self.swapped else self.tile_m) // 64 // self.tile_consumers)

    @property
    def accumulators(self) -> int:
        """The accumulator registers of one thread, for one strip of 64 rows."""
        return (self.tile_m if self.swapped else self.tile_n) // 2

    @property
    def can_gate(self) -> bool:
        """Whether each thread can hold the gate's accumulators and up's for the same results."""
        return self.strips % 2 == 0 if self.swapped else self.tile_n % 128 == 0

    def has_registers_for(self, sets: int) -> bool:
        """Whether a thread has registers for this many sets of accumulators."""
        available = _MAX_ACCUMULATORS[self.features.mma][self.consumers, self.blocks]
        return sets * self.strips * self.accumulators <= available

    def extent(self, role: str) -> int:
        """A tile's number of rows of "a", or of columns of "b"."""
        return self.tile_m if role == "a" else self.tile_n

    def blocks_sharing(self, role: str) -> int:
        """The number of blocks in a cluster that need the same tile of "a", or of "b"."""
        return self.cluster_n if role == "a" else self.cluster_m

    @property
    def a_bytes(self) -> int:
        """The size of a stage's tile of `a`."""
        return self.tile_m * self.step_bytes

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.tile_n * self.step_bytes

    @property
    def table_bytes(self) -> int:
        """The size of the table that a helper fills for each stage."""
        return 0

    @property
    def buffers(self) -> int:
        """The number of epilogue buffers that a warp has."""
        return self.epilogue_buffers

    @property
    def squares(self) -> int:
        """In a swapped tiling, the number of squares of 16 x 16 results that a warp transposes at a time."""
        return min(SQUARES_PER_WARP, -(-self.tile_m // 16))

    @property
    def epilogue_bytes(self) -> int:
        """The shared memory that belongs to the epilogue."""
        per_warp = self.squares * SQUARE_BYTES if self.swapped else self.buffers * EPILOGUE_BUFFER_BYTES
        return 4 * self.consumers * per_warp

    def stages_of(self, stage_bytes: int) -> int:
        """How many stages of a size the ring has: as many as fit, up to `max_stages` or what adding up splits needs."""
        block_bytes = (self.features.shared_bytes + RESERVED_SHARED_BYTES) // self.blocks - RESERVED_SHARED_BYTES
        stages_that_fit = (block_bytes - BARRIER_BYTES - self.epilogue_bytes) // (stage_bytes + self.table_bytes)
        stages = min(stages_that_fit, max(self.max_stages, -(-self.split_bytes // stage_bytes)))
        return stages - stages % self.split_steps  # A consumer must see every phase of a stage that it waits for.

    @property
    def stages(self) -> int:
        """The number of stages in the ring."""
        return self.stages_of(self.stage_bytes)

    @property
    def compiled_slices(self) -> int:
        """The value of `slices` that a kernel is compiled for. It stands for one, a few or many."""
        if self.slices == 1:
            return 1
        return FEW_SLICES if self.slices <= FEW_SLICES else FEW_SLICES + 1

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + self.table_bytes) + self.epilogue_bytes + BARRIER_BYTES


@dataclasses.dataclass(frozen=True)
class Config(Tiling):
    """What the tuner may choose for a GEMM kernel. Tuning results hold these fields by name."""

    raster_group: int = 8  # the number of rows of tiles in a raster group (schedulers/dense.py)
    keeps_a: bool = False  # in a search, whether stages keep their queries from tile to tile (search/kept_queries.py)


class RegisterBudget(NamedTuple):
    """The registers of one thread, where the producer gives the consumers all that it does not need."""

    producer: int
    consumer: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmTraits(Tiling):
    """What all parts of a kernel are compiled for.

    Attributes:
      a_k_major: whether K is the contiguous axis of `a`. `b_k_major` says so of `b`.
      gathers_a: whether `a` has a row map, for which the producer needs more registers. `gathers_b` says so of `b`.
      b_alignment: the bytes, 16 or else 8 or 4, of which the length and the pitch of `b`'s rows are multiples.
      ragged: "rows" or "k", the dimension that groups divide, in sizes that only the device knows; or None.
    """

    a_dtype: str
    b_dtype: str
    a_k_major: bool
    b_k_major: bool
    gathers_a: bool = False
    gathers_b: bool = False
    b_alignment: int = 16
    ragged: str | None = None

    def is_k_major(self, role: str) -> bool:
        return self.a_k_major if role == "a" else self.b_k_major

    def alignment(self, role: str) -> int:
        return 16 if role == "a" else self.b_alignment

    @property
    def has_helper(self) -> bool:
        """Whether the kernel has a `Helper` (gemm/parts.py)."""
        return False

    @property
    def threads_read_tiles(self) -> bool:
        """Whether the consumers' threads load from the stages' tiles, beside the tensor cores."""
        return False

    @property
    def releases_by_lane(self) -> bool:
        """Whether every lane of a consumer releases a stage, because each has loaded from the stage or its table."""
        return not self.is_asynchronous

    @property
    def loader_threads(self) -> int:
        """The number of the producer's threads that run cooperative loaders, which is all that no helper takes."""
        return 128 - HELPER_THREADS if self.has_helper else 128

    @property
    def register_budget(self) -> RegisterBudget | None:
        """How the producer and the consumers divide the registers, or None if all keep those they start with."""
        if self.consumers not in (2, 3) or self.blocks > 1 or not self.is_asynchronous:
            return None
        if self.consumers == 3:
            return RegisterBudget(32, 160)
        threads_copy = self.gathers_a or self.gathers_b or self.b_alignment < 16
        producer_needs_more = threads_copy or self.ragged or self.has_helper or self.splits > 1
        return RegisterBudget(40, 232) if producer_needs_more else RegisterBudget(24, 240)

    @property
    def interleaves_columns(self) -> bool:
        """Whether a thread's two columns in a swapped strip are neighbours, and not 8 apart."""
        return False

    @property
    def tile_k(self) -> int:
        """The number of entries along K in one step."""
        return self.step_bytes // ITEM_BYTES[self.a_dtype]
