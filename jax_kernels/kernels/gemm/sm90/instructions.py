"""Hopper's asynchronous hardware: barriers in shared memory, TMA, and wgmma."""

from typing import Any

from cutlass import Boolean, Float32, Int64, Uint32, Uint64

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, ROW_BYTES

PTX_TYPES = {"float32": "tf32", "bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
# A tile whose contiguous axis is M or N is a row of such boxes: 64 steps along K, of 64 elements each.
BOX_BYTES = 64 * ROW_BYTES


def barrier_init(barrier: Uint32, arrivals: int) -> None:
    ptx.asm(f"mbarrier.init.shared.b64 [$0], {arrivals};", [], barrier)


def barrier_wait(barrier: Uint32, phase: Uint32) -> None:
    """Returns once the phase of this parity is over. A new barrier counts as having finished phase 1."""
    attempt = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
    ptx.asm(f"{{ .reg .pred done; AGAIN: {attempt} @!done bra AGAIN; }}", [], barrier, phase)


def barrier_arrive(barrier: Uint32, when: Boolean | None = None) -> None:
    ptx.guarded("mbarrier.arrive.shared.b64 _, [$0];", when, barrier)


def barrier_arrive_in(barrier: Uint32, rank: Uint32, when: Boolean) -> None:
    ptx.guarded("mbarrier.arrive.shared::cluster.b64 _, [$0];", when, ptx.in_block(barrier, rank))


def barrier_expect(barrier: Uint32, size: Uint32) -> None:
    ptx.asm("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", [], barrier, size)


def send_vector(to: Uint32, words: list[Float32], barrier: Uint32, when: Boolean) -> None:
    """Stores 16 bytes in any block of the cluster, where a barrier counts them."""
    store = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
    ptx.guarded(f"{store} [$0], {ptx.registers(2, 4)}, [$1];", when, to, barrier, *words)


def elect() -> Boolean:
    """True in one lane of the warp, always the same."""
    return ptx.asm("elect.sync _|$0, 0xffffffff;", [Boolean])[0]


def load_box(to: Uint32, tensor_map: Int64, place: list[Uint32], barrier: Uint32, blocks: Uint32 | None) -> None:
    """`place` is batch, row, column. `blocks` is a mask of the blocks that get the box, or None for this one.

    It gives no L2 eviction hint: with any hint, even the default one, tiles that SMs share load up to 40% slower.
    """
    copy = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = "[$0], [$1, {$4, $3, $2}], [$5]"
    if blocks is None:
        ptx.asm(f"{copy} {operands};", [], to, tensor_map, *place, barrier)
    else:
        text = f"{{ .reg .b16 m; cvt.u16.u32 m, $6; {copy}.multicast::cluster {operands}, m; }}"
        ptx.asm(text, [], to, tensor_map, *place, barrier, blocks)


def copy_vector(to: Uint32, source: Int64, size: Uint32, when: Boolean) -> None:
    """Starts to copy 16 bytes to shared memory without TMA. All past the first `size` are zeros, and are not read."""
    ptx.guarded("cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", when, to, source, size)


def barrier_arrive_after_copies(barrier: Uint32) -> None:
    """The arrival happens once this thread's vectors have been copied."""
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [], barrier)


def count_copies() -> None:
    """Ends a group of this thread's vectors."""
    ptx.asm("cp.async.commit_group;", [])


def wait_for_copies(pending: int | None = None) -> None:
    """Returns once all but this thread's last `pending` groups have arrived, or else all its vectors."""
    ptx.asm("cp.async.wait_all;" if pending is None else f"cp.async.wait_group {pending};", [])


def fence_async_proxy() -> None:
    """Orders the loads and stores in shared memory that come before it with what TMA and wgmma later do there."""
    ptx.asm("fence.proxy.async.shared::cta;", [])


def store_box(source: Uint32, tensor_map: Int64, place: list[Uint32], adds: bool = False) -> None:
    """The warp's writes to `source` go out, or are added to what is there. Lane 0 tracks them."""
    fence_async_proxy()
    ptx.sync_warp()
    box = "async.bulk.tensor.3d.global.shared::cta"
    copy = f"cp.reduce.{box}.add" if adds else f"cp.{box}"
    ptx.guarded(copy + ".bulk_group [$0, {$3, $2, $1}], [$4];", ptx.lane() == 0, tensor_map, *place, source)
    count_store()


def count_store() -> None:
    """Ends one of the stores that `wait_for_stores` counts. It may be empty."""
    ptx.asm("cp.async.bulk.commit_group;", [])


def wait_for_stores(pending: int) -> None:
    """Returns once all but the warp's last `pending` stores have read their source."""
    ptx.asm(f"cp.async.bulk.wait_group.read {pending};", [])
    ptx.sync_warp()


def descriptor(address: Uint32, k_major: bool, step: int) -> Uint64:
    """The descriptor of 32 bytes' worth of K, the `step`-th of a tile in shared memory."""
    offset, between_boxes = (32 * step, 16) if k_major else (16 * ROW_BYTES * step, BOX_BYTES)
    low = ((address & 0x3FFFF) >> 4) + ((offset >> 4) | (between_boxes >> 4 << 16))
    high = (8 * ROW_BYTES >> 4) | 1 << 30  # the distance between groups of 8 rows; the 128-byte swizzle
    return ptx.compute("mov.b64 $0, {$1, $2};", Uint64, low, high)


def wgmma(
    accumulators: list[Float32], a: Uint64, b: Uint64, accumulate: Boolean, dtypes: list[str], k_major: list[bool]
) -> list[Float32]:
    """Starts one wgmma of 64 rows. The accumulators must not be read before `settle`."""
    count, item = len(accumulators), ITEM_BYTES[dtypes[0]]
    types = ".".join(PTX_TYPES[dtype] for dtype in dtypes)
    transposes = "" if item != 2 else "".join(f", {int(not major)}" for major in k_major)
    rest = f"${2 * count}, ${2 * count + 1}, ${2 * count + 2}, 1, 1{transposes}"
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 // item}.f32.{types} {ptx.registers(0, count)}, {rest};"
    return ptx.asm(text, [Float32] * count, *accumulators, a, b, accumulate, tied=count)


def wgmma_from_registers(
    accumulators: list[Float32], a: list[Uint32], b: Uint64, accumulate: bool, dtype: str
) -> list[Float32]:
    """The same for 16-bit operands, with `a` in four words: two rows in turn, at K = 2 * (lane % 4) and 8 further."""
    count, kind = len(accumulators), PTX_TYPES[dtype]
    operands = f"{ptx.registers(0, count)}, {ptx.registers(2 * count, 4)}, ${2 * count + 4}, ${2 * count + 5}, 1, 1, 0"
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {operands};"
    return ptx.asm(text, [Float32] * count, *accumulators, *a, b, Boolean(accumulate), tied=count)


def wgmma_fence() -> None:
    ptx.asm("wgmma.fence.sync.aligned;", [])


def wgmma_commit() -> None:
    ptx.asm("wgmma.commit_group.sync.aligned;", [])


def wgmma_wait(pending: int) -> None:
    ptx.asm(f"wgmma.wait_group.sync.aligned {pending};", [])


def settle(values: list[Any]) -> list[Any]:
    """The same values. The compiler can no longer use them before this point, nor compute them after it."""
    return ptx.asm("", [x.dtype for x in values], *values, tied=len(values))


def unset(count: int) -> list[Float32]:
    """Registers for accumulators that the first wgmma overwrites."""
    return ptx.asm("", [Float32] * count)
