"""The ring of stages in shared memory. Each stage holds one step along K of both operands' tiles.

A stage has two barriers. The consumers wait on `full`, which completes when all of the stage's bytes have arrived.
The producer waits on `empty`, which completes when every warp that reads the stage, in every block that shares its
tiles, has released it. After the stages come the warps' slabs for results (output.py), then the barriers, then a
place for each stage in which the producer may announce the tile that begins there, and last any tables of the stages.
"""

from cutlass import Boolean, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import PipelineState, Tile
from jax_kernels.kernels.gemm.planning.tiling import BARRIER_BYTES, HELPER_THREADS, MAX_STAGES, GemmTraits
from jax_kernels.kernels.gemm.schedulers.dense import place
from jax_kernels.kernels.gemm.sm90 import instructions

# The first of the named barriers for each use. A search and a split have 1 and 2.
TURN_BARRIERS, _CONSUMER_BARRIERS = 3, 5


def consumer_warp() -> Uint32:
    """This warp's number among those of the consumers, which follow the producer's warpgroup."""
    return ptx.warp() - 4


def helper_thread() -> Uint32:
    return ptx.thread() - 32


def strip(traits: GemmTraits, consumer: Uint32, own: int) -> Uint32:
    """Which of the tile's strips a consumer's own is. Swapped ones are dealt in turn, so each has its gate and up."""
    return (
        consumer % traits.tile_consumers + own * traits.tile_consumers
        if traits.swapped
        else consumer % traits.tile_consumers * traits.strips + own
    )


def first_row(traits: GemmTraits, own: int) -> Uint32:
    """Among wgmma's rows in the tile, the first of this warp's 16 in one of its strips."""
    return strip(traits, consumer_warp() // 4, own) * 64 + consumer_warp() % 4 * 16


def own_rows(traits: GemmTraits, own: int) -> list[Uint32]:
    """This thread's two of those."""
    quad = ptx.lane() // 4
    return [first_row(traits, own) + (2 * quad + half if traits.interleaves else quad + 8 * half) for half in (0, 1)]


def following(traits: GemmTraits, state: PipelineState, steps: int = 1) -> PipelineState:
    wraps = state.stage >= traits.stages - steps
    first = state.stage % steps if steps > 1 else 0
    return PipelineState(ptx.select(wraps, first, state.stage + steps), state.phase ^ Uint32(wraps))


def skip(traits: GemmTraits, state: PipelineState, steps: Uint32) -> PipelineState:
    stage = state.stage + steps
    return PipelineState(stage % traits.stages, state.phase ^ (stage // traits.stages & 1))


def a_tile(traits: GemmTraits, stage: Uint32) -> Uint32:
    return ptx.shared_base() + stage * traits.stage_bytes


def b_tile(traits: GemmTraits, stage: Uint32) -> Uint32:
    return a_tile(traits, stage) + traits.a_bytes


def staging(traits: GemmTraits) -> Uint32:
    return a_tile(traits, Uint32(traits.stages))


def _barrier(traits: GemmTraits, number: Uint32) -> Uint32:
    return staging(traits) + traits.staging_bytes + number * 8


def full(traits: GemmTraits, stage: Uint32) -> Uint32:
    return _barrier(traits, stage)


def empty(traits: GemmTraits, stage: Uint32) -> Uint32:
    return _barrier(traits, stage + MAX_STAGES)


def turn(traits: GemmTraits, consumer: Uint32) -> Uint32:
    """In ping-pong, the barrier on which a consumer waits for the tensor cores."""
    return _barrier(traits, consumer + 2 * MAX_STAGES)


def arrived(traits: GemmTraits, number: Uint32) -> Uint32:
    """A barrier that counts other bytes than the tiles': those for a helper, or those of a split's parts."""
    return _barrier(traits, number + 2 * MAX_STAGES + 2)


def table(traits: GemmTraits, stage: Uint32) -> Uint32:
    return staging(traits) + traits.staging_bytes + BARRIER_BYTES + stage * traits.table_bytes


def _announcement(traits: GemmTraits, stage: Uint32) -> Uint32:
    return staging(traits) + traits.staging_bytes + BARRIER_BYTES - 32 * (stage + 1)


def announce(traits: GemmTraits, stage: Uint32, tile: Tile) -> None:
    """The thread that writes it must arrive at the stage's `full` barrier next. A ragged product has only one `a`."""
    words = [tile.batch, *tile[2:]]
    for half in (0, 1):
        ptx.store_vector("shared", _announcement(traits, stage) + 16 * half, words[4 * half :][:4])


def announced(traits: GemmTraits, state: PipelineState) -> Tile:
    """One lane releases the stage for its warp, so every read must come before that.

    A warp barrier is enough, but racecheck does not see it, so that lane reads for all. The kernels that gather
    rows of `a` have no registers to spare for that.
    """
    instructions.barrier_wait(full(traits, state.stage), state.phase)
    reader, address = ptx.block() % (traits.cluster_m * traits.cluster_n), _announcement(traits, state.stage)
    all_read = traits.gathers_a and traits.ragged == "rows"
    reads = None if all_read else ptx.lane() == reader
    words = [x for half in (0, 1) for x in ptx.load_vector("shared", address + 16 * half, when=reads)]
    if all_read:
        ptx.sync_warp()
    else:
        words = [ptx.shuffle_from(word, reader) for word in words]
    return Tile(words[0], Uint32(0), *words[1:])


def _releases(traits: GemmTraits) -> int:
    """The arrivals at an `empty` barrier for each warp of a block: its own, and one from each other block."""
    return (32 if traits.releases_by_lane else 1) + traits.cluster_m * traits.cluster_n - 1


@cute.jit
def initialize(traits: GemmTraits) -> None:
    """One thread of each of a few warps does it: the instruction takes one address for a whole warp."""
    if ptx.warp() == 0:
        if instructions.elect():
            for stage in range_constexpr(traits.stages):
                instructions.barrier_init(
                    full(traits, Uint32(stage)), 1 + 128 * traits.gathers + HELPER_THREADS * traits.has_helper
                )
    if ptx.warp() == 1:
        if instructions.elect():
            for stage in range_constexpr(traits.stages):
                instructions.barrier_init(empty(traits, Uint32(stage)), 4 * traits.tile_consumers * _releases(traits))
            for consumer in range_constexpr(2 * traits.pingpong):
                instructions.barrier_init(turn(traits, Uint32(consumer)), 4)
    if const_expr(traits.has_helper or traits.split_k > 1):
        if ptx.warp() == 2:
            if instructions.elect():
                for number in range_constexpr(4 * traits.tile_consumers if traits.split_k > 1 else traits.stages):
                    instructions.barrier_init(arrived(traits, Uint32(number)), 1)
    ptx.asm("fence.mbarrier_init.release.cluster;", [])
    if const_expr(traits.cluster_m * traits.cluster_n > 1):
        ptx.cluster_arrive("relaxed")
        ptx.cluster_wait()
    ptx.sync_block()


def sync_consumer() -> None:
    ptx.asm("bar.sync $0, 128;", [], _CONSUMER_BARRIERS + consumer_warp() // 4)


def release_after_loads(traits: GemmTraits, stage: Uint32) -> None:
    """Releases a stage that lanes have read for themselves: each lane in its own block, and one in each other block."""
    peers, lane = traits.cluster_m * traits.cluster_n, ptx.lane()
    instructions.barrier_arrive(empty(traits, stage))
    if peers > 1:
        ptx.sync_warp()
        rank = place(traits).split * peers + lane % peers
        instructions.barrier_arrive_in(empty(traits, stage), rank, (lane < peers) & (lane != ptx.block() % peers))


def release(traits: GemmTraits, stage: Uint32, when: Boolean) -> None:
    """Each warp tells every block that copies into this one that it is done with a stage."""
    peers = traits.cluster_m * traits.cluster_n
    if peers == 1:
        instructions.barrier_arrive(empty(traits, stage), when & (ptx.lane() == 0))
    else:
        rank = place(traits).split * peers + ptx.lane() % peers
        instructions.barrier_arrive_in(empty(traits, stage), rank, when & (ptx.lane() < peers))
