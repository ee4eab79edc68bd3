"""The ring of stages in shared memory. Each stage holds one step along K of both operands' tiles.

A stage has two barriers. The consumers wait on `full`, which completes when all of the stage's bytes have arrived.
The producer waits on `empty`, which completes when every warp that reads the stage, in every block that shares its
tiles, has released it. After the stages come the warps' slabs for results (output.py), then the barriers, then a
place for each stage in which the producer may announce the tile that begins there, and last any tables of the stages.
"""

from cutlass import Boolean, Uint32, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.parts import Cursor, Tile
from jax_kernels.kernels.gemm.planning.tiling import BARRIER_BYTES, HELPERS, MAX_STAGES, Variant
from jax_kernels.kernels.gemm.schedulers.dense import place
from jax_kernels.kernels.gemm.sm90 import instructions

# The first of the named barriers for each use. A search and a split have 1 and 2.
TURN_BARRIERS, _CONSUMER_BARRIERS = 3, 5


def consumer_warp() -> Uint32:
    """This warp's number among those of the consumers, which follow the producer's warpgroup."""
    return ptx.warp() - 4


def helper_thread() -> Uint32:
    return ptx.thread() - 32


def strip(v: Variant, consumer: Uint32, own: int) -> Uint32:
    """Which of the tile's strips a consumer's own is. Swapped ones are dealt in turn, so each has its gate and up."""
    return consumer % v.sharers + own * v.sharers if v.swapped else consumer % v.sharers * v.strips + own


def first_row(v: Variant, own: int) -> Uint32:
    """Among wgmma's rows in the tile, the first of this warp's 16 in one of its strips."""
    return strip(v, consumer_warp() // 4, own) * 64 + consumer_warp() % 4 * 16


def own_rows(v: Variant, own: int) -> list[Uint32]:
    """This thread's two of those."""
    quad = ptx.lane() // 4
    return [first_row(v, own) + (2 * quad + half if v.interleaves else quad + 8 * half) for half in (0, 1)]


def following(v: Variant, cursor: Cursor, steps: int = 1) -> Cursor:
    wraps = cursor.stage >= v.stages - steps
    first = cursor.stage % steps if steps > 1 else 0
    return Cursor(ptx.select(wraps, first, cursor.stage + steps), cursor.parity ^ Uint32(wraps))


def skip(v: Variant, cursor: Cursor, steps: Uint32) -> Cursor:
    stage = cursor.stage + steps
    return Cursor(stage % v.stages, cursor.parity ^ (stage // v.stages & 1))


def a_tile(v: Variant, stage: Uint32) -> Uint32:
    return ptx.shared_base() + stage * v.stage_bytes


def b_tile(v: Variant, stage: Uint32) -> Uint32:
    return a_tile(v, stage) + v.a_bytes


def staging(v: Variant) -> Uint32:
    return a_tile(v, Uint32(v.stages))


def _barrier(v: Variant, number: Uint32) -> Uint32:
    return staging(v) + v.staging_bytes + number * 8


def full(v: Variant, stage: Uint32) -> Uint32:
    return _barrier(v, stage)


def empty(v: Variant, stage: Uint32) -> Uint32:
    return _barrier(v, stage + MAX_STAGES)


def turn(v: Variant, consumer: Uint32) -> Uint32:
    """In ping-pong, the barrier on which a consumer waits for the tensor cores."""
    return _barrier(v, consumer + 2 * MAX_STAGES)


def arrived(v: Variant, number: Uint32) -> Uint32:
    """A barrier that counts other bytes than the tiles': those for a helper, or those of a split's parts."""
    return _barrier(v, number + 2 * MAX_STAGES + 2)


def table(v: Variant, stage: Uint32) -> Uint32:
    return staging(v) + v.staging_bytes + BARRIER_BYTES + stage * v.table_bytes


def _announcement(v: Variant, stage: Uint32) -> Uint32:
    return staging(v) + v.staging_bytes + BARRIER_BYTES - 32 * (stage + 1)


def announce(v: Variant, stage: Uint32, tile: Tile) -> None:
    """The thread that writes it must arrive at the stage's `full` barrier next. A ragged product has only one `a`."""
    words = [tile.batch, *tile[2:]]
    for half in (0, 1):
        ptx.store_vector("shared", _announcement(v, stage) + 16 * half, words[4 * half :][:4])


def announced(v: Variant, cursor: Cursor) -> Tile:
    """One lane releases the stage for its warp, so every read must come before that.

    A warp barrier is enough, but racecheck does not see it, so that lane reads for all. The kernels that gather
    rows of `a` have no registers to spare for that.
    """
    instructions.barrier_wait(full(v, cursor.stage), cursor.parity)
    reader, address = ptx.block() % (v.cluster_m * v.cluster_n), _announcement(v, cursor.stage)
    all_read = v.gathers_a and v.ragged == "rows"
    reads = None if all_read else ptx.lane() == reader
    words = [x for half in (0, 1) for x in ptx.load_vector("shared", address + 16 * half, when=reads)]
    if all_read:
        ptx.sync_warp()
    else:
        words = [ptx.shuffle_from(word, reader) for word in words]
    return Tile(words[0], Uint32(0), *words[1:])


def _releases(v: Variant) -> int:
    """The arrivals at an `empty` barrier for each warp of a block: its own, and one from each other block."""
    return (32 if v.releases_by_lane else 1) + v.cluster_m * v.cluster_n - 1


@cute.jit
def initialize(v: Variant) -> None:
    """One thread of each of a few warps does it: the instruction takes one address for a whole warp."""
    if ptx.warp() == 0:
        if instructions.elect():
            for stage in range_constexpr(v.stages):
                instructions.barrier_init(full(v, Uint32(stage)), 1 + 128 * v.gathers + HELPERS * v.has_helper)
    if ptx.warp() == 1:
        if instructions.elect():
            for stage in range_constexpr(v.stages):
                instructions.barrier_init(empty(v, Uint32(stage)), 4 * v.sharers * _releases(v))
            for consumer in range_constexpr(2 * v.pingpong):
                instructions.barrier_init(turn(v, Uint32(consumer)), 4)
    if const_expr(v.has_helper or v.split_k > 1):
        if ptx.warp() == 2:
            if instructions.elect():
                for number in range_constexpr(4 * v.sharers if v.split_k > 1 else v.stages):
                    instructions.barrier_init(arrived(v, Uint32(number)), 1)
    ptx.asm("fence.mbarrier_init.release.cluster;", [])
    if const_expr(v.cluster_m * v.cluster_n > 1):
        ptx.cluster_arrive("relaxed")
        ptx.cluster_wait()
    ptx.sync_block()


def sync_consumer() -> None:
    ptx.asm("bar.sync $0, 128;", [], _CONSUMER_BARRIERS + consumer_warp() // 4)


def release_after_loads(v: Variant, stage: Uint32) -> None:
    """Releases a stage that lanes have read for themselves: each lane in its own block, and one in each other block."""
    peers, lane = v.cluster_m * v.cluster_n, ptx.lane()
    instructions.barrier_arrive(empty(v, stage))
    if peers > 1:
        ptx.sync_warp()
        rank = place(v).split * peers + lane % peers
        instructions.barrier_arrive_in(empty(v, stage), rank, (lane < peers) & (lane != ptx.block() % peers))


def release(v: Variant, stage: Uint32, when: Boolean) -> None:
    """Each warp tells every block that copies into this one that it is done with a stage."""
    peers = v.cluster_m * v.cluster_n
    if peers == 1:
        instructions.barrier_arrive(empty(v, stage), when & (ptx.lane() == 0))
    else:
        rank = place(v).split * peers + ptx.lane() % peers
        instructions.barrier_arrive_in(empty(v, stage), rank, when & (ptx.lane() < peers))
