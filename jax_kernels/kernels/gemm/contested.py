"""Which of a query's k best chunks must be scored again, where the first pass noted runners-up.

At least k scores reach the k-th best maximum. So a chunk whose runner-up falls short of that holds no winner
but its largest score, whose column is known. The others are contested. Each block looks through its own tiles,
a chunk each, before it starts, and lists the contested ones in shared memory.
"""

from cutlass import Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import pipeline, schedule
from jax_kernels.kernels.gemm.variant import MAX_CHUNK, Variant

# Tiles for a block, at most. Their list and its length lie where other products stage their results.
CAPACITY = 2048


def _key(bits: Int32) -> Int32:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@cute.jit
def list_tiles(v: Variant, work: schedule.Work, chunks: schedule.Chunks) -> Uint32:
    """Returns the list's address. Also writes each chunk's column, or -1 if it is contested."""
    listed = pipeline.staging(v)
    ptx.store("shared", listed, Uint32(0), when=ptx.thread() == 0)
    ptx.sync_block()
    number = ptx.block() + ptx.thread() * ptx.blocks()
    while number < work.batch * chunks.count:
        query = Int64(number // chunks.count)
        chunk = ptx.load("global.nc", chunks.chosen + Int64(number) * 4)
        cut = ptx.load("global.nc", chunks.maxima + ((query + 1) * Int64(chunks.count) - 1) * 4, Int32)
        word = ptx.load("global.nc", chunks.runners_up + (query * Int64(chunks.each) + Int64(chunk)) * 4, Int32)
        # The column took the runner-up's low bits, so they count as the highest that they could have been.
        is_contested = (_key(word) | (MAX_CHUNK - 1)) >= _key(cut)
        ptx.store("global", chunks.columns + Int64(number) * 4, ptx.select(is_contested, -1, word & (MAX_CHUNK - 1)))
        ptx.store("shared", listed + 4 + ptx.fetch_add(listed, 1, is_contested) * 4, number, when=is_contested)
        number += 128 * (1 + v.consumers) * ptx.blocks()
    ptx.sync_block()
    return listed
