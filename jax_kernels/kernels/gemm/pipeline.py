"""The ring of stages in shared memory, and which thread does what. A stage holds one step along K of both tiles.

A stage has two mbarriers. The consumers wait on `full`, which completes when all of the stage's bytes have arrived.
The producer waits on `empty`, which completes when every warp that reads the stage, in every block that shares its
tiles, has released it. After the stages come the warps' epilogue buffers (output.py), then the barriers, then a place
for each stage in which the producer may announce the tile that begins there, and last any tables of the stages.
"""

from typing import NamedTuple

from cutlass import Boolean, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import arch, named_barriers
from jax_kernels.kernels.gemm.parts import PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import BARRIER_BYTES, HELPER_THREADS, MAX_STAGES, GemmTraits
from jax_kernels.kernels.ptx import sm80


class ClusterPosition(NamedTuple):
    """A block's coordinates in its cluster."""

    m: Uint32
    n: Uint32
    split: Uint32


def cluster_position(traits: GemmTraits) -> ClusterPosition:
    rank, m, n = ptx.block() % traits.cluster, traits.cluster_m, traits.cluster_n
    return ClusterPosition(rank % m, rank // m % n, rank // (m * n))


def elect(traits: GemmTraits) -> Boolean:
    """Gives true in one lane of the warp, which is always the same lane."""
    return arch.hardware(traits).sync.elect()


def consumer_warp() -> Uint32:
    """This warp's number among those of the consumers, which follow the producer's warpgroup."""
    return ptx.warp() - 4


def helper_thread() -> Uint32:
    """This thread's number among those of the helper, which follow the producer's first warp."""
    return ptx.thread() - 32


def strip_in_tile(traits: GemmTraits, consumer: Uint32, index: int) -> Uint32:
    """The number within the tile of a consumer's `index`-th strip.

    In a swapped tiling the consumers take strips in turn, so that in a gated product each has the gate's and up's.
    """
    position = consumer % traits.tile_consumers
    return position + index * traits.tile_consumers if traits.swapped else position * traits.strips + index


def consumer_strips(traits: GemmTraits, consumer: Uint32) -> list[Uint32]:
    """The numbers within the tile of all of a consumer's strips."""
    return [strip_in_tile(traits, consumer, index) for index in range(traits.strips)]


def first_row(traits: GemmTraits, index: int) -> Uint32:
    """The first of this warp's 16 rows in its `index`-th strip, among the rows of the tile's accumulators."""
    return strip_in_tile(traits, consumer_warp() // 4, index) * 64 + consumer_warp() % 4 * 16


def thread_rows(traits: GemmTraits, index: int) -> list[Uint32]:
    """This thread's two rows in its `index`-th strip, among the rows of the tile's accumulators."""
    quad = ptx.lane() // 4
    return [
        first_row(traits, index) + (2 * quad + half if traits.interleaves_columns else quad + 8 * half)
        for half in (0, 1)
    ]


def advance(traits: GemmTraits, state: PipelineState, steps: int = 1) -> PipelineState:
    """The state `steps` stages further on. The number of stages must be a multiple of `steps`."""
    wraps = state.stage >= traits.stages - steps
    first = state.stage % steps if steps > 1 else 0
    return PipelineState(ptx.select(wraps, first, state.stage + steps), state.phase ^ Uint32(wraps))


def skip(traits: GemmTraits, state: PipelineState, steps: Uint32) -> PipelineState:
    """The state any number of stages further on."""
    stage = state.stage + steps
    return PipelineState(stage % traits.stages, state.phase ^ (stage // traits.stages & 1))


def a_tile(traits: GemmTraits, stage: Uint32) -> Uint32:
    return ptx.shared_base() + stage * traits.stage_bytes


def b_tile(traits: GemmTraits, stage: Uint32) -> Uint32:
    return a_tile(traits, stage) + traits.a_bytes


def tile_of(traits: GemmTraits, role: str, stage: Uint32) -> Uint32:
    return a_tile(traits, stage) if role == "a" else b_tile(traits, stage)


def epilogue_memory(traits: GemmTraits) -> Uint32:
    """The address of the shared memory that belongs to the epilogue."""
    return a_tile(traits, Uint32(traits.stages))


def _barrier(traits: GemmTraits, number: Uint32) -> Uint32:
    return epilogue_memory(traits) + traits.epilogue_bytes + number * 8


def full(traits: GemmTraits, stage: Uint32) -> Uint32:
    """The address of a stage's `full` mbarrier."""
    return _barrier(traits, stage)


def _empty(traits: GemmTraits, stage: Uint32) -> Uint32:
    return _barrier(traits, stage + MAX_STAGES)


def _turn_barrier(traits: GemmTraits, consumer: Uint32) -> Uint32:
    return _barrier(traits, consumer + 2 * MAX_STAGES)


def extra_barrier(traits: GemmTraits, number: Uint32) -> Uint32:
    """The address of an extra mbarrier, which counts a stage's bytes for the helper, or a warp's split-K sums."""
    return _barrier(traits, number + 2 * MAX_STAGES + 2)


def table(traits: GemmTraits, stage: Uint32) -> Uint32:
    """The address of the table that a helper fills for a stage."""
    return epilogue_memory(traits) + traits.epilogue_bytes + BARRIER_BYTES + stage * traits.table_bytes


def wait(traits: GemmTraits, barrier: Uint32, phase: Uint32) -> None:
    arch.hardware(traits).sync.wait(barrier, phase)


def wait_until_full(traits: GemmTraits, state: PipelineState) -> None:
    wait(traits, full(traits, state.stage), state.phase)


def wait_until_empty(traits: GemmTraits, state: PipelineState) -> None:
    wait(traits, _empty(traits, state.stage), state.phase)


def expect_bytes(traits: GemmTraits, stage: Uint32, size: Uint32 | int, has_announced: Boolean | None) -> None:
    """The producer's first thread arrives at a stage's `full` barrier, which must also wait for `size` bytes."""
    arch.hardware(traits).sync.expect_bytes(full(traits, stage), size, has_announced)


def arrive_at_full(traits: GemmTraits, stage: Uint32) -> None:
    """Each thread of a helper calls this once it has written its share of a stage."""
    sm80.mbarrier_arrive(full(traits, stage))


def wait_for_turn(traits: GemmTraits, consumer: Uint32, tiles_done: Uint32) -> None:
    """In ping-pong, waits until the other consumer has passed the tensor cores to this one for its next tile."""
    wait(traits, _turn_barrier(traits, consumer), (tiles_done ^ consumer ^ 1) & 1)


def pass_turn(traits: GemmTraits, consumer: Uint32, when: Boolean) -> None:
    """In ping-pong, passes the tensor cores to the other consumer."""
    sm80.mbarrier_arrive(_turn_barrier(traits, consumer ^ 1), when & (ptx.lane() == 0))


def _announcement_address(traits: GemmTraits, stage: Uint32) -> Uint32:
    return epilogue_memory(traits) + traits.epilogue_bytes + BARRIER_BYTES - 32 * (stage + 1)


def announce(traits: GemmTraits, stage: Uint32, tile: Tile) -> None:
    """Writes the tile that begins in a stage, whose `a_batch` must be 0. The thread must arrive at `full` next."""
    words = [tile.batch, *tile[2:]]
    ptx.store_vector("shared", _announcement_address(traits, stage), words[:4])
    ptx.store_vector("shared", _announcement_address(traits, stage) + 16, words[4:])


def announced(traits: GemmTraits, state: PipelineState) -> Tile:
    """Waits for a stage, and reads the tile that begins in it.

    One lane releases the stage for its warp, so every read must come before that. A warp barrier is enough, but
    compute-sanitizer's racecheck does not see it, so that lane reads for all. Kernels that gather rows of `a` lack the
    registers for that.
    """
    wait_until_full(traits, state)
    reader, address = ptx.block() % traits.multicast_blocks, _announcement_address(traits, state.stage)
    all_read = traits.gathers_a and traits.ragged == "rows"
    reads = None if all_read else ptx.lane() == reader
    words = [x for half in (0, 1) for x in ptx.load_vector("shared", address + 16 * half, when=reads)]
    if all_read:
        ptx.sync_warp()
    else:
        words = [ptx.shuffle_from(word, reader) for word in words]
    return Tile(words[0], Uint32(0), *words[1:])


def _arrivals_per_warp(traits: GemmTraits) -> int:
    """The arrivals at an `empty` barrier for each warp of a block: its own, and one from each other block."""
    return (32 if traits.releases_by_lane else 1) + traits.multicast_blocks - 1


@cute.jit
def initialize(traits: GemmTraits, copying_threads: int, threads_feeding_helper: int) -> None:
    """Sets up all mbarriers. One thread in each of a few warps does it, since a warp initialises one at a time.

    The two counts are the arrivals of cooperative loaders in a step: at the `full` barrier, and at the helper's.
    """
    full_arrivals = 1 + copying_threads + HELPER_THREADS * traits.has_helper
    if ptx.warp() == 0:
        if elect(traits):
            for stage in range_constexpr(traits.stages):
                sm80.mbarrier_init(full(traits, Uint32(stage)), full_arrivals)
    if ptx.warp() == 1:
        if elect(traits):
            for stage in range_constexpr(traits.stages):
                sm80.mbarrier_init(
                    _empty(traits, Uint32(stage)), 4 * traits.tile_consumers * _arrivals_per_warp(traits)
                )
            for consumer in range_constexpr(2 if traits.pingpong else 0):
                sm80.mbarrier_init(_turn_barrier(traits, Uint32(consumer)), 4)
    if const_expr(traits.has_helper or traits.split_k > 1):
        if ptx.warp() == 2:
            if elect(traits):
                for number in range_constexpr(4 * traits.tile_consumers if traits.split_k > 1 else traits.stages):
                    sm80.mbarrier_init(extra_barrier(traits, Uint32(number)), max(1, threads_feeding_helper))
    arch.hardware(traits).sync.fence_barrier_init()
    if const_expr(traits.multicast_blocks > 1):
        arch.clusters(traits).sync_cluster()
    ptx.sync_block()


def sync_consumer() -> None:
    """Waits for the four warps of this consumer."""
    ptx.asm("bar.sync $0, 128;", [], named_barriers.CONSUMER + consumer_warp() // 4)


def _release_in_peers(traits: GemmTraits, stage: Uint32, when: Boolean) -> None:
    """Lane i releases a stage in the i-th of the blocks that share tiles with this one."""
    peers = traits.multicast_blocks
    rank = cluster_position(traits).split * peers + ptx.lane() % peers
    arch.clusters(traits).arrive_in(_empty(traits, stage), rank, when & (ptx.lane() < peers))


def release_after_loads(traits: GemmTraits, stage: Uint32) -> None:
    """Releases a stage that lanes have read for themselves: each lane in its own block, and one in each other block."""
    peers = traits.multicast_blocks
    sm80.mbarrier_arrive(_empty(traits, stage))
    if peers > 1:
        ptx.sync_warp()
        _release_in_peers(traits, stage, ptx.lane() != ptx.block() % peers)


def release(traits: GemmTraits, stage: Uint32, when: Boolean) -> None:
    """Each warp tells every block that copies into this one that it is done with a stage."""
    if traits.multicast_blocks == 1:
        sm80.mbarrier_arrive(_empty(traits, stage), when & (ptx.lane() == 0))
    else:
        _release_in_peers(traits, stage, when)
